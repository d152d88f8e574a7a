"""A scalar loop nest over memory, which is what automatic schedules work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

from strop.ir.expr import Expr, Var, constant, split
from strop.ir.loops import Load, Pointer
from strop.ir.rewrite import substitute, walk
from strop.ir.tensor import Reducer


@dataclass(frozen=True, eq=False)
class Nest:
    """At each point of `axes`, store `value`, in which `total` is `element` reduced over `reduced`.

    For `relu(a @ b)`, `axes` are the row and the column, `reduced` is the depth, `element` is
    `a[row, depth] * b[depth, column]`, and `value` is `relu(total)`.
    """

    axes: tuple[Var, ...]  # outermost first
    destination: Pointer
    value: Expr
    total: Var | None = None
    reducer: Reducer = "sum"
    reduced: tuple[Var, ...] = ()
    element: Expr = constant(0)

    @property
    def expressions(self) -> tuple[Expr, Expr, Expr]:
        return self.destination.offset, self.value, self.element

    @cached_property
    def all_axes(self) -> frozenset[Var]:
        return frozenset((*self.axes, *self.reduced))

    @cached_property
    def work(self) -> int:
        return volume((*self.axes, *self.reduced))

    def mapped(self, change: Callable[[Expr], Expr]) -> Nest:
        """Return the nest with `change` applied to each of its expressions."""
        offset, value, element = map(change, self.expressions)
        destination = Pointer(self.destination.base, self.destination.dtype, offset)
        return replace(self, destination=destination, value=value, element=element)

    def with_axes(self, old: Var, new: Sequence[Var], values: Mapping[Expr, Expr]) -> Nest:
        """Put other axes in the place of one; `values` gives the old in terms of the new."""

        def replaced(axes: Sequence[Var]) -> tuple[Var, ...]:
            return tuple(part for axis in axes for part in (new if axis is old else [axis]))

        nest = self.mapped(lambda expr: substitute(expr, values))
        return replace(nest, axes=replaced(self.axes), reduced=replaced(self.reduced))


@dataclass(frozen=True, eq=False)
class Recurrence:
    """Nests that run once for each value of `time`, in order."""

    time: Var
    body: tuple[Nest | Recurrence, ...]


def extent(axis: Var) -> int:
    return axis.high + 1


def volume(axes: Iterable[Var]) -> int:
    return prod(map(extent, axes))


def variables(expr: Expr) -> set[Var]:
    return {node for node in walk(expr) if isinstance(node, Var)}


def loads(expr: Expr) -> list[Load]:
    """Return the distinct loads, from left to right."""
    return list(dict.fromkeys(node for node in walk(expr) if isinstance(node, Load)))[::-1]


def stride_along(offset: Expr, axis: Var) -> int | None:
    """Return how far an offset moves with each step of an axis, or None if it is not linear in it."""
    terms = dict(split(offset)[0])
    others = (atom for atom in terms if atom is not axis)
    if any(node is axis for atom in others for node in walk(atom)):
        return None
    return terms.get(axis, 0)
