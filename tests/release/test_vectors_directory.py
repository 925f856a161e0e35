"""A directory that `heliajax vectors` 0.1.0 wrote is still read, and replaced by a new export."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.classifier import run_command
from tests.support.release_fixtures import RELEASES
from tests.support.tflite_micro import assert_same

RELEASE = RELEASES / "0.1.0"


@pytest.fixture(autouse=True)
def copy_release_files(tmp_path, monkeypatch):
    shutil.copytree(RELEASE / "vectors", tmp_path / "vectors")
    shutil.copy(RELEASE / "conv" / "model.tflite", tmp_path)
    monkeypatch.chdir(tmp_path)


def list_files(directory):
    return {path.relative_to(directory).as_posix() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("file_name", ["golden.npz", "samples.npz"])
def test_validate_compares_stored_outputs(file_name):
    assert run_command("validate", "model.tflite", f"vectors/{file_name}").exit_code == 0
    arrays = dict(np.load(f"vectors/{file_name}"))
    arrays["output_0"].flat[0] ^= 1
    np.savez("changed.npz", **arrays)
    assert run_command("validate", "model.tflite", "changed.npz").exit_code == 1


def test_diff_takes_inputs_from_stored_directory():
    outputs = np.load("vectors/samples.npz")["output_0"]
    outputs.tofile("correct.bin")
    outputs.flat[-1] ^= 1
    outputs.tofile("wrong.bin")
    assert run_command("diff", "model.tflite", "correct.bin", "--inputs", "vectors").exit_code == 0
    assert run_command("diff", "model.tflite", "wrong.bin", "--inputs", "vectors").exit_code == 1


def test_diff_matches_stored_layer_outputs():
    shutil.copy("vectors/layers.npz", "board.npz")
    assert run_command("diff", "model.tflite", "board.npz").exit_code == 0


def test_export_of_same_samples_keeps_file_names_manifest_keys_and_integers():
    result = run_command("vectors", "model.tflite", "-o", "vectors", "--data", RELEASE / "vectors" / "samples.npz")
    assert result.exit_code == 0, result.output
    assert list_files("vectors") == list_files(RELEASE / "vectors")
    manifest = json.loads(Path("vectors/manifest.json").read_text())
    stored_manifest = json.loads((RELEASE / "vectors" / "manifest.json").read_text())
    assert manifest.keys() >= stored_manifest.keys()
    for file_name in ("golden.npz", "samples.npz", "layers.npz"):
        arrays = np.load(f"vectors/{file_name}")
        for key, expected in np.load(RELEASE / "vectors" / file_name).items():
            assert_same(arrays[key], expected)


def test_export_of_another_model_removes_stale_files_and_keeps_user_files():
    Path("vectors/notes.txt").write_text("board 3")
    for output_directory in ("vectors", "fresh"):
        result = run_command("vectors", RELEASE / "lstm" / "model.tflite", "-o", output_directory, "-n", 1)
        assert result.exit_code == 0, result.output
    assert list_files("vectors") == list_files("fresh") | {"notes.txt"}
