"""Rewrite a nest's loops without changing what it computes: split, order, join and partition its axes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import inf

from strop.ir.dtypes import INDEX
from strop.ir.expr import Call, Expr, Var, constant, limits, linear, require_dim, split, variable
from strop.ir.loops import Pointer, ceil_div
from strop.ir.rewrite import substitute, walk
from strop.ir.sizes import Dim, exact_quotient, greatest, is_open, least, maybe, nominal
from strop.ir.tensor import combine, identity
from strop.templates.auto.nest import Nest, extent, loads, stride_along, variables, volume

_LEAST_INTERIOR = 0.7  # of an axis


def calls(nest: Nest, *names: str) -> Iterator[Call]:
    nodes = (node for expr in nest.expressions for node in walk(expr))
    return (node for node in nodes if isinstance(node, Call) and node.name in names)


def linearised(nest: Nest) -> Nest:
    """Split each axis that is divided, as for groups or blocks of channels, and drop those of one step.

    `x[c // 16, c % 16]` for c below 64 becomes `x[outer, inner]`, for outer below 4 and inner below 16.
    """
    nest = _without_short_axes(nest)
    for call in calls(nest, "floordiv", "mod"):
        axis = call.args[0]
        if not isinstance(axis, Var) or axis not in nest.all_axes:
            continue
        divisor = require_dim(call.args[1])
        quotient = exact_quotient(extent(axis), divisor)
        if quotient is not None:
            outer = variable(axis.name, quotient)
            inner = variable(axis.name, divisor)
            return linearised(nest.with_axes(axis, (outer, inner), {axis: outer * divisor + inner}))
    return nest


def _without_short_axes(nest: Nest) -> Nest:
    """Drop the axes of one step, and a reduction that has one term or none."""
    if any(extent(axis) == 0 for axis in nest.reduced):
        nest = replace(nest, reduced=(), element=identity(nest.reducer, nest.element.dtype))
    for axis in (*nest.axes, *nest.reduced):
        if extent(axis) == 1:
            nest = nest.with_axes(axis, (), {axis: constant(0)})
    if nest.total is not None and not nest.reduced:
        only_term = combine(nest.reducer, identity(nest.reducer, nest.element.dtype), nest.element)
        nest = Nest(nest.axes, nest.destination, substitute(nest.value, {nest.total: only_term}))
    return nest


def in_memory_order(nest: Nest) -> Nest:
    """The axes follow the output, and the reduction follows the operand that varies with the most of them."""

    def ordered(axes: Sequence[Var], offset: Expr) -> tuple[Var, ...]:
        """Longest stride first. An axis that has none goes outside."""
        return tuple(sorted(axes, key=lambda axis: -abs(nominal(stride_along(offset, axis) or 0) or inf)))

    offsets = [load.offset for load in loads(nest.element)] or [constant(0)]
    leader = max(offsets, key=lambda offset: len(variables(offset) & nest.all_axes))
    return replace(nest, axes=ordered(nest.axes, nest.destination.offset), reduced=ordered(nest.reduced, leader))


def joined(nest: Nest) -> Nest:
    """Join neighbouring axes that run on unbroken in every tensor: `x[56 * row + column]` becomes `x[pixel]`."""
    for outer, inner in (*pairwise(nest.axes), *pairwise(nest.reduced)):
        both = variable(inner.name, extent(outer) * extent(inner))
        attempt = nest.with_axes(inner, (both,), {outer: both // extent(inner), inner: both % extent(inner)})
        is_still_divided = any(call.args[0] is both for call in calls(attempt, "floordiv", "mod"))
        if not is_still_divided:
            return joined(attempt.with_axes(outer, (), {}))
    return nest


def partitioned(nest: Nest) -> list[Nest]:
    """Return a reduction's interior, which needs no bounds checks, and then a nest for each border."""
    borders = []
    for axis in nest.axes:
        start, stop = _interior(nest, axis)
        length = extent(axis)
        if stop - start != length and nominal(stop - start) >= _LEAST_INTERIOR * nominal(length):
            # An open axis may be too short to have an interior. The borders then meet.
            first_end = least(start, length)
            last_start = greatest(stop, first_end)
            if maybe(first_end > 0):
                borders.append(restricted(nest, axis, 0, first_end))
            if maybe(last_start < length):
                borders.append(restricted(nest, axis, last_start, length))
            nest = restricted(nest, axis, start, stop)
    return [nest, *borders]


