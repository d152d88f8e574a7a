"""Rank trials over the sizes that a workload expects, whatever the sizes at which they were timed.

A round times an open kernel at a few sizes. Those times become one, by the workload's `weights`. Where an expected
size was not timed, the nearest one that was stands in, scaled by the ratio of the schedule's estimates.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache

import msgspec

from strop.codegen.space import schedule_from_json
from strop.compiler.prepare import timing_of
from strop.errors import StropError
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.records import Measurement, Standing, Trial, standings
from strop.records.types import rounds_of
from strop.templates import Schedule, Workload


def standings_of(workload: Workload, trials: Iterable[Trial], tuned: Variant | None = None) -> list[Standing]:
    """Rank verified trials, the fastest first. They are trials of `tuned`, if that is not the workload's variant."""
    tuned = tuned or workload.variant
    timing = timing_of(workload)
    if not tuned.is_open:
        return standings(trials, timing, workload.least_flops)
    pairs = [(_judged(workload, trial, tuned), trial) for trial in trials if trial.status == "ok"]
    originals = {id(judged): trial for judged, trial in pairs}
    ranked = standings([judged for judged, _ in pairs], timing)
    return [standing._replace(trial=originals[id(standing.trial)]) for standing in ranked]


def weighted_seconds(workload: Workload, by_size: Mapping[SymbolValues, float]) -> float | None:
    """Return one time for a round's times, or None unless it was timed at all the expected sizes."""
    if not all(values in by_size for values in workload.sizes):
        return None
    return sum(by_size[values] * weight for values, weight in zip(workload.sizes, workload.weights))


def was_timed_as_expected(workload: Workload, trials: Iterable[Trial]) -> bool:
    """Whether any of the variant's trials was timed at the very sizes that the workload expects."""
    return any(
        weighted_seconds(workload, times) for trial in trials for times in rounds_of(trial.measurements).values()
    )


def _judged(workload: Workload, trial: Trial, tuned: Variant) -> Trial:
    """Return the trial with one measurement for each round."""
    measurements = []
    for (at, timing), by_size in rounds_of(trial.measurements).items():
        seconds = weighted_seconds(workload, by_size) if tuned == workload.variant else None
        seconds = seconds or _scaled_seconds(workload, trial, tuned, by_size)
        if seconds:
            measurements.append(Measurement(seconds, timing, at))
    return msgspec.structs.replace(trial, measurements=tuple(measurements))


def _scaled_seconds(
    workload: Workload, trial: Trial, tuned: Variant, by_size: Mapping[SymbolValues, float]
) -> float | None:
    """Predict a round's time at the expected sizes. Return None if its schedule or its sizes do not fit."""
    schedule = schedule_from_json(trial.schedule, workload.scope.templates)
    if schedule is None:
        return None
    total = 0.0
    try:
        timed = {values: _point(workload, tuned, values) for values in by_size}
        for (point, _), weight in zip(workload.points, workload.weights):
            _, nearest = min((abs(math.log(other.work / point.work)), values) for values, other in timed.items())
            total += weight * by_size[nearest] * _estimate(schedule, point) / _estimate(schedule, timed[nearest])
    except (ArithmeticError, AssertionError, LookupError, StropError, TypeError, ValueError):
        return None  # records may be damaged, and a schedule of another variant may not apply to this one
    return total


@lru_cache(maxsize=1024)
def _point(workload: Workload, tuned: Variant, values: SymbolValues) -> Workload:
    return replace(workload, variant=tuned).point(values)


@lru_cache(maxsize=1 << 14)
def _estimate(schedule: Schedule, point: Workload) -> float:
    return schedule.estimate(point)
