"""The sizes for which an open kernel's schedule is chosen, and those at which it is verified.

Both come from requests that the whole model accepts, so the values of a kernel's symbols always fit together.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias

from strop.graph.courses import Course, guessed_course
from strop.graph.kernels import Kernel, KernelGraph
from strop.graph.open_sizes import SymbolValues
from strop.graph.task import Variant
from strop.ir.sizes import Dim, is_open, symbol, value_of

Shares: TypeAlias = tuple[tuple[SymbolValues, float], ...]  # sizes, each with its share of the calls

_MOST_POINTS = 3
_DIVISORS = (1, 2, 4, 8, 16, 32, 1 << 40)  # of a request's sizes, to make smaller requests
_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)  # of which a model may need its sizes to be
_PLAIN_SIZE = 64  # of every axis, where no expected request gives a kernel any work
# NumPy computes a trial's reference output, so these bound the elements of the open operands.
_MOST_CHECKED_ELEMENTS = 1 << 18
_MOST_ELEMENTS_FOR_TAILS = 1 << 16


def representatives(
    shares: Iterable[tuple[SymbolValues, float]], work: Callable[[SymbolValues], float], most: int = _MOST_POINTS
) -> Shares:
    """Reduce any number of sizes to a few, the smallest first. Their shares add up to 1.

    The range of their `work` is cut into parts of equal ratio. The sizes whose work is nearest to a part's mean stand
    for all of it. Lengths from 8 to 512 thus become about 17, 70 and 280.
    """
    totals: dict[SymbolValues, float] = {}
    for values, share in shares:
        totals[values] = totals.get(values, 0) + share
    works = {values: max(work(values), 1) for values in totals}
    ordered = sorted(totals, key=lambda values: (works[values], values))
    groups = [[values] for values in ordered]
    if len(ordered) > most:
        groups = _groups_of_equal_ratio(ordered, works, most)

    points = []
    for group in groups:
        share = sum(totals[values] for values in group)
        mean_work = sum(works[values] * totals[values] for values in group) / share
        _, nearest = min((abs(works[values] - mean_work), values) for values in group)
        points.append((nearest, share / sum(totals.values())))
    return tuple(points)


def representatives_of_phases(
    phases: Iterable[Mapping[SymbolValues, float]], work: Callable[[SymbolValues], float]
) -> Shares:
    """Like `representatives`, with at least one for each phase. The commonest phase may have the rest."""
    ordered = sorted(filter(None, phases), key=lambda shares: -sum(shares.values()))
    if len(ordered) == 1:
        return representatives(ordered[0].items(), work)
    points: list[tuple[SymbolValues, float]] = []
    for position, shares in enumerate(ordered):
        later = len(ordered) - position - 1
        own = representatives(shares.items(), work, _MOST_POINTS - len(points) - later)
        points += [(values, share * sum(shares.values())) for values, share in own]
    return representatives(points, work)


def by_phase(courses: Iterable[Course]) -> list[list[Course]]:
    phases: dict[str, list[Course]] = {}
    for course in courses:
        phases.setdefault(course.phase, []).append(course)
    return list(phases.values())


def _groups_of_equal_ratio(
    ordered: Sequence[SymbolValues], works: Mapping[SymbolValues, float], most: int
) -> list[list[SymbolValues]]:
    least = works[ordered[0]]
    doublings = math.log2(works[ordered[-1]] / least)
    width = max(doublings / most, 1)
    groups: dict[int, list[SymbolValues]] = {}
    for values in ordered:
        number = min(int(math.log2(works[values] / least) / width), most - 1)
        groups.setdefault(number, []).append(values)
    return list(groups.values())


def open_elements(variant: Variant) -> Callable[[SymbolValues], int]:
    """Return a function that counts the elements of a variant's open operands, as a quick measure of its work."""
    total = sum(size for x in (*variant.inputs, variant.output) if is_open(size := x.type.size))
    return lambda values: value_of(total, values)


