"""The fixed-point exponential and reciprocal that softmax uses, and the int16 square root."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.quant.argument_checks import INT32, SCALE, ArraySpec, elementwise_function
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import INT32_MAX, divide_by_power_of_two, mult_by_power_of_two
from heliajax.quant.fixed_point import doubling_high_mult_no_sat as multiply_q31
from heliajax.quant.trainable import TrainableSpec, supports_trainable, with_surrogate

# Q0.31 values of 1/8, exp(-1/8), 1/3, and exp(-2**k) for k = -2 ... 4.
_ONE_EIGHTH = 2**28
_EXP_MINUS_ONE_EIGHTH = 1895147668
_ONE_THIRD = 715827883
_EXP_OF_BITS = (1672461947, 1302514674, 790015084, 290630308, 39332535, 720401, 242)

# Q2.29 values of 1, and of 48/17 and -32/17: the linear estimate of 1 / d for d in [1/2, 1].
_ONE_Q2_29 = 2**29
_ESTIMATE_INTERCEPT = 1515870810
_ESTIMATE_SLOPE = -1010580540

SQRT_S16_TABLEFREE_SHIFT = 14
SQRT_S16_TABLEFREE_MAGIC = 0x5F5FB6C4
SQRT_S16_TABLEFREE_K0 = np.float32(-4.76426697)
SQRT_S16_TABLEFREE_K1 = np.float32(-48.0000114)


def compute_exp_q31(val: jax.Array, integer_bits: int) -> jax.Array:
    """Returns the Q0.31 exponential of an int32 `val <= 0` that has `integer_bits` integer bits, at most 5."""
    quarter_bit = 29 - integer_bits
    # `val` is a remainder in [-1/4, 0) minus a whole number of quarters.
    remainder = (val & (2**quarter_bit - 1)) - 2**quarter_bit
    x = (remainder << integer_bits) + _ONE_EIGHTH
    # exp(x) - 1 ~ x + ((x**4 / 4 + x**3) / 3 + x**2) / 2
    square = multiply_q31(x, x)
    quartic_term = divide_by_power_of_two(multiply_q31(square, square), 2)
    series = multiply_q31(quartic_term + multiply_q31(square, x), _ONE_THIRD) + square
    exp_minus_one = x + divide_by_power_of_two(series, 1)
    result = _EXP_MINUS_ONE_EIGHTH + multiply_q31(_EXP_MINUS_ONE_EIGHTH, exp_minus_one)
    for bit, factor in zip(range(quarter_bit, 31), _EXP_OF_BITS, strict=False):
        is_bit_set = (remainder - val) & (1 << bit) != 0
        result = jnp.where(is_bit_set, multiply_q31(result, factor), result)
    return jnp.where(val == 0, INT32_MAX, result)


@supports_trainable
@elementwise_function(val=TrainableSpec(ArraySpec(np.int32, high=0)))
@with_surrogate(lambda val: 2.0**31 * jnp.exp(val * 2.0**-26))
def exp_on_negative_values(val: ArrayLike) -> jax.Array:
    """Returns the Q0.31 exponential of a Q5.26 `val <= 0`. Zero gives `2**31 - 1`.

    A fourth-order series about -1/8 covers [-1/4, 0), and each higher bit multiplies by a constant. Products
    round to nearest, ties up.
    """
    return compute_exp_q31(jnp.asarray(val), 5)


@supports_trainable
@elementwise_function(val=TrainableSpec(ArraySpec(np.int32, low=0)))
@with_surrogate(lambda val: 2.0**31 / (1 + val * 2.0**-31))
def one_over_one_plus_x_for_x_in_0_1(val: ArrayLike) -> jax.Array:
    """Returns the Q0.31 `1 / (1 + val)` of a Q0.31 `val >= 0`, by three Newton iterations in Q2.29, ties up."""
    half_denominator = (jnp.asarray(val) >> 1) + 2**30
    estimate = _ESTIMATE_INTERCEPT + multiply_q31(half_denominator, _ESTIMATE_SLOPE)
    for _ in range(3):
        error = _ONE_Q2_29 - multiply_q31(half_denominator, estimate)
        estimate += mult_by_power_of_two(multiply_q31(estimate, error), 2)
    return mult_by_power_of_two(estimate, 1)


def _fused_multiply_add(a: jax.Array, b: Array, c: np.float32) -> jax.Array:
    """Returns float32 `a * b + c` rounded once. The terms must be of similar size, so that float64 is exact."""
    return (a.astype(np.float64) * b.astype(np.float64) + float(c)).astype(np.float32)


@supports_trainable
@elementwise_function(value=TrainableSpec(INT32), scale=SCALE)
@with_surrogate(lambda value, scale: jnp.sqrt(jnp.clip(value * scale, 0.5, 32767.0**2)))
def sqrt_s16_tablefree_element(value: ArrayLike, scale: ArrayLike) -> jax.Array:
    """Returns `trunc(sqrt(value * scale))` as int16, saturated, and 0 for `value <= 0`.

    The result is within 1 of the true root. As in heliaCORE, it comes from a float32 reciprocal square root: an
    estimate from the bit pattern and two refinements, whose gain of 128 cancels the initial scaling.
    """
    # Outside these limits the result is 0 or 32767; inside them every intermediate is a normal float32.
    clamped = jnp.clip(jnp.asarray(value).astype(np.float32) * scale, 2.0**-6, 2.0**34)
    x = clamped * 2.0**-SQRT_S16_TABLEFREE_SHIFT
    estimate_bits = SQRT_S16_TABLEFREE_MAGIC - (lax.bitcast_convert_type(x, np.int32) >> 1)
    estimate = lax.bitcast_convert_type(estimate_bits, np.float32)
    inverse_root = estimate * _fused_multiply_add(x * estimate, estimate, SQRT_S16_TABLEFREE_K0)
    root = x * inverse_root
    refined_root = root * _fused_multiply_add(root, inverse_root, SQRT_S16_TABLEFREE_K1)
    return jnp.minimum(refined_root, 32767).astype(np.int16)
