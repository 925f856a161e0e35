"""A repaired graph triggers no defect that has a rewrite, and gives the original's integers."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from heliajax import DefectWarning, HeliajaxError, Model, Target
from heliajax.device.defects import DEFECTS, find_defects
from heliajax.device.repair import repair_converted_graph, repair_graph
from tests.support import defective_layers as layers
from tests.support.defective_layers import EXAMPLES
from tests.support.tflite_micro import assert_same, draw_random_inputs, run_tflite_micro

REFERENCE = Target(core="reference")
REPAIRABLE = [
    (defect_entry.id, index)
    for defect_entry in DEFECTS
    if defect_entry.rewrite and defect_entry.id != "T13"
    for index in range(len(EXAMPLES[defect_entry.id]))
]
SEEDED = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def repair_and_verify(graph, target):
    """Returns the repaired model, after asserting that it has no defect and keeps its tensors."""
    repaired_graph, _, unresolved = repair_graph(graph, target)
    assert not unresolved
    assert not [
        finding
        for core in ("m55", "m4", "portable")
        for finding in find_defects(repaired_graph, replace(target, core=core))
    ]
    assert (repaired_graph.inputs, repaired_graph.outputs, repaired_graph.names[: len(graph.names)]) == (
        graph.inputs,
        graph.outputs,
        graph.names,
    )
    assert len({tensor.name for tensor in repaired_graph.tensors}) == len(repaired_graph.tensors)
    return Model(repaired_graph, target)


def assert_repair_matches_on_tflite_micro(graph):
    original, model = Model(graph), repair_and_verify(graph, REFERENCE)
    inputs = draw_random_inputs(original, 5)
    assert_same(run_tflite_micro(model, *inputs), run_tflite_micro(original, *inputs))


@pytest.mark.parametrize(("defect", "index"), REPAIRABLE)
def test_each_rewrite_keeps_the_integers(defect, index):
    graph = EXAMPLES[defect][index]
    assert defect in {finding.defect for finding in repair_graph(graph, REFERENCE)[1] if finding.repairable}
    model = repair_and_verify(graph, REFERENCE)
    inputs = draw_random_inputs(model, 5)
    expected = run_tflite_micro(model, *inputs)
    assert_same(model(*inputs), expected)
    if defect == "R15":
        # TFLite Micro's reference kernel has this defect too.
        assert_same(Model(graph, REFERENCE)(*inputs), expected)
    else:
        assert_repair_matches_on_tflite_micro(graph)


@pytest.mark.parametrize("graph", EXAMPLES["T13"])
def test_rewrite_for_single_rounding_keeps_the_integers(graph):
    target = Target(runtime="tflm")
    original, model = Model(graph, target), repair_and_verify(graph, target)
    inputs = draw_random_inputs(model, 5)
    assert [finding.defect for finding in original.defects] == ["T13"]
    assert_same(model(*inputs), original(*inputs))
    assert_same(run_tflite_micro(model, *inputs), run_tflite_micro(original, *inputs))


@pytest.mark.parametrize(
    "graph", [*EXAMPLES["T2"], EXAMPLES["R3"][1], layers.make_conv((1, 1, 7, 8), (4, 1, 3, 4), bits=4)]
)
def test_int4_rewrites_preserve_the_position_dependent_rounding_of_the_m55(graph):
    # A multiplier of 1/4 makes ties common.
    x, filter, bias, y = graph.tensors
    filter = replace(filter, grid=replace(filter.grid, scale=np.full_like(filter.scale, y.scale / x.scale / 4.001)))
    graph, target = replace(graph, tensors=(x, filter, bias, y)), Target("single", runtime="tflm_2026_10")
    codes = np.random.default_rng(0).integers(-20, 0, (64, *x.shape), np.int8)
    assert_same(repair_and_verify(graph, target)(codes), Model(graph, target)(codes))


def test_a_16x8_convolution_without_bias_keeps_the_rounding_of_its_target():
    graph = EXAMPLES["R1"][0]
    inputs = draw_random_inputs(Model(graph), 8)
    on_device = Model(graph)(*inputs)
    assert (on_device != run_tflite_micro(Model(graph), *inputs)).any()
    assert_same(run_tflite_micro(repair_and_verify(graph, Target()), *inputs), on_device)


def test_rewrite_that_would_change_the_multiplier_is_skipped():
    graph = EXAMPLES["R6"][0]
    repaired_graph, resolved, unresolved = repair_graph(graph, Target(multipliers="float32"))
    assert (repaired_graph, resolved, [(finding.defect, finding.repairable) for finding in unresolved]) == (
        graph,
        [],
        [("R6", False)],
    )


@pytest.mark.parametrize(
    "graph",
    [
        layers.make_transpose_conv((1, 1, 1, 2), (2, 1, 1, 2), (1, 2**30), "VALID", (1, 1)),
        layers.make_conv((1, 1, 1, 2**15), (2**15, 1, 1, 1), bits=16),
        layers.make_conv((1, 1, 2**16, 2), (1, 1, 2, 2), padding="VALID", dilation=(1, 2**15), depthwise=True),
    ],
)
def test_rewrite_too_large_for_a_device_is_skipped(graph):
    repaired_graph, _, unresolved = repair_graph(graph, Target())
    assert (repaired_graph, [finding.repairable for finding in unresolved]) == (graph, [False])


def test_rewritten_weights_reuse_the_original_tensor_index():
    repaired_graph = repair_graph(EXAMPLES["R5"][0], Target())[0]
    assert [tensor.shape for tensor in repaired_graph.tensors if tensor.constant] == [(5, 1, 1, 7), (5,)]


def test_weights_that_another_layer_reads_are_kept():
    graph = EXAMPLES["T12"][0]
    node, y = graph.nodes[0], graph.tensors[-1]
    dilated_node = replace(node, outputs=(4,), attributes={**node.attributes, "dilation": (2, 2)})
    graph = replace(
        graph, tensors=(*graph.tensors, replace(y, name="y/constant")), nodes=(node, dilated_node), outputs=(3, 4)
    )
    assert [tensor.grid.bits for tensor in repair_graph(graph, Target())[0].tensors if tensor.constant] == [4, 32, 8]
    assert_repair_matches_on_tflite_micro(graph)


def test_conversion_rejects_an_unrepairable_defect_except_on_the_reference_core():
    with pytest.raises(HeliajaxError, match="y: an SVDF whose int8 state has a zero point"):
        repair_converted_graph(EXAMPLES["R13"][0], Target())
    with pytest.warns(DefectWarning, match="y: an SVDF whose int8 state has a zero point"):
        assert repair_converted_graph(EXAMPLES["R13"][0], REFERENCE) is EXAMPLES["R13"][0]
    with pytest.raises(HeliajaxError, match=r"y: an int16 softmax over 9 or more values.*use heliajax\.nn\.softmax"):
        repair_converted_graph(EXAMPLES["P9"][0], Target())
    assert [node.op for node in repair_converted_graph(EXAMPLES["T1"][0], Target()).nodes] == ["pad", "conv_2d"]


@pytest.mark.filterwarnings("error")
def test_conversion_does_not_warn_about_lstm_state():
    graph = EXAMPLES["R17"][0]
    assert [finding.streamed for finding in find_defects(graph, Target())] == [True]
    assert repair_converted_graph(graph, Target()) is graph


def integer_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@SEEDED
@given(
    st.data(), integer_pairs(1, 6), integer_pairs(1, 4), st.sampled_from([4, 8, 16]), st.sampled_from(["SAME", "VALID"])
)
def test_repair_preserves_random_convolutions(data, size, stride, bits, padding):
    is_one_row, depthwise, bias = (data.draw(st.booleans()) for _ in range(3))
    (extra_width, depth), groups = data.draw(integer_pairs(1, 9)), data.draw(st.sampled_from([1, 1, 2, 9]))
    size = (1 if is_one_row else size[0], size[1])
    x = (1, size[0] + 2 * (not is_one_row), size[1] + extra_width, depth * groups)
    filter = (1, *size, 2 * x[3]) if depthwise else (2 * groups, *size, depth)
    assert_repair_matches_on_tflite_micro(
        layers.make_conv(x, filter, stride, padding, depthwise=depthwise, bits=bits, bias=bias)
    )


@SEEDED
@given(
    integer_pairs(1, 4),
    integer_pairs(1, 7),
    integer_pairs(1, 4),
    integer_pairs(0, 3),
    st.booleans(),
    st.sampled_from([None, "relu", "relu6"]),
)
def test_repair_preserves_random_transpose_convolutions(image, size, stride, extra, same, activation):
    axes = zip(image, size, stride, extra, strict=True)
    y = [n * s - e % s if same else (n - 1) * s + k + e % s for n, k, s, e in axes]
    padding = "SAME" if same else "VALID"
    assert_repair_matches_on_tflite_micro(
        layers.make_transpose_conv((2, *image, 3), (2, *size, 3), stride, padding, y, activation=activation)
    )


@SEEDED
@given(mutually_broadcastable_shapes(num_shapes=2, min_dims=3, max_dims=5, max_side=3), st.permutations(range(5)))
def test_repair_preserves_random_rank_5_operators(shapes, permutation):
    (a, b), x = shapes.input_shapes, (2, 2, *shapes.result_shape)[-5:]
    assert_repair_matches_on_tflite_micro(layers.make_extremum("maximum", a, b))
    assert_repair_matches_on_tflite_micro(layers.make_batch_matmul((*a[-3:], 2, 3), (*b[-3:], 3, 2)))
    assert_repair_matches_on_tflite_micro(layers.make_transpose(x, permutation))
    assert_repair_matches_on_tflite_micro(layers.make_pad(x, tuple((axis % 3, axis % 2) for axis in permutation)))
