"""Which tensors of a graph can saturate, and at which end of their quantized range."""

from typing import NamedTuple

import numpy as np

from heliajax.graph.ir import Graph
from heliajax.ops import OPERATORS
from heliajax.ops.activation import ACTIVATIONS
from heliajax.quant import Grid


class SaturationTarget(NamedTuple):
    """A tensor whose saturation is worth measuring.

    Attributes:
        tensor_index: The tensor's index.
        op: The operator that computes the tensor, or `"input"`.
        grid: The tensor's quantization parameters.
        clips: Whether the lowest, and whether the highest, quantized value can stand for a clipped real value.
    """

    tensor_index: int
    op: str
    grid: Grid
    clips: tuple[bool, bool]


def _find_clipping_ends(op: str, activation: str | None, qparams: Grid) -> tuple[bool, bool]:
    """Returns whether each end of the quantized range clips. An end at real 0 or at an activation's limit does not."""
    if op in OPERATORS and OPERATORS[op].is_bounded:
        return False, False
    activation_min, activation_max = (
        int(qparams.nearest(np.array(limit, np.float32))) for limit in ACTIVATIONS[activation]
    )
    zero_point = qparams.zero_point.item()
    clips_low = zero_point != qparams.low and activation_min < qparams.low
    clips_high = zero_point != qparams.high and activation_max > qparams.high
    return clips_low, clips_high


def find_saturation_targets(graph: Graph) -> list[SaturationTarget]:
    """Returns the 8-bit and 16-bit tensors that are inputs or results of arithmetic."""
    candidates: list[tuple[int, str, str | None]] = [(index, "input", None) for index in graph.inputs]
    for node in graph.nodes:
        if node.op in ACTIVATIONS:
            candidates += [(index, node.op, node.op) for index in node.outputs]
        elif not OPERATORS[node.op].passes_codes_through:
            candidates += [(index, node.op, node.attributes.get("activation")) for index in node.outputs]
    targets = []
    for index, op, activation in candidates:
        qparams = graph.tensors[index].grid
        if qparams and qparams.bits <= 16:
            targets.append(SaturationTarget(index, op, qparams, _find_clipping_ends(op, activation, qparams)))
    return targets
