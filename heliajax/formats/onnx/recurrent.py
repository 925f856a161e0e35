"""The recurrent operators of ONNX as JAX scans."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require, require_choice
from heliajax.formats.onnx.operands import read_integers
from heliajax.quant.array_types import Array

type _State = tuple[Array, ...]
"""The hidden state, followed by the cell state in an LSTM."""

_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Weights(NamedTuple):
    """The parameters of one direction. The last axis of each holds all gates."""

    input_kernel: Array
    recurrent_kernel: Array
    input_bias: Array
    recurrent_bias: Array


def _sum_projections(weights: _Weights, x: Array, hidden: Array) -> jax.Array:
    bias = weights.input_bias + weights.recurrent_bias
    return jnp.matmul(x, weights.input_kernel) + jnp.matmul(hidden, weights.recurrent_kernel) + bias


def _run_lstm_step(weights: _Weights, state: _State, x: Array) -> _State:
    hidden, cell = state
    input_gate, output_gate, forget_gate, candidate = jnp.split(_sum_projections(weights, x, hidden), 4, axis=-1)
    cell = jax.nn.sigmoid(forget_gate) * cell + jax.nn.sigmoid(input_gate) * jnp.tanh(candidate)
    return jax.nn.sigmoid(output_gate) * jnp.tanh(cell), cell


def _run_gru_step(linear_before_reset: bool, weights: _Weights, state: _State, x: Array) -> _State:
    (hidden,) = state
    gate_width = 2 * hidden.shape[-1]
    gate_weights = _Weights(*(array[..., :gate_width] for array in weights))
    input_kernel, recurrent_kernel, input_bias, recurrent_bias = (array[..., gate_width:] for array in weights)
    update_gate, reset_gate = jnp.split(jax.nn.sigmoid(_sum_projections(gate_weights, x, hidden)), 2, axis=-1)
    if linear_before_reset:
        recurrent_term = reset_gate * (jnp.matmul(hidden, recurrent_kernel) + recurrent_bias)
    else:
        recurrent_term = jnp.matmul(reset_gate * hidden, recurrent_kernel) + recurrent_bias
    candidate = jnp.tanh(jnp.matmul(x, input_kernel) + input_bias + recurrent_term)
    return (candidate + update_gate * (hidden - candidate),)


def _run_rnn_step(activation: Callable[[Array], Array], weights: _Weights, state: _State, x: Array) -> _State:
    return (activation(_sum_projections(weights, x, state[0])),)


def _scan_directions(
    run_step: Callable[[_Weights, _State, Array], _State],
    x: Array,
    kernels: tuple[Array, Array],
    biases: Array | None,
    sequence_lengths: Array | None,
    initial_states: Sequence[Array | None],
    direction: str,
    layout: int,
) -> tuple[jax.Array, ...]:
    """Returns the hidden state of every step, and then the final value of each state, in the layouts of ONNX."""
    require_choice("direction", direction, _REVERSALS)
    if layout:
        x = x.swapaxes(0, 1)
        initial_states = [None if state is None else state.swapaxes(0, 1) for state in initial_states]
    step_count, batch_size, _ = x.shape
    lengths = read_integers("sequence_lens", sequence_lengths)
    require(set(lengths) <= {step_count}, f"sequence_lens is {lengths}; every sequence must have {step_count} steps")
    direction_count, gate_width, hidden_size = kernels[1].shape
    if biases is None:
        biases = np.zeros((direction_count, 2 * gate_width), np.float32)
    zeros = np.zeros((batch_size, hidden_size), np.float32)

    def scan_direction(index: int, reverse: bool) -> tuple[Array, ...]:
        weights = _Weights(kernels[0][index].T, kernels[1][index].T, *biases[index].reshape(2, -1))

        def advance_state(state: _State, frame: Array) -> tuple[_State, Array]:
            state = run_step(weights, state, frame)
            return state, state[0]

        initial_state = tuple(zeros if state is None else state[index] for state in initial_states)
        final_state, hidden_states = lax.scan(advance_state, initial_state, x, reverse=reverse)
        return hidden_states, hidden_states[0 if reverse else -1], *final_state[1:]

    results = [scan_direction(index, reverse) for index, reverse in enumerate(_REVERSALS[direction])]
    # Joining the directions along the features gives the layout that exporters transpose the result to.
    sequences, *final_states = (
        jnp.concatenate(arrays, axis=-1).reshape(*arrays[0].shape[:-1], -1, hidden_size)
        for arrays in zip(*results, strict=True)
    )
    if layout:
        return sequences.swapaxes(0, 1), *final_states
    return sequences.swapaxes(1, 2), *(state.swapaxes(0, 1) for state in final_states)


def _require_activations(activations: list[str] | None, expected: list[str]) -> None:
    is_standard = activations in (None, expected, 2 * expected)
    require(is_standard, f"activations is {activations}; it must be {expected} for each direction")


def _run_lstm(
    x: Array,
    input_kernels: Array,
    recurrent_kernels: Array,
    biases: Array | None = None,
    sequence_lengths: Array | None = None,
    initial_hidden: Array | None = None,
    initial_cell: Array | None = None,
    peepholes: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> tuple[jax.Array, ...]:
    _require_activations(activations, ["Sigmoid", "Tanh", "Tanh"])
    require_choice("input_forget", input_forget, [0])
    require(peepholes is None, "the operator has peephole weights, which are not supported")
    kernels, states = (input_kernels, recurrent_kernels), [initial_hidden, initial_cell]
    return _scan_directions(_run_lstm_step, x, kernels, biases, sequence_lengths, states, direction, layout)


def _run_gru(
    x: Array,
    input_kernels: Array,
    recurrent_kernels: Array,
    biases: Array | None = None,
    sequence_lengths: Array | None = None,
    initial_hidden: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> tuple[jax.Array, ...]:
    _require_activations(activations, ["Sigmoid", "Tanh"])
    run_step = functools.partial(_run_gru_step, bool(linear_before_reset))
    kernels = input_kernels, recurrent_kernels
    return _scan_directions(run_step, x, kernels, biases, sequence_lengths, [initial_hidden], direction, layout)


def _run_rnn(
    x: Array,
    input_kernels: Array,
    recurrent_kernels: Array,
    biases: Array | None = None,
    sequence_lengths: Array | None = None,
    initial_hidden: Array | None = None,
    *,
    activations: list[str] | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[jax.Array, ...]:
    is_relu = "Relu" in (activations or ())
    _require_activations(activations, ["Relu" if is_relu else "Tanh"])
    run_step = functools.partial(_run_rnn_step, jax.nn.relu if is_relu else jnp.tanh)
    kernels = input_kernels, recurrent_kernels
    return _scan_directions(run_step, x, kernels, biases, sequence_lengths, [initial_hidden], direction, layout)


OPERATORS: dict[str, Callable[..., Any]] = {"GRU": _run_gru, "LSTM": _run_lstm, "RNN": _run_rnn}
