"""Layer normalisation and softmax.

A *row* is all the elements that are normalised together. It may span several axes: then it is made of *lines* along
the innermost of them, which is contiguous.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from math import isqrt, prod
from typing import ClassVar, NamedTuple, TypeAlias

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, MaskedSpan, Piece
from strop.ir.expr import Expr, apply, cast, constant, lane, ravel, static, unravel, with_lanes
from strop.ir.loops import Pointer, axis_order, ceil_div, only_active
from strop.ir.sizes import is_open, least, maybe, nominal
from strop.ir.tensor import Reducer, Shape, combine, identity
from strop.ops.dequantizing import Dequantizing
from strop.ops.normalize import AnyNormalize
from strop.ops.reduction import AnySoftmax
from strop.templates import cost, fitted
from strop.templates.operands import Operands, epilogue_cycles, has_plain_dot, is_quantized
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import Blocks, block_sizes
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import across_lanes, filled

_LONGEST_SUM = 256  # vectors; a longer sum is taken in parts, or it would lose its small terms
_LONGEST_UNROLLED = 6  # vectors; a line this short needs no loop
_LEAST_ITEM = 2048  # elements; less is not worth a work item
_TILES_AHEAD = 2  # how far rows are prefetched
_ROWS_IN_CACHE = 32  # with room for fewer, prefetched rows would push out those in use


class _RowAxes(NamedTuple):
    """Each list is in the order of memory, from the outermost axis."""

    outer: list[int]  # those that tell rows apart
    inner: list[int]  # those within a row


def _row_axes(variant: Variant) -> _RowAxes:
    op = variant.task.op
    assert isinstance(op, AnyNormalize | AnySoftmax)
    order = axis_order(variant.inputs[0].strides)
    return _RowAxes([axis for axis in order if axis not in op.axes], [axis for axis in order if axis in op.axes])


def _extents(variant: Variant, axes: Sequence[int]) -> Shape:
    return tuple(variant.output.shape[axis] for axis in axes)


def row_count(variant: Variant) -> int:
    return prod(_extents(variant, _row_axes(variant).outer))


def _blocks(workload: Workload) -> list[int]:
    rows = row_count(workload.variant)
    length = workload.task.output.size // rows
    return block_sizes(rows, least=min(ceil_div(_LEAST_ITEM, length), rows))


def _prefetches(workload: Workload) -> list[bool]:
    return [False, True] if _streams_through_cache(workload) else [False]


def _streams_through_cache(workload: Workload, cores: int = 1) -> bool:
    """Whether the input and the output outgrow some cores' own caches, each of which has room for many rows."""
    variant = workload.variant
    nbytes = variant.inputs[0].type.nbytes + variant.output.type.nbytes
    return nbytes / row_count(variant) * _ROWS_IN_CACHE <= workload.target.l2_bytes < nbytes / cores


def _finish_cycles(variant: Variant, together: int) -> float:
    """Return the time of the epilogue for one vector. Bytes from a few vectors cost nearly as much as from four."""
    return epilogue_cycles(variant) * (TOGETHER / together if is_quantized(variant) else 1)


