"""Rank trials over the sizes that a workload expects, whatever the sizes at which they were timed.

A round times an open kernel at a few sizes. Those times become one, by the workload's `weights`. Where an expected
size was not timed, the nearest one that was stands in, scaled by the ratio of the schedule's estimates.
"""

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import msgspec

from strop.codegen.space import schedule_from_json
from strop.compiler.options import timing_of
from strop.errors import StropError
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.records import Measurement, Standing, Trial, standings
from strop.records.types import rounds_of
from strop.templates import Schedule, Workload

_AS_NEAR = math.log(1.5)
# Records may be damaged, and a schedule of another variant may not apply to this one.
_MISFITS = (ArithmeticError, AssertionError, LookupError, StropError, TypeError, ValueError)


class _Prediction(NamedTuple):
    seconds: float
    distance: float  # the logarithm of the largest factor between the work that was timed and that which is expected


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
    return workload.weighted(by_size[values] for values in workload.sizes)


def was_timed_as_expected(workload: Workload, trials: Iterable[Trial]) -> bool:
    """Whether any of the variant's trials was timed at the very sizes that the workload expects."""
    return any(
        weighted_seconds(workload, times) for trial in trials for times in rounds_of(trial.measurements).values()
    )


def loss_at_other_sizes(workload: Workload, schedule: Schedule, rival: Schedule, trials: Iterable[Trial]) -> float:
    """Return how many times slower than a rival a schedule should be, because the sizes are not those of its trials.

    Its trials have chosen it, so whatever estimates hold against it at their sizes does not count.
    """
    sizes = {measurement.sizes for trial in trials for measurement in trial.measurements}
    allowed = []
    with suppress(*_MISFITS):
        timed = {values: _point(workload, workload.variant, values) for values in sizes}
        for point, _ in workload.points:
            _, nearest = _nearest(point, timed)
            ratio_when_timed = _estimate(schedule, timed[nearest]) / _estimate(rival, timed[nearest])
            allowed.append(_estimate(rival, point) * max(ratio_when_timed, 1))
        return schedule.expected_cycles(workload) / workload.weighted(allowed)
    return 1.0


def _judged(workload: Workload, trial: Trial, tuned: Variant) -> Trial:
    """Return the trial with one measurement for each of the rounds whose sizes were most like the expected ones."""
    rounds = []
    for (at, timing), by_size in rounds_of(trial.measurements).items():
        seconds = weighted_seconds(workload, by_size) if tuned == workload.variant else None
        prediction = _Prediction(seconds, distance=0) if seconds else _predicted(workload, trial, tuned, by_size)
        if prediction:
            rounds.append((prediction.distance, Measurement(prediction.seconds, timing, at)))
    farthest = min((distance for distance, _ in rounds), default=0) + _AS_NEAR
    measurements = tuple(measurement for distance, measurement in rounds if distance <= farthest)
    return msgspec.structs.replace(trial, measurements=measurements)


def _predicted(
    workload: Workload, trial: Trial, tuned: Variant, by_size: Mapping[SymbolValues, float]
) -> _Prediction | None:
    """Predict a round's time at the expected sizes. Return None if its schedule or its sizes do not fit."""
    schedule = schedule_from_json(trial.schedule, workload.scope.templates)
    if schedule is None:
        return None
    times = []
    distances = []
    try:
        timed = {values: _point(workload, tuned, values) for values in by_size}
        for point, _ in workload.points:
            distance, nearest = _nearest(point, timed)
            times.append(by_size[nearest] * _estimate(schedule, point) / _estimate(schedule, timed[nearest]))
            distances.append(distance)
    except _MISFITS:
        return None
    return _Prediction(workload.weighted(times), max(distances))


def _nearest(point: Workload, timed: Mapping[SymbolValues, Workload]) -> tuple[float, SymbolValues]:
    return min((abs(math.log(other.work / point.work)), values) for values, other in timed.items())


@lru_cache(maxsize=1024)
def _point(workload: Workload, tuned: Variant, values: SymbolValues) -> Workload:
    return replace(workload, variant=tuned).point(values)


@lru_cache(maxsize=1 << 14)
def _estimate(schedule: Schedule, point: Workload) -> float:
    return schedule.estimate(point)