def restricted(nest: Nest, axis: Var, start: Dim, stop: Dim) -> Nest:
    """Return the part of a nest in which one axis runs from `start` up to `stop`."""
    part = variable(axis.name, stop - start)
    return linearised(nest.with_axes(axis, (part,), {axis: part + start}))


def _interior(nest: Nest, axis: Var) -> tuple[Dim, Dim]:
    """Return the start and end of the longest part of `axis` in which no bounds check changes its answer.

    For a 3x3 convolution padded by 1 on 56 pixels, that leaves out a pixel or two at each end.
    """
    end_of_axis = (extent(axis), extent(axis))
    gaps = []
    start: Dim = 0
    changing = sorted(_changing_ranges(nest, axis), key=lambda ends: tuple(map(nominal, ends)))
    for first, end in [*changing, end_of_axis]:
        gaps.append((start, first))
        start = max(start, end, key=nominal)
    start, stop = max(gaps, key=lambda gap: min(nominal(gap[1]), nominal(extent(axis))) - nominal(gap[0]))
    return greatest(start, 0), least(stop, extent(axis))


def _changing_ranges(nest: Nest, axis: Var) -> Iterator[tuple[Dim, Dim]]:
    """For each comparison of `axis` with the reduction's axes, yield the range in which its answer may change."""
    reduced = set(nest.reduced)
    for call in calls(nest, "lt", "le", "min", "max", "within"):
        left, right = call.args
        if left.dtype != INDEX:
            continue
        differences = [left - right]
        if call.name == "within":  # it also compares with 0
            differences.append(left)
        for difference in differences:
            stride = dict(split(difference)[0]).get(axis, 0)
            rest = linear([(difference, 1), (axis, -stride)])
            if stride and not is_open(stride) and all(atom in reduced for atom, _ in split(rest)[0]):
                first, last = sorted((-limit // stride for limit in limits(rest)), key=nominal)
                yield first, last + 1


def most_pieces(nest: Nest, parts: int) -> int:
    """Return how many pieces `split_reduction` may make. What `parts` leave of an open axis is one more."""
    return parts + 1 if is_open(extent(nest.reduced[0])) else parts


def split_reduction(nest: Nest, parts: int, partials: Pointer) -> list[Nest]:
    """Reduce pieces of the outermost reduced axis side by side into `partials`, then combine them."""
    total = nest.total
    assert total is not None
    axis = nest.reduced[0]
    if is_open(extent(axis)):
        size = extent(axis) // parts
        whole = parts
    else:
        size = ceil_div(extent(axis), parts)
        whole = extent(axis) // size
    rest = extent(axis) - whole * size
    result = linear((at, volume(nest.axes[number + 1 :])) for number, at in enumerate(nest.axes))

    def partial_of(piece: Expr) -> Pointer:
        return partials + piece * volume(nest.axes) + result

    def pieces(first: int, count: int, length: Dim) -> Nest:
        piece = variable("piece", count)
        step = variable(axis.name, length)
        shorter = nest.with_axes(axis, (step,), {axis: (piece + first) * size + step})
        return replace(shorter, axes=(piece, *nest.axes), destination=partial_of(piece + first), value=total)

    nests = [pieces(0, whole, size)]
    if rest:
        nests.append(pieces(whole, 1, rest))
    piece = variable("piece", whole + 1 if rest else whole)
    nests.append(replace(nest, reduced=(piece,), element=partial_of(piece).load()))
    return [linearised(nest) for nest in nests]
