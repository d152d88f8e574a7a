"""The result of a benchmark, and how the times of runs become its figures."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from strop.compiler.accuracy import BUDGET
from strop.compiler.decoders import PhaseSpeed
from strop.compiler.expected import ExpectedSizes, OpenDim
from strop.compiler.tolerance import DEFAULT_TOLERANCE
from strop.ir.loops import Array
from strop.report.peers.engines import STROP
from strop.targets import Device

Rounds: TypeAlias = Sequence[Sequence[float]]  # the seconds of each run in each round


@dataclass(frozen=True)
class Timing:
    """One engine's latency over all its runs."""

    name: str
    version: str
    median_s: float
    lower_quartile_s: float
    upper_quartile_s: float
    runs: int
    load_s: float
    total_s: float = 0  # of all the runs
    phases: tuple[PhaseSpeed, ...] = ()  # of a language model


@dataclass(frozen=True)
class PeerResult:
    """One compiled model against one other engine."""

    name: str
    peer: str
    speedup: float  # above 1 when the compiled model is the faster
    error: float  # from the peer's outputs; by default the largest, as a share of their largest magnitude
    within_budget: bool


@dataclass(frozen=True)
class Refusal:
    """A peer that could not load the model, failed while running it, or gave a wrong answer."""

    name: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    """What `strop.bench` measured.

    timings: The times of each engine. Strop's come first.
    matches: For each other engine, Strop's speedup and the difference between their outputs.
    refusals: The engines that could not run the model.
    device: The machine that was measured, or `None` for this one.
    open_dims: The open dimensions. If there are any, the runs had different requests.
    budget: The error that is allowed. A quantised model is allowed more.
    is_generation: Whether it is a language model. A run is then the mean of its prompts and steps, after warming up.
    metric: The metric of `budget`, and of the `error` of each match.
    compared: The number of requests whose outputs were compared.
    """

    threads: int
    rounds: int
    timings: tuple[Timing, ...]
    matches: tuple[PeerResult, ...]
    refusals: tuple[Refusal, ...]
    device: Device | None = None
    open_dims: tuple[OpenDim, ...] = ()
    budget: float = BUDGET
    is_generation: bool = False
    metric: str = DEFAULT_TOLERANCE.measure
    compared: int = 0

    @property
    def within_budget(self) -> bool:
        """Whether the outputs agree well enough. If not, `strop bench` exits with status 1."""
        return all(match.within_budget for match in self.matches)

    def timing(self, name: str = STROP) -> Timing | None:
        """Return the times of one engine, by default Strop's."""
        return next((timing for timing in self.timings if timing.name == name), None)

    def match(self, peer: str, name: str = STROP) -> PeerResult | None:
        """Return the comparison with one other engine."""
        return next((match for match in self.matches if (match.name, match.peer) == (name, peer)), None)


def timing_of_runs(
    name: str, engine_version: str, times: Array, load_s: float, phases: tuple[PhaseSpeed, ...]
) -> Timing:
    lower, median, upper = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
    return Timing(name, engine_version, median, lower, upper, len(times), load_s, float(times.sum()), phases)


def means_of_generation(times: Array, expected: ExpectedSizes) -> tuple[list[list[float]], tuple[PhaseSpeed, ...]]:
    """From seconds by round and request, return the mean request's time in each round, and the speed of each phase."""
    weights = expected.weights
    means = np.average(times, axis=1, weights=weights, keepdims=True)
    return means.tolist(), expected.speeds(zip(expected.requests, np.median(times, axis=0).tolist(), weights))


def total_speedup(ours: Rounds, theirs: Rounds) -> float:
    """Return how many times faster we are over all runs together."""
    return sum(map(sum, theirs)) / sum(map(sum, ours))


def speedup(ours: Rounds, theirs: Rounds) -> float:
    """Return how many times faster we are, from the times of both sides' runs in each round."""
    median = statistics.median
    return median(median(their) / median(our) for our, their in zip(ours, theirs, strict=True))
