"""Requantization in 32-bit lanes."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.quant import fixed_point
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.target import Target
from heliajax.quant.tracing import is_concrete


def multiply_high(a: Array, b: Array | np.integer) -> jax.Array:
    """Returns the high 32 bits of the product of int32 values."""
    return lax.mulhi(*jnp.broadcast_arrays(a, b.astype(np.int32)))


def _requantize_with_headroom(
    accumulators: Array, multiplier: np.ndarray, shift: np.ndarray, target: Target
) -> jax.Array:
    """Requantizes with one 32-bit high product, which holds all that rounding needs given two bits of headroom."""
    left_shift = np.maximum(shift, 0).astype(np.int32)
    right_shift = np.maximum(-shift, 0).astype(np.int32)
    # floor(accumulators * 2**left_shift * multiplier / 2**30): the Q0.31 product with one extra fraction bit.
    product = multiply_high(accumulators << (left_shift + 2 if left_shift.any() else 2), multiplier)
    product += np.int32(1) << right_shift
    if target.rounding == "double" and right_shift.any():
        # The first rounding adds 1, and a negative tie of the second subtracts 2.
        sign = (accumulators >> 31) | 1
        product += sign if right_shift.all() else sign * (right_shift > 0)
    return product >> (right_shift + 1)


def requantize(
    accumulators: Array, multiplier: Array, shift: Array, target: Target, bound: ArrayLike | None = None
) -> jax.Array:
    """Equals `quant.requantize`, and is cheaper if the parameters and a `bound` on `abs(accumulators)` are concrete."""
    if bound is not None and is_concrete(multiplier, shift, bound):
        multiplier, shift = np.asarray(multiplier), np.asarray(shift)
        has_headroom = np.max(bound) * 2.0 ** max(shift.max(), 0) < 2**28
        if has_headroom and shift.min() >= -29 and multiplier.min() >= 0:
            return _requantize_with_headroom(accumulators, multiplier, shift, target)
    if target.rounding == "single":
        return fixed_point.requantize(accumulators, multiplier, shift, target=target)
    left_shift = shift * (shift > 0)
    shifted = accumulators << left_shift
    # Only the top two bits of the product's low word affect the Q0.31 result.
    carry = (lax.shift_right_logical(shifted * multiplier, np.int32(30)) + 1) >> 1
    product = (multiply_high(shifted, multiplier) << 1) + carry
    return fixed_point.divide_by_power_of_two(product, left_shift - shift)
