"""Real processes on the loopback interface, each with two devices."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import heliajax as hj
from tests.support.classifier import build_classifier, compute_real_scores, compute_scores, draw_samples
from tests.support.tflite_micro import assert_same

X, LABELS = draw_samples(5001)
DATA = {"input_0": X * np.float32(0.49), "labels": LABELS, "output_0": compute_real_scores(X * 0.49)}
MAX_ERROR = 10

LIBRARY_SCRIPT = """
import sys, jax, numpy as np, heliajax as hj
process_id = int(sys.argv[-1])
jax.distributed.initialize(sys.argv[2], 2, process_id, cluster_detection_method="deactivate")
assert jax.local_device_count() == 2
model, x, labels = hj.load("m.tflite"), np.load("x.npy"), np.load("d.npz")["labels"]
print(hj.run(model, "x.npy", f"out{process_id}.npz", batch_size=700))
invalid_labels = np.where(np.arange(len(x)) == 1500, 9, labels)
for data in (x[process_id::2][:2000], (x, invalid_labels)):
    try:
        hj.validate(model, data, batch_size=1000, saturation_samples=0)
    except hj.HeliajaxError as error:
        print(error)
"""


@pytest.fixture
def run_processes(tmp_path):
    build_classifier().save(tmp_path / "m.tflite")
    np.savez(tmp_path / "d.npz", **DATA)
    np.save(tmp_path / "x.npy", X)
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    environment |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAX_COORDINATOR_BIND_ADDRESS": address}
    environment.setdefault("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "cache"))

    def run_both(*arguments):
        command = [sys.executable, *arguments, "--coordinator", address, "--processes", "2", "--process-id"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        processes = [
            subprocess.Popen([*command, process_id], cwd=tmp_path, env=environment, **pipes) for process_id in "01"
        ]
        try:
            outputs = [process.communicate(timeout=300) for process in processes]
        finally:
            for process in processes:
                process.kill()
        assert [process.returncode for process in processes] == [0, 0], outputs
        return [stdout for stdout, _ in outputs]

    return run_both


def test_two_processes_match_one_process(run_processes, tmp_path, monkeypatch):
    options = ["--json", "--batch-size", "600", "--max-error", str(MAX_ERROR)]
    outputs = run_processes("-m", "heliajax", "validate", "m.tflite", "d.npz", *options)
    monkeypatch.chdir(tmp_path)
    expected = hj.validate(build_classifier(), "d.npz", max_error=MAX_ERROR).to_dict()
    assert [json.loads(text) for text in outputs] == [expected] * 2


def test_first_process_writes_and_invalid_data_fails_both(run_processes, tmp_path):
    for text in run_processes("-c", LIBRARY_SCRIPT):
        assert "5001\n" in text
        assert "the processes were given different data" in text
        assert "the label of sample 1500 is 9" in text
    assert not (tmp_path / "out1.npz").exists()
    with np.load(tmp_path / "out0.npz") as archive:
        assert_same(archive["output_0"], compute_scores(X))
