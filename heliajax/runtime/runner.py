"""Runs a model over consecutive batches, as independent samples or as one sequence in time."""

import functools
from collections.abc import Sequence
from typing import Literal

import numpy as np

from heliajax.graph import Graph
from heliajax.quant import Target
from heliajax.runtime.batching import Arrays
from heliajax.runtime.input_checks import check_input_values
from heliajax.runtime.loading import Source, load
from heliajax.runtime.model import Model
from heliajax.runtime.program import Probe, Program


def resolve_model(model: Model | Source) -> Model:
    """Returns `model` if it is a `Model`, and otherwise loads it for the default target."""
    return model if isinstance(model, Model) else load(model)


@functools.lru_cache(8)
def _get_program(graph: Graph, target: Target, probe: Probe | None) -> Program:
    """Returns a cached program, so that a second run of the same model compiles nothing."""
    return Program(graph, target, graph.outputs, probe)


class Runner:
    """Runs a model on batches whose arrays have shape `(N, *tensor.shape)`.

    Args:
        model: The model to run.
        stream: Whether the samples are time steps, so that the state carries over from call to call.
        probe: Computes the summary that `run_with_probe` returns for each sample.

    Attributes:
        sequential: Whether the batches must arrive in order: the model has state, and `stream` is set.
    """

    def __init__(self, model: Model, stream: bool, probe: Probe | None = None) -> None:
        self.sequential = stream and bool(model.graph.variables)
        self._model = model
        self._state = model.initial_state()
        self._program = _get_program(model.graph, model.target, probe)

    @property
    def state_mode(self) -> Literal["reset", "carried"] | None:
        """Whether the state is reset before each sample or carried to the next. `None` for a stateless model."""
        if not self._model.graph.variables:
            return None
        return "carried" if self.sequential else "reset"

    def __call__(self, inputs: Sequence[np.ndarray]) -> Arrays:
        """Returns the model's outputs."""
        if self.sequential:
            return self._run_program(inputs)[: len(self._model.outputs)]
        outputs = self._model(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def run_with_probe(self, inputs: Sequence[np.ndarray]) -> tuple[Arrays, np.ndarray]:
        """Returns the model's outputs, and the probe's summary of each sample."""
        *outputs, summaries = self._run_program(inputs)
        return tuple(outputs), np.asarray(summaries)

    def _run_program(self, inputs: Sequence[np.ndarray]) -> Arrays:
        check_input_values(self._model.graph, inputs)
        if not self.sequential:
            return self._program.run_batch(inputs)
        self._state, results = self._program.continue_sequence(self._state, inputs)
        return results
