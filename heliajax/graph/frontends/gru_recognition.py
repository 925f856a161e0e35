"""Recognizes the body of a scan as a standard GRU cell, by the function that it computes.

With every logistic replaced by a constant, the argument of each activation is affine, so unit vectors give its
weights. The cell with those weights is then compared with the body on random inputs.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from heliajax.graph.frontends.lstm_recognition import StepEvaluator
from heliajax.graph.passes.pattern_matching import NUMPY_ACTIVATIONS


class GruParameters(NamedTuple):
    """The parameters of a cell, laid out as in `nn.GRU`."""

    kernel: np.ndarray
    recurrent_kernel: np.ndarray
    bias: np.ndarray
    recurrent_bias: np.ndarray

    def run_step(self, x: np.ndarray, hidden: np.ndarray) -> tuple[np.ndarray]:
        """Returns the next hidden state."""
        logistic = NUMPY_ACTIVATIONS["logistic"]
        input_terms = np.split(x @ self.kernel + self.bias, 3, axis=-1)
        hidden_terms = np.split(hidden @ self.recurrent_kernel + self.recurrent_bias, 3, axis=-1)
        reset_gate = logistic(input_terms[0] + hidden_terms[0])
        update_gate = logistic(input_terms[1] + hidden_terms[1])
        candidate = np.tanh(input_terms[2] + reset_gate * hidden_terms[2])
        return (candidate + update_gate * (hidden - candidate),)


class GruCandidate(StepEvaluator[GruParameters]):
    """A scan's body, with one carry taken as the hidden state of a GRU."""

    def iterate_parameters(self) -> Iterator[GruParameters]:
        """Yields parameters for both orders of the reset gate and the update gate in the body."""
        gates, candidates = ([x.args[0] for x in self.values if x.op == op] for op in ("logistic", "tanh"))
        state_size = self.row_count * self.unit_count
        if [sum(x.size for x in group) for group in (gates, candidates)] != [2 * state_size, state_size]:
            return
        depth = sum(self.depths)
        # Row 0 is the zero vector, which gives the biases.
        probes = np.eye(1 + depth + self.unit_count)[:, 1:]

        def measure_arguments(gate_value: float) -> np.ndarray:
            functions = {"logistic": lambda x: np.full_like(x, gate_value)}
            rows = []
            for probe in probes:
                arrays = self.evaluate_body(probe[:depth], probe[depth:], **functions)
                rows.append(np.concatenate([arrays[x].ravel()[: x.size // self.row_count] for x in gates + candidates]))
            return np.array(rows)

        first_gate, second_gate, with_reset_term = np.split(measure_arguments(1), 3, axis=-1)
        input_term = measure_arguments(0)[:, -self.unit_count :]
        recurrent_bias = np.concatenate([np.zeros(2 * self.unit_count), with_reset_term[0] - input_term[0]])
        for gate_arguments in ((first_gate, second_gate), (second_gate, first_gate)):
            arguments = np.concatenate([*gate_arguments, with_reset_term], axis=-1)
            weights = arguments[1:] - arguments[0]
            yield GruParameters(weights[:depth], weights[depth:], arguments[0] - recurrent_bias, recurrent_bias)
