"""Attention by blocks of queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import add
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Expr, apply, equal, maximum, where, with_lanes
from strop.ir.loops import Pointer, View, ceil_div, dense_strides, round_up
from strop.ir.tensor import identity
from strop.ops import Transpose
from strop.ops.attention import Attention
from strop.ops.steps import apply_steps
from strop.templates import cost
from strop.templates.operands import Operands, epilogue_cycles
from strop.templates.register_tile import Panels, RegisterTile, Sums, product_cycles, register_tiles
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import LONGEST_SUM, SIDE_BY_SIDE, joined, parts, transposed


def _sizes(variant: Variant) -> tuple[int, int, int, int]:
    """Queries, depth, keys and columns."""
    q, _, v = variant.inputs[:3]
    return q.shape[-2], q.shape[-1], v.shape[-2], v.shape[-1]


def _score_tiles(workload: Workload) -> list[RegisterTile]:
    queries, _, keys, _ = _sizes(workload.variant)
    return register_tiles(workload.target, keys, queries)


def _value_tiles(workload: Workload) -> list[RegisterTile]:
    queries, _, _, columns = _sizes(workload.variant)
    return register_tiles(workload.target, queries, columns)


@dataclass(frozen=True)
class BlockedAttention(Template):
    """Attention on a few queries at a time, whose scores stay in the cache. Each query has a lane of its own, so
    the softmax needs no work across lanes, and keys and values can be read in place.

    for each head and block of queries (parallel):
        for each panel of queries in the block:
            transpose it
            for each tile of keys: multiply, scale and mask, and note the largest scores
            turn the scores into powers, and sum them
        for each panel of the values' columns and tile of queries: multiply, divide by the sum, finish and store
    """

    template: ClassVar[str] = "attention"

    score_tile: RegisterTile = knob(_score_tiles, "keys x vectors of queries held in registers")
    value_tile: RegisterTile = knob(_value_tiles, "queries x vectors of columns held in registers")
    panels: int = knob([1, 2, 3], "panels of queries in one block")
    copy: bool = knob([False, True], "first copy the keys and values into the order in which they are read")
    unroll: int = knob([2, 4], "steps of a sum in one turn of its loop")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, Attention) or variant.has_blocks:
            return False
        inputs = variant.task.inputs
        return inputs[0].dtype == FLOAT and all(x.size for x in inputs)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        (queries, depth, keys, _), lanes = _sizes(io.variant), io.target.lanes
        width = self.score_tile.vectors * lanes
        block = min(width * self.panels, round_up(queries, lanes))
        panel = k.scratch("queries", depth * width, "private")
        scores = View(k.scratch("scores", keys * block, "private"), (keys, block), (block, 1))
        scales = k.scratch("scales", block, "private")
        value_width = self.value_tile.vectors * lanes
        all_keys, all_values = _copies(k, io, value_width) if self.copy else _in_place(io, value_width)
        for *head, number in k.parallel(*io.output.shape[:-2], ceil_div(queries, block)):
            key_matrix = _matrix(all_keys, head)
            for rows in k.tile(queries, block, number):
                for span in k.tiles(rows.size, width, name="panel"):
                    own = View(scores.at(0, span.start), (keys, span.size), scores.strides)
                    _transpose(k, _matrix(io.inputs[0], head), Span(rows.start + span.start, span.size), panel, lanes)
                    peaks = self._score(k, io, (*head, rows.start + span.start), panel, key_matrix, own)
                    _exponentiate(k, own, peaks, scales + span.start)
                self._weigh(k, io, head, rows, scores, scales, all_values)

    def _score(
        self, k: KernelBuilder, io: Operands, first_query: Sequence[Expr], panel: Pointer, keys: View, scores: View
    ) -> list[Expr]:
        """Returns the largest score of each query."""
        op = io.variant.task.op
        assert isinstance(op, Attention)
        (*head, first), lanes, count = first_query, io.target.lanes, scores.shape[1]
        peaks = [k.register(with_lanes(identity("max", FLOAT), lanes), "peak") for _ in range(0, count, lanes)]
        for span in k.tiles(keys.shape[1], self.score_tile.rows, name="keys"):
            sums = Sums(k, (span.size, count), panel, Panels(keys.shape[0], count, count, lanes), None, io.target)
            sums.accumulate([keys.at(0, key) for key in span.indices()], keys.shape[0], keys.strides[0], 0, self.unroll)
            for row, key in enumerate(span.indices()):
                for (query, value), peak in zip(sums.row(row), peaks):

                    def read(number: int) -> Expr:
                        return _matrix(io.inputs[number], head).load((first + query, key), 0, value.lanes)

                    score = k.let(with_lanes(apply_steps(op.steps, value, read), lanes), "score")
                    k.store(scores.at(key, query), score)
                    k.assign(peak, maximum(peak, score))
        return [k.let(peak) for peak in peaks]

    def _weigh(
        self,
        k: KernelBuilder,
        io: Operands,
        head: Sequence[Expr],
        rows: Span,
        powers: View,
        scales: Pointer,
        values: View,
    ) -> None:
        op = io.variant.task.op
        assert isinstance(op, Attention)
        (keys, width), lanes = io.inputs[2].shape[-2:], io.target.lanes
        panels = Panels(keys, width, width, lanes, (values.strides[-2], values.strides[-1]))
        for columns in k.tiles(width, values.shape[-1], name="columns"):
            panel = values.at(*head, columns.start // values.shape[-1], 0, 0)
            for span in k.tiles(rows.size, self.value_tile.rows, name="queries"):
                sums = Sums(k, (span.size, columns.size), panel, panels, None, io.target)
                sums.accumulate(
                    [powers.at(0, query) for query in span.indices()], keys, powers.strides[0], 0, self.unroll
                )
                for row, query in enumerate(span.indices()):
                    scale = k.let((scales + query).load(), "scale")
                    for column, value in sums.row(row):
                        result = where(equal(scale, scale), value * scale, 0) if op.zero_nan else value * scale
                        io.finish([(result, (*head, rows.start + query, columns.start + column))], len(head) + 1)

    def estimate(self, workload: Workload) -> float:
        (queries, depth, keys, columns), target = _sizes(workload.variant), workload.target
        heads, width = prod(workload.task.output.shape[:-2]), self.score_tile.vectors * target.lanes
        block = min(width * self.panels, queries)
        blocks, vectors = ceil_div(queries, block), ceil_div(queries, target.lanes)
        compute = product_cycles(self.score_tile, target, keys, queries, depth, self.unroll)
        compute += product_cycles(self.value_tile, target, block, columns, keys, self.unroll) * queries / block
        compute += vectors * (10 * keys + 3 * depth) + queries * columns / target.lanes * epilogue_cycles(
            workload.variant
        )
        # Rows that are far apart use only some of the cache's sets, and defeat its prefetcher.
        is_scattered = not self.copy and abs(workload.variant.inputs[2].strides[-2]) > columns
        footprint = keys * (depth + columns + block) * (2 if is_scattered else 1)
        memory = cost.fetch(workload, keys * (depth * ceil_div(queries, width) + columns * blocks), footprint)
        memory *= 4 if is_scattered and 4 * footprint > target.l2_bytes else 1
        compute += self.copy * (keys * (depth + columns) / 3 + cost.BARRIER / heads)
        passes = ceil_div(columns, self.value_tile.vectors * target.lanes) + 2
        memory += cost.fetch(workload, keys * queries * passes, keys * (block + self.value_tile.vectors * target.lanes))
        return cost.on_threads(workload, heads * cost.overlapped(compute, memory, hidden=0.7), heads * blocks)


def _matrix(tensor: View, head: Sequence[Expr]) -> View:
    """One head's matrix, of a tensor that may broadcast along any axis."""
    strides = (0,) * (len(head) + 2 - len(tensor.shape)) + tensor.strides
    start = tensor.start + sum(at * stride for at, stride in zip(head, strides))
    return View(start, (1, 1, *tensor.shape)[-2:], strides[-2:])


