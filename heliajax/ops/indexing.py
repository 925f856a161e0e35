"""NumPy's basic indexing of a `QArray`, as a slice operator and a reshape."""

from typing import Any

import numpy as np

from heliajax.errors import require
from heliajax.ops import shapes, slicing
from heliajax.quant import QArray
from heliajax.quant.qarray import BasicIndex


def _expand_index(index: BasicIndex, shape: tuple[int, ...]) -> list[Any]:
    """Checks `index` and returns its entries, with the ellipsis or the omitted axes written out as full slices."""
    entries: list[Any] = list(index) if isinstance(index, tuple) else [index]
    for entry in entries:
        is_basic = entry is None or entry is ... or isinstance(entry, slice | int | np.integer)
        require(
            is_basic and not isinstance(entry, bool),
            f"an index is {type(entry).__name__}; it must be an integer, a slice, ... or None (or use ops.gather)",
        )
    omitted_count = len(shape) - sum(entry is not None and entry is not ... for entry in entries)
    require(omitted_count >= 0 and entries.count(...) <= 1, f"the index {index} does not fit the shape {shape}")
    position = entries.index(...) if ... in entries else len(entries)
    entries[position : position + 1] = [slice(None)] * omitted_count
    return entries


def _slice_ranges(x: QArray, ranges: list[range]) -> QArray:
    """Selects `ranges[i]` along each axis `i`, with the cheapest operator that can."""
    begin = tuple(indices.start for indices in ranges)
    if any(len(indices) > 1 and indices.step != 1 for indices in ranges):
        end = tuple(indices.stop for indices in ranges)
        strides = tuple(indices.step for indices in ranges)
        # A descending range that includes index 0 stops at -1, which the operator would count from the end.
        end_mask = sum((stop < 0) << axis for axis, stop in enumerate(end))
        return slicing.strided_slice(x, begin=begin, end=end, strides=strides, end_mask=end_mask)
    size = tuple(map(len, ranges))
    return x if size == x.shape else slicing.slice(x, begin=begin, size=size)


def index_array(x: QArray, index: BasicIndex) -> QArray:
    """Returns `x[index]` for integers, slices, `...` and `None`."""
    ranges: list[range] = []
    result_shape = []
    for entry in _expand_index(index, x.shape):
        if entry is None:
            result_shape.append(1)
            continue
        axis = len(ranges)
        length = x.shape[axis]
        if isinstance(entry, slice):
            ranges.append(range(length)[entry])
            result_shape.append(len(ranges[-1]))
        else:
            require(-length <= entry < length, f"index {entry} lies outside axis {axis} of shape {x.shape}")
            ranges.append(range(entry % length, entry % length + 1))
    require(all(ranges) or not x.size, f"the index {index} selects nothing from the shape {x.shape}")
    selected = _slice_ranges(x, ranges)
    return selected if selected.shape == tuple(result_shape) else shapes.reshape(selected, shape=tuple(result_shape))
