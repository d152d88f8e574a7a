"""This machine as a device. Workers build and verify side by side; then one times, alone."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Literal, TypeAlias, TypeVar

from strop.compiler.build import BuiltKernel, build
from strop.compiler.limits import Peaks
from strop.errors import InputError, StropError
from strop.graph.task import Variant
from strop.measure import kernels
from strop.measure.peaks import measure_peaks
from strop.measure.process import CallFailed, Crashed, OutOfMemory, Raised, TimedOut, Worker
from strop.measure.stopwatch import Timer
from strop.records import Status
from strop.schedules import Schedule, Workload
from strop.schedules.cost import CYCLES_PER_SECOND
from strop.targets import Target, can_run, default_threads

T = TypeVar("T")
R = TypeVar("R")
# Its code has had a trial; the deadline came; or its variant is too large for this machine.
NoTrial: TypeAlias = Literal["duplicate", "abandoned", "unmeasurable"]
Activity: TypeAlias = Literal["build", "verify", "measure"]

_MOST_WORKERS = 4  # each evaluates and holds its own reference outputs
_KERNELS_KEPT = 2000
_BUILD_SECONDS = 120
_PATIENCE = 100  # times its estimate, which a candidate gets on top of the time-out


@dataclass(frozen=True)
class Job:
    """One round: schedules of one variant that are timed together."""

    workload: Workload
    candidates: Sequence[Schedule]
    rivals: Sequence[Schedule] = ()  # verified before, and timed again for comparison
    known: Collection[str] = ()  # hashes of code that needs no new trial


@dataclass
class Outcome:
    schedule: Schedule
    status: Status | NoTrial = "ok"
    code: str = ""
    seconds: float | None = None
    error: float = 0.0
    detail: str = ""
    spent: dict[Activity, float] = field(default_factory=lambda: {"build": 0.0, "verify": 0.0, "measure": 0.0})


def require_runnable(target: Target) -> None:
    if not can_run(target):
        raise InputError(f"this machine cannot run code for {target.name} on {target.system}. Leave out --target.")


class LocalDevice:
    def __init__(self, target: Target, timer: Timer) -> None:
        require_runnable(target)
        self.target, self.timer = target, timer
        self.deadline = math.inf  # on the monotonic clock; what is under way then is abandoned
        self.workers = [Worker() for _ in range(min(default_threads(), _MOST_WORKERS))]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for worker in self.workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self.workers))
        self._verified: OrderedDict[tuple[Variant, Schedule], BuiltKernel] = OrderedDict()

    def __enter__(self) -> LocalDevice:
        return self

    def __exit__(self, *_: object) -> None:
        for worker in self.workers:
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        for worker in self.workers:
            worker.close()

    @property
    def timekeeper(self) -> Worker:
        return self.workers[0]

    def peaks(self, threads: int) -> Peaks:
        try:
            return self.timekeeper.call(_BUILD_SECONDS, measure_peaks, self.target, threads)
        except CallFailed as failure:
            raise StropError(f"generated code does not run on this machine ({failure}). Try --target sse4.") from None

    def _each(self, function: Callable[[Worker, T], R], items: Iterable[T]) -> list[R]:
        def on_idle_worker(item: T) -> R:
            worker = self._idle.get()
            try:
                return function(worker, item)
            finally:
                self._idle.put(worker)

        return list(self._threads.map(on_idle_worker, items))

    def run(self, jobs: Sequence[Job]) -> Iterator[list[Outcome]]:
        """For each job, as soon as it has been timed, the outcomes of its candidates and then of its rivals."""
        while len(self._verified) > _KERNELS_KEPT:
            self._verified.popitem(last=False)
        start = time.monotonic()
        outcomes = [[Outcome(schedule) for schedule in (*job.candidates, *job.rivals)] for job in jobs]
        pairs = [(job, outcome) for job, group in zip(jobs, outcomes) for outcome in group]
        self._each(lambda worker, pair: self._prepare(worker, *pair), pairs)
        # Workers overlap, so their times are scaled to what the wait was.
        share = (time.monotonic() - start) / max(sum(sum(o.spent.values()) for _, o in pairs), 1e-9)
        for _, outcome in pairs:
            outcome.spent = {activity: seconds * share for activity, seconds in outcome.spent.items()}
        for job, group in zip(jobs, outcomes):
            seen = set()
            for outcome in group:
                if outcome.status == "ok" and outcome.code in seen and outcome.schedule not in job.rivals:
                    outcome.status = "duplicate"
                seen.add(outcome.code)
            self._time(job.workload, [outcome for outcome in group if outcome.status == "ok"])
            yield group

    def _limit(self, seconds: float) -> float:
        return min(seconds, self.deadline - time.monotonic())

    def _patience(self, workload: Workload, schedule: Schedule) -> float:
        return self.timer.timeout + _PATIENCE * schedule.estimate(workload) / CYCLES_PER_SECOND

    def _blame(self, outcome: Outcome, failure: CallFailed) -> None:
        outcome.detail = str(failure)
        if isinstance(failure, OutOfMemory):
            outcome.status = "unmeasurable"
        elif isinstance(failure, TimedOut):
            outcome.status = "abandoned" if time.monotonic() >= self.deadline else "timeout"
        else:
            outcome.status = "crashed" if isinstance(failure, Crashed) else "build_error"

    def _prepare(self, worker: Worker, job: Job, outcome: Outcome) -> None:
        workload, schedule = job.workload, outcome.schedule
        key, known = (workload.variant, schedule), () if schedule in job.rivals else job.known
        if key in self._verified and not known:
            self._verified.move_to_end(key)
            outcome.code = self._verified[key].digest
            return
        if time.monotonic() >= self.deadline:
            outcome.status = "abandoned"
            return
        try:
            with _spending([outcome], "build"):
                built = worker.call(self._limit(_BUILD_SECONDS), kernels.build_if_new, workload, schedule, known)
            if isinstance(built, str):
                outcome.status, outcome.code = "duplicate", built
                return
            outcome.code = built.digest
            with _spending([outcome], "verify"):
                self._consult_oracle(worker, workload.variant)
                patience = self._limit(self._patience(workload, schedule))
                verdict = worker.call(patience, kernels.verify, workload, schedule, built)
        except CallFailed as failure:
            self._blame(outcome, failure)
            return
        outcome.error, outcome.detail = verdict.error, verdict.fault
        if verdict.fault:
            outcome.status = "wrong"
        else:
            self._verified[key] = built

    def _consult_oracle(self, worker: Worker, variant: Variant) -> None:
        try:
            worker.call(self._limit(math.inf), kernels.consult_oracle, variant)
        except (Crashed, Raised) as failure:  # no candidate is to blame
            raise OutOfMemory(f"its reference output could not be computed: {failure}") from None

    def release_memory(self) -> None:
        for worker in self.workers:
            with suppress(CallFailed):
                worker.call(_BUILD_SECONDS, kernels.forget_oracles)

    def _time(self, workload: Workload, outcomes: Sequence[Outcome]) -> None:
        if not outcomes:
            return
        entries = [self._verified[workload.variant, outcome.schedule] for outcome in outcomes]
        timer = self.timer
        patience = sum(self._patience(workload, outcome.schedule) for outcome in outcomes)
        patience += len(outcomes) * timer.repeat * timer.min_repeat_ms * 2e-3
        patience += (patience - len(outcomes) * timer.timeout) * timer.repeat * timer.number / 10
        try:
            with _spending(outcomes, "measure"):
                times = self.timekeeper.call(self._limit(patience), kernels.time_kernels, workload, entries, timer)
        except CallFailed as failure:
            for outcome in outcomes:  # one at a time shows which is at fault
                if len(outcomes) == 1 or time.monotonic() >= self.deadline:
                    self._blame(outcome, failure)
                else:
                    self._time(workload, [outcome])
        else:
            for outcome, seconds in zip(outcomes, times):
                outcome.seconds = seconds

    def built(
        self, plan: Mapping[Variant, Schedule], cache: dict[tuple[Variant, Schedule], BuiltKernel]
    ) -> dict[Variant, BuiltKernel]:
        """Code for a plan. What had to be built for it is added to `cache`."""
        cache |= {key: self._verified[key] for key in plan.items() if key in self._verified}
        missing = [key for key in plan.items() if key not in cache]
        cache |= zip(missing, self._each(lambda w, key: w.call(_BUILD_SECONDS, build, *key, self.target), missing))
        return {variant: cache[variant, schedule] for variant, schedule in plan.items()}


@contextmanager
def _spending(outcomes: Sequence[Outcome], activity: Activity) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for outcome in outcomes:
            outcome.spent[activity] += (time.monotonic() - start) / len(outcomes)
