"""The loops of the `single_query` template, and how it cuts heads and keys into work items."""

from collections.abc import Iterator, Sequence
from functools import partial
from math import inf, nan, prod
from typing import NamedTuple

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece, Span
from strop.ir.expr import Expr, Index, apply, constant, dot, fma, lane, maximum, minimum, unravel, where, with_lanes
from strop.ir.loops import Pointer, View, ceil_div, dense_strides, only_active, round_up
from strop.ir.sizes import Dim, greatest, indicator, is_open, least
from strop.ir.tensor import Shape, identity
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.epilogue import apply_epilogue
from strop.targets import Target
from strop.templates.cpu.attention_softmax import finished, inverse_total, peak_with_sink
from strop.templates.cpu.visible_keys import VisibleKeys, head_matrix, mask_reader
from strop.templates.operands import Operands
from strop.templates.register_tile import Panels, Sums, line_elements
from strop.templates.vectors import LONGEST_SUM, across_lanes, filled, sums_of_each

_LANES_A_QUERY = 4  # with fewer lanes than this to a query, a lane for each query is faster
_VECTORS = 4  # of one key or value, in registers
_UNROLL = 1  # prefetches that come in bursts are slower
_KEYS_AHEAD = 32  # how far keys and values are prefetched
_FEW_KEYS = 64  # that are not worth splitting
_PART_KEYS = 512  # at most, unless that would make too many parts
_MOST_PARTS = 32  # unless a schedule asks for more work items
JOINED_TOGETHER = 16  # groups in one work item, so that a decoder's step has one item, and no thread waits for it


