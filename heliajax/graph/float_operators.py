"""The operators of a float graph: the device's, and composite ones that a layer builds from several of those.

A composite operator has the properties of the device operator that it resembles, and its own float function. Its
`exact` field is not used.
"""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.ops import OPERATORS
from heliajax.ops.lstm import GATES
from heliajax.ops.registry import Operator
from heliajax.quant.array_types import Array

SATURATING_VALUE = 1e30
"""A real value that saturates at any scale."""


def _apply_function(x: Array, *, function: Callable[[Array], Array]) -> Array:
    return function(x)


def _apply_mask(x: Array, mask: Array, *, sign: int) -> Array:
    return jnp.where(mask, x, sign * SATURATING_VALUE)


def _compute_masked_softmax(x: Array, mask: Array, *, beta: float = 1.0) -> Array:
    return jax.nn.softmax(jnp.where(mask, beta * x, -SATURATING_VALUE))


def run_float_lstm(
    x: Array,
    kernel: Array,
    recurrent_kernel: Array,
    bias: Array,
    cell_clip: float,
    state: tuple[Array, Array] | None = None,
) -> tuple[Array, Array, Array]:
    """Returns the outputs, the last hidden state and the last cell state for `x[batch, time, features]`.

    The parameters are laid out as in `nn.LSTM`. `state` holds the hidden and the cell state, and defaults to zeros.
    """
    zeros = jnp.zeros((len(x), len(recurrent_kernel)), np.float32)
    parameters = [part for array in (kernel.T, recurrent_kernel.T, bias) for part in jnp.split(array, len(GATES))]
    float_function = OPERATORS["unidirectional_sequence_lstm"].real
    assert float_function
    return float_function(x, *parameters, *(state or (zeros, zeros)), cell_clip=cell_clip)


def _compute_lstm(
    x: Array, kernel: Array, recurrent_kernel: Array, bias: Array, *, cell_clip: float, **_: int
) -> Array:
    return run_float_lstm(x, kernel, recurrent_kernel, bias, cell_clip)[0]


def _compute_gru(x: Array, kernel: Array, recurrent_kernel: Array, bias: Array, recurrent_bias: Array) -> Array:
    def run_step(hidden: Array, frame_terms: Array) -> tuple[Array, Array]:
        input_terms = jnp.split(frame_terms, 3, axis=-1)
        hidden_terms = jnp.split(hidden @ recurrent_kernel + recurrent_bias, 3, axis=-1)
        reset_gate = jax.nn.sigmoid(input_terms[0] + hidden_terms[0])
        update_gate = jax.nn.sigmoid(input_terms[1] + hidden_terms[1])
        candidate = jnp.tanh(input_terms[2] + reset_gate * hidden_terms[2])
        hidden = candidate + update_gate * (hidden - candidate)
        return hidden, hidden

    zeros: Array = jnp.zeros((len(x), len(recurrent_kernel)), np.float32)
    return jax.lax.scan(run_step, zeros, (x @ kernel + bias).swapaxes(0, 1))[1].swapaxes(0, 1)


_COMPOSITE_OPERATORS = [
    # Any elementwise `function` of one int8 tensor.
    replace(OPERATORS["elu"], name="lookup_table", real=_apply_function),
    # `x` where the constant mask is true, and elsewhere the lowest (`sign=-1`) or highest (`sign=1`) value of its type.
    replace(OPERATORS["relu6"], name="mask", real=_apply_mask, access_pattern="other"),
    # A softmax over the elements where the constant mask is true. The others have probability 0.
    replace(OPERATORS["softmax"], name="masked_softmax", real=_compute_masked_softmax),
    # `nn.LSTM`, from a state of zeros. A `cell_clip` of 0 is none.
    replace(OPERATORS["tanh"], name="lstm", real=_compute_lstm, access_pattern="other"),
    # `nn.GRU`, from a state of zeros. A captured graph has this node too, with quantized operands.
    replace(OPERATORS["tanh"], name="gru", real=_compute_gru, access_pattern="other"),
]

FLOAT_OPERATORS: Mapping[str, Operator] = ChainMap({op.name: op for op in _COMPOSITE_OPERATORS}, OPERATORS)
"""Every operator that the graph of an imported network may contain, by name."""
