"""Rewrites of convolutions and fully connected layers.

Each returns an expression that gives the same integers as the node under its target, or `None` if it cannot.
"""

import math
from dataclasses import replace

import numpy as np

from heliajax.device.defects.node_view import NodeView
from heliajax.device.defects.shape_rewrites import make_bound
from heliajax.graph.value import (
    ABSENT,
    Value,
    make_axis_slice,
    make_concatenation,
    make_pad,
    make_quantized_constant,
    make_reshape,
    make_slice,
)
from heliajax.kernels.window import Pair
from heliajax.ops.activation import compute_activation_limits
from heliajax.quant import Grid
from heliajax.quant.scales import convert_to_float64, round_intermediate

_MAX_GROUP_CONVOLUTIONS = 8
"""The most convolutions that a grouped one is split into. The device concatenates at most ten tensors."""

_MAX_WEIGHT_COUNT = 2**24
"""No filter is extended with zeros beyond this size, which no microcontroller holds."""

_MAX_SPLIT_WINDOW_EXTENT = 2**14
"""With a larger window, each half of a split convolution would read almost as much input as the whole."""


def _has_constant_parameters(view: NodeView) -> bool:
    return all(operand is ABSENT or operand.constant for operand in view.inputs[1:])


def _select_channels(constant: Value | None, channels: np.ndarray) -> Value:
    """Returns the output `channels` of a bias or of a convolution's weights, each with its scale."""
    if constant is None:
        return ABSENT
    qparams = constant.grid
    if qparams and qparams.axis is not None:
        qparams = replace(qparams, scale=qparams.scale[channels], zero_point=qparams.zero_point[channels])
    return constant.copy_with_data(constant.array[channels], grid=qparams)


def crop_to_output(view: NodeView, y: Value, top_left: Pair = (0, 0)) -> Value:
    """Returns the block of the NHWC image `y` that starts at `top_left` and has the node's output shape."""
    begin = (0, *top_left, 0)
    return make_slice(y, begin, np.add(begin, view.output.shape))


def _make_valid_convolution(view: NodeView, begin: Pair, size: Pair) -> Value:
    """Returns a VALID convolution for the `size` outputs from `begin`, over exactly the input that they read."""
    window = view.window
    top = window.padding[0] - begin[0] * window.stride[0]
    left = window.padding[1] - begin[1] * window.stride[1]
    height_padding, width_padding = window._replace(padding=(top, left), output=size).get_paddings(view.x.shape)
    x = make_pad(view.x, [(0, 0), height_padding, width_padding, (0, 0)])
    batch_size, _, _, channel_count = view.output.shape
    return view.output.copy_with(x, shape=(batch_size, *size, channel_count), padding="VALID")


def make_padding_explicit(view: NodeView) -> Value:
    """Pads or crops the input first, so that every window lies inside it and the last window ends at its edge."""
    return _make_valid_convolution(view, (0, 0), view.window.output)


