"""Converts JAX's general convolution, matrix product and window reduction to the device's operators and layouts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from heliajax.errors import require
from heliajax.graph.ir import Shape
from heliajax.graph.value import Value, make_constant, make_pad, make_reshape, make_slice, make_transpose
from heliajax.kernels.window import Pair, Window


def _to_height_and_width(sizes: Sequence[int]) -> Pair:
    """Returns one or two spatial sizes as `(height, width)`. A single axis is the width of an image of height 1."""
    height, width = (1, *map(int, sizes))[-2:]
    return height, width


def _to_nhwc_paddings(spatial_paddings: Sequence[Sequence[int]]) -> list[Sequence[int]]:
    """Returns the `(before, after)` paddings of one or two spatial axes as those of an NHWC image."""
    height, width = [(0, 0), *spatial_paddings][-2:]
    return [(0, 0), height, width, (0, 0)]


def _make_weighted(op: str, x: Value, weights: np.ndarray, shape: Shape, name: str, **attributes: Any) -> Value:
    """Returns a weighted operator with a bias of zeros, into which a later bias can be folded."""
    bias = make_constant(np.zeros(shape[-1]))
    return Value(op, (x, make_constant(weights), bias), shape, attributes, name=name)


def _make_transpose_conv(
    x: Value, weights: np.ndarray, stride: Pair, dilation: Pair, paddings: list[Sequence[int]], name: str
) -> Value:
    """Returns the convolution of `x` dilated by `stride` as the device's transpose convolution.

    Compared with JAX's form, the device's filter is flipped and undilated, and its padding crops the output.
    """
    batch_size, input_size = x.shape[0], np.array(x.shape[1:3])
    channel_count = len(weights)
    extent = (np.array(weights.shape[1:3]) - 1) * dilation + 1
    dense_weights = np.zeros((channel_count, *extent, weights.shape[3]))
    dense_weights[:, :: dilation[0], :: dilation[1]] = weights[:, ::-1, ::-1]
    crop = extent[:, None] - 1 - np.array(paddings[1:3])
    # Zero taps extend the filter to the outputs that no tap reaches, so that they still get the bias.
    dense_weights = np.pad(dense_weights, [(0, 0), *np.maximum(-crop, 0), (0, 0)])
    crop = np.maximum(crop, 0)
    uncropped_size = (input_size - 1) * stride + dense_weights.shape[1:3]

    def make_operator(size: np.ndarray, padding: str) -> Value:
        shape = (batch_size, *size.tolist(), channel_count)
        return _make_weighted(
            "transpose_conv", x, dense_weights, shape, name, stride=stride, padding=padding, output_shape=shape
        )

    same = make_operator(uncropped_size - crop.sum(axis=1), "SAME")
    same_window = Window.of(same.shape, dense_weights.shape[1:3], stride, (1, 1), "SAME")
    if same.shape[1:3] == tuple(input_size * stride) and same_window.padding == tuple(crop[:, 0]):
        return same
    begin = (0, *crop[:, 0], 0)
    end = (batch_size, *(uncropped_size - crop[:, 1]), channel_count)
    return make_slice(make_operator(uncropped_size, "VALID"), begin, end)


def _make_nhwc_convolution(image: Value, weights: np.ndarray, name: str, params: Mapping[str, Any]) -> Value:
    """Returns the convolution of an NHWC `image` with OHWI `weights`."""
    stride = _to_height_and_width(params["window_strides"])
    input_dilation = _to_height_and_width(params["lhs_dilation"])
    dilation = _to_height_and_width(params["rhs_dilation"])
    paddings = _to_nhwc_paddings(params["padding"])
    group_count = params["feature_group_count"]
    if input_dilation != (1, 1):
        require(group_count == 1, "the device has no grouped transpose convolution; resize, then convolve")
        require(stride == (1, 1), "the device has no convolution with both input dilation and strides; resize first")
        return _make_transpose_conv(image, weights, input_dilation, dilation, paddings, name)

    image = make_pad(image, paddings)
    window = Window.of(image.shape, weights.shape[1:3], stride, dilation, "VALID")
    shape = (image.shape[0], *window.output, len(weights))
    attributes = {"stride": stride, "dilation": dilation, "padding": "VALID"}
    if group_count > 1 and group_count == image.shape[3]:
        return _make_weighted("depthwise_conv_2d", image, weights.transpose(3, 1, 2, 0), shape, name, **attributes)
    return _make_weighted("conv_2d", image, weights, shape, name, **attributes)


def convert_convolution(x: Value, kernel: Value, name: str, params: Mapping[str, Any]) -> Value:
    """Converts `lax.conv_general_dilated` with the primitive's `params`."""
    require(kernel.constant, "the device's filters are constants; use a matrix product of patches")
    require(x.ndim in (3, 4), "the device convolves over one or two axes; use 2-D and 1-D convolutions in turn")
    require(params["batch_group_count"] == 1, "the device has no batch groups; use feature_group_count")
    # Each specification lists the batch axis, the channel axis and the spatial axes. The device's channels are last.
    input_axes, kernel_axes, output_axes = ((spec[0], *spec[2:], spec[1]) for spec in params["dimension_numbers"])
    weights = kernel.array.transpose(kernel_axes)
    weights = weights.reshape(len(weights), *_to_height_and_width(weights.shape[1:-1]), -1)

    x = make_transpose(x, input_axes)
    image = make_reshape(x, (x.shape[0], *_to_height_and_width(x.shape[1:-1]), x.shape[-1]))
    y = _make_nhwc_convolution(image, weights, name, params)
    y = make_reshape(y, (y.shape[0], *y.shape[1 - x.ndim :]))
    return make_transpose(y, np.argsort(output_axes))


