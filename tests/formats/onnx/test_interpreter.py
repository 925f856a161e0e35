"""The JAX form of an ONNX graph gives the floats of the `onnx` package's reference implementation, or of PyTorch."""

import jax
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

from heliajax import HeliajaxError
from heliajax.formats.onnx.interpreter import run_onnx_model
from heliajax.formats.onnx.reader import read_onnx_model
from tests.support.onnx_models import build_model, build_operator_model, draw_normal, load_export

IMAGE = (1, 4, 5, 6)
SEQUENCE = (3, 1, 4)
CHANNEL_SCALE, CHANNEL_BIAS = draw_normal(2, 4)


def run_model(model, x):
    parsed = read_onnx_model(model.SerializeToString(), None)
    return jax.jit(lambda x: run_onnx_model(parsed, [x]))(x)


def assert_matches_reference(model, shape):
    x = draw_normal(*shape)
    for actual, expected in zip(run_model(model, x), ReferenceEvaluator(model).run(None, {"x": x}), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def make_case(op_type, shape, *operands, **options):
    return pytest.param(build_operator_model(op_type, shape, *operands, **options), shape, id=op_type)


def draw_recurrent_weights(gate_count, direction_count=1):
    width = 2 * gate_count
    return (
        draw_normal(direction_count, width, 4),
        draw_normal(direction_count, width, 2),
        draw_normal(direction_count, 2 * width),
    )


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        make_case("Conv", IMAGE, draw_normal(6, 2, 3, 2), draw_normal(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1]),
        make_case("Conv", IMAGE, draw_normal(2, 4, 2, 3), auto_pad="SAME_LOWER"),
        make_case("Conv", (1, 4, 9), draw_normal(2, 4, 3), dilations=[2]),
        make_case(
            "ConvTranspose",
            IMAGE,
            draw_normal(4, 3, 3, 2),
            draw_normal(3),
            strides=[2, 2],
            pads=[1, 0, 1, 0],
            output_padding=[1, 0],
        ),
        make_case("ConvTranspose", IMAGE, draw_normal(4, 1, 2, 2), group=4, strides=[2, 2]),
        make_case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        make_case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1),
        make_case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 1, 1, 1], count_include_pad=1),
        make_case("GlobalAveragePool", IMAGE),
        make_case(
            "Resize",
            IMAGE,
            None,
            np.float32([1, 1, 2, 3]),
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        make_case("Resize", IMAGE, None, None, [1, 4, 8, 7], mode="linear"),
        make_case(
            "Resize", IMAGE, None, None, [1, 4, 8, 7], mode="linear", coordinate_transformation_mode="align_corners"
        ),
        make_case("Upsample", IMAGE, np.float32([1, 1, 2, 2]), opset=9),
        make_case("BatchNormalization", IMAGE, CHANNEL_SCALE, CHANNEL_BIAS, draw_normal(4), draw_normal(4) ** 2),
        make_case("InstanceNormalization", IMAGE, CHANNEL_SCALE, CHANNEL_BIAS),
        make_case("GroupNormalization", IMAGE, CHANNEL_SCALE, CHANNEL_BIAS, num_groups=2, opset=21),
        make_case("LayerNormalization", IMAGE, draw_normal(5, 6), draw_normal(5, 6, seed=1), axis=2, epsilon=0.1),
        make_case("RMSNormalization", IMAGE, draw_normal(6), opset=23),
        make_case("LpNormalization", IMAGE, axis=1),
        make_case("Gemm", (4, 2), draw_normal(3, 4), draw_normal(3), transA=1, transB=1, alpha=0.5, beta=2.0),
        make_case("Einsum", IMAGE, draw_normal(6, 2), equation="nchw,wo->nhco"),
        make_case("Attention", IMAGE, draw_normal(1, 2, 5, 6), draw_normal(1, 2, 5, 3), is_causal=1, opset=23),
        make_case(
            "Attention",
            (1, 3, 4),
            draw_normal(1, 5, 4),
            draw_normal(1, 5, 6),
            draw_normal(3, 5),
            q_num_heads=2,
            kv_num_heads=2,
            opset=23,
        ),
        make_case(
            "LSTM", SEQUENCE, *draw_recurrent_weights(4), None, *draw_normal(2, 1, 1, 2), hidden_size=2, output_count=3
        ),
        make_case(
            "LSTM", SEQUENCE, *draw_recurrent_weights(4, 2), hidden_size=2, direction="bidirectional", output_count=3
        ),
        make_case("GRU", SEQUENCE, *draw_recurrent_weights(3), hidden_size=2, linear_before_reset=1, output_count=2),
        make_case("GRU", (1, 3, 4), *draw_recurrent_weights(3), hidden_size=2, layout=1, output_count=2),
        make_case("RNN", SEQUENCE, *draw_recurrent_weights(1), hidden_size=2, output_count=2),
        make_case("Clip", IMAGE, None, np.float32(0.5)),
        make_case("Clip", IMAGE, min=-0.5, max=0.25, opset=9),
        make_case("PRelu", IMAGE, draw_normal(4, 1, 1)),
        make_case("Pow", IMAGE, np.float32(3)),
        make_case("Celu", IMAGE, alpha=2.0),
        make_case("Gelu", IMAGE, approximate="tanh"),
        *(make_case(op, IMAGE) for op in ("Selu", "HardSigmoid", "LeakyRelu", "Softsign", "Mish", "ReduceL2")),
        make_case("LogSoftmax", IMAGE, axis=1),
        make_case("ReduceMean", IMAGE, axes=[-1, 1], keepdims=0, opset=13),
        make_case("ReduceMax", IMAGE, [2]),
        make_case("ArgMax", IMAGE, axis=1),
        make_case("Reshape", IMAGE, [0, -1, 0]),
        make_case("Transpose", (1, 2, 3, 2, 4, 2), perm=[0, 1, 3, 5, 2, 4]),
        make_case("Flatten", IMAGE, axis=-2),
        make_case("Slice", IMAGE, [-1, 1], [-(2**63), 2**62], [2, 3], [-2, 2]),
        make_case("Slice", IMAGE, starts=[1], ends=[-1], axes=[-1], opset=9),
        make_case("Split", IMAGE, axis=2, num_outputs=2, output_count=2),
        make_case("Split", IMAGE, axis=-1, split=[1, 5], output_count=2, opset=11),
        make_case("Gather", IMAGE, [[-1, 0], [2, 2]], axis=2),
        make_case("GatherND", IMAGE, [[0, 3], [0, -3]]),
        make_case("ScatterND", IMAGE, [[0, 2]], draw_normal(1, 5, 6)),
        make_case("Pad", IMAGE, [1, 2], np.float32(7), [-1]),
        make_case("Pad", IMAGE, [0, 0, 1, 2, 0, 0, 2, 1], mode="reflect"),
        make_case("Expand", (1, 3, 1), [2, 1, 4]),
        make_case("DepthToSpace", (1, 8, 2, 3), blocksize=2),
        make_case("DepthToSpace", (1, 8, 2, 3), blocksize=2, mode="CRD"),
        make_case("SpaceToDepth", (1, 3, 4, 6), blocksize=2),
    ],
)
def test_operator_matches_reference(model, shape):
    assert_matches_reference(model, shape)


