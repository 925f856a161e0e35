"""Reads class names from a file: one per line, one row, a table with indices, or JSON."""

import csv
import json
import re
from collections.abc import Sequence
from pathlib import Path

from heliajax.errors import HeliajaxError, prefix_errors, require

MAX_FILE_BYTES = 2**26

_DELIMITERS = "\t;,"
# `0 cat`, `0: cat`, `0. cat`, `0) cat` or `0 = cat`.
_INDEXED_LINE = re.compile(r"([0-9]{1,7})(?:\s*[:=]\s*|[.)]?\s+)(.+)")
_INDEX = re.compile(r"[0-9]{1,7}(\.0+)?")
_NAME_HEADER = re.compile(r"(class|label|category|display)?[ _]?names?|class(es)?|labels?|category", re.IGNORECASE)


def read_class_names(path: Path, class_count: int | None) -> list[str]:
    """Returns the class names in the UTF-8 file `path`, in class order.

    Args:
        class_count: The number of classes of the model, if known. It tells a header line from a name.

    Raises:
        HeliajaxError: If the file is too large, is not UTF-8, or is ambiguous.
    """
    with path.open("rb") as file:
        contents = file.read(MAX_FILE_BYTES + 1)
    with prefix_errors(path):
        require(len(contents) <= MAX_FILE_BYTES, f"a file of class names must be at most {MAX_FILE_BYTES >> 20} MiB")
        try:
            text = contents.decode("utf-8-sig").strip()
            names = _parse_json(text) if re.match(r'[\[{]\s*"', text) else _parse_lines(text, class_count)
        except UnicodeDecodeError as error:
            raise HeliajaxError(f"byte {error.start} is not UTF-8; save the class names as UTF-8 text") from None
        except (csv.Error, json.JSONDecodeError, RecursionError) as error:
            raise HeliajaxError(f"cannot parse the class names: {error}") from None
        require(names, "the file holds no class names")
    # No-break spaces would keep a name from matching the same name in a file of labels.
    return [" ".join(name.split()) for name in names]


def _parse_json(text: str) -> list[str]:
    """Parses a list of names, an object from indices to names, or an object from names to indices."""
    document = json.loads(text)
    values = document.values() if isinstance(document, dict) else document
    has_string_values = all(isinstance(value, str) for value in values)
    if isinstance(document, list):
        require(has_string_values, "a JSON list of class names must hold only strings")
        return document
    if has_string_values:
        names = _sort_by_index(list(document), list(values))
    else:
        names = _sort_by_index([str(value) for value in values], list(document))
    if names is None:
        raise HeliajaxError("a JSON object must map the class indices 0, 1, 2... to names, or names to indices")
    return names


def _parse_lines(text: str, class_count: int | None) -> list[str]:
    lines = [line.strip() for line in text.splitlines()]
    # Spreadsheets save an empty row as delimiters.
    lines = [line for line in lines if line.strip(_DELIMITERS) and not line.startswith("# ")]
    if not lines:
        return []
    delimiter = next((delimiter for delimiter in _DELIMITERS if delimiter in lines[-1]), ",")
    rows = [_split_line(line, delimiter) for line in lines]
    if len(rows) == 1:
        return rows[0]
    if names := _parse_table(rows) or _parse_indexed_lines(lines):
        return names
    # A line that has several cells is one name with commas in it, such as ImageNet's "tench, Tinca tinca".
    names = [row[0] if len(row) == 1 else line for row, line in zip(rows, lines, strict=True)]
    has_header = len(names) - 1 == class_count and _NAME_HEADER.fullmatch(names[0])
    return names[1:] if has_header else names


def _split_line(line: str, delimiter: str) -> list[str]:
    """Returns the non-empty cells of one line."""
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells if cell.strip()]


def _parse_table(rows: list[list[str]]) -> list[str] | None:
    """Returns the names in a table that has a column of class indices, or `None` if there is no such column."""
    index_column = next((column for column, cell in enumerate(rows[-1]) if _INDEX.fullmatch(cell)), None)
    column_count = len(rows[-1])
    if index_column is None or column_count == 1:
        return None
    # Title and header rows come before the first complete row with an index.
    has_index = [len(row) == column_count and bool(_INDEX.fullmatch(row[index_column])) for row in rows]
    body_start = has_index.index(True)
    body = rows[body_start:]
    for row in body:
        require(len(row) == column_count, f"the row {row} must have {column_count} cells, as the last row has")

    name_columns = [column for column in range(column_count) if column != index_column]
    if len(name_columns) > 1:
        header = rows[body_start - 1] if body_start else []
        # The header of an index column can be empty, so count columns from the right.
        titles = dict(zip(reversed(range(column_count)), reversed(header), strict=False))
        name_columns = [column for column in name_columns if _NAME_HEADER.fullmatch(titles.get(column, ""))]
        require(len(name_columns) == 1, f"the table has {column_count} columns; exactly one must have the header name")
    names = _sort_by_index([row[index_column] for row in body], [row[name_columns[0]] for row in body])
    require(names, f"column {index_column + 1} must hold each class index exactly once, counted from 0 or from 1")
    return names


def _parse_indexed_lines(lines: list[str]) -> list[str] | None:
    """Returns the names in lines such as `0 cat`, or `None` if the numbers are part of the names."""
    matches = [match for line in lines if (match := _INDEXED_LINE.fullmatch(line))]
    names = [match[2] for match in matches]
    # The numbers in "1 euro" and "2 euro" are not indices.
    if len(matches) < len(lines) or len(set(names)) == 1:
        return None
    return _sort_by_index([match[1] for match in matches], names)


def _sort_by_index(index_texts: Sequence[str], names: Sequence[str]) -> list[str] | None:
    """Returns `names` in index order, or `None` unless the indices are consecutive from 0 or from 1."""
    if not all(_INDEX.fullmatch(text) for text in index_texts):
        return None
    names_by_index = {int(float(text)): name for text, name in zip(index_texts, names, strict=True)}
    first_index = 0 if 0 in names_by_index else 1
    indices = range(first_index, first_index + len(names))
    if names_by_index.keys() != set(indices):
        return None
    return [names_by_index[index] for index in indices]
