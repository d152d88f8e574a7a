"""Sequences of tensors, built from ordinary values.

    doubled = TensorSequence.of(g, [], x.dtype)
    for position in range(3):
        doubled = doubled.inserted(g, g.apply("mul", split_evenly(g, x, 0, 1).at(g, position), 2))
    y = doubled.concatenated(g, axis=0)

A sequence is a row of the pieces of `sequence_pieces.py`. Inserting and erasing rearrange that row, so a sequence whose
positions are known while compiling adds no kernel. `items.py` takes sequences through branches and loops.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from strop.graph.builder import GraphBuilder, computed_dtype, normalize_axis
from strop.graph.composites.control import branch, one_value
from strop.graph.composites.sequence_pieces import (
    Chunks,
    Packed,
    Patterns,
    Piece,
    Ranges,
    Single,
    common_patterns,
    pack_of,
    sole_pattern,
    sole_shape,
    stack,
    stack_of,
)
from strop.graph.graph import Node, Value
from strop.graph.open_sizes import Requirement
from strop.ir.dtypes import INT64, DType
from strop.ir.loops import ceil_div
from strop.ir.sizes import Condition, Dim, equals, indicator, is_open
from strop.ops import Expand, Reduce
from strop.ops.base import require
from strop.ops.cumulative import Cumulative

_MOST_LISTED = 64  # parts of one piece that are worth a value each


@dataclass(frozen=True, eq=False)
class TensorSequence:
    pieces: tuple[Piece, ...]
    dtype: DType  # in the model: see `ModelValue`

    @classmethod
    def of(cls, g: GraphBuilder, parts: Iterable[Value], dtype: DType) -> "TensorSequence":
        return cls(tuple(Single(g, part) for part in parts), dtype)

    @classmethod
    def of_pieces(cls, pieces: Iterable[Piece], dtype: DType) -> "TensorSequence":
        return cls(tuple(piece for piece in pieces if piece.length != 0), dtype)

    @property
    def length(self) -> Dim:
        return sum(piece.length for piece in self.pieces)

    def patterns(self, g: GraphBuilder) -> Patterns:
        return common_patterns(g, (pattern for piece in self.pieces for pattern in piece.patterns))

    @property
    def ranks(self) -> tuple[int, ...] | None:
        """The rank of each part, or None if only a run knows them or their number, or if they are very many."""
        if any(is_open(x.length) or x.length > _MOST_LISTED or len(x.patterns) > 1 for x in self.pieces):
            return None
        return tuple(len(piece.patterns[0]) for piece in self.pieces for _ in range(piece.length))

    def listed(self, g: GraphBuilder) -> list[Value] | None:
        """Return a value for each part, if the sequence has `ranks`."""
        if self.ranks is None:
            return None
        return [piece.at(g, position) for piece in self.pieces for position in range(piece.length)]

    def packed(self, g: GraphBuilder) -> Packed:
        return pack_of(g, self.pieces, computed_dtype(self.dtype))

    def position(self, g: GraphBuilder, given: Value, may_be_end: bool = False) -> Dim:
        """Check a position that may count from the end, and return it counted from the front."""
        require(given.dtype.is_integer, f"the position must be an integer, not {given.dtype}")
        given = one_value(g, given, "position")
        length = self.length
        last = length if may_be_end else length - 1
        problem = "the position is out of range for the sequence"
        if not is_open(length):
            problem += f", whose length is {length}"
        formulas = g.formulas(given)
        if formulas is not None:
            position: Dim = formulas.item()
            require_explained(g, position <= last, problem)
            require_explained(g, -length <= position, problem)
            return g.facts.simplified(position + length * indicator(g.facts.decided(position < 0)))
        require_explained(g, last >= 0, problem)
        given = g.cast(given, INT64)
        g.check_between(given, -length, last, "position")
        from_front = g.apply("where", g.apply("less", given, 0), g.apply("add", given, length), given)
        (position,) = g.read_sizes(g.apply("clip", from_front, 0, last), "position", usual=length // 2)
        g.require(position <= last, problem)
        return position

    def at(self, g: GraphBuilder, position: Dim) -> Value:
        """Return a part. Where a run decides in which piece it lies, branches find it, so nothing is copied."""
        require(len(self.pieces) > 0, "the sequence is empty")
        if len(self.pieces) == 1:
            return self.pieces[0].at(g, position)
        middle = len(self.pieces) // 2
        front = TensorSequence(self.pieces[:middle], self.dtype)
        back = TensorSequence(self.pieces[middle:], self.dtype)
        is_in_front = indicator(g.facts.decided(position < front.length))
        if is_open(is_in_front):
            sole_pattern(self.patterns(g))
        (part,) = branch(
            g,
            is_in_front,
            lambda inner: [front.at(inner, position)],
            lambda inner: [back.at(inner, position - front.length)],
        )
        return part

    def inserted(self, g: GraphBuilder, part: Value, position: Dim | None = None) -> "TensorSequence":
        """Return the sequence with one more part, by default at its end."""
        front, back = (self.pieces, ()) if position is None else self._cut(g, position)
        return TensorSequence.of_pieces((*front, Single(g, part), *back), self.dtype)

    def erased(self, g: GraphBuilder, position: Dim) -> "TensorSequence":
        front, rest = self._cut(g, position)
        _, back = TensorSequence.of_pieces(rest, self.dtype)._cut(g, 1)
        return TensorSequence.of_pieces((*front, *back), self.dtype)

    def _cut(self, g: GraphBuilder, position: Dim) -> tuple[Sequence[Piece], Sequence[Piece]]:
        """Return the pieces before a position, and those from it on."""
        pieces = self.pieces
        starts = list(accumulate((piece.length for piece in pieces), initial=0))
        for number, start in enumerate(starts):
            if g.facts.surely(equals(position, start)):
                return pieces[:number], pieces[number:]
        for number, piece in enumerate(pieces):
            if g.facts.surely(starts[number] <= position) and g.facts.surely(position <= starts[number + 1]):
                front, back = _halves(g, piece, position - starts[number])
                return (*pieces[:number], front), (back, *pieces[number + 1 :])
        front, back = _halves(g, self._as_one_piece(g), position)
        return [front], [back]

    def _as_one_piece(self, g: GraphBuilder) -> Piece:
        if len(self.pieces) == 1:
            return self.pieces[0]
        shape = sole_shape(self.patterns(g))
        if shape is None:
            return self.packed(g)
        return stack(g, stack_of(g, self.pieces, shape, computed_dtype(self.dtype)))

    def concatenated(self, g: GraphBuilder, axis: int, is_new_axis: bool = False) -> Value:
        """Join the parts along one of their axes, as `numpy.concatenate`, or along a new one, as `numpy.stack`."""
        require_explained(g, self.length >= 1, "an empty sequence has no parts to join")
        rank = len(sole_pattern(self.patterns(g)))
        axis = normalize_axis(axis, rank + 1 if is_new_axis else rank)
        first = self.pieces[0]
        undoes_split = len(self.pieces) == 1 and is_new_axis == (isinstance(first, Chunks) and first.drops_axis)
        if undoes_split and isinstance(first, Chunks | Ranges) and first.axis == axis:
            return g.capture(first.whole)
        parts = self.listed(g)
        if parts is not None:
            if is_new_axis:
                parts = [g.reshape(part, (*part.shape[:axis], 1, *part.shape[axis:])) for part in parts]
            return g.concat(parts, axis)

        piece = self._as_one_piece(g)
        if sole_shape(piece.patterns) is None:
            piece = _with_equal_sizes(g, piece.packed(g, computed_dtype(self.dtype)), None if is_new_axis else axis)
            if sole_shape(piece.patterns) is None:
                return _joined_unequal(g, piece, axis)
        stacked = _first_axis_moved(g, piece.stacked(g), axis)
        shape = stacked.shape
        if is_new_axis:
            return stacked
        return g.reshape(stacked, (*shape[:axis], shape[axis] * shape[axis + 1], *shape[axis + 2 :]))


def split_evenly(g: GraphBuilder, x: Value, axis: int, size: Dim, drops_axis: bool = False) -> Piece:
    """Cut an axis into chunks of one size, but for the last. Only chunks of size 1 can drop the axis."""
    require_explained(g, size >= 1, "the size of a part must be at least 1")
    total = x.shape[axis]
    count = g.facts.simplified(ceil_div(total, size))
    return Chunks(g, x, axis, count, size, g.facts.surely(equals(count * size, total)), drops_axis)


def split_by_sizes(g: GraphBuilder, x: Value, axis: int, sizes: Value) -> Piece:
    """Cut an axis into parts whose sizes a vector holds."""
    total = x.shape[axis]
    (count,) = sizes.shape
    problem = f"the sizes of the parts must add up to the size of axis {axis}, and none may be negative"
    # PyTorch's `repeat_interleave` splits by a vector of ones, whose length may be open.
    is_repeated = isinstance(sizes, Node) and isinstance(sizes.op, Expand) and sizes.inputs[0].type.size == 1
    formulas = g.formulas(sizes.inputs[0] if isinstance(sizes, Node) and is_repeated else sizes)
    if formulas is None:
        sizes = g.cast(sizes, INT64)
        bounds = g.concat([g.sizes([0]), g.emit(Cumulative("sum", 0), sizes)], 0)
        is_outside = g.apply("or", g.apply("less", sizes, 0), g.apply("less", g.sizes(total), sizes))
        is_unequal = g.apply("not", g.apply("equal", g.pick(bounds, 0, count), total))
        g.check(g.emit(Reduce("max", (0,)), g.concat([is_outside, g.reshape(is_unequal, (1,))], 0)), problem)
        return Ranges(g, x, axis, bounds)

    known: list[Dim] = formulas.ravel().tolist()
    for size in known:
        require_explained(g, size >= 0, problem)
    require_explained(g, equals(count * known[0] if is_repeated else sum(known), total), problem)
    if len(set(known)) == 1:
        return Chunks(g, x, axis, g.facts.simplified(count), known[0])
    return Ranges(g, x, axis, g.sizes(list(accumulate(known, initial=0))))


def require_explained(g: GraphBuilder, condition: bool, problem: str) -> None:
    """As `g.require`, where a run that fails also tells the problem. The sizes alone would say too little."""
    if isinstance(condition, Condition):
        g.facts.add(Requirement(condition, f"node {g.origin_name!r}: {problem}. It"))
    else:
        require(condition, problem)


def _halves(g: GraphBuilder, piece: Piece, position: Dim) -> tuple[Piece, Piece]:
    return piece.between(g, 0, position), piece.between(g, position, piece.length)


def _first_axis_moved(g: GraphBuilder, x: Value, axis: int) -> Value:
    return g.transpose(x, (*range(1, axis + 1), 0, *range(axis + 1, len(x.shape))))


def _with_equal_sizes(g: GraphBuilder, pack: Packed, free_axis: int | None) -> Packed:
    """Require that the parts agree in every axis but one, and return them with those sizes in their pattern."""
    pattern = list(sole_pattern(pack.patterns))
    for axis, size in enumerate(pattern):
        if size is None and axis != free_axis:
            pattern[axis] = smallest = pack.sizes_along(g, axis, "min")
            is_equal = equals(pack.sizes_along(g, axis, "max"), smallest)
            require_explained(g, is_equal, f"the parts of the sequence differ along axis {axis}")
    return Packed(g, pack.elements, pack.table, (tuple(pattern),))


def _joined_unequal(g: GraphBuilder, pack: Packed, axis: int) -> Value:
    """Concatenate parts that differ only along that axis."""
    others = [size for size in sole_pattern(pack.patterns) if size is not None]
    total = pack.sizes_along(g, axis, "sum")
    is_in_order = all(size == 1 for size in others[:axis])
    elements = pack.elements if is_in_order else pack.with_axis_first(g, axis)
    return _first_axis_moved(g, g.reshape(elements, (total, *others)), axis)
