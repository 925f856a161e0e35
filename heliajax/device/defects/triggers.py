"""A predicate for each defect, which tells whether a node triggers it. `table.py` names the operators and cores."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.device.defects.node_view import NodeView
from heliajax.graph.value import Value
from heliajax.kernels import dispatch_predicates
from heliajax.ops.activation import compute_activation_limits
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import quantize_multiplier
from heliajax.quant.scales import convert_to_float64

_BLOCK_LENGTH = 512
"""The number of products that the 16x8 kernels accumulate in 32 bits before adding them to 64 bits."""

_DEPTHWISE_CHANNEL_BLOCK = 124
"""The number of channels that the M55's optimized depthwise kernel processes at a time."""


def _count_output_pixels(view: NodeView) -> int:
    return math.prod(view.output.shape[1:3])


def _uses_int64_accumulator(view: NodeView) -> bool:
    return view.input_bits == 16 and (view.bias is None or view.has_int64_bias)


def _compute_real_multipliers(view: NodeView, result: Value) -> np.ndarray:
    """Returns the factors that requantize products of the node's first two operands to the scale of `result`."""
    scale_product = convert_to_float64(view.x.qparams.scale) * convert_to_float64(view.weights.qparams.scale)
    return np.asarray(scale_product / convert_to_float64(result.qparams.scale))


class _RowEdges(NamedTuple):
    """The left and right padding of a 1xN convolution, and the number of outputs whose windows touch it."""

    left: int
    right: int
    output_count: int

    @property
    def is_unsupported(self) -> bool:
        """Whether the 1xN kernels fail on this padding for every input size."""
        return self.right - self.left not in (0, 1) and (self.left, self.right) != (0, -1)


def _find_row_edges(view: NodeView, shapes: dispatch_predicates.Layer) -> _RowEdges | None:
    """Returns the row edges if the library selects its 1xN kernel for `shapes`, and otherwise `None`."""
    if dispatch_predicates.is_convolve_1x1(shapes) or not dispatch_predicates.is_convolve_1_x_n(shapes):
        return None
    left, right = view.paddings[1]
    stride = view.window.stride[1]
    return _RowEdges(left, right, math.ceil(abs(left) / stride) + math.ceil(abs(right) / stride))


def has_wrong_row_edge_s8(view: NodeView) -> bool:
    """The int8 1xN kernel always copies one column less than a window for the right edge, whatever the edge needs."""
    if view.input_bits != 8 or view.has_int4_weights:
        return False
    shapes = view.dispatch_shapes
    if view.op == "depthwise_conv_2d":
        # With one input channel and several output channels, the library runs it as a convolution.
        if view.x.shape[3] != 1 or view.output.shape[3] <= 1:
            return False
        shapes = replace(shapes, filter_shape=(*view.weights.shape[:3], 1))
    edges = _find_row_edges(view, shapes)
    if edges is None:
        return False
    stride = view.window.stride[1]
    copy_is_correct = stride == 1 or edges.right in (0, 1) or (edges.left == edges.right and edges.right % stride == 1)
    uses_fallback = edges.output_count > view.window.output[1]
    return edges.is_unsupported or not (copy_is_correct or uses_fallback)


def has_wrong_row_edge_s4(view: NodeView) -> bool:
    """The int4 1xN kernel has no fallback for short rows, and starts each edge on a byte boundary."""
    edges = _find_row_edges(view, view.dispatch_shapes) if view.has_int4_weights else None
    if edges is None:
        return False
    is_row_too_short = edges.output_count > view.window.output[1]
    is_edge_unaligned = edges.output_count > 0 and view.x.shape[3] % 2 == 1
    return edges.is_unsupported or is_row_too_short or is_edge_unaligned


def has_unsupported_groups(view: NodeView) -> bool:
    """The int16 and int4 convolution kernels ignore groups."""
    return not view.dispatch_shapes.ungrouped and (view.input_bits == 16 or view.has_int4_weights)


def is_grouped_without_bias(view: NodeView) -> bool:
    """Each group after the first adds an offset to the null bias pointer."""
    return view.bias is None and not view.dispatch_shapes.ungrouped


def lacks_bias_s16(view: NodeView) -> bool:
    """The input is int16 and the bias is absent."""
    return view.input_bits == 16 and view.bias is None


