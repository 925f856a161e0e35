"""Transpose convolution. Layouts and offsets are as for convolution, and the filter is not flipped."""

import functools
import math
from collections.abc import Callable

import jax
import numpy as np

from heliajax.errors import require
from heliajax.kernels import float_products, lowering
from heliajax.kernels.accumulate import WEIGHTED_SPECS_S8, Requantizer, clamp_activation
from heliajax.kernels.window import Pair, Window
from heliajax.quant.argument_checks import device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import get_array_namespace
from heliajax.quant.trainable import (
    supports_trainable,
    with_surrogate,
)


def make_transposed_window(
    x: Array, filter: Array, stride: Pair, padding: Pair | str, output_shape: tuple[int, ...] | None = None
) -> Window:
    """Returns the window in which input `i` and tap `k` add to output `i * stride - padding + k`.

    Without the NHWC `output_shape`, `"SAME"` gives `stride` times the input's size, `"VALID"` every
    position that a tap reaches, and a (top, left) padding is cropped from both ends of that.
    """
    require(
        x.ndim == filter.ndim == 4 and x.shape[3] == filter.shape[3],
        f"the input has shape {x.shape} and the filter {filter.shape}; they must be (N, H, W, C) and (O, KH, KW, C)",
    )
    window = Window.of(x.shape, filter.shape[1:3], stride, (1, 1), padding, x.shape)

    def compute_output_size(axis: int) -> int:
        input_size = x.shape[1 + axis]
        if padding == "SAME":
            return input_size * stride[axis]
        return (input_size - 1) * stride[axis] + window.size[axis] - 2 * window.padding[axis]

    if output_shape is None:
        output_shape = (x.shape[0], compute_output_size(0), compute_output_size(1), filter.shape[0])
    require(len(output_shape) == 4 and min(output_shape[1:3]) > 0, f"the output would have shape {output_shape}")
    # The padding is that of the convolution from the output back to the input.
    return Window.of(output_shape, window.size, stride, (1, 1), padding, output_shape)


def convolve_by_phases(convolve: Callable[[Array, Window], jax.Array], filter: Array, window: Window) -> jax.Array:
    """Computes a transpose convolution by polyphase decomposition, from one `convolve(filter, window)` of stride 1.

    The outputs of one phase (one remainder of the stride) read every stride-th tap, so each phase becomes a group of
    output channels.
    """
    filter_height, filter_width = window.size
    stride_y, stride_x = window.stride
    top, left = window.padding
    height, width = window.output
    output_channels, input_channels = len(filter), filter.shape[3]
    taps_y, taps_x = math.ceil(filter_height / stride_y), math.ceil(filter_width / stride_x)
    row_count, column_count = math.ceil((top + height) / stride_y), math.ceil((left + width) / stride_x)

    paddings = ((0, 0), (0, -filter_height % stride_y), (0, -filter_width % stride_x), (0, 0))
    padded_filter = get_array_namespace(filter).pad(filter, paddings)
    split_filter = padded_filter.reshape(output_channels, taps_y, stride_y, taps_x, stride_x, input_channels)
    # Reverse the taps of each phase, and move the phases to the front.
    phase_filters = split_filter[:, ::-1, :, ::-1].transpose(2, 4, 0, 1, 3, 5)
    phase_window = Window((taps_y, taps_x), (1, 1), (1, 1), (taps_y - 1, taps_x - 1), (row_count, column_count))
    phases = convolve(phase_filters.reshape(-1, taps_y, taps_x, input_channels), phase_window)

    batch_size = len(phases)
    phases = phases.reshape(batch_size, row_count, column_count, stride_y, stride_x, output_channels)
    interleaved = phases.transpose(0, 1, 3, 2, 4, 5)
    image = interleaved.reshape(batch_size, row_count * stride_y, column_count * stride_x, output_channels)
    return image[:, top : top + height, left : left + width]


def transpose_convolve_floats(x: Array, filter: Array, window: Window) -> jax.Array:
    """Returns the transpose convolution of float `x` with `filter[O, KH, KW, C]`."""
    return convolve_by_phases(functools.partial(float_products.convolve, x), filter, window)


@with_surrogate(lambda x, filter, offset, window: transpose_convolve_floats(x + offset, filter, window))
def accumulate_transpose_convolution(
    x: Array, filter: Array, offset: Array | int, window: Window, use_int64_accumulator: bool = False
) -> jax.Array:
    """Returns the accumulators of a transpose convolution of `x + offset` with `filter[O, KH, KW, C]`."""

    def convolve_phases(phase_filters: Array, phase_window: Window) -> jax.Array:
        return lowering.convolve(x, phase_filters, offset, phase_window, use_int64=use_int64_accumulator)

    return convolve_by_phases(convolve_phases, filter, window)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S8)
def transpose_conv_wrapper_s8(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    stride: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes the transpose convolution of int8 `input[N, H, W, C]` with `filter[O, KH, KW, C]` and `bias[O]`."""
    window = make_transposed_window(input, filter, stride, padding, output_shape)
    accumulators = accumulate_transpose_convolution(input, filter, as_array(input_offset), window)
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)
