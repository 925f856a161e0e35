"""Slices, and gathering and scattering by index.

An out-of-range index fails the invocation on the device. Here a constant one is rejected, and any other is
clamped to the valid range.
"""

import builtins
import functools
from collections.abc import Callable
from typing import overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import DTypeError, require
from heliajax.ops.checks import Shape, normalize_axis, require_same_dtype, require_shape
from heliajax.ops.decorators import data_movement_operator, same_scale_operator
from heliajax.ops.registry import INT8_FLOAT32, NUMERIC
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array
from heliajax.quant.tracing import is_concrete


def _require_value_per_axis(x: Array, **vectors: tuple[int, ...]) -> None:
    for name, vector in vectors.items():
        require(np.shape(vector) == (x.ndim,), f"{name} is {vector}; it must hold a number for each of {x.ndim} axes")


@overload
def slice(x: QArray, *, begin: tuple[int, ...], size: tuple[int, ...], out: Grid | None = None) -> QArray: ...
@overload
def slice(x: Array, *, begin: tuple[int, ...], size: tuple[int, ...], out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "int32", "float32", "bool"), access_pattern="slice", max_rank=5, is_float_importable=True
)
def slice(x: Array, *, begin: tuple[int, ...], size: tuple[int, ...], out: Grid | None = None) -> Array:
    """Extracts a contiguous block.

    Args:
        x: int8 or int16 `QArray`, or int32, float32 or boolean array, of rank 5 at most.
        begin: The first index along each axis.
        size: The length along each axis, or -1 to reach the end.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The block, with the rank of `x`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    _require_value_per_axis(x, begin=begin, size=size)
    end = [length if count == -1 else start + count for start, count, length in zip(begin, size, x.shape, strict=True)]
    is_inside = all(0 <= start <= stop <= length for start, stop, length in zip(begin, end, x.shape, strict=True))
    require(is_inside, f"the slice of size {size} from {begin} lies outside the shape {x.shape}")
    return lax.slice(x, begin, end)


@overload
def strided_slice(
    x: QArray,
    *,
    begin: tuple[int, ...],
    end: tuple[int, ...],
    strides: tuple[int, ...],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    out: Grid | None = None,
) -> QArray: ...
@overload
def strided_slice(
    x: Array,
    *,
    begin: tuple[int, ...],
    end: tuple[int, ...],
    strides: tuple[int, ...],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    out: Grid | None = None,
) -> Array: ...
@data_movement_operator(
    dtypes=("int8", "int16", "int32", "float32", "bool"), access_pattern="other", max_rank=4, is_float_importable=True
)
def strided_slice(
    x: Array,
    *,
    begin: tuple[int, ...],
    end: tuple[int, ...],
    strides: tuple[int, ...],
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    out: Grid | None = None,
) -> Array:
    """Computes `x[begin:end:stride]` along each axis.

    Args:
        x: int8 or int16 `QArray`, or int32, float32 or boolean array, of rank 4 at most.
        begin: The first index along each axis.
        end: The exclusive last index along each axis.
        strides: The non-zero step along each axis.
        begin_mask: If bit `i` is set, `begin[i]` is omitted.
        end_mask: If bit `i` is set, `end[i]` is omitted.
        shrink_axis_mask: If bit `i` is set, axis `i` is indexed with `begin[i]` and removed.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        The slice, without the axes in `shrink_axis_mask`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    _require_value_per_axis(x, begin=begin, end=end, strides=strides)
    require(0 not in strides, f"strides is {strides}; none may be 0")

    index: list[int | builtins.slice] = []
    for axis, length in enumerate(x.shape):
        axis_bit = 1 << axis
        start = None if begin_mask & axis_bit else begin[axis]
        stop = None if end_mask & axis_bit else end[axis]
        if shrink_axis_mask & axis_bit:
            position = start or 0
            require(-length <= position < length, f"index {start} lies outside axis {axis} of shape {x.shape}")
            require(strides[axis] > 0, f"axis {axis} is indexed with stride {strides[axis]}; it must be positive")
            index.append(position)
        else:
            index.append(builtins.slice(start, stop, strides[axis]))
    return jnp.asarray(x)[tuple(index)]


