"""Dictionaries and tuples as inputs and outputs, float16 weights, and sources that must be exported first."""

import io
import zipfile

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from flax import nnx

import heliajax as hj
from tests.support.onnx_models import draw_normal

IMU, AUDIO = draw_normal(32, 3), draw_normal(32, 3, seed=1)


def read_saved_names(model):
    """Returns the input and output names of the saved file, after asserting that its signature has the same ones."""
    interpreter = Interpreter(model_content=model.to_bytes())
    inputs = [tensor["name"] for tensor in interpreter.get_input_details()]
    outputs = [tensor["name"] for tensor in interpreter.get_output_details()]
    signature = interpreter.get_signature_list()["serving_default"]
    assert (sorted(signature["inputs"]), sorted(signature["outputs"])) == (sorted(inputs), sorted(outputs))
    return inputs, outputs


class FloatHeads(nnx.Module):
    def __init__(self):
        self.scores = nnx.Linear(3, 2, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return {"scores": nnx.sigmoid(self.scores(x["imu"])), "raw": {"difference": x["imu"] - x["audio"]}}


class QuantizedPair(nnx.Module):
    def __init__(self):
        self.first, self.second = hj.nn.Quantize(), hj.nn.Quantize()
        self.dense = hj.nn.Linear(3, 2, rngs=nnx.Rngs(0))
        self.add = hj.nn.Add()

    def __call__(self, x, y=None):
        x, y = (x["imu"], x["audio"]) if y is None else (x, y)
        total = self.add(self.first(x), self.second(y))
        return {"total": total, "scores": self.dense(total)}


def test_dictionary_keys_name_the_interface_of_an_imported_network():
    batches = [{"imu": IMU[:16], "audio": AUDIO[:16]}, {"audio": AUDIO[16:], "imu": IMU[16:]}]
    net = hj.nn.from_float(FloatHeads(), batches)
    assert "scores" in net.names
    x = {"imu": IMU, "audio": AUDIO}
    np.testing.assert_allclose(net(x)["raw"]["difference"].dequantize(), IMU - AUDIO, atol=0.1)
    model = hj.convert(net, x)
    assert read_saved_names(model) == (["audio", "imu"], ["raw.difference", "scores"])
    assert "scores/fully_connected" in model.graph.names
    with pytest.raises(hj.HeliajaxError, match=r"has the keys \['imu'\]; they must be \['audio', 'imu'\]"):
        net({"imu": IMU})


@pytest.mark.parametrize(
    ("calibration", "expected_names"),
    [((IMU, AUDIO), ["input_0", "input_1"]), ({"imu": IMU, "audio": AUDIO}, ["audio", "imu"])],
    ids=["tuple", "dictionary"],
)
def test_function_of_several_arguments_takes_one_batch(calibration, expected_names):
    net = hj.nn.from_float(lambda imu, audio: imu - audio, calibration)
    y = net(calibration) if isinstance(calibration, dict) else net(*calibration)
    np.testing.assert_allclose(y.dequantize(), IMU - AUDIO, atol=0.1)
    assert [tensor.name for tensor in hj.convert(net, calibration).inputs] == expected_names


def test_convert_takes_a_tuple_or_a_dictionary_of_examples():
    module = QuantizedPair()
    nnx.jit(QuantizedPair.__call__)(module, IMU, AUDIO)
    module.eval()
    model = hj.convert(module, (IMU, AUDIO))
    assert model.to_bytes() == hj.convert(module, IMU, AUDIO).to_bytes()
    assert read_saved_names(model) == (["input_0", "input_1"], ["scores", "total"])
    assert read_saved_names(hj.convert(module, {"imu": IMU, "audio": AUDIO}))[0] == ["audio", "imu"]


def build_float16_file(weights):
    """Returns a fully connected layer as the TensorFlow converter's float16 quantization writes it."""
    float32, float16 = schema.TensorType.FLOAT32, schema.TensorType.FLOAT16
    tensors = [
        schema.TensorT([1, weights.shape[1]], float32, 0, "x"),
        schema.TensorT(list(weights.shape), float16, 1, "stored"),
        schema.TensorT(list(weights.shape), float32, 0, "weights"),
        schema.TensorT([1, len(weights)], float32, 0, "y"),
    ]
    operators = [schema.OperatorT(0, [1], [2]), schema.OperatorT(1, [0, 2, -1], [3])]
    builtins = schema.BuiltinOperator.DEQUANTIZE, schema.BuiltinOperator.FULLY_CONNECTED
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(builtin, None, 1, builtin) for builtin in builtins],
        subgraphs=[schema.SubGraphT(tensors, [0], [3], operators)],
        buffers=[schema.BufferT(), schema.BufferT(weights.ravel().view(np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_float16_weights_convert():
    weights = draw_normal(4, 3).astype(np.float16)
    source = build_float16_file(weights)
    net = hj.nn.from_float(source, {"x": IMU})
    assert net.names == ["y"]
    np.testing.assert_allclose(net(IMU).dequantize(), IMU @ weights.T, atol=0.1)
    with pytest.raises(hj.HeliajaxError, match=r"float model.*from_float"):
        hj.load(source)


def build_archive(member_name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(member_name, b"")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (build_archive("model/data.pkl"), "PyTorch checkpoint; export the model with torch.onnx.export"),
        (type("Linear", (), {"__module__": "torch.nn"})(), "PyTorch Linear; export the model"),
        (b"\x89HDF\r\n\x1a\n", "HDF5 file; load it with keras"),
        (build_archive("config.json")[:40], ".keras file is truncated or damaged"),
        (b"text", "not a .tflite, .onnx or .keras file"),
    ],
    ids=["checkpoint", "module", "hdf5", "truncated", "text"],
)
def test_source_of_another_format_is_rejected_with_a_remedy(source, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.nn.from_float(source, IMU)
