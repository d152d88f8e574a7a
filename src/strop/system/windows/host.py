"""The processor, cores and caches of this machine."""

import ctypes
import sys
import winreg
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint64
from ctypes.wintypes import DWORD, HANDLE, LPDWORD, LPVOID, USHORT
from functools import cache

from strop.system.cores import Processor
from strop.system.windows import jobs, topology
from strop.system.windows.api import THIS_PROCESS, function

assert sys.platform == "win32"

_PROCESSOR_KEY = r"HARDWARE\DESCRIPTION\System\CentralProcessor\0"
_ALL_RELATIONS = 0xFFFF
_MOST_GROUPS = 64
_MATRIX_STATE = 3 << 17  # the tiles and their configuration


def processor_brand() -> str:
    with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _PROCESSOR_KEY) as key:
        return str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
    return ""


def usable_cores() -> int:
    """Return the number of physical cores that this process may use, within its job's quota."""
    processors = sum(core.threads.mask.bit_count() for core in topology.cores(_records()))
    return jobs.within_quota(len(topology.cores(_records(), _affinity())), processors)


def processors() -> list[Processor]:
    return topology.processors(_records(), _affinity())


def cache_sizes() -> dict[int, int]:
    return topology.cache_sizes(_records())


def saves_matrix_registers() -> bool:
    """Whether Windows keeps AMX's registers for each thread, which then needs to ask for nothing."""
    saved: int = function("GetEnabledXStateFeatures", result=c_uint64, checked=False)()
    return saved & _MATRIX_STATE == _MATRIX_STATE


@cache
def _records() -> bytes:
    describe = function("GetLogicalProcessorInformationEx", c_int, LPVOID, LPDWORD)
    size = DWORD()
    with suppress(OSError):  # it fails, and says how much room it needs
        describe(_ALL_RELATIONS, None, byref(size))
    records = ctypes.create_string_buffer(size.value)
    describe(_ALL_RELATIONS, records, byref(size))
    return records.raw[: size.value]


def _affinity() -> topology.Threads | None:
    """Return the threads to which this process has been confined, if it has. They are always of one group."""
    own, of_group = c_size_t(), c_size_t()
    function("GetProcessAffinityMask", HANDLE, LPVOID, LPVOID)(THIS_PROCESS, byref(own), byref(of_group))
    if own.value in (0, of_group.value):  # 0 if it has threads in several groups
        return None
    groups = (USHORT * _MOST_GROUPS)()
    if len({core.threads.group for core in topology.cores(_records())}) > 1:
        function("GetProcessGroupAffinity", HANDLE, LPVOID, LPVOID)(THIS_PROCESS, byref(USHORT(len(groups))), groups)
    return topology.Threads(groups[0], own.value)
