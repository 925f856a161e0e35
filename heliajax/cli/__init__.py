"""The `heliajax` command: one module per subcommand.

A module imports JAX and the library inside its function, so that `--help` starts quickly.
"""

import signal
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from heliajax.cli import cut, diff, inspect, optimize, repair, run, validate, vectors
from heliajax.cli.compilation_cache import configure_compilation_cache
from heliajax.cli.output import report_errors

COMMANDS: tuple[Callable[..., None], ...] = (
    inspect.inspect,
    run.run,
    validate.validate,
    vectors.vectors,
    diff.diff,
    repair.repair,
    cut.cut,
    optimize.optimize,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Plain help takes half the time of Rich's.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit status: 0 for success, 1 for a mismatch or a missed threshold, 2 for bad input or nothing to compare.",
)
for _command in COMMANDS:
    app.command()(report_errors(_command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib import metadata

        print(f"heliajax {metadata.version('heliajax')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run quantized .tflite models with the exact integers of TFLite Micro on Cortex-M."""


def _install_signal_handlers() -> None:
    """Makes SIGTERM and SIGHUP raise `KeyboardInterrupt`, as Ctrl-C does, so that unfinished files are removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Windows has no SIGHUP, and under `nohup` it must stay ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.default_int_handler)


def main() -> None:
    """Runs the command line."""
    configure_compilation_cache()
    _install_signal_handlers()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    app(prog_name="heliajax")
