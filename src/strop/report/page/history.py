"""What the trials tell: each variant's progress, the latency at any moment of tuning, and why some failed."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.compiler.prepare import timing_of
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.records import Trial, standings
from strop.report.page.data import Cause, Series
from strop.templates import Schedule, Workload

_MOMENTS = 300
_MOST_CAUSES = 20  # for each status; the rest are counted together
_LONGEST_DETAIL = 400
_NUMBER = re.compile(r"0x[\da-f]+|\d[\d.]*(?:e[-+]?\d+)?")


class _Gains(NamedTuple):
    """The trials of a variant that beat all before them."""

    at: Array
    seconds: Array


class History:
    """It is shown one task's trials at a time, and keeps little of them."""

    def __init__(self) -> None:
        self._costs: list[tuple[float, float]] = []
        self._gains: dict[Variant, _Gains] = {}
        self._failures: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))

    def count(self, trials: Sequence[Trial]) -> None:
        self._costs += [(trial.at, max(trial.cost_s, 0)) for trial in trials]
        for trial in trials:
            if trial.status != "ok":
                detail = trial.detail.strip()[:_LONGEST_DETAIL]
                self._failures[trial.status][_NUMBER.sub("", detail.partition("\n")[0])].append((trial.task, detail))

    def follow(self, workload: Workload, trials: Sequence[Trial], default: Schedule, most_points: int) -> Series:
        """Beyond `most_points`, it keeps the trials that gained and an even sample of the others."""
        variant = workload.variant
        own = sorted((trial for trial in trials if trial.variant == variant.id), key=lambda trial: trial.at)
        timed = {id(standing.trial): standing.seconds for standing in standings(own, timing_of(workload))}
        times = np.array([timed.get(id(trial), np.inf) for trial in own])
        gained = np.flatnonzero(times < np.minimum.accumulate(np.r_[np.inf, times])[:-1])
        if len(gained):
            self._gains[variant] = _Gains(np.array([own[number].at for number in gained]), times[gained])
        shown = sorted({*_spread(gained.tolist(), most_points), *_spread(range(len(own)), most_points)})
        points = tuple((n + 1, timed.get(id(own[n]))) for n in shown if id(own[n]) in timed or own[n].status != "ok")
        wanted = json.loads(json.dumps(default.to_json()))  # as it is stored, with lists for tuples
        defaults = (timed[id(t)] for t in reversed(own) if id(t) in timed and t.schedule == wanted)
        return Series(len(own), sum(trial.status != "ok" for trial in own), points, next(defaults, None))

    def latencies(
        self, today: Mapping[Variant, float], joints: Mapping[Variant, Sequence[Variant]]
    ) -> tuple[tuple[float, float], ...]:
        """Pairs of tuning time and latency: each kernel's time today, scaled by how far behind its leader was then."""
        ends, costs = np.array(sorted(self._costs)).reshape(-1, 2).T
        spent, ends = np.r_[0, np.cumsum(costs)], np.r_[-np.inf, ends]
        picked = np.unique(np.r_[0, np.searchsorted(spent, np.linspace(0, spent[-1], _MOMENTS), "right") - 1])
        moments, total = ends[picked], np.zeros(len(picked))
        for variant, seconds in today.items():
            if variant not in self._gains:
                total += seconds
                continue
            best, members = self._best(variant, moments), joints.get(variant, ())
            if members and all(member in self._gains for member in members):
                apart = np.sum([self._best(member, moments) for member in members], axis=0)
                best = np.where(moments < self._gains[variant].at[0], apart, np.minimum(best, apart))
            total += seconds * best / best[-1]
        return tuple(zip(spent[picked].tolist(), total.tolist()))

    def _best(self, variant: Variant, moments: Array) -> Array:
        """A variant's first trial is of the schedule that it had before, so that also stands for earlier moments."""
        at, seconds = self._gains[variant]
        return seconds[np.maximum(np.searchsorted(at, moments, "right") - 1, 0)]

    def causes(self) -> tuple[Cause, ...]:
        """Messages that differ only in their numbers are one cause."""
        causes = []
        for status, kinds in self._failures.items():
            groups = sorted(kinds.values(), key=len, reverse=True)
            if rest := [(task, "Other messages") for group in groups[_MOST_CAUSES:] for task, _ in group]:
                groups[_MOST_CAUSES:] = [rest]
            causes += [Cause(status, g[0][1], len(g), tuple(dict.fromkeys(task for task, _ in g))) for g in groups]
        return tuple(sorted(causes, key=lambda cause: -cause.trials))


def _spread(numbers: Sequence[int], most: int) -> list[int]:
    """Evenly, with the first and the last."""
    return [numbers[at] for at in np.linspace(0, len(numbers) - 1, min(most, len(numbers))).round().astype(int)]
