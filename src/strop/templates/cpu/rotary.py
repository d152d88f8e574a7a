"""Rotary position embedding."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, shuffle, unravel, with_lanes
from strop.ir.loops import View, axis_order, ceil_div
from strop.ir.sizes import is_open
from strop.ops.rotary import Rotate
from strop.templates import cost, fitted
from strop.templates.operands import Operands, ResultVector, epilogue_cycles, has_plain_inputs
from strop.templates.template import Template, Workload, knob

_ITEM_ELEMENTS = 8192  # so that a decoder's step is one work item, for which no thread waits for another
_VECTOR_CYCLES = 2


def _blocks(workload: Workload) -> list[int]:
    return [_ITEM_ELEMENTS // 8, _ITEM_ELEMENTS] if cost.has_many_threads(workload) else [_ITEM_ELEMENTS]


@dataclass(frozen=True)
class Rotary(Template):
    """Rotary position embedding in one pass, in the order in which the output lies in memory.

    for each block of rows (parallel):
        for each row and vector of pairs: rotate, finish and store
        copy the features beyond the pairs
    """

    template: ClassVar[str] = "rotary"
    handles_open_sizes: ClassVar[bool] = True

    block: int = knob(_blocks, "elements in one work item", default=_ITEM_ELEMENTS)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, Rotate) or variant.has_blocks:
            return False
        return has_plain_inputs(variant) and not is_open(variant.output.shape[-1])

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        *shape, features = io.output.shape
        order = axis_order(io.output.strides[:-1])
        block_rows = ceil_div(self.block, features)
        for (number,) in k.parallel(ceil_div(prod(shape), block_rows)):
            for block in k.piece(prod(shape), block_rows, number):
                for position in k.loop(block.size, name="row"):
                    index = unravel(block.start + position, [shape[axis] for axis in order])
                    row = [k.let(index[order.index(axis)]) for axis in range(len(shape))]
                    for results in _rotated(k, io, row):
                        io.finish(results, len(shape))

    def estimate(self, workload: Workload) -> float:
        size = workload.task.output.size
        items = ceil_div(size, self.block)
        cycles = size / workload.target.lanes * (_VECTOR_CYCLES + epilogue_cycles(workload.variant))
        cycles += cost.fetch(workload, 2 * size, 2 * size) + items * fitted.WORK_ITEM
        return cost.on_threads(workload, cycles, items)


def _rotated(k: KernelBuilder, io: Operands, row: Sequence[Expr]) -> Iterator[list[ResultVector]]:
    """Loop over a row's features, and yield their results."""
    op = io.variant.task.op
    assert isinstance(op, Rotate)
    x, cos, sin = io.inputs[:3]
    lanes = io.target.lanes
    width = 2 * op.pairs

    def load(tensor: View, span: Span) -> Expr:
        index = (*row, span.start)[-len(tensor.shape) :]
        return k.let(tensor.load(index, len(index) - 1, span.size))

    def angles(table: View, features: Span) -> Expr:
        if table.shape[-1] == width:
            return load(table, features)
        if not op.interleaved:
            return load(table, Span(features.start % op.pairs, features.size))
        by_pair = with_lanes(load(table, Span(features.start // 2, features.size // 2)), features.size)
        return shuffle(by_pair, by_pair, (at // 2 for at in range(features.size)))

    if op.interleaved:
        for span in k.tiles(width, lanes, name="features"):
            own = load(x, span)
            partners = shuffle(-own, own, (span.size + at - 1 if at % 2 else at + 1 for at in range(span.size)))
            yield [(own * angles(cos, span) + partners * angles(sin, span), (*row, span.start))]
    else:
        for first in k.tiles(op.pairs, lanes, name="pairs"):
            second = Span(first.start + op.pairs, first.size)
            a, b = load(x, first), load(x, second)
            yield [
                (a * angles(cos, first) - b * angles(sin, first), (*row, first.start)),
                (b * angles(cos, second) + a * angles(sin, second), (*row, second.start)),
            ]
    for rest in k.tiles(x.shape[-1] - width, lanes, name="rest"):
        span = Span(rest.start + width, rest.size)
        yield [(load(x, span), (*row, span.start))]
