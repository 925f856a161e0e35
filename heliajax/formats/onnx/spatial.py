"""The convolution, pooling and resize operators of ONNX as JAX functions of `(batch, channels, *spatial)` arrays."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.formats.onnx.operands import expand_per_channel, read_constant, read_integers
from heliajax.quant import jax_internals
from heliajax.quant.array_types import Array

type _Lengths = Sequence[int] | None

_AUTO_PAD_MODES = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class _Window(NamedTuple):
    """The strides, dilations and dilated size of a filter, each with one element for each spatial axis."""

    strides: np.ndarray
    dilations: np.ndarray
    extent: np.ndarray


def _make_window(size: Sequence[int], strides: _Lengths, dilations: _Lengths) -> _Window:
    ones = [1] * len(size)
    return _Window(
        np.array(strides or ones), np.array(dilations or ones), np.subtract(size, 1) * (dilations or ones) + 1
    )


def _resolve_paddings(pads: _Lengths, auto_pad: str, same_total: np.ndarray) -> np.ndarray:
    """Returns `(before, after)` for each spatial axis. `same_total` is their sum in the SAME modes."""
    require_choice("auto_pad", auto_pad, _AUTO_PAD_MODES)
    if auto_pad in ("NOTSET", "VALID"):
        return np.reshape(pads or [0] * 2 * len(same_total), (2, -1)).T
    smaller = same_total // 2
    paddings = np.stack([smaller, same_total - smaller], axis=1)
    return paddings if auto_pad == "SAME_UPPER" else paddings[:, ::-1]


def _compute_same_total(x: Array, window: _Window) -> np.ndarray:
    input_size = np.array(x.shape[2:])
    return np.maximum((input_size - 1) // window.strides * window.strides + window.extent - input_size, 0)


def _add_bias(y: jax.Array, bias: Array | None) -> jax.Array:
    return y if bias is None else y + expand_per_channel(bias, y)


def _convolve(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    auto_pad: str = "NOTSET",
    dilations: _Lengths = None,
    group: int = 1,
    kernel_shape: _Lengths = None,
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> jax.Array:
    window = _make_window(weights.shape[2:], strides, dilations)
    paddings = _resolve_paddings(pads, auto_pad, _compute_same_total(x, window))
    y = lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.asarray(weights),
        window.strides.tolist(),
        paddings.tolist(),
        rhs_dilation=window.dilations.tolist(),
        feature_group_count=group,
    )
    return _add_bias(y, bias)


def _convolve_transposed(
    x: Array,
    weights: Array,
    bias: Array | None = None,
    auto_pad: str = "NOTSET",
    dilations: _Lengths = None,
    group: int = 1,
    kernel_shape: _Lengths = None,
    output_padding: _Lengths = None,
    output_shape: _Lengths = None,
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> jax.Array:
    require(output_shape is None, "the attribute output_shape is not supported; use pads and output_padding")
    weights = read_constant("W", weights)
    window = _make_window(weights.shape[2:], strides, dilations)
    extra = np.array(output_padding or 0)
    paddings = window.extent[:, None] - 1 - _resolve_paddings(pads, auto_pad, window.extent + extra - window.strides)
    paddings[:, 1] += extra
    # The device has no grouped transpose convolution, so the groups become the diagonal blocks of one filter.
    grouped = weights.reshape(group, -1, *weights.shape[1:])
    dense = np.einsum("gio...,gh->hogi...", grouped, np.eye(group, dtype=np.float32))
    dense = dense.reshape(-1, len(weights), *weights.shape[2:])
    y = lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.asarray(np.flip(dense, tuple(range(2, x.ndim)))),
        [1] * (x.ndim - 2),
        paddings.tolist(),
        lhs_dilation=window.strides.tolist(),
        rhs_dilation=window.dilations.tolist(),
    )
    return _add_bias(y, bias)


def _pool(
    is_average: bool,
    x: Array,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: _Lengths = None,
    pads: _Lengths = None,
    storage_order: int = 0,
    strides: _Lengths = None,
) -> jax.Array:
    window = _make_window(kernel_shape, strides, dilations)
    paddings = _resolve_paddings(pads, auto_pad, _compute_same_total(x, window))
    input_size = np.array(x.shape[2:])
    last_start = input_size + paddings.sum(axis=1) - window.extent
    # `ceil_mode` adds a partial window, unless that would start in the padding after the input.
    overhang = -last_start % window.strides * ceil_mode
    overhang[last_start + overhang >= input_size + paddings[:, 0]] = 0
    reduce_windows = functools.partial(
        lax.reduce_window,
        window_dimensions=(1, *kernel_shape, 1),
        window_strides=(1, *window.strides.tolist(), 1),
        padding=[(0, 0), *zip(paddings[:, 0].tolist(), (paddings[:, 1] + overhang).tolist(), strict=True), (0, 0)],
        window_dilation=(1, *window.dilations.tolist(), 1),
    )
    image = jnp.moveaxis(x, 1, -1)
    if not is_average:
        return jnp.moveaxis(reduce_windows(image, -np.inf, lax.max), -1, 1)

    counts = np.ones((), np.float32)
    for axis, length in enumerate(input_size):
        is_counted = np.pad(np.ones(length, np.float32), paddings[axis], constant_values=count_include_pad)
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(is_counted, (0, overhang[axis])), window.extent[axis])
        counts = np.multiply.outer(counts, windows[:: window.strides[axis], :: window.dilations[axis]].sum(axis=1))
    return jnp.moveaxis(reduce_windows(image, 0.0, lax.add) / counts[..., None], -1, 1)


def _compute_source_coordinates(mode: str, input_length: int, output_length: int, scale: float) -> np.ndarray:
    """Returns the position in the input of each element of a resized axis."""
    positions = np.arange(output_length)
    half_pixel = (positions + 0.5) / scale - 0.5
    coordinates_by_mode = {
        "half_pixel": half_pixel,
        "pytorch_half_pixel": half_pixel * (output_length > 1),
        "align_corners": positions * (input_length - 1) / max(output_length - 1, 1),
        "asymmetric": positions / scale,
    }
    require_choice("coordinate_transformation_mode", mode, coordinates_by_mode)
    # A scale is a rounded quotient, and a coordinate must not fall just below an integer because of it.
    return np.clip(coordinates_by_mode[mode].round(9), 0, input_length - 1)


_ROUNDING_FUNCTIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | Sequence[float] | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: _Lengths = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> jax.Array:
    require_choice("mode", mode, ["nearest", "linear"])
    require_choice("antialias", antialias, [0])
    require_choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, ["stretch"])
    require_choice("nearest_mode", nearest_mode, _ROUNDING_FUNCTIONS)
    resized_axes = list(axes or range(x.ndim))
    shape, factors = np.array(x.shape), np.ones(x.ndim)
    if lengths := read_integers("sizes", sizes):
        factors[resized_axes] = lengths / shape[resized_axes]
        shape[resized_axes] = lengths
    else:
        factors[resized_axes] = read_constant("scales", () if scales is None else scales)
        shape = np.floor(shape * factors).astype(int)
    require((factors[:2] == 1).all(), f"the scales are {factors.tolist()}; only the spatial axes can be resized")

    def interpolate(image: jax.Array) -> jax.Array:
        for axis in range(1, image.ndim - 1):
            geometry = image.shape[axis], shape[axis + 1], factors[axis + 1]
            coordinates = _compute_source_coordinates(coordinate_transformation_mode, *geometry)
            if mode == "nearest":
                coordinates = _ROUNDING_FUNCTIONS[nearest_mode](coordinates)
            below, above = (image.take(limit(coordinates).astype(int), axis) for limit in (np.floor, np.ceil))
            fractions = (coordinates % 1).astype(np.float32).reshape(-1, *(1,) * (image.ndim - 1 - axis))
            image = below + fractions * (above - below)
        return image

    # The jaxpr frontend replaces a call of this name by the device's resize operator that gives the same values.
    interpolate.__name__ = jax_internals.RESIZE_FUNCTION_NAME
    return jnp.moveaxis(jax.jit(interpolate)(jnp.moveaxis(x, 1, -1)), -1, 1)


def upsample(x: Array, scales: Array | Sequence[float], mode: str = "nearest") -> jax.Array:
    """Computes Upsample, which is also the Resize of opset 10."""
    return _resize(x, scales=scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


OPERATORS: dict[str, Callable[..., Any]] = {
    "AveragePool": functools.partial(_pool, True),
    "Conv": _convolve,
    "ConvTranspose": _convolve_transposed,
    "MaxPool": functools.partial(_pool, False),
    "Resize": _resize,
    "Upsample": upsample,
}
