"""What this machine is, and how much of it this process may use."""

import ctypes
import os
import platform
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

from strop.system import cgroups, cores, linux, macos
from strop.system.processes import run_program

if sys.platform == "win32":
    from strop.system.windows import host as windows
    from strop.system.windows import jobs

SYSTEM: str = "windows" if sys.platform == "win32" else sys.platform  # or "linux" or "darwin"
# Windows on Arm also runs an x86-64 Python, and `platform` would name the machine's architecture, not the process's.
_MACHINE = sysconfig.get_platform().rpartition("-")[2] if SYSTEM == "windows" else platform.machine()
ARCHITECTURE = {"arm64": "aarch64", "amd64": "x86_64"}.get(_MACHINE.lower(), _MACHINE)
TICK_SECONDS = 1 / 64 if SYSTEM == "windows" else 0.01  # at most, between updates of a thread's processor time
GRAPHICS_API = "metal" if SYSTEM == "darwin" else "vulkan"  # the one that WebGPU uses here

# x86-64 Linux's `arch_prctl`, its request for a larger saved state, and the number of AMX's registers in that state.
MATRIX_REQUEST = (158, 0x1023, 18)


def description() -> str:
    """Return the system and architecture as people know them, such as "Linux x86_64"."""
    return f"{platform.system()} {platform.machine()}"


def python_version() -> str:
    """Return the version of this Python, such as "3.11.9"."""
    return platform.python_version()


def processor_brand() -> str:
    """Return the maker's name for the processor, or else its architecture."""
    if sys.platform == "win32":
        brand = windows.processor_brand()
    else:
        brand = linux.processor_brand(_read) if SYSTEM == "linux" else macos.processor_brand(_sysctl)
    return " ".join(brand.split()) or platform.machine()


def logical_processors() -> int:
    """Return the number of the machine's hardware threads, whether or not this process may use them."""
    return os.cpu_count() or 1


def usable_cores() -> int:
    """Return the number of physical cores that this process may use, within its CPU quota, without very slow ones."""
    if sys.platform == "win32":
        return windows.usable_cores()
    if SYSTEM == "linux":
        return cgroups.within_quota(cores.useful_cores(_processors()), _read)
    return macos.fast_cores(_sysctl)


def _processors() -> list[cores.Processor]:
    """Return the hardware threads among which this process can choose. macOS lets it choose none."""
    if sys.platform == "win32":
        return windows.processors()
    return linux.processors(os.sched_getaffinity(0), _read) if SYSTEM == "linux" else []


@contextmanager
def on_fastest_cores(threads: int) -> Iterator[None]:
    """Keep this thread, and those that it starts in the block, to the fastest cores that so many threads need.

    Code that is timed then cannot land on a slow core by chance. Where all cores are alike, this does nothing.
    On Windows it holds for the whole process, until the block ends.
    """
    wanted = _fastest_if_mixed(threads)
    if not wanted:
        yield
        return
    # On Linux, psutil takes a thread's id for that of a process.
    me = psutil.Process(threading.get_native_id() if SYSTEM == "linux" else None)
    before = me.cpu_affinity()
    try:
        with suppress(ValueError, OSError, psutil.Error):  # those processors may have been taken away since
            me.cpu_affinity([number for number in wanted if number in before] or before)
        yield
    finally:
        with suppress(ValueError, OSError, psutil.Error):
            me.cpu_affinity(before)


@cache
def _fastest_if_mixed(threads: int) -> list[int]:
    processors = _processors()
    numbers = cores.fastest(processors, threads)
    return numbers if len(numbers) < len(processors) else []


def usable_memory() -> int:
    """Return the bytes of this machine's memory, or this process's limit if that is less."""
    if sys.platform == "win32":
        return jobs.within_memory_limit(psutil.virtual_memory().total)
    return cgroups.within_memory_limit(psutil.virtual_memory().total, _read)


@cache
def cache_sizes() -> dict[int, int]:
    """Return the bytes of a core's data caches, by level."""
    if sys.platform == "win32":
        return windows.cache_sizes()
    return linux.cache_sizes(_read) if SYSTEM == "linux" else macos.fast_cache_sizes(_sysctl)


@cache
def request_matrix_unit() -> bool:
    """Ask that this process may use AMX, and return whether it may. Without that, its first such instruction kills it.

    Linux refuses if the processor has none, or if a thread's stack for signals is too small for the registers. The
    answer holds for all threads and for forked children, but not for a program that the process starts.
    """
    if sys.platform == "win32":
        return ARCHITECTURE == "x86_64" and windows.saves_matrix_registers()
    if (SYSTEM, ARCHITECTURE) != ("linux", "x86_64"):
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, MATRIX_REQUEST)) == 0)


def has_arm_feature(hwcap: int, bit: int, sysctl: str) -> bool:
    """Ask the system for a feature of an AArch64 processor: Linux for a bit of `getauxval`, and macOS for a setting."""
    if SYSTEM == "darwin":
        return _sysctl(sysctl) == "1"
    if SYSTEM == "windows":  # where no target is for Arm
        return False
    getauxval = ctypes.CDLL(None).getauxval
    getauxval.restype = ctypes.c_ulong
    return bool(getauxval(ctypes.c_ulong(hwcap)) >> bit & 1)


def _read(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes()).strip()
    except OSError:
        return ""


@cache
def _sysctl(name: str) -> str:
    if SYSTEM != "darwin":
        return ""
    return run_program(["/usr/sbin/sysctl", "-n", name]).stdout.decode().strip()
