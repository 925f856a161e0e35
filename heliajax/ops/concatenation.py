"""Joins and splits tensors. Joined tensors must have the same scale and zero point."""

from typing import overload

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.ops.checks import normalize_axis, require_one_grid, require_same_dtype, require_symmetric
from heliajax.ops.decorators import data_movement_operator, same_scale_operator
from heliajax.ops.registry import NUMERIC
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array

type Grids = Grid | tuple[Grid, ...] | None

MAX_CONCATENATED_INPUTS = 10
"""The largest number of inputs that the device concatenates at once."""


@overload
def concatenate(first: QArray, *others: QArray, axis: int, out: Grid | None = None) -> QArray: ...
@overload
def concatenate(first: Array, *others: Array, axis: int, out: Grid | None = None) -> Array: ...
@same_scale_operator(
    lambda *xs, axis: jnp.concatenate(xs, axis),
    dtypes=("int8", "int16", "int32", "float32", "int64", "bool"),
    access_pattern="split_join",
    is_float_importable=True,
    joins_operands=True,
)
def concatenate(first: QArray | Array, *others: QArray | Array, axis: int, out: Grid | None = None) -> Array:
    """Joins up to ten tensors along an existing axis.

    Args:
        first: int8 or int16 `QArray`, or int32, float32, int64 or boolean array, of rank 6 at most.
        *others: Tensors with the type, scale and zero point of `first`, and its shape except along `axis`.
        axis: The axis to join along.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor whose length along `axis` is the sum of the inputs' lengths.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    parts = [get_codes(x) for x in (first, *others)]
    require(
        len(parts) <= MAX_CONCATENATED_INPUTS,
        f"there are {len(parts)} inputs; the device joins {MAX_CONCATENATED_INPUTS}",
    )
    require_same_dtype(*parts)
    axis = normalize_axis(axis, first.ndim)
    shapes = [x.shape for x in parts]
    other_dimensions = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    require(len(other_dimensions) == 1, f"the shapes are {shapes}; they may differ along axis {axis} only")
    if out is not None:
        grids = [x.grid for x in (first, *others) if isinstance(x, QArray)]
        # The device does not compare the 16-bit scales of a file, and the converter lets them differ.
        if out.bits != 16 or out is grids[0]:
            require_one_grid(*grids, out)
        require_symmetric(out=out, **{f"input {index}": grid for index, grid in enumerate(grids)})
    return jnp.concatenate(parts, axis)


@overload
def pack(first: QArray, *others: QArray, axis: int, out: Grid | None = None) -> QArray: ...
@overload
def pack(first: Array, *others: Array, axis: int, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "int32", "float32", "int64"), access_pattern="other", joins_operands=True
)
def pack(first: Array, *others: Array, axis: int, out: Grid | None = None) -> Array:
    """Stacks tensors along a new axis.

    Args:
        first: int8 or int16 `QArray`, or int32, float32 or int64 array, of rank 6 at most.
        *others: Tensors with the shape, type, scale and zero point of `first`.
        axis: The index of the new axis in the result.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor with one more axis than the inputs.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    parts = (first, *others)
    require_same_dtype(*parts)
    require(len({x.shape for x in parts}) == 1, f"the shapes are {[x.shape for x in parts]}; they must be equal")
    return jnp.stack(parts, normalize_axis(axis, first.ndim + 1))


@overload
def unpack(x: QArray, *, axis: int, out: Grids = None) -> tuple[QArray, ...]: ...
@overload
def unpack(x: Array, *, axis: int, out: Grids = None) -> tuple[Array, ...]: ...
@data_movement_operator(dtypes=NUMERIC, access_pattern="other")
def unpack(x: Array, *, axis: int, out: Grids = None) -> tuple[Array, ...]:
    """Splits a tensor into its slices along an axis.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 6 at most.
        axis: The axis to remove.
        out: Quantization parameters to attach to all parts, or a tuple with one per part. By default, the input's.

    Returns:
        A tuple of `x.shape[axis]` tensors without that axis.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: `axis` is out of range.
    """
    return tuple(jnp.unstack(x, axis=normalize_axis(axis, x.ndim)))


@overload
def split(x: QArray, *, count: int, axis: int, out: Grids = None) -> tuple[QArray, ...]: ...
@overload
def split(x: Array, *, count: int, axis: int, out: Grids = None) -> tuple[Array, ...]: ...
@data_movement_operator(dtypes=NUMERIC, access_pattern="split_join")
def split(x: Array, *, count: int, axis: int, out: Grids = None) -> tuple[Array, ...]:
    """Splits a tensor into equal parts.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 6 at most.
        count: The number of parts, which must divide the length of `axis`.
        axis: The axis to split.
        out: Quantization parameters to attach to all parts, or a tuple with one per part. By default, the input's.

    Returns:
        A tuple of `count` tensors.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    axis = normalize_axis(axis, x.ndim)
    require(count > 0 and x.shape[axis] % count == 0, f"axis {axis} of shape {x.shape} has no {count} equal parts")
    return tuple(jnp.split(x, count, axis))


@overload
def split_v(x: QArray, *, sizes: tuple[int, ...], axis: int, out: Grids = None) -> tuple[QArray, ...]: ...
@overload
def split_v(x: Array, *, sizes: tuple[int, ...], axis: int, out: Grids = None) -> tuple[Array, ...]: ...
@data_movement_operator(dtypes=NUMERIC, access_pattern="split_join")
def split_v(x: Array, *, sizes: tuple[int, ...], axis: int, out: Grids = None) -> tuple[Array, ...]:
    """Splits a tensor into parts of given lengths.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 6 at most.
        sizes: The length of each part. One may be -1, for the remainder.
        axis: The axis to split.
        out: Quantization parameters to attach to all parts, or a tuple with one per part. By default, the input's.

    Returns:
        A tuple of `len(sizes)` tensors.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    axis = normalize_axis(axis, x.ndim)
    remainder = x.shape[axis] - sum(size for size in sizes if size != -1)
    lengths = [remainder if size == -1 else size for size in sizes]
    is_valid = sizes.count(-1) <= 1 and min(lengths, default=-1) >= 0 and sum(lengths) == x.shape[axis]
    require(is_valid, f"sizes is {sizes}; they must add up to {x.shape[axis]}, the length of axis {axis}")
    return tuple(jnp.split(x, np.cumsum(lengths)[:-1].tolist(), axis))
