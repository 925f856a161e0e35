"""The arithmetic of an LSTM: gates from Q3.12 to Q0.15, an int16 cell state, and an int8 or int16 hidden state."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import require
from heliajax.kernels.accumulate import Requantizer, compute_accumulator_bound
from heliajax.kernels.elementwise import multiply_and_requantize
from heliajax.kernels.fully_connected import accumulate_matmul
from heliajax.kernels.lowering import materialize
from heliajax.kernels.sigmoid import activate_int16
from heliajax.quant.array_types import Array, ArrayLike, as_array
from heliajax.quant.fixed_point import saturate
from heliajax.quant.target import Target
from heliajax.quant.tracing import get_array_namespace

# Helium accumulates this many products of a 16x8 gate, and the bias, in 32 bits.
_HELIUM_INT32_TERM_COUNT = 512

type _State = tuple[Array, Array]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LstmGate:
    """One gate of an LSTM with `U` units and `K` inputs. It is a pytree.

    Attributes:
        input_weights, hidden_weights: int8 `[U, K]` and `[U, U]`.
        input_multiplier, input_shift, hidden_multiplier, hidden_shift: Requantize each product to Q3.12.
        input_bias, hidden_bias: `[U]`, added to each product: int32 for int8 data, int64 for int16.
        activation: `"SIGMOID"` or `"TANH"`.
    """

    input_weights: Array
    hidden_weights: Array
    input_multiplier: ArrayLike
    input_shift: ArrayLike
    hidden_multiplier: ArrayLike
    hidden_shift: ArrayLike
    input_bias: Array | None = None
    hidden_bias: Array | None = None
    activation: str = field(default="SIGMOID", metadata={"static": True})


def compute_gate_term(
    x: Array, weights: Array, bias: Array | None, offset: ArrayLike, requantizer: Requantizer
) -> jax.Array:
    """Returns `(x + offset) @ weights.T + bias`, requantized to unclamped int32. int16 `x` uses int64 accumulators."""
    if x.dtype == np.int8:
        return requantizer(accumulate_matmul(x, weights, offset), bias, compute_accumulator_bound(x, x.shape[-1]))
    if requantizer.target.core != "m55":
        return requantizer(accumulate_matmul(x, weights, offset, use_int64=True), bias)
    require(x.shape[-1] == weights.shape[-1], f"the input has shape {x.shape} but the weights {weights.shape}")
    head, tail = slice(None, _HELIUM_INT32_TERM_COUNT), slice(_HELIUM_INT32_TERM_COUNT, None)
    accumulators = accumulate_matmul(x[..., head], weights[:, head], offset)
    if bias is not None:
        accumulators = accumulators + bias.astype(np.int32)
    accumulators = accumulators.astype(np.int64)
    if x.shape[-1] > _HELIUM_INT32_TERM_COUNT:
        accumulators += accumulate_matmul(x[..., tail], weights[:, tail], offset, use_int64=True)
    return requantizer(accumulators)


def _compute_all_terms(
    x: Array, offset: ArrayLike, gates: Sequence[LstmGate], source: Literal["input", "hidden"], target: Target
) -> jax.Array:
    """Returns the `source` terms of all `gates`, concatenated along the last axis, from one matrix product."""
    unit_count = len(gates[0].input_weights)
    xp = get_array_namespace(gates)

    def concatenate_field(suffix: str, *row_shape: int) -> Array:
        name, expected_shape = f"{source}_{suffix}", (unit_count, *row_shape)
        values = [getattr(gate, name) for gate in gates]
        for shape in (np.shape(value) for value in values if value is not None):
            is_valid = shape == expected_shape or (shape == () and not row_shape)
            require(is_valid, f"a gate's {name} has shape {shape}; it must be {expected_shape}")
        values = [np.int32(0) if value is None else value for value in values]
        return xp.concatenate([xp.broadcast_to(value, expected_shape) for value in values])

    requantizer = Requantizer(concatenate_field("multiplier"), concatenate_field("shift"), 0, target)
    weights = concatenate_field("weights", x.shape[-1])
    return compute_gate_term(x, weights, concatenate_field("bias"), offset, requantizer)


def compute_input_terms(x: Array, offset: ArrayLike, gates: Sequence[LstmGate], target: Target) -> jax.Array:
    """Returns the int16 Q3.12 contribution of `x[..., K]` to each gate, as `[..., len(gates) * U]`."""
    return saturate(_compute_all_terms(x, offset, gates, "input", target), np.int16)


def saturate_gate_term(term: jax.Array, target: Target) -> jax.Array:
    """Clamps an int32 term of a gate to the range of int16, unless the target saturates only the sum of the terms."""
    return jnp.clip(term, -32768, 32767) if target.variants.saturates_lstm_terms else term


def compute_gate_values(
    input_terms: Array, hidden: Array | None, offset: ArrayLike, gates: Sequence[LstmGate], target: Target
) -> list[jax.Array]:
    """Returns the Q0.15 value of each gate, from the result of `compute_input_terms` and the hidden state."""
    preactivations = input_terms
    if hidden is not None:
        shape = (*input_terms.shape[:-1], input_terms.shape[-1] // len(gates))
        require(hidden.shape == shape, f"the hidden state has shape {hidden.shape}; it must be {shape}")
        hidden_terms = _compute_all_terms(hidden, offset, gates, "hidden", target)
        preactivations = saturate(input_terms + saturate_gate_term(hidden_terms, target), np.int16)
    per_gate = jnp.split(materialize(preactivations), len(gates), axis=-1)
    return [
        materialize(activate_int16(materialize(preactivation), gate.activation))
        for preactivation, gate in zip(per_gate, gates, strict=True)
    ]


class LstmCell(NamedTuple):
    """The parameters of one time step.

    Attributes:
        gates: The forget, input, cell and output gate.
        forget_to_cell, input_to_cell: Requantize the products with those gates to the cell state's scale.
        output: Requantizes the product of the output gate and the cell state's tanh to the hidden state's scale.
        clip: The largest magnitude of the cell state, or 0 for the range of int16.
        scale_power: The base-2 logarithm of the cell state's scale.
    """

    gates: Sequence[LstmGate]
    forget_to_cell: Requantizer
    input_to_cell: Requantizer
    output: Requantizer
    clip: ArrayLike
    scale_power: ArrayLike

    def clamp_cell_state(self, cell: Array) -> jax.Array:
        """Clamps an int32 cell state to `clip`, and converts it to int16."""
        high = jnp.where(as_array(self.clip) > 0, self.clip, 32767)
        low = jnp.where(as_array(self.clip) > 0, -high, -32768)
        return jnp.clip(cell, low, high).astype(np.int16)

    def run_step(self, input_terms: Array, hidden: Array | None, hidden_offset: ArrayLike, cell: Array) -> _State:
        """Returns the next hidden and cell state as unclamped int32, from one time step of `compute_input_terms`."""
        target = self.output.target
        gate_values = compute_gate_values(input_terms, hidden, hidden_offset, self.gates, target)
        forget_gate, input_gate, cell_gate, output_gate = gate_values
        shape = forget_gate.shape
        require(cell.shape == shape, f"the cell state has shape {cell.shape}; it must be {shape}")
        retained = saturate(multiply_and_requantize(forget_gate, cell, 0, 0, self.forget_to_cell), np.int16)
        update = multiply_and_requantize(input_gate, cell_gate, 0, 0, self.input_to_cell)
        if target.core == "reference":
            # The device libraries saturate only the sum.
            update = jnp.clip(update, -32768, 32767)
        next_cell = materialize(retained + update)
        cell_tanh = materialize(
            activate_int16(self.clamp_cell_state(next_cell), "TANH", as_array(self.scale_power) + 12)
        )
        next_hidden = materialize(multiply_and_requantize(output_gate, cell_tanh, 0, 0, self.output))
        return next_hidden, next_cell

    def run(self, x: Array, offset: ArrayLike, hidden: Array, cell: Array) -> _State:
        """Returns the hidden and cell state after each time step of `x[T, N, K]`, as unclamped int32 `[T, N, U]`."""

        def advance_state(state: _State, input_terms: Array) -> tuple[_State, _State]:
            hidden, cell = state
            next_hidden, next_cell = self.run_step(input_terms, hidden, -as_array(self.output.offset), cell)
            return (saturate(next_hidden, x.dtype), self.clamp_cell_state(next_cell)), (next_hidden, next_cell)

        input_terms = compute_input_terms(x, offset, self.gates, self.output.target)
        _, states = lax.scan(advance_state, (hidden, cell), input_terms)
        return states
