"""The training path of a weighted layer: one integer product gives the statistics, the range and the output.

Folding a batch norm rescales each channel, which changes only the sign of symmetric per-channel integers. So the
unfolded weights are quantized and accumulated once, and the fold moves into the output multiplier.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels import lowering
from heliajax.nn.quantizers import compute_min_weight_scale
from heliajax.ops.surrogate import attach_gradient, clamp_and_attach_gradient, clamp_to_activation_range
from heliajax.ops.weighted import WEIGHTED_OPERATORS
from heliajax.quant import Grid, QArray, straight_through
from heliajax.quant.array_types import Array, ArrayLike

type Geometry = tuple[tuple[str, Any], ...]
"""An operator's attributes other than `out` and `activation`, as hashable (name, value) pairs."""

# The largest magnitude of a signed 15-bit residual.
_MAX_RESIDUAL = 2**14 - 1


class BatchStatistics(NamedTuple):
    """The accumulators of a batch, and their real-valued statistics per channel. None has a gradient."""

    accumulators: Array
    low: Array
    high: Array
    mean: Array
    var: Array


class NormParameters(NamedTuple):
    """What the gradient of a batch norm needs, per channel."""

    scale: Array
    bias: Array
    inverse_std: Array


@jax.jit
def compute_statistics(accumulators: Array, scale: ArrayLike = 1.0) -> BatchStatistics:
    """Computes the statistics of `accumulators * scale` for each channel on the last axis."""
    accumulators, scale = lax.stop_gradient((accumulators, scale))
    row_count, channel_count = math.prod(accumulators.shape[:-1]), accumulators.shape[-1]
    # Subtracting the first row lets one pass compute the variance without cancellation from a large mean.
    first_row = accumulators[(0,) * (accumulators.ndim - 1)]
    (origin,) = lowering.hoist_loop_invariants(first_row.astype(np.float32))
    shifted = lowering.map_flattened_rows(lambda x, origin: x.astype(np.float32) - origin, accumulators, origin)
    low = lowering.reduce_per_channel(jnp.asarray, shifted, channels=channel_count, combine=lax.min)
    high = lowering.reduce_per_channel(jnp.asarray, shifted, channels=channel_count, combine=lax.max)
    total = lowering.reduce_per_channel(jnp.asarray, shifted, channels=channel_count, combine=lax.add)
    square_total = lowering.reduce_per_channel(jnp.square, shifted, channels=channel_count, combine=lax.add)
    var = jnp.maximum(square_total / row_count - (total / row_count) ** 2, 0) * scale * scale
    low, high, mean = ((x + origin) * scale for x in (low, high, total / row_count))
    return BatchStatistics(accumulators, low, high, mean, var)


@functools.partial(jax.jit, static_argnames=("op", "geometry"))
def accumulate_batch(op: str, geometry: Geometry, x: QArray, filter: QArray) -> BatchStatistics:
    """Computes the integer accumulators of the operator `op`, and their statistics."""
    bias_bits = 4 * x.bits
    accumulators = WEIGHTED_OPERATORS[op].compute_accumulators(x, filter, bias_bits, **dict(geometry))
    return compute_statistics(accumulators, x.scale * filter.scale)


def scale_filter(filter: QArray, factor: Array, input_grid: Grid, bias: Array) -> QArray:
    """Multiplies each channel's scale by `factor`, but keeps it large enough for `bias`."""
    scale = jnp.maximum(lax.stop_gradient(filter.scale * factor), compute_min_weight_scale(input_grid, bias))
    return replace(filter, grid=replace(filter.grid, scale=scale))


@jax.custom_vjp
def _apply_batch_norm(y: Array, centered: Array, centered_scale: Array, norm: NormParameters) -> Array:
    """Computes the batch norm of `y` from its standardized form, `centered * centered_scale`.

    `y` only receives the gradient, which includes the terms of the batch's mean and variance.
    """
    return lowering.map_flattened_rows(
        lambda x, factor, bias: x.astype(np.float32) * factor + bias,
        centered,
        centered_scale * norm.scale,
        norm.bias,
    )


def _apply_batch_norm_forward(y: Array, *residuals: Any) -> tuple[Array, tuple]:
    return _apply_batch_norm(y, *residuals), residuals


def _apply_batch_norm_backward(residuals: tuple, cotangent: Array) -> tuple:
    centered, centered_scale, norm = residuals
    row_count, channel_count = math.prod(centered.shape[:-1]), centered.shape[-1]
    centered = centered.astype(np.float32)
    factor = norm.scale * norm.inverse_std
    correlation = lowering.reduce_per_channel(jnp.multiply, cotangent, centered, channels=channel_count)
    scale_gradient = correlation * centered_scale
    bias_gradient = lowering.reduce_per_channel(jnp.asarray, cotangent, channels=channel_count)
    variance_term = factor * centered_scale * scale_gradient / row_count
    mean_term = factor * bias_gradient / row_count

    def combine_terms(cotangent: Array, centered: Array, factor: Array, variance: Array, mean: Array) -> Array:
        return cotangent * factor - centered * variance - mean

    y_gradient = lowering.map_flattened_rows(combine_terms, cotangent, centered, factor, variance_term, mean_term)
    # `None` is a zero cotangent: `y_gradient` already accounts for the statistics.
    return y_gradient, None, None, NormParameters._make([scale_gradient, bias_gradient, None])


