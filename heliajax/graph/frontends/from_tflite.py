"""Imports the graph of a float `.tflite` file as an expression."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from heliajax.errors import prefix_errors, require
from heliajax.graph.frontends.lstm_recognition import LstmParameters
from heliajax.graph.frontends.scans import make_lstm
from heliajax.graph.ir import Graph, Node, Shape
from heliajax.graph.passes.pattern_matching import make_clip, make_gelu
from heliajax.graph.value import (
    ABSENT,
    Expression,
    Value,
    make_activation,
    make_constant,
    make_elementwise,
    make_reduction,
    make_reshape,
    make_split,
    make_stack,
    make_tile,
    make_transpose,
    set_default_source,
)
from heliajax.ops import OPERATORS
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant.argument_checks import make_hashable
from heliajax.quant.array_types import Array
from heliajax.quant.tracing import get_array_namespace

# The attributes that a file for any batch size may compute at run time.
_SHAPE_ATTRIBUTES = {"shape", "multiples", "output_shape"}
_GEOMETRY_ATTRIBUTES = ("stride", "dilation", "padding", "output_shape")
_RESHAPE_OPERATORS = ("reshape", "squeeze", "expand_dims")
_REDUCTION_OPERATORS = ("mean", "sum", "reduce_max", "reduce_min")


def _convert_reduction(op: str, shapes: list[Shape], x: Value, axis: int | Shape, keepdims: bool) -> Value:
    return make_reduction(op, x, set(np.ravel(axis) % x.ndim), keepdims)


def _convert_split(shapes: list[Shape], x: Value, axis: int | Shape, **attributes: Any) -> list[Value]:
    return make_split(x, np.ravel(axis)[0], shapes)


# Each converter takes the shapes of the results, then the operands and the attributes.
_CONVERTERS: dict[str, Callable[..., Value | list[Value]]] = {
    **dict.fromkeys(_RESHAPE_OPERATORS, lambda shapes, x, **attributes: make_reshape(x, shapes[0])),
    **dict.fromkeys(("split", "split_v", "unpack"), _convert_split),
    **{op: functools.partial(_convert_reduction, op) for op in _REDUCTION_OPERATORS},
    "transpose": lambda shapes, x, permutation: make_transpose(x, permutation),
    "pack": lambda shapes, *xs, axis: make_stack(xs, axis),
    "add_n": lambda shapes, *xs: functools.reduce(functools.partial(make_elementwise, "add"), xs),
    "square": lambda shapes, x: make_elementwise("mul", x, x),
    "neg": lambda shapes, x: make_elementwise("mul", x, -1.0),
    "relu": lambda shapes, x: make_activation(x, "relu"),
    "relu6": lambda shapes, x: make_activation(x, "relu6"),
    "relu_0_to_1": lambda shapes, x: make_clip(x, 0, 1),
    "relu_n1_to_1": lambda shapes, x: make_activation(x, "relu_n1_to_1"),
    "gelu": lambda shapes, x: make_gelu(x),
    "tile": lambda shapes, x, multiples: make_tile(x, multiples),
    "shape": lambda shapes, x: make_constant(np.array(x.shape, np.int32)),
}


def _convert_weighted(node: Node, shape: Shape, name: str, x: Value, weights: Value, bias: Value = ABSENT) -> Value:
    """Converts a weighted operator. It always gets a bias, and a fully connected one contracts its last input axis."""
    if bias is ABSENT:
        bias = make_constant(np.zeros(shape[-1]))
    if node.op == "fully_connected":
        x = make_reshape(x, (*shape[:-1], weights.shape[1]))
    attributes = {key: value for key, value in node.attributes.items() if key in _GEOMETRY_ATTRIBUTES}
    result = Value(node.op, (x, weights, bias), shape, attributes, name=name)
    if not (weights.constant and bias.constant):
        result.error = "the weights are computed; use constant weights, or a batch matrix product"
    return result


def _convert_lstm(node: Node, name: str, x: Value, *operands: Value) -> Value:
    """Converts the LSTM operator. Each sample starts from a state of zeros."""
    *parameters, hidden, cell = operands
    require(all(parameter.constant for parameter in parameters), "the LSTM needs constant weights for all four gates")
    has_zero_state = all(state.op == "state" or (state.constant and not state.array.any()) for state in (hidden, cell))
    require(has_zero_state, "the LSTM's state must start from zeros")
    groups = itertools.batched((parameter.array for parameter in parameters), len(parameters) // 3)
    permutation = (1, 0, 2) if node.attributes["time_major"] else (0, 1, 2)
    concatenated = LstmParameters(*(np.concatenate(group).T for group in groups))
    y = make_lstm(make_transpose(x, permutation), concatenated, name, node.attributes["cell_clip"])
    return make_transpose(y, permutation)


def _compute_product(x: Array, axis: int | Shape, keepdims: bool) -> Array:
    return get_array_namespace(x).prod(x, tuple(np.ravel(axis)), keepdims=keepdims)


def _get_float_function(op: str) -> Callable[..., Any] | None:
    """Returns the float implementation of `op`, if any. Files for any batch size compute shapes with REDUCE_PROD."""
    if op in OPERATORS:
        return OPERATORS[op].real
    return _compute_product if op == "reduce_prod" else None


def _has_static_shape(graph: Graph, node: Node) -> bool:
    return all(-1 not in (graph.tensors[index].shape_signature or ()) for index in node.outputs)


def _resolve_shape_attributes(node: Node, values: Mapping[int | None, Value]) -> Node:
    """Returns `node` with the value of each shape attribute that earlier nodes compute."""
    attributes = dict(node.attributes)
    for key in node.attribute_tensors.keys() & _SHAPE_ATTRIBUTES:
        value = values.get(node.attribute_tensors[key])
        if value and value.constant:
            attributes[key] = make_hashable(value.data)
    return replace(node, attributes=attributes)


def _is_declared_shape_correct(graph: Graph, node: Node, operands: Sequence[Value]) -> bool:
    """Returns whether every dynamic axis of the output of `node` is known to have its declared length, which is 1."""
    if node.op not in OPERATORS or len(node.outputs) != 1 or not operands:
        return False
    output = graph.tensors[node.outputs[0]]
    output_size = math.prod(output.shape)
    x = operands[0]
    access_pattern = OPERATORS[node.op].access_pattern
    if access_pattern in ("reshape", "transpose"):
        return output_size == x.size
    if node.op == "fully_connected":
        return len(operands) > 1 and output_size * math.prod(operands[1].shape[1:]) == x.size * output.shape[-1]
    declared_operands = zip(graph.get_operands(node), operands, strict=True)
    if any(tensor and tensor.shape != operand.shape for tensor, operand in declared_operands):
        return False
    if access_pattern == "window":
        return -1 not in (output.shape_signature or ())[1:]
    return access_pattern in ("elementwise", "last_axis", "reduction") or node.op == "batch_matmul"


def _infer_output_shapes(graph: Graph, node: Node, operands: Sequence[Value]) -> list[Shape]:
    """Returns the shape of each result of `node` for a batch of 1.

    A file for any batch size declares length 1 for each axis that it computes at run time, and for each axis that
    depends on one. Where that may be wrong, the operator is traced.
    """
    if node.op == "unidirectional_sequence_lstm" and len(operands) > 1:
        return [(*operands[0].shape[:-1], *operands[-1].shape[-1:])]
    if _has_static_shape(graph, node) or _is_declared_shape_correct(graph, node, operands):
        return [graph.tensors[index].shape for index in node.outputs]
    float_function = _get_float_function(node.op)
    if float_function is None:
        return [operands[0].shape]
    specs = [
        None if x is ABSENT else jax.ShapeDtypeStruct(x.shape, x.dtype if x.constant else np.float32) for x in operands
    ]
    results = jax.eval_shape(functools.partial(float_function, **node.attributes), *specs)
    return [result.shape for result in jax.tree.leaves(results)]


def _evaluate_constant_node(node: Node, float_function: Callable[..., Any], operands: list[Value]) -> list[Value]:
    arrays = [x.array.astype(np.float32) if x.constant and x.dtype.kind == "f" else x.data for x in operands]
    results = float_function(*arrays, **node.attributes)
    return [make_constant(result) for result in (results if isinstance(results, tuple) else [results])]


def _convert_node(node: Node, operands: list[Value], shapes: list[Shape], name: str) -> list[Value]:
    """Returns the results of `node`, with a fused activation as a separate value."""
    present_operands = tuple(x for x in operands if x is not ABSENT)
    if node.op == "dequantize" and len(operands) == 1 and operands[0].constant:
        # The reader has widened float16 weights, and `import_float_graph` has dequantized integer ones.
        return operands
    float_function = _get_float_function(node.op)
    if float_function and all(x.constant for x in present_operands):
        return _evaluate_constant_node(node, float_function, operands)
    attributes = dict(node.attributes)
    activation = attributes.pop("activation", None)
    if node.op in WEIGHTED_OPERATORS:
        require(ABSENT not in operands[:2], "the operator lacks its input or its weights")
        return [make_activation(_convert_weighted(node, shapes[0], name, *operands), activation)]
    if node.op == "unidirectional_sequence_lstm":
        return [_convert_lstm(node, name, *operands)]
    if node.op in _CONVERTERS:
        require(ABSENT not in operands, "the operator lacks an input")
        results = _CONVERTERS[node.op](shapes, *operands, **attributes)
        return results if isinstance(results, list) else [results]
    results = [Value(node.op, present_operands, shape, attributes, name=name) for shape in shapes]
    return [make_activation(result, activation) for result in results]


def import_float_graph(graph: Graph) -> Expression:
    """Returns the expression of a float graph. Quantized weights, as in a hybrid model, are dequantized."""
    values: dict[int | None, Value] = {None: ABSENT}
    for index, tensor in enumerate(graph.tensors):
        if tensor.constant:
            data = graph.constants[index]
            values[index] = make_constant(tensor.dequantize(data) if tensor.grid else data)
        elif tensor.variable or index in graph.inputs:
            values[index] = Value("state" if tensor.variable else "input", (), tensor.shape, name=tensor.name)

    for node in graph.nodes:
        name = graph.get_node_name(node)
        with prefix_errors(name):
            require(all(index in values for index in node.inputs), "the node reads a tensor that nothing has written")
            operands = [values[index] for index in node.inputs]
            if not _has_static_shape(graph, node):
                node = _resolve_shape_attributes(node, values)
            shapes = _infer_output_shapes(graph, node, operands)
            results = _convert_node(node, operands, shapes, name)
            for index, result, shape in zip(node.outputs, results, shapes, strict=False):
                require(
                    result.size == math.prod(shape),
                    f"the result has shape {result.shape}, but the output is declared as {shape}",
                )
                values[index] = set_default_source(make_reshape(result, shape), name)

    require(all(index in values for index in graph.outputs), "nothing writes one of the model's outputs")
    return Expression([values[index] for index in graph.inputs], [values[index] for index in graph.outputs])
