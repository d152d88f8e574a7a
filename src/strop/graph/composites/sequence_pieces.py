"""The pieces of a sequence of tensors. Each holds some of the sequence's *parts* in ordinary values.

    Single      one part
    Chunks      slices of one size along an axis of a tensor. A *stack* is the chunks of axis 0, without that axis
    Ranges      slices between the bounds that another tensor holds
    Packed      parts of any shapes: all their elements in one vector, and a table with a row for each part

A piece may be used in any sub-graph of the graph that made it, so its methods capture the values that they read.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from strop.errors import unsupported
from strop.graph.builder import AxisRange, GraphBuilder
from strop.graph.composites.loops import Turn, loop
from strop.graph.graph import Value
from strop.graph.structured import FIRST_SIZE_COLUMN, TABLE_COLUMNS, table_row
from strop.ir.dtypes import INT64, DType
from strop.ir.sizes import Dim, equals, greatest, least
from strop.ir.tensor import Shape
from strop.ops import Reduce

Pattern: TypeAlias = tuple[Dim | None, ...]  # the shape of some parts, with None where they may differ
Patterns: TypeAlias = tuple[Pattern, ...]  # one for each rank that a part may have

_USUAL_SIZE = 16  # of an axis in which parts differ


def common_patterns(g: GraphBuilder, patterns: Iterable[Pattern]) -> Patterns:
    """Return the patterns that fit all of these: (2, 3), (5, 3) and (4,) give (4,) and (None, 3)."""

    def common_size(a: Dim | None, b: Dim | None) -> Dim | None:
        return a if a is not None and b is not None and g.facts.surely(equals(a, b)) else None

    by_rank: dict[int, Pattern] = {}
    for pattern in patterns:
        by_rank[len(pattern)] = tuple(map(common_size, by_rank.get(len(pattern), pattern), pattern))
    return tuple(by_rank[rank] for rank in sorted(by_rank))


def sole_shape(patterns: Patterns) -> Shape | None:
    """Return the shape that all parts have, or None if they may differ."""
    if len(patterns) != 1 or None in patterns[0]:
        return None
    return tuple(size for size in patterns[0] if size is not None)


def sole_pattern(patterns: Patterns) -> Pattern:
    if len(patterns) != 1:
        raise unsupported(
            "reading from a sequence whose parts may differ in rank",
            "Give them one rank, and declare their shape if the sequence is an input",
        )
    return patterns[0]


@dataclass(frozen=True, eq=False)
class Piece(ABC):
    """Its methods take positions that lie within its length."""

    maker: GraphBuilder  # of the graph to which its values belong

    @property
    @abstractmethod
    def length(self) -> Dim: ...

    @property
    @abstractmethod
    def patterns(self) -> Patterns: ...

    @abstractmethod
    def at(self, g: GraphBuilder, position: Dim) -> Value: ...

    @abstractmethod
    def between(self, g: GraphBuilder, start: Dim, stop: Dim) -> "Piece":
        """Return the parts from `start` up to, but not including, `stop`."""

    def stacked(self, g: GraphBuilder) -> Value:
        """Return the parts along a new first axis. They must have a `sole_shape`."""
        raise AssertionError("the parts differ in shape")

    def packed(self, g: GraphBuilder, dtype: DType) -> "Packed":
        shape = sole_shape(self.patterns)
        if shape is None:
            return _packed_in_turns(g, self, dtype, lambda inner, part: part)
        positions = g.reshape(g.positions(self.length), (self.length, 1))
        starts = g.apply("mul", positions, _in_first_column(g, prod(shape)))
        return Packed(g, _flat(g, self.stacked(g)), g.apply("add", starts, _row(g, shape)), self.patterns)


@dataclass(frozen=True, eq=False)
class Single(Piece):
    part: Value

    @property
    def length(self) -> Dim:
        return 1

    @property
    def patterns(self) -> Patterns:
        return (self.part.shape,)

    def at(self, g: GraphBuilder, position: Dim) -> Value:
        return g.capture(self.part)

    def between(self, g: GraphBuilder, start: Dim, stop: Dim) -> Piece:
        return stack(g, self.stacked(g)).between(g, start, stop)

    def stacked(self, g: GraphBuilder) -> Value:
        part = g.capture(self.part)
        return g.reshape(part, (1, *part.shape))

    def packed(self, g: GraphBuilder, dtype: DType) -> "Packed":
        part = g.capture(self.part)
        return Packed(g, _flat(g, part), _row(g, part.shape), self.patterns)


@dataclass(frozen=True, eq=False)
class Chunks(Piece):
    whole: Value
    axis: int
    count: Dim
    size: Dim  # of a chunk along the axis
    is_even: bool = True  # if not, the last chunk may be shorter
    drops_axis: bool = False

    @property
    def length(self) -> Dim:
        return self.count

    @property
    def patterns(self) -> Patterns:
        shape = self.whole.shape
        own = () if self.drops_axis else (self.size if self.is_even else None,)
        return ((*shape[: self.axis], *own, *shape[self.axis + 1 :]),)

    def at(self, g: GraphBuilder, position: Dim) -> Value:
        part = self._slice(g, position, position + 1)
        return g.reshape(part, part.shape[: self.axis] + part.shape[self.axis + 1 :]) if self.drops_axis else part

    def between(self, g: GraphBuilder, start: Dim, stop: Dim) -> Piece:
        return replace(self, maker=g, whole=self._slice(g, start, stop), count=stop - start)

    def _slice(self, g: GraphBuilder, start: Dim, stop: Dim) -> Value:
        whole = g.capture(self.whole)
        count = (stop - start) * self.size
        if not self.is_even:
            count = least(count, greatest(whole.shape[self.axis] - start * self.size, 0))
        return g.slice(whole, {self.axis: AxisRange(start * self.size, count)})

    def stacked(self, g: GraphBuilder) -> Value:
        whole = g.capture(self.whole)
        if not self.drops_axis:
            whole = g.reshape(whole, (*whole.shape[: self.axis], self.count, self.size, *whole.shape[self.axis + 1 :]))
        return axis_first(g, whole, self.axis)


@dataclass(frozen=True, eq=False)
class Ranges(Piece):
    whole: Value
    axis: int
    bounds: Value  # where each part starts, and then the size of the axis

    @property
    def length(self) -> Dim:
        return self.bounds.shape[0] - 1

    @property
    def patterns(self) -> Patterns:
        shape = self.whole.shape
        return ((*shape[: self.axis], None, *shape[self.axis + 1 :]),)

    def at(self, g: GraphBuilder, position: Dim) -> Value:
        return self._slice(g, self._bounds(g, position, 2), parts=1)

    def between(self, g: GraphBuilder, start: Dim, stop: Dim) -> Piece:
        first = self._bounds(g, start, 1)
        whole = self._slice(g, g.concat([first, self._bounds(g, stop, 1)], 0), parts=stop - start)
        return Ranges(g, whole, self.axis, g.apply("sub", self._bounds(g, start, stop - start + 1), first))

    def _bounds(self, g: GraphBuilder, start: Dim, count: Dim) -> Value:
        return g.slice(g.capture(self.bounds), {0: AxisRange(start, count)})

    def _slice(self, g: GraphBuilder, ends: Value, parts: Dim) -> Value:
        whole = g.capture(self.whole)
        total = whole.shape[self.axis]
        start, stop = g.read_sizes(ends, "bound", usual=[0, total * parts // greatest(self.length, 1)])
        problem = "the sizes of the parts do not fit the tensor that is split"
        g.require(start <= stop, problem)
        g.require(stop <= total, problem)
        return g.slice(whole, {self.axis: AxisRange(start, stop - start)})


@dataclass(frozen=True, eq=False)
class Packed(Piece):
    elements: Value  # of one part after the other, each in row-major order
    table: Value  # as `graph/structured.py` describes it
    part_patterns: Patterns

    @property
    def length(self) -> Dim:
        return self.table.shape[0]

    @property
    def patterns(self) -> Patterns:
        return self.part_patterns

    def at(self, g: GraphBuilder, position: Dim) -> Value:
        shape = sole_shape(self.patterns)
        if shape is not None:
            return g.reshape(self._elements(g, position * prod(shape), prod(shape)), shape)
        pattern = sole_pattern(self.patterns)
        row = g.slice(
            g.capture(self.table), {0: AxisRange(position, 1), 1: AxisRange(0, FIRST_SIZE_COLUMN + len(pattern))}
        )
        start, _, *sizes = g.read_sizes(row, "part's size", usual=[0, len(pattern), *_usual_shape(pattern)])
        shape = tuple(read if size is None else size for size, read in zip(pattern, sizes))
        return g.reshape(self._elements(g, start, prod(shape)), shape)

    def between(self, g: GraphBuilder, start: Dim, stop: Dim) -> Piece:
        first = self._start_of(g, start)
        elements = self._elements(g, first, self._start_of(g, stop) - first)
        table = g.slice(g.capture(self.table), {0: AxisRange(start, stop - start)})
        return Packed(g, elements, _shifted(g, table, -first), self.patterns)

    def _start_of(self, g: GraphBuilder, position: Dim) -> Dim:
        """Return where a part's elements start. The position may be the length."""
        total = self.elements.shape[0]
        if position == 0 or position == self.length:
            return 0 if position == 0 else total
        starts = g.concat([g.pick(g.capture(self.table), 1, 0), g.sizes([total])], 0)
        (start,) = g.read_sizes(g.slice(starts, {0: AxisRange(position, 1)}), "part's start", usual=total // 2)
        return start

    def _elements(self, g: GraphBuilder, start: Dim, count: Dim) -> Value:
        elements = g.capture(self.elements)
        problem = "the sequence has fewer elements than its shapes say"
        g.require(count >= 0, problem)
        g.require(start + count <= elements.shape[0], problem)
        return g.slice(elements, {0: AxisRange(start, count)})

    def stacked(self, g: GraphBuilder) -> Value:
        shape = sole_shape(self.patterns)
        assert shape is not None
        return g.reshape(g.capture(self.elements), (self.length, *shape))

    def packed(self, g: GraphBuilder, dtype: DType) -> "Packed":
        return Packed(g, g.capture(self.elements), g.capture(self.table), self.patterns)

    def sizes_along(self, g: GraphBuilder, axis: int, reducer: Literal["min", "max", "sum"]) -> Dim:
        """Return the least, the greatest or the sum of the parts' sizes along an axis."""
        column = g.pick(g.capture(self.table), 1, FIRST_SIZE_COLUMN + axis)
        role = {"min": "smallest part", "max": "largest part", "sum": "length"}[reducer]
        usual = _USUAL_SIZE * (self.length if reducer == "sum" else 1)
        (size,) = g.read_sizes(g.emit(Reduce(reducer, (0,)), column), f"{role} along axis {axis}", usual)
        return size

    def with_axis_first(self, g: GraphBuilder, axis: int) -> Value:
        """Return the elements of the parts, where each part is transposed so that one of its axes comes first."""
        return _packed_in_turns(g, self, self.elements.dtype, lambda inner, x: axis_first(inner, x, axis)).elements


def stack(g: GraphBuilder, parts: Value) -> Chunks:
    """Return the piece whose parts lie along the first axis of a tensor."""
    return Chunks(g, parts, axis=0, count=parts.shape[0], size=1, drops_axis=True)


def stack_of(g: GraphBuilder, pieces: Sequence[Piece], shape: Shape, dtype: DType) -> Value:
    """Return the parts of some pieces, which all have that shape, along a new first axis."""
    if not pieces:
        return zeros(g, (0, *shape), dtype)
    return g.concat([piece.stacked(g) for piece in pieces], 0)


def pack_of(g: GraphBuilder, pieces: Sequence[Piece], dtype: DType) -> Packed:
    """Return one piece with the parts of several."""
    if not pieces:
        return Packed(g, zeros(g, (0,), dtype), zeros(g, (0, TABLE_COLUMNS), INT64), ())
    packs = [piece.packed(g, dtype) for piece in pieces]
    tables = []
    start: Dim = 0
    for pack in packs:
        tables.append(_shifted(g, pack.table, start))
        start += pack.elements.shape[0]
    patterns = common_patterns(g, (pattern for pack in packs for pattern in pack.patterns))
    return Packed(g, g.concat([pack.elements for pack in packs], 0), g.concat(tables, 0), patterns)


def zeros(g: GraphBuilder, shape: Shape, dtype: DType) -> Value:
    return g.broadcast(g.constant(np.zeros((), dtype)), shape)


def axis_first(g: GraphBuilder, x: Value, axis: int) -> Value:
    return g.transpose(x, (axis, *range(axis), *range(axis + 1, len(x.shape))))


def _packed_in_turns(
    g: GraphBuilder, piece: Piece, dtype: DType, change: Callable[[GraphBuilder, Value], Value]
) -> Packed:
    """Pack a piece with a loop that takes one part in each turn, and may reorder its axes."""

    def add_part(inner: GraphBuilder, turn: Dim, carried: list[Value]) -> Turn:
        earlier = Packed(inner, carried[0], carried[1], ())
        pack = pack_of(inner, [earlier, Single(inner, change(inner, piece.at(inner, turn)))], dtype)
        return Turn([pack.elements, pack.table])

    empty = pack_of(g, [], dtype)
    (elements, table), _ = loop(g, piece.length, [empty.elements, empty.table], add_part)
    g.require(equals(table.shape[0], piece.length), "a part is missing")
    return Packed(g, elements, g.reshape(table, (piece.length, TABLE_COLUMNS)), piece.patterns)


def _flat(g: GraphBuilder, x: Value) -> Value:
    return g.reshape(x, (x.type.size,))


def _row(g: GraphBuilder, shape: Shape) -> Value:
    return g.reshape(g.sizes(table_row(0, shape)), (1, TABLE_COLUMNS))


def _in_first_column(g: GraphBuilder, number: Dim) -> Value:
    return g.sizes([number, *[0] * (TABLE_COLUMNS - 1)])


def _shifted(g: GraphBuilder, table: Value, distance: Dim) -> Value:
    """Return a table for elements that have moved."""
    return table if distance == 0 else g.apply("add", table, _in_first_column(g, distance))


def _usual_shape(pattern: Pattern) -> Shape:
    return tuple(_USUAL_SIZE if size is None else size for size in pattern)
