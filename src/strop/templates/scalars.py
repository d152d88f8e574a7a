"""Load a register tile's scalar inputs several to a vector, for multiply-adds that pick a lane."""

from collections.abc import Iterator, Sequence

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, fma, lane, static
from strop.ir.loops import Pointer, Register


def scalars_by_lane(k: KernelBuilder, places: Sequence[Sequence[Pointer]], lanes: int) -> Iterator[list[Expr]]:
    """For each step, the value at `places[step][row]` for each row, loaded only when that step is asked for.

    A vector holds consecutive steps of one row, or else consecutive rows of one step. So they take at most a
    register a row, and nothing is read but `places`.
    """
    while places:
        steps = min(_neighbours(row, lanes) for row in zip(*places))
        if steps > 1:
            held = [k.let(place.load(steps), "x") for place in places[0]]
            yield from ([lane(vector, step) for vector in held] for step in range(steps))
        else:
            yield list(_across_rows(k, places[0], lanes))
        places = places[steps:]


def pinned_together(k: KernelBuilder, rows: Sequence[Pointer]) -> list[Pointer]:
    """Like pinning each row, but it still shows which lie beside the first."""
    first, gaps = k.pin(rows[0], "row"), (_gap(rows[0], row) for row in rows)
    return [k.pin(row, "row") if gap is None else first + gap for row, gap in zip(rows, gaps)]


def add_by_column(
    k: KernelBuilder, sums: Sequence[Sequence[Register]], scalars: Sequence[Expr], vectors: Iterator[Expr]
) -> None:
    """One step of a tile. Each vector is done with before the next is taken, so that few are in registers."""
    for column, vector in enumerate(vectors):
        for scalar, row in zip(scalars, sums, strict=True):
            k.assign(row[column], fma(scalar, vector, row[column]))


def _across_rows(k: KernelBuilder, places: Sequence[Pointer], lanes: int) -> Iterator[Expr]:
    while places:
        rows = _neighbours(places, lanes)
        vector = k.let(places[0].load(rows), "x")
        yield from (lane(vector, row) for row in range(rows))
        places = places[rows:]


def _gap(first: Pointer, second: Pointer) -> int | None:
    return static(second.offset - first.offset) if first.base == second.base else None


def _neighbours(places: Sequence[Pointer], lanes: int) -> int:
    """How many of the first places one instruction can load: a power of two that lie side by side."""
    first, count = places[0], 0
    for place in places[:lanes]:
        if _gap(first, place) != count:
            break
        count += 1
    return 1 << count.bit_length() - 1
