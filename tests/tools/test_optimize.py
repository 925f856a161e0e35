"""An optimized model gives the original's integers on TFLite Micro, in no more memory."""

from collections import Counter

import numpy as np
import pytest

import heliajax as hj
from heliajax.device.defects import find_defects
from heliajax.formats.tflite.arena import estimate_arena
from heliajax.formats.tflite.memory_plan import MEMORY_PLAN_KEY
from heliajax.graph.passes.scheduling import order_for_peak_memory
from heliajax.runtime.loading import read_graph
from tests.support.arenas import (
    CORPUS,
    build_branching_graph,
    build_with_leaf_outputs,
    read_planned_bytes,
    stream_file,
)
from tests.support.classifier import run_command, run_command_json
from tests.support.graphs import Builder
from tests.support.tflite_micro import assert_same, create_interpreter, draw_random_inputs

GRID = hj.Grid.of(0.1, 3)
DEVICE_BUILDS = [hj.Target(core=core, runtime=name) for core in ("m55", "m4") for name in ("helia_rt", "tflm")]


def list_ops(model):
    return [node.op for node in model.graph.nodes]


def count_defects(model):
    return Counter((build, finding.defect) for build in DEVICE_BUILDS for finding in find_defects(model.graph, build))


def optimize_and_compare(model, samples, data=None):
    """Returns the result of `optimize`, after asserting that it has the same interface, integers and defects."""
    result = hj.optimize(model)
    optimized = result.model
    expected = stream_file(data or model.to_bytes(), samples, len(model.outputs))
    assert_same(stream_file(optimized.to_bytes(), samples, len(model.outputs)), expected)
    assert [x.name for x in optimized.inputs + optimized.outputs] == [x.name for x in model.inputs + model.outputs]
    assert count_defects(optimized) <= count_defects(model)
    assert result.after.arena_bytes <= result.before.arena_bytes
    return result


def optimize_builder(builder):
    return optimize_and_compare(hj.Model(build_with_leaf_outputs(builder)), builder.samples)


@pytest.mark.parametrize("name", CORPUS)
def test_corpus_model_keeps_its_integers(name, capfd):
    data = CORPUS[name].read_bytes()
    model = hj.Model(read_graph(data)[0])
    samples = [np.abs(x) % 2 if x.dtype == np.int32 else x for x in draw_random_inputs(model, 5)]
    optimized = optimize_and_compare(model, samples, data).model.to_bytes()
    planned_bytes = read_planned_bytes(optimized, capfd)
    assert planned_bytes <= read_planned_bytes(data, capfd)
    reloaded = hj.Model(read_graph(optimized)[0])
    assert estimate_arena(optimized, reloaded.graph, hj.Target(core="reference")).planned_bytes == planned_bytes
    assert reloaded.to_bytes() == optimized


@pytest.mark.parametrize("seed", range(25))
def test_random_graph_keeps_its_integers(seed):
    optimize_builder(build_branching_graph(seed))


def test_reshapes_around_an_activation_cancel():
    builder = Builder()
    x = builder.add_call("squeeze", builder.add_input((1, 1, 6, 4), GRID), axis=(1,))
    x = builder.add_call("relu", x, out=GRID)
    builder.add_call("tanh", builder.add_call("expand_dims", x, axis=1))
    model = optimize_builder(builder).model
    assert list_ops(model) == ["relu", "tanh"]
    assert x.name in model.graph.names


@pytest.mark.parametrize(("stride", "expected_ops"), [(1, ["tanh"]), (-1, ["strided_slice", "tanh"])])
def test_slice_of_a_whole_tensor_is_removed_unless_it_reverses(stride, expected_ops):
    builder = Builder()
    bounds = {"begin": (0, 0), "end": (0, 0), "strides": (1, stride), "begin_mask": 3, "end_mask": 3}
    builder.add_call("tanh", builder.add_call("strided_slice", builder.add_input((2, 8), GRID), **bounds))
    assert list_ops(optimize_builder(builder).model) == expected_ops


def test_reshape_that_changes_the_scale_keeps_its_effect():
    builder = Builder()
    rescaled = builder.add_tensor((1, 6, 4), hj.Grid.of(0.02, -9))
    builder.add_node("reshape", [builder.add_input((1, 1, 6, 4), GRID)], [rescaled], shape=rescaled.shape)
    builder.add_call("expand_dims", builder.add_call("tanh", rescaled), axis=1)
    optimize_builder(builder)


def test_channels_first_mean_loses_its_transpose():
    builder = Builder()
    x = builder.add_call("transpose", builder.add_input((1, 5, 6, 4), GRID), permutation=(0, 3, 1, 2))
    builder.add_call("mean", x, axis=(2, 3), out=GRID)
    assert list_ops(optimize_builder(builder).model) == ["mean"]


def test_constant_is_transposed_ahead_of_time_and_a_repeated_node_runs_once():
    builder = Builder()
    x = builder.add_input((3, 4), GRID)
    constant = builder.add_call("transpose", builder.add_constant((4, 3), GRID), permutation=(1, 0))
    sums = [builder.add_call("add", x, constant, out=GRID) for _ in range(2)]
    builder.add_call("mul", *sums, out=GRID)
    assert list_ops(optimize_builder(builder).model) == ["add", "mul"]


