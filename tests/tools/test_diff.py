import json

import numpy as np
import pytest

import heliajax as hj
from heliajax import Grid, HeliajaxError, Target
from heliajax.graph import Graph, Node, Tensor
from tests.support.boards import build_network, build_quarter_model, build_running_sum, finish_model
from tests.support.graphs import Builder
from tests.support.tflite_micro import draw_random_inputs, run_tflite_micro


def make_int8(*rows):
    return np.array(rows, np.int8)


@pytest.fixture(scope="module")
def trace():
    return build_network().trace(*draw_random_inputs(build_network(), 4))


def test_tflite_micro_outputs_match(trace):
    result = hj.diff(
        build_network(), {"input_0": trace["x"], "output_0": run_tflite_micro(build_network(), trace["x"])}
    )
    assert (result.matches, result.first, result.samples, result.compared) == (True, None, 4, ("logits",))


@pytest.mark.parametrize("name", ["conv", "hidden", "logits"])
def test_one_changed_value_identifies_its_layer(trace, name):
    changed = trace[name].copy()
    expected = changed[2].flat[1]
    changed[2].flat[1] = expected ^ 64
    result = hj.diff(build_network(), {"output_0": trace["logits"], **trace, name: changed})
    [mismatch] = result.mismatches
    assert (mismatch.name, mismatch.count, mismatch.largest) == (name, 1, 64)
    assert (mismatch.sample, mismatch.suspects) == (2, (name,))
    assert (mismatch.index[-1], mismatch.expected, mismatch.found) == (1, expected, expected ^ 64)
    assert not result.explanations
    assert f"First difference: {name} " in str(result)


def test_inherited_mismatches_are_distinguished_from_faulty_layers():
    x = make_int8([16, 32, 48, 64])
    one_fault = hj.diff(
        build_quarter_model(), {"x": x, "dense": make_int8([4, 20, 0, 16]), "y": make_int8([1, 5, 0, 4])}
    )
    assert [(entry.name, entry.inherited, entry.region) for entry in one_fault.mismatches] == [
        ("dense", False, ((0, 0), (1, 2))),
        ("y", True, ((0, 0), (1, 2))),
    ]
    two_faults = hj.diff(
        build_quarter_model(), {"x": x, "dense": make_int8([4, 20, 0, 16]), "y": make_int8([1, 5, 0, 9])}
    )
    assert [mismatch.inherited for mismatch in two_faults.mismatches] == [False, False]
    assert hj.diff(build_quarter_model(), {"x": x, "y": make_int8([1, 5, 0, 4])}).first.suspects == ("dense", "y")


# A quarter of 1, -2, 5 and -6 is 1, -1, 2, -2 with double rounding, and 0, 0, 1, -1 with single rounding.
@pytest.mark.parametrize(
    ("dense", "y", "description", "target"),
    [
        ([0, -2, 5, -6], [0, 0, 1, -1], "single rounding", {"rounding": "single", "runtime": "tflm_2026_10"}),
        ([0, -2, 5, -6], [0, -1, 2, -2], "single rounding in the device library alone", None),
        ([1, -2, 5, -6], [0, 0, 1, -1], "single rounding in TFLite Micro's own kernels alone", None),
    ],
)
def test_firmware_rounding_is_identified(dense, y, description, target):
    result = hj.diff(
        hj.Model(build_quarter_model().graph, Target(runtime="tflm_2026_10")),
        {"input_0": make_int8([1, -8, 20, -24]), "dense": make_int8(dense), "output_0": make_int8(y)},
    )
    explanation, *others = json.loads(json.dumps(result.as_json()))["explanations"]
    assert explanation["build"].split(" (")[0] == description
    assert explanation["target"] == (target and vars(Target(**target)))
    assert [other["target"] for other in others] == ([vars(Target(runtime="tflm"))] if target else [])
    assert f"a build with {description}" in str(result)


def test_runtime_is_identified():
    """heliaAOT rescales RELU6, which here halves the values. The other runtimes only clamp."""
    tensors = tuple(Tensor(name, (1, 2), np.dtype(np.int8), Grid.of(scale)) for name, scale in (("x", 0.1), ("y", 0.2)))
    model = hj.Model(Graph(tensors, (Node("relu6", (0,), (1,), {}),), (0,), (1,)))
    result = hj.diff(model, {"x": make_int8([10, 20]), "y": make_int8([5, 10])})
    assert [variant.target for variant in result.explanations] == [Target(runtime="helia_aot")]
    assert "a build with heliaAOT (runtime helia_aot)" in str(result)


