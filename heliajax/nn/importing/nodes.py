"""Queries about the nodes of an imported graph: their connections, and where their output scales come from."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.float_operators import FLOAT_OPERATORS

type Consumers = Mapping[int, list[Node]]
type Producers = Mapping[int, Node]


def get_input_index(node: Node, position: int = 0) -> int:
    """Returns the tensor index of an operand that the operator requires."""
    index = node.inputs[position]
    assert index is not None
    return index


def index_consumers(graph: Graph) -> Consumers:
    """Returns the nodes that read each tensor, by tensor index. An unread tensor has an empty list."""
    consumers = defaultdict(list)
    for node in graph.nodes:
        for index in dict.fromkeys(node.inputs):
            if index is not None:
                consumers[index].append(node)
    return consumers


def index_producers(graph: Graph) -> Producers:
    """Returns the node that writes each tensor of a float graph, whose nodes have one output each."""
    return {node.outputs[0]: node for node in graph.nodes}


def dequantize_constant(tensor: Tensor) -> np.ndarray:
    """Returns the real values of a constant, or its data if it is not quantized."""
    assert tensor.data is not None
    return np.asarray(tensor.dequantize(tensor.data)) if tensor.grid else tensor.data


def is_weight(op: str, tensor: Tensor) -> bool:
    """Returns whether a constant operand of `op` is trainable. A scalar in arithmetic, such as an epsilon, is not."""
    if tensor.data is None or (tensor.grid is None and tensor.dtype.kind != "f"):
        return False
    if FLOAT_OPERATORS[op].weight_operands:
        return True
    return op in ("add", "sub", "mul") and tensor.data.size > 1


def joins_operands(graph: Graph, node: Node) -> bool:
    """Returns whether `node` copies quantized values from several operands, which must have the output's scale."""
    if node.op == "padv2":
        # An infinite padding value, as before a max pool, saturates at any scale.
        value = graph.tensors[get_input_index(node, 1)]
        return not value.constant or bool(np.isfinite(dequantize_constant(value)).all())
    return FLOAT_OPERATORS[node.op].joins_operands


def has_free_scale(graph: Graph, node: Node) -> bool:
    """Returns whether a `Range` chooses the output scale of `node`."""
    return FLOAT_OPERATORS[node.op].output_scale == "free" or joins_operands(graph, node)


def inherits_scale(graph: Graph, node: Node) -> bool:
    """Returns whether the output of `node` has the quantization parameters of its first operand, or has none."""
    return FLOAT_OPERATORS[node.op].output_scale != "fixed" and not has_free_scale(graph, node)
