"""Checks that the arrays of a file or batch are samples for a model, from their shapes and dtypes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from heliajax.errors import DTypeError, HeliajaxError, require
from heliajax.formats.npz_reader import StoredArray, UnreadableArray
from heliajax.graph import Graph, Tensor
from heliajax.runtime.data_keys import Role, assign_keys, format_keys, parse_key
from heliajax.runtime.data_sources import RawPart, SourceArray, could_be_output, has_compatible_dtype
from heliajax.runtime.input_checks import format_batch_shape, get_sample_shape, omits_unit_axis
from heliajax.runtime.text_data import TextArray, convert_text_array

type SampleArray = np.ndarray | StoredArray
type RowReader = Callable[[int, int], np.ndarray]
"""Takes `start` and `stop`, and returns those rows of an array."""

type SampleType = tuple[tuple[int, ...], np.dtype]
"""The shape of one sample of an array, and its dtype."""

NUMERIC_KINDS = "iubf"
STRING_KINDS = "USTO"
# Whether an array such as `y` holds labels is decided from about this many of its leading values.
_INSPECTED_VALUE_COUNT = 2**20


@dataclass(frozen=True)
class Part:
    """One file, group of files or batch of a data set.

    Attributes:
        name: Its name in error messages.
        arrays: Its arrays by canonical key. Their first axis counts samples, unless `count` is 1.
        count: The number of samples.
        shapes: The shape of one sample of each array. That of the labels has one axis.
        drops_unit_axis: Whether an input omits its leading axis of length 1, so that the outputs do too.
        ignored_arrays: The arrays that are not read, by the user's key: `None` unless numeric with a row per sample.
        split: The split that is read, such as `"test"`, or `None`.
        notes: A sentence for each key or number format that had to be interpreted.
    """

    name: str
    arrays: Mapping[str, SampleArray]
    count: int
    shapes: Mapping[str, tuple[int, ...]]
    drops_unit_axis: bool
    ignored_arrays: Mapping[str, SampleType | None]
    split: str | None
    notes: tuple[str, ...]

    @property
    def layout(self) -> str:
        """The keys and types, which all parts of a data set must have in common."""
        types = {key: "float" if x.dtype.kind == "f" else str(x.dtype) for key, x in self.arrays.items()}
        if "labels" in types:
            types["labels"] = f"{self.shapes['labels'][0]} per sample"
        return ", ".join(f"{key} ({types[key]})" for key in sorted(types))


class PartBuilder:
    """Builds the parts of one data set. A key such as `y` keeps the role that it has in the first part.

    Args:
        graph: The model.
        read_expected: Whether to read labels and expected outputs as well as inputs.
    """

    def __init__(self, graph: Graph, read_expected: bool) -> None:
        self._graph = graph
        self._read_expected = read_expected
        self._inputs = {f"input_{position}": graph.tensors[index] for position, index in enumerate(graph.inputs)}
        self._outputs = {f"output_{position}": graph.tensors[index] for position, index in enumerate(graph.outputs)}
        self._resolved_roles: dict[str, Role] = {}

    def build_part(self, raw: RawPart) -> Part:
        """Returns the part that `raw` forms, or raises `HeliajaxError` if its arrays do not fit the model."""
        assignment = assign_keys(
            raw.arrays, self._graph, self._read_expected, lambda key, input_key: self._resolve_role(raw, key, input_key)
        )
        source_keys = assignment.source_keys
        notes = [f"{format_keys([source])} is read as {key}" for key, source in source_keys.items() if source != key]
        tensors = self._inputs | self._outputs
        arrays: dict[str, SampleArray] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        counts: dict[str, int] = {}
        for key in (key for key in tensors if key in source_keys):
            name, tensor = format_keys([source_keys[key]]), tensors[key]
            x = require_readable(name, raw.arrays[source_keys[key]])
            if isinstance(x, TextArray):
                prefer_quantized = key in self._outputs and arrays["input_0"].dtype.kind == "i"
                x = convert_text_array(name, x, tensor, prefer_quantized)
                if tensor.grid is not None:
                    notes.append(f"{name} is read as {'real' if x.dtype.kind == 'f' else 'quantized'} values")
            arrays[key], shapes[key], counts[name] = x, tensor.shape, _count_samples(name, x, tensor)

        first_name, count = next(iter(counts.items()))
        for name, other_count in counts.items():
            require(other_count == count, f"{first_name} holds {count} samples but {name} holds {other_count}")
        if "labels" in source_keys:
            arrays["labels"] = check_labels(raw.arrays[source_keys["labels"]], count)
            label_shape = arrays["labels"].shape
            shapes["labels"] = (math.prod(label_shape if count == 1 else label_shape[1:]),)
        is_unit_axis_omitted = omits_unit_axis(list(self._inputs.values()), [arrays[key] for key in self._inputs])
        ignored_arrays = {key: _get_sample_type(raw.arrays[key], count) for key in assignment.ignored_keys}
        return Part(
            raw.name, arrays, count, shapes, is_unit_axis_omitted, ignored_arrays, assignment.split, tuple(notes)
        )

    def _resolve_role(self, raw: RawPart, key: str, input_key: str) -> Role:
        """Decides whether an array such as `y` holds labels or expected outputs."""
        if key in self._resolved_roles:
            return self._resolved_roles[key]
        input_size = math.prod(require_readable(input_key, raw.arrays[input_key]).shape)
        sample_count = input_size // max(math.prod(self._inputs["input_0"].shape), 1)
        if not sample_count:
            return Role.LABELS
        y = raw.arrays[key]
        # An output of plain integers is a class number itself.
        score_tensors = [tensor for tensor in self._outputs.values() if tensor.grid or tensor.dtype.kind == "f"]
        matches = [tensor for tensor in score_tensors if could_be_output(y, sample_count, tensor)]
        is_numbered = (parsed := parse_key(key)) is not None and parsed.index is not None
        if is_numbered and len(self._outputs) > 1:
            role = Role.OUTPUT
        elif not matches or _is_one_hot(key, require_readable(key, y), matches[0]):
            role = Role.LABELS
        else:
            role = Role.OUTPUT
        self._resolved_roles[key] = role
        return role


def require_readable(name: str, x: SourceArray) -> SampleArray | TextArray:
    """Returns `x`, or raises the error that was deferred until the array was needed."""
    if isinstance(x, UnreadableArray):
        raise HeliajaxError(f"{name}: {x.reason}")
    return x


def check_labels(source: SourceArray, sample_count: int) -> SampleArray:
    """Returns the labels of `sample_count` samples, or raises `HeliajaxError` if their dtype or number is incorrect."""
    labels = require_readable("labels", source)
    if isinstance(labels, TextArray):
        is_single_line = labels.shape == (1, sample_count)
        labels = labels.values.T if is_single_line else labels.values
    if labels.dtype.kind not in NUMERIC_KINDS + STRING_KINDS:
        raise DTypeError(f"labels is {labels.dtype}; it must hold class numbers counted from 0, or class names")
    label_count = labels.shape[0] if labels.shape else 1
    require(sample_count in (label_count, 1), f"there are {sample_count} samples but {label_count} labels")
    return labels


@contextmanager
def open_rows(x: SampleArray) -> Iterator[RowReader]:
    """Yields a reader of the rows of `x`, which must be requested in increasing order. A scalar is one row."""
    if isinstance(x, StoredArray):
        with replace(x, shape=x.shape or (1,)).open_rows() as read_rows:
            yield read_rows
    else:
        yield lambda start, stop: np.atleast_1d(x)[start:stop]


def _is_one_hot(key: str, y: SampleArray | TextArray, tensor: Tensor) -> bool:
    """Returns whether the leading rows of `y` are one-hot labels for `tensor`, or 0 and 1 for a single score."""
    y = y.values if isinstance(y, TextArray) else y
    row_count = max(_INSPECTED_VALUE_COUNT // max(math.prod(y.shape[1:]), 1), 1)
    with open_rows(y) as read_rows:
        values = read_rows(0, min(row_count, y.shape[0] if y.shape else 1))
    if not np.isin(values, (0, 1)).all():
        return False
    class_count = tensor.shape[-1] if tensor.shape else 1
    if class_count == 1:
        require(
            y.dtype != tensor.dtype or y.dtype.kind == "f",
            f"{key} holds only 0 and 1 as {y.dtype}, which could be labels or quantized outputs;"
            " name it labels or output_0",
        )
        return True
    return values.size % class_count == 0 and bool((values.reshape(-1, class_count).sum(axis=1) == 1).all())


def _get_sample_type(x: SourceArray, sample_count: int) -> SampleType | None:
    if isinstance(x, UnreadableArray) or x.dtype.kind not in NUMERIC_KINDS:
        return None
    if x.shape[:1] == (sample_count,):
        return x.shape[1:], x.dtype
    return (x.shape, x.dtype) if sample_count == 1 else None


def _squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [length for length in shape if length != 1]


def _count_samples(name: str, x: SampleArray, tensor: Tensor) -> int:
    """Returns how many samples of `tensor` an array holds. A sample may be flat, and unit axes do not matter."""
    if not has_compatible_dtype(x.dtype, tensor):
        expected = f"{tensor.dtype} codes or real values as floats" if tensor.grid else tensor.dtype
        advice = "; scale raw pixels as in training and save them as floats" if x.dtype == np.uint8 else ""
        raise DTypeError(f"{name} is {x.dtype}; the model needs {expected}, and integers are never cast{advice}")
    sample_shape = get_sample_shape(tensor)
    flat_shape = (math.prod(sample_shape),)
    if x.shape and _squeeze_shape(x.shape[1:]) in (_squeeze_shape(sample_shape), _squeeze_shape(flat_shape)):
        return x.shape[0]
    if x.shape in (sample_shape, tensor.shape, flat_shape, (*flat_shape, 1)):
        return 1
    expected = " or ".join(map(format_batch_shape, dict.fromkeys([sample_shape, flat_shape])))
    raise HeliajaxError(f"{name} has shape {x.shape}; for N samples it must be {expected}")
