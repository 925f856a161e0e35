"""Interprets a text table as samples: which columns are features or labels, and whether numbers are quantized."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require
from heliajax.formats.text_table import Table, read_table
from heliajax.graph import Graph, Tensor
from heliajax.runtime.data_keys import Role, format_keys, get_role

_INDEX_COLUMN_NAMES = ("", "index", "id", "unnamed: 0")
# Real values may exceed a tensor's calibrated range by this fraction of its width, and still be plausible.
_RANGE_MARGIN = 0.1


@dataclass(frozen=True)
class TextArray:
    """Numbers from a text file, which has no dtype.

    Attributes:
        values: float64 of shape `(row_count, column_count)`.
        has_decimals: Whether a number is written with a decimal separator or an exponent.
    """

    values: np.ndarray
    has_decimals: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return self.values.shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `values`."""
        return self.values.dtype


def read_text_samples(path: Path, graph: Graph) -> dict[str, TextArray | np.ndarray]:
    """Reads a table with one sample in each row. Returns the inputs, and any labels or expected outputs, by key."""
    table = _read_table(path)
    input_sizes = [math.prod(graph.tensors[index].shape) for index in graph.inputs]
    output_sizes = [math.prod(graph.tensors[index].shape) for index in graph.outputs]
    with prefix_errors(path):
        columns = _group_columns(table, sum(input_sizes))
        features = columns.pop(Role.INPUT)
        if len(input_sizes) == 1 and len(features) == 1 and len(table.numbers) == input_sizes[0] and not columns:
            # One sample, with one value on each line.
            return {"input_0": _select_numbers(table, features)}
        require(
            len(features) == sum(input_sizes),
            f"a row has {len(features)} features, but the model takes {sum(input_sizes)}; remove other columns,"
            " or add a header that names the column of labels 'label' and those of expected outputs 'output_0'...",
        )
        arrays: dict[str, TextArray | np.ndarray] = {}
        arrays.update(_split_columns(table, features, "input", input_sizes))
        if outputs := columns.get(Role.OUTPUT):
            require(
                len(outputs) == sum(output_sizes),
                f"a row has {len(outputs)} expected outputs, but the model computes {sum(output_sizes)}",
            )
            arrays.update(_split_columns(table, outputs, "output", output_sizes))
        for role, key in ((Role.LABELS, "labels"), (Role.LABELS_OR_OUTPUT, "y")):
            if role in columns:
                arrays[key] = _select_labels(table, columns[role])
    return arrays


def read_text_array(path: Path, role: Role | None) -> TextArray | np.ndarray:
    """Reads a table that holds one array. Labels may be class names, or named columns among others."""
    table = _read_table(path)
    columns = _get_data_columns(table)
    with prefix_errors(path):
        if role not in (Role.LABELS, Role.LABELS_OR_OUTPUT):
            return _select_numbers(table, columns)
        label_columns = _find_columns(table, Role.LABELS) or _find_columns(table, Role.LABELS_OR_OUTPUT)
        return _select_labels(table, label_columns or columns)


