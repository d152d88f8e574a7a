"""Attention and its weights for one query at a time, as in a step of a decoder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.expr import Expr, apply, constant, dot, equal, lane, maximum, minimum, where, with_lanes
from strop.ir.loops import Pointer, View, ceil_div
from strop.ir.sizes import indicator, is_open
from strop.ir.tensor import Shape, identity
from strop.ops.attention import Attention, AttentionWeights
from strop.ops.epilogue import apply_epilogue
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.operands import Operands, has_plain_dot
from strop.templates.register_tile import Panels, Sums
from strop.templates.template import Template, Workload
from strop.templates.vectors import LONGEST_SUM, across_lanes, filled, sums_of_each

_LANES_A_QUERY = 4  # with fewer lanes than this to a query, a lane for each query is faster
_VALUE_VECTORS = 4  # of columns, in registers
_UNROLL = 4
_KEYS_AHEAD = 32  # how far keys and values are prefetched
_SUM_OF_LANES = 2  # cycles for each key


def is_attention(variant: Variant, op: type[Attention | AttentionWeights]) -> bool:
    if not isinstance(variant.task.op, op) or variant.has_blocks:
        return False
    inputs = variant.task.inputs
    return has_plain_dot(inputs[0].dtype) and all(x.size for x in inputs)


@dataclass(frozen=True)
class SingleQuery(Template):
    """Attention, or its weights, for one query at a time. Keys and values are read once and in place, so it is
    limited by memory alone.

    for each head and query (parallel):
        for each vector of keys: multiply, scale and mask
        find the largest score, turn the scores into powers, and sum them
        for each panel of the values' columns: multiply, divide by the sum, finish and store
    """

    template: ClassVar[str] = "single_query"
    handles_open_sizes: ClassVar[bool] = True

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return is_attention(variant, Attention) or is_attention(variant, AttentionWeights)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        key_count = io.inputs[1].shape[-1]
        scores = k.scratch("scores", key_count + io.target.lanes, "private", io.inputs[0].start.dtype)
        for *head, query in k.parallel(*io.output.shape[:-1]):
            row = _QueryRow(k, io, head, query, scores)
            scale = row.exponentiate(row.score())
            if isinstance(io.variant.task.op, Attention):
                row.multiply_values(scale)
            else:
                row.store_weights(scale)

    def estimate(self, workload: Workload) -> float:
        task = workload.task
        lanes = workload.target.lanes
        depth, keys = task.inputs[1].shape[-2:]
        columns = task.output.shape[-1] if isinstance(task.op, Attention) else 0
        elements = keys * (depth + columns)
        vectors = keys * (ceil_div(depth, lanes) + ceil_div(columns, lanes))
        one_query = vectors + keys * _SUM_OF_LANES + ceil_div(keys, lanes) * fitted.SOFTMAX_VECTOR + fitted.WORK_ITEM
        one_query += cost.fetch(workload, elements, elements)
        queries = prod(task.output.shape[:-1])
        cycles = cost.on_threads(workload, queries * one_query, queries)
        # More queries read the same keys again and again, which the other templates avoid.
        return cycles * ceil_div(task.output.shape[-2], _most_queries(workload.target))


def _most_queries(target: Target) -> int:
    return max(target.lanes // _LANES_A_QUERY, 1)


@contextmanager
def unless_few_queries(k: KernelBuilder, io: Operands) -> Iterator[None]:
    """If the number of queries is open, run `SingleQuery` for a few, and the block's stages only for more.

    One kernel serves both a decoder's prompt and its steps, whichever of them its schedule was chosen for.
    """
    queries = io.output.shape[-2]
    has_few = indicator(queries <= _most_queries(io.target)) if is_open(queries) else 0
    if has_few != 0:
        with k.stages_if(has_few):
            SingleQuery().emit(k, io)
    with k.stages_if(1 - has_few):
        yield


def takes_single_queries(workload: Workload) -> bool:
    """Whether `unless_few_queries` runs `SingleQuery` at one point of an open workload."""
    if workload.origin is None:
        return False
    variant, _ = workload.origin
    return is_open(variant.output.shape[-2]) and workload.task.output.shape[-2] <= _most_queries(workload.target)


class _QueryRow:
    """Emits the parts of the algorithm for one query. `scores` has room for a vector after the last key."""

    def __init__(self, k: KernelBuilder, io: Operands, head: Sequence[Expr], query: Expr, scores: Pointer) -> None:
        assert isinstance(io.variant.task.op, Attention | AttentionWeights)
        self.k = k
        self.io = io
        self.op = io.variant.task.op
        self.head = head
        self.query = query
        self.scores = scores
        self.lanes = io.target.lanes
        self.queries = head_matrix(io.inputs[0], head)
        self.keys = head_matrix(io.inputs[1], head)
        self.depth, self.key_count = self.keys.shape
        self.zero = with_lanes(identity("sum", scores.dtype), self.lanes)

    def score(self) -> Expr:
        """Store the scaled and masked scores. Return the largest, in every lane."""
        k = self.k
        lanes = self.lanes
        products = self._products_across_keys if self.keys.strides[1] == 1 else self._products_along_depth
        for number in k.loop(ceil_div(self.key_count, lanes), name="keys"):
            active = k.let(minimum(self.key_count - number * lanes, lanes), "active")
            keys = MaskedSpan(number * lanes, lanes, active)
            k.store(self.scores + keys.start, self._scale_and_mask(products(keys), keys))
        lowest = with_lanes(identity("max", self.scores.dtype), lanes)
        k.store(self.scores + self.key_count, lowest)  # so that the lanes beyond the last key get no weight
        peak = k.register(lowest, "peak")
        for number in k.loop(ceil_div(self.key_count, lanes), name="keys"):
            k.assign(peak, maximum(peak, (self.scores + number * lanes).load(lanes)))
        return k.let(across_lanes("max", k.let(peak)), "peak")

    def _products_across_keys(self, keys: MaskedSpan) -> Expr:
        k = self.k
        total = k.register(self.zero)
        for step in k.loop(self.depth, name="step"):
            factor = with_lanes(self.queries.at(self.query, step).load(), self.lanes)
            k.assign(total, dot(factor, self.keys.load((step, keys.start), 1, keys.size, keys.active), total))
        return k.let(total, "products")

    def _products_along_depth(self, keys: MaskedSpan) -> Expr:
        """Each key has a vector of partial sums. Lanes beyond the last key repeat it."""
        k = self.k
        lanes = self.lanes
        step_stride, key_stride = self.keys.strides
        starts = [k.pin(self.keys.at(0, minimum(keys.start + at, self.key_count - 1)), "key") for at in range(lanes)]
        totals = [k.register(self.zero) for _ in starts]
        for steps in k.masked_tiles(self.depth, lanes, lanes, name="steps"):
            query = self.queries.load((self.query, steps.start), 1, steps.size, steps.active)
            query = k.let(filled(query, lanes, lane(self.zero, 0)), "query")
            for start, total in zip(starts, totals):
                place = start + steps.start * step_stride
                k.prefetch(place + _KEYS_AHEAD * key_stride)
                key = filled(place.load(steps.size, step_stride, steps.active), lanes, lane(self.zero, 0))
                k.assign(total, dot(query, key, total))
        return sums_of_each(k, totals)

    def _scale_and_mask(self, products: Expr, keys: MaskedSpan) -> Expr:
        def read_mask(number: int) -> Expr:
            mask = head_matrix(self.io.inputs[number], self.head)
            return mask.load((self.query, keys.start), 1, keys.size, keys.active)

        return with_lanes(apply_epilogue(self.op.steps, products, read_mask), self.lanes)

    def exponentiate(self, peak: Expr) -> Expr:
        """Replace each score by `exp(score - peak)`. Return one over the sum of those."""
        k = self.k
        lanes = self.lanes
        total = k.register(self.zero, "total")
        for part in k.pieces(ceil_div(self.key_count, lanes), LONGEST_SUM, name="part"):
            partial = k.register(self.zero)
            for number in k.loop(part.size, name="keys"):
                place = self.scores + (part.start + number) * lanes
                powers = k.let(apply("exp", place.load(lanes) - peak), "powers")
                k.store(place, powers)
                k.assign(partial, partial + powers)
            k.assign(total, total + partial)
        has_keys = constant(self.key_count) > 0  # with none, the result is a sum of nothing
        return k.let(where(has_keys, 1 / lane(across_lanes("sum", k.let(total)), 0), 0), "scale")

    def store_weights(self, scale: Expr) -> None:
        for keys in self.k.masked_tiles(self.key_count, self.lanes, self.lanes, name="keys"):
            self._finish((self.scores + keys.start).load(keys.size) * scale, keys.start, keys.active)

    def multiply_values(self, scale: Expr) -> None:
        assert isinstance(self.op, Attention)
        k = self.k
        values = head_matrix(self.io.inputs[2], self.head)
        width = _VALUE_VECTORS * self.lanes
        key_stride, column_stride = values.strides
        panels = Panels(self.key_count, values.shape[1], width, self.lanes, (key_stride, column_stride), self.io.dot)
        for columns in k.masked_tiles(values.shape[1], width, self.lanes, name="columns"):
            panel = values.at(0, columns.start)
            sums = Sums(k, (1, columns.size), panel, panels, None, self.io.target, (), columns.active, _KEYS_AHEAD)
            sums.accumulate([self.scores], self.key_count, 1, 0, _UNROLL)
            for column, value in sums.row(0):
                result = value * scale
                if self.op.zero_nan:  # a query whose keys are all masked has a scale of NaN
                    result = where(equal(scale, scale), result, 0)
                self._finish(result, columns.start + column, columns.active)

    def _finish(self, vector: Expr, column: Expr, active: Expr | None) -> None:
        index = (*self.head, self.query, column)
        self.io.finish([(vector, index)], len(index) - 1, active)


def broadcast_strides(tensor: View, rank: int) -> Shape:
    return (0,) * (rank - len(tensor.shape)) + tensor.strides


def head_matrix(tensor: View, head: Sequence[Expr]) -> View:
    """Return one head's matrix, of a tensor that may broadcast along any axis."""
    strides = broadcast_strides(tensor, len(head) + 2)
    start = tensor.start + sum(at * stride for at, stride in zip(head, strides))
    return View(start, (1, 1, *tensor.shape)[-2:], strides[-2:])
