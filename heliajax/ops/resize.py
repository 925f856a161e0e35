"""Resizing of NHWC images."""

from typing import overload

import numpy as np

from heliajax.errors import require
from heliajax.kernels import resize
from heliajax.ops.checks import require_types
from heliajax.ops.decorators import data_movement_operator, same_scale_operator
from heliajax.ops.registry import INT8, get_bit_widths
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array

type Size = tuple[int, int]


def _check_arguments(x: Array, size: Size) -> None:
    require(x.ndim == 4, f"the input has shape {x.shape}; it must be (batch, height, width, channels)")
    require(np.shape(size) == (2,) and min(size) > 0, f"size is {size}; it must be a positive (height, width)")


@overload
def resize_nearest_neighbor(
    x: QArray, *, size: Size, align_corners: bool = False, half_pixel_centers: bool = False, out: Grid | None = None
) -> QArray: ...
@overload
def resize_nearest_neighbor(
    x: Array, *, size: Size, align_corners: bool = False, half_pixel_centers: bool = False, out: Grid | None = None
) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "float32"), access_pattern="other", max_rank=4, is_float_importable=True
)
def resize_nearest_neighbor(
    x: Array, *, size: Size, align_corners: bool = False, half_pixel_centers: bool = False, out: Grid | None = None
) -> Array:
    """Resizes images by copying the nearest pixel.

    Args:
        x: int8 or int16 `QArray`, or float32 array, `[N, H, W, C]`.
        size: The output's `(height, width)`.
        align_corners: Whether the centers of the corner pixels of input and output coincide.
        half_pixel_centers: Whether pixel centers lie at half-integer positions, as in `jax.image.resize`.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[N, *size, C]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    _check_arguments(x, size)
    return resize.resize_nearest(x, size, align_corners, half_pixel_centers)


def _interpolate_floats(x: Array, size: Size, align_corners: bool, half_pixel_centers: bool) -> Array:
    center_offset = 0.5 if half_pixel_centers else 0.0
    source_positions = []
    for input_length, output_length in zip(x.shape[1:3], size, strict=True):
        input_span, output_span = resize.compute_spans(input_length, output_length, align_corners)
        centers = np.arange(output_length) + center_offset
        source_positions.append(centers * input_span / output_span - center_offset)
    return resize.interpolate_image(x, source_positions, (1, 1))


@same_scale_operator(_interpolate_floats, dtypes=INT8, access_pattern="other", max_rank=4, is_float_importable=True)
def resize_bilinear(
    x: QArray, *, size: Size, align_corners: bool = False, half_pixel_centers: bool = False, out: Grid | None = None
) -> Array:
    """Resizes images by bilinear interpolation.

    Positions have 10 fractional bits, except on heliaAOT, where they are exact.

    Args:
        x: int8 `QArray` `[N, H, W, C]`. heliaAOT also takes int16.
        size: The output's `(height, width)`.
        align_corners: Whether the centers of the corner pixels of input and output coincide.
        half_pixel_centers: Whether pixel centers lie at half-integer positions, as in `jax.image.resize`.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A `QArray` `[N, *size, C]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `size` is not positive, or both `align_corners` and `half_pixel_centers` are set.
    """
    require_types(get_bit_widths("resize_bilinear", x), input=x)
    _check_arguments(x.codes, size)
    are_both_set = align_corners and half_pixel_centers
    require(not are_both_set, "align_corners and half_pixel_centers are both set; choose one")
    if x.target.variants.resizes_exactly:
        return resize.resize_bilinear_exactly(x.codes, size, align_corners, half_pixel_centers)
    return resize.resize_bilinear(x.codes, size, align_corners, half_pixel_centers, x.target)
