"""The checks that every entry point applies to a model's inputs: their shapes, NaN, and the range of indices."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import jax.numpy as jnp
import numpy as np

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Graph, Node, Tensor
from heliajax.quant import QArray
from heliajax.quant.array_types import Array
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.quant.tracing import is_concrete
from heliajax.runtime.program import Program


class Shaped(Protocol):
    """An array, a `QArray` or the header of an array in a file."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""


def get_sample_shape(tensor: Tensor) -> tuple[int, ...]:
    """Returns the shape of `tensor` without its leading axis, if that has length 1."""
    return tensor.shape[1:] if tensor.shape[:1] == (1,) else tensor.shape


def format_batch_shape(sample_shape: Sequence[int]) -> str:
    """Returns the shape of N samples for an error message, such as `(N, 49, 10)`."""
    return "(" + ", ".join(["N", *map(str, sample_shape)]) + ")"


def describe_input(position: int, tensor: Tensor) -> str:
    """Returns the name of a model's input for an error message."""
    return f"input {position} ({tensor.name})" if tensor.name else f"input {position}"


def count_samples(tensors: Sequence[Tensor], inputs: Sequence[Shaped], *, allow_empty: bool = False) -> int:
    """Returns the N of inputs that are each `(N, *shape)`, or `(N, *shape[1:])` if `shape` starts with 1.

    Raises:
        HeliajaxError: The number of inputs or a shape is incorrect, or N is 0 without `allow_empty`.
    """
    require(len(inputs) == len(tensors), f"the model takes {len(tensors)} inputs, not {len(inputs)}")
    for position, (tensor, x) in enumerate(zip(tensors, inputs, strict=True)):
        sample_shapes = dict.fromkeys([get_sample_shape(tensor), tensor.shape])
        if not x.shape or x.shape[1:] not in sample_shapes:
            expected = " or ".join(map(format_batch_shape, sample_shapes))
            subject = describe_input(position, tensor)
            raise HeliajaxError(f"{subject} has shape {x.shape}; for N samples it must be {expected}")
    counts = [x.shape[0] for x in inputs]
    require(len(set(counts)) == 1, f"the inputs hold {counts} samples; each must hold the same number")
    require(counts[0] or allow_empty, "the inputs hold 0 samples; they must hold 1 or more")
    return counts[0]


def omits_unit_axis(tensors: Sequence[Tensor], inputs: Sequence[Shaped]) -> bool:
    """Returns whether an input omits its tensor's leading axis of length 1, in which case the outputs do too."""
    return any(len(x.shape) <= len(tensor.shape) for tensor, x in zip(tensors, inputs, strict=True))


def check_input_values(graph: Graph, inputs: Sequence[Array | QArray], first_sample: int = 0) -> None:
    """Rejects NaN, and indices for which the device fails the invocation. Tracers have no values and are skipped.

    Args:
        graph: The graph that the inputs are for.
        inputs: One array for each input of `graph`, with shapes that `count_samples` accepts.
        first_sample: The number of the first sample in its data set, for error messages.

    Raises:
        HeliajaxError: An input holds NaN, or leads to an index outside the tensor that it selects from.
    """
    concrete_inputs: dict[int, Array] = {}
    for position, (index, x) in enumerate(zip(graph.inputs, inputs, strict=True)):
        if isinstance(x, QArray) or not is_concrete(x) or not x.size:
            continue
        tensor = graph.tensors[index]
        if jnp.issubdtype(x.dtype, jnp.floating):
            reject_nan(describe_input(position, tensor), x, first_sample)
        if x.dtype == tensor.dtype:
            concrete_inputs[index] = x
    for lookup in _get_lookups(graph):
        if concrete_inputs.keys() >= set(lookup.input_indices):
            _check_lookup(graph, lookup, concrete_inputs, first_sample)


def reject_nan(subject: str, x: Array, first_sample: int = 0) -> None:
    """Raises `HeliajaxError` naming `subject` and the first sample, if the concrete float array `x` holds NaN."""
    is_nan = np.isnan(np.asarray(x))
    if is_nan.any():
        sample = first_sample + is_nan.argmax() // is_nan[0].size
        raise HeliajaxError(f"{subject} holds NaN in sample {sample}; remove the sample or replace the value")


