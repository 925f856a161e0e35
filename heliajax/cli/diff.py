"""`heliajax diff`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from heliajax.cli.options import Core, Json, ModelPath, Multipliers, Rounding, Runtime, get_target_fields
from heliajax.cli.output import MISMATCH, print_json, print_line, print_table

if TYPE_CHECKING:
    from heliajax.tools.diff_result import Diff


def _parse_source(argument: str) -> Path | dict[str, Path]:
    """Returns a path, or a mapping for `NAME=FILE`. Either part may itself contain an equals sign."""
    path = Path(argument).expanduser()
    if path.exists() or "=" not in argument:
        return path
    offsets = [offset for offset, character in enumerate(argument) if character == "="]
    splits = [(argument[:offset], Path(argument[offset + 1 :]).expanduser()) for offset in offsets]
    name, path = next((split for split in splits if split[1].exists()), splits[0])
    return {name: path}


def _print_mismatches(result: "Diff") -> None:
    rows = []
    for mismatch in result.mismatches:
        cause = "earlier" if mismatch.inherited else "own"
        counts = mismatch.count, mismatch.size, mismatch.largest
        rows.append((mismatch.position, mismatch.operator, *counts, cause, mismatch.name))
    print_line()
    print_table((">Layer", "Operator", ">Differ", ">Of", ">Largest", "Cause", "Tensor"), rows)


def diff(
    model: ModelPath,
    dumps: Annotated[
        list[str],
        typer.Argument(
            metavar="DUMP...",
            help="The board's results: .npz, .npy, raw .bin, a serial log or CSV, or a directory of them."
            " NAME=FILE says which tensor a file holds.",
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--inputs",
            "-i",
            help="The inputs, if the dump lacks them: another dump, or a directory from `vectors`."
            " The directory's manifest then sets the target.",
        ),
    ] = None,
    stream: Annotated[
        bool | None,
        typer.Option(help="Whether state carried from each sample to the next. Defaults to the manifest's value."),
    ] = None,
    notation: Annotated[
        Literal["decimal", "unsigned", "hex"],
        typer.Option(help="How text shows the int8 value -1: as -1, 255 or ff. 0xff is always accepted."),
    ] = "decimal",
    runtime: Runtime = None,
    rounding: Rounding = None,
    core: Core = None,
    multipliers: Multipliers = None,
    json: Json = False,
) -> None:
    """Compare a board's results with the reference, and name the first layer that differs."""
    from heliajax.tools.diff import compare_dump

    # Only an option on the command line can conflict with the manifest. A default gives way to it.
    target_options = get_target_fields(rounding, core, multipliers, runtime)
    dump_sources = [_parse_source(argument) for argument in dumps]
    input_sources = [_parse_source(argument) for argument in inputs] if inputs else None
    result = compare_dump(model.expanduser(), dump_sources, input_sources, stream, notation, target_options)
    if json:
        print_json(result.as_json())
    else:
        print_line(result)
        if len(result.mismatches) > 1:
            _print_mismatches(result)
    if not result.matches:
        raise typer.Exit(MISMATCH)
