"""Prints a validation as text for a terminal."""

from typing import TYPE_CHECKING

from heliajax.cli.output import print_line, print_table
from heliajax.tools.formatting import format_percent, truncate_name

if TYPE_CHECKING:
    from heliajax.tools.validation.result import Comparison, Validation

_MAX_MATRIX_CLASSES = 16
_MAX_TABLE_ROWS = 10
_VERDICT_STYLES = {"passed": "bold green", "failed": "bold red"}
_VERDICT_ADVICE = {
    "measured only": "Add --min-accuracy, --max-error or --max-changed to get a pass or a failure.",
    "nothing compared": "Give labels, expected outputs (output_0...), --against or --against-target.",
}


def print_validation(result: "Validation") -> None:
    """Prints the measurements, and then the verdict."""
    print_line(f"Samples: {result.samples:,}", "bold")
    if result.accuracy is None:
        print_line("Accuracy: the data has no labels")
    else:
        _print_accuracy(result)
        print_line()
        _print_classes(result)
    for comparison in result.comparisons:
        _print_comparison(comparison, result.decisions)
    if result.saturation:
        _print_saturation(result)
    print_line()
    _print_verdict(result)


def _print_accuracy(result: "Validation") -> None:
    print_line(f"Accuracy: {format_percent(result.accuracy)} ({result.correct:,} of {result.decisions:,})", "bold")
    if result.top_k:
        print_line(f"Top-{result.top_k} accuracy: {format_percent(result.top_k_accuracy)}")
    print_line(f"Macro F1: {format_percent(result.macro_f1)}")
    if result.mean_iou is not None:
        print_line(f"Mean IoU: {format_percent(result.mean_iou)}")


def _print_classes(result: "Validation") -> None:
    """Prints the confusion matrix or, if it is too wide, the classes with the lowest recall."""
    metric_attributes = {">recall": "recall", ">precision": "precision", ">F1": "f1"}
    if result.mean_iou is not None:
        metric_attributes[">IoU"] = "iou"

    rows: list[list[object]] = []
    if result.confusion and len(result.classes) <= _MAX_MATRIX_CLASSES:
        class_scores = result.classes
        headers = ["true \\ predicted", *(f">{index}" for index in range(len(class_scores)))]
        for index, (score, counts) in enumerate(zip(class_scores, result.confusion, strict=True)):
            name = score.name if score.name == str(index) else f"{index} {score.name}"
            rows.append([name, *counts])
    else:
        labelled_classes = [score for score in result.classes if score.support]
        class_scores = sorted(labelled_classes, key=lambda score: score.recall or 0)[:_MAX_TABLE_ROWS]
        headers = ["lowest recall", ">labels"]
        rows = [[score.name, score.support] for score in class_scores]
    for row, score in zip(rows, class_scores, strict=True):
        row.extend(format_percent(getattr(score, attribute)) for attribute in metric_attributes.values())
    print_table([*headers, *metric_attributes], rows)


def _print_comparison(comparison: "Comparison", prediction_count: int) -> None:
    print_line(f"\nAgainst {comparison.name}", "bold")
    if comparison.decisions_changed is not None:
        changed_count = f"{comparison.decisions_changed:,} of {prediction_count:,}"
        print_line(f"Predictions changed: {changed_count} ({format_percent(comparison.changed)})")
    if comparison.accuracy is not None:
        print_line(f"Accuracy of the reference: {format_percent(comparison.accuracy)}")
    rows = []
    for deviation in comparison.outputs:
        differing_count = f"{deviation.differing_values:,} of {deviation.values:,}"
        errors = deviation.max_error, deviation.max_steps, deviation.mean_error, deviation.rms_error
        snr = "-" if deviation.snr_db is None else f"{deviation.snr_db:.1f}"
        rows.append([deviation.output, differing_count, *(f"{error:.4g}" for error in errors), snr])
    headers = ["output", ">values that differ", ">max error", ">in LSBs", ">mean error", ">RMS error", ">SNR, dB"]
    print_table(headers, rows)


def _print_saturation(result: "Validation") -> None:
    saturated_layers = [layer for layer in result.saturation if layer.saturated]
    saturated_layers.sort(key=lambda layer: layer.saturated, reverse=True)
    layer_count = f"{len(saturated_layers)} of {len(result.saturation)}"
    print_line(f"\nSaturation in {result.saturation_samples:,} samples: {layer_count} layers")
    rows = [
        [truncate_name(layer.name), layer.op, *map(format_percent, (layer.saturated, layer.low, layer.high))]
        for layer in saturated_layers[:_MAX_TABLE_ROWS]
    ]
    if rows:
        print_table(["most saturated", "operator", ">saturated", ">at qmin", ">at qmax"], rows)


def _print_verdict(result: "Validation") -> None:
    for note in result.data_notes:
        print_line(f"Data: {note}")
    if result.ignored_keys:
        print_line(f"Keys not read: {', '.join(result.ignored_keys)}")
    for defect in result.defects:
        condition = ", on particular inputs" if defect.data_dependent else ""
        print_line(f"Device defect{condition}: {defect}", "yellow")
    for check in result.checks:
        print_line(f"Compared {check}")
    for failure in result.failures:
        print_line(f"FAILED: {failure}", "bold red")
    if advice := _VERDICT_ADVICE.get(result.verdict):
        print_line(advice)
    style = _VERDICT_STYLES.get(result.verdict, "bold yellow")
    print_line(f"Verdict: {result.verdict.upper()}; {result.scope}", style)
