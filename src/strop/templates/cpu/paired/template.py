"""The knobs, the loops and the estimate of a paired product."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import Expr, constant, minimum
from strop.ir.loops import Packing, View, ceil_div, round_up
from strop.ir.sizes import is_open, maybe
from strop.templates import cost, fitted
from strop.templates.cpu.flat_product import flat_product, is_flat_product, is_patch_product
from strop.templates.cpu.held import Held
from strop.templates.cpu.paired.operands import HEAD_STEPS, UnitLength, front_size, pack, weighed
from strop.templates.cpu.paired.sums import PairedSums, paired_cycles, paired_tiles
from strop.templates.gates import apart_from_gate, ungated, ungated_workload
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles, is_float32
from strop.templates.register_tile import (
    Blocks,
    Panels,
    PrefetchRange,
    RegisterTile,
    block_sizes,
    product_traits,
    uneven_panels,
)
from strop.templates.rounding import RoundedRows, RowReader, row_cycles, strided
from strop.templates.template import Template, Workload, knob

# Below these, scaling the rows and the results costs more than is saved.
_LEAST_ROWS = 8
_LEAST_DEPTH = 32
_LEAST_COLUMNS = 32

_LEAST_BLOCK = 7  # rows
_MOST_BLOCK = 512
_AMPLIFICATION = 2  # of rounding errors


def _tiles(workload: Workload) -> list[RegisterTile]:
    product = flat_product(workload.task)
    return paired_tiles(workload.target, product.rows, product.columns)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(flat_product(workload.task).rows, least=_LEAST_BLOCK, most=_MOST_BLOCK)


def _next_rows(workload: Workload) -> list[bool]:
    return [False, True] if _has_far_inputs(workload) else [False]


def _has_far_inputs(workload: Workload) -> bool:
    """Whether the input and the output together outgrow a core's own cache."""
    variant = workload.variant
    return variant.inputs[0].type.nbytes + variant.output.type.nbytes > workload.target.l2_bytes / 2


