"""Finds and removes the subtraction of each row's maximum before a softmax, which the device's kernel does itself."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from heliajax.graph.ir import Graph, Node
from heliajax.graph.value import Value, skip_reshapes, wrap_tensor


def find_row_maximum(y: Value) -> Value | None:
    """Returns the `reduce_max` if `y` is `x - x.max(-1, keepdims=True)`, up to reshapes."""
    if y.op != "sub" or y.attributes.get("activation"):
        return None
    x, subtrahend = y.args
    maximum = skip_reshapes(subtrahend)
    if maximum.op != "reduce_max" or subtrahend.shape != (*x.shape[:-1], 1):
        return None
    rows = maximum.args[0]
    reduces_rows = tuple(maximum.attributes["axis"]) == (rows.ndim - 1,) and rows.shape[-1] == x.shape[-1]
    return maximum if reduces_rows and skip_reshapes(rows) is skip_reshapes(x) else None


def find_max_subtractions(graph: Graph) -> dict[Node, str]:
    """Returns each subtraction of a row's maximum that only a softmax reads, with the name of that maximum."""
    values: dict[int | None, Value] = {}
    softmax_inputs: set[int | None] = set()
    other_inputs: set[int | None] = set(graph.outputs)
    subtractions = {}
    for node in graph.nodes:
        (softmax_inputs if node.op in ("softmax", "log_softmax") else other_inputs).update(node.inputs)
        if node.op in ("reshape", "reduce_max", "sub"):
            operands = tuple(values.setdefault(index, wrap_tensor(graph, index)) for index in node.inputs)
            shape = graph.tensors[node.outputs[0]].shape
            value = Value(node.op, operands, shape, dict(node.attributes), name=graph.get_node_name(node))
            values[node.outputs[0]] = value
            if maximum := find_row_maximum(value):
                subtractions[node] = maximum.name
    logits = softmax_inputs - other_inputs
    return {node: name for node, name in subtractions.items() if node.outputs[0] in logits}


def remove_max_subtractions(graph: Graph, is_selected: Callable[[Node, str], bool]) -> Graph:
    """Removes the results of `find_max_subtractions` that `is_selected` accepts. If there are any, indices change."""
    aliases: dict[int | None, int | None] = {
        node.outputs[0]: node.inputs[0]
        for node, name in find_max_subtractions(graph).items()
        if is_selected(node, name)
    }
    nodes = (replace(node, inputs=tuple(aliases.get(index, index) for index in node.inputs)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes)).remove_dead_code() if aliases else graph


def remove_exact_max_subtractions(graph: Graph) -> Graph:
    """Removes from an integer graph the subtractions that neither round nor saturate. No output changes."""

    def is_exact(node: Node, name: str) -> bool:
        x, y = graph.get_operands(node)[0], graph.tensors[node.outputs[0]]
        return x is not None and y.dtype == np.int8 and bool(y.scale == x.scale and y.zero_point == 127)

    return remove_max_subtractions(graph, is_exact)
