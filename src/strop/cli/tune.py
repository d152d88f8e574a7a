"""`strop tune`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from strop.cli import options as o

if TYPE_CHECKING:
    from strop.tuning.results import ModelResult, TuneResult

_KERNELS_SHOWN = 10


def tune(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help="ONNX files, or zoo:NAME.")],
    time: Annotated[
        str | None, Option("--time", metavar="DURATION", help="Stop after this long: 90, 90s, 5m.")
    ] = None,
    trials: Annotated[int | None, Option("--trials", min=0, help="Stop after this many new trials.")] = None,
    timeout: Annotated[
        str, Option("--timeout", metavar="DURATION", help="When to give up on a candidate.")
    ] = "10s",
    inputs: o.Inputs = None,
    shapes: o.ShapeTexts = None,
    target: o.TargetName = None,
    threads: o.Threads = None,
    db: o.Db = None,
    exact: o.Exact = False,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Search for the fastest code for each operator. Every trial is kept, so the same command carries on."""
    import strop
    from strop.cli.arrays import read_arrays
    from strop.cli.output import print_json, say
    from strop.cli.progress import ProgressDisplay, summary

    feeds = read_arrays(inputs) if inputs else None
    display = ProgressDisplay()
    try:
        with display:
            result = strop.tune(
                sources,
                time=None if time is None else o.parse_duration(time),
                trials=trials,
                shapes={name: array.shape for name, array in (feeds or {}).items()} | o.parse_shapes(shapes),
                target=target,
                threads=threads,
                db=db,
                exact=exact,
                inputs=feeds,
                seed=seed,
                timeout=o.parse_duration(timeout),
                progress=display,
            )
    except KeyboardInterrupt:
        so_far = f" after {summary(display.last)}" if display.last else ""
        say(f"Interrupted{so_far}. Finished trials are kept; the same command carries on.", stderr=True)
        raise typer.Exit(130) from None
    if as_json:
        print_json(result)
    else:
        _print_result(result, verbose)


def _print_result(result: TuneResult, verbose: bool) -> None:
    from strop.cli.output import counted, duration, print_table, say
    from strop.report.tables import milliseconds

    for model in result.models if verbose or len(result.models) == 1 else ():
        _print_kernels(model, verbose)
        say()
    print_table(
        ("Model", ">Before ms", ">After ms", ">Gain", "Check"),
        (
            (
                m.name,
                milliseconds(m.before_s),
                milliseconds(m.after_s),
                f"{m.before_s / m.after_s if m.after_s else 1:.2f}x",
                _check(m),
            )
            for m in result.models
        ),
    )
    failed = "".join(f", {count} {status}" for status, count in result.failed.items())
    say()
    say(f"{counted(result.trials, 'trial')}{failed} in {duration(result.seconds)} on {result.device}.")
    say(
        "Time went to: "
        + ", ".join(f"{name} {duration(seconds)}" for name, seconds in result.spent_s.items())
        + "."
    )


def _check(model: ModelResult) -> str:
    if not model.checked:
        return "no time to run it whole; these are sums of kernels"
    return f"error {model.error:.0e}" + ", after backing off Winograd" * model.backed_off


def _print_kernels(model: ModelResult, verbose: bool) -> None:
    from strop.cli.output import print_table
    from strop.report.tables import milliseconds

    ranked = sorted(model.kernels, key=lambda kernel: -kernel.after_s)
    shown = ranked if verbose else ranked[:_KERNELS_SHOWN]
    rows: list[tuple[object, ...]] = [
        (
            k.name,
            k.uses,
            k.schedule if verbose else k.schedule.split()[0],
            k.trials,
            milliseconds(k.before_s),
            milliseconds(k.after_s),
        )
        for k in shown
    ]
    if rest := ranked[len(shown) :]:
        before, after = (milliseconds(sum(times)) for times in zip(*((k.before_s, k.after_s) for k in rest)))
        rows.append(
            (
                "the rest (-v lists all)",
                sum(k.uses for k in rest),
                "",
                sum(k.trials for k in rest),
                before,
                after,
            )
        )
    print_table(("Kernel", ">Uses", "Schedule", ">Trials", ">Before ms", ">After ms"), rows)
