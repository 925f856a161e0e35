"""Resizing of NHWC images."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.quant.array_types import Array
from heliajax.quant.scales import round_half_away
from heliajax.quant.target import Target

# Bilinear positions have 10 fractional bits.
_PIXEL_Q10 = 1024


def compute_spans(input_size: int, output_size: int, align_corners: bool) -> tuple[int, int]:
    """Returns the input and output lengths, in pixels, that cover the same part of the image."""
    if align_corners and output_size > 1:
        return input_size - 1, output_size - 1
    return input_size, output_size


def resize_nearest(x: Array, size: tuple[int, int], align_corners: bool, half_pixel_centers: bool) -> Array:
    """Resizes `x` to (height, width) `size` by copying the nearest pixel, whose position is computed in float32."""
    for axis, output_size in enumerate(size, 1):
        input_size = x.shape[axis]
        input_span, output_span = compute_spans(input_size, output_size, align_corners)
        centers = np.arange(output_size, dtype=np.float32) + np.float32(half_pixel_centers / 2)
        positions = centers * (np.float32(input_span) / np.float32(output_span))
        indices = np.minimum(round_half_away(positions) if align_corners else positions, input_size - 1)
        indices = indices.astype(np.int32)
        repeat_count = output_size // input_size
        if np.array_equal(indices, np.arange(input_size).repeat(repeat_count)):
            x = jnp.repeat(x, repeat_count, axis)
        else:
            x = jnp.take(x, indices, axis, mode="clip")
    return x


def interpolate_image(x: Array, positions: Sequence[np.ndarray], pixel_sizes: Sequence[int]) -> Array:
    """Interpolates `x` at the row and column `positions`, which are in units of one over each of `pixel_sizes`.

    The result is scaled by the product of `pixel_sizes`.
    """
    for axis, (axis_positions, pixel_size) in enumerate(zip(positions, pixel_sizes, strict=True), 1):
        clamped_positions = np.maximum(axis_positions, 0)
        lower_indices = (clamped_positions // pixel_size).astype(np.int32)
        weights = (clamped_positions - lower_indices * pixel_size).astype(x.dtype)
        weights = weights.reshape(-1, *[1] * (3 - axis))
        lower = jnp.take(x, lower_indices, axis, mode="clip")
        upper = jnp.take(x, lower_indices + 1, axis, mode="clip")
        x = lower * pixel_size + (upper - lower) * weights
    return x


def resize_bilinear(
    x: Array, size: tuple[int, int], align_corners: bool, half_pixel_centers: bool, target: Target
) -> Array:
    """Resizes int8 `x` to (height, width) `size` by interpolation at positions with 10 fractional bits.

    The result is rounded to nearest: ties away from zero with double rounding, and up with single rounding.
    """
    positions = []
    for input_size, output_size in zip(x.shape[1:3], size, strict=True):
        input_span, output_span = compute_spans(input_size, output_size, align_corners)
        spacing = (_PIXEL_Q10 * input_span + output_span // 2) // output_span
        first_position = spacing // 2 - _PIXEL_Q10 // 2 if half_pixel_centers else 0
        axis_positions = first_position + np.arange(output_size) * spacing
        require(
            axis_positions[-1] < _PIXEL_Q10 * input_size,
            f"from {input_size} to {output_size} pixels the device reads outside the image",
        )
        positions.append(axis_positions)
    interpolated_q20 = interpolate_image(x.astype(np.int32), positions, (_PIXEL_Q10, _PIXEL_Q10))
    biased = interpolated_q20 + 2**19
    tie_correction = (interpolated_q20 < 0) * np.int32(target.rounding == "double")
    return ((biased - tie_correction) >> 20).astype(np.int8)


def resize_bilinear_exactly(x: Array, size: tuple[int, int], align_corners: bool, half_pixel_centers: bool) -> Array:
    """Resizes integer `x` to (height, width) `size` by exact interpolation in int64, ties away from zero."""
    positions, pixel_sizes = [], []
    for input_size, output_size in zip(x.shape[1:3], size, strict=True):
        input_span, output_span = compute_spans(input_size, output_size, align_corners)
        first_position = input_span - output_span if half_pixel_centers else 0
        positions.append(first_position + 2 * input_span * np.arange(output_size))
        pixel_sizes.append(2 * output_span)
    scaled = interpolate_image(x.astype(np.int64), positions, pixel_sizes)
    denominator = pixel_sizes[0] * pixel_sizes[1]
    return (jnp.sign(scaled) * ((jnp.abs(scaled) + denominator // 2) // denominator)).astype(x.dtype)
