"""`strop report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o


def report(
    sources: o.SourceArguments,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help="The page to write, such as `report.html`.")],
    time: Annotated[
        str | None,
        Option(
            "--time",
            metavar="DURATION",
            help="How long to run each model. The default is 2s for a single model, and 0.2s for each of several.",
        ),
    ] = None,
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Write an HTML page on latency, kernels, tasks and trials.

    The page is one file that needs no network. See docs/reference/report.md.

    \b
    Example:
        strop report zoo:resnet18 -o report.html --time 2s

    With --json, the keys include `path`, `models`, `kernels`, `tasks`, `trials`, `failed_trials`, `current_s` and
    `floor_s`.
    """
    from strop.cli.output import counted, exit_if_any_failed, print_json, say, say_open_dims

    seconds = None if time is None else o.parse_duration(time)
    result = strop.write_report(
        sources, output, time=seconds, inputs=inputs, device=device, db=db, **options, seed=seed
    )
    if as_json:
        print_json(result)
    else:
        counts = {"model": result.models, "kernel": result.kernels, "task": result.tasks, "trial": result.trials}
        say(f"Wrote {output}: {', '.join(counted(number, noun) for noun, number in counts.items())}.")
        say_open_dims(result.open_dims)
    exit_if_any_failed(result.failures)
