"""Reads a file and unpacks it into the schema's objects, within the limits.

The generated code follows every offset, and copies a shared string at every use. The wrappers here count that work.
"""

import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heliajax.errors import HeliajaxError, require
from heliajax.formats.atomic_file import StrPath
from heliajax.formats.tflite.limits import LIMITS, Totals, check_vector_lengths, require_within_limit
from heliajax.formats.tflite.schema import IDENTIFIER, VERSION, schema


def read_bounded_bytes(source: StrPath | bytes | bytearray | memoryview) -> bytes:
    """Returns the bytes of `source`, a path or a buffer. A file past the size limit is rejected without being read."""
    if not isinstance(source, str | os.PathLike):
        require_within_limit("bytes", memoryview(source).nbytes)
        return bytes(source)
    max_size = LIMITS["bytes"]
    with Path(source).open("rb") as file:
        require_within_limit("bytes", os.fstat(file.fileno()).st_size)
        # A pipe reports no size, so the read is bounded too.
        data = file.read(max_size + 1)
    require(len(data) <= max_size, f"the file has more than {max_size:,} bytes, which is the limit")
    return data


class _CountingBytes(bytes):
    """A file that counts the bytes of the strings that are read. The generated code slices it for nothing else."""

    totals: Totals

    def __getitem__(self, key: Any) -> Any:
        slice_length = len(range(len(self))[key])
        self.totals.add_count("bytes of text", slice_length)
        return super().__getitem__(key)


class _CountingTable:
    """A proxy for a generated table accessor that counts each list of tables before the list is built."""

    __slots__ = ("_table", "_totals")

    def __init__(self, table: object, totals: Totals) -> None:
        self._table = table
        self._totals = totals

    def __getattr__(self, name: str) -> Callable[..., Any]:
        accessor = getattr(self._table, name)

        def read_field(*index: int) -> Any:
            value = accessor(*index)
            if name.endswith("Length"):
                kind = name.removesuffix("Length").lower()
                quantity = kind if kind in LIMITS else "other tables of one kind"
                self._totals.add_count(quantity, value, kind)
            is_table = hasattr(value, "_tab")
            return _CountingTable(value, self._totals) if is_table else value

        return read_field


def unpack_model(data: bytes) -> schema.ModelT:
    """Returns the unpacked tables of a `.tflite` file, or raises if the file is damaged or exceeds a limit."""
    require(data[4:8] == IDENTIFIER, "this is not a .tflite file: the identifier TFL3 is missing")
    totals = Totals()
    counting_data = _CountingBytes(data)
    counting_data.totals = totals
    try:
        root = schema.Model.GetRootAs(counting_data)
        model = schema.ModelT.InitFromObj(_CountingTable(root, totals))
    except HeliajaxError as error:
        raise HeliajaxError(f"the file is too large, or truncated or damaged: {error}") from None
    except (struct.error, IndexError, TypeError, ValueError):
        raise HeliajaxError(f"the file is truncated or damaged: an offset points past its {len(data)} bytes") from None
    require(model.version == VERSION, f"the schema version is {model.version}; it must be {VERSION}")
    check_vector_lengths(model, totals)
    return model
