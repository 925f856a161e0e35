from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, HeliajaxError, QArray, Target, ops
from tests.support.calls import (
    REFERENCE,
    assert_gradient,
    draw_activations,
    draw_bias,
    draw_weights,
    invoke_micro,
    make_qarray,
    serialize_call,
    set_target,
)
from tests.support.tflite_micro import assert_same, create_interpreter

lstm = ops.unidirectional_sequence_lstm


def make_zeros(shape, grid):
    return QArray(grid.quantize(np.zeros(shape)), grid, target=REFERENCE)


def draw_lstm_operands(bits, magnitude=0.7, batch=2):
    rng = np.random.default_rng(bits)
    x = draw_activations(rng, (2, 4, 5), bits)
    input_weights = [draw_weights(rng, (6, 5), magnitude) for _ in range(4)]
    recurrent_weights = [draw_weights(rng, (6, 6), magnitude) for _ in range(4)]
    biases = [draw_bias(rng, 6, x, matrix, 4 * bits) for matrix in input_weights]
    hidden = make_zeros((batch, 6), Grid.of(0.9 / 2 ** (bits - 1), -3 if bits == 8 else 0, bits))
    cell = make_zeros((batch, 6), Grid.of(2**-13, 0, 16))
    return [x, *input_weights, *recurrent_weights, *biases, hidden, cell]


def draw_svdf_operands(bits, zero_point=0, magnitude=2.0):
    rng = np.random.default_rng(bits)
    time_weights = draw_weights(rng, (8, 3), 1.0, bits)
    state = make_zeros((2, 24), Grid.of(magnitude / 2 ** (bits - 1), zero_point, bits))
    x = draw_activations(rng, (2, 7), 8)
    feature_weights = draw_weights(rng, (8, 7))
    bias = draw_bias(rng, 4, state, time_weights)
    return [x, feature_weights, time_weights, bias, state]


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        (lstm, draw_lstm_operands(8), {"cell_clip": 0.6}),
        (lstm, draw_lstm_operands(16, 20.0, batch=4), {"time_major": True}),
        (ops.svdf, draw_svdf_operands(8, -50), {"rank": 2, "out": Grid.of(0.03, 4), "activation": "relu"}),
        (ops.svdf, draw_svdf_operands(16), {"rank": 2, "out": Grid.of(0.03, 4)}),
    ],
    ids=["lstm_s8", "lstm_s16_saturating", "svdf_s8", "svdf_s16"],
)
def test_state_persists_as_in_micro_and_resets_between_samples(op, operands, attributes):
    y, *state = op(*operands, **attributes)
    data = serialize_call(op, operands, y, **attributes)
    micro = create_interpreter(data)
    expected = []
    for _ in range(4):
        expected.append(invoke_micro(micro, operands[0]))
        assert_same(y.codes, expected[-1])
        y, *state = op(*operands[: -len(state)], *state, **attributes)
    assert (expected[0] != expected[1]).any()
    model = hj.load(data, target=REFERENCE)
    two_samples = np.stack([operands[0].codes] * 2)
    assert_same(model(two_samples), np.stack([expected[0]] * 2))


def test_device_saturates_only_the_sum_of_a_gate():
    # Every gate has an input term of -7 and a recurrent term of 12.
    # The sum is 5 on the device, and 1 in TFLite Micro, which first saturates each term at 8.
    x = make_qarray([[[-70]]], 0.1)
    input_weights = [make_qarray([[1]], 1.0)] * 4
    recurrent_weights = [make_qarray([[16]], 1.0)] * 4
    biases = [make_qarray([0], 0.1, bits=32)] * 4
    hidden = make_qarray([[96]], 1 / 128)
    cell = make_qarray([[0]], 2**-12, bits=16)
    operands = [x, *input_weights, *recurrent_weights, *biases, hidden, cell]
    for target, gate_sum in [(REFERENCE, 1), (Target(), 5)]:
        _, _, new_cell = lstm(*set_target(target, *operands))
        expected = np.tanh(gate_sum) / (1 + np.exp(-gate_sum))
        assert new_cell.dequantize()[0, 0] == pytest.approx(expected, abs=1e-3)


def run_float_lstm(x, *operands):
    *parameters, hidden, cell = operands
    gates = list(zip(parameters[:4], parameters[4:8], parameters[8:], strict=True))
    outputs = []
    for x_t in x.swapaxes(0, 1):
        sums = [x_t @ kernel.T + hidden @ recurrent_kernel.T + bias for kernel, recurrent_kernel, bias in gates]
        input_sum, forget_sum, cell_sum, output_sum = sums
        cell = jax.nn.sigmoid(forget_sum) * cell + jax.nn.sigmoid(input_sum) * jnp.tanh(cell_sum)
        cell = jnp.clip(cell, -0.4, 0.4)
        hidden = jax.nn.sigmoid(output_sum) * jnp.tanh(cell)
        outputs.append(hidden)
    return jnp.stack(outputs, 1)


def test_lstm_gradient_reaches_every_operand_and_is_zero_at_cell_clip():
    assert_gradient(lstm, run_float_lstm, draw_lstm_operands(16), saturates=False, tolerance=3e-3, cell_clip=0.4)


def test_lstm_in_float_mode_matches_float_reference():
    x, *rest = draw_lstm_operands(8)
    y = lstm(replace(x, values=x.real, exact=False), *rest, cell_clip=0.4)[0]
    expected = jax.jit(run_float_lstm)(*(operand.real for operand in (x, *rest)))
    np.testing.assert_allclose(y.values, expected, atol=1e-5)


def test_svdf_gradient_passes_through_state_and_is_zero_at_both_clamps():
    def invoke_twice(x, feature, time, bias, state, out):
        _, state = ops.svdf(x, feature, time, bias, state, out=out, rank=2)
        return ops.svdf(x, feature, time, bias, state, out=out, rank=2)

    def run_float_svdf(x, feature, time, bias, state):
        entry = jnp.clip(x @ feature.T, -1, 1)
        filters = state.reshape(2, 8, 3)[..., 2] * time[:, 0] + entry * (time[:, 1] + time[:, 2])
        return filters[:, 0::2] + filters[:, 1::2] + bias

    assert_gradient(
        invoke_twice, run_float_svdf, draw_svdf_operands(16, magnitude=1.0), tolerance=1e-3, out=Grid.of(0.006)
    )


@pytest.mark.parametrize(
    ("position", "replacement", "message"),
    [
        (1, None, "input_to_input is absent"),
        (2, make_qarray(np.zeros((6, 5)), np.ones(6), axis=0), "input_to_forget has a scale per channel"),
        (7, make_qarray(np.zeros((6, 5)), 1.0), r"hidden_weights has shape \(6, 5\); it must be \(6, 6\)"),
        (9, None, "needs input_bias"),
        (14, make_qarray(np.zeros((2, 6)), 1.0), "cell is int8; it must be int16"),
    ],
)
def test_unsupported_lstm_operand_is_rejected(position, replacement, message):
    operands = draw_lstm_operands(8)
    operands[position] = replacement
    with pytest.raises(HeliajaxError, match=message):
        lstm(*operands)
