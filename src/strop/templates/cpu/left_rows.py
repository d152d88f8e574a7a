"""Where the tiles of a matrix product `a @ b` find the rows of `a`: in place, or rounded to a narrow precision."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from strop.ir.builder import KernelBuilder, Piece, Span
from strop.ir.expr import Expr, Index, minimum, ravel, unravel
from strop.ir.loops import Pointer, ceil_div
from strop.ir.sizes import Dim, is_open
from strop.templates.cpu.held import Held
from strop.templates.cpu.next_rows import Share
from strop.templates.cpu.slabs import Slabs
from strop.templates.operands import Operands
from strop.templates.product import batched_product, row_start
from strop.templates.register_tile import Blocks, Sums
from strop.templates.rounding import RoundedRows, Rounding, RowReader, strided

SHARED_GROUP = 16  # rows that one work item rounds for all threads


@dataclass(frozen=True)
class TileOfRows:
    """The rows and steps that one tile multiplies."""

    batch: Sequence[Expr]
    block: Expr
    rows: Span
    slab: Piece


class LeftRows:
    """Rows that are read in place."""

    def __init__(self, io: Operands) -> None:
        self.io = io
        self.product = batched_product(io.variant.task)
        self.step_stride: Dim = io.inputs[0].strides[-1]  # between the inputs that `starts` points to

    def prepare(self, batch: Sequence[Expr], block: Expr) -> None:
        """Make the rows of a block ready for one work item."""

    def starts(self, tile: TileOfRows) -> list[Pointer]:
        """Return where the inputs of each row start."""
        return [self._in_place(tile.batch, row, tile.slab) for row in tile.rows.indices()]

    def share_of_next(self, tile: TileOfRows, panel: Expr, panels: Dim) -> Share | None:
        """Return which rows of `a` a tile should prefetch, if any, while it multiplies one of so many panels."""
        return Share(tile.rows.size)

    def centre(self, sums: Sums, tile: TileOfRows) -> None:
        """Start the sums so that they leave out any zero point."""
        zero = self.io.zero_point
        if zero is not None:
            sums.centre(zero)

    def scale_back(self, sums: Sums, tile: TileOfRows, column_scales: Pointer | None) -> None:
        """Turn the sums of one slab into the type of the result."""

    def _in_place(self, batch: Sequence[Expr], row: Expr, slab: Piece) -> Pointer:
        a = self.io.inputs[0]
        return row_start(a, (*batch, *unravel(row, self.product.row_shape))) + slab.start * a.strides[-1]


class _Rounded(LeftRows, ABC):
    """Rows that are rounded into scratch. A row has a slot there for each slab."""

    def __init__(self, k: KernelBuilder, io: Operands, slabs: Slabs, rounded: RoundedRows) -> None:
        super().__init__(io)
        self.step_stride = 1
        self.k = k
        self.slabs = slabs
        self.rounded = rounded

    @abstractmethod
    def _slot(self, batch: Sequence[Expr], block: Expr, row: Expr, slab: Piece) -> Expr: ...

    def starts(self, tile: TileOfRows) -> list[Pointer]:
        return [self.rounded.codes(slot) for slot in self._slots(tile)]

    def centre(self, sums: Sums, tile: TileOfRows) -> None:
        self.rounded.centre(sums, self._slots(tile))

    def scale_back(self, sums: Sums, tile: TileOfRows, column_scales: Pointer | None) -> None:
        assert column_scales is not None
        self.rounded.scale_back(sums, self._slots(tile), column_scales)

    def _slots(self, tile: TileOfRows) -> list[Expr]:
        return [self._slot(tile.batch, tile.block, row, tile.slab) for row in tile.rows.indices()]

    def _round(self, batch: Sequence[Expr], block: Expr, first: Expr, count: Index) -> None:
        for slab in self.slabs.each(self.k):

            def source(number: Expr) -> RowReader:
                start = self.k.pin(self._in_place(batch, first + number, slab), "row")
                return strided(start, self.io.inputs[0].strides[-1])

            self.rounded.round(self._slot(batch, block, first, slab), count, source, slab.size)


class PrivateRows(_Rounded):
    """Each thread rounds a block when it comes to it, and keeps it for as long as its work items are in that block."""

    def __init__(self, k: KernelBuilder, io: Operands, rounding: Rounding, blocks: Blocks, slabs: Slabs) -> None:
        count = slabs.count * blocks.most_rows
        super().__init__(k, io, slabs, RoundedRows(k, rounding, io.target.lanes, count, slabs.panels.depth))
        self._blocks = blocks
        self._held = Held(k)

    def prepare(self, batch: Sequence[Expr], block: Expr) -> None:
        k = self.k
        wanted = ravel((*batch, block), (*self.product.batch_shape, self._blocks.count))
        with self._held.unless_it_is(wanted):
            first, end = (k.let(row) for row in self._blocks.rows(block))
            self._round(batch, block, first, end - first)

    def share_of_next(self, tile: TileOfRows, panel: Expr, panels: Dim) -> Share | None:
        """All the tiles and panels of a block share the next block."""
        if self._blocks.count == 1 or is_open(panels):
            return None
        first, end = self._blocks.rows(tile.block)
        return Share(end - first, panel, panels)

    def _slot(self, batch: Sequence[Expr], block: Expr, row: Expr, slab: Piece) -> Expr:
        first, _ = self._blocks.rows(block)
        return self.slabs.number(slab) * self._blocks.most_rows + row - first


class SharedRows(_Rounded):
    """A stage of its own rounds all rows once, for all threads. That pays where many threads share a block."""

    def __init__(self, k: KernelBuilder, io: Operands, rounding: Rounding, slabs: Slabs) -> None:
        product = batched_product(io.variant.task)
        count = prod(product.batch_shape) * slabs.count * product.rows
        super().__init__(k, io, slabs, RoundedRows(k, rounding, io.target.lanes, count, slabs.panels.depth, "shared"))
        for *batch, group in k.parallel(*product.batch_shape, ceil_div(product.rows, SHARED_GROUP)):
            first = group * SHARED_GROUP
            self._round(batch, group, first, minimum(product.rows - first, SHARED_GROUP))

    def share_of_next(self, tile: TileOfRows, panel: Expr, panels: Dim) -> Share | None:
        return None

    def _slot(self, batch: Sequence[Expr], block: Expr, row: Expr, slab: Piece) -> Expr:
        matrix = ravel(batch, self.product.batch_shape)
        return (matrix * self.slabs.count + self.slabs.number(slab)) * self.product.rows + row
