"""One time step of each recurrent layer, composed of the device's operators.

A step takes a frame `[batch, features]` and the state, and returns the next state. Its first member is the output.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from heliajax import ops
from heliajax.ops.fixed_qparams import UNIT_S16
from heliajax.quant import Grid, QArray

GRU_GATE_GRID = Grid.of(2.0**-11, 0, 16)
"""Q4.11, the format of each term of a GRU's gates and of their sums."""

LSTM_GATE_GRID = Grid.of(2.0**-12, 0, 16)
"""Q3.12, the format in which the device's LSTM computes each term of a gate and their sum."""

# Q1.14 holds the difference of two values in [-1, 1).
_DIFFERENCE_GRID = Grid.of(2.0**-14, 0, 16)

type State = tuple[QArray, ...]


def compute_gru_terms(x: QArray, parameters: Sequence[QArray]) -> list[QArray]:
    """Returns the term of int16 `x` in each gate. `parameters` holds the three filters and then the three biases."""
    pairs = zip(parameters[:3], parameters[3:], strict=True)
    return [ops.fully_connected(x, filter, bias, out=GRU_GATE_GRID) for filter, bias in pairs]


def update_gru_state(input_terms: Sequence[QArray], hidden: QArray, recurrent_parameters: Sequence[QArray]) -> QArray:
    """Returns the hidden state after one step, from the result of `compute_gru_terms` for its frame."""
    hidden_terms = compute_gru_terms(hidden, recurrent_parameters)
    reset_gate = ops.logistic(ops.add(input_terms[0], hidden_terms[0], out=GRU_GATE_GRID))
    update_gate = ops.logistic(ops.add(input_terms[1], hidden_terms[1], out=GRU_GATE_GRID))
    reset_term = ops.mul(reset_gate, hidden_terms[2], out=GRU_GATE_GRID)
    candidate = ops.tanh(ops.add(input_terms[2], reset_term, out=GRU_GATE_GRID))
    # (1 - z) * n + z * h = n + z * (h - n)
    difference = ops.sub(hidden, candidate, out=_DIFFERENCE_GRID)
    return ops.add(candidate, ops.mul(update_gate, difference, out=_DIFFERENCE_GRID), out=UNIT_S16)


def run_gru_step(x: QArray, state: State, parameters: Sequence[QArray]) -> State:
    """Runs a GRU step. `parameters` holds the six of the input and then the six of the hidden state."""
    return (update_gru_state(compute_gru_terms(x, parameters[:6]), state[0], parameters[6:]),)


def _widen_to_image(x: QArray) -> QArray:
    """Returns int8 `x[batch, depth]` as int16 `[batch, 1, 1, depth]` with the same scale."""
    return ops.requantize(x, out=Grid.of(x.scale, 0, 16)).reshape(x.shape[0], 1, 1, -1)


def _compute_lstm_terms(x: QArray, filters: Sequence[QArray], biases: Sequence[QArray] | None) -> list[QArray]:
    """Returns the term of `x` in each gate, requantized as in the device's LSTM."""
    if biases is None:
        bias_bits = 4 * x.bits
        zeros = np.zeros(filters[0].shape[0], f"int{bias_bits}")
        biases = [QArray(zeros, Grid.of(x.scale * filter.scale, 0, bias_bits)) for filter in filters]
    pairs = zip(filters, biases, strict=True)
    if x.bits == 16:
        return [ops.fully_connected(x, filter, bias, out=LSTM_GATE_GRID) for filter, bias in pairs]
    # No operator maps int8 to int16. On every runtime, an int16 convolution with an int32 bias rounds as int8 does.
    image = _widen_to_image(x)
    terms = []
    for filter, bias in pairs:
        pointwise_filter = replace(filter, codes=filter.codes[:, None, None])
        term = ops.conv_2d(image, pointwise_filter, bias, out=LSTM_GATE_GRID, padding="VALID")
        terms.append(term)
    return terms


def run_lstm_step(x: QArray, state: State, parameters: Sequence[QArray], cell_limit: int) -> State:
    """Runs an LSTM step with the integers of the device's LSTM, provided that no recurrent term saturates.

    `parameters` holds operands 1 to 12 of `ops.unidirectional_sequence_lstm`. `cell_limit` is the quantized
    `cell_clip`, or 0 for none.
    """
    hidden, cell = state
    input_terms = _compute_lstm_terms(x, parameters[:4], parameters[8:])
    hidden_terms = _compute_lstm_terms(hidden, parameters[4:8], None)
    sums = [ops.add(a, b, out=LSTM_GATE_GRID) for a, b in zip(input_terms, hidden_terms, strict=True)]
    input_gate, forget_gate, output_gate = (ops.logistic(sums[index]) for index in (0, 1, 3))
    retained = ops.mul(forget_gate, cell.reshape(forget_gate.shape), out=cell.grid)
    update = ops.mul(input_gate, ops.tanh(sums[2]), out=cell.grid)
    next_cell = ops.add(retained, update, out=cell.grid)
    if cell_limit:
        next_cell = ops.maximum(next_cell, QArray(np.int16([-cell_limit]), cell.grid))
    if 0 < cell_limit < cell.grid.high:
        next_cell = ops.minimum(next_cell, QArray(np.int16([cell_limit]), cell.grid))
    product = ops.mul(output_gate, ops.tanh(next_cell), out=Grid.of(hidden.scale, 0, 16))
    next_hidden = ops.requantize(product, out=hidden.grid)
    return next_hidden.reshape(hidden.shape), next_cell.reshape(cell.shape)
