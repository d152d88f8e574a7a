"""Lay activations out in one block, so that those whose lives do not overlap share memory."""

import bisect
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from strop.ir.loops import ALIGNMENT, round_up


class Lifetime(NamedTuple):
    first: int  # kernel numbers, both included
    last: int
    nbytes: int


def allocate_arena(lifetimes: Mapping[Hashable, Lifetime]) -> tuple[dict[Hashable, int], int]:
    """Each block's offset, and the arena's size.

    Blocks take the lowest gap that fits, in the order of their first use. That keeps reusing the same
    addresses, which are the ones still in the cache.
    """
    offsets: dict[Hashable, int] = {}
    live: list[tuple[int, int]] = []  # start and end, by address
    dying: dict[int, list[tuple[int, int]]] = defaultdict(list)
    now = size = 0
    for key, life in sorted(lifetimes.items(), key=lambda item: (item[1].first, -item[1].nbytes)):
        for moment in range(now, life.first):
            for block in dying.pop(moment, ()):
                live.remove(block)
        now, start, nbytes = life.first, 0, round_up(life.nbytes, ALIGNMENT)
        for taken, end in live:
            if taken - start >= nbytes:
                break
            start = max(start, end)
        offsets[key], size = start, max(size, start + nbytes)
        bisect.insort(live, (start, start + nbytes))
        dying[life.last].append((start, start + nbytes))
    return offsets, size
