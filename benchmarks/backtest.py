"""Test the forecast on real tuning runs, or fit its constants to them.

    python benchmarks/backtest.py record RUNS.jsonl MODEL... [--budgets 10,20] [--threads 1,2]
    python benchmarks/backtest.py test RUNS.jsonl
    python benchmarks/backtest.py fit RUNS.jsonl

`record` tunes each model from an empty database, once for each budget. It then times the programs from before and
after each run of `tune`, in turns. So an outcome is what a user would get, and not what the tuner believed.
`test` forecasts each later program's latency from each earlier one, with the present constants.
`fit` prints new constants. To judge them, it forecasts each model with constants that were fitted to the others.
"""

import argparse
import re
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import accumulate, combinations, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import numpy as np
from arguments import MODEL_HELP, duration, model_name, thread_list
from markdown_tables import heading, row
from msgspec import Struct

import strop
from strop.compiler.limits import need_integer_peaks
from strop.compiler.options import Options
from strop.compiler.plan import choose_plan
from strop.compiler.prepare import prepare
from strop.graph.catalog import Catalog
from strop.ir.loops import Array
from strop.measure.labs.local import LocalLab
from strop.measure.model_timer import open_timer
from strop.records import RecordStore
from strop.report.forecast import SEARCH_SHARE, search_states
from strop.tuning.check import by_variant
from strop.tuning.gain import FITTED, GainForecast, GainModel, Interval, SearchState
from strop.tuning.requests import requests_for

TIMING_SECONDS = 3
RESAMPLES = 2000
LONG_BUDGET = 60  # seconds
CHOICES = {
    "scale": (0.008, 0.015, 0.03),
    "excess_share": (0.35, 0.7, 1.0),
    "integer_share": (0.1, 0.3, 1.0),
    "promise_share": (0.5, 0.75, 1.0),
    "patience": (3.5, 7.0, 14.0),
}
# Of the real gains, for the interval's fast end. An 80% interval needs only 0.9. But there are few families, so the
# end holds less often on a new one than on those that it was fitted to.
QUANTILE = 0.95


class Cut(Struct):
    """A model between two runs of `tune`."""

    tuned_s: float  # the sum of the budgets so far
    latency_s: float
    states: list[SearchState]


class Run(Struct):
    model: str
    threads: int
    cuts: list[Cut]


def record(source: str, threads: int, budgets: Sequence[float], folder: Path) -> Run:
    """Tune for each budget in turn, and keep a copy of the database after each."""
    database = folder / "0.db"
    database.touch()
    databases = {0.0: database}
    for budget, total in zip(budgets, accumulate(budgets)):
        database = databases[total] = Path(shutil.copy(database, folder / f"{total:g}.db"))
        strop.tune(source, time=budget, threads=threads, db=database)
    return Run(model_name(source), threads, timed_cuts(source, threads, databases))


def timed_cuts(source: str, threads: int, databases: Mapping[float, Path]) -> list[Cut]:
    """Time the programs that the databases give, in turns. The keys are their seconds of tuning."""
    options = Options.of(threads=threads)
    model = prepare(source, options)
    with ExitStack() as stack:
        stores = [stack.enter_context(RecordStore(path)) for path in databases.values()]
        plans = [choose_plan(model, options, store) for store in stores]
        lab = stack.enter_context(LocalLab(options.target))
        peaks = lab.peaks(threads, need_integer_peaks(plans[0].schedules))
        with open_timer(lab, model, requests_for(model, None, 0, 0), options) as timer:
            timer.load(plans)
            times = timer.time(plans, time.monotonic() + TIMING_SECONDS)

        cuts = []
        untuned = times[0].sum(axis=1)
        for tuned_s, store, plan, rounds in zip(databases, stores, plans, times):
            # Ratios within a round do not drift with the machine.
            latency = float(np.median(untuned) * np.median(rounds.sum(axis=1) / untuned))
            medians = {variant: np.median(own) for variant, own in by_variant(plan.graph, rounds).items()}
            parts = {variant: float(latency * own / sum(medians.values())) for variant, own in medians.items()}
            states = search_states(Catalog.of(model.name, plan.graph), parts, peaks, options, store)
            cuts.append(Cut(tuned_s, latency, list(states.values())))
    return cuts


class Case(NamedTuple):
    """One forecast to make. The outcome is a share of the cut's latency."""

    family: str
    cut: Cut
    budget_s: float
    outcome: float

    def forecast(self, model: GainModel) -> Interval:
        """Return it as shares of the cut's latency."""
        latency = self.cut.latency_s
        interval = GainForecast(self.cut.states, latency, model=model).after(SEARCH_SHARE * self.budget_s)
        return Interval(*(seconds / latency for seconds in interval))


def read_cases(path: Path) -> list[Case]:
    cases = []
    for run in msgspec.json.Decoder(Run).decode_lines(path.read_bytes()):
        # A model and its quantised form, such as resnet18 and resnet18_int8, are too alike to judge each other.
        family = re.sub("_(int8|qdq|quantized)$", "", run.model)
        for before, after in combinations(run.cuts, 2):
            cases.append(Case(family, before, after.tuned_s - before.tuned_s, after.latency_s / before.latency_s))
    return cases


