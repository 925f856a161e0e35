"""Maps the names that users give to arrays, files and columns to the canonical keys of a data set.

The canonical keys are `input_0`, `input_1`..., `output_0`, `output_1`... and `labels`.
"""

import enum
import functools
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

from heliajax.errors import HeliajaxError, require
from heliajax.graph import Graph


class Role(enum.Enum):
    """What an array holds, as far as its name tells."""

    INPUT = "input"
    OUTPUT = "output"
    LABELS = "labels"
    LABELS_OR_OUTPUT = "labels or output"


_ROLE_WORDS = {
    Role.INPUT: r"x|in|inputs?|images?|imgs?|features?|samples?|data",
    Role.OUTPUT: r"(?:expected|golden|reference|ref)?(?:out|outputs?)|expected|golden",
    Role.LABELS: r"labels?|class",
    Role.LABELS_OR_OUTPUT: r"y|ytrue|targets?|groundtruth",
}
_SPLIT_WORDS = {"test": r"test(?:ing)?", "validation": r"val(?:id(?:ation)?)?|eval|dev", "train": r"train(?:ing)?"}
"""In order of preference."""

_ANY_SPLIT = "|".join(_SPLIT_WORDS.values())
_ROLE_PATTERNS = {
    role: re.compile(rf"({_ANY_SPLIT})?(?:{words})(?:data)?({_ANY_SPLIT})?") for role, words in _ROLE_WORDS.items()
}
_CANONICAL_KEY = re.compile(r"(input|output)_\d+|labels")
_MAX_LISTED_KEYS = 12


@dataclass(frozen=True)
class ParsedKey:
    """The meaning of a name such as `X_test` or `output1`.

    Attributes:
        role: What the array holds.
        split: `"test"`, `"validation"`, `"train"` or `None`.
        index: The number at the end of the name, or `None`.
    """

    role: Role
    split: str | None = None
    index: int | None = None


@dataclass(frozen=True)
class KeyAssignment:
    """How the arrays of one file or batch are used.

    Attributes:
        source_keys: For each canonical key, the user's key.
        ignored_keys: The keys that are not read, apart from those of another split.
        split: The split that is read.
    """

    source_keys: dict[str, str]
    ignored_keys: tuple[str, ...]
    split: str | None


@functools.lru_cache(1024)
def parse_key(key: str) -> ParsedKey | None:
    """Returns the meaning of a conventional name, or `None`. Case and separators do not matter."""
    match = re.fullmatch(r"(\D*)(\d{1,9})?[\])]?", key)
    if not match:
        return None
    letters = re.sub(r"[\W_]+", "", match[1].lower())
    for role, pattern in _ROLE_PATTERNS.items():
        if words := pattern.fullmatch(letters):
            split_word = words[1] or words[2] or ""
            split = next((name for name, regex in _SPLIT_WORDS.items() if re.fullmatch(regex, split_word)), None)
            return ParsedKey(role, split, int(match[2]) if match[2] else None)
    return None


def get_role(key: str) -> Role | None:
    """Returns the role that a conventional name has, or `None`."""
    parsed = parse_key(key)
    return parsed.role if parsed else None


def format_keys(keys: Iterable[str]) -> str:
    """Returns the first few keys for an error message. Control characters are escaped."""
    listed_keys = list(keys)[:_MAX_LISTED_KEYS]
    return ", ".join(key if key.isprintable() else repr(key) for key in listed_keys) or "no array"


def assign_keys(
    keys: Collection[str], graph: Graph, read_expected: bool, resolve_role: Callable[[str, str], Role]
) -> KeyAssignment:
    """Decides which of the user's `keys` hold the inputs, the expected outputs and the labels.

    Args:
        keys: The keys of one file or batch.
        graph: The model.
        read_expected: Whether to assign expected outputs and labels as well as inputs.
        resolve_role: Takes a key such as `y` and the key of the first input. Returns `Role.LABELS` or `Role.OUTPUT`.

    Raises:
        HeliajaxError: An input is missing, or the assignment is ambiguous.
    """
    parsed_keys = _parse_keys(keys, graph)
    input_splits = {parsed.split for parsed in parsed_keys.values() if parsed.role is Role.INPUT}
    split = None if "input_0" in keys else _choose_split(input_splits, keys)
    other_splits = input_splits - {split}
    # With several splits, a key without one could belong to any of them.
    readable_splits = {split} if other_splits else {split, None}
    candidates = {key: parsed for key, parsed in parsed_keys.items() if parsed.split in readable_splits}

    inputs = {key: parsed for key, parsed in candidates.items() if parsed.role is Role.INPUT}
    source_keys = _assign_canonical_keys(inputs, graph)
    input_keys = [f"input_{position}" for position in range(len(graph.inputs))]
    require(
        source_keys.keys() >= set(input_keys),
        f"found {format_keys(keys)}; the model's inputs need the keys {', '.join(input_keys)}",
    )
    if read_expected:
        expected = {key: parsed for key, parsed in candidates.items() if key not in inputs}
        for key, parsed in expected.items():
            if parsed.role is Role.LABELS_OR_OUTPUT:
                expected[key] = replace(parsed, role=resolve_role(key, source_keys["input_0"]))
        source_keys |= _assign_canonical_keys(expected, graph)

    other_split_keys = {key for key, parsed in parsed_keys.items() if parsed.split in other_splits - {None}}
    accounted_keys = other_split_keys.union(source_keys.values())
    return KeyAssignment(source_keys, tuple(key for key in keys if key not in accounted_keys), split)


