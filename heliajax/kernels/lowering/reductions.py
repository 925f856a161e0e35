"""Sums, maxima and minima over axes and windows."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from heliajax.kernels.lowering import layout
from heliajax.kernels.lowering.rounding import multiply_high
from heliajax.kernels.window import Window
from heliajax.quant.array_types import Array, ArrayLike

type Combine = Callable[[ArrayLike, ArrayLike], jax.Array]
"""`lax.add`, `lax.max` or `lax.min`."""

_REDUCTIONS: dict[Combine, Callable[..., jax.Array]] = {lax.add: jnp.sum, lax.max: jnp.max, lax.min: jnp.min}


def reduce_axes(x: Array, axes: tuple[int, ...], combine: Combine, dtype: DTypeLike) -> jax.Array:
    """Reduces `x` in `dtype` over `axes`, which keep a length of 1."""
    x = layout.materialize(x)
    if layout.has_unaligned_channels(x) and x.ndim == 4 and axes == (1, 2):
        # Whole rows fill the vectors, however few channels there are.
        batch, height, width, channels = x.shape
        rows = reduce_axes(x.reshape(batch, height, width * channels), (1,), combine, dtype)
        x = layout.materialize(rows).reshape(batch, 1, width, channels)
        axes = (2,)
    if combine is lax.add:
        return jnp.sum(x, axes, dtype, keepdims=True)
    return _REDUCTIONS[combine](x, axes, keepdims=True).astype(dtype)


def reduce_per_channel(
    compute_term: Callable[..., jax.Array], *arrays: Array, channels: int, combine: Combine = lax.add
) -> jax.Array:
    """Reduces the elementwise `compute_term(*arrays)` to one float32 value per channel. The arrays have one shape.

    On the CPU, up to four parts of a large batch are combined in the loop that computes the terms, which are then
    never written to memory.
    """
    if not layout.is_cpu_backend():
        return _REDUCTIONS[combine](compute_term(*arrays).astype(np.float32).reshape(-1, channels), 0)
    batch = len(arrays[0])
    max_parts = 4 if arrays[0].size >= layout.MIN_OPTIMIZED_SIZE else 1
    part_count = max(count for count in range(1, max_parts + 1) if batch % count == 0)
    part_size = batch // part_count
    parts = [
        [lax.slice_in_dim(x, index * part_size, (index + 1) * part_size) for x in arrays] for index in range(part_count)
    ]
    combined = functools.reduce(combine, [compute_term(*part) for part in parts]).astype(np.float32)
    return _REDUCTIONS[combine](layout.add_barrier(combined).reshape(-1, channels), 0)


def divide_by_counts(x: Array, counts: np.ndarray, bound: int) -> jax.Array:
    """Returns `x // counts` for int32 `x[N, H, W, C]` in [0, `bound`] and `counts[H, W, 1]`.

    CPUs have no vector division, so this multiplies by a Q2.30 reciprocal. That is at most 2**-30 too large, which
    changes no quotient while `x * counts < 2**30`.
    """
    if 2 * bound * int(counts.max()) >= 2**30:
        return lax.div(x, jnp.broadcast_to(counts, x.shape))
    reciprocals = (-(-(2**30) // counts)).astype(np.int32)
    if counts.min() == counts.max():
        return multiply_high(x << 2, reciprocals.min())
    batch, height, width, channels = x.shape
    rows = x.reshape(batch, height, width * channels)
    row_reciprocals = np.repeat(reciprocals[..., 0], channels, axis=1)
    return multiply_high(rows << 2, row_reciprocals).reshape(x.shape)


def _combine_taps(x: Array, window: Window, combine: Combine, dtype: DTypeLike) -> jax.Array:
    return functools.reduce(combine, [tap.astype(dtype) for tap in layout.slice_taps(x, window)])


def _reduce_one_axis(x: Array, window: Window, combine: Combine, dtype: DTypeLike) -> jax.Array:
    """Reduces the windows of a padded image that extend along one axis only."""
    use_rows = window.stride[1] == 1 and layout.has_unaligned_channels(x)
    image, image_window = layout.flatten_rows(x, window) if use_rows else (x, window)
    combined = layout.materialize(_combine_taps(image, image_window, combine, dtype))
    return combined.reshape(len(x), *window.output, x.shape[3])


def reduce_windows(x: Array, window: Window, combine: Combine, identity: float, dtype: DTypeLike) -> jax.Array:
    """Reduces each window of an NHWC image in `dtype`. Padding holds `identity`."""
    x = layout.pad_image(x, window, identity)
    if window.output == (1, 1):
        return reduce_axes(x, (1, 2), combine, dtype)
    if math.prod(window.size) <= 9:
        combined = _combine_taps(x, window, combine, dtype)
        return layout.materialize(combined) if layout.has_unaligned_channels(x) else combined
    if max(window.size) <= layout.UNROLLED_TAPS:
        vertical = Window((window.size[0], 1), (window.stride[0], 1), (1, 1), (0, 0), (window.output[0], x.shape[2]))
        horizontal = Window((1, window.size[1]), (1, window.stride[1]), (1, 1), (0, 0), window.output)
        return _reduce_one_axis(_reduce_one_axis(x, vertical, combine, dtype), horizontal, combine, dtype)
    initial = np.array(identity, dtype)
    return lax.reduce_window(x.astype(dtype), initial, combine, (1, *window.size, 1), (1, *window.stride, 1), "VALID")
