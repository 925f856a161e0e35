"""Reads the tensors of a model from files, directories and arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

import numpy as np

from heliajax.errors import DTypeError, HeliajaxError, prefix_errors, require, require_choice
from heliajax.formats.atomic_file import StrPath
from heliajax.formats.dumps.lines import split_lines
from heliajax.formats.dumps.logs import read_log
from heliajax.formats.dumps.names import Names
from heliajax.formats.dumps.numbers import Notation, NumberParser
from heliajax.formats.dumps.tables import read_table
from heliajax.formats.dumps.value_lists import ValueList
from heliajax.formats.dumps.vectors import DigestSource, Vectors, find_export, list_exports, select_export
from heliajax.formats.npz_reader import read_arrays
from heliajax.graph import Graph, Tensor
from heliajax.quant import Grid
from heliajax.quant.array_types import Array

Source = StrPath | Mapping[str, Array | StrPath]
Sources = Source | Sequence[Source]
"""A file, a directory, a mapping from labels to arrays or files, or a list of those."""

MAX_TEXT_BYTES = 2**24
MAX_RAW_BYTES = 2**30

_RAW_SUFFIXES = (".bin", ".raw", ".dat")
_DUMP_SUFFIXES = (".npz", ".npy", *_RAW_SUFFIXES, ".txt", ".log", ".csv", ".tsv")


@dataclass(frozen=True)
class SkippedValues:
    """Data in a dump that belongs to no tensor. `count` is the number of values, or 0 if it holds none."""

    description: str
    count: int = 0


@dataclass
class Dump:
    """The contents of a dump.

    Attributes:
        tensors: Pairs of a tensor index and values of shape `(samples, *shape)`. An index may occur twice.
        skipped: The lists of numbers and the files that were not assigned to a tensor.
        paths: The files that were read.
        exports: The results of `export_vectors` to which those files belong.
    """

    tensors: list[tuple[int, np.ndarray]] = field(default_factory=list)
    skipped: list[SkippedValues] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    exports: list[Vectors] = field(default_factory=list)


def read_dump(graph: Graph, sources: Sources, notation: Notation = "decimal") -> Dump:
    """Reads a board's results. Unlabelled values belong to the model's only output. Exported vectors are rejected."""
    return _DumpReader(graph, notation, "output").read_sources(sources)


def read_inputs(graph: Graph, sources: Sources, notation: Notation, compute_digests: DigestSource) -> Dump:
    """Reads a board's inputs. `compute_digests` selects the export, in a vectors directory that has several."""
    return _DumpReader(graph, notation, "input", compute_digests).read_sources(sources)


def describe_reference_error(path: Path) -> str:
    """Returns the message for exported vectors that were passed as a dump."""
    return (
        f"{path} holds the reference that `heliajax vectors` wrote, not a board's results;"
        " pass the board's own files as the dump, and the vectors with --inputs"
    )


def _split_samples(values: np.ndarray, tensor: Tensor, location: str = "") -> np.ndarray:
    sample_size = math.prod(tensor.shape)
    require(
        values.size and sample_size and values.size % sample_size == 0,
        f"there are {values.size} values{location},"
        f" but one sample of {tensor.dtype}{list(tensor.shape)} has {sample_size}",
    )
    return values.reshape(-1, *tensor.shape)


def _squeeze_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _is_shape(heading: str) -> bool:
    """Returns whether `heading` introduces a tensor's dimensions, which firmware often prints as it boots."""
    return heading.lower().endswith(("shape", "dims", "dimensions"))


def _list_value_headings(unnamed: dict[str, ValueList]) -> list[str]:
    """Returns the headings of the lists that may be a tensor's values."""
    return [heading for heading, values in unnamed.items() if values.is_list and not _is_shape(heading)]


def _read_bytes(path: Path, limit: int) -> bytes:
    too_large = f"the file is larger than the limit of {limit >> 20} MiB; use a .npz file"
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        require(size <= limit, too_large)
        # A pipe reports size 0, so at most `MAX_TEXT_BYTES` of it is accepted.
        size = max(size, MAX_TEXT_BYTES)
        data = file.read(size + 1)
    require(len(data) <= size, f"the stream is larger than the limit of {size >> 20} MiB; use a .npz file")
    require(data, "the file is empty")
    return data


