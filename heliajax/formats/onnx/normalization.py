"""The normalization operators of ONNX as JAX functions."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.formats.onnx.operands import expand_per_channel
from heliajax.quant.array_types import Array


def _standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> jax.Array:
    centered = x - jnp.mean(x, axes, keepdims=True)
    return centered * lax.rsqrt(jnp.mean(centered * centered, axes, keepdims=True) + epsilon)


def _normalize_batch(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array:
    require(not training_mode, "training_mode is 1; call eval() on the model before the export")
    require_choice("spatial", spatial, [1])
    factor = scale / (variance + epsilon) ** 0.5
    return x * expand_per_channel(factor, x) + expand_per_channel(bias - mean * factor, x)


def _normalize_layer(
    x: Array, scale: Array, bias: Array | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> jax.Array:
    y = _standardize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale
    return y if bias is None else y + bias


def _normalize_rms(x: Array, scale: Array, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    mean_square = jnp.mean(x * x, tuple(range(axis % x.ndim, x.ndim)), keepdims=True)
    return x * lax.rsqrt(mean_square + epsilon) * scale


def _normalize_groups(
    x: Array, scale: Array, bias: Array, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> jax.Array:
    """Computes GroupNormalization with the channels last, so that the transposes of adjacent convolutions cancel."""
    channels_last = jnp.moveaxis(x, 1, -1)
    channel_count = x.shape[1]
    groups = channels_last.reshape(len(x), -1, num_groups, channel_count // num_groups)
    y = _standardize(groups, (1, 3), epsilon).reshape(channels_last.shape)
    # The scale and the bias have one element for each group before opset 21, and then one for each channel.
    scale, bias = (value.repeat(channel_count // value.size) for value in (scale, bias))
    return jnp.moveaxis(y * scale + bias, -1, 1)


def _normalize_instance(
    x: Array, scale: Array, bias: Array, epsilon: float = 1e-5, before_reshape: Array | None = None
) -> jax.Array:
    """Computes InstanceNormalization. PyTorch exports a group norm as one, after a reshape that merges each group.

    Args:
        x: `(batch, groups, ...)`.
        scale: `(groups,)`.
        bias: `(groups,)`.
        epsilon: The number that is added to the variance.
        before_reshape: The operand of the reshape that gives `x`, if any. It is normalized in its own shape, which
            needs no transpose.
    """
    group_count = x.shape[1]
    source = x if before_reshape is None else before_reshape
    if source.ndim < 3 or len(source) != len(x) or source.shape[1] % group_count:
        source = x
    return _normalize_groups(source, scale, bias, group_count, epsilon).reshape(x.shape)


def _normalize_length(x: Array, axis: int = -1, p: int = 2) -> Array:
    require_choice("p", p, [2])
    # A vector of zeros stays zero.
    return x * lax.rsqrt(jnp.sum(x * x, axis, keepdims=True) + 1e-24)


OPERATORS: dict[str, Callable[..., Any]] = {
    "BatchNormalization": _normalize_batch,
    "GroupNormalization": _normalize_groups,
    "InstanceNormalization": _normalize_instance,
    "LayerNormalization": _normalize_layer,
    "LpNormalization": _normalize_length,
    "RMSNormalization": _normalize_rms,
}
