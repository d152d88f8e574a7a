"""A lab is where trials run: on this machine, on devices over SSH, or on a Dask cluster."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Self, TypeAlias

from cachetools import LRUCache

from strop.codegen.back_ends import back_end_of
from strop.compiler.build import BuiltKernel
from strop.compiler.limits import Peaks
from strop.errors import InputError, StropError
from strop.graph.task import Variant
from strop.measure.machine_lock import MachineLock
from strop.measure.process import CallFailed, Interrupted, or_error
from strop.measure.trial import BUILD_SECONDS, Activity, Caller, Round
from strop.measure.work.peaks import measure_peaks
from strop.targets import Target
from strop.templates import Schedule

KernelKey: TypeAlias = tuple[Variant, Schedule]

_KERNELS_KEPT = 2000


class Lab(ABC):
    """Builders, and one or more identical devices. Only one thread may use it.

    The tuning loop needs three things of it: it calls `submit` until `capacity` is reached, and then `collect`.
    Whole models are timed with `build` and `device`.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.lock = MachineLock()  # of this machine, on which another run may be timing
        self._verified: LRUCache[KernelKey, BuiltKernel] = LRUCache(_KERNELS_KEPT)
        self._unverified: LRUCache[KernelKey, BuiltKernel] = LRUCache(_KERNELS_KEPT)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many rounds must be under way to keep it busy."""

    def submit(self, round: Round) -> None:
        """Start a round. A control whose code is still at hand is not built and verified again."""
        for outcome in round.outcomes:
            built = self._verified.get((round.workload.variant, outcome.schedule))
            if built and outcome.is_control:
                outcome.built = built
                outcome.digest = built.digest
                outcome.is_verified = True
        self._start(round)

    def collect(self) -> Iterator[Round]:
        """Wait for at least one submitted round. Each comes once, as soon as it has been timed."""
        for round in self._finished():
            for outcome in round.outcomes:
                if outcome.built and outcome.is_verified:
                    self._verified[round.workload.variant, outcome.schedule] = outcome.built
            yield round

    def build(self, schedules: Mapping[Variant, Schedule]) -> dict[Variant, BuiltKernel]:
        """Return the code of a whole model. Only what is not at hand is built."""
        at_hand = {key: self._verified.get(key) or self._unverified.get(key) for key in schedules.items()}
        missing = [key for key, built in at_hand.items() if built is None]
        new = dict(zip(missing, self._build(missing)))
        self._unverified.update(new)
        return {variant: built or new[variant, schedule] for (variant, schedule), built in at_hand.items()}

    @abstractmethod
    def device(self) -> Caller:
        """Return one device, for calls that build on one another. No round may be under way."""

    def peaks(self, threads: int, with_integers: bool = False) -> Peaks:
        measure = partial(measure_peaks, self.target, threads, with_integers)
        try:
            with self.timing():
                peaks = self.device().call(BUILD_SECONDS, or_error, InputError, measure)
        except Interrupted as failure:
            raise StropError(f"the device could not be measured: {failure}. Check its connection.") from None
        except CallFailed as failure:
            remedy = back_end_of(self.target).failure_advice
            raise StropError(f"generated code does not run on the device ({failure}). {remedy}.") from None
        if isinstance(peaks, StropError):
            raise peaks
        return peaks

    def parallelism(self, activity: Activity) -> int:
        """How many of the seconds that outcomes have `spent` on an activity can pass in one second."""
        return 1

    def working(self) -> AbstractContextManager[object]:
        """Surrounds a whole run. A lab whose workers use this machine keeps other runs from timing meanwhile."""
        return nullcontext()

    def timing(self) -> AbstractContextManager[bool]:
        """Surrounds calls that make `device` time something. It gives False if their turn never came."""
        return nullcontext(True)

    @abstractmethod
    def release_memory(self) -> None:
        """Have the workers drop their reference outputs."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _start(self, round: Round) -> None: ...

    @abstractmethod
    def _finished(self) -> Iterator[Round]: ...

    @abstractmethod
    def _build(self, keys: Sequence[KernelKey]) -> list[BuiltKernel]: ...
