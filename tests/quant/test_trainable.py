"""`Trainable` keeps the exact integers, and has the gradient of the float formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from heliajax import HeliajaxError, kernels, quant
from heliajax.quant import Trainable


def test_floats_round_away_from_zero_and_saturate():
    x = np.float32([0.5, -0.5, 2.5, 127.4, 127.5, -1e20, np.nan])
    assert Trainable.of(x, np.int8).codes.tolist() == [1, -1, 3, 127, 127, -128, 0]
    assert jax.grad(lambda x: Trainable.of(x, np.int8).values.sum())(x[:6]).tolist() == [1, 1, 1, 1, 0, 0]
    assert jax.grad(lambda x: Trainable.of(x, np.int32).values.sum())(np.float32([1e9, 1e10, -1e10])).tolist() == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("function", "x", "slope"),
    [
        (lambda x: quant.requantize(x, 3 * 2**29, -2), 1000, 3 / 16),
        (lambda x: quant.requantize_mve(x, 3 * 2**29, -2), 1000, 3 / 16),
        (lambda x: quant.requantize_mve_pred(x, 3 * 2**29, -2), 1000, 3 / 16),
        (lambda x: quant.requantize_s64(x, 3 * 2**13, -2), 1000, 3 / 16),
        (lambda x: quant.doubling_high_mult(x, x), 2**29, 0.5),
        (lambda x: quant.doubling_high_mult_no_sat(2**29, x), 77, 0.25),
        (lambda x: quant.divide_by_power_of_two(x, 3), -5, 1 / 8),
        (lambda x: quant.nonneg_divide_by_pot_s32(x, 3), 5, 1 / 8),
        (lambda x: quant.divide_by_power_of_two_s16(x, 3), 5, 1 / 8),
        (lambda x: quant.mult_by_power_of_two(x, 3), 5, 8),
        (lambda x: quant.mult_by_power_of_two(x, 3), 2**29, 0),
        (lambda x: quant.sat_lshift_s16(x, 2), 100, 4),
        (lambda x: quant.sat_lshift_s16(x, 2), 10000, 0),
        (lambda x: quant.sqrdmulh_s16(x, 2**14), 9, 0.5),
        (lambda x: quant.sqdmulh_s16(x, -(2**13)), 9, -0.25),
        (quant.exp_on_negative_values, -(2**26), 32 / np.e),
        (quant.one_over_one_plus_x_for_x_in_0_1, 2**30, -1 / 1.5**2),
        (lambda x: quant.sqrt_s16_tablefree_element(x, 16.0), 100, 0.2),
        (lambda x: quant.sqrt_s16_tablefree_element(x, 16.0), 0, 0),
        (lambda x: quant.q7_to_q15_with_offset(x.astype(np.int8), 300), 5, 1),
        (lambda x: np.int32(3) * x * x - x + 4, 5, 29),
        (lambda x: 7 - x + -x, 5, -2),
    ],
)
def test_primitive_is_exact_and_has_derivative_of_float_formula(function, x, slope):
    value, gradient = jax.jit(jax.value_and_grad(lambda x: function(Trainable.of(x, np.int32)).values))(np.float32(x))
    assert value == np.float32(function(np.int32(x)))
    assert gradient == pytest.approx(slope, rel=1e-5)


def test_accumulators_beyond_float32_stay_exact():
    x, weights = np.full((1, 2001), 127, np.int8), Trainable.of(np.full((1, 2001), 127.0), np.int8)
    sums = kernels.mat_mult_nt_t_s8_s32(x, weights)
    assert (sums - 127 * 127 * 2000).codes.tolist() == [[127 * 127]]


def test_gradients_pass_through_vmap():
    def compute_loss(w):
        rows = jax.vmap(lambda row: quant.requantize(row, 2**30, 0))(Trainable.of(w, np.int32))
        return (rows.values * jnp.arange(3)).sum()

    assert jax.grad(compute_loss)(np.ones((2, 3), np.float32)).tolist() == [[0, 0.5, 1]] * 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: quant.requantize(1, x, 0), "no gradient is defined"),
        (lambda x: quant.mask_if_zero(x), "no gradient is defined"),
        (lambda x: x * 0.5, "use its .values"),
        (lambda x: kernels.mat_mult_nt_t_s8_s32(x, x), "lhs is int32; it must be int8"),
        (lambda x: Trainable.of(x.values, np.float32), "must be int8, int16 or int32"),
    ],
)
def test_invalid_use_of_trainable_is_rejected(call, message):
    for transform in (lambda f: f, jax.jit):
        with pytest.raises(HeliajaxError, match=message):
            transform(call)(Trainable.of(1.0, np.int32))
