"""The targets that this machine runs, and the device that it is."""

from collections.abc import Iterable
from functools import cache
from numbers import Integral

import llvmlite.binding as llvm

from strop.errors import InputError, StropError
from strop.system import host
from strop.targets.facts import Facts, with_caches
from strop.targets.features import ARM_FEATURES, MATRIX_FEATURES
from strop.targets.host_gpus import gpu_target, names_gpu
from strop.targets.lists import sole_target
from strop.targets.names import parse_target
from strop.targets.target import FULL_NAMES, Device, Target, target_named

MOST_THREADS = 1024


def resolve_target(name: str | None = None) -> Target:
    """Return the target of that name. With none, or `native`, it is the best that this processor runs."""
    name = sole_target(name)
    if names_gpu(name):
        return gpu_target(name)
    wanted, system = parse_target(name)
    is_native = wanted == "native"
    if is_native:
        wanted = _native_name()
    target = target_named(wanted, system or host.SYSTEM)
    if (target.architecture, target.system) == ("aarch64", "windows"):
        if system or is_native:
            raise InputError("Strop has no target for Windows on Arm. Use an x86-64 Python there, or an x86-64 target.")
        target = target_named(wanted, "linux")  # all that a name for Arm can mean on Windows, unless it says macOS
    return with_caches(target, host.cache_sizes(), _processor()) if can_run(target) else target


def _native_name() -> str:
    for name in FULL_NAMES:
        target = target_named(name, host.SYSTEM)
        if can_run(target) and not missing_extensions(target.extensions):
            return name
    raise StropError("Strop needs an x86-64 or AArch64 processor.")


def can_run(target: Target) -> bool:
    """Whether this machine can run code for the target, as long as that code uses none of its extensions."""
    if target.own_device:  # it was found here
        return True
    if (target.architecture, target.system) != (host.ARCHITECTURE, host.SYSTEM):
        return False
    return target.features <= _features()


def missing_extensions(extensions: Iterable[str]) -> list[str]:
    """Return those of the extensions that this machine lacks."""
    return sorted(set(extensions) - _features())


def host_facts() -> Facts:
    return Facts(host.ARCHITECTURE, _processor(), _features(), default_threads(), host.cache_sizes(), host.SYSTEM)


def host_device(target: Target, threads: int) -> Device:
    """Return the device whose records count for that target, unless the user names another."""
    if target.own_device:
        return target.own_device
    if not can_run(target):  # the code is for some other machine, of which nothing more is known
        return Device(f"any {target.architecture} processor", target.name, threads)
    return Device(_processor(), target.name, threads)


def checked_threads(threads: int | None, default: int) -> int:
    """Return the thread count that a user gave, or `default` for None."""
    if threads is None:
        return default
    if not isinstance(threads, Integral) or not 1 <= threads <= MOST_THREADS:
        raise InputError(f"{threads!r} is not a thread count. Give a whole number from 1 to {MOST_THREADS}.")
    return int(threads)


def default_threads() -> int:
    """Return the number of threads to use if the user names none: one for each usable core."""
    return min(host.usable_cores(), MOST_THREADS)


@cache
def _features() -> frozenset[str]:
    if host.ARCHITECTURE == "aarch64":  # LLVM reports few of its features, and none of these
        return frozenset(name for name, x in ARM_FEATURES.items() if host.has_arm_feature(x.hwcap, x.bit, x.sysctl))
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    is_refused = features & MATRIX_FEATURES and not host.request_matrix_unit()
    return features - MATRIX_FEATURES if is_refused else features


@cache
def _processor() -> str:
    return f"{host.processor_brand()} ({llvm.get_host_cpu_name()})"
