"""What has been timed so far, on any task and device, and a ranking model trained on it."""

import math
import sys
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from strop.errors import InputError
from strop.ir.loops import Array
from strop.records import Store, standings
from strop.schedules import Schedule, Space, Workload, schedule_from_json
from strop.search.features import distance, features
from strop.targets import resolve_target

_MOST_ROWS = 4000  # that are trained on, so that a large database costs no more than this
_MOST_ROWS_A_SERIES = 300
_LEAST_ROWS = 6
_GROWTH = 1.2  # of the rows, after which the model is trained again
_SHARPNESS = 12  # the ranking's log-odds for each factor of e in time
_ROUNDS = 80
_PARAMETERS = {
    "objective": "rank:pairwise",
    "lambdarank_pair_method": "mean",
    "lambdarank_num_pair_per_sample": 4,
    "lambdarank_normalization": False,
    "max_depth": 5,
    "eta": 0.3,
    "max_bin": 32,
    "nthread": 1,
    "verbosity": 0,
}
_SIMILAR, _FARTHEST = 3, 6.0


@dataclass
class _Series:
    """The times of one variant on one device."""

    workload: Workload
    seconds: dict[Schedule, float] = field(default_factory=dict)
    rows: dict[Schedule, tuple[dict[str, float], float]] = field(default_factory=dict)

    def row(self, schedule: Schedule) -> tuple[dict[str, float], float]:
        """Its features, and the score that its analytic estimate gives it."""
        if schedule not in self.rows:
            estimate = schedule.estimate(self.workload)
            self.rows[schedule] = features(self.workload, schedule, estimate), -_SHARPNESS * math.log(estimate)
        return self.rows[schedule]


class Experience:
    """The trees start from the analytic estimate, so they learn only where it is wrong."""

    def __init__(self, seed: int, records: Store | None = None) -> None:
        self.seed, self._records = seed, records
        self._series: dict[Hashable, _Series] = {}
        self._booster: Any = None
        self._columns: dict[str, int] = {}
        self._observed = self._trained_at = 0

    def _of(self, workload: Workload) -> _Series:
        if self._records:
            records, self._records = self._records, None
            for known, seconds in _read(records):  # apart from this run's: their processor or code may differ
                self._series[len(self._series)] = _Series(known, seconds)
                self._observed += len(seconds)
        return self._series.setdefault(workload, _Series(workload))

    def observe(self, workload: Workload, seconds: Mapping[Schedule, float]) -> None:
        series = self._of(workload)
        before = len(series.seconds)
        series.seconds |= {schedule: time for schedule, time in seconds.items() if time < math.inf}
        self._observed += len(series.seconds) - before

    def suggestions(self, space: Space) -> Iterator[Schedule]:
        """The best schedules of the most similar workloads, fitted to this space."""
        own = self._of(space.workload)
        others = [(distance(space.workload, s.workload), s) for s in self._series.values() if s is not own]
        for _, series in sorted((pair for pair in others if pair[0] < _FARTHEST), key=lambda pair: pair[0])[:_SIMILAR]:
            allowed = sorted(filter(space.allows, series.seconds), key=series.seconds.__getitem__)
            yield from map(space.nearest, allowed[:2])

    def predict(self, workload: Workload, schedules: Sequence[Schedule]) -> Array:
        """Roughly the logarithm of each time, but for a constant."""
        rows, scores = zip(*map(self._of(workload).row, schedules))
        if self._observed >= max(_LEAST_ROWS, min(_GROWTH * self._trained_at, self._trained_at + _MOST_ROWS / 5)):
            self._train()
        learnt = self._booster.inplace_predict(self._matrix(rows), predict_type="margin") if self._booster else 0
        return np.asarray(-(np.array(scores) + learnt) / _SHARPNESS)

    def _matrix(self, rows: Sequence[Mapping[str, float]]) -> Array:
        return np.array([[row.get(name, math.nan) for name in self._columns] for row in rows], np.float32)

    def _train(self) -> None:
        self._trained_at = self._observed
        if not (xgboost := _xgboost()):
            return
        rows, margins, labels, groups = list[dict[str, float]](), list[float](), list[float](), []
        usable = [series for series in self._series.values() if len(series.seconds) > 1]
        for series in usable:
            ranked = sorted(series.seconds, key=series.seconds.__getitem__)
            ranked = _thinned(ranked, min(_MOST_ROWS_A_SERIES, max(_MOST_ROWS // len(usable), 12)))
            described, scores = zip(*map(series.row, ranked))
            rows += described
            margins += [score - max(scores) for score in scores]
            labels += [series.seconds[ranked[0]] / series.seconds[schedule] for schedule in ranked]
            groups.append(len(ranked))
        if rows:
            self._columns = {name: at for at, name in enumerate(sorted({name for row in rows for name in row}))}
            data = xgboost.DMatrix(self._matrix(rows), labels, base_margin=margins, group=groups, nthread=1)
            self._booster = xgboost.train(_PARAMETERS | {"seed": self.seed % 2**31, "base_score": 0}, data, _ROUNDS)


@cache
def _xgboost() -> Any:
    """It is slow to import, and short runs never need it."""
    try:
        return import_module("xgboost")
    except (ImportError, ValueError) as error:  # the latter if its library does not load
        remedy = "Run `brew install libomp`" if sys.platform == "darwin" else "Install xgboost-cpu again"
        cause = str(error).strip().partition("\n")[0]
        warnings.warn(f"XGBoost cannot be used ({cause}), so estimates guide the search. {remedy}.", stacklevel=1)
        return None


def _thinned(ranked: Sequence[Schedule], most: int) -> list[Schedule]:
    """All the leaders, and ever fewer of the rest."""
    positions = np.arange(most) + (len(ranked) - most) * np.linspace(0, 1, most) ** 3
    return list(ranked) if len(ranked) <= most else [ranked[int(at)] for at in positions]


def _read(records: Store) -> Iterator[tuple[Workload, dict[Schedule, float]]]:
    """The most recent series, as far as they will be trained on."""
    rows = 0
    for _, name, device, count in records.series():
        try:
            variant, target = records.variant(name), resolve_target(device.target)
        except InputError:  # from a later version of Strop
            continue
        if variant is None:
            continue
        ranked = standings(records.trials(variant=name, device=device), "cold")
        schedules = ((schedule_from_json(standing.trial.schedule), standing.seconds) for standing in ranked[::-1])
        if seconds := {schedule: time for schedule, time in schedules if schedule and schedule.applies(variant)}:
            is_cold = any(m.timing == "cold" for m in ranked[0].trial.measurements)
            yield Workload(variant, target, device.threads, is_cold), seconds
        if (rows := rows + count) > 3 * _MOST_ROWS:
            return
