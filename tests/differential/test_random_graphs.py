"""Compares every operator with TFLite Micro, alone and in random graphs, and checks the types that it rejects."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest

from heliajax import Target, ops
from heliajax.errors import HeliajaxError
from heliajax.formats.tflite.operator_bindings import BINDINGS
from heliajax.ops import OPERATORS
from heliajax.quant.runtimes import RUNTIMES
from heliajax.runtime.loading import load
from heliajax.runtime.model import Model
from tests.support.differential import OPERATOR_NAMES, add_recipe_input, assert_matches_oracle, build_random_graph
from tests.support.graphs import REFERENCE, Builder
from tests.support.oracles import Oracle, OracleError
from tests.support.recipes import RECIPES
from tests.support.tflite_micro import assert_same


@pytest.fixture(scope="module")
def oracle():
    pytest.importorskip("tflite_micro")
    oracle = Oracle()
    yield oracle
    oracle.close()


def build_single_operator(op, dtype):
    builder = Builder(OPERATOR_NAMES.index(op))
    x = add_recipe_input(builder, op, dtype)
    RECIPES[op](builder, x)
    return builder


def test_every_operator_has_recipe_and_binding():
    operators = {name for name in OPERATORS if hasattr(ops, name)}
    assert operators == set(RECIPES) == {binding.op for binding in BINDINGS}


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op in OPERATOR_NAMES for dtype in OPERATORS[op].dtypes])
def test_operator_matches_oracle_in_each_dtype(op, dtype, oracle):
    assert_matches_oracle(build_single_operator(op, dtype), oracle)


TRACED_OPS = ["abs", "cumsum", "elu", "hard_swish", "leaky_relu", "less", "mean", "pad", "prelu", "relu", "relu6"]
TRACED_OPS += ["l2_normalization", "requantize", "resize_bilinear", "rsqrt", "scatter_nd", "sqrt", "sum"]


@pytest.mark.parametrize("target", [REFERENCE, Target("single", "m55", "float32"), Target(runtime="helia_aot")])
@pytest.mark.parametrize("op", TRACED_OPS)
def test_traced_scales_match_concrete_scales(op, target):
    builder = build_single_operator(op, "int16" if "int16" in OPERATORS[op].dtypes else "int8")
    graph = builder.build_graph()
    (node,) = graph.nodes
    sample = [x[0] for x in builder.samples]
    inputs = dict(zip(graph.inputs, sample, strict=True))
    operands = []
    for index in node.inputs:
        tensor = graph.tensors[index]
        operands.append(tensor.holding(inputs.get(index, tensor.data), target))
    out = graph.tensors[node.outputs[0]].grid
    call = jax.jit(functools.partial(getattr(ops, op), **node.attributes))
    traced = call(*operands, out=out) if out else call(*operands)
    _, expected = Model(graph, target).step((), sample)
    assert_same(getattr(traced, "codes", traced), expected[0])


@pytest.mark.parametrize("seed", range(0, 210, 3))
def test_random_graph_matches_oracle(seed, oracle):
    assert_matches_oracle(build_random_graph(seed), oracle)


# TFLite Micro runs an int16 GREATER, but with multipliers that it never sets.
INT8_ONLY = [
    op for op in OPERATOR_NAMES if {"int8", "int16"} & set(OPERATORS[op].dtypes) == {"int8"} and op != "greater"
]


def convert_width(tensor, old_dtype, new_dtype):
    """Returns a tensor of `old_dtype` as one of `new_dtype` with zero point 0, and any other tensor unchanged."""
    if tensor.dtype != old_dtype:
        return tensor
    grid = replace(tensor.grid, bits=np.iinfo(new_dtype).bits, zero_point=np.zeros_like(tensor.zero_point))
    data = None if tensor.data is None else tensor.data.astype(new_dtype)
    return replace(tensor, dtype=grid.dtype, grid=grid, data=data)


def build_int16_file(op):
    """Returns the file of the int8 recipe of `op` with int16 in place of int8, its samples and its output count."""
    builder = build_single_operator(op, "int8")
    graph = builder.build_graph()
    int16_graph = replace(graph, tensors=tuple(convert_width(x, np.int8, np.int16) for x in graph.tensors))
    samples = [x.astype(np.int16) if x.dtype == np.int8 else x for x in builder.samples]
    return Model(int16_graph).to_bytes(), samples, len(graph.outputs)


@pytest.mark.parametrize("op", INT8_ONLY)
def test_micro_and_load_both_reject_int16(op, oracle):
    data, samples, output_count = build_int16_file(op)
    with pytest.raises(HeliajaxError, match=f"{op}: .*int16"):
        load(data, target=REFERENCE)
    with pytest.raises(OracleError):
        oracle.stream(data, samples, output_count)


ADDED_INT16_MOVEMENTS = [
    (runtime, op)
    for runtime in ("helia_rt", "helia_aot")
    for op in sorted(RUNTIMES[runtime].operators.added_int16)
    if OPERATORS[op].category == "data_movement"
]


@pytest.mark.parametrize(("runtime", "op"), ADDED_INT16_MOVEMENTS)
def test_added_int16_movement_matches_int8_oracle(runtime, op, oracle):
    data, samples, output_count = build_int16_file(op)
    model = load(data, target=Target(runtime=runtime))
    int8_samples = [x.astype(np.int8) if x.dtype == np.int16 else x for x in samples]
    tensors = [convert_width(tensor, np.int16, np.int8) for tensor in model.graph.tensors]
    int8_data = Model(replace(model.graph, tensors=tuple(tensors))).to_bytes()
    (expected,) = oracle.stream(int8_data, int8_samples, output_count, not OPERATORS[op].litert_dtypes)
    actual = model(*samples)
    assert actual.dtype == np.int16
    np.testing.assert_array_equal(actual.astype(np.int8), expected.reshape(actual.shape))