class Fitter:
    """Picks constants from short lists, since the runs are too few and too noisy for finer values."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._cases = cases
        self._real = np.array([1 - case.outcome for case in cases])
        self._models = [replace(FITTED, **dict(zip(CHOICES, values))) for values in product(*CHOICES.values())]
        self._expected = np.array([[1 - case.forecast(model).expected for case in cases] for model in self._models])

    def fit(self, left_out: str = "") -> GainModel:
        """Return the constants that suit the cases best, apart from those of one family."""
        used = np.array([case.family != left_out for case in self._cases])
        real = self._real[used]
        best = int(np.argmin(abs(self._expected[:, used] - real).sum(axis=1)))
        most_factor, most_offset = fit_most_gain(self._expected[best, used], real)
        return replace(self._models[best], most_factor=most_factor, most_offset=most_offset)

    def held_out_forecasts(self) -> list[Interval]:
        """Forecast each case with constants that were fitted to the other families of models."""
        models = {family: self.fit(left_out=family) for family in {case.family for case in self._cases}}
        return [case.forecast(models[case.family]) for case in self._cases]


def fit_most_gain(expected: Array, real: Array) -> tuple[float, float]:
    """Return the factor and the offset of the interval's fast end, by quantile regression."""

    def loss(line: tuple[float, float]) -> float:
        factor, offset = line
        errors = real - (factor * expected + offset)
        return float(np.maximum(QUANTILE * errors, (QUANTILE - 1) * errors).sum())

    factor, offset = min(product(np.arange(1, 5, 0.1), np.arange(0, 0.05, 0.002)), key=loss)
    return round(float(factor), 1), round(float(offset), 3)


def table(cases: Sequence[Case], forecasts: Sequence[Interval]) -> Iterator[str]:
    yield from heading(
        "Forecasts",
        "Number",
        "Interval holds",
        "Uncertainty",
        "Gained more",
        "Gained less",
        "Median width",
        "Mean error",
        'Error of saying "no gain"',
    )
    pairs = list(zip(cases, forecasts))
    groups = {
        "For an untuned model": [(case, interval) for case, interval in pairs if not case.cut.tuned_s],
        "After some tuning": [(case, interval) for case, interval in pairs if case.cut.tuned_s],
        f"For {LONG_BUDGET} s or more": [(case, interval) for case, interval in pairs if case.budget_s >= LONG_BUDGET],
        "All": pairs,
    }
    for name, group in groups.items():
        if not group:
            continue
        outcome = np.array([case.outcome for case, _ in group])
        expected, low, high = np.transpose([interval for _, interval in group])
        holds = (low <= outcome) & (outcome <= high)
        least, most = range_of_share(holds, [case.family for case, _ in group])
        shares = (f"{share.mean():.0%}" for share in (outcome < low, outcome > high))
        sizes = (np.median(high - low), np.mean(abs(expected - outcome)), np.mean(abs(1 - outcome)))
        coverage = (f"{holds.mean():.0%}", f"{least:.0%} to {most:.0%}" if least < most else "too few to tell")
        yield row(name, str(len(group)), *coverage, *shares, *(f"{size:.1%}" for size in sizes))


def range_of_share(holds: Array, families: Sequence[str]) -> tuple[float, float]:
    """Return a 90% range for how often an interval holds. One model's forecasts err together, so models are drawn."""
    by_family = [holds[np.array(families) == family] for family in sorted(set(families))]
    hits = np.array([own.sum() for own in by_family])
    counts = np.array([len(own) for own in by_family])
    draws = np.random.default_rng(0).integers(len(by_family), size=(RESAMPLES, len(by_family)))
    least, most = np.quantile(hits[draws].sum(axis=1) / counts[draws].sum(axis=1), (0.05, 0.95))
    return float(least), float(most)


def record_all(options: argparse.Namespace) -> None:
    for source in options.models:
        for threads in options.threads:
            with TemporaryDirectory() as folder:
                run = record(source, threads, options.budgets, Path(folder))
            print(run.model, threads, *(f"{cut.latency_s * 1e3:.2f} ms" for cut in run.cuts), flush=True)
            with options.runs.open("ab") as file:
                file.write(msgspec.json.encode(run) + b"\n")


def budget_list(text: str) -> list[float]:
    return list(map(duration, text.split(",")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("action", choices=["record", "test", "fit"])
    add("runs", type=Path)
    add("models", nargs="*", metavar="MODEL", help=f"{MODEL_HELP}, with no branches")
    add("--budgets", type=budget_list, default="10,20", help="seconds for each run of `tune` (%(default)s)")
    add("--threads", type=thread_list, default="1,2", help="(%(default)s)")
    options = parser.parse_args()
    if options.action == "record":
        record_all(options)
        return
    cases = read_cases(options.runs)
    if options.action == "fit":
        fitter = Fitter(cases)
        print(fitter.fit(), end="\n\n")
        forecasts = fitter.held_out_forecasts()
    else:
        forecasts = [case.forecast(FITTED) for case in cases]
    print(*table(cases, forecasts), sep="\n")


if __name__ == "__main__":
    main()