_apply_batch_norm.defvjp(_apply_batch_norm_forward, _apply_batch_norm_backward)


@jax.jit
def normalize_floats(y: Array, statistics: BatchStatistics, norm: NormParameters) -> Array:
    """Computes the batch norm of the floats `y`, from their `statistics`."""
    centered = lowering.map_flattened_rows(jnp.subtract, statistics.accumulators, statistics.mean)
    return _apply_batch_norm(y, centered, norm.inverse_std, norm)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _rematerialize(function: Callable[..., Array], integers: Array, x: Array, *others: Any) -> Array:
    """Returns `function(integers, x, *others)`, and recomputes it from `integers` in the backward pass.

    `function` must use only the tangent of `x`, not its value. Control dependencies bound the memory: the
    recomputation starts when its cotangent is ready, and ends before the backward pass of `x` starts.
    """
    return function(integers, x, *others)


def _rematerialize_forward(function: Callable[..., Array], *arguments: Any) -> tuple[Array, tuple]:
    return function(*arguments), arguments


def _rematerialize_backward(function: Callable[..., Array], arguments: tuple, cotangent: Array) -> tuple:
    integers, *primals = arguments
    integers = lowering.add_control_dependency(cotangent, integers)
    _, pullback = jax.vjp(functools.partial(function, integers), *primals)
    x_gradient, *other_gradients = pullback(cotangent)
    parameter_gradient = jax.tree.leaves(other_gradients[0])[0]
    return None, lowering.add_control_dependency(parameter_gradient, x_gradient), *other_gradients


_rematerialize.defvjp(_rematerialize_forward, _rematerialize_backward)


def _pack_residual(accumulators: Array, is_unclamped: Array, factor: Array, mean: Array) -> Array:
    """Packs `accumulators * factor - mean` into the upper 15 bits of an int16, and `is_unclamped` into bit 0."""
    centered = jnp.clip(accumulators.astype(np.float32) * factor - mean, -_MAX_RESIDUAL, _MAX_RESIDUAL)
    rounded = lax.round(centered, lax.RoundingMethod.TO_NEAREST_EVEN).astype(np.int32)
    return (2 * rounded + is_unclamped).astype(np.int16)


@functools.partial(jax.jit, static_argnames=("op", "geometry", "activation"))
def compute_output(
    op: str,
    geometry: Geometry,
    activation: str | None,
    statistics: BatchStatistics,
    x: QArray,
    filter: QArray,
    folded_filter: QArray,
    bias: QArray,
    norm: NormParameters | None,
    out: Grid,
) -> QArray:
    """Requantizes the accumulators of `filter` with the scales of `folded_filter`, and attaches the gradient."""
    operator = WEIGHTED_OPERATORS[op]
    unclamped = operator.requantize(statistics.accumulators, x, folded_filter, bias.codes, out, **dict(geometry))

    def compute_surrogate(codes: Array, values: Array, weights: Array, grid: Grid) -> Array:
        return operator.compute_float_product(
            straight_through(grid.dequantize(codes), values), weights, **dict(geometry)
        )

    surrogate = _rematerialize(compute_surrogate, x.codes, x.real, filter.real, x.grid)
    if norm is None:
        return clamp_and_attach_gradient(unclamped, out, activation, surrogate + bias.real, x.target)

    # The backward pass of the norm keeps 16 bits per value: its distance from the mean, and the clamp's mask.
    codes, is_unclamped = clamp_to_activation_range(unclamped, out, activation, x.target)
    max_distance = jnp.maximum(statistics.high - statistics.mean, statistics.mean - statistics.low)
    residual_scale = max_distance / _MAX_RESIDUAL
    inverse_scale = jnp.where(residual_scale > 0, 1 / residual_scale, 0)
    factor = lax.stop_gradient(x.scale * filter.scale) * inverse_scale
    mean = statistics.mean * inverse_scale
    residual = lowering.map_flattened_rows(_pack_residual, statistics.accumulators, is_unclamped, factor, mean)
    surrogate, codes, residual = lowering.materialize_residual(surrogate, codes, residual)

    def compute_values(
        residual: Array, surrogate: Array, norm: NormParameters, codes: Array, centered_scale: Array, out: Grid
    ) -> Array:
        is_unclamped = residual & 1 == 1
        normalized = _apply_batch_norm(surrogate, residual >> 1, centered_scale, norm)
        return attach_gradient(codes, is_unclamped, out, normalized, x.target).real

    values = _rematerialize(compute_values, residual, surrogate, norm, codes, residual_scale * norm.inverse_std, out)
    return QArray(codes, out, values, x.target)
