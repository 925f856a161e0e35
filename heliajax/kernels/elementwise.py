"""Elementwise arithmetic on quantized values, with NumPy broadcasting."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import HeliajaxError
from heliajax.kernels import lowering
from heliajax.kernels.accumulate import (
    ACTIVATION_RANGE_S8,
    ACTIVATION_RANGE_S16,
    INPUT_OFFSET,
    OUTPUT_OFFSET,
    Requantizer,
    clamp_activation,
)
from heliajax.quant.argument_checks import MULTIPLIER, SHIFT, ArgumentSpec, ArraySpec, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import compute_power_of_two
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import is_concrete
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    Trainable,
    supports_trainable,
    with_surrogate,
)

_SCALING_SPECS = {
    **dict.fromkeys(("multiplier", "input_1_multiplier", "input_2_multiplier"), MULTIPLIER),
    **dict.fromkeys(("shift", "input_1_shift", "input_2_shift"), SHIFT),
}
_SPECS_S8: dict[str, ArgumentSpec] = {
    **_SCALING_SPECS,
    **ACTIVATION_RANGE_S8,
    **dict.fromkeys(("input_1", "input_2"), TRAINABLE_INT8),
    **dict.fromkeys(("input_1_offset", "input_2_offset"), INPUT_OFFSET),
    "output_offset": OUTPUT_OFFSET,
}
_SPECS_S16: dict[str, ArgumentSpec] = {
    **_SCALING_SPECS,
    **ACTIVATION_RANGE_S16,
    "input_1": TRAINABLE_INT16,
    "input_2": TRAINABLE_INT16,
}

_compute_maximum = with_surrogate(jnp.maximum)(jnp.maximum)
_compute_minimum = with_surrogate(jnp.minimum)(jnp.minimum)


def get_broadcast_shape(*operands: object) -> tuple[int, ...]:
    """Returns the shape that `operands` broadcast to. Each is a shape, an object with a `shape`, or a scalar."""
    shapes = [operand if isinstance(operand, tuple) else getattr(operand, "shape", ()) for operand in operands]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise HeliajaxError(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _align_addend_float(x: Array, offset: Array | int, left_shift: Array | int, requantizer: Requantizer) -> jax.Array:
    return requantizer.compute_surrogate((x + offset) * compute_power_of_two(left_shift))


@with_surrogate(_align_addend_float)
def align_addend(
    x: ArrayLike, offset: Array | int, left_shift: Array | np.integer | int, requantizer: Requantizer
) -> jax.Array:
    """Returns `(x + offset) << left_shift`, requantized to the scale that the terms of a sum share."""
    x = as_array(x)
    bound = 2 ** (8 * x.dtype.itemsize + int(left_shift)) - 1 if is_concrete(left_shift) else None
    hoisted_offset, hoisted_shift = lowering.hoist_loop_invariants(offset, left_shift)
    centered = x.astype(np.int32) + hoisted_offset
    return requantizer(centered << hoisted_shift, None, bound)


def _multiply_floats(
    a: Array, b: Array, a_offset: ArrayLike, b_offset: ArrayLike, requantizer: Requantizer
) -> jax.Array:
    return requantizer.compute_surrogate((a + a_offset) * (b + b_offset))


@with_surrogate(_multiply_floats)
def multiply_and_requantize(
    a: ArrayLike, b: ArrayLike, a_offset: ArrayLike, b_offset: ArrayLike, requantizer: Requantizer
) -> jax.Array:
    """Returns `(a + a_offset) * (b + b_offset)`, requantized to unclamped int32."""
    a, b = as_array(a), as_array(b)
    get_broadcast_shape(a, b)
    bound = 255**2 if a.dtype == b.dtype == np.int8 else None
    products = (a.astype(np.int32) + a_offset) * (b.astype(np.int32) + b_offset)
    return requantizer(products, None, bound)


@supports_trainable
@device_function(**_SPECS_S8, left_shift=ArraySpec(np.int32, 0, 23))
def elementwise_add_s8(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    input_1_multiplier: ArrayLike,
    input_1_shift: ArrayLike,
    input_2_multiplier: ArrayLike,
    input_2_shift: ArrayLike,
    multiplier: ArrayLike,
    shift: ArrayLike,
    left_shift: ArrayLike = 20,
    input_1_offset: ArrayLike = 0,
    input_2_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Adds int8 arrays. Each is shifted left and requantized to a common scale, and their sum to the output's."""
    get_broadcast_shape(input_1, input_2)
    input_1_offset, input_2_offset, left_shift = map(as_array, (input_1_offset, input_2_offset, left_shift))
    term_1 = align_addend(
        input_1, input_1_offset, left_shift, Requantizer(input_1_multiplier, input_1_shift, 0, target)
    )
    term_2 = align_addend(
        input_2, input_2_offset, left_shift, Requantizer(input_2_multiplier, input_2_shift, 0, target)
    )
    unclamped = Requantizer(multiplier, shift, output_offset, target)(term_1 + term_2)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**_SPECS_S16, left_shift=ArraySpec(np.int32, 0, 15))
def elementwise_add_s16(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    input_1_multiplier: ArrayLike,
    input_1_shift: ArrayLike,
    input_2_multiplier: ArrayLike,
    input_2_shift: ArrayLike,
    multiplier: ArrayLike,
    shift: ArrayLike,
    left_shift: ArrayLike = 15,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Adds int16 arrays as `elementwise_add_s8` does, with no offsets."""
    get_broadcast_shape(input_1, input_2)
    left_shift = as_array(left_shift)
    term_1 = align_addend(input_1, 0, left_shift, Requantizer(input_1_multiplier, input_1_shift, 0, target))
    term_2 = align_addend(input_2, 0, left_shift, Requantizer(input_2_multiplier, input_2_shift, 0, target))
    unclamped = Requantizer(multiplier, shift, 0, target)(term_1 + term_2)
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)


@supports_trainable
@device_function(**_SPECS_S8)
def elementwise_mul_s8(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_1_offset: ArrayLike = 0,
    input_2_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int8 arrays after adding their offsets, and requantizes the product to int8."""
    requantizer = Requantizer(multiplier, shift, output_offset, target)
    unclamped = multiply_and_requantize(input_1, input_2, input_1_offset, input_2_offset, requantizer)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**_SPECS_S16)
def elementwise_mul_s16(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int16 arrays, and requantizes the product to int16."""
    unclamped = multiply_and_requantize(input_1, input_2, 0, 0, Requantizer(multiplier, shift, 0, target))
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)


@supports_trainable
@device_function(**_SPECS_S8)
def maximum_s8(input_1: ArrayLike, input_2: ArrayLike) -> jax.Array:
    """Returns the elementwise maximum of int8 arrays, with no requantization."""
    get_broadcast_shape(input_1, input_2)
    return _compute_maximum(input_1, input_2)


@supports_trainable
@device_function(**_SPECS_S8)
def minimum_s8(input_1: ArrayLike, input_2: ArrayLike) -> jax.Array:
    """Returns the elementwise minimum of int8 arrays, with no requantization."""
    get_broadcast_shape(input_1, input_2)
    return _compute_minimum(input_1, input_2)


@supports_trainable
@device_function(input=TRAINABLE_INT8)
def relu6_s8(input: ArrayLike) -> jax.Array:
    """Clamps the int8 values themselves to [0, 6]. For a quantized ReLU6, set a kernel's activation range instead."""
    return input.clip(0, 6) if isinstance(input, Trainable) else jnp.clip(input, 0, 6)