def split_longer_axis(view: NodeView) -> Value | None:
    """Computes each half of the longer spatial axis from its own part of the input."""
    if view.op == "transpose_conv" or view.has_position_dependent_rounding:
        return None
    window = view.window
    height, width = window.output
    spatial_axis = int(np.argmax(view.x.shape[1:3]))
    if spatial_axis == 0:
        first_size, second_begin = (height // 2, width), (height // 2, 0)
    else:
        first_size, second_begin = (height, width // 2), (0, width // 2)
    if not all(first_size) or window.size[spatial_axis] * window.dilation[spatial_axis] > _MAX_SPLIT_WINDOW_EXTENT:
        return None
    second_size = (height - second_begin[0], width - second_begin[1])
    first_half = _make_valid_convolution(view, (0, 0), first_size)
    second_half = _make_valid_convolution(view, second_begin, second_size)
    return make_concatenation([first_half, second_half], spatial_axis + 1)


def make_pixel_count_even(view: NodeView) -> Value:
    """Computes one more row or column, whichever is shorter, and slices it off."""
    height, width = view.window.output
    size = (height + 1, width) if height >= width else (height, width + 1)
    return crop_to_output(view, _make_valid_convolution(view, (0, 0), size))


def make_channel_count_even(view: NodeView) -> Value | None:
    """Computes the last output channel twice, and slices off the copy."""
    if not _has_constant_parameters(view):
        return None
    *leading_shape, channel_count = view.output.shape
    channels = np.minimum(np.arange(channel_count + 1), channel_count - 1)
    weights = _select_channels(view.weights, channels)
    bias = _select_channels(view.bias, channels)
    extended = view.output.copy_with(view.x, weights, bias, shape=(*leading_shape, len(channels)))
    return crop_to_output(view, extended)


def _make_zero_bias(view: NodeView) -> Value:
    """Returns a bias of zeros. Its width selects the rounding of a 16x8 convolution, so it is the accumulator's."""
    scale = np.maximum(view.x.qparams.scale * view.weights.qparams.scale, np.finfo(np.float32).tiny)
    qparams = Grid.of(scale, 0, view.accumulator_bits, axis=0 if scale.ndim else None)
    return make_quantized_constant(np.zeros(view.output.shape[-1], qparams.dtype), qparams)


def add_zero_bias(view: NodeView) -> Value:
    """Adds a bias of zeros."""
    return view.output.copy_with(view.x, view.weights, _make_zero_bias(view))


def widen_weights_to_int8(view: NodeView) -> Value | None:
    """Stores the same int4 weights in whole bytes."""
    weights = view.weights
    if not weights.constant:
        return None
    widened = weights.copy_with_data(weights.array, grid=replace(weights.qparams, bits=8))
    return view.output.copy_with(view.x, widened)


def split_groups(view: NodeView) -> Value | None:
    """Computes one convolution per group. Many groups are merged into a few, with block-diagonal weights."""
    channel_count, height, width, group_depth = view.weights.shape
    group_count = view.x.shape[3] // group_depth
    merged_weight_count = view.weights.size * (group_count // _MAX_GROUP_CONVOLUTIONS)
    if not _has_constant_parameters(view) or merged_weight_count > _MAX_WEIGHT_COUNT:
        return None

    convolution = view.output
    if view.has_position_dependent_rounding:
        # The grouped kernel rounds the image as one sequence of pixels. The ungrouped kernels do so only for an
        # unpadded input, and for a 1x1 filter only if it is dilated.
        convolution = make_padding_explicit(view)
        if height == width == 1:
            convolution = convolution.copy_with(dilation=(2, 2))

    channels_by_group = np.arange(channel_count).reshape(group_count, -1)
    results = []
    for groups in np.array_split(np.arange(group_count), min(group_count, _MAX_GROUP_CONVOLUTIONS)):
        channels = channels_by_group[groups].ravel()
        weights = _select_channels(view.weights, channels)
        group_mask = np.eye(len(groups), dtype=np.int8).repeat(channel_count // group_count, axis=0)
        block_diagonal = weights.array[..., None, :] * group_mask[:, None, None, :, None]
        weights = weights.copy_with_data(block_diagonal.reshape(len(channels), height, width, -1))
        first_input_channel = int(groups[0]) * group_depth
        input_depth = len(groups) * group_depth
        x = make_axis_slice(convolution.args[0], 3, first_input_channel, first_input_channel + input_depth)
        bias = _select_channels(view.bias, channels)
        results.append(convolution.copy_with(x, weights, bias, shape=(*view.output.shape[:3], len(channels))))
    return make_concatenation(results, 3)


def extract_output_crop(view: NodeView) -> Value | None:
    """Computes a transpose convolution with VALID padding, then slices it.

    Zero taps extend the filter until it spans the stride and reaches every output.
    """
    window = view.window
    last_window_start = (np.array(view.x.shape[1:3]) - 1) * window.stride
    extent_to_last_output = np.add(window.padding, window.output) - last_window_start
    filter_size = np.max([window.size, window.stride, extent_to_last_output], axis=0)
    added_rows, added_columns = filter_size - window.size
    weights = view.weights
    if added_rows or added_columns:
        weight_count = math.prod([weights.shape[0], *filter_size.tolist(), weights.shape[3]])
        if not weights.constant or weight_count > _MAX_WEIGHT_COUNT:
            return None
        weights = weights.copy_with_data(np.pad(weights.array, ((0, 0), (0, added_rows), (0, added_columns), (0, 0))))
    shape = (view.x.shape[0], *(last_window_start + filter_size).tolist(), view.output.shape[3])
    uncropped = view.output.copy_with(view.x, weights, shape=shape, padding="VALID", output_shape=shape)
    return crop_to_output(view, uncropped, window.padding)


def unfuse_activation(view: NodeView) -> Value:
    """Applies the fused activation afterwards, as a MAXIMUM and a MINIMUM."""
    qparams = view.output.qparams
    limits = compute_activation_limits(qparams, view.attributes["activation"], view.target)
    activation_min, activation_max = map(int, limits)
    y = view.output.copy_with(activation=None)
    if activation_min > qparams.low:
        y = make_bound("maximum", y, activation_min)
    if activation_max < qparams.high:
        y = make_bound("minimum", y, activation_max)
    return y


def convert_to_pointwise_convolution(view: NodeView) -> Value | None:
    """Computes a fully connected layer as a 1x1 convolution, unless that would change its multiplier.

    A convolution always multiplies its scales in float64. A per-tensor fully connected layer may do so in float32.
    """
    scale_product = convert_to_float64(view.x.qparams.scale) * convert_to_float64(view.weights.qparams.scale)
    has_same_multiplier = scale_product.size > 1 or round_intermediate(scale_product, view.target) == scale_product
    if not (view.weights.constant and has_same_multiplier):
        return None
    channel_count, depth = view.weights.shape
    row_count = math.prod(view.output.shape[:-1])
    image = make_reshape(view.x, (1, row_count, 1, depth))
    weights = view.weights.copy_with_data(view.weights.array[:, None, None])
    bias = view.bias or _make_zero_bias(view)
    attributes = {
        "stride": (1, 1),
        "dilation": (1, 1),
        "padding": "VALID",
        "int32_bias": False,
        "joint_batch": False,
        "activation": view.attributes["activation"],
    }
    fully_connected = view.output.copy_with(image, weights, bias, shape=(1, row_count, 1, channel_count))
    convolution = replace(fully_connected, op="conv_2d", attributes=attributes)
    return make_reshape(convolution, view.output.shape)


def flatten_output_rows(view: NodeView) -> Value:
    """Computes a fully connected layer with an output of two axes. The operator takes its input in any shape."""
    *leading_shape, channel_count = view.output.shape
    rows = view.output.copy_with(shape=(math.prod(leading_shape), channel_count), keepdims=False)
    return make_reshape(rows, view.output.shape)
