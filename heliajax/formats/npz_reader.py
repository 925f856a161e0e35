"""Reads untrusted `.npy` and `.npz` files, whole or a few rows at a time.

Nothing is unpickled, and nothing is allocated for a header that claims more data than the file can hold.
"""

import math
import os
import shutil
import struct
import tempfile
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.atomic_file import StrPath

MAX_WHOLE_BYTES = 2**31
"""The most bytes that `read_arrays` holds in memory. Files that are read by rows have no limit."""

MAX_ARRAYS = 2**16

_MAX_HEADER_BYTES = 2**16
# The most bytes that one stored byte can expand to, by compression method.
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {(1, 0): np.lib.format.read_array_header_1_0, (2, 0): np.lib.format.read_array_header_2_0}
_ARCHIVE_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError)
_HEADER_ERRORS = (ValueError, TypeError, IndexError, SyntaxError, SystemError, tokenize.TokenError)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Turns the errors that `zipfile` and NumPy raise for a damaged file into `HeliajaxError`."""
    try:
        yield
    except HeliajaxError:
        raise
    except (*_ARCHIVE_ERRORS, *_HEADER_ERRORS) as error:
        raise HeliajaxError(f"the file is truncated or damaged ({str(error)[:120]})") from None


@dataclass(frozen=True)
class UnreadableArray:
    """An array that cannot be read, which is an error only if the array is needed."""

    reason: str


@dataclass(frozen=True)
class StoredArray:
    """An array in a file, of which only the header has been read.

    Attributes:
        path: The file.
        member: The array's name in a `.npz` archive, or `None` for a `.npy` file.
        shape: The array's shape.
        stored_dtype: The dtype in the file's byte order.
        fortran_order: Whether the first axis varies fastest.
        data_offset: The length of the header in bytes.
    """

    path: Path
    member: str | None
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    fortran_order: bool
    data_offset: int

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the arrays that are read, in native byte order."""
        return self.stored_dtype.newbyteorder("=")

    @property
    def nbytes(self) -> int:
        """The array's size in memory."""
        return math.prod(self.shape) * self.dtype.itemsize

    @contextmanager
    def open_rows(self) -> Iterator[Callable[[int, int], np.ndarray]]:
        """Yields a function that reads the rows from `start` to `stop`. Request rows in increasing order."""
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            with prefix_errors(self.path), _translate_errors():
                if self.member is not None:
                    # Each reader opens the archive itself: before Python 3.12.9, a seek in one member moves the others.
                    archive = stack.enter_context(zipfile.ZipFile(file))
                    file = stack.enter_context(archive.open(self.member))
                if self.fortran_order:
                    # The values of a row are spread over the file, so they are read from a copy that can be mapped.
                    temporary_file = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(file, temporary_file)
                    temporary_file.flush()

            def read_rows(start: int, stop: int) -> np.ndarray:
                with prefix_errors(self.path), _translate_errors():
                    if not self.fortran_order:
                        return self._read_contiguous_rows(file, start, stop)
                    mapped = np.memmap(temporary_file, self.stored_dtype, "r", self.data_offset, self.shape, "F")
                    return np.array(mapped[start:stop], self.dtype, order="C")

            yield read_rows

    def _read_contiguous_rows(self, file: IO[bytes], start: int, stop: int) -> np.ndarray:
        # The header is read, not skipped: a seek disables the verification of an archive's checksum.
        file.read(max(self.data_offset - file.tell(), 0))
        position = self.data_offset + start * self.nbytes // self.shape[0]
        if position != file.tell():
            file.seek(position)
        return _read_values(self, file, (stop - start, *self.shape[1:]))


def read_headers(path: StrPath) -> dict[str, StoredArray | UnreadableArray]:
    """Returns the header of each array of a `.npz` file by key, or that of a `.npy` file as `input_0`."""
    with _open_numpy_file(Path(path)) as (headers, _):
        return headers


