"""Time compiled models beside other engines, fairly, and check that their outputs agree.

Each engine has a process of its own. They take short turns in rotating order, so a slow spell of the machine
meets them all. With fixed shapes they repeat one request, and a speed ratio is the median of the ratios within each
round. With open sizes they serve one stream of requests, and it is the ratio of their total times.
A language model's made-up prompts and steps are each repeated in every round.
"""

import math
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import chain, islice, repeat
from pathlib import Path
from typing import TypeAlias

import msgspec
import numpy as np

from strop.compiler.accuracy import BUDGET
from strop.compiler.decoders import PhaseSpeed
from strop.compiler.expected import ExpectedSizes, OpenDim
from strop.compiler.tolerance import DEFAULT_TOLERANCE, Tolerance
from strop.errors import InputError, StropError
from strop.graph.open_sizes import SymbolValues
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.machine_lock import MachineLock
from strop.measure.process import Worker
from strop.measure.work.models import time_program, time_stream
from strop.report.peers.agreement import disagreement, quantized_budget, referee_outputs
from strop.report.peers.engines import PEERS, REFEREE, STROP, EngineSetup, Feeds, check_peers
from strop.report.peers.worker import (
    EngineProcess,
    FailureReply,
    LoadReply,
    LoadRequest,
    Reply,
    RunReply,
    RunRequest,
    TimeReply,
    TimeRequest,
    engine_process,
)
from strop.runtime import Program
from strop.targets import Device

MIN_ROUNDS = 4
TURNS_PER_ENGINE = 30  # aimed at; warming up and falling idle take their share of the time
MAX_TURN_S = 0.1
_STREAM_TURN_S = 0.25  # longer, since no warming up hides that the other engines have emptied the caches
_MOST_IN_A_TURN = 200  # requests, whose inputs and outputs are all in memory at once
_MOST_BYTES_IN_A_TURN = 256 << 20  # of their inputs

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


