"""Products with constant weights, by Strassen's seven multiplications for eight.

Each matrix is seen as a square of 2x2 parts. Sums of the input's parts are the seven *left factors*, and sums of the
weights' parts are the seven *right factors*. Their seven products add up to the four parts of the result. With two
levels, the squares are 4x4 and there are 49 factors.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import sqrt
from typing import Any, ClassVar, TypeAlias

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, constant, minimum, static, with_lanes
from strop.ir.loops import Array, Packing, ceil_div, round_up
from strop.ir.sizes import maybe
from strop.templates import cost, fitted
from strop.templates.cpu.flat_product import FlatProduct, flat_product, is_flat_product
from strop.templates.operands import Operands, epilogue_cycles, has_plain_inputs
from strop.templates.register_tile import (
    Blocks,
    Panels,
    RegisterTile,
    Sums,
    block_sizes,
    product_cycles,
    product_traits,
    register_tiles,
    stacked_matrices,
)
from strop.templates.template import Template, Workload, knob

Square: TypeAlias = Sequence[Sequence[Any]] | Array  # of vectors or of arrays, with 1, 2 or 4 on a side

# Below these, the additions cost more than is saved.
_LEAST_ROWS = 16
_LEAST_DEPTH = 96
_LEAST_COLUMNS = 64

_LEAST_BLOCK = 24  # rows
_MOST_BLOCK = 1024
_UNROLL = 4
_AMPLIFICATION = 2.5  # of rounding errors, by each level


def _levels(workload: Workload) -> list[int]:
    product = flat_product(workload.task)
    is_large = product.rows >= 4 * _LEAST_ROWS and product.depth >= 2 * _LEAST_DEPTH
    return [1, 2] if is_large and product.columns >= 2 * _LEAST_COLUMNS else [1]


def _tiles(workload: Workload) -> list[RegisterTile]:
    product = flat_product(workload.task)
    return register_tiles(workload.target, ceil_div(product.rows, 2), ceil_div(product.columns, 2), workload.dot)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(flat_product(workload.task).rows, least=_LEAST_BLOCK, most=_MOST_BLOCK)


@dataclass(frozen=True)
class Strassen(Template):
    """Strassen's matrix product, also for 1x1 convolutions. Rows, depth and columns are each cut in two, and seven
    products of sums do the work of eight, with more rounding error. A second level does the same to each of those.

    for each block of rows and share of the columns (parallel):
        add up the block's left factors
        for each panel of columns:
            for each factor: multiply by the weights' factor, which was made at compile time, in register tiles
            add up the products, finish and store
    """

    template: ClassVar[str] = "strassen"
    is_exact: ClassVar[bool] = False
    can_be_default: ClassVar[bool] = False
    mixes_rows: ClassVar[bool] = True  # neighbouring rows are added before they are multiplied
    handles_open_sizes: ClassVar[bool] = True

    levels: int = knob(_levels, "times that the matrices are cut in two")
    tile: RegisterTile = knob(_tiles, "rows x vectors of one factor's product held in registers")
    block: int = knob(_blocks, "rows whose factors are made and multiplied together")
    shares: int = knob([1, 2, 4, 8, 16], "work items that divide the columns of one block")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_flat_product(variant.task) or not has_plain_inputs(variant) or variant.has_blocks:
            return False
        if not variant.inputs[1].constant or variant.task.op.is_exact:
            return False
        if variant.inputs[1].narrow:  # 16 bits would not hold the sums of its weights
            return False
        product = flat_product(variant.task)
        if not maybe(product.rows >= _LEAST_ROWS):
            return False
        has_large_weights = product.depth >= _LEAST_DEPTH and product.columns >= _LEAST_COLUMNS
        return has_large_weights and product.depth % 4 == 0  # so that two levels divide it

    @property
    def side(self) -> int:
        """The parts along one side of a square."""
        return 1 << self.levels

    @property
    def factors(self) -> int:
        return int(7**self.levels)

    def row_blocks(self, product: FlatProduct) -> Blocks:
        """Return the blocks of the factors' rows, each of which stands for `side` neighbouring rows of the input."""
        return Blocks(ceil_div(product.rows, self.side), self.tile.rows, ceil_div(self.block, self.side))

    def weight_count(self, product: FlatProduct, lanes: int) -> int:
        """Return the elements in all the right factors, with columns padded to whole vectors."""
        return self.factors * product.depth // self.side * round_up(ceil_div(product.columns, self.side), lanes)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        kernel = _StrassenKernel(k, io, self)
        columns = kernel.product.columns
        panel_width = self.side * self.tile.vectors * io.target.lanes
        panels = ceil_div(columns, panel_width)
        shares = min(self.shares, panels)

        for block, share in k.parallel(kernel.blocks.count, shares):
            first, end = map(k.let, kernel.blocks.rows(block))
            for row in k.loop(end, first, "row"):
                kernel.make_left_factors(row, first)
            first_panel = k.let(share * panels // shares)
            end_panel = k.let((share + 1) * panels // shares)
            for panel in k.tiles(columns, panel_width, first_panel, end_panel, name="panel"):
                for factor in k.loop(self.factors, name="factor"):
                    kernel.multiply(factor, block, first, panel)
                for row in k.loop(end, first, "row"):
                    kernel.finish(row, first, panel)

    def error(self, workload: Workload) -> float:
        return workload.rounding_error * _AMPLIFICATION**self.levels * sqrt(flat_product(workload.task).depth)

    def work(self, workload: Workload) -> tuple[int, int]:
        flops = workload.task.flops * self.factors // self.side**3
        return flops, self.weight_count(flat_product(workload.task), lanes=1) * workload.element_bytes

    def traits(self, workload: Workload) -> dict[str, float]:
        product = flat_product(workload.task)
        blocks = self.row_blocks(product)
        depth = product.depth // self.side
        block_bytes = self.factors * blocks.most_rows * depth * workload.element_bytes
        _, weight_bytes = self.work(workload)
        columns = ceil_div(product.columns, self.side)
        return product_traits(workload, self.tile, blocks, depth, columns, workload.dot) | {
            "blocks_a_thread": blocks.count * self.shares / workload.threads,
            "block_in_l2": block_bytes / workload.target.l2_bytes,
            "weights_in_l2": weight_bytes / workload.target.l2_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        product = flat_product(workload.task)
        lanes = workload.target.lanes
        blocks = self.row_blocks(product)
        depth = product.depth // self.side
        columns = ceil_div(product.columns, self.side)
        width = self.tile.vectors * lanes
        panels = ceil_div(columns, width)
        shares = min(self.shares, panels)
        factor_rows = self.factors * blocks.extent
        block_factors = self.factors * blocks.most_rows * depth
        panel_scratch = self.factors * (blocks.most_rows + depth) * width  # its products and its weights

        making_factors = factor_rows * depth / lanes * fitted.STRASSEN_FACTOR
        making_factors += fitted.SCRATCH_WRITE_FETCHES * cost.fetch(workload, factor_rows * depth, block_factors)
        finishing = factor_rows * ceil_div(columns, lanes) * fitted.STRASSEN_PRODUCT
        finishing += blocks.extent * panels * fitted.STRASSEN_ROW
        finishing += cost.fetch(workload, factor_rows * columns, panel_scratch)
        finishing += workload.task.output.size / lanes * epilogue_cycles(workload.variant)
        multiplying = self._multiply_cycles(workload, product, blocks, panels, block_factors + panel_scratch)
        cycles = shares * making_factors + multiplying + finishing

        items = blocks.count * shares
        if items <= workload.threads:  # all wait for the thread that has the most panels
            cycles *= ceil_div(panels, shares) * shares / panels
        return cost.on_threads(workload, cycles, items)

    def _multiply_cycles(
        self, workload: Workload, product: FlatProduct, blocks: Blocks, panels: int, footprint: int
    ) -> float:
        target = workload.target
        depth = product.depth // self.side
        columns = ceil_div(product.columns, self.side)
        cycles = self.factors * product_cycles(self.tile, target, blocks.extent, columns, depth, _UNROLL, workload.dot)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        reading_factors = cost.fetch(workload, panels * self.factors * blocks.extent * depth, footprint)
        one_block = cost.overlapped(cycles, reading_factors, fitted.REREAD_HIDDEN) / blocks.count

        # Every block reads all the weights. After each thread's first block, they are in the last cache at worst.
        weights = self.weight_count(product, target.lanes)
        in_last_cache = target.l3_bytes * (1 - fitted.L3_MARGIN) / workload.element_bytes
        rereading = cost.fetch(workload, weights, min(weights + footprint, in_last_cache))
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch else fitted.WEIGHTS_HIDDEN
        first_blocks = min(blocks.count, workload.threads)
        first_fetch = cost.first_fetch(workload, weights, first_blocks) / first_blocks
        first_block = cost.overlapped(one_block, first_fetch, hidden)
        later_block = cost.overlapped(one_block, rereading, hidden)
        return first_blocks * first_block + (blocks.count - first_blocks) * later_block


class _StrassenKernel:
    """Emits the three parts of the algorithm. A `row` is one of the factors, and `first` the first of its block."""

    def __init__(self, k: KernelBuilder, io: Operands, schedule: Strassen) -> None:
        self.k = k
        self.io = io
        self.schedule = schedule
        self.side = schedule.side
        self.lanes = io.target.lanes
        self.product = flat_product(io.variant.task)
        self.depth = self.product.depth // self.side  # of one factor
        self.blocks = schedule.row_blocks(self.product)

        width = schedule.tile.vectors * self.lanes
        settings = (replace(self.product, row_shape=()), self.side, width, self.lanes)
        weight_count = schedule.weight_count(self.product, self.lanes)
        self.weights = k.packed(1, Packing(_pack, settings, weight_count, io.dot.right))
        rows = self.blocks.most_rows
        self.left_factors = stacked_matrices(k, "factors", schedule.factors, rows, self.depth, dtype=io.dot.left)
        self.products = stacked_matrices(k, "products", schedule.factors, rows, width, dtype=io.dot.accumulator)

    def make_left_factors(self, row: Expr, first: Expr) -> None:
        k = self.k
        inputs = [self.product.input(self.io.inputs[0], input_row) for input_row in self._input_rows(row)]
        inputs = [(k.pin(start), stride) for start, stride in inputs]
        destination = k.pin(self.left_factors.at(0, 0, row - first, 0))
        for span in k.overlapping_tiles(self.depth, self.lanes):
            steps = [span.start + part * self.depth for part in range(self.side)]
            square = [
                [k.let((start + at * stride).load(span.size, stride)) for at in steps] for start, stride in inputs
            ]
            for number, factor in enumerate(_left_factors(square)):
                k.store(destination + number * self.left_factors.strides[1] + span.start, factor)

    def multiply(self, factor: Expr, block: Expr, first: Expr, columns: Span) -> None:
        k = self.k
        width = self._factor_width(columns)
        panels = Panels(self.depth, width, width, self.lanes, dot=self.io.dot)
        earlier_columns = columns.start // self.side * self.schedule.factors + factor * width
        panel = k.pin(self.weights + earlier_columns * self.depth, "panel")
        for tile, slot in self.blocks.each_tile(k, block):
            rows = [row - first for row in tile.indices()]
            next_panel = slot if self.schedule.prefetch else None
            sums = Sums(k, (tile.size, width), panel, panels, next_panel, self.io.target)
            sums.accumulate([self.left_factors.at(0, factor, row, 0) for row in rows], self.depth, 1, 0, _UNROLL)
            for value, (row, column) in sums.results([[row] for row in rows], constant(0)):
                k.store(self.products.at(0, factor, row, column), value)

    def finish(self, row: Expr, first: Expr, columns: Span) -> None:
        """Add up one row of the products, apply the epilogue, and store `side` rows of the output."""
        k = self.k
        lanes = self.lanes
        output_rows = self._input_rows(row)
        start = k.pin(self.products.at(0, 0, row - first, 0))
        products = [start + factor * self.products.strides[1] for factor in range(self.schedule.factors)]
        width = self._factor_width(columns)
        is_whole = columns.size == width * self.side
        # A panel with padding is unrolled, since its vectors differ in size.
        vectors = k.loop(width // lanes, name="vector") if is_whole else map(constant, range(width // lanes))
        for vector in vectors:
            square = _combine([k.let((product + vector * lanes).load(lanes)) for product in products])
            results = []
            for (down, across), value in np.ndenumerate(square):
                column = vector * lanes + across * width
                size = lanes if is_whole else min(lanes, columns.size - (static(column) or 0))
                if size > 0:
                    index = self.product.output_index(output_rows[down], columns.start + column)
                    results.append((with_lanes(value, size), index))
            self.io.finish(results, self.product.column_axis)

    def _input_rows(self, row: Expr) -> list[Expr]:
        """Return the rows that one row of the factors stands for. The input's last row replaces any beyond it."""
        last = self.product.rows - 1
        return [self.k.let(minimum(row * self.side + part, last), "row") for part in range(self.side)]

    def _factor_width(self, columns: Span) -> int:
        return round_up(ceil_div(columns.size, self.side), self.lanes)


def _quarters(square: Square) -> list[Array]:
    """Return the top left, top right, bottom left and bottom right, as arrays of objects that add cell by cell."""
    side = len(square)
    cells = np.empty((side, side), object)
    for row, column in np.ndindex(cells.shape):
        cells[row, column] = square[row][column]
    half = side // 2
    return [cells[row : row + half, column : column + half] for row in (0, half) for column in (0, half)]


def _left_factors(square: Square) -> list[Any]:
    if len(square) == 1:
        return [square[0][0]]
    a, b, c, d = _quarters(square)
    return [factor for part in (a + d, c + d, a, d, a + b, c - a, b - d) for factor in _left_factors(part)]


def _right_factors(square: Square) -> list[Any]:
    if len(square) == 1:
        return [square[0][0]]
    a, b, c, d = _quarters(square)
    return [factor for part in (a + d, a, b - d, c - a, d, a + b, c + d) for factor in _right_factors(part)]


def _combine(products: Sequence[Expr]) -> Array:
    """Return the square of results, from the products of the left and right factors."""
    if len(products) == 1:
        return np.full((1, 1), products[0], object)
    seventh = len(products) // 7
    m1, m2, m3, m4, m5, m6, m7 = (_combine(products[at : at + seventh]) for at in range(0, len(products), seventh))
    return np.block([[(m1 + m4) + (m7 - m5), m3 + m5], [m2 + m4, (m1 - m2) + (m3 + m6)]])


def _pack(weights: Array, product: FlatProduct, side: int, width: int, lanes: int) -> Array:
    """Return the right factors, ordered by panel, factor, depth and column."""
    matrix = product.matrix(weights)
    last_columns = product.columns % (side * width)
    whole_columns = product.columns - last_columns
    last_width = round_up(ceil_div(last_columns, side), lanes)
    last_panel = np.pad(matrix[:, whole_columns:], [(0, 0), (0, side * last_width - last_columns)])

    packed = []
    for panels, factor_width in ((matrix[:, :whole_columns], width), (last_panel, last_width)):
        if panels.size:
            parts = panels.reshape(side, product.depth // side, -1, side, factor_width)
            square = parts.transpose(0, 3, 2, 1, 4)  # each cell is (panel, depth, column)
            packed.append(np.stack(_right_factors(square), axis=1).reshape(-1))
    return packed[0] if len(packed) == 1 else np.concatenate(packed)
