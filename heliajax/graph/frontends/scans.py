"""Converts a `lax.scan` whose body is a standard LSTM or GRU cell to one layer."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from heliajax.graph.frontends.gru_recognition import GruCandidate, GruParameters
from heliajax.graph.frontends.lstm_recognition import LstmCandidate, LstmParameters
from heliajax.graph.value import (
    Expression,
    Value,
    make_axis_slice,
    make_concatenation,
    make_constant,
    make_reshape,
    make_transpose,
    skip_reshapes,
    sort_topologically,
)


def make_lstm(x: Value, parameters: LstmParameters, name: str, cell_clip: float = 0.0) -> Value:
    """Returns the hidden states of an LSTM that starts from zeros, for `x[batch, time, features]`."""
    shape = (*x.shape[:2], len(parameters.recurrent_kernel))
    return Value("lstm", (x, *map(make_constant, parameters)), shape, {"cell_clip": cell_clip}, name=name)


def _make_layer(x: Value, parameters: LstmParameters | GruParameters, name: str) -> Value:
    if isinstance(parameters, LstmParameters):
        return make_lstm(x, parameters, name)
    shape = (*x.shape[:2], len(parameters.recurrent_kernel))
    return Value("gru", (x, *map(make_constant, parameters)), shape, name=name)


def _get_common_name(values: Sequence[Value]) -> str:
    """Returns the path that the names of the weighted layers among `values` have in common."""
    paths = [re.split(r"(?=[./])", x.name) for x in values if x.op == "fully_connected"]
    common = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return "".join(parts[0] for parts in common)


def _reverse_time(x: Value) -> Value:
    return Value("reverse", (x,), x.shape, {"axis": (1,)})


def convert_recurrent_scan(
    body: Expression, operands: Sequence[Value], carry_count: int, is_reversed: bool
) -> dict[int, Value]:
    """Returns the results of a scan that one LSTM or GRU layer provides, by position, up to a reshape.

    Those are the hidden states and the last of them. There are none unless the body is a standard cell whose
    state starts from zeros.

    Args:
        body: One step, from the carry and the slices of the scanned arrays to the carry and the outputs.
        operands: The initial carry and the scanned arrays.
        carry_count: The number of arrays in the carry.
        is_reversed: Whether the scan runs from the last index to the first.
    """
    sequences = {index: x for index, x in enumerate(operands) if index >= carry_count and not x.constant}
    zero_states = [index for index, x in enumerate(operands[:carry_count]) if x.constant and not x.array.any()]
    # An LSTM has a hidden state and a cell state, and a GRU has only the first.
    for indices in (*itertools.permutations(zero_states, 2), *itertools.permutations(zero_states, 1)):
        states = [body.inputs[index] for index in indices]
        next_states = [body.outputs[index] for index in indices]
        values = sort_topologically(next_states)
        used = [index for index in sequences if body.inputs[index] in values]
        has_states = states[0].shape == states[-1].shape and states[0].ndim and states[0].size
        if not used or not has_states or any(x.constant for x in next_states):
            continue
        candidate_class = LstmCandidate if len(states) == 2 else GruCandidate
        candidate = candidate_class([body.inputs[index] for index in used], states, next_states)
        parameters = candidate.find_parameters()
        if parameters is None:
            continue

        step_count = sequences[used[0]].shape[0]
        shapes = [(step_count, candidate.row_count, depth) for depth in candidate.depths]
        features = [make_reshape(sequences[index], shape) for index, shape in zip(used, shapes, strict=True)]
        x = make_concatenation([make_transpose(part, (1, 0, 2)) for part in features], 2)
        y = _make_layer(_reverse_time(x) if is_reversed else x, parameters, _get_common_name(values))
        last_output = make_axis_slice(y, 1, step_count - 1, step_count)
        outputs = make_transpose(_reverse_time(y) if is_reversed else y, (1, 0, 2))
        is_hidden = [skip_reshapes(output) is skip_reshapes(next_states[0]) for output in body.outputs]
        return {int(index): last_output if index < carry_count else outputs for index in np.flatnonzero(is_hidden)}
    return {}
