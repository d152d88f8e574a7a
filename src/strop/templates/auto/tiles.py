"""A nest with a reduction, summed in register tiles."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import permutations, product
from math import inf, isqrt, prod
from typing import NamedTuple, TypeAlias

from strop.ir.builder import KernelBuilder, MaskedSpan, Piece, Span
from strop.ir.expr import (
    Call,
    Expr,
    Index,
    Var,
    bounds,
    constant,
    fma,
    lane,
    limits,
    linear,
    minimum,
    require_static,
    split,
    static,
    unravel,
    with_lanes,
)
from strop.ir.loops import Register, ceil_div, only_active
from strop.ir.rewrite import rewrite_from_root, substitute
from strop.ir.sizes import nominal
from strop.ir.tensor import combine, identity
from strop.targets import Target
from strop.templates.auto.lanes import LaneSpan, LastVectors, active_lanes, store, suits_masks, tiled_length, vectorised
from strop.templates.auto.nest import Nest, extent, variables
from strop.templates.auto.packing import Columns, ConstantInput
from strop.templates.auto.streams import Position, Stream, StreamSource
from strop.templates.auto.tiling import AxisRoles, Tiling, chosen_roles
from strop.templates.operands import has_plain_dot
from strop.templates.register_tile import PrefetchSlot, holds_inputs, line_elements, prefetch_streams
from strop.templates.scalars import add_by_column, scalars_by_lane
from strop.templates.vectors import LONGEST_SUM, across_lanes, filled

Ranges: TypeAlias = Sequence[tuple[Var, Piece]]  # a part of the reduction, from its outermost axis
Point: TypeAlias = Mapping[Var, LaneSpan]  # one step of it; only along the vectors' axis is a span longer than 1
Accumulators: TypeAlias = list[list[Register]]  # by row and vector

_LONGEST_PRODUCT_SUM = 16 * LONGEST_SUM  # the terms have either sign, so the sum grows slowly


def is_product_sum(nest: Nest) -> bool:
    is_product = isinstance(nest.element, Call) and nest.element.name == "mul"
    return is_product and nest.reducer == "sum" and nest.element.dtype.is_float


def emit_tiles(
    k: KernelBuilder, nest: Nest, tiling: Tiling, target: Target, constants: Mapping[Expr, ConstantInput]
) -> None:
    roles = chosen_roles(nest, tiling)
    columns = roles.columns(tiling, target.lanes)
    blocks = roles.blocks(tiling)
    panels = roles.panels(tiling, target.lanes)
    usual_tile = _TileEmitter(k, roles, tiling, columns, target, constants)
    length = 1 if roles.is_along_reduction else columns.length

    def each_panel(group: Expr) -> Iterator[tuple[_TileEmitter, Span]]:
        tiled = tiled_length(length, columns.width)
        end = (group + 1) * tiling.panels
        last = minimum(end, ceil_div(tiled, columns.width))
        for panel in k.tiles(tiled, columns.width, group * tiling.panels, last, "panel"):
            yield usual_tile, panel
        for vector in LastVectors(k, length, columns.width, columns.lanes, end).spans():
            plain = tiling._replace(unroll=1, pack="none")
            yield (
                _TileEmitter(k, roles, plain, Columns(vector.size, vector.size, 1), target, constants),
                Span(vector.start, vector.size),
            )

    def positions(outer: Position, rows: Span) -> list[Position]:
        row_shape = [extent(axis) for axis in roles.rows]
        return [{**outer, **dict(zip(roles.rows, unravel(row, row_shape)))} for row in rows.indices()]

    groups = ceil_div(panels, tiling.panels)
    for _, *indices, block, group in k.parallel(nest.exists, *map(extent, roles.outer), blocks.count, groups):
        outer = dict(zip(roles.outer, indices))
        if tiling.order == "rows":
            for rows, _ in blocks.each_tile(k, block, tails=[1]):
                for tile, panel in each_panel(group):
                    tile.emit(positions(outer, rows), panel, None)
        else:
            for tile, panel in each_panel(group):
                for source in tile.sources:
                    source.begin_panel(outer, panel)
                for rows, slot in blocks.each_tile(k, block, tails=[1]):
                    tile.emit(positions(outer, rows), panel, slot if tiling.prefetch else None)


class _TilePlace(NamedTuple):
    """Where one tile lies, and where it finds its operands."""

    rows: Sequence[Position]
    vectors: Sequence[Span]
    streams: Sequence[Stream]  # one for each source
    slot: PrefetchSlot | None  # None if it does not prefetch


class _TileEmitter:
    def __init__(
        self,
        k: KernelBuilder,
        roles: AxisRoles,
        tiling: Tiling,
        columns: Columns,
        target: Target,
        constants: Mapping[Expr, ConstantInput],
    ) -> None:
        """This emits the stages that pack operands ahead, if there are any."""
        nest = roles.nest
        sources = [
            StreamSource(k, roles, access, tiling, columns, constants.get(access.load.base))
            for access in roles.accesses
            if access.is_regular
        ]
        self.k = k
        self.nest = nest
        self.roles = roles
        self.unroll = tiling.unroll
        self.target = target
        self.sources = sources
        self.columns = columns
        self.nothing = identity(nest.reducer, nest.element.dtype)
        self.longest_sum = _longest_sum(nest)
        # In `element`, each source's load is replaced by a name, which each step fills with the loaded value.
        self.names = [Var(source.access.load.dtype, 1, "operand") for source in sources]
        named: dict[Expr, Expr] = {source.access.load: name for source, name in zip(sources, self.names)}
        self.element = rewrite_from_root(nest.element, named.get)
        self.needs_position = not variables(self.element) <= set(self.names)
        self.outer_product = self._outer_product()

    def _outer_product(self) -> tuple[int, int] | None:
        """If the element is a row's scalar times a vector that all rows share, return the numbers of their sources."""
        if not is_product_sum(self.nest) or self.roles.is_along_reduction or not has_plain_dot(self.element.dtype):
            return None
        if not isinstance(self.element, Call) or set(self.element.args) != set(self.names):
            return None
        for scalar, vector in permutations(range(len(self.sources)), 2):
            first = self.sources[scalar].access
            second = self.sources[vector].access
            is_own_scalar = first.stride == 0 and not self.roles.is_shared(first)
            if is_own_scalar and second.stride and self.roles.is_shared(second):
                return scalar, vector
        return None

    def emit(self, rows: Sequence[Position], panel: Span, slot: PrefetchSlot | None) -> None:
        """Reduce, finish and store one tile."""
        streams = [source.stream(rows, panel) for source in self.sources]
        vectors = [Span(panel.start + start, self.columns.size) for start in self.columns.starts(panel.size)]
        tile = _TilePlace(rows, vectors, streams, slot)
        sums = self._new_accumulators(tile)
        self._reduce(tile, [(axis, Piece(constant(0), extent(axis))) for axis in self.nest.reduced], sums)
        for row, registers in zip(rows, sums):
            self._store_row(row, vectors, registers)

    def _store_row(self, row: Position, vectors: Sequence[Span], registers: Sequence[Expr]) -> None:
        k = self.k
        nest = self.nest
        if self.roles.is_along_reduction:
            total = across_lanes(nest.reducer, reduce(partial(combine, nest.reducer), registers))
            store(k, nest, _as_spans(row), None, k.let(lane(total, 0)))
        else:
            axis = self.roles.vector
            for vector, register in zip(vectors, registers):
                store(k, nest, _as_spans(row) | {axis: vector}, axis, k.let(register))

    def _new_accumulators(self, tile: _TilePlace) -> Accumulators:
        if self.roles.is_along_reduction:
            count = self.columns.vectors
            nothing = with_lanes(self.nothing, self.columns.lanes)
        else:
            count = len(tile.vectors)
            nothing = with_lanes(self.nothing, self.columns.size)
        return [[self.k.register(nothing) for _ in range(count)] for _ in tile.rows]

    def _step_size(self, axis: Var) -> int:
        return self.columns.width if axis is self.roles.vector else 1

    def _step_counts(self, ranges: Ranges) -> list[int]:
        """Return the most steps that each axis has in any run."""
        return [ceil_div(bounds(piece.size)[1], self._step_size(axis)) for axis, piece in ranges]

    def _reduce(self, tile: _TilePlace, ranges: Ranges, sums: Accumulators) -> None:
        if prod(self._step_counts(ranges)) > self.longest_sum:
            self._reduce_in_parts(tile, ranges, sums)
        elif self.outer_product and self._holds_inputs(tile):
            scalars, vectors = (tile.streams[number] for number in self.outer_product)
            for steps in self._unrolled(ranges, {}, min(self.unroll, self.target.lanes)):
                self._prefetch(tile, steps)
                self._multiply_by_lane(tile, steps, sums, scalars, vectors)
        else:
            for steps in self._unrolled(ranges, {}, self.unroll):
                self._prefetch(tile, steps)
                for step in steps:
                    self._accumulate(tile, step, sums)

    def _holds_inputs(self, tile: _TilePlace) -> bool:
        return holds_inputs(self.target, len(tile.rows), len(tile.vectors), self.target.dot(self.element.dtype))

    def _reduce_in_parts(self, tile: _TilePlace, ranges: Ranges, sums: Accumulators) -> None:
        """A long sum would lose its small terms. Cut its outermost axis that has several steps."""
        counts = self._step_counts(ranges)
        cut = next(number for number, count in enumerate(counts) if count > 1)
        axis, piece = ranges[cut]
        longest = int(self.longest_sum)
        length = max(longest // prod(counts[cut + 1 :]), 1)
        # The parts are added up too, so they must not be too many.
        if _are_fixed(ranges[cut:]):
            length = max(length, isqrt(counts[cut]))
        elif length > 1 and nominal(limits(piece.size)[1]) > length * longest * self._step_size(axis):
            length *= longest
        for part in self.k.pieces(piece.size, length * self._step_size(axis), name="part"):
            partials = self._new_accumulators(tile)
            shorter = (axis, Piece(piece.start + part.start, part.size))
            self._reduce(tile, [*ranges[:cut], shorter, *ranges[cut + 1 :]], partials)
            for totals, registers in zip(sums, partials):
                for total, register in zip(totals, registers):
                    self.k.assign(total, total + register)

    def _unrolled(self, ranges: Ranges, outer: Point, unroll: int) -> Iterator[list[Point]]:
        """Loop over the reduction, and yield the steps of one turn. Inner axes that fit in a turn need no loop."""
        axis, piece = ranges[0]
        count, *inner_counts = self._step_counts(ranges)
        if prod(inner_counts) > unroll or not _are_fixed(ranges[1:]):
            for index in self.k.loop(piece.size, name="step"):
                yield from self._unrolled(ranges[1:], {**outer, axis: Span(piece.start + index, 1)}, unroll)
            return
        in_a_turn = unroll // prod(inner_counts)
        if count < 2 * in_a_turn:  # too few for a loop
            in_a_turn = count
        axes = [axis for axis, _ in ranges]
        inner = [(along, Span(whole.start, require_static(whole.size))) for along, whole in ranges[1:]]
        for turn in self._turns(axis, piece.size, in_a_turn * self._step_size(axis)):
            here = [(axis, turn._replace(start=piece.start + turn.start)), *inner]
            spans = [_cut(whole, self._step_size(along)) for along, whole in here]
            yield [{**outer, **dict(zip(axes, step))} for step in product(*spans)]

    def _turns(self, axis: Var, length: Index, size: int) -> Iterator[LaneSpan]:
        """Loop over an axis of the reduction in turns of `size` elements. An open one ends in shorter turns."""
        k = self.k
        width = self.columns.width
        lanes = self.columns.lanes
        if axis is not self.roles.vector or static(length) is not None:
            yield from k.tiles(length, size, name="step", tails=[1])
        elif suits_masks((access.load.offset for access in self.roles.accesses), axis):
            whole = k.let(constant(length) // width * width, "whole")
            yield from k.tiles(constant(length) // width * width, size, name="step", tails=[width])
            for vector in k.loop(ceil_div(length - whole, lanes), name="step"):
                start = whole + vector * lanes
                yield MaskedSpan(start, lanes, k.let(length - start, "active"))
        else:
            yield from k.tiles(length, size, name="step", tails=sorted({width, lanes, 1} - {size}, reverse=True))

    def _prefetch(self, tile: _TilePlace, steps: Sequence[Point]) -> None:
        """The tiles that use one panel each fetch their share of the next."""
        slot = tile.slot
        if slot is None:
            return
        for stream in tile.streams:
            if not stream.panel_size:
                continue
            elements = len(steps) * self.columns.width
            tiles = nominal(slot.of)
            parts = prefetch_streams(self.target, elements, slot._replace(of=tiles), stream.rows[0].dtype)
            shares = tiles * parts
            # A prefetch moves through its share as many times slower than the sum as there are shares.
            terms, _ = split(substitute(stream.offset, _starts(steps[0])))
            progress = linear((index, ceil_div(stride, shares)) for index, stride in terms)
            ahead = stream.rows[0] + stream.panel_size + slot.number * (stream.panel_size // shares)
            for part in range(parts):
                for line in range(0, ceil_div(elements, shares), line_elements(ahead.dtype)):
                    self.k.prefetch(ahead + progress + part * stream.panel_size // parts + line)

    def _multiply_by_lane(
        self, tile: _TilePlace, steps: Sequence[Point], sums: Accumulators, scalars: Stream, vectors: Stream
    ) -> None:
        """In the order of the templates' register tile: the rows' scalars are held, and the vectors pass by."""
        starts = [_starts(step) for step in steps]
        held = scalars_by_lane(self.k, [scalars.places(start) for start in starts], self.target.lanes)
        for start, inputs in zip(starts, held):
            read = vectors.reader(self.k, start, tile.vectors)
            add_by_column(self.k, sums, inputs, (read(0, column) for column in range(len(tile.vectors))))

    def _accumulate(self, tile: _TilePlace, step: Point, sums: Accumulators) -> None:
        """Add the element at one step to every accumulator."""
        axis = self.roles.vector
        vectors = _cut(step[axis], self.columns.lanes) if self.roles.is_along_reduction else tile.vectors
        readers = [stream.reader(self.k, _starts(step), vectors) for stream in tile.streams]
        for number, (row, registers) in enumerate(zip(tile.rows, sums)):
            for column, (vector, total) in enumerate(zip(vectors, registers)):
                loaded: dict[Expr, Expr] = {name: read(number, column) for name, read in zip(self.names, readers)}
                if self.needs_position:
                    element = vectorised(self.element, {**step, **_as_spans(row), axis: vector}, loaded)
                else:
                    element = substitute(self.element, loaded)
                self.k.assign(total, self._added(total, element, vector))

    def _added(self, total: Expr, element: Expr, vector: LaneSpan) -> Expr:
        lanes = vector.size
        active = active_lanes(vector)
        if active is not None:
            return combine(self.nest.reducer, total, only_active(with_lanes(element, lanes), active, self.nothing))
        if is_product_sum(self.nest) and isinstance(element, Call) and lanes == total.lanes:
            return fma(element.args[0], element.args[1], total)
        return combine(self.nest.reducer, total, filled(with_lanes(element, lanes), total.lanes, self.nothing))


def _are_fixed(ranges: Ranges) -> bool:
    return all(static(piece.size) is not None for _, piece in ranges)


def _longest_sum(nest: Nest) -> float:
    """Return the most steps that go into one accumulator. Only sums of floats lose anything by length."""
    if nest.reducer != "sum" or not nest.element.dtype.is_float:
        return inf
    return _LONGEST_PRODUCT_SUM if is_product_sum(nest) else LONGEST_SUM


def _as_spans(position: Position) -> dict[Var, Span]:
    return {axis: Span(index, 1) for axis, index in position.items()}


def _starts(step: Point) -> dict[Expr, Expr]:
    return {axis: span.start for axis, span in step.items()}


def _cut(span: LaneSpan, size: int) -> list[LaneSpan]:
    if span.size <= size:
        return [span]
    return [Span(span.start + start, min(size, span.size - start)) for start in range(0, span.size, size)]
