"""Runs a graph one layer at a time, for any target and from any intermediate values.

A layer is compiled once for all targets under which it is the same computation, so trying
another build compiles only the layers that the build changes.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from heliajax.errors import require
from heliajax.graph import Graph, Node, interpreter
from heliajax.quant import Target
from heliajax.quant.array_types import Array
from heliajax.quant.jax_internals import hash_jaxpr
from heliajax.quant.tracing import enable_x64
from heliajax.runtime.batching import pad_rows

TensorValues = dict[int, np.ndarray]
"""Tensor values by tensor index, each of shape `(samples, *shape)`."""

Build = Target | Mapping[Node, Target]
"""One target, or one for each layer."""

type StopCondition = Callable[[Node, TensorValues], bool]

MAX_BYTES = 2**31
"""The limit on the total size of all tensors of all samples."""

_CHUNK_ELEMENTS = 2**19
_MAX_CHUNK_SIZE = 256


class LayerRecord(NamedTuple):
    """A layer, with the values that it read and wrote."""

    node: Node
    operands: TensorValues
    results: TensorValues


class _StopExecutionError(Exception):
    """Ends `run_graph` before the last node."""


class Layerwise:
    """The layers of `graph` as separately compiled programs, each for up to `samples` samples at a time."""

    def __init__(self, graph: Graph, samples: int = _MAX_CHUNK_SIZE) -> None:
        self.graph = graph
        largest_size = max(math.prod(tensor.shape) for tensor in graph.tensors if not tensor.constant)
        fitting_samples = _CHUNK_ELEMENTS // max(largest_size, 1)
        self.chunk = max(min(samples, fitting_samples, _MAX_CHUNK_SIZE), 1)
        self._digests: dict[tuple[Node, Target], bytes] = {}
        self._traced: dict[bytes, jax.stages.Traced] = {}
        self._compiled: dict[bytes, jax.stages.Compiled] = {}

    def list_operands(self, node: Node) -> list[int]:
        """Returns the indices of the tensors that a layer reads, without constants."""
        indices = (index for index in dict.fromkeys(node.inputs) if index is not None)
        return [index for index in indices if not self.graph.tensors[index].constant]

    def list_results(self, node: Node) -> list[int]:
        """Returns the indices of the tensors that a layer writes, state included."""
        return interpreter.get_written_indices(node)

    def evaluate_node(self, node: Node, operands: Sequence[Array | None], target: Target) -> Sequence[Array]:
        """Evaluates one layer on one sample."""
        return interpreter.call_operator(self.graph, node, operands, target)

    def is_same_computation(self, node: Node, first: Build, second: Build) -> bool:
        """Returns whether a layer is the same computation in two builds."""
        return self._trace_layer(node, _get_target(first, node)) == self._trace_layer(node, _get_target(second, node))

    @enable_x64
    def run_layer(
        self, node: Node, target: Target, operands: Mapping[int, np.ndarray], sample_count: int
    ) -> TensorValues:
        """Returns what one layer writes for `sample_count` samples of `operands`, the tensors that it reads."""
        digest = self._trace_layer(node, target)
        if digest not in self._compiled:
            self._compiled[digest] = self._traced[digest].lower().compile()
        arrays = [operands[index] for index in self.list_operands(node)]
        chunk_results = []
        for start in range(0, sample_count, self.chunk):
            chunks = [pad_rows(array[start : start + self.chunk], self.chunk) for array in arrays]
            chunk_results.append(self._compiled[digest](*chunks))
        results = [np.concatenate(chunks)[:sample_count] for chunks in zip(*chunk_results, strict=True)]
        return dict(zip(self.list_results(node), results, strict=True))

    def run_layers(
        self,
        build: Build,
        inputs: Sequence[np.ndarray],
        *,
        stream: bool = False,
        overrides: TensorValues | None = None,
        stop_after: StopCondition | None = None,
    ) -> Iterator[LayerRecord]:
        """Runs the graph on all samples, and returns a record of each layer in execution order.

        Args:
            build: The target of each layer.
            inputs: The model's inputs, each of shape `(samples, *shape)`.
            stream: Whether state carries from each sample to the next.
            overrides: Values that layers read instead of the computed ones.
            stop_after: Takes a layer and its results. No later layer runs once it returns true.
        """
        graph, sample_count = self.graph, len(inputs[0])
        require_memory_limit(graph, sample_count)
        input_values = dict(zip(graph.inputs, inputs, strict=True))
        state = {
            index: np.broadcast_to(initial, (sample_count, *initial.shape))
            for index, initial in zip(graph.variables, interpreter.get_initial_state(graph), strict=True)
        }
        if stream and state:
            state = self._compute_stream_states(build, input_values, state, overrides or {})
        return iter(self._record_layers(build, input_values | state, overrides or {}, stop_after))

    def run(self, build: Build, inputs: Sequence[np.ndarray], *, stream: bool = False) -> TensorValues:
        """Returns the inputs and every tensor that the layers write."""
        values = dict(zip(self.graph.inputs, inputs, strict=True))
        for record in self.run_layers(build, inputs, stream=stream):
            values |= record.results
        return values

    def _record_layers(
        self, build: Build, values: TensorValues, overrides: TensorValues, stop_after: StopCondition | None = None
    ) -> list[LayerRecord]:
        sample_count = len(values[self.graph.inputs[0]])
        records = []

        def evaluate_node(node: Node, arrays: list[np.ndarray | None]) -> list[np.ndarray]:
            operands = {
                index: overrides.get(index, array)
                for index, array in zip(node.inputs, arrays, strict=True)
                if index is not None and array is not None
            }
            results = self.run_layer(node, _get_target(build, node), operands, sample_count)
            records.append(LayerRecord(node, operands, results))
            if stop_after and stop_after(node, results):
                raise _StopExecutionError
            return [results[index] for index in self.list_results(node)]

        with contextlib.suppress(_StopExecutionError):
            interpreter.run_graph(self.graph, values, evaluate_node)
        return records

    def _compute_stream_states(
        self, build: Build, inputs: TensorValues, initial_state: TensorValues, overrides: TensorValues
    ) -> TensorValues:
        """Returns the value of each variable before each sample of a stream."""
        states = {index: values.copy() for index, values in initial_state.items()}
        sample_count = len(inputs[self.graph.inputs[0]])
        for sample in range(sample_count - 1):
            values = _slice_sample(inputs | states, sample)
            for record in self._record_layers(build, values, _slice_sample(overrides, sample)):
                values |= record.results
            for index, state in states.items():
                state[sample + 1] = values[index][0]
        return states

    @enable_x64
    def _trace_layer(self, node: Node, target: Target) -> bytes:
        """Traces a layer once for each target, and returns a digest that identifies the computation."""
        if (node, target) in self._digests:
            return self._digests[node, target]
        tensors, operand_indices = self.graph.tensors, self.list_operands(node)

        def evaluate_sample(*arrays: jax.Array) -> Sequence[Array]:
            values = dict(zip(operand_indices, arrays, strict=True))
            operands = [None if index is None else values.get(index, tensors[index].data) for index in node.inputs]
            return self.evaluate_node(node, operands, target)

        operand_tensors = [tensors[index] for index in operand_indices]
        shapes = [jax.ShapeDtypeStruct((self.chunk, *tensor.shape), tensor.dtype) for tensor in operand_tensors]
        traced = jax.jit(jax.vmap(evaluate_sample, axis_size=self.chunk)).trace(*shapes)
        digest = self._digests[node, target] = hash_jaxpr(traced.jaxpr)
        self._traced.setdefault(digest, traced)
        return digest


def require_memory_limit(graph: Graph, samples: int) -> None:
    """Raises if all tensors of `samples` samples take more than `MAX_BYTES`."""
    sample_bytes = sum(tensor.nbytes for tensor in graph.tensors if not tensor.constant)
    max_samples = MAX_BYTES // max(sample_bytes, 1)
    require(
        samples <= max_samples,
        f"the tensors of {samples} samples take over {MAX_BYTES >> 20} MiB; use {max_samples} at most",
    )


def compute_difference_mask(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns a mask of the elements that differ. NaN equals NaN."""
    mask = first != second
    return mask & ~(np.isnan(first) & np.isnan(second)) if first.dtype.kind == "f" else mask


def _get_target(build: Build, node: Node) -> Target:
    return build if isinstance(build, Target) else build[node]


def _slice_sample(values: TensorValues, sample: int) -> TensorValues:
    return {index: array[sample : sample + 1] for index, array in values.items()}
