"""The cores and caches of a Windows machine, from the records of `GetLogicalProcessorInformationEx`.

Windows divides hardware threads into groups of at most 64. A set of them is a group's number and a mask of bits.
"""

import struct
from collections.abc import Iterator
from fractions import Fraction
from typing import NamedTuple

from strop.system.cores import Processor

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


def processors(records: bytes, allowed: Threads | None = None) -> list[Processor]:
    """Return the hardware threads of a machine with one group, as all with mixed cores have so far. Else return none.

    Windows only ranks its kinds of cores, so their speeds are good only for telling them apart.
    """
    if any(core.threads.group for core in cores(records)):
        return []
    usable = cores(records, allowed)
    best = max((core.speed_class for core in usable), default=0)
    mask = allowed.mask if allowed else -1
    return [
        Processor(number, core.threads, Fraction(1, 1 + best - core.speed_class))
        for core in usable
        for number in range(core.threads.mask.bit_length())
        if (core.threads.mask & mask) >> number & 1
    ]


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
