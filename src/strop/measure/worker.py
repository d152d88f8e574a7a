"""The worker's side of `measure.process`."""

import errno
import os
import resource
import sys
import threading
from multiprocessing.connection import Connection

import strop.measure.kernels  # noqa: F401  (loads while the tuner is still reading its models)


def _end_with_parent() -> None:
    """Standard input closes when the parent ends. A thread sees that even while a kernel hangs."""
    while os.read(0, 1):
        pass
    os._exit(0)


def serve(connection: Connection) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    reply: tuple[bool, object] = (True, None)
    while True:
        try:
            connection.send(reply)
            function, args, kwargs = connection.recv()
        except (EOFError, OSError):
            os._exit(0)
        try:
            reply = (True, function(*args, **kwargs))
        except Exception as error:
            is_memory = isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM
            reply = (False, f"{'MemoryError' if is_memory else type(error).__name__}: {error}")
        del args, kwargs


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
