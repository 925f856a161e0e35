"""`from_float` converts PyTorch's ONNX exports accurately, with their names, and exactly as TFLite Micro runs them."""

import importlib.util
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper

import heliajax as hj
from tests.support.onnx_models import ONNX_DIRECTORY, build_model, build_operator_model, draw_normal, load_export
from tests.support.tflite_micro import assert_same, run_tflite_micro

MIN_SNR_DB = 25
CONVOLUTIONAL_EXPORTS = ("mobilenetv3", "resnet", "tcn", "unet")
IMAGES = draw_normal(8, 2, 3, 4)


def compute_snr(actual, expected):
    assert actual.shape == expected.shape
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(actual - expected))


def serialize_operator(*args, **kwargs):
    return build_operator_model(*args, **kwargs).SerializeToString()


@pytest.mark.parametrize("name", [*CONVOLUTIONAL_EXPORTS, "transformer", "recurrent"])
def test_pytorch_export_is_accurate_and_exact(name):
    path, x, expected = load_export(name)
    channels_last = name in CONVOLUTIONAL_EXPORTS
    if channels_last:
        x, expected = np.moveaxis(x, 1, -1), np.moveaxis(expected, 1, -1)
    net = hj.nn.from_float(path, x, channels_last=channels_last)
    model = hj.load(hj.convert(net).to_bytes())
    codes = model.inputs[0].quantize(x)
    y = run_tflite_micro(model, codes)
    assert_same(model(codes), y)
    assert compute_snr(model.outputs[0].dequantize(y), expected) > MIN_SNR_DB
    assert [tensor.name for tensor in (*model.inputs, *model.outputs)] == ["input", "output"]
    assert {node.name for node in onnx.load(path).graph.node if node.op_type in ("Conv", "Gemm")} <= set(net.names)
    if channels_last:
        assert "transpose" not in {node.op for node in model.graph.nodes}


def test_interface_keeps_onnx_order_names_and_layout():
    weights = draw_normal(5, 2, 1, 1)
    nodes = [
        helper.make_node("Conv", ["image", "weights"], ["map"], name="/stem/0/Conv"),
        helper.make_node("Add", ["state", "state"], ["doubled"], name="/Add"),
    ]
    # The first axis of `state` is not a batch, as for the state of a two-layer LSTM.
    shapes = {"state": [2, 1, 3], "image": ["batch", 2, "height", 4]}
    source = build_model(nodes, shapes, ["map", "doubled"], {"weights": weights}).SerializeToString()
    inputs = {"image": IMAGES, "state": draw_normal(8, 2, 1, 3)}
    net = hj.nn.from_float(source, inputs, weight_bits={"/stem/0/Conv": 4}, channels_last=["map"])
    model = hj.convert(net)
    assert [(tensor.name, tensor.shape) for tensor in model.inputs] == [
        ("state", (1, 2, 1, 3)),
        ("image", (1, 2, 3, 4)),
    ]
    assert [(tensor.name, tensor.shape) for tensor in model.outputs] == [
        ("map", (1, 3, 4, 5)),
        ("doubled", (1, 2, 1, 3)),
    ]
    assert compute_snr(net(inputs)[1].dequantize(), 2 * inputs["state"]) > MIN_SNR_DB


@pytest.mark.parametrize("keepdims", [0, 1])
def test_class_map_keeps_its_layout(keepdims):
    x = np.sign(IMAGES) * np.float32([1, 2]).reshape(2, 1, 1)
    source = serialize_operator("ArgMax", [1, 2, 3, 4], axis=1, keepdims=keepdims)
    model = hj.convert(hj.nn.from_float(source, np.moveaxis(x, 1, -1), channels_last=True))
    classes = run_tflite_micro(model, model.inputs[0].quantize(np.moveaxis(x, 1, -1)))
    assert_same(classes, x.argmax(1, keepdims=keepdims).astype(np.int32))


def test_float16_model_is_widened():
    weights = draw_normal(4, 3).astype(np.float16)
    nodes = [helper.make_node("MatMul", ["x", "weights"], ["y"])]
    source = build_model(nodes, {"x": [1, 4]}, constants={"weights": weights}, input_type=onnx.TensorProto.FLOAT16)
    x = draw_normal(32, 4)
    assert compute_snr(hj.nn.from_float(source.SerializeToString(), x)(x).dequantize(), x @ weights) > MIN_SNR_DB


def test_external_data_needs_a_path_and_its_file(tmp_path):
    path = ONNX_DIRECTORY / "digits" / "model.onnx"
    x = draw_normal(4, 1, 8, 8)
    with pytest.raises(hj.HeliajaxError, match=r"'model.onnx.data'; pass the path"):
        hj.nn.from_float(path.read_bytes(), x)
    with pytest.raises(hj.HeliajaxError, match=r"'model.onnx.data', which must be complete and next to the model"):
        hj.nn.from_float(shutil.copy(path, tmp_path), x)


RELU = serialize_operator("Relu", [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("source", "calibration", "channels_last", "message"),
    [
        (RELU, np.moveaxis(IMAGES, 1, -1), False, r"x has shape \(1, 2, 3, 4\); set channels_last=True"),
        (RELU, IMAGES, True, r"x has shape \(1, 3, 4, 2\); move the samples' channels last"),
        (RELU, IMAGES, ["z"], r"channels_last is \['z'\]; it must be True, False or some of \['x', 'y_0'\]"),
        (RELU, {"z": IMAGES}, False, r"has the keys \['z'\]; they must be \['x'\]"),
        (RELU, [(IMAGES, IMAGES)], False, "takes 1 inputs, but each calibration batch has 2"),
        (RELU[:-9], IMAGES, False, "truncated or damaged"),
        (serialize_operator("Relu", [8, 2, 3, 4]), IMAGES, False, "export the model with a batch size of 1"),
        (serialize_operator("Relu", [1, 2, 3, 4], opset=6), IMAGES, False, "the opset is 6"),
        (
            serialize_operator("Conv", [1, 2, 3, 4, 1], draw_normal(1, 2, 1, 1, 1)),
            IMAGES[..., None],
            False,
            "\n  node: ",
        ),
        (
            build_model([], {"ids": [1]}, ["ids"], input_type=onnx.TensorProto.INT64).SerializeToString(),
            IMAGES,
            False,
            "the input ids is int64",
        ),
        (np.tanh, IMAGES, True, "channels_last applies to an ONNX file only"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_source_is_rejected_with_its_cause(source, calibration, channels_last, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.nn.from_float(source, calibration, channels_last=channels_last)


def test_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(hj.HeliajaxError, match=r"pip install 'heliajax\[onnx\]'"):
        hj.nn.from_float(RELU, IMAGES)
