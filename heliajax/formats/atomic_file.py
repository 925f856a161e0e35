"""Writes one output file atomically, and protects inputs and read-only files from being overwritten."""

import errno
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from heliajax.errors import require

StrPath = str | os.PathLike[str]

_WRITE_PERMISSIONS = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)


def require_distinct_output(output: StrPath, inputs: Iterable[StrPath | None]) -> None:
    """Raises if `output` is one of `inputs`, or an existing file directly inside an input directory.

    Files are compared by device and inode, so symbolic and hard links are detected.

    Args:
        output: The file that is about to be written or deleted. It need not exist.
        inputs: The files and directories that the call reads. `None` stands for an input held in memory.

    Raises:
        HeliajaxError: If writing `output` would destroy an input.
    """
    require_distinct_outputs([output], inputs)


def require_distinct_outputs(outputs: Iterable[StrPath], inputs: Iterable[StrPath | None]) -> None:
    """Applies `require_distinct_output` to several outputs, examining each file once."""
    inputs_by_id = {_get_file_id(path): path for path in _expand_directories(inputs) if path.exists()}
    for output in outputs:
        # Resolve as `write_atomically` does: `missing/../x.npy` names `x.npy` although it cannot be opened.
        resolved_output = Path(output).resolve()
        if resolved_output.exists():
            input_path = inputs_by_id.get(_get_file_id(resolved_output))
            require(
                input_path is None,
                f"the output {output} would overwrite the input {input_path}; choose another output path",
            )


def require_writable_file(path: StrPath) -> None:
    """Raises if `path` is read-only, is in a read-only directory, or exists and is not a regular file."""
    resolved_path = Path(path).resolve()
    if Path(path).exists() or resolved_path.exists():
        # Renaming over a device or a pipe would remove it instead of writing to it.
        require(resolved_path.is_file(), f"{path} is a directory, device or pipe; give a file's name")
        require(_is_writable(resolved_path), f"{path} is read-only; make it writable or choose another output path")
    directory = next(parent for parent in resolved_path.parents if parent.exists())
    require(directory.is_dir(), f"{path} cannot be written: {directory} is not a directory")
    require(_is_writable(directory), f"{path} cannot be written: the directory {directory} is read-only")


@contextmanager
def report_errors_as(path: StrPath) -> Iterator[None]:
    """Re-raises an `OSError` with `path` as its file name, in place of a temporary name or of none."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


@contextmanager
def write_atomically(path: StrPath) -> Iterator[BinaryIO]:
    """Yields a temporary file that replaces `path` if the block succeeds. Creates missing directories.

    Raises:
        HeliajaxError: If `path` is read-only or is not a regular file.
        OSError: If writing fails. The error names `path`, which keeps its previous contents.
    """
    require_writable_file(path)
    destination = Path(path).resolve()
    temporary_path = destination.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with report_errors_as(path):
            destination.parent.mkdir(parents=True, exist_ok=True)
            file = temporary_path.open("xb")
        with _report_storage_errors_as(path), file:
            if destination.exists():
                temporary_path.chmod(destination.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        with report_errors_as(path):
            temporary_path.replace(destination)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


@contextmanager
def _report_storage_errors_as(path: StrPath) -> Iterator[None]:
    """Like `report_errors_as`, for a block that may also read inputs: other errors are not about `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None


def _is_writable(path: Path) -> bool:
    # A rename ignores the file's mode, and `os.access` is always true for root, so check the mode bits too.
    has_write_bit = bool(path.stat().st_mode & _WRITE_PERMISSIONS)
    return has_write_bit and os.access(path, os.W_OK)


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _expand_directories(paths: Iterable[StrPath | None]) -> Iterator[Path]:
    """Yields each path that is not `None`, and the entries of each directory among them."""
    for path in paths:
        if path is None:
            continue
        yield Path(path)
        if Path(path).is_dir():
            yield from Path(path).iterdir()
