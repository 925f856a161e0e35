"""Moves blocks of pixels into the batch axis or the channel axis, and back."""

import itertools
import math
from typing import overload

import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.ops.decorators import data_movement_operator, same_scale_operator
from heliajax.ops.padding import Paddings, pad_array, require_paddings
from heliajax.ops.registry import INT8_FLOAT32
from heliajax.ops.surrogate import get_codes
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array, ArrayLike


def _check_image(x: Array, block: int) -> None:
    require(x.ndim == 4, f"the input has shape {x.shape}; it must be (batch, height, width, channels)")
    require(block > 0, f"block is {block}; it must be positive")


@overload
def space_to_depth(x: QArray, *, block: int, out: Grid | None = None) -> QArray: ...
@overload
def space_to_depth(x: Array, *, block: int, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=INT8_FLOAT32, access_pattern="other", max_rank=4, is_float_importable=True)
def space_to_depth(x: Array, *, block: int, out: Grid | None = None) -> Array:
    """Moves each square block of pixels into the channels of one pixel.

    Args:
        x: int8 `QArray` or float32 array `[N, H, W, C]`.
        block: The side of a block, which must divide `H` and `W`.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[N, H / block, W / block, C * block**2]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    _check_image(x, block)
    batch_size, height, width, channels = x.shape
    is_divisible = height % block == width % block == 0
    require(is_divisible, f"the image is {height} by {width}; both must be multiples of the block {block}")
    rows, columns = height // block, width // block
    blocks = jnp.swapaxes(x.reshape(batch_size, rows, block, columns, block, channels), 2, 3)
    return blocks.reshape(batch_size, rows, columns, block**2 * channels)


@overload
def depth_to_space(x: QArray, *, block: int, out: Grid | None = None) -> QArray: ...
@overload
def depth_to_space(x: Array, *, block: int, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=INT8_FLOAT32, access_pattern="other", max_rank=4, is_float_importable=True)
def depth_to_space(x: Array, *, block: int, out: Grid | None = None) -> Array:
    """Moves the channels of each pixel into a square block of pixels.

    Args:
        x: int8 `QArray` or float32 array `[N, H, W, C]`.
        block: The side of a block. Its square must divide `C`.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[N, H * block, W * block, C / block**2]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    _check_image(x, block)
    batch_size, height, width, channels = x.shape
    output_channels, remainder = divmod(channels, block**2)
    require(not remainder, f"there are {channels} channels; they must be a multiple of the block {block} squared")
    blocks = jnp.swapaxes(x.reshape(batch_size, height, width, block, block, output_channels), 2, 3)
    return blocks.reshape(batch_size, height * block, width * block, output_channels)


def _get_spatial_rank(x: Array, block: tuple[int, ...]) -> int:
    require(x.ndim in (3, 4), f"the input has shape {x.shape}; it must have 3 or 4 axes")
    rank = x.ndim - 2
    is_valid = np.shape(block) == (rank,) and min(block) > 0
    require(is_valid, f"block is {block}; it must hold a positive length for each of {rank} spatial axes")
    return rank


def _move_space_to_batch(x: Array, fill: ArrayLike = 0, *, block: tuple[int, ...], margins: Paddings) -> Array:
    rank = _get_spatial_rank(x, block)
    require_paddings(margins, rank)
    x = pad_array(x, fill, margins=((0, 0), *margins, (0, 0)))
    batch_size, spatial_shape, channels = x.shape[0], x.shape[1:-1], x.shape[-1]
    block_counts, remainders = np.divmod(spatial_shape, block)
    require(not remainders.any(), f"the padded shape is {spatial_shape}; it must be a multiple of the block {block}")
    # Each spatial axis is split into (block index, offset in the block). The offsets move in front of the batch.
    split_shape = itertools.chain.from_iterable(zip(block_counts, block, strict=True))
    blocks = x.reshape(batch_size, *split_shape, channels)
    index_axes = range(1, 2 * rank, 2)
    offset_axes = range(2, 2 * rank + 1, 2)
    moved = jnp.transpose(blocks, (*offset_axes, 0, *index_axes, 2 * rank + 1))
    return moved.reshape(batch_size * math.prod(block), *block_counts, channels)


@overload
def space_to_batch_nd(x: QArray, *, block: tuple[int, ...], margins: Paddings, out: Grid | None = None) -> QArray: ...
@overload
def space_to_batch_nd(x: Array, *, block: tuple[int, ...], margins: Paddings, out: Grid | None = None) -> Array: ...
@same_scale_operator(
    _move_space_to_batch, dtypes=INT8_FLOAT32, access_pattern="other", max_rank=4, is_float_importable=True
)
def space_to_batch_nd(
    x: QArray | Array, *, block: tuple[int, ...], margins: Paddings, out: Grid | None = None
) -> Array:
    """Pads with real zeros and moves each offset within a block of pixels into the batch axis.

    The runtime leaves the padding uninitialized, which is one of its known defects. Use `pad` first instead.

    Args:
        x: int8 `QArray` or float32 array `[N, *spatial, C]`, with one or two spatial axes.
        block: The length of a block along each spatial axis.
        margins: The padding `(before, after)` of each spatial axis.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[N * prod(block), *(padded / block), C]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    fill = 0 if out is None else out.zero_point
    return _move_space_to_batch(get_codes(x), fill, block=block, margins=margins)


@overload
def batch_to_space_nd(x: QArray, *, block: tuple[int, ...], crops: Paddings, out: Grid | None = None) -> QArray: ...
@overload
def batch_to_space_nd(x: Array, *, block: tuple[int, ...], crops: Paddings, out: Grid | None = None) -> Array: ...
@data_movement_operator(dtypes=INT8_FLOAT32, access_pattern="other", max_rank=4, is_float_importable=True)
def batch_to_space_nd(x: Array, *, block: tuple[int, ...], crops: Paddings, out: Grid | None = None) -> Array:
    """Inverts `space_to_batch_nd` and crops the result.

    Args:
        x: int8 `QArray` or float32 array `[N, *spatial, C]`, with one or two spatial axes.
        block: The length of a block along each spatial axis.
        crops: The number of pixels `(before, after)` to remove from each spatial axis.
        out: Quantization parameters to attach to the same integers. By default, the input's.

    Returns:
        A tensor `[N / prod(block), *cropped, C]`.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The arguments do not fit the input's shape, or its rank is too high.
    """
    rank = _get_spatial_rank(x, block)
    require_paddings(crops, rank)
    block_size = math.prod(block)
    batch_size, remainder = divmod(len(x), block_size)
    require(not remainder, f"the batch is {len(x)}; it must be a multiple of {block_size}, the size of the block")
    lengths = np.multiply(x.shape[1:-1], block).tolist()
    require(np.all(np.sum(crops, 1) <= lengths), f"the crops {crops} exceed the spatial shape {lengths}")
    # The batch axis is split into (*offsets in the block, batch). Each offset moves behind its spatial axis.
    blocks = x.reshape(*block, batch_size, *x.shape[1:])
    spatial_axes = itertools.chain.from_iterable((rank + 1 + axis, axis) for axis in range(rank))
    moved = jnp.transpose(blocks, (rank, *spatial_axes, 2 * rank + 1))
    uncropped = moved.reshape(batch_size, *lengths, x.shape[-1])
    window = [slice(before, length - after) for (before, after), length in zip(crops, lengths, strict=True)]
    return uncropped[:, *window]
