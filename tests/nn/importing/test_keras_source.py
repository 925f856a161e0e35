"""`from_float` converts Keras 3 models and `.keras` files in inference mode, with Keras's names."""

import os
import subprocess
import sys

import numpy as np
import pytest

import heliajax as hj
from heliajax.nn.importing.sources import read_float_network
from tests.support.onnx_models import draw_normal
from tests.support.tflite_micro import assert_same, run_tflite_micro

os.environ["KERAS_BACKEND"] = "jax"
import keras
from keras import layers

FEATURES = draw_normal(32, 4)


@pytest.fixture(autouse=True)
def seed_keras():
    keras.utils.set_random_seed(0)


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - np.asarray(expected)) < 0.04 * np.linalg.norm(expected)


def build_dense_model(*extra_layers):
    return keras.Sequential([keras.Input((4,)), layers.Dense(3, name="dense"), *extra_layers])


def test_convolutional_model_keeps_names_and_runs_in_inference_mode():
    source = keras.Sequential(
        [
            keras.Input((4, 4, 2), name="image"),
            layers.Conv2D(4, 3, padding="same", name="stem"),
            layers.BatchNormalization(moving_mean_initializer="random_normal"),
            layers.ReLU(),
            layers.UpSampling2D(name="upsample"),
            layers.GlobalAveragePooling2D(name="pool"),
            layers.Dropout(0.5),
            keras.Sequential([layers.Dense(3, "softmax", name="dense")], name="head"),
        ]
    )
    x = draw_normal(32, 4, 4, 2)
    weights_before = source.get_weights()
    net = hj.nn.from_float(source, x)
    names = [name for name in net.names if not name.startswith("upsample")]
    assert names == ["stem", "pool", "head/dense", "head/dense/softmax"]
    model = hj.convert(net)
    assert (model.inputs[0].name, model.outputs[0].name) == ("image", "head")
    y = run_tflite_micro(model, model.inputs[0].quantize(x))
    assert_same(net(x).codes, y)
    assert_close(model.outputs[0].dequantize(y), source(x, training=False))
    assert_same(tuple(source.get_weights()), tuple(weights_before))


def test_dictionary_inputs_and_outputs_keep_their_keys():
    inputs = {name: keras.Input((4,), name=name) for name in ("imu", "audio")}
    difference = layers.Subtract(name="difference")([inputs["imu"], inputs["audio"]])
    source = keras.Model(inputs, {"scores": layers.Dense(2)(difference), "features": difference})
    x = {"imu": FEATURES, "audio": draw_normal(32, 4, seed=1)}
    net = hj.nn.from_float(source, x)
    assert_close(net(x)["features"].dequantize(), x["imu"] - x["audio"])
    model = hj.convert(net)
    assert [tensor.name for tensor in (*model.inputs, *model.outputs)] == ["audio", "imu", "features", "scores"]


def test_lstm_becomes_one_layer_with_its_name():
    source = keras.Sequential([keras.Input((2, 2)), layers.LSTM(3, name="memory")])
    graph = read_float_network(source, FEATURES.reshape(-1, 2, 2), int16_activations=False).graph
    assert [graph.get_node_name(node) for node in graph.nodes if node.op == "lstm"] == ["memory"]


def test_subclassed_model_converts_once_built():
    class Scaled(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(3, name="inner")

        def call(self, x):
            return 2 * self.dense(x)

    source = Scaled()
    with pytest.raises(hj.HeliajaxError, match="has no weights yet"):
        hj.nn.from_float(source, FEATURES)
    expected = source(FEATURES)
    net = hj.nn.from_float(source, FEATURES)
    assert net.names == ["inner"]
    assert_close(net(FEATURES).dequantize(), expected)


def test_file_converts_in_a_process_that_has_not_configured_keras(tmp_path):
    source = build_dense_model()
    source.save(tmp_path / "model.keras")
    np.save(tmp_path / "x.npy", FEATURES)
    script = """
import sys, numpy as np, heliajax as hj
from_float, x = hj.nn.from_float, np.load("x.npy")
assert not {"keras", "onnx"} & sys.modules.keys()
np.save("y.npy", from_float("model.keras", x)(x).dequantize())
"""
    environment = {key: value for key, value in os.environ.items() if key != "KERAS_BACKEND"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, env=environment)
    assert_close(np.load(tmp_path / "y.npy"), source(FEATURES))


def test_file_with_python_code_is_rejected_even_if_keras_allows_it(tmp_path):
    from keras.src.saving.serialization_lib import SafeModeScope

    build_dense_model(layers.Lambda(lambda x: 2 * x)).save(tmp_path / "model.keras")
    # This has the effect of `keras.config.enable_unsafe_deserialization()`, but can be undone.
    with SafeModeScope(False), pytest.raises(hj.HeliajaxError, match=r"safe mode.*load_model and pass the model"):
        hj.nn.from_float((tmp_path / "model.keras").read_bytes(), FEATURES)


def test_other_backend_is_rejected(monkeypatch):
    source = build_dense_model()
    monkeypatch.setattr(keras.backend, "backend", lambda: "tensorflow")
    with pytest.raises(hj.HeliajaxError, match=r"backend is 'tensorflow'.*KERAS_BACKEND=jax"):
        hj.nn.from_float(source, FEATURES)


def test_unsupported_layer_is_rejected_by_name():
    with pytest.raises(hj.HeliajaxError, match="\n  ranking: sort: "):
        hj.nn.from_float(build_dense_model(layers.Lambda(keras.ops.sort, name="ranking")), FEATURES)


def test_stateful_layer_is_rejected():
    source = keras.Sequential([keras.Input(batch_shape=(1, 2, 2)), layers.SimpleRNN(2, stateful=True, name="rnn")])
    with pytest.raises(hj.HeliajaxError, match="rnn has stateful=True"):
        hj.nn.from_float(source, FEATURES.reshape(-1, 2, 2))


def test_calibration_of_another_shape_is_rejected():
    with pytest.raises(hj.HeliajaxError, match=r"shape \(3,\), but the input input_0 has shape \(any, 4\)"):
        hj.nn.from_float(build_dense_model(), FEATURES[:, :3])
