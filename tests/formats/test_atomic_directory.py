"""Writing a directory of files: all or none, and without losing other files."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from heliajax import HeliajaxError
from heliajax.formats.atomic_directory import compute_sha256, read_manifest, write_directory

FIRST = {"a.h": b"1", "old/b.h": b"2", "kept/c.h": b"3"}
SECOND = {"a.h": b"4", "kept/c.h": b"5", "new/deep/d.h": b"6"}


def read_tree(directory):
    """Returns the contents of each file, and `True` for each subdirectory, by relative path."""
    return {path.relative_to(directory).as_posix(): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}


def call_before_each_rename(monkeypatch, callback):
    def wrap(rename):
        def wrapper(*arguments):
            callback()
            return rename(*arguments)

        return wrapper

    for method_name in ("rename", "replace"):
        monkeypatch.setattr(Path, method_name, wrap(getattr(Path, method_name)))


def test_second_write_replaces_its_own_files_and_keeps_all_others(tmp_path):
    write_directory(tmp_path, FIRST | {"edited.h": b"0"}, {})
    for name in ("notes.txt", "kept/mine.c", "edited.h"):
        (tmp_path / name).write_bytes(b"mine")
    manifest = write_directory(tmp_path, SECOND, {"seed": 3})
    actual = read_tree(tmp_path)
    assert json.loads(actual.pop("manifest.json")) == manifest
    assert manifest["files"]["a.h"] == "4b227777d4dd1fc61c6f884f48641d02b4d121d3fd328cb08b5531fcacdabf8a"
    user_files = dict.fromkeys(["notes.txt", "kept/mine.c", "edited.h"], b"mine")
    assert actual == SECOND | user_files | dict.fromkeys(["kept", "new", "new/deep"], True)


@pytest.mark.parametrize("name", ["a.h", "manifest.json"])
def test_conflicting_user_file_needs_force(tmp_path, name):
    (tmp_path / name).write_bytes(b"{}")
    with pytest.raises(HeliajaxError, match=f"{name} was changed or was not written by heliajax"):
        write_directory(tmp_path, FIRST, {})
    assert read_tree(tmp_path) == {name: b"{}"}
    write_directory(tmp_path, FIRST, {}, force=True)
    assert (tmp_path / "a.h").read_bytes() == b"1"


def test_conflicting_directory_or_file_is_never_removed(tmp_path):
    (tmp_path / "old").write_bytes(b"mine")
    for directory, message in [(tmp_path, "in its way"), (tmp_path / "old", "is a file")]:
        with pytest.raises(HeliajaxError, match=message):
            write_directory(directory, FIRST, {}, force=True)
    assert read_tree(tmp_path) == {"old": b"mine"}


def test_manifest_cannot_remove_files_outside_its_directory(tmp_path):
    (outside := tmp_path / "outside").write_bytes(b"mine")
    (directory := tmp_path / "out").mkdir()
    (directory / "link").symlink_to(tmp_path)
    files = dict.fromkeys(["../outside", str(outside), "link/outside", "\0"], compute_sha256(b"mine"))
    (directory / "manifest.json").write_text(json.dumps({"heliajax": "0", "files": files}))
    write_directory(directory, FIRST, {})
    assert outside.read_bytes() == b"mine"


@pytest.mark.parametrize("exists", [False, True])
def test_interrupt_at_any_step_leaves_the_directory_unchanged(tmp_path, monkeypatch, exists):
    if exists:
        write_directory(tmp_path / "out", FIRST, {})
    before = read_tree(tmp_path)
    remaining_renames = 0

    def interrupt_once():
        nonlocal remaining_renames
        remaining_renames -= 1
        if remaining_renames == -1:
            raise KeyboardInterrupt

    call_before_each_rename(monkeypatch, interrupt_once)
    for rename_count in range(100):
        remaining_renames = rename_count
        try:
            write_directory(tmp_path / "out", SECOND, {})
            break
        except KeyboardInterrupt:
            assert read_tree(tmp_path) == before
    assert 4 < rename_count < 99


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("manifest_directory", [".", "nested"])
def test_write_killed_at_any_step_can_be_rerun_with_other_contents(tmp_path, monkeypatch, exists, manifest_directory):
    directory = tmp_path / "out"
    if exists:
        write_directory(directory, FIRST, {}, manifest_directory=manifest_directory)
    # A copy taken before a rename is what SIGKILL would leave at that moment.
    snapshots = []
    with monkeypatch.context() as patch:
        call_before_each_rename(
            patch, lambda: snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
        )
        write_directory(directory, SECOND, {}, manifest_directory=manifest_directory)
    assert len(snapshots) > 4
    third = {"a.h": b"7", "kept/c.h": b"8"}
    for snapshot in snapshots:
        for name, digest in read_manifest(snapshot / manifest_directory).get("files", {}).items():
            assert compute_sha256((snapshot / name).read_bytes()) == digest
        write_directory(snapshot, third, {}, manifest_directory=manifest_directory)
        files = {name: data for name, data in read_tree(snapshot).items() if data is not True}
        assert files.pop(Path(manifest_directory, "manifest.json").as_posix())
        assert files == third


@pytest.mark.parametrize("name", ["a.h", "old/b.h", "manifest.json"])
def test_input_is_neither_replaced_nor_removed_as_stale(tmp_path, name):
    write_directory(tmp_path, FIRST, {})
    before = read_tree(tmp_path)
    with pytest.raises(HeliajaxError, match="would overwrite the input"):
        write_directory(tmp_path, SECOND, {}, inputs=[tmp_path / name], force=True)
    assert read_tree(tmp_path) == before


@pytest.mark.parametrize("name", ["a.h", "old/b.h", "manifest.json", "kept", "."])
def test_read_only_file_or_directory_is_rejected_even_with_force(tmp_path, name):
    write_directory(tmp_path, FIRST, {})
    before = read_tree(tmp_path)
    (tmp_path / name).chmod(0o555)
    with pytest.raises(HeliajaxError, match="is read-only"):
        write_directory(tmp_path, SECOND, {}, force=True)
    assert read_tree(tmp_path) == before


def test_write_error_names_the_output_directory(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space") as caught:
        write_directory(tmp_path / "out", FIRST, {})
    assert caught.value.filename == str(tmp_path / "out")
    assert read_tree(tmp_path) == {}
