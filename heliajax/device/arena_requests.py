"""The arena memory that each kernel requests on a 32-bit device, in a build that is optimized for speed."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from heliajax.device.arena_planner import align_size
from heliajax.device.defects.node_view import NodeView
from heliajax.kernels import dispatch_predicates as predicates
from heliajax.kernels.dispatch_predicates import Layer
from heliajax.quant import Target

_WORD = 4
_EVAL_TENSOR_BYTES = 12
_SOFTMAX_TABLE_BYTES = 2 * 513
# The Helium depthwise kernel gathers 4 windows of a block of 124 channels.
_DEPTHWISE_BYTES_PER_TAP = 4 * 124
# heliaCORE's 3x3 depthwise kernel needs this for repacked weights, in addition to one input row.
_DEPTHWISE_3X3_BYTES = 3024


def _expand_groups(sizes: dict[str, int]) -> dict[str, int]:
    return {builtin: size for builtins, size in sizes.items() for builtin in builtins.split()}


# The size of the struct that holds an operator's parsed options, where it exceeds one word.
_OPTIONS_BYTES = _expand_groups(
    {
        "CONCATENATION GATHER PACK UNPACK SVDF VAR_HANDLE": 8,
        "FULLY_CONNECTED TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM": 16,
        "STRIDED_SLICE": 24,
        "CONV_2D DEPTHWISE_CONV_2D": 28,
        "RESHAPE SQUEEZE": 36,
        "AVERAGE_POOL_2D MAX_POOL_2D": 40,
    }
)

# The size of a kernel's own struct, rounded up to the arena's alignment. Other kernels have none.
_KERNEL_STRUCT_BYTES = _expand_groups(
    {
        "CALL_ONCE L2_NORMALIZATION RELU6 SELECT_V2 SPACE_TO_BATCH_ND VAR_HANDLE LOGISTIC TANH": 16,
        "ABS CONCATENATION DEQUANTIZE DIV EMBEDDING_LOOKUP HARD_SWISH LEAKY_RELU LOG_SOFTMAX MIRROR_PAD": 32,
        "PRELU QUANTIZE RELU RSQRT SQRT": 32,
        "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL": 48,
        "MEAN SUM REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN": 48,
        "ADD_N AVERAGE_POOL_2D BATCH_MATMUL CUMSUM MAX_POOL_2D MUL SVDF": 48,
        "ADD CONV_2D DEPTHWISE_CONV_2D PAD PADV2 SOFTMAX SUB": 64,
        "FULLY_CONNECTED TRANSPOSE_CONV": 80,
        "STRIDED_SLICE": 96,
        "SQUARED_DIFFERENCE": 112,
        "ELU": 256,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": 912,
    }
)
_HELIA_KERNEL_STRUCT_BYTES = _KERNEL_STRUCT_BYTES | _expand_groups(
    {
        "ARG_MAX ARG_MIN RESIZE_NEAREST_NEIGHBOR RELU6": 32,
        "DEQUANTIZE HARD_SWISH RELU": 48,
        "BATCH_MATMUL SPLIT SPLIT_V SVDF": 64,
        "CONV_2D DEPTHWISE_CONV_2D": 80,
        "FULLY_CONNECTED TRANSPOSE_CONV": 96,
        "SQUARED_DIFFERENCE": 128,
        "LOGISTIC TANH": 272,
        "UNIDIRECTIONAL_SEQUENCE_LSTM": 944,
    }
)


class Requests(NamedTuple):
    """The sizes in bytes of the buffers that a node requests, apart from its structs.

    Attributes:
        scratch: The buffers that are live only while the node runs, in the order of the requests.
        persistent: The buffers that last as long as the interpreter.
    """

    scratch: tuple[int, ...] = ()
    persistent: tuple[int, ...] = ()


def _uses_helia(target: Target) -> bool:
    return target.record.library == "helia_core"


def get_struct_bytes(builtin: str, target: Target) -> int:
    """Returns the size of the options and of the kernel's struct of an operator, named as in the TFLite schema."""
    kernel_sizes = _HELIA_KERNEL_STRUCT_BYTES if _uses_helia(target) else _KERNEL_STRUCT_BYTES
    return _OPTIONS_BYTES.get(builtin, _WORD) + kernel_sizes.get(builtin, 0)


