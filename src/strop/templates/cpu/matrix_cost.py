"""The estimate of the `matrix` template."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from strop.ir.loops import ALIGNMENT, ceil_div
from strop.templates import cost, fitted
from strop.templates.cpu.matrix_operands import input_strides
from strop.templates.cpu.matrix_tile import SIDE
from strop.templates.cpu.patch_rows import RowGrid
from strop.templates.operands import epilogue_cycles
from strop.templates.register_tile import Blocks
from strop.templates.register_tile import _tile_counts as tile_counts
from strop.templates.template import Workload

_COPY_ITEMS = 64  # the work items of a padded copy, roughly

MATRIX_WORK_ITEM = 450.0  # setting the unit up, and releasing it
MATRIX_TILE = 40.0  # starting one tile
MATRIX_STORE = 14.0  # one register of sums
MATRIX_LOAD = 9.0  # one register, from the first-level cache
MATRIX_L2_LOAD = 13.0  # on top of that, from the second
MATRIX_UNALIGNED_LOAD = 24.0  # on top of that, if each of its rows lies in two cache lines
MATRIX_RESULT = 0.75  # reading one vector of sums back
MATRIX_RESULT_ROW = 2.0  # finding the place of one pixel's results
MATRIX_HALF_LINE = 2.0  # on top of that, if the rest of their cache line is written much later
MATRIX_EPILOGUE_HIDDEN = 0.8
MATRIX_GATHER_RUN = 1.0  # copying some neighbouring taps of one pixel
MATRIX_GATHER_LINE = 1.5  # on top of that, for each cache line


@dataclass(frozen=True)
class MatrixCost:
    """One schedule, for a workload with fixed shapes."""

    workload: Workload
    grid: RowGrid
    blocks: Blocks
    part_size: int  # tiles of filters in one work item
    band: int  # of which so many use one tile of pixels in turn
    stride_in_place: int | None

    def cycles(self, prefetch: bool) -> float:
        workload = self.workload
        conv = self.grid.conv
        items = self.blocks.count * self._parts
        tiles_an_item = self.blocks.tiles * self._column_tiles / items
        # An item's last tile is finished alone, and a sum of a few steps leaves few places to finish any in.
        hidden = MATRIX_EPILOGUE_HIDDEN * (1 - 1 / tiles_an_item) * min(self.grid.steps / 4, 1)
        cycles = cost.overlapped(self._multiplying(), self._finishing(), hidden)
        cycles += self._gathering() + items * MATRIX_WORK_ITEM

        weights = self._depth * self._column_registers * workload.target.lanes
        block_data = (self.blocks.most_rows + self.grid.halo) * self.grid.row_stride
        if weights + block_data > workload.target.l2_bytes * (1 - fitted.CACHE_MARGIN):
            cycles += cost.fetch(workload, weights * (self.blocks.count - 1), weights + block_data)
        if workload.variant.inputs[1].constant:
            has_next_band = prefetch and self.band < self._column_tiles
            cycles *= 1 + fitted.PREFETCH_OVERHEAD * prefetch
            cycles = cost.with_first_fetch(workload, cycles, weights, self.blocks.count, has_next_band)
        else:
            copied_at_once = workload.target.lanes if workload.variant.inputs[1].strides[-1] == 1 else 1
            cycles += self.blocks.count * weights / copied_at_once
        cycles = cost.on_threads(workload, cycles * conv.matrices, items * conv.matrices)
        if input_strides(workload.variant) is None:
            cycles += cost.on_threads(workload, workload.task.inputs[0].size / workload.target.lanes, _COPY_ITEMS)
        return cycles

    @cached_property
    def _column_registers(self) -> int:
        return ceil_div(self.grid.conv.filters, self.workload.target.lanes)

    @cached_property
    def _column_tiles(self) -> int:
        return ceil_div(self._column_registers, SIDE)

    @cached_property
    def _parts(self) -> int:
        return ceil_div(self._column_tiles, self.part_size)

    @cached_property
    def _depth(self) -> int:
        return self.grid.steps * self.grid.step

    def _multiplying(self) -> float:
        grid = self.grid
        input_load, weight_load = self._loads()
        cycles = 0.0
        for rows, tiles_down in tile_counts(ceil_div(grid.positions, grid.dot.rows), SIDE):
            for columns, tiles_across in tile_counts(self._column_registers, SIDE):
                step = max(rows * columns / grid.dot.per_cycle, rows * input_load + columns * weight_load)
                cycles += tiles_down * tiles_across * (grid.steps * step + rows * columns * MATRIX_STORE + MATRIX_TILE)
        return cycles

    def _loads(self) -> tuple[float, float]:
        """Return the mean time to load one register of inputs, and one of weights."""
        grid = self.grid
        usable = self.workload.target.l1_bytes * (1 - fitted.CACHE_MARGIN)
        tile_inputs = self.blocks.tile * grid.row_depth * prod(grid.shifted_taps[:-1])
        tile_weights = SIDE * self.workload.target.lanes * self._depth
        weight_misses = 1 / ceil_div(self.blocks.tiles, self.blocks.count)
        if self.band * tile_weights + tile_inputs > usable:
            weight_misses = 1
        input_misses = 1 / grid.shifted_taps[-1]
        if tile_inputs + tile_weights <= usable:
            input_misses /= self.band
        stride = self.stride_in_place or grid.row_stride
        unaligned = max(grid.step - gcd(stride, ALIGNMENT), 0) / ALIGNMENT
        input_load = MATRIX_LOAD + input_misses * MATRIX_L2_LOAD + unaligned * MATRIX_UNALIGNED_LOAD
        return input_load, MATRIX_LOAD + weight_misses * MATRIX_L2_LOAD

    def _finishing(self) -> float:
        variant = self.workload.variant
        lanes = self.workload.target.lanes
        row = MATRIX_RESULT_ROW
        if self.band < self._column_tiles and variant.output.dtype.nbytes(self.band * SIDE * lanes) < ALIGNMENT:
            row += MATRIX_HALF_LINE
        vectors = self._column_registers * (epilogue_cycles(variant) + MATRIX_RESULT)
        return self.grid.conv.pixels * (vectors + self._column_tiles * row)

    def _gathering(self) -> float:
        grid = self.grid
        rows = grid.positions + self.blocks.count * grid.halo
        if self.stride_in_place:
            rows = grid.positions % self.blocks.tile
        run = grid.gathered_taps[-1] if grid.conv.groups == 1 and grid.conv.axes[-1].dilation == 1 else 1
        lines = ceil_div(run * grid.conv.channels, ALIGNMENT)
        copying = prod(grid.gathered_taps) / run * (MATRIX_GATHER_RUN + lines * MATRIX_GATHER_LINE)
        scratch = min(self.blocks.most_rows + grid.halo, rows) * grid.row_stride
        return self._parts * rows * (copying + cost.fetch(self.workload, grid.row_stride, scratch))