@dataclass(frozen=True)
class _Lookup:
    """An operator whose indices depend on the graph's inputs.

    Attributes:
        layer_name: The operator's name in error messages.
        tensor_index: The tensor that holds the indices.
        axis_lengths: The exclusive upper bound of all indices, or of each coordinate along their last axis.
        input_indices: The input tensors that the indices depend on.
        program: Computes the indices from those inputs. `None` if the indices are an input themselves.
    """

    layer_name: str
    tensor_index: int
    axis_lengths: tuple[int, ...]
    input_indices: tuple[int, ...]
    program: Program | None


_LOOKUPS_BY_GRAPH: weakref.WeakKeyDictionary[Graph, list[_Lookup]] = weakref.WeakKeyDictionary()

# The position of the operand that holds the indices.
_INDEX_OPERANDS = {"gather": 1, "gather_nd": 1, "embedding_lookup": 0, "scatter_nd": 0}


def _get_lookups(graph: Graph) -> list[_Lookup]:
    if graph not in _LOOKUPS_BY_GRAPH:
        lookups = (_build_lookup(graph, node) for node in graph.nodes if node.op in _INDEX_OPERANDS)
        _LOOKUPS_BY_GRAPH[graph] = [lookup for lookup in lookups if lookup]
    return _LOOKUPS_BY_GRAPH[graph]


def _build_lookup(graph: Graph, node: Node) -> _Lookup | None:
    """Returns how to check the indices of `node`, or `None` if they are not a function of the inputs alone."""
    index_operand = _INDEX_OPERANDS[node.op]
    tensor_index = node.inputs[index_operand]
    table_index = node.outputs[0] if node.op == "scatter_nd" else node.inputs[1 - index_operand]
    if tensor_index is None or table_index is None:
        return None
    ancestors, dependencies = _find_ancestors(graph, tensor_index)
    input_indices = tuple(index for index in graph.inputs if index in dependencies)
    # Checking the result of ARG_MAX or ARG_MIN would run the network twice, and its range is set by a shape.
    follows_arg_reduction = any(ancestor.op in ("argmax", "argmin") for ancestor in ancestors)
    if not input_indices or follows_arg_reduction or dependencies.intersection(graph.variables):
        return None

    table_shape = graph.tensors[table_index].shape
    if node.op in ("gather_nd", "scatter_nd"):
        axis_lengths = table_shape[: graph.tensors[tensor_index].shape[-1]]
    else:
        axis_lengths = (table_shape[node.attributes.get("axis", 0)],)
    program = None
    if ancestors:
        subgraph = replace(graph, nodes=ancestors, inputs=input_indices, outputs=(tensor_index,))
        program = Program(subgraph, DEFAULT_TARGET, subgraph.outputs)
    return _Lookup(graph.get_node_name(node), tensor_index, axis_lengths, input_indices, program)


def _find_ancestors(graph: Graph, tensor_index: int) -> tuple[tuple[Node, ...], set[int]]:
    """Returns the nodes that a tensor depends on, in order of execution, and the tensors that it depends on."""
    dependencies = {tensor_index}
    ancestors = []
    for node in reversed(graph.nodes):
        if dependencies.intersection(node.outputs):
            ancestors.append(node)
            dependencies.update(index for index in node.inputs if index is not None)
    return tuple(reversed(ancestors)), dependencies


def _check_lookup(graph: Graph, lookup: _Lookup, inputs: dict[int, Array], first_sample: int) -> None:
    arrays = [inputs[index].reshape(-1, *graph.tensors[index].shape) for index in lookup.input_indices]
    (indices,) = lookup.program.run_batch(arrays) if lookup.program else arrays
    indices = np.asarray(indices).reshape(len(indices), -1, len(lookup.axis_lengths))
    is_invalid = (indices < 0) | (indices >= lookup.axis_lengths)
    if is_invalid.any():
        sample, row, coordinate = np.argwhere(is_invalid)[0]
        raise HeliajaxError(
            f"{graph.names[lookup.tensor_index]} holds the index {indices[sample, row, coordinate]}"
            f" in sample {first_sample + sample}; {lookup.layer_name} takes 0 to {lookup.axis_lengths[coordinate] - 1}"
        )