def _clamp_indices(indices: Array, lengths: int | Shape) -> Array:
    """Clamps each int32 index below the length that it broadcasts with. Raises for a concrete one out of range."""
    if indices.dtype != np.int32:
        raise DTypeError(f"the indices are {indices.dtype}; they must be int32")
    if is_concrete(indices):
        out_of_range = indices[(indices < 0) | (indices >= np.asarray(lengths))]
        require(
            not out_of_range.size, f"an index is {out_of_range[:1].sum()}; it must be at least 0 and below {lengths}"
        )
    return jnp.clip(indices, 0, np.asarray(lengths, np.int32) - 1)


@overload
def gather(x: QArray, indices: Array, *, axis: int = 0, batch_dims: int = 0, out: Grid | None = None) -> QArray: ...
@overload
def gather(x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=INT8_FLOAT32, access_pattern="other", is_float_importable=True, weight_operands=(0,), index_operand=1
)
def gather(x: Array, indices: Array, *, axis: int = 0, batch_dims: int = 0, out: Grid | None = None) -> Array:
    """Selects slices along an axis by index.

    Args:
        x: int8 `QArray` or float32 array of rank 6 at most.
        indices: int32 array of any shape.
        axis: The axis to index.
        batch_dims: The number of leading axes that `x` and `indices` share.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1:]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or a constant index is out of range.
    """
    axis = normalize_axis(axis, x.ndim)
    batch_rank = batch_dims + indices.ndim if batch_dims < 0 else batch_dims
    is_valid = 0 <= batch_rank <= min(axis, indices.ndim) and x.shape[:batch_rank] == indices.shape[:batch_rank]
    require(is_valid, f"shapes {x.shape} and {indices.shape} must share {batch_dims} axes that precede axis {axis}")
    take_slices: Callable[..., Array] = functools.partial(jnp.take, axis=axis - batch_rank, mode="clip")
    for _ in range(batch_rank):
        take_slices = jax.vmap(take_slices)
    return take_slices(x, _clamp_indices(indices, x.shape[axis]))


