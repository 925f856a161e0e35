"""`heliajax inspect`."""

from typing import Annotated, Any

import typer

from heliajax.cli import options
from heliajax.cli.output import print_json, print_line, print_table
from heliajax.tools.formatting import truncate_name


def inspect(
    model: options.ModelPath,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every tensor, multiplier and shift.")] = False,
    json: options.Json = False,
    runtime: options.Runtime = None,
    rounding: options.Rounding = None,
    core: options.Core = None,
    multipliers: options.Multipliers = None,
) -> None:
    """Show each layer's arithmetic, cost, device kernel and defects, which runtimes run it, and what it needs."""
    import heliajax

    target = options.resolve_target(model, rounding, core, multipliers, runtime)
    report = heliajax.inspect(model.expanduser(), target=target)
    if json:
        print_json(report)
        return

    for direction in ("input", "output"):
        for index, tensor in enumerate(report[f"{direction}s"]):
            print_line(f"{direction}_{index}: {_format_tensor(tensor)}")
    print_line()
    _print_layer_tables(report["layers"])
    for index, layer in enumerate(report["layers"]):
        if verbose:
            _print_layer_details(index, layer)
        _print_layer_notes(index, layer)
    _print_runtimes(report)
    _print_totals(report)


def _print_layer_tables(layers: list[dict[str, Any]]) -> None:
    print_table(
        [">#", "layer", "output", ">scale", ">zero", ">multiplier", ">shift"],
        ([index, *_format_arithmetic_cells(layer)] for index, layer in enumerate(layers)),
    )
    print_line()
    print_table(
        [">#", "operator", "kernel", ">MACs", ">weight bytes", ">headroom"],
        ([index, *_format_cost_cells(layer)] for index, layer in enumerate(layers)),
    )
    print_line()


def _print_layer_details(index: int, layer: dict[str, Any]) -> None:
    print_line(f"#{index} {layer['op']} {layer['name']}", "bold")
    for direction in ("input", "output"):
        for tensor in filter(None, layer[f"{direction}s"]):
            print_line(f"  {direction}: {_format_tensor(tensor)}")
    parameters = layer["attributes"] | {"multipliers": layer["multipliers"], "shifts": layer["shifts"]}
    for name, value in parameters.items():
        if value not in (None, []):
            print_line(f"  {name}: {value}")


def _print_layer_notes(index: int, layer: dict[str, Any]) -> None:
    fast_path_note = layer["fast_path"] and f"may take {layer['fast_path']}"
    kernel_note = ": ".join(filter(None, [fast_path_note, layer["note"]]))
    for note in filter(None, [kernel_note, *layer["hints"]]):
        print_line(f"#{index}: {note}")
    for defect in layer["defects"]:
        workaround = "heliajax repair rewrites it" if defect["remedy"] else "there is no rewrite"
        style = "bold red" if defect["status"] == "present" else "yellow"
        print_line(f"#{index}: device defect: {defect['message']}; {workaround}", style)


def _print_runtimes(report: dict[str, Any]) -> None:
    if report["is_float"]:
        print_line("This model has float layers, so its kernels, defects and runtimes were not examined.", "yellow")
        return
    layer_indices = {layer["name"]: index for index, layer in enumerate(report["layers"])}
    print_line()
    for name, entry in report["runtimes"].items():
        is_target = name == report["target"]["runtime"]
        differing = ", ".join(f"#{layer_indices[layer]}" for layer in entry["differing_layers"])
        verdicts = ["runs" if entry["runs"] else "refuses the model"]
        if is_target:
            verdicts.append("the target")
        elif differing:
            verdicts.append(f"can give other integers in {differing}")
        elif entry["runs"] and report["runtimes"][report["target"]["runtime"]]["runs"]:
            verdicts.append("the same arithmetic as the target")
        if entry["defects"]:
            defect_ids = dict.fromkeys(defect["defect"] for defect in entry["defects"])
            verdicts.append(f"unfixed defects {', '.join(defect_ids)}")
        line = f"{name} ({entry['release']}, {entry['rounding']} rounding): {'; '.join(verdicts)}"
        print_line(line, "bold red" if is_target and not entry["runs"] else "")
        for refusal in entry["refusals"]:
            print_line(f"  {refusal}")


def _print_totals(report: dict[str, Any]) -> None:
    activation_bytes = report["peak_activation_bytes"]
    print_line(f"\nMACs: {report['macs']:,}")
    print_line(f"Flash: {report['flash_bytes']:,} bytes, of which {report['weight_bytes']:,} are weights")
    print_line(f"Peak activation memory: {activation_bytes:,} bytes, and {report['state_bytes']:,} of state")
    if report["arena"]:
        print_line(
            "Arena: {total_bytes:,} bytes ({planned_bytes:,} planned and {persistent_bytes:,} persistent);"
            " allocate {required_bytes:,}".format(**report["arena"])
        )
    if not report["is_float"]:
        fixed_count = sum(defect["status"] == "fixed" for defect in report["defects"])
        fixed_note = f" ({fixed_count} only in older releases)" if fixed_count else ""
        print_line(f"Known device defects: {len(report['defects']) or 'none'}{fixed_note}")
    print_line("\n" + "\n".join(report["resolver"]))


def _format_range(values: float | list[float] | None, format_spec: str = "") -> str:
    """Returns one number, or `min..max` for several different ones."""
    if values is None or values == []:
        return ""
    numbers = values if isinstance(values, list) else [values]
    endpoints = sorted({min(numbers), max(numbers)})
    return "..".join(format(endpoint, format_spec) for endpoint in endpoints)


def _format_type(tensor: dict[str, Any]) -> str:
    dimensions = ",".join(map(str, tensor["shape"]))
    return f"{tensor['dtype']}[{dimensions}]"


def _format_tensor(tensor: dict[str, Any]) -> str:
    text = _format_type(tensor)
    if tensor["scale"]:
        text += f", scale {_format_range(tensor['scale'], '.9g')}, zero point {_format_range(tensor['zero_point'])}"
    return f"{text} ({tensor['name']})"


def _format_arithmetic_cells(layer: dict[str, Any]) -> list[str]:
    outputs = layer["outputs"]
    multipliers = layer["multipliers"]
    return [
        truncate_name(layer["name"], 20),
        "\n".join(_format_type(tensor) for tensor in outputs),
        "\n".join(_format_range(tensor["scale"], ".4g") for tensor in outputs),
        "\n".join(_format_range(tensor["zero_point"]) for tensor in outputs),
        _format_range(multipliers) if len(set(multipliers)) <= 1 else f"{len(multipliers)} values",
        _format_range(layer["shifts"]),
    ]


def _format_cost_cells(layer: dict[str, Any]) -> list[str]:
    return [
        layer["op"],
        layer["kernel"] or "",
        f"{layer['macs']:,}" if layer["macs"] else "",
        f"{layer['weight_bytes']:,}" if layer["weight_bytes"] else "",
        "" if layer["headroom_bits"] is None else f"{layer['headroom_bits']:.1f} bits",
    ]
