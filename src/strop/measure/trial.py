"""The three steps of a trial: build a schedule, verify its output, and time it.

Trials come in rounds. A round holds a few new schedules of one variant, and up to three known ones as controls.
They are timed in turns, so the controls show how fast the machine was at that moment.

An open variant is built once. It is verified at its workload's `checked` sizes, and timed at the expected ones. To the
worker, each of those is a variant with fixed shapes.

The steps are the same in every lab. Each sends its work to a worker process, and notes the result in an `Outcome`.
A candidate that fails or crashes gets that as its status, and later steps pass over it. The steps raise only what is
no candidate's fault, such as a lost connection.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Literal, ParamSpec, Protocol, TypeAlias, TypeVar

from strop.codegen.back_ends import back_end_of
from strop.compiler.build import BuiltKernel
from strop.compiler.judging import weighted_seconds
from strop.graph.open_sizes import SymbolValues
from strop.measure.process import CallFailed, Crashed, Interrupted, OutOfMemory, Raised, TimedOut
from strop.measure.work import kernels
from strop.measure.work.stopwatch import Timer
from strop.records import Status
from strop.templates import Schedule, Workload
from strop.templates.cost import CYCLES_PER_SECOND
from strop.templates.threads import cycles_at

P = ParamSpec("P")
T = TypeVar("T")
# Why a candidate is not stored: its code has had a trial; the deadline came; its variant is too large for the device.
NoTrial: TypeAlias = Literal["duplicate", "abandoned", "unmeasurable"]
Activity: TypeAlias = Literal["build", "verify", "measure"]

ACTIVITIES: tuple[Activity, ...] = ("build", "verify", "measure")
BUILD_SECONDS = 120  # the time-out of a build
_SLOWEST = 100  # times its estimate, which a candidate may take on top of the user's time-out
_WARM_UP_FACTOR = 3  # on the time-out of a kernel's first run, during which a driver may still be compiling


class Caller(Protocol):
    """A `process.Worker`, or a way to reach one."""

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T: ...


@dataclass
class Outcome:
    """What a round has found out about one schedule so far."""

    schedule: Schedule
    is_control: bool = False  # it has had its trial, and is timed again for comparison
    status: Status | NoTrial = "ok"
    built: BuiltKernel | None = None
    digest: str = ""  # the hash of its code, which a stored trial calls `code`
    is_verified: bool = False
    error: float = 0.0
    seconds: float | None = None  # of an open variant: over all its sizes, by their weights
    seconds_by_size: dict[SymbolValues, float] = field(default_factory=dict)
    detail: str = ""  # why it failed
    spent: dict[Activity, float] = field(default_factory=lambda: dict.fromkeys(ACTIVITIES, 0.0))


@dataclass(eq=False)
class Round:
    workload: Workload
    outcomes: list[Outcome]
    timer: Timer
    known_digests: Collection[str] = ()  # a candidate with one of these hashes is a duplicate, and is not compiled
    deadline: float = math.inf  # on the monotonic clock; what is under way then is abandoned

    @property
    def candidates(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if not outcome.is_control]


def build_round(builder: Caller, round: Round) -> None:
    """The first half of a round, for labs that give a whole round to one builder. The local lab shares it out."""
    for outcome in round.outcomes:
        build(builder, round, outcome)
    mark_duplicates(round)


def measure_round(device: Caller, round: Round) -> None:
    """The second half, on one device."""
    for outcome in round.outcomes:
        verify(device, round, outcome)
    time_together(device, round, round.outcomes)


def build(builder: Caller, round: Round, outcome: Outcome) -> None:
    if outcome.built or not _goes_on(round, outcome):
        return
    known = () if outcome.is_control else round.known_digests
    with _noting_failure(round, outcome), _spending([outcome], "build"):
        timeout = _until_deadline(round, BUILD_SECONDS)
        built = builder.call(timeout, kernels.build_if_new, round.workload, outcome.schedule, known)
        if isinstance(built, kernels.Duplicate):
            outcome.status = "duplicate"
            outcome.digest = built.digest
        else:
            outcome.built = built
            outcome.digest = built.digest


def mark_duplicates(round: Round) -> None:
    """Of the candidates in a round that have the same code, only the first is timed."""
    seen = set()
    for outcome in round.candidates:
        if outcome.status == "ok" and outcome.digest in seen:
            outcome.status = "duplicate"
        seen.add(outcome.digest)


def verify(device: Caller, round: Round, outcome: Outcome) -> None:
    if outcome.is_verified or not _load(device, round, outcome):
        return
    with _noting_failure(round, outcome), _spending([outcome], "verify"):
        for values, point in round.workload.checked_points.items():
            verdict = _verdict(device, round, outcome, values)
            outcome.error = max(outcome.error, verdict.error)
            if verdict.fault:
                outcome.status = "wrong"
                outcome.detail = f"as {point.task}, {verdict.fault}" if values else verdict.fault
                return
        outcome.is_verified = True


def _verdict(device: Caller, round: Round, outcome: Outcome, values: SymbolValues) -> kernels.KernelVerdict:
    assert outcome.built
    point = round.workload.checked_points[values]
    try:
        device.call(_until_deadline(round, math.inf), kernels.consult_oracle, point.variant)
    except (Crashed, Raised) as failure:  # no candidate is to blame
        raise OutOfMemory(f"its reference output could not be computed: {failure}") from None
    timeout = _until_deadline(round, _run_timeout(round, outcome))
    return device.call(timeout, kernels.verify, point, outcome.schedule, outcome.built.at(values))


def _as_launched(workload: Workload, outcome: Outcome, values: SymbolValues) -> BuiltKernel:
    """Return a kernel that uses as many threads as it would in a model. It is verified on all of them."""
    assert outcome.built
    built = outcome.built.at(values)
    if workload.threads == 1 or not back_end_of(workload.target).launches_on_threads:
        return built
    (cycles,) = cycles_at(workload, outcome.schedule, [values])
    return replace(built, cycles=cycles)


def time_together(device: Caller, round: Round, outcomes: Sequence[Outcome]) -> None:
    outcomes = _load_all(device, round, outcomes)
    if not outcomes:
        return
    workload = round.workload
    times = {}
    try:
        with _spending(outcomes, "measure"):
            for values, (point, _) in zip(workload.sizes, workload.points):
                built = [_as_launched(workload, outcome, values) for outcome in outcomes]
                timeout = _until_deadline(round, sum(_timing_timeout(round, outcome) for outcome in outcomes))
                times[values] = device.call(timeout, kernels.time_kernels, point, built, round.timer)
    except Interrupted:
        raise
    except CallFailed as failure:
        if len(outcomes) == 1:
            _note_failure(round, outcomes[0], failure)
        else:
            for outcome in outcomes:  # one at a time shows which is at fault
                time_together(device, round, [outcome])
    else:
        for number, outcome in enumerate(outcomes):
            outcome.seconds_by_size = {values: seconds[number] for values, seconds in times.items()}
            outcome.seconds = weighted_seconds(workload, outcome.seconds_by_size)


def _load(device: Caller, round: Round, outcome: Outcome) -> bool:
    """Where a driver finishes the build in each process, have it do so. Return whether the outcome goes on."""
    if back_end_of(round.workload.target).load_seconds and _goes_on(round, outcome):
        assert outcome.built
        with _noting_failure(round, outcome), _spending([outcome], "build"):
            device.call(_until_deadline(round, BUILD_SECONDS), kernels.load_kernel, round.workload, outcome.built)
            timeout = _until_deadline(round, _WARM_UP_FACTOR * _run_timeout(round, outcome))
            device.call(timeout, kernels.warm_up, round.workload, outcome.built)
    return _goes_on(round, outcome)


def _load_all(device: Caller, round: Round, outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Return those that go on. One that fails may end the process, and then the others must be loaded again."""
    while True:
        remaining = [outcome for outcome in outcomes if _goes_on(round, outcome)]
        if all(_load(device, round, outcome) for outcome in remaining):
            return remaining


