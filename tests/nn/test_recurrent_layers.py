"""GRU and LSTM layers: their state, their export for a window, and their export for one step per call."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from tests.support.tflite_micro import assert_same, create_interpreter, run_tflite_micro
from tests.support.training import assert_close, call_jitted, compute_weighted_sum, make_normal_data

nn = hj.nn
REFERENCE = hj.Target(core="reference")
SEQUENCES = make_normal_data(2, 48, 3)
WINDOW = SEQUENCES[:, :4]


def make_layer(layer_class, **options):
    layer = layer_class(3, 5, **options, rngs=nnx.Rngs(0))
    layer.bias[...] += make_normal_data(layer.bias.size, seed=1) / 2
    if layer_class is nn.GRU:
        layer.recurrent_bias[...] = make_normal_data(15, seed=2) / 2
    return layer


def make_net(*layers, bits=8, target=REFERENCE):
    net = nnx.Sequential(nn.Quantize(bits=bits, target=target, range=(-2.5, 3.5)), *layers)
    net.eval()
    return net


def split_into_calls(model, frames=1):
    return model.inputs[0].quantize(SEQUENCES[0]).reshape(-1, frames, 3)


def list_operators(model):
    return [node.op for node in model.graph.nodes]


def run_float_gru(parameters, x):
    """PyTorch's equations."""
    kernel, recurrent_kernel, bias, recurrent_bias = parameters

    def run_step(hidden, frame):
        input_r, input_z, input_n = jnp.split(frame @ kernel + bias, 3, -1)
        hidden_r, hidden_z, hidden_n = jnp.split(hidden @ recurrent_kernel + recurrent_bias, 3, -1)
        r, z = jax.nn.sigmoid(input_r + hidden_r), jax.nn.sigmoid(input_z + hidden_z)
        hidden = (1 - z) * jnp.tanh(input_n + r * hidden_n) + z * hidden
        return hidden, hidden

    return jax.lax.scan(run_step, jnp.zeros((len(x), len(recurrent_kernel))), x.swapaxes(0, 1))[1].swapaxes(0, 1)


def list_gru_parameters(layer):
    return [getattr(layer, name)[...] for name in ("kernel", "recurrent_kernel", "bias", "recurrent_bias")]


@pytest.mark.parametrize(("exact", "tolerance"), [(True, 0.03), (False, 1e-4)])
def test_gru_outputs_and_gradients_follow_the_float_equations(exact, tolerance):
    x = SEQUENCES.clip(-2.5, 3.5)
    net = make_net(make_layer(nn.GRU))
    net.layers[0].exact = exact

    def compute_loss(net):
        y = net(x).dequantize()
        return compute_weighted_sum(y), y

    def compute_float_loss(parameters):
        y = run_float_gru(parameters, x)
        return compute_weighted_sum(y), y

    gradients, y = nnx.jit(nnx.grad(compute_loss, has_aux=True))(net)
    parameters = list_gru_parameters(net.layers[1])
    expected_gradients, expected = jax.jit(jax.grad(compute_float_loss, has_aux=True))(parameters)
    assert_close(y, expected, tolerance)
    for gradient, expected_gradient in zip(
        list_gru_parameters(gradients["layers"][1]), expected_gradients, strict=True
    ):
        assert_close(gradient, expected_gradient, 2 * tolerance)


@pytest.mark.parametrize("layer_class", [nn.GRU, nn.LSTM])
def test_segments_give_the_integers_of_the_whole_sequence(layer_class):
    @nnx.jit
    def run_segment(net, x, state):
        return net.layers[1](net.layers[0](x), initial_state=state, return_state=True)

    net = make_net(make_layer(layer_class))
    first, state = run_segment(net, SEQUENCES[:, :20], None)
    second, _ = run_segment(net, SEQUENCES[:, 20:], state)
    assert_same(np.concatenate([first.codes, second.codes], 1), call_jitted(net, SEQUENCES).codes)
    with pytest.raises(hj.HeliajaxError, match=r"initial_state: the shape is \(2, 5\).*\(1, 5\)"):
        run_segment(net, SEQUENCES[:1], state)


@pytest.mark.parametrize("bits", [8, 16])
def test_gru_window_is_exact_on_tflite_micro(bits):
    net = make_net(make_layer(nn.GRU), bits=bits)
    model = hj.convert(net, WINDOW)
    assert not model.graph.variables
    outputs = run_tflite_micro(model, model.inputs[0].quantize(WINDOW))
    assert_same(outputs, call_jitted(net, SEQUENCES).codes[:, :4])


@pytest.mark.parametrize(("layer_class", "bits", "frames"), [(nn.GRU, 8, 1), (nn.GRU, 16, 2), (nn.LSTM, 8, 2)])
def test_stream_is_exact_beyond_the_window(layer_class, bits, frames):
    net = make_net(make_layer(layer_class), bits=bits)
    model = hj.convert(net, WINDOW, streaming=True, frames=frames)
    assert list_operators(model).count("tanh") == (frames if layer_class is nn.GRU else 0)
    outputs = run_tflite_micro(model, split_into_calls(model, frames), stream=True)
    assert_same(outputs.reshape(48, 5), call_jitted(net, SEQUENCES).codes[0])


