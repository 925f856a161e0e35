"""The result of `diff`, as text and as JSON. Field names are JSON keys."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

from heliajax.device.defects import Finding
from heliajax.quant import Target
from heliajax.tools.target_variants import Variant

_MAX_LISTED_TENSORS = 6


def format_count(count: int, noun: str) -> str:
    """Returns `count` and `noun`, which is in the plural unless `count` is 1."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


@dataclass(frozen=True)
class Mismatch:
    """A tensor that differs from the reference.

    Attributes:
        name, position, operator: The tensor's name, and the index and operator of the layer that writes it.
        count, size: The number of values that differ, and of all values, over all samples.
        largest: The largest absolute difference, or `None` if that is not finite.
        sample, index, expected, found: The location, reference value and dumped value of the first difference.
        region: For each axis, the lowest and highest index of any value that differs.
        inherited: Whether the layer's output is correct for the incorrect values that the dump has before it.
        suspects: The layers since the previous tensors in the dump, this one included.
    """

    name: str
    position: int
    operator: str
    count: int
    size: int
    largest: int | float | None
    sample: int
    index: tuple[int, ...]
    expected: int | float | str
    found: int | float | str
    region: tuple[tuple[int, int], ...]
    inherited: bool
    suspects: tuple[str, ...]


@dataclass(frozen=True)
class Diff:
    """The result of comparing a dump with the reference.

    Attributes:
        target: The build for which the reference was computed.
        samples: The number of samples.
        compared: The names of the tensors that were compared.
        mismatches: The tensors that differ, in execution order.
        explanations: The other builds, with the fewest changes, that reproduce the whole dump.
        partial: Without an explanation, the builds that reproduce at least the first tensor that differs.
        defects: The known defects of the device library in the suspected layers.
        skipped: A description of each list of numbers or file that was not compared.
        values: The number of values that were compared.
        state: Whether a stateful model's state was reset or carried between samples. `None` for other models.
    """

    target: Target
    samples: int
    compared: tuple[str, ...]
    mismatches: tuple[Mismatch, ...] = ()
    explanations: tuple[Variant, ...] = ()
    partial: tuple[Variant, ...] = ()
    defects: tuple[Finding, ...] = ()
    skipped: tuple[str, ...] = ()
    values: int = 0
    state: Literal["reset", "carried"] | None = None

    @property
    def matches(self) -> bool:
        """Whether no value differs."""
        return not self.mismatches

    @property
    def first(self) -> Mismatch | None:
        """The first tensor that differs."""
        return self.mismatches[0] if self.mismatches else None

    def as_json(self) -> dict[str, Any]:
        """Returns the result as data that `json.dumps` accepts."""
        return {
            "matches": self.matches,
            "first": self.first.name if self.first else None,
            **asdict(self),
            "explanations": [variant.as_json() for variant in self.explanations],
            "partial": [variant.as_json() for variant in self.partial],
        }

    def __str__(self) -> str:
        return "\n".join([*self._describe_verdict(), *self._describe_scope()])

    def _describe_verdict(self) -> Iterator[str]:
        first = self.first
        if first is None:
            tensors, samples = format_count(len(self.compared), "tensor"), format_count(self.samples, "sample")
            yield f"The dump matches: 0 values differ in {tensors} of {samples}."
            return
        yield f"First difference: {first.name} (layer {first.position}, {first.operator})"
        magnitude = f", by up to {first.largest}" if first.largest else ""
        yield f"  {first.count} of {first.size} values differ{magnitude}"
        location = f"sample {first.sample}, index {list(first.index)}"
        yield f"  first at {location}: expected {first.expected}, found {first.found}"
        if first.count > 1:
            slices = ", ".join(f"{start}:{last + 1}" for start, last in first.region)
            yield f"  all within [{slices}]"
        if len(first.suspects) > 1:
            yield f"  any of {len(first.suspects)} layers from {first.suspects[0]} on may be the cause; dump them too"
        for variant in self.explanations:
            yield f"The whole dump is exactly what a build with {variant} gives."
        for variant in self.partial:
            yield f"This tensor, but not the whole dump, is what a build with {variant} gives."
        if not self.explanations and not self.partial:
            yield "No other build gives these values."
        for finding in self.defects:
            advice = "; `heliajax repair` avoids it" if finding.repairable else ""
            yield f"Known device defect in {finding}{advice}"

    def _describe_scope(self) -> Iterator[str]:
        names = ", ".join(self.compared[:_MAX_LISTED_TENSORS])
        if len(self.compared) > _MAX_LISTED_TENSORS:
            names += f" and {len(self.compared) - _MAX_LISTED_TENSORS} more"
        yield f"Compared: {format_count(self.values, 'value')} of {names} in {format_count(self.samples, 'sample')}."
        settings = ", ".join(f"{name} {value}" for name, value in asdict(self.target).items())
        yield f"Target: {settings}."
        if self.state:
            yield "State: reset before each sample." if self.state == "reset" else "State: carried between samples."
        for description in self.skipped:
            yield f"Not compared: {description}."
