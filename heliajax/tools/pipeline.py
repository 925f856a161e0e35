"""Applies a computation to every batch of a data set, on one process or several."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from typing import NamedTuple

import jax

from heliajax.runtime.datasets import Batch, Dataset
from heliajax.tools.multihost import compute_distributed
from heliajax.tools.prefetch import prefetch_groups
from heliajax.tools.progress import show_progress


class Job[T](NamedTuple):
    """A computation on one batch, and the serialization that sends its result to other processes."""

    compute: Callable[[Batch], T]
    encode: Callable[[T], bytes]
    decode: Callable[[bytes], T]


def compute_batches[T](
    dataset: Dataset, job: Job[T], batch_size: int | None, progress: bool, is_divisible: bool
) -> Generator[T, None, None]:
    """Yields the result of `job` for each batch, in order and on every process.

    Args:
        dataset: The samples.
        job: The computation.
        batch_size: The number of samples in a batch, or `None` for the data set's default.
        progress: Whether to show a progress bar.
        is_divisible: Whether batches are independent, so that processes can divide them.
    """
    process_count = jax.process_count() if is_divisible else 1
    process_index = jax.process_index() if is_divisible else 0

    def should_read(batch_index: int) -> bool:
        # Every process reads the first batch, to verify that all have the same data.
        return batch_index == 0 or batch_index % process_count == process_index

    with ExitStack() as stack:
        batches = stack.enter_context(closing(dataset.read_batches(batch_size, should_read)))
        groups = stack.enter_context(closing(prefetch_groups(batches, process_count)))
        advance_progress = stack.enter_context(show_progress(dataset.total, progress))
        computed: Iterator[tuple[Batch, T]]
        if process_count == 1:
            computed = ((batch, job.compute(batch)) for (batch,) in groups)
        else:
            messages = compute_distributed(groups, lambda batch: job.encode(job.compute(batch)))
            computed = ((batch, job.decode(message)) for batch, message in messages)
        for batch, result in computed:
            advance_progress(batch.count)
            yield result
