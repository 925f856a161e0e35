"""Batching, input checks and saving of a `Model`."""

import logging
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest

import heliajax as hj
from tests.support.graphs import REFERENCE
from tests.support.tflite_micro import MODELS, assert_same, draw_random_inputs, run_tflite_micro

PATH = MODELS / "converted" / "conv2d_strided_s8.tflite"


@pytest.fixture(scope="module")
def case():
    model = hj.load(PATH, target=REFERENCE)
    (x,) = draw_random_inputs(model, 2500)
    return model, x[:, 0], run_tflite_micro(model, x[:, 0])


@pytest.mark.parametrize("count", [0, 1, 2, 63, 64, 65, 1025, 2500])
def test_outputs_do_not_depend_on_sample_count(case, count):
    model, x, expected = case
    assert_same(model(x[:count]), expected[:count])


def test_new_sample_count_does_not_recompile(case, caplog):
    model, x, _ = case
    model(x[:2])
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        for count in (3, 100, 2499):
            model(x[:count])
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text


def test_model_runs_inside_jit_and_vmap_and_with_full_shapes(case):
    model, x, expected = case
    assert_same(jax.jit(model)(x), expected)
    assert_same(jax.vmap(model)(x[:6].reshape(2, 3, *x.shape[1:])), expected[:6].reshape(2, 3, *expected.shape[1:]))
    assert_same(model(x[:5, None]), expected[:5, None])


def test_model_can_be_pickled(case):
    model, x, expected = case
    restored = pickle.loads(pickle.dumps(model))
    assert_same(restored(x[:1]), expected[:1])
    assert restored.source_path == PATH.absolute()


@pytest.mark.parametrize(
    ("make_inputs", "message"),
    [
        (lambda x: [x.astype(np.float32)], r"is float32, but the model takes int8; pass model.inputs\[0\].quantize"),
        (lambda x: [x.astype(np.int32)], "is int32, but the model takes int8, and arrays are never cast"),
        (lambda x: [x[0]], r"has shape .*; for N samples it must be \(N, "),
        (lambda x: [x, x], "takes 1 inputs, not 2"),
    ],
)
def test_invalid_input_is_rejected(case, make_inputs, message):
    model, x, _ = case
    with pytest.raises(hj.HeliajaxError, match=message):
        model(*make_inputs(x[:4]))


def test_failed_save_keeps_old_file_and_leaves_no_temporary_file(case, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "net.tflite").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        case[0].save(tmp_path / "net.tflite")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"net.tflite": b"old"}


def test_import_and_run_leave_jax_config_unchanged():
    script = (
        "import sys, jax, numpy; from flax import nnx; before = dict(jax.config.values); import heliajax as hj; hj.nn;"
        "model = hj.load(sys.argv[1]); model(numpy.zeros(model.inputs[0].shape, 'int8'));"
        "assert before.items() <= jax.config.values.items()"
    )
    subprocess.run([sys.executable, "-W", "ignore", "-c", script, PATH], check=True)
