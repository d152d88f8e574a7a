"""Products with constant weights, by Strassen's seven multiplications for eight."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod, sqrt
from typing import Any, ClassVar

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, constant, minimum, static, unravel, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.ir.tensor import Shape
from strop.ops import Conv, MatMul
from strop.templates import cost
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles, is_float32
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

Square = Sequence[Sequence[Any]]  # of vectors or arrays: 1, 2 or 4 a side

_LEAST_ROWS, _LEAST_DEPTH, _LEAST_COLUMNS = 16, 96, 64  # below these, the additions cost more than is saved


def _quarters(square: Square) -> list[Array]:
    half, cells = len(square) // 2, np.empty((len(square),) * 2, object)
    for row, column in np.ndindex(cells.shape):
        cells[row, column] = square[row][column]
    return [cells[row : row + half, column : column + half] for row in (0, half) for column in (0, half)]


def _left_factors(square: Any) -> list[Any]:
    if len(square) == 1:
        return [square[0][0]]
    a, b, c, d = _quarters(square)
    return [factor for part in (a + d, c + d, a, d, a + b, c - a, b - d) for factor in _left_factors(part)]


def _right_factors(square: Any) -> list[Any]:
    if len(square) == 1:
        return [square[0][0]]
    a, b, c, d = _quarters(square)
    return [factor for part in (a + d, a, b - d, c - a, d, a + b, c + d) for factor in _right_factors(part)]


def _combined(products: Sequence[Expr]) -> Array:
    """The square of results, from the products of the left and right factors."""
    if len(products) == 1:
        return np.full((1, 1), products[0], object)
    step = len(products) // 7
    p, q, r, s, t, u, v = (_combined(products[at : at + step]) for at in range(0, len(products), step))
    return np.block([[(p + s) + (v - t), r + t], [q + s, (p - q) + (r + u)]])


@dataclass(frozen=True)
class _Product:
    """A matrix product or a pointwise convolution."""

    row_shape: Shape
    depth: int
    columns: int
    strides: Shape | None  # a convolution's

    @property
    def rows(self) -> int:
        return prod(self.row_shape)

    def input(self, x: View, row: Expr) -> tuple[Pointer, int]:
        """Where a row starts, and its stride."""
        at = unravel(row, self.row_shape)
        if self.strides is None:
            return x.at(*at[len(at) + 1 - len(x.shape) :], 0), x.strides[-1]
        return x.at(at[0], 0, *(index * stride for index, stride in zip(at[1:], self.strides))), x.strides[CHANNEL]

    def output(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        at = unravel(row, self.row_shape)
        return (*at[: self.axis], column, *at[self.axis :])

    @property
    def axis(self) -> int:
        return len(self.row_shape) if self.strides is None else CHANNEL


@lru_cache(maxsize=256)
def _product(task: Task) -> _Product | None:
    op, shape = task.op, task.output.shape
    if isinstance(op, MatMul) and prod(task.inputs[1].shape[:-2]) == 1:
        return _Product(shape[:-1], task.inputs[1].shape[-2], shape[-1], None)
    if isinstance(op, Conv) and op.groups == prod(task.inputs[1].shape[2:]) == 1 and not any(op.pads):
        return _Product((shape[0], *shape[2:]), task.inputs[1].shape[1], shape[1], op.strides)
    return None


def _known(task: Task) -> _Product:
    product = _product(task)
    assert product is not None
    return product


def _levels(workload: Workload) -> list[int]:
    product = _known(workload.task)
    is_large = product.rows >= 4 * _LEAST_ROWS and product.depth >= 2 * _LEAST_DEPTH
    return [1, 2] if is_large and product.columns >= 2 * _LEAST_COLUMNS else [1]


def _tiles(workload: Workload) -> list[RegisterTile]:
    product = _known(workload.task)
    return register_tiles(workload.target, ceil_div(product.rows, 2), ceil_div(product.columns, 2))


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(_known(workload.task).rows, least=24, most=1024)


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

    levels: int = knob(_levels, "times that the matrices are cut in two")
    tile: RegisterTile = knob(_tiles, "rows x vectors of one factor's product held in registers")
    block: int = knob(_blocks, "rows whose factors are made and multiplied together")
    shares: int = knob([1, 2, 4, 8, 16], "work items that divide the columns of one block")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        product = _product(variant.task)
        if not product or not is_float32(variant) or not variant.inputs[1].constant or variant.task.op.is_exact:
            return False
        is_large = product.rows >= _LEAST_ROWS and product.depth >= _LEAST_DEPTH and product.columns >= _LEAST_COLUMNS
        return is_large and product.depth % 4 == 0 and not variant.has_blocks

    def error(self, workload: Workload) -> float:
        return 2.4e-8 * 2.5**self.levels * sqrt(_known(workload.task).depth)

    def work(self, workload: Workload) -> tuple[int, int]:
        return workload.task.flops * 7**self.levels // 8**self.levels, self._weights(_known(workload.task), 1) * 4

    def _weights(self, product: _Product, lanes: int) -> int:
        side = 1 << self.levels
        return int(7**self.levels) * product.depth // side * round_up(ceil_div(product.columns, side), lanes)

    def _row_blocks(self, product: _Product) -> Blocks:
        """Of rows of the factors, each of which stands for neighbouring rows of the input."""
        side = 1 << self.levels
        return Blocks(ceil_div(product.rows, side), self.tile.rows, ceil_div(self.block, side))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        product, lanes, side, factors = _known(io.variant.task), io.target.lanes, 1 << self.levels, 7**self.levels
        depth, width, blocks = product.depth // side, self.tile.vectors * lanes, self._row_blocks(product)
        weights = k.packed(1, Packing(_pack, (product, side, width, lanes), self._weights(product, lanes)))
        left = stacked_matrices(k, "factors", factors, blocks.most_rows, depth)
        products = stacked_matrices(k, "products", factors, blocks.most_rows, width)
        count = ceil_div(product.columns, side * width)
        shares = min(self.shares, count)

        def rows_of(row: Expr) -> list[Expr]:
            """The last row stands in for any beyond it."""
            return [k.let(minimum(row * side + at, product.rows - 1), "row") for at in range(side)]

        for block, share in k.parallel(blocks.count, shares):
            first, end = map(k.let, blocks.rows(block))
            for row in k.loop(end, first, "row"):
                _make_factors(k, [product.input(io.inputs[0], at) for at in rows_of(row)], left, row - first, lanes)
            own = k.let(share * count // shares), k.let((share + 1) * count // shares)
            for columns in k.tiles(product.columns, side * width, *own, name="panel"):
                narrow = round_up(ceil_div(columns.size, side), lanes)
                panels = Panels(depth, narrow, narrow, lanes)
                for factor in k.loop(factors, name="factor"):
                    panel = k.pin(weights + (columns.start // side * factors + factor * narrow) * depth, "panel")
                    for span, turn in blocks.each_tile(k, block):
                        sums = Sums(k, (span.size, narrow), panel, panels, turn if self.prefetch else None, io.target)
                        sums.accumulate([left.at(0, factor, at - first, 0) for at in span.indices()], depth, 1, 0, 4)
                        for value, (row, column) in sums.results([[at - first] for at in span.indices()], constant(0)):
                            k.store(products.at(0, factor, row, column), value)
                for row in k.loop(end, first, "row"):
                    _finish(k, io, products, row - first, rows_of(row), columns, narrow)

    def traits(self, workload: Workload) -> dict[str, float]:
        product, side, l2_bytes = _known(workload.task), 1 << self.levels, workload.target.l2_bytes
        blocks, depth = self._row_blocks(product), product.depth // side
        return product_traits(workload, self.tile, blocks, depth, ceil_div(product.columns, side)) | {
            "blocks_a_thread": blocks.count * self.shares / workload.threads,
            "block_in_l2": 4 * 7**self.levels * blocks.most_rows * depth / l2_bytes,
            "weights_in_l2": self.work(workload)[1] / l2_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        product, target, side, factors = _known(workload.task), workload.target, 1 << self.levels, 7**self.levels
        blocks, depth, columns = self._row_blocks(product), product.depth // side, ceil_div(product.columns, side)
        width, weights = self.tile.vectors * target.lanes, self._weights(product, target.lanes)
        panels, vectors = ceil_div(columns, width), ceil_div(columns, target.lanes)
        shares, held = min(self.shares, panels), factors * blocks.most_rows * depth
        left = factors * blocks.extent * depth
        forward = shares * (1.2 * left / target.lanes + 1.5 * cost.fetch(workload, left, held))
        backward = blocks.extent * (factors * vectors * 2.2 + panels * 6)
        backward += cost.fetch(
            workload, blocks.extent * factors * columns, factors * (blocks.most_rows + depth) * width
        )
        backward += workload.task.output.size / target.lanes * epilogue_cycles(workload.variant)
        compute = factors * product_cycles(self.tile, target, blocks.extent, columns, depth, 4)
        compute *= 1.01 if self.prefetch else 1
        footprint = held + factors * (depth + blocks.most_rows) * width
        compute = cost.overlapped(compute, cost.fetch(workload, left * panels, footprint), hidden=0.8)
        each, hidden = compute / blocks.count, 0.85 if self.prefetch else 0.3
        firsts = min(blocks.count, workload.threads)
        total = firsts * cost.overlapped(each, cost.first_fetch(workload, weights), hidden)
        again = cost.fetch(workload, weights, min(weights + footprint, target.l3_bytes / 8))
        total += (blocks.count - firsts) * cost.overlapped(each, again, hidden) + forward + backward
        uneven = ceil_div(panels, shares) * shares / panels if blocks.count * shares <= workload.threads else 1
        return cost.on_threads(workload, total * uneven, blocks.count * shares)


def _make_factors(k: KernelBuilder, rows: Sequence[tuple[Pointer, int]], left: View, row: Expr, lanes: int) -> None:
    depth, starts, factors = left.shape[-1], [(k.pin(x), stride) for x, stride in rows], k.pin(left.at(0, 0, row, 0))
    for span in k.overlapping_tiles(depth, lanes):
        offsets = [span.start + part * depth for part in range(len(rows))]
        square = [[k.let((x + at * stride).load(span.size, stride)) for at in offsets] for x, stride in starts]
        for number, factor in enumerate(_left_factors(square)):
            k.store(factors + number * left.strides[1] + span.start, factor)


def _finish(
    k: KernelBuilder, io: Operands, products: View, row: Expr, rows: Sequence[Expr], columns: Span, narrow: int
) -> None:
    product, lanes, start = _known(io.variant.task), io.target.lanes, k.pin(products.at(0, 0, row, 0))
    is_whole = columns.size == narrow * len(rows)
    for vector in k.loop(narrow // lanes, name="vector") if is_whole else map(constant, range(narrow // lanes)):
        loads = [
            (start + number * products.strides[1] + vector * lanes).load(lanes) for number in range(products.shape[1])
        ]
        results = []
        for (down, across), value in np.ndenumerate(_combined([*map(k.let, loads)])):
            column = vector * lanes + across * narrow
            size = lanes if is_whole else min(lanes, columns.size - (static(column) or 0))
            if size > 0:
                results.append((with_lanes(value, size), product.output(rows[down], columns.start + column)))
        io.finish(results, product.axis)


def _pack(weights: Array, product: _Product, side: int, width: int, lanes: int) -> Array:
    """Ordered by panel, factor, depth and column."""
    matrix = weights.reshape(product.depth, -1) if product.strides is None else weights.reshape(-1, product.depth).T
    edge = product.columns - product.columns % (side * width)
    narrow = round_up(ceil_div(product.columns - edge, side), lanes)
    last = np.pad(matrix[:, edge:], [(0, 0), (0, edge + side * narrow - product.columns)])
    packed = []
    for part, size in ((matrix[:, :edge], width), (last, narrow)):
        if part.size:
            square = part.reshape(side, product.depth // side, -1, side, size).transpose(0, 3, 2, 1, 4)
            packed.append(np.stack(_right_factors(square), axis=1).reshape(-1))
    return packed[0] if len(packed) == 1 else np.concatenate(packed)
