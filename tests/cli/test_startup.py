"""What the command sets up before it runs: the compilation cache and the signal handlers."""

import os
import signal
import subprocess
import sys

import numpy as np
import platformdirs
import pytest

from heliajax import cli
from heliajax.cli.compilation_cache import configure_compilation_cache
from tests.support.classifier import build_classifier, compute_scores, draw_samples

pytestmark = pytest.mark.skipif(os.name != "posix", reason="tests POSIX modes and signals")


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    """Returns the default cache directory, in an environment that names no other."""
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    return tmp_path / "heliajax"


@pytest.mark.parametrize("exists", [False, True])
def test_default_cache_is_private(cache_directory, exists):
    if exists:
        cache_directory.mkdir(0o755)
    configure_compilation_cache()
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == str(cache_directory)


def test_nothing_is_cached_if_the_default_directory_cannot_be_created(cache_directory):
    cache_directory.touch()
    configure_compilation_cache()
    assert "JAX_COMPILATION_CACHE_DIR" not in os.environ


@pytest.mark.usefixtures("cache_directory")
def test_named_cache_is_created_private_and_then_keeps_its_mode(tmp_path):
    directory = tmp_path / "named"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
    configure_compilation_cache()
    assert directory.stat().st_mode & 0o777 == 0o700
    directory.chmod(0o770)
    configure_compilation_cache()
    assert directory.stat().st_mode & 0o777 == 0o770


def test_truncated_cache_entry_is_replaced_without_a_warning(tmp_path):
    x, _ = draw_samples(4)
    build_classifier().save(tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", x)
    arguments = [sys.executable, "-m", "heliajax", "run", tmp_path / "m.tflite", tmp_path / "x.npy"]
    arguments += ["-o", tmp_path / "y.npz"]
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    subprocess.run(arguments, env=environment, capture_output=True, check=True)
    entries = list((tmp_path / "cache").glob("*-cache"))
    assert entries
    for entry in entries:
        os.truncate(entry, 20)

    process = subprocess.run(arguments, env=environment, capture_output=True, check=True)
    assert b"cache entry" not in process.stderr
    assert all(entry.stat().st_size > 20 for entry in entries)
    assert np.array_equal(np.load(tmp_path / "y.npz")["output_0"], compute_scores(x))


@pytest.mark.usefixtures("cache_directory")
@pytest.mark.parametrize(
    ("signal_name", "inherited_handler", "is_interrupted"),
    [("SIGTERM", signal.SIG_DFL, True), ("SIGHUP", signal.SIG_DFL, True), ("SIGHUP", signal.SIG_IGN, False)],
)
def test_signal_interrupts_the_command_unless_under_nohup(monkeypatch, signal_name, inherited_handler, is_interrupted):
    original_handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    signal_number = getattr(signal, signal_name)
    monkeypatch.setattr(cli, "app", lambda prog_name: None)
    try:
        signal.signal(signal_number, inherited_handler)
        cli.main()
        assert signal.getsignal(signal_number) == (signal.default_int_handler if is_interrupted else signal.SIG_IGN)
    finally:
        for number, handler in original_handlers.items():
            signal.signal(number, handler)


def test_name_that_stdout_cannot_encode_is_escaped(tmp_path):
    build_classifier().save(tmp_path / "model.tflite")
    x, _ = draw_samples()
    np.savez(tmp_path / "data.npz", input_0=x, labels=compute_scores(x).argmax(1))
    command = [sys.executable, "-m", "heliajax", "validate", "model.tflite", "data.npz", "--classes", "a,b,émeu"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert r"\xe9meu" in result.stdout
