"""Operators whose axes are data, such as a sum over the axes that an input of the model lists.

The number of axes is known while compiling, and so is the rank of the result. Constant axes cost nothing here.
"""

from collections.abc import Callable, Sequence
from itertools import combinations
from math import comb
from typing import TypeAlias

import numpy as np

from strop.errors import unsupported
from strop.graph.builder import GraphBuilder, normalize_axes
from strop.graph.composites.arithmetic import reduced
from strop.graph.composites.control import branch
from strop.graph.graph import Value
from strop.ir.dtypes import INT64
from strop.ir.sizes import Dim, indicator
from strop.ir.tensor import Shape
from strop.ops.base import require

AxesBody: TypeAlias = Callable[[GraphBuilder, Shape], Value]  # gets ascending axes, counted from the front

MOST_CHOICES = 256  # sets of axes, each of which gets kernels of its own. 5 of 10 axes are 252


def for_axes(g: GraphBuilder, axes: Value, rank: int, body: AxesBody, among: Sequence[int] | None = None) -> Value:
    """Return what `body` gives for the axes that a tensor lists, in any order. Its operands need `capture`.

    If the axes are data, there is a branch for each set that they can be, with the kernels that constants would get.
    Only the axes `among` get one, and a run fails on any other.
    """
    known = known_axes(g, axes, rank)
    if known is not None:
        return body(g, tuple(sorted(known)))
    among = range(rank) if among is None else among
    count = axes.type.size
    require(count <= len(among), f"it is given {count} axes, but only {list(among)} are possible")
    if comb(len(among), count) > MOST_CHOICES:
        raise unsupported(f"{count} of {len(among)} axes that a run chooses", "Export the model with constant axes")
    choices = list(combinations(among, count))

    number = _number_among(g, axes, rank, choices)
    problem = f"its axes are not valid. Give {count} of {list(among)} for rank {rank}, and none twice"
    g.check(g.apply("equal", number, 0), problem)
    if len(choices) == 1:
        return body(g, choices[0])
    (chosen,) = g.read_sizes(number, "choice of axes", usual=len(choices))
    return _switch(g, chosen, list(enumerate(choices, 1)), body)


def for_axis(
    g: GraphBuilder,
    axis: Value,
    rank: int,
    body: Callable[[GraphBuilder, int], Value],
    among: Sequence[int] | None = None,
) -> Value:
    """As `for_axes`, for an operator that takes one."""
    require(axis.type.size == 1, f"it takes one axis, not {axis.type}")
    return for_axes(g, axis, rank, lambda inner, axes: body(inner, axes[0]), among)


def known_axes(g: GraphBuilder, axes: Value, rank: int) -> Shape | None:
    """Return axes counted from the front, or None if a run decides them."""
    contents = g.contents(axes)
    return None if contents is None else normalize_axes(contents.ravel().tolist(), rank)


def by_axis(g: GraphBuilder, values: Value, axes: Value, rank: int, default: int) -> Value:
    """Return an int64 for every axis: the value that goes with it in `axes`, or else `default`.

    Values (5, 7) for axes (-1, 0) give (7, default, 5) at rank 3. A run fails unless the axes are valid.
    """
    count = axes.type.size
    is_named = g.cast(_names(g, axes, rank), INT64)
    is_used = reduced(g, is_named, (0,), "max")
    problem = f"its axes are not valid. Keep them within {-rank} to {rank - 1}, and name none twice"
    g.check(g.apply("less", reduced(g, is_used, (1,)), count), problem)
    contents = g.contents(values)
    if contents is not None and (contents == default).all():
        return g.sizes([default] * rank)
    given = reduced(g, g.apply("mul", is_named, g.reshape(g.cast(values, INT64), (count, 1))), (0,))
    return g.reshape(g.apply("where", g.apply("equal", is_used, 0), g.scalar(default, INT64), given), (rank,))


def _names(g: GraphBuilder, axes: Value, rank: int) -> Value:
    """Return (count, rank) bools: whether each of `axes` names each axis, from the front or from the back."""
    column = g.reshape(g.cast(axes, INT64), (axes.type.size, 1))
    from_front = g.apply("equal", column, g.positions(rank))
    from_back = g.apply("equal", column, g.positions(rank, start=-rank))
    return g.apply("or", from_front, from_back)


def _number_among(g: GraphBuilder, axes: Value, rank: int, choices: Sequence[Shape]) -> Value:
    """Return the number, from 1, of the choice that `axes` lists. It is 0 if there is none.

    A set of axes is a word with a bit for each. An axis that is repeated or out of range leaves too few bits.
    """
    bits = g.apply("mul", g.cast(_names(g, axes, rank), INT64), g.constant(1 << np.arange(rank, dtype=INT64)))
    word = g.reshape(reduced(g, bits, (0, 1)), ())
    words = g.constant(np.array([sum(1 << axis for axis in choice) for choice in choices], INT64))
    numbers = g.apply("mul", g.cast(g.apply("equal", words, word), INT64), g.positions(len(choices), start=1))
    return reduced(g, numbers, (0,))


def _switch(g: GraphBuilder, chosen: Dim, choices: Sequence[tuple[int, Shape]], body: AxesBody) -> Value:
    """Branch to the choice that has this number, by halving."""
    if len(choices) == 1:
        return body(g, choices[0][1])
    middle = len(choices) // 2
    (result,) = branch(
        g,
        indicator(chosen < choices[middle][0]),
        lambda inner: [_switch(inner, chosen, choices[:middle], body)],
        lambda inner: [_switch(inner, chosen, choices[middle:], body)],
    )
    return result
