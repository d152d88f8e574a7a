"""The processor, cores and caches of a Linux machine, from the files of `/proc` and `/sys`.

Files are read through a function, so the same code serves this machine and a device.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from fractions import Fraction

from strop.system.cores import Processor

Read = Callable[[str], str]  # returns a file's text, or "" if there is no such file

CPUINFO_FILE = "/proc/cpuinfo"
ARCHITECTURE_FILE = "/proc/sys/kernel/arch"  # the kernel's own, which differs from a program's under an emulator
BOARD_FILE = "/proc/device-tree/model"

# In the folder of each hardware thread. Arm's cores differ in their capacity, and x86's often only in their frequency.
SIBLINGS_FILE = "topology/thread_siblings_list"
SPEED_FILES = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")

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
    """Return the files that `processors` may read."""
    return [f"{_CPUS}/cpu{cpu}/{name}" for cpu in cpus for name in (SIBLINGS_FILE, *SPEED_FILES)]


def processors(cpus: Iterable[int], read: Read) -> list[Processor]:
    """Describe these hardware threads. Each has the lower of its two speeds. An unknown speed counts as full."""
    speeds = dict.fromkeys(sorted(cpus), Fraction(1))
    for name in SPEED_FILES:
        texts = {cpu: read(f"{_CPUS}/cpu{cpu}/{name}") for cpu in speeds}
        told = {cpu: int(text) for cpu, text in texts.items() if text.isdecimal() and int(text)}
        highest = max(told.values(), default=1)
        speeds |= {cpu: min(speeds[cpu], Fraction(value, highest)) for cpu, value in told.items()}
    return [Processor(cpu, read(f"{_CPUS}/cpu{cpu}/{SIBLINGS_FILE}") or cpu, speed) for cpu, speed in speeds.items()]
