import itertools
import json
import math
from dataclasses import replace

import numpy as np
import pytest

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from tests.support.classifier import BIAS, INT8, WEIGHTS, build_classifier, build_delay_model
from tests.support.graphs import Builder
from tests.support.tflite_micro import MODELS

GRID = hj.Grid.of(0.5)


def build_model(shapes, *nodes, inputs=(0,)):
    tensors = tuple(x if isinstance(x, Tensor) else Tensor(f"t{i}", x, INT8, GRID) for i, x in enumerate(shapes))
    return hj.Model(Graph(tensors, nodes, inputs, nodes[-1].outputs))


def test_fully_connected_layer_reports_parameters_and_costs():
    data = build_classifier().to_bytes()
    report = hj.inspect(data)
    (layer,) = report["layers"]
    assert (layer["multipliers"], layer["shifts"], layer["activation_range"]) == ([2**30], [-1], [-128, 127])
    assert (report["macs"], report["weight_bytes"], report["flash_bytes"]) == (15, 15 + 12, len(data))
    corners = np.array(list(itertools.product([-128, 127], repeat=5)))
    assert layer["accumulator_peak"] == abs(corners @ WEIGHTS.T + BIAS).max()
    assert layer["headroom_bits"] == pytest.approx(31 - math.log2(layer["accumulator_peak"]), abs=0.01)
    assert report["resolver"] == ["tflite::MicroMutableOpResolver<1> resolver;", "resolver.AddFullyConnected();"]


def test_accumulator_that_can_overflow_has_negative_headroom():
    graph = build_classifier().graph
    bias = replace(graph.tensors[2], data=np.array([2**31 - 100, 0, 0], np.int32))
    model = hj.Model(replace(graph, tensors=(*graph.tensors[:2], bias, graph.tensors[3])))
    assert hj.inspect(model)["layers"][0]["headroom_bits"] < 0


def test_convolution_reports_kernel_and_hint_for_the_core():
    filter = Tensor("w", (8, 1, 3, 7), INT8, GRID, np.ones((8, 1, 3, 7), np.int8))
    attributes = {"stride": (1, 1), "dilation": (1, 1), "padding": "SAME", "activation": None, "int32_bias": False}
    model = build_model([(1, 1, 64, 7), filter, (1, 1, 64, 8)], Node("conv_2d", (0, 1), (2,), attributes))
    (layer,) = hj.inspect(model)["layers"]
    assert (layer["kernel"], layer["macs"]) == ("arm_convolve_s8", 64 * 8 * 3 * 7)
    assert "use 8 input channels instead of 7 to reach arm_convolve_1_x_n_s8" in layer["hints"]
    assert hj.inspect(model, target=hj.Target(core="reference"))["layers"][0]["kernel"] == "TFLite Micro reference"


def test_skip_connection_stays_live_and_broadcast_add_uses_reference_kernel():
    no_activation = {"activation": None}
    nodes = [
        Node("add", (0, 1), (2,), no_activation),
        Node("add", (2, 2), (3,), no_activation),
        Node("add", (3, 0), (4,), no_activation),
    ]
    model = build_model([(1, 10, 4), (4,), *[(1, 10, 4)] * 3], *nodes, inputs=(0, 1))
    assert [layer["kernel"] for layer in hj.inspect(model)["layers"]] == ["arm_add_s8"] * 3
    report = hj.inspect(model, target=hj.Target(runtime="tflm"))
    assert [layer["activation_bytes"] for layer in report["layers"]] == [84, 120, 120]
    assert report["peak_activation_bytes"] == 120
    assert [layer["kernel"] for layer in report["layers"]] == [
        "TFLite Micro reference",
        *["arm_elementwise_add_s8"] * 2,
    ]


def test_resolver_includes_variable_operators():
    report = hj.inspect(build_delay_model())
    assert report["operators"] == ["ASSIGN_VARIABLE", "CALL_ONCE", "READ_VARIABLE", "VAR_HANDLE"]
    assert report["state_bytes"] == 5


def test_resolver_marks_operator_that_upstream_lacks():
    builder = Builder()
    builder.add_call("tile", builder.add_input((1, 2), hj.Grid.of(0.1)), multiples=(1, 2))
    assert (
        hj.inspect(hj.Model(builder.build_graph()))["resolver"][1]
        == "resolver.AddTile();  // Upstream TFLite Micro lacks this operator."
    )


@pytest.mark.parametrize(("op", "is_missing"), [("reduce_any", True), ("reduce_all", False)])
def test_layer_without_tflite_micro_kernel_has_a_note(op, is_missing):
    builder = Builder()
    builder.add_call(op, builder.add_input((2, 3), "bool"), axis=1, keepdims=False)
    report = hj.inspect(hj.Model(builder.build_graph()).to_bytes(), target=hj.Target(core="reference"))
    (layer,) = report["layers"]
    assert ("TFLite Micro has no bool kernel" in (layer["note"] or "")) == is_missing
    assert ("AddReduceAny();  // Upstream TFLite Micro lacks" in report["resolver"][1]) == is_missing


def get_input_shape(layer, index):
    return layer["inputs"][index]["shape"]


MACS = {
    "unidirectional_sequence_lstm": lambda layer: (
        math.prod(get_input_shape(layer, 0)[:2])
        * 4
        * (math.prod(get_input_shape(layer, 1)) + math.prod(get_input_shape(layer, 5)))
    ),
    "svdf": lambda layer: (
        get_input_shape(layer, 0)[0] * (math.prod(get_input_shape(layer, 1)) + math.prod(get_input_shape(layer, 2)))
    ),
    "batch_matmul": lambda layer: math.prod(layer["outputs"][0]["shape"]) * get_input_shape(layer, 0)[-1],
    "depthwise_conv_2d": lambda layer: (
        math.prod(layer["outputs"][0]["shape"]) * math.prod(get_input_shape(layer, 1)[1:3])
    ),
    "transpose_conv": lambda layer: math.prod(get_input_shape(layer, 0)) * math.prod(get_input_shape(layer, 1)[:3]),
}


@pytest.mark.parametrize("name", ["lstm_s16", "svdf_s8", "batch_matmul_s8", "depthwise_int4_s8", "transpose_conv_s8"])
def test_macs_match_the_operand_shapes(name):
    report = hj.inspect(MODELS / "converted" / f"{name}.tflite")
    layers = [layer for layer in json.loads(json.dumps(report, allow_nan=False))["layers"] if layer["op"] in MACS]
    assert layers
    for layer in layers:
        assert layer["macs"] == MACS[layer["op"]](layer)
        assert layer["kernel"].startswith("arm_")
        assert layer["multipliers"] and layer["headroom_bits"] > 0
