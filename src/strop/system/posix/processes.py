"""Starting a Python process that ends with this one, and telling why it ended."""

import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO

assert sys.platform != "win32"

__all__ = ["Connection"]

KILLED_STATUSES = (-signal.SIGKILL,)


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str], handle: int, log: IO[bytes] | None
) -> tuple["subprocess.Popen[bytes]", Callable[[], object]]:
    """Start a Python that inherits `handle`. Return it, and a function that frees what ties its life to this one's."""
    process = subprocess.Popen(
        [sys.executable, *arguments],
        stdin=subprocess.PIPE,  # never written to: see `_end_with_parent`
        stdout=log or subprocess.DEVNULL,
        stderr=log,
        pass_fds=[handle],
        env=environment,
        start_new_session=True,  # out of the reach of the terminal's Ctrl-C
    )
    assert process.stdin
    return process, process.stdin.close


def creation_flags() -> int:
    """Only Windows has any."""
    return 0


def become_child(handle: int) -> Connection:
    """Prepare the process that `start_python` started, and return its connection."""
    threading.Thread(target=_end_with_parent, daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # crashes are expected, and must not fill the disk
    return Connection(handle)


def _end_with_parent() -> None:
    """Standard input closes when the parent ends. A thread sees that even while native code hangs."""
    while os.read(0, 1):
        pass
    os._exit(0)


def crash_name(status: int) -> str | None:
    """Return what ended a process, such as "SIGSEGV", unless it chose its status itself."""
    return signal.Signals(-status).name if status < 0 else None
