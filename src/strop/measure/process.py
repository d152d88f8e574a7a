"""A long-lived worker process that runs functions on request."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import ParamSpec, TypeVar, cast

from strop.errors import StropError
from strop.measure.pickling import pickled
from strop.system.memory import REUSE_FREED_MEMORY
from strop.system.processes import Child

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 120
_WAIT_SLACK = 1  # seconds by which a worker's reports of waiting may lag
_LONGEST_POLL = 1e6  # seconds; the system takes no infinite timeout
_ATTEMPTS = 3  # at a call, while the connection is cut each time
# llvmlite never frees about 9 KB for each kernel that it has loaded, and 2 KB for each that it has built.
_CALLS_A_LIFE = 4000
# BLAS threads spin after their work, which would disturb the timings.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")


class CallFailed(Exception):
    """The call gave no result."""


class Crashed(CallFailed):
    """The worker died."""


class GpuCrashed(Crashed):
    """A GPU's driver failed, and only a new process can be sure of the device."""


class TimedOut(CallFailed):
    """The worker took too long, and was killed."""


class Raised(CallFailed):
    """The function raised an exception, and the worker lives on."""


class OutOfMemory(CallFailed):
    """The machine ran out of memory, which is probably not the function's fault."""


class Interrupted(CallFailed):
    """The connection to the device was cut, also when the call was repeated. No candidate is at fault."""


class DeviceLost(StropError):
    """The device cannot be reached, and reconnecting has failed."""


def or_error(kind: type[StropError], function: Callable[[], T]) -> T | StropError:
    """Return an error of that kind as the result, so that a worker hands it on as it is, and not as `Raised`."""
    try:
        return function()
    except kind as error:
        return error


class Worker:
    """A process that runs functions. It starts again after a crash or a timeout, and ends when this process does."""

    def __init__(self, name: str = "this machine") -> None:
        self.name = name  # of the device on which its functions run native code
        self.attachment: Callable[[], object] | None = None  # run first by each new process, to find its device
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._child = Child("strop.measure.worker", _ONE_THREAD | REUSE_FREED_MEMORY)
        self._ready = False
        self._calls = 0

    def renew_if_worn(self) -> None:
        """Start a new process after many calls, to free leaked memory. Call it when only caches would be lost."""
        if self._calls >= _CALLS_A_LIFE and not self._closed:
            self._child.close()
            self._start()

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a function in the worker. Classes that it could not import go by value. Raises `CallFailed`."""
        for _ in range(_ATTEMPTS - 1):
            with suppress(Interrupted):
                return cast(T, self._attempt(timeout, (function, args, kwargs)))
        return cast(T, self._attempt(timeout, (function, args, kwargs)))

    def _attempt(self, timeout: float, request: tuple[object, ...]) -> object:
        if self._closed:
            raise Crashed("the worker was closed")
        if not self._ready:
            try:
                self._receive(_START_SECONDS)
                if self.attachment:
                    self._ask(_START_SECONDS, (self.attachment, (), {}))
            except CallFailed as failure:
                raise StropError(f"the measuring process did not start: {failure}. Reinstall Strop.") from None
            self._ready = True
        self._calls += 1
        try:
            succeeded, result = self._ask(timeout, request)
            if isinstance(result, GpuCrashed):
                raise result
        except CallFailed:
            self._child.close()
            if not self._closed:
                self._start()
            raise
        if not succeeded:
            raise cast(Exception, result)
        return result

    def _ask(self, timeout: float, request: tuple[object, ...]) -> tuple[bool, object]:
        try:
            self._child.connection.send_bytes(pickled((timeout, *request)))
        except OSError:
            raise self._cause_of_death() from None
        return self._receive(timeout)

    def _receive(self, timeout: float) -> tuple[bool, object]:
        """Return whether the call succeeded, and its result or exception.

        Before that, the worker may send the seconds that it has spent waiting for its device. They extend the timeout.
        """
        connection = self._child.connection
        deadline = time.monotonic() + timeout
        if self.attachment:
            deadline += _WAIT_SLACK
        try:
            while connection.poll(min(max(deadline - time.monotonic(), 0), _LONGEST_POLL)):
                message = connection.recv()
                if isinstance(message, tuple):
                    return message
                deadline += message
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        raise TimedOut(f"no result within {timeout:.3g} s")

    def _cause_of_death(self) -> CallFailed:
        if self._child.was_killed():  # no kernel can bring that on itself
            return OutOfMemory("the system killed the process, probably for lack of memory")
        return Crashed(self._child.cause_of_death())

    def interrupt(self) -> None:
        """Make a call in another thread fail at once, and all later ones."""
        self._closed = True
        self._child.kill()

    def close(self) -> None:
        self._closed = True
        self._child.close()
