"""The signatures of `hj.ops` give the types that callers pass and receive."""

import inspect
from typing import assert_type, get_args, get_overloads

import numpy as np
import pytest

from heliajax import Grid, QArray, ops
from heliajax.errors import DTypeError
from heliajax.quant.array_types import Array

GRID = Grid.of(0.5)
QUANTIZED = QArray(np.arange(4, dtype=np.int8), GRID)


def list_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]


@pytest.mark.parametrize("name", ops.OPERATORS)
def test_overloads_have_the_parameters_of_their_operator(name):
    function = getattr(ops, name)
    overloads = get_overloads(function)
    assert overloads or ops.OPERATORS[name].category != "data_movement", "declare a QArray and an Array overload"
    for overload in overloads:
        assert list_parameters(overload) == list_parameters(function)


def test_runtime_signature_has_public_types():
    assert inspect.signature(ops.softmax).return_annotation is QArray
    assert inspect.signature(ops.relu6).return_annotation is QArray
    assert inspect.signature(ops.argmax).return_annotation == Array
    gather = inspect.signature(ops.gather)
    assert gather.parameters["x"].annotation == gather.return_annotation == QArray | Array
    assert gather.parameters["indices"].annotation == Array
    assert tuple[QArray, ...] in get_args(inspect.signature(ops.split).return_annotation)


# mypy checks the annotated tests below. It reports a `type: ignore` on a call that it accepts.


def test_static_result_types_match_runtime_types() -> None:
    floats: Array = np.ones(4, np.float32)
    quantized_results = [
        assert_type(ops.add(QUANTIZED, QUANTIZED, out=GRID), QArray),
        assert_type(ops.softmax(QUANTIZED), QArray),
        assert_type(ops.reshape(x=QUANTIZED, shape=(2, 2)), QArray),
        assert_type(ops.concatenate(QUANTIZED, QUANTIZED, axis=0), QArray),
        assert_type(ops.quantize(floats, out=GRID), QArray),
        *assert_type(ops.split(QUANTIZED, count=2, axis=0), tuple[QArray, ...]),
    ]
    unquantized_results = [
        assert_type(ops.reshape(floats, shape=(2, 2)), Array),
        assert_type(ops.less(QUANTIZED, QUANTIZED), Array),
    ]
    assert all(isinstance(result, QArray) for result in quantized_results)
    assert not any(isinstance(result, QArray) for result in unquantized_results)


def test_invalid_calls_fail_statically_and_at_runtime() -> None:
    with pytest.raises(DTypeError):
        ops.relu(np.ones(4, np.float32), out=GRID)  # type: ignore[arg-type]
    with pytest.raises(TypeError, match="out"):
        ops.add(QUANTIZED, QUANTIZED)  # type: ignore[call-arg]
