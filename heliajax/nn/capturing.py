"""Everything that the hand-written modules do differently while `convert` captures their graph."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax import ops
from heliajax.errors import require
from heliajax.ops import recording
from heliajax.quant import Grid, QArray
from heliajax.quant.array_types import Array


def reject_capture_in_training(is_training: bool) -> None:
    """Raises if a layer in training mode is being captured."""
    require(not (is_training and recording.is_capturing()), "the layer is in training mode; call eval() on the module")


def replace_nans(x: Array) -> Array:
    """Replaces NaN by 0. A captured graph leaves this out, because the device's QUANTIZE does the same."""
    return x if recording.is_capturing() else jnp.where(jnp.isnan(x), 0, x)


def scan_svdf(
    x: QArray,
    weights: tuple[QArray, QArray, QArray],
    initial_state: QArray,
    *,
    out: Grid,
    rank: int,
    activation: str | None,
) -> QArray:
    """Applies `ops.svdf` to each frame of `x[batch, time, features]`.

    `weights` holds the feature filter, the time filter and the bias. A captured graph gets one node for the whole
    sequence, which `convert` then unrolls or streams.
    """
    if recording.is_capturing():
        codes = jnp.zeros((*x.shape[:2], weights[-1].size), np.int8)
        results = QArray(codes, out, target=x.target), initial_state
        attributes = ("rank", rank), ("activation", activation)
        return recording.record_call("svdf", attributes, (x, *weights, initial_state), results)[0]
    return _scan_frames(x, weights, initial_state, out, rank, activation)


@functools.partial(jax.jit, static_argnames=("rank", "activation"))
def _scan_frames(
    x: QArray,
    weights: tuple[QArray, QArray, QArray],
    initial_state: QArray,
    out: Grid,
    rank: int,
    activation: str | None,
) -> QArray:
    def process_frame(state: QArray, frame: QArray) -> tuple[QArray, QArray]:
        output, state = ops.svdf(frame, *weights, state, out=out, rank=rank, activation=activation)
        return state, output

    _, outputs = lax.scan(process_frame, initial_state, x.swapaxes(0, 1).spread())
    return replace(outputs, grid=out).swapaxes(0, 1)
