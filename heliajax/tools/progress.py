"""Shows a progress bar on standard error."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn


@contextmanager
def show_progress(sample_count: int | None, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Yields a function that advances the bar by a number of samples.

    Args:
        sample_count: The total, or `None` if it is unknown.
        enabled: Whether to draw the bar. It is never drawn unless standard error is a terminal.
    """
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), "samples", TimeElapsedColumn(), TimeRemainingColumn()
    is_visible = enabled and console.is_terminal
    with Progress(*columns, console=console, transient=True, disable=not is_visible) as progress_bar:
        task_id = progress_bar.add_task("", total=sample_count)
        yield functools.partial(progress_bar.advance, task_id)
