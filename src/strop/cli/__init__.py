"""The `strop` command. It parses and prints; the work is done below it.

Commands import what they need when they run, so that `--help` answers at once.
"""

import os
import signal
import sys
import warnings
from typing import Annotated

import typer

import strop
from strop.cli import bench, compile, database, explain, forecast, profile, run, tasks, tune
from strop.cli.options import with_model_options
from strop.errors import InputError, StropError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    tasks.tasks,
    tune.tune,
    compile.compile,
    run.run,
    bench.bench,
    profile.profile,
    explain.explain,
    forecast.forecast,
):
    app.command()(with_model_options(command))
app.add_typer(database.app, name="db")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"strop {strop.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Strop tunes ONNX models into fast native code. Start with: strop tune zoo:resnet18"""


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin, which would disturb timings
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message)
    try:
        app(prog_name="strop")
    except KeyboardInterrupt:
        sys.exit(130)
    except (StropError, MemoryError) as error:
        _complain("error", error if isinstance(error, StropError) else f"out of memory ({error}). Use smaller shapes.")
        sys.exit(2 if isinstance(error, InputError) else 1)


def _complain(kind: str, message: object) -> None:
    from strop.cli.output import printable

    print(f"{kind}:", "\n".join(map(printable, str(message).split("\n"))), file=sys.stderr)
