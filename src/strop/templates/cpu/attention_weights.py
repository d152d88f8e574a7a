"""Attention's weights, `softmax(queries @ keys)`, for a model that needs them in memory."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add
from typing import ClassVar

from strop.graph.task import Operand, Task, Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece, Span
from strop.ir.expr import Expr, apply, clamp, constant, maximum, ravel, with_lanes
from strop.ir.loops import Pointer, View, ceil_div, only_active, round_up
from strop.ir.tensor import identity
from strop.ops import MatMul
from strop.ops.attention import AttentionWeights
from strop.templates import cost, fitted
from strop.templates.cpu.rounded_heads import (
    PRECISIONS_OF_HEADS,
    can_round_heads,
    key_reader,
    query_reader,
    rounding_cycles,
    transpose_codes,
)
from strop.templates.cpu.single_query import SingleQuery, is_attention, takes_single_queries, unless_few_queries
from strop.templates.cpu.visible_keys import VisibleKeys
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.product import row_start
from strop.templates.register_tile import (
    Blocks,
    Panels,
    PrefetchRange,
    RegisterTile,
    Sums,
    line_elements,
    product_cycles,
    register_tiles,
)
from strop.templates.rounding import RoundedRows, rounding_of
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import LONGEST_SUM, SIDE_BY_SIDE, across_lanes, filled, joined, parts


def _tiles(workload: Workload) -> list[RegisterTile]:
    queries, keys = workload.task.output.shape[-2:]
    return register_tiles(workload.target, queries, keys, workload.dot)


@dataclass(frozen=True)
class SoftmaxOfProduct(Template):
    """Attention's weights, for a few queries at a time. Their scores stay in the cache, so that only the weights
    go to memory.

    for each head and panel of keys (parallel): pack the panel
    for each head and block of queries (parallel):
        for each panel of keys and tile of queries: multiply, scale and mask, and note the largest scores
        for each query: turn its scores into powers and sum them, while the query before is scaled, finished and stored
    """

    template: ClassVar[str] = "attention_weights"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = PRECISIONS_OF_HEADS

    tile: RegisterTile = knob(_tiles, "queries x vectors of keys held in registers")
    tiles: int = knob([1, 2, 4], "tiles of queries in one block")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_attention(variant, AttentionWeights) and (not variant.task.precision or can_round_heads(variant))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        with unless_few_queries(k, io, VisibleKeys(k, io)):
            self._emit_blocks(k, io)

    def _emit_blocks(self, k: KernelBuilder, io: Operands) -> None:
        keys = io.inputs[1]
        *heads, query_count, key_count = io.output.shape
        key_axis = len(heads) + 1
        lanes = io.target.lanes
        depth = keys.shape[-2]
        panels = Panels(depth, key_count, self.tile.vectors * lanes, lanes, dot=io.dot)
        blocks = Blocks(query_count, self.tile.rows, self.tile.rows * self.tiles)
        factors = (_RoundedFactors if io.variant.task.precision else _Factors)(k, io, panels, blocks)
        row_stride = round_up(key_count, 2 * lanes) + lanes  # an odd number of vectors, to use all the cache's sets
        scratch = k.scratch("scores", blocks.most_rows * row_stride, "private", keys.start.dtype)
        peaks = k.scratch("peaks", blocks.most_rows * lanes, "private", keys.start.dtype)

        for *head, block in k.parallel(*heads, blocks.count):
            first, end = map(k.let, blocks.rows(block))
            # The scratch is seen as the whole matrix of scores, of which only the block's rows exist.
            scores = View(scratch + -first * row_stride, io.output.shape, (*[0] * len(heads), row_stride, 1))
            product = _product_operands(k, io, scores)
            softmax = _BlockSoftmax(k, io, scores, peaks, head, first, end)
            factors.start_block(head, first, end)
            for columns in k.masked_tiles(key_count, panels.width, lanes, name="keys"):
                panel = factors.packed_keys + panels.offset(_matrix_number(keys, head), columns)
                for tile, _ in blocks.each_tile(k, block):
                    rows = [(*head, query) for query in tile.indices()]
                    wanted = _share_of_output(io.output, rows, columns)
                    sums = Sums(k, (tile.size, columns.size), panel, panels, None, io.target, wanted)
                    factors.multiply(sums, head, tile, first, columns, self.unroll)
                    product.finish(sums.results(rows, columns.start), key_axis, columns.active)
                    softmax.note_peaks(tile, columns)
            softmax.finish()

    def estimate(self, workload: Workload) -> float:
        if takes_single_queries(workload):
            return SingleQuery().estimate(workload)
        *heads, queries, keys = workload.task.output.shape
        depth = workload.task.inputs[1].shape[-2]
        blocks = Blocks(queries, self.tile.rows, self.tile.rows * self.tiles)
        one_vector = fitted.SOFTMAX_VECTOR + epilogue_cycles(workload.variant)
        packing = keys * depth * fitted.ATTENTION_COPY
        if workload.task.precision:
            key_stride = workload.variant.inputs[1].strides[-2]
            packing = keys * rounding_cycles(workload, depth, key_stride) + queries * rounding_cycles(workload, depth)
            one_vector += fitted.SCALED_WEIGHTS if rounding_of(workload.dot).is_scaled else 0
        compute = product_cycles(self.tile, workload.target, queries, keys, depth, self.unroll, workload.dot)
        compute += queries * ceil_div(keys, workload.target.lanes) * one_vector + blocks.count * fitted.WORK_ITEM

        # Each block reads all the keys. It writes its scores, and reads them again for the softmax.
        score_size = workload.task.output.dtype.bytes // workload.element_bytes
        footprint = keys * (depth + 2 * blocks.most_rows * score_size)
        memory = cost.fetch(workload, blocks.count * keys * depth + 2 * queries * keys * score_size, footprint)
        one_head = cost.overlapped(compute, memory, fitted.REREAD_HIDDEN) + packing
        return cost.on_threads(workload, prod(heads) * one_head, prod(heads) * blocks.count)


class _Factors:
    """The two operands of the product: keys that are packed as panels, and queries that are read in place."""

    def __init__(self, k: KernelBuilder, io: Operands, panels: Panels, blocks: Blocks) -> None:
        """Emit the stage that packs the keys."""
        self.k = k
        self.io = io
        self.panels = panels
        heads = io.inputs[1].shape[:-2]
        self.packed_keys = k.scratch("keys", prod(heads) * panels.size, "shared", io.dot.right)
        for *head, number in k.parallel(*heads, panels.count):
            for columns in k.masked_tile(panels.columns, panels.width, panels.lanes, number):
                self._pack(head, columns, self.packed_keys + panels.offset(ravel(head, heads), columns))

    def _pack(self, head: Sequence[Expr], columns: MaskedSpan, panel: Pointer) -> None:
        keys = self.io.inputs[1]
        self.panels.copy(self.k, keys.at(*head, 0, 0), keys.strides[-2:], columns, panel)

    def start_block(self, head: Sequence[Expr], first: Expr, end: Expr) -> None:
        """Prepare the queries from `first` up to `end`."""

    def multiply(
        self, sums: Sums, head: Sequence[Expr], tile: Span, first: Expr, keys: MaskedSpan, unroll: int
    ) -> None:
        """Give `sums` the products of a tile of the block that starts at `first`."""
        queries = self.io.inputs[0]
        rows = [row_start(queries, (*head, query)) for query in tile.indices()]
        sums.accumulate(rows, self.panels.depth, queries.strides[-1], 0, unroll)


class _RoundedFactors(_Factors):
    """The same in a narrow precision. Each key and each query has a scale of its own."""

    def __init__(self, k: KernelBuilder, io: Operands, panels: Panels, blocks: Blocks) -> None:
        self.rounding = rounding_of(io.dot)
        self.keys = RoundedRows(k, self.rounding, panels.lanes, panels.lanes, panels.depth)
        self.queries = RoundedRows(k, self.rounding, panels.lanes, blocks.most_rows, panels.depth)
        self.padded_keys = round_up(panels.columns, panels.lanes)
        keys = io.inputs[1]
        self.key_scales = k.scratch("key_scales", prod(keys.shape[:-2]) * self.padded_keys, "shared", keys.start.dtype)
        super().__init__(k, io, panels, blocks)

    def _scales_at(self, head: Sequence[Expr], key: Expr) -> Pointer:
        return self.key_scales + _matrix_number(self.io.inputs[1], head) * self.padded_keys + key

    def _pack(self, head: Sequence[Expr], columns: MaskedSpan, panel: Pointer) -> None:
        k = self.k
        lanes = self.panels.lanes
        width = round_up(columns.size, lanes)
        for vector in k.loop(width // lanes, name="vector"):
            first = columns.start + vector * lanes
            count = clamp(self.panels.columns - first, 1, lanes)
            self.keys.round(0, count, key_reader(self.io, head, first))
            transpose_codes(k, self.keys, 0, self.panels, panel + vector * lanes * self.panels.products, width)
            if self.rounding.is_scaled:
                k.store(self._scales_at(head, first), self.keys.scales(0).load(lanes))

    def start_block(self, head: Sequence[Expr], first: Expr, end: Expr) -> None:
        self.queries.round(0, end - first, query_reader(self.io, head, first))

    def multiply(
        self, sums: Sums, head: Sequence[Expr], tile: Span, first: Expr, keys: MaskedSpan, unroll: int
    ) -> None:
        rows = [query - first for query in tile.indices()]
        sums.accumulate([self.queries.codes(row) for row in rows], self.panels.padded_depth, 1, 0, unroll)
        self.queries.scale_back(sums, rows, self._scales_at(head, keys.start))


class _BlockSoftmax:
    """Emits the softmax of the queries from `first` up to `end`, whose powers take the place of their scores."""

    def __init__(
        self, k: KernelBuilder, io: Operands, scores: View, peaks: Pointer, head: Sequence[Expr], first: Expr, end: Expr
    ) -> None:
        """`peaks` has room for one vector a query, which holds the largest score so far in each lane."""
        self.k = k
        self.io = io
        self.scores = scores
        self.head = head
        self.first = first
        self.end = end
        self.lanes = io.target.lanes
        self.key_count = scores.shape[-1]
        self.peaks = peaks + -first * self.lanes
        self.exp = "rough_exp_of_negative" if io.variant.task.precision else "exp_of_negative"
        self.lowest = identity("max", peaks.dtype)
        self.zero = constant(0, peaks.dtype)
        for query in k.loop(end, first, "query"):
            k.store(self.peaks + query * self.lanes, with_lanes(self.lowest, self.lanes))

    def note_peaks(self, tile: Span, columns: MaskedSpan) -> None:
        """Take in the scores that a tile has just stored, while they are in the first-level cache."""
        k = self.k
        for query in tile.indices():
            place = k.pin(self.peaks + query * self.lanes)
            row = k.pin(self.scores.at(*self.head, query, columns.start))
            peak = place.load(self.lanes)
            for key in range(0, columns.size, self.lanes):
                score = (row + key).load(min(self.lanes, columns.size - key), active=columns.active)
                peak = maximum(peak, self._whole_vector(score, columns.active, self.lowest))
            k.store(place, peak)

    def finish(self) -> None:
        """Powers are limited by arithmetic, and stores by the cache. So two queries take those steps together."""
        k = self.k
        factor = k.register(1 / self._sum_powers(self.first, lambda _: None), "factor")
        for query in k.loop(self.end, self.first + 1, "query"):
            k.assign(factor, 1 / self._sum_powers(query, self._storer(query - 1, factor)))
        store = self._storer(self.end - 1, factor)
        for keys in self._spans(Piece(constant(0), self.key_count)):
            store(keys)

    def _sum_powers(self, query: Expr, meanwhile: Callable[[MaskedSpan], None]) -> Expr:
        """Turn a query's scores into powers, and return their sum in every lane."""
        k = self.k
        lanes = self.lanes
        self._prefetch_query(query + self.end - self.first)  # for the next block
        row = k.pin(self.scores.at(*self.head, query, 0))
        peak = k.let(across_lanes("max", k.let((self.peaks + query * lanes).load(lanes))), "peak")
        total = k.register(with_lanes(self.zero, lanes), "total")
        for part in k.pieces(self.key_count, LONGEST_SUM * lanes, name="part"):
            partial = k.register(with_lanes(self.zero, lanes), "partial")
            for keys in self._spans(part):
                meanwhile(keys)
                score = (row + keys.start).load(keys.size, active=keys.active)
                powers = k.let(apply(self.exp, score - _across(peak, keys.size)), "powers")
                k.store(row + keys.start, powers)  # rows are padded to whole vectors
                vectors = parts(powers, min(lanes, keys.size))
                k.assign(partial, partial + self._whole_vector(reduce(add, vectors), keys.active, self.zero))
            k.assign(total, total + partial)
        return k.let(across_lanes("sum", total))

    def _prefetch_query(self, query: Expr) -> None:
        queries = self.io.inputs[0]
        if queries.strides[-1] == 1:
            start = row_start(queries, (*self.head, query))
            line = line_elements(start.dtype)
            for number in self.k.loop(ceil_div(queries.shape[-1], line), name="line"):
                self.k.prefetch(start + number * line)

    def _storer(self, query: Expr, factor: Expr) -> Callable[[MaskedSpan], None]:
        """Return a function that multiplies some of a query's powers by `factor`, finishes and stores them."""
        index = (*self.head, query, constant(0))
        row = self.k.pin(self.scores.at(*index))
        finish = self.io.finisher(index, len(index) - 1)

        def store(keys: MaskedSpan) -> None:
            powers = (row + keys.start).load(keys.size, active=keys.active)
            finish(powers * _across(factor, keys.size), keys.start, keys.active)

        return store

    def _spans(self, part: Piece) -> Iterator[MaskedSpan]:
        """Loop over a part of the keys, in several vectors side by side and at its end in single ones."""
        width = SIDE_BY_SIDE * self.lanes
        for span in self.k.masked_tiles(part.size, width, self.lanes, name="keys"):
            size = width if span.size == width else self.lanes
            for key in range(0, span.size, size):
                yield MaskedSpan(part.start + span.start + key, min(size, span.size - key), span.active)

    def _whole_vector(self, vector: Expr, active: Expr | None, fill: Expr) -> Expr:
        return filled(only_active(vector, active, fill), self.lanes, fill)


