"""The CPU quota and the memory limit that Linux's control groups, version 1 or 2, put on a process.

A limit may be set on the process's own group or on any group above it, and the tightest one holds.
Files are read through a function, so the same code serves this machine and a device.
"""

import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from strop.system.linux import Read

GROUPS_FILE = "/proc/self/cgroup"
MOUNTS_FILE = "/proc/self/mountinfo"

_CPU_FILES = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")  # that of version 2, then those of version 1
_MEMORY_FILES = ("memory.max", "memory.limit_in_bytes")
# A line of mountinfo. `root` is the group that appears at the mount point: in a container, often its own.
_MOUNT = re.compile(
    r"^\d+ \d+ \S+ (?P<root>\S+) (?P<point>\S+) .* - (?P<type>cgroup2?) \S* (?P<options>\S+)$", re.MULTILINE
)


def quota_files(read: Read) -> list[str]:
    """Return the files that `within_quota` reads besides `GROUPS_FILE` and `MOUNTS_FILE`, which tell where they are."""
    return [f"{folder}/{name}" for folder in _folders("cpu", read) for name in _CPU_FILES]


def within_quota(cores: int, read: Read) -> int:
    """Return how many of the cores the process can keep busy. A quota of 1.5 processors allows 2."""
    for folder in _folders("cpu", read):
        # The quota and then its period. With no limit, the quota is "max" or "-1".
        words = " ".join(read(f"{folder}/{name}") for name in _CPU_FILES).split()
        if len(words) == 2 and all(word.isdecimal() for word in words):
            quota, period = map(int, words)
            cores = min(cores, math.ceil(quota / period))
    return max(cores, 1)


def within_memory_limit(nbytes: int, read: Read) -> int:
    """Return how many of the machine's bytes the process may use."""
    for folder in _folders("memory", read):
        for name in _MEMORY_FILES:
            limit = read(f"{folder}/{name}")
            if limit.isdecimal():
                nbytes = min(nbytes, int(limit))
    return nbytes


def _folders(controller: str, read: Read) -> Iterator[PurePosixPath]:
    """Yield the folders of the process's group and of its ancestors, as far up as they are mounted."""
    groups = _groups(read)
    is_version_1 = controller in groups
    group = groups.get(controller if is_version_1 else "")
    if group is None or ".." in group.parts:  # outside the process's namespace, so no mount shows it
        return
    for mount in _MOUNT.finditer(read(MOUNTS_FILE)):
        has_controller = controller in mount["options"].split(",") if is_version_1 else mount["type"] == "cgroup2"
        root = _unescaped(mount["root"])
        if has_controller and group.is_relative_to(root):
            below = group.relative_to(root)
            for ancestor in (below, *below.parents):
                yield _unescaped(mount["point"]) / ancestor


def _groups(read: Read) -> dict[str, PurePosixPath]:
    """Return the process's group for each controller of version 1, and under "" its one group of version 2."""
    lines = re.findall(r"^\d+:([^:]*):(.*)$", read(GROUPS_FILE), re.MULTILINE)
    return {controller: PurePosixPath(path) for controllers, path in lines for controller in controllers.split(",")}


def _unescaped(path: str) -> PurePosixPath:
    r"""mountinfo writes a space as \040, a backslash as \134, and so on."""
    return PurePosixPath(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path))
