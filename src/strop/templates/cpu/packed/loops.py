"""The loops of a packed product: one stage for a few rows, and two for more."""

from collections.abc import Iterator
from itertools import pairwise

from strop.ir.builder import Piece, Span
from strop.ir.expr import TRUE, Expr, constant, minimum, where
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.ir.sizes import greatest, is_open
from strop.ops.packed import PANEL
from strop.templates.cpu.held import Held
from strop.templates.cpu.packed.arithmetic import Arithmetic, HeldTotals, Slab, Totals
from strop.templates.cpu.packed.operands import LINE, PackedOperands, Prefetcher
from strop.templates.cpu.packed.rows import PreparedRows
from strop.templates.cpu.packed.tiling import (
    Tiling,
    few_heights,
    few_rows_width,
    holds_totals,
    last_height,
    reads_rows_in_place,
)


def _output_columns(p: PackedOperands, width: int, group: Expr) -> Iterator[Span]:
    """Yield the output's columns for group number `group` of the weights' columns."""
    return p.k.tile(p.op.columns, width // 2 if p.op.gate else width, group)


class FewRows:
    """Streams through the weights once, in the order in which they lie, and unpacks them in registers.

    Each thread prepares the rows for itself, while its first weights are on their way. So there is no barrier.
    """

    def __init__(self, p: PackedOperands, arithmetic: Arithmetic, lines_ahead: int, by_tile: bool) -> None:
        self._p = p
        self._width = few_rows_width(p.op, by_tile)
        self._arithmetic = arithmetic
        self._lines_ahead = lines_ahead
        self._blocks_ahead = ceil_div(lines_ahead, p.encoding.lines)
        self._heights = few_heights(p.op, p.target) if is_open(p.rows) else [p.rows]
        self._rows = PreparedRows(p, self._heights[-1], "private", arithmetic.sum_factor)
        self._totals = p.k.scratch("totals", self._heights[-1] * self._width, "private")

    def emit(self) -> None:
        p = self._p
        k = p.k
        panels = self._width // PANEL
        count = constant(p.rows)
        for (group,) in k.parallel(ceil_div(p.encoding.panels, panels)):
            first = group * panels
            with k.when(k.is_first_item()):
                self._start(first)
            for lower, height in pairwise([0, *self._heights]):
                with k.when((count > lower) & (count <= height)):
                    for panel in k.loop(minimum(first + panels, p.encoding.panels), first, "panel"):
                        self._multiply(height, panel, self._totals + (panel - first) * PANEL)
            for columns in _output_columns(p, self._width, group):
                for row in k.loop(count, name="row"):
                    p.finish(row, self._totals + row * self._width, self._rows.factor(row), columns)

    def _start(self, panel: Expr) -> None:
        """Prepare the rows, and meanwhile ask for the first weights. Copies of the last row fill the tile."""
        p = self._p
        k = p.k
        for place in p.by_block(panel, 0):
            Prefetcher(k, place, ceil_div(place.dtype.nbytes(self._blocks_ahead * PANEL), LINE)).turn()
        prefetcher = Prefetcher(k, p.codes(panel, 0), ceil_div(self._lines_ahead, self._rows.turns))
        count = constant(p.rows)
        tile_rows = count
        for lower, height in pairwise(self._heights):
            tile_rows = where(count > lower, height, tile_rows)
        for row in k.loop(tile_rows, name="row"):
            self._rows.prepare(row, minimum(row, count - 1), prefetcher.turn)

    def _multiply(self, height: int, panel: Expr, to: Pointer) -> None:
        p = self._p
        k = p.k

        def fetch(line: Pointer) -> None:
            k.prefetch(line + self._lines_ahead * LINE, soon=True)

        totals = HeldTotals(p, Span(constant(0), height), PANEL, to, self._width)
        with totals.summing(is_first=TRUE):
            for block in k.loop(p.encoding.blocks, name="block"):
                for place in p.by_block(panel, block + self._blocks_ahead):
                    k.prefetch(place, soon=True)
                self._arithmetic.add_packed(self._rows, totals, panel, block, fetch)


class ManyRows:
    """Prepares all the rows in one stage. In the next, a block of rows shares each slab of weights that is unpacked.

    The last tile is filled with copies of the last row, whose results are dropped.
    """

    def __init__(self, p: PackedOperands, arithmetic: Arithmetic, tiling: Tiling) -> None:
        self._p = p
        self._arithmetic = arithmetic
        self._tiling = tiling
        self._padded_rows = round_up(p.rows, tiling.tile.rows)
        self._is_in_place = reads_rows_in_place(p.variant)
        self._rows = arithmetic.shared_rows(self._padded_rows)
        # Between slabs, all the tiles of a block keep their totals. With one slab, they use the same memory in turn.
        tile_size = tiling.tile.rows * tiling.width
        self._tile_stride = tile_size if tiling.slabs > 1 and not tiling.by_tile else 0
        other_tiles = ceil_div(tiling.blocks.most_rows, tiling.tile.rows) - 1
        self._totals = p.k.scratch("totals", tile_size + other_tiles * self._tile_stride, "private")
        arithmetic.reserve(tiling.slab_blocks, tiling.width)
        self._held = Held(p.k) if tiling.by_tile else None

    def emit(self) -> None:
        p = self._p
        k = p.k
        tiling = self._tiling
        blocks = tiling.blocks
        if not self._is_in_place:
            for (row,) in k.parallel(self._padded_rows):
                self._rows.prepare(row, minimum(row, p.rows - 1))

        # The tiles of a block share the work of fetching the next group's weights.
        strips = tiling.width // tiling.strip_width
        sharing = greatest(blocks.tiles // blocks.count, 1) * strips
        lines = tiling.panels * p.encoding.lines
        # With no bound, the loops around a prefetch would count as long, and ask in each turn whether to stop.
        lines_a_block = minimum(constant(ceil_div(lines, sharing)), lines)
        turns = self._arithmetic.turns_a_block
        for _, row_block, group, only in blocks.work_items(k, (), tiling.groups, tiling.by_tile):
            first, end = blocks.tile_range(k, row_block)
            ahead = p.codes((group + 1) * tiling.panels, 0)
            if only is not None:
                ahead += (only - first) * lines_a_block * (strips * p.encoding.blocks * LINE)
                first, end = only, only + 1
            prefetcher = Prefetcher(k, ahead, lines_a_block, turns)
            for number in k.loop(tiling.slabs, name="slab"):
                start = number * tiling.slab_blocks
                slab = Piece(start, k.let(minimum(p.encoding.blocks - start, tiling.slab_blocks), "blocks"))
                is_new = self._held.changes_to(group * tiling.slabs + number) if self._held else TRUE
                with k.when(is_new):
                    self._unpack(group, slab)
                for tile in k.loop(end, first, "tile"):
                    first_row = tile * tiling.tile.rows
                    rows = Piece(first_row, k.let(minimum(p.rows - first_row, tiling.tile.rows), "rows"))
                    totals = self._totals + (tile - first) * self._tile_stride
                    weights = Slab(slab, group * tiling.panels, is_new & (tile <= first))
                    self._multiply(rows, weights, totals, prefetcher)
                    with k.when(number >= tiling.slabs - 1):
                        self._finish(rows, group, totals)

    def _unpack(self, group: Expr, slab: Piece) -> None:
        """The last panel of the matrix stands in for any beyond it."""
        p = self._p
        k = p.k
        panels = self._tiling.panels
        for number in k.loop(panels, name="panel"):
            panel = k.let(minimum(group * panels + number, p.encoding.panels - 1), "panel")
            for slot in k.loop(slab.size, name="block"):
                for place in p.by_block(panel + panels, slab.start + slot):
                    k.prefetch(place)
                self._arithmetic.unpack(panel, slab.start + slot, slot, number * PANEL)

    def _multiply(self, rows: Piece, slab: Slab, to: Pointer, prefetcher: Prefetcher) -> None:
        p = self._p
        k = p.k
        tiling = self._tiling
        count = constant(rows.size)
        for lower, height in pairwise(sorted({0, last_height(p.rows, tiling.tile.rows), tiling.tile.rows})):
            kind = HeldTotals if holds_totals(p.op, p.target, height, tiling.tile.vectors) else Totals
            with k.when((count > lower) & (count <= height)):
                for strip in k.tiles(tiling.width, tiling.strip_width, name="strip"):
                    totals = kind(p, Span(rows.start, height), strip.size, to + strip.start, tiling.width)
                    with totals.summing(is_first=slab.blocks.start < 1):
                        self._arithmetic.add_unpacked(self._rows, totals, slab, strip.start, prefetcher.turn)

    def _finish(self, rows: Piece, group: Expr, totals: Pointer) -> None:
        p = self._p
        width = self._tiling.width
        for columns in _output_columns(p, width, group):
            for number in p.k.loop(rows.size, name="row"):
                row = rows.start + number
                p.finish(row, totals + number * width, self._rows.factor(row), columns)