def _in_place(io: Operands, width: int) -> tuple[View, View]:
    """The keys, and the values seen as panels: (*head, panel, key, column)."""
    heads, (_, _, keys, columns), values = io.output.shape[:-2], _sizes(io.variant), io.inputs[2]
    *outer, down, across = (0,) * (len(io.output.shape) - len(values.shape)) + values.strides
    shape = (*heads, ceil_div(columns, width), keys, width)
    return io.inputs[1], View(values.start, shape, (*outer, width * across, down, across))


def _copies(k: KernelBuilder, io: Operands, width: int) -> tuple[View, View]:
    """A stage that packs each head's keys, and its values in panels: (*head, panel, key, column)."""
    heads, (_, depth, keys, columns), lanes = io.output.shape[:-2], _sizes(io.variant), io.target.lanes
    rank, shapes = len(heads), ((*heads, depth, keys), (*heads, ceil_div(columns, width), keys, width))
    by_key = dense_strides(shapes[0], Transpose.of_matrices(rank + 2).order)
    key_copy = View(k.scratch("keys", prod(shapes[0]), "shared"), shapes[0], by_key)
    value_copy = View(k.scratch("values", prod(shapes[1]), "shared"), shapes[1], dense_strides(shapes[1]))
    for *head, key in k.parallel(*heads, keys):
        for span in k.tiles(depth, lanes):
            k.store(
                key_copy.at(*head, span.start, key), _matrix(io.inputs[1], head).load((span.start, key), 0, span.size)
            )
        for span in k.tiles(columns, width):
            values = _matrix(io.inputs[2], head).load((key, span.start), 1, span.size)
            k.store(value_copy.at(*head, span.start // width, key, 0), values)
    return key_copy, value_copy


def _transpose(k: KernelBuilder, q: View, rows: Span, panel: Pointer, lanes: int) -> None:
    """Lanes beyond the last query repeat it."""
    width = round_up(rows.size, lanes)
    for steps in k.tiles(q.shape[1], lanes, name="steps"):
        for first in range(0, width, lanes):
            queries = (rows.start + min(first + lane, rows.size - 1) for lane in range(lanes))
            square = [with_lanes(q.load((query, steps.start), 1, steps.size), lanes) for query in queries]
            for step, vector in zip(steps.indices(), transposed(k, square)):
                k.store(panel + step * width + first, vector)


def _exponentiate(k: KernelBuilder, scores: View, peaks: Sequence[Expr], scales: Pointer) -> None:
    """In place. `scales` gets the reciprocal of each query's sum."""
    lanes = peaks[0].lanes
    zero = with_lanes(identity("sum", FLOAT), lanes)
    for vector, peak in enumerate(peaks):
        total = k.register(zero, "total")
        for part in k.tiles(scores.shape[0], LONGEST_SUM, name="part"):
            partial = k.register(zero)
            for span in k.tiles(part.size, SIDE_BY_SIDE, name="keys"):
                places = [scores.at(part.start + key, vector * lanes) for key in span.indices()]
                values = [place.load(lanes) - peak for place in places]
                groups = [joined(values)] if span.size == SIDE_BY_SIDE else values
                powers = [power for group in groups for power in parts(k.let(apply("exp", group), "powers"), lanes)]
                for place, power in zip(places, powers):
                    k.store(place, power)
                k.assign(partial, partial + reduce(add, powers))
            k.assign(total, total + partial)
        k.store(scales + vector * lanes, 1 / total)
