"""Work across the lanes of vectors."""

from collections.abc import Sequence

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, shuffle, with_lanes
from strop.ir.tensor import Reducer, combine

LONGEST_SUM = 512  # a longer sum is taken in parts, or float32 would lose its small terms
SIDE_BY_SIDE = 4  # vectors that go through a long chain of dependent steps as one


def across_lanes(reducer: Reducer, vector: Expr) -> Expr:
    """Every lane becomes the reduction of them all. Their number is a power of two."""
    distance = vector.lanes
    while distance := distance // 2:
        vector = combine(reducer, vector, shuffle(vector, vector, (at ^ distance for at in range(vector.lanes))))
    return vector


def filled(vector: Expr, lanes: int, fill: Expr) -> Expr:
    """A short vector, extended with a scalar."""
    if vector.lanes == lanes:
        return vector
    picks = (at if at < vector.lanes else lanes + at for at in range(lanes))
    return shuffle(with_lanes(vector, lanes), with_lanes(fill, lanes), picks)


def joined(vectors: Sequence[Expr]) -> Expr:
    """One long vector. Their number is a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    first, second = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return shuffle(first, second, range(2 * first.lanes))


def parts(vector: Expr, lanes: int) -> list[Expr]:
    if vector.lanes == lanes:
        return [vector]
    return [shuffle(vector, vector, range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]


def transposed(k: KernelBuilder, rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a square of vectors, by swapping ever smaller blocks across its diagonal."""
    vectors, size, half = [k.let(row) for row in rows], len(rows), len(rows)
    while half := half // 2:
        for upper in (row for row in range(size) if not row & half):
            a, b = vectors[upper], vectors[upper + half]
            vectors[upper] = k.let(shuffle(a, b, (at + (size - half) * bool(at & half) for at in range(size))))
            vectors[upper + half] = k.let(shuffle(a, b, (at + (size if at & half else half) for at in range(size))))
    return vectors
