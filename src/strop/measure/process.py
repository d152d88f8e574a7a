"""A long-lived worker process that runs functions on request."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import ParamSpec, TypeVar, cast

from strop.errors import StropError

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 120
# BLAS threads spin after their work, which would disturb the timings.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"), "1")


class CallFailed(Exception):
    """The call gave no result."""


class Crashed(CallFailed):
    pass


class TimedOut(CallFailed):
    pass


class Raised(CallFailed):
    """The function raised an exception, and the worker lives on."""


class OutOfMemory(CallFailed):
    """The machine's fault, as far as can be told, and not the function's."""


class Worker:
    """It is started again after a crash or a time-out, and ends when this process does, however that ends."""

    def __init__(self) -> None:
        self._closed = False
        self._start()

    def _start(self) -> None:
        self._connection: Connection
        self._connection, theirs = Pipe()
        with theirs:
            # Not multiprocessing, which would run the user's script again. In a session of its own,
            # the worker does not see Ctrl-C.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "strop.measure.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,
            )
        self._ready = False

    def call(self, timeout: float, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Run a module-level function in the worker. Raises `CallFailed`."""
        if self._closed:
            raise Crashed("the worker was closed")
        if not self._ready:
            try:
                self._receive(_START_SECONDS)
            except CallFailed as failure:
                raise StropError(f"the measuring process did not start: {failure}. Reinstall Strop.") from None
            self._ready = True
        try:
            try:
                self._connection.send((function, args, kwargs))
            except OSError:
                raise self._cause_of_death() from None
            succeeded, result = self._receive(timeout)
        except CallFailed:
            self._stop()
            if not self._closed:
                self._start()
            raise
        if not succeeded:
            raise (OutOfMemory if str(result).startswith("MemoryError") else Raised)(result)
        return cast(T, result)

    def _receive(self, timeout: float) -> tuple[bool, object]:
        try:
            if not self._connection.poll(min(max(timeout, 0), 1e6)):
                raise TimedOut(f"no result within {timeout:.3g} s")
            return cast(tuple[bool, object], self._connection.recv())
        except (EOFError, OSError):
            raise self._cause_of_death() from None

    def _cause_of_death(self) -> CallFailed:
        status = self._process.wait()
        if status == -signal.SIGKILL:  # no kernel can bring that on itself
            return OutOfMemory("the system killed the process, probably for lack of memory")
        return Crashed(f"killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}")

    def _stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        assert self._process.stdin
        self._process.stdin.close()

    def interrupt(self) -> None:
        """Make a call in another thread fail at once, and all later ones."""
        self._closed = True
        self._process.kill()

    def close(self) -> None:
        self._closed = True
        self._stop()
