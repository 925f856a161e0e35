"""Convolution and depthwise convolution.

Images are NHWC. `stride`, `dilation` and `padding` are (height, width); `Window.of` describes `padding` and
`output_shape`. Offsets are added: `input_offset` is minus the input's zero point, and `output_offset` is the output's
zero point. Biases are raw, with no zero point folded in.
"""

import math

import jax
import numpy as np

from heliajax.errors import require
from heliajax.kernels import float_products, lowering
from heliajax.kernels.accumulate import (
    WEIGHTED_SPECS_S4,
    WEIGHTED_SPECS_S8,
    WEIGHTED_SPECS_S16,
    Requantizer,
    clamp_activation,
    compute_accumulator_bound,
)
from heliajax.kernels.int4_rounding import requantize_int4_convolution
from heliajax.kernels.window import Pair, Window
from heliajax.quant.argument_checks import device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.packing import unpack_int4
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import (
    supports_trainable,
    with_surrogate,
)


def _convolve_floats(
    x: Array, filter: Array, offset: Array | int, window: Window, use_int64_accumulator: bool = False
) -> jax.Array:
    return float_products.convolve(x + offset, filter, window)


def _convolve_floats_depthwise(
    x: Array, filter: Array, offset: Array | int, window: Window, use_int64_accumulator: bool = False
) -> jax.Array:
    return float_products.depthwise(x + offset, filter, window)


_requantize_int4 = with_surrogate(
    lambda accumulators, bias, requantizer, *_: requantizer.compute_surrogate(accumulators, bias)
)(requantize_int4_convolution)


@with_surrogate(_convolve_floats)
def accumulate_convolution(
    x: Array, filter: Array, offset: Array | int, window: Window, use_int64_accumulator: bool = False
) -> jax.Array:
    """Returns the accumulators of a convolution of `x + offset` with `filter[O, KH, KW, C / groups]`."""
    output_channels, group_channels, input_channels = len(filter), filter.shape[3], x.shape[3]
    divides_input = 0 < group_channels <= input_channels and input_channels % group_channels == 0
    require(
        divides_input and output_channels % (input_channels // group_channels) == 0,
        f"the filter has {group_channels} input and {output_channels} output channels, which cannot be grouped over"
        f" the input's {input_channels} channels",
    )
    return lowering.convolve(x, filter, offset, window, use_int64=use_int64_accumulator)


@with_surrogate(_convolve_floats_depthwise)
def accumulate_depthwise(
    x: Array, filter: Array, offset: Array | int, window: Window, use_int64_accumulator: bool = False
) -> jax.Array:
    """Returns the accumulators of a depthwise convolution of `x + offset` with `filter[1, KH, KW, C * multiplier]`."""
    channels = x.shape[3]
    require(
        len(filter) == 1 and filter.shape[3] % channels == 0,
        f"the filter has shape {filter.shape}; it must be (1, KH, KW, a multiple of the input's {channels} channels)",
    )
    return lowering.convolve_depthwise(x, filter, offset, window, use_int64=use_int64_accumulator)


def make_filter_window(
    x: Array,
    filter: Array,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
) -> Window:
    """Returns the window of a 4-D `filter` over the NHWC image `x`."""
    require(filter.ndim == 4, f"the filter has shape {filter.shape}; it must have four axes")
    return Window.of(x.shape, filter.shape[1:3], stride, dilation, padding, output_shape)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S8)
def convolve_wrapper_s8(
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
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Convolves int8 `input[N, H, W, C]` with int8 `filter[O, KH, KW, C / groups]` and adds int32 `bias[O]`."""
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_convolution(input, filter, as_array(input_offset), window)
    bound = compute_accumulator_bound(input, math.prod(filter.shape[1:]))
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias, bound)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S4)
def convolve_wrapper_s4(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    filter_shape: tuple[int, ...],
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `convolve_wrapper_s8` with a packed int4 filter of the logical shape `filter_shape`."""
    filter = unpack_int4(filter, filter_shape)
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_convolution(input, filter, as_array(input_offset), window)
    requantizer = Requantizer(multiplier, shift, output_offset, target)
    unclamped = _requantize_int4(accumulators, bias, requantizer, input, filter, window)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S16)
def convolve_wrapper_s16(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    is_int32_bias: bool = False,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Convolves int16 `input` with an int8 `filter`, with int64 accumulators and int64 `bias[O]`.

    With `is_int32_bias`, the accumulators, the bias and the requantization are the 32-bit ones.
    """
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_convolution(input, filter, 0, window, use_int64_accumulator=not is_int32_bias)
    unclamped = Requantizer(multiplier, shift, 0, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S8)
def depthwise_conv_wrapper_s8(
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
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Convolves int8 `input` depthwise with `filter[1, KH, KW, O]`. Output `o` reads input channel `o // (O / C)`."""
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_depthwise(input, filter, as_array(input_offset), window)
    bound = compute_accumulator_bound(input, math.prod(window.size))
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias, bound)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S4)
def depthwise_conv_wrapper_s4(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    filter_shape: tuple[int, ...],
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `depthwise_conv_wrapper_s8` with a packed int4 filter of the logical shape `filter_shape`."""
    filter = unpack_int4(filter, filter_shape)
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_depthwise(input, filter, as_array(input_offset), window)
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S16)
def depthwise_conv_wrapper_s16(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Convolves int16 `input` depthwise with an int8 `filter`, with int64 accumulators and int64 `bias[O]`."""
    window = make_filter_window(input, filter, stride, dilation, padding, output_shape)
    accumulators = accumulate_depthwise(input, filter, 0, window, use_int64_accumulator=True)
    unclamped = Requantizer(multiplier, shift, 0, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)
