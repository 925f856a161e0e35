"""Sigmoid and tanh. The int16 kernels interpolate a table; the int8 ones follow TFLite Micro's reference, in Q0.31."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require_choice
from heliajax.kernels.lowering import add_barrier
from heliajax.quant.argument_checks import ArraySpec, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import (
    INT32_MAX,
    compute_power_of_two,
    divide_by_power_of_two,
    doubling_high_mult_no_sat,
    mult_by_power_of_two,
)
from heliajax.quant.trainable import (
    TRAINABLE_INT16,
    supports_trainable,
    with_surrogate,
)
from heliajax.quant.transcendental import compute_exp_q31, one_over_one_plus_x_for_x_in_0_1

# Q0.16 values of sigmoid(i / 24). The device's table is one above the nearest value at these indices.
_RAISED_INDICES = [4, 8, 12, 14, 15, 16, 17, 19, 20, 21, 22, 25, 27, 28, 29, 30, 31, 33, 34, 35, 37, 39, 40, 41, 43]
_RAISED_INDICES += [44, 45, 46, 49, 50, 54, 62, 63, 64, 66, 82, 86, 93, 100, 103, 112, 116, 135, 255]
_SIGMOID_TABLE = np.round(65536 / (1 + np.exp(-np.arange(256) / 24))).astype(np.int32)
_SIGMOID_TABLE[_RAISED_INDICES] += 1
# Each entry is packed above its 10-bit difference to the next, so that one lookup fetches both.
_PACKED_SEGMENTS = _SIGMOID_TABLE[:-1] << 10 | np.diff(_SIGMOID_TABLE)


def _interpolate_table(position: jax.Array, fraction_bits: int, saturated_value: int) -> jax.Array:
    """Interpolates the sigmoid table at a `position >= 0` with `fraction_bits` fractional bits.

    The result has `16 + fraction_bits` fractional bits, and is `saturated_value` past the end of the table.
    """
    index = position >> fraction_bits
    segment = jnp.asarray(_PACKED_SEGMENTS).at[jnp.clip(index, 0, 254)].get(mode="promise_in_bounds")
    is_in_table = index < 255
    base = segment >> 10 << fraction_bits
    fraction = position & (2**fraction_bits - 1)
    slope = segment & 1023
    return jnp.where(is_in_table, base + fraction * slope, saturated_value)


def compute_table_position(
    x: Array, multiplier: Array | np.integer | int, right_shift: Array | np.integer | int
) -> Array:
    """Returns `x * multiplier / 2**right_shift`, ties up: the argument in the table's unit, 1 / (3 * 4096)."""
    product: Array = x.astype(np.int32) * multiplier
    rounding_offset = np.int32(1) << right_shift >> 1
    return (product + rounding_offset) >> right_shift


def _look_up_sigmoid(position: Array) -> jax.Array:
    """Returns the Q0.15 sigmoid in int32, ties up for `position >= 0`, at a `compute_table_position`."""
    positive_result = (_interpolate_table(jnp.abs(position), 9, 32767 << 10) + 512) >> 10
    return jnp.where(position >= 0, positive_result, 32768 - positive_result)


def _look_up_tanh(position: Array) -> jax.Array:
    """Returns the Q0.15 tanh in int32, ties away from zero, at a `compute_table_position`: `2 * sigmoid(2 * x) - 1`."""
    positive_result = (_interpolate_table(jnp.abs(position), 8, 65535 << 8) - 2**23 + 128) >> 8
    return jnp.where(position >= 0, positive_result, -positive_result)


INT16_LOOKUP_FUNCTIONS = {"SIGMOID": _look_up_sigmoid, "TANH": _look_up_tanh}
"""For each activation type, the function from a `compute_table_position` to the Q0.15 result."""


def activate_int16(x: Array, type: str, left_shift: Array | int = 0) -> jax.Array:
    """Returns the Q0.15 `"SIGMOID"` or `"TANH"`, in int32, of `x * 2**(left_shift - 12)`."""
    require_choice("the activation type", type, INT16_LOOKUP_FUNCTIONS)
    positive_shift = left_shift * (left_shift > 0)
    position = compute_table_position(x, np.int32(3) << positive_shift, positive_shift - left_shift)
    return INT16_LOOKUP_FUNCTIONS[type](position)


def _activate_floats(x: Array, type: str, left_shift: Array) -> jax.Array:
    arguments = x * compute_power_of_two(left_shift - 12)
    return 32768 * (jax.nn.sigmoid(arguments) if type == "SIGMOID" else jnp.tanh(arguments))


_activate_trainable = with_surrogate(_activate_floats)(activate_int16)


@supports_trainable
@device_function(input=TRAINABLE_INT16, left_shift=ArraySpec(np.int32, -30, 14))
def activation_s16(input: Array, *, type: str, left_shift: ArrayLike = 0) -> jax.Array:
    """Returns the int16 Q0.15 `"SIGMOID"` or `"TANH"` of `input * 2**(left_shift - 12)`."""
    return _activate_trainable(input, type, as_array(left_shift)).astype(np.int16)


def _compute_sigmoid_int8(x: jax.Array) -> jax.Array:
    """Returns the sigmoid of Q4.27 `x` with scale 1/256 and zero point -128."""
    positive_result = one_over_one_plus_x_for_x_in_0_1(compute_exp_q31(-jnp.abs(x), 4))
    result_q31 = jnp.where(x > 0, positive_result, INT32_MAX - positive_result)
    return divide_by_power_of_two(result_q31, 23) - 128


def _compute_tanh_int8(x: jax.Array) -> jax.Array:
    """Returns the tanh of Q4.27 `x` with scale 1/128, ties away from zero."""
    # Read as Q5.26, the same bits are `2 * x`.
    sigmoid_of_double = one_over_one_plus_x_for_x_in_0_1(compute_exp_q31(-jnp.abs(x), 5))
    positive_result = mult_by_power_of_two(sigmoid_of_double - 2**30, 1)
    return divide_by_power_of_two(jnp.sign(x) * positive_result, 24)


_INT8_FUNCTIONS = {"SIGMOID": _compute_sigmoid_int8, "TANH": _compute_tanh_int8}


def activate_int8(x: Array, type: str, zero_point: ArrayLike, multiplier: ArrayLike, shift: ArrayLike) -> jax.Array:
    """Returns the int8 `"SIGMOID"` or `"TANH"` of int8 `x`, in int32, from a table of all 256 results.

    The Q0.31 `multiplier` and the left `shift` convert `x - zero_point` to Q4.27.
    """
    centered = jnp.arange(-128, 128, dtype=np.int32) - zero_point
    # At this distance from the zero point, the argument reaches 15 and the result saturates.
    radius = jnp.right_shift(np.int32(15 * 2**27), jnp.minimum(shift, 31))
    arguments = doubling_high_mult_no_sat(jnp.clip(centered, -radius, radius) << shift, multiplier)
    table = jnp.clip(_INT8_FUNCTIONS[type](arguments), -128, 127)
    table = jnp.where(centered <= -radius, -128, jnp.where(centered >= radius, 127, table))
    return add_barrier(table).at[x.astype(np.int32) + 128].get(mode="promise_in_bounds")
