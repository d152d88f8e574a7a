"""Lay activations out in one block, so that those whose lives do not overlap share memory.

With open sizes, the blocks are laid out once, at usual sizes. That fixes which block lies below which. In a run, each
block then starts where those below it end. This is right at every size, and tight while the blocks keep their ratios.
"""

import bisect
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from strop.ir.loops import ALIGNMENT, round_up
from strop.ir.sizes import Dim, is_open, symbol, value_of


class Lifetime(NamedTuple):
    first: int  # kernel numbers, both included
    last: int
    nbytes: Dim


class Maxima:
    """Collects each `SegmentMemory.maxima`. Giving a size a symbol keeps the formulas that use it short."""

    def __init__(self, usual_values: Sequence[int]) -> None:
        self._usual_values = list(usual_values)  # of every symbol so far
        self._symbols: dict[tuple[Dim, ...], Dim] = {}

    def end_segment(self) -> tuple[tuple[int, tuple[Dim, ...]], ...]:
        """Return the new symbols' numbers and entries. No later segment is given them, as it may run without this."""
        first = len(self._usual_values) - len(self._symbols)
        entries = tuple(enumerate(self._symbols, first))
        self._symbols = {}
        return entries

    def of(self, dims: Iterable[Dim]) -> Dim:
        """Return the greatest of 0 and these dims: a number if they all are, and otherwise a symbol."""
        distinct = dict.fromkeys(dims)
        number = max([0, *(dim for dim in distinct if not is_open(dim))])
        entry = tuple(sorted(filter(is_open, distinct), key=str))
        if not entry:
            return number
        if number:
            entry += (number,)
        if entry not in self._symbols:
            self._symbols[entry] = symbol(len(self._usual_values))
            self._usual_values.append(max(0, *map(self.usual, entry)))
        return self._symbols[entry]

    def usual(self, dim: Dim) -> int:
        return value_of(dim, self._usual_values)


def allocate_open_arena(
    lifetimes: Mapping[Hashable, Lifetime], maxima: Maxima, alignment: int = ALIGNMENT
) -> tuple[dict[Hashable, Dim], Dim]:
    """Like `allocate_arena`, for blocks whose sizes may be open."""
    nbytes = {key: maxima.of([round_up(life.nbytes, alignment)]) for key, life in lifetimes.items()}
    # A block that is empty at the usual sizes still needs its place in the order.
    usual = {
        key: life._replace(nbytes=max(maxima.usual(nbytes[key]), 1))
        for key, life in lifetimes.items()
        if nbytes[key] != 0
    }
    usual_offsets, _ = allocate_arena(usual, alignment=alignment)
    below = _blocks_below(usual, usual_offsets)

    offsets: dict[Hashable, Dim] = dict.fromkeys(lifetimes, 0)
    ends: dict[Hashable, Dim] = {}
    for key in sorted(usual, key=usual_offsets.__getitem__):
        offsets[key] = maxima.of(ends[lower] for lower in below[key])
        ends[key] = offsets[key] + nbytes[key]
    covered = {lower for blocks in below.values() for lower in blocks}
    return offsets, maxima.of(end for key, end in ends.items() if key not in covered)


def _blocks_below(
    lifetimes: Mapping[Hashable, Lifetime], offsets: Mapping[Hashable, int]
) -> dict[Hashable, list[Hashable]]:
    """Return, for each block, those that must end before it starts.

    A new block is tied only to its two neighbours among the living. They are tied to theirs, so all stay apart.
    """
    below: dict[Hashable, list[Hashable]] = {key: [] for key in lifetimes}
    living: list[Hashable] = []  # in the order of their offsets
    for key in sorted(lifetimes, key=lambda key: lifetimes[key].first):
        living = [other for other in living if lifetimes[other].last >= lifetimes[key].first]
        at = bisect.bisect(living, offsets[key], key=offsets.__getitem__)
        if at > 0:
            below[key].append(living[at - 1])
        if at < len(living):
            below[living[at]].append(key)
        living.insert(at, key)
    return below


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
