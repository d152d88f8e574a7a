"""The result of timing Strop beside other engines. Every comparing script gives it, whatever it times."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count

from msgspec import Struct

from strop.report.peers.comparison import Comparison, Rounds, speedup

# Strop's programs are called builds. All other engines are peers.
UNTUNED = "untuned"
TUNED = "tuned"
FLOAT32 = "float32"  # the build with no tolerance, beside those that have one
BUILDS = (FLOAT32, UNTUNED, TUNED)

ONNX_RUNTIME = "onnxruntime"
OPENVINO = "openvino"
ONNX_RUNTIME_INT8 = "onnxruntime-int8"
OPENVINO_NARROW = "openvino-narrow"
GENAI = "onnxruntime-genai"
LLAMA = "llama.cpp"


class Errors(Struct):
    """One engine's errors over many inputs."""

    median: float
    largest: float
    within_tolerance: int
    inputs: int


class Speeds(Struct, omit_defaults=True):
    """One model on one number of threads."""

    model: str
    threads: int
    seconds: dict[str, float]  # of one run, by engine
    ratios: dict[str, dict[str, float]]  # each build's speed over that of each other engine
    versions: dict[str, str] = {}  # of the peers
    case: str = ""  # if a model is timed in several ways
    tokens: int = 0  # that one run of a language model handles
    error: float | None = None  # the largest difference between a build and a peer
    is_accurate: bool = True
    errors: dict[str, Errors] = {}  # by engine, if there is a tolerance
    extras: dict[str, float] = {}  # further columns, by their headings
    notes: list[str] = []

    def over(self, build: str, others: Sequence[str]) -> float | None:
        """Return a build's speed over the fastest of the others that ran the model."""
        ratios = self.ratios.get(build, {})
        return min((ratios[other] for other in others if other in ratios), default=None)


class Failure(Struct):
    model: str
    threads: int
    reason: str

    @classmethod
    def of(cls, model: str, threads: int, error: BaseException) -> "Failure":
        return cls(model, threads, " ".join(f"{type(error).__name__}: {error}".split()))

    def __str__(self) -> str:
        return f"- {self.model}, threads={self.threads}: FAILED: {self.reason}"


def speeds_of_comparison(model: str, comparison: Comparison, is_stream: bool = False) -> Speeds:
    """A stream's requests differ, so its time is their mean. Otherwise it is the median."""
    seconds = {x.name: x.total_s / x.runs if is_stream else x.median_s for x in comparison.timings}
    versions = {x.name: x.version for x in comparison.timings if x.name not in BUILDS}
    ratios: dict[str, dict[str, float]] = {name: {} for name in seconds if name in BUILDS}
    notes = [f"no result from {refusal.name}: {refusal.reason}" for refusal in comparison.refusals]
    for match in comparison.matches:
        ratios[match.name][match.peer] = match.speedup
        if not match.within_budget:
            notes.append(f"OVER BUDGET: {match.name} differs from {match.peer} by {match.error:.1e}")
    errors = (match.error for match in comparison.matches if match.peer not in BUILDS)
    return Speeds(
        model,
        comparison.threads,
        seconds,
        ratios,
        versions,
        error=max(filter(math.isfinite, errors), default=None),
        is_accurate=comparison.within_budget,
        notes=notes,
    )


def speeds_of_rounds(model: str, threads: int, rounds: Mapping[str, Rounds]) -> Speeds:
    seconds = {name: statistics.median(map(statistics.median, own)) for name, own in rounds.items()}
    ratios = {
        build: {other: speedup(rounds[build], theirs) for other, theirs in rounds.items() if other != build}
        for build in (UNTUNED, TUNED)
        if build in rounds
    }
    return Speeds(model, threads, seconds, ratios)


def in_turns(
    names: Sequence[str], turn: Callable[[str, int], list[float]], least_rounds: int, seconds: float = 0
) -> dict[str, list[list[float]]]:
    """Give each engine a turn in each round, with another going first each time.

    `turn` takes an engine's name and the round's number, and returns the seconds of its runs.
    """
    rounds: dict[str, list[list[float]]] = {name: [] for name in names}
    order = deque(names)
    deadline = time.monotonic() + seconds
    for number in count():
        if number >= least_rounds and time.monotonic() >= deadline:
            break
        for name in order:
            rounds[name].append(turn(name, number))
        order.rotate()
    return rounds
