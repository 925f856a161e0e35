"""Applies thresholds to the measurements of a validation, and records what was compared and what failed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from heliajax.errors import require
from heliajax.graph import Graph
from heliajax.tools.validation.classification import get_output_qparams
from heliajax.tools.validation.error_metrics import Deviation
from heliajax.tools.validation.result import Check, Comparison, Validation

# A check, and the messages to report if it has a criterion that is not met.
type _Outcome = tuple[Check, list[str]]


@dataclass(frozen=True)
class Thresholds:
    """The limits that `validate` takes. A measurement equal to its limit passes."""

    min_accuracy: float | None
    max_error: float | None
    max_changed: float | None
    max_saturation: float | None

    def __post_init__(self) -> None:
        for name in ("min_accuracy", "max_changed", "max_saturation"):
            limit = getattr(self, name)
            require(limit is None or 0 <= limit <= 1, f"{name} is {limit}; it must be a fraction from 0 to 1")
        require(
            self.max_error is None or 0 <= self.max_error < math.inf,
            f"max_error is {self.max_error}; it must be finite, and 0 or more",
        )

    def require_measurements(
        self, *, has_labels: bool, has_reference: bool, has_reference_scores: bool, measures_saturation: bool
    ) -> None:
        """Raises if a threshold has no measurement to apply to."""
        needs_reference = "needs outputs in the data (output_0...) or something to compare against"
        require(self.min_accuracy is None or has_labels, "a minimum accuracy needs labels, and the data has none")
        require(self.max_error is None or has_reference, f"a maximum error {needs_reference}")
        require(self.max_changed is None or has_reference_scores, f"a maximum of changed predictions {needs_reference}")
        require(
            self.max_saturation is None or measures_saturation,
            "a maximum saturation needs samples, and a quantized tensor to measure",
        )


def apply_checks(result: Validation, graph: Graph, thresholds: Thresholds, scores_index: int) -> Validation:
    """Returns `result` with its `checks` and `failures`. `scores_index` is the output that predicts the class."""
    outcomes = [*_check_accuracy(result, thresholds.min_accuracy)]
    for comparison in result.comparisons:
        outcomes += _check_predictions(result, comparison, thresholds.max_changed)
        for deviation in comparison.outputs:
            if comparison.kind == "given" and not _is_relaxed(result, graph, deviation, thresholds, scores_index):
                outcomes.append(_check_equality(graph, comparison, deviation))
            else:
                outcomes.append(_check_error(comparison, deviation, thresholds.max_error))
    outcomes += _check_saturation(result, thresholds.max_saturation)

    # With nothing to compare, the defect table is the only evidence, and the firmware's release is not known.
    failures = [*_describe_certain_defects(result, include_fixed=not outcomes)]
    for check, messages in outcomes:
        if check.criterion is not None and not check.passed:
            failures += messages
    return replace(result, checks=[check for check, _ in outcomes], failures=failures)


def _is_relaxed(
    result: Validation, graph: Graph, deviation: Deviation, thresholds: Thresholds, scores_index: int
) -> bool:
    """Returns whether a threshold replaces the requirement that an output equals its expected values.

    A threshold that may have been meant for another reference or another output does not.
    """
    if len(result.comparisons) > 1:
        return False
    if thresholds.max_changed is not None and deviation.output == scores_index:
        return True
    if thresholds.max_error is None:
        return False
    return len(graph.outputs) == 1 or thresholds.max_error < _get_real_range(graph, deviation.output)


def _get_real_range(graph: Graph, output_index: int) -> float:
    """Returns the width of an output's range in real units. Indices and booleans have no real units, and give 0."""
    qparams = get_output_qparams(graph, output_index)
    if qparams:
        return float(qparams.scale) * (qparams.high - qparams.low)
    is_float = graph.tensors[graph.outputs[output_index]].dtype.kind == "f"
    return math.inf if is_float else 0.0


def _check_accuracy(result: Validation, min_accuracy: float | None) -> Iterator[_Outcome]:
    if result.accuracy is None:
        return
    subject = "predictions against the labels"
    if min_accuracy is None:
        yield Check(subject, None, result.correct == result.decisions), []
        return
    message = f"accuracy is {result.accuracy:.6g} ({result.correct} of {result.decisions}), below {min_accuracy:.12g}"
    yield Check(subject, f"accuracy at least {min_accuracy:.12g}", bool(result.accuracy >= min_accuracy)), [message]


def _check_predictions(result: Validation, comparison: Comparison, max_changed: float | None) -> Iterator[_Outcome]:
    if max_changed is None or comparison.changed is None:
        return
    check = Check(
        subject=f"predictions against {comparison.name}",
        criterion=f"a fraction of at most {max_changed:.12g} changed",
        passed=bool(comparison.changed <= max_changed),
    )
    count = f"{comparison.decisions_changed} of {result.decisions}"
    yield check, [f"{count} predictions differ from {comparison.name}, a fraction above {max_changed:.12g}"]


def _check_equality(graph: Graph, comparison: Comparison, deviation: Deviation) -> _Outcome:
    is_quantized = graph.tensors[graph.outputs[deviation.output]].grid is not None
    check = Check(
        subject=f"output_{deviation.output} against {comparison.name}",
        criterion="equal quantized values" if is_quantized else "equal values",
        passed=deviation.differing_values == 0,
    )
    if check.passed:
        return check, []
    message = (
        f"output_{deviation.output} differs from {comparison.name} in {deviation.differing_values} of"
        f" {deviation.values} values, first in sample {deviation.first_differing[0]}"
    )
    return check, [message]


def _check_error(comparison: Comparison, deviation: Deviation, max_error: float | None) -> _Outcome:
    subject = f"output_{deviation.output} against {comparison.name}"
    if max_error is None:
        return Check(subject, None, deviation.max_error == 0), []
    message = (
        f"output_{deviation.output} differs from {comparison.name} by up to {deviation.max_error:.6g},"
        f" above {max_error:.12g}"
    )
    return Check(subject, f"error at most {max_error:.12g}", bool(deviation.max_error <= max_error)), [message]


def _check_saturation(result: Validation, max_saturation: float | None) -> Iterator[_Outcome]:
    if max_saturation is None:
        return
    messages = [
        f"{layer.name} saturates in {layer.saturated:.6g} of its values, above {max_saturation:.12g}"
        for layer in result.saturation
        if layer.saturated > max_saturation
    ]
    subject = f"saturation of {len(result.saturation)} tensors"
    yield Check(subject, f"a fraction of at most {max_saturation:.12g} saturated", not messages), messages


def _describe_certain_defects(result: Validation, include_fixed: bool) -> Iterator[str]:
    """Yields a message for each defect that occurs on any input and with any compiler.

    `include_fixed` adds those that only releases older than the target's have.
    """
    for defect in result.defects:
        # A streaming defect affects only state that carries over from an earlier invocation.
        is_reached = result.state == "carried" or not defect.streamed
        finding = replace(defect, status="present") if include_fixed else defect
        if is_reached and finding.is_certain:
            advice = "; heliajax repair rewrites this layer" if defect.repairable else ""
            yield f"core {result.target.core} computes this model incorrectly: {defect}{advice}"
