"""Builds and rounds as Dask tasks. Dask places them, balances them, and runs them again when a worker dies."""

import math
import pickle
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, ParamSpec, TypeVar, cast
from uuid import uuid4

from distributed import Client, KilledWorker

from strop.compiler.build import BuiltKernel, build
from strop.compiler.limits import Peaks
from strop.errors import StropError
from strop.measure.labs.cluster import tasks
from strop.measure.labs.cluster.roster import Roster
from strop.measure.labs.cluster.tasks import BUILD, DEVICE, Role
from strop.measure.labs.lab import KernelKey
from strop.measure.labs.pipelined import PipelinedLab
from strop.measure.pickling import pickled
from strop.measure.process import CallFailed, DeviceLost
from strop.measure.trial import BUILD_SECONDS, Activity, Caller, Round
from strop.measure.work import kernels

P = ParamSpec("P")
T = TypeVar("T")

_POLL_SECONDS = 0.25
_REPLACEMENT_SECONDS = 30  # that a run waits when its last builder or device has left
_FETCH_SECONDS = 120
_RETRIES = 2  # after an exception; those after a worker's death are the scheduler's `allowed-failures`
_LARGE_REQUEST = 1 << 20  # bytes; the scheduler would keep a copy of what is in a task
_KEPT = "Finished trials are kept; the same command carries on."


class _Overdue(Exception):
    pass


class DaskLab(PipelinedLab):
    def __init__(self, client: Client, target: str | None, threads: int | None) -> None:
        """`target` and `threads` are as the user gave them."""
        self._client = client
        self._url = client.scheduler.address
        self._run_id = uuid4().hex
        self._is_closing = False
        early: list[str] = []  # notices from before there is a queue for them
        self._notify: Callable[[str], None] = early.append
        with self._explaining():
            self._roster = Roster(client, target, threads, lambda notice: self._notify(notice))
        super().__init__(self._roster.target)
        self.description = self._roster.device  # of every device that it uses
        self._notify = self._notices.put
        for notice in early:
            self._notify(notice)
        self._warn()

    def parallelism(self, activity: Activity) -> int:
        return max(sum(self._roster.offering(BUILD if activity == "build" else DEVICE).values()), 1)

    def device(self) -> Caller:
        with self._explaining():
            return _Pinned(self._request_of, self._workers(DEVICE)[0])

    def peaks(self, threads: int, with_integers: bool = False) -> Peaks:
        while True:
            with suppress(DeviceLost):
                return super().peaks(threads, with_integers)

    def release_memory(self) -> None:
        for address in self._roster.offering(DEVICE):
            with suppress(CallFailed, StropError):
                _Pinned(self._request_of, address).call(BUILD_SECONDS, kernels.forget_oracles)

    def close(self) -> None:
        self._is_closing = True
        if self._client.status == "running":
            with suppress(StropError), self._explaining():
                self._client.run(tasks.end_run, self._run_id, on_error="ignore", callback_timeout=_REPLACEMENT_SECONDS)
        self._threads.shutdown(cancel_futures=True)

    def _build_one(self, key: KernelKey) -> BuiltKernel:
        request = pickled((tasks.call, (BUILD_SECONDS, build, (*key, self.target), {})))
        return cast(BuiltKernel, self._request_any(BUILD, request))

    def _build_round(self, round: Round) -> None:
        self._advance(BUILD, round, round)

    def _measure_round(self, round: Round) -> None:
        self._advance(DEVICE, round, replace(round, known_digests=()))  # only builders need them

    def _advance(self, role: Role, round: Round, sent: Round) -> None:
        """Have a worker do its role's steps, and copy what it found into the round."""
        try:
            findings = self._request_any(role, pickled((tasks.advance, (role, sent))), round.deadline)
        except _Overdue:
            findings = [{"status": "abandoned"} if outcome.status == "ok" else {} for outcome in round.outcomes]
        round.outcomes = [replace(outcome, **fields) for outcome, fields in zip(round.outcomes, findings)]

    def _request_any(self, role: Role, request: bytes, deadline: float = math.inf) -> Any:
        """A task may run only on workers that were vetted when it was sent. If all leave, it is sent anew."""
        with self._explaining():
            while True:
                with suppress(DeviceLost):
                    return self._request(role, request, self._workers(role, deadline), deadline)

    def _request_of(self, address: str, request: bytes) -> Any:
        with self._explaining():
            if len(request) > _LARGE_REQUEST and self._roster.has_any([address]):
                request = self._client.scatter(request, workers=[address], hash=False, direct=False)
            return self._request(DEVICE, request, [address], math.inf)

    def _request(self, role: Role, request: bytes, workers: Sequence[str], deadline: float) -> Any:
        future = self._client.submit(
            tasks.serve,
            *(self._run_id, role, time.monotonic(), request),
            key=f"strop-{role}-{uuid4().hex}",  # no two are the same task, and the prefix groups their durations
            workers=list(workers),
            resources={role: 1},
            retries=_RETRIES,
        )
        ended = threading.Event()
        future.add_done_callback(lambda _: ended.set())
        try:
            while not ended.wait(_POLL_SECONDS):
                self._check_in_time(deadline)
                if not self._roster.has_any(workers):
                    raise DeviceLost(f"the worker {workers[0]} has left the cluster.")
            reply = pickle.loads(future.result(_FETCH_SECONDS))
        except TimeoutError:  # its worker died between ending it and handing it over
            raise DeviceLost(f"the worker {workers[0]} did not hand over its result.") from None
        finally:
            future.release()
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _workers(self, role: Role, deadline: float = math.inf) -> list[str]:
        until = time.monotonic() + _REPLACEMENT_SECONDS
        self._roster.refresh()
        while not (workers := list(self._roster.offering(role))):
            self._check_in_time(deadline)
            if time.monotonic() > until:
                raise StropError(f"{self._roster.shortage(role)}\n{_KEPT}")
            time.sleep(_POLL_SECONDS)
            self._roster.refresh()
        return workers

    def _check_in_time(self, deadline: float) -> None:
        if self._is_closing or self._client.status != "running":
            raise ConnectionError("it no longer answers")
        if time.monotonic() > deadline:
            raise _Overdue

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except KilledWorker as error:
            raise StropError(
                f"several workers died on the same job, the last being {error.last_worker.address}. "
                f"See their logs, and check their memory. {_KEPT}"
            ) from None
        except (StropError, CallFailed, _Overdue):
            raise
        except Exception as error:  # a client without its scheduler fails in many ways
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise StropError(f"the Dask scheduler at {self._url} was lost. Start it again. {_KEPT}") from None


@dataclass(frozen=True)
class _Pinned:
    """One worker's device."""

    request_of: Callable[[str, bytes], Any]
    address: str

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        return cast(T, self.request_of(self.address, pickled((tasks.call, (timeout, function, args, kwargs)))))
