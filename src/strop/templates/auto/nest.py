"""A scalar loop nest over memory, which is what automatic schedules work on."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from strop.ir.expr import Call, Expr, Linear, Var, constant, linear, require_dim, split, variable
from strop.ir.loops import Load, Pointer
from strop.ir.rewrite import rebuild, rewrite_from_root, substitute, walk
from strop.ir.sizes import Dim, indicator, maybe, value_of
from strop.ir.tensor import Reducer


@dataclass(frozen=True, eq=False)
class Nest:
    """At each point of `axes`, store `value`, in which `total` is `element` reduced over `reduced`.

    For `relu(a @ b)`, `axes` are the row and the column, `reduced` is the depth, `element` is
    `a[row, depth] * b[depth, column]`, and `value` is `relu(total)`.

    Extents may be open. The interior of a small image may then have a negative one, which means no points.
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
    def work(self) -> Dim:
        return volume((*self.axes, *self.reduced))

    @cached_property
    def exists(self) -> Dim:
        """0 in a run in which an extent is negative, and else 1. It is a factor of the number of work items."""
        return prod(indicator(extent(axis) > 0) for axis in self.axes if maybe(extent(axis) < 0))

    @cached_property
    def writes_bytes(self) -> bool:
        dtype = self.destination.dtype
        return dtype.is_integer and dtype.bytes == 1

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


@lru_cache(maxsize=2048)
def sized(nest: Nest, values: tuple[int, ...]) -> Nest:
    """Return the same loops with a number for each open size, for an estimate. Every axis keeps at least one step."""
    axes: dict[Expr, Var] = {
        axis: variable(axis.name, max(value_of(extent(axis), values), 1)) for axis in nest.all_axes
    }

    def with_numbers(expr: Expr) -> Expr:
        return rewrite_from_root(expr, rule)

    def rule(node: Expr) -> Expr | None:
        if isinstance(node, Linear):
            terms = [(with_numbers(atom), value_of(factor, values)) for atom, factor in node.terms]
            return linear(terms, value_of(node.offset, values))
        if isinstance(node, Call) and node.name in ("floordiv", "mod"):
            divisor = max(value_of(require_dim(node.args[1]), values), 1)
            return rebuild(node, (with_numbers(node.args[0]), constant(divisor)))
        return axes.get(node) if isinstance(node, Var) else None

    return replace(
        nest.mapped(with_numbers),
        axes=tuple(axes[axis] for axis in nest.axes),
        reduced=tuple(axes[axis] for axis in nest.reduced),
    )


def extent(axis: Var) -> Dim:
    return axis.high + 1


def volume(axes: Iterable[Var]) -> Dim:
    return prod(map(extent, axes))


def variables(expr: Expr) -> set[Var]:
    return {node for node in walk(expr) if isinstance(node, Var)}


def loads(expr: Expr) -> list[Load]:
    """Return the distinct loads, from left to right."""
    return list(dict.fromkeys(node for node in walk(expr) if isinstance(node, Load)))[::-1]


def stride_along(offset: Expr, axis: Var) -> Dim | None:
    """Return how far an offset moves with each step of an axis, or None if it is not linear in it."""
    terms = dict(split(offset)[0])
    others = (atom for atom in terms if atom is not axis)
    if any(node is axis for atom in others for node in walk(atom)):
        return None
    return terms.get(axis, 0)