@settings(derandomize=True, max_examples=15, deadline=None)
@given(st.integers(4, 9), st.integers(2, 4), st.integers(1, 3), st.integers(0, 1), st.booleans(), st.booleans())
def test_average_pool_follows_pytorch_definition(length, size, stride, padding, ceil_mode, count_include_pad):
    # The reference implementation shifts the windows if `ceil_mode` adds two or more elements; PyTorch does not.
    x = draw_normal(1, 1, length)
    end = length + padding
    expected = []
    for start in range(-padding, min(length, end - size + (stride if ceil_mode else 1)), stride):
        window = x[0, 0, max(start, 0) : start + size]
        expected.append(window.sum() / (min(start + size, end) - start if count_include_pad else len(window)))
    options = {"ceil_mode": int(ceil_mode), "count_include_pad": int(count_include_pad), "pads": [padding] * 2}
    model = build_operator_model("AveragePool", x.shape, kernel_shape=[size], strides=[stride], **options)
    np.testing.assert_allclose(run_model(model, x)[0][0, 0], expected, atol=1e-6)


def test_softmax_before_opset_13_normalizes_all_later_axes():
    x = draw_normal(*IMAGE)
    (actual,) = run_model(build_operator_model("Softmax", IMAGE, opset=11), x)
    np.testing.assert_allclose(actual, np.exp(x) / np.exp(x).sum(), rtol=1e-5)