def most_queries(target: Target) -> int:
    return max(target.lanes // _LANES_A_QUERY, 1)


def has_few_queries(variant: Variant, target: Target) -> Dim:
    """Return 1 if there are few enough queries to take them one at a time, and otherwise 0."""
    return indicator(variant.output.shape[-2] <= most_queries(target))


def heads_in_group(variant: Variant) -> int:
    """Return how many heads share their keys and values. They lie along the last of the batch axes."""
    heads = variant.output.shape[:-2]
    shared = variant.inputs[1 : 3 if isinstance(variant.task.op, Attention) else 2]
    is_group = heads and not is_open(heads[-1]) and all(x.strides[-3:-2] in ((), (0,)) for x in shared)
    return heads[-1] if is_group else 1


def part_count(variant: Variant, target: Target, key_items: int) -> Dim:
    """Return into how many parts the keys are split. An even number suits two threads, whatever the heads.

    If there are keys enough, the work items come near to `key_items` or to a multiple of it, from below.
    """
    if not isinstance(variant.task.op, Attention):
        return 1
    keys = variant.inputs[1].shape[-1]
    pairs = least(ceil_div(greatest(keys - _FEW_KEYS, 0), 2 * _PART_KEYS), _MOST_PARTS // 2)
    parts = 2 * pairs
    if key_items:
        unsplit_items = greatest(prod(variant.output.shape[:-1]) // heads_in_group(variant), 1)
        multiple = greatest(key_items // unsplit_items, 1)
        most = least(ceil_div(keys, _FEW_KEYS), greatest(multiple, _MOST_PARTS))
        parts = least(round_up(ceil_div(keys, _PART_KEYS), multiple), most)
    return greatest(parts * has_few_queries(variant, target), 1)


def emit_single_queries(k: KernelBuilder, io: Operands, visible: VisibleKeys, key_items: int) -> None:
    kernel = _GroupKernel(k, io, key_items)
    is_weights = isinstance(io.variant.task.op, AttentionWeights)
    for *group, query, part in k.parallel(*kernel.groups, kernel.queries, kernel.parts):
        keys = kernel.part_of(visible, group, query, part)
        kernel.score(group, query, keys)
        for member in k.loop(kernel.group_size, name="head"):
            peak, total = kernel.exponentiate(member, keys)
            head = kernel.head(group, member)
            if is_weights:
                kernel.store_weights(head, query, member, total)
            else:
                kernel.note_part(head, query, part, peak, total)
        if not is_weights:
            kernel.multiply_values(group, query, part, keys)
    if not is_weights:
        kernel.join_parts()


class _Stream(NamedTuple):
    """A part's keys or values, and what is read after them. Prefetching runs on from the one into the other."""

    start: Pointer
    rows: Index
    stride: Dim
    then: Pointer

    def ahead_of(self, row: Expr) -> Pointer:
        wanted = row + minimum(self.rows, _KEYS_AHEAD)
        beyond = self.then + (wanted - self.rows) * self.stride
        return (self.start + wanted * self.stride).only_if(wanted < self.rows, beyond)

    def prefetch(self, k: KernelBuilder, columns: MaskedSpan, rows: Span) -> None:
        ahead = k.pin(self.ahead_of(rows.start) + columns.start, "ahead")
        for row in range(rows.size):
            for column in range(0, columns.size, line_elements(ahead.dtype)):
                k.prefetch(ahead + row * self.stride + column, soon=True)


class _GroupKernel:
    """Emits the parts of the algorithm. A `group` is an index into the batch axes, without that of its members."""

    def __init__(self, k: KernelBuilder, io: Operands, key_items: int) -> None:
        """Reserve the scratch."""
        assert isinstance(io.variant.task.op, Attention | AttentionWeights)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.lanes = lanes = io.target.lanes
        dtype = io.inputs[0].start.dtype
        self.zero = with_lanes(identity("sum", dtype), lanes)
        *heads, self.queries, columns = io.output.shape
        self.group_size = heads_in_group(io.variant)
        self.groups = heads[:-1] if self.group_size > 1 else heads
        self.parts = part_count(io.variant, io.target, key_items)
        most_heads = io.target.registers // (_VECTORS + 1) - 1
        self.tile_heads = ceil_div(self.group_size, ceil_div(self.group_size, most_heads))

        shape: Shape = (self.group_size, lanes, lanes)
        self.by_key = View(k.scratch("products", prod(shape), "private", dtype), shape, dense_strides(shape))
        row_size = round_up(ceil_div(io.inputs[1].shape[-1], self.parts), lanes) + lanes
        scores = k.scratch("scores", self.group_size * row_size, "private", dtype)
        self.scores = View(scores, (self.group_size, row_size), (row_size, 1))
        # For each head, query and part: its largest score and its sum of powers, and from the next line on its sums.
        self.first_sum = line_elements(dtype)
        shape = (*heads, self.queries, self.parts, self.first_sum + round_up(columns, self.first_sum))
        size = prod(shape) if isinstance(self.op, Attention) else 0
        self.by_part = View(k.scratch("parts", size, "shared", dtype), shape, dense_strides(shape))

    def head(self, group: Sequence[Expr], member: Expr) -> tuple[Expr, ...]:
        return (*group, member) if self.group_size > 1 else tuple(group)

    def part_of(self, visible: VisibleKeys, group: Sequence[Expr], query: Expr, part: Expr) -> Piece:
        """Return one part of the keys that a group sees. It starts at a whole vector of them, and may be empty."""
        k = self.k
        keys = visible.of((*self.head(group, constant(0)), query), len(group), self.group_size)
        if self.parts == 1:
            return keys
        share = ceil_div(constant(keys.size), self.parts)
        size = k.let(ceil_div(share, self.lanes) * self.lanes, "size")
        first = k.let(minimum(part * size, keys.size), "first")
        return Piece(k.let(keys.start + first), k.let(maximum(minimum(keys.size - first, size), 0), "count"))

    def score(self, group: Sequence[Expr], query: Expr, part: Piece) -> None:
        """Store each head's scaled and masked scores. The lanes beyond the last key get no weight."""
        k = self.k
        lanes = self.lanes
        keys = head_matrix(self.io.inputs[1], self.head(group, constant(0)))
        is_transposed = keys.strides[1] == 1
        then = keys.at(0, part.start + part.size)
        if isinstance(self.op, Attention):
            then = head_matrix(self.io.inputs[2], self.head(group, constant(0))).at(part.start, 0)
        stream = _Stream(k.pin(keys.at(0, part.start)), part.size, keys.strides[1], k.pin(then))
        for span in k.masked_tiles(part.size, lanes, lanes, name="keys"):
            active = constant(span.size) if span.size < lanes else span.active
            vector = MaskedSpan(part.start + span.start, lanes, active)
            if not is_transposed:
                self._multiply_along_depth(group, query, stream, Piece(span.start, lanes if active is None else active))
            for member in k.loop(self.group_size, name="head"):
                head = self.head(group, member)
                if is_transposed:
                    products = self._products_across_keys(head, query, vector)
                else:
                    products = sums_of_each(k, [self.by_key.at(member, key, 0).load(lanes) for key in range(lanes)])
                scores = apply_epilogue(self.op.steps, products, mask_reader(self.io, head, query, vector))
                scores = only_active(with_lanes(scores, lanes), active, identity("max", scores.dtype))
                k.store(self.scores.at(member, span.start), scores)

    def _products_across_keys(self, head: Sequence[Expr], query: Expr, vector: MaskedSpan) -> Expr:
        k = self.k
        queries, keys = (head_matrix(x, head) for x in self.io.inputs[:2])
        total = k.register(self.zero)
        for step in k.loop(keys.shape[0], name="step"):
            factor = with_lanes(queries.at(query, step).load(), self.lanes)
            k.assign(total, dot(factor, keys.load((step, vector.start), 1, vector.size, vector.active), total))
        return k.let(total, "products")

    def _multiply_along_depth(self, group: Sequence[Expr], query: Expr, stream: _Stream, keys: Piece) -> None:
        """Store a vector of partial sums for each head and key. Memory is fastest if keys are read one by one."""
        k = self.k
        lanes = self.lanes
        depth = self.io.inputs[1].shape[-2]
        query_stride = self.io.inputs[0].strides[-1]
        key_stride = self.io.inputs[1].strides[-2]

        def load(start: Pointer, stride: Dim, steps: MaskedSpan) -> Expr:
            vector = (start + steps.start * stride).load(steps.size, stride, steps.active)
            return k.let(filled(vector, lanes, lane(self.zero, 0)))

        for tile in k.tiles(self.group_size, self.tile_heads, name="heads"):
            heads = [self.head(group, member) for member in tile.indices()]
            queries = [k.pin(head_matrix(self.io.inputs[0], head).at(query, 0), "query") for head in heads]
            for number in k.loop(keys.size, name="key"):
                start = k.pin(stream.start + (keys.start + number) * stream.stride, "key")
                totals = [k.register(self.zero) for _ in heads]
                for span in k.masked_tiles(depth, _VECTORS * lanes, lanes, name="steps"):
                    stream.prefetch(k, span, Span(keys.start + number, 1))
                    for step in range(0, span.size, lanes):
                        steps = MaskedSpan(span.start + step, min(lanes, span.size - step), span.active)
                        key = load(start, key_stride, steps)
                        for row, total in zip(queries, totals):
                            k.assign(total, dot(load(row, query_stride, steps), key, total))
                for member, total in zip(tile.indices(), totals):
                    k.store(self.by_key.at(member, number, 0), total)

    def exponentiate(self, member: Expr, part: Piece) -> tuple[Expr, Expr]:
        """Replace each of a head's scores by `exp(score - peak)`. Return the peak, and the sum of those."""
        k = self.k
        lanes = self.lanes
        scores = k.pin(self.scores.at(member, 0), "scores")
        vectors = ceil_div(constant(part.size), lanes)
        # The peak is finite, so that a part whose keys are all hidden has a sum of 0.
        largest = k.register(with_lanes(constant(scores.dtype.min, scores.dtype), lanes), "peak")
        for number in k.loop(vectors, name="keys"):
            k.assign(largest, maximum(largest, (scores + number * lanes).load(lanes)))
        peak = k.let(across_lanes("max", k.let(largest)), "peak")
        total = k.register(self.zero, "total")
        for piece in k.pieces(vectors, LONGEST_SUM, name="piece"):
            in_piece = k.register(self.zero)
            for number in k.loop(piece.size, name="keys"):
                place = scores + (piece.start + number) * lanes
                powers = k.let(apply("exp_of_negative", place.load(lanes) - peak), "powers")
                k.store(place, powers)
                k.assign(in_piece, in_piece + powers)
            k.assign(total, total + in_piece)
        return lane(peak, 0), k.let(lane(across_lanes("sum", k.let(total)), 0), "total")

    def store_weights(self, head: Sequence[Expr], query: Expr, member: Expr, total: Expr) -> None:
        scale = self.k.let(inverse_total(self.io, total), "scale")
        for keys in self.k.masked_tiles(self.io.output.shape[-1], self.lanes, self.lanes, name="keys"):
            weights = self.scores.at(member, keys.start).load(keys.size) * scale
            self.io.finish([(weights, (*head, query, keys.start))], len(head) + 1, keys.active)

    def note_part(self, head: Sequence[Expr], query: Expr, part: Expr, peak: Expr, total: Expr) -> None:
        self.k.store(self.by_part.at(*head, query, part, 0), peak)
        self.k.store(self.by_part.at(*head, query, part, 1), total)

    def multiply_values(self, group: Sequence[Expr], query: Expr, part: Expr, keys: Piece) -> None:
        """Store each head's sums of powers times values."""
        k = self.k
        values = head_matrix(self.io.inputs[2], self.head(group, constant(0)))
        width = _VECTORS * self.lanes
        key_stride, column_stride = values.strides
        stream = _Stream(k.pin(values.at(keys.start, 0)), keys.size, key_stride, self._next_keys(group, part, keys))
        float_dot = self.io.target.dot(values.start.dtype)  # under any precision
        panels = Panels(values.shape[0], values.shape[1], width, self.lanes, (key_stride, column_stride), float_dot)
        for columns in k.masked_tiles(values.shape[1], width, self.lanes, name="columns"):
            panel = values.at(0, columns.start)
            prefetch = partial(stream.prefetch, k, columns)
            for tile in k.tiles(self.group_size, self.tile_heads, name="heads"):
                shape = (tile.size, columns.size)
                sums = Sums(k, shape, panel, panels, None, self.io.target, active=columns.active)
                rows = [self.scores.at(member, 0) for member in tile.indices()]
                sums.accumulate(rows, keys.size, 1, keys.start, _UNROLL, prefetch)
                for row, member in enumerate(tile.indices()):
                    start = self.by_part.at(*self.head(group, member), query, part, self.first_sum + columns.start)
                    for column, vector in sums.row(row):
                        k.store(start + column, vector)

    def _next_keys(self, group: Sequence[Expr], part: Expr, keys: Piece) -> Pointer:
        """Guess where the next work item starts to read: in the next part, or else in the next group."""
        own = head_matrix(self.io.inputs[1], self.head(group, constant(0)))
        next_group = (*group[:-1], group[-1] + 1) if group else ()
        following = head_matrix(self.io.inputs[1], self.head(next_group, constant(0))).at(0, 0)
        return self.k.pin(own.at(0, keys.start + keys.size).only_if(part + 1 < self.parts, following), "next")

    def join_parts(self) -> None:
        """Emit the stage that makes each query's results of its parts."""
        k = self.k
        extents = (*self.groups, self.queries)
        for (number,) in k.parallel(ceil_div(prod(extents), JOINED_TOGETHER)):
            for block in k.piece(prod(extents), JOINED_TOGETHER, number):
                for position in k.loop(block.size, name="group"):
                    *group, query = map(k.let, unravel(block.start + position, extents))
                    for member in k.loop(self.group_size, name="head"):
                        self._join(self.head(group, member), query)

    def _join(self, head: Sequence[Expr], query: Expr) -> None:
        assert isinstance(self.op, Attention)
        k = self.k
        lanes = self.lanes
        first = k.pin(self.by_part.at(*head, query, 0, 0), "parts")

        def each_part() -> Iterator[Pointer]:
            return (first + part * self.by_part.strides[-2] for part in k.loop(self.parts, name="part"))

        largest = k.register(first.load(), "peak")
        for part in each_part():
            k.assign(largest, maximum(largest, part.load()))
        peak, first_power = peak_with_sink(k, self.io, head, MaskedSpan(query, 1), k.let(largest))
        total = k.register(first_power, "total")
        for part in each_part():
            share = k.let(apply("exp", part.load() - peak), "share")
            k.store(part, share)
            k.assign(total, total + share * (part + 1).load())
        # Where all keys are hidden, a plain softmax divides 0 by 0.
        scale = k.let(inverse_total(self.io, total), "scale")
        scale = k.let(where(scale < inf, scale, nan), "scale")

        for columns in k.masked_tiles(self.io.output.shape[-1], _VECTORS * lanes, lanes, name="columns"):
            sizes = {column: min(lanes, columns.size - column) for column in range(0, columns.size, lanes)}
            sums = {column: k.register(with_lanes(lane(self.zero, 0), size)) for column, size in sizes.items()}
            for part in each_part():
                for column, register in sums.items():
                    vector = (part + self.first_sum + columns.start + column).load(register.lanes)
                    k.assign(register, fma(part.load(), vector, register))
            results = [
                (finished(self.op, register, scale), (*head, query, columns.start + column))
                for column, register in sums.items()
            ]
            self.io.finish(results, len(head) + 1, columns.active)
