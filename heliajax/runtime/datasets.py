"""Reads samples from files, directories, arrays or a loader, in batches of one size and in bounded memory."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import jax
import numpy as np
from numpy.typing import ArrayLike

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.atomic_file import StrPath
from heliajax.graph import Tensor
from heliajax.runtime import data_sources
from heliajax.runtime.batching import Batched
from heliajax.runtime.data_keys import format_keys
from heliajax.runtime.data_sources import RawPart, SourceArray
from heliajax.runtime.input_checks import check_input_values, describe_input, reject_nan
from heliajax.runtime.model import Model
from heliajax.runtime.samples import (
    STRING_KINDS,
    Part,
    PartBuilder,
    RowReader,
    SampleArray,
    SampleType,
    check_labels,
    open_rows,
)

type Data = StrPath | Mapping[str, ArrayLike] | np.ndarray | jax.Array | Iterable[object]
"""A `.npz`, `.npy` or text file, or a directory of them; one batch; or any iterable of batches."""

_CPU_BATCH_VALUE_COUNT = 2**23
_ACCELERATOR_BATCH_VALUE_COUNT = 2**26


@dataclass(frozen=True)
class Batch:
    """Consecutive samples. Arrays have shape `(count, *tensor.shape)`.

    Attributes:
        start: The number of the first sample in the data set.
        count: The number of samples.
        inputs: The inputs in the model's dtypes.
        arrays: Every array as the data holds it, by canonical key, with float inputs and outputs as float32.
            Labels are numbers of shape `(count, K)`.
    """

    start: int
    count: int
    inputs: tuple[np.ndarray, ...]
    arrays: Mapping[str, np.ndarray]


@dataclass
class _PendingBatch:
    """A batch that is being collected. Each chunk holds the rows that one part contributes, by key."""

    start: int
    count: int = 0
    chunks: list[dict[str, np.ndarray]] = field(default_factory=list)


@functools.lru_cache(32)
def get_input_converter(tensor: Tensor) -> Callable[[np.ndarray], np.ndarray]:
    """Returns a function that quantizes a float32 batch for `tensor`, and passes the tensor's own dtype through."""
    quantize = Batched(lambda x: (tensor.quantize(x),), math.prod(tensor.shape))
    return lambda x: x if x.dtype == tensor.dtype else np.asarray(quantize([x])[0])


