"""What tuning needs of the machines that it runs on."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, Self, TypeAlias

from strop.compiler.build import BuiltKernel
from strop.compiler.limits import Peaks
from strop.errors import StropError
from strop.graph.task import Variant
from strop.measure.labs.trials import BUILD_SECONDS, Activity, Caller, Examiner, Job, Outcome
from strop.measure.machine_lock import MachineLock
from strop.measure.process import CallFailed, Interrupted
from strop.measure.work.peaks import measure_peaks
from strop.measure.work.stopwatch import Timer
from strop.targets import Target
from strop.templates import Schedule

Key: TypeAlias = tuple[Variant, Schedule]
Finished: TypeAlias = tuple[Job, list[Outcome]]  # the outcomes of its candidates, and then of its rivals

_KERNELS_KEPT = 2000


class Lab(ABC):
    """Builders, and one or more identical devices. Only one thread may use it."""

    streams: ClassVar[bool]  # whether it takes new jobs while others are under way; if not, it plays them in batches

    def __init__(self, target: Target, timer: Timer) -> None:
        self.target, self.timer = target, timer
        self.deadline = math.inf  # on the monotonic clock; jobs that are under way then are abandoned
        self.lock = MachineLock()  # of this machine, on which another run may be timing
        self._verified: OrderedDict[Key, BuiltKernel] = OrderedDict()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many jobs keep it busy."""

    def width(self, activity: Activity) -> int:
        """How many of the seconds that outcomes have `spent` on an activity can pass in one second."""
        return 1

    @abstractmethod
    def submit(self, job: Job) -> None: ...

    @abstractmethod
    def collect(self) -> Iterator[Finished]:
        """Wait for at least one submitted job. Each comes once, as soon as it has been timed."""

    @abstractmethod
    def timekeeper(self) -> Caller:
        """One device, for calls that build on one another. No job may be under way."""

    @abstractmethod
    def release_memory(self) -> None:
        """Drop the reference outputs."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _build(self, keys: Sequence[Key]) -> list[BuiltKernel]: ...

    def undisturbed(self) -> AbstractContextManager[bool]:
        """Around calls that make the timekeeper time. False if the lock's deadline came before their turn."""
        return nullcontext(True)

    def peaks(self, threads: int) -> Peaks:
        try:
            with self.undisturbed():
                return self.timekeeper().call(BUILD_SECONDS, measure_peaks, self.target, threads)
        except Interrupted as failure:
            raise StropError(f"the device could not be measured: {failure}. Check its connection.") from None
        except CallFailed as failure:
            remedy = "Check its driver" if self.target.gpu else "Try an older --target, such as sse4"
            raise StropError(f"generated code does not run on the device ({failure}). {remedy}.") from None

    def built(self, plan: Mapping[Variant, Schedule], cache: dict[Key, BuiltKernel]) -> dict[Variant, BuiltKernel]:
        """Code for a plan. What had to be built for it is added to `cache`."""
        cache |= {key: self._verified[key] for key in plan.items() if key in self._verified}
        missing = [key for key in plan.items() if key not in cache]
        cache |= zip(missing, self._build(missing))
        return {variant: cache[variant, schedule] for variant, schedule in plan.items()}

    @property
    def _examiner(self) -> Examiner:
        return Examiner(self.timer, self.deadline)

    def _outcomes_for(self, job: Job) -> list[Outcome]:
        """Rivals whose code is still at hand are not built and verified again."""
        outcomes = [Outcome(schedule) for schedule in (*job.candidates, *job.rivals)]
        for outcome in outcomes:
            built = self._verified.get((job.workload.variant, outcome.schedule))
            if built and (outcome.schedule in job.rivals or not job.known):
                outcome.built, outcome.code, outcome.is_verified = built, built.digest, True
        return outcomes

    def _keep_code(self, job: Job, outcomes: Sequence[Outcome]) -> None:
        for outcome in outcomes:
            if outcome.built and outcome.is_verified:
                key = job.workload.variant, outcome.schedule
                self._verified[key] = outcome.built
                self._verified.move_to_end(key)
        while len(self._verified) > _KERNELS_KEPT:
            self._verified.popitem(last=False)
