"""Captures the quantized graph of a function that is composed of `heliajax.ops` operators.

While capturing, each operator passes its result through a marker primitive that also takes its operands. The markers
become the graph's nodes, and the arithmetic between them is discarded.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.graph.builder import GraphBuilder
from heliajax.graph.float_operators import FLOAT_OPERATORS
from heliajax.graph.frontends.jaxpr_walker import Equation, Symbol, trace_program
from heliajax.graph.interface_names import list_leaf_names, name_interface
from heliajax.graph.ir import Graph, Node, Signature, Tensor, make_constant_grid
from heliajax.graph.passes.simplify import remove_redundant_nodes
from heliajax.ops import recording
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.target import DEFAULT_TARGET

type _CapturedArray = QArray | Symbol | np.ndarray
"""An operand or result of a marker. The leaves of a `QArray` are symbols or NumPy arrays here."""


def _discard_marker_results(equation: Equation) -> None:
    """Disconnects a marker from the arithmetic that computes its result, which the operator's node replaces."""
    if equation.primitive is recording.operator_p:
        structure = equation.params["tree"]
        _, result_leaf_indices = jax.tree.unflatten(structure, range(structure.num_leaves))
        for leaf_index in recording.flatten_arrays(result_leaf_indices):
            equation.operands[leaf_index] = None


def _get_static_qparams(x: _CapturedArray) -> Grid | None:
    """Returns the validated quantization parameters of `x`, or `None` if it is not quantized."""
    if not isinstance(x, QArray):
        return None
    qparams = x.grid
    require(
        not any(isinstance(leaf, Symbol) for leaf in jax.tree.leaves(qparams)),
        "the scale depends on the input, but the device's scales are fixed",
    )
    scale = np.asarray(qparams.scale)
    require(
        not np.isnan(scale).any(),
        "the layer has no range; run data through the module in train() mode first",
    )
    require(
        not np.isinf(scale).any(),
        "the accumulators could overflow; widen the layer's fixed range, or scale its input down",
    )
    make_grid = make_constant_grid if isinstance(x.codes, np.ndarray) else Grid.of
    return make_grid(scale, qparams.zero_point, qparams.bits, qparams.axis, qparams.signed)


class _MarkerConverter:
    """Converts marker equations to the nodes of a graph."""

    def __init__(self, inputs: list[Symbol], input_tensors: Sequence[Tensor], absorb_quantize: bool) -> None:
        self.builder = GraphBuilder(Graph(tuple(input_tensors), (), (), (), description="heliajax"))
        self.tensor_indices = {symbol: index for index, symbol in enumerate(inputs)}
        self.input_count = len(inputs)
        self.absorb_quantize = absorb_quantize
        self.targets: set[Target] = set()
        self.quantize_targets: set[Target] = set()

    def require_defined(self, operands: Iterable[object]) -> None:
        """Raises if one of `operands` is a symbol that no tensor holds."""
        require(
            all(x in self.tensor_indices for x in operands if isinstance(x, Symbol)),
            "the final state of a recurrent operator stays inside the device, and cannot be used further",
        )

    def add_operand(self, x: _CapturedArray, name: str, is_state: bool = False, persists: bool = False) -> int:
        """Returns the index of the tensor that holds `x`. Equal constants, such as shared weights, are stored once."""
        array = x.codes if isinstance(x, QArray) else x
        qparams = _get_static_qparams(x)
        if isinstance(array, Symbol):
            index = self.tensor_indices[array]
            tensor_qparams = self.builder.tensors[index].grid
            require(
                qparams.same_as(tensor_qparams) if qparams else tensor_qparams is None,
                "the scale of its input was edited, which the device cannot do; use requantize",
            )
            return index
        tensor = Tensor(name, array.shape, array.dtype, qparams, np.asarray(array), variable=is_state and persists)
        return self.builder.add_tensor(tensor) if is_state else self.builder.add_shared_constant(tensor)

    def absorb_into_input(self, operand: _CapturedArray, result: QArray, result_symbol: Symbol) -> bool:
        """If `operand` is a float input of the graph, makes it the quantized `result`. Returns whether it was one."""
        index = self.tensor_indices.get(operand) if isinstance(operand, Symbol) else None
        if index is None or index >= self.input_count:
            return False
        require(self.builder.tensors[index].grid is None, "an input is quantized twice; quantize once and requantize")
        self.builder.update_tensor(index, dtype=result.grid.dtype, grid=_get_static_qparams(result))
        self.tensor_indices[result_symbol] = index
        return True

    def convert_marker(self, marker: Equation) -> None:
        """Appends the node of the operator that left `marker`."""
        self.require_defined(marker.operands)
        op = marker.params["name"]
        name = marker.scope or op
        leaves = [0 if x is None else x for x in marker.operands]
        operands, result = jax.tree.unflatten(marker.params["tree"], leaves)
        results = jax.tree.leaves(result, recording.is_qarray)
        self.targets.update(x.target for x in results if isinstance(x, QArray))
        if op == "quantize":
            self.quantize_targets.add(result.target)
        if op == "quantize" and self.absorb_quantize and self.absorb_into_input(operands[0], result, marker.results[0]):
            return

        state_operands = FLOAT_OPERATORS[op].updates
        # An LSTM takes a whole sequence, so a constant initial state applies to every invocation.
        persists = op != "unidirectional_sequence_lstm"
        inputs = tuple(
            None if x is None else self.add_operand(x, f"{name}/operand_{index}", index in state_operands, persists)
            for index, x in enumerate(operands)
        )
        output_count = len(results) - len(state_operands)
        outputs = []
        for symbol, x in zip(marker.results[:output_count], results[:output_count], strict=True):
            output = self.builder.add_tensor(Tensor(name, symbol.shape, np.dtype(symbol.dtype), _get_static_qparams(x)))
            self.tensor_indices[symbol] = output
            outputs.append(output)
        # Only a variable that the caller declared can be read again after its update.
        for symbol, operand_index in zip(marker.results[output_count:], state_operands, strict=True):
            variable = inputs[operand_index]
            if variable is not None and variable < self.input_count and self.builder.tensors[variable].variable:
                self.tensor_indices[symbol] = variable
        attributes = {} if op == "quantize" else dict(marker.params["attributes"])
        self.builder.nodes.append(Node(op, inputs, tuple(outputs), attributes))

    def get_target(self) -> Target:
        """Returns the one target that the operators ran for."""
        targets = self.targets - {DEFAULT_TARGET}
        require(len(targets) <= 1, f"the module mixes builds: {' and '.join(sorted(map(str, targets)))}")
        target = next(iter(targets), DEFAULT_TARGET)
        require(
            all(other.quantizes_by_reciprocal == target.quantizes_by_reciprocal for other in self.quantize_targets),
            f"the module is for {target}, but quantizes floats for the default target; pass target= to every Quantize",
        )
        return target


