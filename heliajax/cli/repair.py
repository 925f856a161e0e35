"""`heliajax repair`."""

from pathlib import Path
from typing import Annotated

import typer

from heliajax.cli import options
from heliajax.cli.output import MISMATCH, print_json, print_line


def repair(
    model: options.ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.tflite", help="The file to write.")],
    json: options.Json = False,
    runtime: options.Runtime = None,
    rounding: options.Rounding = None,
    core: options.Core = None,
    multipliers: options.Multipliers = None,
) -> None:
    """Rewrite the layers that trigger a device defect into layers that give the same integers.

    Layers that have no rewrite are listed, and the exit status is then 1.
    """
    output = output.expanduser()
    options.require_safe_output(output, model)
    import heliajax
    from heliajax.tools.inspection import describe_defect

    target = options.resolve_target(model, rounding, core, multipliers, runtime)
    result = heliajax.repair(model.expanduser(), target=target)
    result.model.save(output)
    if json:
        repaired_entries = [describe_defect(finding) for finding in result.mended]
        unresolved_entries = [describe_defect(finding) for finding in result.left]
        print_json({"output": str(output), "mended": repaired_entries, "left": unresolved_entries})
    else:
        for finding in result.mended:
            print_line(f"repaired: {finding}")
        for finding in result.left:
            print_line(f"unresolved: {finding}", "red")
        print_line(f"Wrote {output}: {len(result.mended)} repaired, {len(result.left)} unresolved")
    if result.left:
        raise typer.Exit(MISMATCH)
