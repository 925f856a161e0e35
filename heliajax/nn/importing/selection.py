"""Options that apply to all layers, or to layers selected by name."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase

from heliajax.errors import require, require_choice

type PerLayer = int | Mapping[str, int]
"""One number for all layers, or one for each name or pattern. Later entries take precedence."""


def select_layers(option: str, keys: Iterable[str], names: Collection[str]) -> list[str]:
    """Returns the `names` that any key matches: exactly, as the start of a path, or as a pattern with `*`.

    Raises:
        HeliajaxError: A key is not a string or matches nothing. The message calls the keys `option`.
    """
    selected = []
    for key in [keys] if isinstance(keys, str) else keys:
        require(isinstance(key, str), f"{option} has the entry {key!r}; it must be the name of a layer")
        if key in names:
            selected.append(key)
            continue
        prefixes = f"{key}.", f"{key}/", f"{key};"
        matches = [name for name in names if name.startswith(prefixes) or fnmatchcase(name, key)]
        require(matches, "\n  ".join([f"{option} names {key!r}, which is none of the layers it can apply to:", *names]))
        selected += matches
    return selected


def resolve_per_layer(option: str, value: PerLayer, names: Collection[str], choices: tuple[int, ...]) -> dict[str, int]:
    """Returns the number that the argument `option=value` assigns to each layer that it selects."""
    if not isinstance(value, Mapping):
        require_choice(option, value, choices)
        return dict.fromkeys(names, value)
    resolved: dict[str, int] = {}
    for key, number in value.items():
        require_choice(option, number, choices)
        resolved |= dict.fromkeys(select_layers(option, [key], names), number)
    return resolved
