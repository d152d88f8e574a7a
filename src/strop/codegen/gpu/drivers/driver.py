"""What Strop needs of a GPU's programming interface."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strop.codegen.gpu.shader import ShaderLaunch
from strop.codegen.interface import DriverError
from strop.errors import StropError
from strop.ir.loops import Array
from strop.targets.host_gpus import refuse_after_fork

Memory: TypeAlias = Any  # the interface's own buffer

LEAST_DISPATCH_SECONDS = 1e-7  # an empty kernel takes about a microsecond
COMPILED_KERNELS_KEPT = 1024

_CLOCK_TRIES = 3  # a right clock may seem wrong once or twice: the driver is still compiling, or the host is busy
_CLOCK_RATIO = 10  # by which the device's clock may fall short of the host's
_HOST_DELAY = 1e-2  # seconds that the host may wait beyond the device's work, for a batch...
_HOST_DELAY_PER_DISPATCH = 5e-4  # ...and for each of its dispatches
_HOST_REPEATS = (1, 4, 16, 64)  # of a dispatch that the host times...
_HOST_SAMPLE_SECONDS = 4e-3  # ...until they take this long, which makes the cost of submitting them small


class KernelRefused(StropError):
    """The driver would not compile a kernel."""


class GroupTooLarge(KernelRefused):
    """A kernel's work-groups are within the device's limit, but not within the driver's limit for that kernel."""

    def __init__(self, message: str, most_threads: int) -> None:
        super().__init__(message)
        self.most_threads = most_threads

    def __reduce__(self) -> tuple[type, tuple[str, int]]:
        return type(self), (str(self), self.most_threads)


class CompiledStage(NamedTuple):
    """One stage of a kernel, compiled by the driver."""

    launch: ShaderLaunch
    handle: Any  # the library's own object


class Dispatch(NamedTuple):
    """One launch of a stage."""

    stage: CompiledStage
    arguments: Sequence[tuple[Memory, int]]  # a buffer and bytes into it, for each input, the output and the scratch


class Batch(ABC):
    """Dispatches that run in order, any number of times."""

    def __init__(self, driver: "Driver", count: int) -> None:
        self._driver = driver
        self._count = count

    @abstractmethod
    def submit(self) -> None:
        """Start the dispatches. This may return before they end; reading memory waits for them."""

    @abstractmethod
    def time_on_device(self) -> tuple[Array, float]:
        """Run to the end. Returns each dispatch's seconds by the device's clock, and how long the host waited."""

    @abstractmethod
    def time_on_host(self, number: int, repeats: int) -> float:
        """Run one dispatch that many times. Returns how long the host waited."""

    def time(self) -> Array:
        """Run to the end, at least once, and return the seconds of each dispatch.

        They come from the device's clock. If that keeps giving times that are not plausible, as Metal's zeros, the
        host's clock takes its place for the rest of the process.
        """
        if self._driver.has_clock:
            for _ in range(_CLOCK_TRIES):
                seconds, waited = self.time_on_device()
                if _is_plausible(seconds, waited):
                    return seconds
            self._driver.has_clock = False
        return np.array([self._seconds_on_host(number) for number in range(self._count)])

    def _seconds_on_host(self, number: int) -> float:
        for repeats in _HOST_REPEATS:
            waited = self.time_on_host(number, repeats)
            if waited >= _HOST_SAMPLE_SECONDS:
                break
        return waited / repeats


def _is_plausible(seconds: Array, waited: float) -> bool:
    """Whether a device's times for some dispatches are possible at all, and agree with how long the host waited."""
    if not np.all(seconds >= LEAST_DISPATCH_SECONDS):
        return False
    total = float(seconds.sum())
    delay = _HOST_DELAY + _HOST_DELAY_PER_DISPATCH * len(seconds)
    return (waited - delay) / _CLOCK_RATIO <= total <= 2 * waited


class Driver(ABC):
    """One device, through one library. `compiled` is `compile` with a cache."""

    def __init__(self, errors: tuple[type[Exception], ...], has_clock: bool) -> None:
        self.has_clock = has_clock  # one of the device's own, which has not been found wrong
        self._errors = errors  # those that the library raises
        self._lock = threading.RLock()
        self.compiled = lru_cache(COMPILED_KERNELS_KEPT)(self.compile)

    @contextmanager
    def failures(self) -> Iterator[None]:
        """Report the library's errors as Strop's."""
        refuse_after_fork()
        try:
            yield
        except self._errors as error:
            raise DriverError(
                f"the GPU's driver failed: {' '.join(str(error).split())}. Check the device with strop doctor."
            ) from None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Give this thread the device to itself."""
        with self.failures(), self._lock:
            yield

    @abstractmethod
    def allocate(self, nbytes: int) -> Memory: ...

    @abstractmethod
    def write(self, memory: Memory, offset: int, data: Array) -> None:
        """`data` is contiguous, and `offset` a multiple of 4. Up to three bytes after the data may be written too."""

    @abstractmethod
    def read(self, memory: Memory, offset: int, into: Array) -> None:
        """Wait for all that was submitted, and fill an array from the device."""

    @abstractmethod
    def compile(self, text: str) -> list[CompiledStage]:
        """Compile each stage of a kernel. Raises `KernelRefused` if the driver will not."""

    @abstractmethod
    def batch(self, dispatches: Sequence[Dispatch]) -> Batch: ...
