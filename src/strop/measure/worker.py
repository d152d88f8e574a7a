"""The worker's side of `measure.process`."""

import errno
import pickle
from collections.abc import Callable

import strop.measure.work.kernels  # noqa: F401  (loads while the tuner is still reading its models)
from strop.codegen.interface import DriverError
from strop.measure.machines.loaded import machine
from strop.measure.pickling import pickled
from strop.measure.process import CallFailed, DeviceLost, GpuCrashed, OutOfMemory, Raised
from strop.system.processes import Connection

_REPORT_EVERY = 0.1  # seconds of waiting for a device


class _Answerer:
    """Calls functions, and meanwhile tells the parent how long they have waited for a device."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._waited = 0.0  # seconds, not yet reported

    def __call__(
        self, timeout: float, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        self._waited = 0
        machine().begin_call(timeout, self._report_wait)
        return function(*args, **kwargs)

    def _report_wait(self, seconds: float) -> None:
        self._waited += seconds
        if self._waited >= _REPORT_EVERY:
            self._connection.send(self._waited)
            self._waited = 0


def _as_failure(error: Exception) -> Exception:
    if isinstance(error, CallFailed | DeviceLost):
        return error
    if isinstance(error, DriverError):
        return GpuCrashed(str(error))
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return OutOfMemory(f"MemoryError: {error}")
    return Raised(f"{type(error).__name__}: {error}")


def serve(connection: Connection) -> None:
    """Answer requests until the parent has gone. The first reply only says that this process is ready."""
    answer = _Answerer(connection)
    reply = pickled((True, None))
    while True:
        try:
            connection.send_bytes(reply)
            request = [connection.recv_bytes()]  # popped below, so that the call does not keep a second copy
        except (EOFError, OSError):
            return
        try:
            reply = pickled((True, answer(*pickle.loads(request.pop()))))
        except Exception as error:
            reply = pickled((False, _as_failure(error)))