@dataclass(frozen=True)
class Rows(Template):
    """Normalisation or softmax of contiguous rows. Each row is read three times while it is in the cache,
    and several go together, so that one's sum need not wait for the last addition to end.

    for each block of rows (parallel):
        for each few rows: find their means or maxima; sum their squares or powers; scale, finish and store
    """

    template: ClassVar[str] = "rows"
    handles_open_sizes: ClassVar[bool] = True

    together: int = knob([1, 2, 4], "rows that advance side by side")
    block: int = knob(_blocks, "rows in one work item")
    prefetch: bool = knob(_prefetches, "fetch later rows of the input and the output ahead", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        task = variant.task
        if not isinstance(task.op, AnyNormalize | AnySoftmax) or variant.has_blocks:
            return False
        if not has_plain_dot(task.output.dtype) or not task.output.size:
            return False
        inner = _row_axes(variant).inner
        return bool(inner) and variant.inputs[0].strides[inner[-1]] == 1

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        axes = _row_axes(io.variant)
        outer_shape = _extents(io.variant, axes.outer)
        length = prod(_extents(io.variant, axes.inner))
        blocks = Blocks(prod(outer_shape), self.together, self.block)
        held_rows = least(self.together, blocks.extent) if isinstance(op, AnySoftmax) else 0
        powers = k.scratch("powers", held_rows * length, "private", io.variant.task.output.dtype)

        for (block,) in k.parallel(blocks.count):
            for tile, _ in blocks.each_tile(k, block, tails=[1]):
                positions = [dict(zip(axes.outer, unravel(row, outer_shape))) for row in tile.indices()]
                later_rows = [row + _TILES_AHEAD * self.together for row in tile.indices()] if self.prefetch else []
                ahead = [dict(zip(axes.outer, unravel(row, outer_shape))) for row in later_rows]
                rows = RowTile(k, io, axes.inner, positions, ahead)
                if isinstance(op, AnyNormalize):
                    rows.normalize(op)
                else:
                    rows.softmax([powers + row * length for row in range(tile.size)])

    def estimate(self, workload: Workload) -> float:
        variant = workload.variant
        size = workload.task.output.size
        rows = row_count(variant)
        together = min(self.together, rows)
        one_vector = fitted.SOFTMAX_VECTOR if isinstance(variant.task.op, AnySoftmax) else fitted.NORMALIZE_VECTOR
        one_vector += _finish_cycles(variant, together) + fitted.ROW_VECTOR_WAIT / together
        one_row = ceil_div(size // rows, workload.target.lanes) * one_vector
        one_row += fitted.ROW_START + fitted.ROW_TOTAL / together
        hidden = fitted.STREAM_HIDDEN
        if self.prefetch:
            one_row *= 1 + fitted.PREFETCH_OVERHEAD
            # Each of many threads has so few rows that it would mostly prefetch those of its neighbour.
            sharers = workload.threads if cost.has_many_threads(workload) else 1
            if workload.target.has_far_cache and _streams_through_cache(workload, sharers):
                hidden += fitted.PREFETCHED_ROWS_HIDDEN
        cycles = cost.overlapped(rows * one_row, cost.fetch(workload, 2 * size, 2 * size), hidden)
        items = Blocks(rows, self.together, self.block).count
        return cost.on_threads(workload, cycles + items * fitted.WORK_ITEM, items)


class _RowVector(NamedTuple):
    """The place of one vector."""

    row: int  # among those that go together
    line: tuple[Expr, ...]
    span: MaskedSpan  # along the line


Term: TypeAlias = Callable[[_RowVector], Expr]


class RowTile:
    """Emits the code for a few rows that go together."""

    def __init__(
        self,
        k: KernelBuilder,
        io: Operands,
        axes: Sequence[int],
        positions: Sequence[dict[int, Expr]],
        ahead: Sequence[dict[int, Expr]],
    ) -> None:
        """`axes` are those within a row. Each row is given by its position along the other axes.

        `ahead` is empty, or has for each row another one that it prefetches.
        """
        self.k = k
        self.io = io
        self.source = io.inputs[0]
        self.axes = axes
        self.positions = positions
        self.ahead = ahead
        self.lanes = io.target.lanes
        self.dtype = io.variant.task.output.dtype
        self.shape = _extents(io.variant, axes)
        self.reads_integers = isinstance(io.variant.task.op, Dequantizing)

    def normalize(self, op: AnyNormalize) -> None:
        if self.reads_integers:
            self._normalize_integers(op)
            return
        k = self.k
        length = prod(self.shape)
        share = k.let(1 / cast(constant(length), self.dtype), "share") if is_open(length) else 1 / length
        means = [k.let(total * share) for total in self._reduce("sum", self._load)] if op.centred else []
        deviation = partial(self._deviation, means)
        variances = [total * share for total in self._sum_of_squares(deviation)]
        self._store(deviation, [1 / apply("sqrt", variance + op.epsilon) for variance in variances])

    def _normalize_integers(self, op: AnyNormalize) -> None:
        """Work in steps of the scale, and apply it once for each row. The zero point cancels against the mean."""
        k = self.k
        scale, zero = self._scale_and_zero()
        length = cast(constant(prod(self.shape)), self.dtype)
        if op.centred:  # a true division, so that a row of equal integers has no deviation
            centres = [k.let(lane(total, 0) / length) for total in self._reduce("sum", self._load)]
        else:
            centres = [zero] * len(self.positions)
        deviation = partial(self._deviation, centres)
        variances = [lane(total, 0) / length * scale * scale for total in self._sum_of_squares(deviation)]
        self._store(deviation, [scale / apply("sqrt", variance + op.epsilon) for variance in variances])

    def _deviation(self, centres: Sequence[Expr], at: _RowVector) -> Expr:
        value = self._load(at)
        return self.k.let(value - with_lanes(centres[at.row], value.lanes)) if centres else value

    def _sum_of_squares(self, term: Term) -> list[Expr]:
        def square(at: _RowVector) -> Expr:
            self._prefetch(at)
            value = term(at)
            return value * value

        return self._reduce("sum", square)

    def _scale_and_zero(self) -> tuple[Expr, Expr]:
        scale, zero = (self.k.parameter(view.start) for view in self.io.inputs[1:3])
        return scale, cast(zero, self.dtype)

    def softmax(self, scratch: Sequence[Pointer]) -> None:
        """`scratch` has room for each row's powers. It may be the row itself."""

        def score(at: _RowVector) -> Expr:
            if not self.reads_integers:
                return self._load(at)
            scale, zero = self._scale_and_zero()
            return (self._load(at) - zero) * scale

        peaks = self._reduce("max", score)
        exp = "exp_of_negative" if self.reads_integers else "exp"  # stored plans hold floats to their released code

        def in_scratch(at: _RowVector) -> Pointer:
            return scratch[at.row] + ravel((*at.line, at.span.start), self.shape)

        def power(at: _RowVector) -> Expr:
            self._prefetch(at)
            value = self.k.let(apply(exp, score(at) - with_lanes(peaks[at.row], at.span.size)))
            self.k.store(in_scratch(at), value, active=at.span.active)
            return value

        totals = self._reduce("sum", power)
        self._store(
            lambda at: in_scratch(at).load(at.span.size, active=at.span.active), [1 / total for total in totals]
        )

    def _prefetch(self, at: _RowVector) -> None:
        """Ask for the same place in a later row. The second pass does so, since it has no need of memory itself."""
        for view in (self.source, self.io.output) if self.ahead else ():
            if view.strides[self.axes[-1]] == 1:
                self.k.prefetch(view.at(*self._index(self.ahead[at.row], (*at.line, at.span.start))))

    def _index(self, position: dict[int, Expr], index_in_row: Sequence[Expr]) -> list[Expr]:
        by_axis = position | dict(zip(self.axes, index_in_row))
        return [by_axis[axis] for axis in sorted(by_axis)]

    def _load(self, at: _RowVector) -> Expr:
        index = self._index(self.positions[at.row], (*at.line, at.span.start))
        return cast(self.source.load(index, self.axes[-1], at.span.size, at.span.active), self.dtype)

    def _vectors(self, part: Piece) -> Iterator[MaskedSpan]:
        """Loop over the vectors of a part of a line."""
        size = static(part.size)
        if size is not None and size <= _LONGEST_UNROLLED * self.lanes:
            for start in range(0, size, self.lanes):
                yield MaskedSpan(part.start + start, min(self.lanes, size - start))
        else:
            for span in self.k.masked_tiles(part.size, self.lanes, self.lanes):
                yield span._replace(start=part.start + span.start)

    def _reduce(self, reducer: Reducer, term: Term) -> list[Expr]:
        """Return each row's total, in every lane."""
        k = self.k
        *line_shape, line_length = self.shape
        lines = prod(line_shape)
        line_vectors = ceil_div(line_length, self.lanes)
        part_vectors = max(_LONGEST_SUM, isqrt(nominal(lines * line_vectors)))  # so that the sum of parts is short too
        part_lines = max(part_vectors // nominal(line_vectors), 1)
        has_parts = maybe(lines * line_vectors > part_vectors)
        nothing = identity(reducer, self.dtype)

        totals = [k.register(with_lanes(nothing, self.lanes)) for _ in self.positions]
        for some_lines in k.pieces(lines, part_lines, name="lines"):
            for part in k.pieces(line_length, part_vectors * self.lanes, name="part"):
                partials = [k.register(with_lanes(nothing, self.lanes)) for _ in totals] if has_parts else totals
                for line_number in k.loop(some_lines.size, name="line"):
                    line = unravel(some_lines.start + line_number, line_shape)
                    for span in self._vectors(part):
                        for row, running in enumerate(partials):
                            value = only_active(term(_RowVector(row, line, span)), span.active, nothing)
                            value = filled(value, self.lanes, nothing)
                            k.assign(running, combine(reducer, running, value))
                if has_parts:
                    for total, running in zip(totals, partials):
                        k.assign(total, combine(reducer, total, running))
        return [k.let(across_lanes(reducer, total)) for total in totals]

    def _store(self, term: Term, factors: Sequence[Expr]) -> None:
        """Multiply each row's terms by its factor, apply the epilogue, and store them."""
        factors = [self.k.let(factor) for factor in factors]
        zero = constant(0)
        axis = self.axes[-1]

        def scaled(row: int, line: tuple[Expr, ...], span: MaskedSpan) -> Expr:
            return term(_RowVector(row, line, span)) * with_lanes(factors[row], span.size)

        for line in self.k.grid(self.shape[:-1]):
            spans = self._vectors(Piece(zero, self.shape[-1]))
            if is_quantized(self.io.variant):  # bytes are made from several vectors at once
                for span in spans:
                    indices = [self._index(position, (*line, span.start)) for position in self.positions]
                    results = [(scaled(row, line, span), index) for row, index in enumerate(indices)]
                    self.io.finish(results, axis, span.active)
            else:
                finishers = [
                    self.io.finisher(self._index(position, (*line, zero)), axis) for position in self.positions
                ]
                for span in spans:
                    for row, finish in enumerate(finishers):
                        finish(scaled(row, line, span), span.start, span.active)