def _move_contracted_axes_last(x: Value, contracted_axes: Sequence[int], batch_axes: Sequence[int]) -> Value:
    """Returns `x` with its batch axes first, then its free axes, then all its contracted axes merged into one."""
    free_axes = [axis for axis in range(x.ndim) if axis not in (*contracted_axes, *batch_axes)]
    leading_axes = [*batch_axes, *free_axes]
    depth = math.prod(x.shape[axis] for axis in contracted_axes)
    transposed = make_transpose(x, [*leading_axes, *contracted_axes])
    return make_reshape(transposed, (*transposed.shape[: len(leading_axes)], depth))


def _make_fully_connected(x: Value, weights: Value, name: str) -> Value:
    """Returns the contraction of the last axes of `x` and `weights`, with the free axes of `x` first."""
    depth = x.shape[-1]
    matrix = weights.array.reshape(-1, depth)
    row_shape = x.shape[:-1] or (1,)
    rows = make_reshape(x, (*row_shape, depth))
    y = _make_weighted("fully_connected", rows, matrix, (*row_shape, len(matrix)), name)
    return make_reshape(y, (*x.shape[:-1], *weights.shape[:-1]))


def convert_dot(left: Value, right: Value, name: str, params: Mapping[str, Any]) -> Value:
    """Converts `lax.dot_general`: to a fully connected layer if an operand is a constant and there is no batch axis."""
    contracted_axes, batch_axes = params["dimension_numbers"]
    left = _move_contracted_axes_last(left, contracted_axes[0], batch_axes[0])
    right = _move_contracted_axes_last(right, contracted_axes[1], batch_axes[1])
    batch_rank = len(batch_axes[0])
    if not batch_rank and left.constant:
        y = _make_fully_connected(right, left, name)
        return make_transpose(y, np.roll(range(y.ndim), left.ndim - 1))
    if not batch_rank and right.constant:
        return _make_fully_connected(left, right, name)

    batch_shape = left.shape[:batch_rank]
    if batch_rank > 2:
        batch_shape = (math.prod(batch_shape),)
    left_matrices, right_matrices = (
        make_reshape(x, (*batch_shape, math.prod(x.shape[batch_rank:-1]), x.shape[-1])) for x in (left, right)
    )
    shape = (*left_matrices.shape[:-1], right_matrices.shape[-2])
    y = Value("batch_matmul", (left_matrices, right_matrices), shape, {"adj_y": True}, name=name)
    return make_reshape(y, (*left.shape[:-1], *right.shape[batch_rank:-1]))


def convert_reduce_window(op: str, x: Value, params: Mapping[str, Any]) -> Value:
    """Converts `lax.reduce_window` to `op`, which is `"max_pool_2d"` or the intermediate `"window_sum"`."""
    sizes, strides, paddings = params["window_dimensions"], params["window_strides"], params["padding"]
    is_dilated = max(*params["base_dilation"], *params["window_dilation"]) > 1
    require(not is_dilated, "the device's pools have no dilation; use a strided slice, or a depthwise convolution")
    pooled_axes = [axis for axis in range(x.ndim) if (sizes[axis], strides[axis], *paddings[axis]) != (1, 1, 0, 0)]
    require(len(pooled_axes) <= 2, "the device pools over one or two axes; pool twice")
    if not pooled_axes:
        return x
    if x.ndim == 4 and pooled_axes in ([1], [2]):
        # The operand is already an NHWC image, and needs no transpose.
        pooled_axes = [1, 2]

    batch_axes = [axis for axis in range(x.ndim) if axis not in pooled_axes]
    channel_axes = [batch_axes.pop()] if len(batch_axes) > 1 else []
    permutation = [*batch_axes, *pooled_axes, *channel_axes]
    batch_shape = [x.shape[axis] for axis in batch_axes]
    channel_shape = [x.shape[axis] for axis in channel_axes]
    image_size, window_size, stride = (
        _to_height_and_width([values[axis] for axis in pooled_axes]) for values in (x.shape, sizes, strides)
    )

    image_shape = (math.prod(batch_shape), *image_size, math.prod(channel_shape))
    image = make_reshape(make_transpose(x, permutation), image_shape)
    fill_value = -np.inf if op == "max_pool_2d" else 0.0
    image = make_pad(image, _to_nhwc_paddings([paddings[axis] for axis in pooled_axes]), fill_value)
    output_size = Window.of(image.shape, window_size, stride, (1, 1), "VALID").output
    attributes = {"size": window_size, "stride": stride, "padding": "VALID"}
    y = Value(op, (image,), (image.shape[0], *output_size, image.shape[3]), attributes)
    y = make_reshape(y, (*batch_shape, *output_size[-len(pooled_axes) :], *channel_shape))
    return make_transpose(y, np.argsort(permutation))
