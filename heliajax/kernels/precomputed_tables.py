"""The lookup tables that heliaAOT computes on the host, from the same formulas and in the same precision.

Call these functions with 64-bit types enabled. They compute with NumPy for concrete scales, and with JAX otherwise.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.kernels.lowering import hoist_loop_invariants
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.parameters import Grid
from heliajax.quant.scales import convert_to_float64, divide_float64, round_half_away, round_to_float32_precision
from heliajax.quant.tracing import get_array_namespace


def _compute_logistic(x: Array) -> Array:
    xp = get_array_namespace(x)
    # Below -700 the exponential would overflow, and the result rounds to 0 either way.
    return divide_float64(1, 1 + xp.exp(xp.minimum(-x, 700)))


def _compute_hard_swish(x: Array) -> Array:
    return x * divide_float64((x + 3).clip(0, 6), 6)


_REAL_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "SIGMOID": _compute_logistic,
    "TANH": lambda x: get_array_namespace(x).tanh(x),
    "HARDSWISH": _compute_hard_swish,
}


def tabulate_int8(function_name: str, input_qparams: Grid, output_qparams: Grid) -> Array:
    """Returns the unclamped int32 output of `"SIGMOID"`, `"TANH"` or `"HARDSWISH"` for each input from -128 to 127.

    The function is evaluated in float64. The zero point is added before the rounding, whose ties go to even.
    """
    centered = np.arange(-128.0, 128.0) - convert_to_float64(input_qparams.zero_point)
    real_outputs = _REAL_FUNCTIONS[function_name](centered * convert_to_float64(input_qparams.scale))
    unrounded = divide_float64(real_outputs, output_qparams.scale) + convert_to_float64(output_qparams.zero_point)
    return unrounded.clip(-(2**30), 2**30).round().astype(np.int32)


def look_up_int8(table: Array, x: Array) -> jax.Array:
    """Returns the entry of each int8 value of `x` in a table of 256 entries that starts at -128."""
    (table,) = hoist_loop_invariants(table)
    return jnp.take(table, x.astype(np.int32) + 128, mode="clip")


def _correct_knots(knots: np.ndarray, next_knots: np.ndarray, midpoints: np.ndarray) -> np.ndarray:
    """Moves each knot by half the error of the interpolation midway to the next. Every rounding is ties to even."""
    midpoint_errors = np.round((knots.round() + next_knots.round()) / 2) - midpoints.round()
    return knots.round() - np.round(midpoint_errors / 2)


def _make_softmax_table(function: Callable[[np.ndarray], np.ndarray], start: float, stop: float) -> np.ndarray:
    samples = 32768 * function(np.linspace(start, stop, 1025))
    corrected = _correct_knots(samples[:-1:2], samples[2::2], samples[1::2])
    return np.append(corrected, samples[-1].round()).clip(max=32767).astype(np.int16)


SOFTMAX_TABLES = _make_softmax_table(np.exp, -10, 0), _make_softmax_table(lambda x: 1 / (1 + x), 0, 1)
"""The `exp_lut` and the `one_by_one_lut` of `softmax_s16`."""


def make_rsqrt_table_int16(input_scale: ArrayLike, output_scale: ArrayLike) -> Array:
    """Returns the int32 knots of `1 / sqrt(x)` at the 257 inputs 0, 128, ..., 32768, computed in float32.

    The inner knots are those of LiteRT's table. Each but the last is corrected by half the error of the interpolation
    midway to the next. The knot at 0 rounds ties to even, the last one too, and the others away from zero.
    """
    xp = get_array_namespace(input_scale, output_scale)
    to_float32 = round_to_float32_precision
    input_scale, output_scale = convert_to_float64(input_scale), convert_to_float64(output_scale)
    lowest_input, highest_input = -32768 * input_scale, to_float32(32767 * input_scale)
    highest_output = to_float32(32767 * output_scale)
    inverse_output_scale = to_float32(divide_float64(65536, to_float32(highest_output + 32768 * output_scale)))
    spacing = to_float32(highest_input - lowest_input) / 512

    def sample(x: Array, round_root: Callable[[Array], Array]) -> Array:
        inverse_root = to_float32(divide_float64(1, round_root(xp.sqrt(xp.where(x > 0, x, 1)))))
        return to_float32(xp.where(x > 0, inverse_root, highest_output) * inverse_output_scale)

    positions = to_float32(lowest_input + to_float32(np.arange(256.0, 513.0) * spacing))
    midpoint_positions = to_float32(positions + spacing / 2)

    samples = sample(positions[1:], to_float32)
    knots = round_half_away(samples[:-1])
    interpolated_midpoints = round_half_away(to_float32(samples[1:] + knots) / 2)
    midpoint_errors = to_float32(interpolated_midpoints - round_half_away(sample(midpoint_positions[1:-1], to_float32)))
    inner_knots = to_float32(knots - round_half_away(midpoint_errors / 2))

    # The outer knots take the square root in float64.
    outer_positions = xp.stack([positions[0], to_float32(positions[0] + spacing), midpoint_positions[0], highest_input])
    first, second, midpoint, last = xp.round(sample(outer_positions, lambda root: root))
    first_error = to_float32(xp.round(to_float32(first + second) / 2) - midpoint)
    first = to_float32(first - xp.round(first_error / 2))
    return xp.concatenate([first[None], inner_knots, last[None]]).clip(-32768, 32767).astype(np.int32)


def interpolate_non_negative(knots: Array, x: Array) -> jax.Array:
    """Interpolates 257 `knots`, 128 values apart, at int32 `x` in [0, 32767], ties up."""
    (knots,) = hoist_loop_invariants(knots)
    lower, upper = (jnp.take(knots, (x >> 7) + offset, mode="clip") for offset in (0, 1))
    return lower + (((upper - lower) * (x & 127) + 64) >> 7)
