"""The cost of a node on the device: multiply-accumulates, accumulator range and memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from heliajax.device.defects.node_view import NodeView, compute_peak_accumulators
from heliajax.graph.ir import Graph
from heliajax.graph.value import Value
from heliajax.ops.weighted import WEIGHTED_OPERATORS


class MatrixProduct(NamedTuple):
    """A product of a weight matrix and input vectors that a node computes.

    Attributes:
        x: The tensor that the input vectors are taken from.
        weight_rows: The weights minus their zero point, with one row per accumulator.
        bias: The initial value of the accumulators, if any.
        bits: The number of bits that an accumulator may use.
    """

    x: Value
    weight_rows: np.ndarray
    bias: Value | None
    bits: int = 32

    @property
    def peak(self) -> int:
        """The largest magnitude of an accumulator with its bias, over all inputs."""
        bias = self.bias.array.ravel() if self.bias and self.bias.constant else 0
        return int(compute_peak_accumulators(self.x, self.weight_rows, bias).max(initial=0))


def _subtract_zero_point(weights: Value) -> np.ndarray:
    """Returns `weights` minus their zero point. Non-constant weights count as the value farthest from it."""
    zero_point = int(np.max(weights.qparams.zero_point))
    if weights.constant:
        return weights.array.astype(np.int32) - zero_point
    limits = np.iinfo(weights.dtype)
    return np.full(weights.shape, max(limits.min - zero_point, limits.max - zero_point, key=abs))


def _get_usable_bits(use_int64_accumulator: bool) -> int:
    """Returns the usable accumulator bits. A 64-bit accumulator is multiplied by a 16-bit multiplier, and has 48."""
    return 48 if use_int64_accumulator else 32


def _list_weighted_products(view: NodeView) -> list[MatrixProduct]:
    weights = np.moveaxis(_subtract_zero_point(view.weights), WEIGHTED_OPERATORS[view.op].channel_axis, 0)
    weight_rows = weights.reshape(len(weights), -1)
    has_int64_bias = view.has_int64_bias if view.bias else view.accumulator_bits == 64
    bits = _get_usable_bits(view.input_bits == 16 and has_int64_bias)
    return [MatrixProduct(view.x, weight_rows, view.bias, bits)]


def _list_matmul_products(view: NodeView) -> list[MatrixProduct]:
    matrices = _subtract_zero_point(view.inputs[1])
    if not view.attributes.get("adj_y"):
        matrices = matrices.swapaxes(-1, -2)
    weight_rows = matrices.reshape(-1, matrices.shape[-1])
    return [MatrixProduct(view.x, weight_rows, None, _get_usable_bits(view.input_bits == 16))]


def _list_lstm_products(view: NodeView) -> list[MatrixProduct]:
    x, *parameters, hidden_state, _ = view.inputs
    input_weights, recurrent_weights, biases = parameters[:4], parameters[4:8], parameters[8:]
    bits = _get_usable_bits(view.input_bits == 16)
    input_products = [
        MatrixProduct(x, _subtract_zero_point(weights), bias, bits)
        for weights, bias in zip(input_weights, biases, strict=True)
    ]
    recurrent_products = [
        MatrixProduct(hidden_state, _subtract_zero_point(weights), None, bits) for weights in recurrent_weights
    ]
    return input_products + recurrent_products


def _list_svdf_products(view: NodeView) -> list[MatrixProduct]:
    x, feature_weights, time_weights, bias, state = view.inputs
    unit_count = view.output.shape[-1]
    return [
        MatrixProduct(x, _subtract_zero_point(feature_weights), None),
        MatrixProduct(state, _subtract_zero_point(time_weights).reshape(unit_count, -1), bias),
    ]


_PRODUCT_LISTERS: dict[str, Callable[[NodeView], list[MatrixProduct]]] = {
    **dict.fromkeys(WEIGHTED_OPERATORS, _list_weighted_products),
    "batch_matmul": _list_matmul_products,
    "unidirectional_sequence_lstm": _list_lstm_products,
    "svdf": _list_svdf_products,
}


def list_matrix_products(view: NodeView) -> list[MatrixProduct]:
    """Returns the matrix products that a node computes, which for most operators are none."""
    return _PRODUCT_LISTERS[view.op](view) if view.op in _PRODUCT_LISTERS else []


def count_macs(view: NodeView) -> int:
    """Returns the multiply-accumulates of a quantized or float node, including those on padding."""
    if view.op not in _PRODUCT_LISTERS or len(view.inputs) < 2:
        return 0
    x = view.x
    if view.op == "batch_matmul":
        contracted_shape = x.shape[-2:-1] if view.attributes.get("adj_x") else x.shape[-1:]
        return view.output.size * math.prod(contracted_shape)
    weight_operands = {"unidirectional_sequence_lstm": view.inputs[1:9], "svdf": view.inputs[1:3]}
    weight_count = sum(weights.size for weights in weight_operands.get(view.op, [view.weights]))
    # Each weight is used once per output position, or per input position in a transpose convolution.
    positions = x if view.op == "transpose_conv" else view.output
    return weight_count * math.prod(positions.shape[:-1])


def compute_live_bytes(graph: Graph) -> list[int]:
    """Returns, for each node, the total size of the inputs and computed tensors that are live while it runs."""
    first_use = dict.fromkeys(graph.inputs, 0)
    last_use = dict.fromkeys(graph.inputs, 0)
    for node_index, node in enumerate(graph.nodes):
        first_use |= dict.fromkeys(node.outputs, node_index)
        last_use |= {index: node_index for index in (*node.inputs, *node.outputs) if index is not None}
    last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
    live_bytes = np.zeros(len(graph.nodes), np.int64)
    for index, node_index in first_use.items():
        live_bytes[node_index : last_use[index] + 1] += graph.tensors[index].nbytes
    return live_bytes.tolist()
