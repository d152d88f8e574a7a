"""Products of many rows with weights that are floats, in a precision of 16 bits.

Each block of a row or of a column has a scale of its own, since a language model's activations have a few huge values.
The weights are rounded while a slab is unpacked. So the matrix stays as a few rows and a lookup need it.
"""

from math import sqrt

from strop.ir.dtypes import FLOAT32, INT32
from strop.ir.expr import Expr, Index, apply, bitcast, constant, maximum, with_lanes
from strop.ir.loops import Pointer
from strop.ir.sizes import Dim
from strop.ops.packed import PANEL, WORD
from strop.templates.cpu.packed.arithmetic import Slab, Totals
from strop.templates.cpu.packed.floats import UNROLL
from strop.templates.cpu.packed.operands import PackedOperands
from strop.templates.cpu.packed.rows import Hook, PreparedRows
from strop.templates.cpu.packed.tiling import dot_for
from strop.templates.cpu.packed.unscaled import UnscaledArithmetic
from strop.templates.register_tile import Panels, Sums
from strop.templates.rounding import RoundedRows, rounding_of, strided
from strop.templates.rounding.rules import Rounding, Scale, rounded
from strop.templates.vectors import interleaved

_LEAST_PEAK = 2.0**-110  # a block of weights is rounded as if it reached this, so that no division overflows


class RoundedArithmetic(UnscaledArithmetic):
    """A few rows are multiplied in float32, since they only wait for the weights."""

    def __init__(self, p: PackedOperands) -> None:
        super().__init__(p)
        self._dot = dot_for(p.op, p.target)
        self._rounding = rounding_of(self._dot)

    def shared_rows(self, count: Dim) -> PreparedRows:
        return _RowsOfCodes(self.p, count, self._rounding)

    @property
    def turns_a_block(self) -> int:
        return max(self.p.block_steps // (UNROLL * self._dot.products), 1)

    def reserve(self, blocks: int, width: int) -> None:
        k = self.p.k
        self._width = width
        self._depth = blocks * self.p.block_steps
        self._codes = k.scratch("codes", self._depth * width, "private", self._dot.right)
        self._scales = k.scratch("scales", blocks * width, "private")

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        p = self.p
        k = p.k
        products = self._dot.products
        weights = k.pin(p.codes(panel, block), "weights")
        to = k.pin(self._codes + slot * p.block_steps * self._width + column * products, "to")
        for vector in k.loop(PANEL // p.lanes, name="vector"):
            first = vector * p.lanes
            scale = self._scale(weights, first) if self._rounding.is_scaled else None
            if scale:
                k.store(self._scales + slot * self._width + column + first, scale.step)
            for steps in k.tiles(p.block_steps, WORD, name="step"):
                for at in range(0, WORD, products):
                    word = [self._weights_at(weights, steps.start + at + step, first) for step in range(products)]
                    codes = interleaved([rounded(x, scale, self._dot.right) for x in word])
                    k.store(to + (steps.start + at) * self._width + first * products, codes)

    def _scale(self, weights: Pointer, column: Expr) -> Scale:
        """Find the scales of one block of some columns. As integers, their magnitudes' bits put a NaN above all."""
        p = self.p
        k = p.k
        peaks = [k.register(with_lanes(constant(0, INT32), p.lanes), "peak") for _ in range(2)]
        for steps in k.tiles(p.block_steps, WORD, name="step"):
            for number, step in enumerate(steps.indices()):
                size = bitcast(apply("abs", self._weights_at(weights, step, column)), INT32)
                k.assign(peaks[number % 2], maximum(peaks[number % 2], size))
        peak = k.let(maximum(bitcast(maximum(*peaks), FLOAT32), _LEAST_PEAK), "peak")
        largest, longest = self._rounding.column_limits
        limit = min(largest, longest / sqrt(p.block_steps))
        return Scale(k.let(limit / peak, "factor"), peak * (1 / limit))

    def add_unpacked(self, rows: PreparedRows, totals: Totals, slab: Slab, column: Expr, each_turn: Hook) -> None:
        p = self.p
        k = p.k
        assert isinstance(rows, _RowsOfCodes)
        width = totals.columns.stop
        products = self._dot.products
        panels = Panels(self._depth, width, width, p.lanes, dot=self._dot)
        for slot in k.loop(slab.blocks.size, name="block"):
            codes = k.pin(self._codes + slot * p.block_steps * self._width + column * products, "codes")

            def read(step: Expr, first: int) -> Expr:
                return (codes + step * self._width + first * products).load(p.lanes * products)

            sums = Sums(k, (totals.rows.size, width), codes, panels, None, p.target, read=read)
            block = slab.blocks.start + slot
            inputs = [rows.codes(row, block) for row in totals.rows.indices()]
            sums.accumulate(inputs, p.block_steps, 1, 0, UNROLL, lambda _: each_turn())
            if self._rounding.is_scaled:
                row_scales = [rows.scale(row, block) for row in totals.rows.indices()]
                sums.scale(row_scales, self._scales + slot * self._width + column)
            for row in range(totals.rows.size):
                for first, vector in sums.row(row):
                    totals.add(row, first, vector)


class _RowsOfCodes(PreparedRows):
    """Rows in the precision's type. To `RoundedRows`, each of their blocks is a row."""

    def __init__(self, p: PackedOperands, count: Dim, rounding: Rounding) -> None:
        super().__init__(p, count, "shared", keeps_values=False)
        self._slots = p.encoding.blocks | 1  # for each row. An odd number spreads the rows over the cache's sets
        self._rounded = RoundedRows(p.k, rounding, p.lanes, count * self._slots, p.block_steps, "shared")

    def codes(self, row: Index, block: Index) -> Pointer:
        return self._rounded.codes(row * self._slots + block)

    def scale(self, row: Index, block: Index) -> Expr:
        return self._rounded.scale(row * self._slots + block)

    def prepare(self, row: Expr, source: Expr, each_block: Hook = lambda: None) -> None:
        p = self._p
        floats = p.k.scratch("gained", p.encoding.blocks * p.block_steps, "private")
        self._gain(row, source, floats, None, each_block)
        self._rounded.round(row * self._slots, p.encoding.blocks, lambda block: strided(floats + block * p.block_steps))
