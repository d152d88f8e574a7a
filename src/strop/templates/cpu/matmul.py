"""The matrix product, batched or not."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, constant, ravel, unravel, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.templates import cost
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.product import is_product, product_shapes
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


def _tiles(workload: Workload) -> list[RegisterTile]:
    _, rows, _, columns = product_shapes(workload.variant)
    return register_tiles(workload.target, prod(rows), columns)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(prod(product_shapes(workload.variant)[1]), least=6, most=4096)


@dataclass(frozen=True)
class TiledMatMul(Template):
    """Matrix product. A tile of rows by columns is summed in registers, from rows that are read in place and
    a packed panel of columns.

    for each matrix of the batch, block of rows and panel of columns (parallel):
        if b is not constant: pack the panel
        for each tile of rows in the block: accumulate over the depth, finish and store
    """

    template: ClassVar[str] = "matmul"

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob(_blocks, "rows that use one panel before the next is taken")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_product(variant)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        batch_shape, row_shape, depth, columns = product_shapes(io.variant)
        (a, b), lanes, is_constant = io.inputs[:2], io.target.lanes, io.variant.inputs[1].constant
        panels = Panels(depth, columns, self.tile.vectors * lanes, lanes)
        blocks = Blocks(prod(row_shape), self.tile.rows, self.block)
        if is_constant:
            weights = k.packed(1, Packing(_pack, (panels,), prod(b.shape[:-2]) * panels.size))
        else:
            weights = k.scratch("panel", depth * panels.width, "private")

        for *batch, block, number in k.parallel(*batch_shape, blocks.count, panels.count):
            leading = [*batch, *[constant(0)] * (len(row_shape) - 1)][len(io.output.shape) - len(b.shape) :]
            matrix = [at if size > 1 else constant(0) for at, size in zip(leading, b.shape)]
            for panel_columns in k.tile(columns, panels.width, number):
                if is_constant:
                    panel = k.pin(weights + panels.offset(ravel(matrix, b.shape[:-2]), panel_columns))
                else:
                    panel = _copy_panel(k, b.at(*matrix, 0, 0), b, panel_columns, weights, lanes)
                for span, turn in blocks.each_tile(k, block):
                    rows: list[tuple[Expr, ...]] = [(*batch, *unravel(at, row_shape)) for at in span.indices()]
                    prefetch = turn if self.prefetch and is_constant else None
                    sums = Sums(k, (span.size, panel_columns.size), panel, panels, prefetch, io.target)
                    starts = [a.at(*row[len(row) + 1 - len(a.shape) :], 0) for row in rows]
                    sums.accumulate(starts, depth, a.strides[-1], 0, self.unroll)
                    io.finish(sums.results(rows, panel_columns.start), len(io.output.shape) - 1)

    def traits(self, workload: Workload) -> dict[str, float]:
        _, rows, depth, columns = product_shapes(workload.variant)
        return product_traits(workload, self.tile, Blocks(prod(rows), self.tile.rows, self.block), depth, columns)

    def estimate(self, workload: Workload) -> float:
        batch_shape, row_shape, depth, columns = product_shapes(workload.variant)
        rows, lanes = prod(row_shape), workload.target.lanes
        blocks, width = Blocks(rows, self.tile.rows, self.block), self.tile.vectors * lanes
        panels, weights = ceil_div(columns, width), depth * round_up(columns, lanes)
        compute = product_cycles(self.tile, workload.target, rows, columns, depth, self.unroll)
        compute += rows * ceil_div(columns, lanes) * epilogue_cycles(workload.variant) + 20 * panels * blocks.count
        reread = 0.3 * cost.fetch(workload, weights * blocks.tiles, depth * (width + self.tile.rows))
        reread += cost.fetch(workload, weights * (blocks.count - 1), weights + blocks.most_rows * (depth + columns))
        reread += cost.fetch(workload, rows * depth * (panels - 1), depth * (blocks.most_rows + width))
        total = cost.overlapped(compute * (1.01 if self.prefetch else 1), reread, hidden=0.8)
        if workload.variant.inputs[1].constant:
            first = cost.first_fetch(workload, weights) * min(blocks.count, workload.threads)
            each = total / blocks.count
            total += cost.overlapped(each, first, hidden=0.85 if self.prefetch else 0.3) - each
        else:
            total += blocks.count * weights / (lanes if workload.variant.inputs[1].strides[-1] == 1 else 1)
        return cost.on_threads(workload, total * prod(batch_shape), prod(batch_shape) * blocks.count * panels)


def _copy_panel(k: KernelBuilder, matrix: Pointer, b: View, columns: Span, panel: Pointer, lanes: int) -> Pointer:
    width, (down, across) = round_up(columns.size, lanes), b.strides[-2:]
    for row in k.loop(b.shape[-2], name="row"):
        for column in range(0, width, lanes):
            source = matrix + row * down + (columns.start + column) * across
            values = source.load(min(lanes, columns.size - column), across)
            k.store(panel + row * width + column, with_lanes(values, lanes))
    return panel


def _pack(b: Array, panels: Panels) -> Array:
    return panels.pack(b.reshape(-1, *b.shape[-2:]))
