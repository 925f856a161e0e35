"""Pure functions that choose quantization parameters for activations, weights and biases, and quantize them.

Every scale, zero point and integer is derived in float64 and then rounded to its type, so that it is the same
eagerly, under `jit` and in the exported file.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.scales import convert_to_float64, divide_float64, narrow_to_float32, round_half_away
from heliajax.quant.tracing import enable_x64, is_concrete

type WeightQuantizer = Callable[[Array, int, bool], tuple[ArrayLike, ArrayLike]]
"""A user's function `(weights, bits, per_channel) -> (codes, scale)`. `Weighted` describes it."""

_MIN_ACTIVATION_SCALE = 2.0**-30
_MIN_WEIGHT_SCALE = 1e-20

# Significant bits of an activation's scale. This leaves 12 of float32's 24 for the weights' scale.
_ACTIVATION_SCALE_BITS = np.int32(12)

# The largest quantized bias, by input bit width. The sum of products may be as large again.
_MAX_BIAS = {8: 2.0**30, 16: 2.0**40}

# The candidate scales of 4-bit weights, in units of 1/4032 of the largest weight. 576 = 4032 / 7 clips nothing,
# and 144 clips at a quarter of the largest weight.
_INT4_UNIT_COUNT = 4032
_INT4_CANDIDATE_SCALES = np.arange(576, 143, -18, dtype=np.float32)


def round_up_significand(scale: ArrayLike, bit_count: int | np.integer | Array) -> jax.Array:
    """Rounds the positive float32 `scale` up to at most `bit_count` significant bits."""
    dropped_mask = (np.int32(1) << (24 - bit_count)) - 1
    bit_pattern = lax.bitcast_convert_type(scale, np.int32)
    return lax.bitcast_convert_type((bit_pattern + dropped_mask) & ~dropped_mask, np.float32)


def round_up_for_exact_product(scale: Array, other_scale: Array) -> jax.Array:
    """Rounds `scale` up until its product with `other_scale` is exact in float32.

    Runtimes that multiply the scales in float32 and in float64 then derive the same multiplier.
    """
    significand = lax.bitcast_convert_type(lax.stop_gradient(other_scale), np.int32) | 2**23
    trailing_zero_count = 31 - lax.clz(significand & -significand)
    return round_up_significand(scale, jnp.maximum(trailing_zero_count, 1))


def multiply_scale(grid: Grid, factor: float) -> Grid:
    """Multiplies an activation's scale by `factor`, and rounds it up to 12 significant bits."""
    scale = lax.stop_gradient(grid.scale) * np.float32(factor)
    return replace(grid, scale=round_up_significand(scale, _ACTIVATION_SCALE_BITS))


def reject_overflow(grid: Grid, can_overflow: ArrayLike) -> Grid:
    """Returns `grid`, or raises if `can_overflow`. Traced code cannot raise, and gets an infinite scale."""
    if not is_concrete(can_overflow):
        return replace(grid, scale=jnp.where(can_overflow, np.inf, grid.scale))
    require(not can_overflow, "the accumulator could overflow; widen the layer's fixed range, or scale its input down")
    return grid


def disable_rounding(quantized: QArray, floats: Array) -> QArray:
    """Returns the float warm-up form of a parameter, whose values are the unrounded `floats`."""
    return replace(quantized, values=floats, exact=False)


def _compute_scale_factor(log_factor: Array | None) -> ArrayLike:
    """Returns the learned factor on a scale in float64, or 1 if there is none."""
    return 1 if log_factor is None else jnp.exp(convert_to_float64(log_factor).clip(-8, 8))


def _attach_scale_gradient(scale: Array, log_factor: Array | None) -> Array:
    """Gives `scale` the derivative of a constant times `exp(log_factor)`."""
    return scale if log_factor is None else straight_through(scale, scale * log_factor)


