"""Operators that change a tensor's shape or element order and keep its quantized values."""

import math
from typing import overload

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels.elementwise import get_broadcast_shape
from heliajax.kernels.reduction import Axes, normalize_axes
from heliajax.ops.checks import Shape, normalize_axis, require_shape
from heliajax.ops.decorators import data_movement_operator
from heliajax.ops.registry import ALL_DTYPES
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array


@overload
def reshape(x: QArray, *, shape: Shape, out: Grid | None = None) -> QArray: ...
@overload
def reshape(x: Array, *, shape: Shape, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="reshape", is_float_importable=True)
def reshape(x: Array, *, shape: Shape, out: Grid | None = None) -> Array:
    """Gives the same elements another shape.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        shape: The new shape. One length may be -1.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `shape`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    known_size = math.prod(length for length in shape if length != -1)
    if -1 in shape:
        is_valid = shape.count(-1) == 1 and known_size > 0 and x.size % known_size == 0
    else:
        is_valid = known_size == x.size
    require(is_valid and min(shape, default=0) >= -1, f"a tensor of shape {x.shape} cannot take the shape {shape}")
    return x.reshape(shape)


@overload
def squeeze(x: QArray, *, axis: Axes = (), out: Grid | None = None) -> QArray: ...
@overload
def squeeze(x: Array, *, axis: Axes = (), out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="reshape")
def squeeze(x: Array, *, axis: Axes = (), out: Grid | None = None) -> Array:
    """Removes axes of length 1.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        axis: The axis or axes to remove. By default, all of length 1.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        `x` without those axes.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    axes = normalize_axes(axis, x.ndim)
    require(all(x.shape[index] == 1 for index in axes), f"axis {axis} of shape {x.shape} must have length 1")
    return jnp.squeeze(x, axes or None)


@overload
def expand_dims(x: QArray, *, axis: int, out: Grid | None = None) -> QArray: ...
@overload
def expand_dims(x: Array, *, axis: int, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=("int8", "int16", "float32"), access_pattern="reshape")
def expand_dims(x: Array, *, axis: int, out: Grid | None = None) -> Array:
    """Inserts an axis of length 1.

    Args:
        x: int8 or int16 `QArray`, or float32 array, of rank 6 at most.
        axis: The index of the new axis in the result.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        `x` with one more axis.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return jnp.expand_dims(x, normalize_axis(axis, x.ndim + 1))


@overload
def transpose(x: QArray, *, permutation: tuple[int, ...], out: Grid | None = None) -> QArray: ...
@overload
def transpose(x: Array, *, permutation: tuple[int, ...], out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "float32"), access_pattern="transpose", max_rank=5, is_float_importable=True
)
def transpose(x: Array, *, permutation: tuple[int, ...], out: Grid | None = None) -> Array:
    """Permutes the axes.

    Args:
        x: int8 or int16 `QArray`, or float32 array, of rank 5 at most.
        permutation: Each non-negative axis of `x` once.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor whose axis `i` is axis `permutation[i]` of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    is_permutation = sorted(permutation) == list(range(x.ndim))
    require(is_permutation, f"{permutation} is no order of the {x.ndim} axes of the input")
    return jnp.transpose(x, permutation)


@overload
def reverse(x: QArray, *, axis: Axes, out: Grid | None = None) -> QArray: ...
@overload
def reverse(x: Array, *, axis: Axes, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="other", is_float_importable=True)
def reverse(x: Array, *, axis: Axes, out: Grid | None = None) -> Array:
    """Reverses the order of the elements along axes.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        axis: One axis, or a tuple of adjacent axes.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor with the shape of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    axes = normalize_axes(axis, x.ndim)
    are_adjacent = axes and axes[-1] - axes[0] + 1 == np.size(axis) == len(axes)
    require(are_adjacent, f"axis is {axis}; the device reverses one axis or a run of neighbouring ones")
    return jnp.flip(x, axes)


@overload
def broadcast_to(x: QArray, *, shape: Shape, out: Grid | None = None) -> QArray: ...
@overload
def broadcast_to(x: Array, *, shape: Shape, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="other", max_rank=5, is_float_importable=True)
def broadcast_to(x: Array, *, shape: Shape, out: Grid | None = None) -> Array:
    """Repeats a tensor as NumPy's broadcasting does.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 5 at most.
        shape: The result's shape, of rank 5 at most.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `shape`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    require_shape("shape", shape)
    require(len(shape) <= 5, f"the shape {shape} has {len(shape)} axes; the device takes at most 5")
    require(get_broadcast_shape(x, shape) == shape, f"shape {x.shape} does not broadcast to {shape}")
    return jnp.broadcast_to(x, shape)


@overload
def tile(x: QArray, *, multiples: Shape, out: Grid | None = None) -> QArray: ...
@overload
def tile(x: Array, *, multiples: Shape, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=ALL_DTYPES, access_pattern="other", litert_dtypes=ALL_DTYPES)
def tile(x: Array, *, multiples: Shape, out: Grid | None = None) -> Array:
    """Repeats a whole tensor along each axis.

    Args:
        x: int8, uint8 or int16 `QArray`, or int32, int64, boolean or float32 array, of rank 6 at most.
        multiples: The number of copies along each axis.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor whose axis `i` is `multiples[i]` times as long.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    require_shape("multiples", multiples)
    require(len(multiples) == x.ndim, f"multiples is {multiples}; it must hold a count for each of {x.ndim} axes")
    return jnp.tile(x, multiples)


@overload
def fill(value: QArray, *, shape: Shape, out: Grid | None = None) -> QArray: ...
@overload
def fill(value: Array, *, shape: Shape, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=("int8", "float32", "int32"), access_pattern="other")
def fill(value: Array, *, shape: Shape, out: Grid | None = None) -> Array:
    """Fills a tensor with one value.

    Args:
        value: A scalar: an int8 `QArray`, or an int32 or float32 array.
        shape: The result's shape.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `shape`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    require_shape("shape", shape)
    require(value.ndim == 0, f"the value has shape {value.shape}; it must be a scalar")
    return jnp.broadcast_to(value, shape)


@overload
def zeros_like(x: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def zeros_like(x: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=("int8", "float32", "int32", "int64"), access_pattern="other")
def zeros_like(x: Array, *, out: Grid | None = None) -> Array:
    """Fills a tensor with the integer 0, which is the real value 0 only if the zero point is 0.

    Args:
        x: int8 `QArray`, or float32, int32 or int64 array, of rank 6 at most.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor with the shape and type of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
    """
    return jnp.zeros_like(x)
