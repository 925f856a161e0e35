"""What `inspect` reports about the runtimes, and about float models."""

import json
from pathlib import Path

import numpy as np
import pytest

import heliajax as hj
from tests.support.classifier import run_command
from tests.support.defective_layers import make_conv, make_fully_connected
from tests.support.tflite_micro import MODELS

FLOAT_MODEL = Path(__file__).parents[1] / "data" / "keras_float.tflite"


def test_layers_that_another_runtime_computes_differently_are_listed():
    report = hj.inspect(hj.load(MODELS / "converted" / "relu_relu6_s8.tflite"))
    operators = {layer["name"]: layer["op"] for layer in report["layers"]}
    differing = {
        runtime: [operators[name] for name in entry["differing_layers"]]
        for runtime, entry in report["runtimes"].items()
    }
    assert differing == {"helia_rt": [], "helia_aot": ["relu6"], "tflm": []}
    assert all(entry["runs"] for entry in report["runtimes"].values())


def test_convolution_has_the_same_arithmetic_on_both_ambiq_runtimes():
    runtimes = hj.inspect(hj.Model(make_conv((1, 4, 4, 8), (4, 3, 3, 8))))["runtimes"]
    assert (runtimes["helia_aot"]["differing_layers"], runtimes["tflm"]["differing_layers"]) == ([], ["y"])


def test_model_that_the_target_refuses_is_reported(tmp_path):
    path = tmp_path / "int4.tflite"
    hj.Model(make_fully_connected((1, 33), 6, bits=4, per_channel=False)).save(path)
    report = hj.inspect(path, target=hj.Target(runtime="helia_aot"))
    runtimes = report["runtimes"]
    assert {name: entry["runs"] for name, entry in runtimes.items()} == {
        "helia_rt": True,
        "helia_aot": False,
        "tflm": True,
    }
    assert "int4" in runtimes["helia_aot"]["refusals"][0]
    assert (runtimes["helia_rt"]["defects"], runtimes["tflm"]["defects"]) == ([{"layer": "y", "defect": "T11"}], [])
    assert (report["macs"], report["layers"][0]["kernel"]) == (33 * 6, None)
    assert "refuses the model" in run_command("inspect", path).stdout


@pytest.mark.parametrize(
    ("name", "op", "expected"),
    [
        ("hard_swish_s8", "hard_swish", ["arm_hard_swish_compat_s8", "generated code", "TFLite Micro reference"]),
        ("relu_relu6_s8", "relu6", ["arm_clamp_s8", "arm_relu_generic_s8", "TFLite Micro reference"]),
        ("float_io_s8", "quantize", ["arm_quantize_f32_s8", "arm_quantize_f32_s8", "TFLite Micro reference"]),
        ("sum_s16", "sum", ["arm_mean_s16", "arm_mean_s16", "TFLite Micro reference"]),
    ],
)
def test_kernel_is_that_of_the_targets_runtime(name, op, expected):
    for runtime, kernel in zip(("helia_rt", "helia_aot", "tflm"), expected, strict=True):
        layers = hj.inspect(MODELS / "converted" / f"{name}.tflite", target=hj.Target(runtime=runtime))["layers"]
        assert {layer["kernel"] for layer in layers if layer["op"] == op} == {kernel}


def test_float_model_reports_shapes_macs_and_sizes():
    report = json.loads(json.dumps(hj.inspect(FLOAT_MODEL)))
    assert (report["is_float"], report["runtimes"], report["flash_bytes"]) == (True, {}, FLOAT_MODEL.stat().st_size)
    weighted = [layer for layer in report["layers"] if layer["op"] in ("conv_2d", "fully_connected")]
    assert weighted
    for layer in weighted:
        _, weights, bias = layer["inputs"]
        assert layer["macs"] == np.prod(layer["outputs"][0]["shape"]) * np.prod(weights["shape"][1:])
        assert layer["weight_bytes"] == 4 * (np.prod(weights["shape"]) + (bias["shape"][0] if bias else 0))
        assert (layer["kernel"], layer["multipliers"]) == (None, [])
    result = run_command("inspect", FLOAT_MODEL, "--verbose")
    assert result.exit_code == 0
    assert f"MACs: {report['macs']:,}" in result.stdout
    assert "Known device defects" not in result.stdout
