"""The arena that heliajax computes, against TFLite Micro's own figures."""

import json
from pathlib import Path

import pytest

import heliajax as hj
from heliajax.formats.tflite.arena import estimate_arena
from heliajax.runtime.loading import read_graph
from tests.support.arenas import CORPUS, read_planned_bytes
from tests.support.classifier import run_command
from tests.support.graphs import REFERENCE
from tests.support.tflite_micro import MODELS

# For each model: the head and the tail of upstream TFLite Micro `0afb624` with CMSIS-NN on an emulated Cortex-M55.
M55_ARENAS = json.loads((Path(__file__).parents[2] / "data" / "m55_arenas.json").read_text())


def read_model(name):
    data = CORPUS[name].read_bytes()
    return data, read_graph(data)[0]


@pytest.mark.parametrize("name", CORPUS)
def test_planned_bytes_equal_the_head_of_tflite_micro(name, capfd):
    data, graph = read_model(name)
    assert estimate_arena(data, graph, REFERENCE).planned_bytes == read_planned_bytes(data, capfd)


@pytest.mark.parametrize("name", sorted(M55_ARENAS.keys() & CORPUS.keys()))
def test_total_bytes_closely_bound_the_use_on_the_m55(name):
    head, tail = M55_ARENAS[name]
    arena = estimate_arena(*read_model(name), hj.Target(runtime="tflm"))
    assert arena.planned_bytes == head
    assert head + tail <= arena.total_bytes <= head + tail + 256
    assert arena.planned_bytes + arena.persistent_bytes == arena.total_bytes <= arena.required_bytes


def test_helia_rt_keeps_a_weight_sum_for_each_output_channel_on_helium():
    data, graph = read_model("converted/conv2d_same_s8")
    channel_counts = [graph.tensors[node.outputs[0]].shape[3] for node in graph.nodes if node.op == "conv_2d"]
    helium, dsp = (estimate_arena(data, graph, hj.Target(core=core)).persistent_bytes for core in ("m55", "m4"))
    assert helium - dsp == sum(16 * -(-count // 4) for count in channel_counts) > 0


def test_model_header_defines_the_arena_size(tmp_path):
    path = MODELS / "converted" / "abs_s8.tflite"
    hj.export_vectors(path, tmp_path, name="net", samples=1)
    arena = estimate_arena(*read_model("converted/abs_s8"), hj.Target())
    header = (tmp_path / "net_model.h").read_text()
    assert f"#define NET_ARENA_USED_BYTES {arena.total_bytes}\n" in header
    assert f"#define NET_ARENA_BYTES {arena.required_bytes}\n" in header


def test_inspect_reports_the_arena_for_the_target():
    path = CORPUS["converted/depthwise_s8"]
    head, _ = M55_ARENAS["converted/depthwise_s8"]
    assert hj.inspect(path, target=hj.Target(runtime="tflm"))["arena"]["planned_bytes"] == head
    assert f"({head:,} planned" in run_command("inspect", path, "--runtime", "tflm").stdout
