"""The unidirectional LSTM, as a pure function of its state, with gradients through time.

Weights and biases are in the schema's order of gates: input, forget, cell, output.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from heliajax.errors import DTypeError, require, require_choice
from heliajax.kernels.lstm_cell import LstmCell, LstmGate
from heliajax.ops.checks import require_no_zero_point, require_symmetric, require_types
from heliajax.ops.decorators import custom_operator
from heliajax.ops.registry import INT8_INT16, Prepared
from heliajax.ops.requantizers import compute_product_ratio, make_requantizer
from heliajax.ops.sigmoid import find_nearest_power_of_two
from heliajax.ops.surrogate import (
    clamp_and_attach_gradient,
    evaluate_surrogate,
    get_dequantized,
    is_differentiable,
    is_float_mode,
    make_float_mode_result,
)
from heliajax.quant import Grid, QArray, Target, straight_through
from heliajax.quant.array_types import Array
from heliajax.quant.scales import divide_float64
from heliajax.quant.tracing import enable_x64, get_array_namespace, is_concrete

GATES = ("input", "forget", "cell", "output")
_KERNEL_GATE_ORDER = ("forget", "input", "cell", "output")

# The pre-activations of the gates are Q3.12.
_GATE_SCALE = np.float32(2**-12)
_GATE_LIMIT = 8.0

type _AdjustState = Callable[[Array, Any], Array]
"""Returns the final value of a float state, given the integers recorded for that time step."""


def _scan_floats(
    operands: Sequence[Array],
    gate_limit: float,
    adjust_hidden: _AdjustState,
    adjust_cell: _AdjustState,
    records: tuple[Array, ...] | None = None,
) -> tuple[Array, Array]:
    """Returns the hidden state after each time step of a time-major input, and the last cell state."""
    x, *parameters, hidden, cell = operands
    input_weights, hidden_weights, bias = map(jnp.concatenate, itertools.batched(parameters, len(GATES)))

    def run_time_step(state: tuple[Array, Array], inputs: tuple[Array, Any]) -> tuple[tuple[Array, Array], Array]:
        hidden, cell = state
        input_term, record = inputs
        preactivations = input_term + hidden @ hidden_weights.T
        input_gate, forget_gate, cell_gate, output_gate = jnp.split(preactivations, len(GATES), axis=-1)
        retained = jax.nn.sigmoid(forget_gate) * cell
        update = jax.nn.sigmoid(input_gate) * jnp.tanh(cell_gate)
        cell = adjust_cell(retained + update, record)
        hidden = adjust_hidden(jax.nn.sigmoid(output_gate) * jnp.tanh(cell), record)
        return (hidden, cell), hidden

    input_terms = jnp.clip(x @ input_weights.T + bias, -gate_limit, gate_limit)
    (_, cell), outputs = lax.scan(run_time_step, (hidden, cell), (input_terms, records))
    return outputs, cell


def _swap_time_axis(x: Array, time_major: bool) -> Array:
    """Converts between the caller's layout and the time-major layout, in either direction."""
    return x if time_major else x.swapaxes(0, 1)


def _run_float_lstm(
    x: Array, *other_operands: Array, cell_clip: float, time_major: bool, **_: object
) -> tuple[Array, Array, Array]:
    cell_limit = cell_clip if cell_clip > 0 else np.inf
    outputs, cell = _scan_floats(
        (_swap_time_axis(x, time_major), *other_operands),
        gate_limit=np.inf,
        adjust_hidden=lambda hidden, _: hidden,
        adjust_cell=lambda cell, _: jnp.clip(cell, -cell_limit, cell_limit),
    )
    return _swap_time_axis(outputs, time_major), outputs[-1], cell


def _check_operands(operands: Sequence[QArray], out: Grid | None, time_major: bool) -> None:
    x, *parameters, hidden, cell = operands
    weights, biases = parameters[:8], parameters[8:]
    time_axis, batch_axis = (0, 1) if time_major else (1, 0)
    require_types((8, 16), out, input=x, hidden=hidden)
    require_types((16,), cell=cell)
    require_symmetric(input=x.grid, hidden=hidden.grid, cell=cell.grid)
    is_sequence = x.ndim == 3 and x.shape[time_axis] > 0
    require(is_sequence, f"the input has shape {x.shape}; it must have three axes and at least one time step")
    names = [f"{side}_to_{gate}" for side in ("input", "hidden") for gate in GATES]
    for name, matrix in zip(names, weights, strict=True):
        require(matrix is not None, f"{name} is absent; the device has no LSTM with coupled gates")
        require_types((8,), None, **{name: matrix})
        require_no_zero_point(**{name: matrix})
    for gate, bias in zip(GATES, biases, strict=True):
        if not isinstance(bias, QArray) or bias.bits != 4 * x.bits:
            raise DTypeError(f"the runtime needs {gate}_bias, a QArray of int{4 * x.bits} codes; use zeros for none")
    expected_shape = (x.shape[batch_axis], weights[0].shape[0])
    require(
        hidden.shape == cell.shape == expected_shape,
        f"the states have shapes {hidden.shape} and {cell.shape}; both must be (batch, units), {expected_shape}",
    )


