"""The LSTM kernels: a gate, a time step and a sequence, for int8 and for int16 data.

The gate and the step take no input offsets: as in the C functions, their biases are effective
ones, with the zero points folded in. The sequence takes raw biases.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from heliajax.errors import require
from heliajax.kernels.accumulate import INPUT_OFFSET, OUTPUT_OFFSET, Requantizer
from heliajax.kernels.lstm_cell import LstmCell, LstmGate, compute_gate_values, compute_input_terms
from heliajax.quant.argument_checks import (
    INT8,
    INT16,
    INT32,
    INT64,
    MULTIPLIER,
    SHIFT,
    SHIFT_S64,
    ArgumentSpec,
    ArraySpec,
    make_variant,
)
from heliajax.quant.array_types import Array, ArrayLike
from heliajax.quant.fixed_point import saturate
from heliajax.quant.target import DEFAULT_TARGET, Target

_GATE_NAMES = ("forget_gate", "input_gate", "cell_gate", "output_gate")
_PRODUCT_NAMES = ("forget_to_cell", "input_to_cell", "output")
_ZERO_OFFSET = ArraySpec(np.int32, 0, 0)


class _GateSpec(NamedTuple):
    """The types and ranges of the fields of an `LstmGate`."""

    bias: ArraySpec
    shift: ArraySpec

    def check_argument(self, name: str, value: LstmGate) -> LstmGate:
        require(isinstance(value, LstmGate), f"{name} is a {type(value).__name__}; it must be an LstmGate")
        specs = {"weights": INT8, "bias": self.bias, "multiplier": MULTIPLIER, "shift": self.shift}
        checked_fields: dict = {}
        for source in ("input", "hidden"):
            for suffix, spec in specs.items():
                field_name = f"{source}_{suffix}"
                if (field_value := getattr(value, field_name)) is not None:
                    checked_fields[field_name] = spec.check_argument(f"{name}.{field_name}", field_value)
        return replace(value, **checked_fields)


def _make_specs(
    data: ArraySpec, gate: _GateSpec, input_offset: ArraySpec, output_offset: ArraySpec
) -> dict[str, ArgumentSpec]:
    return {
        **dict.fromkeys(("input", "data_in", "hidden_in", "hidden_state"), data),
        **dict.fromkeys(("gate", *_GATE_NAMES), gate),
        **{f"{name}_multiplier": MULTIPLIER for name in _PRODUCT_NAMES},
        **{f"{name}_shift": SHIFT for name in _PRODUCT_NAMES},
        "cell_state": INT16,
        "cell_clip": ArraySpec(np.int32, 0, 32767),
        "cell_scale_power": ArraySpec(np.int32, -42, 2),
        "input_offset": input_offset,
        "output_offset": output_offset,
    }


_SPECS_S8 = _make_specs(INT8, _GateSpec(INT32, SHIFT), INPUT_OFFSET, OUTPUT_OFFSET)
_SPECS_S16 = _make_specs(INT16, _GateSpec(INT64, SHIFT_S64), _ZERO_OFFSET, _ZERO_OFFSET)


def _calculate_gate(
    data_in: Array, hidden_in: Array | None = None, *, gate: LstmGate, target: Target = DEFAULT_TARGET
) -> jax.Array:
    """Returns one gate's int16 Q0.15 values `[N, U]`, from `data_in[N, K]` and `hidden_in[N, U]`.

    `hidden_in=None` omits the recurrent term.
    """
    input_terms = compute_input_terms(data_in, 0, [gate], target)
    (values,) = compute_gate_values(input_terms, hidden_in, 0, [gate], target)
    return values.astype(np.int16)


def _run_step(
    data_in: Array,
    hidden_in: Array | None = None,
    *,
    cell_state: Array,
    forget_gate: LstmGate,
    input_gate: LstmGate,
    cell_gate: LstmGate,
    output_gate: LstmGate,
    forget_to_cell_multiplier: ArrayLike,
    forget_to_cell_shift: ArrayLike,
    input_to_cell_multiplier: ArrayLike,
    input_to_cell_shift: ArrayLike,
    output_multiplier: ArrayLike,
    output_shift: ArrayLike,
    cell_scale_power: ArrayLike,
    cell_clip: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    target: Target = DEFAULT_TARGET,
) -> tuple[jax.Array, jax.Array]:
    """Returns the next hidden state and int16 cell state `[N, U]`, from `data_in[N, K]` and the current states.

    `hidden_in=None` omits the recurrent terms, as in the first time step of a sequence.
    """
    lstm = LstmCell(
        (forget_gate, input_gate, cell_gate, output_gate),
        Requantizer(forget_to_cell_multiplier, forget_to_cell_shift, 0, target),
        Requantizer(input_to_cell_multiplier, input_to_cell_shift, 0, target),
        Requantizer(output_multiplier, output_shift, output_offset, target),
        cell_clip,
        cell_scale_power,
    )
    input_terms = compute_input_terms(data_in, 0, lstm.gates, target)
    hidden, cell = lstm.run_step(input_terms, hidden_in, 0, cell_state)
    return saturate(hidden, data_in.dtype), lstm.clamp_cell_state(cell)


def _run_sequence(
    input: Array,
    hidden_state: Array | None = None,
    cell_state: Array | None = None,
    *,
    forget_gate: LstmGate,
    input_gate: LstmGate,
    cell_gate: LstmGate,
    output_gate: LstmGate,
    forget_to_cell_multiplier: ArrayLike,
    forget_to_cell_shift: ArrayLike,
    input_to_cell_multiplier: ArrayLike,
    input_to_cell_shift: ArrayLike,
    output_multiplier: ArrayLike,
    output_shift: ArrayLike,
    cell_scale_power: ArrayLike,
    cell_clip: ArrayLike = 0,
    input_offset: ArrayLike = 0,
    output_offset: ArrayLike = 0,
    time_major: bool = False,
    target: Target = DEFAULT_TARGET,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the outputs `[N, T, U]` for `input[N, T, K]`, and the last hidden state and int16 cell state `[N, U]`.

    With `time_major` the first two axes are `[T, N]`. A state that is `None` starts at the real value 0.
    """
    is_valid = input.ndim == 3 and input.shape[0 if time_major else 1] > 0
    require(is_valid, f"the input has shape {input.shape}; it must have three axes and at least one time step")
    lstm = LstmCell(
        (forget_gate, input_gate, cell_gate, output_gate),
        Requantizer(forget_to_cell_multiplier, forget_to_cell_shift, 0, target),
        Requantizer(input_to_cell_multiplier, input_to_cell_shift, 0, target),
        Requantizer(output_multiplier, output_shift, output_offset, target),
        cell_clip,
        cell_scale_power,
    )
    sequence = input if time_major else input.swapaxes(0, 1)
    state_shape = (sequence.shape[1], len(forget_gate.input_weights))
    if hidden_state is None:
        hidden_state = jnp.full(state_shape, output_offset, input.dtype)
    if cell_state is None:
        cell_state = jnp.zeros(state_shape, np.int16)
    hidden_states, cell_states = lstm.run(sequence, input_offset, hidden_state, cell_state)
    outputs = saturate(hidden_states, input.dtype)
    return outputs if time_major else outputs.swapaxes(0, 1), outputs[-1], lstm.clamp_cell_state(cell_states[-1])


lstm_calculate_gate_s8_s16 = make_variant(_calculate_gate, "lstm_calculate_gate_s8_s16", _SPECS_S8)
lstm_calculate_gate_s16 = make_variant(_calculate_gate, "lstm_calculate_gate_s16", _SPECS_S16)
lstm_step_s8 = make_variant(_run_step, "lstm_step_s8", _SPECS_S8)
lstm_step_s16 = make_variant(_run_step, "lstm_step_s16", _SPECS_S16)
lstm_unidirectional_s8 = make_variant(_run_sequence, "lstm_unidirectional_s8", _SPECS_S8)
lstm_unidirectional_s16 = make_variant(_run_sequence, "lstm_unidirectional_s16", _SPECS_S16)
