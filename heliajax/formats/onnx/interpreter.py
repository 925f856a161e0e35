"""Runs an ONNX graph on JAX arrays, so that tracing it gives the network's jaxpr.

A value is a JAX array if it depends on the elements of an input, and a NumPy array otherwise. Nodes with only NumPy
operands, which include all shape arithmetic, are evaluated by the reference implementation in the `onnx` package.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.onnx.operators import get_operator
from heliajax.formats.onnx.reader import STANDARD_DOMAINS, OnnxModel, get_node_name, read_attributes, read_initializers
from heliajax.formats.tflite.limits import require_within_limit
from heliajax.quant.array_types import Array

type _Value = Array | list[Array]
"""A tensor, or a sequence of tensors."""

# For each operator that reads only the shape or the dtype of an operand, the position of that operand.
_METADATA_OPERANDS = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}

# The operators that are refused even with constant operands, because they are random or may not terminate.
_UNFOLDABLE_OPERATORS = (
    "Bernoulli",
    "Loop",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
)

# For each operator whose result can be much larger than its operands, an estimate of its number of elements.
_SIZE_ESTIMATES: dict[str, Callable[..., int]] = {
    "ConstantOfShape": lambda shape: math.prod(shape.tolist()),
    "Expand": lambda x, shape: math.prod(np.broadcast_shapes(x.shape, shape.tolist())),
    "Tile": lambda x, repeats: x.size * math.prod(repeats.tolist()),
    "Range": lambda start, limit, delta: int((limit.item() - start.item()) / delta.item()),
}

_ADVICE_BY_GROUP = {
    "QuantizeLinear DequantizeLinear DynamicQuantizeLinear QLinearConv QLinearMatMul MatMulInteger ConvInteger": (
        "the model is already quantized; export the float model"
    ),
    "Loop Scan": "the device has no control flow; export a loop of fixed length, which is unrolled",
    "STFT DFT": "the device has no such operator; compute features before the model, or use a convolution",
}
_ADVICE = {op: advice for group, advice in _ADVICE_BY_GROUP.items() for op in group.split()}
_DEFAULT_ADVICE = "the operator is not supported; compute it before or after the model"


def get_scope_node_name(scope: str) -> str:
    """Returns the name of the ONNX node that created an equation with this name scope."""
    return unquote(scope.partition("/")[0])


def _list_dependencies(node: onnx.NodeProto, *, include_metadata: bool) -> set[str]:
    """Returns the names of the values that `node` and its subgraphs read."""
    skipped_position = None if include_metadata else _METADATA_OPERANDS.get(node.op_type)
    names = {name for position, name in enumerate(node.input) if name and position != skipped_position}
    for attribute in node.attribute:
        names.update(output.name for output in attribute.g.output)
        for inner_node in attribute.g.node:
            names |= _list_dependencies(inner_node, include_metadata=include_metadata)
    return names


def _list_live_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Returns the nodes that the outputs of `graph` depend on, in order."""
    needed = {output.name for output in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed |= _list_dependencies(node, include_metadata=True)
            nodes.append(node)
    return nodes[::-1]


def _require_supported(nodes: Sequence[onnx.NodeProto], computed_names: set[str], opset: int) -> None:
    """Raises one error that lists each node that has no JAX implementation and cannot be folded to a constant."""
    errors = []
    for node in nodes:
        is_computed = not computed_names.isdisjoint(_list_dependencies(node, include_metadata=False))
        if is_computed:
            computed_names.update(node.output)
        op = node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"
        is_foldable = not is_computed and onnx.defs.has(op) and op not in _UNFOLDABLE_OPERATORS
        if not (is_foldable or op == "If" or get_operator(op, opset)):
            errors.append(f"{get_node_name(node)}: {op}: {_ADVICE.get(op, _DEFAULT_ADVICE)}")
    require(not errors, "\n  ".join(["the device cannot run these operators:", *errors]))


def _is_constant(value: _Value | Sequence[_Value | None]) -> bool:
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def _normalize_constant(value: Any) -> _Value:
    """Returns a constant as NumPy arrays in which floats of every width are float32."""
    if isinstance(value, list):
        return [np.asarray(_normalize_constant(element)) for element in value]
    array = np.asarray(value)
    return array.astype(np.float32, copy=False) if jnp.issubdtype(array.dtype, np.floating) else array


def _fold_node(node: onnx.NodeProto, operands: Sequence[_Value | None], opset: int) -> list[_Value]:
    """Returns the results of a node whose operands are all constant."""
    if estimate_size := _SIZE_ESTIMATES.get(node.op_type):
        require_within_limit("elements", estimate_size(*operands))
    # One value can be both the data and the metadata operand, so each operand gets a name of its own.
    input_names = ["" if operand is None else f"operand_{position}" for position, operand in enumerate(operands)]
    output_names = [f"result_{position}" for position in range(len(node.output))]
    renamed = onnx.helper.make_node(node.op_type, input_names, output_names)
    renamed.attribute.extend(node.attribute)
    feeds = {name: operand for name, operand in zip(input_names, operands, strict=True) if name}
    inputs, outputs = ([onnx.ValueInfoProto(name=name) for name in names] for names in (feeds, output_names))
    evaluator = ReferenceEvaluator(onnx.helper.make_graph([renamed], "node", inputs, outputs), opsets={"": opset})
    return [_normalize_constant(result) for result in evaluator.run(None, feeds)]


class _Interpreter:
    """Evaluates the nodes of one graph. `values` starts with the inputs, or with the values of the enclosing graph."""

    def __init__(self, graph: onnx.GraphProto, values: Mapping[str, _Value], opset: int) -> None:
        self.graph = graph
        self.opset = opset
        constants = {name: _normalize_constant(array) for name, array in read_initializers(graph).items()}
        self.values = {**values, **constants}
        self.producers = {name: node for node in graph.node for name in node.output}

    def run_graph(self) -> list[_Value]:
        """Returns the outputs of the graph."""
        nodes = _list_live_nodes(self.graph)
        computed_names = {name for name, value in self.values.items() if not _is_constant(value)}
        _require_supported(nodes, computed_names, self.opset)
        for node in nodes:
            with prefix_errors(f"{get_node_name(node)}: {node.op_type}"):
                try:
                    results = self.run_node(node)
                except HeliajaxError:
                    raise
                except Exception as error:
                    # NumPy, JAX and the reference implementation raise many types for invalid operands.
                    raise HeliajaxError(f"the operands or attributes are invalid: {error}") from error
                for position, name in enumerate(node.output):
                    if position < len(results):
                        self.values[name] = results[position]
        return [self.get_value(output.name) for output in self.graph.output]

    def get_value(self, name: str) -> _Value:
        """Returns the value of a tensor that has been computed."""
        require(name in self.values, f"the tensor {name} is undefined, or is an optional output that is not supported")
        return self.values[name]

    def run_node(self, node: onnx.NodeProto) -> Sequence[_Value]:
        """Returns the results of `node`. Optional results that are not supported are missing from the end."""
        operands = [self.get_value(name) if name else None for name in node.input]
        attributes = read_attributes(node)
        if node.op_type == "If":
            require(_is_constant(operands), "the condition depends on the input, and the device has no control flow")
            branch = attributes["then_branch" if np.asarray(operands[0]).item() else "else_branch"]
            return _Interpreter(branch, self.values, self.opset).run_graph()
        if (position := _METADATA_OPERANDS.get(node.op_type)) is not None:
            spec = jax.typeof(operands[position])
            operands[position] = np.broadcast_to(np.zeros((), spec.dtype), spec.shape)
        if _is_constant(operands):
            return _fold_node(node, operands, self.opset)

        operator = get_operator(node.op_type, self.opset)
        assert operator, "_require_supported has checked every node"
        parameters = inspect.signature(operator).parameters
        for name in attributes:
            require(name in parameters, f"the attribute {name} is not supported")
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        producer = self.producers.get(node.input[0])
        if node.op_type == "InstanceNormalization" and producer and producer.op_type == "Reshape":
            attributes["before_reshape"] = self.get_value(producer.input[0])
        with jax.named_scope(quote(get_node_name(node), safe="")):
            results = operator(*operands, **attributes)
        return results if isinstance(results, tuple) else [results]


def run_onnx_model(model: OnnxModel, inputs: Sequence[Array]) -> list[jax.Array]:
    """Returns the outputs of `model` for one array of each input. The equations of a node are in a scope of its name.

    Raises:
        HeliajaxError: A node is not supported or is invalid. The message names it.
    """
    values = {declared.name: jnp.asarray(x) for declared, x in zip(model.inputs, inputs, strict=True)}
    with np.errstate(all="ignore"):
        outputs = _Interpreter(model.graph, values, model.opset).run_graph()
    for declared, output in zip(model.graph.output, outputs, strict=True):
        require(not isinstance(output, list), f"the output {declared.name} is a sequence; it must be a tensor")
    return [jnp.asarray(output) for output in outputs]