def _get_gate_operands(operands: Sequence[QArray], gate: str) -> Sequence[QArray]:
    """Returns the input weights, the hidden weights and the bias of one gate."""
    parameters = operands[1:-2]
    return parameters[GATES.index(gate) :: len(GATES)]


@enable_x64
def _prepare_lstm(*operands: QArray, cell_clip: float, **_: object) -> Prepared:
    x, hidden, cell = operands[0], operands[-2], operands[-1]
    target = x.target
    clip_ratio = divide_float64(np.float32(cell_clip), cell.scale)
    quantized_clip = get_array_namespace(cell.scale).clip(clip_ratio, 0, 32767).astype(np.int32)
    scale_power = find_nearest_power_of_two(cell.scale)[0]
    if is_concrete(quantized_clip):
        is_representable = quantized_clip > 0 or cell_clip <= 0
        require(is_representable, f"cell_clip is {cell_clip}, less than a step of the cell, {cell.scale}")
        require(-42 <= scale_power <= 2, f"the cell's scale is {cell.scale}; it must lie between 2**-42 and 4")

    requantizers = {}
    for gate in _KERNEL_GATE_ORDER:
        input_weights, hidden_weights = _get_gate_operands(operands, gate)[:2]
        for side, source, weights in (("input", x, input_weights), ("hidden", hidden, hidden_weights)):
            ratio = compute_product_ratio(source.scale, weights.scale, _GATE_SCALE, target)
            requantizers[f"{gate}_gate_{side}"] = make_requantizer(ratio, target)
    # The gates' outputs are Q0.15, so a product of two has scale 2**-30.
    requantizers["forget_to_cell"] = make_requantizer(2.0**-15, target)
    requantizers["input_to_cell"] = make_requantizer(divide_float64(2.0**-30, cell.scale), target)
    requantizers["output"] = make_requantizer(divide_float64(2.0**-30, hidden.scale), target, hidden.zero_point)
    return Prepared(requantizers, {"cell_clip": quantized_clip, "cell_scale_power": scale_power})


def _build_kernel(operands: Sequence[QArray], prepared: Prepared) -> LstmCell:
    requantizers = prepared.requantizers

    def build_gate(gate: str) -> LstmGate:
        input_weights, hidden_weights, bias = _get_gate_operands(operands, gate)
        from_input = requantizers[f"{gate}_gate_input"]
        from_hidden = requantizers[f"{gate}_gate_hidden"]
        return LstmGate(
            input_weights.codes,
            hidden_weights.codes,
            from_input.multiplier,
            from_input.shift,
            from_hidden.multiplier,
            from_hidden.shift,
            input_bias=bias.codes,
            activation="TANH" if gate == "cell" else "SIGMOID",
        )

    return LstmCell(
        (build_gate("forget"), build_gate("input"), build_gate("cell"), build_gate("output")),
        requantizers["forget_to_cell"],
        requantizers["input_to_cell"],
        requantizers["output"],
        prepared.constants["cell_clip"],
        prepared.constants["cell_scale_power"],
    )


def _make_result(codes: Array, grid: Grid, floats: Array | None, target: Target) -> QArray:
    values = None if floats is None else straight_through(grid.dequantize(codes), floats)
    return QArray(codes, grid, values, target)