class Dataset:
    """Samples for a model. The headers of all files are checked at once, and a loader's batches as they arrive.

    Args:
        model: The model that the samples are for.
        data: The samples.
        labels: An array or a file with the labels of all samples, for data that has none.
        classes: The name of each class, for labels that are class names.
        limit: The most samples to read.
        read_expected: Whether to read labels and expected outputs as well as inputs.

    Attributes:
        first_part: The first part, whose keys and types all others share.
        keys: The canonical keys of every batch.
        total: The number of samples, or `None` for a loader.
        source_paths: The absolute path of every file that is read: data files, shards and the label file.
        ignored_arrays: For each unused key or file of the parts seen so far, the shape of one sample and the dtype
            if it is a numeric array with a row for each sample, and otherwise `None`.
        notes: A sentence for each key or number format that had to be interpreted, such as "y is read as labels".
    """

    def __init__(
        self,
        model: Model,
        data: Data,
        *,
        labels: StrPath | ArrayLike | None = None,
        classes: Sequence[str] = (),
        limit: int | None = None,
        read_expected: bool = True,
    ) -> None:
        require(limit is None or limit > 0, f"the limit is {limit}; it must be at least 1")
        self._model = model
        self._limit = limit
        self._read_expected = read_expected
        self._builder = PartBuilder(model.graph, read_expected)
        self._class_numbers = {str(name): number for number, name in enumerate(classes)}
        self._has_distinct_classes = len(self._class_numbers) == len(classes)
        self.source_paths = tuple(path.absolute() for path in data_sources.find_backing_files((data, labels)))
        self.ignored_arrays: dict[str, SampleType | None] = {}

        label_path = Path(labels).expanduser() if isinstance(labels, str | os.PathLike) else None
        raw_parts = self._open_data(data, label_path)
        parts = self._build_parts(raw_parts, copy=not isinstance(raw_parts, list))
        first = next(parts, None)
        if first is None:
            raise HeliajaxError("the data holds no samples")
        self.first_part = first
        self.keys = set(first.arrays)
        self.notes = list(first.notes)

        self._parts: Iterable[Part] = itertools.chain([first], parts)
        self.total: int | None = None
        sample_count = None
        if isinstance(raw_parts, list):
            self._parts = list(self._parts)
            sample_count = sum(part.count for part in self._parts)
            self.total = min(sample_count, limit or sample_count)

        self._separate_labels: SampleArray | None = None
        if labels is not None:
            self._separate_labels = self._open_separate_labels(label_path or np.asarray(labels), sample_count)
            self.keys.add("labels")

    @property
    def batch_size(self) -> int:
        """A power of two that keeps the processors busy and memory small."""
        input_size = sum(math.prod(tensor.shape) for tensor in self._model.inputs)
        output_size = sum(math.prod(tensor.shape) for tensor in self._model.outputs)
        value_count = _CPU_BATCH_VALUE_COUNT if jax.default_backend() == "cpu" else _ACCELERATOR_BATCH_VALUE_COUNT
        # Outputs weigh more because their errors are float64. The constant covers per-sample overhead.
        sample_count = max(value_count // (input_size + 4 * output_size + 64), 1)
        return 1 << (sample_count.bit_length() - 1)

    def read_batches(
        self, size: int | None = None, should_read: Callable[[int], bool] = lambda batch_index: True
    ) -> Generator[Batch, None, None]:
        """Yields the samples in order, `size` at a time. A batch that fails `should_read` comes without arrays.

        Raises:
            HeliajaxError: A file is damaged, or a sample holds NaN, an index out of range or an unknown class name.
        """
        require(size is None or size > 0, f"the batch size is {size}; it must be at least 1")
        with ExitStack() as stack:
            labels = self._separate_labels
            read_labels = None if labels is None else stack.enter_context(open_rows(labels))
            for pending in self._collect_batches(size or self.batch_size, should_read):
                if pending.chunks:
                    yield self._finish_batch(pending, read_labels)
                else:
                    yield Batch(pending.start, pending.count, (), {})

    def _open_data(self, data: Data, label_path: Path | None) -> list[RawPart] | Iterator[RawPart]:
        """Returns a list of all parts, or an iterator for a loader."""
        graph = self._model.graph
        if isinstance(data, str | os.PathLike):
            path = Path(data).expanduser()
            if not path.is_dir():
                self.source_paths += (path.absolute(),)
                return [data_sources.open_file(path, graph)]
            paths, skipped_paths = data_sources.list_data_files(path, label_path, self._read_expected)
            self.source_paths += tuple(path.absolute() for path in paths)
            self.ignored_arrays.update(dict.fromkeys(path.name for path in skipped_paths))
            return data_sources.open_directory(path, paths, graph)
        if data_sources.is_single_batch(data, graph):
            return [data_sources.open_batch("batch 0", data, len(graph.inputs))]
        require(isinstance(data, Iterable), f"the data is {type(data).__name__}; give a path, arrays or batches")
        return (data_sources.open_batch(f"batch {index}", batch, len(graph.inputs)) for index, batch in enumerate(data))

    def _build_parts(self, raw_parts: Iterable[RawPart], copy: bool) -> Iterator[Part]:
        """Yields the parts that hold samples. `copy` protects them from a loader that refills one buffer."""
        first = None
        for raw in raw_parts:
            with prefix_errors(raw.name):
                part = self._builder.build_part(raw)
                if not part.count:
                    continue
                first = first or part
                require(part.layout == first.layout, f"found {part.layout}, but {first.name} holds {first.layout}")
                if "labels" in part.arrays:
                    self._require_class_names(part.arrays["labels"])
            for key, sample_type in part.ignored_arrays.items():
                self.ignored_arrays[key] = sample_type or self.ignored_arrays.get(key)
            yield replace(part, arrays={key: np.array(x) for key, x in part.arrays.items()}) if copy else part

    def _open_separate_labels(self, labels: Path | np.ndarray, sample_count: int | None) -> SampleArray:
        require("labels" not in self.keys, f"{self.first_part.name} has labels of its own; give only one set")
        if sample_count is None:
            raise HeliajaxError("a loader's labels must be in its batches")
        source: SourceArray
        if isinstance(labels, Path):
            self.source_paths += (labels.absolute(),)
            source = data_sources.open_label_file(labels, self.first_part.split)
        else:
            source = labels
        checked_labels = check_labels(source, sample_count)
        label_count = checked_labels.shape[0] if checked_labels.shape else 1
        require(label_count == sample_count, f"there are {sample_count} samples but {label_count} labels")
        self._require_class_names(checked_labels)
        return checked_labels

    def _require_class_names(self, labels: SampleArray) -> None:
        if labels.dtype.kind in STRING_KINDS:
            require(
                self._class_numbers and self._has_distinct_classes,
                "the labels are text, not class numbers; pass distinct class names in the order of the model's scores"
                " as classes= or --classes",
            )

    def _collect_batches(self, size: int, should_read: Callable[[int], bool]) -> Iterator[_PendingBatch]:
        pending = _PendingBatch(start=0)
        for part in self._parts:
            consumed_count = pending.start + pending.count
            stop = min(part.count, self._limit - consumed_count) if self._limit else part.count
            with ExitStack() as stack:
                readers: dict[str, RowReader] = {}
                row = 0
                while row < stop:
                    row_count = min(size - pending.count, stop - row)
                    if should_read(pending.start // size):
                        readers = readers or {key: stack.enter_context(open_rows(x)) for key, x in part.arrays.items()}
                        pending.chunks.append(self._read_chunk(part, readers, row, row_count))
                    row += row_count
                    pending.count += row_count
                    if pending.count == size:
                        yield pending
                        pending = _PendingBatch(start=pending.start + size)
            if pending.start + pending.count == self._limit:
                break
        if pending.count:
            yield pending

    def _read_chunk(self, part: Part, readers: dict[str, RowReader], start: int, count: int) -> dict[str, np.ndarray]:
        chunk = {}
        for key, read_rows in readers.items():
            if part.count == 1:
                # The array may lack a sample axis, so all of it is the sample.
                shape = part.arrays[key].shape
                x = read_rows(0, shape[0] if shape else 1)
            else:
                x = read_rows(start, start + count)
            if key == "labels":
                x = self._convert_class_names(x)
            elif x.dtype.kind == "f":
                with np.errstate(over="ignore", invalid="ignore"):
                    x = x.astype(np.float32, copy=False)
            chunk[key] = x.reshape(count, *part.shapes[key])
        return chunk

    def _finish_batch(self, pending: _PendingBatch, read_labels: RowReader | None) -> Batch:
        start, count, chunks = pending.start, pending.count, pending.chunks
        arrays = chunks[0]
        if len(chunks) > 1:
            arrays = {key: np.concatenate([chunk[key] for chunk in chunks]) for key in arrays}
        if read_labels:
            arrays["labels"] = self._convert_class_names(read_labels(start, start + count)).reshape(count, -1)
        inputs = []
        for position, tensor in enumerate(self._model.inputs):
            x = arrays[f"input_{position}"]
            if x.dtype != tensor.dtype:
                # Quantizing would turn NaN into the zero point.
                reject_nan(describe_input(position, tensor), x, start)
            inputs.append(get_input_converter(tensor)(x))
        check_input_values(self._model.graph, inputs, start)
        return Batch(start, count, tuple(inputs), arrays)

    def _convert_class_names(self, labels: np.ndarray) -> np.ndarray:
        """Returns class names as class numbers, and numbers as they are."""
        if labels.dtype.kind not in STRING_KINDS:
            return labels
        numbers = []
        for label in labels.ravel().tolist():
            name = label.decode(errors="replace") if isinstance(label, bytes) else str(label)
            if name not in self._class_numbers:
                raise HeliajaxError(
                    f"the label {name[:40]!r} is not among the classes {format_keys(self._class_numbers)}"
                )
            numbers.append(self._class_numbers[name])
        return np.reshape(numbers, labels.shape)
