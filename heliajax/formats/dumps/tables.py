"""Finds the lists of numbers in a table with a header, as a spreadsheet or pandas saves it."""

import csv
import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass

from heliajax.errors import HeliajaxError, require
from heliajax.formats.dumps.lines import Lines, Prefix, find_head, parse_prefix, remove_prefix
from heliajax.formats.dumps.names import Names
from heliajax.formats.dumps.numbers import DECIMAL_COMMA_NUMBER, Notation, is_number, reject_token, split_tokens
from heliajax.formats.dumps.value_lists import ValueLists

type Rows = list[tuple[int, list[str]]]

_MAX_HEADER_LINES = 30
_MAX_CELLS = 2**23
_LABEL_TITLES = ("tensor", "name", "layer")
_SAMPLE_TITLE = re.compile(r"(?i)(sample|step|run)s?([ _]?(id|no\.?|number|index))?")
_INDEX_TITLE = re.compile(r"(?i)#|idx|index|element|rows?([ _]?(id|no\.?|number|index))?")
_METADATA_TITLE = re.compile(r"(?i)(time|date|cycles|label|note|comment|unnamed).*")
# A class may also be called `no`, so such a column is skipped only if it counts the rows.
_AMBIGUOUS_TITLE = re.compile(r"(?i)|i|n|no\.?|id")
_ELEMENT_TITLE = re.compile(r"(.{0,400}?)[ _.\[(]?(\d{1,9})[\])]?")
_SKIPPED_ROW = re.compile(r"""(?i)["|\s]*(#(?![A-Z/0]{1,8}[!?]|N/A)|//|```|(\w+ )?total|sum\b)""")
# `y[0] = 5, y[1] = 7` is a line of a log, not a header.
_ASSIGNMENT = re.compile(r"\] ?[:=] {0,9}-?\d")
_LOG_LINE = re.compile(r"[^,;|\t]*[^\W\d]\S{0,20} ?[:=] *[\[{]?-?\d")


@dataclass(frozen=True)
class _Header:
    line_index: int
    prefix: Prefix
    delimiter: str
    titles: list[str]


def read_table(lines: Lines, names: Names, notation: Notation) -> ValueLists | None:
    """Returns the lists in the columns of a table, or `None` if the text is not a table."""
    header = _find_header(lines, names, notation)
    if header is None:
        return None
    titles = header.titles
    body = [(number, _remove_log_prefix(text, header.prefix)) for number, text in lines[header.line_index + 1 :]]
    columns = {column: _parse_title(title, names) for column, title in enumerate(titles)}
    labels = {label for label, _ in columns.values() if names.find_index(label) is not None}
    label_column = None
    if not labels:
        label_column = next((column for column in columns if titles[column].lower() in _LABEL_TITLES), None)
        has_labels = any(names.label_pattern.search(text) for _, text in body)
        has_heading = any(_LOG_LINE.match(text[:200]) for _, text in body[:1])
        if label_column is None and (has_labels or has_heading):
            return None
    require(
        len(body) * len(titles) <= _MAX_CELLS,
        f"the table has {len(body)} rows of {len(titles)} cells; the limit is {_MAX_CELLS} cells",
    )
    rows = _sort_rows(_parse_rows(body, header, notation), titles, label_column)
    for column, (label, _) in list(columns.items()):
        cells = [row[column] for _, row in rows if row[column]]
        if column == label_column or (label not in labels and _is_metadata(titles[column], cells, notation)):
            del columns[column]
        elif label == titles[column] and not labels:
            # Titles such as `yes,no,unknown` form one list, from left to right.
            columns[column] = "", None
    _require_consecutive_elements(columns)
    return _collect_values(rows, columns, labels, label_column, notation)


def _remove_log_prefix(text: str, prefix: Prefix) -> str:
    content = remove_prefix(text, prefix)
    return text if content == text else content.lstrip()


