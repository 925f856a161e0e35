"""Reads batches in a background thread while the caller computes."""

import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch_groups[T](items: Iterator[T], group_size: int) -> Generator[tuple[T, ...], None, None]:
    """Yields `items` in groups of `group_size`, and reads exactly one group ahead.

    Closing the generator waits for the pending read, so the caller can then close `items`.
    """
    groups = itertools.batched(items, group_size)

    def read_group() -> tuple[T, ...]:
        return next(groups, ())

    with ThreadPoolExecutor(max_workers=1) as executor:
        pending_group = executor.submit(read_group)
        while group := pending_group.result():
            pending_group = executor.submit(read_group)
            yield group