class _DumpReader:
    """Collects a `Dump`. `side` is `"input"` or `"output"`: the tensor to which unlabelled values belong."""

    def __init__(self, graph: Graph, notation: Notation, side: str, compute_digests: DigestSource = tuple) -> None:
        require_choice("notation", notation, get_args(Notation))
        self.graph, self.notation, self.side, self.compute_digests = graph, notation, side, compute_digests
        self.names = Names(graph)
        self.dump = Dump()

    def read_sources(self, sources: Sources) -> Dump:
        for source in sources if isinstance(sources, list | tuple) else [sources]:
            if isinstance(source, Mapping):
                if isinstance(source, np.lib.npyio.NpzFile) and source.zip and source.zip.filename:
                    self._record_path(Path(source.zip.filename))
                self._read_mapping(source)
            elif not isinstance(source, str | os.PathLike):
                kind = type(source).__name__
                raise HeliajaxError(f"the dump is a {kind}; give a path, or a dict from names to arrays")
            elif (path := Path(source).expanduser()).is_dir():
                self._read_directory(path)
            else:
                self._read_file(path, None)
        return self.dump

    def _record_path(self, path: Path) -> None:
        if path.exists():
            self.dump.paths.append(path)
            if export := find_export(path):
                require(self.side == "input", describe_reference_error(path))
                self.dump.exports.append(export)

    def _read_mapping(self, entries: Mapping[str, Array | StrPath]) -> None:
        for label, value in entries.items():
            if label == "labels" and self.names.find_index(label) is None:
                continue
            index = self.names.get_index(str(label), entries)
            if isinstance(value, str | os.PathLike):
                self._read_file(Path(value).expanduser(), index)
            else:
                with prefix_errors(label):
                    self._add_array(index, np.asarray(value))

    def _read_directory(self, directory: Path) -> None:
        if exports := list_exports(directory):
            require(self.side == "input", describe_reference_error(directory))
            self._read_file(select_export(exports, self.compute_digests).samples_path, None)
            return
        paths = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
        stems = [path.stem for path in paths]
        tensor_count = len(self.dump.tensors)
        for path in paths:
            suffix = path.suffix.lower()
            if suffix == ".npz":
                self._read_file(path, None)
            elif suffix in _DUMP_SUFFIXES or self.names.find_index(path.stem, stems) is not None:
                with prefix_errors(path):
                    index = self.names.get_index(path.stem, stems)
                self._read_file(path, index)
            else:
                self.dump.skipped.append(SkippedValues(f"{path}, whose name is not that of a tensor"))
        require(
            len(self.dump.tensors) > tensor_count,
            f"{directory}: the directory holds no file that ends in {', '.join(_DUMP_SUFFIXES)}",
        )

    def _read_file(self, path: Path, index: int | None) -> None:
        """Reads a file. Unlabelled values belong to `index`, or else to the tensor that the file is named for."""
        self._record_path(path)
        if index is None:
            index = self.names.find_index(path.stem)
        suffix = path.suffix.lower()
        arrays = read_arrays(path) if suffix in (".npz", ".npy") else {}
        with prefix_errors(path):
            if suffix == ".npz":
                require(arrays, "the archive holds no arrays")
                self._read_mapping(arrays)
            elif suffix == ".npy":
                require(len(arrays) == 1, "the file is an archive; its name must end in .npz")
                self._add_array(self._resolve_index(index), arrays.popitem()[1])
            elif suffix in _RAW_SUFFIXES:
                self._add_raw_bytes(self._resolve_index(index), _read_bytes(path, MAX_RAW_BYTES))
            else:
                self._read_text(path, index)

    def _resolve_index(self, index: int | None) -> int:
        """Returns `index`, or for `None` the model's only input or output."""
        if index is None:
            index = self.names.find_index(self.side)
        if index is None:
            raise HeliajaxError(f"the model has several {self.side}s; say which this is: {self.side}_0=FILE")
        return index

    def _add_array(self, index: int, values: np.ndarray) -> None:
        tensor = self.graph.tensors[index]
        if values.dtype != tensor.dtype:
            raise DTypeError(
                f"the array is {values.dtype}, but the tensor is {tensor.dtype}; save the values as the board has them"
            )
        shape = _squeeze_shape(values.shape)
        sample_shapes = _squeeze_shape(tensor.shape), (math.prod(tensor.shape),)
        require(
            shape in sample_shapes or shape[1:] in sample_shapes,
            f"the shape is {values.shape}; it must be {tensor.shape} or flat, with or without a first axis of samples",
        )
        self.dump.tensors.append((index, _split_samples(values, tensor)))

    def _add_raw_bytes(self, index: int, data: bytes) -> None:
        tensor = self.graph.tensors[index]
        dtype = tensor.dtype
        require(len(data) % dtype.itemsize == 0, f"{len(data)} bytes are not a whole number of {dtype} values")
        self.dump.tensors.append((index, _split_samples(np.frombuffer(data, dtype), tensor)))

    def _read_text(self, path: Path, index: int | None) -> None:
        lines = split_lines(_read_bytes(path, MAX_TEXT_BYTES))
        lists = read_table(lines, self.names, self.notation) or read_log(lines, self.names, self.notation)
        named = {label: values for label, values in lists.named.items() if values}
        unnamed = {heading: values for heading, values in lists.unnamed.items() if values}
        for label in list(named):
            # With several outputs, a bare `output:` identifies no tensor.
            if label.lower() in ("input", "output") and self.names.find_index(label) is None:
                unnamed[label] = named.pop(label)
                unnamed[label].is_list = True
        require(named or unnamed, "the file holds no list of numbers; the name of a binary dump must end in .bin")

        named_indices = set()
        for label, values in named.items():
            with prefix_errors(f"line {values.first_line}"):
                named_index = self.names.get_index(label, named)
            named_indices.add(named_index)
            with prefix_errors(label):
                self._add_value_list(named_index, values)

        has_lists = bool(_list_value_headings(unnamed))
        lacks_outputs = self.side == "output" and index is None and named_indices <= set(self.graph.inputs)
        lacks_own_tensor = index is not None and index not in named_indices
        if not named or (has_lists and (lacks_outputs or lacks_own_tensor)):
            index = self._resolve_index(index)
            heading = self._select_heading(unnamed, self.graph.tensors[index])
            self._add_value_list(index, unnamed.pop(heading))
        self._report_unnamed_lists(path, unnamed)
        self._report_mentions(path, lists.mentions)

    def _report_unnamed_lists(self, path: Path, unnamed: dict[str, ValueList]) -> None:
        for heading, values in unnamed.items():
            if values.is_list and (heading or len(values) > 1):
                context = f"under {heading!r}, which names no tensor" if heading else "with no name"
                description = f"{path}: line {values.first_line}: {len(values)} numbers {context}"
                self.dump.skipped.append(SkippedValues(description, 0 if _is_shape(heading) else len(values)))

    def _report_mentions(self, path: Path, mentions: list[tuple[str, int, int]]) -> None:
        """Reports lines such as `output_1: 5 ok`, with one sample's numbers for a tensor that the dump lacks."""
        known_indices = {*self.graph.inputs, *(index for index, _ in self.dump.tensors)}
        for label, line_number, number_count in mentions:
            index = self.names.find_index(label)
            if index is None or index in known_indices:
                continue
            if number_count == math.prod(self.graph.tensors[index].shape):
                known_indices.add(index)
                description = f"{path}: line {line_number}: numbers after {label!r}, mixed with other text"
                self.dump.skipped.append(SkippedValues(description, number_count))

    def _select_heading(self, unnamed: dict[str, ValueList], tensor: Tensor) -> str:
        """Returns the one heading whose numbers form whole samples. Lists take precedence over single numbers."""
        candidates = _list_value_headings(unnamed)
        if not candidates:
            # A heading that starts all others is only the logger's prefix.
            shortest = min(unnamed, key=len)
            is_prefix = all(heading.startswith(shortest) for heading in unnamed)
            candidates = [shortest] if is_prefix else list(unnamed)
        sample_size = max(math.prod(tensor.shape), 1)
        fitting = [heading for heading in candidates if len(unnamed[heading]) % sample_size == 0]
        if len(fitting) > 1:
            first, second = (unnamed[heading].first_line for heading in fitting[:2])
            raise HeliajaxError(
                f"the lists from lines {first} and {second} both fit;"
                f" put the tensor's name before the correct one, as in '{self.side}_0: 1, 2, 3'"
            )
        return fitting[0] if fitting else max(candidates, key=lambda heading: len(unnamed[heading]))

    def _add_value_list(self, index: int, value_list: ValueList) -> None:
        tensor = self.graph.tensors[index]
        merged = value_list.merge_segments(math.prod(tensor.shape), tensor.dtype.itemsize)
        parser = NumberParser(merged.tokens, merged.line_numbers, self.notation)
        values = parser.parse_values(tensor.dtype, self._find_source_qparams(index))
        location = f" in lines {min(merged.line_numbers)} to {max(merged.line_numbers)}"
        self.dump.tensors.append((index, _split_samples(values, tensor, location)))

    def _find_source_qparams(self, index: int) -> Grid | None:
        """Returns the quantization parameters from which the tensor `index` is dequantized, if it is."""
        for node in self.graph.nodes:
            if node.op == "dequantize" and index in node.outputs and (source := self.graph.get_operands(node)[0]):
                return source.grid
        return None
