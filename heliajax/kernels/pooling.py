"""Average and maximum pooling of quantized NHWC images. `Window.of` describes the geometry."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels import lowering
from heliajax.kernels.accumulate import ACTIVATION_RANGE_S8, ACTIVATION_RANGE_S16, clamp_activation
from heliajax.kernels.window import Pair, Window
from heliajax.quant.argument_checks import device_function
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.trainable import (
    TRAINABLE_INT8,
    TRAINABLE_INT16,
    supports_trainable,
    with_surrogate,
)


def count_window_elements(image_shape: tuple[int, ...], window: Window) -> np.ndarray:
    """Counts the elements of each window that lie inside the image, as int32 `[OH, OW, 1]`."""
    counts_per_axis = []
    for size, stride, _, padding, output_size, input_size in zip(*window, image_shape[1:3], strict=True):
        starts = np.arange(output_size) * stride - padding
        counts = np.minimum(starts + size, input_size) - np.maximum(starts, 0)
        require(counts.min() > 0, "a pooling window lies wholly outside the image")
        counts_per_axis.append(counts)
    return np.outer(*counts_per_axis).astype(np.int32)[..., None]


def sum_windows(x: Array, window: Window) -> jax.Array:
    """Returns the sum of each window: int32 for integer `x`, otherwise float."""
    if x.dtype.kind == "f":
        return lowering.pool_floats(x, window, lax.add)
    return lowering.reduce_windows(x, window, lax.add, 0, np.int32)


def compute_window_means_float(x: Array, window: Window) -> jax.Array:
    """Computes the float surrogate of `compute_window_means`."""
    return sum_windows(x, window) / count_window_elements(x.shape, window).astype(np.float32)


@with_surrogate(compute_window_means_float)
def compute_window_means(x: Array, window: Window) -> jax.Array:
    """Returns the int32 mean of each window's elements inside the image, rounded to nearest, ties away from zero."""
    sums = sum_windows(x, window)
    counts = count_window_elements(x.shape, window)
    bound = (np.iinfo(x.dtype).max + 2) * int(counts.max())
    return jnp.sign(sums) * lowering.divide_by_counts(jnp.abs(sums) + counts // 2, counts, bound)


def _compute_window_maxima_float(x: Array, window: Window) -> jax.Array:
    return lowering.pool_floats(x, window, lax.max)


@with_surrogate(_compute_window_maxima_float)
def compute_window_maxima(x: Array, window: Window) -> jax.Array:
    """Returns the largest element of each window of integer or float `x`. Tied elements share the gradient."""
    if x.dtype.kind == "f":
        return _compute_window_maxima_float(x, window)
    return lowering.reduce_windows(x, window, lax.max, np.iinfo(x.dtype).min, x.dtype)


@supports_trainable
@device_function(input=TRAINABLE_INT8, **ACTIVATION_RANGE_S8)
def avgpool_s8(
    input: Array,
    *,
    filter_shape: Pair,
    stride: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
) -> jax.Array:
    """Averages each window of int8 `input[N, H, W, C]`. Padding is not counted, and ties go away from zero."""
    window = Window.of(input.shape, filter_shape, stride, (1, 1), padding, output_shape)
    return clamp_activation(compute_window_means(input, window), activation_min, activation_max, np.int8)


@supports_trainable
@device_function(input=TRAINABLE_INT8, **ACTIVATION_RANGE_S8)
def max_pool_s8(
    input: Array,
    *,
    filter_shape: Pair,
    stride: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    activation_min: ArrayLike = -128,
    activation_max: ArrayLike = 127,
) -> jax.Array:
    """Returns the maximum of each window of int8 `input[N, H, W, C]`."""
    window = Window.of(input.shape, filter_shape, stride, (1, 1), padding, output_shape)
    return clamp_activation(compute_window_maxima(input, window), activation_min, activation_max, np.int8)


@supports_trainable
@device_function(input=TRAINABLE_INT16, **ACTIVATION_RANGE_S16)
def avgpool_s16(
    input: Array,
    *,
    filter_shape: Pair,
    stride: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
) -> jax.Array:
    """Averages each window of int16 `input[N, H, W, C]`. Padding is not counted, and ties go away from zero."""
    window = Window.of(input.shape, filter_shape, stride, (1, 1), padding, output_shape)
    return clamp_activation(compute_window_means(input, window), activation_min, activation_max, np.int16)


@supports_trainable
@device_function(input=TRAINABLE_INT16, **ACTIVATION_RANGE_S16)
def max_pool_s16(
    input: Array,
    *,
    filter_shape: Pair,
    stride: Pair = (1, 1),
    padding: Pair | str = (0, 0),
    output_shape: tuple[int, ...] | None = None,
    activation_min: ArrayLike = -32768,
    activation_max: ArrayLike = 32767,
) -> jax.Array:
    """Returns the maximum of each window of int16 `input[N, H, W, C]`."""
    window = Window.of(input.shape, filter_shape, stride, (1, 1), padding, output_shape)
    return clamp_activation(compute_window_maxima(input, window), activation_min, activation_max, np.int16)