def _omit_empty(*sizes: int) -> tuple[int, ...]:
    return tuple(size for size in sizes if size)


def _get_channel_bytes(view: NodeView) -> int:
    """Returns the size of one 32-bit value for each output channel."""
    return _WORD * view.output.shape[-1]


def _list_convolution_tables(view: NodeView) -> tuple[int, ...]:
    """Returns the sizes of the multipliers and shifts, and of the weight sums that heliaRT keeps for Helium."""
    has_sums = _uses_helia(view.target) and view.target.core == "m55" and view.input_bits == 8
    return (_get_channel_bytes(view),) * (2 + (has_sums and not view.has_int4_weights))


def _compute_im2col_bytes(patch_size: int, core: str, element_size: int = 1) -> int:
    """Returns the size of 4 patches in whole Helium vectors, or on other cores of 2 patches of int16."""
    if core == "m55":
        return 4 * align_size(patch_size * element_size)
    return 4 * (align_size(patch_size, 4) if element_size == 1 else patch_size)


def _compute_1_x_n_bytes(layer: Layer, target: Target) -> int | None:
    """Returns the scratch size of the int8 1xN kernel on Helium, or `None` if the general kernel runs instead."""
    if not (predicates.is_convolve_1_x_n(layer) and predicates.convolve_1_x_n_s8_padding_supported(layer)):
        return None
    filter_width, stride, _, left_padding, output_width = (width for _, width in layer.window)
    if _uses_helia(target):
        padded_count = max(*predicates.convolve_1_x_n_padded_columns(layer), 1)
        return ((padded_count - 1) * stride + filter_width) * layer.depth
    input_width = layer.input_shape[2]
    right_padding = max(layer.window.get_paddings(layer.input_shape)[1][1], 0)
    right_count = math.ceil(right_padding / stride)
    if math.ceil(left_padding / stride) + right_count > output_width:
        return None
    right_start = stride * (output_width - right_count) - left_padding
    left_columns = min(filter_width, input_width) + left_padding
    right_columns = max(input_width - right_start, 0) + right_padding
    return max(left_columns, right_columns) * layer.depth


def _compute_int8_convolution_bytes(layer: Layer, target: Target, is_int4: bool = False) -> int:
    if predicates.is_convolve_1x1(layer):
        return 0
    if target.core == "m55" and (size := _compute_1_x_n_bytes(layer, target)) is not None:
        if not is_int4:
            return size
        if layer.depth % 2 == 0 and predicates.convolve_1_x_n_padding_supported(layer):
            return 0
    return _compute_im2col_bytes(layer.depth * math.prod(layer.window.size), target.core)


def _list_unpacked_weights(view: NodeView) -> tuple[int, ...]:
    """Returns the size of the buffer that a reference kernel unpacks int4 weights into, if there is one."""
    return (view.weights.size,) if view.has_int4_weights else ()


def _request_convolution(view: NodeView) -> Requests:
    layer, target = view.dispatch_shapes, view.target
    if target.core == "reference" or (_uses_helia(target) and view.has_int4_weights and not layer.ungrouped):
        return Requests(_list_unpacked_weights(view), _list_convolution_tables(view))
    if view.input_bits == 16:
        size = _compute_im2col_bytes(layer.depth * math.prod(layer.window.size), target.core, element_size=2)
    else:
        size = _compute_int8_convolution_bytes(layer, target, view.has_int4_weights)
    return Requests(_omit_empty(size), _list_convolution_tables(view))


