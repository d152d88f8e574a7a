"""`strop profile`."""

from typing import Annotated

from typer import Option

import strop
from strop.cli import options as o


def profile(
    model: o.ModelArgument,
    time: Annotated[str, Option("--time", metavar="DURATION", help="How long to measure.")] = "2s",
    inputs: o.Inputs = None,
    *,
    options: o.ModelOptions,
    device: o.Devices = None,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Time each kernel inside the running model.

    A kernel is the code for one operator and the nodes that were fused into it. `tune --only` and `explain` take the
    names that this command shows.

    The column "Of limit" says how far a kernel is from the hardware's limit: 2.0x means that it could be at most twice
    as fast.

    \b
    Example:
        strop profile zoo:resnet18 --time 2s

    With --json, the main keys are `total_s`, `sum_s` and `kernels`. Each kernel has `name`, `task`, `nodes`, `seconds`,
    `gflops`, `executed_gflops`, `limit_s`, `tuned` and `precision`.
    """
    from strop.cli.output import print_json, say

    seconds = o.parse_duration(time)
    result = strop.profile(model, time=seconds, inputs=inputs, device=device, db=db, **options, seed=seed)
    if as_json:
        print_json(result)
    else:
        _print_kernels(result, verbose)
        say()
        _print_summary(result, verbose)


def _print_kernels(result: "strop.Profile", verbose: bool) -> None:
    from strop.cli.output import print_table
    from strop.report.tables import milliseconds, thread_range

    rows: list[tuple[object, ...]] = []
    visited = [kernel for kernel in result.kernels if kernel.calls]
    has_precisions = any(kernel.precision for kernel in visited)
    has_threads = result.device.threads > 1 and any(kernel.threads for kernel in visited)
    for kernel in visited:
        distance = f"{kernel.seconds / kernel.limit_s:.1f}x {kernel.bound}" if kernel.limit_s else ""
        tuned = "-"
        if kernel.tunable:
            tuned = "yes" if kernel.tuned else "no"
        rate = f"{kernel.gflops:.0f}"
        if kernel.executed_gflops < kernel.gflops:
            rate += f" ({kernel.executed_gflops:.0f})"
        share = f"{kernel.share:.1%}"
        spent = map(milliseconds, (kernel.seconds, *kernel.phase_seconds.values()))
        precision = [kernel.precision] if has_precisions else []
        threads = [thread_range(kernel.threads)] if has_threads else []
        rows.append((kernel.name, kernel.task, *spent, share, rate, distance, *threads, tuned, *precision))
        details = [f"+ {node}" for node in kernel.nodes if node != kernel.name]
        if kernel.calls != 1:
            details.insert(0, f"runs {kernel.calls:,.3g} times a request")
        if verbose:
            details += [kernel.description, kernel.schedule]
        rows += [(f"  {line}",) for line in details]
    in_phases = (f">{speed.phase.title()} ms" for speed in result.phases)
    headings = ["Kernel and its other nodes", "Task", ">ms", *in_phases, ">Share", ">GFLOP/s", ">Of limit"]
    headings += [">Threads", "Tuned"] if has_threads else ["Tuned"]
    print_table([*headings, "Precision"] if has_precisions else headings, rows)


def _print_summary(result: "strop.Profile", verbose: bool) -> None:
    from strop.cli.output import counted, say, say_open_dims, say_phases
    from strop.graph.describe import OPEN_MARK_NOTE
    from strop.report.tables import integer_rates, milliseconds

    say(f"The kernels add up to {milliseconds(result.sum_s)} ms; a whole run takes {milliseconds(result.total_s)} ms.")
    if unvisited := sum(not kernel.calls for kernel in result.kernels):
        left_out = counted(unvisited, "more kernel")
        say(f"No request reached {left_out}, in branches and loops. --inputs FOLDER gives requests of your own.")
    if result.requests:
        times = [request.seconds for request in result.requests]
        span = f"{milliseconds(min(times))} to {milliseconds(max(times))} ms"
        say(f"These are means over {counted(len(times), 'request')}, which took {span}.")
        if len(result.phases) > 1:
            say("Prompts and steps each count as often as they come in a generation.")
        say_phases(result.phases)
        if verbose:
            say(OPEN_MARK_NOTE, "dim")
        say_open_dims({result.model: result.open_dims})
    peaks = result.peaks
    say(
        f"{result.device}: at best {peaks.flops / 1e9:.0f} GFLOP/s, and {peaks.memory_rate / 1e9:.0f} GB/s from memory."
    )
    if peaks.integer_ops:
        say(f"On narrower numbers, whose operations count as FLOP here: at best {integer_rates(peaks)}.")
    if any(k.executed_gflops < k.gflops for k in result.kernels):
        say(
            "GFLOP/s counts the plain algorithm's operations. Winograd needs fewer for the same result, so it can "
            "pass the peak. In brackets is the rate of the operations that are really done."
        )