def has_odd_last_channel(view: NodeView) -> bool:
    """The DSP kernel's leftover output channel reads too far if its weights are longer than one block."""
    channel_count = view.weights.shape[0]
    row_length = math.prod(view.weights.shape[1:])
    has_unaligned_rows = row_length > _BLOCK_LENGTH and row_length % 4 != 0
    has_leftover_channel = channel_count % 2 == 1 and _count_output_pixels(view) > 1
    return _uses_int64_accumulator(view) and has_unaligned_rows and has_leftover_channel


def can_overflow_last_pixel(view: NodeView) -> bool:
    """A leftover pixel is accumulated in 32 bits, which the weights can overflow."""
    has_leftover_pixel = _count_output_pixels(view) % 2 == 1
    return _uses_int64_accumulator(view) and has_leftover_pixel and bool(view.peak_accumulators.max() >= 2**31)


def can_overflow_first_block(view: NodeView) -> bool:
    """A block overflows 32 bits only if every product is 2**22, which needs all its weights to be -128."""
    if not _uses_int64_accumulator(view):
        return False
    first_blocks = view.weight_rows[:, :_BLOCK_LENGTH]
    return first_blocks.shape[1] == _BLOCK_LENGTH and bool((first_blocks == -128).all(axis=1).any())


def _compute_peak_operand(x: Value, bits: int) -> np.ndarray:
    """Returns the largest magnitude of an operand minus its zero point. A constant counts with its own values."""
    zero_point = np.asarray(x.qparams.zero_point, np.float64)
    return np.abs(x.array - zero_point).max(initial=0) if x.constant else 2 ** (bits - 1) + np.abs(zero_point)


def _compute_peak_int32_accumulator(view: NodeView) -> np.ndarray:
    """Returns the largest magnitude of the node's 32-bit accumulators, or 0 if it has 64-bit ones."""
    if view.op in WEIGHTED_OPERATORS:
        if _uses_int64_accumulator(view):
            return np.zeros(())
        bias = np.abs(convert_to_float64(view.bias.array).ravel()) if view.bias and view.bias.constant else 0
        return np.asarray(view.peak_accumulators + bias)
    if view.op == "batch_matmul" and view.input_bits != 8:
        return np.zeros(())
    left_peak, right_peak = (_compute_peak_operand(x, view.input_bits) for x in view.inputs)
    term_count = 1 if view.op == "mul" else view.x.shape[-2 if view.attributes["adj_x"] else -1]
    return np.asarray(left_peak * right_peak * term_count)


def can_overflow_left_shift(view: NodeView) -> bool:
    """With single rounding, the M55 shifts the accumulator left by `shift + 1` without saturating."""
    if view.target.rounding != "single" or view.x.grid is None:
        return False
    _, shift = quantize_multiplier(_compute_real_multipliers(view, view.output))
    shifted_peak = _compute_peak_int32_accumulator(view) * 2.0 ** (shift + 1)
    return bool(((shift >= 0) & (shifted_peak >= 2**31)).any())


def _uses_optimized_depthwise_kernel(view: NodeView) -> bool:
    return view.dispatch_shapes.ungrouped and view.x.shape[0] == 1 and view.window.dilation == (1, 1)


def uses_optimized_depthwise_kernel_s4(view: NodeView) -> bool:
    """GCC 12.2 drops the lane mask with which this kernel separates the two weights of a byte."""
    return view.has_int4_weights and _uses_optimized_depthwise_kernel(view)


def has_many_channels_without_bias(view: NodeView) -> bool:
    """Each block of channels after the first adds an offset to the null bias pointer."""
    if view.bias is not None or view.input_bits != 8:
        return False
    has_several_blocks = view.x.shape[3] > _DEPTHWISE_CHANNEL_BLOCK
    return has_several_blocks and _count_output_pixels(view) >= 4 and _uses_optimized_depthwise_kernel(view)


def has_odd_depthwise_channels_s4(view: NodeView) -> bool:
    """The generic int4 depthwise kernel assumes that each tap starts on a byte boundary."""
    return view.has_int4_weights and view.x.shape[3] % 2 == 1 and not _uses_optimized_depthwise_kernel(view)


