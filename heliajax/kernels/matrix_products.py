"""The `mat_mult*`, `mat_mul_core*` and `vec_mat_mult*` families, for int8 data.

All compute `clamp(requantize((lhs + lhs_offset) @ (rhs + rhs_offset).T + bias) + dst_offset)` for activations
`lhs[..., K]` and weights `rhs[N, K]`, with one multiplier and shift or one per channel. The bias is raw: the C
functions' weight sums and kernel sums follow from the other arguments. int4 weights are packed, and `rhs_shape` is
their logical shape. Where the C function unrolls a fixed number of rows, any number is accepted.

Unpacked operands and biases may be `quant.Trainable`s.
"""

from typing import Any

import jax
import numpy as np

from heliajax.errors import require
from heliajax.kernels.accumulate import ACTIVATION_RANGE_S16, Requantizer
from heliajax.kernels.int4_rounding import requantize_int4_convolution
from heliajax.kernels.support import (
    SUPPORT_SPECS_S8,
    accumulate_products,
    clamp_output,
    make_support_kernel,
    requantize_accumulators,
    unpack_weights,
)
from heliajax.kernels.window import Window
from heliajax.quant.argument_checks import INT8, device_function
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.packing import unpack_int4
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import get_array_namespace
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    supports_trainable,
    with_surrogate,
)

_INTERLEAVED_BLOCK_SIZE = 32


