"""Logistic and tanh. Their outputs never count as clamped, so a saturated output keeps its small gradient."""

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels.precomputed_tables import look_up_int8, tabulate_int8
from heliajax.kernels.sigmoid import INT16_LOOKUP_FUNCTIONS, activate_int8, compute_table_position
from heliajax.ops.checks import require_symmetric, require_types
from heliajax.ops.decorators import requantizing_operator
from heliajax.ops.fixed_qparams import PROBABILITY, UNIT_S8, UNIT_S16, resolve_fixed_grid
from heliajax.ops.registry import INT8_INT16, OPERATORS, Prepared
from heliajax.ops.requantizers import make_requantizer
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, as_array
from heliajax.quant.scales import convert_to_float64, round_half_away, round_to_float32_precision
from heliajax.quant.target import DEFAULT_TARGET
from heliajax.quant.tracing import get_array_namespace, is_concrete

# The runtime accepts an int16 output scale whose base-2 logarithm is within 0.001 of -15.
_SCALE_TOLERANCE = 2**0.001 - 1


def find_nearest_power_of_two(scale: Array) -> tuple[Array, Array]:
    """Returns `round(log2(scale))` as int32 and whether it is within 0.001, with the runtime's float32 rounding."""
    xp = get_array_namespace(scale)
    log = round_to_float32_precision(xp.log(convert_to_float64(scale)))
    log2 = round_to_float32_precision(log * float(np.float32(1) / np.float32(np.log(2))))
    power = round_half_away(log2)
    return power.astype(np.int32), xp.abs(log2 - power) < float(np.float32(1e-3))


def _prepare_int16(x: QArray, max_exact_power: int) -> Prepared:
    """Derives the multiplier and right shift from an input value to its position in the table.

    Power-of-two scales from 2**-12 to `2**max_exact_power` have an exact multiplier. Others get one of 15 bits.
    """
    require_symmetric(input=x.grid)
    xp = get_array_namespace(x.scale)
    # The table's input has scale 1 / (3 * 4096).
    ratio = convert_to_float64(x.scale) * 12288
    shift = (ratio * 2.0 ** np.arange(30) <= 16383.5).sum(dtype=np.int32)
    multiplier = xp.trunc(ratio * (np.int32(1) << shift))
    if is_concrete(multiplier):
        require(16383 <= multiplier <= 32767, f"the input scale is {x.scale}; it must lie between 1.3e-9 and 2.66")
    power, is_power_of_two = find_nearest_power_of_two(x.scale)
    is_exact = is_power_of_two & (power >= -12) & (power <= max_exact_power)
    multiplier = xp.where(is_exact, 3 * (power + 13), xp.minimum(multiplier, 32767).astype(np.int32))
    return Prepared(lookup={"multiplier": multiplier, "shift": shift * ~is_exact})


def _prepare_int8(x: QArray) -> Prepared:
    """Derives the multiplier and left shift from an input value to Q4.27, unless the runtime uses a table."""
    if x.target.variants.precomputes_in_float64:
        return Prepared()
    requantizer = make_requantizer(convert_to_float64(x.scale) * 2**27, DEFAULT_TARGET)
    if is_concrete(requantizer.shift):
        is_left_shift = as_array(requantizer.shift) >= 0 and as_array(requantizer.multiplier) > 0
        require(is_left_shift, f"the input scale is {x.scale}; it must be 2**-28 or more")
    return Prepared({"input": requantizer})


def _apply_kernel(x: QArray, function_name: str, prepared: Prepared, out: Grid) -> Array:
    if x.bits == 16:
        position = compute_table_position(x.codes, prepared.lookup["multiplier"], prepared.lookup["shift"])
        return INT16_LOOKUP_FUNCTIONS[function_name](position)
    if x.target.variants.precomputes_in_float64:
        return look_up_int8(tabulate_int8(function_name, x.grid, out).clip(out.low, out.high), x.codes)
    requantizer = prepared.requantizers["input"]
    left_shift = get_array_namespace(requantizer.shift).maximum(requantizer.shift, 0)
    return activate_int8(x.codes, function_name, x.zero_point, requantizer.multiplier, left_shift)


def _prepare_logistic(x: QArray, **_: object) -> Prepared:
    require_types((8, 16), input=x)
    return _prepare_int8(x) if x.bits == 8 else _prepare_int16(x, max_exact_power=-12)


@requantizing_operator(
    jax.nn.sigmoid,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    fixed_grids={8: PROBABILITY, 16: UNIT_S16},
    output_scale="fixed",
    is_bounded=True,
    prepare=_prepare_logistic,
)
def logistic(x: QArray, *, out: Grid | None = None) -> tuple[Array, Grid]:
    """Computes the sigmoid function.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: If given, it must equal the fixed output parameters.

    Returns:
        A `QArray` with the shape and type of `x`: scale 1/256 and zero point -128 for int8, scale 1/32768 for
        int16.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `out` is not the fixed one, or the device cannot take the input's scale or zero point.
    """
    prepared = _prepare_logistic(x)
    out = resolve_fixed_grid(out, OPERATORS["logistic"].fixed_grids[x.bits], _SCALE_TOLERANCE)
    return _apply_kernel(x, "SIGMOID", prepared, out), out


def _prepare_tanh(x: QArray, **_: object) -> Prepared:
    require_types((8, 16), input=x)
    return _prepare_int8(x) if x.bits == 8 else _prepare_int16(x, max_exact_power=-11)


@requantizing_operator(
    jnp.tanh,
    dtypes=INT8_INT16,
    access_pattern="elementwise",
    is_float_importable=True,
    fixed_grids={8: UNIT_S8, 16: UNIT_S16},
    output_scale="fixed",
    is_bounded=True,
    prepare=_prepare_tanh,
)
def tanh(x: QArray, *, out: Grid | None = None) -> tuple[Array, Grid]:
    """Computes the hyperbolic tangent.

    Args:
        x: int8 or int16 `QArray` of rank 6 at most.
        out: If given, it must equal the fixed output parameters.

    Returns:
        A `QArray` with the shape and type of `x`: scale 1/128 for int8, scale 1/32768 for int16.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `out` is not the fixed one, or the device cannot take the input's scale or zero point.
    """
    prepared = _prepare_tanh(x)
    out = resolve_fixed_grid(out, OPERATORS["tanh"].fixed_grids[x.bits], _SCALE_TOLERANCE)
    return _apply_kernel(x, "TANH", prepared, out), out
