"""`heliajax validate`."""

import csv
import os
import re
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from heliajax.cli import options
from heliajax.cli.output import BAD_INPUT, MISMATCH, print_json, print_line
from heliajax.cli.summary import print_validation
from heliajax.errors import require

if TYPE_CHECKING:
    from heliajax.quant import Target


def _parse_fraction(text: str) -> float:
    """Parses `0.9` or `90%`."""
    stripped_text = text.strip()
    divisor = 100 if stripped_text.endswith("%") else 1
    try:
        # Decimal division keeps `90.1%` equal to `0.901`.
        fraction = Decimal(stripped_text.removesuffix("%")) / divisor
        if 0 <= fraction <= 1:
            return float(fraction)
    except ArithmeticError:
        pass
    raise typer.BadParameter(f"{text!r} is not a fraction from 0 to 1; write 0.9 or 90%")


def _create_fraction_option(help_text: str) -> Any:
    return typer.Option(parser=_parse_fraction, metavar="FRACTION", help=help_text)


def _parse_classes(text: str) -> list[str] | Path:
    """Parses `--classes`: the path of a file, or names separated by commas or line ends."""
    rows = csv.reader(text.removeprefix("\ufeff").splitlines(), skipinitialspace=True)
    names = [name.strip() for row in rows for name in row if name.strip()]
    # No model has one class, so a single name is a path. `Path.is_file` raises on a long list of names.
    if len(names) == 1 or os.path.isfile(text):  # noqa: PTH113
        return Path(text).expanduser()
    return names


def _parse_target(text: str, base_target: "Target") -> "Target":
    """Returns `base_target` with the values that `text` names: `tflm`, `m4,float32` or `core=m4`.

    A runtime brings its own rounding and multipliers, unless `text` names those too.
    """
    option_types = {
        "runtime": options.RuntimeChoice,
        "rounding": options.RoundingChoice,
        "core": options.CoreChoice,
        "multipliers": options.MultipliersChoice,
    }
    fields_by_value: dict[str, str] = {}
    for field, option_type in option_types.items():
        fields_by_value |= dict.fromkeys(get_args(option_type), field)
    values = [word for word in re.findall(r"\w+", text.lower()) if word not in option_types]
    require(
        values and set(values) <= fields_by_value.keys(),
        f"--against-target is {text!r}; it must name one or more of {', '.join(fields_by_value)}",
    )
    changes: dict[str, Any] = {fields_by_value[value]: value for value in values}
    require(len(changes) == len(values), f"--against-target is {text!r}; repeat the option for each target")
    if "runtime" in changes:
        base_target = base_target.with_runtime(changes["runtime"])
    elif changes.get("core") == "reference" and base_target.record.library != "cmsis_nn":
        # Ambiq's runtimes have no reference core, so it means the `tflite-micro` package.
        base_target = replace(base_target, runtime="tflm_2026_10")
    return replace(base_target, **changes)


def validate(
    model: options.ModelPath,
    data: options.DataPath,
    labels: Annotated[Path | None, typer.Option(help="A file of labels, if DATA has none.")] = None,
    classes: Annotated[str, typer.Option(metavar="FILE|A,B,...", help="The class names, or a file of them.")] = "",
    scores: Annotated[int, typer.Option(min=0, help="The index of the output that predicts the class.")] = 0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Also report the top-K accuracy.")] = None,
    against: Annotated[
        list[Path] | None, typer.Option(help="A float or quantized .tflite file to compare with. Repeatable.")
    ] = None,
    against_target: Annotated[
        list[str] | None, typer.Option(help="Another target to compare with: `helia_aot`, `m4,single`... Repeatable.")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE.html", help="Write an HTML report.")] = None,
    min_accuracy: Annotated[float | None, _create_fraction_option("The lowest accuracy: 0.9 or 90%.")] = None,
    max_error: Annotated[float | None, typer.Option(help="The largest error of any value, in real units.")] = None,
    max_changed: Annotated[
        float | None, _create_fraction_option("The largest fraction of predictions that may differ.")
    ] = None,
    max_saturation: Annotated[
        float | None, _create_fraction_option("The largest fraction of a layer's values that may saturate.")
    ] = None,
    saturation_samples: Annotated[
        int, typer.Option(min=0, help="The maximum number of samples to measure saturation on.")
    ] = 2048,
    stream: options.Stream = False,
    limit: options.Limit = None,
    batch_size: options.BatchSize = None,
    json: options.Json = False,
    runtime: options.Runtime = None,
    rounding: options.Rounding = None,
    core: options.Core = None,
    multipliers: options.Multipliers = None,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Measure accuracy, errors and saturation on a data set of any size.

    DATA may hold `labels`, and expected outputs as `output_0`, `output_1`... The exit status is 1 if expected outputs
    differ, a threshold is missed or the target computes the model incorrectly, and 2 if there is nothing to compare.
    """
    report_path = report.expanduser() if report else None
    reference_paths = [path.expanduser() for path in against or ()]
    class_names = _parse_classes(classes)
    classes_path = class_names if isinstance(class_names, Path) else None
    # `save_report` checks the files inside a data directory. A report can be rewritten beside them.
    data_file = None if data.expanduser().is_dir() else data
    options.require_safe_output(report_path, model, data_file, labels, classes_path, *reference_paths)
    is_first_process = options.connect_processes(coordinator, processes, process_id)

    import heliajax as hj

    loaded_model = options.load_model(model, rounding, core, multipliers, runtime)
    reference_targets = [_parse_target(text, loaded_model.target) for text in against_target or ()]
    result = hj.validate(
        loaded_model,
        data,
        labels=labels,
        against=[*reference_paths, *reference_targets],
        min_accuracy=min_accuracy,
        max_error=max_error,
        max_changed=max_changed,
        max_saturation=max_saturation,
        scores=scores,
        classes=class_names,
        top_k=top_k,
        saturation_samples=saturation_samples,
        stream=stream,
        limit=limit,
        batch_size=batch_size,
        progress=True,
    )
    # The result is printed first, so that it is not lost if the report cannot be written.
    if json:
        print_json(result.to_dict())
    else:
        print_validation(result)
    if report_path and is_first_process:
        result.save_report(report_path, f"{model.name} on {data.resolve().name}")
    if result.verdict == "failed":
        raise typer.Exit(MISMATCH)
    if result.verdict == "nothing compared":
        print_line("error: nothing was compared, so the model is not validated", "red", stderr=True)
        raise typer.Exit(BAD_INPUT)
