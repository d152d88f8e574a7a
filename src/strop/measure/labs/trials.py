"""A candidate's life, wherever it is lived: it is built, verified and timed, and takes the blame for what fails."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, ParamSpec, Protocol, TypeAlias, TypeVar

from strop.compiler.build import BuiltKernel
from strop.graph.task import Variant
from strop.measure.process import CallFailed, Crashed, Interrupted, OutOfMemory, Raised, TimedOut
from strop.measure.work import kernels
from strop.measure.work.stopwatch import Timer
from strop.records import Status
from strop.templates import Schedule, Workload
from strop.templates.cost import CYCLES_PER_SECOND

P = ParamSpec("P")
T = TypeVar("T")
# Its code has had a trial; the deadline came; or its variant is too large for this machine.
NoTrial: TypeAlias = Literal["duplicate", "abandoned", "unmeasurable"]
Activity: TypeAlias = Literal["build", "verify", "measure"]

BUILD_SECONDS = 120
_PATIENCE = 100  # times its estimate, which a candidate gets on top of the time-out
_FIRST_LAUNCH = 3  # times that patience, since the driver may still be compiling


class Caller(Protocol):
    """A `process.Worker`, or a way to reach one."""

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass(frozen=True, eq=False)
class Job:
    """One round: schedules of one variant that are timed together."""

    workload: Workload
    candidates: Sequence[Schedule]
    rivals: Sequence[Schedule] = ()  # verified before, and timed again for comparison
    known: Collection[str] = ()  # hashes of code that needs no new trial


@dataclass
class Outcome:
    """Each step passes over an outcome that has failed, or that has had that step."""

    schedule: Schedule
    status: Status | NoTrial = "ok"
    code: str = ""
    seconds: float | None = None
    error: float = 0.0
    detail: str = ""
    spent: dict[Activity, float] = field(default_factory=lambda: {"build": 0.0, "verify": 0.0, "measure": 0.0})
    built: BuiltKernel | None = None
    is_verified: bool = False


@dataclass(frozen=True)
class Examiner:
    """Its steps note what they find in the outcomes. They raise only what is no candidate's fault."""

    timer: Timer
    deadline: float = math.inf  # on the monotonic clock; what is under way then is abandoned

    def build_all(self, builder: Caller, job: Job, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self.build(builder, job, outcome)
        drop_twins(job, outcomes)

    def measure_all(self, station: Caller, job: Job, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            self.verify(station, job.workload, outcome)
        self.time(station, job.workload, outcomes)

    def build(self, builder: Caller, job: Job, outcome: Outcome) -> None:
        if outcome.built or not self._goes_on(outcome):
            return
        schedule, known = outcome.schedule, () if outcome.schedule in job.rivals else job.known
        with self._blaming(outcome), _spending([outcome], "build"):
            built = builder.call(self._limit(BUILD_SECONDS), kernels.build_if_new, job.workload, schedule, known)
            if isinstance(built, str):
                outcome.status, outcome.code = "duplicate", built
            else:
                outcome.built, outcome.code = built, built.digest

    def verify(self, station: Caller, workload: Workload, outcome: Outcome) -> None:
        if outcome.is_verified or not self._is_loaded(station, workload, outcome):
            return
        assert outcome.built
        with self._blaming(outcome), _spending([outcome], "verify"):
            self._consult_oracle(station, workload.variant)
            patience = self._limit(self._patience(workload, outcome.schedule))
            verdict = station.call(patience, kernels.verify, workload, outcome.schedule, outcome.built)
            outcome.error, outcome.detail, outcome.is_verified = verdict.error, verdict.fault, not verdict.fault
            outcome.status = "wrong" if verdict.fault else "ok"

    def time(self, station: Caller, workload: Workload, outcomes: Sequence[Outcome]) -> None:
        if not (outcomes := self._all_loaded(station, workload, outcomes)):
            return
        entries, timer = [outcome.built for outcome in outcomes if outcome.built], self.timer
        patience = sum(self._patience(workload, outcome.schedule) for outcome in outcomes)
        patience += len(outcomes) * timer.repeat * timer.min_repeat_ms * 2e-3
        patience += (patience - len(outcomes) * timer.timeout) * timer.repeat * timer.number / 10
        try:
            with _spending(outcomes, "measure"):
                times = station.call(self._limit(patience), kernels.time_kernels, workload, entries, timer)
        except Interrupted:
            raise
        except CallFailed as failure:
            if len(outcomes) == 1:
                self._blame(outcomes[0], failure)
            else:
                for outcome in outcomes:  # one at a time shows which is at fault
                    self.time(station, workload, [outcome])
        else:
            for outcome, seconds in zip(outcomes, times):
                outcome.seconds = seconds

    def _is_loaded(self, station: Caller, workload: Workload, outcome: Outcome) -> bool:
        """A GPU's driver does the second half of a build, once in each process. False if the outcome has ended."""
        if workload.target.gpu and self._goes_on(outcome):
            assert outcome.built
            with self._blaming(outcome), _spending([outcome], "build"):
                station.call(self._limit(BUILD_SECONDS), kernels.compile_on_gpu, workload, outcome.built)
                patience = self._limit(_FIRST_LAUNCH * self._patience(workload, outcome.schedule))
                station.call(patience, kernels.launch_once, workload, outcome.built)
        return self._goes_on(outcome)

    def _all_loaded(self, station: Caller, workload: Workload, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Those that go on. One that fails may take the process with it, and the others' code."""
        going = list(filter(self._goes_on, outcomes))
        while not all(self._is_loaded(station, workload, outcome) for outcome in going):
            going = list(filter(self._goes_on, going))
        return going

    def _goes_on(self, outcome: Outcome) -> bool:
        if outcome.status == "ok" and time.monotonic() >= self.deadline:
            outcome.status = "abandoned"
        return outcome.status == "ok"

    def _consult_oracle(self, station: Caller, variant: Variant) -> None:
        try:
            station.call(self._limit(math.inf), kernels.consult_oracle, variant)
        except (Crashed, Raised) as failure:  # no candidate is to blame
            raise OutOfMemory(f"its reference output could not be computed: {failure}") from None

    def _limit(self, seconds: float) -> float:
        return min(seconds, self.deadline - time.monotonic())

    def _patience(self, workload: Workload, schedule: Schedule) -> float:
        return self.timer.timeout + _PATIENCE * schedule.estimate(workload) / CYCLES_PER_SECOND

    @contextmanager
    def _blaming(self, outcome: Outcome) -> Iterator[None]:
        try:
            yield
        except Interrupted:
            raise
        except CallFailed as failure:
            self._blame(outcome, failure)

    def _blame(self, outcome: Outcome, failure: CallFailed) -> None:
        outcome.detail = str(failure)
        if isinstance(failure, OutOfMemory):
            outcome.status = "unmeasurable"
        elif isinstance(failure, TimedOut):
            outcome.status = "abandoned" if time.monotonic() >= self.deadline else "timeout"
        else:
            outcome.status = "crashed" if isinstance(failure, Crashed) else "build_error"


def drop_twins(job: Job, outcomes: Sequence[Outcome]) -> None:
    """Of the candidates in a round that have the same code, only the first is timed."""
    seen = set()
    for outcome in outcomes:
        if outcome.status == "ok" and outcome.code in seen and outcome.schedule not in job.rivals:
            outcome.status = "duplicate"
        seen.add(outcome.code)


@contextmanager
def _spending(outcomes: Sequence[Outcome], activity: Activity) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for outcome in outcomes:
            outcome.spent[activity] += (time.monotonic() - start) / len(outcomes)
