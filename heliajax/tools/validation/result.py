"""The result of a validation, and the verdict that follows from its checks."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from heliajax.device.defects import Finding
from heliajax.formats.atomic_file import StrPath, require_distinct_output, write_atomically
from heliajax.quant import Target
from heliajax.tools.validation.classification import ClassScore
from heliajax.tools.validation.error_metrics import Deviation
from heliajax.tools.validation.references import ReferenceKind
from heliajax.tools.validation.report import render_report
from heliajax.tools.validation.saturation import Saturation

type Verdict = Literal["passed", "failed", "measured only", "nothing compared"]


@dataclass(frozen=True)
class Comparison:
    """The model against one reference.

    Attributes:
        kind: `"given"` outputs, another `"target"`, another quantized `"model"`, or `"float"`.
        decisions_changed: The number of predictions that differ, or `None` if the reference lacks that output.
        changed: `decisions_changed` as a fraction.
        accuracy: The accuracy of the reference on the labels.
        first_changed: The indices of the first samples whose prediction differs.
        outputs: The errors of each output that the reference provides.
    """

    name: str
    kind: ReferenceKind
    decisions_changed: int | None
    changed: float | None
    accuracy: float | None
    first_changed: list[int]
    outputs: list[Deviation]


@dataclass(frozen=True)
class Check:
    """One thing that a validation compared.

    Attributes:
        subject: What was compared with what.
        criterion: The requirement, or `None` if the difference was only measured.
        passed: Whether the criterion was met. Without a criterion, whether there was no difference at all.
    """

    subject: str
    criterion: str | None
    passed: bool

    def __str__(self) -> str:
        if self.criterion is None:
            return f"{self.subject}: {'no difference' if self.passed else 'measured, with no threshold'}"
        return f"{self.subject}: {self.criterion}: {'met' if self.passed else 'NOT MET'}"


@dataclass(frozen=True, repr=False)
class Validation:
    """The result of `validate`. Ratios are fractions from 0 to 1. Without labels, class metrics are `None` or empty.

    Attributes:
        target: The firmware build whose integers were computed.
        samples: The number of samples.
        decisions: The number of predictions: one per sample, or one per row of scores in segmentation.
        accuracy, correct: The fraction and the number of predictions that equal their labels.
        top_k, top_k_accuracy: K, and the fraction of labels among the K highest scores.
        macro_f1, mean_iou: The means over the classes that occur. IoU is computed for segmentation only.
        classes: The name, support, recall, precision, F1 and IoU of each class.
        confusion: A row for each label and a column for each prediction; `None` beyond 1,024 classes.
        first_wrong: The indices of the first samples with an incorrect prediction.
        comparisons: The errors against each reference.
        saturation, saturation_samples: The saturation of each layer, and the number of samples it was measured on.
        state: `"reset"` before each sample or `"carried"` between samples; `None` for a stateless model.
        defects: The layers that the target can compute incorrectly, as in `Model.defects`.
        checks: Everything that was compared, each with its criterion and outcome.
        failures: A message for each criterion that was not met, and for each defect that is certain to occur.
        data_notes: How keys and columns without a standard name were interpreted.
        ignored_keys: The keys of the data that were not read.
    """

    target: Target
    samples: int
    decisions: int
    accuracy: float | None
    correct: int | None
    top_k: int | None
    top_k_accuracy: float | None
    macro_f1: float | None
    mean_iou: float | None
    classes: list[ClassScore]
    confusion: list[list[int]] | None
    first_wrong: list[int]
    comparisons: list[Comparison]
    saturation_samples: int
    saturation: list[Saturation]
    state: str | None
    defects: list[Finding]
    checks: list[Check] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    data_notes: list[str] = field(default_factory=list)
    ignored_keys: list[str] = field(default_factory=list)
    # The files that `save_report` must not overwrite.
    _source_paths: tuple[Path, ...] = field(default=(), compare=False)

    @property
    def verdict(self) -> Verdict:
        """`"passed"`, `"failed"`, `"measured only"` (differences, but no threshold) or `"nothing compared"`."""
        if self.failures:
            return "failed"
        if not self.checks:
            return "nothing compared"
        has_criterion = any(check.criterion is not None for check in self.checks)
        if has_criterion or all(check.passed for check in self.checks):
            return "passed"
        return "measured only"

    @property
    def passed(self) -> bool:
        """Whether something was compared and agreed, and nothing failed."""
        return self.verdict == "passed"

    @property
    def scope(self) -> str:
        """The samples, target and state handling that the verdict applies to, as text."""
        target_fields = ", ".join(f"{name}={value}" for name, value in asdict(self.target).items())
        text = f"{self.samples:,} {'sample' if self.samples == 1 else 'samples'} for target {target_fields}"
        if self.state == "reset":
            return f"{text}; state reset before each sample"
        if self.state == "carried":
            return f"{text}; state carried between samples"
        return text

    def __repr__(self) -> str:
        lines = [*map(str, self.checks), *self.failures]
        if self.accuracy is not None:
            lines.insert(0, f"accuracy: {self.accuracy:.6g}")
        lines += [f"defect {defect.defect} in {defect.node}" for defect in self.defects]
        return "\n  ".join([f"<Validation {self.verdict}: {self.scope}", *lines]) + ">"

    def to_dict(self) -> dict[str, Any]:
        """Returns the attributes, `passed` and `verdict` as plain values, as `heliajax validate --json` prints them."""
        values = asdict(self)
        del values["_source_paths"]
        return {"passed": self.passed, "verdict": self.verdict, **values}

    def save_report(self, path: StrPath, title: str = "Validation") -> None:
        """Writes a self-contained HTML report with plots, atomically.

        Args:
            path: The file to write.
            title: The heading of the page.

        Raises:
            HeliajaxError: If `path` is read-only, or is a file that the validation read.
        """
        require_distinct_output(path, self._source_paths)
        page = render_report(self, title)
        with write_atomically(path) as file:
            file.write(page.encode(errors="replace"))