def _uses_direct_transpose_kernel(view: NodeView) -> bool:
    """Returns whether a transpose convolution runs in its own kernel, and not as a convolution."""
    has_few_channels = view.x.shape[3] <= dispatch_predicates.REVERSE_TCOL_EFFICIENT_THRESHOLD
    return view.input_bits == 8 and (has_few_channels or max(view.window.stride) > 2)


def has_long_spatial_axis(view: NodeView) -> bool:
    """The image's coordinates do not fit the kernel's 16-bit variables."""
    image_size = view.x.shape[1:3]
    if view.op == "depthwise_conv_2d":
        return max(image_size) >= 2**15
    if view.input_bits != 8:
        return False
    if view.op == "transpose_conv":
        dilated_size = np.multiply(image_size, view.window.stride)
        return not _uses_direct_transpose_kernel(view) and bool(dilated_size.max() >= 2**16)
    return max(image_size) >= 2**16


def has_top_padding_beyond_input(view: NodeView) -> bool:
    """More rows are cropped from the top than the input's height times the stride."""
    window = view.window
    return _uses_direct_transpose_kernel(view) and window.padding[0] > view.x.shape[1] * window.stride[0]


def has_stride_beyond_scratch(view: NodeView) -> bool:
    """The library computes the scratch buffer's size from the vertical stride instead of the horizontal one."""
    window = view.window
    return _uses_direct_transpose_kernel(view) and window.stride[1] > max(window.size[1], window.stride[0])


def has_cropped_rows(view: NodeView) -> bool:
    """The kernel writes `stride` output rows for each input row, even if the output has fewer."""
    window = view.window
    written_row_count = view.x.shape[1] * window.stride[0] - window.padding[0]
    return _uses_direct_transpose_kernel(view) and window.output[0] < written_row_count


def has_unaligned_top_padding(view: NodeView) -> bool:
    """The top padding is not a multiple of the vertical stride."""
    return _uses_direct_transpose_kernel(view) and view.window.padding[0] % view.window.stride[0] != 0


def has_output_beyond_taps(view: NodeView) -> bool:
    """Some outputs lie beyond the kernel's accumulation buffer."""
    window = view.window
    last_window_start = (np.array(view.x.shape[1:3]) - 1) * window.stride
    buffer_end = last_window_start + np.maximum(window.size, window.stride)
    output_end = np.add(window.padding, window.output)
    return _uses_direct_transpose_kernel(view) and bool((output_end > buffer_end).any())


def has_clamping_activation(view: NodeView) -> bool:
    """The fused activation's range is narrower than that of the output's dtype."""
    qparams = view.output.qparams
    limits = compute_activation_limits(qparams, view.attributes["activation"], view.target)
    activation_min, activation_max = map(int, limits)
    return (activation_min, activation_max) != (qparams.low, qparams.high)


def is_per_channel_s16(view: NodeView) -> bool:
    """The input is int16 and the weights have a scale per channel."""
    return view.input_bits == 16 and view.has_per_channel_weights


def has_int32_bias_s16(view: NodeView) -> bool:
    """The input is int16 and the bias is int32."""
    return view.input_bits == 16 and not _uses_int64_accumulator(view)


def has_per_channel_zero_point(view: NodeView) -> bool:
    """The weights have a scale per channel and a nonzero zero point."""
    return view.has_per_channel_weights and bool(view.weights.qparams.zero_point.any())


def has_low_scratch_index(view: NodeView) -> bool:
    """The path that copies one multiplier into a scratch buffer asserts that the buffer's index is 4 or more."""
    is_per_tensor_int8 = view.input_bits == view.weights.qparams.bits == 8 and not view.has_per_channel_weights
    runs_as_convolution = view.output.ndim > 2 and view.weights.shape[1] % 4 == 0
    return is_per_tensor_int8 and runs_as_convolution and view.scratch_index < 4


def has_rank_outside_2_to_4(view: NodeView) -> bool:
    """The output has fewer than two axes or more than four."""
    return not 2 <= view.output.ndim <= 4


def has_rank_5(view: NodeView) -> bool:
    """The output has more than four axes."""
    return view.output.ndim > 4


