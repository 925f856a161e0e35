"""Chooses the 4-bit weights of one layer that give the least error in the layer's output.

The method is that of GPTQ (Frantar et al., 2022), with a least-squares refit before it, coordinate descent after
it, and a search for the scale around both. Weights have the shape `(groups, features, outputs)`, in which an output
reads only the features of its group.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from heliajax.graph import Node
from heliajax.kernels.window import Window
from heliajax.nn.importing.simulation import compute_mean_shrinkage
from heliajax.ops.weighted import WEIGHTED_OPERATORS

MAX_FEATURE_COUNT = 4096
"""The most inputs per output that the solver takes. Time grows with the cube of this number."""

_MAX_CODE = 7
# The candidate scales, in units of the largest weight over 7.
_SCALE_FACTORS = np.linspace(0.5, 1.15, 27, dtype=np.float32)
_DESCENT_SWEEP_COUNT = 3
_BLOCK_SIZE = 32
_MAX_ARRAY_VALUES = 2**24
# What is added to the covariance's diagonal, in units of its mean: a constant, and a multiple of features per row.
_BASE_DAMPING = 1e-3
_DAMPING_PER_FEATURE = 0.1
# Up to this many inputs per output, a covariance for each output channel is affordable.
_MAX_SEPARATE_FEATURE_COUNT = 32


class LayerCall(NamedTuple):
    """One call of a weighted layer on the calibration samples.

    Attributes:
        node: The layer.
        inputs: The layer's input, with a leading sample axis.
        residuals: The expected output minus the output of the float filter for `inputs`, before the activation.
        importance: A positive factor on the squared error of each element of `residuals`.
    """

    node: Node
    inputs: np.ndarray
    residuals: np.ndarray
    importance: np.ndarray


def _extract_patches(node: Node, inputs: np.ndarray, filter_shape: tuple[int, ...]) -> np.ndarray:
    """Returns the inputs of each output position as `(groups, rows, features)`."""
    if node.op == "fully_connected":
        return inputs.reshape(1, -1, filter_shape[1])
    images = inputs.reshape(-1, *inputs.shape[-3:])
    geometry = {name: node.attributes[name] for name in ("stride", "dilation", "padding") if name in node.attributes}
    window = Window.of(images.shape, filter_shape[1:3], **geometry)
    paddings = np.maximum(window.get_paddings(images.shape), 0)
    padded = np.pad(images, [(0, 0), *paddings, (0, 0)])
    y, x = np.indices(window.output).reshape(2, -1, 1)
    tap_y, tap_x = np.indices(window.size).reshape(2, 1, -1)
    input_y = y * window.stride[0] + tap_y * window.dilation[0]
    input_x = x * window.stride[1] + tap_x * window.dilation[1]
    group_size = filter_shape[3] if node.op == "conv_2d" else 1
    group_count = images.shape[3] // group_size
    patches = padded[:, input_y, input_x].reshape(-1, tap_y.size, group_count, group_size)
    return np.moveaxis(patches, 2, 0).reshape(group_count, -1, tap_y.size * group_size)


def _make_rows(values: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """Centers `values` of shape `(groups, rows, size)` and applies the `importance` of each row to their squares."""
    mean = (importance.mT @ values) / importance.sum(1, keepdims=True)
    # The bias correction removes this part of the mean error.
    return (values - compute_mean_shrinkage(values.shape[1]) * mean) * np.sqrt(importance)


def _measure_covariances(
    calls: Sequence[LayerCall], filter_shape: tuple[int, ...], separate_outputs: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the damped covariance of the input patches, and their covariance with the residuals.

    With `separate_outputs`, each output channel is a group, whose rows count by their importance for that channel.
    """
    all_patches, all_residuals = [], []
    for call in calls:
        channel_count = call.residuals.shape[-1]
        first_patches = _extract_patches(call.node, call.inputs[:1], filter_shape)
        group_count = channel_count if separate_outputs else len(first_patches)
        stride = math.ceil(len(calls) * len(call.inputs) * group_count * first_patches[0].size / _MAX_ARRAY_VALUES)
        patches = _extract_patches(call.node, call.inputs[::stride], filter_shape)
        patches = np.repeat(patches, group_count // len(patches), 0)
        residuals = call.residuals[::stride].reshape(patches.shape[1], group_count, -1).swapaxes(0, 1)
        importance = np.ones((1, patches.shape[1], 1))
        if separate_outputs:
            importance = call.importance[::stride].reshape(-1, channel_count).T[..., None].astype(np.float64, "C")
        all_patches.append(_make_rows(patches, importance))
        all_residuals.append(_make_rows(residuals, importance))
    patches = np.concatenate(all_patches, 1)
    covariance = patches.mT @ patches
    _, row_count, feature_count = patches.shape
    mean_variance = covariance.diagonal(0, 1, 2).mean(1)
    damping = mean_variance * (_BASE_DAMPING + _DAMPING_PER_FEATURE * feature_count / row_count)
    # The inputs of a group may all be 0. The identity then gives rounding to nearest.
    damping = np.where(damping > 0, damping, 1)
    return covariance + damping[:, None, None] * np.eye(feature_count), patches.mT @ np.concatenate(all_residuals, 1)


def _compute_feedback(matrix: np.ndarray) -> np.ndarray:
    """Divides each row by its diagonal element, and sets that element to 0."""
    normalized = matrix / matrix.diagonal(0, 1, 2)[..., None]
    return (normalized - np.eye(matrix.shape[1])).astype(np.float32)


def _round_with_feedback(weights: np.ndarray, codes: np.ndarray, feedback: np.ndarray) -> None:
    """Sets each feature's `codes` in turn to the rounded sum of its weights and `feedback @ (weights - codes)`."""
    errors = weights - codes
    for start in range(0, weights.shape[1], _BLOCK_SIZE):
        block = slice(start, start + _BLOCK_SIZE)
        targets = weights[:, block] + feedback[:, block] @ errors
        previous_codes = codes[:, block].copy()
        changes = np.zeros_like(targets)
        for offset in range(targets.shape[1]):
            feature = start + offset
            correction = feedback[:, feature, None, start:feature] @ changes[:, :offset]
            codes[:, feature] = np.rint(targets[:, offset] + correction[:, 0]).clip(-_MAX_CODE, _MAX_CODE)
            changes[:, offset] = previous_codes[:, offset] - codes[:, feature]
        errors[:, block] += changes


def _search_codes(weights: np.ndarray, covariance: np.ndarray, per_channel: bool) -> np.ndarray:
    """Returns the dequantized 4-bit weights with the least output error among the candidate scales."""
    group_count, feature_count, output_count = weights.shape
    # With covariance = R.T @ R for a lower triangular R, a feature's error term depends only on earlier features.
    triangular = np.linalg.cholesky(covariance[:, ::-1, ::-1])[:, ::-1, ::-1].mT
    feedbacks = [_compute_feedback(triangular), *[_compute_feedback(covariance)] * _DESCENT_SWEEP_COUNT]
    relative_covariance = (covariance / covariance.max((1, 2) if per_channel else None, keepdims=True)).astype(
        np.float32
    )
    scale_axes = (1,) if per_channel else (0, 1, 3)

    # The axes are (group, feature, candidate, output).
    weights = weights[:, :, None]
    base_scale = np.abs(weights).max(scale_axes, keepdims=True).clip(min=1e-30) / _MAX_CODE
    unit_weights = (weights / base_scale).astype(np.float32)
    best_weights = unit_weights
    best_loss = np.full(base_scale.shape, np.inf)
    chunk_count = min(math.ceil(weights.size * len(_SCALE_FACTORS) / _MAX_ARRAY_VALUES), len(_SCALE_FACTORS))
    for factors in np.array_split(_SCALE_FACTORS[:, None], chunk_count):
        shape = (group_count, feature_count, len(factors), output_count)
        scaled = (unit_weights / factors).reshape(group_count, feature_count, -1)
        codes = np.zeros_like(scaled)
        for feedback in feedbacks:
            _round_with_feedback(scaled, codes, feedback)
        errors = scaled - codes
        losses = (errors * (relative_covariance @ errors)).reshape(shape).sum(scale_axes, keepdims=True) * factors**2
        codes = codes.reshape(shape)
        # `quantize_weights` recovers the scale from the dequantized weights only if they reach the largest code.
        losses[np.abs(codes).max(scale_axes, keepdims=True) < _MAX_CODE] = np.inf
        chunk_loss = losses.min(2, keepdims=True)
        chunk_weights = np.take_along_axis(codes * factors, losses.argmin(2, keepdims=True), 2)
        best_weights = np.where(chunk_loss < best_loss, chunk_weights, best_weights)
        best_loss = np.minimum(chunk_loss, best_loss)
    return (best_weights * base_scale)[:, :, 0]


def solve_filter(filter: np.ndarray, calls: Sequence[LayerCall], per_channel: bool) -> np.ndarray:
    """Returns float weights in the shape of `filter` that 4 bits hold exactly.

    Args:
        filter: The float filter in the device's layout. It is returned unchanged if an output has more than
            `MAX_FEATURE_COUNT` inputs.
        calls: Each call of a layer with this filter.
        per_channel: Whether each output channel has its own scale.
    """
    channel_axis = WEIGHTED_OPERATORS[calls[0].node.op].channel_axis
    channels_first = np.moveaxis(filter, channel_axis, 0)
    feature_count = channels_first[0].size
    if feature_count > MAX_FEATURE_COUNT:
        return filter
    has_importance = any(call.importance.min() < 1 for call in calls)
    separate_outputs = has_importance and feature_count <= _MAX_SEPARATE_FEATURE_COUNT
    covariance, cross_covariance = _measure_covariances(calls, filter.shape, separate_outputs)
    weights = channels_first.reshape(len(covariance), -1, feature_count).mT
    # The refit absorbs the part of the earlier layers' error that is linear in this layer's input.
    weights = weights + np.linalg.solve(covariance, cross_covariance)

    # Features with a large variance go first, while many others remain to compensate for their error.
    order = np.argsort(-covariance.diagonal(0, 1, 2), 1, stable=True)
    groups = np.arange(len(covariance))[:, None]
    sorted_covariance = covariance[groups[..., None], order[..., None], order[:, None]]
    weights[groups, order] = _search_codes(weights[groups, order], sorted_covariance, per_channel)
    return np.moveaxis(weights.mT.reshape(channels_first.shape), 0, channel_axis).astype(np.float32)
