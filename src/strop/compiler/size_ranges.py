"""Ranges for a model's open sizes, and requests within them that meet its requirements."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Literal, TypeAlias

from msgspec import Struct

from strop.graph.open_sizes import OpenSizes, SymbolValues
from strop.ir.formulas import symbols_in
from strop.ir.sizes import Condition, symbol, value_of

RangeSource: TypeAlias = Literal["given", "samples", "compiled", "picked"]

_LONGEST_PICKED = 1 << 24  # no axis is made longer than this to meet a requirement
_NEARBY = 128  # how far around a size every other size is tried
_NEARBY_STEPS = 16  # and how many multiples of its step


class SizeRange(Struct, frozen=True):
    """The sizes that are expected of some open axes, which all get the same size in a request."""

    name: str  # as `--dim` takes it
    symbols: tuple[int, ...]
    low: int
    high: int
    source: RangeSource  # a request never leaves a range that is given
    step: int = 1  # its multiples are preferred: the product of the model's strides along the axis

    def size_at(self, share: float) -> int:
        """Return the size that this share of the requests stay below. Each doubling of the size is equally likely."""
        step = self.step if self.high - self.low >= self.step else 1
        first = max(math.ceil(self.low / step), 1)
        last = self.high // step
        return min(int(first * ((last + 1) / first) ** share), last) * step


def request_of(ranges: Sequence[SizeRange], sizes: Sequence[int]) -> SymbolValues:
    """Return the value of each symbol, given a size for each range."""
    by_symbol = {number: size for entry, size in zip(ranges, sizes) for number in entry.symbols}
    return tuple(by_symbol[number] for number in range(len(by_symbol)))


def draw_requests(sizes: OpenSizes, ranges: Sequence[SizeRange], count: int, offset: float = 0.5) -> list[SymbolValues]:
    """Return up to `count` valid requests that cover the ranges evenly. Another `offset` gives other requests."""
    requests = []
    for shares in _even_points(len(ranges), count, offset):
        wanted = [entry.size_at(share) for entry, share in zip(ranges, shares)]
        request = nearest_valid(sizes, ranges, request_of(ranges, wanted))
        if request is not None:
            requests.append(request)
    return requests


def _even_points(dimensions: int, count: int, offset: float) -> list[list[float]]:
    """Return points in the unit cube. Along each axis they are evenly spaced, and no two axes rise together."""
    # Multiples of this number's powers, modulo 1, fill the cube evenly. In one dimension it is the golden ratio.
    ratio = 2.0
    for _ in range(32):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    points: list[list[float]] = [[] for _ in range(count)]
    for power in range(1, dimensions + 1):
        places = [(offset + turn / ratio**power) % 1 for turn in range(count)]
        for rank, turn in enumerate(sorted(range(count), key=places.__getitem__)):
            points[turn].append((rank + offset) / count)
    return points


def nearest_valid(sizes: OpenSizes, ranges: Sequence[SizeRange], wanted: SymbolValues) -> SymbolValues | None:
    """Return a request near the wanted one that meets all requirements, or None if none is found.

    Where it can, it is one in which no size of 1 has to broadcast, since that is the common case.
    """
    conditions = list(dict.fromkeys(entry.condition for entry in sizes.requirements))
    without_broadcasts = [
        Condition(entry.left, "==", entry.right) if entry.relation == "broadcasts to" else entry for entry in conditions
    ]
    return _Repair(without_broadcasts, ranges, least=1).of(wanted) or _Repair(conditions, ranges, least=0).of(wanted)


class _Repair:
    """Meets one condition after another, each by giving a new size to one range, to one axis, or to several ranges."""

    def __init__(self, conditions: Sequence[Condition], ranges: Sequence[SizeRange], least: int) -> None:
        self._conditions = conditions
        self._ranges = ranges
        self._least = least
        self._changes: Counter[tuple[int, ...]] = Counter()  # taking turns keeps two conditions from undoing each other

    def of(self, wanted: SymbolValues) -> SymbolValues | None:
        request: SymbolValues | None = wanted
        most_changes = len(self._conditions) + 2 * len(wanted)
        while request is not None and self._changes.total() <= most_changes:
            unmet = next((at for at, entry in enumerate(self._conditions) if not entry.holds(request)), None)
            if unmet is None:
                return request
            condition = self._conditions[unmet]
            earlier = self._conditions[:unmet]
            request = self._meeting(condition, earlier, request) or self._meeting(condition, (), request)
        return None

    def _meeting(self, condition: Condition, kept: Sequence[Condition], request: SymbolValues) -> SymbolValues | None:
        """Return a changed request that meets the condition, and also those that are to be `kept`."""
        for symbols, size_range in self._movable(condition, request):
            for changed in self._candidates(condition, request, symbols, size_range):
                if condition.holds(changed) and all(other.holds(changed) for other in kept):
                    self._changes[symbols] += 1
                    return changed
        return None

    def _movable(self, condition: Condition, request: SymbolValues) -> list[tuple[tuple[int, ...], SizeRange]]:
        """Return the sets of symbols whose size could be changed, with the best first."""
        involved = symbols_in(condition.left) | symbols_in(condition.right)
        together = [(entry.symbols, entry) for entry in self._ranges if involved.intersection(entry.symbols)]
        alone = [((n,), entry) for symbols, entry in together for n in symbols if len(symbols) > 1 and n in involved]

        def cost(choice: tuple[tuple[int, ...], SizeRange]) -> tuple[bool, int, bool, bool]:
            symbols, size_range = choice
            # In `total == past + new`, it is the total that follows from the others.
            follows = any(symbol(number) in (condition.left, condition.right) for number in symbols)
            return symbols != size_range.symbols, self._changes[symbols], size_range.source == "given", not follows

        choices = sorted([*together, *alone], key=cost)
        # Where an image must have few pixels, neither side alone may be able to shrink enough.
        long_ranges = [entry for symbols, entry in together if entry.source != "given" and request[symbols[0]] > 1]
        if len(long_ranges) > 1:
            choices.append((tuple(number for entry in long_ranges for number in entry.symbols), long_ranges[0]))
        return choices

    def _candidates(
        self, condition: Condition, request: SymbolValues, symbols: Sequence[int], size_range: SizeRange
    ) -> Iterator[SymbolValues]:
        """Yield the request with other sizes: near the present one, and near where the condition's sides cross."""

        def changed(size: int) -> SymbolValues:
            return tuple(size if number in symbols else value for number, value in enumerate(request))

        def gap(size: int) -> int:
            values = changed(size)
            return value_of(condition.right, values) - value_of(condition.left, values)

        is_given = size_range.source == "given"
        allowed = range(size_range.low, size_range.high + 1) if is_given else range(self._least, _LONGEST_PICKED)
        present = request[symbols[0]]
        centres = [present]
        for sizes in (range(present, allowed.stop), range(present, allowed.start - 1, -1)):
            centres += _first_crossing(gap, sizes)

        for step, reach in ((size_range.step, _NEARBY_STEPS), (1, _NEARBY)):
            near = {(centre // step + shift) * step for centre, shift in product(centres, range(-reach, reach + 1))}
            for size in sorted(near, key=lambda size: (abs(size - present), size)):
                if size in allowed:
                    yield changed(size)


def _first_crossing(gap: Callable[[int], int], sizes: range) -> list[int]:
    """Return the size at which the gap closes or changes its sign, if bisection finds one."""
    if not sizes:
        return []
    start = gap(sizes[0])
    position = bisect_left(sizes, True, key=lambda size: gap(size) * start <= 0)
    return list(sizes[position : position + 1])
