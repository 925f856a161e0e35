"""`heliajax optimize`."""

from pathlib import Path
from typing import Annotated

import typer

from heliajax.cli import options
from heliajax.cli.output import print_json, print_line, print_table

_ROW_LABELS = ("operators", "flash bytes", "planned bytes", "arena bytes")


def optimize(
    model: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.tflite", help="The file to write.")],
    memory_plan: Annotated[
        bool, typer.Option(help="Write an offline memory plan. An interpreter that preserves all tensors refuses one.")
    ] = True,
    json: options.Json = False,
    runtime: options.Runtime = None,
    rounding: options.Rounding = None,
    core: options.Core = None,
    multipliers: options.Multipliers = None,
) -> None:
    """Make a model smaller and cheaper, with the same integers."""
    output = output.expanduser()
    options.require_safe_output(output, model)
    import heliajax

    target = options.resolve_target(model, rounding, core, multipliers, runtime)
    result = heliajax.optimize(model.expanduser(), target=target, memory_plan=memory_plan)
    result.model.save(output)
    if json:
        print_json({"output": str(output), "before": result.before._asdict(), "after": result.after._asdict()})
        return
    rows = [
        [label, f"{before:,}", f"{after:,}", f"{after / before - 1:+.1%}" if before else ""]
        for label, before, after in zip(_ROW_LABELS, result.before, result.after, strict=True)
    ]
    print_table(["", ">before", ">after", ">change"], rows)
    print_line(f"Wrote {output}")
