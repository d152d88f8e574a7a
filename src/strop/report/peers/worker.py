"""The process that runs one engine for a comparison, and the parent's handle on it.

The parent sends one `LoadRequest`, then any number of `RunRequest`s and `TimeRequest`s. The process answers only once
its threads are idle, so it takes no processor time from the engine that is timed next. Stopping it by a signal would be
quicker, but would leave it stopped for ever if its parent were killed.
"""

import gc
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import IO, TypeVar

import numpy as np

from strop.errors import InputError, StropError
from strop.ir.loops import Array
from strop.report.peers.engines import EngineSetup, Feeds, LoadedEngine, import_engine
from strop.runtime.time_limit import LONGEST_RUN_SECONDS
from strop.system.host import TICK_SECONDS
from strop.system.processes import Child, Connection

WARM_UP_SHARE = 0.25  # of a turn: wakes the threads, and refills the caches that other engines emptied
MAX_RUNS_PER_TURN = 2000
IDLE_WINDOW_S = 1.5 * TICK_SECONDS  # longer than a scheduler tick, when the time of running threads is accounted
IDLE_SHARE = 0.1
IDLE_DEADLINE_S = 5.0

# NumPy's BLAS starts threads that spin, and no engine here uses it.
_NO_BLAS_THREADS = dict.fromkeys(("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")


@dataclass(frozen=True)
class LoadRequest:
    """Load this model, and do not run it yet."""

    engine: str
    setup: EngineSetup


@dataclass(frozen=True)
class RunRequest:
    """Run each of these requests once, with no warming up."""

    requests: Sequence[Feeds]
    keep: bool = False  # whether to keep them for `TimeRequest`s


@dataclass(frozen=True)
class TimeRequest:
    """Warm up, time runs of one request for about this long, then fall idle."""

    seconds: float
    number: int = 0  # of the request, among those that were kept


@dataclass(frozen=True)
class LoadReply:
    version: str
    load_s: float
    is_quantized: bool


@dataclass(frozen=True)
class RunReply:
    seconds: list[float]  # of each request
    outputs: list[Mapping[str, Array]]


@dataclass(frozen=True)
class TimeReply:
    seconds: list[float]  # of each run


@dataclass(frozen=True)
class FailureReply:
    reason: str
    bad_input: bool = False


_HUNG_SECONDS = 3 * LONGEST_RUN_SECONDS  # a request is a few runs, if they are long
Reply = TypeVar("Reply", LoadReply, RunReply, TimeReply)


@dataclass(frozen=True)
class EngineProcess:
    """The parent's handle on the process."""

    child: Child
    log: IO[bytes]  # all that the engine prints

    def ask(self, request: LoadRequest | RunRequest | TimeRequest, expected: type[Reply]) -> Reply | FailureReply:
        """Wait for the answer to one request. The death of the process is an answer too."""
        try:
            self.child.connection.send(request)
            if not self.child.connection.poll(_HUNG_SECONDS):
                return FailureReply(f"it did not answer within {_HUNG_SECONDS:g} s. Check that its loops end")
            reply = self.child.connection.recv()
        except (EOFError, OSError):
            return FailureReply(self._cause_of_death())
        assert isinstance(reply, (expected, FailureReply))
        return reply

    def _cause_of_death(self) -> str:
        cause = f"its process died ({self.child.cause_of_death()})"
        self.log.seek(0)
        lines = self.log.read().decode(errors="replace").strip().splitlines()
        return f"{cause}: {lines[-1]}" if lines else cause


@contextmanager
def engine_process() -> Iterator[EngineProcess]:
    """Start a process for one engine, and end it on leaving."""
    # A killed process cannot remove its temporary files, so they go in a folder of the parent's.
    with (
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        closing(Child(__name__, _NO_BLAS_THREADS | {"TMPDIR": scratch}, log)) as child,
    ):
        yield EngineProcess(child, log)


def serve(connection: Connection) -> None:
    """The process's side: answer requests until the engine fails or the parent has gone."""
    try:
        load: LoadRequest = connection.recv()
        loader = import_engine(load.engine)
        setup = replace(load.setup, feeds=_copied(load.setup.feeds))
        start = time.perf_counter()
        engine = loader(setup)
        load_s = time.perf_counter() - start
        reply: LoadReply | RunReply | TimeReply = LoadReply(engine.version, load_s, engine.is_quantized)
        kept: list[Callable[[], object]] = []
        gc.disable()
        while True:
            wait_until_idle()
            connection.send(reply)
            request = connection.recv()
            if isinstance(request, RunRequest):
                runs = [engine.bind(_copied(feeds)) for feeds in request.requests]
                reply = _run_each(engine, runs)
                kept += runs if request.keep else ()
            else:
                run = kept[request.number]
                time_runs(run, request.seconds * WARM_UP_SHARE)
                reply = TimeReply(time_runs(run, request.seconds))
    except Exception as error:  # each engine has its own exception types
        reason = str(error).strip() or type(error).__name__
        connection.send(FailureReply(reason.encode(errors="replace").decode(), isinstance(error, InputError)))


def _copied(feeds: Feeds) -> Feeds:
    """The copies are writable, aligned and in order, so no engine has a reason to copy them again while it is timed."""
    return {name: array.astype(array.dtype.name, order="C") for name, array in feeds.items()}


def _run_each(engine: LoadedEngine, runs: Sequence[Callable[[], Sequence[Array]]]) -> RunReply:
    reply = RunReply([], [])
    for run in runs:
        start = time.perf_counter()
        arrays = run()
        reply.seconds.append(time.perf_counter() - start)
        named = zip(engine.output_names, arrays, strict=True)
        reply.outputs.append({name: np.array(array) for names, array in named for name in names})
    return reply


def time_runs(run: Callable[[], object], seconds: float, limit: int = MAX_RUNS_PER_TURN) -> list[float]:
    """Run for about `seconds`, and at least once. Return the time of each run."""
    clock = time.perf_counter
    deadline = clock() + seconds
    times = []
    for _ in range(limit):
        start = clock()
        run()
        end = clock()
        times.append(end - start)
        if end >= deadline:
            break
    return times


def wait_until_idle(deadline_s: float = IDLE_DEADLINE_S) -> None:
    """Wait until this process uses no processor time. Thread pools spin for a while after a run."""
    deadline = time.monotonic() + deadline_s
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(IDLE_WINDOW_S)
        if time.process_time() - before < IDLE_SHARE * IDLE_WINDOW_S:
            return
    raise StropError(f"its threads were still busy {deadline_s:g} s after a run, which would slow the others")
