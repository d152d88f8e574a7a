"""How a direct convolution cuts its pixels into register tiles, and finds each pixel's position."""

from collections.abc import Iterator, Sequence
from math import prod

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, constant, maximum, minimum, unravel, where
from strop.ir.loops import ceil_div
from strop.ir.sizes import is_open, maybe
from strop.ir.substitution import has_open_sizes
from strop.templates.correlation import Correlation, correlation
from strop.templates.cpu.patches import Pixel
from strop.templates.register_tile import Blocks, PrefetchSlot
from strop.templates.template import Workload

_LEAST_SKIPPED = 0.01  # the share of a product's work that is worth testing for
_LEAST_SKIPPING_DEPTH = 256  # a shorter sum is not


class PixelTiles:
    """Cuts the pixels of all images into tiles of neighbours, and groups the tiles into blocks."""

    def __init__(self, conv: Correlation, tile: int, block: int) -> None:
        self.shape = conv.pixel_shape
        self.blocks = Blocks(conv.pixels, tile, block)

    def work_items(
        self, k: KernelBuilder, panel_shape: Sequence[int], by_tile: bool
    ) -> Iterator[tuple[Expr, Sequence[Expr], Expr | None]]:
        """Like `Blocks.work_items`. Yield the block, an index into `panel_shape`, and any single tile."""
        if by_tile:
            for item in self.blocks.work_items(k, (), prod(panel_shape), by_tile):
                yield item.block, list(map(k.let, unravel(item.panel, panel_shape))), item.tile
        else:
            for block, *panel in k.parallel(self.blocks.count, *panel_shape):
                yield block, panel, None

    def each_tile(
        self, k: KernelBuilder, block: Expr, only: Expr | None = None
    ) -> Iterator[tuple[list[Pixel], PrefetchSlot]]:
        for tile, slot in self.blocks.overlapping_tiles(k, block, only):
            yield [unravel(number, self.shape) for number in tile.indices()], slot

    def pixel_after(self, block: Expr) -> Pixel:
        _, end = self.blocks.rows(block)
        return unravel(end, self.shape)

    def slot_in_block(self, slot: PrefetchSlot, panel: Expr, panels: int) -> PrefetchSlot:
        """Turn a tile's slot among those of one panel into its slot among those of all panels."""
        sharing = self.blocks.most_rows // self.blocks.tile if is_open(slot.of) else slot.of
        return PrefetchSlot(panel * sharing + slot.number, panels * sharing)


class TilesAcrossTwoRows(PixelTiles):
    """The same tiles, where the width is fixed and none is longer than a row. Only its first pixel takes a division."""

    def each_tile(
        self, k: KernelBuilder, block: Expr, only: Expr | None = None
    ) -> Iterator[tuple[list[Pixel], PrefetchSlot]]:
        *row_shape, width = self.shape
        for tile, slot in self.blocks.overlapping_tiles(k, block, only):
            first_row = k.let(tile.start // width, "row")
            first_column = k.let(tile.start - first_row * width, "column")
            rows = [k.let(first_row + where(first_column + at >= width, 1, 0), "row") for at in range(1, tile.size)]
            numbers = zip(tile.indices(), [first_row, *rows])
            yield [(*unravel(row, row_shape), number - row * width) for number, row in numbers], slot


class TilesInRows(PixelTiles):
    """No tile crosses the end of a row, so only its first pixel takes divisions. A row's last tile is moved back."""

    def __init__(self, conv: Correlation, tile: int, block: int) -> None:
        *row_shape, self.width = conv.pixel_shape
        tile = tile if is_open(self.width) else min(tile, self.width)
        self.shape = (*row_shape, ceil_div(self.width, tile))  # in tiles
        self.blocks = Blocks(prod(self.shape) * tile, tile, block)

    def each_tile(
        self, k: KernelBuilder, block: Expr, only: Expr | None = None
    ) -> Iterator[tuple[list[Pixel], PrefetchSlot]]:
        size = self.blocks.tile
        has_whole_tile = constant(self.width) >= size
        for tile, slot in self.blocks.each_tile(k, block, only=only):
            *row, number = map(k.let, unravel(tile.start // size, self.shape))
            with k.when(has_whole_tile):
                first = k.let(maximum(minimum(number * size, self.width - size), 0), "column")
                yield [(*row, first + offset) for offset in range(size)], slot
            if maybe(self.width < size):
                with k.when(~has_whole_tile):
                    for column in k.loop(self.width, name="column"):
                        yield [(*row, column)], slot

    def pixel_after(self, block: Expr) -> Pixel:
        *row, number = unravel(self.blocks.first_tile(block + 1), self.shape)
        return (*row, number * self.blocks.tile)


def divides_by_open_sizes(workload: Workload) -> bool:
    """Whether a pixel's position takes slow divisions. A pointwise convolution needs none, nor does a single row."""
    conv = correlation(workload.kernel_variant.task)
    long_axes = [size for size in conv.pixel_shape if size != 1]
    return not conv.is_pointwise and any(map(is_open, long_axes[1:]))


def skips_padding(conv: Correlation, tiles: PixelTiles) -> bool:
    """Whether tiles of bytes leave out the rows of the window above and below the image: a tenth, for 3 rows on 7."""
    axis = conv.axes[0]
    if len(conv.axes) == 1 or not any(axis.margins) or not isinstance(tiles, TilesInRows | TilesAcrossTwoRows):
        return False
    if conv.depth < _LEAST_SKIPPING_DEPTH:
        return False
    return has_open_sizes(axis) or axis.padding_share >= _LEAST_SKIPPED
