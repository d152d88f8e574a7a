"""Test the forecast on real tuning runs, or fit its constants to them.

    python benchmarks/backtest.py record RUNS.jsonl MODEL... [--time 40] [--threads 1,2]
    python benchmarks/backtest.py test RUNS.jsonl
    python benchmarks/backtest.py fit RUNS.jsonl

`record` tunes each model from an empty database and cuts its history at several moments. The outcome at
a cut is not what the tuner believed. The leaders of each cut are compiled into the whole model and timed
afresh, in turns; half of those rounds decide which of them the final check would keep, and the other half give
the latency. `test` forecasts the end of the run from each earlier cut.
"""

import argparse
import dataclasses
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from scipy.optimize import least_squares

import strop
from strop.codegen.space import default_schedule, is_tunable
from strop.compiler.plan import Plan
from strop.compiler.prepare import Options, prepare
from strop.measure.labs.local import LocalLab
from strop.measure.model_timer import open_timer
from strop.records import RecordStore, Trial
from strop.templates import Schedule
from strop.tuning.check import by_variant
from strop.tuning.gain import FITTED, GainForecast, GainModel, Interval, SearchState
from strop.tuning.requests import requests_for
from strop.tuning.variant_search import VariantSearch

CUTS = (0, 0.04, 0.1, 0.2, 0.35, 0.55, 1)  # shares of the search; the first three are the early ones
EARLY = 0.1
TIMING_SECONDS = 8


class Cut(Struct):
    share: float
    at_s: float
    latency_s: float
    prospects: list[SearchState]


class Run(Struct):
    model: str
    device: str
    variants: list[str]  # of each cut's prospects
    cuts: list[Cut]


def record(source: str, threads: int, seconds: float) -> Run:
    options = Options.of(None, None, threads)
    model = prepare(source, options)
    workloads, uses = options.workloads(model.graph), model.graph.variants()
    with TemporaryDirectory() as folder:
        database = strop.Database(Path(folder, "run.db"))
        strop.tune(source, time=seconds, threads=threads, db=database)
        trials = list(database.trials())
    start, length = trials[0].at, trials[-1].at - trials[0].at

    stages, plans = [], []
    for share in CUTS:
        store = RecordStore(None)
        for workload in workloads:
            store.add_variant(workload.variant)
        for trial in until(trials, start + share * length) if share else ():
            store.add_trial(trial)
        stages.append([VariantSearch(w, len(uses[w.variant]), options, store) for w in workloads])
        plans.append({c.workload.variant: next(iter(c.standings), default_schedule(c.workload)) for c in stages[-1]})

    whole_plans = [Plan({}, model.graph, schedules) for schedules in plans]
    with LocalLab(options.target) as lab:
        peaks = lab.peaks(threads)
        with open_timer(lab, model, requests_for(model, None, 0, 0), options) as timer:
            timer.load(whole_plans)
            by_kernel = timer.time(whole_plans, time.monotonic() + TIMING_SECONDS)
    # Seconds by plan, round and variant.
    times = np.array([np.transpose(list(by_variant(model.graph, rounds).values())) for rounds in by_kernel])
    ratios, typical = times / np.median(times, axis=0), np.median(times, axis=(0, 1))

    def timed(at: int, schedule: Schedule, half: int) -> float:
        """From every other round of all the plans that give this variant this schedule."""
        having = [plan[workloads[at].variant] == schedule for plan in plans]
        return float(typical[at] * np.median(ratios[having, half::2, at]))

    cuts, kept = [], list(plans[0].values())
    for share, searches, plan in zip(CUTS, stages, plans):
        # As a run that stopped here would: keep a leader only if it is faster inside the model.
        kept = [min(pair, key=lambda s: timed(at, s, 0)) for at, pair in enumerate(zip(kept, plan.values()))]
        parts = [timed(at, schedule, 1) for at, schedule in enumerate(kept)]
        pairs = zip(searches, parts)
        prospects = [c.state(peaks).timed_in_model(part) for c, part in pairs if is_tunable(c.workload.variant)]
        cuts.append(Cut(share, share * length, sum(parts), prospects))
    return Run(model.name, str(options.device), [str(w.task) for w in workloads if is_tunable(w.variant)], cuts)


