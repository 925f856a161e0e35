"""The inner loops of depthwise and transpose convolution. `matrix_products` describes the arguments."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from heliajax.errors import require
from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.convolution import depthwise_conv_wrapper_s8
from heliajax.kernels.support import (
    SUPPORT_SPECS_S8,
    SUPPORT_SPECS_S16,
    accumulate_products,
    clamp_output,
    make_support_kernel,
    requantize_accumulators,
    require_scalars,
    unpack_weights,
)
from heliajax.quant.argument_checks import INT32, ArraySpec, device_function, make_hashable
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import (
    TRAINABLE_INT16,
    TrainableSpec,
    supports_trainable,
    with_surrogate,
)


@with_surrogate(lambda lhs, rhs, offset, dtype: ((lhs + offset) * rhs).sum(-2))
def _accumulate_per_channel(lhs: Array, rhs: Array, offset: ArrayLike, dtype: DTypeLike) -> jax.Array:
    """Sums `(lhs[..., K, C] + offset) * rhs[K, C]` over `K`, in accumulators of type `dtype`."""
    is_valid = rhs.ndim == 2 and lhs.shape[-2:] == rhs.shape
    require(is_valid, f"lhs has shape {lhs.shape} and rhs {rhs.shape}; they must be (..., K, C) and (K, C)")
    require_scalars(lhs_offset=offset)
    products = (lhs.astype(np.int32) + offset) * rhs.astype(np.int32)
    return jnp.sum(products, -2, dtype)


def _multiply_patches_s8(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    lhs_offset: ArrayLike = 0,
    dst_offset: ArrayLike = 0,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Multiplies patches `lhs[..., K, C]` by int8 `rhs[K, C]`, sums over `K`, adds `bias[C]` and returns int8."""
    accumulators = _accumulate_per_channel(lhs, rhs, lhs_offset, np.int32)
    unclamped = requantize_accumulators(accumulators, bias, Requantizer(multiplier, shift, dst_offset, target))
    return clamp_output(unclamped, activation_min, activation_max, np.int8)


depthwise_conv_nt_t_s8 = make_support_kernel(_multiply_patches_s8, "depthwise_conv_nt_t_s8", SUPPORT_SPECS_S8)
depthwise_conv_nt_t_padded_s8 = make_support_kernel(
    _multiply_patches_s8, "depthwise_conv_nt_t_padded_s8", SUPPORT_SPECS_S8
)
# This one takes int16 patches to which the offset has already been added.
depthwise_conv_s8_core = make_support_kernel(
    _multiply_patches_s8, "depthwise_conv_s8_core", SUPPORT_SPECS_S8 | {"lhs": TRAINABLE_INT16}
)


@supports_trainable
def depthwise_conv_nt_t_s4(
    lhs: Array, rhs: Array, bias: Array | None = None, *, rhs_shape: tuple[int, ...], **options: Any
) -> jax.Array:
    """Computes `depthwise_conv_nt_t_s8` with packed int4 weights."""
    return depthwise_conv_nt_t_s8(lhs, unpack_weights(rhs, rhs_shape), bias, **options)


@supports_trainable
@device_function(**SUPPORT_SPECS_S16)
def depthwise_conv_nt_t_s16(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Computes `depthwise_conv_nt_t_s8` for int16 patches and results, with int64 accumulators and `bias[C]`."""
    accumulators = _accumulate_per_channel(lhs, rhs, 0, np.int64)
    unclamped = requantize_accumulators(accumulators, bias, Requantizer(multiplier, shift, 0, target))
    return clamp_output(unclamped, activation_min, activation_max, np.int16)


def depthwise_conv_s8_planar(input: Array, filter: Array, bias: Array | None = None, **options: Any) -> jax.Array:
    """Computes `depthwise_conv_wrapper_s8` with channel multiplier 1 and stride 1.

    The C function also rejects some layers that meet these conditions.
    """
    stride = make_hashable(options.get("stride", (1, 1)))
    require(stride == (1, 1), f"depthwise_conv_s8_planar: stride is {stride}; it must be (1, 1)")
    input_shape, filter_shape = np.shape(input), np.shape(filter)
    require(
        input_shape[-1:] == filter_shape[-1:],
        f"depthwise_conv_s8_planar: input {input_shape} and filter {filter_shape} must have the same channels",
    )
    return depthwise_conv_wrapper_s8(input, filter, bias, **options)


@supports_trainable
@device_function(**SUPPORT_SPECS_S8, dst=TrainableSpec(INT32), start_row=ArraySpec(np.int32, low=0))
def transpose_conv_row_s8_s32(
    lhs: Array,
    rhs: Array,
    dst: Array,
    *,
    lhs_offset: ArrayLike = 0,
    stride_x: int = 1,
    start_row: ArrayLike = 0,
    skip_row_top: int = 0,
    skip_row_bottom: int = 0,
) -> jax.Array:
    """Adds the products of one row `lhs[W, C]` with `rhs[O, KH, KW, C]` to the int32 ring buffer `dst[R, X, O]`.

    Input `w` and tap `(skip_row_top + r, k)` add to `dst[(start_row + r) % R, w * stride_x + k]`.
    """
    require(
        (lhs.ndim, rhs.ndim, dst.ndim) == (2, 4, 3) and dst.shape[2] == rhs.shape[0],
        f"lhs, rhs and dst are {lhs.shape}, {rhs.shape} and {dst.shape}, not (W, C), (O, KH, KW, C) and (R, X, O)",
    )
    require(stride_x >= 1, f"stride_x is {stride_x}; it must be 1 or more")
    input_width = lhs.shape[0]
    output_channels, filter_height, filter_width, input_channels = rhs.shape
    buffer_height, buffer_width, _ = dst.shape
    row_count = filter_height - skip_row_top - skip_row_bottom
    require(
        min(skip_row_top, skip_row_bottom, row_count) >= 0,
        f"cannot skip {skip_row_top} + {skip_row_bottom} of {filter_height} rows",
    )
    strided_width = (input_width - 1) * stride_x + 1
    output_width = strided_width + filter_width - 1
    require(
        row_count <= buffer_height and output_width <= buffer_width,
        f"dst is {dst.shape}; it needs {(row_count, output_width, output_channels)}",
    )
    used_rows = rhs[:, skip_row_top : skip_row_top + row_count]
    weights = used_rows.reshape(output_channels * row_count * filter_width, input_channels)

    def scatter_to_buffer(accumulators: Array) -> jax.Array:
        per_tap = accumulators.reshape(input_width, output_channels, row_count, filter_width).transpose(3, 2, 0, 1)
        zero = accumulators.dtype.type(0)
        row_padding = (0, buffer_height - row_count, 0)
        contributions = []
        for tap in range(filter_width):
            column_padding = (tap, buffer_width - strided_width - tap, stride_x - 1)
            contributions.append(lax.pad(per_tap[tap], zero, [row_padding, column_padding, (0, 0, 0)]))
        return jnp.roll(sum(contributions), start_row, axis=0)

    # The scatter is linear, so it applies to both leaves of a `Trainable`.
    return jax.tree.map(scatter_to_buffer, accumulate_products(lhs, weights, lhs_offset)) + dst
