"""The version of each operator: the first one in which LiteRT has the operator's types and options.

TFLite Micro ignores versions. LiteRT rejects a version that it does not know, instead of failing inside a kernel.
"""

from collections.abc import Callable, Sequence

from heliajax.graph import Graph, Node, Tensor
from heliajax.ops import OPERATORS

_INT8_ONLY = {"int8": 2}
_INT16_IN_VERSION_3 = {"int8": 2, "int16": 3}
_INT16_IN_VERSION_4 = {"int8": 2, "int16": 4}

# By the type of the data operand. Any other operator or type has version 1.
_VERSIONS_BY_DTYPE = {
    **dict.fromkeys(
        (
            *("ARG_MAX", "ARG_MIN", "DEPTH_TO_SPACE", "SPACE_TO_DEPTH", "GREATER", "LESS_EQUAL", "L2_NORMALIZATION"),
            *("LOG_SOFTMAX", "SPLIT_V", "SQUARED_DIFFERENCE", "STRIDED_SLICE", "SUM"),
        ),
        _INT8_ONLY,
    ),
    **dict.fromkeys(
        (
            *("ABS", "ADD", "AVERAGE_POOL_2D", "BATCH_MATMUL", "CONCATENATION", "DEQUANTIZE", "GREATER_EQUAL", "LESS"),
            *("LOGISTIC", "MAX_POOL_2D", "MEAN", "MIRROR_PAD", "PACK", "PAD", "PADV2", "REDUCE_MAX", "REDUCE_MIN"),
            *("RELU", "RELU6", "RSQRT", "SOFTMAX", "TANH"),
        ),
        _INT16_IN_VERSION_3,
    ),
    **dict.fromkeys(
        (
            *("BATCH_TO_SPACE_ND", "SPACE_TO_BATCH_ND", "MAXIMUM", "MINIMUM", "MUL", "NOT_EQUAL", "RESIZE_BILINEAR"),
            *("RESIZE_NEAREST_NEIGHBOR", "SLICE"),
        ),
        _INT16_IN_VERSION_4,
    ),
    "BROADCAST_TO": {"int8": 3, "int16": 3},
    "CONV_2D": {"int8": 3, "int16": 4},
    "DEPTHWISE_CONV_2D": {"int8": 3, "int16": 5},
    "DYNAMIC_UPDATE_SLICE": {"int16": 4},
    "EQUAL": {"int8": 2, "int16": 5},
    "FILL": {"bool": 2, "int8": 3, "int16": 3},
    "FULLY_CONNECTED": {"int8": 4, "int16": 7},
    "GATHER": {"int8": 2, "bool": 3, "int16": 4},
    "GATHER_ND": {"int16": 3, "bool": 5},
    "LEAKY_RELU": {"int16": 2},
    "REVERSE_V2": {"bool": 2, "int8": 3},
    "SPLIT": {"int8": 2, "int32": 3, "int16": 4},
    "SQRT": {"int8": 2, "int16": 2},
    "SUB": {"int8": 2, "int16": 5},
    "SVDF": {"int8": 3},
    "TILE": {"int8": 3},
    "TRANSPOSE": {"int8": 2, "bool": 3, "int16": 5},
    "TRANSPOSE_CONV": {"int8": 2, "int16": 2},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {"int16": 5},
    "UNPACK": {"int8": 2, "uint8": 2, "bool": 3, "int16": 4},
}

# For a data operand of more than four axes.
_HIGH_RANK_VERSIONS = {
    **dict.fromkeys(("PAD", "PADV2", "STRIDED_SLICE", "TRANSPOSE"), 4),
    **dict.fromkeys(("MAXIMUM", "MINIMUM", "SUB"), 3),
    "DIV": 2,
    "SLICE": 5,
}

type _Condition = Callable[[Node, Sequence[Tensor], Sequence[Tensor]], object]
"""Takes a node, its present operands and its outputs."""


def _has_option(*names: str) -> _Condition:
    return lambda node, inputs, outputs: any(node.attributes.get(name) for name in names)


def _has_int4_weights(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    return any(tensor.grid and tensor.grid.bits == 4 for tensor in inputs)


def _has_int16_with_int32_bias(node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> bool:
    return inputs[0].dtype == "int16" and bool(node.attributes.get("int32_bias"))


# Features that need a later version than the type does.
_FEATURE_VERSIONS: dict[str, dict[int, _Condition]] = {
    "BATCH_TO_SPACE_ND": {3: lambda node, inputs, outputs: len(inputs[0].shape) != 4},
    "BROADCAST_TO": {2: lambda node, inputs, outputs: True},
    "CAST": {3: lambda node, inputs, outputs: "int8" in (inputs[0].dtype, outputs[0].dtype)},
    "CONV_2D": {
        6: lambda node, inputs, outputs: inputs[0].shape[-1] != inputs[1].shape[-1],
        7: _has_int4_weights,
        8: _has_int16_with_int32_bias,
    },
    "DEPTHWISE_CONV_2D": {7: _has_int4_weights},
    "FULLY_CONNECTED": {
        5: lambda node, inputs, outputs: len(outputs[0].shape) != 2,
        6: lambda node, inputs, outputs: len(node.inputs) == 2,
        10: _has_int4_weights,
        11: _has_int16_with_int32_bias,
    },
    "GATHER": {5: _has_option("batch_dims")},
    "QUANTIZE": {2: lambda node, inputs, outputs: outputs[0].dtype == "int16"},
    "RESIZE_BILINEAR": {3: _has_option("half_pixel_centers")},
    "RESIZE_NEAREST_NEIGHBOR": {3: _has_option("half_pixel_centers", "align_corners")},
    "SPACE_TO_BATCH_ND": {3: lambda node, inputs, outputs: len(inputs[0].shape) != 4},
    "TRANSPOSE": {6: lambda node, inputs, outputs: len(inputs[0].shape) > 5},
    "TRANSPOSE_CONV": {3: lambda node, inputs, outputs: len(inputs) == 3, 4: _has_option("activation")},
}


def compute_operator_version(builtin: str, graph: Graph, node: Node) -> int:
    """Returns the lowest version of the operator `builtin` that has everything that `node` uses."""
    operands = graph.get_operands(node)
    data = operands[OPERATORS[node.op].data_operand] if operands else None
    if data is None:
        return 1
    inputs = [tensor for tensor in operands if tensor]
    outputs = [graph.tensors[index] for index in node.outputs]
    versions = [_VERSIONS_BY_DTYPE.get(builtin, {}).get(data.dtype.name, 1)]
    if len(data.shape) > 4:
        versions.append(_HIGH_RANK_VERSIONS.get(builtin, 1))
    features = _FEATURE_VERSIONS.get(builtin, {})
    versions += [version for version, is_used in features.items() if is_used(node, inputs, outputs)]
    return max(versions)
