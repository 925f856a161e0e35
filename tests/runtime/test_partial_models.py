"""Unusual constants that TFLite Micro runs, compressed files, and models that are cut before a float tail."""

from dataclasses import replace

import numpy as np
import pytest

import heliajax as hj
from heliajax.runtime.loading import read_graph
from tests.support.classifier import run_command
from tests.support.graphs import REFERENCE, Builder
from tests.support.tflite_micro import MODELS, assert_same, draw_random_inputs, run_tflite_micro

pytestmark = pytest.mark.filterwarnings("ignore::heliajax.DefectWarning")


def serialize(builder, *outputs):
    indices = tuple(builder.tensors.index(tensor) for tensor in outputs)
    return hj.Model(replace(builder.build_graph(), outputs=indices)).to_bytes()


def build_zero_scale_constant(op="mul"):
    builder = Builder()
    x = builder.add_input((1, 4), hj.Grid.of(2**-15, 0, 16))
    zero_scale = replace(hj.Grid.of(1, 0, 16), scale=np.zeros((), np.float32))
    constant = builder.add_constant((1, 4), zero_scale, data=[0, 0, 9, -20000])
    product = builder.add_tensor((1, 4), hj.Grid.of(3.587e-43, 0, 16))
    builder.add_node(op, [x, constant], [product])
    total = builder.add_tensor((1, 4), hj.Grid.of(4e-5, 0, 16))
    builder.add_node("add", [product, x], [total])
    return serialize(builder, product, total)


def build_moved_per_channel_filter(scales=(0.002, 0.005)):
    builder = Builder()
    grid = replace(hj.Grid.of(np.ones(2), 0, axis=0), scale=np.float32(scales))
    x = builder.add_input((1, 2, 2, 3), hj.Grid.of(0.05, 3))
    flat = builder.add_constant((2, 12), grid)
    channels_first, weights = builder.add_tensor((2, 3, 2, 2), grid), builder.add_tensor((2, 2, 2, 3), grid)
    builder.add_node("reshape", [flat], [channels_first], shape=(2, 3, 2, 2))
    builder.add_node("transpose", [channels_first], [weights], permutation=(0, 2, 3, 1))
    bias = builder.add_constant((2,), hj.Grid.of(0.05 * grid.scale, 0, 32, 0), data=[50, -70])
    return serialize(builder, builder.add_call("conv_2d", x, weights, bias, out=hj.Grid.of(0.1), padding="VALID"))


def build_pruned_channel():
    builder = Builder()
    grid = replace(hj.Grid.of(np.ones(2), 0, axis=0), scale=np.float32([0, 0.005]))
    x = builder.add_input((1, 2, 2, 3), hj.Grid.of(0.05, 3))
    weights = builder.add_constant((2, 2, 2, 3), grid)
    return serialize(builder, builder.add_call("conv_2d", x, weights, None, out=hj.Grid.of(0.1, 5), padding="VALID"))


@pytest.mark.parametrize(
    "build_file", [build_zero_scale_constant, build_moved_per_channel_filter, build_pruned_channel]
)
def test_unusual_constant_matches_tflite_micro_when_loaded_and_imported(build_file):
    data = build_file()
    model = hj.load(data, target=REFERENCE)
    (x,) = draw_random_inputs(model, 8)
    expected = run_tflite_micro(model, x, data=data)
    assert_same(model(x), expected)
    assert_same(run_tflite_micro(hj.convert(hj.nn.from_model(model)), x), expected)


def test_zero_scale_is_rejected_where_runtime_asserts():
    with pytest.raises(hj.HeliajaxError, match=r"add: the scale of \w+ is 0"):
        hj.load(build_zero_scale_constant("add"))


def test_compressed_model_is_named():
    graph = hj.load(MODELS / "converted" / "abs_s8.tflite").graph
    with pytest.raises(hj.HeliajaxError, match="this is a compressed model"):
        hj.load(hj.Model(replace(graph, metadata=(("COMPRESSION_METADATA", b"\0"),))).to_bytes())


def build_float_tail(is_quantized_again=False):
    """Returns a file in which `t1` and the output `t2` are integers, and a softmax of `t1` is float."""
    builder = Builder()
    x = builder.add_input((1, 5), hj.Grid.of(0.05, 3))
    logits = builder.add_call("relu", x, out=hj.Grid.of(0.03, -100))
    other = builder.add_call("tanh", logits)
    result = builder.add_tensor((1, 5), "float32")
    builder.add_node("softmax", [builder.add_call("dequantize", logits)], [result])
    if is_quantized_again:
        result = builder.add_call("quantize", result, out=hj.Grid.of(1 / 256, -128))
    return serialize(builder, result, other)


def test_error_names_last_integer_tensors_and_command_cuts_there(tmp_path):
    data = build_float_tail()
    with pytest.raises(hj.HeliajaxError, match=r"outputs=\['t1', 't2'\]\), or run: heliajax cut MODEL t1 t2 -o"):
        hj.load(data)
    (tmp_path / "tail.tflite").write_bytes(data)
    assert run_command("cut", tmp_path / "tail.tflite", "t2", "t1", "-o", tmp_path / "cut.tflite").exit_code == 0
    model = hj.load(tmp_path / "cut.tflite")
    assert [tensor.name for tensor in model.outputs] == ["t2", "t1"]
    assert model.to_bytes() == hj.load(data, outputs=["t2", "t1"]).to_bytes()
    (x,) = draw_random_inputs(model, 8)
    assert_same(model(x), run_tflite_micro(model, x))


def test_error_suggests_no_cut_before_float_layer_in_middle():
    with pytest.raises(hj.HeliajaxError, match="part of this model is float") as error:
        hj.load(build_float_tail(is_quantized_again=True))
    assert "outputs=" not in str(error.value)


@pytest.mark.parametrize(
    ("outputs", "message"),
    [
        ("t1", "must be a list"),
        ([], "must be a list"),
        (["t1", "t1"], "may appear once"),
        (["logits"], "no tensor is named 'logits'"),
        (["t3"], "softmax: this is a float operator"),
    ],
)
def test_invalid_outputs_are_rejected(outputs, message):
    with pytest.raises(hj.HeliajaxError, match=message):
        hj.load(build_float_tail(), outputs=outputs)


def test_cut_drops_unsupported_operator_only_if_outputs_do_not_need_it():
    path = MODELS / "refused" / "unsupported_op.tflite"
    graph, _ = read_graph(path)
    last_name = graph.get_node_name(graph.nodes[-1])
    assert [tensor.name for tensor in hj.load(path, outputs=[last_name]).outputs] == [last_name]
    with pytest.raises(hj.HeliajaxError, match="TOPK_V2"):
        hj.load(path, outputs=[graph.names[graph.outputs[0]]])


def test_cut_keeps_nodes_that_update_needed_state():
    whole = hj.load(MODELS / "converted" / "streaming_conv_s8.tflite")
    model = hj.load(whole.source_path, outputs=[whole.graph.names[whole.graph.outputs[0]]])
    (x,) = draw_random_inputs(whole, 8)
    assert_same(model.stream(x), run_tflite_micro(whole, x, stream=True))
