"""What the trials tell: each variant's progress, the latency at any moment of tuning, and why some failed."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strop.compiler.judging import standings_of
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.records import Trial
from strop.report.page.data import Cause, TrialHistory
from strop.templates import Schedule, Workload

_MOMENTS = 300
_MOST_CAUSES = 20  # for each status; the rest are counted together
_LONGEST_DETAIL = 400
_NUMBER = re.compile(r"0x[\da-f]+|\d[\d.]*(?:e[-+]?\d+)?")


class _Gains(NamedTuple):
    """The trials of a variant that beat all before them."""

    at: Array
    seconds: Array


class TuningTimeline:
    """A summary of all trials. It takes them one task at a time, so that they need not all be in memory."""

    def __init__(self) -> None:
        self._costs: list[tuple[float, float]] = []  # when each trial ended, and its tuning time
        self._gains: dict[Variant, _Gains] = {}
        # By status, then by message without its numbers: the task and the message of each failed trial.
        self._failures: dict[str, dict[str, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))

    def count(self, trials: Sequence[Trial]) -> None:
        self._costs += [(trial.at, max(trial.cost_s, 0)) for trial in trials]
        for trial in trials:
            if trial.status != "ok":
                detail = trial.detail.strip()[:_LONGEST_DETAIL]
                pattern = _NUMBER.sub("", detail.partition("\n")[0])
                self._failures[trial.status][pattern].append((trial.task, detail))

    def follow(self, workload: Workload, trials: Sequence[Trial], default: Schedule, most_points: int) -> TrialHistory:
        """Return one variant's trials for its chart, and note its gains for `latencies`.

        Of more than `most_points` trials, it keeps those that gained and an even sample of the others.
        """
        variant = workload.variant
        own = sorted((trial for trial in trials if trial.variant == variant.id), key=lambda trial: trial.at)
        timed = {id(standing.trial): standing.seconds for standing in standings_of(workload, own)}
        times = np.array([timed.get(id(trial), np.inf) for trial in own])
        best_before = np.minimum.accumulate(np.r_[np.inf, times])[:-1]
        gained = np.flatnonzero(times < best_before)
        if len(gained):
            self._gains[variant] = _Gains(np.array([own[number].at for number in gained]), times[gained])
        shown = sorted({*_spread(gained.tolist(), most_points), *_spread(range(len(own)), most_points)})
        points = tuple((n + 1, timed.get(id(own[n]))) for n in shown if id(own[n]) in timed or own[n].status != "ok")
        wanted = json.loads(json.dumps(default.to_json()))  # as it is stored, with lists for tuples
        defaults = (timed[id(t)] for t in reversed(own) if id(t) in timed and t.schedule == wanted)
        return TrialHistory(len(own), sum(trial.status != "ok" for trial in own), points, next(defaults, None))

    def latencies(
        self, today: Mapping[Variant, float], joints: Mapping[Variant, Sequence[Variant]]
    ) -> tuple[tuple[float, float], ...]:
        """Return pairs of tuning time and the latency at that moment.

        A kernel's past time is its time `today`, times the ratio of its best trial then to its best trial now.
        """
        ends, costs = np.array(sorted(self._costs)).reshape(-1, 2).T
        spent = np.r_[0, np.cumsum(costs)]  # starting from the moment before any trial
        ends = np.r_[-np.inf, ends]
        picked = np.unique(np.r_[0, np.searchsorted(spent, np.linspace(0, spent[-1], _MOMENTS), "right") - 1])
        moments = ends[picked]
        total = np.zeros(len(picked))
        for variant, seconds in today.items():
            if variant not in self._gains:
                total += seconds
                continue
            best = self._best(variant, moments)
            members = joints.get(variant, ())
            if members and all(member in self._gains for member in members):
                apart = np.sum([self._best(member, moments) for member in members], axis=0)
                best = np.where(moments < self._gains[variant].at[0], apart, np.minimum(best, apart))
            total += seconds * best / best[-1]
        return tuple(zip(spent[picked].tolist(), total.tolist()))

    def _best(self, variant: Variant, moments: Array) -> Array:
        """Return a variant's best time at each moment. Its first trial is the default, so also serves earlier ones."""
        at, seconds = self._gains[variant]
        return seconds[np.maximum(np.searchsorted(at, moments, "right") - 1, 0)]

    def causes(self) -> tuple[Cause, ...]:
        """Group the failed trials, the largest group first. Messages that differ only in numbers are one cause."""
        causes = []
        for status, kinds in self._failures.items():
            groups = sorted(kinds.values(), key=len, reverse=True)
            rest = [(task, "Other messages") for group in groups[_MOST_CAUSES:] for task, _ in group]
            if rest:
                groups[_MOST_CAUSES:] = [rest]
            for group in groups:
                tasks, messages = zip(*group)
                causes.append(Cause(status, messages[0], len(group), tuple(dict.fromkeys(tasks))))
        return tuple(sorted(causes, key=lambda cause: -cause.trials))


def _spread(numbers: Sequence[int], most: int) -> list[int]:
    """Pick at most that many, evenly spaced, with the first and the last."""
    return [numbers[at] for at in np.linspace(0, len(numbers) - 1, min(most, len(numbers))).round().astype(int)]