def has_rank_5_s8(view: NodeView) -> bool:
    """The output is int8 and has more than four axes."""
    return view.x.dtype == np.int8 and has_rank_5(view)


def has_long_fifth_axis_s8(view: NodeView) -> bool:
    """The kernel reads only the last four axes, which is harmless if the others have length 1."""
    return has_rank_5_s8(view) and math.prod(view.output.shape[:-4]) > 1


def has_column_broadcast(view: NodeView) -> bool:
    """One int8 operand has a single value for each row of the other."""
    if view.x.dtype != np.int8:
        return False
    left_shape, right_shape = ((1, 1, 1, *x.shape)[-3:] for x in view.inputs)
    for (height, width, depth), (_, other_width, _) in ((left_shape, right_shape), (right_shape, left_shape)):
        if height > 1 and width == depth == 1 and other_width > 1:
            return True
    return False


def _uses_matrix_transpose_kernel(view: NodeView) -> bool:
    """Returns whether the library treats a transpose as a swap of the last two axes."""
    permutation = view.attributes["permutation"]
    is_matrix_batch = len(permutation) == 2 or (len(permutation) == 4 and permutation[:2] == (0, 1))
    return view.x.dtype == np.int8 and is_matrix_batch


def is_identity_transpose(view: NodeView) -> bool:
    """The matrix kernel runs although the permutation keeps the order of the last two axes."""
    permutation = view.attributes["permutation"]
    return _uses_matrix_transpose_kernel(view) and permutation[-2] < permutation[-1] and min(view.x.shape[-2:]) > 1


def is_large_transpose(view: NodeView) -> bool:
    """The matrices exceed the kernel's 16-bit sizes, or Helium's 16-bit gather offsets over eight rows."""
    if not _uses_matrix_transpose_kernel(view):
        return False
    row_count, column_count = view.x.shape[-2:]
    max_gather_offset = (min(row_count, 8) - 1) * column_count
    return max(row_count, column_count, max_gather_offset) >= 2**16


def has_long_softmax_rows_s8(view: NodeView) -> bool:
    """Each term of the softmax sum is at most 2**19, and the final shift is too large for a sum of 2**28 or more."""
    return view.output.dtype.itemsize == 1 and view.x.shape[-1] >= 512


def has_single_class_s16(view: NodeView) -> bool:
    """Each row has one int16 value."""
    return view.input_bits == 16 and view.x.shape[-1] == 1


def has_long_softmax_rows_s16(view: NodeView) -> bool:
    """The smallest softmax sum that rounds up to 2**31 after normalization is 2**18 - 1."""
    return view.input_bits == 16 and view.x.shape[-1] * 32767 >= 2**18 - 1


def has_padding(view: NodeView) -> bool:
    """Any axis is padded."""
    return bool(np.any(view.attributes["margins"]))


def can_have_undefined_quotient(view: NodeView) -> bool:
    """The divisor can be 0, or the right shift can reach 32. The dividend's headroom alone is up to 31 bits."""
    dividend, divisor = view.inputs
    if dividend.grid is None:
        return False
    if not divisor.constant:
        return True
    magnitudes = np.abs(convert_to_float64(divisor.array) - divisor.qparams.zero_point)
    scale_product = convert_to_float64(divisor.qparams.scale) * convert_to_float64(view.output.qparams.scale)
    _, shift = quantize_multiplier(convert_to_float64(dividend.qparams.scale) / scale_product)
    return not magnitudes.all() or bool(np.log2(magnitudes.max(initial=1)) >= shift + 1)


def has_variable_state(view: NodeView) -> bool:
    """The LSTM's state persists between invocations. A constant initial state does not."""
    return not all(state.constant for state in view.inputs[-2:])


def has_state_zero_point(view: NodeView) -> bool:
    """The SVDF's state is int8 and has a nonzero zero point."""
    state = view.inputs[-1]
    return state.dtype == np.int8 and bool(state.qparams.zero_point != 0)


def can_overflow_state(view: NodeView) -> bool:
    """The SVDF's state is int8, and the feature weights can overflow it."""
    state = view.inputs[-1]
    if state.dtype != np.int8:
        return False
    peak_features = view.peak_accumulators * _compute_real_multipliers(view, state)
    return bool(peak_features.max() >= 127)
