"""`strop forecast`."""

from typing import TYPE_CHECKING, Annotated

from typer import Option

import strop
from strop.cli import options as o

if TYPE_CHECKING:
    from strop.report.precisions import TradeOff


def forecast(
    sources: o.SourceArguments,
    time: Annotated[
        list[str] | None,
        Option("--time", metavar="DURATION", help="Predict the result of tuning for this long. Repeatable."),
    ] = None,
    trials: Annotated[
        list[int] | None,
        Option(
            "--trials", metavar="N", help="Predict the result of this many trials, counted over all tasks. Repeatable."
        ),
    ] = None,
    space: o.Space = "default",
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Predict the gain from more tuning or a looser tolerance.

    For each budget, it prints the expected latency and an 80% interval. It also prints the floor, which is the time
    that the cheapest algorithms would take at the machine's peak rates.

    \b
    Example:
        strop forecast zoo:resnet18 --time 5m --time 30m

    With --json, the main keys are `current_s`, `floor_s`, `recommended_s`, `recommended_trials`, `stalled`, `budgets`
    and `trade_offs`. Each budget has `budget_s`, `trials`, `expected_s`, `low_s` and `high_s`. Each trade-off has
    `model`, `is_measured` and `points`. Each point has `tolerance`, `seconds`, `speedup` and `precisions`.
    """
    from strop.cli.output import duration, exit_if_any_failed, print_json, print_table, say, say_open_dims, say_phases
    from strop.report.tables import milliseconds

    budgets = [o.parse_duration(part) for text in time or () for part in text.split(",")] or None
    result = strop.forecast(
        sources, time=budgets, trials=trials or (), space=space, inputs=inputs, device=device, db=db, **options
    )
    if as_json:
        print_json(result)
    else:
        say(f"Now {milliseconds(result.current_s)} ms on {result.device}, after {result.trials:,} trials.")
        say(f"The floor is {milliseconds(result.floor_s)} ms: the cheapest algorithms at the measured peak rates.")
        for name, speeds in result.phases.items():
            say_phases(speeds, f"{name}: ")
        say_open_dims(result.open_dims)
        say()
        rows = (
            (
                duration(b.budget_s),
                f"{b.trials:,}",
                milliseconds(b.expected_s),
                f"{milliseconds(b.low_s)} to {milliseconds(b.high_s)}",
                f"{1 - b.expected_s / result.current_s if result.current_s else 0:.1%}",
            )
            for b in result.budgets
        )
        print_table((">More tuning", ">Trials", ">Expected ms", ">80% interval", ">Gain"), rows)
        say()
        say("Trials are counted over all tasks, and stop once every schedule has been tried.")
        say(result.advice)
        for k in result.stalled:
            say(f"- {k.name}: {milliseconds(k.seconds)} ms, floor {milliseconds(k.floor_s)}. {k.suggestion}")
        for trade in result.trade_offs:
            _print_looser(trade)
    exit_if_any_failed(result.failures)


def _print_looser(trade: "TradeOff") -> None:
    from strop.cli.output import counted, heading, print_table, say
    from strop.report.tables import milliseconds

    # Of the points that share a tolerance as it is shown, the fastest is the one that a user would get.
    points = {x.flag: x for x in trade.points if x.tolerance > (trade.tolerance or 0) and x.seconds < trade.current_s}
    if not points:
        return
    heading(f"What a looser tolerance would buy {trade.model}, from {milliseconds(trade.current_s)} ms")
    rows = (
        (flag, milliseconds(x.seconds), f"{x.speedup:.2f}x", ", ".join(f"{n} {p}" for p, n in x.precisions.items()))
        for flag, x in points.items()
    )
    print_table((">Tolerance", ">Expected ms", ">Over float32", "Products"), rows)
    if trade.is_measured:
        say(
            f"These come from what tuning measured on {counted(trade.samples, 'sample') if trade.samples else 'noise'}."
        )
    else:
        say("These are estimates for a usual model. `strop tune --tolerance` measures this one's errors.")
