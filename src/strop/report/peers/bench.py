"""Time compiled models beside other engines, fairly, and check that their outputs agree.

Each engine has a process of its own. They take short turns in rotating order, so a slow spell of the machine
meets them all, and a speed ratio is the median of the ratios within each round.
"""

import math
import os
import statistics
import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from pathlib import Path

import msgspec
import numpy as np

from strop.compiler.accuracy import BUDGET, relative_error
from strop.errors import InputError, StropError
from strop.ir.loops import Array
from strop.measure.labs.devices import on_device
from strop.measure.machine_lock import MachineLock
from strop.measure.process import Worker
from strop.measure.work.models import time_program
from strop.report.peers.engines import PEERS, REFEREE, STROP, check_peers, is_installed
from strop.report.peers.worker import (
    EngineProcess,
    FailureReply,
    LoadReply,
    LoadRequest,
    TimeReply,
    TimeRequest,
    engine_process,
)
from strop.runtime import Program
from strop.targets import Device

MIN_ROUNDS = 4
TURNS_PER_ENGINE = 30  # aimed at; warming up and falling idle take their share of the time
MAX_TURN_S = 0.1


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


@dataclass(frozen=True)
class PeerResult:
    """One compiled model against one other engine."""

    name: str
    peer: str
    speedup: float  # above 1 when the compiled model is the faster
    error: float  # the largest disagreement, as a share of the largest magnitude of the peer's output
    within_budget: bool


@dataclass(frozen=True)
class Refusal:
    """A peer that could not load the model, failed while running it, or gave a wrong answer."""

    name: str
    reason: str


@dataclass(frozen=True)
class Comparison:
    threads: int
    rounds: int
    timings: tuple[Timing, ...]  # compiled models first
    matches: tuple[PeerResult, ...]
    refusals: tuple[Refusal, ...]
    device: Device | None = None  # if not this machine

    @property
    def within_budget(self) -> bool:
        return all(match.within_budget for match in self.matches)

    def timing(self, name: str = STROP) -> Timing | None:
        return next((timing for timing in self.timings if timing.name == name), None)

    def match(self, peer: str, name: str = STROP) -> PeerResult | None:
        return next((match for match in self.matches if (match.name, match.peer) == (name, peer)), None)


def compare(
    compiled: Path,
    onnx_file: Path | None,
    feeds: Mapping[str, Array],
    peers: Sequence[str],
    threads: int,
    seconds: float,
) -> Comparison:
    """Time a `.strop` file beside peers that run `onnx_file`, for about `seconds` in all once loaded."""
    return compare_many({STROP: compiled}, onnx_file, feeds, peers, threads, seconds)


def compare_many(
    compiled: Mapping[str, Path],
    onnx_file: Path | None,
    feeds: Mapping[str, Array],
    peers: Sequence[str],
    threads: int,
    seconds: float,
) -> Comparison:
    """As `compare`, for several named builds of one model. Each meets the peers and the builds before it."""
    _check_request(compiled, onnx_file, peers, threads, seconds)
    arrays = {name: np.asarray(array) for name, array in feeds.items()}
    jobs = {name: LoadRequest(STROP, os.fspath(path), arrays, threads) for name, path in compiled.items()}
    if onnx_file is not None:
        jobs |= {peer: LoadRequest(peer, os.fspath(onnx_file), arrays, threads) for peer in peers}

    rotation = _Rotation()
    with MachineLock().alone(), ExitStack() as stack:  # loading is timed too
        processes = [stack.enter_context(engine_process()) for _ in jobs]
        for (name, job), process in zip(jobs.items(), processes):
            rotation.load(name, job, process)
        rounds = rotation.take_turns(seconds)

    engines = rotation.engines
    builds = engines[: len(compiled)]
    others = engines[len(compiled) :]
    matches = [build.against(other) for i, build in enumerate(builds) for other in [*builds[:i], *others]]
    wrong: dict[str, Refusal] = {}
    disputed = {match.peer for match in matches if not match.within_budget}.intersection(peers) - {REFEREE}
    if disputed:
        reference = _reference(others, replace(jobs[peers[0]], engine=REFEREE))
        wrong = _wrong_peers(builds, [other for other in others if other.name in disputed], reference)
    return Comparison(
        threads,
        rounds,
        tuple(engine.timing() for engine in engines),
        tuple(match for match in matches if match.peer not in wrong),
        (*rotation.refusals, *wrong.values()),
    )


