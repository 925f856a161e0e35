"""Tests the triggers against the reference vectors, which mark the cases that the C library computes wrongly."""

import numpy as np
import pytest

from heliajax import Grid, Target
from heliajax.device.defects import DEFECTS, find_defects
from heliajax.graph import Tensor
from heliajax.quant import unpack_int4
from tests.support import vectors
from tests.support.defective_layers import (
    EXAMPLES,
    make_activation_tensor,
    make_constant_tensor,
    make_conv,
    make_div,
    make_fully_connected,
    make_single_node_graph,
    make_softmax,
    make_svdf,
    make_transpose_conv,
)

CORES = ("m55", "m4", "portable")
OPERATOR_BY_KERNEL_PREFIX = {
    "arm_convolve": "conv_2d",
    "arm_depthwise": "depthwise_conv_2d",
    "arm_transpose_conv": "transpose_conv",
    "arm_fully_connected": "fully_connected",
    "arm_elementwise_mul": "mul",
    "arm_maximum": "maximum",
    "arm_minimum": "minimum",
    "arm_softmax": "softmax",
}
VECTOR_PATHS = [
    path
    for directory in (".", "defects")
    for key in OPERATOR_BY_KERNEL_PREFIX
    for path in sorted((vectors.DIRECTORY / directory).glob(key + "*"))
]


def find_defect_ids(graph, core="m55", rounding="double", runtime="tflm_2026_10"):
    return {finding.defect for finding in find_defects(graph, Target(rounding, core, runtime=runtime))}


def make_case_graph(op, case):
    """Returns a one-node graph with the case's shapes, weights and shifts."""

    def make_tensor(name, key, offset="", scale=1.0):
        x = case[key]
        grid = Grid.of(scale, -case.get(offset, 0), 8 * x.itemsize, signed=x.dtype.kind == "i")
        return make_activation_tensor(name, x.shape, grid)

    y = make_tensor("y", "expected_exact" if "expected_exact" in case else "expected")
    if op == "softmax":
        return make_single_node_graph(op, [make_tensor("x", "input")], y)
    multiplier = np.asarray(0.75 * 2.0 ** case.get("shift", 0))
    if "input_1" in case:
        return make_single_node_graph(
            op,
            [make_tensor("a", "input_1", "input_1_offset", multiplier), make_tensor("b", "input_2", "input_2_offset")],
            y,
        )
    x, packed = make_tensor("x", "input", "input_offset"), "filter_shape" in case
    weights = np.asarray(unpack_int4(case["filter"], tuple(case["filter_shape"]))) if packed else case["filter"]
    axis = 3 * (op == "depthwise_conv_2d") if multiplier.ndim else None
    filter = make_constant_tensor(
        "filter", weights, Grid.of(multiplier, -case.get("filter_offset", 0), 4 if packed else 8, axis)
    )
    # The C call takes the width of a 16x8 bias as an argument, even where there is none.
    bias_dtype = np.dtype(np.int32 if x.dtype == np.int8 or case.get("is_int32_bias") else np.int64)
    data = case.get("bias", np.zeros(y.shape[-1], bias_dtype) if x.dtype == np.int16 else None)
    bias = None if data is None else Tensor("bias", data.shape, bias_dtype, data=data)
    geometry = {key: tuple(case[key].tolist()) for key in ("stride", "padding", "dilation") if key in case}
    return make_single_node_graph(op, [x, filter, bias], y, activation=None, **geometry)


def is_library_wrong(case, core):
    """Returns whether the C library failed on `core`, or differed from the exact result."""
    suffix = "" if core == "portable" else "_" + core
    keys = [key for key in ("expected", "expected_single") if key + "_exact" in case]
    return "undefined" + suffix in case or any(
        (case.get(k + suffix, case[k]) != case[k + "_exact"]).any() for k in keys
    )


@pytest.mark.parametrize("path", VECTOR_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_triggers_agree_with_the_vectors(path):
    op = next(op for key, op in OPERATOR_BY_KERNEL_PREFIX.items() if path.name.startswith(key))
    # A case that triggers one of these can still be correct: the defect needs other data or an older library,
    # corrupts only the memory after the output, or (P1) does not affect a few shapes.
    undetectable_ids = {defect.id for defect in DEFECTS if defect.data_dependent} | {"P1", "P10", "P11", "P12"}
    # The vectors come from QEMU, which does not check alignment (T11), and from Clang (T12).
    undetectable_ids |= {"T11", "T12"}
    for name, case in vectors.read_cases(path).items():
        for core in CORES:
            defect_ids = find_defect_ids(make_case_graph(op, case), core, "single")
            if is_library_wrong(case, core):
                assert str(case["issue"]) in defect_ids, (name, core)
            else:
                assert not defect_ids - undetectable_ids, (name, core)


@pytest.mark.parametrize("defect", DEFECTS, ids=lambda defect: defect.id)
def test_each_defect_is_found_only_on_its_cores(defect):
    for graph in EXAMPLES[defect.id]:
        cores = {core for core in (*CORES, "reference") if defect.id in find_defect_ids(graph, core, "single", "tflm")}
        assert cores == set(defect.cores)


@pytest.mark.parametrize(
    "graph",
    [
        make_conv((1, 1, 16, 8), (4, 1, 3, 8), (1, 2)),
        make_conv((1, 1, 16, 8), (4, 1, 9, 8)),
        make_conv((1, 16, 1, 8), (4, 5, 1, 8), (2, 1)),
        make_conv((1, 7, 7, 64), (9, 3, 3, 64), bits=16),
        make_conv((1, 4, 4, 8), (4, 3, 3, 4)),
        make_conv((1, 4, 4, 8), (1, 3, 3, 8), dilation=(2, 2), depthwise=True, bits=4, bias=False),
        make_transpose_conv((1, 3, 3, 2), (3, 3, 3, 2), (2, 2), "SAME", (6, 6)),
        make_transpose_conv((1, 3, 3, 32), (3, 4, 4, 32), (2, 2), "SAME", (6, 6)),
        make_fully_connected((1, 4096), 4, bits=16, per_channel=False),
        make_fully_connected((1, 3, 8), 4),
        make_softmax((1, 8), 16),
        make_softmax((1, 511), 8),
        make_svdf(1.0, 0),
        make_div(63, 0.1),
    ],
)
def test_layers_that_the_device_computes_correctly_have_no_finding(graph):
    assert not [finding for core in CORES for finding in find_defect_ids(graph, core, "single")]


@pytest.mark.parametrize(("factor", "expected"), [(1, set()), (-32768, {"T5"})])
def test_constant_factor_of_a_product_counts_with_its_own_values(factor, expected):
    qparams = Grid.of(1.0, 0, 16)
    operands = [make_activation_tensor("x", (1, 4), qparams), make_constant_tensor("c", np.array([factor]), qparams)]
    graph = make_single_node_graph("mul", operands, make_activation_tensor("y", (1, 4), qparams), activation=None)
    assert find_defect_ids(graph, rounding="single") == expected
