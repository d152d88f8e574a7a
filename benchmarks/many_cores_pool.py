"""The thread pool's policy, simulated: which thread runs which work items of a stage, and when the stage ends.

It follows `strop.codegen.cpu.pool`. The costs below are assumed, not measured. Every time is in nanoseconds.
"""

import heapq
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from strop.codegen.cpu.pool import stopping

BARRIER = 2000  # telling the threads of a stage, and hearing that the last has ended
DEAL = 25  # writing one thread's slot. The caller writes them in turn, and only then starts its own items
CLAIM = 10  # taking items from the thread's own slot
LOOK = 25  # reading another thread's slot
STEAL = 100  # taking items from it

Items = tuple[int, int]  # the first, and the one after the last


class Outcome(NamedTuple):
    calls: list[list[Items]]  # of the stage's function, by thread
    busiest: float  # the most time that one thread spends in items
    time: float


def simulate(item_times: Sequence[float], threads: int, may_steal: bool = True) -> Outcome:
    """Return what happens when a stage with items of these times is launched on that many threads."""
    items = len(item_times)
    if threads == 1 or items == 1:
        total = sum(item_times)
        return Outcome([list(_in_pieces([(0, items)]))], total, total)

    before = [0.0, *accumulate(item_times)]
    slots = [[items * owner // threads, items * (owner + 1) // threads] for owner in range(threads)]
    claims: list[list[Items]] = [[] for _ in slots]
    # A worker wakes only if its slot gets items. Each entry is a time, a thread, and how many slots it has left behind.
    waiting = [(float(DEAL * (me + 1)), me, 0) for me, (first, end) in enumerate(slots) if me and first < end]
    waiting.append((float(DEAL * threads), 0, 0))
    heapq.heapify(waiting)
    visited = threads if may_steal else 1
    last_end = 0.0
    while waiting:
        now, me, passed = heapq.heappop(waiting)
        while passed < visited and slots[(me + passed) % threads][0] == slots[(me + passed) % threads][1]:
            passed += 1
            now += LOOK if passed < visited else 0
        if passed == visited:
            last_end = max(last_end, now) if claims[me] else last_end
            continue
        first, end = _claim(slots[(me + passed) % threads], is_own=passed == 0)
        claims[me].append((first, end))
        now += (STEAL if passed else CLAIM) + before[end] - before[first]
        heapq.heappush(waiting, (now, me, passed))

    busiest = max(sum(before[end] - before[first] for first, end in own) for own in claims)
    return Outcome([list(_in_pieces(own)) for own in claims], busiest, last_end + BARRIER)


def _claim(slot: list[int], is_own: bool) -> Items:
    """Take a third of a slot's items: the owner from the front, and any other thread from the back."""
    first, end = slot
    count = (end - first + 2) // 3
    if is_own:
        slot[0] += count
        return first, first + count
    slot[1] -= count
    return end - count, end


def _in_pieces(claims: Sequence[Items]) -> Iterator[Items]:
    """Yield the calls in which one thread runs its claims. The first has one item, and they grow from there."""
    piece = 1
    for start, end in claims:
        while start < end:
            count = min(end - start, piece)
            yield start, start + count
            start += count
            piece = max(piece, count * stopping._PIECE_GROWTH)
