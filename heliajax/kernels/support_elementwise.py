"""The elementwise products that the LSTM is built from, and the softmax core. Data may be `quant.Trainable`s."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.kernels.accumulate import LIMIT_S16, Requantizer
from heliajax.kernels.elementwise import get_broadcast_shape, multiply_and_requantize
from heliajax.kernels.softmax import SOFTMAX_SPECS, compute_softmax_int8
from heliajax.kernels.support import (
    DST_OFFSET,
    clamp_output,
)
from heliajax.quant.argument_checks import MULTIPLIER, SHIFT, ArgumentSpec, ArraySpec, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import saturate
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import is_concrete
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    supports_trainable,
)

_PRODUCT_SPECS: dict[str, ArgumentSpec] = {
    "input_1": TRAINABLE_INT16,
    "input_2": TRAINABLE_INT16,
    "multiplier": MULTIPLIER,
    "shift": SHIFT,
}


@supports_trainable
@device_function(**_PRODUCT_SPECS, dst_offset=DST_OFFSET)
def elementwise_mul_s16_s8(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    dst_offset: ArrayLike = 0,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Returns the requantized product of two int16 arrays, plus `dst_offset`, saturated to int8."""
    requantizer = Requantizer(multiplier, shift, dst_offset, target)
    return saturate(multiply_and_requantize(input_1, input_2, 0, 0, requantizer), np.int8)


@supports_trainable
@device_function(**_PRODUCT_SPECS, dst_offset=ArraySpec(np.int32, -32768, 32768))
def elementwise_mul_s16_batch_offset(
    input_1: ArrayLike,
    input_2: ArrayLike,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    dst_offset: ArrayLike = 0,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Returns the requantized product of two int16 arrays, plus `dst_offset`, saturated to int16."""
    requantizer = Requantizer(multiplier, shift, dst_offset, target)
    return saturate(multiply_and_requantize(input_1, input_2, 0, 0, requantizer), np.int16)


class _OptionalUpperLimitSpec:
    """An int16 upper limit that 0 or less disables. A concrete one then becomes `None`, so no order is required."""

    def check_argument(self, name: str, value: ArrayLike) -> Array | None:
        limit = LIMIT_S16.check_argument(name, value)
        return None if is_concrete(limit) and np.all(limit <= 0) else limit


@supports_trainable
@device_function(
    **_PRODUCT_SPECS, dst=TRAINABLE_INT16, activation_min=LIMIT_S16, activation_max=_OptionalUpperLimitSpec()
)
def elementwise_mul_acc_s16(
    input_1: ArrayLike,
    input_2: ArrayLike,
    dst: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Returns int16 `dst` plus the requantized product of two int16 arrays, clamped to the activation range.

    As in the C function, an `activation_max` of 0 or less selects the whole int16 range.
    """
    get_broadcast_shape(input_1, input_2, dst)
    upper_limit = np.int32(0) if activation_max is None else as_array(activation_max)
    low = jnp.where(upper_limit > 0, activation_min, -32768)
    high = jnp.where(upper_limit > 0, upper_limit, 32767)
    products = multiply_and_requantize(input_1, input_2, 0, 0, Requantizer(multiplier, shift, 0, target))
    return clamp_output(products + dst, low, high, np.int16)


@supports_trainable
@device_function(input=TRAINABLE_INT8, **SOFTMAX_SPECS)
def softmax_common_s8(
    input: Array, *, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike, int16_output: bool = False
) -> jax.Array:
    """Computes `softmax_s8` of `input[..., n]`, or with `int16_output`, `softmax_s8_s16`."""
    dtype = np.int16 if int16_output else np.int8
    return compute_softmax_int8(input, multiplier, shift, diff_min, dtype)
