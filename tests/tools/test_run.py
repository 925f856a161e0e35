"""`hj.run`."""

import threading

import numpy as np
import pytest

import heliajax as hj
from tests.support.classifier import build_classifier, compute_scores, draw_samples
from tests.support.tflite_micro import assert_same

X, LABELS = draw_samples()


def test_outputs_follow_the_shape_of_the_inputs():
    assert_same(hj.run(build_classifier(), X, batch_size=64)["output_0"], compute_scores(X))
    assert_same(hj.run(build_classifier(), X[:, None] * 0.5)["output_0"], compute_scores(X)[:, None])
    assert_same(hj.run(build_classifier(), (X, LABELS), dequantize=True)["output_0"], compute_scores(X) * np.float32(2))


def test_tuple_of_two_batches_is_not_read_as_inputs_and_labels():
    assert_same(hj.run(build_classifier(), (X[:150], X[150:]))["output_0"], compute_scores(X))


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, OSError])
def test_interrupted_run_leaves_only_the_previous_file(tmp_path, error_type):
    def load_batches():
        yield from (X, X)
        raise error_type

    (path := tmp_path / "out.npz").write_text("old")
    with pytest.raises(error_type):
        hj.run(build_classifier(), load_batches(), path, batch_size=100)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("out.npz", "old")]


def test_exactly_one_batch_is_prefetched():
    is_requested = [threading.Event() for _ in range(5)]

    def load_batches():
        for event in is_requested:
            event.set()
            yield X

    def compute_reference(x):
        if not observations:
            observations.append((is_requested[1].wait(60), is_requested[2].is_set()))
        return x[:, :3]

    observations = []
    hj.validate(build_classifier(), load_batches(), against=compute_reference, batch_size=len(X))
    assert observations == [(True, False)]


@pytest.mark.parametrize("output", ["m.tflite", "shards/0.npz", "symlink.npz", "hardlink.npz"])
@pytest.mark.parametrize("data", ["shards", "shards/0.npz"])
@pytest.mark.parametrize("is_loaded", [False, True])
def test_run_does_not_overwrite_its_inputs(tmp_path, monkeypatch, output, data, is_loaded):
    monkeypatch.chdir(tmp_path)
    build_classifier().save("m.tflite")
    (tmp_path / "shards").mkdir()
    np.savez("shards/0.npz", input_0=X)
    (tmp_path / "symlink.npz").symlink_to("shards/0.npz")
    (tmp_path / "hardlink.npz").hardlink_to("m.tflite")
    before = (tmp_path / output).read_bytes()
    with pytest.raises(hj.HeliajaxError, match="would overwrite the input"):
        hj.run(hj.load("m.tflite") if is_loaded else "m.tflite", data, output)
    assert (tmp_path / output).read_bytes() == before


def test_nan_in_the_data_is_rejected_and_nothing_is_written(tmp_path):
    x = X.astype(np.float32)
    x[-1, 0] = np.nan
    with pytest.raises(hj.HeliajaxError, match="NaN"):
        hj.run(build_classifier(), x, tmp_path / "out.npz", batch_size=100)
    assert not any(tmp_path.iterdir())
