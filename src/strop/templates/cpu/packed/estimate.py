"""The time of a packed product, in cycles."""

from math import log2, prod

from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div, round_up
from strop.ops.packed import PANEL, WORD, PackedMatMul
from strop.templates import cost, fitted
from strop.templates.cpu.packed.floats import UNROLL
from strop.templates.cpu.packed.integers import digits_of
from strop.templates.cpu.packed.tiling import Tiling, dot_for, few_heights, few_rows_width, holds_totals, sum_registers
from strop.templates.operands import epilogue_cycles
from strop.templates.register_tile import RegisterTile, product_cycles, tile_counts
from strop.templates.template import Workload

USUAL_AHEAD = 96  # cache lines


class Estimate:
    def __init__(self, workload: Workload) -> None:
        op = workload.task.op
        assert isinstance(op, PackedMatMul)
        self._workload = workload
        self._op = op
        self._target = workload.target
        self._dot = dot_for(op, workload.target)
        self._block_steps = op.encoding.block_steps
        self._steps = op.encoding.blocks * self._block_steps
        self._vectors = op.encoding.panels * PANEL // workload.target.lanes
        self._weight_bytes = sum(x.nbytes for x in workload.task.inputs[1:])
        self.rows = prod(workload.task.output.shape[:-1])
        self.has_few_rows = self.rows <= few_heights(op, workload.target)[-1]

    def few_rows(self, by_tile: bool) -> float:
        vectors = PANEL // self._target.lanes
        if self._op.rounds:
            cycles = self._op.encoding.panels * self._tile(self.rows, vectors)
        else:  # in float32, whatever the precision, and in chains of sums that hide the instruction's latency
            step = self.rows * vectors / self._target.dot(FLOAT32).per_cycle
            step += (self.rows + vectors) * fitted.PACKED_LOAD
            cycles = self._op.encoding.panels * self._steps * step
        cycles += self._unpacking() + self._finishing(self.rows)
        cycles = cost.overlapped(cycles, self._first_fetch(), fitted.PREFETCHED_WEIGHTS_HIDDEN)
        items = ceil_div(self._op.encoding.columns, few_rows_width(self._op, by_tile))
        return cost.on_threads(self._workload, cycles, items) + self._preparing(self.rows)

    def many_rows(self, tiling: Tiling) -> float:
        workload = self._workload
        blocks = tiling.blocks
        rows = blocks.extent
        height, vectors = tiling.tile
        strips = tiling.groups * tiling.width // tiling.strip_width
        if workload.origin:  # the rows may as well be a few more or fewer, so half of a low tile is wasted on average
            cycles = strips * (rows / height + 1 / 4) * self._tile(height, vectors)
        else:
            heights = tile_counts(rows, height)
            cycles = strips * sum(count * self._tile(size, vectors) for size, count in heights)
        items = tiling.groups * (blocks.tiles if tiling.by_tile else blocks.count)
        unpacking = self._times_unpacked(tiling) * self._unpacking()
        cycles += strips * tiling.slabs * rows * vectors + unpacking + self._finishing(rows)
        if tiling.by_tile:
            cycles += items * fitted.TILE_ITEM

        # Each tile reads its slab, and each group its block's rows. `fetch` counts floats.
        size = self._dot.left.bytes / FLOAT32.bytes
        slab = tiling.slab_blocks * self._block_steps * tiling.width * size
        inputs = blocks.most_rows * self._steps * size
        slabs = tiling.slabs * tiling.groups * blocks.tiles
        reading = fitted.PANEL_REREAD * cost.fetch(workload, slab * slabs, slab * (1 + fitted.PACKED_SLAB_MARGIN))
        reading += cost.fetch(workload, rows * self._steps * size * tiling.groups, inputs + slab)
        reading += self._first_fetch(readers=blocks.count)
        cycles = cost.overlapped(cycles, reading, fitted.PREFETCHED_WEIGHTS_HIDDEN)
        fill = 1 if tiling.by_tile else rows / (blocks.count * blocks.largest)
        cycles = cost.on_threads(workload, cycles, items, fill)
        if cost.has_many_threads(workload):
            cycles += blocks.largest * self._steps * self._dot.left.bytes * fitted.FOREIGN_ROW_BYTE
        elif blocks.count < workload.threads:  # a thread then reads rows that others have written
            cycles += cost.exchange(workload, rows * (self._steps * size + self._op.columns) / blocks.count)
        return cycles + cost.on_threads(workload, self._preparing(rows), rows)

    def _times_unpacked(self, tiling: Tiling) -> float:
        """Single tiles share the one slab that their thread holds. A thread's share may end inside a group."""
        blocks = tiling.blocks
        if not tiling.by_tile:
            return blocks.count
        if tiling.slabs > 1:
            return blocks.tiles
        return min(blocks.count + self._workload.threads / tiling.groups, blocks.tiles)

    @staticmethod
    def prefetching(lines_ahead: int) -> float:
        """Return a factor that is least at the usual distance, so that another must be measured to win."""
        return 1 + fitted.PREFETCH_OVERHEAD * abs(log2(lines_ahead / USUAL_AHEAD))

    def _tile(self, rows: int, vectors: int) -> float:
        """Return the time of one tile over the whole depth."""
        target = self._target
        if not self._op.rounds:
            tile = RegisterTile(rows, vectors)
            cycles = product_cycles(tile, target, rows, vectors * target.lanes, self._steps, UNROLL, self._dot)
            if self._op.precision:
                cycles += self._op.encoding.blocks * (rows * vectors * fitted.PACKED_RESCALE + fitted.PACKED_BLOCK)
            return cycles
        dot = self._dot
        sums = rows * vectors
        words = self._block_steps // WORD * digits_of(self._op.encoding, dot)
        loads = vectors + rows / (target.lanes if dot.by_lane else 1)
        multiplying = sums * sum_registers(self._op, target) / dot.per_cycle
        word = max(multiplying, loads * fitted.LOAD, dot.latency)
        word += loads * fitted.PACKED_LOAD
        block = words * word + sums * fitted.PACKED_RESCALE + fitted.PACKED_BLOCK
        if not holds_totals(self._op, target, rows, vectors):
            block *= 1 + target.lanes * fitted.PACKED_MEMORY_TOTALS_OVERHEAD
        return self._op.encoding.blocks * block + fitted.TILE_START

    def _unpacking(self) -> float:
        if self._op.encoding.bits == FLOAT32.bits and not self._op.precision:
            return 0
        return self._vectors * self._steps / (WORD if self._op.rounds else 1) * fitted.PACKED_UNPACK

    def _preparing(self, rows: int) -> float:
        vectors = rows * round_up(self._steps, self._target.lanes) / self._target.lanes
        return vectors * (fitted.PACKED_ROUND if self._op.rounds or self._op.precision else 1)

    def _finishing(self, rows: int) -> float:
        return rows * self._vectors * epilogue_cycles(self._workload.variant)

    def _first_fetch(self, readers: int = 1) -> float:
        return cost.first_fetch(self._workload, self._weight_bytes / self._workload.element_bytes, readers)
