"""int8 division. The device library has no kernel for it; this follows TFLite Micro's reference kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.kernels.lowering import add_barrier
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import INT32_MAX, requantize
from heliajax.quant.fixed_point import doubling_high_mult_no_sat as multiply_q31
from heliajax.quant.transcendental import one_over_one_plus_x_for_x_in_0_1

# The result of the runtime's Newton iterations, which overflow, for 1 / 0.
_RECIPROCAL_OF_ZERO = -1515870788


def _make_reciprocal_table() -> jax.Array:
    """Returns the Q0.31 reciprocal of each divisor from 0 to 255, after its normalization to [1, 2)."""
    divisors = jnp.arange(256, dtype=np.int32)
    fractions = (divisors << lax.clz(divisors)) & INT32_MAX
    reciprocals = one_over_one_plus_x_for_x_in_0_1(fractions)
    return add_barrier(jnp.where(divisors == 0, _RECIPROCAL_OF_ZERO, reciprocals))


def divide_int8(a: Array, b: Array, a_offset: ArrayLike, b_offset: ArrayLike, requantizer: Requantizer) -> jax.Array:
    """Returns `(a + a_offset) / (b + b_offset)`, requantized to unclamped int32.

    A zero divisor, on which current runtimes fail, saturates, and a quotient that needs a shift of 32 or more is 0.
    The `tflite-micro` package is undefined in both cases, and its target gives what it gives on x86-64.
    """
    get_broadcast_shape(a, b)
    target = requantizer.target
    signed_dividend = a.astype(np.int32) + a_offset
    signed_divisor = b.astype(np.int32) + b_offset
    dividend = jnp.where(signed_divisor < 0, -signed_dividend, signed_dividend)
    divisor = jnp.abs(signed_divisor)
    reciprocals = _make_reciprocal_table()
    headroom = lax.clz(dividend ^ (dividend >> 31)) - 1
    if target.variants.division == "capped":
        headroom = jnp.minimum(headroom, 30)
    ratio = multiply_q31(dividend << headroom, reciprocals.at[divisor].get(mode="promise_in_bounds"))
    divisor_exponent = 31 - lax.clz(divisor)
    shift = requantizer.shift - divisor_exponent - headroom
    result = requantize(ratio, requantizer.multiplier, jnp.clip(shift, -31, 0), target=target)
    if target.variants.division == "unchecked" and target.core == "reference" and target.rounding == "double":
        # x86 shifts by the count modulo 32, and the rounding test sees a mask of all ones.
        product = multiply_q31(ratio, requantizer.multiplier)
        result = jnp.where(shift < -31, (product >> (-shift & 31)) + (product >= 0), result)
    else:
        result = jnp.where(divisor == 0, jnp.sign(dividend) * 256, jnp.where(shift < -31, 0, result))
    return result + requantizer.offset
