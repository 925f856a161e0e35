"""Atomic writes, and the protection of inputs and read-only files."""

import errno
import os
from pathlib import Path

import pytest

from heliajax import HeliajaxError
from heliajax.formats.atomic_file import require_distinct_output, write_atomically


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failed_write_leaves_only_the_previous_file(tmp_path, error_type):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    with pytest.raises(error_type), write_atomically(path) as file:
        file.write(b"new")
        file.flush()
        raise error_type
    assert {entry.name: entry.read_bytes() for entry in tmp_path.iterdir()} == {"a": b"old"}


@pytest.mark.parametrize("create", [os.mkdir, *filter(None, [getattr(os, "mkfifo", None)])])
def test_only_a_regular_file_is_replaced(tmp_path, create):
    path = tmp_path / "a"
    create(path)
    with pytest.raises(HeliajaxError, match="directory, device or pipe"), write_atomically(path):
        pass
    assert path.exists() and not path.is_file()


@pytest.mark.parametrize("name", ["a", "link", "missing/../a"])
def test_read_only_file_is_rejected(tmp_path, name):
    path = tmp_path / "a"
    path.write_bytes(b"old")
    path.chmod(0o444)
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(HeliajaxError, match=f"{name} is read-only"), write_atomically(tmp_path / name):
        pass
    assert path.read_bytes() == b"old"


def test_replaced_file_keeps_its_mode(tmp_path):
    path = tmp_path / "a"
    path.touch(0o600)
    with write_atomically(path) as file:
        file.write(b"new")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


@pytest.mark.parametrize("owner, function_name", [(Path, "open"), (os, "fsync"), (Path, "replace")])
def test_write_error_names_the_output_path(tmp_path, monkeypatch, owner, function_name):
    def fail(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device", ".0123.part")

    with monkeypatch.context() as patch:
        patch.setattr(owner, function_name, fail)
        with pytest.raises(OSError, match="No space") as caught, write_atomically(tmp_path / "a"):
            pass
    assert caught.value.filename == str(tmp_path / "a")
    assert not any(tmp_path.iterdir())


def test_read_error_during_a_write_keeps_the_input_path(tmp_path):
    with pytest.raises(FileNotFoundError, match="missing_input"), write_atomically(tmp_path / "a"):
        (tmp_path / "missing_input").read_bytes()


@pytest.mark.parametrize("input_name", ["data/x.npy", "data", "symlink", "hardlink", "directory_link"])
@pytest.mark.parametrize(
    "output_name", ["data/x.npy", "symlink", "hardlink", "directory_link/x.npy", "missing/../data/x.npy"]
)
def test_output_that_aliases_an_input_is_rejected(tmp_path, input_name, output_name):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/x.npy").touch()
    (tmp_path / "other.npy").touch()
    (tmp_path / "symlink").symlink_to("data/x.npy")
    (tmp_path / "hardlink").hardlink_to(tmp_path / "data/x.npy")
    (tmp_path / "directory_link").symlink_to("data")
    inputs = [None, tmp_path / "missing.npy", tmp_path / input_name]
    with pytest.raises(HeliajaxError, match="would overwrite the input"):
        require_distinct_output(tmp_path / output_name, inputs)
    for distinct_name in ("other.npy", "data/new.npy"):
        require_distinct_output(tmp_path / distinct_name, inputs)
