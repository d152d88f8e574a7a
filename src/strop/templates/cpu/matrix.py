"""Convolutions and matrix products on a matrix unit, such as Intel's AMX."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple, get_args

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import TRUE, Expr, clamp, equal, minimum, where
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.ir.sizes import Dim, is_open, nominal
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.correlation import is_depthwise, is_integer_convolution
from strop.templates.cpu.matrix_cost import MatrixCost
from strop.templates.cpu.matrix_operands import MatrixOperands, as_convolution, input_strides, matrix_operands
from strop.templates.cpu.matrix_prefetches import WeightPrefetches, prefetch_next_rows
from strop.templates.cpu.matrix_results import WaitingTile
from strop.templates.cpu.matrix_tile import SIDE, Extent, MatrixSums, matrix_sums
from strop.templates.cpu.patch_rows import PatchRows, RowGrid, Shifted
from strop.templates.operands import Operands, has_dot
from strop.templates.product import is_integer_product
from strop.templates.register_tile import Blocks, block_sizes
from strop.templates.template import Template, Workload, knob

_MOST_BLOCK = 2048
_MOST_KEPT_BYTES = 30 << 10  # of weights, in the first-level cache


def _dot(variant: Variant, target: Target) -> Dot | None:
    left, right = variant.task.inputs[:2]
    return target.matrix_dot(left.dtype, right.dtype)


@lru_cache(maxsize=256)
def _grid(variant: Variant, target: Target, shifted: Shifted) -> RowGrid:
    dot = _dot(variant, target)
    assert dot
    return RowGrid(as_convolution(variant.task), shifted, dot)


def _shifted_axes(workload: Workload) -> list[Shifted]:
    by_taps: dict[tuple[int, ...], Shifted] = {}
    for shifted in get_args(Shifted):
        by_taps.setdefault(_grid(workload.variant, workload.target, shifted).shifted_taps, shifted)
    return list(by_taps.values())


def _blocks(workload: Workload) -> list[int]:
    grid = _grid(workload.variant, workload.target, "all")
    tile = SIDE * grid.dot.rows
    sizes = {round_up(size, tile) for size in block_sizes(grid.positions, least=tile, most=_MOST_BLOCK)}
    return sorted(sizes | {8 * tile} if workload.origin else sizes)


def _column_tiles(workload: Workload) -> int:
    return ceil_div(as_convolution(workload.task).filters, SIDE * workload.target.lanes)


def _panels(workload: Workload) -> list[int]:
    return block_sizes(_column_tiles(workload), least=1)


def _bands(workload: Workload) -> list[int]:
    tiles = _column_tiles(workload)
    return sorted({min(count, tiles) for count in (1, 2, 4, 8, 16, 64)})


def _in_place(workload: Workload) -> list[bool]:
    strides = input_strides(workload.variant)
    grid = _grid(workload.variant, workload.target, "none")
    return [False, True] if strides and grid.stride_in_place(strides) else [False]


class _Tile(NamedTuple):
    position: Expr  # of its first row
    band: Expr  # its band's number in the work item
    column: Expr  # its number among the band's tiles of filters
    number: Expr  # and among all the band's tiles
    exists: Expr  # after the last tile comes one that does not, in whose turn the last is finished


@dataclass(frozen=True)
class MatrixUnit(Template):
    """Convolution or matrix product on the processor's matrix unit. A tile of 32 pixels by 32 filters is summed there,
    while the vector unit finishes the tile before it.

    for each block of pixels, group, phase and part of the filters (parallel):
        gather the block's patches, unless they can be read in place
        for each band of filters, tile of pixels, and tile of filters in the band:
            for each step of the sum: accumulate, and finish and store a few pixels of the tile before
    """

    template: ClassVar[str] = "matrix"
    handles_open_sizes: ClassVar[bool] = True

    shifted: Shifted = knob(_shifted_axes, "axes whose taps are read from neighbouring pixels, and not gathered")
    in_place: bool = knob(_in_place, "read evenly spaced rows where they are")
    block: int = knob(_blocks, "pixels of one work item")
    panels: int = knob(_panels, "tiles of filters in one work item")
    band: int = knob(_bands, "tiles of filters that use one tile of pixels before the next is taken")
    pieces: int = knob([1, 2, 4], "into which a step is cut; some pixels of the tile before are finished after each")
    prefetch: bool = knob([False, True], "fetch the next weights while these are in use")
    prefetch_images: bool = knob([False, True], "fetch what the next tile of pixels reads and writes")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if is_integer_convolution(variant):
            return has_dot(variant) and not variant.inputs[0].block and not is_depthwise(variant.task)
        return is_integer_product(variant) and input_strides(variant) is not None

    @classmethod
    def runs_on(cls, variant: Variant, target: Target) -> bool:
        return _dot(variant, target) is not None

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        grid = _grid(io.variant, io.target, self.shifted)
        blocks = Blocks(grid.positions, SIDE * grid.dot.rows, self.block)
        column_tiles = ceil_div(grid.conv.filters, SIDE * io.target.lanes)
        part_size = self._part_size(column_tiles)
        operands = matrix_operands(k, io, grid, SIDE * part_size)
        zero = io.zero_point
        assert zero is not None
        rows = PatchRows(k, grid, zero, blocks.most_rows, self._stride_in_place(io.variant, grid))
        tiles = _Tiles(k, self, operands, rows, blocks, min(self.band, part_size))

        for block, *batch, part in k.parallel(blocks.count, *operands.batch_shape, ceil_div(column_tiles, part_size)):
            first_row, end_row = (k.let(row, "row") for row in blocks.rows(block))
            rows.gather(*operands.inputs(batch), first_row, end_row)
            first = part * part_size
            end = k.let(minimum(first + part_size, column_tiles), "end")
            weights = operands.weights(batch, SIDE * first, minimum(SIDE * end, operands.panels.count))
            waiting = WaitingTile(k, operands, batch, self.prefetch_images)
            with matrix_sums(k, grid.dot, io.target.lanes, grid.step, tiles.weights_pass) as sums:
                for tile in tiles.each(block, end - first):
                    tiles.multiply(tile, first, weights, sums, waiting)

    def _part_size(self, column_tiles: Dim) -> int:
        """Return the tiles of filters in one work item, made as even as their number allows."""
        return self.panels if is_open(column_tiles) else ceil_div(column_tiles, ceil_div(column_tiles, self.panels))

    def _stride_in_place(self, variant: Variant, grid: RowGrid) -> int | None:
        strides = input_strides(variant)
        return grid.stride_in_place(strides) if self.in_place and strides else None

    def traits(self, workload: Workload) -> dict[str, float]:
        grid = _grid(workload.variant, workload.target, self.shifted)
        target = workload.target
        blocks = Blocks(grid.positions, SIDE * grid.dot.rows, self.block)
        depth = grid.steps * grid.step
        return {
            "row_fill": grid.conv.pixels / round_up(grid.positions, grid.dot.rows),
            "column_fill": grid.conv.filters / round_up(grid.conv.filters, target.lanes),
            "blocks_a_thread": blocks.count / workload.threads,
            "tiles_a_block": blocks.tiles / blocks.count,
            "panel_in_l1": depth * self.band * SIDE * target.lanes / target.l1_bytes,
            "block_in_l2": (blocks.most_rows + grid.halo) * grid.row_stride / target.l2_bytes,
            "weights_in_l2": depth * grid.conv.filters / target.l2_bytes,
        }

    def instruction(self, workload: Workload) -> Dot:
        return _dot(workload.variant, workload.target) or workload.dot

    def estimate(self, workload: Workload) -> float:
        grid = _grid(workload.variant, workload.target, self.shifted)
        blocks = Blocks(grid.positions, SIDE * grid.dot.rows, self.block)
        part_size = self._part_size(_column_tiles(workload))
        stride = self._stride_in_place(workload.variant, grid)
        band = min(self.band, part_size)
        prefetches = (self.prefetch, self.prefetch_images)
        return MatrixCost(workload, grid, blocks, part_size, band, self.pieces, *prefetches, stride).cycles()

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, band=min(self.band, self.panels))


class _Tiles:
    """The loops over the tiles of a work item, and over their steps."""

    def __init__(
        self, k: KernelBuilder, knobs: MatrixUnit, operands: MatrixOperands, rows: PatchRows, blocks: Blocks, band: int
    ) -> None:
        self.k = k
        self.grid = operands.grid
        self.operands = operands
        self.rows = rows
        self.blocks = blocks
        self.band = band
        self.pieces = knobs.pieces
        self.tile_stride = SIDE * operands.panel_stride
        self.weights_pass = self.grid.dot.right.nbytes(band * nominal(self.tile_stride)) > _MOST_KEPT_BYTES
        self.prefetches_rows = knobs.prefetch_images and rows.stride_in_place is not None
        self.weight_prefetches = None
        if knobs.prefetch and operands.io.variant.inputs[1].constant:
            self.weight_prefetches = WeightPrefetches(k, self.grid, blocks, self.tile_stride, band)

    def each(self, block: Expr, columns: Expr) -> Iterator[_Tile]:
        """Loop over the tiles of a work item that has that many tiles of filters."""
        k = self.k
        first_rows = k.let(self.blocks.first_tile(block), "first")
        end_rows = k.let(self.blocks.first_tile(block + 1), "end")
        for band in k.loop(ceil_div(columns, self.band), name="band"):
            left = columns - band * self.band
            count = k.let(clamp(left, 1, self.band), "count")
            for rows in k.loop(end_rows, first_rows, "rows"):
                is_last = equal(rows + 1, end_rows) & equal(count, left)
                for column in k.loop(k.let(count + where(is_last, 1, 0), "turns"), name="columns"):
                    number = (rows - first_rows) * count + column
                    yield _Tile(rows * self.blocks.tile, band, column, number, k.let(column < count, "exists"))

    def multiply(self, tile: _Tile, first: Expr, weights: Pointer, sums: MatrixSums, waiting: WaitingTile) -> None:
        """Sum a tile while the waiting one is finished. The item's tiles of filters start at `first` and `weights`."""
        k = self.k
        grid = self.grid
        lanes = sums.columns
        in_item = tile.band * self.band + tile.column
        extent = Extent(
            _has_second(k, tile.position, sums.rows, grid.positions),
            _has_second(k, (first + in_item) * SIDE * lanes, lanes, grid.conv.filters),
        )
        inputs, stride = self.rows.tile(tile.position)
        panel = k.pin(weights + in_item * self.tile_stride, "panel")
        panels = [panel, k.pin((panel + self.operands.panel_stride).only_if(extent.has_second_columns, panel))]
        ahead = self.weight_prefetches.start(weights, tile.band, tile.number) if self.weight_prefetches else weights
        turns = grid.steps * self.pieces
        pixels_a_turn = k.let(where(tile.exists, ceil_div(waiting.height, turns), waiting.height), "pixels")

        sums.clear()
        for turn in k.loop(k.let(where(tile.exists, turns, 1), "turns"), name="step"):
            step = turn // self.pieces
            piece = turn % self.pieces
            with k.when(tile.exists):
                step_inputs = k.pin(inputs + grid.step_offset(k, step))
                step_panels = [start + step * grid.step * lanes for start in panels]
                sums.accumulate(step_inputs, stride, step_panels, extent, piece, self.pieces)
                with k.when(piece < 1):
                    if self.weight_prefetches:
                        self.weight_prefetches.emit(ahead, step)
                    if self.prefetches_rows:
                        prefetch_next_rows(k, step_inputs, stride, waiting.height, tile.column, self.band)
            waiting.finish(pixels_a_turn)
        with k.when(tile.exists):
            sums.store(waiting.sums, extent)
            waiting.replace(tile.position, first + in_item, panels)


def _has_second(k: KernelBuilder, start: Expr, size: int, extent: Dim) -> Expr:
    """Whether a tile that begins at `start` has a second register of `size` rows or columns, out of `extent`."""
    if not is_open(extent) and ceil_div(extent, size) % SIDE == 0:
        return TRUE
    return k.let(start + size < extent, "has_second")