def _split_cells(line_number: int, text: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise HeliajaxError(f"line {line_number} is not a row of a table ({error})") from None
    return [cell.strip() for cell in cells]


def _split_cell(cell: str) -> list[str]:
    """Returns the tokens in a cell: one number with a decimal comma, or a list."""
    return [cell.replace(",", ".")] if DECIMAL_COMMA_NUMBER.fullmatch(cell) else split_tokens(cell)


def _is_numeric(cell: str, notation: Notation) -> bool:
    tokens = _split_cell(cell)
    return bool(tokens) and all(is_number(token, notation) for token in tokens)


def _parse_title(title: str, names: Names) -> tuple[str, int | None]:
    """Returns the label of a column, and the element index if the title ends in one."""
    match = _ELEMENT_TITLE.fullmatch(title) if names.find_index(title) is None else None
    return (match[1], int(match[2])) if match else (title, None)


def _is_metadata_title(title: str) -> bool:
    return any(pattern.fullmatch(title) for pattern in (_SAMPLE_TITLE, _INDEX_TITLE, _METADATA_TITLE))


def _is_metadata(title: str, cells: list[str], notation: Notation) -> bool:
    """Returns whether a column holds something other than tensor values."""
    first_cells = cells[:100]
    is_text = 2 * sum(_is_numeric(cell, notation) for cell in first_cells) < len(first_cells)
    if not cells or is_text or _is_metadata_title(title):
        return True
    start = 1 if cells[0] == "1" else 0
    counts_rows = cells == [str(start + row) for row in range(len(cells))]
    return counts_rows and bool(_AMBIGUOUS_TITLE.fullmatch(title))


def _find_header(lines: Lines, names: Names, notation: Notation) -> _Header | None:
    """Returns the line above the first row of numbers that has the most recognized titles."""
    best_header, best_rank = None, (0, 0, 0)
    for line_index, (line_number, text) in enumerate(lines[:_MAX_HEADER_LINES]):
        head = find_head(text[:200])
        prefix = parse_prefix(head)
        neighbours = lines[max(line_index - 1, 0) : line_index] + lines[line_index + 1 : line_index + 2]
        if any(remove_prefix(other, prefix) != other for _, other in neighbours):
            text = _remove_log_prefix(text, prefix)
        else:
            prefix = ()
        delimiter = max("\t;,|", key=text.count)
        if not 0 < len(text) < min(2**22, 2**17 * text.count(delimiter)) or text.count('"') % 2:
            continue
        if _ASSIGNMENT.search(text):
            continue
        titles = _split_cells(line_number, text.removeprefix("# "), delimiter)
        filled = [title for title in titles if title]
        numeric_count = sum(_is_numeric(title, notation) for title in filled)
        # pandas numbers its columns, after an empty cell above the row index.
        is_pandas_header = delimiter != "|" and titles == ["", *map(str, range(len(filled)))]
        if len(filled) < (1 if is_pandas_header else 2):
            continue
        if numeric_count and not is_pandas_header:
            if best_header and 2 * numeric_count >= len(filled) - 1:
                return best_header
            continue
        tensor_count = sum(names.find_index(_parse_title(title, names)[0]) is not None for title in filled)
        known_count = sum(title.lower() in _LABEL_TITLES or _is_metadata_title(title) for title in filled)
        if (rank := (tensor_count, known_count, len(filled))) > best_rank:
            best_header, best_rank = _Header(line_index, prefix, delimiter, titles), rank
    return best_header if best_rank[0] > 1 else None


def _parse_rows(body: Lines, header: _Header, notation: Notation) -> Rows:
    """Returns the rows that contain a number, which excludes units, notes and rulers."""
    rows, width = [], len(header.titles)
    for line_number, text in body:
        cells = [] if _SKIPPED_ROW.match(text) else _split_cells(line_number, text, header.delimiter)
        has_number = any(is_number(token, notation) for cell in cells for token in _split_cell(cell))
        if has_number and cells != header.titles:
            require(not any(cells[width:]), f"line {line_number} has {len(cells)} cells, but the header has {width}")
            rows.append((line_number, cells + [""] * (width - len(cells))))
    return rows


def _read_counter(rows: Rows, titles: list[str], title_pattern: re.Pattern[str]) -> list[int]:
    """Returns the integers in the first column whose title matches, or zeros if there is no such column."""
    for column, title in enumerate(titles):
        if title_pattern.fullmatch(title) and all(re.fullmatch(r"[0-9]{1,18}", row[column]) for _, row in rows):
            return [int(row[column]) for _, row in rows]
    return [0] * len(rows)


def _sort_rows(rows: Rows, titles: list[str], label_column: int | None) -> Rows:
    """Sorts rows by their `sample` and `index` columns. An index that occurs again belongs to the next sample."""
    samples = _read_counter(rows, titles, _SAMPLE_TITLE)
    indices = _read_counter(rows, titles, _INDEX_TITLE)
    index_counts: dict[tuple[int, str], Counter[int]] = defaultdict(Counter)
    keys = []
    for sample, index, (_, row) in zip(samples, indices, rows, strict=True):
        counts = index_counts[sample, "" if label_column is None else row[label_column]]
        keys.append((sample, counts[index], index))
        counts[index] += 1
    for counts in index_counts.values():
        for index, following in itertools.pairwise(sorted(counts)):
            require(following == index + 1, f"the index column skips {index + 1}; add that row, or delete the column")
        [(index, count)] = counts.most_common(1)
        require(count == min(counts.values()), f"the index column repeats {index}; delete that row, or the column")
    if indices == sorted(indices) and samples == sorted(samples):
        return rows
    return [row for _, row in sorted(zip(keys, rows, strict=True), key=lambda pair: pair[0])]


def _require_consecutive_elements(columns: dict[int, tuple[str, int | None]]) -> None:
    """Raises unless the element indices in the titles of each label count up from 0 or 1."""
    elements: dict[str, list[int]] = {}
    for label, element in columns.values():
        if element is not None:
            elements.setdefault(label, []).append(element)
    for label, found in elements.items():
        if len(found) > 1:
            for expected, element in enumerate(sorted(found), min(*found, 1)):
                require(element == expected, f"the columns of {label!r} have index {element} in place of {expected}")


def _collect_values(
    rows: Rows,
    columns: dict[int, tuple[str, int | None]],
    labels: set[str],
    label_column: int | None,
    notation: Notation,
) -> ValueLists:
    lists = ValueLists()
    column_order = sorted(columns, key=lambda column: columns[column][1] or 0)
    first_empty_lines: dict[str, int] = {}
    for line_number, row in rows:
        if label_column is not None:
            first_empty_lines.clear()
        for column in column_order:
            label = columns[column][0] if label_column is None else row[label_column]
            values = (lists.named if label in labels or label_column is not None else lists.unnamed)[label]
            values.is_list = True
            tokens = _split_cell(row[column])
            numbers = [token for token in tokens if is_number(token, notation)]
            if labels and label not in labels:
                values.add_tokens(line_number, numbers)
            elif numbers != tokens:
                reject_token(line_number, next(token for token in tokens if not is_number(token, notation)))
            elif not tokens:
                # One tensor may have fewer values than another, but no value may be missing.
                first_empty_lines.setdefault(label, line_number)
            elif label in first_empty_lines:
                raise HeliajaxError(f"line {first_empty_lines[label]}: a cell among the values is empty")
            else:
                values.add_tokens(line_number, tokens)
    return lists
