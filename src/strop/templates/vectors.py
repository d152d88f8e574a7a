"""Move values between the lanes of vectors, and between vectors."""

from collections.abc import Sequence

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, lane, shuffle, with_lanes
from strop.ir.tensor import Reducer, combine

LONGEST_SUM = 512  # a longer sum is taken in parts, or float32 would lose its small terms
SIDE_BY_SIDE = 4  # vectors that go together through a long chain of operations, so that each hides the others' waits


def across_lanes(reducer: Reducer, vector: Expr) -> Expr:
    """Reduce all lanes, and return the result in each. The number of lanes must be a power of two."""
    distance = vector.lanes // 2
    while distance:
        partners = shuffle(vector, vector, (at ^ distance for at in range(vector.lanes)))
        vector = combine(reducer, vector, partners)
        distance //= 2
    return vector


def filled(vector: Expr, lanes: int, fill: Expr) -> Expr:
    """Extend a short vector to `lanes`, with the scalar `fill` in the new ones."""
    if vector.lanes == lanes:
        return vector
    picks = (at if at < vector.lanes else lanes + at for at in range(lanes))
    return shuffle(with_lanes(vector, lanes), with_lanes(fill, lanes), picks)


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is not less than `count`."""
    return 1 << (count - 1).bit_length()


def joined(vectors: Sequence[Expr]) -> Expr:
    """Put vectors of one length end to end. Their number must be a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    middle = len(vectors) // 2
    first = joined(vectors[:middle])
    second = joined(vectors[middle:])
    return shuffle(first, second, range(2 * first.lanes))


def parts(vector: Expr, lanes: int) -> list[Expr]:
    """Cut a long vector into vectors of `lanes`. This is the reverse of `joined`."""
    if vector.lanes == lanes:
        return [vector]
    if lanes == 1:
        return [lane(vector, at) for at in range(vector.lanes)]
    return [shuffle(vector, vector, range(start, start + lanes)) for start in range(0, vector.lanes, lanes)]


def interleaved(vectors: Sequence[Expr]) -> Expr:
    """Take one lane from each vector in turn: `[a0, a1]` and `[b0, b1]` give `[a0, b0, a1, b1]`."""
    if len(vectors) == 1:
        return vectors[0]
    lanes = vectors[0].lanes
    filling = [vectors[-1]] * (next_power_of_two(len(vectors)) - len(vectors))
    whole = joined([*vectors, *filling])
    return shuffle(whole, whole, (number * lanes + at for at in range(lanes) for number in range(len(vectors))))


def transposed(k: KernelBuilder, rows: Sequence[Expr]) -> list[Expr]:
    """Return the columns of a square matrix whose rows are vectors. Its size must be a power of two.

    The two quarters off the diagonal change places. Then the same is done inside each quarter, and so on.
    """
    size = len(rows)
    vectors = [k.let(row) for row in rows]
    if vectors[0].dtype.bits == 8:
        return _transposed_bytes(k, vectors)
    half = size // 2
    while half:
        # In a shuffle of two rows, the lanes of the lower row are numbered from `size`.
        upper_picks = [size + at - half if at & half else at for at in range(size)]
        lower_picks = [size + at if at & half else at + half for at in range(size)]
        for number in range(size):
            if not number & half:
                upper = vectors[number]
                lower = vectors[number + half]
                vectors[number] = k.let(shuffle(upper, lower, upper_picks))
                vectors[number + half] = k.let(shuffle(upper, lower, lower_picks))
        half //= 2
    return vectors


def _transposed_bytes(k: KernelBuilder, rows: list[Expr]) -> list[Expr]:
    """Interleave each row with the one half the matrix away, again and again. On bytes, that is one instruction."""
    size = len(rows)
    half = size // 2
    halves = [[side + at for at in range(first, first + half) for side in (0, size)] for first in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(rows[:half], rows[half:])
        rows = [k.let(shuffle(upper, lower, picks)) for upper, lower in pairs for picks in halves]
    return rows


def sums_of_each(k: KernelBuilder, vectors: Sequence[Expr]) -> Expr:
    """Return a vector with the sum of each vector's lanes. There must be as many vectors as lanes, a power of two."""
    return reduced_each(k, "sum", vectors)


def reduced_each(k: KernelBuilder, reducer: Reducer, vectors: Sequence[Expr]) -> Expr:
    """Like `sums_of_each`, for any reducer.

    Each round folds two vectors into one, whose lanes hold half as many partial results of twice as many vectors.
    """
    size = len(vectors)
    folded = [k.let(vector) for vector in vectors]
    while len(folded) > 1:
        half = len(folded) // 2
        own_picks = [size + at if at & half else at for at in range(size)]
        partner_picks = [size + at - half if at & half else at + half for at in range(size)]
        pairs = zip(folded[:half], folded[half:])
        folded = [k.let(combine(reducer, shuffle(a, b, own_picks), shuffle(a, b, partner_picks))) for a, b in pairs]
    return folded[0]
