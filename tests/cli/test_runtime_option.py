"""`--runtime` and `--against-target` select the runtime."""

from pathlib import Path

import numpy as np
import pytest

import heliajax as hj
from heliajax.graph import Graph, Node, Tensor
from tests.support.classifier import run_command, run_command_json


@pytest.fixture(autouse=True)
def relu6_files(tmp_path, monkeypatch):
    """Writes a RELU6 whose output has half the scale of its input, and a data set whose one value is 3.0."""
    monkeypatch.chdir(tmp_path)
    tensors = tuple(
        Tensor(name, (1, 1), np.dtype(np.int8), hj.Grid.of(scale)) for name, scale in [("x", 0.5), ("y", 0.25)]
    )
    hj.Model(Graph(tensors, (Node("relu6", (0,), (1,), {}),), (0,), (1,))).save("m.tflite")
    np.savez("d.npz", input_0=np.int8([[6]]))


@pytest.mark.parametrize(("options", "expected"), [("", 6), ("--runtime helia_aot", 12), ("--runtime TFLM", 6)])
def test_run_computes_the_integers_of_the_runtime(options, expected):
    assert run_command(*f"run m.tflite d.npz -o y.npz {options}".split()).exit_code == 0
    with np.load("y.npz") as outputs:
        assert outputs["output_0"].item() == expected


@pytest.mark.parametrize(
    ("options", "runtime", "rounding"),
    [
        ("", "helia_rt", "double"),
        ("--runtime tflm", "tflm", "single"),
        ("--runtime tflm --rounding double", "tflm", "double"),
        ("--core reference", "tflm_2026_10", "double"),
    ],
)
def test_inspect_reports_the_resolved_target(options, runtime, rounding):
    target = run_command_json(*f"inspect m.tflite {options}".split())["target"]
    assert (target["runtime"], target["rounding"]) == (runtime, rounding)


def test_against_target_takes_a_runtime_with_its_own_rounding():
    against = "--against-target helia_rt --against-target tflm --against-target tflm,double --against-target reference"
    result = run_command_json(*f"validate m.tflite d.npz --runtime helia_aot {against}".split())
    assert [comparison["name"] for comparison in result["comparisons"]] == [
        "runtime=helia_rt",
        "rounding=single, runtime=tflm",
        "runtime=tflm",
        "core=reference, runtime=tflm_2026_10",
    ]


def test_diff_takes_the_runtime_from_the_manifest():
    assert run_command("vectors", "m.tflite", "-o", "vectors", "--runtime", "helia_aot").exit_code == 0
    with np.load(Path("vectors", "samples.npz")) as samples:
        np.savez("board.npz", output_0=np.clip(2 * samples["input_0"].astype(int), 0, 24).astype(np.int8))
    arguments = "diff", "m.tflite", "board.npz", "--inputs", "vectors"
    assert run_command(*arguments).exit_code == 0
    assert "runtime is 'tflm', but" in run_command(*arguments, "--runtime", "tflm").stderr
