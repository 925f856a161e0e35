"""The compiled forms of a graph: one invocation, a batch of independent samples, and a sequence in time."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax

from heliajax.graph import Graph, interpreter
from heliajax.quant import Target
from heliajax.quant.array_types import Array
from heliajax.runtime.batching import Arrays, Batched, Scanned

type Probe = Callable[[Graph, Mapping[int, Array]], Array]
"""Computes a small summary from the values of all tensors in one invocation, by tensor index."""


class Program:
    """Computes selected tensors of a graph. Each form is compiled on first use. Inputs are not checked.

    Args:
        graph: The graph to run.
        target: The build to match.
        tensor_indices: The tensors to return.
        probe: If provided, its summary is returned after those tensors.
    """

    def __init__(
        self, graph: Graph, target: Target, tensor_indices: tuple[int, ...], probe: Probe | None = None
    ) -> None:
        self._graph = graph
        self._target = target
        self._tensor_indices = tensor_indices
        self._probe = probe

    def run_step(self, state: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        """Returns the new state and the results of one invocation, all in the graph's own shapes."""
        with interpreter.enable_x64_if_needed(self._graph):
            return self._jitted_step(state, inputs)

    def run_batch(self, inputs: Sequence[Array]) -> Arrays:
        """Returns the results for inputs of shape `(N, *tensor.shape)`, each sample from the initial state."""
        with interpreter.enable_x64_if_needed(self._graph):
            return self._batched(inputs)

    def run_sequence(self, inputs: Sequence[Array]) -> Arrays:
        """Returns the results for N time steps from the initial state. The inputs may be tracers."""
        with interpreter.enable_x64_if_needed(self._graph):
            return self._scanned(interpreter.get_initial_state(self._graph), inputs)

    def continue_sequence(self, state: Arrays, inputs: Sequence[Array]) -> tuple[Arrays, Arrays]:
        """Returns the new state and the results for N time steps from `state`. The inputs must be concrete."""
        with interpreter.enable_x64_if_needed(self._graph):
            return self._scanned.advance(state, inputs)

    def _evaluate_step(self, state: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        values = interpreter.run_invocation(self._graph, self._target, inputs, state)
        results = [values[index] for index in self._tensor_indices]
        if self._probe:
            results.append(self._probe(self._graph, values))
        new_state = tuple(values[index] for index in self._graph.variables)
        return new_state, tuple(results)

    def _evaluate_sample(self, *inputs: Array) -> Arrays:
        _, results = self._evaluate_step(interpreter.get_initial_state(self._graph), inputs)
        return results

    @functools.cached_property
    def _jitted_step(self) -> Callable[[Arrays, Arrays], tuple[Arrays, Arrays]]:
        return jax.jit(self._evaluate_step)

    @functools.cached_property
    def _batched(self) -> Batched:
        activation_sizes = (math.prod(tensor.shape) for tensor in self._graph.tensors if not tensor.constant)
        return Batched(self._evaluate_sample, max(activation_sizes))

    @functools.cached_property
    def _scanned(self) -> Scanned:
        return Scanned(self._jitted_step)
