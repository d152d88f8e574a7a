"""Fit the constants in `strop/templates/fitted.py` again, or measure what each of them gains.

    python benchmarks/fit_estimates.py fit [FILE...] [--held-out FILE...]
    python benchmarks/fit_estimates.py gains [MODEL...] [--threads 1,2] [--without NAME...]

`fit` prints new values, and how well the old and the new ones rank schedules, also on data that it did not fit to.
A FILE is a recording from `record_spaces.py`, or a tuning database. Without any, it takes those in `data/`.

`gains` sets each constant to 0 in turn. It times the models' kernels whose default schedules then change, and prints
what the worst model and the worst recorded space lose. `--without` sets several to 0 together instead.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import msgspec
import numpy as np
from arguments import MODEL_HELP, add_shape_options, model_name, thread_list
from spaces import Recording

from strop.codegen import space as spaces
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.errors import StropError
from strop.frontends.onnx import Source
from strop.graph.catalog import ModelTraits
from strop.ir.loops import Array
from strop.measure.work.stopwatch import Timer, time_together
from strop.records import Timing
from strop.records.exchange import open_records
from strop.records.standings import standings
from strop.targets import resolve_target
from strop.targets.facts import caches_of, with_caches
from strop.templates import Schedule, Workload, fitted
from strop.templates.auto import estimate as auto_estimate
from strop.templates.auto import template as auto
from strop.templates.gpu import attention as gpu_attention
from strop.templates.gpu import auto as gpu_auto

DATA = Path(__file__).parent / "data"
CONSTANTS: dict[str, float] = {name: value for name, value in vars(fitted).items() if name.isupper()}

LEAST_SCHEDULES = 8  # a variant with fewer measured says little about their order
ITERATIONS = 4
NUDGE = 0.02  # of a constant's logarithm, to find the slope of the estimates
CAUTION = 0.02  # the relative error in all estimates that is worth changing one constant by a factor of e
LARGEST_SHARE = 0.95
ROUNDS = 7  # of timing, of which the median counts


class MeasuredSpace(NamedTuple):
    workload: Workload
    schedules: list[Schedule]
    seconds: Array

    def estimates(self) -> Array:
        return np.array([schedule.estimate(self.workload) for schedule in self.schedules])

    def first_choice(self) -> float:
        """Return the time of the schedule with the best estimate, over the best time."""
        return float(self.seconds[self.estimates().argmin()] / self.seconds.min())

    def rank_correlation(self) -> float:
        estimated_ranks = self.estimates().argsort().argsort()
        measured_ranks = self.seconds.argsort().argsort()
        return float(np.corrcoef(estimated_ranks, measured_ranks)[0, 1])


def read_spaces(paths: Sequence[Path]) -> list[MeasuredSpace]:
    measured = []
    for path in paths:
        times = _read_recording(path) if path.suffix == ".json" else _read_database(path)
        for workload, seconds in times:
            if len(seconds) >= LEAST_SCHEDULES:
                measured.append(MeasuredSpace(workload, list(seconds), np.array(list(seconds.values()))))
    return measured


def _read_recording(path: Path) -> Iterator[tuple[Workload, dict[Schedule, float]]]:
    recording = msgspec.json.decode(path.read_bytes(), type=Recording)
    for recorded in recording.spaces:
        space, seconds = recording.restored(recorded)
        yield space.workload, seconds


def _read_database(path: Path) -> Iterator[tuple[Workload, dict[Schedule, float]]]:
    with open_records(path) as store:
        for _, variant_id, device, _ in store.series():
            variant = store.variant(variant_id)
            if variant is None:
                continue
            target = with_caches(resolve_target(device.target), caches_of(device), device.processor)
            trials = list(store.trials(variant=variant_id, device=device))
            timings = Counter(measurement.timing for trial in trials for measurement in trial.measurements)
            timing: Timing = "cold" if timings["cold"] > timings["warm"] else "warm"
            space = Space(Workload(variant, target, device.threads, cold=timing == "cold"))
            parsed = [
                (space.parse(standing.trial.schedule), standing.seconds) for standing in standings(trials, timing)
            ]
            yield space.workload, {schedule: seconds for schedule, seconds in parsed if schedule}


def _forget_estimates() -> None:
    """Clear the caches whose contents depend on the constants."""
    spaces._default_schedule.cache_clear()
    auto._default_tiling.cache_clear()
    auto_estimate._finish_cycles.cache_clear()
    gpu_auto._default_for.cache_clear()
    gpu_attention._best_schedules.cache_clear()


@contextmanager
def with_constants(values: Mapping[str, float]) -> Iterator[None]:
    vars(fitted).update(values)
    _forget_estimates()
    try:
        yield
    finally:
        vars(fitted).update(CONSTANTS)
        _forget_estimates()


@contextmanager
def constants_read() -> Iterator[set[str]]:
    """Collect the names of the constants that the code inside reads. Only those can change its result."""
    names: set[str] = set()

    class Watched(ModuleType):
        def __getattribute__(self, name: str) -> Any:
            if name in CONSTANTS:
                names.add(name)
            return super().__getattribute__(name)

    _forget_estimates()
    fitted.__class__ = Watched
    try:
        yield names
    finally:
        fitted.__class__ = ModuleType


def _errors(measured: Sequence[MeasuredSpace], values: Mapping[str, float]) -> Array:
    """Return the estimates' relative errors, apart from one factor for each space, since only order matters.

    Fast schedules count for more, and every space counts alike.
    """
    errors = []
    with with_constants(values):
        for space in measured:
            weights = (space.seconds.min() / space.seconds) ** 4
            weights /= weights.sum()
            error = np.log(space.estimates() / space.seconds)
            errors.append((error - weights @ error) * np.sqrt(weights / len(measured)))
    return np.concatenate(errors)


def fit(measured: Sequence[MeasuredSpace]) -> dict[str, float]:
    """Return new values for the constants that the spaces' estimates read, by least squares on their logarithms.

    Each is held back towards its present value, so one that the data says little about stays where it is.
    """
    with constants_read() as read:
        for space in measured:
            space.estimates()
    names = [name for name in CONSTANTS if name in read]
    present = np.array([CONSTANTS[name] for name in names])
    limits = [LARGEST_SHARE if name.endswith(("_HIDDEN", "_MARGIN")) else np.inf for name in names]

    def values_at(logs: Array) -> dict[str, float]:
        return dict(zip(names, np.minimum(present * np.exp(logs), limits).tolist()))

    def residuals(logs: Array) -> Array:
        return np.concatenate([_errors(measured, values_at(logs)), CAUTION * logs])

    logs = np.zeros(len(names))
    for _ in range(ITERATIONS):
        here = residuals(logs)
        slopes = np.stack([(residuals(logs + nudge) - here) / NUDGE for nudge in NUDGE * np.eye(len(names))], axis=1)
        step = np.linalg.lstsq(slopes, -here, rcond=None)[0]
        # The estimates have corners, so a shorter step, or none, may be better.
        candidates = [logs + share * step for share in (0, 0.25, 0.5, 1)]
        logs = min(candidates, key=lambda candidate: float(np.square(residuals(candidate)).sum()))
    return {name: float(f"{value:.3g}") for name, value in values_at(logs).items()}


def report_fit(training: Sequence[MeasuredSpace], held_out: Sequence[MeasuredSpace]) -> None:
    values = fit(training)
    for name, value in values.items():
        print(f"{name} = {value}  # now {CONSTANTS[name]:.4g}")
    print("\n| Spaces | Constants | First choice over the best | At worst | Rank correlation |\n|---|---|--:|--:|--:|")
    for title, measured in (("fitted to", training), ("held out", held_out)):
        for which, constants in (("present", CONSTANTS), ("new", values)):
            with with_constants(constants):
                ratios = np.array([space.first_choice() for space in measured])
                correlation = np.mean([space.rank_correlation() for space in measured])
            mean = np.exp(np.log(ratios).mean())
            print(f"| {len(measured)} {title} | {which} | {mean:.3f}x | {ratios.max():.3f}x | {correlation:.3f} |")


Defaults = dict[Workload, Schedule]
Times = dict[Workload, dict[Schedule, float]]


def kernels_of(source: Source, options: Options) -> Counter[Workload]:
    """Return how often a model runs each workload."""
    graph = prepare(source, options).graph
    traits = ModelTraits.of(graph)
    return Counter(options.workload(kernel.variant, traits) for kernel in graph.kernels)


def changed_defaults(workloads: Sequence[Workload], cases: Sequence[Sequence[str]]) -> tuple[Defaults, list[Defaults]]:
    """Return the present defaults and, for each case, those that differ when its constants are 0."""
    present = {}
    reads = {}
    for workload in workloads:
        with constants_read() as reads[workload]:
            present[workload] = default_schedule(workload)
    changes = []
    for names in cases:
        with with_constants(dict.fromkeys(names, 0.0)):
            defaults = {w: default_schedule(w) for w in workloads if not reads[w].isdisjoint(names)}
        changes.append({w: schedule for w, schedule in defaults.items() if schedule != present[w]})
    return present, changes


def time_defaults(present: Defaults, changes: Sequence[Defaults]) -> Times:
    """Time each workload's default, in turns with every schedule that takes its place."""
    times = {}
    for workload, default in present.items():
        schedules = list(dict.fromkeys([default, *(changed[workload] for changed in changes if workload in changed)]))
        kernels = [build(workload.variant, schedule, workload.target) for schedule in schedules]
        rounds = [time_together(workload, kernels, Timer(repeat=1)) for _ in range(ROUNDS)]
        times[workload] = dict(zip(schedules, np.median(rounds, axis=0)))
    return times


