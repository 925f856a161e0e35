"""Turns a file, a directory or an in-memory batch into arrays under the user's keys. NumPy files are not read yet."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from natsort import natsorted

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.npz_reader import StoredArray, UnreadableArray, read_headers
from heliajax.formats.text_table import TEXT_SUFFIXES, require_text_size
from heliajax.graph import Graph, Tensor
from heliajax.runtime.data_keys import Role, choose_label_key, format_keys, get_role, parse_key
from heliajax.runtime.text_data import TextArray, read_text_array, read_text_samples

type SourceArray = np.ndarray | StoredArray | TextArray | UnreadableArray

_NUMPY_SUFFIXES = (".npz", ".npy")
_EXPECTED_ROLES = (Role.OUTPUT, Role.LABELS, Role.LABELS_OR_OUTPUT)
# Words that suggest expected outputs anywhere in a file name.
_OUTPUT_WORDS = re.compile(r"out|outputs?|y|expected|golden|ref|reference|targets?|results?|pred\w*|logits|scores")


@dataclass(frozen=True)
class RawPart:
    """One file, group of files or batch, before its keys are interpreted.

    Attributes:
        name: Its name in error messages.
        arrays: Its arrays by the user's keys.
    """

    name: str
    arrays: Mapping[str, SourceArray]


def has_compatible_dtype(dtype: np.dtype, tensor: Tensor) -> bool:
    """Returns whether `dtype` is that of `tensor`, or a float type that holds its real values."""
    accepts_floats = tensor.grid is not None or tensor.dtype.kind == "f"
    return dtype == tensor.dtype or (dtype.kind == "f" and accepts_floats)


def could_be_output(x: SourceArray, sample_count: int, tensor: Tensor) -> bool:
    """Returns whether `x` has the dtype and the size of `sample_count` values of the output `tensor`."""
    if isinstance(x, UnreadableArray):
        return False
    return has_compatible_dtype(x.dtype, tensor) and math.prod(x.shape) == sample_count * math.prod(tensor.shape)


def open_file(path: Path, graph: Graph) -> RawPart:
    """Returns the arrays of a `.npz`, `.npy` or text file."""
    arrays = read_text_samples(path, graph) if _is_text(path) else read_headers(path)
    return RawPart(str(path), arrays)


def open_label_file(path: Path, split: str | None) -> SourceArray:
    """Returns the labels in a `.npz`, `.npy` or text file, for inputs from `split`."""
    if _is_text(path):
        return read_text_array(path, Role.LABELS)
    headers = read_headers(path)
    with prefix_errors(path):
        return headers[choose_label_key(headers, split)]


def list_data_files(directory: Path, label_path: Path | None, read_expected: bool) -> tuple[list[Path], list[Path]]:
    """Returns the data files of `directory` in natural order, and the skipped text files that are named like labels.

    Text files are data only in a directory without NumPy files, and `.txt` files only under a conventional name.
    """
    paths = [path for path in directory.iterdir() if not path.name.startswith(".") and not path.is_dir()]
    if label_path is not None:
        paths = [path for path in paths if path.resolve() != label_path.resolve()]
    paths = natsorted(sorted(paths), key=lambda path: path.name)
    numpy_paths = [path for path in paths if path.suffix.lower() in _NUMPY_SUFFIXES]
    text_paths = [path for path in paths if _is_text(path) and (path.suffix.lower() != ".txt" or _get_file_role(path))]
    if numpy_paths:
        skipped_paths = [path for path in text_paths if read_expected and _get_file_role(path) in _EXPECTED_ROLES]
        for path in skipped_paths:
            # A `labels.txt` beside the data often lists the class names, so it is not an error.
            require(
                _get_file_role(path) is Role.LABELS,
                f"{path}: text files beside NumPy files are not read; convert it to .npy, or pass it as the labels",
            )
        return numpy_paths, skipped_paths
    require(text_paths, f"{directory}: the directory holds no .npz, .npy or .csv file")
    with prefix_errors(directory):
        require_text_size(sum(path.stat().st_size for path in text_paths))
    return text_paths, []


def open_directory(directory: Path, paths: list[Path], graph: Graph) -> list[RawPart]:
    """Returns the parts that the data files of a directory form.

    Either each file is a shard of the data set, or the file names are keys, as in `x.npy` and `y.npy`.
    """
    parts = {} if _is_text(paths[0]) else {path: open_file(path, graph) for path in paths}
    unnamed_arrays = {path: x for path, part in parts.items() if (x := _get_unnamed_array(part)) is not None}
    with prefix_errors(directory):
        if len(unnamed_arrays) == len(parts) and _are_named_by_key(paths, graph):
            arrays = unnamed_arrays or {path: read_text_array(path, _get_file_role(path)) for path in paths}
            return _group_by_shard_number(directory, arrays, graph)
    if not parts:
        parts = {path: open_file(path, graph) for path in paths}
        unnamed_arrays = {path: part.arrays["input_0"] for path, part in parts.items() if len(part.arrays) == 1}
    with prefix_errors(directory):
        _reject_expected_values(unnamed_arrays, graph)
    return list(parts.values())


def is_single_batch(data: object, graph: Graph) -> bool:
    """Returns whether `data` is one batch, as opposed to an iterable of batches."""
    if not isinstance(data, tuple):
        return isinstance(data, Mapping) or hasattr(data, "__array__")
    if not data or not all(hasattr(x, "shape") for x in data):
        return False
    if len(graph.inputs) > 1:
        return True
    if len(data) != 2:
        return False
    first, second = data
    if first.shape[1:] != second.shape[1:]:
        return True
    require(
        first.shape != second.shape or not _could_hold_outputs(_convert_to_array(second), graph),
        "the data is a tuple of two arrays of one shape, which could be two batches or inputs and expected values;"
        " pass a list of batches, or a dict with input_0 and output_0 or labels",
    )
    return False


def open_batch(name: str, batch: object, input_count: int) -> RawPart:
    """Returns the arrays of a mapping, an array, `(*inputs, labels)` or `(inputs, labels)`."""
    if isinstance(batch, Mapping):
        return RawPart(name, {str(key): _read_item(batch, key) for key in batch})
    items = list(batch) if isinstance(batch, tuple | list) else [batch]
    if items and isinstance(items[0], Mapping) and len(items) <= 2:
        labels = {"labels": items[1]} if len(items) == 2 else {}
        return open_batch(name, {**items[0], **labels}, input_count)
    if items and isinstance(items[0], tuple | list):
        items = [*items[0], *items[1:]]
    require(
        len(items) in (input_count, input_count + 1),
        f"{name}: found {len(items)} items; a batch must hold the model's {input_count} inputs, and optionally labels",
    )
    keys = [*(f"input_{position}" for position in range(input_count)), "labels"]
    return RawPart(name, dict(zip(keys, map(_convert_to_array, items), strict=False)))


def find_backing_files(data: object) -> list[Path]:
    """Returns the files behind the results of `numpy.load` in `data`: open archives and memory maps."""
    if isinstance(data, np.lib.npyio.NpzFile):
        return [Path(data.zip.filename)] if data.zip and data.zip.filename else []
    if isinstance(data, np.memmap):
        return [Path(data.filename)] if data.filename else []
    items = data.values() if isinstance(data, dict) else data if isinstance(data, tuple | list) else ()
    return [path for item in items for path in find_backing_files(item)]


def _read_item(batch: Mapping, key: object) -> np.ndarray | UnreadableArray:
    try:
        return _convert_to_array(batch[key])
    except ValueError as error:
        # An open `.npz` file refuses to unpickle.
        return UnreadableArray(str(error))


def _convert_to_array(item: object) -> np.ndarray | UnreadableArray:
    try:
        return np.asarray(item)
    except (ValueError, TypeError, RuntimeError) as error:
        return UnreadableArray(f"the item is not an array that NumPy can convert: {error}")


def _is_text(path: Path) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES


def _split_shard_number(stem: str) -> tuple[str, str]:
    """Splits a name such as `x_007` into `x` and `007`. The number may be empty."""
    prefix = stem.rstrip("0123456789")
    return (prefix.rstrip("_-. "), stem[len(prefix) :]) if prefix != stem else (stem, "")


def _get_file_role(path: Path) -> Role | None:
    series_name, _ = _split_shard_number(path.stem)
    if series_name.lower() == "class":
        # `class_3.npy` holds the inputs of one class.
        return None
    return get_role(path.stem) or get_role(series_name)


def _get_unnamed_array(part: RawPart) -> SourceArray | None:
    """Returns the array of a `.npy` file, or of a `.npz` file that holds only `arr_0`."""
    if len(part.arrays) != 1:
        return None
    ((key, x),) = part.arrays.items()
    is_npy_file = isinstance(x, StoredArray) and x.member is None
    return x if is_npy_file or key == "arr_0" else None


def _are_named_by_key(paths: Sequence[Path], graph: Graph) -> bool:
    roles = {_get_file_role(path) for path in paths}
    is_extracted_archive = {path.stem for path in paths} == {"arr_0", "arr_1"}
    if len(graph.inputs) > 1 and (Role.INPUT in roles or not _is_text(paths[0])):
        return True
    return is_extracted_archive or not roles.isdisjoint(_EXPECTED_ROLES)


def _group_by_shard_number(directory: Path, arrays: Mapping[Path, SourceArray], graph: Graph) -> list[RawPart]:
    """Returns one part with a key for each file, or one part for each number in `x_1.npy`, `y_1.npy`, `x_2.npy`..."""
    is_sharded = any(_has_shard_number(path, graph) for path in arrays)
    shards: dict[str, dict[str, SourceArray]] = {}
    for path, x in arrays.items():
        key, number = _split_shard_number(path.stem) if is_sharded else (path.stem, "")
        require(
            number or not is_sharded,
            f"{path.name} has no shard number, unlike other files; move it, or pass it separately as the labels",
        )
        shard = shards.setdefault(number.lstrip("0") or number[:1], {})
        require(key not in shard, f"{path.name} and another file both hold {key}; remove one")
        shard[key] = x
    names = {number: f"{directory}, shard {number}" if number else str(directory) for number in shards}
    return [RawPart(names[number], shards[number]) for number in natsorted(shards)]


def _has_shard_number(path: Path, graph: Graph) -> bool:
    """Returns whether a conventional file name ends with a number that is not the position of an input or output."""
    parsed = parse_key(path.stem)
    if parsed is None:
        return _get_file_role(path) is not None
    tensor_count = len(graph.inputs if parsed.role is Role.INPUT else graph.outputs)
    return parsed.index is not None and parsed.index >= tensor_count


def _could_hold_outputs(x: SourceArray, graph: Graph) -> bool:
    """Returns whether `x`, which is about to be run as the first input, would also fit an output."""
    if isinstance(x, UnreadableArray):
        return False
    sample_count = math.prod(x.shape) // max(math.prod(graph.tensors[graph.inputs[0]].shape), 1)
    return any(could_be_output(x, sample_count, graph.tensors[index]) for index in graph.outputs)


def _reject_expected_values(arrays: Mapping[Path, SourceArray], graph: Graph) -> None:
    """Raises if a shard whose array has no key may hold labels or expected outputs, and not inputs."""
    advice = "name inputs x or input, expected outputs output, and labels labels, or save .npz files with those keys"
    # The files whose names differ only in their numbers form a series.
    series: dict[str, list[Path]] = {}
    for path, x in arrays.items():
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path.stem).lower())
        is_suspect = any(map(_OUTPUT_WORDS.fullmatch, words)) and _could_hold_outputs(x, graph)
        if is_suspect or _get_file_role(path) in _EXPECTED_ROLES:
            raise HeliajaxError(f"{path.name} may hold expected values, but would be run as inputs; {advice}")
        series.setdefault(re.sub(r"\d+", "", path.stem), []).append(path)

    first_paths = [paths[0] for paths in series.values()]
    is_paired = len(series) == 2 and len({len(paths) for paths in series.values()}) == 1
    is_named_as_input = {_get_file_role(path) is Role.INPUT for path in first_paths}
    is_ambiguous = is_named_as_input == {True, False} or (is_paired and is_named_as_input == {False})
    if is_ambiguous and any(_could_hold_outputs(arrays[path], graph) for path in first_paths):
        names = format_keys(path.name for path in first_paths)
        raise HeliajaxError(f"{names} could be shards of inputs, or inputs and expected outputs; {advice}")
