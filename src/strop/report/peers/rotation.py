"""Engines that take short turns in rotating order, so that a slow spell of the machine meets them all.

Each engine has a process of its own. Their outputs are compared as they run.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np

from strop.compiler.decoders import PhaseSpeed
from strop.compiler.tolerance import Tolerance
from strop.errors import InputError, StropError
from strop.ir.loops import Array
from strop.measure.machine_lock import MachineLock
from strop.report.peers.agreement import disagreement, quantized_budget, referee_outputs
from strop.report.peers.comparison import Comparison, PeerResult, Refusal, Rounds, Timing, timing_of_runs
from strop.report.peers.engines import PEERS, REFEREE, STROP, EngineSetup, Feeds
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

MIN_ROUNDS = 4
TURNS_PER_ENGINE = 30  # aimed at; warming up and falling idle take their share of the time
MAX_TURN_S = 0.1
_STREAM_TURN_S = 0.25  # longer, since no warming up hides that the other engines have emptied the caches
_MOST_IN_A_TURN = 200  # requests, whose inputs and outputs are all in memory at once
_MOST_BYTES_IN_A_TURN = 256 << 20  # of their inputs
_MOST_COMPARED_IN_A_TURN = 4  # untimed requests: few, since they may be slow or have large outputs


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
        return timing_of_runs(
            self.name, self.loaded.version, np.concatenate(self.rounds), self.loaded.load_s, self.phases
        )


@dataclass(frozen=True)
class _Dispute:
    """The request on which a compiled model and another engine disagree most."""

    error: float
    feeds: Feeds
    outputs: Mapping[str, Mapping[str, Array]]  # of every engine


@contextmanager
def started(
    compiled: Mapping[str, Path], onnx_file: Path | None, peers: Sequence[str], setup: EngineSetup, tolerance: Tolerance
) -> Iterator["Rotation"]:
    """Start every engine, and end them on leaving. `setup` lacks only the path, which depends on the engine."""
    jobs = {name: LoadRequest(STROP, replace(setup, path=os.fspath(path))) for name, path in compiled.items()}
    if onnx_file is not None:
        jobs |= {peer: LoadRequest(peer, replace(setup, path=os.fspath(onnx_file))) for peer in peers}
    rotation = Rotation(tolerance)
    with MachineLock().alone(), ExitStack() as stack:  # loading is timed too
        processes = [stack.enter_context(engine_process()) for _ in jobs]
        for (name, job), process in zip(jobs.items(), processes):
            rotation.load(name, job, process)
        yield rotation


@dataclass
class Rotation:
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
            count = max(min(int(_STREAM_TURN_S / mean_s), 4 * count, _fitting_in_a_turn(batch[-1])), 1)
        return rounds

    def compare(self, requests: Iterator[Feeds]) -> None:
        """Compare the outputs for all of these requests, and keep none of their times."""
        for first in requests:
            if not self._pairs():
                return
            count = min(_MOST_COMPARED_IN_A_TURN, _fitting_in_a_turn(first))
            self.run_each([first, *islice(requests, count - 1)])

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
            compared=max(map(len, self.errors.values()), default=0),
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


def _fitting_in_a_turn(feeds: Feeds) -> int:
    """Return how many requests like this one a turn may have."""
    input_bytes = max(sum(array.nbytes for array in feeds.values()), 1)
    return max(min(_MOST_BYTES_IN_A_TURN // input_bytes, _MOST_IN_A_TURN), 1)


def _blame(peer: _TimedEngine, dispute: _Dispute, budget: float, tolerance: Tolerance) -> dict[str, Refusal]:
    """A peer that disagrees with the compiled models takes the blame only if the referee agrees with every one."""
    reference = dispute.outputs.get(REFEREE) or next(iter(referee_outputs(peer.job.setup, [dispute.feeds])), None)
    builds = [outputs for name, outputs in dispute.outputs.items() if name not in PEERS]
    if reference is None or any(disagreement(outputs, reference, tolerance) > budget for outputs in builds):
        return {}
    error = disagreement(reference, dispute.outputs[peer.name], tolerance)
    reason = f"its own answer is off by {error:.1e} from {REFEREE}'s, with which Strop agrees"
    return {peer.name: Refusal(peer.name, reason)}
