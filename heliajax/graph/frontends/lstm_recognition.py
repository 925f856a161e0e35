"""Recognizes the body of a scan as a standard LSTM cell, by the function that it computes.

The body is evaluated in float64 on unit vectors. The inverse of each gate's activation then gives its weights, and
the cell with those weights is compared with the body on random inputs.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from heliajax.graph.passes.pattern_matching import NUMPY_ACTIVATIONS, NUMPY_FUNCTIONS
from heliajax.graph.value import Value, sort_topologically

# The length of the unit vectors. It is short, so that no gate saturates.
_PROBE_LENGTH = 2.0**-6
_TOLERANCE = 1e-5

_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **NUMPY_FUNCTIONS,
    "fully_connected": lambda x, weights, bias: x @ weights.T + bias,
    "slice": lambda x, begin, size: x[tuple(map(slice, begin, np.add(begin, size)))],
    "strided_slice": lambda x, begin, end, strides: x[tuple(map(slice, begin, end, strides))],
    "concatenate": lambda *xs, axis: np.concatenate(xs, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "broadcast_to": lambda x, shape: np.broadcast_to(x, shape),
}


class LstmParameters(NamedTuple):
    """The parameters of a cell, laid out as in `nn.LSTM`."""

    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray

    def run_step(self, x: np.ndarray, hidden: np.ndarray, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the next hidden state and the next cell state."""
        logistic = NUMPY_ACTIVATIONS["logistic"]
        preactivations = x @ self.kernel + hidden @ self.recurrent_kernel + self.bias
        input_gate, forget_gate, cell_gate, output_gate = np.split(preactivations, 4, axis=-1)
        cell = logistic(forget_gate) * cell + logistic(input_gate) * np.tanh(cell_gate)
        return logistic(output_gate) * np.tanh(cell), cell


class CellParameters(Protocol):
    """The parameters of a cell, whose `run_step` maps a frame and the states to the next states."""

    @property
    def run_step(self) -> Callable[..., tuple[np.ndarray, ...]]: ...


class StepEvaluator[Parameters: CellParameters](ABC):
    """A scan's body, with some carries taken as the states of a recurrent cell.

    Args:
        features: The slices of the scanned arrays. Concatenated along their last axis, they are the cell's input.
        states: The hidden state, and the cell state of an LSTM, before the step, of shape `(..., units)`.
        next_states: The same after the step.
    """

    def __init__(self, features: Sequence[Value], states: Sequence[Value], next_states: Sequence[Value]) -> None:
        self.features = features
        self.states = states
        self.next_states = next_states
        self.values = sort_topologically(next_states)
        self.unit_count = states[0].shape[-1]
        self.row_count = states[0].size // self.unit_count
        self.depths = [x.size // self.row_count for x in features]

    def find_parameters(self) -> Parameters | None:
        """Returns the parameters of the cell that the body computes, or `None` if it is not one."""
        inputs = (*self.features, *self.states)
        is_evaluable = all(x.constant or x in inputs or x.op in _FUNCTIONS for x in self.values)
        if not is_evaluable or any(x.size % self.row_count for x in self.features):
            return None
        with np.errstate(all="ignore"):
            return next(filter(self._matches_body, self.iterate_parameters()), None)

    def evaluate_body(
        self, x: np.ndarray, *states: np.ndarray, **overrides: Callable[..., np.ndarray]
    ) -> dict[Value, np.ndarray]:
        """Returns every value of the body. The arguments broadcast to `(row_count, length)`.

        `overrides` replaces the functions of the operators that it names.
        """
        functions = _FUNCTIONS | overrides
        arguments = (*np.split(x, np.cumsum(self.depths[:-1], dtype=int), axis=-1), *states)
        arrays = {
            value: np.broadcast_to(argument, (self.row_count, argument.shape[-1])).reshape(value.shape)
            for value, argument in zip((*self.features, *self.states), arguments, strict=True)
        }
        for value in self.values:
            if value.args:
                operands = [operand.array if operand.constant else arrays[operand] for operand in value.args]
                arrays[value] = functions[value.op](*operands, **value.attributes)
        return arrays

    @abstractmethod
    def iterate_parameters(self) -> Iterator[Parameters]:
        """Yields the parameters that the cell could have."""

    def _matches_body(self, parameters: Parameters) -> bool:
        rng = np.random.default_rng(0)
        state_shape = (self.row_count, self.unit_count)
        for magnitude in np.repeat([0.1, 1, 10, 1000], 4):
            x = rng.normal(size=(self.row_count, sum(self.depths))) * magnitude
            hidden = rng.uniform(-1, 1, state_shape)
            cell = rng.normal(size=state_shape) * magnitude
            states = (hidden, cell)[: len(self.states)]
            arrays = self.evaluate_body(x, *states)
            for value, expected in zip(self.next_states, parameters.run_step(x, *states), strict=True):
                if not np.allclose(arrays[value].ravel(), expected.ravel(), 0, _TOLERANCE * max(magnitude, 1)):
                    return False
        return True


class LstmCandidate(StepEvaluator[LstmParameters]):
    """A scan's body, with one carry taken as the hidden state and another as the cell state."""

    def iterate_parameters(self) -> Iterator[LstmParameters]:
        """Yields parameters for each product in the body that could be that of the input gate and the cell gate."""
        hidden, cell = self.next_states
        products = [x.args for x in self.values if x.op == "mul"]
        factor_pairs = [pair for pair in products if all(x.size == cell.size and not x.constant for x in pair)]
        if not factor_pairs:
            return
        observed = [hidden, cell, *itertools.chain(*factor_pairs)]
        depth = sum(self.depths)
        # Row 0 is the zero vector, which gives the biases.
        probes = _PROBE_LENGTH * np.eye(1 + depth + self.unit_count)[:, 1:]

        def measure_responses(cell_state: float) -> dict[Value, np.ndarray]:
            rows = []
            for probe in probes:
                arrays = self.evaluate_body(probe[:depth], probe[depth:], np.full(self.unit_count, cell_state))
                rows.append([arrays[x].ravel()[: self.unit_count] for x in observed])
            return dict(zip(observed, np.array(rows, np.float64).swapaxes(0, 1), strict=True))

        at_zero, at_one = measure_responses(0), measure_responses(1)
        forget_gate = at_one[cell] - at_zero[cell]
        output_gate = at_one[hidden] / np.tanh(at_one[cell])
        for pair in factor_pairs:
            for input_gate, cell_gate in itertools.permutations(at_zero[x] for x in pair):
                gates = [_invert_logistic(gate) for gate in (input_gate, forget_gate, output_gate)]
                preactivations = np.concatenate([*gates[:2], np.arctanh(cell_gate), gates[2]], axis=-1)
                weights = (preactivations[1:] - preactivations[0]) / _PROBE_LENGTH
                yield LstmParameters(weights[:depth], weights[depth:], preactivations[0])


def _invert_logistic(y: np.ndarray) -> np.ndarray:
    return np.log(y) - np.log1p(-y)
