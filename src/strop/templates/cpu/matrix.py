"""Convolutions and matrix products on a matrix unit, such as Intel's AMX."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import ClassVar, NamedTuple, get_args

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import TRUE, Expr, equal, maximum, minimum, where
from strop.ir.loops import Pointer, ceil_div, round_up
from strop.ir.sizes import Dim, greatest, is_open, nominal
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.correlation import is_depthwise, is_integer_convolution
from strop.templates.cpu.matrix_cost import MatrixCost
from strop.templates.cpu.matrix_operands import as_convolution, input_strides, matrix_operands
from strop.templates.cpu.matrix_results import WaitingTile
from strop.templates.cpu.matrix_tile import SIDE, Extent, matrix_sums
from strop.templates.cpu.patch_rows import PatchRows, RowGrid, Shifted
from strop.templates.operands import Operands, has_dot
from strop.templates.product import is_integer_product
from strop.templates.register_tile import Blocks, block_sizes, line_elements
from strop.templates.template import Template, Workload, knob

_MOST_BLOCK = 2048
_MOST_KEPT_BYTES = 30 << 10  # of weights, in the first-level cache
_PREFETCHED_BYTES = 128 << 10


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


def _parts(workload: Workload) -> list[int]:
    return block_sizes(_column_tiles(workload), least=1)


def _bands(workload: Workload) -> list[int]:
    tiles = _column_tiles(workload)
    return sorted({min(count, tiles) for count in (1, 2, 4, 8, 16)})


def _in_place(workload: Workload) -> list[bool]:
    strides = input_strides(workload.variant)
    return (
        [False, True]
        if strides and _grid(workload.variant, workload.target, "none").stride_in_place(strides)
        else [False]
    )


class _Tile(NamedTuple):
    position: Expr  # of its first row
    columns: Expr  # its number along the columns
    band: Expr  # its band's number in the work item
    number: Expr  # its own number in the band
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
    panels: int = knob(_parts, "tiles of filters in one work item")
    band: int = knob(_bands, "tiles of filters that use one tile of pixels before the next is taken")
    pieces: int = knob([1, 2, 4], "into which a step is cut; some pixels of the tile before are finished after each")
    prefetch: bool = knob([False, True], "fetch the next weights while these are in use")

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
        lanes = io.target.lanes
        filters = grid.conv.filters
        blocks = Blocks(grid.positions, SIDE * grid.dot.rows, self.block)
        column_tiles = ceil_div(filters, SIDE * lanes)
        part_size = self._part_size(column_tiles)
        operands = matrix_operands(k, io, grid, SIDE * part_size)
        zero = io.zero_point
        assert zero is not None
        rows = PatchRows(k, grid, zero, blocks.most_rows, self._stride_in_place(io.variant, grid))
        pieces = self.pieces
        tile_stride = SIDE * operands.panel_stride
        prefetches = self.prefetch and io.variant.inputs[1].constant
        band = min(self.band, part_size)
        weight_prefetches = _WeightPrefetches(k, grid, blocks, tile_stride, band)
        weights_pass = grid.dot.right.nbytes(band * nominal(tile_stride)) > _MOST_KEPT_BYTES

        for block, *batch, part in k.parallel(blocks.count, *operands.batch_shape, ceil_div(column_tiles, part_size)):
            first_row, end_row = (k.let(row, "row") for row in blocks.rows(block))
            first_columns = part * part_size
            end_columns = k.let(minimum(first_columns + part_size, column_tiles), "end")
            rows.gather(*operands.inputs(batch), first_row, end_row)
            end_panel = minimum(SIDE * end_columns, operands.panels.count)
            weights = operands.weights(batch, SIDE * first_columns, end_panel) + -first_columns * tile_stride
            waiting = WaitingTile(k, operands, batch)

            with matrix_sums(k, grid.dot, lanes, grid.step, weights_pass) as sums:
                for tile in self._tiles(k, blocks, block, first_columns, end_columns):
                    extent = Extent(
                        _has_second(k, tile.position, grid.dot.rows, grid.positions),
                        _has_second(k, tile.columns * SIDE * lanes, lanes, filters),
                    )
                    inputs, stride = rows.tile(tile.position)
                    panel = k.pin(weights + tile.columns * tile_stride, "panel")
                    panels = [panel, k.pin((panel + operands.panel_stride).only_if(extent.has_second_columns, panel))]
                    ahead = weight_prefetches.of_tile(weights, first_columns, tile)
                    turns = k.let(where(tile.exists, grid.steps * pieces, 1), "turns")
                    share = k.let(where(tile.exists, ceil_div(waiting.height, grid.steps * pieces), waiting.height))

                    sums.clear()
                    for turn in k.loop(turns, name="step"):
                        step = turn // pieces
                        with k.when(tile.exists):
                            step_inputs = k.pin(inputs + grid.step_offset(k, step))
                            step_panels = [start + step * grid.step * lanes for start in panels]
                            sums.accumulate(step_inputs, stride, step_panels, extent, turn % pieces, pieces)
                            if prefetches:
                                with k.when(turn % pieces < 1):
                                    weight_prefetches.emit(ahead, step)
                        waiting.finish(share)
                    with k.when(tile.exists):
                        sums.store(waiting.sums, extent)
                        waiting.replace(tile.position, tile.columns, panels)

    def _part_size(self, column_tiles: Dim) -> int:
        """Return the tiles of filters in one work item, made as even as their number allows."""
        return self.panels if is_open(column_tiles) else ceil_div(column_tiles, ceil_div(column_tiles, self.panels))

    def _stride_in_place(self, variant: Variant, grid: RowGrid) -> int | None:
        strides = input_strides(variant)
        return grid.stride_in_place(strides) if self.in_place and strides else None

    def _tiles(self, k: KernelBuilder, blocks: Blocks, block: Expr, first: Expr, end: Expr) -> Iterator[_Tile]:
        """Loop over a work item's tiles. It has those of the filters from `first` up to `end`."""
        size = min(self.band, self.panels)
        first_rows = k.let(blocks.first_tile(block), "first")
        end_rows = k.let(blocks.first_tile(block + 1), "end")
        for band in k.loop((end - first + size - 1) // size, name="band"):
            start = k.let(first + band * size, "band")
            count = k.let(maximum(minimum(end - start, size), 1), "count")
            for rows in k.loop(end_rows, first_rows, "rows"):
                is_last = equal(rows + 1, end_rows) & equal(start + count, end)
                for number in k.loop(k.let(count + where(is_last, 1, 0), "turns"), name="columns"):
                    in_band = (rows - first_rows) * count + number
                    yield _Tile(rows * blocks.tile, start + number, band, in_band, k.let(number < count, "exists"))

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
        return MatrixCost(workload, grid, blocks, part_size, band, self.pieces, self.prefetch, stride).cycles()

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, band=min(self.band, self.panels))


