"""Rewrites of the operators without weights, most of which reduce the number of axes.

Each returns an expression that gives the same integers as the node.
"""

import itertools
import math
from dataclasses import replace

import numpy as np

from heliajax.device.defects.node_view import NodeView
from heliajax.graph.value import (
    Value,
    make_broadcast,
    make_data_movement,
    make_pad,
    make_quantized_constant,
    make_reshape,
)

_MAX_KERNEL_RANK = 4


def make_bound(op: str, x: Value, quantized_bound: int) -> Value:
    """Returns the `"maximum"` or `"minimum"` of `x` and one quantized value."""
    bound = make_quantized_constant(np.full(1, quantized_bound, x.dtype), x.grid)
    return make_data_movement(op, [x, bound], x.shape)


def _merge_broadcast_axes(view: NodeView, core_rank: int) -> Value:
    """Merges adjacent axes along which both operands broadcast in the same way, except the last `core_rank` axes.

    If too many axes would remain, the operands are broadcast in memory instead. The result of that triggers the
    defect again, and then merges fully.
    """
    left, right = view.inputs
    output = view.output
    batch_rank = output.ndim - core_rank
    shapes = [(1,) * (output.ndim - value.ndim) + value.shape for value in (left, right, output)]
    left_shape, right_shape, _ = shapes
    batch_axes = [axis for axis in range(batch_rank) if output.shape[axis] != 1]
    groups = [
        list(axes)
        for _, axes in itertools.groupby(batch_axes, lambda axis: (left_shape[axis] == 1, right_shape[axis] == 1))
    ]
    if len(groups) + core_rank > _MAX_KERNEL_RANK:
        batch_shape = output.shape[:batch_rank]
        return output.copy_with(
            make_broadcast(left, batch_shape + left_shape[batch_rank:]),
            make_broadcast(right, batch_shape + right_shape[batch_rank:]),
        )

    def merge_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
        batch_shape = tuple(math.prod(shape[axis] for axis in group) for group in groups) or (1,)
        return batch_shape + shape[batch_rank:]

    merged = output.copy_with(
        make_reshape(left, merge_axes(left_shape)),
        make_reshape(right, merge_axes(right_shape)),
        shape=merge_axes(output.shape),
    )
    return make_reshape(merged, output.shape)


def merge_elementwise_axes(view: NodeView) -> Value:
    """Computes an elementwise operator on the fewest axes that broadcast in the same way."""
    return _merge_broadcast_axes(view, core_rank=0)


def merge_batch_axes(view: NodeView) -> Value:
    """Computes a batch matrix product on the fewest batch axes that broadcast in the same way."""
    return _merge_broadcast_axes(view, core_rank=2)


def pad_each_axis(view: NodeView) -> Value:
    """Pads one axis at a time, as the middle axis of three."""
    y = view.x
    shape = list(y.shape)
    for axis, padding in enumerate(view.attributes["margins"]):
        if not any(padding):
            continue
        outer_size = math.prod(shape[:axis])
        inner_size = math.prod(shape[axis + 1 :])
        y = make_reshape(y, (outer_size, shape[axis], inner_size))
        shape[axis] += sum(padding)
        y = view.output.copy_with(y, shape=(outer_size, shape[axis], inner_size), margins=((0, 0), padding, (0, 0)))
    return make_reshape(y, shape)


def decompose_transpose(view: NodeView) -> Value:
    """Decomposes a transpose into swaps of the middle two of four axes. Each swap moves one block of axes."""
    y = view.x
    input_shape = y.shape
    final_order = [axis for axis in view.attributes["permutation"] if input_shape[axis] != 1]
    order = sorted(final_order)
    for index, axis in enumerate(final_order):
        begin = end = order.index(axis)
        if begin == index:
            continue
        while end < len(order) and order[end] == final_order[index + end - begin]:
            end += 1
        done, skipped, moved, remaining = order[:index], order[index:begin], order[begin:end], order[end:]
        sizes = [math.prod(input_shape[axis] for axis in block) for block in (done, skipped, moved, remaining)]
        swapped_sizes = (sizes[0], sizes[2], sizes[1], sizes[3])
        # `make_transpose` would merge consecutive swaps again.
        y = make_data_movement("transpose", [make_reshape(y, sizes)], swapped_sizes, permutation=(0, 2, 1, 3))
        order = [*done, *moved, *skipped, *remaining]
    return make_reshape(y, view.output.shape)


def extract_space_to_batch_padding(view: NodeView) -> Value:
    """Moves the padding of a SPACE_TO_BATCH_ND into a PAD before it."""
    paddings = view.attributes["margins"]
    padded = make_pad(view.x, [(0, 0), *paddings, (0, 0)])
    return view.output.copy_with(padded, margins=((0, 0),) * len(paddings))


def replace_single_class_softmax(view: NodeView) -> Value:
    """Computes the softmax of one value, which is the highest quantized value, as a MAXIMUM."""
    requantized = replace(view.output.copy_with(), op="requantize", attributes={})
    return make_bound("maximum", requantized, requantized.qparams.high)