@dataclass(frozen=True)
class PairedProduct(Template):
    """A matrix product or a 1x1 convolution that multiplies sums of inputs and weights, so that one multiplication
    serves two steps. That is faster where a processor has spare adders, and has more rounding error.

    for each block of rows and panel of columns (parallel):
        scale the block's rows and sum the products of their pairs, unless this thread has just done so
        for each tile of rows in the block: accumulate over pairs and plain steps, scale back, finish and store
    """

    template: ClassVar[str] = "paired"
    is_exact: ClassVar[bool] = False
    can_be_default: ClassVar[bool] = False
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "rows x vectors of columns held in registers")
    block: int = knob(_blocks, "rows that are scaled together, and use one panel before the next is taken")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")
    next_rows: bool = knob(_next_rows, "fetch the inputs of the next block ahead")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        variant = ungated(variant)
        is_product = is_flat_product(variant.task) or is_patch_product(variant)
        if not is_product or not is_float32(variant) or variant.has_blocks:
            return False
        weights = variant.inputs[1]
        if not weights.constant or weights.narrow or variant.task.op.is_exact or is_open(weights.type.size):
            return False
        product = flat_product(variant.task)
        if not maybe(product.rows >= _LEAST_ROWS):
            return False
        return product.depth >= _LEAST_DEPTH and product.columns >= _LEAST_COLUMNS

    @classmethod
    def choices(cls, workload: Workload) -> dict[str, Sequence[Hashable]]:
        return super().choices(ungated_workload(workload))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        with apart_from_gate(k, io) as (operands, gate):
            self._multiply(k, operands, gate)

    def _multiply(self, k: KernelBuilder, io: Operands, gate: View | None) -> None:
        product = flat_product(io.variant.task)
        lanes = io.target.lanes
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        panels = Panels(HEAD_STEPS + product.depth, product.columns, self.tile.vectors * lanes, lanes, dot=io.dot)
        first_panel = front_size(product.depth)
        packing = Packing(pack, (replace(product, row_shape=()), panels), first_panel + panels.size, FLOAT32)
        packed = k.packed(1, packing)
        scaled = RoundedRows(k, UnitLength(), lanes, blocks.most_rows, product.depth)
        held = Held(k)

        for block, panel_number in k.parallel(blocks.count, panels.count):
            first, end = map(k.let, blocks.rows(block))

            def source(row: Expr) -> RowReader:
                read = product.reader(k, io.inputs[0], first + row)
                if gate:
                    image, *_ = product.output_index(first + row, constant(0))
                    read = weighed(read, strided(k.pin(gate.at(image, 0, 0, 0), "gate"), gate.strides[CHANNEL]))
                return weighed(read, strided(packed))  # by the importance of each step

            with held.unless_it_is(block):
                scaled.round(0, end - first, source)
            for columns in k.tile(product.columns, panels.width, panel_number):
                panel = k.pin(packed + first_panel + panels.offset(0, columns), "panel")
                for tile, slot in blocks.each_tile(k, block):
                    top = k.let(tile.start - first, "top")
                    wanted = []
                    if self.next_rows:  # the panels share the rows that lie one block below the tile
                        share = ceil_div(tile.size * product.depth, panels.count)
                        below, _ = product.input(io.inputs[0], minimum(end + top, product.rows - 1))
                        wanted.append(PrefetchRange(below + panel_number * share, share))
                    next_panel = slot if self.prefetch else None
                    sums = PairedSums(k, (tile.size, columns.size), panel, panels, next_panel, io.target, wanted)
                    may_pair = k.let((packed + product.depth).load() > 0, "may_pair")
                    sums.multiply(scaled, [top + row for row in range(tile.size)], may_pair)
                    results = [
                        (vector, product.output_index(row, columns.start + column))
                        for number, row in enumerate(tile.indices())
                        for column, vector in sums.row(number)
                    ]
                    io.finish(results, product.column_axis)

    def error(self, workload: Workload) -> float:
        return workload.rounding_error * _AMPLIFICATION * sqrt(flat_product(ungated(workload.variant).task).depth)

    def work(self, workload: Workload) -> tuple[int, int]:
        flops, constant_bytes = super().work(workload)
        return flops * 2 // 3 if workload.target.has_spare_adders else flops, constant_bytes

    def traits(self, workload: Workload) -> dict[str, float]:
        workload = ungated_workload(workload)
        product = flat_product(workload.task)
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        return product_traits(workload, self.tile, blocks, product.depth, product.columns, workload.dot)

    def estimate(self, workload: Workload) -> float:
        workload = ungated_workload(workload)  # a gate adds next to nothing to the scaling of a row
        product = flat_product(workload.task)
        lanes = workload.target.lanes
        blocks = Blocks(product.rows, self.tile.rows, self.block)
        width = self.tile.vectors * lanes
        panels = ceil_div(product.columns, width)
        weights = product.depth * round_up(product.columns, lanes)
        block_inputs = blocks.largest * product.depth

        cycles = paired_cycles(self.tile, workload.target, product.rows, product.columns, product.depth)
        cycles += product.rows * ceil_div(product.columns, lanes) * epilogue_cycles(workload.variant)
        cycles += blocks.count * panels * fitted.WORK_ITEM
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        if self.next_rows:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD

        # Each tile reads its panel, each block all the weights, and each panel its block's inputs.
        tile_footprint = (width + self.tile.rows) * product.depth
        rereading = fitted.PANEL_REREAD * cost.fetch(workload, weights * blocks.tiles, tile_footprint)
        block_footprint = weights + 2 * block_inputs + blocks.largest * product.columns
        rereading += cost.fetch(workload, weights * (blocks.count - 1), block_footprint)
        rereading += cost.fetch(workload, product.rows * product.depth * panels, block_inputs + width * product.depth)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        cycles = cost.with_first_fetch(workload, cycles, weights, blocks.count, self.prefetch)
        cycles *= uneven_panels(workload, blocks, round_up(product.columns, lanes), width)
        multiplying = cost.on_threads(workload, cycles, blocks.count * panels)
        return multiplying + self._scaling_cycles(workload, blocks)

    def _scaling_cycles(self, workload: Workload, blocks: Blocks) -> float:
        """Return the time that the busiest thread spends on its rows. Threads that share a block each scale it."""
        product = flat_product(workload.task)
        lanes = workload.target.lanes
        is_contiguous = workload.variant.inputs[0].strides[product.column_axis] == 1
        one_row = row_cycles(UnitLength(), lanes, product.depth, is_contiguous)
        one_row += ceil_div(product.depth, lanes) * fitted.PAIRED_VECTOR + fitted.PAIRED_ROW
        written = fitted.SCRATCH_WRITE_FETCHES * product.depth
        one_row += cost.fetch(workload, written, blocks.largest * product.depth)
        own_blocks = ceil_div(blocks.count, workload.threads)
        waiting_blocks = 1 if self.next_rows else own_blocks
        waiting = workload.element_bytes * product.depth * fitted.FOREIGN_ROW_BYTE if _has_far_inputs(workload) else 0
        return (one_row * own_blocks + waiting * waiting_blocks) * product.rows / blocks.count
