"""What more trials should gain. This is the forecast, and it ends runs that have no budget.

A variant's search is expected to have a share of its time still to gain. That share grows with the distance from
its floor. It grows more where the variant is further above its analytic estimate than the other variants are: the
estimate has then missed something that another schedule may avoid. The share shrinks as a power of the trials made.
Kernels of quantised models gain much less than others.

Some algorithms are never a default, because only timing can show that they pay. If the estimate says that such a
schedule is faster, that is the variant's *promise*. The search tries the best estimates first, so it is won early.

What a run really gains is skewed: often nothing, and now and then several times what was expected. So the interval
reaches from today's latency to well past the expected one.
`benchmarks/backtest.py` fits the constants to real runs.
"""

import heapq
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import NamedTuple


class Interval(NamedTuple):
    expected: float
    low: float
    high: float


@dataclass(frozen=True)
class GainModel:
    scale: float = 0.008  # still to gain after one trial, at e times the floor
    headroom_power: float = 1.3
    excess_share: float = 0.7  # of a variant's excess that is still to gain then
    patience: float = 14.0  # trials
    decay: float = 0.85
    integer_share: float = 0.1  # of all that, for a kernel that multiplies integers
    promise_share: float = 0.5  # of a promise, that comes true
    most_factor: float = 3.8  # the fast end of the 80% interval gains this many times what is expected...
    most_offset: float = 0.028  # ...plus this share of the latency

    def unfound(self, trials: int) -> float:
        """Return the share of a search's whole gain that is still to be found after that many trials."""
        return float((1 + max(trials - 1, 0) / self.patience) ** -self.decay)

    def interval(self, latency: float, gain: float) -> Interval:
        """Return the latency after tuning that is expected to save `gain`."""
        most = self.most_factor * gain + self.most_offset * latency if gain > 0 else 0
        return Interval(latency - gain, max(latency - most, 0), latency)


FITTED = GainModel()
ROUND = 4  # candidates that are timed together
_WORTHWHILE = 0.005 / 60  # of a model's latency, gained in a second of tuning
_LEAST_HEADROOM = 0.02


@dataclass(frozen=True)
class SearchState:
    """Where the search of one variant stands. Times cover all its uses."""

    seconds: float
    floor: float  # the least that the hardware allows
    estimate: float
    trials: int
    untried: int
    trial_cost: float
    excess: float = 0  # the logarithm of how much further above its estimate it is than the median variant
    multiplies_integers: bool = False
    promise: float = 0  # the logarithm of how much faster the best untried estimate is than the leader's

    def timed_in_model(self, seconds: float) -> "SearchState":
        return replace(self, seconds=seconds, floor=min(self.floor, seconds))

    def after(self, trials: int, model: GainModel = FITTED) -> "SearchState":
        """Return where it should stand after more trials."""
        trials = min(trials, self.untried)
        headroom = max(math.log(self.seconds / self.floor), _LEAST_HEADROOM)
        whole_gain = model.scale * headroom**model.headroom_power + model.excess_share * max(self.excess, 0)
        if self.multiplies_integers:
            whole_gain *= model.integer_share
        found = model.unfound(self.trials) - model.unfound(self.trials + trials)
        tried_share = min(trials / ROUND, 1)
        gain = whole_gain * found + model.promise_share * self.promise * tried_share
        return replace(
            self,
            seconds=self.seconds * math.exp(-min(gain, headroom)),
            trials=self.trials + trials,
            untried=self.untried - trials,
            promise=self.promise * (1 - tried_share),
        )


class _Increment(NamedTuple):
    """Some more trials of one variant."""

    trials: int
    cost: float  # seconds of tuning
    saved: float  # seconds of latency
    after: SearchState

    @property
    def rate(self) -> float:
        return self.saved / self.cost if self.trials else 0


class GainForecast:
    """It plays the searches forward, taking the increments that save the most latency for their cost first."""

    def __init__(self, states: Sequence[SearchState], latency: float, models: int = 1, model: GainModel = FITTED):
        """`latency` is the sum over all the models, and includes kernels that cannot be tuned."""
        ratios = [math.log(state.seconds / state.estimate) for state in states]
        usual = statistics.median(ratios or [0])
        self.states = [replace(state, excess=ratio - usual) for state, ratio in zip(states, ratios)]
        self._latency = latency
        self._model = model
        self._worthwhile_rate = _WORTHWHILE * latency / max(models, 1)

    def after(self, seconds: float) -> Interval:
        """Return the latency after that much searching, with an 80% interval."""
        gain = sum(increment.saved * part for increment, part in self._within(seconds))
        return self._model.interval(self._latency, gain)

    def trials_in(self, seconds: float) -> int:
        """Return how many trials that much searching makes. They stop growing once every schedule has been tried."""
        return round(sum(increment.trials * part for increment, part in self._within(seconds)))

    def seconds_for(self, trials: int) -> float:
        """Return how long that many trials take, or all that are left if those are fewer."""
        seconds = 0.0
        for increment in self._increments():
            seconds += increment.cost * min(trials / increment.trials, 1)
            trials -= increment.trials
            if trials <= 0:
                break
        return seconds

    def is_worthwhile(self, state: SearchState) -> bool:
        """Return whether one of `states` still gains at a rate of half a percent of a model's latency a minute."""
        return self._next(state).rate >= self._worthwhile_rate

    def worthwhile_seconds(self) -> float:
        """Return how long it will take until no search `is_worthwhile`."""
        paying = takewhile(lambda increment: increment.rate >= self._worthwhile_rate, self._increments())
        return sum(increment.cost for increment in paying)

    def _next(self, state: SearchState) -> _Increment:
        after = state.after(max(ROUND, state.trials // 4), self._model)  # long searches take longer strides
        trials = after.trials - state.trials
        return _Increment(trials, trials * state.trial_cost, state.seconds - after.seconds, after)

    def _increments(self) -> Iterator[_Increment]:
        queue: list[tuple[float, int, _Increment]] = []

        def offer(number: int, state: SearchState) -> None:
            if state.untried:
                increment = self._next(state)
                heapq.heappush(queue, (-increment.rate, number, increment))

        for number, state in enumerate(self.states):
            offer(number, state)
        while queue:
            _, number, increment = heapq.heappop(queue)
            yield increment
            offer(number, increment.after)

    def _within(self, seconds: float) -> Iterator[tuple[_Increment, float]]:
        """Yield the increments that begin within that time, each with the part of it that fits."""
        for increment in self._increments():
            if seconds <= 0:
                return
            yield increment, min(seconds / increment.cost, 1)
            seconds -= increment.cost
