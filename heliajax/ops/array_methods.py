"""Implements the methods of `QArray` that are shorthand for operators. `QArray` declares and documents them."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from heliajax.errors import require
from heliajax.ops import conversion, shapes
from heliajax.ops.indexing import index_array
from heliajax.quant import QArray
from heliajax.quant.array_types import Array
from heliajax.quant.qarray import attach_methods


def _dequantize_array(x: QArray) -> Array:
    # DEQUANTIZE takes no int32 or int64 input, so the floats of a bias are not an operator of the model.
    return x.real if x.bits > 16 else conversion.dequantize(x)


def _reshape_array(x: QArray, *shape: int | Sequence[int]) -> QArray:
    return shapes.reshape(x, shape=tuple(np.array(shape, int).reshape(-1).tolist()))


def _transpose_array(x: QArray, *axes: int | Sequence[int]) -> QArray:
    order = np.array(axes, int).reshape(-1) if axes else np.arange(x.ndim)[::-1]
    permutation = np.where(order < 0, order + x.ndim, order)
    return shapes.transpose(x, permutation=tuple(permutation.tolist()))


def _swap_axes(x: QArray, first: int, second: int) -> QArray:
    are_valid = all(-x.ndim <= axis < x.ndim for axis in (first, second))
    require(are_valid, f"the axes are {first} and {second}, but the array has {x.ndim}")
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return _transpose_array(x, *order)


def _squeeze_array(x: QArray, axis: int | Sequence[int]) -> QArray:
    # The model gets a RESHAPE, which merges with adjacent ones. SQUEEZE only checks `axis` and gives the shape.
    squeezed = jax.eval_shape(functools.partial(shapes.squeeze, axis=axis), x.codes)
    return _reshape_array(x, squeezed.shape)


attach_methods(
    dequantize=_dequantize_array,
    reshape=_reshape_array,
    transpose=_transpose_array,
    swapaxes=_swap_axes,
    squeeze=_squeeze_array,
    getitem=index_array,
)