def time_on(
    worker: Worker, device: Device, program: Program, threads: int, feeds: Mapping[str, Array], seconds: float
) -> Comparison:
    """Time a compiled model alone, by the clock of the worker's device."""
    load_s, batches = on_device(worker, time_program, program, threads, feeds, seconds)
    timing = _timing(STROP, version("strop"), np.concatenate(batches), load_s)
    return Comparison(threads, len(batches), (timing,), (), (), msgspec.structs.replace(device, threads=threads))


def _timing(name: str, engine_version: str, times: Array, load_s: float) -> Timing:
    lower, median, upper = np.quantile(times, (0.25, 0.5, 0.75)).tolist()
    return Timing(name, engine_version, median, lower, upper, len(times), load_s)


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
    process: EngineProcess
    loaded: LoadReply
    rounds: list[list[float]] = field(default_factory=list)

    def timing(self) -> Timing:
        return _timing(self.name, self.loaded.version, np.concatenate(self.rounds), self.loaded.load_s)

    def against(self, other: "_TimedEngine") -> PeerResult:
        error = _disagreement(self.loaded.outputs, other.loaded.outputs)
        return PeerResult(self.name, other.name, speedup(self.rounds, other.rounds), error, error <= BUDGET)


@dataclass
class _Rotation:
    """The engines that are still running, and the peers that dropped out."""

    engines: list[_TimedEngine] = field(default_factory=list)
    refusals: list[Refusal] = field(default_factory=list)

    def load(self, name: str, job: LoadRequest, process: EngineProcess) -> None:
        reply = process.ask(job, LoadReply)
        if isinstance(reply, FailureReply):
            self._drop(name, process, reply)
        else:
            self.engines.append(_TimedEngine(name, process, reply))

    def take_turns(self, seconds: float) -> int:
        """Give turns until the time is spent, and return the number of rounds."""
        turn = TimeRequest(min(MAX_TURN_S, seconds / (TURNS_PER_ENGINE * len(self.engines))))
        order = deque(self.engines)
        deadline = time.monotonic() + seconds
        rounds = 0
        while rounds < MIN_ROUNDS or time.monotonic() < deadline:
            for engine in list(order):
                reply = engine.process.ask(turn, TimeReply)
                if isinstance(reply, FailureReply):
                    self._drop(engine.name, engine.process, reply)
                    self.engines.remove(engine)
                    order.remove(engine)
                else:
                    engine.rounds.append(reply.seconds)
            order.rotate()
            rounds += 1
        return rounds

    def _drop(self, name: str, process: EngineProcess, failure: FailureReply) -> None:
        """A comparison can go on without a peer, but not without a compiled model."""
        process.child.kill()
        if name in PEERS:
            self.refusals.append(Refusal(name, " ".join(failure.reason.split())))
        elif failure.bad_input:
            raise InputError(failure.reason)
        else:
            raise StropError(f"the compiled model ({name}) could not be timed: {failure.reason}")


def _reference(peers: Sequence[_TimedEngine], job: LoadRequest) -> Mapping[str, Array] | None:
    """Return the referee's outputs, if it can give them. It is run now if it was not among the peers."""
    reply: LoadReply | FailureReply | None = next((peer.loaded for peer in peers if peer.name == REFEREE), None)
    if reply is None and is_installed(REFEREE):
        with engine_process() as process:
            reply = process.ask(job, LoadReply)
    return reply.outputs if isinstance(reply, LoadReply) else None


def _wrong_peers(
    builds: Sequence[_TimedEngine], disputed: Sequence[_TimedEngine], reference: Mapping[str, Array] | None
) -> dict[str, Refusal]:
    """Peers that disagree with the compiled models take the blame only if the referee agrees with every one."""
    if reference is None or any(_disagreement(build.loaded.outputs, reference) > BUDGET for build in builds):
        return {}
    errors = {peer.name: _disagreement(reference, peer.loaded.outputs) for peer in disputed}
    return {
        name: Refusal(name, f"its own answer is off by {error:.1e} from {REFEREE}'s, with which Strop agrees")
        for name, error in errors.items()
    }


def speedup(ours: Sequence[Sequence[float]], theirs: Sequence[Sequence[float]]) -> float:
    """Return how many times faster we are, from the times of both sides' runs in each round."""
    median = statistics.median
    return median(median(their) / median(our) for our, their in zip(ours, theirs, strict=True))


def _disagreement(got: Mapping[str, Array], want: Mapping[str, Array]) -> float:
    if any(name not in want or want[name].shape != output.shape for name, output in got.items()):
        return math.inf
    return float(relative_error([got[name] for name in got], [want[name] for name in got]))