def test_large_broadcast_of_a_constant_is_not_folded():
    builder = Builder()
    constant = builder.add_call("broadcast_to", builder.add_constant((1, 8), GRID), shape=(64, 8))
    builder.add_call("concatenate", builder.add_input((64, 8), GRID), constant, axis=1)
    assert list_ops(optimize_builder(builder).model) == ["broadcast_to", "concatenate"]


@pytest.mark.parametrize(
    ("rows", "expected_ops"), [((1, 1), ["conv_2d"]), ((2, 0), ["pad", "conv_2d"]), ((2, 2), ["pad", "conv_2d"])]
)
def test_pad_is_folded_only_if_it_equals_same_padding(rows, expected_ops):
    builder = Builder()
    x = builder.add_call("pad", builder.add_input((1, 6, 6, 4), GRID), margins=((0, 0), rows, (1, 1), (0, 0)))
    weights = builder.add_constant((4, 3, 3, 4), hj.Grid.of(0.001), -127)
    bias = builder.add_constant((4,), hj.Grid.of(0.0001, 0, 32), -99, 99)
    builder.add_call("conv_2d", x, weights, bias, out=GRID, stride=(1, 1), dilation=(1, 1), padding="VALID")
    assert list_ops(optimize_builder(builder).model) == expected_ops


def test_branches_are_ordered_so_that_one_large_tensor_is_live():
    builder = Builder()
    x = builder.add_input((1, 16), GRID)
    branches = [builder.add_call("broadcast_to", x, shape=(rows, 16)) for rows in (62, 63, 64)]
    builder.add_call("concatenate", *(builder.add_call("reduce_max", y, axis=(0,)) for y in branches), axis=0)
    result = optimize_builder(builder)
    assert result.before.planned_bytes > 3 * 62 * 16
    assert result.after.planned_bytes < 70 * 16


def test_accesses_to_a_variable_keep_their_order():
    builder = Builder()
    x = builder.add_input((1, 64), GRID)
    variable = builder.add_tensor((1, 64), GRID, variable=True)
    previous = builder.add_call("read_variable", variable)
    builder.add_call("assign_variable", variable, x)
    builder.add_call("reduce_max", previous, axis=(1,))
    ops = [node.op for node in order_for_peak_memory(build_with_leaf_outputs(builder)).nodes]
    assert ops.index("read_variable") < ops.index("assign_variable")
    optimize_builder(builder)


def build_residual_model():
    builder = Builder()
    x = builder.add_input((1, 256), GRID)
    builder.add_call("tanh", builder.add_call("add", builder.add_call("relu", x, out=GRID), x, out=GRID))
    return hj.Model(build_with_leaf_outputs(builder)), builder.samples


def test_elementwise_operators_run_in_place(capfd):
    model, samples = build_residual_model()
    result = optimize_and_compare(model, samples)
    assert read_planned_bytes(model.to_bytes(), capfd) == result.before.planned_bytes == 3 * 256
    assert read_planned_bytes(result.model.to_bytes(), capfd) == result.after.planned_bytes == 2 * 256


def test_model_without_a_memory_plan_can_preserve_all_tensors():
    planned = hj.optimize(build_residual_model()[0]).model
    assert MEMORY_PLAN_KEY in dict(planned.graph.metadata)
    unplanned = hj.optimize(planned, memory_plan=False).model
    assert MEMORY_PLAN_KEY not in dict(unplanned.graph.metadata)
    create_interpreter(unplanned.to_bytes(), keep_tensors=True).invoke()


def test_command_writes_the_file_and_prints_before_and_after(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_residual_model()[0].save("m.tflite")
    report = run_command_json("optimize", "m.tflite", "-o", "small.tflite")
    assert (report["before"]["planned_bytes"], report["after"]["planned_bytes"]) == (768, 512)
    assert report["after"]["flash_bytes"] == (tmp_path / "small.tflite").stat().st_size
    assert "-33.3%" in run_command("optimize", "m.tflite", "-o", "small.tflite").stdout
    assert run_command("optimize", "m.tflite", "-o", "m.tflite").exit_code == 2


def test_repair_makes_a_new_memory_plan():
    builder = Builder()
    x = builder.add_input((1, 8, 8, 8), hj.Grid.of(0.01, 0, 16))
    weights = builder.add_constant((8, 1, 1, 4), hj.Grid.of(0.001), -127)
    bias = builder.add_constant((8,), hj.Grid.of(0.00001, 0, 64), -99, 99)
    y = builder.add_call("conv_2d", x, weights, bias, out=x.grid, stride=(1, 1), dilation=(1, 1), padding="VALID")
    y = builder.add_call("concatenate", y, y, y, y, axis=1)
    builder.add_call("add", builder.add_call("relu", y, out=x.grid), y, out=x.grid)
    optimized = optimize_builder(builder).model
    repaired, repaired_defects, _ = hj.repair(optimized)
    assert [finding.defect for finding in repaired_defects] == ["R3"]
    for model in (optimized, repaired):
        assert MEMORY_PLAN_KEY.encode() in model.to_bytes()
    assert_same(
        stream_file(repaired.to_bytes(), builder.samples, 1), stream_file(optimized.to_bytes(), builder.samples, 1)
    )


@pytest.mark.parametrize("name", ["converted/tcn_s8", "converted/unet1d_s8"])
def test_round_trip_through_from_model_does_not_grow_the_file(name):
    module = hj.nn.from_model(CORPUS[name])
    module.eval()
    assert len(hj.convert(module).to_bytes()) <= CORPUS[name].stat().st_size
