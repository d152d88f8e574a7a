"""The matrix product `a @ b`, batched or not."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import gcd, prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import unravel
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import is_open
from strop.templates import cost, fitted
from strop.templates.cpu.left_rows import SHARED_GROUP, LeftRows, PrivateRows, SharedRows, TileOfRows
from strop.templates.cpu.next_rows import NextRows, activation_bytes
from strop.templates.cpu.right_panels import panels_of, stored_dtype
from strop.templates.cpu.slabs import Slabs
from strop.templates.operands import Operands, epilogue_cycles, has_zero_point
from strop.templates.product import BatchedProduct, batched_product, is_integer_product, is_product
from strop.templates.register_tile import (
    Blocks,
    Panels,
    RegisterTile,
    block_sizes,
    product_cycles,
    product_traits,
    tiles_for_threads,
)
from strop.templates.rounding import MOST_DEPTH, ROUNDED_PRECISIONS, Rounding, rounding_of, row_cycles, scaling_cycles
from strop.templates.template import Template, Workload, knob

_LEAST_BLOCK = 6  # rows; one register tile
_MOST_BLOCK = 4096
_DEEP = 6144  # steps, from which a panel can outgrow the second-level cache
_SCALED_DEPTH = 2048  # the most steps that share a length: the error grows with the root of their number
_SLAB_MULTIPLE = 64  # steps, so that the slabs of a row are whole vectors
_WIDENING = 2  # cycles to copy one vector of narrow weights
_ROWS_FOR_SLABS = 24  # with fewer rows, few tiles share a panel, and slabs gain nothing


def _tiles(workload: Workload) -> list[RegisterTile]:
    product = batched_product(workload.task)
    return tiles_for_threads(workload, product.rows, product.columns)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(batched_product(workload.task).rows, least=_LEAST_BLOCK, most=_MOST_BLOCK)


def _slabs(workload: Workload) -> list[int]:
    """Many threads all wait for their first slab at once, so a short one pays at any depth."""
    product = batched_product(workload.task)
    if has_zero_point(workload.variant) or _is_scaled(workload.variant) or product.rows < _ROWS_FOR_SLABS:
        return [0]
    slabs = [2048, 1024] if product.depth >= _DEEP else []
    if cost.has_many_threads(workload):
        slabs += [slab for slab in (256, 128) if 2 * slab <= product.depth]
    return [0, *slabs]


def _next_rows(workload: Workload) -> list[bool]:
    return [False, True] if _has_far_activations(workload) else [False]


def _near(workload: Workload) -> list[bool]:
    """There is a choice only if the last cache is slow to answer. Otherwise a few rows always prefetch just ahead."""
    has_choice = _has_open_rows(workload) and workload.target.has_far_cache and workload.variant.inputs[1].constant
    return [False, True] if has_choice else [False]


def _shared(workload: Workload) -> list[bool]:
    return [False, True] if workload.task.precision else [False]


def _by_tile(workload: Workload) -> list[bool]:
    """Two threads can share any product evenly by its blocks and panels."""
    variant = workload.variant
    rounds_slabs_of_b = _is_scaled(variant) and not variant.inputs[1].constant and _depth(variant) > _SCALED_DEPTH
    return [False] if rounds_slabs_of_b else cost.on_many_threads(workload)


def _parts(workload: Workload) -> list[int]:
    """With a fixed number of rows, `block` alone can give any of these."""
    if not cost.has_many_threads(workload) or not _has_open_rows(workload):
        return [1]
    return [parts for parts in (1, 2, 3, 4, 8) if workload.threads % parts == 0]


def _has_open_rows(workload: Workload) -> bool:
    return is_open(batched_product(workload.kernel_variant.task).rows)


def _depth(variant: Variant) -> int:
    return batched_product(variant.task).depth


def _is_scaled(variant: Variant) -> bool:
    precision = variant.task.precision
    return precision is not None and precision.scaling != "none"


def _scaled_slab(variant: Variant) -> int:
    """Return how many steps share their scales, or 0 for all. A constant with zero points is never cut."""
    precision = variant.task.precision
    assert precision
    if precision.scaling == "range" and variant.inputs[1].constant:
        return 0
    depth = _depth(variant)
    if is_open(depth):
        return _SCALED_DEPTH
    return round_up(ceil_div(depth, ceil_div(depth, _SCALED_DEPTH)), _SLAB_MULTIPLE)


def _in_codes(workload: Workload, floats: int) -> int:
    """Return the room of some floats in the elements that estimates count."""
    return workload.task.output.dtype.nbytes(floats) // workload.element_bytes


def _has_far_activations(workload: Workload) -> bool:
    """Whether they outgrow a core's own cache or, with many threads, mostly lie in those of other cores."""
    return cost.has_many_threads(workload) or activation_bytes(workload.variant) > workload.target.l2_bytes / 2


