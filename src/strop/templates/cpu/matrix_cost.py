"""The estimate of the `matrix` template."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod, sqrt

from strop.graph.task import Operand
from strop.ir.loops import ALIGNMENT, ceil_div
from strop.templates import cost, fitted
from strop.templates.cpu.matrix_operands import column_axis, input_strides
from strop.templates.cpu.matrix_tile import SIDE
from strop.templates.cpu.padding import COPY_ITEMS
from strop.templates.cpu.patch_rows import RowGrid
from strop.templates.first_sums import without_bias
from strop.templates.operands import epilogue_cycles
from strop.templates.register_tile import Blocks, tile_counts
from strop.templates.template import Workload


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
    prefetch_images: bool
    stride_in_place: int | None

    def cycles(self) -> float:
        workload = self.workload
        conv = self.grid.conv
        items = self.blocks.count * self._parts
        cycles = self._tiles(items) + self._gathering() + items * fitted.MATRIX_WORK_ITEM
        cycles = self._with_weights(cycles * (1 + fitted.MATRIX_OVERHEAD))
        cycles = cost.on_threads(workload, cycles * conv.matrices + self._image_fetching(), items * conv.matrices)
        cycles += self._scratch_bytes * fitted.MATRIX_SCRATCH_BYTE + self._exchanging()
        if input_strides(workload.variant) is None:
            cycles += cost.on_threads(workload, workload.task.inputs[0].size / workload.target.lanes, COPY_ITEMS)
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
        # 0 if the unit is kept busy, and 1 if it waits so long for its next instruction that it has to start again.
        pausing = min(max(finishing / busy_turns * fitted.MATRIX_PAUSE - 1, 0), 1)
        overlapping = 1 - items / tiles  # an item's last tile is finished alone
        hidden = fitted.MATRIX_EPILOGUE_HIDDEN * (1 - pausing) * overlapping
        finishing += busy_turns * (fitted.MATRIX_RESULT_TURN + pausing * fitted.MATRIX_RESTART)
        return cost.overlapped(self._multiplying(), finishing, hidden) + tiles * turns * fitted.MATRIX_TURN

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
        if self.prefetch:
            cycles += blocks * weights / ALIGNMENT * fitted.MATRIX_PREFETCH
        waiting = cost.with_first_fetch(workload, cycles, weights * fitted.MATRIX_WEIGHT_FETCHES, blocks, False)
        if not self.prefetch:
            return waiting
        prefetching = cost.with_first_fetch(workload, cycles, weights, blocks, True)
        first_band = self.band / self._column_tiles * fitted.MATRIX_FIRST_BAND
        return first_band * waiting + (1 - first_band) * prefetching

    @cached_property
    def _finished(self) -> list[Operand]:
        """The tensors of the output's size that the epilogue touches."""
        variant = self.workload.variant
        return [x for x in (*variant.inputs[2:], variant.output) if x.shape == variant.output.shape]

    def _exchanging(self) -> float:
        """Return one thread's wait for activations that other cores hold.

        If threads share out the pixels, each finds its own from layer to layer. If they share a block, none does.
        """
        sharers = min(ceil_div(self.workload.threads, self.blocks.count), self._parts)
        inputs = self.workload.variant.inputs[0].type.nbytes
        own_bytes = (inputs + sum(x.type.nbytes for x in self._finished) / sharers) / self.blocks.count
        return own_bytes * (1 - 1 / sharers) * fitted.MATRIX_SHARED_BYTE

    def _image_fetching(self) -> float:
        """Return the wait for activations that do not stay in the cores' own caches, with the time to prefetch them."""
        workload = self.workload
        variant = workload.variant
        usable = workload.target.l2_bytes * (1 - fitted.CACHE_MARGIN)
        inputs = variant.inputs[0].type.nbytes
        results = sum(x.type.nbytes for x in self._finished)
        cycles = 0.0
        if inputs + results > workload.target.l2_bytes * workload.threads:
            # A narrow band touches a little of each row, which the processor's own prefetcher cannot follow.
            scattering = 1 / sqrt(self.band) if self.band < self._column_tiles else 0
            cycles = (inputs + results) * (fitted.MATRIX_IMAGE_BYTE + scattering * fitted.MATRIX_SCATTERED_BYTE)
        band_data = (inputs + results * self.band / self._column_tiles) / self.blocks.count
        if self.stride_in_place and band_data > usable:
            cycles += (ceil_div(self._column_tiles, self.band) - 1) * inputs * fitted.MATRIX_IMAGE_BYTE
        if not self.prefetch_images:
            return cycles
        width = SIDE * workload.target.lanes
        lines_a_row = sum(ceil_div(x.dtype.nbytes(width), ALIGNMENT) for x in self._finished)  # of one tile
        lines = lines_a_row * variant.output.type.size / width
        if self.stride_in_place:
            lines += inputs / ALIGNMENT * ceil_div(self._column_tiles, self.band)
        return cycles * (1 - fitted.MATRIX_PREFETCHED_IMAGES) + lines * fitted.MATRIX_PREFETCH

    def _multiplying(self) -> float:
        grid = self.grid
        input_load, weight_load = self._loads()
        cycles = 0.0
        for rows, tiles_down in tile_counts(ceil_div(grid.positions, grid.dot.rows), SIDE):
            for columns, tiles_across in tile_counts(self._column_registers, SIDE):
                step = max(rows * columns / grid.dot.per_cycle, rows * input_load + columns * weight_load)
                around_steps = rows * columns * fitted.MATRIX_STORE + fitted.MATRIX_TILE
                cycles += tiles_down * tiles_across * (grid.steps * step + around_steps)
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
        input_load = fitted.MATRIX_LOAD + input_misses * fitted.MATRIX_L2_LOAD
        input_load += unaligned * fitted.MATRIX_UNALIGNED_LOAD
        return input_load, fitted.MATRIX_LOAD + weight_misses * fitted.MATRIX_L2_LOAD

    def _finishing(self) -> float:
        variant = self.workload.variant
        lanes = self.workload.target.lanes
        row = fitted.MATRIX_RESULT_ROW
        if self.band < self._column_tiles and variant.output.dtype.nbytes(self.band * SIDE * lanes) < ALIGNMENT:
            row += fitted.MATRIX_HALF_LINE
        if self.grid.halo or self.grid.conv.transposed:
            row += fitted.MATRIX_PIXEL_ADDRESS
        epilogue = epilogue_cycles(without_bias(variant, column_axis(variant)))
        vector = epilogue * (1 + epilogue * fitted.MATRIX_EPILOGUE_WAIT) + fitted.MATRIX_RESULT
        return self.grid.conv.pixels * (self._column_registers * vector + self._column_tiles * row)

    def _gathering(self) -> float:
        grid = self.grid
        run = grid.gathered_taps[-1] if grid.conv.groups == 1 and grid.conv.axes[-1].dilation == 1 else 1
        lines = ceil_div(run * grid.conv.channels, ALIGNMENT)
        copying = prod(grid.gathered_taps) / run * (fitted.MATRIX_GATHER_RUN + lines * fitted.MATRIX_GATHER_LINE)
        return self._parts * self._gathered_rows * (copying + grid.row_depth * fitted.MATRIX_GATHER_BYTE)
