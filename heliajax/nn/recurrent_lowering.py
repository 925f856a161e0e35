"""Expands recurrent nodes into the operators of their time steps."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import jax
import numpy as np

from heliajax.errors import prefix_errors, require
from heliajax.graph import Graph, Node, Tensor
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.frontends.capture import capture_graph
from heliajax.graph.passes.streaming import STATE_COUNTS
from heliajax.nn.recurrent_steps import LSTM_GATE_GRID, State, run_gru_step, run_lstm_step
from heliajax.quant import QArray, Target
from heliajax.quant.array_types import Array

type _Step = Callable[[QArray, State, Sequence[QArray]], State]

# The scales of the cell state for each `cell_range` of `nn.LSTM`.
_CELL_SCALES = 2.0 ** np.arange(-15, -4)


def _wrap_operand(tensor: Tensor, codes: Array | None, target: Target) -> QArray:
    require(codes is not None, f"{tensor.name} is computed; the weights of a recurrent layer must be constant")
    assert codes is not None and tensor.grid is not None
    return QArray(codes, tensor.grid, target=target)


def _bind_lstm_step(node: Node, operands: Sequence[Tensor], target: Target) -> _Step:
    """Returns the step function of an LSTM node, or raises unless it gives the integers of the device's LSTM."""
    x, *parameters, hidden, cell = (_wrap_operand(tensor, np.zeros(0), target).grid for tensor in operands)
    sources = [x] * 4 + [hidden] * 4
    products = [float(source.scale) * float(filter.scale) for source, filter in zip(sources, parameters, strict=False)]
    has_exact_products = all(float(np.float32(product)) == product for product in products)
    has_unit_hidden_state = hidden.scale == 2.0 ** (1 - hidden.bits) and not hidden.zero_point
    require(
        has_exact_products and has_unit_hidden_state and cell.scale in _CELL_SCALES,
        "the scales have no exact form in separate operators; import the float network with from_float",
    )
    if not target.variants.saturates_lstm_terms:
        # The hidden state lies in [-1, 1).
        filters = [_wrap_operand(tensor, tensor.data, target) for tensor in operands[5:9]]
        max_term = max(np.abs(np.asarray(filter.real, np.float64)).sum(1).max() for filter in filters)
        require(
            max_term < LSTM_GATE_GRID.high * LSTM_GATE_GRID.scale,
            f"a recurrent term can reach {max_term:.3g}, and separate operators would saturate it at 8;"
            " train the layer with bound_recurrent=True",
        )
    cell_limit = int(np.clip(np.float32(node.attributes.get("cell_clip", 0)) / cell.scale, 0, cell.high))
    return functools.partial(run_lstm_step, cell_limit=cell_limit)


def _capture_step(step: _Step, inputs: Sequence[Tensor], parameters: Sequence[Tensor], target: Target) -> Graph:
    """Returns the graph of one step, from `inputs`, which are the frame and the state, to the next state."""
    constants = [_wrap_operand(tensor, tensor.data, target) for tensor in parameters]

    def run_step(*arrays: Array) -> State:
        frame, *state = (_wrap_operand(tensor, x, target) for tensor, x in zip(inputs, arrays, strict=True))
        return step(frame, tuple(state), constants)

    declared = [replace(tensor, data=None, variable=False) for tensor in inputs]
    specs = [jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in inputs]
    return capture_graph(run_step, specs, declared=declared)[0]


def _inline_graph(builder: GraphBuilder, graph: Graph, inputs: Sequence[int], prefix: str) -> list[int]:
    """Appends the nodes of `graph` on the tensors `inputs`, and returns its outputs. Equal constants are shared."""
    indices = dict(zip(graph.inputs, inputs, strict=True))
    for index, tensor in enumerate(graph.tensors):
        if index not in indices:
            add_tensor = builder.add_shared_constant if tensor.constant else builder.add_tensor
            indices[index] = add_tensor(replace(tensor, name=f"{prefix}/{tensor.name}"))
    for node in graph.nodes:
        node_inputs = tuple(None if index is None else indices[index] for index in node.inputs)
        builder.nodes.append(replace(node, inputs=node_inputs, outputs=tuple(indices[index] for index in node.outputs)))
    return [indices[index] for index in graph.outputs]


def _expand_node(builder: GraphBuilder, node: Node, target: Target) -> None:
    """Appends a copy of the step of `node` for each frame. A variable state is read before and assigned after."""
    indices = [index for index in node.inputs if index is not None]
    operands = [builder.tensors[index] for index in indices]
    state_count = STATE_COUNTS[node.op]
    sequence, initial_state = indices[0], indices[-state_count:]
    batch_size, step_count, feature_count = operands[0].shape
    frame_shape = (batch_size, feature_count)
    frames = tuple(builder.add_tensor_like(sequence, f"step_{index}", frame_shape) for index in range(step_count))
    step = run_gru_step if node.op == "gru" else _bind_lstm_step(node, operands, target)
    step_inputs = [builder.tensors[frames[0]], *operands[-state_count:]]
    step_graph = _capture_step(step, step_inputs, operands[1:-state_count], target)

    if step_count == 1:
        builder.nodes.append(Node("reshape", (sequence,), frames, {"shape": frame_shape}))
    else:
        builder.nodes.append(Node("unpack", (sequence,), frames, {"axis": 1}))
    state = initial_state
    is_streaming = operands[-1].variable
    if is_streaming:
        state = [builder.add_data_movement("read_variable", [index], operands[-1].shape) for index in initial_state]
    output = builder.tensors[node.outputs[0]]
    results = []
    for index, frame in enumerate(frames):
        state = _inline_graph(builder, step_graph, [frame, *state], f"{output.name}/step_{index}")
        results.append(state[0])
    if is_streaming:
        builder.nodes += [Node("assign_variable", pair, ()) for pair in zip(initial_state, state, strict=True)]
    if step_count == 1:
        builder.nodes.append(Node("reshape", tuple(results), node.outputs, {"shape": output.shape}))
    else:
        builder.nodes.append(Node("pack", tuple(results), node.outputs, {"axis": 1}))


def expand_recurrent_nodes(graph: Graph, target: Target, *, expand_lstms: bool) -> Graph:
    """Returns `graph` with separate operators for each GRU, which the device lacks, and optionally for each LSTM."""
    builder = GraphBuilder(graph)
    for node in graph.nodes:
        if node.op == "gru" or (expand_lstms and node.op in STATE_COUNTS):
            with prefix_errors(graph.get_node_name(node)):
                _expand_node(builder, node, target)
        else:
            builder.nodes.append(node)
    return builder.build_graph()
