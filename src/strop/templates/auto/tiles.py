"""A nest with a reduction, summed in register tiles."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import permutations, product
from math import isqrt, prod
from typing import TypeAlias

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Call, Expr, Var, constant, fma, lane, linear, minimum, split, unravel, with_lanes
from strop.ir.loops import Register, ceil_div
from strop.ir.rewrite import rewrite_from_root, substitute
from strop.ir.tensor import combine, identity
from strop.targets import Target
from strop.templates.auto.lanes import store, vectorised
from strop.templates.auto.nest import Nest, extent, variables
from strop.templates.auto.packing import Constant
from strop.templates.auto.streams import Position, Source, Stream
from strop.templates.auto.tiling import Tiling, roles
from strop.templates.register_tile import LINE, Turn, holds_inputs, prefetch_streams
from strop.templates.scalars import add_by_column, scalars_by_lane
from strop.templates.vectors import LONGEST_SUM, across_lanes, filled

Ranges: TypeAlias = Sequence[tuple[Var, Span]]
Sums: TypeAlias = list[list[Register]]  # by row and vector

_LONGEST_PRODUCT_SUM = 16 * LONGEST_SUM  # the terms have either sign, so the sum grows slowly


def is_product_sum(nest: Nest) -> bool:
    is_product = isinstance(nest.element, Call) and nest.element.name == "mul"
    return is_product and nest.reducer == "sum" and nest.element.dtype.startswith("float")


def emit_tiles(
    k: KernelBuilder, nest: Nest, tiling: Tiling, target: Target, constants: Mapping[Expr, Constant]
) -> None:
    part, lanes = roles(nest, tiling), target.lanes
    columns, blocks, panels = part.columns(tiling, lanes), part.blocks(tiling), part.panels(tiling, lanes)
    regular = [access for access in part.accesses if access.is_regular]
    sources = [Source(k, part, access, tiling, columns, constants.get(access.load.base)) for access in regular]
    tile = _Tile(k, nest, tiling, target, sources)

    def each_panel(group: Expr) -> Iterator[Span]:
        first, end = group * tiling.panels, minimum((group + 1) * tiling.panels, panels)
        return k.tiles(1 if part.is_along_reduction else columns.length, columns.width, first, end, "panel")

    def positions(outer: Position, rows: Span) -> list[Position]:
        return [{**outer, **dict(zip(part.rows, unravel(row, map(extent, part.rows))))} for row in rows.indices()]

    for *indices, block, group in k.parallel(*map(extent, part.outer), blocks.count, ceil_div(panels, tiling.panels)):
        outer = dict(zip(part.outer, indices))
        if tiling.order == "rows":
            for rows, _ in blocks.each_tile(k, block):
                for panel in each_panel(group):
                    tile.emit(positions(outer, rows), panel, None)
        else:
            for panel in each_panel(group):
                for source in sources:
                    source.begin_panel(outer, panel)
                for rows, turn in blocks.each_tile(k, block):
                    tile.emit(positions(outer, rows), panel, turn if tiling.prefetch else None)


class _Tile:
    def __init__(self, k: KernelBuilder, nest: Nest, tiling: Tiling, target: Target, sources: Sequence[Source]) -> None:
        self.k, self.nest, self.unroll, self.sources = k, nest, tiling.unroll, sources
        self.target, self.roles = target, roles(nest, tiling)
        self.columns = self.roles.columns(tiling, target.lanes)
        self.nothing = identity(nest.reducer, nest.element.dtype)
        self.names = [Var(source.access.load.dtype, 1, "operand") for source in sources]
        named: dict[Expr, Expr] = {source.access.load: name for source, name in zip(sources, self.names)}
        self.element = rewrite_from_root(nest.element, named.get)
        self.needs_position = not variables(self.element) <= set(self.names)
        self.longest = _LONGEST_PRODUCT_SUM if is_product_sum(nest) else LONGEST_SUM
        if nest.reducer != "sum" or not nest.element.dtype.startswith("float"):
            self.longest = nest.work
        self.factors = self._outer_product()

    def _outer_product(self) -> tuple[int, int] | None:
        """If the element is a row's scalar times a vector that all rows share, the numbers of their sources."""
        if not is_product_sum(self.nest) or self.roles.is_along_reduction or self.element.dtype != FLOAT:
            return None
        if not isinstance(self.element, Call) or set(self.element.args) != set(self.names):
            return None
        for scalar, vector in permutations(range(len(self.sources)), 2):
            own, shared = self.sources[scalar].access, self.sources[vector].access
            if own.stride == 0 and not self.roles.is_shared(own) and shared.stride and self.roles.is_shared(shared):
                return scalar, vector
        return None

    def emit(self, rows: Sequence[Position], panel: Span, turn: Turn | None) -> None:
        k, axis, columns = self.k, self.roles.vector, self.columns
        self.rows, self.turn = rows, turn
        self.streams = [source.stream(rows, panel) for source in self.sources]
        self.vectors = [Span(panel.start + start, columns.size) for start in columns.starts(panel.size)]
        sums = self._empty_sums()
        self._reduce([(step, Span(constant(0), extent(step))) for step in self.nest.reduced], sums)
        for row, registers in zip(rows, sums):
            at = {var: Span(index, 1) for var, index in row.items()}
            if self.roles.is_along_reduction:
                total = across_lanes(
                    self.nest.reducer, reduce(partial(combine, self.nest.reducer), list[Expr](registers))
                )
                store(k, self.nest, at, None, k.let(lane(total, 0)))
            else:
                for vector, register in zip(self.vectors, registers):
                    store(k, self.nest, at | {axis: vector}, axis, k.let(register))

    def _empty_sums(self) -> Sums:
        columns = self.columns
        count, lanes = (
            (columns.vectors, columns.lanes) if self.roles.is_along_reduction else (len(self.vectors), columns.size)
        )
        return [[self.k.register(with_lanes(self.nothing, lanes)) for _ in range(count)] for _ in self.rows]

    def _stride(self, axis: Var) -> int:
        return self.columns.width if axis is self.roles.vector else 1

    def _steps(self, ranges: Ranges) -> list[int]:
        return [ceil_div(span.size, self._stride(axis)) for axis, span in ranges]

    def _reduce(self, ranges: Ranges, sums: Sums) -> None:
        """A long sum is taken in parts, or float32 would lose its small terms."""
        k, steps = self.k, self._steps(ranges)
        by_lane = self.factors if holds_inputs(self.target, len(self.rows), len(self.vectors)) else None
        if prod(steps) <= self.longest:
            for points in self._unrolled(ranges, {}, min(self.unroll, self.target.lanes) if by_lane else self.unroll):
                self._prefetch(points)
                if by_lane:
                    self._multiply_by_lane(points, sums, *(self.streams[number] for number in by_lane))
                else:
                    for point in points:
                        self._accumulate(point, sums)
            return
        at = next(at for at, count in enumerate(steps) if count > 1)
        (axis, span), inner = ranges[at], prod(steps[at + 1 :])
        length = max(self.longest // inner, isqrt(steps[at]), 1)  # so that the sum of the parts is short too
        for part in k.tiles(span.size, length * self._stride(axis), name="part"):
            partials = self._empty_sums()
            self._reduce([*ranges[:at], (axis, Span(span.start + part.start, part.size)), *ranges[at + 1 :]], partials)
            for totals, registers in zip(sums, partials):
                for total, register in zip(totals, registers):
                    k.assign(total, total + register)

    def _unrolled(self, ranges: Ranges, outer: Mapping[Var, Span], unroll: int) -> Iterator[list[dict[Var, Span]]]:
        """Loop over the reduction, and yield the points of one turn: whole inner axes, as far as they are unrolled."""
        (axis, span), (own, *inner) = ranges[0], self._steps(ranges)
        if prod(inner) > unroll:
            for index in self.k.loop(span.size, name="step"):
                yield from self._unrolled(ranges[1:], {**outer, axis: Span(span.start + index, 1)}, unroll)
            return
        count = unroll // prod(inner)
        for turn in self.k.tiles(span.size, (own if own < 2 * count else count) * self._stride(axis), name="step"):
            here = [(axis, Span(span.start + turn.start, turn.size)), *ranges[1:]]
            spans = [_cut(whole, self._stride(step)) for step, whole in here]
            yield [{**outer, **dict(zip(dict(here), point))} for point in product(*spans)]

    def _prefetch(self, points: Sequence[Mapping[Var, Span]]) -> None:
        """The tiles that use one panel each fetch their share of the next."""
        for stream in self.streams:
            if self.turn and stream.panel_size:
                progress = substitute(stream.offset, {axis: span.start for axis, span in points[0].items()})
                floats = len(points) * self.columns.width
                count = prefetch_streams(self.target, floats, self.turn)
                pieces = self.turn.of * count
                share = linear((step, ceil_div(stride, pieces)) for step, stride in split(progress)[0])
                ahead = stream.rows[0] + stream.panel_size + self.turn.number * (stream.panel_size // pieces)
                for part, line in product(range(count), range(0, ceil_div(floats, pieces), LINE)):
                    self.k.prefetch(ahead + share + part * stream.panel_size // count + line)

    def _multiply_by_lane(
        self, points: Sequence[Mapping[Var, Span]], sums: Sums, scalars: Stream, vectors: Stream
    ) -> None:
        """In the order of the templates' register tile: the rows' scalars are held, and the vectors pass by."""
        steps: list[dict[Expr, Expr]] = [{var: span.start for var, span in point.items()} for point in points]
        held = scalars_by_lane(self.k, [scalars.places(step) for step in steps], self.target.lanes)
        for step, inputs in zip(steps, held):
            read = vectors.reader(self.k, step, self.vectors)
            add_by_column(self.k, sums, inputs, (read(0, column) for column in range(len(self.vectors))))

    def _accumulate(self, point: Mapping[Var, Span], sums: Sums) -> None:
        axis, is_along = self.roles.vector, self.roles.is_along_reduction
        vectors = _cut(point[axis], self.columns.lanes) if is_along else self.vectors
        step: dict[Expr, Expr] = {var: span.start for var, span in point.items()}
        operands = [stream.reader(self.k, step, vectors) for stream in self.streams]
        for number, (row, registers) in enumerate(zip(self.rows, sums)):
            for column, (vector, total) in enumerate(zip(vectors, registers)):
                known: dict[Expr, Expr] = {name: read(number, column) for name, read in zip(self.names, operands)}
                if self.needs_position:
                    at = {**point, **{var: Span(index, 1) for var, index in row.items()}, axis: vector}
                    element = vectorised(self.element, at, known)
                else:
                    element = substitute(self.element, known)
                self.k.assign(total, self._added(total, element, vector.size))

    def _added(self, total: Expr, element: Expr, lanes: int) -> Expr:
        if is_product_sum(self.nest) and isinstance(element, Call) and lanes == total.lanes:
            return fma(element.args[0], element.args[1], total)
        return combine(self.nest.reducer, total, filled(with_lanes(element, lanes), total.lanes, self.nothing))


def _cut(span: Span, size: int) -> list[Span]:
    return [Span(span.start + start, min(size, span.size - start)) for start in range(0, span.size, size)]
