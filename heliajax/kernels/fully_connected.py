"""Fully connected layers and batched matrix products. Offsets and biases are as for convolution."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels import lowering
from heliajax.kernels.accumulate import (
    INPUT_OFFSET,
    WEIGHTED_SPECS_S4,
    WEIGHTED_SPECS_S8,
    WEIGHTED_SPECS_S16,
    Requantizer,
    clamp_activation,
    compute_accumulator_bound,
)
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.quant.argument_checks import device_function
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.packing import unpack_int4
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    supports_trainable,
    with_surrogate,
)


def accumulate_matmul_float(
    lhs: Array, rhs: Array, lhs_offset: ArrayLike = 0, rhs_offset: ArrayLike = 0, use_int64: bool = False
) -> jax.Array:
    """Computes the float surrogate of `accumulate_matmul`."""
    return jnp.matmul(lhs + lhs_offset, (rhs + rhs_offset).mT, precision=lax.Precision.HIGHEST)


@with_surrogate(accumulate_matmul_float)
def accumulate_matmul(
    lhs: Array, rhs: Array, lhs_offset: ArrayLike = 0, rhs_offset: ArrayLike = 0, use_int64: bool = False
) -> jax.Array:
    """Returns the accumulators `(lhs + lhs_offset) @ (rhs + rhs_offset).mT` of `lhs[..., K]` and `rhs[..., O, K]`.

    They are int32, or int64 if `use_int64`.
    """
    require(
        lhs.ndim >= 1 and rhs.ndim >= 2 and lhs.shape[-1] == rhs.shape[-1],
        f"the input has shape {lhs.shape} and the weights {rhs.shape}; they must be (..., K) and (outputs, K)",
    )
    get_broadcast_shape(lhs.shape[:-2], rhs.shape[:-2])
    return lowering.matmul(lhs, rhs, lhs_offset, rhs_offset, use_int64=use_int64)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S8, filter_offset=INPUT_OFFSET)
def fully_connected_s8(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    filter_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int8 `input[..., K]` by `filter[O, K]` and adds int32 `bias[O]`.

    `multiplier` and `shift` are scalars, or hold one value per output channel.
    """
    accumulators = accumulate_matmul(input, filter, input_offset, filter_offset)
    bound = compute_accumulator_bound(input, filter.shape[-1])
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias, bound)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


fully_connected_per_channel_s8 = fully_connected_s8


@supports_trainable
@device_function(**WEIGHTED_SPECS_S4)
def fully_connected_s4(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    filter_shape: tuple[int, ...],
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `fully_connected_s8` with a packed int4 filter of the logical shape `filter_shape`, `(O, K)`."""
    accumulators = accumulate_matmul(input, unpack_int4(filter, filter_shape), input_offset)
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S16)
def fully_connected_s16(
    input: Array,
    filter: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int16 `input[..., K]` by int8 `filter[O, K]` and adds int64 `bias[O]`, with int64 accumulators."""
    accumulators = accumulate_matmul(input, filter, use_int64=True)
    unclamped = Requantizer(multiplier, shift, 0, target)(accumulators, bias)
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S8, input_lhs=TRAINABLE_INT8, input_rhs=TRAINABLE_INT8, filter_offset=INPUT_OFFSET)
def batch_matmul_s8(
    input_lhs: Array,
    input_rhs: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    filter_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int8 `input_lhs[..., M, K]` by `input_rhs[..., N, K]` to `[..., M, N]`. Leading axes broadcast."""
    accumulators = accumulate_matmul(input_lhs, input_rhs, input_offset, filter_offset)
    unclamped = Requantizer(multiplier, shift, output_offset, target)(accumulators)
    return clamp_activation(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
@device_function(**WEIGHTED_SPECS_S16, input_lhs=TRAINABLE_INT16, input_rhs=TRAINABLE_INT16)
def batch_matmul_s16(
    input_lhs: Array,
    input_rhs: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `batch_matmul_s8` for two int16 operands, with int64 accumulators."""
    accumulators = accumulate_matmul(input_lhs, input_rhs, use_int64=True)
    unclamped = Requantizer(multiplier, shift, 0, target)(accumulators)
    return clamp_activation(unclamped, activation_min, activation_max, np.int16)
