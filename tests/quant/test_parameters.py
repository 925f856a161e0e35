"""Quantization of integer inputs, which is allowed only where no value saturates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from heliajax import Grid, HeliajaxError, quant

NORMALIZED = Grid.of(1 / 128, 0)
RAW_PIXELS = Grid.of(1.0, -128)
PIXELS = [0, 1, 128, 255]


@pytest.mark.parametrize("convert", [np.uint8, np.int64, jnp.uint8, list, tuple])
def test_integers_are_rejected_only_if_they_saturate(convert):
    assert RAW_PIXELS.quantize(convert(PIXELS)).tolist() == [-128, -127, 0, 127]
    with pytest.raises(HeliajaxError, match=r"values from 0 to 255, which would saturate.*\[-1, 0.9922\].*float32"):
        NORMALIZED.quantize(convert(PIXELS))


def test_floats_saturate():
    assert NORMALIZED.quantize(np.float32(PIXELS)).tolist() == [0, 127, 127, 127]


def test_quantize_function_checks_python_integers():
    assert quant.quantize(12, 0.1) == 120
    with pytest.raises(HeliajaxError, match="from 13 to 13"):
        quant.quantize(13, 0.1)


def test_empty_integer_array_is_accepted():
    assert NORMALIZED.quantize(np.zeros((0, 3), np.uint8)).shape == (0, 3)


def test_each_channel_is_checked_against_its_own_scale():
    qparams = Grid.of(np.float32([1, 4]), axis=0)
    assert qparams.quantize(np.int32([[1, 100], [4, 400]])).tolist() == [[1, 100], [1, 100]]
    with pytest.raises(HeliajaxError, match=r"from 4 to 400.*\[-128, 127\]"):
        qparams.quantize(np.int32([[4, 400], [1, 100]]))


def test_traced_integers_are_accepted_only_if_their_type_cannot_saturate():
    pixels = np.uint8(PIXELS)
    assert jax.jit(RAW_PIXELS.quantize)(pixels).tolist() == [-128, -127, 0, 127]
    with pytest.raises(HeliajaxError, match="traced uint8 array"):
        jax.jit(NORMALIZED.quantize)(pixels)
    with pytest.raises(HeliajaxError, match="traced scale"):
        jax.jit(lambda qparams: qparams.quantize(pixels))(RAW_PIXELS)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(-70, 70), min_size=1, max_size=4), st.integers(-128, 127))
def test_accepted_integers_are_quantized_exactly(values, zero_point):
    qparams = Grid.of(0.5, zero_point)
    expected = [2 * value + zero_point for value in values]
    if min(expected) >= -128 and max(expected) <= 127:
        assert qparams.quantize(values).tolist() == expected
    else:
        with pytest.raises(HeliajaxError, match="would saturate"):
            qparams.quantize(values)