@pytest.mark.parametrize("name", ["recurrent", "tcn", "torchscript_crnn", "torchscript_shuffle"])
def test_export_matches_pytorch(name):
    path, x, expected = load_export(name)
    # The TorchScript exports have a dynamic batch size, and compute their shapes from it.
    batch_size = 3 if name.startswith("torchscript") else 1
    (actual,) = run_model(onnx.load(path), x[:batch_size])
    np.testing.assert_allclose(actual, expected[:batch_size], atol=1e-5)


def test_condition_on_shape_selects_branch():
    def make_branch(op_type):
        output = onnx.ValueInfoProto(name=op_type)
        return helper.make_graph([helper.make_node(op_type, ["x"], [op_type])], op_type, [], [output])

    nodes = [
        helper.make_node("Size", ["x"], ["size"]),
        helper.make_node("Equal", ["size", "three"], ["is_three"]),
        helper.make_node("If", ["is_three"], ["y"], then_branch=make_branch("Neg"), else_branch=make_branch("Abs")),
    ]
    model = build_model(nodes, {"x": ["length"]}, constants={"three": 3})
    assert run_model(model, np.float32([1, -2, 3]))[0].tolist() == [-1, 2, -3]
    assert run_model(model, np.float32([1, -2]))[0].tolist() == [1, 2]


def test_local_function_is_inlined():
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model = build_model([helper.make_node("Double", ["x"], ["y"], domain="local")], {"x": [2]})
    model.functions.append(helper.make_function("local", "Double", ["a"], ["b"], body, model.opset_import))
    model.opset_import.append(helper.make_opsetid("local", 1))
    assert run_model(model, np.float32([1, -2]))[0].tolist() == [2, -4]


def test_every_unsupported_node_that_reaches_an_output_is_listed():
    nodes = [
        helper.make_node("Det", ["x"], ["unused"], name="dead"),
        helper.make_node("QuantizeLinear", ["x", "scale"], ["a"], name="first"),
        helper.make_node("Relu", ["a"], ["b"], name="second", domain="vendor"),
        helper.make_node("RandomNormal", [], ["noise"], shape=[2]),
        helper.make_node("Add", ["b", "noise"], ["y"]),
    ]
    with pytest.raises(HeliajaxError) as error:
        run_model(build_model(nodes, {"x": [2]}, constants={"scale": np.float32(1)}), draw_normal(2))
    listed = [line.strip().split(": ")[:2] for line in str(error.value).splitlines()[1:]]
    assert listed == [["first", "QuantizeLinear"], ["second", "vendor.Relu"], ["noise", "RandomNormal"]]


@pytest.mark.parametrize(
    ("op_type", "shape", "operands", "attributes", "message"),
    [
        ("Resize", IMAGE, [None, None, [1, 4, 8, 8]], {"mode": "cubic"}, "mode is 'cubic'"),
        ("LSTM", SEQUENCE, draw_recurrent_weights(4), {"clip": 1.0}, "the attribute clip is not supported"),
        ("GRU", SEQUENCE, [*draw_recurrent_weights(3), np.int32([2])], {}, r"sequence_lens is \[2\]"),
        ("BatchNormalization", IMAGE, [CHANNEL_SCALE] * 4, {"training_mode": 1}, "training_mode is 1; call eval"),
        ("Gather", IMAGE, [4], {"axis": 1}, "an index is outside the length 4"),
        ("Reshape", IMAGE, [[7, -1]], {}, "the operands or attributes are invalid"),
    ],
)
def test_unsupported_form_is_rejected_by_node_name(op_type, shape, operands, attributes, message):
    with pytest.raises(HeliajaxError, match=f"^node: {op_type}: {message}"):
        run_model(build_operator_model(op_type, shape, *operands, **attributes), draw_normal(*shape))


def test_constant_above_size_limit_is_rejected():
    nodes = [helper.make_node("ConstantOfShape", ["shape"], ["zeros"]), helper.make_node("Add", ["x", "zeros"], ["y"])]
    with pytest.raises(HeliajaxError, match=r"zeros: ConstantOfShape: .* the limit is"):
        run_model(build_model(nodes, {"x": [1]}, constants={"shape": [2**13, 2**13]}), draw_normal(1))