def _compute_depthwise_bytes(view: NodeView) -> int:
    layer, target, window = view.dispatch_shapes, view.target, view.window
    tap_count = math.prod(window.size)
    is_helium, is_helia = target.core == "m55", _uses_helia(target)
    widened_window_bytes = 2 * layer.depth * tap_count
    if view.input_bits == 16:
        if not is_helia or target.core == "portable" or not predicates.use_fast_dw_conv_s16_function(layer):
            return 0
        return 4 * widened_window_bytes + 8 if is_helium else widened_window_bytes

    is_int8 = not view.has_int4_weights
    channel_count = view.output.shape[3]
    if is_helium and is_int8 and layer.depth == 1 < channel_count:
        # The layer runs as a convolution, on a transposed copy of the weights.
        convolution = replace(layer, filter_shape=(channel_count, *window.size, 1))
        return _compute_int8_convolution_bytes(convolution, target) + view.weights.size + 16
    takes_dilation = is_helia and is_int8 and predicates.dw_conv_opt_dilation_supported(layer)
    if layer.depth != channel_count or layer.input_shape[0] != 1 or not (window.dilation == (1, 1) or takes_dilation):
        return 0
    is_3x3 = is_int8 and window.size == (3, 3) and max(window.padding) <= 1
    if not is_helium:
        return 0 if is_3x3 or (is_int8 and target.core == "portable") else widened_window_bytes
    size = _DEPTHWISE_BYTES_PER_TAP * tap_count
    if is_helia and is_3x3 and layer.depth >= 16:
        return max(size, _DEPTHWISE_3X3_BYTES + layer.input_shape[2] * layer.depth)
    return size


def _request_depthwise(view: NodeView) -> Requests:
    is_reference = view.target.core == "reference"
    scratch = _list_unpacked_weights(view) if is_reference else _omit_empty(_compute_depthwise_bytes(view))
    return Requests(scratch, _list_convolution_tables(view))


def _request_transpose_convolution(view: NodeView) -> Requests:
    tables = _list_convolution_tables(view)
    is_helia = _uses_helia(view.target)
    if view.input_bits == 16:
        return Requests(() if is_helia else (8 * view.output.size,), tables)
    if view.target.core == "reference":
        return Requests((_WORD * view.output.size,), tables)
    stride = view.window.stride
    filter_height, filter_width, depth = view.weights.shape[1:]
    row_width = (view.x.shape[2] - 1) * stride[1] + max(filter_width, stride[1])
    rolling_bytes = row_width * max(filter_height, stride[0]) * _get_channel_bytes(view)
    if max(stride) > 2 or depth <= predicates.REVERSE_TCOL_EFFICIENT_THRESHOLD:
        return Requests((rolling_bytes, 0), tables)
    im2col_bytes = _compute_im2col_bytes(filter_height * filter_width * depth, view.target.core)
    return Requests((max(im2col_bytes, rolling_bytes * is_helia), view.weights.size + 16), tables)


def _request_fully_connected(view: NodeView) -> Requests:
    channel_bytes = _get_channel_bytes(view)
    is_per_channel = view.has_per_channel_weights
    tables = (channel_bytes, channel_bytes) if is_per_channel else ()
    is_helia = _uses_helia(view.target)
    if view.target.core == "reference":
        return Requests(_list_unpacked_weights(view), tables)
    if view.input_bits == 16 or view.has_int4_weights:
        return Requests((channel_bytes,) if is_helia and is_per_channel else (), tables)
    runs_as_convolution = view.output.ndim > 2 and view.weights.shape[-1] % 4 == 0
    scratch = (2 * channel_bytes,) if runs_as_convolution and not is_per_channel else ()
    if view.target.core != "m55" or (runs_as_convolution and not is_helia):
        return Requests(scratch, tables)
    if view.weights.constant and (view.bias is None or view.bias.constant):
        return Requests(scratch, (*tables, channel_bytes))
    return Requests((*scratch, channel_bytes), tables)


def _get_dims_bytes(rank: int) -> int:
    return _WORD * (rank + 1)