@overload
def embedding_lookup(indices: Array, table: QArray, *, out: Grid | None = None) -> QArray: ...
@overload
def embedding_lookup(indices: Array, table: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(
    dtypes=INT8_FLOAT32, access_pattern="other", data_operand=1, weight_operands=(1,), index_operand=0
)
def embedding_lookup(indices: Array, table: Array, *, out: Grid | None = None) -> Array:
    """Selects rows of a table. `gather` takes indices of any rank.

    Args:
        indices: int32 vector.
        table: int8 `QArray` or float32 array `[rows, ...]`, of rank 2 or more.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[len(indices), ...]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or a constant index is out of range.
    """
    require(indices.ndim == 1, f"the indices have shape {indices.shape}; they must be a vector")
    require(table.ndim >= 2, f"the table has shape {table.shape}; it must have at least 2 axes")
    return jnp.take(table, _clamp_indices(indices, len(table)), 0, mode="clip")


def _split_coordinates(indices: Array, shape: Shape) -> tuple[Array, ...]:
    is_valid = indices.ndim >= 1 and 1 <= indices.shape[-1] <= min(len(shape), 5)
    require(is_valid, f"the indices have shape {indices.shape}; their last axis must hold a position in shape {shape}")
    return jnp.unstack(_clamp_indices(indices, shape[: indices.shape[-1]]), axis=-1)


@overload
def gather_nd(x: QArray, indices: Array, *, out: Grid | None = None) -> QArray: ...
@overload
def gather_nd(x: Array, indices: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=INT8_FLOAT32, access_pattern="other", is_float_importable=True)
def gather_nd(x: Array, indices: Array, *, out: Grid | None = None) -> Array:
    """Computes `x[*index]` for each `index` along the last axis of `indices`.

    Args:
        x: int8 `QArray` or float32 array of rank 6 at most.
        indices: int32 array `[..., D]`, with `D` at most 5.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `indices.shape[:-1] + x.shape[D:]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or a constant index is out of range.
    """
    return jnp.asarray(x)[_split_coordinates(indices, x.shape)]


def _scatter_add(indices: Array, updates: Array, shape: Shape) -> Array:
    require_shape("shape", shape)
    coordinates = _split_coordinates(indices, shape)
    expected_shape = indices.shape[:-1] + shape[len(coordinates) :]
    require(updates.shape == expected_shape, f"the updates have shape {updates.shape}; it must be {expected_shape}")
    return jnp.zeros(shape, updates.dtype).at[coordinates].add(updates)


@overload
def scatter_nd(indices: Array, updates: QArray, *, shape: Shape, out: Grid | None = None) -> QArray: ...
@overload
def scatter_nd(indices: Array, updates: Array, *, shape: Shape, out: Grid | None = None) -> Array: ...
@same_scale_operator(
    _scatter_add,
    dtypes=("int8", "int32", "float32"),
    access_pattern="other",
    data_operand=1,
    litert_dtypes=("int8", "int32", "float32"),
)
def scatter_nd(indices: Array, updates: QArray | Array, *, shape: Shape, out: Grid | None = None) -> Array:
    """Adds `updates` at `indices` to a tensor of real zeros. A sum outside the range of the type wraps.

    Args:
        indices: int32 array `[..., D]`, with `D` at most 5.
        updates: int8 `QArray`, or int32 or float32 array, of shape `indices.shape[:-1] + shape[D:]`.
        shape: The result's shape.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `shape`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or a constant index is out of range.
    """
    zero_point = np.zeros((), updates.dtype) if out is None else out.zero_point.astype(updates.dtype)
    return _scatter_add(indices, get_codes(updates) - zero_point, shape) + zero_point


def _split_start(x: Array, start: Array, size: Shape) -> tuple[Array, ...]:
    is_valid = len(size) == x.ndim and all(0 <= count <= length for count, length in zip(size, x.shape, strict=True))
    require(is_valid, f"a part of shape {size} does not fit in shape {x.shape}")
    if start.dtype not in (np.int32, np.int64) or start.shape != (x.ndim,):
        raise DTypeError(f"start is {start.dtype}{list(start.shape)}; it must be int32[{x.ndim}]")
    return jnp.unstack(jnp.maximum(start, 0))


@overload
def dynamic_slice(x: QArray, start: Array, *, size: Shape, out: Grid | None = None) -> QArray: ...
@overload
def dynamic_slice(x: Array, start: Array, *, size: Shape, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=("int8", "int16", "int32", "float32", "bool"), access_pattern="other", max_rank=5)
def dynamic_slice(x: Array, start: Array, *, size: Shape, out: Grid | None = None) -> Array:
    """Extracts a contiguous block at a computed position.

    Args:
        x: int8 or int16 `QArray`, or int32, float32 or boolean array, of rank 5 at most.
        start: The first index along each axis, as `int32[rank]`. It is clamped so that the block fits.
        size: The shape of the block.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor of shape `size`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    if start.dtype != np.int32:
        raise DTypeError(f"start is {start.dtype}; it must be int32")
    return lax.dynamic_slice(x, _split_start(x, start, size), size)


@overload
def dynamic_update_slice(x: QArray, update: QArray, start: Array, *, out: Grid | None = None) -> QArray: ...
@overload
def dynamic_update_slice(x: Array, update: Array, start: Array, *, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=NUMERIC, access_pattern="other", joins_operands=True)
def dynamic_update_slice(x: Array, update: Array, start: Array, *, out: Grid | None = None) -> Array:
    """Overwrites a contiguous block at a computed position.

    Args:
        x: int8 or int16 `QArray`, or int32 or float32 array, of rank 6 at most.
        update: The block, with the rank, type, scale and zero point of `x`.
        start: The first index along each axis, as int32 or int64 `[rank]`. It is clamped so that the block fits.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        `x` with the block replaced.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The shapes do not fit, or the operands differ in scale or zero point.
    """
    require_same_dtype(x, update)
    return lax.dynamic_update_slice(x, update, _split_start(x, start, update.shape))