def _has_second(k: KernelBuilder, start: Expr, size: int, extent: Dim) -> Expr:
    """Whether a tile that begins at `start` has a second register of `size` rows or columns, out of `extent`."""
    if not is_open(extent) and ceil_div(extent, size) % SIDE == 0:
        return TRUE
    return k.let(start + size < extent, "has_second")


class _WeightPrefetches:
    """While the tiles use one group of bands, each of their steps prefetches a few lines of the next group's weights.

    A far cache reaches its bandwidth only on many pages at once. So a group is large, and a step's lines lie far apart.
    """

    def __init__(self, k: KernelBuilder, grid: RowGrid, blocks: Blocks, tile_stride: Dim, band: int) -> None:
        self.k = k
        self.tile_stride = tile_stride
        self.steps = grid.steps
        self.line = line_elements(grid.dot.right)
        self.bands = ceil_div(_PREFETCHED_BYTES, grid.dot.right.nbytes(band * nominal(tile_stride)))  # in a group
        self.size = self.bands * band * tile_stride
        self.tiles_a_band = greatest(blocks.tiles // greatest(blocks.count, 1), 1) * band
        self.stream_size = self.bands * self.tiles_a_band * grid.steps * self.line

    def of_tile(self, weights: Pointer, first_columns: Expr, tile: _Tile) -> Pointer:
        """Return the first line that a tile prefetches."""
        next_group = weights + first_columns * self.tile_stride + (tile.band // self.bands + 1) * self.size
        earlier_tiles = tile.band % self.bands * self.tiles_a_band + tile.number
        return self.k.pin(next_group + earlier_tiles * self.steps * self.line, "ahead")

    def emit(self, first: Pointer, step: Expr) -> None:
        k = self.k
        streams = ceil_div(self.size, self.stream_size)
        for stream in k.loop(streams, name="stream") if is_open(streams) else range(streams):
            k.prefetch(first + step * self.line + stream * self.stream_size)
