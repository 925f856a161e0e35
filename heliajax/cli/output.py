"""Terminal output and error reporting for the commands. Names from users' files are printed as plain text."""

import functools
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from heliajax.cli import compilation_cache
from heliajax.errors import HeliajaxError

# Exit statuses, as in `raise typer.Exit(MISMATCH)`.
MISMATCH = 1
BAD_INPUT = 2

_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_REDIRECTED_WIDTH = 1000
_STATE_DESCRIPTIONS = {
    "reset": "State: reset before each sample; --stream carries it from one sample to the next.",
    "carried": "State: carried from each sample to the next.",
}


def _escape_control_characters(value: object) -> str:
    """Returns `value` as text that contains no terminal control sequence."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], str(value))


def _create_console(stderr: bool = False) -> Console:
    """Returns a console that interprets no markup, and that does not wrap lines written to a file or pipe."""
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _REDIRECTED_WIDTH
    return console


def print_line(text: object = "", style: str | None = None, *, stderr: bool = False) -> None:
    """Prints `text` in the Rich `style`."""
    _create_console(stderr).print(_escape_control_characters(text), style=style, soft_wrap=True)


def print_state_mode(state_mode: str | None) -> None:
    """Prints whether a stateful model's state was `"reset"` or `"carried"`. Prints nothing for `None`."""
    if state_mode is not None:
        print_line(_STATE_DESCRIPTIONS[state_mode])


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table. A header that starts with `>` aligns its column to the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for header in headers:
        title = _escape_control_characters(header.removeprefix(">"))
        table.add_column(title, justify="right" if header.startswith(">") else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_escape_control_characters, row))
    _create_console().print(table)


def print_json(value: Any) -> None:
    """Prints strict JSON. NumPy arrays become lists."""
    print(json.dumps(value, indent=2, allow_nan=False, default=lambda array: array.tolist()))


def _show_warning(message: Warning | str, *_location: object, **_options: object) -> None:
    if not compilation_cache.remove_damaged_entry(str(message)):
        print_line(f"warning: {message}", "yellow", stderr=True)


def report_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps `command` so that bad input prints one message and exits with `BAD_INPUT`. Warnings print as one line."""

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("always", compilation_cache.READ_ERROR_PATTERN)
                warnings.showwarning = _show_warning
                return command(**arguments)
        except HeliajaxError as error:
            message = str(error)
        except BrokenPipeError:
            raise
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        print_line(f"error: {message}", "red", stderr=True)
        raise typer.Exit(BAD_INPUT)

    return run_command
