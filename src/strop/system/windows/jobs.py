"""Jobs: groups of processes that end together, or that share limits, as those of a container do."""

import ctypes
import math
import sys
from contextlib import suppress
from ctypes import byref, c_int, c_int64, c_size_t, sizeof
from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

from strop.system.windows.api import function

assert sys.platform == "win32"

# Kinds of information about a job.
_LIMITS = 9
_PROCESSOR_RATE = 15

_LIMITS_PROCESS_MEMORY = 0x100
_LIMITS_JOB_MEMORY = 0x200
_ENDS_WHEN_CLOSED = 0x2000
_RATE_IS_CAPPED = 0x1 | 0x4
_WHOLE_RATE = 10_000

_create = function("CreateJobObjectW", LPVOID, LPCWSTR, result=HANDLE)
_set = function("SetInformationJobObject", HANDLE, c_int, LPVOID, DWORD)
_query = function("QueryInformationJobObject", HANDLE, c_int, LPVOID, DWORD, LPVOID)
_assign = function("AssignProcessToJobObject", HANDLE, HANDLE)


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("times", c_int64 * 2),
        ("flags", DWORD),
        ("other_limits", c_size_t * 5),
        ("transfers", c_int64 * 6),
        ("process_memory", c_size_t),
        ("job_memory", c_size_t),
        ("peaks", c_size_t * 2),
    )


def new_job(process: int) -> int:
    """Return the handle of a job that holds the process and its future children. Closing the handle ends them."""
    job: int = _create(None, None)
    limits = _Limits(flags=_ENDS_WHEN_CLOSED)
    _set(job, _LIMITS, byref(limits), sizeof(limits))
    with suppress(PermissionError):  # it has ended already
        _assign(job, int(process))
    return job


def within_memory_limit(nbytes: int) -> int:
    """Return how many of the machine's bytes this process's job allows it."""
    limits = _Limits()
    with suppress(OSError):  # it is in no job
        _query(None, _LIMITS, byref(limits), sizeof(limits), None)
    if limits.flags & _LIMITS_PROCESS_MEMORY:
        nbytes = min(nbytes, limits.process_memory)
    if limits.flags & _LIMITS_JOB_MEMORY:
        nbytes = min(nbytes, limits.job_memory)
    return nbytes


def within_quota(cores: int, processors: int) -> int:
    """Return how many of the cores this process can keep busy. A job's quota is a part of all the `processors`."""
    answer = (DWORD * 2)()
    with suppress(OSError):
        _query(None, _PROCESSOR_RATE, answer, sizeof(answer), None)
    flags, rate = answer
    if flags & _RATE_IS_CAPPED == _RATE_IS_CAPPED:
        cores = min(cores, math.ceil(processors * rate / _WHOLE_RATE))
    return max(cores, 1)
