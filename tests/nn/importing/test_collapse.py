"""`from_float` reports its accuracy, rescales imbalanced channels, and rejects a result that has collapsed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import heliajax as hj
from heliajax.graph.float_evaluation import evaluate_float_graph
from heliajax.nn.importing.channel_rescaling import rescale_channels
from heliajax.nn.importing.sources import read_float_network
from tests.support.tflite_micro import assert_same, run_tflite_micro
from tests.support.training import make_normal_data

X = np.asarray(make_normal_data(128, 8))
WEIGHTS = np.asarray(make_normal_data(3, 8, 8, seed=1)) / 3
MAGNITUDES = np.float32([0.5] * 4 + [200] * 4)


def compute_snr(actual, expected, axis=None):
    expected = np.asarray(expected, np.float64)
    return 10 * np.log10(np.square(expected).sum(axis) / np.square(actual - expected).sum(axis))


def run_saved_model(net, x):
    model = hj.convert(net)
    codes = run_tflite_micro(model, model.inputs[0].quantize(x))
    assert_same(net(x).codes, codes)
    return model.outputs[0].dequantize(codes)


def normalize_and_project(x):
    return (x / MAGNITUDES) @ WEIGHTS[0]


def detect_boxes(x, axis=-1):
    boxes, scores = (jax.nn.sigmoid(x @ weights[:, :4]) for weights in WEIGHTS[:2])
    return jnp.concatenate([320 * boxes, scores], -1) if axis == -1 else jnp.stack([320 * boxes, scores], axis)


def test_report_has_the_ratios_of_the_saved_model_and_is_not_in_the_checkpoint():
    net = hj.nn.from_float(lambda x: x @ WEIGHTS[0], X)
    actual, expected = run_saved_model(net, X), X @ WEIGHTS[0]
    (output,) = net.report.outputs
    assert output.snr_db == pytest.approx(compute_snr(actual, expected), abs=0.01)
    np.testing.assert_allclose(output.channel_snr_db, compute_snr(actual, expected, 0), atol=0.01)
    assert f"{output.snr_db:.1f}" in str(net.report)
    assert "128 calibration samples" in str(net.report)
    assert set(nnx.state(net)) == {"inputs", "layers"}
    assert hj.nn.from_model(hj.convert(net)).report is None
    with pytest.raises(hj.HeliajaxError, match="below min_snr_db=60"):
        hj.nn.from_float(lambda x: x @ WEIGHTS[0], X, min_snr_db=60)


@pytest.mark.parametrize(
    ("source", "x", "message"),
    [
        (normalize_and_project, X * MAGNITUDES, r"cause: the input .*channels 0-3\n  remedy: normalize.*bits=16"),
        (detect_boxes, X, r"dB in channels 4-7,.*\n  cause: the concatenate layer .*\n  remedy: .*separate outputs"),
        (lambda x: detect_boxes(x, axis=1), X, "dB in channel 1 of axis 1,"),
        (lambda x: x @ (WEIGHTS[0] * MAGNITUDES), X, r"dB in channels 0-3,.*\n  cause: the fully_connected layer"),
    ],
)
def test_collapse_is_rejected_with_layer_channels_and_remedy(source, x, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.nn.from_float(source, x)


def test_collapsed_result_is_returned_on_request():
    net = hj.nn.from_float(detect_boxes, X, min_snr_db=None)
    assert max(net.report.outputs[0].channel_snr_db[4:]) < 10


def test_layer_with_coarse_weights_is_named():
    with pytest.raises(hj.HeliajaxError, match="'fully_connected': 8 in weight_bits"):
        hj.nn.from_float(lambda x: x @ WEIGHTS[0], X, weight_bits=4, min_snr_db=30)


@pytest.mark.parametrize("min_snr_db", ["10", np.nan, True])
def test_invalid_threshold_is_rejected(min_snr_db):
    with pytest.raises(hj.HeliajaxError, match="min_snr_db is"):
        hj.nn.from_float(jax.nn.relu, X, min_snr_db=min_snr_db)


@pytest.mark.parametrize("weight_bits", [8, 4])
def test_dead_channels_and_rare_classes_are_accepted(weight_bits):
    weights = WEIGHTS[0] * np.float32([0, 1e-9, 0, 1, 1, 1, 1, 1])
    bias = np.float32([0, 0, 0.001, -50, 0, 0, 0, 0])
    # Channel 4 fires for one sample, by very little.
    bias[4] = 0.001 - (X @ weights)[:, 4].max()

    def apply_heads(x):
        logits = x @ WEIGHTS[1] - 2 * np.arange(8, dtype=np.float32)
        return jax.nn.relu(x @ weights + bias), jax.nn.softmax(logits), (x @ (WEIGHTS[2] * MAGNITUDES)).argmax(-1)

    features, probabilities, _ = hj.nn.from_float(apply_heads, X, weight_bits=weight_bits).report.outputs
    assert np.isnan(features.channel_snr_db[0])
    assert features.channel_snr_db[4] < 1
    assert probabilities.channel_snr_db[7] < 1


@pytest.mark.parametrize(
    ("source", "x", "bits"),
    [
        (lambda x: jax.nn.relu(x @ (WEIGHTS[0] * MAGNITUDES)) @ (WEIGHTS[1] / MAGNITUDES[:, None]), X, 8),
        (lambda x: (detect_boxes(x) / np.repeat(np.float32([320, 1]), 4)) @ WEIGHTS[2], X, 8),
        (lambda x: x @ (WEIGHTS[0] / MAGNITUDES[:, None]), X * MAGNITUDES, 16),
    ],
)
def test_imbalanced_channels_are_rescaled_behind_the_same_interface(source, x, bits):
    net = hj.nn.from_float(source, x, bits=bits)
    assert net.report.rescaled_layers
    assert net(x).bits == bits
    assert compute_snr(run_saved_model(net, x), source(x)) > 30


def test_rescaling_is_off_without_fusion():
    def project(x):
        return jax.nn.relu(x @ (WEIGHTS[0] * MAGNITUDES)) @ (WEIGHTS[1] / MAGNITUDES[:, None])

    assert hj.nn.from_float(project, X, fuse=False, min_snr_db=None).report.rescaled_layers == ()


def test_rescaling_keeps_the_float_function():
    rngs = nnx.Rngs(0)
    first = nnx.Conv(2, 8, (3, 3), rngs=rngs)
    grouped = nnx.Conv(8, 8, (3, 3), feature_group_count=2, rngs=rngs)
    depthwise = nnx.Conv(8, 16, (3, 3), feature_group_count=8, rngs=rngs)
    head = nnx.Linear(64, 3, rngs=rngs)

    def apply_network(x):
        x = nnx.max_pool(nnx.relu(first(x) * MAGNITUDES + 0.1), (2, 2), (2, 2))
        x = depthwise(nnx.leaky_relu(grouped(x) * MAGNITUDES))
        return head(x.reshape(len(x), -1))

    x = make_normal_data(4, 4, 4, 2)
    network = read_float_network(apply_network, x, int16_activations=False)
    evaluate = jax.jit(lambda graph, samples: dict(evaluate_float_graph(graph, samples)), static_argnums=0)
    values = jax.device_get(evaluate(network.graph, network.samples))
    peaks = {index: np.abs(y).max(tuple(range(y.ndim - 1))) for index, y in values.items() if y.ndim}
    graph, names = rescale_channels(network.graph, peaks, dict.fromkeys(peaks, 8))
    assert len(names) == len(graph.nodes) - 1
    np.testing.assert_allclose(evaluate(graph, network.samples)[graph.outputs[0]][:, 0], apply_network(x), rtol=1e-4)
