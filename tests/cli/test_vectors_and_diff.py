import json

import numpy as np
import pytest
from typer.testing import CliRunner

from heliajax.cli import app
from tests.support.boards import build_quarter_model


@pytest.fixture
def run_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build_quarter_model().save("m.tflite")
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


def test_single_rounding_results_fail_the_default_target_with_an_explanation(run_command):
    exported = run_command("vectors m.tflite -o out --rounding single")
    assert exported.exit_code == 0
    assert "A build with double rounding fails the self-test" in exported.stdout
    np.savez("board.npz", **np.load("out/layers.npz"))
    assert run_command("diff m.tflite board.npz --rounding single").exit_code == 0
    result = run_command("diff m.tflite board.npz")
    assert result.exit_code == 1
    assert "First difference: dense" in result.stdout
    assert "a build with single rounding gives" in result.stdout


def test_manifest_sets_the_target_and_a_conflicting_option_is_an_error(run_command):
    np.save("x.npy", np.int8([[1, -8, 20, -24]]))
    run_command("vectors m.tflite -o out --data x.npy --rounding single")
    np.int8([0, 0, 1, -1]).tofile("single.bin")
    np.int8([1, -1, 2, -2]).tofile("double.bin")
    expected_statuses = {
        "single.bin --inputs out": 0,
        "single.bin --inputs out --rounding single --core m55": 0,
        "double.bin --inputs out": 1,
        "double.bin --inputs out --rounding double": 2,
        "out": 2,
        "out/samples.npz --rounding single": 2,
    }
    statuses = {line: run_command(f"diff m.tflite {line}").exit_code for line in expected_statuses}
    assert statuses == expected_statuses


def test_labelled_raw_dump_gives_a_json_report(run_command):
    np.save("x.npy", np.int8([[16, 32, 48, 64], [0, 0, 0, 0]]))
    manifest = json.loads(run_command("vectors m.tflite -o out --data x.npy -n 1 --json").stdout)
    assert manifest["samples"] == ["data"]
    np.int8([4, 8, 12, 17]).tofile("a=b.bin")
    result = run_command("diff m.tflite dense=a=b.bin --inputs out --json")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["matches"], report["first"]) == (1, False, "dense")
    assert report["mismatches"][0]["index"] == [0, 3]
    for dump, message in {"missing.npz": "No such file", "a=b.bin": "no input_0"}.items():
        result = run_command(f"diff m.tflite {dump}")
        assert (result.exit_code, message in result.stderr) == (2, True)
