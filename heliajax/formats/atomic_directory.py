"""Writes a set of files and their manifest into a directory: all or none, and without losing any other file.

The files are written to a hidden staging directory and then renamed into place. An exception undoes the renames.
A killed process leaves the staging directory behind, and the next write learns from it which files it may replace.
"""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import Any

from heliajax.errors import require
from heliajax.formats.atomic_file import (
    StrPath,
    report_errors_as,
    require_distinct_outputs,
    require_writable_file,
    write_atomically,
)

MANIFEST_NAME = "manifest.json"

_MAX_MANIFEST_BYTES = 2**26
_STAGING_SUFFIX = ".part"


def compute_sha256(data: bytes) -> str:
    """Returns the SHA-256 digest of `data` in hexadecimal."""
    return hashlib.sha256(data).hexdigest()


def read_manifest(directory: StrPath) -> dict[str, Any]:
    """Returns the manifest that `write_directory` wrote to `directory`, or an empty dict if there is none."""
    with suppress(OSError, ValueError, RecursionError), Path(directory, MANIFEST_NAME).open("rb") as file:
        manifest = json.loads(file.read(_MAX_MANIFEST_BYTES))
        if isinstance(manifest, dict) and "heliajax" in manifest and isinstance(manifest.get("files"), dict):
            return manifest
    return {}


def write_directory(
    directory: StrPath,
    files: Mapping[str, bytes],
    manifest_fields: Mapping[str, Any],
    *,
    export_name: str = "export",
    manifest_directory: str = ".",
    inputs: Iterable[StrPath | None] = (),
    force: bool = False,
) -> dict[str, Any]:
    """Writes `files` and their manifest. Unmodified files of the previous manifest are replaced or removed.

    Args:
        directory: The output directory. It is created if it is missing.
        files: The contents of each file, by its POSIX path relative to `directory`.
        manifest_fields: What the manifest holds besides the heliajax version and the files' digests.
        export_name: An identifier that tells this export's staging directories from those of other exports.
        manifest_directory: The subdirectory that holds the manifest.
        inputs: The files that the caller read. They are never replaced or removed.
        force: Also replace files that were modified or that heliajax did not write.

    Returns:
        The manifest.

    Raises:
        HeliajaxError: If a file to replace is an input, is read-only, or needs `force`. Nothing is changed.
    """
    root = Path(directory).resolve()
    require(root.is_dir() or not root.exists(), f"{directory} is a file; give the name of a directory")

    digests = {name: compute_sha256(data) for name, data in files.items()}
    manifest = {"heliajax": metadata.version("heliajax"), **manifest_fields, "files": digests}
    manifest_bytes = (json.dumps(manifest, indent=2) + "\n").encode()
    manifest_name = PurePosixPath(manifest_directory, MANIFEST_NAME).as_posix()
    new_files = {**files, manifest_name: manifest_bytes}

    staging_prefix = f".heliajax-{export_name}-"
    abandoned_directories = list(root.glob(f"{staging_prefix}*{_STAGING_SUFFIX}"))
    owned_names = _find_owned_files(root, manifest_directory, abandoned_directories)
    # The manifest is removed first and installed last, so it never describes a mixture of two exports.
    changed_names = list(dict.fromkeys([manifest_name, *sorted(owned_names), *files]))

    require_distinct_outputs([Path(directory, name) for name in changed_names], inputs)
    for name in changed_names:
        _require_writable_entry(directory, name)
        if not force and name not in owned_names:
            _require_absent_or_identical(directory, name, new_files[name])

    with report_errors_as(directory), ExitStack() as cleanup:
        if not root.exists():
            root.mkdir(parents=True, exist_ok=True)
            cleanup.callback(_remove_if_empty, root)
        cleanup.callback(_remove_empty_parents, root, changed_names)
        staging_directory = Path(tempfile.mkdtemp(_STAGING_SUFFIX, staging_prefix, root))
        cleanup.callback(shutil.rmtree, staging_directory)
        _stage_files(staging_directory, new_files, manifest_bytes)
        _swap_files(root, staging_directory, changed_names, list(new_files))
    for abandoned_directory in abandoned_directories:
        shutil.rmtree(abandoned_directory, ignore_errors=True)
    return json.loads(manifest_bytes)


