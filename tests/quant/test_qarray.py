"""Indexing and the order of axes follow NumPy."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra.numpy import basic_indices

import heliajax as hj

CODES = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
X = hj.QArray(CODES, hj.Grid.of(0.5, 3))


@settings(max_examples=40, derandomize=True, deadline=None)
@given(basic_indices(CODES.shape, allow_newaxis=True).filter(lambda index: CODES[index].size))
def test_indexing_matches_numpy(index):
    np.testing.assert_array_equal(X[index].codes, CODES[index], strict=True)


@pytest.mark.parametrize(
    "method", [lambda x: x.transpose(), lambda x: x.swapaxes(-1, 1), lambda x: x[:1].squeeze(0), lambda x: [*x][1]]
)
def test_axis_methods_match_numpy(method):
    np.testing.assert_array_equal(method(X).codes, method(CODES), strict=True)


@pytest.mark.parametrize(
    ("index", "message"),
    [(2, "outside axis 0"), ((0, 0, 0, 0), "does not fit"), ([0, 1], "an index is list"), (slice(1, 1), "nothing")],
)
def test_invalid_index_is_rejected(index, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        X[index]


@pytest.mark.parametrize("module", ["heliajax", "heliajax.quant"])
def test_operator_methods_work_when_only_qarray_is_imported(module):
    program = f"""
import numpy as np
from {module} import Grid, QArray
print(QArray(np.int8([[1, 2]]), Grid.of(1.0))[:].codes.tolist())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[[1, 2]]"
