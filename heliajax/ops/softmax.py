"""Softmax and log softmax over the last axis."""

import jax
import numpy as np

from heliajax.errors import require
from heliajax.kernels.log_softmax import compute_log_softmax_int8
from heliajax.kernels.precomputed_tables import SOFTMAX_TABLES
from heliajax.kernels.softmax import compute_softmax_int8, compute_softmax_int16
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.fixed_qparams import (
    LOG_PROBABILITY,
    PROBABILITY,
    PROBABILITY_S16,
    PROBABILITY_U8,
    UNIT_S16,
    resolve_fixed_grid,
)
from heliajax.ops.registry import INT8, Prepared
from heliajax.ops.requantizers import make_requantizer
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.scales import convert_to_float64, divide_float64
from heliajax.quant.tracing import get_array_namespace, is_concrete


def _compute_exponent_scale(x: QArray, beta: float) -> Array:
    require(beta > 0, f"beta is {beta}; it must be positive")
    return convert_to_float64(np.float32(beta)) * convert_to_float64(x.scale)


def _prepare_8_bit(x: QArray, beta: float) -> Prepared:
    """Derives the multiplier and left shift from an input difference to Q5.26, and the lowest difference that fits."""
    xp = get_array_namespace(x.scale)
    max_ratio = 2**30 - 1 if x.target.rounding == "single" else 2**31 - 1
    ratio = xp.minimum(_compute_exponent_scale(x, beta) * 2**26, max_ratio)
    if is_concrete(ratio):
        require(ratio > 1, f"beta times the input scale is {ratio / 2**26}; it must exceed 2**-26")
    requantizer = make_requantizer(get_array_namespace(ratio).maximum(ratio, 1), x.target)
    diff_min = -(np.int32(31 * 2**26) >> as_array(requantizer.shift))
    return Prepared({"input": requantizer}, {"diff_min": diff_min})


def _prepare_softmax(x: QArray, *, beta: float, **_: object) -> Prepared:
    if x.bits == 8:
        return _prepare_8_bit(x, beta)
    # The table of exponentials covers [-10, 0] with 65535 input values.
    ratio = divide_float64(_compute_exponent_scale(x, beta), 10 / 65535)
    return Prepared({"input": make_requantizer(ratio, x.target)})


def _resolve_softmax_grid(x: QArray, out: Grid | None) -> Grid:
    if isinstance(x, QArray) and x.dtype == np.uint8 and x.grid.axis is None:
        return resolve_fixed_grid(out, PROBABILITY_U8)
    require_types((8, 16), input=x)
    require_symmetric(input=x.grid)
    if x.bits == 16:
        return resolve_fixed_grid(out, UNIT_S16, tolerance=1e-3)
    if out is not None and out.bits == 16:
        return resolve_fixed_grid(out, PROBABILITY_S16, tolerance=1e-3)
    return resolve_fixed_grid(out, PROBABILITY)


@requantizing_operator(
    lambda x, beta: jax.nn.softmax(beta * x),
    dtypes=("int8", "int16", "uint8"),
    access_pattern="last_axis",
    litert_dtypes=("uint8",),
    is_float_importable=True,
    fixed_grids={8: PROBABILITY, 16: UNIT_S16},
    output_scale="fixed",
    is_bounded=True,
    prepare=_prepare_softmax,
)
def softmax(x: QArray, *, beta: float = 1.0, out: Grid | None = None) -> tuple[Array, Grid]:
    """Computes `softmax(beta * x)` over the last axis.

    Args:
        x: int8, uint8 or int16 `QArray` of rank 6 at most.
        beta: A positive factor on the input.
        out: The fixed output parameters, which are the default. For an int16 result from an int8 input, pass
            `Grid.of(1 / 65536, -32768, bits=16)`.

    Returns:
        A `QArray` with the shape and type of `x`: scale 1/256 with 0 at the lowest value, or scale 1/32768 for
        int16.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `out` is not the fixed one, or the device cannot take the input's scale or zero point.
    """
    out = _resolve_softmax_grid(x, out)
    prepared = _prepare_softmax(x, beta=beta)
    requantizer = prepared.requantizers["input"]
    if x.bits == 8:
        diff_min = prepared.constants["diff_min"]
        codes = compute_softmax_int8(x.codes, requantizer.multiplier, requantizer.shift, diff_min, out.dtype)
    else:
        tables = SOFTMAX_TABLES if x.target.variants.precomputes_in_float64 else ()
        codes = compute_softmax_int16(x.codes, requantizer, *tables)
    return codes.astype(np.int32), out


def _prepare_log_softmax(x: QArray, **_: object) -> Prepared:
    require_types((8,), input=x)
    prepared = _prepare_8_bit(x, beta=1.0)
    forward = prepared.requantizers["input"]
    reverse_ratio = divide_float64(np.int32(1) << (31 - as_array(forward.shift)), forward.multiplier)
    return Prepared({"input": forward, "reverse": make_requantizer(reverse_ratio, x.target)}, prepared.constants)


@requantizing_operator(
    jax.nn.log_softmax,
    dtypes=INT8,
    access_pattern="last_axis",
    is_float_importable=True,
    fixed_grids={8: LOG_PROBABILITY},
    output_scale="fixed",
    prepare=_prepare_log_softmax,
)
def log_softmax(x: QArray, *, out: Grid | None = None) -> tuple[Array, Grid]:
    """Computes the logarithm of the softmax over the last axis.

    Args:
        x: int8 `QArray` of rank 6 at most.
        out: If given, it must equal the fixed output parameters.

    Returns:
        An int8 `QArray` with the shape of `x`, scale 1/16 and zero point 127, so its lowest value is -15.94.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `out` is not the fixed one, or the device cannot take the input's scale or zero point.
    """
    prepared = _prepare_log_softmax(x)
    forward, reverse = prepared.requantizers["input"], prepared.requantizers["reverse"]
    codes = compute_log_softmax_int8(
        x.codes, forward.multiplier, forward.shift, prepared.constants["diff_min"], reverse
    )
    return codes, resolve_fixed_grid(out, LOG_PROBABILITY)
