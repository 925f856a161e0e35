"""The defects of Helium's int4 kernels, and the size of their rewrites."""

import pytest

import heliajax as hj
from tests.support.defective_layers import make_conv, make_fully_connected
from tests.support.tflite_micro import assert_same, draw_random_inputs, run_tflite_micro


def make_dense(row_count, depth, channel_count):
    return make_fully_connected((row_count, depth), channel_count, bits=4, per_channel=False)


def make_int4_conv(x, filter, stride=(1, 1), padding="SAME", **options):
    return make_conv(x, filter, stride, padding, bits=4, **options)


def find_defect_ids(graph, rounding="double"):
    return [finding.defect for finding in hj.Model(graph, hj.Target(rounding)).defects]


# The results are those of upstream CMSIS-NN on an emulated Cortex-M55, with a trap on each unaligned VLD2.
LOAD_CASES = [
    (make_dense(1, 33, 6), True),
    (make_dense(1, 33, 1), False),
    (make_dense(1, 31, 6), False),
    (make_dense(1, 34, 6), False),
    (make_dense(2, 34, 6), True),
    (make_dense(2, 36, 6), False),
    (make_int4_conv((1, 1, 2, 34), (4, 1, 1, 34)), True),
    (make_int4_conv((1, 1, 5, 34), (4, 1, 1, 34)), False),
    (make_int4_conv((1, 1, 5, 33), (4, 1, 1, 33)), True),
    (make_int4_conv((1, 1, 7, 33), (4, 1, 1, 33)), False),
    (make_int4_conv((1, 3, 1, 34), (4, 1, 1, 34), (1, 2)), True),
    (make_int4_conv((1, 3, 1, 34), (4, 1, 1, 34), (2, 2)), False),
    (make_int4_conv((1, 4, 4, 6), (4, 3, 3, 6)), True),
    (make_int4_conv((1, 3, 3, 6), (4, 3, 3, 6), padding="VALID"), False),
    (make_int4_conv((1, 3, 3, 5), (4, 3, 3, 5)), True),
    (make_int4_conv((1, 4, 4, 5), (4, 3, 3, 5)), False),
    (make_int4_conv((1, 1, 7, 14), (4, 1, 3, 14), (1, 2)), True),
    (make_int4_conv((1, 1, 11, 14), (4, 1, 3, 14), (1, 2)), False),
    (make_int4_conv((1, 1, 7, 12), (4, 1, 3, 12), (1, 2)), False),
]


@pytest.mark.parametrize(("graph", "faults"), LOAD_CASES)
def test_unaligned_load_trigger_matches_the_firmware(graph, faults):
    assert ("T11" in find_defect_ids(graph)) == faults


@pytest.mark.parametrize(
    ("graph", "rounding", "operators", "weight_shape", "weight_bits"),
    [
        (make_dense(1, 33, 6), "double", ["fully_connected"], (6, 33), 8),
        (make_dense(1, 101, 64), "double", ["pad", "fully_connected"], (64, 102), 4),
        (make_dense(2, 101, 64), "double", ["pad", "fully_connected"], (64, 104), 4),
        (make_int4_conv((1, 4, 4, 30), (32, 3, 3, 30)), "double", ["pad", "conv_2d"], (32, 3, 3, 31), 4),
        (make_int4_conv((1, 1, 9, 6), (32, 1, 15, 6)), "double", ["pad", "conv_2d"], (32, 1, 16, 6), 4),
        (make_int4_conv((1, 3, 3, 9), (64, 3, 3, 9)), "double", ["pad", "conv_2d", "slice"], (64, 3, 3, 9), 4),
        (make_int4_conv((1, 2, 3, 8), (32, 3, 3, 8)), "single", ["pad", "conv_2d", "slice"], (32, 3, 3, 8), 4),
        (make_int4_conv((1, 1, 9, 8), (1, 1, 5, 8), depthwise=True), "double", ["depthwise_conv_2d"], (1, 1, 5, 8), 4),
        (make_int4_conv((1, 1, 9, 7), (1, 1, 5, 7), depthwise=True), "double", ["depthwise_conv_2d"], (1, 1, 5, 7), 8),
        (make_int4_conv((1, 4, 4, 8), (1, 3, 3, 8), depthwise=True), "double", ["depthwise_conv_2d"], (1, 3, 3, 8), 8),
    ],
)
def test_repair_selects_the_smallest_safe_form(graph, rounding, operators, weight_shape, weight_bits):
    original = hj.Model(graph, hj.Target(rounding))
    model, repaired, unresolved = hj.repair(original)
    assert repaired and not unresolved and not model.defects
    assert [node.op for node in model.graph.nodes] == operators
    weights = model.graph.tensors[1]
    assert (weights.shape, weights.grid.bits) == (weight_shape, weight_bits)
    if weight_bits == 4:
        assert len(model.to_bytes()) < len(original.to_bytes()) + graph.tensors[1].nbytes
    inputs = draw_random_inputs(original, 4)
    assert_same(run_tflite_micro(model, *inputs), run_tflite_micro(original, *inputs))


@pytest.mark.parametrize(
    ("width", "rounding", "expected"), [(6, "single", ["T13"]), (5, "single", []), (6, "double", [])]
)
def test_leftover_pixels_are_a_defect_only_with_single_rounding(width, rounding, expected):
    assert find_defect_ids(make_int4_conv((1, 1, width, 8), (4, 1, 1, 8)), rounding) == expected


@pytest.mark.parametrize(
    "graph", [make_int4_conv((1, 2, 3, 6), (4, 3, 3, 6)), make_int4_conv((1, 1, 11, 10), (4, 1, 5, 10))]
)
def test_repair_keeps_the_twice_rounded_pixels_of_the_release_that_has_them(graph):
    original = hj.Model(graph, hj.Target("single", runtime="tflm_2026_10"))
    model, repaired, unresolved = hj.repair(original)
    assert ([finding.defect for finding in repaired], unresolved) == (["T11"], [])
    inputs = draw_random_inputs(original, 512)
    expected = original(*inputs)
    assert (expected != hj.Model(graph, hj.Target(runtime="tflm"))(*inputs)).any()
    assert_same(model(*inputs), expected)
