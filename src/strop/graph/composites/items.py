"""Take *items* through branches and loops: tensors, sequences and optionals.

`control.py` passes only tensors. So the items that meet in one place, such as the results of two branches, get a common
*form*, which says what tensors stand for them. It starts as the cheapest that fits the first item. If a later item
needs a wider one, the branch or the loop is built again. From the cheapest on, the forms of a sequence are:

    listed      a tensor for each part, if their number is fixed
    stacked     one tensor, if the parts have one shape
    packed      their elements and a table of their shapes

Pieces with which every item begins are not passed at all. So a branch that appends gives only the new parts, and a
loop that appends adds them to the end of its carried tensors, which then grow in place.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.errors import ShapeError
from strop.graph.builder import GraphBuilder, ModelValue, computed_dtype
from strop.graph.composites import control, loops
from strop.graph.composites.sequence_pieces import (
    Packed,
    Pattern,
    Patterns,
    Piece,
    Single,
    common_patterns,
    sole_shape,
    stack,
    stack_of,
    zeros,
)
from strop.graph.composites.sequences import TensorSequence, require_explained
from strop.graph.graph import Constant, Value
from strop.ir.dtypes import BOOL, DType
from strop.ir.sizes import Dim, greatest, least
from strop.ops.base import require

Content: TypeAlias = ModelValue | TensorSequence


@dataclass(frozen=True, eq=False)
class Optional:
    is_present: Dim  # a `flag`
    content: Content | None = None  # which means nothing in the runs in which the flag is 0


Item: TypeAlias = Content | Optional


def content_of(g: GraphBuilder, item: Item) -> Content:
    """Return what an optional holds, and refuse the runs in which it is empty. Any other item is its own content."""
    if isinstance(item, Optional):
        problem = "the optional holds no element"
        if item.content is None:
            raise ShapeError(problem)
        require_explained(g, item.is_present >= 1, problem)
        item = item.content
    return ModelValue(g.capture(item.value), item.dtype) if isinstance(item, ModelValue) else item


def tensor_of(g: GraphBuilder, item: Item, role: str) -> ModelValue:
    content = content_of(g, item)
    if not isinstance(content, ModelValue):
        raise ShapeError(f"{role} must be a tensor, not a sequence")
    return content


# Forms


class _Place(NamedTuple):
    """Where an item is made: in the graph `outer` that owns a branch or a loop, or in a sub-graph of that."""

    outer: GraphBuilder
    g: GraphBuilder

    def is_outside(self, piece: Piece) -> bool:
        return self.g is self.outer or piece.maker is not self.g

    def widened(self, known: Patterns, new: Patterns) -> Patterns:
        """Return patterns that fit both, and whose sizes mean something in the outer graph."""
        known_ranks = set(map(len, known))
        common = common_patterns(self.g, (*known, *new))
        return tuple(x if len(x) in known_ranks else tuple(map(self._outer_size, x)) for x in common)

    def _outer_size(self, size: Dim | None) -> Dim | None:
        if size is None or self.g is self.outer:
            return size
        if self.g.decides(size):
            return None
        return self.outer.facts.simplified(greatest(size, 0))  # what a sub-graph requires holds only while it runs


@dataclass(frozen=True)
class _TensorForm:
    dtype: DType

    def tensors(self, g: GraphBuilder, item: Item) -> list[Value]:
        assert isinstance(item, ModelValue)
        return [g.capture(item.value)]

    def item(self, g: GraphBuilder, tensors: Iterator[Value]) -> ModelValue:
        return ModelValue(next(tensors), self.dtype)


@dataclass(frozen=True)
class _SequenceForm:
    dtype: DType
    prefix: tuple[Piece, ...]  # the other fields describe the parts that follow it
    ranks: tuple[int, ...] | None  # if they are listed
    patterns: Patterns

    @classmethod
    def of(cls, place: _Place, item: TensorSequence) -> "_SequenceForm":
        prefix = tuple(takewhile(lambda x: place.is_outside(x) and not isinstance(x, Single), item.pieces))
        rest = replace(item, pieces=item.pieces[len(prefix) :])
        return cls(item.dtype, prefix, rest.ranks, place.widened((), rest.patterns(place.g)))

    def widened(self, place: _Place, item: TensorSequence) -> "_SequenceForm":
        require(item.dtype == self.dtype, f"a sequence of {self.dtype} meets one of {item.dtype}")
        prefix = tuple(own for own, _ in takewhile(lambda pair: pair[0] is pair[1], zip(self.prefix, item.pieces)))
        dropped = replace(item, pieces=self.prefix[len(prefix) :])
        rest = replace(item, pieces=item.pieces[len(prefix) :])
        ranks = None if dropped.ranks is None or self.ranks is None else dropped.ranks + self.ranks
        known = common_patterns(place.outer, (*self.patterns, *dropped.patterns(place.outer)))
        patterns = place.widened(known, rest.patterns(place.g))
        return _SequenceForm(self.dtype, prefix, ranks if ranks == rest.ranks else None, patterns)

    def tensors(self, g: GraphBuilder, item: Item) -> list[Value]:
        assert isinstance(item, TensorSequence)
        rest = replace(item, pieces=item.pieces[len(self.prefix) :])
        if self.ranks is not None:
            return rest.listed(g) or []
        shape = sole_shape(self.patterns)
        if shape is not None:
            return [stack_of(g, rest.pieces, shape, computed_dtype(self.dtype))]
        pack = rest.packed(g)
        return [pack.elements, pack.table]

    def item(self, g: GraphBuilder, tensors: Iterator[Value]) -> TensorSequence:
        rest: list[Piece]
        if self.ranks is not None:
            rest = [Single(g, next(tensors)) for _ in self.ranks]
        elif sole_shape(self.patterns) is not None:
            rest = [stack(g, next(tensors))]
        else:
            rest = [Packed(g, next(tensors), next(tensors), self.patterns)]
        return TensorSequence.of_pieces((*self.prefix, *rest), self.dtype)

    def filler(self, g: GraphBuilder) -> TensorSequence:
        """Return some sequence of this form."""
        by_rank = {len(pattern): pattern for pattern in self.patterns}
        parts = [Single(g, _filler(g, by_rank[rank], self.dtype)) for rank in self.ranks or ()]
        return TensorSequence((*self.prefix, *parts), self.dtype)


@dataclass(frozen=True)
class _OptionalForm:
    """The flag is passed as the first size of a tensor with no elements, so it needs no kernel and stays a dim."""

    content: _TensorForm | _SequenceForm | None
    patterns: Patterns = ()  # of a tensor. An empty optional passes zeros of that shape, so that sizes stay as they are

    def widened(self, place: _Place, item: Item) -> "_OptionalForm":
        content = item.content if isinstance(item, Optional) else item
        if content is None:
            return self
        shapes = (content.value.shape,) if isinstance(content, ModelValue) else ()
        return _OptionalForm(_content_form(place, self.content, content), place.widened(self.patterns, shapes))

    def tensors(self, g: GraphBuilder, item: Item) -> list[Value]:
        optional = item if isinstance(item, Optional) else Optional(1, item)
        flag = zeros(g, (optional.is_present, 0), BOOL)
        if self.content is None:
            return [flag]
        if optional.content is not None:
            return [flag, *self.content.tensors(g, optional.content)]
        if isinstance(self.content, _SequenceForm):
            return [flag, *self.content.tensors(g, self.content.filler(g))]
        return [flag, _filler(g, self.patterns[0], self.content.dtype)]

    def item(self, g: GraphBuilder, tensors: Iterator[Value]) -> Optional:
        is_present = least(next(tensors).shape[0], 1)
        return Optional(is_present, self.content.item(g, tensors) if self.content else None)


_Form: TypeAlias = _TensorForm | _SequenceForm | _OptionalForm


def _filler(g: GraphBuilder, pattern: Pattern, dtype: DType) -> Value:
    return zeros(g, tuple(0 if size is None else size for size in pattern), computed_dtype(dtype))


def _content_form(
    place: _Place, form: _TensorForm | _SequenceForm | None, content: Content
) -> _TensorForm | _SequenceForm:
    if isinstance(content, ModelValue) and not isinstance(form, _SequenceForm):
        return form or _TensorForm(content.dtype)
    if isinstance(content, TensorSequence) and not isinstance(form, _TensorForm):
        return form.widened(place, content) if form else _SequenceForm.of(place, content)
    raise ShapeError("a value is a tensor on one way and a sequence on another")


def _widened(place: _Place, form: _Form | None, item: Item) -> _Form:
    """Return the cheapest form that fits an item, and all that `form` fits."""
    if isinstance(form, _OptionalForm):
        return form.widened(place, item)
    if isinstance(item, Optional):
        return _OptionalForm(form).widened(place, item)
    return _content_form(place, form, item)


class _TooNarrow(Exception):
    """Some items have been turned into tensors by forms that a later item does not fit."""


class _Forms:
    """The forms of a list of items. A plain tensor keeps its number, and the tensors of other items follow the list."""

    def __init__(self) -> None:
        self._forms: list[_Form] = []
        self._stand_in = Constant.of(np.zeros((), BOOL))  # which keeps the place of such another item
        self.owners: dict[int, int] = {}  # for each tensor that follows the list, the number of its item

    def widen(self, place: _Place, items: Sequence[Item]) -> bool:
        """Make the forms fit some items, and return whether that has changed them."""
        before = self._forms
        require(len(before) in (0, len(items)), "its sub-graphs give different numbers of values")
        self._forms = [_widened(place, before[at] if before else None, item) for at, item in enumerate(items)]
        return self._forms != before

    def tensors(self, g: GraphBuilder, items: Sequence[Item]) -> list[Value]:
        tensors: list[Value] = [self._stand_in] * len(items)
        self.owners = {}
        for number, (form, item) in enumerate(zip(self._forms, items)):
            own = form.tensors(g, item)
            if isinstance(form, _TensorForm):
                (tensors[number],) = own
            else:
                self.owners |= dict.fromkeys(range(len(tensors), len(tensors) + len(own)), number)
                tensors += own
        return tensors

    def items(self, g: GraphBuilder, tensors: Sequence[Value]) -> list[Item]:
        others = iter(tensors[len(self._forms) :])
        return [
            form.item(g, iter([tensor]) if isinstance(form, _TensorForm) else others)
            for form, tensor in zip(self._forms, tensors)
        ]


# Branches and loops

BranchBody: TypeAlias = Callable[[GraphBuilder], Sequence[Item]]


def branch(
    g: GraphBuilder, condition: Dim, then: BranchBody, otherwise: BranchBody, shapes: Collection[int] = ()
) -> list[Item]:
    """As `control.branch`, for items."""
    forms = _Forms()
    first_side: list[GraphBuilder] = []
    inlined: list[Sequence[Item]] = []

    def tensors_of(body: BranchBody, is_first: bool, inner: GraphBuilder) -> list[Value]:
        items = body(inner)
        if inner is g:
            inlined.append(items)
            return []
        has_changed = forms.widen(_Place(g, inner), items)
        if is_first:
            first_side.append(inner)
        elif has_changed:
            raise _TooNarrow
        return forms.tensors(inner, items)

    while True:
        try:
            sides = partial(tensors_of, then, True), partial(tensors_of, otherwise, False)
            tensors = control.branch(g, condition, *sides, shapes)
        except _TooNarrow:
            g.discard(first_side[-1])
        except control.RanksDiffer as error:
            error.numbers = sorted({forms.owners.get(number, number) for number in error.numbers})
            raise
        else:
            return list(inlined[0]) if inlined else forms.items(g, tensors)


class Turn(NamedTuple):
    """As `loops.Turn`."""

    carried: Sequence[Item]
    stacked: Sequence[Value] = ()
    goes_on: Dim = 1


def loop(
    g: GraphBuilder,
    limit: Dim,
    initial: Sequence[Item],
    body: Callable[[GraphBuilder, Dim, list[Item]], Turn],
    changes: Callable[[Hashable], loops.Changes] = lambda _: loops.Changes(),
) -> tuple[list[Item], list[Value]]:
    """As `loops.loop`, for items. `changes` gives the same `Changes` for the same way to pass them."""
    forms = _Forms()
    bodies: list[GraphBuilder] = []

    def turn_of(inner: GraphBuilder, turn: Dim, given: list[Value]) -> loops.Turn:
        bodies.append(inner)
        result = body(inner, turn, forms.items(inner, given))
        if forms.widen(_Place(g, inner), result.carried):
            raise _TooNarrow
        return loops.Turn(forms.tensors(inner, result.carried), result.stacked, result.goes_on)

    while True:
        forms.widen(_Place(g, g), initial)
        first = forms.tensors(g, initial)
        kinds = (*(len(x.shape) for x in first), *forms.owners.items())
        try:
            last, stacks = loops.loop(g, limit, first, turn_of, changes(kinds))
        except _TooNarrow:
            g.discard(bodies[-1])
        else:
            return forms.items(g, last), stacks
