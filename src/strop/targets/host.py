"""Finding out what this machine is."""

import os
import platform
import subprocess
import sys
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path

import llvmlite.binding as llvm
import psutil

from strop.errors import InputError, StropError
from strop.targets.apple import fast_cache_sizes, fast_cores
from strop.targets.cgroups import within_memory_limit, within_quota
from strop.targets.facts import Facts, cache_sizes, physical_cores, with_caches
from strop.targets.host_gpus import gpu_target, names_gpu
from strop.targets.names import parse_target
from strop.targets.target import TARGETS, Device, Target

_MOST_THREADS = 1024


def resolve_target(name: str | None = None) -> Target:
    """The target of that name; with none, or `native`, the best that this processor runs."""
    if name and names_gpu(name):
        return gpu_target(name)
    wanted, system = parse_target(name or "")
    if wanted == "native":
        runnable = (known for known in TARGETS if can_run(replace(TARGETS[known], system=sys.platform)))
        if not (wanted := next(runnable, "")):
            raise StropError("Strop needs an x86-64 or AArch64 processor.")
    target = replace(TARGETS[wanted], system=system or sys.platform)
    return with_caches(target, _cache_sizes()) if can_run(target) else target


def can_run(target: Target) -> bool:
    if target.gpu:  # it was found here
        return True
    if (target.architecture, target.system) != (_architecture(), sys.platform):
        return False
    return all(feature in _features() for feature in target.required)


def host_facts() -> Facts:
    return Facts(_architecture(), _processor(), _features(), default_threads(), _cache_sizes(), sys.platform)


def host_device(target: Target, threads: int) -> Device:
    """Return the device whose records count for that target, unless the user names another."""
    if target.gpu:
        return Device(target.gpu.name, target.name, 1)
    if not can_run(target):  # the code is for some other machine, of which nothing more is known
        return Device(f"any {target.architecture} processor", target.name, threads)
    return Device(_processor(), target.name, threads)


def checked_threads(threads: int | None, default: int) -> int:
    if threads is None:
        return default
    if not isinstance(threads, Integral) or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"{threads!r} is not a thread count. Give a whole number from 1 to {_MOST_THREADS}.")
    return int(threads)


def default_threads() -> int:
    """Return the number of physical cores that this process may use, within its CPU quota. On a Mac, the fast ones."""
    if sys.platform == "linux":
        return within_quota(physical_cores(os.sched_getaffinity(0), _read), _read)
    return fast_cores(_sysctl)


def usable_memory() -> int:
    """Return the bytes of this machine's memory, or this process's limit if that is less."""
    return within_memory_limit(psutil.virtual_memory().total, _read)


def _architecture() -> str:
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine())


@cache
def _features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def _processor() -> str:
    lines = _read("/proc/cpuinfo").splitlines()
    brand = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    brand = brand or _sysctl("machdep.cpu.brand_string") or platform.machine()
    return f"{' '.join(brand.split())} ({llvm.get_host_cpu_name()})"


@cache
def _cache_sizes() -> dict[int, int]:
    return cache_sizes(_read) if sys.platform == "linux" else fast_cache_sizes(_sysctl)


def _read(path: str) -> str:
    try:
        return os.fsdecode(Path(path).read_bytes()).strip()
    except OSError:
        return ""


@cache
def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
