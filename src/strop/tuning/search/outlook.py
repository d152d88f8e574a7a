"""What more trials should gain. It steers the task scheduler, ends unbudgeted runs, and is the forecast.

A variant's search is expected to have a share of its time still to gain. That share grows with the
distance from its floor, and more so where it is further above its analytic estimate than the
other variants are: the estimate has then missed something that another schedule may avoid. The share shrinks
as a power of the trials made. `benchmarks/backtest.py` fits the constants to real runs.
"""

import heapq
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple


@dataclass(frozen=True)
class GainModel:
    scale: float = 0.015  # still to gain after one trial, at e times the floor
    headroom_power: float = 1.3
    excess_share: float = 0.7  # of a variant's excess that is still to gain then
    patience: float = 3.5  # trials
    decay: float = 0.85
    spread: float = 0.6  # of the 80% interval, as a share of the expected gain...
    noise: float = 0.0044  # ...plus this share of the latency


FITTED = GainModel()
ROUND = 4  # candidates that are timed together with the leader
_LOOK_AHEAD = 16  # rounds, over which it is judged whether to go on
_WORTHWHILE = 0.005 / 60  # of a model's latency, gained in a second of tuning


@dataclass(frozen=True)
class Prospect:
    """Where the search of one variant stands. Times cover all its uses."""

    seconds: float
    floor: float
    estimate: float
    trials: int
    untried: int
    trial_cost: float
    stalled: int = 0  # trials since the last gain
    excess: float = 0  # see `compared`

    def timed_in_model(self, seconds: float) -> "Prospect":
        return replace(self, seconds=seconds, floor=min(self.floor, seconds))

    def after(self, trials: int, model: GainModel = FITTED) -> "Prospect":
        """Where it should stand after more trials."""
        trials = min(trials, self.untried)
        headroom = max(math.log(self.seconds / self.floor), 0.02)

        def unfound(made: int) -> float:
            return float((1 + max(made - 1, 0) / model.patience) ** -model.decay)

        found = unfound(self.trials) - unfound(self.trials + trials)
        gain = min(
            (model.scale * headroom**model.headroom_power + model.excess_share * max(self.excess, 0)) * found, headroom
        )
        counts = {"trials": self.trials + trials, "untried": self.untried - trials, "stalled": self.stalled + trials}
        return replace(self, seconds=self.seconds * math.exp(-gain), **counts)

    def rate(self, trials: int, model: GainModel = FITTED) -> float:
        """Seconds of latency saved by a second of tuning, over the next trials."""
        later = self.after(trials, model)
        return (self.seconds - later.seconds) / (max(later.trials - self.trials, 1) * self.trial_cost)

    def priority(self, trials: int, model: GainModel = FITTED) -> float:
        """The rate, adjusted for exploring.

        A search that has stalled is likelier than most to have found its best. One that is faster than
        estimated promises no gain, but its estimate is a poor guide, so it needs more trials.
        """
        doubtful = replace(self, excess=max(self.excess, -self.excess / 2))
        return doubtful.rate(trials, model) / (1 + self.stalled / ROUND) ** 2


def compared(prospects: Sequence[Prospect]) -> list[Prospect]:
    """Set each one's excess: how much further above its estimate it is than the median one, as a logarithm."""
    ratios = [math.log(prospect.seconds / prospect.estimate) for prospect in prospects]
    usual = statistics.median(ratios or [0])
    return [replace(prospect, excess=ratio - usual) for prospect, ratio in zip(prospects, ratios)]


class Interval(NamedTuple):
    expected: float
    low: float
    high: float


class _Step(NamedTuple):
    """Some more trials of one variant."""

    trials: int
    cost: float  # seconds of tuning
    saved: float  # seconds of latency


class Outlook:
    """Plays the task scheduler forward: each step goes to the variant with the highest priority."""

    def __init__(
        self, prospects: Sequence[Prospect], latency: float, models: int = 1, model: GainModel = FITTED
    ) -> None:
        """`latency` is the sum over all the models, and includes kernels that cannot be tuned."""
        self.prospects, self.latency, self.model = compared(prospects), latency, model
        self.worthwhile_rate = _WORTHWHILE * latency / max(models, 1)

    def _steps(self) -> Iterator[_Step]:
        def entry(number: int, prospect: Prospect) -> tuple[float, int, Prospect]:
            return -prospect.priority(_stride(prospect), self.model), number, prospect

        queue = sorted(entry(*pair) for pair in enumerate(self.prospects) if pair[1].untried)
        while queue:
            _, number, prospect = heapq.heappop(queue)
            later = prospect.after(_stride(prospect), self.model)
            trials = later.trials - prospect.trials
            yield _Step(trials, trials * prospect.trial_cost, prospect.seconds - later.seconds)
            if later.untried:
                heapq.heappush(queue, entry(number, later))

    def after(self, seconds: float) -> Interval:
        """The latency after that much searching, with an 80% interval."""
        gain = 0.0
        for _, cost, saved in self._steps():
            gain += saved * min(seconds / cost, 1)
            if (seconds := seconds - cost) <= 0:
                break
        margin = self.model.spread * gain + self.model.noise * self.latency * (gain > 0)
        expected = self.latency - gain
        return Interval(expected, expected - margin, min(expected + margin, self.latency))

    def trials_in(self, seconds: float) -> int:
        """How many trials that much searching makes. They stop growing once every schedule has been tried."""
        trials = 0.0
        for step in self._steps():
            trials += step.trials * min(seconds / step.cost, 1)
            seconds -= step.cost
            if seconds <= 0:
                break
        return round(trials)

    def seconds_for(self, trials: int) -> float:
        """How long that many trials take, or all that are left if those are fewer."""
        seconds = 0.0
        for step in self._steps():
            seconds += step.cost * min(trials / step.trials, 1)
            trials -= step.trials
            if trials <= 0:
                break
        return seconds

    def worthwhile_seconds(self) -> float:
        """How long a minute of tuning will go on saving half a percent of a model's latency."""
        seconds, steps = 0.0, self._steps()
        while ahead := list(islice(steps, _LOOK_AHEAD)):
            _, cost, saved = map(sum, zip(*ahead))
            if saved / cost < self.worthwhile_rate:
                break
            seconds += cost
        return seconds


def _stride(prospect: Prospect) -> int:
    return max(ROUND, prospect.trials // 4)