def convert_text_array(key: str, text: TextArray, tensor: Tensor, prefer_quantized: bool) -> np.ndarray:
    """Returns `text` as float64 real values, or as integers of the dtype of `tensor`.

    Whole numbers for a quantized tensor are quantized values or real values, whichever range they fit.
    If they fit both, a decimal point makes them real values, and `prefer_quantized` quantized values.

    Raises:
        HeliajaxError: Whole numbers fit neither range, or fit both and nothing decides.
    """
    values = text.values
    if tensor.dtype.kind == "f":
        return values
    is_whole = bool(np.isfinite(values).all() and (values == np.floor(values)).all())
    minimum, maximum = values.min(), values.max()
    qmin, qmax = (0, 1) if tensor.dtype.kind == "b" else (np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
    fits_dtype = is_whole and qmin <= minimum and maximum <= qmax
    found = f"{key} holds numbers from {minimum:g} to {maximum:g}"
    if tensor.grid is None:
        require(fits_dtype, f"{found}; the model takes whole numbers of type {tensor.dtype}")
        return values.astype(tensor.dtype)
    if not is_whole:
        return values

    real_min, real_max = tensor.dequantize(np.array([qmin, qmax], tensor.dtype))
    margin = _RANGE_MARGIN * (real_max - real_min)
    fits_real_range = real_min - margin <= minimum and maximum <= real_max + margin
    ranges = f"quantized {tensor.dtype} values ({qmin} to {qmax})", f"real values ({real_min:g} to {real_max:g})"
    require(
        fits_dtype or fits_real_range,
        f"{found}, which are neither {' nor '.join(ranges)}; apply the preprocessing that the model was trained with",
    )
    if not fits_dtype or (fits_real_range and text.has_decimals and not prefer_quantized):
        return values
    readings_agree = (real_min, real_max) == (qmin, qmax)
    if fits_real_range and not prefer_quantized and not readings_agree:
        raise HeliajaxError(
            f"{found}, which could be {' or '.join(ranges)}; write real values with a decimal point,"
            f" or save quantized values as {tensor.dtype} with numpy.save"
        )
    return values.astype(tensor.dtype)


def _read_table(path: Path) -> Table:
    return read_table(path, lambda name: get_role(name) is not None)


def _find_columns(table: Table, role: Role) -> list[int]:
    return [column for column, name in enumerate(table.header or ()) if get_role(name) is role]


def _get_data_columns(table: Table) -> list[int]:
    """Returns every column except empty ones and a leading column of row numbers or identifiers."""
    empty_columns = {column for column, cells in table.text_columns.items() if not any(cells)}
    columns = [column for column in range(table.numbers.shape[1]) if column not in empty_columns]
    has_index_column = table.header and len(columns) > 1 and table.header[columns[0]].lower() in _INDEX_COLUMN_NAMES
    return columns[1:] if has_index_column else columns


def _group_columns(table: Table, feature_count: int) -> dict[Role, list[int]]:
    """Returns the columns of each role. Those that the header does not name otherwise are `Role.INPUT`."""
    features = _get_data_columns(table)
    groups = {}
    for role in (Role.LABELS, Role.OUTPUT, Role.LABELS_OR_OUTPUT):
        columns = _find_columns(table, role)
        if role is Role.LABELS_OR_OUTPUT and table.header and len(features) == feature_count:
            # Here `y` is a coordinate, as in the header x,y,z.
            columns = [column for column in columns if not _is_coordinate(table.header, column)]
        if columns:
            groups[role] = columns
            features = sorted(set(features).difference(columns))
    numeric_features = [column for column in features if column not in table.text_columns]
    if table.header and len(numeric_features) == feature_count:
        # The other columns hold text such as file names or remarks.
        features = numeric_features
    if table.header and len(features) > feature_count:
        names = format_keys(table.header[column] for column in features)
        raise HeliajaxError(
            f"a row has {len(features)} features ({names}), but the model takes {feature_count};"
            " remove other columns, and name the column of labels 'label'"
        )
    return {Role.INPUT: features} | groups


def _is_coordinate(header: Sequence[str], column: int) -> bool:
    """Returns whether a column is named `y` or `y3`, and another is named `x` or `x3`."""
    name = header[column].lower()
    return name.startswith("y") and "x" + name[1:] in map(str.lower, header)


def _split_columns(table: Table, columns: list[int], prefix: str, sizes: list[int]) -> dict[str, TextArray]:
    """Divides `columns` among the model's inputs or outputs, in order."""
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return {
        f"{prefix}_{position}": _select_numbers(table, columns[start:stop])
        for position, (start, stop) in enumerate(bounds)
    }


def _select_numbers(table: Table, columns: list[int]) -> TextArray:
    return TextArray(table.get_numbers(columns), bool(table.has_decimals[columns].any()))


def _select_labels(table: Table, columns: list[int]) -> TextArray | np.ndarray:
    """Returns class names as an array of strings, and anything else as numbers."""
    if len(columns) == 1 and columns[0] in table.text_columns:
        return np.array(table.text_columns[columns[0]], np.dtypes.StringDType())
    return _select_numbers(table, columns)
