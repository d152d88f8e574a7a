"""Finding out what this machine is."""

import math
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache
from numbers import Integral
from pathlib import Path

import llvmlite.binding as llvm
import psutil

from strop.errors import InputError, StropError
from strop.targets.target import KIB, TARGETS, Device, Target
from strop.targets.tvm import from_tvm

_MOST_THREADS = 1024
_CPUS = Path("/sys/devices/system/cpu")
_CGROUP = Path("/sys/fs/cgroup")


def resolve_target(name: str | None = None) -> Target:
    """The target of that name; with none, or `native`, the best that this processor runs."""
    wanted, system = (name or "").strip().lower() or "native", None
    if wanted.split()[0] == "llvm":
        wanted, system = from_tvm(wanted)
    if wanted == "native":
        runnable = (resolve_target(name) for name in TARGETS)
        if best := next(filter(can_run, runnable), None):
            return best
        raise StropError("Strop needs an AArch64 processor, or an x86-64 one with SSE 4.2.")
    if wanted not in TARGETS:
        raise InputError(
            f"there is no target {name!r}. Strop generates CPU code: choose native, {', '.join(TARGETS)}, "
            "or a TVM string such as 'llvm -mcpu=core-avx2'."
        )
    target = replace(TARGETS[wanted], system=system or sys.platform)
    if not can_run(target):
        return target
    sizes = _cache_sizes()
    l2_bytes = sizes.get(2, target.l2_bytes)
    l3_bytes = sizes.get(3, l2_bytes if sizes else target.l3_bytes)
    return replace(target, l1_bytes=sizes.get(1, target.l1_bytes), l2_bytes=l2_bytes, l3_bytes=l3_bytes)


def can_run(target: Target) -> bool:
    machine = {"arm64": "aarch64", "amd64": "x86_64"}.get(platform.machine().lower(), platform.machine())
    if (target.architecture, target.system) != (machine, sys.platform):
        return False
    return all(feature in _features() for feature in target.required)


def host_device(target: Target, threads: int) -> Device:
    return Device(_processor(), target.name, threads)


def checked_threads(threads: int | None, default: int) -> int:
    if threads is None:
        return default
    if not isinstance(threads, Integral) or not 1 <= threads <= _MOST_THREADS:
        raise InputError(f"{threads!r} is not a thread count. Give a whole number from 1 to {_MOST_THREADS}.")
    return int(threads)


def default_threads() -> int:
    """The physical cores that this process may use, within its container's CPU quota."""
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        allowed = os.sched_getaffinity(0)
        cores = len({_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed})
    else:
        with suppress(ValueError):  # efficiency cores would hold the others back
            cores = int(_sysctl("hw.perflevel0.physicalcpu"))
    quota = _read(_CGROUP / "cpu.max").split() or [
        _read(_CGROUP / "cpu" / name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
    ]
    if all(part.isdigit() for part in quota):
        cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


@cache
def _features() -> frozenset[str]:
    return frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)


@cache
def _processor() -> str:
    lines = _read(Path("/proc/cpuinfo")).splitlines()
    brand = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    brand = brand or _sysctl("machdep.cpu.brand_string") or platform.machine()
    return f"{' '.join(brand.split())} ({llvm.get_host_cpu_name()})"


@cache
def _cache_sizes() -> dict[int, int]:
    sizes = {}
    for entry in _CPUS.glob("cpu0/cache/index*"):
        if _read(entry / "type") != "Instruction":
            with suppress(ValueError):
                sizes[int(_read(entry / "level"))] = int(_read(entry / "size").removesuffix("K")) * KIB
    for level, name in enumerate(("hw.l1dcachesize", "hw.l2cachesize", "hw.l3cachesize"), 1):
        with suppress(ValueError):
            sizes[level] = int(_sysctl(name))
    return {level: size for level, size in sizes.items() if size}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def _sysctl(name: str) -> str:
    if sys.platform != "darwin":
        return ""
    return subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
