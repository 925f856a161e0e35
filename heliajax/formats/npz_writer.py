"""Writes `.npz` files. The same arrays always give the same bytes."""

import io
import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import numpy as np

from heliajax.formats.atomic_file import StrPath, write_atomically


def encode_npz(arrays: Mapping[str, np.ndarray], *, compress: bool = False) -> bytes:
    """Returns the bytes of a `.npz` file that holds `arrays`. Unlike `numpy.savez`, it accepts any key."""
    file = io.BytesIO()
    with _create_archive(file, compress) as archive:
        for key, array in arrays.items():
            with _create_member(archive, key) as member:
                np.lib.format.write_array(member, np.asarray(array, order="C"), allow_pickle=False)
    return file.getvalue()


def stream_npz(path: StrPath, batches: Iterable[Mapping[str, np.ndarray]], *, compress: bool = False) -> int:
    """Atomically writes the batches of each key, concatenated along their first axis. Returns the number of rows.

    One batch is in memory at a time. An archive stores its arrays one after another, so each array is
    first collected in an unnamed temporary file in the directory of `path`.
    """
    output_directory = Path(path).resolve().parent
    with write_atomically(path) as file, _create_archive(file, compress) as archive, ExitStack() as stack:
        spools: dict[str, _Spool] = {}
        for batch in batches:
            for key, array in batch.items():
                if key not in spools:
                    spools[key] = _Spool(stack.enter_context(tempfile.TemporaryFile(dir=output_directory)), array)
                spools[key].append_rows(array)
        for key, spool in spools.items():
            with _create_member(archive, key) as member:
                spool.move_to(member)
    return max((spool.row_count for spool in spools.values()), default=0)


class _Spool:
    """An array that grows along its first axis in a temporary file."""

    def __init__(self, file: IO[bytes], first_batch: np.ndarray) -> None:
        self.row_count = 0
        self._file = file
        self._dtype = first_batch.dtype
        self._row_shape = first_batch.shape[1:]

    def append_rows(self, rows: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(rows).data)
        self.row_count += len(rows)

    def move_to(self, destination: IO[bytes]) -> None:
        """Writes the array in `.npy` format, and closes the temporary file to free its space."""
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (self.row_count, *self._row_shape)}
        np.lib.format.write_array_header_1_0(destination, header)
        with self._file:
            self._file.seek(0)
            shutil.copyfileobj(self._file, destination)


def _create_archive(file: IO[bytes], compress: bool) -> zipfile.ZipFile:
    return zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED)


def _create_member(archive: zipfile.ZipFile, key: str) -> IO[bytes]:
    return archive.open(f"{key}.npy", "w", force_zip64=True)