def read_arrays(path: StrPath) -> dict[str, np.ndarray]:
    """Returns each array of a `.npz` file by key, or that of a `.npy` file as `input_0`. They may be read-only."""
    with _open_numpy_file(Path(path)) as (headers, open_member):
        stored_arrays = {}
        for key, header in headers.items():
            if isinstance(header, UnreadableArray):
                raise HeliajaxError(f"{key}: {header.reason}")
            stored_arrays[key] = header
        byte_count = sum(stored.nbytes for stored in stored_arrays.values())
        require(byte_count <= MAX_WHOLE_BYTES, f"the arrays take {byte_count} bytes; the limit is {MAX_WHOLE_BYTES}")
        arrays = {}
        for key, stored in stored_arrays.items():
            with open_member(stored.member or "") as file:
                file.read(stored.data_offset)
                arrays[key] = _read_values(stored, file, stored.shape)
        return arrays


@contextmanager
def _open_numpy_file(
    path: Path,
) -> Iterator[tuple[dict[str, StoredArray | UnreadableArray], Callable[[str], IO[bytes]]]]:
    """Yields the headers by key, and a function that opens an array's `.npy` data by its member name."""
    with path.open("rb") as file, prefix_errors(path), _translate_errors():
        file_size = os.fstat(file.fileno()).st_size
        magic = file.read(len(np.lib.format.MAGIC_PREFIX))
        file.seek(0)
        if magic == np.lib.format.MAGIC_PREFIX:
            yield {"input_0": _read_header(path, None, file, file_size)}, lambda _: path.open("rb")
            return
        require(magic[:2] == b"PK", "this is not a .npz or .npy file; write one with numpy.savez or numpy.save")
        archive = zipfile.ZipFile(file)
        # Archive tools on macOS add hidden files with the same suffix.
        entries = [entry for entry in archive.infolist() if entry.filename.endswith(".npy")]
        entries = [entry for entry in entries if "/._" not in entry.filename]
        require(len(entries) <= MAX_ARRAYS, f"the archive holds {len(entries)} arrays; the limit is {MAX_ARRAYS}")
        headers = {
            entry.filename.removesuffix(".npy"): _read_member_header(path, archive, entry, file_size)
            for entry in entries
        }
        require(len(headers) == len(entries), "the archive holds two arrays with the same key")
        yield headers, archive.open


def _read_member_header(
    path: Path, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, archive_size: int
) -> StoredArray | UnreadableArray:
    if entry.compress_type not in _MAX_EXPANSION:
        return UnreadableArray("the compression method is not that of numpy.savez_compressed")
    if entry.file_size > min(entry.compress_size, archive_size) * _MAX_EXPANSION[entry.compress_type]:
        return UnreadableArray("the file is truncated or damaged: the array does not fit in it")
    try:
        with _translate_errors(), archive.open(entry) as member:
            return _read_header(path, entry.filename, member, entry.file_size)
    except HeliajaxError as error:
        return UnreadableArray(str(error))


def _read_header(path: Path, member: str | None, file: IO[bytes], file_size: int) -> StoredArray:
    version = np.lib.format.read_magic(file)
    require(version in _HEADER_READERS, f"the format version is {version}; save a plain array of numbers with NumPy")
    if version == (2, 0):
        # NumPy reads as many bytes as this field declares before it checks them.
        header_size = int.from_bytes(file.read(4), "little")
        require(header_size < _MAX_HEADER_BYTES, f"the file is damaged: its header has {header_size} bytes")
        file.seek(np.lib.format.MAGIC_LEN)
    with warnings.catch_warnings(action="ignore"):
        shape, fortran_order, dtype = _HEADER_READERS[version](file)
    require(not dtype.hasobject, "the array holds pickled Python objects, which are never loaded; save numbers")
    require(min(shape, default=0) >= 0 and dtype.itemsize, f"the file is damaged: it holds {dtype} of shape {shape}")
    stored = StoredArray(path, member, shape, dtype, fortran_order and len(shape) > 1, file.tell())
    data_size = file_size - stored.data_offset
    require(data_size <= stored.nbytes, f"{data_size - stored.nbytes} bytes follow the array; a file must hold one")
    require(
        data_size == stored.nbytes,
        f"the file is truncated: {dtype}{list(shape)} takes {stored.nbytes} bytes, not {data_size}",
    )
    return stored


def _read_values(stored: StoredArray, file: IO[bytes], shape: tuple[int, ...]) -> np.ndarray:
    """Reads an array of `shape` at the current position, and returns it in C order and native byte order."""
    data = file.read(math.prod(shape) * stored.dtype.itemsize)
    values = np.frombuffer(data, stored.stored_dtype).reshape(shape, order="F" if stored.fortran_order else "C")
    return values.astype(stored.dtype, order="C", copy=False)