def choose_label_key(keys: Collection[str], split: str | None) -> str:
    """Returns the key of the labels in a separate file of labels, for inputs from `split`."""
    if "labels" in keys:
        return "labels"
    if len(keys) == 1:
        return next(iter(keys))
    label_roles = (Role.LABELS, Role.LABELS_OR_OUTPUT)
    parsed_keys = {key: parsed for key in keys if (parsed := parse_key(key))}
    candidates = [key for key, parsed in parsed_keys.items() if parsed.role in label_roles and parsed.split == split]
    require(len(candidates) == 1, f"found {format_keys(keys)}; name the array of labels 'labels'")
    return candidates[0]


def _parse_keys(keys: Collection[str], graph: Graph) -> dict[str, ParsedKey]:
    """Returns the meaning of each key that is conventional, positional, or the name of a model's input or output."""
    input_positions = _get_positions_by_name(graph, Role.INPUT)
    output_positions = _get_positions_by_name(graph, Role.OUTPUT)
    parsed_keys = {}
    for key in keys:
        if key in input_positions and not _CANONICAL_KEY.fullmatch(key):
            parsed_keys[key] = ParsedKey(Role.INPUT, index=input_positions[key])
        elif parsed := parse_key(key):
            parsed_keys[key] = parsed
        elif key in output_positions:
            parsed_keys[key] = ParsedKey(Role.OUTPUT, index=output_positions[key])
    if not any(parsed.role is Role.INPUT for parsed in parsed_keys.values()):
        parsed_keys |= _parse_positional_keys(keys, graph)
    return parsed_keys


def _get_positions_by_name(graph: Graph, role: Role) -> dict[str, int]:
    """Returns the position of each input or output by its tensor name and by its names in the signatures."""
    tensor_indices = graph.inputs if role is Role.INPUT else graph.outputs
    indices_by_name = {graph.names[index]: index for index in tensor_indices}
    for signature in graph.signatures:
        indices_by_name.update(signature.inputs if role is Role.INPUT else signature.outputs)
    return {name: tensor_indices.index(index) for name, index in indices_by_name.items() if index in tensor_indices}


def _parse_positional_keys(keys: Collection[str], graph: Graph) -> dict[str, ParsedKey]:
    """Interprets `arr_0`, `arr_1`... of `numpy.savez` as the inputs, then the labels or every expected output."""
    positional_keys: list[str] = []
    while (key := f"arr_{len(positional_keys)}") in keys:
        positional_keys.append(key)
    input_count, output_count = len(graph.inputs), len(graph.outputs)
    meanings = [ParsedKey(Role.INPUT, index=position) for position in range(input_count)]
    extra_count = len(positional_keys) - input_count
    if extra_count == 1:
        meanings.append(ParsedKey(Role.LABELS_OR_OUTPUT))
    elif extra_count > 1:
        require(
            extra_count == output_count,
            f"found {len(positional_keys)} unnamed arrays for a model with {input_count} inputs and {output_count}"
            " outputs; name them, as in numpy.savez(path, input_0=x, labels=y)",
        )
        meanings += [ParsedKey(Role.OUTPUT, index=position) for position in range(output_count)]
    return dict(zip(positional_keys, meanings, strict=False))


def _choose_split(input_splits: set[str | None], keys: Collection[str]) -> str | None:
    require(
        len(input_splits) <= 1 or None not in input_splits,
        f"found {format_keys(keys)}, of which several could be the inputs; name the one to run input_0",
    )
    return next((split for split in _SPLIT_WORDS if split in input_splits), None)


def _assign_canonical_keys(parsed_keys: dict[str, ParsedKey], graph: Graph) -> dict[str, str]:
    """Returns the user's key for each canonical key. A canonical key takes precedence over its synonyms."""
    tensor_counts = {Role.INPUT: len(graph.inputs), Role.OUTPUT: len(graph.outputs)}
    model_keys = [f"{role.value}_{position}" for role, count in tensor_counts.items() for position in range(count)]
    roles_with_canonical_key = {parsed.role for key, parsed in parsed_keys.items() if _CANONICAL_KEY.fullmatch(key)}
    source_keys: dict[str, str] = {}
    for key, parsed in parsed_keys.items():
        if parsed.role in roles_with_canonical_key and not _CANONICAL_KEY.fullmatch(key):
            continue
        if parsed.role is Role.LABELS:
            canonical_key = "labels"
        else:
            canonical_key = f"{parsed.role.value}_{parsed.index or 0}"
            tensor_count = tensor_counts[parsed.role]
            require(
                parsed.index is not None or tensor_count == 1,
                f"found {format_keys([key])}, but the model has {tensor_count} {parsed.role.value}s;"
                f" name the arrays {parsed.role.value}_0, {parsed.role.value}_1...",
            )
            require(
                canonical_key in model_keys,
                f"found {format_keys([key])}, but the model has only {', '.join(model_keys)}",
            )
        if canonical_key in source_keys:
            both_keys = format_keys([source_keys[canonical_key], key])
            raise HeliajaxError(f"found {both_keys}, which could each be {canonical_key}; give one of them that name")
        source_keys[canonical_key] = key
    return source_keys
