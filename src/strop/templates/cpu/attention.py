"""Attention, `softmax(queries @ keys) @ values`, by blocks of queries.

The inputs are queries x depth, depth x keys and keys x columns, for each head. Scores are kept transposed, as
keys x queries, so that a vector holds one key's scores for several queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add
from typing import ClassVar, NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, apply, maximum, minimum, with_lanes
from strop.ir.loops import Pointer, View, ceil_div, dense_strides, round_up
from strop.ir.sizes import Dim, is_open
from strop.ir.tensor import Shape, identity
from strop.ir.tiling import MaskedSpan, Piece, Span, tail_sizes
from strop.ops import Transpose
from strop.ops.attention import Attention
from strop.templates import cost, fitted
from strop.templates.cpu.attention_softmax import finished, inverse_total, masked_scores, peak_with_sink
from strop.templates.cpu.single_query import (
    SingleQuery,
    is_attention,
    key_items_knob,
    takes_single_queries,
    unless_few_queries,
)
from strop.templates.cpu.visible_keys import VisibleKeys, broadcast_strides, head_matrix, hides_keys_by_query
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import (
    ENOUGH_ROWS,
    Panels,
    RegisterTile,
    Sums,
    product_cycles,
    register_tiles,
    tiles_for_threads,
)
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import LONGEST_SUM, SIDE_BY_SIDE, joined, parts, transposed


class HeadSize(NamedTuple):
    queries: Dim
    depth: Dim
    keys: Dim
    columns: Dim


def head_size(variant: Variant) -> HeadSize:
    return HeadSize(*variant.inputs[0].shape[-2:], *variant.inputs[2].shape[-2:])


def skips_keys(variant: Variant) -> bool:
    """Whether hidden keys are skipped. With a fixed number of keys they are not, so that loops have known lengths."""
    return is_open(head_size(variant).keys)


def usual_visible_keys(workload: Workload, block: int) -> int:
    """Return how many keys a block of that many queries is expected to multiply."""
    size = head_size(workload.variant)
    variant = workload.kernel_variant
    if skips_keys(variant) and hides_keys_by_query(variant):  # such a mask is most often causal
        return max(size.keys - (size.queries - block) // 2, ceil_div(size.keys, 2))
    return size.keys


def score_tiles(workload: Workload) -> list[RegisterTile]:
    size = head_size(workload.variant)
    return tiles_for_threads(workload, size.keys, size.queries)


def value_tiles(workload: Workload) -> list[RegisterTile]:
    size = head_size(workload.variant)
    return register_tiles(workload.target, size.queries, size.columns, workload.dot)


def block_tails(block_size: int, tile_rows: int) -> list[int]:
    """Return the heights of the tiles that may end a block. Most blocks are whole, so their last tile is among them."""
    return sorted({*tail_sizes(tile_rows), block_size % tile_rows} - {0}, reverse=True)


@dataclass(frozen=True)
class BlockedAttention(Template):
    """Attention on a few queries at a time, whose scores stay in the cache. Each query has a lane of its own, so
    the softmax needs no work across lanes, and keys and values can be read in place.

    for each query (parallel): if the lengths are open, find the keys that its mask leaves visible
    for each head and block of queries (parallel):
        for each panel of queries in the block:
            transpose it
            for each tile of visible keys: multiply, scale and mask, and note the largest scores
            turn the scores into powers, and sum them
        for each panel of the values' columns and tile of queries: multiply, divide by the sum, finish and store
    """

    template: ClassVar[str] = "attention"
    handles_open_sizes: ClassVar[bool] = True

    score_tile: RegisterTile = knob(score_tiles, "keys x vectors of queries held in registers")
    value_tile: RegisterTile = knob(value_tiles, "queries x vectors of columns held in registers")
    panels: int = knob([1, 2, 3], "panels of queries in one block")
    copy: bool = knob([False, True], "first copy the keys and values into the order in which they are read")
    unroll: int = knob([2, 4], "steps of a sum in one turn of its loop")
    key_items: int = key_items_knob()

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_attention(variant, Attention)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        visible = VisibleKeys(k, io, skips=skips_keys(io.variant))
        with unless_few_queries(k, io, visible, self.key_items):
            self._emit_blocks(k, io, visible)

    def _emit_blocks(self, k: KernelBuilder, io: Operands, visible: VisibleKeys) -> None:
        kernel = AttentionKernel(k, io, self)
        queries = kernel.size.queries
        for *head, block_number in k.parallel(*io.output.shape[:-2], ceil_div(queries, kernel.block_size)):
            for block in k.piece(queries, kernel.block_size, block_number):
                kernel.attend(head, block, visible)

    def estimate(self, workload: Workload) -> float:
        if takes_single_queries(workload):
            return SingleQuery(self.key_items).estimate(workload)
        target = workload.target
        size = head_size(workload.variant)
        heads = prod(workload.task.output.shape[:-2])
        block = min(self.score_tile.vectors * target.lanes * self.panels, size.queries)
        query_vectors = ceil_div(size.queries, target.lanes)
        size = size._replace(keys=usual_visible_keys(workload, block))

        compute = product_cycles(
            self.score_tile, target, size.keys, size.queries, size.depth, self.unroll, workload.dot
        )
        one_block = product_cycles(self.value_tile, target, block, size.columns, size.keys, self.unroll, workload.dot)
        compute += one_block * size.queries / block
        compute += query_vectors * size.keys * fitted.ATTENTION_SOFTMAX
        compute += size.queries * size.columns / target.lanes * epilogue_cycles(workload.variant)
        if self.copy:
            compute += size.keys * (size.depth + size.columns) * fitted.ATTENTION_COPY + fitted.BARRIER / heads
        one_head = cost.overlapped(compute, self._memory_cycles(workload, size, block), fitted.ATTENTION_HIDDEN)
        blocks = ceil_div(size.queries, block)
        fill = query_vectors / (blocks * ceil_div(block, target.lanes))
        return cost.on_threads(workload, heads * one_head, heads * blocks, fill)

    def _memory_cycles(self, workload: Workload, size: HeadSize, block: int) -> float:
        """Return the time that one head spends reading its keys, values and scores."""
        target = workload.target
        key_reads = size.keys * size.depth * ceil_div(size.queries, self.score_tile.vectors * target.lanes)
        value_reads = size.keys * size.columns * ceil_div(size.queries, block)
        footprint: float = size.keys * (size.depth + size.columns + block)
        is_scattered = not self.copy and abs(workload.variant.inputs[2].strides[-2]) > size.columns
        if is_scattered:
            footprint *= 1 + fitted.SCATTERED_FOOTPRINT_OVERHEAD
        cycles = cost.fetch(workload, key_reads + value_reads, footprint)
        if is_scattered and footprint * workload.element_bytes > target.l2_bytes:
            cycles *= 1 + fitted.SCATTERED_FETCH_OVERHEAD

        # Scores are written, turned into powers, and read for each panel of the values.
        value_width = self.value_tile.vectors * target.lanes
        score_passes = 2 + ceil_div(size.columns, value_width)
        return cycles + cost.fetch(workload, size.keys * size.queries * score_passes, size.keys * (block + value_width))


class AttentionKernel:
    """Emits the parts of the algorithm. A `block` is counted from the first query, and a `panel` from its block."""

    def __init__(self, k: KernelBuilder, io: Operands, schedule: BlockedAttention) -> None:
        """Reserve the scratch, and emit the stage that copies keys and values, if there is one."""
        assert isinstance(io.variant.task.op, Attention)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.schedule = schedule
        self.lanes = io.target.lanes
        self.dtype = io.inputs[0].start.dtype
        self.dot = io.target.dot(self.dtype)
        size = head_size(io.variant)
        self.size = size
        self.panel_width = schedule.score_tile.vectors * self.lanes
        self.block_size = self.panel_width * schedule.panels
        if not is_open(size.queries):
            self.block_size = min(self.block_size, round_up(size.queries, self.lanes))
        self.value_width = schedule.value_tile.vectors * self.lanes

        # The transposition of an open depth writes whole squares.
        panel_depth = round_up(size.depth, self.lanes) if is_open(size.depth) else size.depth
        self.query_panel = k.scratch("queries", panel_depth * self.panel_width, "private", self.dtype)
        scores = k.scratch("scores", size.keys * self.block_size, "private", self.dtype)
        self.scores = View(scores, (size.keys, self.block_size), (self.block_size, 1))
        self.scales = k.scratch("scales", self.block_size, "private", self.dtype)
        # Values are seen as panels: (*head, panel, key, column).
        value_shape = (*io.output.shape[:-2], ceil_div(size.columns, self.value_width), size.keys, self.value_width)
        self.keys, self.values = self._copies(value_shape) if schedule.copy else self._in_place(value_shape)

    def _in_place(self, value_shape: Shape) -> tuple[View, View]:
        values = self.io.inputs[2]
        *head_strides, key_stride, column_stride = broadcast_strides(values, len(self.io.output.shape))
        strides = (*head_strides, self.value_width * column_stride, key_stride, column_stride)
        return self.io.inputs[1], View(values.start, value_shape, strides)

    def _copies(self, value_shape: Shape) -> tuple[View, View]:
        k = self.k
        size = self.size
        heads = self.io.output.shape[:-2]
        key_shape = (*heads, size.depth, size.keys)
        key_by_key = dense_strides(key_shape, Transpose.of_matrices(len(key_shape)).order)
        keys = View(k.scratch("keys", prod(key_shape), "shared", self.dtype), key_shape, key_by_key)
        dense = dense_strides(value_shape)
        values = View(k.scratch("values", prod(value_shape), "shared", self.dtype), value_shape, dense)
        for *head, key in k.parallel(*heads, size.keys):
            for span in k.masked_tiles(size.depth, self.lanes, self.lanes):
                vector = head_matrix(self.io.inputs[1], head).load((span.start, key), 0, span.size, span.active)
                k.store(keys.at(*head, span.start, key), vector, active=span.active)
            for span in k.masked_tiles(size.columns, self.value_width, self.lanes):
                vector = head_matrix(self.io.inputs[2], head).load((key, span.start), 1, span.size, span.active)
                k.store(self._value_at(values, head, key, span.start), vector, active=span.active)
        return keys, values

    def _value_at(self, values: View, head: Sequence[Expr], key: Index, column: Expr) -> Pointer:
        return values.at(*head, column // self.value_width, key, column % self.value_width)

    def attend(self, head: Sequence[Expr], block: Piece, visible: VisibleKeys) -> None:
        """Compute and store the results of a block."""
        keys = visible.of((*head, block.start), len(head), block.size)
        for panel in self.k.masked_tiles(block.size, self.panel_width, self.lanes, name="panel"):
            self.transpose_queries(head, block, panel)
            peaks = self.score(head, block, panel, keys)
            self.exponentiate(head, block, panel, keys, peaks)
        self.multiply_values(head, block, visible)

    def transpose_queries(self, head: Sequence[Expr], block: Piece, panel: MaskedSpan) -> None:
        """Fill the panel of queries, as depth x queries. Lanes beyond the last query repeat it."""
        k = self.k
        lanes = self.lanes
        matrix = head_matrix(self.io.inputs[0], head)
        width = round_up(panel.size, lanes)
        last = (panel.size if panel.active is None else panel.active) - 1
        for steps in k.masked_tiles(matrix.shape[1], lanes, lanes, name="steps"):
            for first in range(0, width, lanes):
                rows = [block.start + panel.start + minimum(first + lane, last) for lane in range(lanes)]
                vectors = [matrix.load((row, steps.start), 1, steps.size, steps.active) for row in rows]
                square = [with_lanes(vector, lanes) for vector in vectors]
                for step, vector in enumerate(transposed(k, square)[: steps.size]):
                    k.store(self.query_panel + (steps.start + step) * width + first, vector)

    def score(self, head: Sequence[Expr], block: Piece, panel: MaskedSpan, visible: Piece) -> list[Expr]:
        """Store a panel's scaled and masked scores. Return each query's largest, as vectors."""
        k = self.k
        lanes = self.lanes
        keys = head_matrix(self.keys, head)
        depth = keys.shape[0]
        panels = Panels(depth, panel.size, panel.size, lanes, dot=self.dot)
        scores = self._scores_of(panel)
        lowest = with_lanes(identity("max", self.dtype), lanes)
        peaks = [k.register(lowest, "peak") for _ in range(0, panel.size, lanes)]
        tile_keys = self.schedule.score_tile.rows
        if panel.active is not None:  # a single vector leaves registers for more keys
            tile_keys = ENOUGH_ROWS
        for span in k.tiles(visible.size, tile_keys, name="keys"):
            tile = Span(visible.start + span.start, span.size)
            sums = Sums(k, (tile.size, panel.size), self.query_panel, panels, None, self.io.target)
            sums.accumulate(
                [keys.at(0, key) for key in tile.indices()], depth, keys.strides[0], 0, self.schedule.unroll
            )
            for row, key in enumerate(tile.indices()):
                for (query, product), peak in zip(sums.row(row), peaks):
                    queries = MaskedSpan(block.start + panel.start + query, product.lanes, panel.active)
                    score = masked_scores(k, self.io, self.op.steps, product, head, queries, key)
                    k.store(scores.at(key, query), score)
                    k.assign(peak, maximum(peak, score))
        return [k.let(peak) for peak in peaks]

    def _scores_of(self, panel: MaskedSpan) -> View:
        return View(self.scores.at(0, panel.start), (self.size.keys, panel.size), self.scores.strides)

    def exponentiate(
        self, head: Sequence[Expr], block: Piece, panel: MaskedSpan, visible: Piece, peaks: Sequence[Expr]
    ) -> None:
        """Replace each score by `exp(score - peak)`. Each query's scale becomes one over the sum of those."""
        k = self.k
        lanes = self.lanes
        scores = self._scores_of(panel)
        zero = with_lanes(identity("sum", self.dtype), lanes)
        for vector, largest in enumerate(peaks):
            query = vector * lanes
            queries = MaskedSpan(block.start + panel.start + query, min(lanes, panel.size - query), panel.active)
            peak, first_power = peak_with_sink(k, self.io, head, queries, largest)
            total = k.register(first_power, "total")
            for part in k.pieces(visible.size, LONGEST_SUM, name="part"):
                partial = k.register(zero)
                for keys in k.tiles(part.size, SIDE_BY_SIDE, name="keys", tails=[1]):
                    places = [scores.at(visible.start + part.start + key, query) for key in keys.indices()]
                    powers = self._exp([place.load(lanes) - peak for place in places])
                    for place, power in zip(places, powers):
                        k.store(place, power)
                    k.assign(partial, partial + reduce(add, powers))
                k.assign(total, total + partial)
            k.store(self.scales + panel.start + query, inverse_total(self.io, total))

    def _exp(self, vectors: list[Expr]) -> list[Expr]:
        """Several vectors go through it as one, or its long chain of steps would leave the processor waiting."""
        exp = "exp_of_negative" if self.io.variant.is_open else "exp"  # fixed shapes keep the code of stored plans
        if len(vectors) == SIDE_BY_SIDE:
            return parts(self.k.let(apply(exp, joined(vectors)), "powers"), self.lanes)
        return [self.k.let(apply(exp, vector), "powers") for vector in vectors]

    def multiply_values(self, head: Sequence[Expr], block: Piece, visible: VisibleKeys) -> None:
        """Multiply a block's powers by the values, scale the results, apply the epilogue, and store them."""
        k = self.k
        size = self.size
        in_place = (self.values.strides[-2], self.values.strides[-1])
        panels = Panels(size.keys, size.columns, self.value_width, self.lanes, in_place, self.dot)
        tile_rows = self.schedule.value_tile.rows
        tails = block_tails(self.block_size, tile_rows)
        for columns in k.masked_tiles(size.columns, self.value_width, self.lanes, name="columns"):
            panel = self._value_at(self.values, head, 0, columns.start)
            for tile in k.tiles(block.size, tile_rows, name="queries", tails=tails):
                sums = Sums(k, (tile.size, columns.size), panel, panels, None, self.io.target, active=columns.active)
                keys = visible.of((*head, block.start + tile.start), len(head), tile.size)
                rows = [self.scores.at(keys.start, query) for query in tile.indices()]
                sums.accumulate(rows, keys.size, self.scores.strides[0], keys.start, self.schedule.unroll)
                for row, query in enumerate(tile.indices()):
                    scale = k.let((self.scales + query).load(), "scale")
                    for column, value in sums.row(row):
                        result = finished(self.op, value, scale)
                        index = (*head, block.start + query, columns.start + column)
                        self.io.finish([(result, index)], len(index) - 1, columns.active)
