"""The thread pool's policy, simulated: which thread runs which work items of a stage, and when the stage ends.

It follows `strop.codegen.cpu.pool`. The costs below are assumed, not measured. Every time is in nanoseconds.
"""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from math import gcd
from typing import NamedTuple

from strop.codegen.cpu.pool.sharing import _CLAIMS_A_SHARE, _MOST_GRAINS, _MOST_VAIN_LOOKS, _SHORT_CLAIM_CYCLES
from strop.codegen.cpu.pool.stopping import _PIECE_GROWTH
from strop.ir.host import BY_CYCLES, UNKNOWN_CYCLES
from strop.ir.loops import ceil_div
from strop.templates import cost

BARRIER = 2000  # announcing a stage, and hearing that its last item has ended
BARRIER_THREAD = 20  # on top of that, for each thread that takes part
TRANSFER = 80  # of a cache line between cores: to look at another thread's slot, or to claim from one that was read
CALLERS_LOOK = 10  # at a slot; it asks for all of them at once
CLAIM = 20

Items = tuple[int, int]  # the first, and the one after the last


class Outcome(NamedTuple):
    calls: list[list[Items]]  # of the stage's function, by thread
    busiest: float  # the most time that one thread spends in items
    time: float


def allowed_threads(pool: int, cycles: int, threads: int) -> int:
    """Return how many of a pool's threads a launch with these arguments may use."""
    if threads != BY_CYCLES:
        return min(threads, pool)
    return pool if cycles == UNKNOWN_CYCLES else cost.best_threads(cycles, pool)


def simulate(item_times: Sequence[float], threads: int, cycles: int = 0, may_steal: bool = True) -> Outcome:
    """Return what happens when a stage with items of these times may use that many threads.

    `cycles` is the launch's estimate, which decides how many items a thread claims at once.
    """
    width = min(threads, len(item_times))
    if width == 1:
        total = sum(item_times)
        return Outcome([list(_in_pieces([(0, len(item_times))]))], total, total)

    stage = _Stage(item_times, width, cycles)
    workers = [stage.work(me, may_steal) for me in range(width)]
    waiting = [(0.0, me) for me in range(width)]  # each thread, by the time of its next step
    end = 0.0
    while waiting:
        now, me = heapq.heappop(waiting)
        step = next(workers[me], None)
        if step:
            heapq.heappush(waiting, (now + step.time, me))
            if step.ran_items or me == 0:  # nobody waits for a worker's vain looks
                end = max(end, now + step.time)
    busiest = max(sum(map(stage.time_of, own)) for own in stage.claims)
    return Outcome([list(_in_pieces(own)) for own in stage.claims], busiest, end + BARRIER + width * BARRIER_THREAD)


class _Step(NamedTuple):
    time: float
    ran_items: bool


@dataclass
class _Share:
    """The grains of one thread that nobody has claimed yet."""

    first: int
    end: int
    holder: int = -1  # the thread whose core alone has the slot's cache line


class _Stage:
    def __init__(self, item_times: Sequence[float], width: int, cycles: int) -> None:
        self._items = len(item_times)
        self._before = [0.0, *accumulate(item_times)]
        self._width = width
        self._grain = ceil_div(self._items, _MOST_GRAINS * width)
        grains = ceil_div(self._items, self._grain)
        self._largest_claim = _MOST_GRAINS
        if cycles > _SHORT_CLAIM_CYCLES * width:
            self._largest_claim = max(ceil_div(grains, _CLAIMS_A_SHARE * width), grains * _SHORT_CLAIM_CYCLES // cycles)
        self._shares = [_Share(grains * owner // width, grains * (owner + 1) // width) for owner in range(width)]
        self._stride = 1
        if width > _MOST_VAIN_LOOKS + 1:
            self._stride = next(stride for stride in count(3 * width // 8) if gcd(stride, width) == 1)
        self.claims: list[list[Items]] = [[] for _ in range(width)]

    def time_of(self, items: Items) -> float:
        first, end = items
        return self._before[end] - self._before[first]

    def work(self, me: int, may_steal: bool) -> Iterator[_Step]:
        """Yield each thing that a thread does. It sees the shares as they are when it is resumed."""
        yield from self._empty_share(me, me)
        vain_looks = 0
        for passed in range(1, self._width if may_steal else 1):
            yield _Step(TRANSFER if me else CALLERS_LOOK, False)
            claimed = len(self.claims[me])
            yield from self._empty_share(me, (me + passed * self._stride) % self._width)
            vain_looks = 0 if len(self.claims[me]) > claimed else vain_looks + 1
            if me and vain_looks >= _MOST_VAIN_LOOKS:
                return

    def _empty_share(self, me: int, owner: int) -> Iterator[_Step]:
        """Claim a third of what is left at a time: the owner from the front, and any other thread from the back."""
        share = self._shares[owner]
        while share.first < share.end:
            grains = min(ceil_div(share.end - share.first, 3), self._largest_claim)
            if me == owner:
                first = share.first
                share.first += grains
            else:
                share.end -= grains
                first = share.end
            items = (first * self._grain, min((first + grains) * self._grain, self._items))
            self.claims[me].append(items)
            claiming = CLAIM if share.holder == me else CLAIM + TRANSFER
            share.holder = me
            yield _Step(claiming + self.time_of(items), True)


def _in_pieces(claims: Sequence[Items]) -> Iterator[Items]:
    """Yield the calls in which one thread runs its claims. The first has one item, and they grow from there."""
    piece = 1
    for start, end in claims:
        while start < end:
            items = min(end - start, piece)
            yield start, start + items
            start += items
            piece = max(piece, items * _PIECE_GROWTH)
