"""The errors that heliajax raises for bad input."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class HeliajaxError(ValueError):
    """An argument, layer or file that heliajax cannot use. The message names it and the cause."""


class DTypeError(HeliajaxError, TypeError):
    """An array of the wrong type. Arrays are never cast."""


class DefectWarning(UserWarning):
    """A model has a layer on which the device library is wrong. heliajax still gives the right integers."""


@contextmanager
def prefix_errors(subject: object) -> Iterator[None]:
    """Puts the name of a layer or file before the message of any `HeliajaxError` raised inside."""
    try:
        yield
    except HeliajaxError as error:
        error.args = (f"{subject}: {error}",)
        raise


def require(condition: object, message: str) -> None:
    """Raises `HeliajaxError(message)` unless `condition` holds."""
    if not condition:
        raise HeliajaxError(message)


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    """Raises unless `value` is among `choices`, listing them."""
    options = tuple(choices)
    require(value in options, f"{name} is {value!r}; it must be one of {', '.join(map(repr, options))}")
