"""Conversion between floats and quantized values, and from one scale or type to another."""

import jax.numpy as jnp
import numpy as np

from heliajax.errors import DTypeError, require, require_choice
from heliajax.ops.decorators import custom_operator, requantizing_operator
from heliajax.ops.min_scales import compute_requantize_min_scale
from heliajax.ops.registry import Prepared, get_target
from heliajax.ops.requantizers import prepare_output, subtract_zero_point
from heliajax.ops.surrogate import clamp_and_attach_gradient, get_codes, make_float_mode_result
from heliajax.quant import Grid, QArray, Target
from heliajax.quant.array_types import Array
from heliajax.quant.scales import divide_float64
from heliajax.quant.target import DEFAULT_TARGET


def _return_input(x: Array, **_: object) -> Array:
    """The float surrogate of an operator that changes only the representation."""
    return x


@custom_operator(
    _return_input,
    dtypes=("float32",),
    access_pattern="elementwise",
    output_scale="free",
    min_scale=lambda *_, **__: 0.0,
)
def quantize(x: Array, *, out: Grid, target: Target = DEFAULT_TARGET, exact: bool = True) -> QArray:
    """Quantizes floats with a float32 division, rounding ties away from zero.

    On the M55, heliaRT and heliaAOT multiply by the float32 reciprocal of the scale instead of dividing.

    Args:
        x: Float array of any shape.
        out: The output's scale, zero point and width.
        target: The firmware build to match. Every result computed from this one inherits it.
        exact: If false, the result keeps the unrounded floats, and so does everything computed from it.

    Returns:
        A `QArray` with the shape of `x`, which carries the gradient of `x`.

    Raises:
        DTypeError: `x` is not a float array, or `out` is not int8 or int16.
    """
    if isinstance(x, QArray):
        raise DTypeError("the input is a QArray; use requantize")
    if not np.issubdtype(jnp.result_type(x), np.floating):
        raise DTypeError(f"the input is {jnp.result_type(x)}; it must be float")
    if out.bits > 16 or not out.signed:
        raise DTypeError(f"the output is {out.dtype}; the device quantizes floats to int8 or int16")
    x = x.astype(np.float32)
    return (
        clamp_and_attach_gradient(out.nearest(x, target), out, None, x, target)
        if exact
        else make_float_mode_result(x, out, target)
    )


@custom_operator(_return_input, dtypes=("int8", "int16", "uint8"), access_pattern="elementwise")
def dequantize(x: QArray) -> Array:
    """Converts quantized values to floats.

    Args:
        x: int8, uint8 or int16 `QArray` of rank 6 at most.

    Returns:
        `scale * (codes - zero_point)` as float32, with the shape of `x`.

    Raises:
        DTypeError: `x` is not a `QArray` of 8 or 16 bits.
    """
    if not isinstance(x, QArray) or x.bits > 16:
        raise DTypeError(f"the input is {x.dtype}; it must be a QArray of 8 or 16 bits")
    return x.real


def requantizes_through_float(input_dtype: np.dtype, output_dtype: np.dtype, target: Target) -> bool:
    """Returns whether the runtime needs DEQUANTIZE and QUANTIZE to convert between these two types."""
    is_width_change = {input_dtype.name, output_dtype.name} == {"int8", "int16"}
    return is_width_change and not target.record.operators.requantizes_between_widths


def _prepare_requantize(x: QArray, *, out: Grid) -> Prepared:
    if not isinstance(x, QArray):
        raise DTypeError(f"the input is {x.dtype} with no scale; it must be a QArray")
    require(x.grid.axis is None and out.axis is None, "input and output must each have one scale")
    dtypes = (x.dtype.name, out.dtype.name)
    has_supported_widths = {x.bits, out.bits} <= {8, 16, 32} and dtypes != ("int32", "int32")
    if not has_supported_widths or ("uint8" in dtypes and "int8" not in dtypes):
        raise DTypeError(f"the device cannot requantize {dtypes[0]} to {dtypes[1]}")
    return prepare_output(divide_float64(x.scale, out.scale), out, x.target)


@requantizing_operator(
    _return_input,
    dtypes=("int8", "int16", "int32", "uint8"),
    access_pattern="elementwise",
    min_scale=compute_requantize_min_scale,
    prepare=_prepare_requantize,
)
def requantize(x: QArray, *, out: Grid) -> Array:
    """Converts a tensor to another scale, zero point or width.

    heliaAOT has no kernel between int8 and int16. For it, this computes `dequantize` and then `quantize`, and
    `convert` writes those two operators.

    Args:
        x: int8, uint8, int16 or int32 `QArray` of any shape.
        out: The output's scale, zero point and width.

    Returns:
        A `QArray` of the type of `out`, with the shape of `x`.

    Raises:
        DTypeError: Both types are int32, or one is uint8 and the other is not int8.
        HeliajaxError: `x` or `out` has a scale per channel.
    """
    requantizer = _prepare_requantize(x, out=out).requantizers["output"]
    if requantizes_through_float(x.dtype, out.dtype, x.target):
        return out.nearest(x.grid.dequantize(x.codes), x.target)
    bound = 2**x.bits if x.bits <= 16 else None
    return requantizer(subtract_zero_point(x), None, bound)


def _cast_array(x: Array, dtype: str) -> Array:
    if x.dtype.kind == "f" and dtype != "float32":
        # Through int32, so that a value outside the range of `dtype` wraps as it does on the device.
        x = x.astype(np.int32)
    return x.astype(dtype)


@custom_operator(_cast_array, dtypes=("int8", "int16", "int32", "float32", "bool"), access_pattern="elementwise")
def cast(x: QArray | Array, *, dtype: str, out: Grid | None = None) -> QArray | Array:
    """Converts the stored numbers to another type, ignoring any scale.

    Floats round toward zero, and integers wrap.

    Args:
        x: int8 or int16 `QArray`, or int32, float32 or boolean array, of rank 6 at most.
        dtype: `"int8"`, `"int16"`, `"int32"` or `"float32"`.
        out: Quantization parameters to attach to the result, if any.

    Returns:
        An array with the shape of `x`, or a `QArray` if `out` is given.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `dtype` is not one of the four types.
    """
    require_choice("dtype", dtype, ("int8", "int16", "int32", "float32"))
    result = _cast_array(jnp.asarray(get_codes(x)), dtype)
    return result if out is None else QArray(result, out, None, get_target((x,)))
