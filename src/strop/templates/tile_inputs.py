"""A register tile's inputs, for dot instructions that cannot take one word of one row as it lies in memory.

`pmaddwd` needs bytes widened, `sdot` needs them signed, and `usmmla` takes two rows at once. Each input is converted
once for a tile, and then serves all of its columns.
"""

from collections.abc import Iterator, Sequence

from strop.ir.builder import KernelBuilder, Piece
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, apply, bitcast, block_dot, bounds, cast, shuffle, static
from strop.ir.loops import Pointer, Register, ceil_div, round_up
from strop.ir.sizes import Dim
from strop.targets.dots import Dot
from strop.templates.vectors import joined

_PIECE_STEPS = 128


def converted(inputs: Expr, dtype: DType) -> Expr:
    """Return unsigned inputs in a signed type. If that is no wider, each is less by `offset_of` the two types."""
    offset = offset_of(inputs.dtype, dtype)
    return bitcast(apply("xor", inputs, offset), dtype) if offset else cast(inputs, dtype)


def offset_of(stored: DType, dtype: DType) -> int:
    """Return what `converted` takes from each input: 128 from uint8 to int8, and otherwise nothing."""
    return int(stored.max - dtype.max) if dtype.max < stored.max else 0


def widened_pieces(
    k: KernelBuilder, rows: Sequence[Pointer], steps: Index, stride: Dim, dot: Dot, lanes: int
) -> Iterator[tuple[Piece, list[Pointer]]]:
    """Cut the steps into pieces. For each, copy the rows' inputs to scratch as `dot.inputs_as`, and yield the copies.

    A load from there broadcasts a word with no arithmetic, which the multiplications need all for themselves.
    """
    assert dot.inputs_as
    vector_steps = lanes * dot.products
    size = _piece_size(steps, vector_steps)
    scratch = k.scratch("widened", len(rows) * size, "private", dot.inputs_as)
    rows = [k.pin(row, "row") for row in rows]
    for piece in k.pieces(steps, size):
        for span in k.tiles(piece.size, vector_steps, name="widen"):
            for number, row in enumerate(rows):
                inputs = (row + (piece.start + span.start) * stride).load(span.size, stride if span.size > 1 else 1)
                k.store(scratch + number * size + span.start, converted(inputs, dot.inputs_as))
        # If LLVM saw that these are the addresses of the stores, it would shuffle the stored vectors instead.
        copies = Pointer(k.let(scratch.address, "copies"), scratch.dtype)
        yield piece, [copies + number * size for number in range(len(rows))]


def _piece_size(steps: Index, vector_steps: int) -> int:
    """Return the steps of a piece. Where they can, all pieces have one size, and so share their code."""
    _, most_steps = bounds(steps)
    if most_steps <= 2 * _PIECE_STEPS:
        return round_up(max(most_steps, 1), vector_steps)
    known = static(steps)
    if known is None:
        return _PIECE_STEPS
    sizes = range(_PIECE_STEPS // 2, 2 * _PIECE_STEPS + 1, vector_steps)
    dividing = [size for size in sizes if known % size == 0]
    even = round_up(ceil_div(known, ceil_div(known, _PIECE_STEPS)), vector_steps)
    return min(dividing, key=lambda size: abs(size - _PIECE_STEPS), default=even)


class PairedRows:
    """A tile's sums, for an instruction that multiplies two rows by two columns.

    A vector of columns `abcd` in one row and `efgh` in the next are held as the blocks `abef` and `cdgh`. A last row
    that has no partner is paired with itself.
    """

    def __init__(self, k: KernelBuilder, sums: Sequence[Sequence[Register]]) -> None:
        self._k = k
        self._sums = sums
        self._pairs = [(row, min(row + 1, len(sums) - 1)) for row in range(0, len(sums), 2)]
        self._blocks = [
            [k.register(block) for vectors in zip(sums[upper], sums[lower]) for block in _exchanged(*vectors)]
            for upper, lower in self._pairs
        ]

    def add(self, words: Sequence[Expr], weights: Iterator[Expr]) -> None:
        """Add the products of one word of each row with the weights, which come one vector of columns at a time."""
        k = self._k
        inputs = [k.let(joined([words[upper], words[lower]]), "x") for upper, lower in self._pairs]
        halves = (half for vector in weights for half in _halves(vector))
        for column, half in enumerate(halves):
            for pair, blocks in zip(inputs, self._blocks):
                k.assign(blocks[column], block_dot(pair, half, blocks[column]))

    def finish(self) -> None:
        """Put the sums back into their rows."""
        for (upper, lower), blocks in zip(self._pairs, self._blocks):
            for vector, both in enumerate(zip(blocks[::2], blocks[1::2])):
                for row, sums in dict(zip((upper, lower), _exchanged(*both))).items():
                    self._k.assign(self._sums[row][vector], sums)


def _halves(vector: Expr) -> list[Expr]:
    middle = vector.lanes // 2
    return [shuffle(vector, vector, range(start, start + middle)) for start in (0, middle)]


def _exchanged(first: Expr, second: Expr) -> list[Expr]:
    """Return the first halves of two vectors side by side, and their second halves. Done twice, this undoes itself."""
    return [joined(halves) for halves in zip(_halves(first), _halves(second))]
