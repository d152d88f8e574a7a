"""The `strop` command. It parses and prints; the work is done below it.

Commands import what they need when they run, so that `--help` answers at once.
"""

import os
import sys
import warnings
from typing import Annotated

import typer

import strop
from strop.cli import bench, compile, database, doctor, explain, forecast, profile, report, run, tasks, tune
from strop.cli.interruption import INTERRUPTED_STATUS
from strop.cli.options import Reporting, with_model_options
from strop.errors import InputError, StropError, shortened
from strop.system.files import NO_ROOM, discard_stdout, is_closed_pipe
from strop.system.signals import treat_termination_as_ctrl_c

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
    report.report,
):
    app.command()(with_model_options(command))
app.command()(doctor.doctor)
app.add_typer(database.app, name="db")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"strop {strop.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """Strop compiles ONNX models into native code, and tunes that code for your machine.

    Start with `strop tune zoo:resnet18`. Then compare the result with ONNX Runtime: `strop bench zoo:resnet18 --vs
    onnxruntime`. `strop COMMAND --help` describes each command.

    A MODEL is an ONNX file, a `.pt2` file from PyTorch, a file on the Hugging Face Hub (`hf://ORG/REPO/FILE`), or a
    built-in model. A model's external data may be of any size, and must lie in the model's folder.

    The built-in models have random weights. They are `zoo:resnet18`, `zoo:resnet50`, `zoo:mobilenet_v2`, `zoo:unet`,
    `zoo:text_encoder` (a transformer with open sizes), `zoo:spectrogram` (long filters on audio), `zoo:image_filter`
    (few channels at full resolution) and `zoo:tiny`.

    A SOURCE is a model, a folder of `.onnx` files, a task file or an AutoTVM log. If one source cannot be read, the
    command reports it, goes on with the others, and exits with status 2. Task files and logs hold no weights, so
    `compile`, `run`, `bench` and `profile` need the model itself.

    Results go to stdout. Progress and warnings go to stderr. The exit status is 0 for success, 2 for bad usage or bad
    input, 130 after Ctrl-C or SIGTERM, and 1 for any other failure.
    """


def main() -> None:
    """Run the command line, and turn errors into short messages and exit statuses."""
    treat_termination_as_ctrl_c()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # its threads spin, which would disturb timings
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the caller
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    reporting = Reporting()
    warnings.showwarning = lambda message, *_, **__: _complain("warning", message, reporting.verbose)
    try:
        try:
            # On Windows, Typer would take a pattern of nodes' names for one of files' names.
            app(prog_name="strop", obj=reporting, windows_expand_args=False)
        finally:
            sys.stdout.flush()  # while a failure can still be reported
    except OSError as error:
        if not is_closed_pipe(error) and error.errno not in NO_ROOM:
            raise
        discard_stdout()  # or Python would try to write the rest when it exits, and fail again
        if error.errno in NO_ROOM:
            _complain("error", f"cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_STATUS)
    except MemoryError as error:
        _complain("error", f"out of memory ({error}). Use smaller shapes.", reporting.verbose)
        sys.exit(1)
    except StropError as error:
        _complain("error", error, reporting.verbose)
        sys.exit(2 if isinstance(error, InputError) else 1)


def _complain(kind: str, message: object, verbose: bool = False) -> None:
    """Print an error or a warning: a screenful at most or, with -v, all of it."""
    whole = message.details if isinstance(message, StropError) else str(message)
    text = whole if verbose else shortened(str(message))
    if text != whole:
        text += "\nAdd -v for the whole message."
    print(f"{kind}:", _for_terminal(text), file=sys.stderr)


def _for_terminal(text: str) -> str:
    from strop.text import printable

    # Later lines are indented, so that a name with a line break cannot pass for a message of its own.
    return "\n  ".join(printable(line.removeprefix("  ")) for line in text.split("\n"))
