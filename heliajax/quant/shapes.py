"""Arithmetic on sizes, shapes and indices.

A shape lies along the last axis of its argument. A concrete shape gives NumPy results, even under a trace, so
`x.shape` is a valid argument and a Python `if` can test the result. Traced shapes are accepted too.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.quant.argument_checks import INT64, ArraySpec, elementwise_function
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import INT32_MAX
from heliajax.quant.tracing import get_array_namespace, is_concrete

type ShapeLike = Array | tuple[int, ...] | list[int]

_SIZE = ArraySpec(np.int32, low=0)
_SIZE_OR_OVERFLOW = ArraySpec(np.int32, low=-1)
_AXIS_INDEX = ArraySpec(np.int32, 0, 3)


def _mark_overflow(is_valid: Array, size: jax.Array) -> jax.Array:
    """Returns int64 `size` as int32, or -1 where it does not fit or `is_valid` is false."""
    return jnp.where(is_valid & (size <= INT32_MAX), size, -1).astype(np.int32)


@elementwise_function(acc=_SIZE_OR_OVERFLOW, factor=INT64)
def size_mul(acc: ArrayLike, factor: ArrayLike) -> jax.Array:
    """Returns int32 `acc * factor`, or -1 if `acc` is -1, `factor` is negative, or it or the product exceeds int32."""
    acc, factor = as_array(acc), as_array(factor)
    is_valid = (acc >= 0) & (factor >= 0) & (factor <= INT32_MAX)
    return _mark_overflow(is_valid, jnp.multiply(acc, factor))


@elementwise_function(acc=_SIZE_OR_OVERFLOW, addend=ArraySpec(np.int64, low=0))
def size_add(acc: ArrayLike, addend: ArrayLike) -> jax.Array:
    """Returns int32 `acc + addend`, or -1 if `acc` is -1 or the sum exceeds int32. `addend` is 0 or more."""
    acc, addend = as_array(acc), as_array(addend)
    is_valid = (acc >= 0) & (addend <= INT32_MAX)
    return _mark_overflow(is_valid, jnp.add(acc, addend))


def _check_array(spec: ArraySpec, name: str, value: ArrayLike | ShapeLike) -> Array:
    """Checks `value` against `spec`, and returns a NumPy array if it is concrete."""
    return get_array_namespace(value).asarray(spec.check_argument(name, value))


def _check_nhwc_shape(name: str, shape: ShapeLike) -> Array:
    sizes = _check_array(_SIZE, name, shape)
    require(sizes.shape[-1:] == (4,), f"{name} has shape {sizes.shape}; it must hold four values, for n, h, w and c")
    return sizes


def _count_elements(shape: Array, dtype: type[np.integer]) -> Array:
    if is_concrete(shape):
        limit = np.iinfo(dtype).max
        fits = np.all(np.prod(shape, -1, np.float64) <= limit)
        require(fits, f"the shape {shape} has more than {limit} elements")
    return shape.astype(dtype).prod(-1, dtype)


def cmsis_nn_dim_at(dims: ShapeLike, index: ArrayLike) -> Array:
    """Returns element `index`, in [0, 3], of the shape `(n, h, w, c)`."""
    xp = get_array_namespace(dims, index)
    return xp.take(_check_nhwc_shape("dims", dims), _check_array(_AXIS_INDEX, "index", index), axis=-1)


def cmsis_nn_shape_product(shape: ShapeLike) -> Array:
    """Returns the number of elements of `shape` as uint32, the device's `size_t`."""
    is_scalar_shape = isinstance(shape, tuple | list) and not shape
    sizes = _check_array(_SIZE, "shape", (1,) if is_scalar_shape else shape)
    return _count_elements(sizes, np.uint32)


def check_broadcast_required(shape_1: ShapeLike, shape_2: ShapeLike) -> Array:
    """Returns whether two `(n, h, w, c)` shapes differ. It does not check that they broadcast."""
    differs = _check_nhwc_shape("shape_1", shape_1) != _check_nhwc_shape("shape_2", shape_2)
    return differs.any(-1)


class MiddleBlock(NamedTuple):
    """A reduction of the middle axis of the shape `[outer, reduce, inner]`. The sizes are valid only if `found`."""

    found: Array
    outer: Array
    reduce: Array
    inner: Array


def reduce_get_middle_block_from_arrays(in_dims: ShapeLike, axis_arr: ShapeLike) -> MiddleBlock:
    """Finds whether the axes in the mask `axis_arr` are one contiguous block with more than one element after it.

    Axes of size 1 are ignored. If only such axes are reduced, no block is found.

    Examples:
        >>> [int(n) for n in reduce_get_middle_block_from_arrays((2, 5, 7, 3), (0, 1, 1, 0))]
        [1, 2, 35, 3]
    """
    xp = get_array_namespace(in_dims, axis_arr)
    sizes = _check_nhwc_shape("in_dims", in_dims)
    mask = (xp.asarray(axis_arr) != 0).astype(np.int32)
    is_masked = _check_nhwc_shape("axis_arr", mask) != 0
    is_reduced = is_masked & (sizes != 1)
    has_started = xp.cumsum(is_reduced, -1) > 0
    is_inner = has_started & ~is_masked & (sizes != 1)
    outer, reduce, inner = (
        _count_elements(xp.where(is_selected, sizes, 1), np.int32)
        for is_selected in (~has_started, is_reduced, is_inner)
    )
    has_second_block = (is_reduced & (xp.cumsum(is_inner, -1) > 0)).any(-1)
    return MiddleBlock(~has_second_block & (inner > 1), outer, reduce, inner)


@elementwise_function(
    input_value=_SIZE, input_size=ArraySpec(np.int32, 1), scale=ArraySpec(np.float32), offset=ArraySpec(np.float32)
)
def get_nearest_neighbor(
    input_value: ArrayLike,
    input_size: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike = 0.0,
    align_corners: bool = False,
    half_pixel_centers: bool = False,
) -> jax.Array:
    """Returns the input index that a nearest-neighbour resize reads for the output index `input_value`.

    `(input_value + offset) * scale` in float32 is rounded to nearest, ties away from zero, if `align_corners`,
    otherwise down. The index is at most `input_size - 1`, and at least 0 if `half_pixel_centers`.
    """
    position = (jnp.asarray(input_value, np.float32) + offset) * scale
    rounded = lax.round(position, lax.RoundingMethod.AWAY_FROM_ZERO) if align_corners else jnp.floor(position)
    index = jnp.minimum(rounded.astype(np.int32), as_array(input_size) - 1)
    return jnp.maximum(index, 0) if half_pixel_centers else index