def model_loss(kernels: Counter[Workload], present: Defaults, changed: Defaults, times: Times) -> float:
    """Return the share by which the sum of a model's kernels grows."""
    before = sum(count * times[w][present[w]] for w, count in kernels.items())
    after = sum(count * times[w][changed.get(w, present[w])] for w, count in kernels.items())
    return after / before - 1


def space_losses(measured: Sequence[MeasuredSpace], names: Sequence[str]) -> Array:
    """Return the share by which each space's first choice gets slower when those constants are 0."""
    before = np.array([space.first_choice() for space in measured])
    with with_constants(dict.fromkeys(names, 0.0)):
        after = np.array([space.first_choice() for space in measured])
    return np.asarray(after / before - 1)


def report_gains(models: Mapping[str, Counter[Workload]], cases: Sequence[Sequence[str]]) -> None:
    recorded = read_spaces([DATA / "spaces.json", DATA / "held_out_spaces.json"])
    workloads = list(dict.fromkeys(workload for kernels in models.values() for workload in kernels))
    present, changes = changed_defaults(workloads, cases)
    times = time_defaults(present, changes)
    print("| Set to 0 | Defaults changed | Worst model | Mean of the models | Worst space |\n|---|--:|--:|--:|--:|")
    for names, changed in zip(cases, changes):
        losses = {name: model_loss(kernels, present, changed, times) for name, kernels in models.items()}
        worst = max(losses, key=losses.__getitem__)
        worst_model = f"{losses[worst]:+.1%}, {worst}" if changed else ""
        mean = np.mean(list(losses.values()))
        worst_space = space_losses(recorded, names).max()
        print(f"| {', '.join(names)} | {len(changed)} | {worst_model} | {mean:+.1%} | {worst_space:+.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    fitting = commands.add_parser("fit")
    fitting.add_argument("files", nargs="*", type=Path, default=[DATA / "spaces.json"])
    fitting.add_argument("--held-out", nargs="+", type=Path, default=[DATA / "held_out_spaces.json"])
    gains = commands.add_parser("gains")
    gains.add_argument("models", nargs="*", default=["zoo:resnet18", "zoo:mobilenet_v2", "zoo:unet"], help=MODEL_HELP)
    gains.add_argument("--target")
    gains.add_argument("--threads", type=thread_list, default=[1, 2])
    add_shape_options(gains)
    gains.add_argument("--without", nargs="+", choices=CONSTANTS, metavar="NAME")
    arguments = parser.parse_args()

    if arguments.command == "fit":
        training = read_spaces(arguments.files)
        held_out = read_spaces(arguments.held_out)
        if not training or not held_out:
            parser.error(f"no variant has {LEAST_SCHEDULES} measured schedules. Tune for longer, or give a recording.")
        report_fit(training, held_out)
        return
    models = {}
    for threads in arguments.threads:
        options = Options.of(dict(arguments.shapes), arguments.target, threads, dims=dict(arguments.dim))
        for source in arguments.models:
            models[f"{model_name(source)} on {threads}"] = kernels_of(source, options.for_one_of_many(source))
    cases = [arguments.without] if arguments.without else [[name] for name in CONSTANTS]
    report_gains(models, cases)


if __name__ == "__main__":
    try:
        main()
    except (StropError, OSError, msgspec.DecodeError) as error:
        sys.exit(f"error: {error}")
