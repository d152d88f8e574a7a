"""Rewrite a nest's loops without changing what it computes: split, order, join and partition its axes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from strop.ir.expr import INDEX, Call, Expr, Var, bounds, constant, linear, split, static, variable
from strop.ir.loops import Pointer, ceil_div
from strop.ir.rewrite import substitute, walk
from strop.ir.tensor import combine, identity
from strop.templates.auto.nest import Nest, extent, loads, stride_along, variables, volume

_LEAST_PARTITIONED = 1 << 14  # points; less is not worth more stages
_LEAST_INTERIOR = 0.7  # of an axis


def _calls(nest: Nest) -> Iterator[Call]:
    return (node for expr in nest.expressions for node in walk(expr) if isinstance(node, Call))


def linearised(nest: Nest) -> Nest:
    """Split each axis that is divided, as for groups or blocks of channels, and drop those of one step."""
    if any(not extent(axis) for axis in nest.reduced):
        nest = replace(nest, reduced=(), element=identity(nest.reducer, nest.element.dtype))
    for axis in (*nest.axes, *nest.reduced):
        if extent(axis) == 1:
            nest = nest.with_axes(axis, (), {axis: constant(0)})
    if nest.total is not None and not nest.reduced:
        only = combine(nest.reducer, identity(nest.reducer, nest.element.dtype), nest.element)
        nest = Nest(nest.axes, nest.destination, substitute(nest.value, {nest.total: only}))
    for call in _calls(nest):
        if call.name in ("floordiv", "mod"):
            divided, size = call.args[0], static(call.args[1]) or 1
            if isinstance(divided, Var) and divided in {*nest.axes, *nest.reduced} and not extent(divided) % size:
                outer, inner = variable(divided.name, extent(divided) // size), variable(divided.name, size)
                return linearised(nest.with_axes(divided, (outer, inner), {divided: outer * size + inner}))
    return nest


def in_memory_order(nest: Nest) -> Nest:
    """The axes follow the output, and the reduction follows the operand that varies with the most of them."""

    def ordered(axes: Sequence[Var], offset: Expr) -> tuple[Var, ...]:
        return tuple(sorted(axes, key=lambda axis: -abs(stride_along(offset, axis) or 1 << 62)))

    offsets = [load.offset for load in loads(nest.element)] or [constant(0)]
    leader = max(offsets, key=lambda offset: len(variables(offset) & {*nest.axes, *nest.reduced}))
    return replace(nest, axes=ordered(nest.axes, nest.destination.offset), reduced=ordered(nest.reduced, leader))


def joined(nest: Nest) -> Nest:
    """Join neighbouring axes that run on unbroken in every tensor."""
    for outer, inner in (*pairwise(nest.axes), *pairwise(nest.reduced)):
        both = variable(inner.name, extent(outer) * extent(inner))
        trial = nest.with_axes(inner, (both,), {outer: both // extent(inner), inner: both % extent(inner)})
        if not any(call.name in ("floordiv", "mod") and call.args[0] is both for call in _calls(trial)):
            return joined(trial.with_axes(outer, (), {}))
    return nest


def _part(nest: Nest, axis: Var, start: int, stop: int) -> Nest:
    part = variable(axis.name, stop - start)
    return linearised(nest.with_axes(axis, (part,), {axis: part + start}))


def _interior(nest: Nest, axis: Var) -> tuple[int, int]:
    """The longest range of an axis in which no comparison of it changes, whatever the reduction's position."""
    edges: list[tuple[int, int]] = []
    for call in _calls(nest):
        if call.name in ("lt", "le", "min", "max", "within") and call.args[0].dtype == INDEX:
            for difference in (call.args[0] - call.args[1], *call.args[: call.name == "within"]):
                step = dict(split(difference)[0]).get(axis, 0)
                rest = linear([(difference, 1), (axis, -step)])
                if step and all(atom in {*nest.reduced} for atom, _ in split(rest)[0]):
                    first, last = sorted(-end // step for end in bounds(rest))
                    edges.append((first, last + 1))
    gaps, start = [], 0
    for first, end in [*sorted(edges), (extent(axis), extent(axis))]:
        gaps.append((start, min(first, extent(axis))))
        start = max(start, end)
    return max(gaps, key=lambda gap: gap[1] - gap[0])


def partitioned(nest: Nest) -> list[Nest]:
    """The interior, which needs no checks of bounds, and then the borders."""
    borders: list[Nest] = []
    if nest.work >= _LEAST_PARTITIONED:
        for axis in nest.axes if nest.reduced else nest.axes[-1:]:
            start, stop = _interior(nest, axis)
            if _LEAST_INTERIOR * extent(axis) <= stop - start < extent(axis):
                borders += [_part(nest, axis, a, b) for a, b in ((0, start), (stop, extent(axis))) if a < b]
                nest = _part(nest, axis, start, stop)
    return [nest, *borders]


def split_reduction(nest: Nest, parts: int, partials: Pointer) -> list[Nest]:
    """Reduce up to `parts` pieces of the outermost reduced axis side by side into `partials`, then combine them."""
    total = nest.total
    assert total is not None
    axis, size = nest.reduced[0], ceil_div(extent(nest.reduced[0]), parts)
    whole, rest = divmod(extent(axis), size)
    place = linear((at, volume(nest.axes[number + 1 :])) for number, at in enumerate(nest.axes))

    def pieces(first: int, count: int, length: int) -> Nest:
        piece, step = variable("piece", count), variable(axis.name, length)
        some = nest.with_axes(axis, (step,), {axis: (piece + first) * size + step})
        destination = partials + (piece + first) * volume(nest.axes) + place
        return replace(some, axes=(piece, *nest.axes), destination=destination, value=total)

    piece = variable("piece", whole + bool(rest))
    last = replace(nest, reduced=(piece,), element=(partials + piece * volume(nest.axes) + place).load())
    return list(map(linearised, [pieces(0, whole, size), *([pieces(whole, 1, rest)] if rest else []), last]))
