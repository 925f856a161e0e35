"""Execution of a graph: one invocation is a pure function of the inputs and the state."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

import jax
import numpy as np

from heliajax.errors import DTypeError, prefix_errors, require
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.ops import OPERATORS
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Target
from heliajax.quant.array_types import Array


def _compute_reset_value(variable: Tensor) -> np.ndarray:
    """Returns the value of `variable` after TFLite Micro's `Reset()`: its zero point if it is int8, otherwise 0."""
    fill_value = variable.grid.zero_point if variable.grid and variable.dtype == np.int8 else 0
    return np.full(variable.shape, fill_value, variable.dtype)


def get_initial_state(graph: Graph) -> tuple[np.ndarray, ...]:
    """Returns the value of each variable in a new interpreter."""
    variables = (graph.tensors[index] for index in graph.variables)
    return tuple(_compute_reset_value(tensor) if tensor.data is None else tensor.data for tensor in variables)


def resets_to_initial_state(graph: Graph) -> bool:
    """Returns whether `Reset()`, which ignores the variables' initial values, gives the state of a new interpreter."""
    variables = (graph.tensors[index] for index in graph.variables)
    return all(tensor.data is None or (tensor.data == _compute_reset_value(tensor)).all() for tensor in variables)


def enable_x64_if_needed(graph: Graph) -> AbstractContextManager[None]:
    """Returns a scope that enables 64-bit types if a non-constant tensor has one, and disables them otherwise."""
    return jax.enable_x64(any(tensor.dtype.itemsize == 8 and not tensor.constant for tensor in graph.tensors))


def get_written_indices(node: Node) -> list[int]:
    """Returns the indices of the tensors that `node` writes: its outputs, then the variables that it updates."""
    # A graph for reference outputs can name a kernel, which is not registered and has no state.
    state_operands = OPERATORS[node.op].updates if node.op in OPERATORS else ()
    updated = [node.inputs[operand_index] for operand_index in state_operands]
    return [*node.outputs, *(index for index in updated if index is not None)]


def call_operator(graph: Graph, node: Node, operands: Sequence[Array | None], target: Target) -> list[Array]:
    """Computes `node` on the values of its inputs, and returns the value of each tensor that it writes."""
    written_tensors = [graph.tensors[index] for index in get_written_indices(node)]
    attributes = dict(node.attributes)
    if "target" in OPERATORS[node.op].signature.parameters:
        attributes["target"] = target
    output_qparams = tuple(graph.tensors[index].grid for index in node.outputs)
    if any(output_qparams):
        attributes["out"] = output_qparams[0] if len(output_qparams) == 1 else output_qparams
    wrapped_operands = [
        None if tensor is None or operand is None else tensor.holding(operand, target)
        for tensor, operand in zip(graph.get_operands(node), operands, strict=True)
    ]
    with prefix_errors(graph.get_node_name(node)), jax.named_scope(node.op), prefix_errors(node.op):
        # Unlike a call of the operator, `exact` keeps constants concrete even if every operand is one.
        result = OPERATORS[node.op].exact(*wrapped_operands, **attributes)
        results = result if isinstance(result, tuple | list) else [result]
        require(
            len(results) == len(written_tensors),
            f"the operator computes {len(results)} tensors, but {len(written_tensors)} are declared",
        )
        return [_reshape_to_declared(get_codes(x), tensor) for x, tensor in zip(results, written_tensors, strict=True)]


def _reshape_to_declared(result: Array, tensor: Tensor) -> Array:
    """Returns `result` in the shape of `tensor`. The two shapes may differ only in axes of length 1."""
    if result.dtype != tensor.dtype:
        raise DTypeError(f"the result is {result.dtype}, but the output is declared as {tensor.dtype}")
    result_lengths = [length for length in result.shape if length != 1]
    declared_lengths = [length for length in tensor.shape if length != 1]
    require(
        result_lengths == declared_lengths,
        f"the result has shape {result.shape}, but the output is declared as {tensor.shape}",
    )
    return result.reshape(tensor.shape)


def run_graph[T](
    graph: Graph,
    values: Mapping[int, T],
    evaluate_node: Callable[[Node, list[T | None]], Sequence[T]],
) -> dict[int, T]:
    """Evaluates the nodes of `graph` in order.

    Args:
        graph: The graph to run.
        values: The initial value of each input and variable, and optionally of each constant, by tensor index.
        evaluate_node: Takes a node and the value of each of its inputs, which is `None` for an absent input and
            for a constant that `values` omits. Returns the node's outputs, then the new value of each variable
            that it updates.

    Returns:
        A copy of `values`, updated with every tensor that the nodes wrote.
    """
    values = dict(values)
    for node in graph.nodes:
        operands = [None if index is None else values.get(index) for index in node.inputs]
        results = evaluate_node(node, operands)
        values.update(zip(get_written_indices(node), results, strict=True))
    return values


def run_invocation(graph: Graph, target: Target, inputs: Sequence[Array], state: Sequence[Array]) -> dict[int, Array]:
    """Returns the value of every tensor after one invocation, by tensor index."""
    values: dict[int, Array] = dict(graph.constants)
    values.update(zip(graph.variables, state, strict=True))
    values.update(zip(graph.inputs, inputs, strict=True))
    with enable_x64_if_needed(graph):
        return run_graph(graph, values, lambda node, operands: call_operator(graph, node, operands, target))
