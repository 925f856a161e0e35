import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import Grid, HeliajaxError, ops
from tests.support.calls import assert_gradient, assert_matches_micro, make_qarray

REFERENCES = {ops.logistic: lambda x: 1 / (1 + jnp.exp(-x)), ops.tanh: lambda x: 1 - 2 / (1 + jnp.exp(2 * x))}
for_each_operator = pytest.mark.parametrize("op", REFERENCES)


@for_each_operator
def test_every_int8_input_matches_micro(op):
    for scale, zero_point in [(0.047, 5), (0.0011, -128), (0.31, 127), (9.0, 0)]:
        x = make_qarray(np.arange(-128, 128), scale, zero_point)
        assert_matches_micro(op, [x], check_loaded=zero_point == 5)


@for_each_operator
def test_every_int16_input_matches_micro_at_scales_around_powers_of_two(op):
    for scale in [1.7e-4, 2**-12, 2**-11, 2**-11.9991, 2**-11.9989, 2**-10, 3e-7, 2.5]:
        x = make_qarray(np.arange(-32768, 32768), scale, bits=16)
        assert_matches_micro(op, [x], check_loaded=scale == 1.7e-4)


@for_each_operator
def test_saturated_output_keeps_its_gradient(op):
    x = make_qarray(np.arange(-128, 128), 0.06)
    assert_gradient(op, REFERENCES[op], [x], saturates=False, tolerance=1e-5)


def test_other_output_quantization_is_rejected():
    with pytest.raises(HeliajaxError, match="the device gives 1/128 and 0"):
        ops.tanh(make_qarray([1], 0.1), out=Grid.of(1 / 256, -128))