def _find_owned_files(root: Path, manifest_directory: str, abandoned_directories: Sequence[Path]) -> set[str]:
    """Returns the names of the unmodified files that the previous export or a killed one wrote."""
    previous_manifest = read_manifest(root / manifest_directory)
    manifests = [previous_manifest]
    for staging_directory in abandoned_directories:
        manifests.append(read_manifest(staging_directory))
        manifests.append(read_manifest(staging_directory / "old" / manifest_directory))

    owned_names = set()
    if previous_manifest:
        owned_names.add(PurePosixPath(manifest_directory, MANIFEST_NAME).as_posix())
    for manifest in manifests:
        for name, digest in manifest.get("files", {}).items():
            if digest and _hash_regular_file(root, name) == digest:
                owned_names.add(name)
    return owned_names


def _hash_regular_file(root: Path, name: str) -> str | None:
    """Returns the digest of `root / name`, or `None` unless it is a regular file inside `root`.

    `name` may come from an untrusted manifest.
    """
    with suppress(OSError, ValueError):
        path = root / name
        if path.resolve() == path and path.is_relative_to(root) and path.is_file():
            return compute_sha256(path.read_bytes())
    return None


def _require_writable_entry(directory: StrPath, name: str) -> None:
    path = Path(directory).resolve() / name
    has_linked_parent = path.parent != path.parent.resolve()
    has_file_as_parent = any(parent.is_file() for parent in path.parents)
    require(
        not (path.is_dir() or has_linked_parent or has_file_as_parent),
        f"{Path(directory, name)} cannot be written: a directory, a file or a link is in its way",
    )
    require_writable_file(Path(directory, name))


def _require_absent_or_identical(directory: StrPath, name: str, data: bytes) -> None:
    root = Path(directory).resolve()
    path = root / name
    if path.exists() or path.is_symlink():
        require(
            _hash_regular_file(root, name) == compute_sha256(data),
            f"{Path(directory, name)} was changed or was not written by heliajax; move it, or replace it with --force",
        )


def _stage_files(staging_directory: Path, files: Mapping[str, bytes], manifest_bytes: bytes) -> None:
    """Writes `files` under `new/`, and a copy of the manifest that stays behind if the process is killed."""
    staged_files = {f"new/{name}": data for name, data in files.items()}
    staged_files[MANIFEST_NAME] = manifest_bytes
    for name, data in staged_files.items():
        with write_atomically(staging_directory / name) as file:
            file.write(data)


def _swap_files(root: Path, staging_directory: Path, old_names: Sequence[str], new_names: Sequence[str]) -> None:
    """Moves the old files out of `root`, then the new files in. An exception undoes every move."""
    moves = [(root / name, staging_directory / "old" / name) for name in old_names]
    moves += [(staging_directory / "new" / name, root / name) for name in new_names]
    with ExitStack() as undo:
        for source, destination in moves:
            # Registered before the move, so that an interrupt just after it is undone too.
            undo.callback(_move_if_present, destination, source)
            _move_if_present(source, destination)
        undo.pop_all()


def _move_if_present(source: Path, destination: Path) -> None:
    if source.exists() or source.is_symlink():
        destination.parent.mkdir(parents=True, exist_ok=True)
        source.rename(destination)


def _remove_empty_parents(root: Path, names: Iterable[str]) -> None:
    subdirectories = {parent for name in names for parent in Path(name).parents[:-1]}
    for subdirectory in sorted(subdirectories, reverse=True):
        _remove_if_empty(root / subdirectory)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
