"""Sums and means over axes. heliaCORE's kernels and TFLite Micro's reference kernels have the same formula."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels import lowering
from heliajax.kernels.accumulate import INPUT_OFFSET, OUTPUT_OFFSET, Requantizer
from heliajax.quant.argument_checks import MULTIPLIER, SHIFT, device_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import INT32_MAX, saturate
from heliajax.quant.target import DEFAULT_TARGET, Target
from heliajax.quant.tracing import get_array_namespace
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    supports_trainable,
    with_surrogate,
)

type Axes = int | tuple[int, ...]


def normalize_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """Returns `axis` as distinct, sorted, non-negative axes of a tensor of rank `ndim`."""
    axes = axis if isinstance(axis, tuple) else (axis,)
    require(all(-ndim <= index < ndim for index in axes), f"axis is {axis}, but the input has {ndim} axes")
    return tuple(sorted({index % ndim for index in axes}))


def count_reduced_elements(shape: tuple[int, ...], axis: Axes) -> int:
    """Returns the number of elements that a reduction over `axis` combines into one."""
    return math.prod(shape[index] for index in normalize_axes(axis, len(shape)))


def _sum_floats(x: Array, offset: ArrayLike, axis: Axes, keepdims: bool, requantizer: Requantizer) -> jax.Array:
    return requantizer.compute_surrogate(jnp.sum(x, normalize_axes(axis, x.ndim), keepdims=keepdims))


@with_surrogate(_sum_floats)
def compute_sum(x: Array, offset: ArrayLike, axis: Axes, keepdims: bool, requantizer: Requantizer) -> jax.Array:
    """Returns the sum of `x + offset` over `axis`, requantized to unclamped int32. The sum wraps at 32 bits."""
    axes = normalize_axes(axis, x.ndim)
    count = count_reduced_elements(x.shape, axes)
    sums = lowering.reduce_axes(x, axes, lax.add, np.int32)
    if not keepdims:
        sums = sums.squeeze(axes)
    return requantizer(sums + offset * np.int32(count))


def divide_by_count(requantizer: Requantizer, count: int) -> Requantizer:
    """Folds a division by a positive `count` into `requantizer`. Call it with 64-bit types available.

    The multiplier is first shifted left to keep its precision, and the quotient is rounded down. heliaAOT
    shifts it as far as the quotient fits int32, and rounds to nearest, ties up.
    """
    multiplier, shift = as_array(requantizer.multiplier), as_array(requantizer.shift)
    multiplier = multiplier.astype(np.int64)
    max_extra_bits: ArrayLike = count.bit_length() - 1
    rounding_offset = 0
    if requantizer.target.variants.rounds_mean_multiplier:
        rounding_offset = count // 2
        fits_another_bit = ((multiplier << count.bit_length()) + rounding_offset) // count <= INT32_MAX
        max_extra_bits += fits_another_bit.astype(np.int32)
    extra_bits = get_array_namespace(shift).minimum(max_extra_bits, 31 + shift)
    quotient = ((multiplier << extra_bits) + rounding_offset) // count
    return requantizer._replace(multiplier=quotient.astype(np.int32), shift=shift - extra_bits)


def compute_mean(x: Array, offset: ArrayLike, axis: Axes, keepdims: bool, requantizer: Requantizer) -> jax.Array:
    """Returns the mean of `x + offset` over `axis`, requantized to unclamped int32."""
    count = count_reduced_elements(x.shape, axis)
    require(count > 0, f"the mean over axis {axis} of shape {x.shape} has no terms")
    return compute_sum(x, offset, axis, keepdims, divide_by_count(requantizer, count))


@supports_trainable
@device_function(
    input=TRAINABLE_INT8, multiplier=MULTIPLIER, shift=SHIFT, input_offset=INPUT_OFFSET, output_offset=OUTPUT_OFFSET
)
def mean_s8(
    input: Array,
    *,
    axis: int | tuple[int, ...],
    multiplier: ArrayLike,
    shift: ArrayLike,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    keepdims: bool = False,
    target: Target = DEFAULT_TARGET,
) -> jax.Array:
    """Averages int8 `input` over `axis`. `multiplier` and `shift` represent the input scale over the output scale."""
    requantizer = Requantizer(multiplier, shift, output_offset, target)
    return saturate(compute_mean(input, input_offset, axis, keepdims, requantizer), np.int8)
