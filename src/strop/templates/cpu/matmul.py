"""The matrix product `a @ b`, batched or not."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Piece
from strop.ir.dtypes import DType
from strop.ir.expr import TRUE, Expr, clamp, constant, unravel
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import greatest, is_open, maybe
from strop.templates import cost, fitted
from strop.templates.cpu.next_rows import NextRows, activation_bytes
from strop.templates.cpu.right_panels import panels_of, stored_dtype
from strop.templates.operands import Operands, epilogue_cycles, has_zero_point
from strop.templates.product import BatchedProduct, batched_product, is_integer_product, is_product, row_start
from strop.templates.register_tile import (
    Blocks,
    Panels,
    RegisterTile,
    Sums,
    block_sizes,
    product_cycles,
    product_traits,
    register_tiles,
)
from strop.templates.template import Template, Workload, knob

_DEEP = 6144  # steps, from which a panel can outgrow the second-level cache
_WIDENING = 2  # cycles to copy one vector of narrow weights
_ROWS_FOR_SLABS = 24  # fewer hardly read a panel twice


def _tiles(workload: Workload) -> list[RegisterTile]:
    product = batched_product(workload.task)
    return register_tiles(workload.target, product.rows, product.columns, workload.dot)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(batched_product(workload.task).rows, least=6, most=4096)


def _slabs(workload: Workload) -> list[int]:
    product = batched_product(workload.task)
    is_deep = product.depth >= _DEEP and not has_zero_point(workload.variant)
    return [0, 2048, 1024] if is_deep and product.rows >= _ROWS_FOR_SLABS else [0]


def _next_rows(workload: Workload) -> list[bool]:
    return [False, True] if _has_large_activations(workload) else [False]


def _near(workload: Workload) -> list[bool]:
    """Without a far cache, a few rows always fetch near."""
    is_open_product = workload.origin and is_open(batched_product(workload.origin[0].task).rows)
    has_choice = is_open_product and workload.target.has_far_cache and workload.variant.inputs[1].constant
    return [False, True] if has_choice else [False]


def _has_large_activations(workload: Workload) -> bool:
    return activation_bytes(workload.variant) > workload.target.l2_bytes / 2


@dataclass(frozen=True)
class TiledMatMul(Template):
    """Matrix product. A tile of rows by columns is summed in registers, from rows that are read in place and
    a packed panel of columns.

    for each matrix of the batch, block of rows and panel of columns (parallel):
        if b is not constant: pack the panel, unless there are only a few rows
        for each tile of rows in the block: accumulate over the depth, finish and store
    """

    template: ClassVar[str] = "matmul"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob(_blocks, "rows that use one panel before the next is taken")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")
    slab: int = knob(_slabs, "steps of a deep sum that all the block's tiles take before the next; 0 for all", 0, 0)
    next_rows: bool = knob(_next_rows, "fetch the next tile's rows of the input and the output ahead", default=False)
    near: bool = knob(_near, "let a few rows prefetch just ahead of their sums, and not the next panel", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_product(variant) or is_integer_product(variant)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        product = batched_product(io.variant.task)
        a, b = io.inputs[:2]
        lanes = io.target.lanes
        column_axis = len(io.output.shape) - 1
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        zero = io.zero_point
        dot = Workload(io.variant, io.target).dot
        width = self.tile.vectors * lanes
        panels = Panels(product.depth, product.columns, width, lanes, dot=dot, has_totals=zero is not None)
        b_panels = panels_of(k, io, panels, blocks, self.prefetch)
        slabs = _Slabs(k, panels, self.slab, blocks.most_rows, dot.accumulator)

        for *batch, block, panel_number in k.parallel(*product.batch_shape, blocks.count, panels.count):
            for columns in k.masked_tile(product.columns, panels.width, lanes, panel_number):
                panel = b_panels.panel(product.matrix_of(b, batch), columns, block)
                for slab in slabs.each(k):
                    for tile, slot in blocks.even_tiles(k, block):
                        rows = [(*batch, *unravel(row, product.row_shape)) for row in tile.indices()]
                        inputs = [row_start(a, row) + slab.start * a.strides[-1] for row in rows]
                        is_tail = is_open(product.rows) and tile.size < self.tile.rows  # no rows follow it
                        prefetches_rows = self.next_rows and not is_tail
                        ahead = NextRows(k, io, rows, columns).prefetch if prefetches_rows else None
                        for sums in b_panels.sums(
                            panel, tile.size, slab.start, slabs.panels, slot._replace(near=self.near)
                        ):
                            if zero is not None:
                                sums.centre(zero)
                            sums.accumulate(inputs, slab.size, a.strides[-1], 0, self.unroll, ahead)
                            with k.when(slabs.carry(k, sums, slab, tile.start - blocks.rows(block)[0])):
                                io.finish(sums.results(rows, columns.start), column_axis, columns.active)

    def code_key(self, workload: Workload) -> Hashable:
        return self if self.prefetch else replace(self, near=False)

    def work(self, workload: Workload) -> tuple[int, int]:
        flops, constant_bytes = super().work(workload)
        b = workload.variant.inputs[1]
        return flops, constant_bytes - b.type.nbytes + stored_dtype(b, workload.target).nbytes(b.type.size)

    def traits(self, workload: Workload) -> dict[str, float]:
        product = batched_product(workload.task)
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        return product_traits(workload, self.tile, blocks, product.depth, product.columns, workload.dot)

    def estimate(self, workload: Workload) -> float:
        product = batched_product(workload.task)
        lanes = workload.target.lanes
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        panels = ceil_div(product.columns, self.tile.vectors * lanes)
        weights = product.depth * round_up(product.columns, lanes)

        depth = self._slab_depth(product)
        cycles = product_cycles(
            self.tile, workload.target, blocks.extent, product.columns, depth, self.unroll, workload.dot
        )
        if depth < product.depth:
            cycles += blocks.extent * ceil_div(product.columns, lanes)  # for the sums of the earlier slabs
            cycles *= product.depth / depth
        cycles += blocks.extent * ceil_div(product.columns, lanes) * epilogue_cycles(workload.variant)
        cycles += panels * blocks.count * fitted.WORK_ITEM
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        if self.next_rows:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        if self.near:
            cycles *= 1 - fitted.NEAR_PREFETCH if workload.target.needs_one_stream else 1 + fitted.NEAR_PREFETCH
        rereading = self._reread_cycles(workload, product, blocks, panels, weights)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        b = workload.variant.inputs[1]
        stored = stored_dtype(b, workload.target)
        if b.constant:
            if stored != workload.dot.right and blocks.tiles > 1:
                cycles += blocks.count * weights / lanes * _WIDENING
            fetched = weights * stored.bits / workload.dot.right.bits
            cycles = cost.with_first_fetch(workload, cycles, fetched, blocks.count, self.prefetch)
        else:
            copied_at_once = lanes if b.strides[-1] == 1 else 1
            cycles += blocks.count * weights / copied_at_once
        matrices = prod(product.batch_shape)
        cycles = cycles * matrices + self._wait_for_rows(workload, blocks)
        return cost.on_threads(workload, cycles, matrices * blocks.count * panels)

    def _wait_for_rows(self, workload: Workload, blocks: Blocks) -> float:
        """Return the wait that `next_rows` would save. No tile prefetches for the first."""
        if self.next_rows or not workload.target.has_far_cache or not _has_large_activations(workload):
            return 0
        return activation_bytes(workload.variant) * fitted.FAR_ROWS_BYTE * (1 - 1 / blocks.tiles)

    def _slab_depth(self, product: BatchedProduct) -> int:
        return min(self.slab or product.depth, product.depth)

    def _reread_cycles(
        self, workload: Workload, product: BatchedProduct, blocks: Blocks, panels: int, weights: int
    ) -> float:
        """Return the time to fetch what has left the first-level cache when it is used again."""
        panel_size = self._slab_depth(product) * self.tile.vectors * workload.target.lanes
        tile_inputs = self.tile.rows * self._slab_depth(product)
        block_inputs = blocks.most_rows * product.depth
        block_outputs = blocks.most_rows * product.columns

        # Each tile reads its panel, each block all the weights, and each panel its block's inputs.
        cycles = fitted.PANEL_REREAD * cost.fetch(workload, weights * blocks.tiles, panel_size + tile_inputs)
        cycles += cost.fetch(workload, weights * (blocks.count - 1), weights + block_inputs + block_outputs)
        return cycles + cost.fetch(workload, blocks.extent * product.depth * (panels - 1), block_inputs + panel_size)


class _Slabs:
    """Cuts the depth into slabs, each of whose weights stay in the cache while all the tiles of a block use them."""

    def __init__(self, k: KernelBuilder, panels: Panels, size: int, rows: int, dtype: DType) -> None:
        self._depth = panels.depth
        self._size = round_up(size, panels.products)
        self._is_cut = size > 0 and not panels.has_totals and maybe(self._size < panels.depth)
        self.panels = replace(panels, depth=self._size) if self._is_cut else panels  # as one slab sees them
        self._earlier = k.scratch("earlier", rows * panels.width if self._is_cut else 0, "private", dtype)

    def each(self, k: KernelBuilder) -> Iterator[Piece]:
        if not self._is_cut:
            yield Piece(constant(0), self._depth)
            return
        for number in k.loop(greatest(ceil_div(self._depth, self._size), 1), name="slab"):
            start = number * self._size
            yield Piece(start, k.let(clamp(self._depth - start, 0, self._size), "steps"))

    def carry(self, k: KernelBuilder, sums: Sums, slab: Piece, first_row: Expr) -> Expr:
        """Add the earlier slabs' sums to a tile's, and keep the result. Return whether the sums are complete."""
        if not self._is_cut:
            return TRUE
        places = [
            (register, self._earlier + (first_row + row) * self.panels.width + number * sums.lanes)
            for row, registers in enumerate(sums.registers)
            for number, register in enumerate(registers)
        ]
        with k.when(slab.start > 0):
            for register, place in places:
                k.assign(register, register + place.load(sums.lanes))
        for register, place in places:
            k.store(place, register)
        return slab.start + self._size >= self._depth
