"""Lay activations out in one block, so that those whose lives do not overlap share memory."""

import bisect
import sys
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from strop.ir.loops import ALIGNMENT, round_up


class Lifetime(NamedTuple):
    first: int  # kernel numbers, both included
    last: int
    nbytes: int


def allocate_arena(
    lifetimes: Mapping[Hashable, Lifetime], buffer_bytes: int | None = None, alignment: int = ALIGNMENT
) -> tuple[dict[Hashable, int], int]:
    """Return each block's offset, and the arena's size.

    Blocks take the lowest gap that fits, in the order of their first use. That keeps reusing the same
    addresses, which are the ones still in the cache. With `buffer_bytes`, the arena can be cut into parts of
    at most that size without cutting a block.
    """
    offsets: dict[Hashable, int] = {}
    gaps = _first_gaps(sum(round_up(life.nbytes, alignment) for life in lifetimes.values()), buffer_bytes, alignment)
    dying: dict[int, list[tuple[int, int]]] = defaultdict(list)  # blocks, by the last kernel that uses them
    now = 0  # the number of a kernel
    size = 0
    for key, life in sorted(lifetimes.items(), key=lambda item: (item[1].first, -item[1].nbytes)):
        for moment in range(now, life.first):
            for block in dying.pop(moment, ()):
                _release(gaps, *block)
        now = life.first
        nbytes = round_up(life.nbytes, alignment)
        start = _take(gaps, nbytes) if nbytes else 0
        offsets[key] = start
        if nbytes:
            size = max(size, start + nbytes)
            dying[life.last].append((start, start + nbytes))
    return offsets, size


def _first_gaps(most_needed: int, buffer_bytes: int | None, alignment: int) -> list[tuple[int, int]]:
    """Return the gaps of an empty arena, each as its start and end, in the order of their addresses.

    Gaps are tracked in the place of live blocks, of which a wide graph has far more.
    """
    if buffer_bytes is None or most_needed <= buffer_bytes:
        return [(0, sys.maxsize)]
    step = buffer_bytes // alignment * alignment + alignment  # the space between parts keeps their gaps from joining
    *starts, last = range(0, 2 * (most_needed + step), step)
    return [*((start, start + step - alignment) for start in starts), (last, sys.maxsize)]


def _take(gaps: list[tuple[int, int]], nbytes: int) -> int:
    """Remove that many bytes from the lowest gap that has them, and return where they start."""
    at = next(at for at, (start, end) in enumerate(gaps) if end - start >= nbytes)
    start, end = gaps[at]
    if start + nbytes < end:
        gaps[at] = (start + nbytes, end)
    else:
        del gaps[at]
    return start


def _release(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Add a gap, joined with those that it touches."""
    at = bisect.bisect(gaps, (start, end))
    if gaps[at][0] == end:
        end = gaps.pop(at)[1]
    if at and gaps[at - 1][1] == start:
        gaps[at - 1] = (gaps[at - 1][0], end)
    else:
        gaps.insert(at, (start, end))
