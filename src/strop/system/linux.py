"""The processor, cores and caches of a Linux machine, from the files of `/proc` and `/sys`.

Files are read through a function, so the same code serves this machine and a device.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

Read = Callable[[str], str]  # returns a file's text, or "" if there is no such file

CPUINFO_FILE = "/proc/cpuinfo"
ARCHITECTURE_FILE = "/proc/sys/kernel/arch"  # the kernel's own, which differs from a program's under an emulator
BOARD_FILE = "/proc/device-tree/model"

_CPUS = "/sys/devices/system/cpu"
_CACHES = [f"{_CPUS}/cpu0/cache/index{number}" for number in range(6)]


def processor_brand(read: Read) -> str:
    """Return the maker's name for the processor, or "" where Linux gives none, as on most Arm machines."""
    for line in read(CPUINFO_FILE).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2]
    return ""


def cache_files() -> list[str]:
    """Return the files that `cache_sizes` may read."""
    return [f"{cache}/{name}" for cache in _CACHES for name in ("type", "level", "size")]


def cache_sizes(read: Read) -> dict[int, int]:
    """Return the bytes of the first core's data caches, by level."""
    sizes = {}
    for cache in _CACHES:
        if read(f"{cache}/type") == "Instruction":
            continue
        with suppress(ValueError):  # there is no such cache
            level = int(read(f"{cache}/level"))
            sizes[level] = int(read(f"{cache}/size").removesuffix("K")) * 1024
    return {level: size for level, size in sizes.items() if size}


def core_files(cpus: Iterable[int]) -> list[str]:
    """Return the files that `physical_cores` may read."""
    return [_siblings_file(cpu) for cpu in cpus]


def physical_cores(cpus: Iterable[int], read: Read) -> int:
    """Return the number of cores to which these hardware threads belong."""
    return len({read(_siblings_file(cpu)) or cpu for cpu in cpus})


def _siblings_file(cpu: int) -> str:
    return f"{_CPUS}/cpu{cpu}/topology/thread_siblings_list"
