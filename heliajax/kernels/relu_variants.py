"""Leaky ReLU, parametric ReLU and hard swish on quantized values."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.lowering import hoist_loop_invariants
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import divide_by_power_of_two, reduce_multiplier
from heliajax.quant.tracing import get_array_namespace


def leaky_relu(x: Array, positive_requantizer: Requantizer, negative_requantizer: Requantizer, bound: int) -> jax.Array:
    """Returns the unclamped int32 leaky ReLU of int32 `x`, whose zero point is 0 and magnitude at most `bound`.

    A negative slope is applied as its magnitude and then its sign.
    """
    multiplier = as_array(negative_requantizer.multiplier)
    slope_sign = get_array_namespace(multiplier).where(multiplier < 0, -1, 1).astype(np.int32)
    (slope_sign,) = hoist_loop_invariants(slope_sign)
    magnitude_requantizer = negative_requantizer._replace(multiplier=slope_sign * multiplier, offset=0)
    scaled = magnitude_requantizer(x, None, bound)
    return jnp.where(x >= 0, positive_requantizer(x, None, bound), slope_sign * scaled + negative_requantizer.offset)


def prelu(
    x: Array, slopes: Array, positive_requantizer: Requantizer, negative_requantizer: Requantizer, bound: int
) -> jax.Array:
    """Returns the unclamped int32 PReLU of int32 `x` and `slopes`, whose zero points are 0. `bound` limits `abs(x)`."""
    return jnp.where(x >= 0, positive_requantizer(x, None, bound), negative_requantizer(x * slopes, None, 255 * bound))


def _shift_left_saturating(x: Array, exponent: Array) -> jax.Array:
    """Returns `x << exponent`, saturated to the range of int16."""
    return jnp.clip(x << exponent, -(2**15), 2**15 - 1)


def _multiply_q15(x: Array, multiplier: ArrayLike) -> jax.Array:
    """Returns the Q0.15 product of `x` with the Q0.31 `multiplier` reduced to Q0.15, ties up."""
    return jnp.right_shift(x * reduce_multiplier(multiplier) + 2**14, 15)


def hard_swish(x: Array, gate_multiplier: Array, gate_shift: Array, multiplier: Array, shift: Array) -> jax.Array:
    """Returns `x * relu6(x + 3) / 6` in 16-bit arithmetic, for int32 `x` in [-255, 255], without the output offset.

    Both requantizations start from `x << 7`: the gate's to the scale 3/32768, and the other, whose `shift` is at
    most 0, to the output's scale. The rounding mode has no effect.
    """
    xp = get_array_namespace(gate_shift)
    x = x << 7
    # The last bit of a left shift is applied after the multiplication.
    gate = _shift_left_saturating(x, xp.clip(gate_shift - 1, 0, 15))
    gate = _multiply_q15(gate, gate_multiplier)
    gate = _shift_left_saturating(gate, xp.clip(gate_shift, 0, 1))
    gate = divide_by_power_of_two(gate, xp.maximum(-gate_shift, 0))
    # From [-1, 1] to [0, 1], in Q0.15.
    gate = (gate + 2**15) >> 1
    product = gate * _multiply_q15(x, multiplier)
    # Only this product is rounded toward zero.
    truncated = jnp.sign(product) * (jnp.abs(product) >> 15)
    return divide_by_power_of_two(truncated, -shift)


def multiply_by_gate(x: Array, relu_q3: Array, relu_q6: Array, prescale: Array) -> jax.Array:
    """Returns the int32 product that heliaCORE's int16 hard swish requantizes: `x * relu6(x + 3) / 2**prescale`.

    `relu_q3` and `relu_q6` are the quantized values of 3 and 6. The gate is shifted first, ties up.
    """
    relu_q3, relu_q6, prescale = hoist_loop_invariants(relu_q3, relu_q6, prescale)
    x = x.astype(np.int32)
    return divide_by_power_of_two(jnp.clip(x + relu_q3, 0, relu_q6), prescale) * x
