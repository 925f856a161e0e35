"""Views and fusion boundaries that give the CPU's vector loops long contiguous runs. None changes a value."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.window import Window
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.tracing import get_array_namespace, is_concrete

LANES = 32
"""A loop over a multiple of this many channels fills the CPU's vector registers."""

MIN_OPTIMIZED_SIZE = 2**17
"""The element count below which an optimization that is slow to compile does not pay off."""

UNROLLED_TAPS = 32
"""More slices than this in one loop take XLA seconds to compile."""

_MAX_TILED_ROW_LENGTH = 4096


def is_cpu_backend() -> bool:
    """Returns whether to tune for the CPU. Either choice is exact on every platform."""
    return jax.default_backend() == "cpu"


def has_unaligned_channels(x: Array) -> bool:
    """Returns whether a CPU loop over the channels of `x` would leave vector lanes unused."""
    return is_cpu_backend() and x.ndim >= 3 and x.shape[-1] % LANES != 0 and x.size > 0


def add_barrier[T](tree: T) -> T:
    """Returns the pytree unchanged. XLA fuses no operation across it."""
    return lax.optimization_barrier(tree)


def hoist_loop_invariants[T](*values: T) -> tuple[T, ...]:
    """Returns small `values` that a large loop reads. XLA would otherwise recompute them for every element."""
    return tuple(value if is_concrete(value) else add_barrier(value) for value in values)


def materialize[A: Array](x: A) -> A:
    """Writes `x` to memory. On the CPU, XLA would compute it in each consumer's loop and fail to vectorize that."""
    return add_barrier(x) if is_cpu_backend() and not is_concrete(x) else x


def materialize_rows(x: jax.Array) -> jax.Array:
    """Computes `x` in a loop over whole rows, if its channel count is not a multiple of even the shortest vector."""
    if not has_unaligned_channels(x) or x.shape[-1] % 8 == 0:
        return x
    *leading_shape, width, channels = x.shape
    rows = x.reshape(*leading_shape, width * channels)
    return materialize(rows).reshape(x.shape)


def map_flattened_rows[R](function: Callable[..., R], x: Array, *operands: ArrayLike | None) -> R:
    """Applies an elementwise `function` to `x` and `operands`, merging pixels with few channels into longer rows.

    An operand is a per-channel vector, a scalar, `None`, or an array with the shape of `x`.
    """

    def is_channel_vector(operand: Any) -> bool:
        return np.ndim(operand) == 1 and np.size(operand) > 1

    def hoist_operand(operand: Any) -> Any:
        return operand if np.ndim(operand) > 1 else hoist_loop_invariants(operand)[0]

    if not has_unaligned_channels(x) or not any(map(is_channel_vector, operands)):
        return function(x, *map(hoist_operand, operands))

    *leading_shape, width, channels = x.shape
    max_pixels = max(min(width, _MAX_TILED_ROW_LENGTH // channels), 1)
    pixels_per_row = max(count for count in range(1, max_pixels + 1) if width % count == 0)

    def flatten_operand(operand: Any) -> Any:
        if np.ndim(operand) > 1:
            return operand.reshape(*leading_shape, width // pixels_per_row, pixels_per_row * channels)
        if is_channel_vector(operand):
            operand = get_array_namespace(operand).tile(operand, pixels_per_row)
        return hoist_operand(operand)

    results = function(flatten_operand(x), *map(flatten_operand, operands))
    return jax.tree.map(lambda result: result.reshape(x.shape), results)


def materialize_transpose(x: Array) -> Array:
    """Returns `x.mT`, moved in memory. With the transpose folded into it, XLA's CPU dot is ten times slower."""
    if is_concrete(x) or not is_cpu_backend():
        return x.mT
    return add_barrier(x.mT.reshape(-1)).reshape(x.mT.shape)


def pad_image(x: Array, window: Window, fill: ArrayLike) -> Array:
    """Returns the part of an NHWC image that `window` reads, with `fill` outside the image."""
    row_padding, column_padding = window.get_paddings(x.shape)
    if row_padding == column_padding == (0, 0):
        return x
    batch, height, width, channels = x.shape
    fill = jnp.asarray(hoist_loop_invariants(fill)[0]).astype(x.dtype)
    if has_unaligned_channels(x):
        # Next to a reshape, the padding is compiled by XLA's vectorizing code generator.
        x = materialize(x.reshape(batch * height, width * channels)).reshape(batch, height, width * channels)
        left, right = column_padding
        x = lax.pad(x, fill, [(0, 0, 0), (*row_padding, 0), (left * channels, right * channels, 0)])
    else:
        is_cropped = min(*row_padding, *column_padding) < 0
        x = materialize(x) if is_cropped else x
        x = lax.pad(x, fill, [(0, 0, 0), (*row_padding, 0), (*column_padding, 0), (0, 0, 0)])
    # Without the barrier XLA repeats the bounds checks of the padding in every tap.
    return add_barrier(x).reshape(batch, height + sum(row_padding), width + sum(column_padding), channels)


def slice_taps(x: Array, window: Window) -> list[jax.Array]:
    """Returns, for each tap in row-major order, the values of a padded image that the outputs read."""
    batch, _, _, channels = x.shape
    row_span, column_span = get_tap_span(window)
    slices = []
    for tap_row, tap_column in np.ndindex(window.size):
        top, left = tap_row * window.dilation[0], tap_column * window.dilation[1]
        limits = (batch, top + row_span, left + column_span, channels)
        slices.append(lax.slice(x, (0, top, left, 0), limits, (1, *window.stride, 1)))
    return slices


def get_tap_span(window: Window) -> tuple[int, int]:
    """Returns the height and width of the input region that one tap sweeps."""
    (height, width), (row_stride, column_stride) = window.output, window.stride
    return (height - 1) * row_stride + 1, (width - 1) * column_stride + 1


def flatten_rows(x: Array, window: Window) -> tuple[Array, Window]:
    """Returns a padded image as one channel, and the window that reads the same values. The column stride must be 1."""
    batch, height, width, channels = x.shape
    flat_window = window._replace(
        dilation=(window.dilation[0], window.dilation[1] * channels),
        output=(window.output[0], window.output[1] * channels),
    )
    return x.reshape(batch, height, width * channels, 1), flat_window


def apply_along_width(function: Callable[..., jax.Array], x: Array, filter: Array, window: Window) -> jax.Array:
    """Returns `function(x, filter, window)`, computing an image of one column as one row. That moves no data."""
    is_single_column = x.shape[2] <= 1 and window.size[1] == window.output[1] == 1 and not window.padding[1]
    if not is_single_column:
        return function(x, filter, window)
    transposed_window = Window(*(pair[::-1] for pair in window))
    return function(x.swapaxes(1, 2), filter.swapaxes(1, 2), transposed_window).swapaxes(1, 2)
