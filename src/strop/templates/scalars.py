"""Load a register tile's inputs several to a vector, for dot instructions that can pick a lane.

Each row of a tile needs one word of input for each instruction: one element, or as many as the instruction has
products. Words that lie side by side in memory are loaded together, and then used one at a time.
"""

from collections.abc import Callable, Iterator, Sequence

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INT32
from strop.ir.expr import Expr, fma, lane, regrouped, static, with_lanes
from strop.ir.loops import Pointer, Register


def scalars_by_lane(
    k: KernelBuilder,
    places: Sequence[Sequence[Pointer]],
    lanes: int,
    products: int = 1,
    convert: Callable[[Expr], Expr] = lambda vector: vector,
) -> Iterator[list[Expr]]:
    """For each list in `places`, yield the word at each of its pointers, one for each row of the tile.

    A vector holds consecutive words of one row or, where those are apart, the words of consecutive rows. So there is
    at most one register for each row. Nothing is loaded before it is asked for, and nothing is read but `places`.
    `convert` is applied to each vector as it is loaded.
    """
    while places:
        words = min(_count_side_by_side(row, lanes, products) for row in zip(*places))
        if words > 1:
            held = [k.let(convert(place.load(words * products)), "x") for place in places[0]]
            for number in range(words):
                yield [_word(vector, number, lanes, products) for vector in held]
        else:
            yield list(_across_rows(k, places[0], lanes, products, convert))
        places = places[words:]


def pinned_together(k: KernelBuilder, rows: Sequence[Pointer]) -> list[Pointer]:
    """Pin each row. Those at a known distance from the first share its address, so that the distance stays known."""
    first = k.pin(rows[0], "row")
    pinned = []
    for row in rows:
        distance = _distance(rows[0], row)
        pinned.append(k.pin(row, "row") if distance is None else first + distance)
    return pinned


def add_by_column(
    k: KernelBuilder,
    sums: Sequence[Sequence[Register]],
    scalars: Sequence[Expr],
    vectors: Iterator[Expr],
    multiply_add: Callable[[Expr, Expr, Expr], Expr] = fma,
) -> None:
    """Add `scalars[row] * vectors[column]` to each `sums[row][column]`.

    Each vector is finished with before the next is loaded, so that few are in registers at once.
    """
    for column, vector in enumerate(vectors):
        for scalar, row in zip(scalars, sums, strict=True):
            k.assign(row[column], multiply_add(scalar, vector, row[column]))


def _across_rows(
    k: KernelBuilder, places: Sequence[Pointer], lanes: int, products: int, convert: Callable[[Expr], Expr]
) -> Iterator[Expr]:
    while places:
        rows = _count_side_by_side(places, lanes, products)
        vector = k.let(convert(places[0].load(rows * products)), "x")
        for row in range(rows):
            yield _word(vector, row, lanes, products)
        places = places[rows:]


def _word(vector: Expr, number: int, lanes: int, products: int) -> Expr:
    if products == 1:
        return lane(vector, number)
    # LLVM picks a lane only if it sees a word as one element.
    word = lane(regrouped(vector, INT32), number)
    return regrouped(with_lanes(word, lanes), vector.dtype)


def _distance(first: Pointer, second: Pointer) -> int | None:
    """Return the elements from one position to the other, if that is known while generating code."""
    return static(second.offset - first.offset) if first.base == second.base else None


def _count_side_by_side(places: Sequence[Pointer], lanes: int, products: int) -> int:
    """Return how many of the first words one instruction can load. They must be side by side, and a power of two."""
    count = 1
    for place in places[1:lanes]:
        if _distance(places[0], place) != count * products:
            break
        count += 1
    return 1 << (count.bit_length() - 1)
