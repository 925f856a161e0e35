"""Absolute value, square root, reciprocal square root and L2 normalization."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels import inverse_sqrt
from heliajax.kernels.precomputed_tables import interpolate_non_negative, make_rsqrt_table_int16
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.fixed_qparams import UNIT_S8
from heliajax.ops.min_scales import compute_requantize_min_scale
from heliajax.ops.registry import INT8, INT8_INT16, Prepared
from heliajax.ops.requantizers import make_requantizer, prepare_output, subtract_zero_point
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.scales import (
    convert_to_float64,
    divide_float64,
    narrow_to_float32,
    round_intermediate,
    round_to_float32_precision,
)
from heliajax.quant.tracing import get_array_namespace, is_concrete
from heliajax.quant.transcendental import sqrt_s16_tablefree_element


def _check_input(x: QArray, out: Grid) -> None:
    require_types((8, 16), out, input=x)
    require_symmetric(input=x.grid, out=out)


def _prepare_abs(x: QArray, *, out: Grid) -> Prepared:
    _check_input(x, out)
    return prepare_output(round_intermediate(divide_float64(x.scale, out.scale), x.target), out, x.target)


@requantizing_operator(
    lambda x: x * jnp.sign(x),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_abs,
)
def abs(x: QArray, *, out: Grid) -> Array:
    """Computes the absolute value.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    requantizer = _prepare_abs(x, out=out).requantizers["output"]
    return requantizer(jnp.abs(subtract_zero_point(x)), None, 2**x.bits)


def _replace_non_positive(x: Array) -> Array:
    """Replaces values of 0 or less with a tiny constant, so that a root is finite there and has no gradient."""
    return jnp.where(x > 0, x, 1e-20)


def _mark_saturated(saturated: Array, out: Grid) -> Array:
    """Raises the highest value of a kernel that saturates by 1, so that it counts as clamped and gets no gradient."""
    return saturated + (saturated == out.high)


def _prepare_sqrt(x: QArray, *, out: Grid) -> Prepared:
    """Checks the operands. The kernel computes in float32 from the scales themselves, so nothing is derived."""
    _check_input(x, out)
    return Prepared()


@requantizing_operator(
    lambda x: jnp.sqrt(_replace_non_positive(x)),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    litert_dtypes=INT8_INT16,
    min_scale=lambda *_, **__: 0.0,
    prepare=_prepare_sqrt,
)
def sqrt(x: QArray, *, out: Grid) -> Array:
    """Computes the square root in float32 and rounds it down.

    A negative value is treated as 0. Of the runtimes, only heliaAOT has this operator for integers. Its int16 kernel
    approximates the root, and can differ by 1 from that of LiteRT, which other targets follow.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    _prepare_sqrt(x, out=out)
    non_negative = jnp.maximum(subtract_zero_point(x), 0)
    if x.bits == 16 and x.target.variants.has_tablefree_sqrt:
        scale = narrow_to_float32(divide_float64(x.scale, convert_to_float64(out.scale) ** 2))
        return _mark_saturated(sqrt_s16_tablefree_element(non_negative, scale).astype(np.int32), out)
    radicand = round_to_float32_precision(convert_to_float64(x.scale) * convert_to_float64(non_negative))
    root = round_to_float32_precision(jnp.sqrt(radicand))
    scaled_root = round_to_float32_precision(divide_float64(root, out.scale))
    return jnp.minimum(scaled_root, 2**30).astype(np.int32) + out.zero_point


def _prepare_rsqrt(x: QArray, *, out: Grid) -> Prepared:
    _check_input(x, out)
    if x.bits == 16 and x.target.variants.interpolates_int16_rsqrt:
        return Prepared(lookup={"knots": make_rsqrt_table_int16(x.scale, out.scale)})
    # A compiler fills the int8 table on the host, where the build flags have no effect.
    target = Target(runtime=x.target.runtime) if x.target.variants.precomputes_in_float64 else x.target
    root_scale = round_intermediate(get_array_namespace(x.scale).sqrt(convert_to_float64(x.scale)), target)
    ratio = divide_float64(1, round_intermediate(root_scale * convert_to_float64(out.scale), target))
    output = make_requantizer(ratio, target, out.zero_point)
    # The table's entries have ROOT_BITS fractional bits.
    shift = as_array(output.shift) - inverse_sqrt.INVERSE_SQRT_FRACTION_BITS
    if is_concrete(shift):
        require(shift >= -31, f"the output scale {out.scale} is too coarse for the input scale {x.scale}")
    return Prepared({"output": output._replace(shift=shift)})


@requantizing_operator(
    lambda x: lax.rsqrt(_replace_non_positive(x)),
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    min_scale=lambda *_, **__: 0.0,
    prepare=_prepare_rsqrt,
)
def rsqrt(x: QArray, *, out: Grid) -> Array:
    """Computes `1 / sqrt(x)`.

    0 gives the highest output value. So does a negative value, which fails the invocation on the device.
    heliaAOT interpolates a table for int16, which is inaccurate below about 1024 and can be lower at 0.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    prepared = _prepare_rsqrt(x, out=out)
    centered = subtract_zero_point(x)
    if "knots" in prepared.lookup:
        interpolated = interpolate_non_negative(prepared.lookup["knots"], jnp.maximum(centered, 0))
        return _mark_saturated(jnp.where(centered < 0, out.high, interpolated), out)
    requantizer = prepared.requantizers["output"]
    table = inverse_sqrt.get_inverse_sqrt_table(requantizer.target)[: 2**x.bits]
    inverse_roots = jnp.take(table, centered, mode="clip")
    # One above the highest value counts as clamped, so those elements get no gradient.
    return jnp.where(
        centered > 0, requantizer(inverse_roots, None, 2**inverse_sqrt.INVERSE_SQRT_FRACTION_BITS), out.high + 1
    )


def _normalize_floats(x: Array) -> Array:
    squared_norm = (x * x).sum(-1, keepdims=True)
    return x * lax.rsqrt(jnp.maximum(squared_norm, 1e-12))


@requantizing_operator(
    _normalize_floats,
    dtypes=INT8,
    access_pattern="last_axis",
    max_rank=4,
    is_float_importable=True,
    fixed_grids={8: UNIT_S8},
    output_scale="fixed",
    is_bounded=True,
)
def l2_normalization(x: QArray, *, out: Grid | None = None) -> tuple[Array, Grid]:
    """Divides by the Euclidean norm of the last axis.

    Args:
        x: int8 `QArray` of rank 4 at most.
        out: If given, it must equal the fixed output parameters.

    Returns:
        An int8 `QArray` with the shape of `x`, scale 1/128 and zero point 0.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `out` is not the fixed one, or the device cannot take the input's scale or zero point.
    """
    require_types((8,), out, input=x)
    require(x.ndim >= 1, "the input is a scalar; it must have an axis")
    if out is not None and is_concrete(out):
        require(out.same_as(UNIT_S8), f"the output scale is {out.scale}; it must be 1/128, with zero point 0")
    return inverse_sqrt.l2_normalize(subtract_zero_point(x), x.target), UNIT_S8
