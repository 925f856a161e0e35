"""Converts resource variables between the form of a file and the form of a graph.

In a graph, a resource variable is a variable tensor with initial data. In a file, it is a handle tensor that
VAR_HANDLE writes, and CALL_ONCE runs an initializer subgraph that assigns the initial data.
"""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.formats.tflite.schema import get_builtin_name, register_opcode, schema, to_list
from heliajax.graph import Graph, Tensor, interpreter
from heliajax.graph.validation import validate_graph
from heliajax.ops import OPERATORS
from heliajax.quant.target import DEFAULT_TARGET

_ACCESS_OPERATORS = ("read_variable", "assign_variable")
_COPY_OPERATORS = [name for name, operator in OPERATORS.items() if operator.passes_codes_through]
_INITIALIZER_OPERATORS = {*_ACCESS_OPERATORS, *_COPY_OPERATORS, "quantize", "dequantize"}
_INCOMPLETE_OPERATOR = "the file is damaged: an operator on a resource variable lacks a tensor or its options"

type VariableKey = tuple[str | None, str | None]
"""The container and the shared name, which identify a variable across subgraphs."""


class ResourceVariables(NamedTuple):
    """The resource variables of one subgraph.

    Attributes:
        indices: The index of each variable's tensor.
        handles: The indices of all outputs of VAR_HANDLE. A variable can have several.
        initializer_subgraphs: The distinct indices of the subgraphs that CALL_ONCE runs, in order.
    """

    indices: Mapping[VariableKey, int]
    handles: Collection[int]
    initializer_subgraphs: Collection[int]


def require_indirect_access(graph: Graph, handles: Collection[int]) -> None:
    """Raises if one of the tensors `handles` is used other than as the variable of a read or an assignment."""
    used_indices: set[int | None] = set(graph.outputs)
    for node in graph.nodes:
        used_indices.update(node.inputs[1:] if node.op in _ACCESS_OPERATORS else node.inputs)
        used_indices.update(node.attribute_tensors.values())
    for index in handles:
        if index in used_indices:
            name = graph.names[index]
            raise HeliajaxError(f"{name}: only read_variable and assign_variable may use a resource variable")


def _get_options[T](operator: schema.OperatorT, options_type: type[T]) -> T:
    if not isinstance(operator.builtinOptions, options_type):
        raise HeliajaxError(_INCOMPLETE_OPERATOR)
    return operator.builtinOptions


def _get_first_index(indices: Sequence[int], tensors: Sequence[schema.TensorT]) -> int:
    """Returns the first of an operator's tensor `indices`, or raises if there is none or it is out of range."""
    require(indices and 0 <= indices[0] < len(tensors), _INCOMPLETE_OPERATOR)
    return indices[0]


def lift_variables(model: schema.ModelT, subgraph: schema.SubGraphT) -> ResourceVariables:
    """Replaces the handles of `subgraph` with variable tensors, and removes VAR_HANDLE and CALL_ONCE, in place."""
    named_operators = [(get_builtin_name(model, operator), operator) for operator in subgraph.operators or ()]
    tensors = subgraph.tensors or []

    def find_operators(builtin: str) -> list[schema.OperatorT]:
        return [operator for name, operator in named_operators if name == builtin]

    # The first handle of a variable becomes its tensor.
    indices: dict[VariableKey, int] = {}
    index_by_handle: dict[int, int] = {}
    for operator in find_operators("VAR_HANDLE"):
        options = _get_options(operator, schema.VarHandleOptionsT)
        handle = _get_first_index(to_list(operator.outputs), tensors)
        key = (options.container or None, options.sharedName)
        index_by_handle[handle] = indices.setdefault(key, handle)
        tensors[handle] = schema.TensorT(type=schema.TensorType.INT32, name=options.sharedName)

    # A variable has the type and shape of the value assigned to it or, if there is none, of the value read from it.
    for builtin in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
        for operator in find_operators(builtin):
            inputs = to_list(operator.inputs)
            handle = _get_first_index(inputs, tensors)
            require(handle in index_by_handle, f"a {builtin} has a handle that no VAR_HANDLE writes")
            index = index_by_handle[handle]
            operator.inputs = [index, *inputs[1:]]
            value_index = _get_first_index(inputs[1:] or to_list(operator.outputs), tensors)
            variable = copy.copy(tensors[value_index])
            variable.name = tensors[index].name
            variable.isVariable = True
            variable.buffer = 0
            tensors[index] = variable

    calls = [_get_options(operator, schema.CallOnceOptionsT) for operator in find_operators("CALL_ONCE")]
    initializer_subgraphs = dict.fromkeys(call.initSubgraphIndex for call in calls)
    subgraph.operators = [operator for name, operator in named_operators if name not in ("VAR_HANDLE", "CALL_ONCE")]
    return ResourceVariables(indices, list(index_by_handle), list(initializer_subgraphs))