@functools.partial(jax.jit, static_argnames="bits")
def compute_activation_grid(
    low: ArrayLike,
    high: ArrayLike,
    min_scale: ArrayLike,
    bits: int,
    log_factor: Array | None = None,
) -> Grid:
    """Returns the grid that covers `[low, high]` and 0, with a scale of at least `min_scale`.

    A 16-bit grid is symmetric. A learned `log_factor` multiplies the range by `exp(log_factor)`.
    """
    with jax.enable_x64(True):
        factor = _compute_scale_factor(log_factor)
        range_min = jnp.minimum(convert_to_float64(low), 0) * factor
        range_max = jnp.maximum(convert_to_float64(high), 0) * factor
        range_max = jnp.where(range_max == range_min, 1, range_max)
        if bits == 8:
            scale = divide_float64(range_max - range_min, 255)
        else:
            scale = divide_float64(jnp.maximum(range_max, -range_min), 2**15 - 1)
        scale = jnp.maximum(scale, jnp.maximum(convert_to_float64(min_scale), _MIN_ACTIVATION_SCALE))
        scale = round_up_significand(narrow_to_float32(scale), _ACTIVATION_SCALE_BITS)
        zero_point = (
            jnp.minimum(-128 - round_half_away(divide_float64(range_min, scale)), 127) if bits == 8 else jnp.zeros(())
        )
        zero_point = zero_point.astype(np.int32)
    return Grid(_attach_scale_gradient(scale, log_factor), zero_point, bits)


@enable_x64
def compute_min_weight_scale(input_grid: Grid, bias: Array | None) -> Array:
    """Returns the smallest weight scale, per channel, at which the float `bias` fits the accumulator."""
    if bias is None:
        return np.array(_MIN_WEIGHT_SCALE, np.float32)
    min_scale = divide_float64(
        jnp.abs(convert_to_float64(bias)), convert_to_float64(input_grid.scale) * _MAX_BIAS[input_grid.bits]
    )
    return narrow_to_float32(jnp.maximum(min_scale, _MIN_WEIGHT_SCALE))


def _search_int4_scale(magnitudes: Array, axes: tuple[int, ...]) -> Array:
    """Returns the 4-bit scale with the least squared error on the float64 `magnitudes`, reduced over `axes`.

    Magnitudes and candidates are integer multiples of one unit. So the errors are exact, and the choice does not
    depend on the order in which a compiler sums them.
    """
    max_magnitude = jnp.maximum(magnitudes.max(axes, keepdims=True), _MIN_WEIGHT_SCALE)
    unit = divide_float64(max_magnitude, _INT4_UNIT_COUNT)
    units = round_half_away(divide_float64(magnitudes, unit)).astype(np.float32)
    candidates = _INT4_CANDIDATE_SCALES.reshape(-1, *(1,) * magnitudes.ndim)
    quantized = jnp.minimum(jnp.round(units * (1 / candidates)), 7)
    squared_errors = jnp.square(units - quantized * candidates)
    total_errors = squared_errors.sum([axis + 1 for axis in axes], np.float64, keepdims=True)
    best_candidate = jnp.where(total_errors == total_errors.min(0), candidates, 0).max(0)
    return (unit * best_candidate).squeeze(axes)


def apply_weight_quantizer(
    quantizer: WeightQuantizer, weights: Array, bits: int, axis: int, per_channel: bool
) -> tuple[jax.Array, jax.Array]:
    """Returns the dequantized weights and the scale that a user's `quantizer` chooses, for `quantize_weights`."""
    channels_last = jnp.moveaxis(weights, axis, -1)
    matrix = channels_last.reshape(-1, weights.shape[axis])
    result = quantizer(matrix, bits, per_channel)
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    require(is_pair, f"weight_quantizer returned {type(result).__name__}; it must return (codes, scale)")
    codes, scale = (jnp.asarray(x, np.float32) for x in result)
    subject = "weight_quantizer returned"
    require(codes.shape == matrix.shape, f"{subject} codes of shape {codes.shape}; they must have {matrix.shape}")
    scale_shapes = [(), matrix.shape[1:]] if per_channel or matrix.shape[1] == 1 else [()]
    expected = " or ".join(map(str, scale_shapes))
    require(scale.shape in scale_shapes, f"{subject} a scale of shape {scale.shape}; this layer takes {expected}")
    if is_concrete(codes, scale):
        max_code = 2 ** (bits - 1) - 1
        peak = np.abs(codes).max()
        require(peak < max_code + 0.5, f"{subject} a code of magnitude {peak:g}; {bits} bits allow {max_code}")
        scales = np.asarray(scale)
        is_valid_scale = np.all(np.isfinite(scales) & (scales >= 0))
        require(is_valid_scale, f"{subject} the scale {scale}; it must be finite and not negative")
    dequantized = jnp.moveaxis((codes * scale).reshape(channels_last.shape), -1, axis)
    return dequantized, jnp.broadcast_to(scale, matrix.shape[1:])


