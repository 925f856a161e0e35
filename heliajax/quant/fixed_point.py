"""32-bit fixed-point primitives. All are elementwise and broadcast their arguments.

Qm.n is a signed number with `m` integer bits and `n` fractional bits. A Q0.31 `multiplier` and a `shift` represent the
real number `multiplier * 2**(shift - 31)`. "Ties up" rounds a half toward positive infinity.
"""

from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from heliajax.quant.argument_checks import INT32, MULTIPLIER, SHIFT, SHIFT_S64, ArraySpec, elementwise_function
from heliajax.quant.array_types import ArrayLike, as_array
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import Trainable, TrainableSpec, supports_trainable, with_surrogate

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1
REDUCED_MULTIPLIER = ArraySpec(np.int32, -(2**15) + 1, 2**15 - 1)

_EXPONENT = ArraySpec(np.int32, 0, 31)
_INT32_DATA = TrainableSpec(INT32)
_INT48_DATA = TrainableSpec(ArraySpec(np.int64, -(2**47), 2**47 - 1))


@overload
def saturate(x: ArrayLike, dtype: DTypeLike) -> jax.Array: ...
@overload
def saturate(x: Trainable, dtype: DTypeLike) -> Trainable: ...
def saturate(x: ArrayLike | Trainable, dtype: DTypeLike) -> jax.Array | Trainable:
    """Clamps `x` to the range of the integer type `dtype`, and converts it to that type."""
    limits = np.iinfo(np.dtype(dtype))
    if isinstance(x, Trainable):
        return x.clip(limits.min, limits.max).astype(dtype)
    return jnp.clip(x, limits.min, limits.max).astype(dtype)


def compute_power_of_two(exponent: ArrayLike) -> jax.Array:
    """Returns exactly `2**exponent` as float32, for a whole `exponent` in [-126, 127]. `jnp.exp2` can be inexact."""
    biased_exponent = jnp.asarray(exponent).astype(np.int32) + 127
    return lax.bitcast_convert_type(biased_exponent << 23, np.float32)


def requantize_float(val: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, **_: object) -> jax.Array:
    """Returns `val * multiplier * 2**(shift - 31)` without rounding: the float surrogate of requantization."""
    factor = jnp.multiply(multiplier, compute_power_of_two(as_array(shift) - 31))
    return jnp.multiply(val, factor)


