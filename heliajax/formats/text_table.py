"""Reads a table of numbers from CSV or whitespace-separated text, with an optional title, header and comments."""

import array
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from heliajax.errors import HeliajaxError, prefix_errors, require

TEXT_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
MAX_TEXT_BYTES = 2**28
"""The most text that one data set may hold. Unlike NumPy files, text is parsed into memory whole."""

# The layout of a table is inferred from this many leading lines.
_INSPECTED_LINE_COUNT = 64
# A first row of 0, 1, 2... with at least this many cells is the default header of pandas.
_MIN_NUMBERED_HEADER_WIDTH = 4
_DECIMAL_COMMA = re.compile(r"[-+]?\d*,\d+([eE][-+]?\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


class _Line(NamedTuple):
    number: int
    text: str


class _Row(NamedTuple):
    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """The contents of a text file.

    Attributes:
        header: The name of each column, or `None`.
        numbers: float64 of shape `(row_count, column_count)`, with zeros in the text columns.
        text_columns: The cells of each column that does not hold numbers, by column index.
        has_decimals: For each column, whether a number in it is written with a decimal separator or an exponent.
        example_row: A row in which no cell of a text column is a number.
    """

    header: tuple[str, ...] | None
    numbers: np.ndarray
    text_columns: dict[int, list[str]]
    has_decimals: np.ndarray
    example_row: _Row

    def get_numbers(self, columns: Sequence[int]) -> np.ndarray:
        """Returns the values of `columns`, or raises `HeliajaxError` if one of them holds text."""
        for column in columns:
            if column in self.text_columns:
                raise _make_number_error(self.example_row, column)
        return self.numbers if len(columns) == self.numbers.shape[1] else self.numbers[:, columns]


def require_text_size(byte_count: int) -> None:
    """Raises `HeliajaxError` if `byte_count` exceeds `MAX_TEXT_BYTES`."""
    require(
        byte_count <= MAX_TEXT_BYTES,
        f"the text has {byte_count:,} bytes, but the limit is {MAX_TEXT_BYTES:,}; save the data with numpy.savez",
    )


def read_table(path: Path, is_column_name: Callable[[str], bool]) -> Table:
    """Reads the table in a UTF-8 file. Blank lines, `#` comments and titles above the header are skipped.

    Args:
        path: The file.
        is_column_name: Recognizes a header that its lack of numbers does not distinguish from the data.

    Raises:
        HeliajaxError: The file is too large or empty, rows differ in length, or a number is missing or ambiguous.
    """
    with prefix_errors(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        require_text_size(path.stat().st_size)
        lines = (_Line(number, text) for number, text in enumerate(file, 1) if text.strip(' \t\n,;|"\x1a'))
        leading_lines = list(itertools.islice(lines, _INSPECTED_LINE_COUNT))
        require(not any("\0" in line.text for line in leading_lines), "the file is not UTF-8 text; save it as UTF-8")
        content_lines = [line for line in leading_lines if not _is_comment(line)]
        require(content_lines, "the file holds no rows")

        # This line is below any title and header, and above any footer.
        example_line = content_lines[3 * len(content_lines) // 4]
        delimiter = _choose_delimiter(example_line.text)
        (example_row,) = _split_lines([example_line], delimiter)
        header, first_line_number = _find_header(leading_lines, example_row, delimiter, is_column_name)
        data_lines = (
            line
            for line in itertools.chain(leading_lines, lines)
            if line.number >= first_line_number and not _is_comment(line)
        )
        return _parse_rows(header, _split_lines(data_lines, delimiter), example_row)


def _is_comment(line: _Line) -> bool:
    # A spreadsheet's error values, such as #N/A and #DIV/0!, are cells.
    return line.text.lstrip().startswith("#") and not re.match(r"\s*#(N/A|[A-Z/0]+[!?])", line.text)


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return bool(_DECIMAL_COMMA.fullmatch(cell))
    return True


def _choose_delimiter(text: str) -> str | None:
    """Returns the delimiter of a line of data, or `None` for whitespace. A comma may be a decimal separator."""
    unquoted_text = re.sub(r'"[^"]*"', "", text).strip()
    for delimiter in ";\t|,":
        if delimiter in unquoted_text and not (delimiter == "\t" and re.search(r",\s*\t", unquoted_text)):
            return delimiter
    # A single column may hold class names with spaces.
    return None if sum(map(_is_number, text.split())) > 1 else ","


def _split_lines(lines: Iterable[_Line], delimiter: str | None) -> Iterator[_Row]:
    for line in lines:
        if delimiter is None or '"' not in line.text:
            cells = line.text.split(delimiter)
        else:
            try:
                cells = next(csv.reader([line.text], delimiter=delimiter, skipinitialspace=True))
            except csv.Error as error:
                raise HeliajaxError(f"line {line.number} is not valid CSV: {error}") from None
        cells = list(map(str.strip, cells))
        while cells and not cells[-1]:
            cells.pop()
        yield _Row(line.number, cells)


def _find_header(
    lines: list[_Line], example_row: _Row, delimiter: str | None, is_column_name: Callable[[str], bool]
) -> tuple[tuple[str, ...] | None, int]:
    """Returns the column names, if there are any, and the line number of the first row of data."""
    header = None
    for line in lines:
        if line.number >= example_row.line_number:
            break
        # `numpy.savetxt` writes its header as a comment.
        (row,) = _split_lines([_Line(line.number, line.text.lstrip("# "))], delimiter)
        is_header = header is None and (any(map(is_column_name, row.cells)) or _is_numbered_header(row.cells))
        if not _is_comment(line) and not is_header and _is_data(row.cells, example_row.cells):
            return header, line.number
        has_full_width = len(row.cells) == len(example_row.cells)
        if has_full_width and (not _is_comment(line) or any(map(is_column_name, row.cells))):
            header = tuple(row.cells)
    return header, example_row.line_number


def _is_numbered_header(cells: list[str]) -> bool:
    """Returns whether `cells` are column numbers from 0, possibly after the empty name of an index column."""
    has_index_column = cells[:1] == [""]
    names = cells[1:] if has_index_column else cells
    is_long_enough = has_index_column or len(names) >= _MIN_NUMBERED_HEADER_WIDTH
    return is_long_enough and all(name == str(column) for column, name in enumerate(names))


def _is_data(cells: list[str], example_cells: list[str]) -> bool:
    """Returns whether a leading row is data, even if malformed, as opposed to a title or a header."""
    number_count = sum(map(_is_number, cells))
    if len(cells) != len(example_cells):
        return 2 * number_count > len(cells)
    return number_count > 0 or not any(map(_is_number, example_cells))


def _parse_rows(header: tuple[str, ...] | None, rows: Iterable[_Row], example_row: _Row) -> Table:
    column_count = len(example_row.cells)
    text_columns: dict[int, list[str]] = {
        column: [] for column, cell in enumerate(example_row.cells) if not _is_number(cell)
    }
    numbers = array.array("d")
    integer_columns = set(range(column_count))
    comma_parser = _DecimalCommaParser()
    for row in rows:
        require(
            len(row.cells) == column_count,
            f"line {row.line_number} has {len(row.cells)} values,"
            f" but line {example_row.line_number} has {column_count}",
        )
        for column, cells in text_columns.items():
            cells.append(row.cells[column])
            row.cells[column] = "0"
        try:
            numbers.fromlist(list(map(float, row.cells)))
        except ValueError:
            numbers.fromlist(comma_parser.parse_row(row))
        if integer_columns and re.search("[.,eE]", "".join(row.cells)):
            integer_columns = {column for column in integer_columns if row.cells[column].lstrip("+-").isdigit()}
    comma_parser.require_unambiguous()
    has_decimals = ~np.isin(np.arange(column_count), list(integer_columns))
    return Table(header, np.frombuffer(numbers).reshape(-1, column_count), text_columns, has_decimals, example_row)


class _DecimalCommaParser:
    """Parses numbers with a decimal comma, and rejects a file in which the comma may separate thousands."""

    def __init__(self) -> None:
        self._ambiguous_cell: tuple[int, str] | None = None
        self._has_decimal_comma = False

    def parse_row(self, row: _Row) -> list[float]:
        for column, cell in enumerate(row.cells):
            if not _is_number(cell):
                raise _make_number_error(row, column)
            if _THOUSANDS_COMMA.fullmatch(cell):
                self._ambiguous_cell = self._ambiguous_cell or (row.line_number, cell)
            elif "," in cell:
                self._has_decimal_comma = True
        return [float(cell.replace(",", ".")) for cell in row.cells]

    def require_unambiguous(self) -> None:
        if self._ambiguous_cell and not self._has_decimal_comma:
            line_number, cell = self._ambiguous_cell
            raise HeliajaxError(
                f"line {line_number}: the comma in {cell!r} may be a decimal or a thousands separator;"
                " write numbers with a decimal point and no thousands separator"
            )


def _make_number_error(row: _Row, column: int) -> HeliajaxError:
    return HeliajaxError(f"line {row.line_number}, column {column + 1}: {row.cells[column][:40]!r} is not a number")
