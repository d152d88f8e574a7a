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
MATRIX_TURN = 2.0  # one piece of a step
MATRIX_RESULT_TURN = 6.0  # on top of that, if some pixels are finished after it
MATRIX_LONGEST_PAUSE = 95.0  # after so much vector work at once, little of it overlaps with the unit's
MATRIX_EPILOGUE_HIDDEN = 0.8
MATRIX_PAUSED_HIDDEN = 0.1
MATRIX_WEIGHT_FETCHES = 2.0  # the processors that have a matrix unit have a slow last cache
MATRIX_PREFETCH = 2.0  # one cache line
MATRIX_SCRATCH_BYTE = 0.25  # the first write in a run; other kernels have pushed it out of the cache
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
    pieces: int
    prefetch: bool
    stride_in_place: int | None

    def cycles(self) -> float:
        workload = self.workload
        conv = self.grid.conv
        items = self.blocks.count * self._parts
        cycles = self._tiles(items) + self._gathering() + items * MATRIX_WORK_ITEM
        cycles = self._with_weights(cycles)
        cycles = cost.on_threads(workload, cycles * conv.matrices, items * conv.matrices)
        cycles += self._scratch_bytes * MATRIX_SCRATCH_BYTE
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

    @cached_property
    def _gathered_rows(self) -> int:
        """In all the blocks together."""
        if self.stride_in_place:
            return self.grid.positions % self.blocks.tile
        return self.grid.positions + self.blocks.count * self.grid.halo

    @cached_property
    def _scratch_bytes(self) -> int:
        return min(self.blocks.most_rows + self.grid.halo, self._gathered_rows) * self.grid.row_stride

    def _tiles(self, items: int) -> float:
        """Return the time to multiply and finish all the tiles of one matrix."""
        tiles = self.blocks.tiles * self._column_tiles
        turns = self.grid.steps * self.pieces
        busy_turns = tiles * min(turns, self.blocks.tile // SIDE)
        finishing = self._finishing()
        is_kept_busy = finishing / busy_turns < MATRIX_LONGEST_PAUSE
        hidden = MATRIX_EPILOGUE_HIDDEN if is_kept_busy else MATRIX_PAUSED_HIDDEN
        hidden *= 1 - items / tiles  # an item's last tile is finished alone
        finishing += busy_turns * MATRIX_RESULT_TURN
        return cost.overlapped(self._multiplying(), finishing, hidden) + tiles * turns * MATRIX_TURN

    def _with_weights(self, cycles: float) -> float:
        """Add the time to fetch or copy the weights of one matrix."""
        workload = self.workload
        lanes = workload.target.lanes
        blocks = self.blocks.count
        weights = self._depth * self._column_registers * lanes
        right = workload.variant.inputs[1]
        if not right.constant:
            return cycles + blocks * weights / (lanes if right.strides[-1] == 1 else 1)
        if weights + self._scratch_bytes > workload.target.l2_bytes * (1 - fitted.CACHE_MARGIN):
            cycles += cost.fetch(workload, weights * (blocks - 1), weights + self._scratch_bytes)
        waiting = cost.with_first_fetch(workload, cycles, weights * MATRIX_WEIGHT_FETCHES, blocks, prefetch=False)
        if not self.prefetch:
            return waiting
        cycles += blocks * weights / ALIGNMENT * MATRIX_PREFETCH
        prefetching = cost.with_first_fetch(workload, cycles, weights * MATRIX_WEIGHT_FETCHES, blocks, prefetch=True)
        first_band = self.band / self._column_tiles  # nothing prefetches that share of the weights
        return prefetching + first_band * max(waiting - prefetching, 0)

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
        run = grid.gathered_taps[-1] if grid.conv.groups == 1 and grid.conv.axes[-1].dilation == 1 else 1
        lines = ceil_div(run * grid.conv.channels, ALIGNMENT)
        copying = prod(grid.gathered_taps) / run * (MATRIX_GATHER_RUN + lines * MATRIX_GATHER_LINE)
        return (
            self._parts
            * self._gathered_rows
            * (copying + cost.fetch(self.workload, grid.row_stride, self._scratch_bytes))
        )