def test_runtime_that_refuses_the_model_is_not_tried():
    tensors = tuple(Tensor(name, (1, 2), np.dtype(np.int16), Grid.of(0.001, 0, 16)) for name in "xy")
    graph = Graph(tensors, (Node("hard_swish", (0,), (1,), {}),), (0,), (1,))
    result = hj.diff(hj.Model(graph), {"input_0": np.int16([[0, 4000]]), "output_0": np.int16([[1, 2]])})
    assert (result.matches, result.explanations) == (False, ())


def test_build_that_reproduces_only_the_first_layer_is_a_partial_explanation():
    result = hj.diff(
        build_quarter_model(),
        {"x": make_int8([1, -8, 20, -24]), "dense": make_int8([0, -2, 5, -6]), "y": make_int8([9] * 4)},
    )
    assert (result.explanations, [str(variant) for variant in result.partial]) == (
        (),
        ["single rounding", "TFLite Micro (runtime tflm)"],
    )


def test_float32_multipliers_are_identified():
    """With these scales the accumulator 61874 gives 104 from a float64 multiplier, and 105 from a float32 one."""
    builder = Builder()
    x, weights = (
        builder.add_input((1, 1), Grid.of(0.0833, 0)),
        builder.add_constant((1, 1), Grid.of(0.0059, 0), data=[1]),
    )
    bias = builder.add_constant((1,), Grid.of(0.0833 * 0.0059, 0, 32), data=[61874])
    builder.add_call("fully_connected", x, weights, bias, out=Grid.of(0.291, 0))
    result = hj.diff(finish_model(builder), {"input_0": make_int8([0]), "output_0": make_int8([105])})
    assert result.first.expected == 104
    assert [variant.target for variant in result.explanations] == [Target(multipliers="float32")]


def test_carried_or_reset_state_is_identified():
    x, sums = make_int8([1, 2], [3, 4], [5, 6]), make_int8([1, 2], [4, 6], [9, 12])
    assert hj.diff(build_running_sum(), {"input_0": x, "output_0": sums}, stream=True).matches
    assert "state that carries over" in str(hj.diff(build_running_sum(), {"input_0": x, "output_0": sums}))
    assert "state that is reset" in str(hj.diff(build_running_sum(), {"input_0": x, "output_0": x}, stream=True))


def test_device_defect_in_the_mismatching_layer_is_reported():
    builder, qparams = Builder(), Grid.of(0.1, 0)
    x = builder.add_input((1, 1, 8, 8), qparams)
    filter, bias = (
        builder.add_constant((4, 1, 5, 8), Grid.of(0.002, 0)),
        builder.add_constant((4,), Grid.of(0.0002, 0, 32)),
    )
    builder.add_call(
        "conv_2d", x, filter, bias, out=qparams, stride=(1, 2), dilation=(1, 1), padding="SAME", activation=None
    )
    model, x = finish_model(builder), builder.samples[0][:1]
    result = hj.diff(model, {"input_0": x, "output_0": np.ones((1, 1, 4, 4), np.int8)})
    assert [finding.defect for finding in result.defects] == [model.defects[0].defect]
    assert "heliajax repair" in str(result)


@pytest.mark.parametrize(
    ("dump", "inputs", "message"),
    [
        ({"y": make_int8([0] * 4)}, None, "no input_0"),
        ({"x": make_int8([0] * 4)}, None, "only inputs"),
        ({"y": make_int8([0] * 4)}, {"x": make_int8([0] * 4, [1] * 4)}, "y has 1 sample, but input_0 has 2"),
        ({"x": make_int8([1] * 4), "y": make_int8([0] * 4)}, {"x": make_int8([0] * 4)}, "given twice"),
        (make_int8([0] * 4), None, "give a path, or a dict"),
    ],
)
def test_dump_that_cannot_be_compared_is_rejected(dump, inputs, message):
    with pytest.raises(HeliajaxError, match=message):
        hj.diff(build_quarter_model(), dump, inputs=inputs)
