"""The commands, run in this process."""

import subprocess
import sys

import numpy as np
import pytest

import heliajax as hj
from heliajax.runtime import loading
from tests.support.classifier import (
    build_classifier,
    build_delay_model,
    compute_scores,
    draw_samples,
    run_command,
    run_command_json,
)
from tests.support.tflite_micro import MODELS, assert_same

X, LABELS = draw_samples(200)
ACCURACY = (compute_scores(X).argmax(1) == LABELS).mean()


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    """Changes to a directory with a model and data. All tests share one `Model`, so that it compiles once."""
    monkeypatch.chdir(tmp_path)
    build_classifier().save("m.tflite")
    np.savez("d.npz", input_0=X, labels=LABELS)
    load = loading.load_with_overrides

    def load_cached(path, *arguments):
        loaded = load(path, *arguments)
        return build_classifier() if (path.name, loaded.target) == ("m.tflite", hj.Target()) else loaded

    monkeypatch.setattr(loading, "load_with_overrides", load_cached)
    return tmp_path


def test_help_imports_neither_jax_nor_numpy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "heliajax", "--help"], capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in result.stderr.splitlines()}
    assert b"validate" in result.stdout
    assert imported & {b"typer", b"jax", b"numpy"} == {b"typer"}


@pytest.mark.parametrize("rounding", ["double", "single"])
def test_run_writes_the_outputs_of_the_chosen_build(rounding):
    report = run_command_json("run", "m.tflite", "d.npz", "-o", "new/out.npz", "--rounding", rounding.upper())
    assert report["samples"] == 200
    with np.load("new/out.npz") as written:
        assert list(written) == ["output_0"]
        assert_same(written["output_0"], compute_scores(X, rounding))


def test_run_with_stream_carries_the_state():
    build_delay_model().save("delay.tflite")
    assert run_command("run", "delay.tflite", "d.npz", "-o", "out.npz", "--stream", "--limit", 9).exit_code == 0
    with np.load("out.npz") as written:
        assert_same(written["output_0"][1:], X[:8])


@pytest.mark.parametrize("arguments", ["run delay.tflite d.npz -o out.npz", "vectors delay.tflite --data d.npz -o out"])
@pytest.mark.parametrize(("flags", "state"), [([], "reset"), (["--stream"], "carried")])
def test_stateful_model_reports_whether_state_was_reset_or_carried(arguments, flags, state):
    build_delay_model().save("delay.tflite")
    assert run_command_json(*arguments.split(), *flags)["state"] == state
    assert f"State: {state}" in run_command(*arguments.split(), *flags).stdout


def test_stateless_model_reports_no_state():
    arguments = ["run", "m.tflite", "d.npz", "-o", "out.npz", "--stream"]
    assert run_command_json(*arguments)["state"] is None
    assert "State" not in run_command(*arguments).stdout


@pytest.mark.parametrize("arguments", ["run m.tflite d.npz", "repair m.tflite"])
def test_read_only_output_is_rejected(directory, arguments):
    (directory / "out").touch(0o444)
    result = run_command(*arguments.split(), "-o", "out")
    assert (result.exit_code, (directory / "out").read_bytes()) == (2, b"")
    assert "out is read-only" in result.stderr


def test_validate_prints_json_or_text_and_writes_a_report(directory):
    arguments = ["--against-target", "Rounding = single", "--report", "r.html", "--min-accuracy", "0.5"]
    report = run_command_json("validate", "m.tflite", "d.npz", *arguments)
    assert (report["samples"], report["accuracy"], report["passed"]) == (200, ACCURACY, True)
    assert (
        report["comparisons"][0]["outputs"][0]["differing_values"]
        == (compute_scores(X) != compute_scores(X, "single")).sum()
    )
    assert "m.tflite on d.npz" in (directory / "r.html").read_text("utf-8")
    text = run_command(
        "validate", "m.tflite", "d.npz", "--classes", '[red]a, "b,c",:smile:', "--against", "m.tflite"
    ).stdout
    assert all(part in text for part in (f"Accuracy: {ACCURACY:.2%}", "0 [red]a", "1 b,c", ":smile:", "changed: 0 of"))


@pytest.mark.parametrize(
    ("limit", "status"),
    [(ACCURACY, 0), (f"{ACCURACY:.1%}", 0), (" 50 % ", 0), (ACCURACY + 0.001, 1), ("90", 2), ("0,9", 2), ("nan", 2)],
)
def test_threshold_decides_the_exit_status(limit, status):
    assert run_command("validate", "m.tflite", "d.npz", "--min-accuracy", limit).exit_code == status


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("validate missing.tflite d.npz", "missing.tflite: No such file"),
        ("validate m.tflite [/x].npz", "[/x].npz: No such file"),
        ("validate d.npz m.tflite", "d.npz: this is not a .tflite file"),
        ("validate m.tflite m.tflite", "m.tflite: this is not a .npz or .npy file"),
        ("validate m.tflite d.npz --labels d.npz", "has labels of its own"),
        ("validate m.tflite d.npz --against-target m7", "must name one or more of helia_rt, helia_aot"),
        ("validate m.tflite d.npz --against-target m4,m55", "repeat the option"),
        ("validate m.tflite d.npz --report d.npz", "would overwrite the input d.npz"),
        ("validate m.tflite d.npz --processes 2", "need all of --coordinator"),
        ("run m.tflite d.npz -o ./d.npz", "would overwrite the input d.npz"),
        ("run m.tflite d.npz -o .", "is a directory"),
        ("run m.tflite . -o out.npz", "would be read as data next time"),
        ("repair m.tflite -o m.tflite", "would overwrite the input m.tflite"),
        ("run m.tflite d.npz -o d.npz/out.npz", "d.npz/out.npz cannot be written"),
        ("inspect .", "Is a directory"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(directory, arguments, message):
    before = {path: path.read_bytes() for path in directory.iterdir()}
    result = run_command(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr
    assert {path: path.read_bytes() for path in directory.iterdir()} == before


def test_inspect_shows_names_as_plain_text():
    build_classifier("[/b]\x1b[2J").save("odd.tflite")
    text = run_command("inspect", "odd.tflite", "-v").stdout
    assert all(part in text for part in (r"[/b]\x1b[2J", "1073741824", "arm_fully_connected_s8", "AddFullyConnected"))
    assert run_command_json("inspect", "odd.tflite")["layers"][0]["name"] == "[/b]\x1b[2J"


def test_repair_removes_the_defects_that_inspect_reports():
    path = MODELS / "converted" / "fc_per_channel_s16.tflite"
    defects = run_command_json("inspect", path)["defects"]
    assert "heliajax repair rewrites it" in run_command("inspect", path).stdout
    assert run_command_json("repair", path, "-o", "r.tflite") == {"output": "r.tflite", "mended": defects, "left": []}
    assert run_command_json("inspect", "r.tflite")["defects"] == []


def test_repair_lists_unresolved_defects():
    result = run_command("repair", MODELS / "converted" / "softmax_s16.tflite", "-o", "r.tflite")
    assert result.exit_code == 1
    assert "unresolved: " in result.stdout
