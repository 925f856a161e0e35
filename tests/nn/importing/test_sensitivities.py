"""The sensitivity table predicts errors and sizes, and a flash budget is met at the least error."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st

import heliajax as hj
from heliajax.nn.importing.sensitivities import Row, _solve_knapsack
from tests.support.tflite_micro import run_tflite_micro
from tests.support.training import make_normal_data

X = make_normal_data(256, 32)


class Branches(nnx.Module):
    """Two layers of one size. The output hardly depends on `minor`."""

    def __init__(self, rngs):
        self.major = nnx.Linear(32, 32, rngs=rngs)
        self.minor = nnx.Linear(32, 32, rngs=rngs)

    def __call__(self, x):
        return self.major(x) + 0.05 * self.minor(x)


SOURCE = Branches(nnx.Rngs(0))


@pytest.fixture(scope="module")
def table():
    return hj.nn.sensitivity(SOURCE, X)


def test_least_sensitive_layer_gets_int4_and_table_predicts_size_and_error(table):
    widths = hj.nn.fit_flash(table, table.size - 1)
    assert widths == {"major": 8, "minor": 4}
    model = hj.convert(hj.nn.from_float(SOURCE, X, weight_bits=widths))
    rows = {row.name: row for row in table}
    assert len(model.to_bytes()) == table.size - rows["minor"].bytes_saved
    outputs = model.outputs[0].dequantize(run_tflite_micro(model, model.inputs[0].quantize(X)))
    expected = jax.jit(SOURCE)(X)
    predicted = sum(row.error_4 if widths.get(row.name) == 4 else row.error for row in table)
    assert np.square(outputs - expected).sum() / np.square(expected).sum() == pytest.approx(predicted, rel=0.15)
    assert [line.split()[-1] for line in str(table).splitlines()[1:-1]] == ["input_0", "major", "minor", "add"]


def test_sufficient_budget_keeps_int8_and_insufficient_budget_is_rejected(table):
    assert set(hj.nn.fit_flash(table, table.size).values()) == {8}
    smallest = table.size_with(["major", "minor"])
    assert set(hj.nn.fit_flash(table, smallest).values()) == {4}
    with pytest.raises(hj.HeliajaxError, match=f"the smallest file has {smallest:,}"):
        hj.nn.fit_flash(table, smallest - 1)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 500)), min_size=1, max_size=6), st.floats(0, 1))
def test_knapsack_matches_exhaustive_search(layers, fraction):
    rows = [Row(str(i), "conv_2d", 0.0, float(error), saved) for i, (error, saved) in enumerate(layers)]
    required_bytes = max(int(fraction * sum(row.bytes_saved for row in rows)), 1)
    subsets = (subset for n in range(len(rows)) for subset in itertools.combinations(rows, n + 1))
    feasible = (subset for subset in subsets if sum(row.bytes_saved for row in subset) >= required_bytes)
    least_error = min(sum(row.error_4 for row in subset) for subset in feasible)
    chosen = [rows[int(name)] for name in _solve_knapsack(rows, required_bytes)]
    assert sum(row.bytes_saved for row in chosen) >= required_bytes
    assert sum(row.error_4 for row in chosen) == least_error
