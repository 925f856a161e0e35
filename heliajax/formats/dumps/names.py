"""Maps the labels in a dump to tensor indices."""

import difflib
import functools
import re
from collections.abc import Collection

from heliajax.errors import HeliajaxError
from heliajax.graph import Graph

_NUMBERED_LABEL = re.compile(r"(?i)(input|output|tensor)[ _-]?(\d{1,9})")
# In `output 0: 5` the 0 belongs to the label. In `output 0 5` it is a value.
_GENERIC_LABEL = r"(?i:(?:input|output|tensor)(?:_?\d{1,9}|[ -]\d{1,9}(?= {0,9}(?:[:=\[(]|$)))|input|output)"
# A key is also the name of a member of a zip archive, which someone may unpack, and an argument of `numpy.savez`.
_SAFE_KEY = re.compile(r"(?!file$|allow_pickle$|.*(\.\.|/\.|:/))\w[\w./:;+ -]{0,199}", re.ASCII)


class Names:
    """Looks up inputs and computed tensors by name, or as `input_N`, `output_N` or `tensor_<index>`."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        computed = (index for node in graph.nodes for index in node.outputs)
        self.indices = tuple(dict.fromkeys([*graph.inputs, *computed, *graph.outputs]))
        self._by_name = {graph.names[index]: index for index in self.indices}
        self._by_number = {
            "input": dict(enumerate(graph.inputs)),
            "output": dict(enumerate(graph.outputs)),
            "tensor": {index: index for index in self.indices},
        }

    @functools.cached_property
    def keys(self) -> dict[int, str]:
        """The `.npz` key of each tensor: `input_N`, its name where that is safe, or else `tensor_<index>`."""
        keys = {}
        for index in self.indices:
            name = self.graph.names[index]
            is_safe = _SAFE_KEY.fullmatch(name) and not _NUMBERED_LABEL.fullmatch(name)
            keys[index] = name if is_safe else f"tensor_{index}"
        return keys | {index: f"input_{number}" for number, index in enumerate(self.graph.inputs)}

    @functools.cached_property
    def label_pattern(self) -> re.Pattern[str]:
        """A regular expression that finds tensor labels in a line of text."""
        names_with_letters = [name for name in self._by_name if re.search(r"[^\W\d]", name)]
        longest_first = sorted(names_with_letters, key=len, reverse=True)
        alternatives = "|".join([*map(re.escape, longest_first), _GENERIC_LABEL])
        return re.compile(rf"(?<![\w/])(?:{alternatives})(?![\w/])")

    def find_index(self, label: str, all_labels: Collection[str] = ()) -> int | None:
        """Returns the index of the tensor called `label` in a dump that contains `all_labels`, or `None`."""
        if match := _NUMBERED_LABEL.fullmatch(label):
            kind, number = match[1].lower(), int(match[2])
            # Keras names its first input `input_1`. A dump that numbers the inputs also has an `input_0`.
            if label not in self._by_name or f"{kind}_0" in all_labels or kind == "tensor":
                return self._by_number[kind].get(number, self._by_name.get(label))
        if label in self._by_name:
            return self._by_name[label]
        kind = label.lower()
        if kind in ("input", "output") and len(self._by_number[kind]) == 1:
            return self._by_number[kind][0]
        return None

    def get_index(self, label: str, all_labels: Collection[str] = ()) -> int:
        """Returns what `find_index` does, and raises `HeliajaxError` for an unknown label."""
        if (index := self.find_index(label, all_labels)) is not None:
            return index
        label = label[:200]
        if close_matches := difflib.get_close_matches(label, self._by_name, 1):
            advice = f"did you mean {close_matches[0]!r}?"
        else:
            numbered = [f"{kind}_{number}" for kind in ("input", "output") for number in self._by_number[kind]]
            advice = f"use {', '.join(numbered)}, a layer's name or tensor_<index>"
        raise HeliajaxError(f"{label!r} names no input, output or computed tensor of the model; {advice}")
