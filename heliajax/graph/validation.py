"""Checks that a graph can run, by tracing its nodes on abstract values."""

import jax
import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.graph.interpreter import call_operator
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.graph.runtime_support import find_refusal
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Target
from heliajax.quant.array_types import Array

# These multiply by an operand's scale, so 0 gives a multiplier of 0. The others need a positive scale.
_ZERO_SCALE_OPERATORS = ("mul", "prelu", "batch_matmul", "requantize", "dequantize", *WEIGHTED_OPERATORS)


def validate_graph(graph: Graph, target: Target) -> list[str]:
    """Returns an error message for each node that cannot run and each output that is never written."""
    errors = []
    defined = {*graph.inputs, *graph.variables, *graph.constants}
    for node in graph.nodes:
        name = graph.get_node_name(node)
        undefined = [graph.names[index] for index in node.inputs if index is not None and index not in defined]
        if undefined:
            errors.append(f"{name}: the node reads {', '.join(undefined)}, which nothing has written")
        elif defined.intersection(node.outputs):
            errors.append(f"{name}: the node writes an input, a constant or another operator's output")
        elif error := validate_node(graph, node, target):
            errors.append(error)
        defined.update(node.outputs)
    errors += [f"nothing writes the output {graph.names[index]}" for index in graph.outputs if index not in defined]
    return errors


def is_zero_constant(tensor: Tensor) -> bool:
    """Returns whether `tensor` is a constant whose elements all represent the real value 0."""
    zero_point = tensor.grid.along(len(tensor.shape))[1] if tensor.grid else 0
    return tensor.constant and bool(np.all(tensor.data == zero_point))


def _check_file_constraints(graph: Graph, node: Node) -> None:
    """Raises for operands that the operator's function takes, but that the runtimes do not take from a file."""
    operator = OPERATORS[node.op]
    operands = graph.get_operands(node)
    with prefix_errors(graph.get_node_name(node)), prefix_errors(node.op):
        if node.op not in _ZERO_SCALE_OPERATORS and not operator.passes_codes_through:
            for tensor in filter(None, operands):
                has_zero_scale = tensor.grid is not None and not np.all(tensor.grid.scale)
                require(not has_zero_scale, f"the scale of {tensor.name} is 0; this operator needs a positive one")
        if node.op == "unidirectional_sequence_lstm":
            states = filter(None, (operands[position] for position in operator.updates))
            is_valid = all(state.variable or is_zero_constant(state) for state in states)
            require(is_valid, "the initial state is not 0; the device starts an LSTM from 0 or from its last state")


def validate_node(graph: Graph, node: Node, target: Target) -> str | None:
    """Returns the error message with which the runtime or the operator rejects `node`, or `None`."""
    if refusal := find_refusal(graph, node, target):
        return f"{graph.get_node_name(node)}: {node.op}: {refusal}"
    try:
        _check_file_constraints(graph, node)
        trace_node(graph, node, target)
    except HeliajaxError as error:
        return str(error)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A corrupt file can pass any tensor, or none, as any operand.
        return f"{graph.get_node_name(node)}: {node.op}: the tensors and options do not fit the operator ({error})"
    return None


def trace_node(graph: Graph, node: Node, target: Target) -> None:
    """Runs the argument checks and parameter derivation of `node` on abstract values. Nothing is computed."""

    def call_with_constants(placeholders: list[Array | None]) -> None:
        operands = [
            None if index is None else graph.constants.get(index, placeholder)
            for index, placeholder in zip(node.inputs, placeholders, strict=True)
        ]
        call_operator(graph, node, operands, target)

    specs = [tensor and jax.ShapeDtypeStruct(tensor.shape, tensor.dtype) for tensor in graph.get_operands(node)]
    with jax.enable_x64(True):
        jax.eval_shape(call_with_constants, specs)
