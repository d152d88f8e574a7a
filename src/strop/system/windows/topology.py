"""The cores and caches of a Windows machine, from the records of `GetLogicalProcessorInformationEx`.

Windows divides hardware threads into groups of at most 64. A set of them is a group's number and a mask of bits.
"""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_CORE = 0
_CACHE = 2
_INSTRUCTION_CACHE = 1


class Threads(NamedTuple):
    group: int
    mask: int

    def overlaps(self, other: "Threads") -> bool:
        return self.group == other.group and bool(self.mask & other.mask)


class Core(NamedTuple):
    threads: Threads
    speed_class: int  # higher for faster cores, and 0 where all are alike


def cores(records: bytes, allowed: Threads | None = None) -> list[Core]:
    """Return the physical cores, of every group. With `allowed`, only those that have one of these threads."""
    found = [Core(_threads_at(body, 24), body[1]) for body in _bodies(records, _CORE)]
    return [core for core in found if allowed is None or core.threads.overlaps(allowed)]


def cache_sizes(records: bytes) -> dict[int, int]:
    """Return the bytes of the data caches of the first of the fastest cores, by level."""
    fastest = max(cores(records), key=lambda core: core.speed_class, default=None)
    sizes = {}
    for body in _bodies(records, _CACHE):
        level, size, kind = struct.unpack_from("<B3xII", body)
        if fastest and size and kind != _INSTRUCTION_CACHE and _threads_at(body, 32).overlaps(fastest.threads):
            sizes[level] = size
    return sizes


def _bodies(records: bytes, wanted: int) -> Iterator[bytes]:
    start = 0
    while start < len(records):
        relation, size = struct.unpack_from("<II", records, start)
        if relation == wanted:
            yield records[start + 8 : start + size]
        start += size


def _threads_at(body: bytes, offset: int) -> Threads:
    mask, group = struct.unpack_from("<QH", body, offset)
    return Threads(group, mask)
