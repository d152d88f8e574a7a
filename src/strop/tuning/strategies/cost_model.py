"""What has been timed so far, on any task and device, and a ranking model trained on it."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.space import Space, schedule_from_json
from strop.errors import InputError, ShapeError
from strop.ir.loops import Array
from strop.records import RecordStore, standings
from strop.targets import Target
from strop.templates import Schedule, Workload
from strop.tuning.strategies.boosting import Forest, fit_ranking
from strop.tuning.strategies.features import distance, features

_MOST_ROWS = 4000  # that are trained on, so that a large database costs no more than this
_MOST_ROWS_A_SERIES = 300
_MOST_SCANNED = 50_000  # of the last trials, among which those of usable devices are sought
_LEAST_ROWS = 6
_SLOW_TO_LEARN = 2000  # trials in a database, from which on a run times its first rounds before it learns from them
_GROWTH = 1.2  # of the rows, after which the model is trained again
_SHARPNESS = 12  # the ranking's log-odds for each factor of e in time
_SIMILAR = 3  # workloads whose best schedules are suggested...
_FARTHEST = 6.0  # ...if they are within this `distance`


@dataclass(eq=False)
class _Series:
    """The times of one variant on one device, as far as they will be trained on."""

    workload: Workload
    seconds: dict[Schedule, float] = field(default_factory=dict)
    observed: int = 0

    def row(self, schedule: Schedule) -> tuple[dict[str, float], float]:
        """Its features, and the score that its analytic estimate gives it."""
        return _row(self, schedule)


@lru_cache(maxsize=3 * _MOST_ROWS)  # every schedule that is considered has one, and there are many for each trial
def _row(series: _Series, schedule: Schedule) -> tuple[dict[str, float], float]:
    workload = series.workload
    usual_cycles = schedule.estimate(workload.usual)
    described = features(workload.usual, schedule, usual_cycles)
    cycles = schedule.expected_cycles(workload) if workload.expected else usual_cycles
    return {sys.intern(name): value for name, value in described.items()}, -_SHARPNESS * math.log(cycles)


class CostModel:
    """The trees start from the analytic estimate, so they learn only where it is wrong."""

    def __init__(self, seed: int, records: RecordStore | None = None) -> None:
        self.seed = seed
        self._records = records  # until they have been read
        self._series: dict[Hashable, _Series] = {}
        self._forest: Forest | None = None
        self._columns: dict[str, int] = {}
        self._observed = 0  # times, over all series
        self._trained_at = 0  # that many
        self._opened_at = records.last_trial() if records else 0

    def _of(self, workload: Workload) -> _Series:
        if self._records and (self._opened_at < _SLOW_TO_LEARN or self._records.last_trial() != self._opened_at):
            records, self._records = self._records, None
            # These stay apart from this run's, as device or code may differ.
            for known, seconds in _read(records, workload.target):
                self._series[len(self._series)] = _Series(known, seconds)
                self._observed += len(seconds)
        return self._series.setdefault(workload, _Series(workload))

    def observe(self, workload: Workload, seconds: Mapping[Schedule, float]) -> None:
        """Take in all the times that a workload has so far."""
        series = self._of(workload)
        timed = {schedule: time for schedule, time in seconds.items() if time < math.inf}
        self._observed += len(timed) - series.observed
        series.observed = len(timed)
        series.seconds = timed
        most = _rows_each(len(self._usable()))
        if len(timed) > most:
            series.seconds = {s: timed[s] for s in _thinned(sorted(timed, key=timed.__getitem__), most)}

    def _usable(self) -> list[_Series]:
        return [series for series in self._series.values() if len(series.seconds) > 1]

    def suggestions(self, space: Space) -> Iterator[Schedule]:
        """The best schedules of the most similar workloads, fitted to this space."""
        own = self._of(space.workload)
        others = [(distance(space.workload.usual, s.workload.usual), s) for s in self._series.values() if s is not own]
        for _, series in sorted((pair for pair in others if pair[0] < _FARTHEST), key=lambda pair: pair[0])[:_SIMILAR]:
            allowed = sorted(filter(space.__contains__, series.seconds), key=series.seconds.__getitem__)
            yield from map(space.nearest, allowed[:2])

    def predict(self, workload: Workload, schedules: Sequence[Schedule]) -> Array:
        """Roughly the logarithm of each time, but for a constant."""
        rows, scores = zip(*map(self._of(workload).row, schedules))
        due = max(_LEAST_ROWS, min(_GROWTH * self._trained_at, self._trained_at + _MOST_ROWS / 5))
        if self._observed >= due and not self._records:
            self._train()
        learnt = self._forest.predict(self._matrix(rows)) if self._forest else 0
        return np.asarray(-(np.array(scores) + learnt) / _SHARPNESS)

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> Array:
        return np.array([[row.get(name, math.nan) for name in self._columns] for row in rows], np.float32)

    def _train(self) -> None:
        self._trained_at = self._observed
        rows: list[dict[str, float]] = []
        margins: list[float] = []  # each row's score by its estimate alone
        labels: list[float] = []  # its speed, where the best of its series has 1
        groups = []
        usable = self._usable()
        for series in usable:
            ranked = sorted(series.seconds, key=series.seconds.__getitem__)
            ranked = _thinned(ranked, _rows_each(len(usable)))
            described, scores = zip(*map(series.row, ranked))
            rows += described
            margins += [score - max(scores) for score in scores]
            labels += [series.seconds[ranked[0]] / series.seconds[schedule] for schedule in ranked]
            groups.append(len(ranked))
        if rows:
            self._columns = {name: at for at, name in enumerate(sorted({name for row in rows for name in row}))}
            self._forest = fit_ranking(
                self._matrix(rows), np.array(labels), np.array(margins), groups, self.seed % 2**31
            )


def _rows_each(series: int) -> int:
    return min(_MOST_ROWS_A_SERIES, max(_MOST_ROWS // max(series, 1), 12))


def _thinned(ranked: Sequence[Schedule], most: int) -> list[Schedule]:
    """All the leaders, and ever fewer of the rest."""
    positions = np.arange(most) + (len(ranked) - most) * np.linspace(0, 1, most) ** 3
    return list(ranked) if len(ranked) <= most else [ranked[int(at)] for at in positions]


def _read(records: RecordStore, own: Target) -> Iterator[tuple[Workload, dict[Schedule, float]]]:
    """The most recent series, as far as they will be trained on. An open variant has one for each timed size."""
    rows = 0
    for name, device in records.recent_series(_MOST_SCANNED):
        try:
            target = back_end_of(own).target_of(device)  # None for another back end, which shares no template
            variant = records.variant(name) if target else None
        except InputError:  # from a later version of Strop
            continue
        if target is None or variant is None:
            continue
        trials = list(records.trials(variant=name, device=device))
        for sizes in sorted({measurement.sizes for trial in trials for measurement in trial.measurements}):
            ranked = standings(trials, "cold", sizes=sizes)
            schedules = ((schedule_from_json(standing.trial.schedule), standing.seconds) for standing in ranked[::-1])
            seconds = {schedule: time for schedule, time in schedules if schedule and schedule.applies(variant)}
            seconds = {schedule: time for schedule, time in seconds.items() if not schedule.launch_threads}
            if seconds:
                is_cold = any(m.timing == "cold" for m in ranked[0].trial.measurements)
                with suppress(LookupError, ShapeError):  # the sizes may be damaged
                    yield Workload(variant, target, device.threads, is_cold).point(sizes), seconds
            rows += len(ranked)
        if rows > 3 * _MOST_ROWS:
            return
