"""Finds the pads whose value may saturate, because only a maximum or a minimum reads it."""

import jax
import numpy as np

from heliajax.graph import Graph, Node
from heliajax.nn.importing.nodes import Consumers, dequantize_constant, get_input_index, index_consumers
from heliajax.ops import OPERATORS

_MAXIMUM_OPERATORS = ("max_pool_2d", "reduce_max", "argmax")
_MINIMUM_OPERATORS = ("reduce_min", "argmin")
_VALUE_PRESERVING_OPERATORS = ("reshape", "transpose", "requantize")


def _is_padding_ignored(graph: Graph, consumers: Consumers, index: int, is_data: np.ndarray, sign: float) -> bool:
    """Returns whether each consumer of a tensor compares all its padding with elements where `is_data` is 1."""
    for node in consumers[index]:
        is_extremum = node.op in (_MAXIMUM_OPERATORS if sign < 0 else _MINIMUM_OPERATORS)
        if not is_extremum and node.op not in _VALUE_PRESERVING_OPERATORS:
            return False
        is_reduction = OPERATORS[node.op].access_pattern == "reduction"
        if is_reduction:
            result = is_data.max(node.attributes["axis"])
        else:
            float_function = OPERATORS[node.op].real
            assert float_function
            with jax.ensure_compile_time_eval():
                result = np.asarray(float_function(is_data, **node.attributes))
        if not (result.all() if is_extremum else _is_padding_ignored(graph, consumers, node.outputs[0], result, sign)):
            return False
    return index not in graph.outputs


def find_neutral_pads(graph: Graph) -> set[Node]:
    """Returns the pads whose value changes no output if it is clipped to the range of the padded tensor."""
    consumers = index_consumers(graph)
    pads = set()
    for node in graph.nodes:
        if node.op == "padv2" and get_input_index(node, 1) in graph.constants:
            x, value = (graph.tensors[get_input_index(node, position)] for position in (0, 1))
            is_data = np.pad(np.ones(x.shape, np.float32), node.attributes["margins"])
            sign = np.sign(dequantize_constant(value)).item()
            if _is_padding_ignored(graph, consumers, node.outputs[0], is_data, sign):
                pads.add(node)
    return pads
