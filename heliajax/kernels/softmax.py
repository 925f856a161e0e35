"""Softmax over the last axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from heliajax.errors import require
from heliajax.kernels.accumulate import Requantizer
from heliajax.kernels.lowering import add_barrier
from heliajax.quant.argument_checks import INT16, MULTIPLIER, SHIFT, ArraySpec, device_function
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import INT32_MAX, divide_by_power_of_two, requantize_float, round_last_bit, saturate
from heliajax.quant.fixed_point import doubling_high_mult_no_sat as multiply_q31
from heliajax.quant.scales import round_half_away
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    TrainableSpec,
    supports_trainable,
    with_surrogate,
)
from heliajax.quant.transcendental import exp_on_negative_values, one_over_one_plus_x_for_x_in_0_1

SOFTMAX_SPECS = {"multiplier": MULTIPLIER, "shift": ArraySpec(np.int32, 0, 31), "diff_min": ArraySpec(np.int32, high=0)}


def subtract_from_maximum(x: Array) -> Array:
    """Returns the maximum of each row minus each of its elements, in int32."""
    require(x.ndim and x.shape[-1], f"the input has shape {x.shape}; its last axis must hold at least one class")
    return x.max(-1, keepdims=True).astype(np.int32) - x


def scale_differences(differences: Array, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike) -> jax.Array:
    """Converts differences from the maximum to Q5.26, ties up. They are clamped to `diff_min` to avoid overflow."""
    return multiply_q31(jnp.maximum(differences, diff_min) << shift, multiplier)


def compute_exponentials(x: Array, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike) -> jax.Array:
    """Returns the Q0.31 exponential of each 8-bit value's difference from its row's maximum, or 0 below `diff_min`."""
    # A difference has 256 possible values, so the exponentials are tabulated.
    differences = -jnp.arange(256, dtype=np.int32)
    table = exp_on_negative_values(scale_differences(differences, multiplier, shift, diff_min))
    table = add_barrier(jnp.where(differences >= diff_min, table, 0))
    return table.at[subtract_from_maximum(x)].get(mode="promise_in_bounds")


def sum_exponentials(exponentials: jax.Array) -> jax.Array:
    """Sums each row of Q0.31 values, rounded to 19 fractional bits, in int64.

    The device's Q12.19 accumulator can overflow with 4096 terms or more.
    """
    dtype = np.int32 if exponentials.shape[-1] < 4096 else np.int64
    terms = divide_by_power_of_two(exponentials, 12)
    return terms.sum(-1, dtype=dtype, keepdims=True).astype(np.int64)


def _compute_softmax_int8_float(
    x: Array, multiplier: Array, shift: Array, diff_min: Array, dtype: DTypeLike
) -> jax.Array:
    is_included = x - x.max(-1, keepdims=True) >= diff_min
    logits = jnp.where(is_included, requantize_float(x, multiplier, shift - 26), -np.inf)
    return jax.nn.softmax(logits) * 2.0 ** np.iinfo(np.dtype(dtype)).bits


@with_surrogate(_compute_softmax_int8_float)
def compute_softmax_int8(
    x: Array, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike, dtype: DTypeLike
) -> jax.Array:
    """Returns the softmax of 8-bit `x`, with [0, 1] mapped to the range of `dtype`. The rounding mode has no effect."""
    limits = np.iinfo(np.dtype(dtype))
    exponentials = compute_exponentials(x, multiplier, shift, diff_min)
    total = sum_exponentials(exponentials)
    # Shifting out the leading zeros normalizes the sum to 1 + fraction, with a Q0.31 fraction.
    normalized_total = total << lax.clz(total) >> 32
    fraction = (normalized_total & INT32_MAX).astype(np.int32)
    reciprocal = add_barrier(one_over_one_plus_x_for_x_in_0_1(fraction))
    # The sum's exponent is 44 - clz, and 31 - bits more converts from Q0.31 to the output's scale.
    right_shift = 75 - limits.bits - lax.clz(total).astype(np.int32)
    probabilities = divide_by_power_of_two(multiply_q31(reciprocal, exponentials), jnp.minimum(right_shift, 31))
    probabilities = jnp.where(right_shift > 31, 0, probabilities)
    return jnp.minimum(probabilities + limits.min, limits.max).astype(dtype)


def _make_table(function: Callable[[np.ndarray], np.ndarray], start: float, stop: float) -> np.ndarray:
    """Returns 513 Q0.15 samples of `function`, computed in float32.

    Each is corrected by half the error of the interpolation midway to the next.
    """
    samples = 32768 * function(np.linspace(start, stop, 1025, dtype=np.float32)).astype(np.float32)
    knots = round_half_away(samples[::2])
    interpolated_midpoints = round_half_away((samples[2::2] + knots[:-1]) / 2)
    midpoint_errors = interpolated_midpoints - round_half_away(samples[1::2])
    corrections = np.pad(round_half_away(midpoint_errors / 2), (0, 1))
    return np.minimum(knots - corrections, 32767).astype(np.int16)


EXP_LUT = _make_table(lambda x: np.exp(x.astype(np.float64)), -10, 0)
ONE_BY_ONE_LUT = _make_table(lambda x: 1 / (1 + x), 0, 1)


def _interpolate_table(table: Array, x: jax.Array) -> jax.Array:
    """Interpolates a table of 513 entries that spans the range of int16 at `x`, ties up. `x` is saturated first."""
    require(table.shape == (513,), f"a softmax table has shape {table.shape}; it must have 513 entries")
    x = saturate(x, np.int16).astype(np.int32)
    entries = jnp.asarray(table, np.int32)
    base, slope = (column.at[256 + (x >> 7)].get(mode="promise_in_bounds") for column in (entries, jnp.diff(entries)))
    return base + ((slope * (x & 127) + 64) >> 7)


def _compute_softmax_int16_float(x: Array, requantizer: Requantizer, *tables: Array) -> jax.Array:
    return jax.nn.softmax(requantizer.compute_surrogate(x) * (10 / 65535)) * 32768


@with_surrogate(_compute_softmax_int16_float)
def compute_softmax_int16(
    x: Array, requantizer: Requantizer, exp_lut: Array = EXP_LUT, one_by_one_lut: Array = ONE_BY_ONE_LUT
) -> jax.Array:
    """Returns the Q0.15 softmax of int16 `x`. `requantizer` maps a difference of 10 in the exponent to 65535."""
    differences = requantizer(-subtract_from_maximum(x), None, 2**16)
    exponentials = _interpolate_table(exp_lut, differences + 32767)
    require(x.shape[-1] <= 2**16, f"a row has {x.shape[-1]} classes; an int16 softmax can sum at most 65536")
    total = exponentials.sum(-1, dtype=np.int32, keepdims=True)
    headroom = lax.clz(total)
    # The sum as 1 + fraction in Q1.16, ties up. Subtracting 1.5 maps the fraction to the range of int16.
    normalized_total = round_last_bit((total << (headroom - 1)) >> 13)
    reciprocal = add_barrier(_interpolate_table(one_by_one_lut, normalized_total - 3 * 2**15))
    probabilities = round_last_bit(exponentials * reciprocal >> (30 - headroom))
    return jnp.clip(probabilities, 0, 32767).astype(np.int16)


@supports_trainable
@device_function(input=TRAINABLE_INT8, **SOFTMAX_SPECS)
def softmax_s8(input: Array, *, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike) -> jax.Array:
    """Returns the int8 softmax of `input[..., n]`, with output scale 1/256 and zero point -128.

    `(input - max) << shift` times the Q0.31 `multiplier` is the Q5.26 exponent. An element whose difference from the
    maximum is below `diff_min` has probability 0.
    """
    return compute_softmax_int8(input, multiplier, shift, diff_min, np.int8)


@supports_trainable
@device_function(input=TrainableSpec(ArraySpec(np.uint8, strict=True)), **SOFTMAX_SPECS)
def softmax_u8(input: Array, *, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike) -> jax.Array:
    """Computes `softmax_s8` for uint8, with output scale 1/256 and zero point 0."""
    return compute_softmax_int8(input, multiplier, shift, diff_min, np.uint8)


@supports_trainable
@device_function(input=TRAINABLE_INT8, **SOFTMAX_SPECS)
def softmax_s8_s16(input: Array, *, multiplier: ArrayLike, shift: ArrayLike, diff_min: ArrayLike) -> jax.Array:
    """Computes `softmax_s8` with an int16 output of scale 1/65536 and zero point -32768."""
    return compute_softmax_int8(input, multiplier, shift, diff_min, np.int16)


@supports_trainable
@device_function(input=TRAINABLE_INT16, multiplier=MULTIPLIER, shift=SHIFT, exp_lut=INT16, one_by_one_lut=INT16)
def softmax_s16(
    input: Array,
    *,
    multiplier: ArrayLike,
    shift: ArrayLike,
    exp_lut: Array = EXP_LUT,
    one_by_one_lut: Array = ONE_BY_ONE_LUT,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Returns the int16 softmax of `input[..., n]`, with output scale 1/32768.

    `multiplier` and `shift` represent `scale * beta * 65535 / 10`. The tables default to TFLite Micro's.
    """
    return compute_softmax_int16(input, Requantizer(multiplier, shift, 0, target), exp_lut, one_by_one_lut)