@dataclass(frozen=True)
class TiledMatMul(Template):
    """Matrix product. A tile of rows by columns is summed in registers, from rows that are read in place and
    a packed panel of columns.

    for each matrix of the batch, block of rows and panel of columns (parallel, by single tiles if `by_tile`):
        in a narrow precision: round the block's rows, unless this thread has just done so
        if b is not constant: pack the panel, unless there are only a few rows
        for each tile of rows in the block: accumulate over the depth, finish and store
    """

    template: ClassVar[str] = "matmul"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = ROUNDED_PRECISIONS

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob(_blocks, "rows that use one panel before the next is taken")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")
    slab: int = knob(
        _slabs, "steps of a deep sum that all the block's tiles take before the next; 0 for all", least=0, default=0
    )
    next_rows: bool = knob(_next_rows, "fetch the next tile's rows of the input and the output ahead", default=False)
    near: bool = knob(_near, "let a few rows prefetch just ahead of their sums, and not the next panel", default=False)
    shared: bool = knob(_shared, "round the rows once for all threads, in a stage of their own", default=False)
    by_tile: bool = knob(_by_tile, "make each tile a work item, so that many threads have equal shares", default=False)
    parts: int = knob(_parts, "a number of which the blocks are a multiple, if there are rows enough", default=1)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_product(variant):
            return is_integer_product(variant)
        shares_scales_throughout = _is_scaled(variant) and not _scaled_slab(variant)
        return not shares_scales_throughout or _depth(variant) <= MOST_DEPTH

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        product = batched_product(io.variant.task)
        b = io.inputs[1]
        lanes = io.target.lanes
        column_axis = len(io.output.shape) - 1
        blocks = Blocks(product.rows, self.tile.rows, self.block, self.parts)
        dot = io.dot
        rounding = rounding_of(dot) if io.variant.task.precision else None
        has_totals = rounding.has_zero if rounding else has_zero_point(io.variant)
        panels = Panels(product.depth, product.columns, self.tile.vectors * lanes, lanes, None, dot, has_totals)
        slab_size = self._slab_size(io.variant)
        by_tile = self._is_by_tile(io.variant)
        b_panels = panels_of(k, io, panels, blocks, self.prefetch, rounding, slab_size, by_tile)
        sums_dtype = io.variant.task.output.dtype if rounding else dot.accumulator
        slabs = Slabs(k, panels, slab_size, blocks.most_rows, sums_dtype)
        a_rows = self._left_rows(k, io, rounding, blocks, slabs)

        for batch, block, panel_number, only in blocks.work_items(k, product.batch_shape, panels.count, by_tile):
            a_rows.prepare(batch, block)
            for columns in k.masked_tile(product.columns, panels.width, lanes, panel_number):
                panel = b_panels.panel(product.matrix_of(b, batch), columns, block)
                for slab in slabs.each(k):
                    column_scales = b_panels.start_slab(panel, slab, slabs.number(slab))
                    for span, slot in blocks.even_tiles(k, block, only):
                        tile = TileOfRows(batch, block, span, slab)
                        rows = [(*batch, *unravel(row, product.row_shape)) for row in span.indices()]
                        is_tail = is_open(product.rows) and span.size < self.tile.rows  # no rows follow it
                        prefetches_rows = self.next_rows and not is_tail
                        share = a_rows.share_of_next(tile, panel_number, panels.count)
                        ahead = NextRows(k, io, rows, columns, share).prefetch if prefetches_rows else None
                        own_slot = slot._replace(near=self.near)
                        for sums in b_panels.sums(panel, span.size, slab.start, slabs.panels, own_slot):
                            a_rows.centre(sums, tile)
                            sums.accumulate(a_rows.starts(tile), slab.size, a_rows.step_stride, 0, self.unroll, ahead)
                            a_rows.scale_back(sums, tile, column_scales)
                            with k.when(slabs.carry(k, sums, slab, span.start - blocks.rows(block)[0])):
                                io.finish(sums.results(rows, columns.start), column_axis, columns.active)

    def _left_rows(
        self, k: KernelBuilder, io: Operands, rounding: Rounding | None, blocks: Blocks, slabs: Slabs
    ) -> LeftRows:
        if rounding is None:
            return LeftRows(io)
        return SharedRows(k, io, rounding, slabs) if self.shared else PrivateRows(k, io, rounding, blocks, slabs)

    def _slab_size(self, variant: Variant) -> int:
        """Return the steps of a slab, or 0 for all. Where slabs change the rounding, no schedule chooses them."""
        if _is_scaled(variant):
            return _scaled_slab(variant)
        return 0 if has_zero_point(variant) else self.slab

    def _is_by_tile(self, variant: Variant) -> bool:
        """Slabs that a schedule chooses are of use only if the tiles of a block share them."""
        return self.by_tile and (_is_scaled(variant) or not self._slab_size(variant))

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, near=self.near and self.prefetch, by_tile=self._is_by_tile(workload.variant))

    def work(self, workload: Workload) -> tuple[int, int]:
        flops, constant_bytes = super().work(workload)
        b = workload.variant.inputs[1]
        stored = stored_dtype(workload.variant, workload.target)
        return flops, constant_bytes - b.type.nbytes + stored.nbytes(b.type.size)

    def traits(self, workload: Workload) -> dict[str, float]:
        product = batched_product(workload.task)
        blocks = Blocks(product.rows, self.tile.rows, self.block, self.parts)
        return product_traits(workload, self.tile, blocks, product.depth, product.columns, workload.dot)

    def estimate(self, workload: Workload) -> float:
        product = batched_product(workload.task)
        lanes = workload.target.lanes
        blocks = Blocks(product.rows, self.tile.rows, self.block, self.parts)
        panels = ceil_div(product.columns, self.tile.vectors * lanes)
        weights = product.depth * round_up(product.columns, lanes)
        matrices = prod(product.batch_shape)
        by_tile = self._is_by_tile(workload.variant)
        # How often each panel is started. Single tiles share that, unless one thread's share ends inside the panel.
        starts = min(blocks.count + workload.threads / (matrices * panels), blocks.tiles) if by_tile else blocks.count

        depth = self._slab_depth(workload)
        cycles = product_cycles(
            self.tile, workload.target, blocks.extent, product.columns, depth, self.unroll, workload.dot
        )
        if depth < product.depth:
            cycles += blocks.extent * ceil_div(product.columns, lanes)  # for the sums of the earlier slabs
            cycles *= product.depth / depth
        finishing = epilogue_cycles(workload.variant) + self._scaling_cycles(workload, product)
        cycles += blocks.extent * ceil_div(product.columns, lanes) * finishing
        items = panels * (blocks.tiles if by_tile else blocks.count)
        cycles += items * (fitted.WORK_ITEM + fitted.TILE_ITEM if self.by_tile else fitted.WORK_ITEM)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        if self.next_rows:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        if self.near:  # many threads have a few tiles each even in a large product, which needs all of the next panel
            gains = workload.target.needs_one_stream and not cost.has_many_threads(workload)
            cycles *= 1 - fitted.NEAR_PREFETCH if gains else 1 + fitted.NEAR_PREFETCH
        rereading = self._reread_cycles(workload, product, blocks, panels, weights)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        b = workload.variant.inputs[1]
        stored = stored_dtype(workload.variant, workload.target)
        if b.constant:
            if stored != workload.dot.right and blocks.tiles > 1:
                cycles += starts * weights / lanes * _WIDENING
            fetched = weights * stored.bits / workload.dot.right.bits
            cycles = cost.with_first_fetch(workload, cycles, fetched, blocks.count, self.prefetch)
        else:
            copied_at_once = lanes if b.strides[-1] == 1 else 1
            passes = fitted.ROUNDED_COPY_PASSES if _is_scaled(workload.variant) else 1
            is_kept = workload.task.precision and panels == 1 and depth == product.depth
            copies = min(blocks.count, workload.threads) if is_kept else starts
            cycles += copies * passes * weights / copied_at_once
        cycles = cycles * matrices + self._wait_for_rows(workload, blocks)
        cycles += self._cold_start_cycles(workload, product, blocks, panels)
        item_rows = min(blocks.tile, blocks.extent) if by_tile else blocks.largest
        fill = blocks.extent * ceil_div(product.columns, lanes) / (items * item_rows * self.tile.vectors)
        multiplying = cost.on_threads(workload, cycles, matrices * items, fill if panels > 1 else 1)
        return multiplying + self._rounding_cycles(workload, product, blocks)

    def _cold_start_cycles(self, workload: Workload, product: BatchedProduct, blocks: Blocks, panels: int) -> float:
        """Return the time that many threads wait, in all, for their first panel and for rows that others wrote."""
        if not cost.has_many_threads(workload):
            return 0
        by_tile = self._is_by_tile(workload.variant)
        matrices = prod(product.batch_shape)
        threads = min(workload.threads, matrices * panels * (blocks.tiles if by_tile else blocks.count))
        rows = blocks.largest * max(min(threads, matrices * blocks.count * panels), matrices * blocks.count)

        steps: float = product.depth
        if by_tile:
            steps *= 1 - fitted.STOLEN_START_HIDDEN
        elif self.prefetch and workload.variant.inputs[1].constant:
            steps -= (product.depth - self._slab_depth(workload)) * fitted.LATER_SLABS_HIDDEN
        panel = steps * min(self.tile.vectors * workload.target.lanes, product.columns)
        panel_byte = fitted.FIRST_PANEL_BYTE
        if workload.variant.inputs[1].constant:  # threads that start on the same panel get it from memory only once
            panel_byte += min(threads // gcd(threads, blocks.count), matrices * panels) * fitted.SHARED_MEMORY_BYTE
        cycles = rows * product.depth * fitted.FOREIGN_ROW_BYTE + threads * panel * panel_byte
        return cycles * workload.element_bytes

    def _scaling_cycles(self, workload: Workload, product: BatchedProduct) -> float:
        """Return the time to turn one vector of sums into float32, in all the slabs."""
        if not workload.task.precision:
            return 0
        return scaling_cycles(rounding_of(workload.dot)) * ceil_div(product.depth, self._slab_depth(workload))

    def _rounding_cycles(self, workload: Workload, product: BatchedProduct, blocks: Blocks) -> float:
        """Return the time that the busiest thread spends on rounding rows."""
        if not workload.task.precision:
            return 0
        matrices = prod(product.batch_shape)
        rows = matrices * product.rows
        is_contiguous = workload.variant.inputs[0].strides[-1] in (0, 1)
        cycles = rows * row_cycles(rounding_of(workload.dot), workload.target.lanes, product.depth, is_contiguous)
        if self.shared:
            codes = rows * product.depth
            cycles += fitted.SCRATCH_WRITE_FETCHES * cost.fetch(workload, codes, _in_codes(workload, codes) + codes)
            cycles = cost.on_threads(workload, cycles, matrices * ceil_div(product.rows, SHARED_GROUP))
            return cycles + cost.exchange(workload, codes) / workload.threads + fitted.WORK_ITEM
        if not workload.variant.inputs[1].constant:  # it often has too few columns to hide the rows' traffic
            block_codes = blocks.largest * product.depth
            footprint = 2 * _in_codes(workload, block_codes) + block_codes  # with the next block
            cycles += cost.fetch(workload, rows * product.depth * fitted.SCRATCH_WRITE_FETCHES, footprint)
        all_blocks = matrices * blocks.count
        return cycles * ceil_div(all_blocks, workload.threads) / all_blocks

    def _wait_for_rows(self, workload: Workload, blocks: Blocks) -> float:
        """Return the wait that `next_rows` would save. No tile prefetches for the first."""
        if self.next_rows or not workload.target.has_far_cache or not _has_far_activations(workload):
            return 0
        return activation_bytes(workload.variant) * fitted.FAR_ROWS_BYTE * (1 - 1 / blocks.tiles)

    def _slab_depth(self, workload: Workload) -> int:
        depth = _depth(workload.variant)
        return min(self._slab_size(workload.variant) or depth, depth)

    def _reread_cycles(
        self, workload: Workload, product: BatchedProduct, blocks: Blocks, panels: int, weights: int
    ) -> float:
        """Return the time to fetch what has left the first-level cache when it is used again."""
        depth = product.depth if self._is_by_tile(workload.variant) else self._slab_depth(workload)
        panel_size = depth * self.tile.vectors * workload.target.lanes
        tile_inputs = self.tile.rows * depth
        block_inputs = blocks.largest * product.depth
        block_outputs = blocks.largest * product.columns
        if workload.task.precision:  # floats pass through the cache too
            block_outputs = _in_codes(workload, block_outputs + block_inputs)

        # Each tile reads its panel, each block all the weights, and each panel its block's inputs.
        cycles = fitted.PANEL_REREAD * cost.fetch(workload, weights * blocks.tiles, panel_size + tile_inputs)
        cycles += cost.fetch(workload, weights * (blocks.count - 1), weights + block_inputs + block_outputs)
        return cycles + cost.fetch(workload, blocks.extent * product.depth * (panels - 1), block_inputs + panel_size)
