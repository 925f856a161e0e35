"""The input gradient of a sliding window, as gathers. XLA's scatters and strided pads are slow on the CPU."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.lowering.layout import UNROLLED_TAPS, materialize, pad_image, slice_taps
from heliajax.kernels.lowering.reductions import Combine, reduce_windows
from heliajax.kernels.window import Window
from heliajax.quant.array_types import Array


def _find_phase_taps(window: Window, axis: int, phase: int) -> tuple[range, int, int]:
    """Returns the taps that read input indices equal to `phase` modulo the stride, along one axis.

    The other two results are the dilation and the padding with which the backward pass reads the outputs.
    """
    size, stride, dilation, padding, _ = (pair[axis] for pair in window)
    divisor = math.gcd(stride, dilation)
    first_tap = next((tap for tap in range(size) if (phase + padding - tap * dilation) % stride == 0), size)
    phase_taps = range(first_tap, size, stride // divisor)
    backward_padding = (max(phase_taps, default=0) * dilation - phase - padding) // stride
    return phase_taps, dilation // divisor, backward_padding


def gather_input_gradient(compute_phase: Callable[..., jax.Array], shape: tuple[int, ...], window: Window) -> jax.Array:
    """Assembles the float32 gradient of an NHWC input of `shape` from its phases, one per remainder of the strides.

    `compute_phase(input_slices, tap_slices, backward_window)` returns one phase. The slices select its input positions
    and filter taps. `backward_window` slides over the outputs that read each position, with its taps in reverse order.
    """
    batch, height, width, channels = shape
    row_stride, column_stride = window.stride
    phase_height, phase_width = math.ceil(height / row_stride), math.ceil(width / column_stride)
    phases = []
    for row_phase, column_phase in np.ndindex(window.stride):
        rows, row_dilation, top = _find_phase_taps(window, 0, row_phase)
        columns, column_dilation, left = _find_phase_taps(window, 1, column_phase)
        if not rows or not columns:
            phases.append(jnp.zeros((batch, phase_height, phase_width, channels), np.float32))
            continue
        input_slices = slice(row_phase, None, row_stride), slice(column_phase, None, column_stride)
        tap_slices = slice(rows.start, None, rows.step), slice(columns.start, None, columns.step)
        backward_window = Window(
            (len(rows), len(columns)), (1, 1), (row_dilation, column_dilation), (top, left), (phase_height, phase_width)
        )
        phases.append(compute_phase(input_slices, tap_slices, backward_window))
    if len(phases) == 1:
        return phases[0]

    phases = [materialize(phase) for phase in phases]
    interleaved_rows = [
        jnp.concatenate(phases[start : start + column_stride], 3).reshape(batch, phase_height, -1)
        for start in range(0, len(phases), column_stride)
    ]
    gradient = jnp.concatenate(interleaved_rows, 2)
    gradient = gradient.reshape(batch, phase_height * row_stride, phase_width * column_stride, channels)
    return gradient[:, :height, :width]


def pool_floats(x: Array, window: Window, combine: Combine) -> jax.Array:
    """Reduces each window of a float32 NHWC image. Elements that tie for a maximum share its gradient equally."""
    use_custom_vjp = window.output != (1, 1) and math.prod(window.size) <= UNROLLED_TAPS and x.size
    return (_pool_with_custom_vjp if use_custom_vjp else _pool)(x, window, combine)


def _pool(x: Array, window: Window, combine: Combine) -> jax.Array:
    return reduce_windows(x, window, combine, 0 if combine is lax.add else -np.inf, np.float32)


def _pool_forward(x: Array, window: Window, combine: Combine) -> tuple[jax.Array, tuple[Array, jax.Array]]:
    y = materialize(_pool(x, window, combine))
    return y, (x, y)


def _pool_backward(
    window: Window, combine: Combine, residuals: tuple[Array, jax.Array], cotangent: jax.Array
) -> tuple[jax.Array]:
    x, y = residuals
    if combine is lax.add:
        return (gather_input_gradient(lambda _, __, backward: _pool(cotangent, backward, lax.add), x.shape, window),)

    tie_counts = sum((tap == y).astype(np.float32) for tap in slice_taps(pad_image(x, window, -np.inf), window))
    shared_cotangent = materialize(cotangent / tie_counts)
    height, width = (math.ceil(x.shape[1 + axis] / stride) * stride for axis, stride in enumerate(window.stride))
    aligned_x = pad_image(x, Window((1, 1), (1, 1), (1, 1), (0, 0), (height, width)), 0)

    def compute_phase(input_slices: tuple[slice, slice], _: object, backward_window: Window) -> jax.Array:
        starts = (0, input_slices[0].start, input_slices[1].start, 0)
        elements = lax.slice(aligned_x, starts, aligned_x.shape, (1, *window.stride, 1))
        maxima = slice_taps(pad_image(y, backward_window, 0), backward_window)
        cotangents = slice_taps(pad_image(shared_cotangent, backward_window, 0), backward_window)
        terms = [jnp.where(elements == maximum, part, 0) for maximum, part in zip(maxima, cotangents, strict=True)]
        return functools.reduce(lax.add, terms)

    return (gather_input_gradient(compute_phase, x.shape, window),)


_pool_with_custom_vjp = jax.custom_vjp(_pool, nondiff_argnums=(1, 2))
_pool_with_custom_vjp.defvjp(_pool_forward, _pool_backward)
