"""What a Dask worker runs. It passes each request to a process of Strop's own, which may crash without harm.

Requests and replies are bytes, so that neither Dask nor its scheduler meets a plugin's classes.
"""

import math
import pickle
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Literal, ParamSpec, TypeAlias, TypeVar

from strop.codegen.back_ends import back_end_of
from strop.compiler.build import generator_digest
from strop.errors import InputError, StropError
from strop.measure.machine_lock import MachineLock
from strop.measure.pickling import pickled
from strop.measure.process import CallFailed, Worker
from strop.measure.trial import Round, build_round, measure_round
from strop.measure.work import kernels, models
from strop.measure.work.peaks import measure_peaks
from strop.targets import can_run, default_threads, host_device, resolve_target

P = ParamSpec("P")
T = TypeVar("T")
Role: TypeAlias = Literal["build", "device"]

BUILD: Role = "build"  # the names of the Dask resources
DEVICE: Role = "device"
_TIMINGS = kernels.time_kernels, models.time_plans, measure_peaks
_FORGOTTEN_SECONDS = 3600  # of silence, after which a run is taken to have died


def version() -> str:
    """Machines must agree on it. Python is part of it because plugins travel as bytecode."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    release = import_module("strop").__version__
    return f"Strop {release} (compiler {generator_digest()}) on Python {python}"


def describe(target: str | None, threads: int | None) -> tuple[str, bytes]:
    """The version; then the machine's best target, and what it is as a device, or None if it cannot run `target`."""
    try:
        wanted = resolve_target(target)
    except InputError:  # it has no such GPU, and can still build for one
        return version(), pickled((resolve_target().name, None))
    offer = (wanted, host_device(wanted, threads or default_threads())) if can_run(wanted) else None
    return version(), pickled((resolve_target().name, offer))


@dataclass(frozen=True)
class LockingWorker:
    """A worker that times only when nothing else of Strop's runs on its machine."""

    worker: Worker
    clock_offset: float  # of this machine's monotonic clock from the coordinator's

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with MachineLock().alone() if function in _TIMINGS else MachineLock().shared():
            return self.worker.call(timeout, function, *args, **kwargs)


@dataclass
class _RunProcesses:
    """What one Dask worker holds for one run in one role."""

    idle: list[Worker] = field(default_factory=list)
    busy: list[Worker] = field(default_factory=list)
    turn: threading.Lock = field(default_factory=threading.Lock)
    clock_offset: float = math.inf
    last_seen: float = 0


_by_run: dict[tuple[str, str, Role], _RunProcesses] = {}  # by run, worker and role: workers may share a process
_ended_runs: set[str] = set()
_lock = threading.Lock()


def serve(run: str, role: Role, sent: float, request: bytes) -> bytes:
    """`request` holds a function of a `LockingWorker`, and its other arguments. `sent` is its sender's time."""
    from distributed import get_worker

    address = get_worker().address
    try:
        function, arguments = pickle.loads(request)
    except Exception as error:
        remedy = "Install your plugins' modules there, or give them as files with --plugin"
        return pickled(StropError(f"the worker {address} cannot read its work: {error}. {remedy}."))
    try:
        with _borrowed((run, address, role), sent) as worker:
            return pickled(function(worker, *arguments))
    except CallFailed as failure:
        return pickled(failure)
    except StropError as error:
        raise StropError(f"on the worker {address}, {error}") from None


def advance(worker: LockingWorker, role: Role, round: Round) -> list[Any]:
    """Build or measure a round, and return each outcome's fields.

    Its schedule is left out, since the coordinator must not load a plugin's class a second time.
    """
    round.deadline += worker.clock_offset
    if role == BUILD or not back_end_of(round.workload.target).needs_one_process:
        worker.worker.renew_if_worn()
    if role == BUILD:
        build_round(worker, round)
    else:
        measure_round(worker, round)
    return [{name: value for name, value in vars(outcome).items() if name != "schedule"} for outcome in round.outcomes]


def call(worker: LockingWorker, timeout: float, function: Callable[..., T], args: Any, kwargs: Any) -> T:
    return worker.call(timeout, function, *args, **kwargs)


def end_run(run: str) -> None:
    """End the processes of a run."""
    with _lock:
        _ended_runs.add(run)
        _end_processes(lambda key, _: key[0] == run)


def _end_processes(is_gone: Callable[[tuple[str, str, Role], _RunProcesses], bool]) -> None:
    for key in [key for key, processes in _by_run.items() if is_gone(key, processes)]:
        processes = _by_run.pop(key)
        for worker in processes.idle:
            worker.close()
        for worker in processes.busy:
            worker.interrupt()


@contextmanager
def _borrowed(key: tuple[str, str, Role], sent: float) -> Iterator[LockingWorker]:
    with _lock:
        if key[0] in _ended_runs:
            raise StropError("the run has ended.")
        now = time.monotonic()
        _end_processes(lambda other, processes: other[0] != key[0] and now - processes.last_seen > _FORGOTTEN_SECONDS)
        processes = _by_run.setdefault(key, _RunProcesses())
        # The request that took the least time to come shows best how the clocks differ.
        processes.clock_offset, processes.last_seen = min(processes.clock_offset, now - sent), math.inf
    # A device has one process, whatever its worker offers, since that holds the model between calls.
    with processes.turn if key[2] == DEVICE else nullcontext(), _process_of(processes, key) as worker:
        yield LockingWorker(worker, processes.clock_offset)


@contextmanager
def _process_of(processes: _RunProcesses, key: tuple[str, str, Role]) -> Iterator[Worker]:
    with _lock:
        processes.busy.append(worker := processes.idle.pop() if processes.idle else Worker())
    try:
        yield worker
    finally:
        with _lock:
            processes.busy.remove(worker)
            processes.last_seen = math.inf if processes.busy else time.monotonic()
            if key in _by_run:
                processes.idle.append(worker)
            else:
                worker.close()
