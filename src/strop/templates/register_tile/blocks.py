"""Cut the rows of a product into blocks, and those into register tiles."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, constant, equal, maximum, minimum
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import Dim, greatest, is_open, least
from strop.templates.register_tile.choice import ENOUGH_ROWS
from strop.templates.register_tile.prefetches import PrefetchSlot

_LEAST_BLOCK = 16  # rows. With fewer, a thread would mostly wait for weights


class WorkItem(NamedTuple):
    """The part of a product that one work item computes."""

    batch: Sequence[Expr]
    block: Expr
    panel: Expr
    tile: Expr | None = None  # counted from the first row; None for all the tiles of the block


class Blocks:
    """Cuts `extent` rows into tiles of `tile` rows, and shares the tiles evenly among blocks of about `size` rows.

    If there are rows enough, the number of blocks is a multiple of `parts`. Threads then have the same rows in each
    product, at any size, and those of different blocks read the same weights at the same time.
    """

    def __init__(self, extent: Dim, tile: int, size: int, parts: int = 1) -> None:
        self.extent = extent
        self.tile = tile
        self.tiles = ceil_div(extent, tile)
        self.count = ceil_div(extent, max(size, tile))
        if is_open(extent):  # a number, so that a block's scratch has fixed strides
            self.most_rows = round_up(size, tile)
        else:
            self.most_rows = min(ceil_div(self.tiles, self.count) * tile, extent)
        if parts > 1:
            self.count = greatest(least(round_up(self.count, parts), extent // _LEAST_BLOCK), self.count)

    @property
    def largest(self) -> Dim:
        """The rows of the largest block. `most_rows` is only a bound on them."""
        return least(ceil_div(self.tiles, self.count) * self.tile, self.extent)

    def first_tile(self, block: Expr) -> Expr:
        return block * self.tiles // self.count

    def rows(self, block: Expr) -> tuple[Expr, Expr]:
        """Return the block's first row, and the row after its last."""
        first = self.first_tile(block) * self.tile
        end = minimum(self.first_tile(block + 1) * self.tile, self.extent)
        return first, end

    def work_items(self, k: KernelBuilder, batch: Sequence[Dim], panels: Dim, by_tile: bool) -> Iterator[WorkItem]:
        """Begin a stage with a work item for each block and panel or, if `by_tile`, for each of their tiles.

        The tiles come in the same order either way. So a thread still goes through a block with one panel at a time,
        but its share may start and end anywhere. Any number of threads then have equal work, to within one tile.
        """
        if not by_tile:
            for *matrix, block, panel in k.parallel(*batch, self.count, panels):
                yield WorkItem(matrix, block, panel)
            return
        for *matrix, number in k.parallel(*batch, self.tiles * panels):
            # The items of a block are those from `first * panels` up to `end * panels`.
            block = k.let_within(((number // panels + 1) * self.count - 1) // self.tiles, self.count, "block")
            first, end = self.tile_range(k, block)
            in_block = k.let(number - first * panels, "in_block")
            panel = k.let_within(in_block / (end - first), panels, "panel")
            tile = k.let_within(first + in_block - panel * (end - first), self.tiles, "tile")
            yield WorkItem(matrix, block, panel, tile)

    def tile_range(self, k: KernelBuilder, block: Expr) -> tuple[Expr, Expr]:
        """Return the block's first tile, and the tile after its last."""
        return k.let(self.first_tile(block), "first"), k.let(self.first_tile(block + 1), "end")

    def each_tile(
        self, k: KernelBuilder, block: Expr, tails: Sequence[int] | None = None, only: Expr | None = None
    ) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Loop over the block's tiles, or `only` one. Yield the rows of each, and its part of the block's prefetching.

        `tails` are the heights of the tiles that finish an open extent, as for `k.tiles`.
        """
        first, end = self.tile_range(k, block)
        taken = (first, end) if only is None else (only, only + 1)
        for rows in k.tiles(self.extent, self.tile, *taken, "rows", tails):
            yield rows, self._slot(rows.start // self.tile - first)

    def even_tiles(
        self, k: KernelBuilder, block: Expr, only: Expr | None = None
    ) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Like `each_tile`, with more code for an open extent, so that a few rows are as fast as with a fixed one.

        The rows after the last whole tile are one more tile, with a version for each height up to `ENOUGH_ROWS`. More
        rows than that are cut evenly: 9 become 4 and 5. Short tiles are slow, since each reads the whole panel.
        """
        if not is_open(self.extent) or self.tile == 1:
            yield from self.each_tile(k, block, only=only)
            return
        first, end = self.tile_range(k, block)
        first_taken, end = (first, end) if only is None else (only, only + 1)
        whole_tiles, left = divmod(self.extent, self.tile)
        tails = ceil_div(left, ENOUGH_ROWS)
        sharing = greatest((whole_tiles + tails) // self.count, 1)
        for number in k.loop(minimum(end, whole_tiles), first_taken, "rows"):
            yield Span(number * self.tile, self.tile), PrefetchSlot(number - first, sharing)
        with k.when(end > whole_tiles):
            for number in k.loop(tails, name="tail"):
                start = k.let(number * left // greatest(tails, 1), "start")
                height = k.let((number + 1) * left // greatest(tails, 1) - start, "height")
                slot = PrefetchSlot(whole_tiles + number - first, sharing)
                for size in range(1, min(ENOUGH_ROWS, self.tile - 1) + 1):
                    with k.when(equal(height, size)):
                        yield Span(whole_tiles * self.tile + start, size), slot

    def overlapping_tiles(
        self, k: KernelBuilder, block: Expr, only: Expr | None = None
    ) -> Iterator[tuple[Span, PrefetchSlot]]:
        """Like `each_tile`, with less code for an open extent: its last tile is moved back, and repeats some rows.

        Only an extent that is shorter than one tile has a second version, for single rows.
        """
        if not is_open(self.extent):
            yield from self.each_tile(k, block, only=only)
            return
        first = k.let(self.first_tile(block), "first")
        first_taken, end = (first, self.first_tile(block + 1)) if only is None else (only, only + 1)
        has_whole_tile = constant(self.extent) >= self.tile
        with k.when(has_whole_tile):
            for number in k.loop(end, first_taken, "rows"):
                start = k.let(maximum(minimum(number * self.tile, self.extent - self.tile), 0), "row")
                yield Span(start, self.tile), self._slot(number - first)
        with k.when(~has_whole_tile):
            for row in k.loop(self.extent, name="row"):
                yield Span(row, 1), PrefetchSlot(row, self.tile)

    def _slot(self, tile_in_block: Expr) -> PrefetchSlot:
        return PrefetchSlot(tile_in_block, greatest(self.tiles // self.count, 1))


def block_sizes(extent: int, least: int, most: int = 1 << 30) -> list[int]:
    """Return the sizes that cut `extent` into 1, 2, 4, 6, 8, 12, 16... blocks, which threads can share evenly."""
    counts = {1} | {factor << power for factor in (2, 6) for power in range(extent.bit_length())}
    sizes = sorted({ceil_div(extent, count) for count in counts})
    return [size for size in sizes if least <= size <= most] or sizes[-1:]
