"""What a worker does for a whole model: hold it under several plans, run them, and time them in turns."""

import math
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel, rebuilt_within_limits
from strop.compiler.link import Schedules, link
from strop.compiler.weights import PackedWeights
from strop.errors import ShapeError
from strop.graph.courses import Course
from strop.graph.kernels import KernelGraph
from strop.graph.task import Variant
from strop.ir.loops import Array
from strop.measure.machines.loaded import machine
from strop.measure.machines.machine import LoadedModel
from strop.measure.sent_graphs import GraphReceiver, SentGraph
from strop.system.host import usable_memory
from strop.targets import Target

LEAST_ROUNDS = 2
_MOST_ROUNDS = 200  # of comparing plans
_MOST_PROFILED_ROUNDS = 5000
_BATCH_SECONDS = 0.1  # of runs that a benchmark asks for at once
_MOST_RUNS = 100_000  # in such a batch
_WARM_UP = 0.002  # seconds; long enough, too, that the last model's threads have stopped spinning
_WARM_UP_BELOW = 0.05  # seconds; a slower model has outgrown the caches that a warm-up would fill
_PACKINGS_PART = 12  # packed weights that are kept for further plans take at most this part of the memory


class Request(NamedTuple):
    """The inputs of one run of a model."""

    feeds: Mapping[str, Array]
    share: float = 1.0  # of the model's time; with 0, only its outputs are checked
    course: Course | None = None  # if data decides it, and it has been seen
    is_compared: bool = True  # if not, it is only timed


class Answer(NamedTuple):
    """What came of one request."""

    outputs: list[Array]  # none unless it `is_compared`
    course: Course | None  # if data decides it


@dataclass
class _LoadedPlan:
    model: LoadedModel
    graph: KernelGraph
    schedules: Schedules
    fed: Request
    rounds: list[list[float]] = field(default_factory=list)  # the seconds of each timed request, in the latest timing

    def _feed(self, request: Request) -> None:
        if request is not self.fed:  # on a device, feeding sends the arrays again
            self.model.feed(request.feeds)
            self.fed = request

    def run(self, request: Request) -> list[Array]:
        self._feed(request)
        return self.model.run(is_checked=False)

    def kernel_seconds(self, requests: Sequence[Request], warm_up: float) -> Array:
        """Return each kernel's mean time. The first request warms the caches for the others."""
        timed = [request for request in requests if request.share]
        times: list[Array] = []
        for request in timed:
            self._feed(request)
            times.append(self.model.time_kernels(0 if times else warm_up))
        self.rounds.append([float(own.sum()) for own in times])
        mean = np.sum([request.share * own for request, own in zip(timed, times)], axis=0)
        return np.array(self.graph.apart(self.schedules, mean.tolist()))


@dataclass
class _HeldModel:
    requests: Sequence[Request]
    target: Target
    threads: int
    packed: PackedWeights | None
    graphs: GraphReceiver = field(default_factory=GraphReceiver)
    loaded: dict[str, _LoadedPlan] = field(default_factory=dict)


_open: list[_HeldModel] = []


