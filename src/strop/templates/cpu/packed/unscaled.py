"""Products with weights that are floats, which the tiles read where they are.

Those of 16 bits are widened in registers. That takes from the multiplications, so a slab's first tile leaves a copy in
float32 for the others.
"""

from functools import reduce
from itertools import product
from operator import add

from strop.ir.dtypes import FLOAT32
from strop.ir.expr import TRUE, Expr, Index, constant, fma, minimum, with_lanes
from strop.ir.loops import Pointer, ceil_div
from strop.ops.packed import PANEL
from strop.templates.cpu.packed.arithmetic import Fetch, Slab, Totals
from strop.templates.cpu.packed.floats import SUMS_IN_FLIGHT, UNROLL, FloatArithmetic
from strop.templates.cpu.packed.operands import LINE
from strop.templates.cpu.packed.rows import Hook, PreparedRows
from strop.templates.register_tile import Panels, Sums
from strop.templates.scalars import pinned_together


class UnscaledArithmetic(FloatArithmetic):
    def add_packed(self, rows: PreparedRows, totals: Totals, panel: Expr, block: Expr, fetch: Fetch) -> None:
        p = self.p
        k = p.k
        codes = k.pin(p.codes(panel, block), "codes")
        inputs = pinned_together(k, [rows.values(row) + block * p.block_steps for row in totals.rows.indices()])
        zero = with_lanes(constant(0, FLOAT32), p.lanes)
        chains = min(ceil_div(SUMS_IN_FLIGHT, len(inputs) * len(totals.columns)), UNROLL)
        indices = product(range(len(inputs)), totals.columns)
        sums = {index: [k.register(zero, "sum") for _ in range(chains)] for index in indices}
        for turn in k.tiles(p.block_steps, UNROLL, name="step"):
            for first in range(0, turn.size, p.line_steps):
                fetch(codes + (turn.start + first) * (LINE // p.line_steps))
            for number, step in enumerate(turn.indices()):
                vectors = [self._weights_at(codes, step, column) for column in totals.columns]
                for row, start in enumerate(inputs):
                    x = k.let(with_lanes((start + step).load(), p.lanes), "x")
                    for column, vector in zip(totals.columns, vectors):
                        total = sums[row, column][number % chains]
                        k.assign(total, fma(x, vector, total))
        for (row, column), links in sums.items():
            totals.add(row, column, reduce(add, links))

    def reserve(self, blocks: int, width: int) -> None:
        self._depth = blocks * self.p.block_steps
        self._is_narrow = self.p.encoding.bits < FLOAT32.bits
        self._copy = self.p.k.scratch("weights", self._depth * width if self._is_narrow else 0, "private")
        self._has_short_group = self.p.encoding.panels * PANEL % width != 0

    def unpack(self, panel: Expr, block: Expr, slot: Expr, column: Index) -> None:
        """The first tile does that while it multiplies, and so hides the wait for the weights."""

    def add_unpacked(self, rows: PreparedRows, totals: Totals, slab: Slab, column: Expr, each_turn: Hook) -> None:
        p = self.p
        k = p.k
        width = totals.columns.stop
        panels = Panels(self._depth, width, width, p.lanes)
        copy = self._copy + column * self._depth
        shape = (totals.rows.size, width)
        with k.when(slab.is_new if self._is_narrow else TRUE):
            starts = self._panel_starts(slab, column // PANEL, ceil_div(width, PANEL))

            def read(step: Expr, first: int) -> Expr:
                vector = self._weights_at(starts[first // PANEL], step, column % PANEL + first % PANEL)
                if self._is_narrow:
                    k.store(copy + step * width + first, vector)
                return vector

            self._add_slab(Sums(k, shape, copy, panels, None, p.target, read=read), rows, totals, slab, each_turn)
        if self._is_narrow:
            with k.when(~slab.is_new):
                self._add_slab(Sums(k, shape, copy, panels, None, p.target), rows, totals, slab, each_turn)

    def _panel_starts(self, slab: Slab, first: Expr, count: int) -> list[Pointer]:
        """Return where some of a slab's panels start. The last panel of the matrix stands in for any beyond it."""
        p = self.p
        panels = [slab.first_panel + first + number for number in range(count)]
        if self._has_short_group:
            return [p.k.pin(p.codes(minimum(x, p.encoding.panels - 1), slab.blocks.start), "codes") for x in panels]
        return pinned_together(p.k, [p.codes(panel, slab.blocks.start) for panel in panels])

    def _weights_at(self, block: Pointer, step: Expr, column: Index) -> Expr:
        floats = Pointer(block.address, self.p.inputs.codes.start.dtype)
        return self.p.k.let(self.p.widened(floats + step * PANEL + column), "w")
