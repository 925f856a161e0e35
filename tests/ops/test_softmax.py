import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import Grid, HeliajaxError, QArray, ops
from tests.support.calls import assert_gradient, assert_matches_micro, draw_activations, make_qarray


def compute_float_softmax(x):
    return jnp.exp(x) / jnp.exp(x).sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("op", "bits", "attributes"),
    [
        (ops.softmax, 8, {"beta": 0.7}),
        (ops.softmax, 8, {"out": Grid.of(1 / 65536, -32768, 16)}),
        (ops.softmax, 16, {"beta": 1.3}),
        (ops.log_softmax, 8, {}),
    ],
)
def test_flat_and_peaked_rows_match_micro(op, bits, attributes):
    rng = np.random.default_rng(0)
    for magnitude in (6.0, 0.2, 60.0):
        x = draw_activations(rng, (50, 11), bits, magnitude)
        assert_matches_micro(op, [x], check_loaded=magnitude == 6, **attributes)


def test_uint8_result_is_int8_result_plus_128():
    signed = draw_activations(np.random.default_rng(0), (50, 11), 8, 6.0)
    unsigned_codes = (signed.codes.astype(int) + 128).astype(np.uint8)
    unsigned = QArray(unsigned_codes, Grid.of(signed.scale, 128, signed=False))
    signed_result = assert_matches_micro(ops.softmax, [signed], beta=0.7)
    expected = np.asarray(signed_result.codes, int) + 128
    np.testing.assert_array_equal(ops.softmax(unsigned, beta=0.7).codes, expected.astype(np.uint8), strict=True)


def test_row_sum_beyond_device_accumulator_range_is_correct():
    x = make_qarray(np.zeros(16384), 0.1)
    assert set(ops.softmax(x, out=Grid.of(1 / 65536, -32768, 16)).codes.tolist()) == {4 - 32768}
    assert set(ops.log_softmax(x).codes.tolist()) == {127 - round(16 * np.log(16384))}


def test_softmax_keeps_gradient_at_both_limits():
    x = draw_activations(np.random.default_rng(0), (20, 5), 8, 6.0)
    assert_gradient(ops.softmax, lambda x: compute_float_softmax(2 * x), [x], saturates=False, beta=2.0)


def test_log_softmax_gradient_is_zero_below_output_range():
    x = draw_activations(np.random.default_rng(0), (20, 5), 8, 14.0)
    assert_gradient(ops.log_softmax, lambda x: jnp.log(compute_float_softmax(x)), [x])


@pytest.mark.parametrize(
    ("attributes", "message"), [({"out": Grid.of(0.01)}, "1/256 and -128"), ({"beta": -1.0}, "must be positive")]
)
def test_unsupported_attributes_are_rejected(attributes, message):
    with pytest.raises(HeliajaxError, match=message):
        ops.softmax(make_qarray([1, 2], 0.1), **attributes)