def _multiply_s8(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    lhs_offset: ArrayLike = 0,
    rhs_offset: ArrayLike = 0,
    dst_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies `lhs[..., K]` by int8 `rhs[N, K]`, adds int32 `bias[N]` and requantizes to int8 `[..., N]`."""
    accumulators = accumulate_products(lhs, rhs, lhs_offset, rhs_offset)
    unclamped = requantize_accumulators(accumulators, bias, Requantizer(multiplier, shift, dst_offset, target))
    return clamp_output(unclamped, activation_min, activation_max, np.int8)


mat_mult_nt_t_s8 = make_support_kernel(_multiply_s8, "mat_mult_nt_t_s8", SUPPORT_SPECS_S8)
mat_mult_nt_t_1x1_out_s8 = make_support_kernel(_multiply_s8, "mat_mult_nt_t_1x1_out_s8", SUPPORT_SPECS_S8)
mat_mul_core_4x_s8 = make_support_kernel(_multiply_s8, "mat_mul_core_4x_s8", SUPPORT_SPECS_S8)
vec_mat_mult_t_s8 = make_support_kernel(_multiply_s8, "vec_mat_mult_t_s8", SUPPORT_SPECS_S8)
vec_mat_mult_t_per_ch_s8 = make_support_kernel(_multiply_s8, "vec_mat_mult_t_per_ch_s8", SUPPORT_SPECS_S8)

# These take int16 columns, not interleaved, to which the offset has already been added.
_INT16_LHS_SPECS = SUPPORT_SPECS_S8 | {"lhs": TRAINABLE_INT16}
mat_mult_kernel_s8_s16 = make_support_kernel(_multiply_s8, "mat_mult_kernel_s8_s16", _INT16_LHS_SPECS)
mat_mult_kernel_row_offset_s8_s16 = make_support_kernel(
    _multiply_s8, "mat_mult_kernel_row_offset_s8_s16", _INT16_LHS_SPECS
)


@supports_trainable
def mat_mult_s8(lhs: Array, rhs: Array, bias: Array | None = None, **options: Any) -> jax.Array:
    """Computes `mat_mult_nt_t_s8` for `lhs[..., M, K]` with `M` in [1, 4]."""
    shape = np.shape(lhs)
    require(len(shape) > 1 and 1 <= shape[-2] <= 4, f"mat_mult_s8: lhs has shape {shape}; it must have 1 to 4 rows")
    return mat_mult_nt_t_s8(lhs, rhs, bias, **options)


@supports_trainable
def mat_mul_core_1x_s8(
    lhs: Array, rhs: Array, bias: Array | None = None, *, skipped_row_elements: int = 0, **options: Any
) -> jax.Array:
    """Computes `mat_mult_nt_t_s8` on the first `K` columns of `rhs[N, K + skipped_row_elements]`."""
    rhs = TRAINABLE_INT8.check_argument("rhs", rhs)
    skipped_count = int(skipped_row_elements)
    is_valid = rhs.ndim == 2 and 0 <= skipped_count <= rhs.shape[1]
    require(is_valid, f"mat_mul_core_1x_s8: cannot skip {skipped_count} columns of an rhs of shape {rhs.shape}")
    return mat_mult_nt_t_s8(lhs, rhs[:, : rhs.shape[1] - skipped_count], bias, **options)


@supports_trainable
def mat_mul_core_1x_s4(
    lhs: Array, rhs: Array, bias: Array | None = None, *, rhs_shape: tuple[int, ...], **options: Any
) -> jax.Array:
    """Computes `mat_mul_core_1x_s8` with packed int4 weights."""
    return mat_mul_core_1x_s8(lhs, unpack_weights(rhs, rhs_shape), bias, **options)


@supports_trainable
def vec_mat_mult_t_s4(
    lhs: Array, rhs: Array, bias: Array | None = None, *, rhs_shape: tuple[int, ...], **options: Any
) -> jax.Array:
    """Computes `vec_mat_mult_t_s8` with packed int4 weights."""
    return vec_mat_mult_t_s8(lhs, unpack_weights(rhs, rhs_shape), bias, **options)


@supports_trainable
def mat_mult_kernel_s4_s16(
    lhs: Array, rhs: Array, bias: Array | None = None, *, rhs_shape: tuple[int, ...], **options: Any
) -> jax.Array:
    """Computes `mat_mult_kernel_s8_s16` with packed int4 weights."""
    return mat_mult_kernel_s8_s16(lhs, unpack_weights(rhs, rhs_shape), bias, **options)


@with_surrogate(lambda accumulators, bias, requantizer, *_: requantizer.compute_surrogate(accumulators, bias))
def _requantize_as_pixels(
    accumulators: Array, bias: Array | None, requantizer: Requantizer, lhs: Array, rhs: Array
) -> jax.Array:
    """Requantizes the rows of `accumulators[..., M, N]` as the pixels of a 1x1 int4 convolution."""
    image = lhs.reshape(-1, 1, *lhs.shape[-2:])
    pixels = accumulators.reshape(*image.shape[:3], len(rhs))
    window = Window.of(image.shape, (1, 1))
    unclamped = requantize_int4_convolution(
        pixels, bias, requantizer, image, rhs[:, None, None], window, joint_batch=False
    )
    return unclamped.reshape(accumulators.shape)


@supports_trainable
@device_function(**SUPPORT_SPECS_S8 | {"rhs": INT8})
def mat_mult_nt_t_s4(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    rhs_shape: tuple[int, int],
    multiplier: ArrayLike,
    shift: ArrayLike,
    lhs_offset: ArrayLike = 0,
    dst_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `mat_mult_nt_t_s8` for `lhs[..., M, K]` with packed int4 weights.

    With single rounding, the M55 requantizes the last `M % 4` rows, if there are 2 or 3, with `requantize_mve_pred`.
    That changes the result only for the runtime `"tflm_2026_10"`.
    """
    require(lhs.ndim > 1, f"lhs has shape {lhs.shape}; it must be (..., M, K)")
    rhs = unpack_int4(rhs, rhs_shape)
    accumulators = accumulate_products(lhs, rhs, lhs_offset)
    unclamped = _requantize_as_pixels(accumulators, bias, Requantizer(multiplier, shift, dst_offset, target), lhs, rhs)
    return clamp_output(unclamped, activation_min, activation_max, np.int8)


@supports_trainable
def mat_mult_nt_interleaved_t_even_s4(
    lhs: Array, rhs: Array, bias: Array | None = None, *, target: Target = DEFAULT_TARGET, **options: Any
) -> jax.Array:
    """Computes `mat_mult_nt_t_s4` for an even `K`, with the column order of `lhs` that `target.core` expects.

    The M55 expects each complete block of 32 columns as its 16 odd columns followed by its 16 even ones.
    The other cores expect the natural order.
    """
    lhs = TRAINABLE_INT8.check_argument("lhs", lhs)
    is_valid = lhs.ndim > 1 and lhs.shape[-1] % 2 == 0
    require(is_valid, f"mat_mult_nt_interleaved_t_even_s4: lhs has shape {lhs.shape}; it must be (..., M, an even K)")
    if target.core == "m55":
        lhs = jax.tree.map(_deinterleave_columns, lhs)
    return mat_mult_nt_t_s4(lhs, rhs, bias, target=target, **options)


def _deinterleave_columns(x: Array) -> Array:
    leading_shape = x.shape[:-1]
    block_count = x.shape[-1] // _INTERLEAVED_BLOCK_SIZE
    interleaved_count = block_count * _INTERLEAVED_BLOCK_SIZE
    halves = x[..., :interleaved_count].reshape(*leading_shape, block_count, 2, _INTERLEAVED_BLOCK_SIZE // 2)
    even_odd_pairs = halves[..., ::-1, :].swapaxes(-1, -2)
    ordered = even_odd_pairs.reshape(*leading_shape, interleaved_count)
    return get_array_namespace(x).concatenate([ordered, x[..., interleaved_count:]], axis=-1)


@supports_trainable
@device_function(**SUPPORT_SPECS_S8)
def mat_mult_nt_t_s8_s32(lhs: Array, rhs: Array, *, lhs_offset: ArrayLike = 0) -> jax.Array:
    """Returns the int32 accumulators `(lhs + lhs_offset) @ rhs.T` of int8 `lhs[..., K]` and `rhs[N, K]`."""
    return accumulate_products(lhs, rhs, lhs_offset)


@supports_trainable
@device_function(**SUPPORT_SPECS_S8 | ACTIVATION_RANGE_S16)
def vec_mat_mult_t_svdf_s8(
    lhs: Array,
    rhs: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    lhs_offset: ArrayLike = 0,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies int8 `lhs[..., K]` by int8 `rhs[N, K]` and requantizes to int16 `[..., N]`."""
    accumulators = accumulate_products(lhs, rhs, lhs_offset)
    unclamped = requantize_accumulators(accumulators, None, Requantizer(multiplier, shift, 0, target))
    return clamp_output(unclamped, activation_min, activation_max, np.int16)
