"""int8 log softmax. The device library has no kernel for it; this follows TFLite Micro's reference kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.lowering import add_barrier
from heliajax.kernels.softmax import compute_exponentials, scale_differences, subtract_from_maximum, sum_exponentials
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import INT32_MIN, divide_by_power_of_two, mult_by_power_of_two, round_last_bit
from heliajax.quant.fixed_point import doubling_high_mult_no_sat as multiply_q31
from heliajax.quant.transcendental import one_over_one_plus_x_for_x_in_0_1

# Q0.31 values of log(2), 2**-0.5 and 2**-0.25.
_LOG_2, _SQRT_HALF, _CENTER = 1488522236, 1518500250, 1805811301
# The Q0.31 coefficients of a rational approximation of the logarithm about `_CENTER`.
_NUMERATOR_CUBIC = 117049297
_DENOMINATOR_CONSTANT, _DENOMINATOR_LINEAR, _DENOMINATOR_QUADRATIC = 1057819769, 638450708, 127690142
_ONE_QUARTER_Q6_25 = 2**23


def _normalize_sum(total: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the Q0.31 significand in [2**-0.5, 1) and the Q6.25 exponent with which `total` is approximated.

    `total` is int64 with 19 fractional bits, and equals `significand * 2**(exponent + 1/4)`.
    """
    excess_bits = jnp.maximum(33 - lax.clz(total), 0)
    value = (total >> excess_bits).astype(np.int32)
    integer_bits = 12 + excess_bits.astype(np.int32)
    # One candidate is scaled by 2**-0.5 and the other is not. Exactly one lies in the significand's range.
    scaled_shift = lax.clz(value)
    unscaled_shift = lax.clz(multiply_q31(value, _SQRT_HALF)) - 1
    scaled_significand = mult_by_power_of_two(multiply_q31(value << (scaled_shift - 1), _SQRT_HALF), 1)
    significand = jnp.minimum(scaled_significand, mult_by_power_of_two(value, unscaled_shift))
    scaled_exponent = ((integer_bits - scaled_shift) << 25) + _ONE_QUARTER_Q6_25
    unscaled_exponent = ((integer_bits - unscaled_shift) << 25) - _ONE_QUARTER_Q6_25
    return significand, jnp.maximum(scaled_exponent, unscaled_exponent)


def _compute_log(total: jax.Array) -> jax.Array:
    """Returns the Q5.26 natural logarithm of an int64 `total` of 1 or more, with 19 fractional bits."""
    significand, exponent = _normalize_sum(total)
    midpoint = _CENTER + round_last_bit(significand - _CENTER)
    delta = 2 * (significand - _CENTER)
    square = multiply_q31(delta, delta)
    numerator = multiply_q31(delta, significand) + multiply_q31(multiply_q31(delta, square), _NUMERATOR_CUBIC)
    polynomial = _DENOMINATOR_CONSTANT + delta + multiply_q31(square, _DENOMINATOR_QUADRATIC)
    denominator_minus_one = multiply_q31(midpoint, polynomial) + multiply_q31(delta, _DENOMINATOR_LINEAR)
    numerator_q6_25 = divide_by_power_of_two(numerator, 6)
    fraction = multiply_q31(numerator_q6_25, one_over_one_plus_x_for_x_in_0_1(denominator_minus_one))
    return mult_by_power_of_two(multiply_q31(exponent, _LOG_2) + fraction, 1)


def compute_log_softmax_int8(
    x: Array, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike, reverse_requantizer: Requantizer
) -> jax.Array:
    """Returns the log softmax of int8 `x[..., n]` as unclamped int32 of scale 1/16 and zero point 127.

    `reverse_requantizer` converts from Q5.26 back to the scale of `x`.
    """
    log_sum = _compute_log(sum_exponentials(compute_exponentials(x, multiplier, shift, diff_min)))
    # At or below this difference, the result would overflow Q5.26.
    cutoff = jnp.maximum(diff_min - 1, reverse_requantizer(log_sum + INT32_MIN))
    log_sum, cutoff = add_barrier((log_sum, cutoff))
    differences = -subtract_from_maximum(x)
    log_probabilities = scale_differences(differences, multiplier, shift, diff_min) - log_sum
    unclamped = divide_by_power_of_two(log_probabilities, 22) + 127
    return jnp.where(differences > cutoff, unclamped, -129)