def open_model(requests: Sequence[Request], target: Target, threads: int, keeps_packings: bool = False) -> None:
    packed = PackedWeights(usable_memory() // _PACKINGS_PART) if keeps_packings else None
    _open[:] = [_HeldModel(requests, target, threads, packed)]


def close_model() -> None:
    _open.clear()


def load_plan(
    name: str, sent: SentGraph, schedules: Schedules, built: Mapping[Variant, BuiltKernel], keep: Sequence[str]
) -> None:
    """Plans other than `keep` are dropped first."""
    (held,) = _open
    graph = held.graphs.receive(sent)
    held.loaded = {key: held.loaded[key] for key in keep}
    joined = graph.joined(schedules)
    fitting = {v: rebuilt_within_limits(built[v], v, schedules[v], held.target) for v in joined.variants()}
    program = link(joined, schedules, fitting, held.target, held.threads, packed=held.packed)
    model = machine().load_model(program, held.threads, held.requests[0].feeds)
    held.loaded[name] = _LoadedPlan(model, graph, schedules, held.requests[0])


def run_plan(name: str, numbers: Sequence[int]) -> list[Answer]:
    """Run the requests that have these numbers."""
    (held,) = _open
    plan = held.loaded[name]
    answers = []
    for number in numbers:
        request = held.requests[number]
        outputs = plan.run(request)
        course = plan.model.course() if plan.graph.sizes.decided else None
        answers.append(Answer(outputs if request.is_compared else [], course))
    return answers


def time_plans(names: Sequence[str], seconds: float) -> list[Array]:
    """Return, for each plan, seconds by round and kernel. A joint kernel's time is shared among its members."""
    (held,) = _open
    rounds: list[dict[str, Array]] = []
    start = time.monotonic()
    warm_up = _WARM_UP
    for name in names:
        held.loaded[name].rounds.clear()

    def has_time_for_another() -> bool:
        elapsed = time.monotonic() - start
        return len(rounds) < _MOST_ROUNDS and elapsed + elapsed / len(rounds) < seconds

    while len(rounds) < LEAST_ROUNDS or has_time_for_another():
        times = {}
        for name in random.sample(names, len(names)):  # so that no plan always follows the same other
            times[name] = held.loaded[name].kernel_seconds(held.requests, warm_up)
            warm_up = _WARM_UP if times[name].sum() < _WARM_UP_BELOW else 0
        rounds.append(times)
    return [np.array([times[name] for times in rounds]) for name in names]


def request_seconds(name: str) -> list[float]:
    """Return the median time that each timed request took, when `time_plans` last timed that plan."""
    (held,) = _open
    return list(np.median(held.loaded[name].rounds, axis=0).tolist())


def run_program(
    program: Program, threads: int, requests: Sequence[Mapping[str, Array]], seed: int
) -> list[list[Array]]:
    results: list[list[Array]] = []
    for model in _fed_in_turn(program, threads, requests):
        if not results:
            model.seed(seed)
        results.append(model.run(is_checked=True))
    return results


def trace_program(program: Program, threads: int, requests: Sequence[Mapping[str, Array]]) -> list[Course | ShapeError]:
    """Return the course that each request takes, or the reason why it is refused on the way."""
    results: list[Course | ShapeError] = []
    for model in _fed_in_turn(program, threads, requests):
        try:
            model.run(is_checked=False)
            results.append(model.course())
        except ShapeError as error:
            results.append(error.with_traceback(None))
    return results


def _fed_in_turn(program: Program, threads: int, requests: Sequence[Mapping[str, Array]]) -> Iterator[LoadedModel]:
    """Load a program once, and yield it with each request's inputs."""
    model = machine().load_model(program, threads, requests[0])
    yield model
    for feeds in requests[1:]:
        model.feed(feeds)
        yield model


def profile_program(
    program: Program, threads: int, requests: Sequence[Mapping[str, Array]], seconds: float
) -> tuple[Array, Array]:
    """Return, for each request, the median seconds of each kernel, and those of a whole run."""
    least_rounds = math.ceil((LEAST_ROUNDS + 1) / len(requests))
    end = time.monotonic() + seconds
    kernel_seconds = []
    run_seconds = []
    for done, model in enumerate(_fed_in_turn(program, threads, requests)):
        model.run(is_checked=True)
        now = time.monotonic()
        deadline = now + (end - now) / (len(requests) - done)
        rounds: list[tuple[Array, float]] = []
        while len(rounds) < least_rounds or (len(rounds) < _MOST_PROFILED_ROUNDS and time.monotonic() < deadline):
            rounds.append((model.time_kernels(), model.time_runs(1)[0]))
        kernel_seconds.append(np.median([parts for parts, _ in rounds], axis=0))
        run_seconds.append(np.median([whole for _, whole in rounds]))
    return np.array(kernel_seconds), np.array(run_seconds)


def time_stream(
    program: Program, threads: int, requests: Sequence[Mapping[str, Array]], seconds: float
) -> tuple[float, list[Array]]:
    """Return the seconds to load a program, and those of one run of each request, until the time is spent."""
    start = time.monotonic()
    ready = start
    times: list[Array] = []
    for model in _fed_in_turn(program, threads, requests):
        if not times:
            ready = time.monotonic()
        times.append(model.time_runs(1))
        if len(times) > LEAST_ROUNDS and time.monotonic() > ready + seconds:
            break
    return ready - start, times


def time_program(
    program: Program, threads: int, feeds: Mapping[str, Array], seconds: float
) -> tuple[float, list[Array]]:
    """Return the seconds until the first result, and the seconds of each later run, in batches."""
    start = time.monotonic()
    model = machine().load_model(program, threads, feeds)
    model.run(is_checked=True)
    ready = time.monotonic()
    batches = [model.time_runs(1)]  # this one only shows how many runs fill a batch
    while len(batches) <= LEAST_ROUNDS or time.monotonic() < ready + seconds:
        count = min(_BATCH_SECONDS, seconds) / max(float(np.median(batches[-1])), 1e-9)
        batches.append(model.time_runs(min(int(count) + 1, _MOST_RUNS)))
    return ready - start, batches[1:]
