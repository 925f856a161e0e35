"""The triggers of the defects in Helium's int4 kernels, which depend on how a kernel divides a layer into rows.

A row is the input of one output pixel: `KH * KW * C` bytes. Tensors and scratch buffers start on a word boundary.
"""

import math
from typing import NamedTuple

from heliajax.device.defects.node_view import NodeView
from heliajax.kernels import dispatch_predicates as predicates

_VLD2_BYTES = 32
"""The length of a de-interleaving load. Shorter rows are read with loads that need no alignment."""

_ROW_BLOCK = 4
"""The number of rows that the matrix multiplication processes at a time."""


class _MatrixCall(NamedTuple):
    """A call of `arm_nn_mat_mult_nt_t_s4`: the offset of its first row, its row count, and the bytes between rows."""

    offset: int
    row_count: int
    row_stride: int


def _list_direct_calls(layer: predicates.Layer) -> list[_MatrixCall]:
    """Returns the calls that the 1x1 and 1xN kernels make on the input tensor itself; none for other layers.

    Offsets repeat modulo 4, so only the first four images and image rows are listed.
    """
    window = layer.window
    batch_size, height, width, depth = layer.input_shape
    image_offsets = [index * height * width * depth for index in range(min(batch_size, 4))]
    row_stride = window.stride[1] * depth
    if predicates.is_convolve_1x1(layer):
        if predicates.is_convolve_1x1_fast(layer):
            return [_MatrixCall(0, batch_size * height * width, depth)]
        offsets = [index * window.stride[0] * width * depth for index in range(min(window.output[0], 4))]
        return [
            _MatrixCall(base + offset, window.output[1], row_stride) for base in image_offsets for offset in offsets
        ]
    if not predicates.is_convolve_1_x_n(layer):
        return []
    # Another function computes the outputs that touch the padding. Releases before November 2026 count unused input,
    # which is a negative padding, as padding.
    _, (left, right) = window.get_paddings(layer.input_shape)
    left_count = math.ceil(left / window.stride[1])
    right_counts = {math.ceil(padding / window.stride[1]) for padding in (max(right, 0), abs(right))}
    row_counts = [max(window.output[1] - left_count - right_count, 0) for right_count in right_counts]
    offset = left_count * row_stride - left * depth
    return [_MatrixCall(base + offset, row_count, row_stride) for base in image_offsets for row_count in row_counts]


def _can_use_im2col(layer: predicates.Layer) -> bool:
    """Returns whether any release copies the rows into a scratch buffer. Releases differ on irregular 1xN layers."""
    if predicates.is_convolve_1x1(layer):
        return False
    is_regular_row = predicates.is_convolve_1_x_n(layer) and predicates.convolve_1_x_n_padding_supported(layer)
    return not is_regular_row or layer.depth % 2 == 1


def has_unaligned_load(view: NodeView) -> bool:
    """A VLD2 instruction reads a row that does not start on a word boundary."""
    channel_count, row_length = view.weights.shape[0], math.prod(view.weights.shape[1:])
    if not view.has_int4_weights or row_length < _VLD2_BYTES:
        return False
    # With an odd row length, the weights of every second channel start mid-byte and the load starts a byte later.
    skips_first_byte = row_length % 2 == 1 and channel_count > 1
    if view.op == "fully_connected":
        return skips_first_byte or (row_length % 4 != 0 and view.output.size > channel_count)
    layer = view.dispatch_shapes
    if not layer.ungrouped:
        return False
    calls = _list_direct_calls(layer)
    if _can_use_im2col(layer):
        pixel_count = math.prod(layer.window.output)
        if row_length % 2 == 1:
            calls.append(_MatrixCall(0, pixel_count, row_length))
        elif row_length % 4 == 2 and pixel_count > 1:
            return True  # `arm_convolve_even_s4` de-interleaves every row.
    for call in calls:
        # Only a remainder of one or two rows uses the instruction.
        remainder = call.row_count % _ROW_BLOCK
        has_unaligned_second_row = remainder == 2 and call.row_stride % 4 != 0
        if remainder in (1, 2) and (skips_first_byte or call.offset % 4 != 0 or has_unaligned_second_row):
            return True
    return False


def has_twice_rounded_pixels(view: NodeView) -> bool:
    """With single rounding, a remainder of two or three rows takes a requantization that rounds twice.

    It is no defect for a target that reproduces this rounding.
    """
    if not view.has_int4_weights or view.target.rounding != "single" or view.has_position_dependent_rounding:
        return False
    layer = view.dispatch_shapes
    if not layer.ungrouped:
        return False
    row_counts = [call.row_count for call in _list_direct_calls(layer)]
    if _can_use_im2col(layer):
        row_counts.append(math.prod(layer.window.output))
    return any(row_count % _ROW_BLOCK > 1 for row_count in row_counts)