@functools.partial(jax.jit, static_argnames=("bits", "axis", "per_channel"))
def quantize_weights(
    weights: Array,
    input_grid: Grid,
    bias: Array | None,
    *,
    bits: int,
    axis: int,
    per_channel: bool,
    log_factor: Array | None = None,
    scale: Array | None = None,
) -> QArray:
    """Quantizes float weights symmetrically, to [-127, 127] or [-7, 7].

    Args:
        weights: float32 array.
        input_grid: The grid of the layer's input. The scale grows if the sum of products could overflow.
        bias: The float bias per output channel, if any. The scale grows if the bias could overflow.
        bits: 8 covers the largest weight. 4 clips where that lowers the squared error.
        axis: The axis of the output channels.
        per_channel: Whether each output channel gets its own scale.
        log_factor: The logarithm of a learned factor on each channel's scale. A per-tensor scale uses their mean.
        scale: The scale of each channel, if it is not to be derived from `weights`.
    """
    max_code = 2 ** (bits - 1) - 1
    channel_count = weights.shape[axis]
    input_axes = tuple(other for other in range(weights.ndim) if other != axis)
    per_channel = per_channel and channel_count > 1
    reduced_axes = input_axes if per_channel else tuple(range(weights.ndim))
    max_accumulator = weights.size // channel_count * max_code * 255
    with jax.enable_x64(True):
        magnitudes = jnp.abs(convert_to_float64(weights))
        if scale is not None:
            scale = convert_to_float64(scale)
        elif bits == 4:
            scale = _search_int4_scale(magnitudes, reduced_axes)
        else:
            scale = divide_float64(magnitudes.max(reduced_axes), max_code)
        scale *= _compute_scale_factor(
            log_factor if per_channel or log_factor is None else convert_to_float64(log_factor).mean()
        )
        scale = jnp.maximum(scale, compute_min_weight_scale(input_grid, bias))
        if input_grid.bits == 8 and max_accumulator >= 2**30:
            # Rounding at most doubles a weight.
            scale = jnp.maximum(scale, magnitudes.sum(input_axes) * (2 * 255 / 2**30))
        scale = (
            narrow_to_float32(scale)
            if per_channel
            else round_up_for_exact_product(narrow_to_float32(scale.max()), input_grid.scale)
        )
    grid = Grid(scale, jnp.zeros(scale.shape, np.int32), bits, axis if per_channel else None)
    unclamped = grid.nearest(weights)
    codes = unclamped.clip(-max_code, max_code).astype(np.int8)
    if log_factor is not None:
        learned_scale = _attach_scale_gradient(scale, log_factor if per_channel else log_factor.mean())
        learned_scale, _ = replace(grid, scale=learned_scale).along(weights.ndim)
        # As for activations, the scale's gradient is the rounding error inside the range and the integer outside.
        scale_gradient = codes - jnp.where(codes == unclamped, weights / learned_scale, 0)
        weights = weights + learned_scale * lax.stop_gradient(scale_gradient)
    return QArray(codes, grid, straight_through(grid.dequantize(codes), weights))


@jax.jit
def quantize_bias(bias: Array, input_grid: Grid, weight_grid: Grid) -> QArray:
    """Quantizes a float `bias` to int32 for 8-bit inputs, or to int64 for 16-bit inputs."""
    with jax.enable_x64(True):
        scale = convert_to_float64(input_grid.scale) * convert_to_float64(weight_grid.scale)
        normal_scale = narrow_to_float32(jnp.maximum(scale, 2.0**-126))
        axis = None if weight_grid.axis is None else 0
        grid = Grid(normal_scale, jnp.zeros(scale.shape, np.int32), 4 * input_grid.bits, axis)
        codes = round_half_away(divide_float64(bias, scale)).astype(grid.dtype)
    return QArray(codes, grid, straight_through(grid.dequantize(codes), bias))


@functools.partial(jax.jit, static_argnames="axis")
@enable_x64
def compute_min_output_scale(input_grid: Grid, filter: QArray, bias: QArray | None, axis: int) -> Array:
    """Returns the smallest output scale at which no input can overflow the requantization.

    Outputs stay below 2**29 before the clamp, and the shift stays within the 7 that 16-bit kernels allow.
    """
    input_axes = tuple(other for other in range(filter.ndim) if other != axis)
    max_input = 255 if input_grid.bits == 8 else 2**15
    max_accumulator = jnp.abs(filter.codes.astype(np.int32)).sum(input_axes, dtype=np.int64) * max_input
    if bias is not None:
        max_accumulator += jnp.abs(bias.codes)
    min_scale_ratio = jnp.maximum(convert_to_float64(max_accumulator) * 2.0**-29, 2.0**-6)
    return narrow_to_float32(
        (min_scale_ratio * convert_to_float64(filter.scale)).max() * convert_to_float64(input_grid.scale)
    )
