"""`heliajax run`."""

from pathlib import Path
from typing import Annotated

import typer

from heliajax.cli import options
from heliajax.cli.output import print_json, print_line, print_state_mode
from heliajax.errors import require


def run(
    model: options.ModelPath,
    data: options.DataPath,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.npz", help="The file to write.")],
    dequantize: Annotated[bool, typer.Option("--dequantize", help="Write dequantized float32 values.")] = False,
    compress: Annotated[bool, typer.Option("--compress", help="Compress the file.")] = False,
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
    """Write the device's outputs for every sample, as `output_0`, `output_1`...

    Float data is quantized as the device does it. Integer data must have the model's type.
    """
    output = output.expanduser()
    data = data.expanduser()
    options.require_safe_output(output, model, data)
    require(output.suffix.lower() != ".npy", f"{output}: the outputs are written as an archive; name it .npz")
    is_in_data_directory = output.resolve().parent == data.resolve()
    require(not is_in_data_directory, f"{output} would be read as data next time; write it elsewhere")
    options.connect_processes(coordinator, processes, process_id)
    import heliajax
    from heliajax.runtime.runner import Runner

    loaded_model = options.load_model(model, rounding, core, multipliers, runtime)
    sample_count = heliajax.run(
        loaded_model,
        data,
        output,
        stream=stream,
        dequantize=dequantize,
        compress=compress,
        limit=limit,
        batch_size=batch_size,
        progress=True,
    )
    keys = [f"output_{index}" for index in range(len(loaded_model.outputs))]
    state_mode = Runner(loaded_model, stream).state_mode
    if json:
        print_json({"samples": sample_count, "output": str(output), "keys": keys, "state": state_mode})
    else:
        print_line(f"Wrote {', '.join(keys)} for {sample_count:,} samples to {output}")
        print_state_mode(state_mode)