def compute_initial_values(initializer: Graph, variables: ResourceVariables) -> dict[VariableKey, np.ndarray]:
    """Runs an initializer subgraph, which may only move and convert constants, and returns its variables' values."""
    require(not initializer.inputs, "an initializer must have no inputs")
    arithmetic = [node.op for node in initializer.nodes if node.op not in _INITIALIZER_OPERATORS]
    require(not arithmetic, f"the initializer computes with {', '.join(arithmetic)}; initial values must be constants")
    errors = validate_graph(initializer, DEFAULT_TARGET)
    require(not errors, "; ".join(errors))
    values = interpreter.run_invocation(initializer, DEFAULT_TARGET, (), interpreter.get_initial_state(initializer))
    return {key: np.asarray(values[index]) for key, index in variables.indices.items() if index in values}


def set_initial_values(graph: Graph, variables: ResourceVariables, values: Mapping[VariableKey, np.ndarray]) -> Graph:
    """Returns `graph` with `values` as the data of its variables."""
    tensors = list(graph.tensors)
    for key, index in variables.indices.items():
        tensor = tensors[index]
        if not tensor.variable or key not in values:
            continue
        value = values[key]
        require(
            value.dtype == tensor.dtype and value.nbytes == tensor.nbytes,
            f"the initial value of {tensor.name} is {value.dtype}{list(value.shape)}, "
            f"but the variable is {tensor.dtype}{list(tensor.shape)}",
        )
        tensors[index] = replace(tensor, data=value.reshape(tensor.shape))
    return replace(graph, tensors=tuple(tensors))


def _build_operator(
    model: schema.ModelT, builtin: str, inputs: list[int], outputs: list[int], options: object = None
) -> schema.OperatorT:
    options_name = type(options).__name__.removesuffix("T") if options else "NONE"
    options_type = getattr(schema.BuiltinOptions, options_name)
    return schema.OperatorT(register_opcode(model, builtin), inputs, outputs, options_type, options)


def lower_variables(model: schema.ModelT, graph: Graph, write_tensor: Callable[[Tensor], schema.TensorT]) -> None:
    """Replaces the variables that `graph` reads or assigns with handles, and adds an initializer subgraph.

    Args:
        model: The unpacked file, whose only subgraph was written from `graph`. It is changed in place.
        graph: The graph that is being saved.
        write_tensor: Stores the data of a constant in `model`, and returns the constant's table.
    """
    accessed_indices = {node.inputs[0] for node in graph.nodes if node.op in _ACCESS_OPERATORS}
    handles = sorted(index for index in accessed_indices if index is not None)
    if not handles:
        return
    initial_values = dict(zip(graph.variables, interpreter.get_initial_state(graph), strict=True))
    for index in handles:
        require(index in initial_values, f"{graph.names[index]} is read or assigned, but is not marked as a variable")
    require_indirect_access(graph, handles)

    (main,) = to_list(model.subgraphs)
    initializer_tensors: list[schema.TensorT] = []
    initializer_operators: list[schema.OperatorT] = []
    for position, index in enumerate(handles):
        name = graph.names[index]
        handle = schema.TensorT(shape=[], type=schema.TensorType.RESOURCE, name=name)
        options = schema.VarHandleOptionsT(sharedName=name)
        main.tensors[index] = handle
        main.operators.insert(position, _build_operator(model, "VAR_HANDLE", [], [index], options))

        value = replace(graph.tensors[index], name=f"{name}/initial", data=initial_values[index], variable=False)
        handle_index = len(initializer_tensors)
        initializer_tensors += [handle, write_tensor(value)]
        initializer_operators += [
            _build_operator(model, "VAR_HANDLE", [], [handle_index], options),
            _build_operator(model, "ASSIGN_VARIABLE", [handle_index, handle_index + 1], []),
        ]
    initializer = schema.SubGraphT(initializer_tensors, [], [], initializer_operators, "init")
    model.subgraphs = [main, initializer]
    main.operators.insert(0, _build_operator(model, "CALL_ONCE", [], [], schema.CallOnceOptionsT(initSubgraphIndex=1)))
