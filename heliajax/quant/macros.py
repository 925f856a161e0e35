"""The small arithmetic macros of the support header, on int32. All are elementwise and broadcast."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.quant.argument_checks import INT32, ArraySpec, elementwise_function
from heliajax.quant.array_types import ArrayLike
from heliajax.quant.fixed_point import doubling_high_mult


@elementwise_function(shift=INT32)
def left_shift(shift: ArrayLike) -> jax.Array:
    """Returns the left shift that a signed `shift` represents: `max(shift, 0)`."""
    return jnp.maximum(shift, 0)


@elementwise_function(shift=ArraySpec(np.int32, -(2**31) + 1))
def right_shift(shift: ArrayLike) -> jax.Array:
    """Returns the right shift that a signed `shift` represents: `max(-shift, 0)`."""
    return jnp.maximum(jnp.negative(shift), 0)


@elementwise_function(x=INT32)
def mask_if_zero(x: ArrayLike) -> jax.Array:
    """Returns all ones (-1) where `x` is 0, otherwise 0."""
    return -jnp.equal(x, 0).astype(np.int32)


@elementwise_function(x=INT32)
def mask_if_non_zero(x: ArrayLike) -> jax.Array:
    """Returns all ones (-1) where `x` is not 0, otherwise 0."""
    return ~mask_if_zero(x)


@elementwise_function(mask=INT32, a=INT32, b=INT32)
def select_using_mask(mask: ArrayLike, a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Returns the bits of `a` where those of `mask` are set, and the bits of `b` elsewhere."""
    mask = jnp.asarray(mask)
    return (mask & a) ^ (~mask & b)


@elementwise_function(x=INT32, result=INT32, remainder=INT32, shift=ArraySpec(np.int32, 0, 30))
def select_if_non_zero(x: ArrayLike, result: ArrayLike, remainder: ArrayLike, shift: ArrayLike) -> jax.Array:
    """Returns `result` times the Q0.31 factor `x` (ties up) where bit `shift` of `remainder` is set, else `result`.

    The C macro takes the last three arguments from its caller's variables, and increments `shift`.
    """
    is_bit_set = (jnp.asarray(remainder) >> shift) & 1
    return jnp.where(is_bit_set, doubling_high_mult(result, x), result)


@elementwise_function(x=INT32, multiple=ArraySpec(np.int32, 1))
def round_up(x: ArrayLike, multiple: ArrayLike) -> jax.Array:
    """Returns `(x + multiple - 1) / multiple * multiple` with C's division: for `x >= 0`, the next multiple."""
    dividend, divisor = jnp.broadcast_arrays(jnp.asarray(x) + multiple - 1, multiple)
    return lax.div(dividend, divisor) * multiple


@elementwise_function(out_shift=ArraySpec(np.int32, 0, 30))
def nn_round(out_shift: ArrayLike) -> jax.Array:
    """Returns `(1 << out_shift) >> 1`, the offset that makes a right shift round to nearest, ties up."""
    return jnp.left_shift(np.int32(1), out_shift) >> 1
