"""`heliajax vectors`."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from heliajax.cli.options import (
    DATA_FORMATS,
    Core,
    Json,
    ModelPath,
    Multipliers,
    Rounding,
    Runtime,
    Stream,
    resolve_target,
)
from heliajax.cli.output import print_json, print_line, print_state_mode

_GOAL_DESCRIPTIONS = {
    "rounding": "a rounding tie",
    "lowest": "their lower limit",
    "highest": "their upper limit",
}


def vectors(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The output directory.")],
    data: Annotated[
        Path | None,
        typer.Option(help=f"Inputs to use instead of generated ones. {DATA_FORMATS}"),
    ] = None,
    samples: Annotated[
        int | None,
        typer.Option("--samples", "-n", min=1, help="Sample count. Default: up to 32."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the generated inputs.")] = 0,
    stream: Stream = False,
    name: Annotated[str, typer.Option(help="The prefix of C symbols and files. Give each model its own.")] = "golden",
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace files that were modified or that heliajax did not write."),
    ] = False,
    runtime: Runtime = None,
    rounding: Rounding = None,
    core: Core = None,
    multipliers: Multipliers = None,
    json: Json = False,
) -> None:
    """Write reference inputs and outputs, C headers for each layer, and a self-test for firmware."""
    from heliajax import export_vectors

    target = resolve_target(model, rounding, core, multipliers, runtime)
    manifest = export_vectors(
        model.expanduser(),
        output,
        data,
        samples=samples,
        seed=seed,
        stream=stream,
        name=name,
        target=target,
        force=force,
    )
    if json:
        print_json(manifest)
    else:
        _print_summary(manifest, output)


def _print_summary(manifest: dict[str, Any], output_directory: Path) -> None:
    file_count = len(manifest["files"]) + 1  # The manifest does not list itself.
    origin_counts = Counter(manifest["samples"])
    origins = ", ".join(f"{count} {origin}" for origin, count in origin_counts.items())
    print_line(f"Wrote {file_count} files to {output_directory}. Samples: {origins}.")
    if manifest["vectors_directory"] != ".":
        vectors_directory = output_directory / manifest["vectors_directory"]
        print_line(f"{output_directory} holds another model too. For this one, use diff --inputs {vectors_directory}")
    print_state_mode(manifest["state"])

    layer_goals = [layer["samples_at"] for layer in manifest["layers"]]
    for kind, description in _GOAL_DESCRIPTIONS.items():
        is_reached = [bool(goals[kind]) for goals in layer_goals if kind in goals]
        if is_reached:
            print_line(f"Layers that reach {description}: {sum(is_reached)} of {len(is_reached)}.")
    for build in manifest["builds"]:
        verdict = "fails the self-test" if build["fails_on"] else "gives the same outputs on these samples"
        print_line(f"A build with {build['build']} {verdict}.")
