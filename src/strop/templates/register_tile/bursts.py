"""Sums for an instruction that adds in float16, and so must not add many products before its sums are widened.

    for each burst of steps:
        halves = 0; for each step: halves += inputs * weights     (a lane for each product of a word)
        totals += the lanes of each word in halves, as float32

The halves take the tile's registers, so the totals wait in scratch.
"""

from collections.abc import Iterator, Sequence

from strop.ir import expr
from strop.ir.builder import KernelBuilder, Piece
from strop.ir.expr import Index, constant, minimum, static, with_lanes
from strop.ir.loops import Register, ceil_div
from strop.targets.dots import Dot


def bursts(
    k: KernelBuilder, sums: Sequence[Sequence[Register]], steps: Index, dot: Dot
) -> Iterator[tuple[Piece, list[list[Register]]]]:
    """Loop over the steps. Yield each burst's steps, and the registers in which to sum them in the place of `sums`."""
    totals = [register for row in sums for register in row]
    lanes = totals[0].lanes
    scratch = k.scratch("totals", len(totals) * lanes, "private", dot.accumulator)
    places = [scratch + number * lanes for number in range(len(totals))]
    for place, total in zip(places, totals):
        k.store(place, total)

    zeros, ones = (with_lanes(constant(value, dot.left), lanes * dot.products) for value in (0, 1))
    for piece in _pieces(k, steps, dot.burst * dot.products):
        halves = [[k.register(zeros, "halves") for _ in row] for row in sums]
        yield piece, halves
        for place, register in zip(places, (register for row in halves for register in row)):
            k.store(place, expr.dot(ones, register, place.load(lanes)))

    for place, total in zip(places, totals):
        k.assign(total, place.load(lanes))


def _pieces(k: KernelBuilder, steps: Index, size: int) -> Iterator[Piece]:
    known = static(constant(steps))
    if known is not None and known <= size:
        yield Piece(constant(0), known)
        return
    is_even = known is not None and known % size == 0
    for number in k.loop(ceil_div(constant(steps), size), name="burst"):
        start = number * size
        yield Piece(start, size if is_even else k.let(minimum(steps - start, size), "steps"))
