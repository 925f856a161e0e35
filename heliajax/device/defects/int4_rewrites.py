"""Rewrites that avoid the defects of Helium's int4 kernels with the smallest model file."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from heliajax.device.defects import int4_triggers, triggers
from heliajax.device.defects.node_view import NodeView
from heliajax.device.defects.weighted_rewrites import crop_to_output, widen_weights_to_int8
from heliajax.graph.value import Value, make_pad, make_reshape
from heliajax.kernels.int4_rounding import find_predicated_pixels

_OPERATOR_BYTES = 200
"""The approximate size in a model file of a PAD or SLICE operator with its tensors."""


class _Extension(NamedTuple):
    """What is appended to a layer. The input channels and filter columns have weights of zero.

    Attributes:
        channels: The number of input channels.
        taps: The number of filter columns.
        rows, columns: The number of output rows and columns, which are sliced off again.
    """

    channels: int
    taps: int = 0
    rows: int = 0
    columns: int = 0

    def count_added_bytes(self, weight_shape: tuple[int, ...]) -> float:
        """Returns the growth of the model file."""
        *leading_shape, width, depth = weight_shape
        weight_count = math.prod(leading_shape) * (width + self.taps) * (depth + self.channels)
        operator_count = 2 if self.rows or self.columns else 1
        return (weight_count - math.prod(weight_shape)) / 2 + operator_count * _OPERATOR_BYTES


def _list_extensions(view: NodeView) -> Iterator[_Extension]:
    """Yields the candidates, those that compute fewer extra outputs first. The triggers repeat modulo 4."""
    if view.op == "fully_connected":
        yield from map(_Extension, range(1, 4))
        return
    height, width = view.window.output
    growths = itertools.product(range(4), repeat=2)
    for rows, columns in sorted(growths, key=lambda growth: (height + growth[0]) * (width + growth[1])):
        for channels, taps in itertools.product(range(4), repeat=2):
            yield _Extension(channels, taps, rows, columns)


def _extend_fully_connected(view: NodeView, extension: _Extension) -> Value:
    depth = view.weights.shape[1]
    x = view.x
    if x.shape[-1:] != (depth,) or x.ndim > 4:
        x = make_reshape(x, (x.size // depth, depth))
    paddings = [(0, 0)] * (x.ndim - 1) + [(0, extension.channels)]
    weights = np.pad(view.weights.array, [(0, 0), (0, extension.channels)])
    return view.output.copy_with(make_pad(x, paddings), view.weights.copy_with_data(weights))


def _extend_convolution(view: NodeView, extension: _Extension, keeps_padding: bool) -> Value:
    """Returns the extended convolution. Unless `keeps_padding`, its PAD operator also applies the spatial padding."""
    weights = np.pad(view.weights.array, [(0, 0), (0, 0), (0, extension.taps), (0, extension.channels)])
    batch_size, height, width, channel_count = view.output.shape
    output_size = (height + extension.rows, width + extension.columns)
    window = view.window._replace(size=weights.shape[1:3], output=output_size)
    spatial_paddings = ((0, 0), (0, 0)) if keeps_padding else window.get_paddings(view.x.shape)
    return view.output.copy_with(
        make_pad(view.x, [(0, 0), *spatial_paddings, (0, extension.channels)]),
        view.weights.copy_with_data(weights),
        shape=(batch_size, *output_size, channel_count),
        padding=view.attributes["padding"] if keeps_padding else "VALID",
    )


def _build_candidates(view: NodeView, extension: _Extension) -> Iterator[Value]:
    if view.op == "fully_connected":
        yield _extend_fully_connected(view, extension)
        return
    if not (extension.taps or extension.rows or extension.columns):
        yield _extend_convolution(view, extension, keeps_padding=True)
    yield _extend_convolution(view, extension, keeps_padding=False)


def _find_twice_rounded_pixels(view: NodeView) -> np.ndarray:
    """Returns the mask of the output pixels that the target rounds twice."""
    is_predicated = view.has_position_dependent_rounding and find_predicated_pixels(view.dispatch_shapes, True)
    return np.broadcast_to(is_predicated, view.output.shape[:3])


def _is_valid_replacement(view: NodeView, candidate: NodeView) -> bool:
    """Returns whether `candidate` triggers no int4 defect, and rounds each pixel as `view` does."""
    if int4_triggers.has_unaligned_load(candidate):
        return False
    if view.op == "fully_connected":
        return True
    if int4_triggers.has_twice_rounded_pixels(candidate) or triggers.has_wrong_row_edge_s4(candidate):
        return False
    _, height, width, _ = view.output.shape
    return np.array_equal(_find_twice_rounded_pixels(candidate)[:, :height, :width], _find_twice_rounded_pixels(view))


def extend_or_widen(view: NodeView) -> Value | None:
    """Pads the layer with zeros until it triggers no int4 defect, or stores its weights as int8 if that is smaller."""
    if not view.weights.constant:
        return None
    # The int8 kernels round every pixel in the same way.
    can_widen = view.op == "fully_connected" or not _find_twice_rounded_pixels(view).any()
    max_added_bytes = view.weights.size / 2 if can_widen else math.inf
    for extension in sorted(_list_extensions(view), key=lambda item: item.count_added_bytes(view.weights.shape)):
        if extension.count_added_bytes(view.weights.shape) >= max_added_bytes:
            break
        for candidate in _build_candidates(view, extension):
            if _is_valid_replacement(view, replace(view, output=candidate)):
                return candidate if view.op == "fully_connected" else crop_to_output(view, candidate)
    return widen_weights_to_int8(view) if can_widen else None


def avoid_optimized_depthwise_kernel(view: NodeView) -> Value | None:
    """Selects the generic int4 kernel by dilating a filter axis of length 1, or else stores the weights as int8."""
    height, width = view.window.size
    if 1 in (height, width):
        dilated = view.output.copy_with(dilation=(2, 1) if height == 1 else (1, 2))
        if not triggers.has_odd_depthwise_channels_s4(replace(view, output=dilated)):
            return dilated
    return widen_weights_to_int8(view)