@custom_operator(
    _run_float_lstm,
    updates=(13, 14),
    dtypes=INT8_INT16,
    access_pattern="other",
    output_scale="same",
    weight_operands=tuple(range(1, 13)),
    prepare=_prepare_lstm,
)
def unidirectional_sequence_lstm(
    x: QArray,
    input_to_input: QArray,
    input_to_forget: QArray,
    input_to_cell: QArray,
    input_to_output: QArray,
    hidden_to_input: QArray,
    hidden_to_forget: QArray,
    hidden_to_cell: QArray,
    hidden_to_output: QArray,
    input_bias: QArray,
    forget_bias: QArray,
    cell_bias: QArray,
    output_bias: QArray,
    hidden: QArray,
    cell: QArray,
    *,
    out: Grid | None = None,
    cell_clip: float = 0.0,
    time_major: bool = False,
    cell_activation: str = "tanh",
) -> tuple[QArray, QArray, QArray]:
    """Runs an LSTM with `U` units over a sequence.

    Args:
        x: int8 or int16 `QArray` `[N, T, K]`, or `[T, N, K]` if `time_major`.
        input_to_input: The input gate's input weights: int8 `[U, K]` with one scale.
        input_to_forget: The forget gate's input weights: int8 `[U, K]` with one scale.
        input_to_cell: The cell gate's input weights: int8 `[U, K]` with one scale.
        input_to_output: The output gate's input weights: int8 `[U, K]` with one scale.
        hidden_to_input: The input gate's recurrent weights: int8 `[U, U]` with one scale.
        hidden_to_forget: The forget gate's recurrent weights: int8 `[U, U]` with one scale.
        hidden_to_cell: The cell gate's recurrent weights: int8 `[U, U]` with one scale.
        hidden_to_output: The output gate's recurrent weights: int8 `[U, U]` with one scale.
        input_bias: int32 `[U]` (int64 for an int16 input), at the scale of `x` times that of `input_to_input`.
        forget_bias: As `input_bias`, for the forget gate.
        cell_bias: As `input_bias`, for the cell gate.
        output_bias: As `input_bias`, for the output gate.
        hidden: The initial hidden state: a `QArray` `[N, U]` of the type of `x`.
        cell: The initial cell state: an int16 `QArray` `[N, U]`. Its scale should be a power of two, because the
            tanh uses the nearest one.
        out: The quantization parameters to attach to the outputs. By default, those of `hidden`.
        cell_clip: The limit on the real magnitude of the cell state, or 0 for none.
        time_major: Whether time is the first axis of the input and the outputs.
        cell_activation: `"tanh"`, the only one that the device has.

    Returns:
        The outputs `[N, T, U]` (`[T, N, U]` if `time_major`), the last hidden state and the last cell state.

    Raises:
        DTypeError: An operand has an unsupported type.
        HeliajaxError: The device cannot compute the operator for these shapes, scales or zero points.
    """
    operands = (
        x,
        *(input_to_input, input_to_forget, input_to_cell, input_to_output),
        *(hidden_to_input, hidden_to_forget, hidden_to_cell, hidden_to_output),
        *(input_bias, forget_bias, cell_bias, output_bias),
        hidden,
        cell,
    )
    require_choice("cell_activation", cell_activation, ("tanh",))
    _check_operands(operands, out, time_major)
    out = out or hidden.grid
    target = x.target
    if is_float_mode(operands):
        floats = _run_float_lstm(*map(get_dequantized, operands), cell_clip=cell_clip, time_major=time_major)
        return (
            make_float_mode_result(floats[0], out, target),
            make_float_mode_result(floats[1], hidden.grid, target),
            make_float_mode_result(floats[2], cell.grid, target),
        )

    kernel = _build_kernel(operands, _prepare_lstm(*operands, cell_clip=cell_clip))
    with jax.enable_x64(True):
        sequence = _swap_time_axis(x.codes, time_major)
        unclamped_outputs, unclamped_cells = kernel.run(sequence, -x.zero_point, hidden.codes, cell.codes)
        cells = kernel.clamp_cell_state(unclamped_cells)
        outputs = clamp_and_attach_gradient(unclamped_outputs, hidden.grid, None, None, target).codes

    def snap_hidden(float_hidden: Array, record: tuple[Array, ...]) -> Array:
        return clamp_and_attach_gradient(record[0], hidden.grid, None, float_hidden, target).real

    def snap_cell(float_cell: Array, record: tuple[Array, ...]) -> Array:
        _, codes, is_unclamped = record
        return straight_through(cell.grid.dequantize(codes), jnp.where(is_unclamped, float_cell, 0))

    def run_surrogate(x: Array, *other_operands: Array) -> tuple[Array, Array]:
        """Scans in floats with each state replaced by the device's, so that every derivative is taken there."""
        time_major_operands = (_swap_time_axis(x, time_major), *other_operands)
        records = (unclamped_outputs, cells, cells == unclamped_cells)
        return _scan_floats(time_major_operands, _GATE_LIMIT, snap_hidden, snap_cell, records)

    float_outputs = float_hidden = float_cell = None
    if is_differentiable(operands):
        float_sequence, float_cell = evaluate_surrogate(run_surrogate, operands, {})
        float_outputs = _swap_time_axis(float_sequence, time_major)
        float_hidden = float_sequence[-1]
    return (
        _make_result(_swap_time_axis(outputs, time_major), out, float_outputs, target),
        _make_result(outputs[-1], hidden.grid, float_hidden, target),
        _make_result(cells[-1], cell.grid, float_cell, target),
    )