def _across(uniform: Expr, lanes: int) -> Expr:
    """Shorten or lengthen a vector whose lanes are all equal."""
    return joined([uniform] * (lanes // uniform.lanes)) if lanes > uniform.lanes else with_lanes(uniform, lanes)


def _share_of_output(output: View, rows: Sequence[Sequence[Expr]], columns: MaskedSpan) -> list[PrefetchRange]:
    """Return what a tile prefetches of its rows of the output, so that the softmax need not wait to store them."""
    if output.strides[-2:] != (output.shape[-1], 1):
        return []
    return [PrefetchRange(output.at(*rows[0], 0) + columns.start * len(rows), columns.size * len(rows))]


def _matrix_number(keys: View, head: Sequence[Expr]) -> Expr:
    """Return which matrix of keys a head reads. They may broadcast along any axis."""
    shape = keys.shape[:-2]
    index = head[len(head) - len(shape) :]
    return ravel([constant(0) if size == 1 else at for at, size in zip(index, shape)], shape)


def _product_operands(k: KernelBuilder, io: Operands, scores: View) -> Operands:
    """Return the operands of the product alone, whose epilogue scales and masks it, and writes to `scores`."""
    task = io.variant.task
    assert isinstance(task.op, AttentionWeights)
    count = len(task.inputs)
    output = Operand(scores.shape, scores.start.dtype, scores.strides)
    variant = Variant(Task(MatMul(), task.inputs[:2]), io.variant.inputs[:count], output, task.op.steps)
    return Operands(k, variant, io.target, [*(x.start for x in io.inputs[:count]), scores.start])
