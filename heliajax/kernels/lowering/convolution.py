"""Convolutions as dots of patches, as XLA's own convolution on the CPU, or as sums of shifted slices."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.kernels.lowering import layout, products
from heliajax.kernels.lowering.layout import LANES, UNROLLED_TAPS
from heliajax.kernels.window import Window
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.tracing import get_array_namespace, is_concrete

# A sum of this many products of an int16 and an int8 value cannot overflow int32.
_MAX_INT16_TERMS = 511
_MAX_TILED_WEIGHTS = 2**17


def _choose_tile_width(filter: Array, window: Window) -> int:
    """Returns how many adjacent output pixels to compute as one, so that the dot has enough columns for the CPU."""
    output_channels, _, _, channels = filter.shape
    if not layout.is_cpu_backend() or (window.dilation[1] > 1 and window.size[1] > 1):
        return 1
    values_per_stride = channels * window.stride[1]
    min_columns = LANES if values_per_stride > 4 else 2 * LANES
    tile_width = 1
    while 2 * tile_width <= window.output[1]:
        has_few_columns = tile_width * output_channels < min_columns
        has_partial_vector = tile_width == 1 and output_channels % 16 == 8 and output_channels < 2 * LANES
        has_many_short_taps = (
            tile_width * values_per_stride < LANES and math.prod(window.size) > UNROLLED_TAPS * tile_width
        )
        if not (has_few_columns or has_partial_vector or has_many_short_taps):
            break
        tile_width *= 2
    return tile_width


def _extract_patches(x: Array, window: Window, row_length: int) -> jax.Array:
    """Concatenates the taps of a padded image, keeping `row_length` values of each row of taps."""
    batch, _, _, channels = x.shape
    if layout.is_cpu_backend() and window.stride[1] == 1 and window.size != (1, 1):
        # Whole rows are copied several times faster than pixels.
        taps = layout.add_barrier([tap[..., 0] for tap in layout.slice_taps(*layout.flatten_rows(x, window))])
    else:
        taps = layout.slice_taps(x, window)
    taps = [tap.reshape(batch * math.prod(window.output), channels) for tap in taps]
    columns = [tap[:, : row_length - index % window.size[1] * channels] for index, tap in enumerate(taps)]
    patches = jnp.concatenate(columns, 1)
    return patches.reshape(batch, *window.output, patches.shape[1])


def _convolve_padded(x: Array, filter: Array, window: Window) -> jax.Array:
    """Convolves a padded image with `filter[O, KH, values per row of taps]`: int8, or float32 with one tap."""
    output_channels, _, row_length = filter.shape
    channels = x.shape[3]
    missing_length = window.size[1] * channels - row_length

    def multiply_patches(x: Array) -> jax.Array:
        return products.dot(_extract_patches(x, window, row_length), filter.reshape(output_channels, -1))

    def convolve_natively(x: jax.Array) -> jax.Array:
        full_filter = get_array_namespace(filter).pad(filter, ((0, 0), (0, 0), (0, missing_length)))
        kernel = layout.materialize_transpose(full_filter.reshape(output_channels, -1))
        return lax.conv_general_dilated(
            x,
            jnp.asarray(kernel.reshape(*window.size, channels, output_channels)),
            window.stride,
            "VALID",
            rhs_dilation=window.dilation,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            preferred_element_type=np.int32,
        )

    # XLA's CPU convolution is fast only with many channels, and cuDNN has none from int8 to int32.
    tap_count = math.prod(window.size)
    if tap_count > UNROLLED_TAPS:
        prefers_native = channels >= LANES
    else:
        prefers_native = tap_count > 1 and not missing_length and channels >= 2 * LANES and is_concrete(filter)
    if prefers_native and x.dtype == np.int8 and layout.is_cpu_backend():
        return lax.platform_dependent(x, cpu=convolve_natively, default=multiply_patches)
    return multiply_patches(x)


def _tile_outputs(
    x: Array, filter: Array, window: Window, fill: ArrayLike, tile_width: int
) -> tuple[Array, Array, Window]:
    """Returns the padded image, banded filter and window that compute `tile_width` output pixels as one.

    The output pixels of a tile become channels of a filter whose extra taps are zeros, and the input pixels between
    two tiles become channels of the image. The filter is `[O, KH, values per row of taps]`.
    """
    xp = get_array_namespace(filter)
    batch, _, _, channels = x.shape
    row_stride, column_stride = window.stride
    values_per_stride = column_stride * channels
    shifted_filters = [
        xp.pad(filter, ((0, 0), (0, 0), (index * values_per_stride, (tile_width - 1 - index) * values_per_stride)))
        for index in range(tile_width)
    ]
    banded_filter = xp.concatenate(shifted_filters)

    tile_stride = tile_width * column_stride
    tap_columns = math.ceil(banded_filter.shape[2] / (tile_stride * channels))
    tiled_window = Window(
        size=(window.size[0], tap_columns),
        stride=(row_stride, 1),
        dilation=(window.dilation[0], 1),
        padding=window.padding,
        output=(window.output[0], math.ceil(window.output[1] / tile_width)),
    )
    pixel_window = tiled_window._replace(
        size=(window.size[0], tap_columns * tile_stride), stride=(row_stride, tile_stride)
    )
    x = layout.pad_image(x, pixel_window, fill)
    x = x.reshape(batch, x.shape[1], x.shape[2] // tile_stride, tile_stride * channels)
    return x, banded_filter, tiled_window


def convolve_dense(x: Array, filter: Array, window: Window, fill: ArrayLike = 0, use_int64: bool = False) -> jax.Array:
    """Returns the sums of `x * filter` for `filter[O, KH, KW, C]`, of floats or of the byte planes of integers."""
    output_channels, filter_height, filter_width, channels = filter.shape
    height, width = window.output
    tile_width = _choose_tile_width(filter, window)
    filter = filter.reshape(output_channels, filter_height, filter_width * channels)
    has_contiguous_taps = filter_width >= window.stride[1] and window.dilation[1] == 1
    if tile_width > 1 or (has_contiguous_taps and channels < 2 * LANES and layout.is_cpu_backend()):
        x, filter, window = _tile_outputs(x, filter, window, fill, tile_width)
    else:
        x = layout.pad_image(x, window, fill)

    multiply = functools.partial(_convolve_padded, window=window)
    is_float = x.dtype.kind == "f"
    sums = multiply(x, filter) if is_float else products.multiply_byte_planes(multiply, x, filter, use_int64)
    rows = sums.reshape(len(x), height, math.prod(sums.shape[2:]))
    return rows[..., : width * output_channels].reshape(len(x), height, width, output_channels)


def expand_grouped_filter(filter: Array, channels: int) -> Array:
    """Expands a grouped filter to all `channels`, with zeros between the groups."""
    output_channels, _, _, group_channels = filter.shape
    group_count = channels // group_channels
    output_groups = np.arange(output_channels) // (output_channels // group_count)
    input_groups = np.arange(channels) // group_channels
    is_connected = output_groups[:, None, None, None] == input_groups
    return get_array_namespace(filter).tile(filter, group_count) * is_connected.astype(filter.dtype)


def convolve(x: Array, filter: Array, offset: Array | int, window: Window, *, use_int64: bool = False) -> jax.Array:
    """Returns the sums of `(x + offset) * filter` for NHWC `x` and `filter[O, KH, KW, C / groups]`.

    Padding contributes nothing.
    """
    channels = x.shape[3]
    group_count = channels // filter.shape[3]
    if group_count > 1 and filter.shape[3] == 1:
        return convolve_depthwise(x, filter.transpose(3, 1, 2, 0), offset, window, use_int64=use_int64)
    if group_count > 1 and channels > 4 * LANES:
        filters = get_array_namespace(filter).split(filter, group_count)
        groups = zip(jnp.split(x, group_count, axis=3), filters, strict=True)
        return jnp.concatenate(
            [convolve(image, part, offset, window, use_int64=use_int64) for image, part in groups], axis=3
        )
    if group_count > 1:
        filter = expand_grouped_filter(filter, channels)
    if use_int64 and math.prod(filter.shape[1:]) > products.MAX_INT32_TERMS:
        patches = jnp.concatenate(layout.slice_taps(layout.pad_image(x, window, -offset), window), axis=3)
        return products.matmul(patches, filter.reshape(len(filter), -1), offset, use_int64=True)
    sums = layout.apply_along_width(
        functools.partial(convolve_dense, fill=-offset, use_int64=use_int64), x, filter, window
    )
    correction = products.compute_plane_offset(x, offset, use_int64) * products.sum_weights(
        filter, (1, 2, 3), use_int64
    )
    return layout.map_flattened_rows(jnp.add, sums, correction)


def _sum_weighted_taps(x: Array, weights: Array, window: Window) -> jax.Array:
    """Sums each tap of a padded image times its row of `weights`, in the type of `weights`."""
    (weights,) = layout.hoist_loop_invariants(weights)
    if len(weights) <= UNROLLED_TAPS:
        terms = [tap.astype(weights.dtype) * weights[index] for index, tap in enumerate(layout.slice_taps(x, window))]
        return sum(terms[1:], terms[0])

    batch, _, _, channels = x.shape
    row_stride, column_stride = window.stride
    region_shape = (batch, *layout.get_tap_span(window), channels)

    def add_tap(sums: jax.Array, tap: tuple[Array, Array]) -> tuple[jax.Array, None]:
        (row, column), weight = tap
        region = lax.dynamic_slice(x, (row * 0, row, column, row * 0), region_shape, allow_negative_indices=False)
        return sums + region[:, ::row_stride, ::column_stride].astype(weights.dtype) * weight, None

    starts = (np.array(list(np.ndindex(window.size))) * window.dilation).astype(np.int32)
    zeros = jnp.zeros((batch, *window.output, channels), weights.dtype)
    return lax.scan(add_tap, zeros, (starts, weights), unroll=8)[0]


def convolve_per_channel(x: Array, filter: Array, window: Window, fill: ArrayLike = 0) -> jax.Array:
    """Returns the sums of `x * filter[1, KH, KW, C]` per channel, in the filter's type.

    A sum of shifted slices fuses into one loop. XLA's grouped convolution is a hundred times slower on the CPU.
    """
    channels = filter.shape[3]
    height, width = window.output
    weights = filter.reshape(-1, channels)
    if x.shape[3] != channels:
        x = jnp.repeat(x, channels // x.shape[3], axis=3)
    x = layout.pad_image(x, window, fill)
    if not layout.has_unaligned_channels(x):
        return _sum_weighted_taps(x, weights, window)
    if window.stride[1] > 1 or weights.size * width > _MAX_TILED_WEIGHTS:
        # Behind the barrier, the consumer can still loop over whole rows.
        return layout.add_barrier(_sum_weighted_taps(x, weights, window))
    rows, row_window = layout.flatten_rows(x, window)
    row_weights = get_array_namespace(weights).tile(weights, width)[..., None]
    return _sum_weighted_taps(rows, row_weights, row_window).reshape(len(x), height, width, channels)


def convolve_depthwise(
    x: Array, filter: Array, offset: Array | int, window: Window, *, use_int64: bool = False
) -> jax.Array:
    """Returns the sums of `(x + offset) * filter` per channel, for NHWC `x` and `filter[1, KH, KW, C * multiplier]`."""
    if x.shape[3] == 1:
        return convolve(x, filter.transpose(3, 1, 2, 0), offset, window, use_int64=use_int64)
    may_overflow_int32 = use_int64 and math.prod(window.size) > _MAX_INT16_TERMS
    weights = filter.astype(products.get_accumulator_dtype(may_overflow_int32))
    sums = layout.apply_along_width(functools.partial(convolve_per_channel, fill=-offset), x, weights, window)
    sums = sums.astype(products.get_accumulator_dtype(use_int64))
    sums = layout.map_flattened_rows(jnp.add, sums, offset * products.sum_weights(filter, (0, 1, 2), use_int64))
    # Training reads the accumulators several times, and XLA would sum the taps again for each consumer.
    return sums if is_concrete(filter) else layout.add_barrier(sums)
