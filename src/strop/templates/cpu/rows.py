"""Layer normalisation and softmax."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt, prod
from typing import ClassVar, TypeAlias

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Expr, apply, constant, ravel, unravel, with_lanes
from strop.ir.loops import Pointer, axis_order, ceil_div
from strop.ir.tensor import Reducer, Shape, combine, identity
from strop.ops import Normalize, Softmax
from strop.templates import cost
from strop.templates.operands import Operands, epilogue_cycles, is_float32
from strop.templates.register_tile import Blocks, block_sizes
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import across_lanes, filled

Place: TypeAlias = tuple[tuple[Expr, ...], Span]  # in a row: its outer axes, and a vector along the innermost

_LONGEST_SUM = 256  # vectors; a longer sum is taken in parts, or float32 would lose its small terms
_UNROLLED = 6  # vectors; a row this short needs no loop


def _axes(variant: Variant) -> tuple[list[int], list[int]]:
    """The axes that tell rows apart and those within a row, each from outermost to innermost in memory."""
    op = variant.task.op
    assert isinstance(op, Normalize | Softmax)
    order = axis_order(variant.inputs[0].strides)
    return [axis for axis in order if axis not in op.axes], [axis for axis in order if axis in op.axes]


def _extents(variant: Variant, axes: Sequence[int]) -> Shape:
    return tuple(variant.output.shape[axis] for axis in axes)


def _blocks(workload: Workload) -> list[int]:
    rows = prod(_extents(workload.variant, _axes(workload.variant)[0]))
    return block_sizes(rows, least=min(ceil_div(2048 * rows, workload.task.output.size), rows))


@dataclass(frozen=True)
class Rows(Template):
    """Normalisation or softmax of contiguous rows. Each row is read three times while it is in the cache,
    and several go together, so that one's sum need not wait for the last addition to end.

    for each block of rows (parallel):
        for each few rows: find their means or maxima; sum their squares or powers; scale, finish and store
    """

    template: ClassVar[str] = "rows"

    together: int = knob([1, 2, 4], "rows that advance side by side")
    block: int = knob(_blocks, "rows in one work item")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, Normalize | Softmax) or not is_float32(variant) or variant.has_blocks:
            return False
        return any(variant.inputs[0].strides[axis] == 1 for axis in _axes(variant)[1][-1:])

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op, (outer, inner) = io.variant.task.op, _axes(io.variant)
        counts, length = _extents(io.variant, outer), prod(_extents(io.variant, inner))
        blocks = Blocks(prod(counts), self.together, self.block)
        powers = k.scratch("powers", min(self.together, prod(counts)) * length * isinstance(op, Softmax), "private")
        for (block,) in k.parallel(blocks.count):
            for span, _ in blocks.each_tile(k, block):
                rows = _Rows(k, io, inner, [dict(zip(outer, unravel(row, counts))) for row in span.indices()])
                if isinstance(op, Normalize):
                    rows.normalize(op, length)
                else:
                    rows.softmax([powers + row * length for row in range(span.size)])

    def estimate(self, workload: Workload) -> float:
        variant, lanes = workload.variant, workload.target.lanes
        rows, size = prod(_extents(variant, _axes(variant)[0])), variant.output.type.size
        together, vectors = min(self.together, rows), ceil_div(size // rows, lanes)
        work = (9 if isinstance(variant.task.op, Softmax) else 2.5) + epilogue_cycles(variant)
        compute = rows * (vectors * (work + 4 / together) + 10 + 40 / together)
        blocks = Blocks(rows, self.together, self.block)
        cycles = cost.overlapped(compute, cost.fetch(workload, 2 * size, 2 * size), hidden=0.5)
        return cost.on_threads(workload, cycles + 20 * blocks.count, blocks.count)


class _Rows:
    """A few rows, each given by its position along the other axes."""

    def __init__(self, k: KernelBuilder, io: Operands, axes: Sequence[int], rows: Sequence[dict[int, Expr]]) -> None:
        self.k, self.io, self.axes, self.rows, self.lanes = k, io, axes, rows, io.target.lanes
        self.extents = _extents(io.variant, axes)

    def normalize(self, op: Normalize, length: int) -> None:
        means = [self.k.let(total * (1 / length)) for total in self._reduce("sum", self._load)] if op.centred else []

        def deviation(row: int, place: Place) -> Expr:
            value = self._load(row, place)
            return self.k.let(value - with_lanes(means[row], value.lanes)) if means else value

        squares = self._reduce("sum", lambda row, place: (value := deviation(row, place)) * value)
        self._store(deviation, [1 / apply("sqrt", total * (1 / length) + op.epsilon) for total in squares])

    def softmax(self, scratch: Sequence[Pointer]) -> None:
        peaks = self._reduce("max", self._load)

        def kept(row: int, place: Place) -> Pointer:
            return scratch[row] + ravel((*place[0], place[1].start), self.extents)

        def power(row: int, place: Place) -> Expr:
            value = self.k.let(apply("exp", self._load(row, place) - with_lanes(peaks[row], place[1].size)))
            self.k.store(kept(row, place), value)
            return value

        totals = self._reduce("sum", power)
        self._store(lambda row, place: kept(row, place).load(place[1].size), [1 / total for total in totals])

    def _index(self, row: int, place: Place) -> list[Expr]:
        at = self.rows[row] | dict(zip(self.axes, (*place[0], place[1].start)))
        return [at[axis] for axis in sorted(at)]

    def _load(self, row: int, place: Place) -> Expr:
        return self.io.inputs[0].load(self._index(row, place), self.axes[-1], place[1].size)

    def _vectors(self, part: Span) -> Iterator[Span]:
        if part.size <= _UNROLLED * self.lanes:
            yield from (
                Span(part.start + at, min(self.lanes, part.size - at)) for at in range(0, part.size, self.lanes)
            )
        else:
            yield from (Span(part.start + span.start, span.size) for span in self.k.tiles(part.size, self.lanes))

    def _reduce(self, reducer: Reducer, element: Callable[[int, Place], Expr]) -> list[Expr]:
        """Each row's total, in every lane."""
        k, lanes, nothing = self.k, self.lanes, identity(reducer, FLOAT)
        totals = [k.register(with_lanes(nothing, lanes)) for _ in self.rows]
        (*outer, inner), lines = self.extents, prod(self.extents[:-1])
        longest = max(_LONGEST_SUM, isqrt(lines * ceil_div(inner, lanes)))
        is_short = lines * ceil_div(inner, lanes) <= longest
        for some in k.tiles(lines, max(longest // ceil_div(inner, lanes), 1), name="lines"):
            for part in k.tiles(inner, longest * lanes, name="part"):
                partials = totals if is_short else [k.register(with_lanes(nothing, lanes)) for _ in totals]
                for line in k.loop(some.size, name="line"):
                    for span in self._vectors(part):
                        for row, partial in enumerate(partials):
                            value = element(row, (unravel(some.start + line, outer), span))
                            k.assign(partial, combine(reducer, partial, filled(value, lanes, nothing)))
                for total, partial in zip(totals, () if is_short else partials):
                    k.assign(total, combine(reducer, total, partial))
        return [k.let(across_lanes(reducer, total)) for total in totals]

    def _store(self, element: Callable[[int, Place], Expr], factors: Sequence[Expr]) -> None:
        factors = [self.k.let(factor) for factor in factors]
        for outer in self.k.grid(self.extents[:-1]):
            starts = [self._index(row, (outer, Span(constant(0), 1))) for row in range(len(factors))]
            finishers = [self.io.finisher(start, self.axes[-1]) for start in starts]
            for span in self._vectors(Span(constant(0), self.extents[-1])):
                for row, (factor, finish) in enumerate(zip(factors, finishers)):
                    finish(element(row, (outer, span)) * with_lanes(factor, span.size), span.start)
