"""16-bit fixed-point primitives. All are elementwise, broadcast their arguments and return int16."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.quant.argument_checks import INT32, ArraySpec, elementwise_function
from heliajax.quant.array_types import ArrayLike, as_array
from heliajax.quant.fixed_point import divide_by_power_of_two, saturate, widen_and_shift_left
from heliajax.quant.trainable import TrainableSpec, supports_trainable, with_surrogate

_INT16_DATA = TrainableSpec(ArraySpec(np.int16))


@with_surrogate(lambda a, b, truncate: a * b * 2.0**-15)
def _multiply_q15(a: ArrayLike, b: ArrayLike, truncate: bool) -> jax.Array:
    """Returns `a * b / 2**15` in int32, rounded toward zero if `truncate`, and otherwise to nearest, ties up."""
    product = jnp.asarray(as_array(a).astype(np.int32) * as_array(b).astype(np.int32))
    rounding_offset = (product >> 31) & (2**15 - 1) if truncate else 2**14
    return (product + rounding_offset) >> 15


@supports_trainable
@elementwise_function(a=_INT16_DATA, b=_INT16_DATA)
def sqrdmulh_s16(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns the Q0.15 product `(a * b + 2**14) >> 15`: ties go up, and -1 * -1 saturates. Equals SQRDMULH."""
    return saturate(_multiply_q15(a, b, truncate=False), np.int16)


@supports_trainable
@elementwise_function(a=_INT16_DATA, b=_INT16_DATA)
def sqdmulh_s16(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns the Q0.15 product `a * b / 2**15`, rounded toward zero. -1 * -1 saturates.

    This is heliaCORE's function. The instruction SQDMULH rounds down instead.
    """
    return saturate(_multiply_q15(a, b, truncate=True), np.int16)


@supports_trainable
@elementwise_function(x=_INT16_DATA, shift=INT32)
def sat_lshift_s16(x: ArrayLike, shift: ArrayLike) -> jax.Array:
    """Returns `x * 2**shift`, saturated to int16. A `shift` of 0 or less returns `x`."""
    # A shift of 16 saturates everything but 0, and still fits int32.
    clamped_shift = jnp.clip(shift, 0, 16)
    return saturate(widen_and_shift_left(x, clamped_shift, np.int32), np.int16)


@supports_trainable
@elementwise_function(x=_INT16_DATA, exponent=ArraySpec(np.int32, 0, 15))
def divide_by_power_of_two_s16(x: ArrayLike, exponent: ArrayLike) -> jax.Array:
    """Returns `x / 2**exponent`, rounded to nearest, ties away from zero. `exponent` is in [0, 15]."""
    return divide_by_power_of_two(x, exponent).astype(np.int16)
