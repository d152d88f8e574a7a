"""Starting a Python process that ends with this one, and telling why it ended."""

import ctypes
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes.wintypes import DWORD, HANDLE, LONG, LPDWORD, LPVOID, UINT, ULONG
from multiprocessing.connection import PipeConnection as Connection
from typing import IO, Any

from strop.system.windows.api import THIS_PROCESS, close_handle, function
from strop.system.windows.jobs import new_job

assert sys.platform == "win32"

__all__ = ["Connection"]

# The statuses that psutil and PowerShell give a process that they end, and Windows's two for a lack of memory.
KILLED_STATUSES = (15, 0xFFFFFFFF, 0xC0000017, 0xC000012D)

_CRASHES = {
    0x80000003: "a breakpoint",
    0xC0000005: "an access violation",
    0xC0000006: "an unreadable page",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC0000095: "an integer overflow",
    0xC0000096: "a privileged instruction",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_FIRST_ERROR_STATUS = 0xC0000000
_NO_ERROR_DIALOGS = 0x8003
_POWER_THROTTLING = 4
_THROTTLES_SPEED = 1

_terminate = function("TerminateProcess", HANDLE, UINT)
_attached_to_console = function("GetConsoleProcessList", LPDWORD, DWORD, result=DWORD, checked=False)


def start_python(
    arguments: Sequence[str], environment: Mapping[str, str], handle: int, log: IO[bytes] | None
) -> tuple["subprocess.Popen[bytes]", Callable[[], object]]:
    """Start a Python that inherits `handle`. Return it, and a function that frees what ties its life to this one's.

    The tie is a job, whose processes Windows ends when the job's last handle is closed.
    """
    # A virtual environment's python.exe only starts the real one. Like `multiprocessing`, this does that in its place.
    python = getattr(sys, "_base_executable", sys.executable)
    if os.path.normcase(python) != os.path.normcase(sys.executable):
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    os.set_handle_inheritable(handle, True)
    process = subprocess.Popen(
        [python, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log or subprocess.DEVNULL,
        stderr=log,
        env=environment,
        startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
        creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | creation_flags(),  # a new group ignores Ctrl-C
    )
    job = new_job(process._handle)  # type: ignore[attr-defined]
    untie = weakref.finalize(process, close_handle, job)
    untie.atexit = False
    return process, untie


def creation_flags() -> int:
    """Return the flags that keep a program from opening a console window, if this process has none to share."""
    return 0 if _attached_to_console(ctypes.byref(DWORD()), 1) else subprocess.CREATE_NO_WINDOW


def become_child(handle: int) -> Connection:
    """Prepare the process that `start_python` started, and return its connection."""
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)
    function("SetErrorMode", UINT, checked=False)(_NO_ERROR_DIALOGS)
    function("AddVectoredExceptionHandler", ULONG, LPVOID, result=LPVOID)(1, _CRASH_HANDLER)
    _keep_full_speed()
    connection = Connection(handle)
    with suppress(OSError):
        connection.poll()
        return connection
    os._exit(0)  # the parent was killed before it had made the job


def _keep_full_speed() -> None:
    """Windows may slow a process whose window is not in front, or move it to slow cores. That would spoil timings."""
    state = (ULONG * 3)(1, _THROTTLES_SPEED, 0)  # the structure's version, what is being set, and that it is off
    with suppress(AttributeError, OSError):  # only Windows 10 of 2017 or later knows of this
        set_information = function("SetProcessInformation", HANDLE, ctypes.c_int, LPVOID, DWORD)
        set_information(THIS_PROCESS, _POWER_THROTTLING, state, ctypes.sizeof(state))


def _end_on_crash(pointers: Any) -> int:
    """Without this, ctypes would turn a crash into `OSError`, and the process would go on with damaged memory."""
    code = pointers[0][0]
    if code in _CRASHES:
        _terminate(THIS_PROCESS, code)
    return 0  # it is an exception of C++, or the like, and goes on to its own handler


_CRASH_HANDLER = ctypes.WINFUNCTYPE(LONG, ctypes.POINTER(LPDWORD))(_end_on_crash)


def crash_name(status: int) -> str | None:
    """Return what ended a process, such as "an access violation", unless it chose its status itself."""
    return _CRASHES.get(status) or (f"error {status:#X}" if status >= _FIRST_ERROR_STATUS else None)
