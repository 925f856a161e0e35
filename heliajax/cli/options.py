"""The arguments and options that the commands share."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from heliajax.errors import HeliajaxError, require
from heliajax.formats.atomic_file import require_distinct_output, require_writable_file

if TYPE_CHECKING:
    from heliajax.quant import Target
    from heliajax.runtime.model import Model


DATA_FORMATS = (
    "A .npz file (keys input_0, input_1..., or x, x_test or arr_0), a .npy, .csv, .tsv or .txt file,"
    " or a directory of data files."
)

ModelPath = Annotated[
    Path,
    typer.Argument(metavar="MODEL", help="A fully quantized .tflite file, or a C array of one (.c, .cc, .cpp, .h)."),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

DataPath = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_FORMATS)]
Stream = Annotated[
    bool,
    typer.Option("--stream", help="Treat samples as time steps: carry the model's state instead of resetting it."),
]
Limit = Annotated[int | None, typer.Option(min=1, help="Stop after this many samples.")]
BatchSize = Annotated[int | None, typer.Option(min=1, help="Samples in memory at once. Does not affect the result.")]
Coordinator = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="For several machines: the address of process 0.")
]
Processes = Annotated[int | None, typer.Option(min=1, help="The number of processes.")]
ProcessId = Annotated[int | None, typer.Option(min=0, help="The index of this process, from 0.")]

# The choices repeat those of `Target`, whose package imports JAX.
RuntimeChoice = Literal["helia_rt", "helia_aot", "tflm", "tflm_2026_10"]
RoundingChoice = Literal["double", "single"]
CoreChoice = Literal["m55", "m4", "portable", "reference"]
MultipliersChoice = Literal["float64", "float32"]

# An option that is not on the command line is `None`, so that it gives way to a stored target.
Runtime = Annotated[
    RuntimeChoice | None,
    typer.Option(help="The runtime that the firmware uses.", show_default="helia_rt", case_sensitive=False),
]
Rounding = Annotated[
    RoundingChoice | None,
    typer.Option(help="How the firmware's kernels round.", show_default="the runtime's", case_sensitive=False),
]
Core = Annotated[
    CoreChoice | None,
    typer.Option(
        help="The device library's code path, or TFLite Micro's reference kernels.",
        show_default="m55",
        case_sensitive=False,
    ),
]
Multipliers = Annotated[
    MultipliersChoice | None,
    typer.Option(
        help="float32 for heliaRT up to 2.2, and TFLite Micro before mid-October 2026.",
        show_default="float64",
        case_sensitive=False,
    ),
]


def get_target_fields(rounding: Rounding, core: Core, multipliers: Multipliers, runtime: Runtime) -> dict[str, Any]:
    """Returns the arguments of `Target` that are on the command line."""
    values = {"runtime": runtime, "rounding": rounding, "core": core, "multipliers": multipliers}
    return {name: value for name, value in values.items() if value is not None}


def load_model(path: Path, rounding: Rounding, core: Core, multipliers: Multipliers, runtime: Runtime) -> "Model":
    """Loads the model at `path` for its recorded target, as changed by the four options."""
    from heliajax.runtime.loading import load_with_overrides

    return load_with_overrides(path.expanduser(), get_target_fields(rounding, core, multipliers, runtime))


def resolve_target(
    path: Path, rounding: Rounding, core: Core, multipliers: Multipliers, runtime: Runtime
) -> "Target | None":
    """Returns the target that `load_model` would use, or `None` if no option is set."""
    from heliajax.runtime.loading import read_target

    fields = get_target_fields(rounding, core, multipliers, runtime)
    return read_target(path.expanduser(), fields) if fields else None


def require_safe_output(output: Path | None, *inputs: Path | None) -> None:
    """Raises, before any work is done, if the file `output` cannot be written or is one of `inputs`."""
    if output is not None:
        require_writable_file(output)
        # A directory may hold other files besides data. The library checks the files that it reads.
        input_files = [path for path in inputs if path is not None and not path.expanduser().is_dir()]
        require_distinct_output(output, [path.expanduser() for path in input_files])


def connect_processes(coordinator: str | None, processes: int | None, process_id: int | None) -> bool:
    """Connects to the other processes, if the options name any, and returns whether this is process 0."""
    if coordinator is None and processes is None and process_id is None:
        return True
    if coordinator is None or processes is None or process_id is None:
        raise HeliajaxError("several processes need all of --coordinator, --processes and --process-id")
    host, _, port = coordinator.rpartition(":")
    is_valid_port = port.isdecimal() and int(port) < 2**16
    require(host and is_valid_port, f"--coordinator is {coordinator}; it must be HOST:PORT")
    require(process_id < processes, f"--process-id is {process_id}; it must be below --processes, counted from 0")
    import jax

    jax.distributed.initialize(coordinator, processes, process_id, cluster_detection_method="deactivate")
    # The transport logs connections to file descriptor 1, which would corrupt the JSON output.
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    return process_id == 0
