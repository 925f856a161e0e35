"""`heliajax cut`."""

from pathlib import Path
from typing import Annotated

import typer

from heliajax.cli import options
from heliajax.cli.output import print_line


def cut(
    model: options.ModelPath,
    tensors: Annotated[list[str], typer.Argument(metavar="TENSOR...", help="The names of the new outputs.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.tflite", help="The file to write.")],
    runtime: options.Runtime = None,
) -> None:
    """Write the part of a model that computes the named tensors, such as the integer part before a float tail."""
    output = output.expanduser()
    options.require_safe_output(output, model)
    from heliajax.runtime.loading import load_with_overrides

    result = load_with_overrides(model.expanduser(), {"runtime": runtime} if runtime else {}, tensors)
    result.save(output)
    print_line(f"Wrote {output}: {len(result.graph.nodes)} operators")
