"""Rows of activations, made ready for a product with packed weights.

Each row is multiplied by the norm's gains, and each of its blocks is filled with zeros to whole lines. The norm's
division is left for the product's results. If the operator rounds, each block then becomes bytes with one step.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from operator import add
from typing import TypeAlias

from strop.ir.builder import Span
from strop.ir.dtypes import FLOAT32, INT8, INT32, DType
from strop.ir.expr import Expr, Index, apply, bitcast, cast, constant, fma, lane, maximum, minimum, with_lanes
from strop.ir.loops import ALIGNMENT, Pointer, Register, ScratchScope, only_active, round_up
from strop.ir.narrow_numbers import bounded, round_to
from strop.ir.sizes import Dim
from strop.ir.tensor import Reducer
from strop.ops.packed import LEAST_PEAK
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.vectors import SIDE_BY_SIDE, across_lanes, parts, reduced_each

Hook: TypeAlias = Callable[[], None]  # it adds statements, such as prefetches, to a loop


class PreparedRows:
    """Scratch for `count` rows. Each has its values and, by block, its steps and its offsets."""

    def __init__(
        self,
        p: PackedOperands,
        count: Dim,
        scope: ScratchScope,
        sum_factor: int | None = None,
        keeps_values: bool = True,
    ) -> None:
        """A block's offset is the sum of its bytes: times `sum_factor` in int32 or, with none, as a float."""
        self._p = p
        self._sum_factor = sum_factor
        encoding = p.encoding
        self.turns = encoding.blocks * (2 if p.op.rounds else 1)  # calls of `each_block` for one row
        self._blocks = round_up(encoding.blocks, p.lanes)
        dtype = INT8 if p.op.rounds else FLOAT32

        # Rows that are an odd number of cache lines apart do not meet in a few of the cache's sets.
        values_bytes = round_up(dtype.nbytes(encoding.blocks * p.block_steps), ALIGNMENT) if keeps_values else 0
        by_block_bytes = FLOAT32.nbytes(self._blocks) if p.op.rounds else 0
        self._steps_at = values_bytes
        self._offsets_at = self._steps_at + by_block_bytes
        self._factor_at = self._offsets_at + by_block_bytes
        self._row_bytes = round_up(self._factor_at + FLOAT32.bytes, 2 * ALIGNMENT) + ALIGNMENT
        self._dtype = dtype
        self._start = p.k.scratch("rows", count * self._row_bytes, scope, INT8)

    def values(self, row: Index) -> Pointer:
        return self._part(row, 0, self._dtype)

    def steps(self, row: Index) -> Pointer:
        return self._part(row, self._steps_at, FLOAT32)

    def offset(self, row: Index, block: Index) -> Expr:
        return (self._offsets(row) + block).load()

    def _offsets(self, row: Index) -> Pointer:
        return self._part(row, self._offsets_at, FLOAT32 if self._sum_factor is None else INT32)

    def factor(self, row: Index) -> Expr | None:
        """Return what the norm multiplies the row's results by."""
        return None if self._p.op.epsilon is None else self._part(row, self._factor_at, FLOAT32).load()

    def _part(self, row: Index, first_byte: int, dtype: DType) -> Pointer:
        return Pointer(self._start.base, dtype) + (row * (self._row_bytes // dtype.bytes) + first_byte // dtype.bytes)

    def prepare(self, row: Expr, source: Expr, each_block: Hook = lambda: None) -> None:
        """Fill one row from row `source` of the activations. `each_block` is called in each pass over the blocks."""
        p = self._p
        k = p.k
        if not p.op.rounds:
            self._gain(row, source, self.values(row), None, each_block)
            return
        floats = k.scratch("gained", p.encoding.blocks * p.block_steps, "private")
        partial = k.scratch("partial", self._blocks * p.lanes, "private", INT32)
        factors = k.scratch("factors", self._blocks, "private")
        self._gain(row, source, floats, partial, each_block)
        for first, bits in self._reduced("max", partial):
            peaks = k.let(maximum(bitcast(bits, FLOAT32), LEAST_PEAK), "peak")
            k.store(self.steps(row) + first, peaks / INT8.max)
            k.store(factors + first, INT8.max / peaks)
        self._round(floats, factors, self.values(row), partial, each_block)
        for first, sums in self._reduced("sum", partial):
            offsets = cast(sums, FLOAT32) if self._sum_factor is None else sums * self._sum_factor
            k.store(self._offsets(row) + first, offsets)

    def _gain(self, row: Expr, source: Expr, to: Pointer, peaks: Pointer | None, each_block: Hook) -> None:
        """Store the values as floats. `peaks` gets a vector for each block, with the bits of its largest magnitudes.

        Compared as integers, those bits are in the order of the floats, and a NaN is the greatest.
        """
        p = self._p
        k = p.k
        encoding = p.encoding
        x = k.pin(p.row(source), "x")
        x_stride = p.inputs.x.strides[-1]
        gains = p.inputs.gains
        to = k.pin(to, "to")
        squares = [self._zeros(FLOAT32) for _ in range(SIDE_BY_SIDE if gains else 0)]
        for block in k.tiles(encoding.depth, encoding.block, name="block"):
            each_block()
            number = block.start // encoding.block
            peak = self._zeros(INT32)
            for span in self._vectors(p.block_steps - block.size):
                filling = with_lanes(constant(0, FLOAT32), span.size)
                k.store(to + number * p.block_steps + block.size + span.start, filling)
            for turn, span in enumerate(self._vectors(block.size)):
                at = block.start + span.start
                values = k.let((x + at * x_stride).load(span.size, x_stride), "x")
                if gains:
                    whole = with_lanes(values, p.lanes) if span.size > 1 else _in_first_lane(values, p.lanes)
                    total = squares[turn % SIDE_BY_SIDE]
                    k.assign(total, fma(whole, whole, total))
                    values = k.let(values * gains.load([at], 0, span.size), "x")
                k.store(to + number * p.block_steps + span.start, values)
                if peaks is not None:
                    k.assign(peak, maximum(peak, with_lanes(bitcast(apply("abs", values), INT32), p.lanes)))
            if peaks is not None:
                k.store(peaks + number * p.lanes, peak)
        if p.op.epsilon is not None:
            mean = lane(across_lanes("sum", k.let(reduce(add, squares))), 0) / encoding.depth
            k.store(self._part(row, self._factor_at, FLOAT32), 1 / apply("sqrt", mean + p.op.epsilon))

    def _round(self, floats: Pointer, factors: Pointer, to: Pointer, sums: Pointer, each_block: Hook) -> None:
        """Store the values as bytes. `sums` gets a vector for each block, whose lanes add up to the block's bytes."""
        p = self._p
        k = p.k
        to = k.pin(to, "to")
        for block in k.loop(p.encoding.blocks, name="block"):
            each_block()
            factor = k.let((factors + block).load(), "factor")
            total = self._zeros(INT32)
            for span in k.tiles(p.block_steps, SIDE_BY_SIDE * p.lanes, name="value"):
                at = block * p.block_steps + span.start
                # A block that is not finite has a step that is not either, so its bytes do not matter.
                rounded = k.let(round_to(bounded((floats + at).load(span.size) * factor), constant(0, INT8)), "bytes")
                k.store(to + at, rounded)
                for part in parts(with_lanes(rounded, round_up(span.size, p.lanes)), p.lanes):
                    k.assign(total, total + cast(part, INT32))
            k.store(sums + block * p.lanes, total)

    def _reduced(self, reducer: Reducer, partial: Pointer) -> Iterator[tuple[Expr, Expr]]:
        """Reduce each block's vector. Yield vectors with a lane for each block, and the number of the first block.

        Lanes beyond the last block hold anything, and are never used.
        """
        k = self._p.k
        lanes = self._p.lanes
        for group in k.loop(self._blocks // lanes, name="blocks"):
            first = group * lanes
            vectors = [(partial + (first + block) * lanes).load(lanes) for block in range(lanes)]
            yield first, reduced_each(k, reducer, vectors)

    def _vectors(self, count: int) -> Iterator[Span]:
        """Loop over some values, a few vectors in each turn."""
        lanes = self._p.lanes
        for turn in self._p.k.tiles(count, SIDE_BY_SIDE * lanes, name="value"):
            for first in range(0, turn.size, lanes):
                yield Span(turn.start + first, min(lanes, turn.size - first))

    def _zeros(self, dtype: DType) -> Register:
        return self._p.k.register(with_lanes(constant(0, dtype), self._p.lanes))


class RowsInPlace(PreparedRows):
    """Rows that the tiles can read where they are. The last row stands in for any beyond it."""

    def __init__(self, p: PackedOperands) -> None:
        super().__init__(p, 0, "shared")

    def values(self, row: Index) -> Pointer:
        p = self._p
        return p.inputs.x.start + minimum(constant(row), p.rows - 1) * p.encoding.depth


def _in_first_lane(value: Expr, lanes: int) -> Expr:
    return only_active(with_lanes(value, lanes), 1, 0)
