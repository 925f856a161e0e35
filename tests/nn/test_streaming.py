"""A model that takes a frame per call gives the integers that its module gives on the window."""

import pytest
from flax import nnx

import heliajax as hj
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import Composite, call_jitted, make_normal_data

nn, RNGS = hj.nn, nnx.Rngs(0)
ONES = nnx.initializers.ones


def make_calibrated_net(x, body, *modules, **options):
    net = nnx.Sequential(nn.Quantize(**options), Composite(body, *modules))
    call_jitted(net, x)
    net.eval()
    return net


def convert_and_stream(net, x, frames=1):
    """Returns the streaming model, and TFLite Micro's output for each call on the first window."""
    model = hj.convert(net, x, streaming=True, frames=frames)
    assert model.inputs[0].shape == (1, frames, *x.shape[2:])
    assert not model.defects
    calls = model.inputs[0].quantize(x[0]).reshape(-1, frames, *x.shape[2:])
    outputs = run_tflite_micro(model, calls, stream=True)
    assert_same(model.stream(calls), outputs)
    return model, outputs


def make_causal_conv(inputs, outputs, size, **options):
    return nn.Conv(inputs, outputs, size, padding="CAUSAL", bias_init=ONES, **options, rngs=RNGS)


@pytest.mark.parametrize("bits", [8, 16])
def test_causal_network_is_exact_from_the_first_frame_and_stores_its_receptive_field(bits):
    def body(x, first, second, add, head):
        x = first(x)
        return head(nn.concatenate([add(x, second(x)), nn.tanh(x)[..., 1:]]))

    layers = (
        make_causal_conv(3, 4, 3, activation="relu"),
        make_causal_conv(4, 4, 3, kernel_dilation=4, feature_group_count=4),
    )
    x = make_normal_data(2, 24, 3) + 1
    net = make_calibrated_net(x, body, *layers, nn.Add(), nn.Linear(7, 2, rngs=RNGS), bits=bits)
    model, outputs = convert_and_stream(net, x)
    assert_same(outputs.reshape(24, 2), call_jitted(net, x).codes[0])
    assert sum(state.size for state in model.initial_state()) == 2 * 3 + 8 * 4


def test_strides_take_several_frames_per_call_and_a_mean_reads_the_last_window():
    def body(x, conv, mean):
        y = nn.max_pool(conv(x), (2, 1), (2, 1))
        return y, mean(y), y[:, -1]

    conv = nn.Conv(1, 4, (3, 3), (2, 1), padding=((2, 0), (1, 1)), weight_bits=4, bias_init=ONES, rngs=RNGS)
    x = make_normal_data(2, 24, 5, 1)
    net = make_calibrated_net(x, body, conv, nn.Mean((1, 2)))
    _, (frames, mean, last) = convert_and_stream(net, x, frames=4)
    expected = [y.codes[0] for y in call_jitted(net, x)]
    assert_same((frames[:, 0], mean[-1], last), (*expected[:2], expected[0]))
    with pytest.raises(hj.HeliajaxError, match="the stride is 2, so frames= must be a multiple"):
        hj.convert(net, x, streaming=True, frames=2)


def test_valid_convolutions_and_svdf_stream_once_the_window_is_full():
    def body(x, svdf, conv, add):
        x = svdf(x)
        return add(conv(x), x[:, 1:-2])

    layers = nn.SVDF(3, 4, 5, rank=2, rngs=RNGS), nn.Conv(4, 4, 4, padding="VALID", rngs=RNGS), nn.Add()
    x = make_normal_data(2, 12, 3)
    net = make_calibrated_net(x, body, *layers)
    model, outputs = convert_and_stream(net, x)
    assert_same(outputs[3:, 0], call_jitted(net, x).codes[0])
    assert [node.op for node in model.graph.nodes].count("svdf") == 1


FIXED_RANGE_OPTIONS = {"range": (-4, 4), "rngs": RNGS}


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.Conv(4, 4, 3, **FIXED_RANGE_OPTIONS)], "SAME padding looks ahead"),
        (
            [
                nn.Conv(4, 4, 3, padding="VALID", **FIXED_RANGE_OPTIONS),
                nn.Conv(4, 4, 3, padding="CAUSAL", **FIXED_RANGE_OPTIONS),
            ],
            "shortened",
        ),
        ([lambda x: x[:, 1:], nn.LSTM(4, 2, rngs=RNGS)], "must follow causal layers only"),
        ([lambda x: nn.stack([nn.tanh(x[:, index]) for index in range(8)], axis=1)], "unrolled loop over time"),
        ([lambda x: x[:, ::-1]], "no causal form"),
        ([lambda x: nn.maximum(x, x[:, -1:])], "mixes frames with a summary"),
        ([lambda x: nn.maximum(x, nn.constant(make_normal_data(8, 1), x))], "constant that changes along time"),
        ([lambda x: nn.softmax(x.swapaxes(1, 2))], "mixes the frames"),
        ([lambda x: nn.sigmoid(nn.pad(x, [(0, 0), (2, 0), (0, 0)]))], "reads padding"),
        ([lambda x: nn.concatenate([x, x], 1)], "joins or splits along time"),
    ],
)
def test_layer_that_cannot_stream_exactly_is_rejected(layers, message):
    net = nnx.Sequential(nn.Quantize(range=(-4, 4)), *layers)
    net.eval()
    with pytest.raises(hj.HeliajaxError, match=f"cannot stream: .*{message}"):
        hj.convert(net, make_normal_data(1, 8, 4), streaming=True)