def until(trials: Sequence[Trial], moment: float) -> Iterator[Trial]:
    for trial in trials:
        if trial.at <= moment + 1e-3:
            yield replace(trial, measurements=tuple(m for m in trial.measurements if m.at <= moment + 1e-3))


def forecasts(runs: Sequence[Run], model: GainModel) -> Iterator[tuple[Cut, Interval, float]]:
    """Each cut, with the forecast and the outcome as shares of its latency."""
    for run in runs:
        *cuts, end = run.cuts
        for cut in cuts:
            interval = GainForecast(cut.prospects, cut.latency_s, model=model).after(end.at_s - cut.at_s)
            yield cut, Interval(*(value / cut.latency_s for value in interval)), end.latency_s / cut.latency_s


def test(runs: Sequence[Run], model: GainModel) -> None:
    results = list(forecasts(runs, model))
    print("| Cut points | Number | Interval holds | Median width | Mean error | Of always saying no gain |")
    print("|---|--:|--:|--:|--:|--:|")
    early, late = [r for r in results if r[0].share <= EARLY], [r for r in results if r[0].share > EARLY]
    for name, group in (("Early", early), ("Late", late), ("All", results)):
        holds = statistics.mean(interval.low <= outcome <= interval.high for _, interval, outcome in group)
        width = statistics.median(interval.high - interval.low for _, interval, _ in group)
        error = statistics.mean(abs(interval.expected - outcome) for _, interval, outcome in group)
        naive = statistics.mean(abs(1 - outcome) for *_, outcome in group)
        print(f"| {name} | {len(group)} | {holds:.0%} | {width:.1%} | {error:.2%} | {naive:.2%} |")


def fit(runs: Sequence[Run]) -> GainModel:
    """Least squares for the expected gain, staying near today's constants where the runs do not tell."""
    names = ["scale", "headroom_power", "excess_share", "patience", "decay"]
    today = np.array([getattr(FITTED, name) for name in names])

    def model(values: Sequence[float]) -> GainModel:
        return dataclasses.replace(FITTED, **{name: float(f"{value:.3g}") for name, value in zip(names, values)})

    def misfit(values: Sequence[float]) -> list[float]:
        errors = [interval.expected - outcome for _, interval, outcome in forecasts(runs, model(values))]
        return [*errors, *(0.03 * np.log(values / today))]

    best = model(
        least_squares(misfit, today, bounds=(1e-3, 1e3), loss="soft_l1", f_scale=0.01, diff_step=0.03, x_scale=today).x
    )
    excess = [abs(i.expected - outcome) - best.spread * (1 - i.expected) for _, i, outcome in forecasts(runs, best)]
    return dataclasses.replace(best, noise=round(max(float(np.quantile(excess, 0.9)), 0.002), 4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "test", "fit"])
    parser.add_argument("runs", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--time", type=float, default=40)
    parser.add_argument("--threads", default="1,2")
    arguments = parser.parse_args()
    if arguments.action == "record":
        for source in arguments.models:
            for threads in map(int, arguments.threads.split(",")):
                run = record(source, threads, arguments.time)
                print(run.model, threads, *(f"{cut.latency_s * 1e3:.2f}" for cut in run.cuts), flush=True)
                with arguments.runs.open("ab") as file:
                    file.write(msgspec.json.encode(run) + b"\n")
        return
    runs = msgspec.json.Decoder(Run).decode_lines(arguments.runs.read_bytes())
    model = fit(runs) if arguments.action == "fit" else FITTED
    print(model, end="\n\n")
    test(runs, model)


if __name__ == "__main__":
    main()
