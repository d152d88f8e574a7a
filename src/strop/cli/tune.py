"""`strop tune`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import strop
from strop.cli import options as o
from strop.cli.interruption import Interruption
from strop.errors import InputError

if TYPE_CHECKING:
    from strop.tuning.results import KernelResult, ModelResult, PrecisionResult, Progress, TuneResult

_KERNELS_SHOWN = 10
_STOPS = {
    "time": "the time was spent",
    "trials": "the trials were spent",
    "converged": "more would not pay",
    "exhausted": "nothing was left to try",
    "early_stopping": "no task was gaining any more",
}


def tune(
    sources: o.SourceArguments,
    time: Annotated[
        str | None,
        Option(
            "--time", metavar="DURATION", help="Stop after this long, such as `90s` or `5m`. A bare number is seconds."
        ),
    ] = None,
    trials: Annotated[
        int | None, Option("--trials", metavar="N", help="Stop after this many new trials, counted over all tasks.")
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(
            "--only",
            metavar="NAME",
            help="Tune only this node, kernel or task. A glob works too, and so do the first six characters of a "
            "task's id. Repeatable.",
        ),
    ] = None,
    top: Annotated[
        int | None,
        Option(
            "--top",
            metavar="N",
            help="Tune only the N slowest tasks. A single model is profiled to find them. Several are ranked by "
            "records and estimates.",
        ),
    ] = None,
    min_share: Annotated[
        str,
        Option(
            "--min-share",
            metavar="SHARE",
            help="Tune only the tasks that take at least this share of some model's time, such as `2%`.",
        ),
    ] = "0",
    ops: o.Ops = None,
    skip_tuned: Annotated[
        bool, Option("--skip-tuned", help="Tune only the tasks for which `compile` would find no trial.")
    ] = False,
    space: o.Space = "default",
    template: Annotated[
        str | None,
        Option(
            "--template",
            metavar="NAME",
            help="Try only the schedules of this template, on the tasks that it applies to. A template is one "
            "algorithm, such as `winograd`. See docs/reference/templates/README.md.",
        ),
    ] = None,
    tuner: Annotated[
        str,
        Option(
            "--tuner",
            metavar="NAME",
            help="How to choose the next schedule to try: `xgb` (a learned cost model), `random`, `grid`, or a "
            "plugin's strategy.",
        ),
    ] = "xgb",
    no_transfer: Annotated[
        bool, Option("--no-transfer", help="Do not let the cost model learn from the records of other tasks.")
    ] = False,
    early_stopping: Annotated[
        int | None,
        Option(
            "--early-stopping",
            metavar="N",
            help="Stop tuning a kernel after N trials in a row that gained less than 1%.",
        ),
    ] = None,
    number: Annotated[
        int, Option("--number", metavar="N", help="Call a candidate at least this many times in one timing sample.")
    ] = 1,
    repeat: Annotated[
        int, Option("--repeat", metavar="N", help="Take this many timing samples of each candidate.")
    ] = 3,
    min_repeat_ms: Annotated[
        float,
        Option("--min-repeat-ms", metavar="MS", help="Make each timing sample last at least this many milliseconds."),
    ] = 1.0,
    timeout: Annotated[
        str,
        Option(
            "--timeout",
            metavar="DURATION",
            help="Count a candidate as hung when it takes this much longer than its size explains.",
        ),
    ] = "10s",
    inputs: o.Inputs = None,
    device: o.Devices = None,
    cluster: Annotated[
        str | None,
        Option(
            "--cluster",
            metavar="ADDRESS",
            help="Build and measure on a Dask cluster: `tls://HOST:PORT`. `local:N` starts N workers here, and "
            "needs no set-up. See docs/reference/cluster.md.",
        ),
    ] = None,
    tls_ca: Annotated[
        Path | None, Option("--tls-ca", metavar="FILE", help="The certificate of the cluster's authority.")
    ] = None,
    tls_cert: Annotated[
        Path | None, Option("--tls-cert", metavar="FILE", help="Your own certificate for the cluster.")
    ] = None,
    tls_key: Annotated[
        Path | None, Option("--tls-key", metavar="FILE", help="The private key of your certificate.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Allow an unencrypted connection to a cluster on another machine.")
    ] = False,
    *,
    options: o.ModelOptions,
    db: o.Db = None,
    seed: o.Seed = 0,
    as_json: o.AsJson = False,
    verbose: o.Verbose = False,
) -> None:
    """Search for the fastest code for each operator.

    Each distinct operator is a task, and one way to compute it is a schedule. A trial compiles one schedule, checks its
    result and times it. Every trial is saved in the tuning database at once. So you can stop with Ctrl-C, and the same
    command carries on later. Without --time or --trials, tuning stops when more would not pay. See
    docs/explanation/tuning.md.

    In a folder that `STROP_RECORD` has filled, each model is tuned for the requests, sizes and threads that were
    recorded.

    \b
    Example:
        strop tune zoo:resnet18 --time 60

    With --json, the main keys are `trials`, `seconds`, `stopped`, `spent_s`, `noise` and `models`. Each model has
    `before_s`, `after_s` and `kernels`.
    """
    from strop.cli.output import exit_if_any_failed, print_json, suggest_tolerance
    from strop.cli.progress import ProgressDisplay

    scheduler = None
    if cluster is not None:
        scheduler = strop.Cluster(cluster, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key, insecure=insecure)
    elif tls_ca or tls_cert or tls_key or insecure:
        raise InputError("--tls-ca, --tls-cert, --tls-key and --insecure concern a cluster. Give --cluster too.")
    display = ProgressDisplay()

    def show(progress: Progress) -> None:
        display(progress)
        interruption.check()

    with Interruption(lambda: display.print_interrupted(as_json)) as interruption, display:
        result = strop.tune(
            sources,
            time=None if time is None else o.parse_duration(time),
            trials=trials,
            device=device,
            cluster=scheduler,
            db=db,
            **options,
            inputs=inputs,
            only=only or (),
            ops=ops or (),
            top=top,
            min_share=o.parse_share(min_share),
            skip_tuned=skip_tuned,
            space=space,
            template=template,
            tuner=tuner,
            transfer=not no_transfer,
            early_stopping=early_stopping,
            number=number,
            repeat=repeat,
            min_repeat_ms=min_repeat_ms,
            timeout=o.parse_duration(timeout),
            seed=seed,
            progress=show,
        )
    if as_json:
        print_json(result)
    else:
        _print_result(result, verbose)
        if not options["tolerance"] and not options["exact"]:
            for model in result.models:
                suggest_tolerance(model.name, model.declared)
    exit_if_any_failed(result.failures)


def _print_result(result: TuneResult, verbose: bool) -> None:
    from strop.cli.output import counted, duration, print_table, say, say_open_dims
    from strop.report.tables import milliseconds

    if verbose or len(result.models) == 1:
        for model in result.models:
            _print_kernels(model, verbose)
            say()
    rows = []
    for model in result.models:
        gain = model.before_s / model.after_s if model.after_s else 1
        before, after = milliseconds(model.before_s), milliseconds(model.after_s)
        rows.append((model.name, before, after, f"{gain:.2f}x", _check(model)))
    print_table(("Model", ">Before ms", ">After ms", ">Gain", "Check"), rows)
    if not all(model.checked for model in result.models):
        say("The times of a model that was not run whole are sums over its kernels. Untried kernels are estimated.")
    _print_phases(result.models)
    for model in result.models:
        if model.precision:
            _print_precisions(model.name, model.precision)
    if any(model.rounds_activations and model.error for model in result.models):
        say("A quantised model magnifies each rounding, so its outputs differ even between exact schedules.")
    if any(model.open_dims for model in result.models):
        say("With open sizes, times are those of the mean request.")
        say_open_dims({model.name: model.open_dims for model in result.models})
    failed = "".join(f", {count} {status}" for status, count in result.failed.items())
    say()
    devices = " and ".join(map(str, (result.device, *result.other_devices)))
    say(f"{counted(result.trials, 'trial')}{failed} for {counted(result.tasks, 'task')} on {devices}.")
    if result.other_trials:
        say(f"{result.other_trials} of them joined several layers or tried another layout, and have no row above.")
    say(f"Stopped after {duration(result.seconds)}, because {_STOPS[result.stopped]}.")
    say("Time went to: " + ", ".join(f"{name} {duration(seconds)}" for name, seconds in result.spent_s.items()) + ".")
    if result.untried_tasks and result.trials:  # with no trial, the same command might get no further
        say(f"The budget did not reach {counted(result.untried_tasks, 'task')}; the same command carries on.")
    noise = result.noise
    if noise.is_noisy:
        say(
            f"The machine was noisy: times were over 25% off in {noise.disturbed} of {noise.rounds} rounds. "
            "Stop other programs, and run the same command again."
        )
    if result.advice:
        say(result.advice)
    for reason, count in result.unusable.items():
        say(f"{counted(count, 'workload')} could not be used: {reason}.")


def _print_phases(models: Sequence[ModelResult]) -> None:
    from strop.cli.output import print_table, say

    rows = [
        (model.name, before.label, before.rate, after.rate, f"{after.tokens_per_s / before.tokens_per_s:.2f}x")
        for model in models
        for before, after in zip(model.phases_before, model.phases_after)
    ]
    if rows:
        say()
        print_table(("Model", "Phase", ">Tokens/s before", ">Tokens/s after", ">Gain"), rows)
        say()


def _print_precisions(name: str, result: PrecisionResult) -> None:
    from strop.cli.output import counted, say

    mixture = ", ".join(f"{count} in {precision}" for precision, count in result.precisions.items())
    products = f"Its products: {mixture}." if mixture else "It has no float32 products."
    if result.checked_on == "noise":
        evidence = "on noise. Real inputs may fare worse: give some with --inputs, which also allows calibrated int8."
    elif result.chosen_by:
        evidence = f"on {counted(result.requests, 'sample')} kept apart for this check."
    else:
        evidence = "on the only sample. With more, it needs less of a margin."
    say(f"At a tolerance of {result.tolerance}, {name} runs at {result.gain:.2f}x the speed of float32. {products}")
    say(f"Its error is {result.error:.1e}, measured {evidence}")


def _check(model: ModelResult) -> str:
    if not model.checked:
        return f"not run whole, as {model.why_unchecked}"
    if model.backed_off:
        return f"error {model.error:.0e}, after backing off inexact algorithms"
    return f"error {model.error:.0e}"


def _print_kernels(model: ModelResult, verbose: bool) -> None:
    from strop.cli.output import print_table
    from strop.report.tables import milliseconds

    ranked = sorted(model.kernels, key=lambda kernel: -kernel.after_s)
    shown = ranked if verbose else ranked[:_KERNELS_SHOWN]
    rest = ranked[len(shown) :]

    def row(name: str, schedule: str, kernels: Sequence[KernelResult]) -> tuple[object, ...]:
        uses = sum(kernel.uses for kernel in kernels)
        trials = sum(kernel.trials for kernel in kernels)
        before = sum(kernel.before_s for kernel in kernels)
        after = sum(kernel.after_s for kernel in kernels)
        return name, uses, schedule, trials, milliseconds(before), milliseconds(after)

    rows = [row(kernel.name, kernel.schedule if verbose else kernel.schedule.split()[0], [kernel]) for kernel in shown]
    if rest:
        rows.append(row("the rest (-v lists all)", "", rest))
    print_table(("Kernel", ">Uses", "Schedule", ">Trials", ">Before ms", ">After ms"), rows)
