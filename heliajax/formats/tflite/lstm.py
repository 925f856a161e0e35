"""Converts the state and the intermediate tensors of an LSTM between the form of a file and the form of a graph.

In a graph, an LSTM that starts every invocation from zero has constants as its state operands. In a file the state
must be a variable, which some runtimes keep between invocations, so a SLICE first copies the constant into it.
RESHAPE would not do: heliaAOT makes its output an alias of the constant. TFLite Micro has no FILL for int16.
"""

from collections import Counter
from dataclasses import replace

import numpy as np

from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.interpreter import get_written_indices
from heliajax.graph.validation import is_zero_constant

LSTM = "unidirectional_sequence_lstm"

INTERMEDIATES = (
    *(f"input_to_{gate}_intermediate" for gate in ("input", "forget", "cell", "output")),
    "effective_hidden_scale_intermediate",
)
"""The keys in `Node.attribute_tensors` of the tensors that LiteRT requires an integer LSTM to list."""

_STATE_NAMES = ("hidden", "cell")
_SLICE_OPERANDS = ("initial", "begin", "size")


def _get_state_indices(node: Node) -> dict[str, int]:
    """Returns the tensor index of each state of an LSTM. Other nodes have none."""
    if node.op != LSTM:
        return {}
    return dict(zip(_STATE_NAMES, get_written_indices(node)[len(node.outputs) :], strict=False))


def _clears_variable(graph: Graph, node: Node) -> bool:
    """Returns whether `node` is a SLICE that copies a whole constant of zeros into a variable."""
    if node.op != "slice" or len(node.outputs) != 1:
        return False
    source, state = graph.get_operands(node)[0], graph.tensors[node.outputs[0]]
    if source is None or not (state.variable and source.grid and source.grid.same_as(state.grid)):
        return False
    is_whole = node.attributes.get("size") == source.shape == state.shape and not np.any(node.attributes.get("begin"))
    return is_whole and is_zero_constant(source)


def lift_cleared_states(graph: Graph) -> Graph:
    """Makes each LSTM state that the file clears before its only use a constant, and removes the clearing node."""
    use_counts = Counter(index for node in graph.nodes for index in (*node.inputs, *node.outputs))
    use_counts.update((*graph.inputs, *graph.outputs))
    tensors = list(graph.tensors)
    clearing_nodes: dict[int, Node] = {}
    removed_nodes = set()
    nodes = []
    for node in graph.nodes:
        if _clears_variable(graph, node):
            clearing_nodes[node.outputs[0]] = node
        for state_name, index in _get_state_indices(node).items():
            if index not in clearing_nodes or use_counts[index] != 2:
                continue
            clearing_node = clearing_nodes[index]
            removed_nodes.add(clearing_node)
            initial_index = clearing_node.inputs[0]
            assert initial_index is not None
            tensors[index] = replace(tensors[index], data=tensors[initial_index].data, variable=False)
            operands = {"initial": initial_index, **clearing_node.attribute_tensors}
            stored = {f"{state_name}_{name}": operand for name, operand in operands.items()}
            node = replace(node, attribute_tensors={**node.attribute_tensors, **stored})
        nodes.append(node)
    return replace(graph, tensors=tuple(tensors), nodes=tuple(node for node in nodes if node not in removed_nodes))


def _add_clearing_node(builder: GraphBuilder, node: Node, state_name: str, index: int) -> None:
    """Makes the constant state `index` a variable, and appends a node that copies the constant into it."""
    state = builder.tensors[index]
    keys = {name: f"{state_name}_{name}" for name in _SLICE_OPERANDS}
    operands = {name: node.attribute_tensors[key] for name, key in keys.items() if key in node.attribute_tensors}
    initial_index = operands.pop("initial", None)
    if initial_index is None:
        initial_index = builder.add_tensor_like(index, "initial", state.shape, data=state.data)
    builder.update_tensor(index, data=None, variable=True)
    attributes = {"begin": (0,) * len(state.shape), "size": state.shape}
    builder.nodes.append(Node("slice", (initial_index,), (index,), attributes, operands))


def _add_intermediates(builder: GraphBuilder, node: Node, hidden: Tensor) -> Node:
    """Returns `node` with its intermediates. Only the last has a meaning: it repeats the hidden state's scale."""
    name = builder.base.get_node_name(node)
    tensors = [Tensor(f"{name}/{key}", (0,), np.dtype(np.float32)) for key in INTERMEDIATES]
    tensors[-1] = replace(tensors[-1], dtype=hidden.dtype, grid=hidden.grid)
    indices = dict(zip(INTERMEDIATES, map(builder.add_tensor, tensors), strict=True))
    return replace(node, attribute_tensors={**node.attribute_tensors, **indices})


def lower_lstms(graph: Graph) -> Graph:
    """Returns `graph` with the nodes that clear constant LSTM states, and with every LSTM's intermediates."""
    builder = GraphBuilder(graph)
    for node in graph.nodes:
        state_indices = _get_state_indices(node)
        for state_name, index in state_indices.items():
            if builder.tensors[index].constant:
                _add_clearing_node(builder, node, state_name, index)
        if state_indices and INTERMEDIATES[-1] not in node.attribute_tensors:
            node = _add_intermediates(builder, node, graph.tensors[state_indices["hidden"]])
        builder.nodes.append(node)
    return builder.build_graph()
