"""The ONNX operators that reshape, select or join elements, as JAX functions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.formats.onnx.operands import Integers, read_constant, read_integers
from heliajax.quant.array_types import Array

_MAX_TRANSPOSE_RANK = 5


def _reshape(x: Array, shape: Integers, allowzero: int = 0) -> Array:
    lengths = read_integers("shape", shape)
    return x.reshape([length if length or allowzero else x.shape[axis] for axis, length in enumerate(lengths)])


def _transpose(x: Array, perm: Sequence[int] | None = None) -> Array:
    permutation = list(perm or reversed(range(x.ndim)))
    if x.ndim <= _MAX_TRANSPOSE_RANK:
        return x.transpose(permutation)
    # A pixel shuffle has six axes, of which the batch has length 1 and need not take part.
    moved_axes = [axis for axis in permutation if x.shape[axis] > 1]
    y = x.squeeze().transpose([sorted(moved_axes).index(axis) for axis in moved_axes])
    return y.reshape([x.shape[axis] for axis in permutation])


def _squeeze(x: Array, axes: Integers | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(read_integers("axes", axes)))


def _expand(x: Array, shape: Integers) -> jax.Array:
    return jnp.broadcast_to(x, np.broadcast_shapes(x.shape, read_integers("shape", shape)))


def _slice(
    x: Array, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Array:
    starts, ends = read_integers("starts", starts), read_integers("ends", ends)
    axes = read_integers("axes", axes) or range(len(starts))
    steps = read_integers("steps", steps) or [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        start, end, step = slice(start, end, step).indices(x.shape[axis])
        if step < 0:
            x = jnp.flip(x, axis)
            start, end, step = x.shape[axis] - 1 - start, x.shape[axis] - 1 - end, -step
        x = lax.slice_in_dim(x, start, max(start, end), step, axis)
    return x


def _split_into_chunks(x: Array, chunk_size: int, axis: int) -> list[jax.Array]:
    return jnp.split(x, list(range(chunk_size, x.shape[axis], chunk_size)), axis)


def _split(x: Array, split: Integers | None = None, axis: int = 0, num_outputs: int = 1) -> tuple[jax.Array, ...]:
    if split is None:
        return tuple(_split_into_chunks(x, math.ceil(x.shape[axis] / num_outputs), axis))
    return tuple(lax.split(x, read_integers("split", split), axis % x.ndim))


def _split_to_sequence(x: Array, split: Array | None = None, axis: int = 0, keepdims: int = 1) -> list[jax.Array]:
    if split is None:
        return [chunk if keepdims else chunk.squeeze(axis) for chunk in _split_into_chunks(x, 1, axis)]
    if split.ndim == 0:
        return _split_into_chunks(x, read_constant("split", split).item(), axis)
    return list(_split(x, split, axis))


def _read_indices(indices: Array, lengths: int | Sequence[int]) -> np.ndarray:
    """Returns constant `indices` into axes of these `lengths`, with negative ones counted from the end."""
    array = read_constant("indices", indices)
    require(((array >= np.negative(lengths)) & (array < lengths)).all(), f"an index is outside the length {lengths}")
    return array % lengths


def _gather(x: Array, indices: Array, axis: int = 0) -> Array:
    axis %= x.ndim
    indices = _read_indices(indices, x.shape[axis])
    if indices.ndim == 0:
        return lax.index_in_dim(x, int(indices), axis, keepdims=False)
    return x[(slice(None),) * axis + (indices,)]


def _read_nd_indices(indices: Array, x: Array) -> tuple[np.ndarray, ...]:
    return tuple(np.moveaxis(_read_indices(indices, x.shape[: indices.shape[-1]]), -1, 0))


def _gather_nd(x: Array, indices: Array, batch_dims: int = 0) -> Array:
    require_choice("batch_dims", batch_dims, [0])
    return x[_read_nd_indices(indices, x)]


def _scatter_nd(x: Array, indices: Array, updates: Array, reduction: str = "none") -> jax.Array:
    """Computes ScatterND, which is an assignment to a slice in PyTorch, as a selection from both operands."""
    require_choice("reduction", reduction, ["none"])
    sources = np.arange(x.size).reshape(x.shape)
    sources[_read_nd_indices(indices, x)] = x.size + np.arange(updates.size).reshape(updates.shape)
    return jnp.concatenate([x.ravel(), updates.ravel()])[sources]


def _pad(
    x: Array, pads: Integers, value: Array | float | None = None, axes: Integers | None = None, mode: str = "constant"
) -> jax.Array:
    require_choice("mode", mode, ["constant", "reflect", "edge", "wrap"])
    paddings = np.zeros((x.ndim, 2), int)
    paddings[read_integers("axes", axes) or slice(None)] = np.reshape(read_integers("pads", pads), (2, -1)).T
    if mode == "constant":
        fill_value = read_constant("constant_value", 0 if value is None else value).astype(x.dtype).reshape(())
        return lax.pad(x, fill_value, [(before, after, 0) for before, after in paddings.tolist()])
    return jnp.pad(x, paddings, mode)


def _swap_inner_axes(x: Array, lengths: tuple[int, int, int]) -> Array:
    """Views `x` as `(-1, *lengths)` and swaps axes 1 and 2. Four axes suit every device kernel."""
    return x.reshape(-1, *lengths).swapaxes(1, 2)


def _depth_to_space(x: Array, blocksize: int, mode: str = "DCR") -> jax.Array:
    batch_size, depth, height, width = x.shape
    channel_count = depth // blocksize**2
    y: Array = jnp.moveaxis(x, 1, -1)
    if mode == "CRD":
        y = _swap_inner_axes(y, (channel_count, blocksize**2, 1))
    y = _swap_inner_axes(y, (width, blocksize, blocksize * channel_count))
    return jnp.moveaxis(y.reshape(batch_size, height * blocksize, width * blocksize, channel_count), -1, 1)


def _space_to_depth(x: Array, blocksize: int, mode: str = "DCR") -> jax.Array:
    batch_size, channel_count, height, width = x.shape
    y = _swap_inner_axes(jnp.moveaxis(x, 1, -1), (blocksize, width // blocksize, blocksize * channel_count))
    if mode == "CRD":
        y = _swap_inner_axes(y, (blocksize**2, channel_count, 1))
    return jnp.moveaxis(y.reshape(batch_size, height // blocksize, width // blocksize, -1), -1, 1)


OPERATORS: dict[str, Callable[..., Any]] = {
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "ConcatFromSequence": lambda xs, axis, new_axis=0: (jnp.stack if new_axis else jnp.concatenate)(xs, axis),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "GatherElements": lambda x, indices, axis=0: jnp.take_along_axis(x, _read_indices(indices, x.shape[axis]), axis),
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Reshape": _reshape,
    "ScatterND": _scatter_nd,
    "SequenceAt": lambda xs, position: xs[read_constant("position", position).item()],
    "SequenceConstruct": lambda *xs: list(xs),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": lambda x, repeats: jnp.tile(x, read_integers("repeats", repeats)),
    "Transpose": _transpose,
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, read_integers("axes", axes)),
}