def _require_only_markers(equations: list[Equation]) -> None:
    """Raises an error that lists the first unsupported primitive of each source line, if there is any."""
    primitive_by_source: dict[str, str] = {}
    for equation in equations:
        if equation.primitive is not recording.operator_p:
            primitive_by_source.setdefault(equation.source or equation.scope, equation.primitive.name)
    if primitive_by_source:
        headline = (
            "the device cannot run these JAX operations; use heliajax.nn or heliajax.ops on QArrays, and do float"
            " preprocessing before the model:"
        )
        lines = [f"{source}: {primitive}" for source, primitive in primitive_by_source.items()]
        raise HeliajaxError("\n  ".join([headline, *lines]))


def capture_graph(
    function: Callable[..., Any],
    shapes: Sequence[jax.ShapeDtypeStruct],
    *,
    float_input: bool = False,
    declared: Sequence[Tensor] = (),
) -> tuple[Graph, Target]:
    """Captures the graph of `function`. The graph's outputs are the leaves of the result, in JAX's order.

    Args:
        function: A function that is composed of operators.
        shapes: The shape and dtype of each argument.
        float_input: Whether a float argument that `function` quantizes stays a float input of the graph.
            By default it becomes a quantized input.
        declared: The tensor of each argument, which is then used unchanged. Variables come last, and `function`
            returns their new values last.

    Returns:
        The graph, and the target that its operators ran for.

    Raises:
        HeliajaxError: `function` does something that the device cannot.
    """
    with recording.enable_capture():
        program = trace_program(
            lambda *xs: recording.remove_float_values(function(*xs)), shapes, discard_operands=_discard_marker_results
        )
    _require_only_markers(program.equations)

    input_tensors = declared or [Tensor(f"input_{i}", x.shape, x.dtype) for i, x in enumerate(program.inputs)]
    converter = _MarkerConverter(program.inputs, input_tensors, absorb_quantize=not (float_input or declared))
    for marker in program.equations:
        with prefix_errors(marker.scope or marker.source):
            converter.convert_marker(marker)

    variable_count = sum(tensor.variable for tensor in declared)
    results = jax.tree.leaves(program.outputs, recording.is_qarray)
    results = results[: len(results) - variable_count]
    require(results, "the module returns nothing")
    converter.require_defined(recording.flatten_arrays(results))
    for index, result in enumerate(results):
        require(isinstance(get_codes(result), Symbol), f"output {index} does not depend on the input")

    inputs = tuple(range(len(shapes) - variable_count))
    outputs = tuple(converter.add_operand(result, "") for result in results)
    signature = Signature(
        "serving_default",
        {f"input_{i}": index for i, index in enumerate(inputs)},
        {f"output_{i}": index for i, index in enumerate(outputs)},
    )
    graph = converter.builder.build_graph(inputs=inputs, outputs=outputs, signatures=(signature,))
    graph = name_interface(graph, outputs=list_leaf_names(program.outputs, "output", recording.is_qarray))
    return remove_redundant_nodes(graph), converter.get_target()