def compare(
    compiled: Path,
    onnx_file: Path | None,
    feeds: Mapping[str, Array],
    peers: Sequence[str],
    threads: int,
    seconds: float,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Comparison:
    """Time a `.strop` file beside peers that run `onnx_file`, for about `seconds` in all once loaded."""
    return compare_many({STROP: compiled}, onnx_file, feeds, peers, threads, seconds, tolerance)


def compare_many(
    compiled: Mapping[str, Path],
    onnx_file: Path | None,
    feeds: Mapping[str, Array],
    peers: Sequence[str],
    threads: int,
    seconds: float,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Comparison:
    """As `compare`, for several named builds of one model. Each meets the peers and the builds before it."""
    _check_request(compiled, onnx_file, peers, threads, seconds)
    setup = EngineSetup("", _as_arrays(feeds), threads)
    with _loaded(compiled, onnx_file, peers, setup, tolerance) as rotation:
        rotation.run_each([setup.feeds], keep=True)
        rounds = rotation.repeat(seconds)
    return rotation.comparison(rounds, speedup)


def compare_on_stream(
    compiled: Mapping[str, Path],
    onnx_file: Path | None,
    requests: Iterable[Feeds],
    expected: ExpectedSizes,
    peers: Sequence[str],
    threads: int,
    seconds: float,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Comparison:
    """Give every engine the same requests, each once, until they or the `seconds` run out.

    Nothing is warmed up, so the first call counts, and so does whatever an engine does when it meets a new size.
    """
    _check_request(compiled, onnx_file, peers, threads, seconds)
    stream = map(_as_arrays, requests)
    first = next(stream)
    served: list[SymbolValues] = []

    def noted(feeds: Feeds) -> Feeds:
        served.append(expected.request_of(feeds))
        return feeds

    with _loaded(compiled, onnx_file, peers, _open_setup(first, threads, expected), tolerance) as rotation:
        rounds = rotation.stream(map(noted, chain([first], stream)), seconds)
    for engine in rotation.engines:
        engine.phases = expected.speeds(zip(served, chain(*engine.rounds), repeat(1)))
    return rotation.comparison(rounds, _total_speedup)


def compare_on_generation(
    compiled: Mapping[str, Path],
    onnx_file: Path | None,
    requests: Sequence[Feeds],
    expected: ExpectedSizes,
    peers: Sequence[str],
    threads: int,
    seconds: float,
    tolerance: Tolerance = DEFAULT_TOLERANCE,
) -> Comparison:
    """Time a language model's prompts and steps. `requests` are the inputs for each of those that are `expected`.

    Each is warmed up and repeated, since a generation takes its steps one after another.
    """
    _check_request(compiled, onnx_file, peers, threads, seconds)
    with _loaded(compiled, onnx_file, peers, _open_setup(requests[0], threads, expected), tolerance) as rotation:
        for feeds in requests:
            rotation.run_each([feeds], keep=True)
        rounds = rotation.repeat(seconds, len(requests))
    for engine in rotation.engines:
        times = np.reshape([statistics.median(turn) for turn in engine.rounds], (rounds, len(requests)))
        engine.rounds, engine.phases = _of_generation(times, expected)
    return replace(rotation.comparison(rounds, speedup), is_generation=True)


def _of_generation(times: Array, expected: ExpectedSizes) -> tuple[list[list[float]], tuple[PhaseSpeed, ...]]:
    """From seconds by round and request, return the mean request's time in each round, and the speed of each phase."""
    weights = expected.weights
    means = np.average(times, axis=1, weights=weights, keepdims=True)
    return means.tolist(), expected.speeds(zip(expected.requests, np.median(times, axis=0).tolist(), weights))


def _open_setup(feeds: Feeds, threads: int, expected: ExpectedSizes) -> EngineSetup:
    return EngineSetup("", feeds, threads, {(axis.input, axis.axis) for axis in expected.sizes.axes})


def time_on(worker: Worker, device: Device, program: Program, threads: int, feeds: Feeds, seconds: float) -> Comparison:
    """Time a compiled model alone, by the clock of the worker's device."""
    return _alone_on(device, threads, *on_device(worker, time_program, program, threads, feeds, seconds))


def time_stream_on(
    worker: Worker,
    device: Device,
    program: Program,
    threads: int,
    requests: Sequence[Feeds],
    expected: ExpectedSizes,
    seconds: float,
) -> Comparison:
    """As `time_on`, with each request run once."""
    load_s, batches = on_device(worker, time_stream, program, threads, requests, seconds)
    phases = expected.speeds(zip(map(expected.request_of, requests), np.concatenate(batches).tolist(), repeat(1)))
    return _alone_on(device, threads, load_s, batches, phases)


def time_generation_on(
    worker: Worker,
    device: Device,
    program: Program,
    threads: int,
    requests: Sequence[Feeds],
    expected: ExpectedSizes,
    seconds: float,
) -> Comparison:
    """As `compare_on_generation`, for a compiled model alone on a device."""
    timed = [on_device(worker, time_program, program, threads, x, seconds / len(requests)) for x in requests]
    rounds = min(len(batches) for _, batches in timed)
    times = np.transpose([[np.median(batch) for batch in batches[:rounds]] for _, batches in timed])
    means, phases = _of_generation(times, expected)
    load_s, _ = timed[0]
    return replace(_alone_on(device, threads, load_s, list(np.array(means)), phases), is_generation=True)


def _alone_on(
    device: Device, threads: int, load_s: float, batches: Sequence[Array], phases: tuple[PhaseSpeed, ...] = ()
) -> Comparison:
    timing = _timing(STROP, version("strop"), np.concatenate(batches), load_s, phases)
    return Comparison(threads, len(batches), (timing,), (), (), msgspec.structs.replace(device, threads=threads))


def _as_arrays(feeds: Feeds) -> Feeds:
    return {name: np.asarray(array) for name, array in feeds.items()}


def _timing(name: str, engine_version: str, times: Array, load_s: float, phases: tuple[PhaseSpeed, ...]) -> Timing:
    lower, median, upper = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
    return Timing(name, engine_version, median, lower, upper, len(times), load_s, float(times.sum()), phases)


def _check_request(
    compiled: Mapping[str, Path], onnx_file: Path | None, peers: Sequence[str], threads: int, seconds: float
) -> None:
    check_peers(peers)
    if not compiled or not PEERS.keys().isdisjoint(compiled):
        raise InputError("give at least one compiled model, under a name that no peer has")
    if peers and onnx_file is None:
        raise InputError(f"{peers[0]} cannot run a compiled model: give the ONNX file to compare with it")
    if peers and onnx_file is not None and not os.path.isfile(onnx_file):
        raise InputError(f"{onnx_file}: no such file")
    if threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}")
    if not 0 <= seconds < math.inf:
        raise InputError(f"the time for a comparison must be 0 or more seconds, not {seconds}")


@dataclass(eq=False)
class _TimedEngine:
    """A loaded engine, and the times of its runs in each round so far."""

    name: str
    job: LoadRequest
    process: EngineProcess
    loaded: LoadReply
    rounds: list[list[float]] = field(default_factory=list)
    phases: tuple[PhaseSpeed, ...] = ()

    def timing(self) -> Timing:
        return _timing(self.name, self.loaded.version, np.concatenate(self.rounds), self.loaded.load_s, self.phases)


@dataclass(frozen=True)
class _Dispute:
    """The request on which a compiled model and another engine disagree most."""

    error: float
    feeds: Feeds
    outputs: Mapping[str, Mapping[str, Array]]  # of every engine


@contextmanager
def _loaded(
    compiled: Mapping[str, Path], onnx_file: Path | None, peers: Sequence[str], setup: EngineSetup, tolerance: Tolerance
) -> Iterator["_Rotation"]:
    """Start every engine, and end them on leaving. `setup` lacks only the path, which depends on the engine."""
    jobs = {name: LoadRequest(STROP, replace(setup, path=os.fspath(path))) for name, path in compiled.items()}
    if onnx_file is not None:
        jobs |= {peer: LoadRequest(peer, replace(setup, path=os.fspath(onnx_file))) for peer in peers}
    rotation = _Rotation(tolerance)
    with MachineLock().alone(), ExitStack() as stack:  # loading is timed too
        processes = [stack.enter_context(engine_process()) for _ in jobs]
        for (name, job), process in zip(jobs.items(), processes):
            rotation.load(name, job, process)
        yield rotation


@dataclass
class _Rotation:
    """The engines that are still running, and the peers that dropped out."""

    tolerance: Tolerance
    engines: list[_TimedEngine] = field(default_factory=list)  # compiled models first
    refusals: list[Refusal] = field(default_factory=list)
    disputes: dict[tuple[str, str], _Dispute] = field(default_factory=dict)  # by the names of each pair
    errors: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # likewise, of each request
    turns: int = 0

    def load(self, name: str, job: LoadRequest, process: EngineProcess) -> None:
        reply = process.ask(job, LoadReply)
        if isinstance(reply, FailureReply):
            self._drop(name, process, reply)
        else:
            self.engines.append(_TimedEngine(name, job, process, reply))

    def repeat(self, seconds: float, kept: int = 1) -> int:
        """Time each request that was `kept` again and again until the time is spent. Return the number of rounds."""
        turn_seconds = min(MAX_TURN_S, seconds / (TURNS_PER_ENGINE * len(self.engines)))
        deadline = time.monotonic() + seconds
        rounds = 0
        while rounds < MIN_ROUNDS or time.monotonic() < deadline:
            for number in range(kept):
                self.turns = rounds + number + 1  # so that each request meets the engines in every order
                for engine, reply in self._ask_each(TimeRequest(turn_seconds, number), TimeReply).items():
                    engine.rounds.append(reply.seconds)
            rounds += 1
        return rounds

    def stream(self, requests: Iterator[Feeds], seconds: float) -> int:
        """Time each request once, a few in a round, until they or the time run out. Return the number of rounds."""
        deadline = time.monotonic() + seconds
        rounds = 0
        count = 1
        while rounds < MIN_ROUNDS or time.monotonic() < deadline:
            batch = list(islice(requests, count))
            if not batch:
                break
            for engine, reply in self.run_each(batch).items():
                engine.rounds.append(reply.seconds)
            rounds += 1
            mean_s = float(np.concatenate(self.engines[0].rounds).mean())
            fitting = _MOST_BYTES_IN_A_TURN // max(sum(array.nbytes for array in batch[-1].values()), 1)
            count = max(min(int(_STREAM_TURN_S / mean_s), 4 * count, _MOST_IN_A_TURN, fitting), 1)
        return rounds

    def run_each(self, requests: Sequence[Feeds], keep: bool = False) -> dict[_TimedEngine, RunReply]:
        """Have every engine run these requests once, and compare their outputs."""
        replies = self._ask_each(RunRequest(requests, keep), RunReply)
        for position, feeds in enumerate(requests):
            outputs = {engine.name: reply.outputs[position] for engine, reply in replies.items()}
            for build, other in self._pairs():
                error = disagreement(outputs[build.name], outputs[other.name], self.tolerance)
                self.errors.setdefault((build.name, other.name), []).append(error)
                worst = self.disputes.get((build.name, other.name))
                if worst is None or error > worst.error:
                    self.disputes[build.name, other.name] = _Dispute(error, feeds, outputs)
        return replies

    def comparison(self, rounds: int, ratio: Callable[[Rounds, Rounds], float]) -> Comparison:
        matches = []
        wrong: dict[str, Refusal] = {}
        budget = self._budget()
        for build, other in self._pairs():
            dispute = self.disputes[build.name, other.name]
            error = self.tolerance.overall(self.errors[build.name, other.name])
            agrees = error <= budget
            matches.append(PeerResult(build.name, other.name, ratio(build.rounds, other.rounds), error, agrees))
            if not agrees and other.name in PEERS.keys() - {REFEREE, *wrong}:
                wrong |= _blame(other, dispute, budget, self.tolerance)
        return Comparison(
            self.engines[0].job.setup.threads,
            rounds,
            tuple(engine.timing() for engine in self.engines),
            tuple(match for match in matches if match.peer not in wrong),
            (*self.refusals, *wrong.values()),
            budget=budget,
            metric=self.tolerance.measure,
        )

    def _budget(self) -> float:
        worst = max(self.disputes.values(), key=lambda dispute: dispute.error, default=None)
        limit = self.tolerance.limit
        is_quantized = self.engines[0].loaded.is_quantized and self.tolerance.is_usual
        if worst is None or worst.error <= limit or not is_quantized:
            return limit
        peer_setups = (engine.job.setup for engine in self.engines if engine.name in PEERS)
        return max(limit, quantized_budget(next(peer_setups, None), worst.feeds, worst.outputs[self.engines[0].name]))

    def _pairs(self) -> list[tuple[_TimedEngine, _TimedEngine]]:
        """Each compiled model meets those before it, and the peers."""
        builds = [engine for engine in self.engines if engine.name not in PEERS]
        peers = self.engines[len(builds) :]
        return [(build, other) for position, build in enumerate(builds) for other in [*builds[:position], *peers]]

    def _ask_each(self, request: RunRequest | TimeRequest, expected: type[Reply]) -> dict[_TimedEngine, Reply]:
        """Give each engine one turn. Another one goes first each time."""
        order = deque(self.engines)
        order.rotate(self.turns)
        self.turns += 1
        replies = {}
        for engine in order:
            reply = engine.process.ask(request, expected)
            if isinstance(reply, FailureReply):
                self._drop(engine.name, engine.process, reply)
                self.engines.remove(engine)
            else:
                replies[engine] = reply
        return replies

    def _drop(self, name: str, process: EngineProcess, failure: FailureReply) -> None:
        """A comparison can go on without a peer, but not without a compiled model."""
        process.child.kill()
        if name in PEERS:
            self.refusals.append(Refusal(name, " ".join(failure.reason.split())))
        elif failure.bad_input:
            raise InputError(failure.reason)
        else:
            raise StropError(f"the compiled model ({name}) could not be timed: {failure.reason}")


def _blame(peer: _TimedEngine, dispute: _Dispute, budget: float, tolerance: Tolerance) -> dict[str, Refusal]:
    """A peer that disagrees with the compiled models takes the blame only if the referee agrees with every one."""
    reference = dispute.outputs.get(REFEREE) or next(iter(referee_outputs(peer.job.setup, [dispute.feeds])), None)
    builds = [outputs for name, outputs in dispute.outputs.items() if name not in PEERS]
    if reference is None or any(disagreement(outputs, reference, tolerance) > budget for outputs in builds):
        return {}
    error = disagreement(reference, dispute.outputs[peer.name], tolerance)
    reason = f"its own answer is off by {error:.1e} from {REFEREE}'s, with which Strop agrees"
    return {peer.name: Refusal(peer.name, reason)}


def _total_speedup(ours: Rounds, theirs: Rounds) -> float:
    return sum(map(sum, theirs)) / sum(map(sum, ours))


def speedup(ours: Rounds, theirs: Rounds) -> float:
    """Return how many times faster we are, from the times of both sides' runs in each round."""
    median = statistics.median
    return median(median(their) / median(our) for our, their in zip(ours, theirs, strict=True))
