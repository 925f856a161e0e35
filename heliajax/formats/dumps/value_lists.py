"""Collects the numbers that a text prints under one label, and orders them by their printed indices."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from heliajax.errors import HeliajaxError, require


@dataclass
class Segment:
    """Numbers that follow one label, index or address.

    Attributes:
        index: The printed index or address, such as `[0][3]` or `0x2000`, or an empty string.
        tokens: The numbers as printed.
        line_numbers: The line of each token.
    """

    index: str = ""
    tokens: list[str] = field(default_factory=list)
    line_numbers: list[int] = field(default_factory=list)


@dataclass
class ValueList:
    """The numbers under one label or heading.

    Attributes:
        is_list: False for single numbers on separate lines, such as the timings in a log.
    """

    segments: list[Segment] = field(default_factory=lambda: [Segment()])
    is_list: bool = False

    def __len__(self) -> int:
        return sum(len(segment.tokens) for segment in self.segments)

    @property
    def first_line(self) -> int:
        """The line of the first number."""
        return next(segment.line_numbers[0] for segment in self.segments if segment.tokens)

    def start_segment(self, index: str) -> None:
        """Starts a segment at a printed `index`. An empty `index` ends a run of indexed segments."""
        if index or self.segments[-1].index:
            self.segments.append(Segment(index))

    def add_tokens(self, line_number: int, tokens: list[str]) -> None:
        """Appends the numbers of one line to the last segment."""
        self.segments[-1].tokens += tokens
        self.segments[-1].line_numbers += [line_number] * len(tokens)

    def merge_segments(self, sample_size: int, item_size: int) -> Segment:
        """Returns all numbers in index order, for samples of `sample_size` values of `item_size` bytes."""
        merged = Segment()
        for run in self._split_runs():
            for segment in _sort_run(run, max(sample_size, 1), item_size) if run[0].index else run:
                merged.tokens += segment.tokens
                merged.line_numbers += segment.line_numbers
        return merged

    def _split_runs(self) -> Iterator[list[Segment]]:
        """Yields runs of segments with distinct indices. A repeated index starts the next sample."""
        run: dict[str, Segment] = {}
        for segment in self.segments:
            if run and (not segment.index or segment.index in run or "" in run):
                yield list(run.values())
                run = {}
            if segment.tokens:
                run[segment.index] = segment
        if run:
            yield list(run.values())


@dataclass
class ValueLists:
    """The numbers in a text.

    Attributes:
        named: The lists under a tensor's label.
        unnamed: The lists under any other heading.
        mentions: The label, line number and count of numbers of each line that has a label amid prose.
    """

    named: dict[str, ValueList] = field(default_factory=lambda: defaultdict(ValueList))
    unnamed: dict[str, ValueList] = field(default_factory=lambda: defaultdict(ValueList))
    mentions: list[tuple[str, int, int]] = field(default_factory=list)


def _flatten_indices(run: list[Segment]) -> list[int] | None:
    """Returns the row-major offsets of bracketed indices, or `None` unless each axis starts at 0 or 1."""
    indices = [[int(digits) for digits in re.findall(r"\d+", segment.index)] for segment in run]
    if len(set(map(len, indices))) > 1:
        return None
    offsets = [0] * len(run)
    for axis in zip(*indices, strict=True):
        start, stop = min(axis), max(axis) + 1
        if start > 1 and stop - start > 1:
            return None
        offsets = [offset * (stop - start) + index - start for offset, index in zip(offsets, axis, strict=True)]
    return offsets


def _list_offset_candidates(run: list[Segment]) -> Iterator[list[int]]:
    """Yields each possible reading of the printed indices. An address may be decimal or hexadecimal."""
    indices = [segment.index for segment in run]
    if all(index.startswith("[") for index in indices):
        if offsets := _flatten_indices(run):
            yield offsets
    elif not any(index.startswith("[") for index in indices):
        if all(index.isdecimal() for index in indices):
            yield [int(index) for index in indices]
        yield [int(index, 16) for index in indices]


def _sort_run(run: list[Segment], sample_size: int, item_size: int) -> list[Segment]:
    """Sorts segments by index. Raises unless they form whole samples with no gap and no overlap."""
    first_line = run[0].line_numbers[0]
    location = f"lines {first_line} to {run[-1].line_numbers[-1]}"
    value_count = sum(len(segment.tokens) for segment in run)
    require(
        value_count % sample_size == 0,
        f"{location}: the printed indices cover {value_count} values, but one sample has {sample_size};"
        " an index is missing or repeated",
    )
    is_address = not run[0].index.startswith("[")
    for offsets in _list_offset_candidates(run):
        ordered = sorted(zip(offsets, run, strict=True), key=lambda pair: pair[0])
        strides = [(end - start, len(segment.tokens)) for (start, segment), (end, _) in itertools.pairwise(ordered)]
        counts_rows = all(stride == 1 for stride, _ in strides)
        counts_values = all(stride == length for stride, length in strides)
        counts_bytes = is_address and all(stride == length * item_size for stride, length in strides)
        if counts_rows or counts_values or counts_bytes:
            return [segment for _, segment in ordered]
    if is_address and all(len(segment.tokens) % sample_size == 0 for segment in run):
        # A number before each whole sample may be a time or the address of a separate buffer.
        return run
    raise HeliajaxError(f"{location}: the printed indices have a gap or an overlap; print each value once per sample")