@with_surrogate(lambda val, exponent, dtype: val * compute_power_of_two(exponent))
def widen_and_shift_left(val: ArrayLike, exponent: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Returns `val << exponent` in the wider integer type `dtype`."""
    return jnp.asarray(val).astype(dtype) << exponent


@with_surrogate(lambda m1, m2: m1 * 2.0**-31 * m2)
def _multiply_q31(m1: ArrayLike, m2: ArrayLike) -> jax.Array:
    """Returns the Q0.31 product in int64, ties up."""
    product = as_array(m1).astype(np.int64) * as_array(m2).astype(np.int64)
    return (jnp.asarray(product) + 2**30) >> 31


@supports_trainable
@elementwise_function(m1=_INT32_DATA, m2=_INT32_DATA)
def doubling_high_mult(m1: ArrayLike, m2: ArrayLike) -> jax.Array:
    """Returns the Q0.31 product `(m1 * m2 + 2**30) >> 31`: ties go up, and -1 * -1 saturates. Equals VQRDMULH."""
    return saturate(_multiply_q31(m1, m2), np.int32)


@supports_trainable
@elementwise_function(m1=_INT32_DATA, m2=_INT32_DATA)
def doubling_high_mult_no_sat(m1: ArrayLike, m2: ArrayLike) -> jax.Array:
    """Returns the Q0.31 product, ties up, without the saturation that only `m1 == m2 == -2**31` needs."""
    return _multiply_q31(m1, m2).astype(np.int32)


@supports_trainable
@elementwise_function(dividend=_INT32_DATA, exponent=_EXPONENT)
@with_surrogate(lambda dividend, exponent: dividend * compute_power_of_two(-exponent))
def divide_by_power_of_two(dividend: ArrayLike, exponent: ArrayLike) -> jax.Array:
    """Returns int32 `dividend / 2**exponent`, rounded to nearest, ties away from zero. `exponent` is in [0, 31]."""
    dividend = jnp.asarray(dividend)
    remainder_mask = ~(np.int32(-1) << as_array(exponent))
    threshold = (remainder_mask >> 1) + (dividend < 0)
    return (dividend >> exponent) + ((dividend & remainder_mask) > threshold)


@supports_trainable
@elementwise_function(dividend=TrainableSpec(ArraySpec(np.int32, low=0)), exponent=_EXPONENT)
def nonneg_divide_by_pot_s32(dividend: ArrayLike, exponent: ArrayLike) -> jax.Array:
    """Returns int32 `dividend / 2**exponent` for `dividend >= 0`, rounded to nearest, ties up."""
    return divide_by_power_of_two(dividend, exponent)


@supports_trainable
@elementwise_function(val=_INT32_DATA, exp=_EXPONENT)
def mult_by_power_of_two(val: ArrayLike, exp: ArrayLike) -> jax.Array:
    """Returns `val * 2**exp`, saturated to int32. `exp` is in [0, 31]."""
    return saturate(widen_and_shift_left(val, exp, np.int64), np.int32)


@supports_trainable
@elementwise_function(val=_INT32_DATA, multiplier=MULTIPLIER, shift=SHIFT)
@with_surrogate(requantize_float)
def requantize(
    val: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Returns `val * multiplier * 2**(shift - 31)` as int32, for a Q0.31 `multiplier` and `shift` in [-31, 30].

    Double rounding takes the Q0.31 product (ties up) and then shifts right (ties away from zero).
    Single rounding rounds the exact product once, ties up. Overflow wraps, as on the device.

    Examples:
        >>> requantize([1, -2, 5, -6], 2**30, -1).tolist()
        [1, -1, 2, -2]
    """
    val, multiplier, shift = as_array(val), as_array(multiplier), as_array(shift)
    if target.rounding == "single":
        product = val.astype(np.int64) * multiplier.astype(np.int64)
        return round_last_bit(product >> (30 - shift)).astype(np.int32)
    left_shift = shift * (shift > 0)
    high_product = doubling_high_mult_no_sat(val << left_shift, multiplier)
    return divide_by_power_of_two(high_product, left_shift - shift)


def round_last_bit(x: ArrayLike) -> jax.Array:
    """Returns `(x + 1) >> 1`: an integer with one fractional bit, rounded to nearest, ties up."""
    return (jnp.asarray(x) + 1) >> 1


def _requantize_helium(
    val: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, target: Target, rounding_offset: int
) -> jax.Array:
    """Requantizes as Helium does.

    Its single rounding is a left shift that wraps or saturates, the Q0.31 product with `rounding_offset` added
    before its shift, and a right shift of 1 or more, ties up.
    """
    if target.rounding != "single":
        return requantize(val, multiplier, shift)
    right_shift = jnp.maximum(-as_array(shift), 1)
    shifted = jnp.asarray(val).astype(np.int64) << (shift + right_shift)
    shifted = saturate(shifted, np.int32) if target.variants.saturates_helium_shift else shifted.astype(np.int32)
    product = shifted.astype(np.int64) * as_array(multiplier).astype(np.int64)
    high_product = (product + rounding_offset) >> 31
    return round_last_bit(high_product >> (right_shift - 1)).astype(np.int32)


@supports_trainable
@elementwise_function(val=_INT32_DATA, multiplier=MULTIPLIER, shift=SHIFT)
@with_surrogate(requantize_float)
def requantize_mve(
    val: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Returns Helium's `requantize`. It differs only in single rounding, where `val << (shift + 1)` overflows int32."""
    return _requantize_helium(val, multiplier, shift, target, rounding_offset=0)


@supports_trainable
@elementwise_function(val=_INT32_DATA, multiplier=MULTIPLIER, shift=SHIFT)
@with_surrogate(requantize_float)
def requantize_mve_pred(
    val: ArrayLike, multiplier: ArrayLike, shift: ArrayLike, *, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Returns the predicated `requantize_mve`.

    On the runtime `"tflm_2026_10"` its single rounding rounds twice, ties up, and can be 1 higher.
    """
    rounding_offset = 2**30 if target.variants.rounds_int4_tail_twice else 0
    return _requantize_helium(val, multiplier, shift, target, rounding_offset)


@elementwise_function(multiplier=INT32)
def reduce_multiplier(multiplier: ArrayLike) -> jax.Array:
    """Rounds a Q0.31 multiplier to Q0.15, ties up. The result is an int32 of at most 32767."""
    return jnp.minimum(round_last_bit(jnp.asarray(multiplier) >> 15), 2**15 - 1)


@supports_trainable
@elementwise_function(val=_INT48_DATA, reduced_multiplier=REDUCED_MULTIPLIER, shift=SHIFT_S64)
@with_surrogate(lambda val, reduced_multiplier, shift: requantize_float(val, reduced_multiplier, shift + 16))
def requantize_s64(val: ArrayLike, reduced_multiplier: ArrayLike, shift: ArrayLike) -> jax.Array:
    """Returns `val * reduced_multiplier * 2**(shift - 15)` as int32, ties up, in either rounding mode.

    `val` has up to 48 bits, `reduced_multiplier` is Q0.15 and `shift` is in [-31, 7]. Twice the result wraps
    at 32 bits.
    """
    product = as_array(val) * as_array(reduced_multiplier).astype(np.int64)
    doubled = product >> (14 - as_array(shift))
    return round_last_bit(doubled.astype(np.int32))


# Helium's forms of these two give the scalar results.
doubling_high_mult_mve = doubling_high_mult
divide_by_power_of_two_mve = divide_by_power_of_two