def _goes_on(round: Round, outcome: Outcome) -> bool:
    if outcome.status == "ok" and time.monotonic() >= round.deadline:
        outcome.status = "abandoned"
    return outcome.status == "ok"


def _until_deadline(round: Round, timeout: float) -> float:
    return min(timeout, round.deadline - time.monotonic())


def _slowest_run(round: Round, outcome: Outcome) -> float:
    cycles = max(outcome.schedule.estimate(point) for point, _ in round.workload.points)
    return _SLOWEST * cycles / CYCLES_PER_SECOND


def _run_timeout(round: Round, outcome: Outcome) -> float:
    return round.timer.timeout + _slowest_run(round, outcome)


def _timing_timeout(round: Round, outcome: Outcome) -> float:
    """Allow one run at its slowest, and samples whose calls take a tenth of that and twice their least length."""
    timer = round.timer
    sample_seconds = timer.number * _slowest_run(round, outcome) / 10 + 2 * timer.min_repeat_ms / 1000
    return _run_timeout(round, outcome) + timer.repeat * sample_seconds


@contextmanager
def _noting_failure(round: Round, outcome: Outcome) -> Iterator[None]:
    try:
        yield
    except Interrupted:
        raise
    except CallFailed as failure:
        _note_failure(round, outcome, failure)


def _note_failure(round: Round, outcome: Outcome, failure: CallFailed) -> None:
    outcome.detail = str(failure)
    if isinstance(failure, OutOfMemory):
        outcome.status = "unmeasurable"
    elif isinstance(failure, TimedOut):
        outcome.status = "abandoned" if time.monotonic() >= round.deadline else "timeout"
    elif isinstance(failure, Crashed):
        outcome.status = "crashed"
    else:
        outcome.status = "build_error"


@contextmanager
def _spending(outcomes: Sequence[Outcome], activity: Activity) -> Iterator[None]:
    start = time.monotonic()
    try:
        yield
    finally:
        for outcome in outcomes:
            outcome.spent[activity] += (time.monotonic() - start) / len(outcomes)