@pytest.mark.filterwarnings("ignore:(?s).*only before heliaRT 1.18.0")
@pytest.mark.parametrize(
    ("layer_class", "runtime", "bits", "has_lstm_operator"),
    [
        (nn.LSTM, "helia_rt", 8, True),
        (nn.LSTM, "tflm", 8, False),
        (nn.LSTM, "tflm", 16, False),
        (nn.GRU, "helia_aot", 8, False),
    ],
)
def test_saved_stream_is_exact_for_each_runtime(layer_class, runtime, bits, has_lstm_operator):
    net = make_net(make_layer(layer_class), bits=bits, target=hj.Target(runtime=runtime))
    model = hj.load(hj.convert(net, WINDOW, streaming=True).to_bytes())
    assert ("unidirectional_sequence_lstm" in list_operators(model)) == has_lstm_operator
    assert_same(model.stream(split_into_calls(model))[:, 0], call_jitted(net, SEQUENCES).codes[0])


@pytest.mark.parametrize(("bits", "cell_range"), [(8, 1), (16, 1024)])
def test_external_state_is_fed_back_unchanged(bits, cell_range):
    rngs = nnx.Rngs(1)
    conv = nn.Conv(3, 3, 3, padding="CAUSAL", range=(-3, 5), rngs=rngs)
    net = make_net(conv, make_layer(nn.LSTM, cell_range=cell_range), nn.GRU(5, 2, rngs=rngs), bits=bits)
    model = hj.convert(net, WINDOW, streaming=True, external_state=True)
    assert not model.graph.variables
    assert [tensor.name for tensor in model.inputs[1:]] == [f"state_{index}" for index in range(4)]
    for state_input, state_output in zip(model.inputs[1:], model.outputs[1:], strict=True):
        assert state_output.name == f"next_{state_input.name}"
        assert state_output.grid.same_as(state_input.grid)

    interpreter = create_interpreter(model.to_bytes())
    state = [tensor.quantize(np.zeros(tensor.shape)) for tensor in model.inputs[1:]]
    outputs = []
    for frame in split_into_calls(model):
        for index, x in enumerate([frame[None], *state]):
            interpreter.set_input(x, index)
        interpreter.invoke()
        y, *state = (interpreter.get_output(index).copy() for index in range(5))
        outputs.append(y[0, 0])
    assert_same(np.stack(outputs), call_jitted(net, SEQUENCES).codes[0])


def test_external_state_rejects_what_it_cannot_compute_exactly():
    large_lstm = make_layer(nn.LSTM, recurrent_kernel_init=nnx.initializers.constant(2))
    with pytest.raises(hj.HeliajaxError, match=r"can reach 10.*bound_recurrent=True"):
        hj.convert(make_net(large_lstm, target=hj.Target()), WINDOW, streaming=True, external_state=True)
    with pytest.raises(hj.HeliajaxError, match="needs streaming=True"):
        hj.convert(make_net(large_lstm), WINDOW, external_state=True)


@pytest.mark.parametrize("cell_class", [nnx.GRUCell, nnx.OptimizedLSTMCell])
def test_imported_scan_computes_one_step_per_call(cell_class):
    source = nnx.RNN(cell_class(3, 5, bias_init=nnx.initializers.normal(0.5), rngs=nnx.Rngs(0)))
    network = nn.from_float(source, SEQUENCES, target=REFERENCE)
    assert len(network.layers) == 1
    expected = network(SEQUENCES)
    assert_close(expected.dequantize(), source(SEQUENCES))
    model = hj.convert(network, streaming=True)
    assert sum(state.size for state in model.initial_state()) == (5 if cell_class is nnx.GRUCell else 10)
    assert_same(run_tflite_micro(model, split_into_calls(model), stream=True)[:, 0], expected.codes[0])


def test_imported_gru_keeps_its_recurrent_bias():
    parameters = list_gru_parameters(make_layer(nn.GRU))
    network = nn.from_float(lambda x: run_float_gru(parameters, x), WINDOW, bits=16)
    assert len(network.layers) == 1
    assert_close(network(WINDOW).dequantize(), run_float_gru(parameters, WINDOW), 0.01)


def test_unrolled_scan_is_rejected():
    network = nn.from_float(nnx.RNN(nnx.SimpleCell(3, 2, rngs=nnx.Rngs(0))), WINDOW)
    with pytest.raises(hj.HeliajaxError, match="unrolled loop over time"):
        hj.convert(network, streaming=True)


def test_external_state_rejects_an_svdf():
    net = nnx.Sequential(nn.Quantize(), nn.SVDF(3, 2, memory=2, rngs=nnx.Rngs(0)))
    nn.calibrate(net, WINDOW)
    net.eval()
    with pytest.raises(hj.HeliajaxError, match="svdf keeps on the device; convert with external_state=False"):
        hj.convert(net, WINDOW, streaming=True, external_state=True)