def _request_batch_matmul(view: NodeView) -> Requests:
    quantization_bytes = 28
    persistent = [_get_dims_bytes(view.output.ndim), quantization_bytes]
    needs_transpose = (view.attributes.get("adj_x"), not view.attributes.get("adj_y"))
    for operand, is_transposed in zip(view.inputs, needs_transpose, strict=True):
        if is_transposed:
            persistent += [_EVAL_TENSOR_BYTES, _get_dims_bytes(operand.ndim), operand.nbytes]
    has_sums = view.target.core == "m55" and view.input_bits == 8
    return Requests((_get_channel_bytes(view),) if has_sums else (), tuple(persistent))


def _request_lstm(view: NodeView) -> Requests:
    cell_state = view.inputs[-1]
    if view.target.core == "reference":
        return Requests((cell_state.nbytes,) * 4)
    bias_bytes = _get_channel_bytes(view) * view.input_bits // 8
    return Requests((cell_state.nbytes,) * 3, (bias_bytes,) * 8)


def _request_svdf(view: NodeView) -> Requests:
    filter_bytes = _WORD * view.weights.shape[0]
    scratch = (view.x.shape[0] * filter_bytes, _WORD * view.output.size)
    return Requests(scratch, (filter_bytes,) if view.target.core == "m55" else ())


def _request_reduction(view: NodeView) -> Requests:
    axis = view.attributes["axis"]
    indices = (_WORD * view.x.ndim, _WORD * (len(axis) if isinstance(axis, tuple) else 1))
    return Requests((_WORD * view.output.size, *indices) if view.op in ("mean", "sum") else indices)


def _request_add_n(view: NodeView) -> Requests:
    # The reference core stands for the `tflite-micro` package, which has 64-bit pointers.
    pointer_size = 8 if view.target.core == "reference" else _WORD
    return Requests((pointer_size * len(view.inputs),))


def _request_resize(view: NodeView) -> Requests:
    return Requests((_WORD * sum(view.output.shape[1:3]),) if _uses_helia(view.target) else ())


def _request_concatenation(view: NodeView) -> Requests:
    return Requests(persistent=(_WORD * len(view.inputs),) * 2 if _uses_helia(view.target) else ())


def _request_split(view: NodeView) -> Requests:
    count = view.attributes["count"] if view.op == "split" else len(view.attributes["sizes"])
    return Requests(persistent=(_WORD * count,) if _uses_helia(view.target) else ())


_REQUEST_FUNCTIONS: dict[str, Callable[[NodeView], Requests]] = {
    "conv_2d": _request_convolution,
    "depthwise_conv_2d": _request_depthwise,
    "transpose_conv": _request_transpose_convolution,
    "fully_connected": _request_fully_connected,
    "batch_matmul": _request_batch_matmul,
    "unidirectional_sequence_lstm": _request_lstm,
    "svdf": _request_svdf,
    "add_n": _request_add_n,
    "resize_nearest_neighbor": _request_resize,
    "concatenate": _request_concatenation,
    "average_pool_2d": lambda view: Requests((_get_channel_bytes(view),) if view.target.core == "m4" else ()),
    "softmax": lambda view: Requests(persistent=(_SOFTMAX_TABLE_BYTES,) * 2 if view.input_bits == 16 else ()),
    "mirror_pad": lambda view: Requests((_WORD * view.x.ndim,) * 2),
    **dict.fromkeys(["split", "split_v"], _request_split),
    **dict.fromkeys(["mean", "sum", "reduce_max", "reduce_min", "reduce_all", "reduce_any"], _request_reduction),
    # These kernels copy their output's shape.
    **dict.fromkeys(
        ["depth_to_space", "space_to_depth", "gather", "gather_nd", "embedding_lookup"],
        lambda view: Requests(persistent=(_get_dims_bytes(view.output.ndim),)),
    ),
}


def list_requests(view: NodeView) -> Requests:
    """Returns the scratch and persistent buffers of a node on `view.target`."""
    return _REQUEST_FUNCTIONS[view.op](view) if view.op in _REQUEST_FUNCTIONS else Requests()