class KernelSizes:
    """Translates one model's requests into the symbols of its kernels."""

    def __init__(self, graph: KernelGraph) -> None:
        self._graph = graph
        self._phases = by_phase(graph.expected)
        self._values: dict[tuple[Dim, SymbolValues], int] = {}  # most kernels of a model share a few formulas

    def expected(self, kernels: Sequence[Kernel]) -> Shares:
        """Return a few sizes for some kernels that share a variant. The shares add up to the number of kernels."""
        calls = self._calls(kernels, self._graph.expected)
        phases = [calls]
        if len(self._phases) > 1:
            counted = (self._calls(kernels, courses) for courses in self._phases)
            phases = [{values: count for values, count in own.items() if values in calls} for own in counted]
        if not calls:  # if they never run, any sizes will do
            phases = [self._calls_off_the_path(kernels) or {(_PLAIN_SIZE,) * len(kernels[0].symbols): 1.0}]
        points = representatives_of_phases(phases, open_elements(kernels[0].variant))
        return tuple((values, share * len(kernels)) for values, share in points)

    def checked(self, kernels: Sequence[Kernel]) -> tuple[SymbolValues, ...]:
        """Return the sizes at which to verify: the smallest, some that leave tails, and some like the expected ones."""
        variant = kernels[0].variant
        elements = open_elements(variant)
        expected = self._calls(kernels, self._graph.expected)
        known = sorted({*expected, *self._calls(kernels, self._smaller_requests)}, key=lambda v: (elements(v), v))
        if not known:
            return ()
        extents = {size for x in (*variant.task.inputs, variant.output.type) for size in x.shape if is_open(size)}

        def odd_extents(values: SymbolValues) -> int:
            sizes = [value_of(extent, values) for extent in extents]
            return sum(size > 1 and size % 2 == 1 for size in sizes)

        small = [values for values in known if elements(values) <= _MOST_ELEMENTS_FOR_TAILS] or known[:1]
        with_tails = max(reversed(small), key=odd_extents)
        if len(self._phases) > 1 and not odd_extents(with_tails):  # a step alone would not reach a prompt's code
            with_tails = next(filter(odd_extents, known), with_tails)
        affordable = [values for values in known if elements(values) <= _MOST_CHECKED_ELEMENTS] or known[:1]
        realistic = [values for values in affordable if values in expected] or affordable
        return tuple(dict.fromkeys([known[0], with_tails, realistic[-1]]))

    def _calls(self, kernels: Sequence[Kernel], courses: Sequence[Course]) -> dict[SymbolValues, float]:
        """Count the calls at each size. Those with an empty input count only if there are no others."""
        calls: dict[SymbolValues, float] = defaultdict(float)
        for (symbols, segment), count in Counter((kernel.symbols, kernel.segment) for kernel in kernels).items():
            for course in courses:
                if course.visits[segment]:
                    values = tuple(self._value(meaning, course.values) for meaning in symbols)
                    calls[values] += count * course.weight * course.visits[segment]
        variant = kernels[0].variant
        for tensors in ([variant.output.type, *variant.task.inputs], [variant.output.type]):
            extents = {size for tensor in tensors for size in tensor.shape}  # a guess may even make one negative
            full = {values: count for values, count in calls.items() if all(value_of(n, values) > 0 for n in extents)}
            if full:
                return full
        return {}

    def _value(self, meaning: Dim, request: SymbolValues) -> int:
        if (meaning, request) not in self._values:
            self._values[meaning, request] = value_of(meaning, request)
        return self._values[meaning, request]

    def _guessed(self, request: SymbolValues) -> Course:
        return guessed_course(self._graph.flow, self._graph.sizes, request)

    @cached_property
    def _smaller_requests(self) -> list[Course]:
        """Requests that the model accepts, from the largest that is expected of each phase down to the least sizes."""
        sizes = self._graph.sizes
        starts = []
        for courses in self._phases or [[]]:
            largest = max((course.values[: len(sizes.axes)] for course in courses), key=math.prod, default=())
            start = tuple(size or _PLAIN_SIZE for size in largest) or (_PLAIN_SIZE,) * len(sizes.axes)
            starts += [start, sizes.completed(start)] if sizes.decided else [start]
            if courses and courses[0].phase:  # a prompt's mask suits only its empty past
                starts.append(largest)
        equalities = (entry for entry in sizes.requirements if entry.condition.relation == "==")
        sides = ((entry.condition.left, entry.condition.right) for entry in equalities)
        pinned = {dim for pair in sides if not all(map(is_open, pair)) for dim in pair}
        fixed = {number for number in range(len(sizes.axes)) if symbol(number) in pinned}
        tries = (_shrunk(start, divisor, fixed) for start in starts for divisor in _DIVISORS)
        found = (next((request for request in own if not sizes.unmet(request)), None) for own in tries)
        return [self._guessed(request) for request in found if request is not None]

    def _calls_off_the_path(self, kernels: Sequence[Kernel]) -> dict[SymbolValues, float]:
        """For kernels that no expected request reaches, take guesses that reach them, or else any that suit them."""
        axes = len(self._graph.sizes.axes)
        courses = [*(self._guessed(course.values[:axes]) for course in self._graph.expected), *self._smaller_requests]
        calls = self._calls(kernels, courses)
        if calls:
            return calls
        everywhere = [Course(course.values, (1.0,) * len(course.visits)) for course in courses]
        task = kernels[0].variant.task
        conditions = task.op.conditions(*task.inputs)
        return {
            values: count
            for values, count in self._calls(kernels, everywhere).items()
            if min(values) >= 0 and all(condition.holds(values) for condition in conditions)
        }


def _shrunk(request: SymbolValues, divisor: int, fixed: Container[int]) -> Iterator[SymbolValues]:
    """Divide each size, and make it odd; or an odd multiple of 2, of 4 and so on. Equal sizes stay equal.

    The symbols that are `fixed` keep their size.
    """
    for multiple in _MULTIPLES:
        yield tuple(
            size if size < multiple or number in fixed else (size // divisor // multiple | 1) * multiple
            for number, size in enumerate(request)
        )
