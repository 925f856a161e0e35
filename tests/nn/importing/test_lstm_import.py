"""A scan of a standard LSTM cell becomes the fused operator, however it is written, and any other is unrolled."""

import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import heliajax as hj
from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.graph.frontends.from_tflite import import_float_graph
from heliajax.graph.ir import Graph, Node, Tensor
from heliajax.graph.passes.legalization import legalize_expression
from tests.support.legalization import legalize_and_verify
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import make_normal_data, run_sgd_step

SHAPE = (4, 3)
KERNEL = make_normal_data(3, 8, seed=1)
RECURRENT_KERNEL = make_normal_data(2, 8, seed=2)
BIAS = make_normal_data(8, seed=3)


def run_lstm(
    x, order=range(4), reverse=False, is_hoisted=False, gate=jax.nn.sigmoid, initial=0.0, peephole=0.0, result="outputs"
):
    def run_step(carry, frame):
        cell, hidden = carry
        terms = jnp.split((frame if is_hoisted else frame @ KERNEL + BIAS) + hidden @ RECURRENT_KERNEL, 4, -1)
        input_term, forget_term, cell_term, output_term = (terms[index] for index in order)
        cell = jnp.tanh(cell_term) * gate(input_term) + cell * gate(forget_term + 1)
        hidden = gate(output_term + peephole * cell) * jnp.tanh(cell)
        return (cell, hidden), hidden

    state = jnp.full((len(x), 2), initial)
    frames = (x @ KERNEL + BIAS if is_hoisted else x).swapaxes(0, 1)
    (cell, hidden), outputs = lax.scan(run_step, (state, state), frames, reverse=reverse)
    return {"outputs": outputs.swapaxes(0, 1), "hidden": hidden, "cell": cell}[result]


@settings(max_examples=6, derandomize=True, deadline=None, database=None)
@given(st.permutations(range(4)), st.booleans(), st.booleans(), st.sampled_from(["outputs", "hidden"]))
def test_any_gate_order_direction_and_fusion_is_one_operator(order, reverse, is_hoisted, result):
    operators = legalize_and_verify(lambda x: run_lstm(x, order, reverse, is_hoisted, result=result), SHAPE).split()
    assert [op for op in operators if op not in ("reverse", "slice", "reshape")] == ["lstm"]


def test_linen_cell_and_another_spelling_of_the_gate_are_fused():
    module = linen.RNN(
        linen.LSTMCell(2, kernel_init=nnx.initializers.normal(1), recurrent_kernel_init=nnx.initializers.normal(1))
    )
    variables = jax.jit(module.init)(jax.random.key(0), make_normal_data(1, *SHAPE))
    assert legalize_and_verify(lambda x: module.apply(variables, x), SHAPE) == "lstm"
    assert legalize_and_verify(lambda x: run_lstm(x, gate=lambda z: 0.5 + jnp.tanh(z / 2) / 2), SHAPE) == "lstm"


def test_lstm_over_several_rows_of_a_sample_is_fused():
    def source(x):
        return run_lstm(x.reshape(-1, *SHAPE)).reshape(len(x), -1)

    assert legalize_and_verify(source, (2, *SHAPE)) == "reshape lstm reshape"


@pytest.mark.parametrize(
    "options", [{"gate": jax.nn.hard_sigmoid}, {"initial": 0.5}, {"peephole": 0.01}, {"result": "cell"}]
)
def test_scan_that_the_operator_cannot_compute_is_unrolled(options):
    assert "lstm" not in legalize_and_verify(lambda x: run_lstm(x, **options), (2, 3))


def test_float_operator_of_a_file_keeps_its_gate_order_and_cell_clip():
    parameters = [part for array in (KERNEL.T, RECURRENT_KERNEL.T, BIAS) for part in np.split(array, 4)]
    float32 = np.dtype(np.float32)
    tensors = (
        Tensor("x", (1, *SHAPE), float32),
        *(Tensor("", part.shape, float32, data=part) for part in parameters),
        *(Tensor(name, (1, 2), float32, variable=True) for name in ("hidden", "cell")),
        Tensor("y", (1, SHAPE[0], 2), float32),
    )
    node = Node("unidirectional_sequence_lstm", tuple(range(15)), (15,), {"cell_clip": 0.5, "time_major": False})
    graph, _ = legalize_expression(import_float_graph(Graph(tensors, (node,), (0,), (15,))))
    x = make_normal_data(8, *SHAPE)
    hidden = cell = np.zeros((8, 2))
    for frame in x.swapaxes(0, 1):
        terms = np.split(frame @ KERNEL + hidden @ RECURRENT_KERNEL + BIAS, 4, -1)
        input_gate, forget_gate, _, output_gate = (1 / (1 + np.exp(-term)) for term in terms)
        cell = (forget_gate * cell + input_gate * np.tanh(terms[2])).clip(-0.5, 0.5)
        hidden = output_gate * np.tanh(cell)
    outputs = evaluate_float_graph(graph, [x[:, None]])[graph.outputs[0]]
    np.testing.assert_allclose(outputs[:, 0, -1], hidden, atol=1e-5)


@pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")
@pytest.mark.parametrize("bits", [8, 16])
def test_imported_lstm_trains_and_runs_exactly(bits):
    source = nnx.RNN(nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(0)))
    x = make_normal_data(16, *SHAPE)
    network = hj.nn.from_float(source, x, bits=bits)
    assert network.names == ["cell"]
    assert isinstance(network["cell"], hj.nn.LSTM)
    np.testing.assert_allclose(network(x).dequantize(), source(x), atol=0.02)
    if bits == 8:
        losses = [run_sgd_step(network, x) for _ in range(5)]
        assert losses[-1] < losses[0]
    model = hj.convert(network)
    assert len(model.graph.nodes) <= 3
    assert_same(run_tflite_micro(model, model.inputs[0].quantize(x)), network(x).codes)


def test_cell_range_covers_a_state_that_accumulates():
    def run_step(carry, frame):
        cell = jax.nn.sigmoid(6 + 0 * frame) * carry[0] + jax.nn.sigmoid(6 + 0 * frame) * jnp.tanh(frame)
        hidden = jax.nn.sigmoid(6 + carry[1]) * jnp.tanh(cell)
        return (cell, hidden), hidden

    def source(x):
        return lax.scan(run_step, (jnp.zeros((len(x), 1)),) * 2, x.swapaxes(0, 1))[1].swapaxes(0, 1)

    # The cell state rises to 29, and is still 9 at the end. Had it saturated at 16, it would be negative.
    x = np.repeat(np.float32([3, -3]), [30, 19]).reshape(1, -1, 1)
    network = hj.nn.from_float(source, x)
    assert network.layers[0].cell_range == 64
    np.testing.assert_allclose(network(x).dequantize(), source(x), atol=0.02)
