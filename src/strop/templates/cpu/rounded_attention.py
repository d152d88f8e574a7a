"""Attention whose two products take operands of 16 bits."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import clamp, constant
from strop.ir.loops import ceil_div, round_up
from strop.ir.sizes import is_open
from strop.ir.tiling import Piece
from strop.ops.attention import Attention
from strop.templates import cost, fitted
from strop.templates.cpu.attention import (
    AttentionKernel,
    BlockedAttention,
    head_size,
    score_tiles,
    skips_keys,
    usual_visible_keys,
    value_tiles,
)
from strop.templates.cpu.rounded_attention_kernel import KEY_GROUP, MOST_PART, RoundedAttentionKernel
from strop.templates.cpu.rounded_heads import (
    PRECISIONS_OF_HEADS,
    RoundedKeysAndValues,
    can_round_heads,
    rounding_cycles,
)
from strop.templates.cpu.single_query import (
    SingleQuery,
    is_attention,
    key_items_knob,
    takes_single_queries,
    unless_few_queries,
)
from strop.templates.cpu.visible_keys import VisibleKeys
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import ENOUGH_ROWS, RegisterTile, product_cycles, tile_counts
from strop.templates.rounding import rounding_of
from strop.templates.template import Template, Workload, knob

# It is seldom run, so its tiles are those with the least code.
_IN_FLOAT32 = BlockedAttention(RegisterTile(1, 2), RegisterTile(1, 1), panels=1, copy=False, unroll=1)


@dataclass(frozen=True)
class RoundedAttention(Template):
    """Attention in a precision of 16 bits, on a few queries and a part of the keys at a time. Each query has a lane of
    its own. A query whose results are not all finite is computed again in float32, which decides where NaN goes.

    for each query (parallel): if the lengths are open, find the keys that its mask leaves visible
    for each head and few keys (parallel): round the keys and their values
    for each head and block of queries (parallel):
        round the queries, and transpose them
        for each part of the visible keys:
            for each tile of keys: multiply, scale and mask, and note the largest scores
            turn the scores into powers, sum them, and round them
            for each panel of the values' columns and tile of queries: multiply, and add to the earlier parts
        divide by the sums of the powers, finish and store
    """

    template: ClassVar[str] = "rounded_attention"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = PRECISIONS_OF_HEADS

    score_tile: RegisterTile = knob(score_tiles, "keys x vectors of queries held in registers")
    value_tile: RegisterTile = knob(value_tiles, "queries x vectors of columns held in registers")
    part: int = knob([144, 264], "keys whose scores are held at once")
    unroll: int = knob([2, 4], "words of a sum in one turn of its loop")
    key_items: int = key_items_knob()

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not variant.task.precision or not is_attention(variant, Attention):
            return False
        return can_round_heads(variant) and not is_open(head_size(variant).columns)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        visible = VisibleKeys(k, io, skips=skips_keys(io.variant))
        with unless_few_queries(k, io, visible, self.key_items):
            self._emit_blocks(k, io, visible)

    def _emit_blocks(self, k: KernelBuilder, io: Operands, visible: VisibleKeys) -> None:
        kernel = RoundedAttentionKernel(
            k, io, self.score_tile, self.value_tile, self.part_size(io.variant), self.unroll
        )
        in_float32 = AttentionKernel(k, io, _IN_FLOAT32)
        queries = kernel.size.queries
        for *head, number in k.parallel(*io.output.shape[:-2], ceil_div(queries, kernel.block_size)):
            first = number * kernel.block_size
            block = Piece(first, k.let(clamp(queries - first, 1, kernel.block_size), "count"))
            kernel.start(head, block)
            for part in kernel.parts(visible.of((*head, first), len(head), block.size)):
                for panel in k.masked_tile(queries, kernel.block_size, kernel.lanes, number):
                    kernel.score(head, panel, panel.start - first, part)
                kernel.weigh(head, block, part)
                for known_block in k.piece(queries, kernel.block_size, number):
                    kernel.multiply_values(head, known_block, part)
            is_finite = kernel.is_finite(Piece(constant(0), block.size))
            with k.when(~is_finite):
                for vector in kernel.vectors(block):
                    in_float32.attend(head, Piece(first + vector.start, vector.size), visible)
            kernel.finish(head, block, is_finite)

    def estimate(self, workload: Workload) -> float:
        if takes_single_queries(workload):
            return SingleQuery(self.key_items).estimate(workload)
        size = head_size(workload.variant)
        heads = prod(workload.task.output.shape[:-2])
        block_size = self.score_tile.vectors * workload.target.lanes
        keys = usual_visible_keys(workload, min(block_size, size.queries))
        blocks = tile_counts(size.queries, block_size)
        one_head = sum(count * self._block_cycles(workload, queries, keys) for queries, count in blocks)
        count = ceil_div(size.queries, block_size)
        fill = size.queries / (count * min(block_size, size.queries))
        cycles = cost.on_threads(workload, heads * one_head, heads * count, fill)
        return cycles + RoundedKeysAndValues.cycles(workload)

    def _block_cycles(self, workload: Workload, queries: int, keys: int) -> float:
        """Return the time of a block with so many queries, which see so many keys."""
        target = workload.target
        lanes = target.lanes
        dot = workload.dot
        size = head_size(workload.variant)
        variant = workload.kernel_variant
        score_tile = self.score_tile
        is_masked = is_open(head_size(variant).queries) and queries < score_tile.vectors * lanes
        if is_masked or queries <= lanes:
            score_tile = RegisterTile(max(score_tile.rows, ENOUGH_ROWS), 1)
        query_vectors = ceil_div(queries, lanes)
        result_vectors = queries * ceil_div(size.columns, lanes)
        is_scaled = rounding_of(dot).is_scaled
        one_score = fitted.ROUNDED_SOFTMAX + (fitted.SCALED_SOFTMAX if is_scaled else 0)
        part_size = self.part_size(variant)

        compute = fitted.ROUNDED_BLOCK + queries * rounding_cycles(workload, size.depth)
        compute += result_vectors * (fitted.ROUNDED_RESULT + epilogue_cycles(workload.variant))
        for part, count in tile_counts(keys, part_size):
            one_part = product_cycles(score_tile, target, part, queries, size.depth, self.unroll, dot)
            one_part += product_cycles(self.value_tile, target, queries, size.columns, part, self.unroll, dot)
            one_part += query_vectors * (part * one_score + fitted.ROUNDED_PART) + result_vectors
            compute += count * one_part

        # Scores take the room of two codes. They are written and read again, and so are the weights.
        score_codes = 3 * query_vectors * lanes
        memory = cost.fetch(workload, 2 * keys * score_codes, min(keys, part_size) * score_codes)
        memory += cost.fetch(workload, keys * (size.depth + size.columns), size.keys * (size.depth + size.columns))
        return cost.overlapped(compute, memory, fitted.ATTENTION_HIDDEN)

    def part_size(self, variant: Variant) -> int:
        """Return the keys in each part but the last. A fixed number of keys is shared about evenly."""
        keys = head_size(variant).keys
        most = min(self.part, MOST_PART)
        return round_up(most if is_open(keys) else ceil_div(keys, ceil_div(keys, most)), KEY_GROUP)

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, part=self.part_size(workload.variant))
