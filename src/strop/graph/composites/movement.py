"""Tiling, padding, gathering, scattering and other ways of moving elements."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from strop.graph.builder import NUMBERS, AxisRange, GraphBuilder, require_dtype
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64, DType
from strop.ir.loops import dense_strides
from strop.ir.sizes import equals, greatest, indicator, least
from strop.ir.tensor import Shape
from strop.ops import Conv, Expand, Gather, Pad
from strop.ops.base import require, require_equal
from strop.ops.indexing import GatherPoints, PadMode, RavelIndices
from strop.ops.scatter import Reduction, Scatter

_HALF_WORD = 1 << 32

ScatterReduction: TypeAlias = Reduction | Literal["mean"]


def split(g: GraphBuilder, x: Value, axis: int, sizes: Sequence[int]) -> list[Value]:
    """Cut an axis into parts of these sizes."""
    return [g.slice(x, {axis: AxisRange(end - size, size)}) for size, end in zip(sizes, accumulate(sizes))]


def tile(g: GraphBuilder, x: Value, repeats: Shape) -> Value:
    """Repeat `x` along each axis, as `numpy.tile` does."""
    problem = f"repeats {list(repeats)} must be a count for each axis of {x.type}"
    require(len(repeats) == len(x.shape), problem)
    g.require_sizes(repeats, problem)
    shape = [size * count for size, count in zip(x.shape, repeats)]
    single = []
    repeated = []
    for size, count in zip(x.shape, repeats):
        single += [size] if count == 1 else [1, size]
        repeated += [size] if count == 1 else [count, size]
    return g.reshape(g.emit(Expand(tuple(repeated)), g.reshape(x, single)), shape)


def depth_to_space(g: GraphBuilder, x: Value, side: int, channels_first: bool) -> Value:
    """Turn channels into blocks of `side` by `side` pixels.

    The input's channels are ordered as (channel, row, column) if `channels_first`, as in PyTorch's pixel shuffle,
    and otherwise as (row, column, channel).
    """
    images, depth, height, width = x.shape
    channels, rest = divmod(depth, side * side)
    g.require(equals(rest, 0), f"the channels of {x.type} do not fill blocks of {side}")
    parts = (channels, side, side) if channels_first else (side, side, channels)
    order = (0, 1, 4, 2, 5, 3) if channels_first else (0, 3, 4, 1, 5, 2)
    x = g.transpose(g.reshape(x, (images, *parts, height, width)), order)
    return g.reshape(x, (images, channels, height * side, width * side))


def space_to_depth(g: GraphBuilder, x: Value, side: int, channels_first: bool) -> Value:
    """Undo `depth_to_space`."""
    images, channels, height, width = x.shape
    require_equal((height % side, width % side), (0, 0), f"{x.type} cannot be cut into blocks of {side}")
    x = g.reshape(x, (images, channels, height // side, side, width // side, side))
    x = g.transpose(x, (0, 1, 3, 5, 2, 4) if channels_first else (0, 3, 5, 1, 2, 4))
    return g.reshape(x, (images, channels * side * side, height // side, width // side))


def pad(g: GraphBuilder, x: Value, axes: Shape, amounts: Shape, mode: PadMode, fill: Value) -> Value:
    """Pad some axes. `amounts` holds all their starts and then all their ends, and a negative one crops."""
    require(len(amounts) == 2 * len(axes), f"pads {list(amounts)} must be two for each of {len(axes)} axes")
    rank = len(x.shape)
    pads = [0] * (2 * rank)
    kept = {}
    for axis, start, end in zip(axes, amounts, amounts[len(axes) :]):
        # Negative pads crop first. A crop that goes past the data eats into the other end's padding.
        size = x.shape[axis]
        g.require(size + start + end >= 0, f"pads {list(amounts)} remove more than all of {x.type}")
        count = g.facts.simplified(greatest(size + least(start, 0) + least(end, 0), 0))
        added = size + start + end - count
        before = g.facts.simplified(least(greatest(start, 0), added))
        count, pads[axis], pads[rank + axis] = g.shortened(
            [count, before, added - before], f"padded size of axis {axis}"
        )
        kept[axis] = AxisRange(greatest(-start, 0), count)
    x = g.slice(x, kept)
    if not any(pads):
        return x
    op = Pad(tuple(pads), mode)
    return g.emit(op, x, fill) if mode == "constant" else g.emit(op, x)


def gather(g: GraphBuilder, x: Value, indices: Value, axis: int) -> Value:
    """Return `numpy.take(x, indices, axis)`, for indices that have been given to `g.check_indices`."""
    known = g.formulas(indices) if indices.type.size == 1 else None
    if known is None:
        return g.emit(Gather(axis), x, indices)
    # One position is a slice, which can be a view.
    index = known.item()
    picked = g.slice(x, {axis: AxisRange(index + x.shape[axis] * indicator(g.facts.decided(index < 0)), 1)})
    return g.reshape(picked, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def reverse_sequences(g: GraphBuilder, x: Value, lengths: Value) -> Value:
    """Reverse each sequence of (batch, time, ...) up to its own length."""
    batch, steps = x.shape[:2]
    require_equal(lengths.shape, (batch,), f"the lengths {lengths.type} must be one for each of {batch} sequences")
    times = g.reshape(g.cast(g.positions(steps), lengths.dtype), (steps, 1))
    mirrored = g.apply("sub", g.apply("sub", g.reshape(lengths, (batch, 1, 1)), 1), times)
    sources = g.apply("where", g.apply("less", mirrored, 0), times, mirrored)
    return g.emit(GatherPoints(1), x, sources)


def triangle(g: GraphBuilder, x: Value, offset: Value | None, upper: bool) -> Value:
    """Return `numpy.triu(x, offset)`, or `numpy.tril(x, offset)` if not `upper`."""
    require(len(x.shape) >= 2, f"the input {x.type} is not a matrix")
    rows, columns = x.shape[-2:]
    diagonal = g.reshape(g.positions(rows), (rows, 1))
    if offset is not None:
        diagonal = g.apply("add", diagonal, g.apply("clip", g.reshape(offset, ()), -rows, columns))
    column = g.positions(columns)
    kept = g.apply("less_or_equal", diagonal, column) if upper else g.apply("less_or_equal", column, diagonal)
    return g.apply("where", kept, x, g.scalar(0, x.dtype))


def one_hot(g: GraphBuilder, indices: Value, depth: int, axis: int) -> Value:
    """Return bools with a new axis of `depth` classes, which are true at the class that each int64 index names."""
    before = indices.shape[:axis]
    after = indices.shape[axis:]
    classes = g.reshape(g.positions(depth), (depth, *[1] * len(after)))
    return g.apply("equal", g.reshape(indices, (*before, 1, *after)), classes)


def scatter(g: GraphBuilder, x: Value, indices: Value, updates: Value, axis: int, reduction: ScatterReduction) -> Value:
    """Return `x` with each update written to, or reduced into, the position along `axis` that its index names."""
    if reduction == "mean":
        return _scatter_mean(g, require_dtype(x, NUMBERS), indices, updates, axis)
    return g.emit(Scatter(x.shape, axis, reduction), x, indices, updates)


def _scatter_mean(g: GraphBuilder, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Average each element with its updates, rounding down. Integers are summed in two halves, so none overflows."""
    add = Scatter(x.shape, axis, "add")
    dtype = x.dtype
    wide = FLOAT64 if dtype.is_float else DType.integer(64, dtype.is_signed)
    x = g.cast(x, wide)
    updates = g.cast(updates, wide)
    one = g.scalar(1, wide)
    count = g.emit(add, one, indices, g.emit(Expand(updates.shape), one))

    def total(function: str, operand: float) -> Value:
        return g.emit(add, g.apply(function, x, operand), indices, g.apply(function, updates, operand))

    if wide == FLOAT64:
        mean = g.apply("div", g.emit(add, x, indices, updates), count)
        if dtype != wide:
            return g.cast(mean, dtype)
        unscaled = g.apply("mul", g.apply("div", total("div", _HALF_WORD), count), _HALF_WORD)
        return g.apply("where", g.apply("less", g.apply("abs", mean), np.inf), mean, unscaled)
    high = total("shift_right", 32)
    low = total("and", _HALF_WORD - 1)
    carry = g.apply("modulo", high, count)
    high = g.apply("div", g.apply("sub", high, carry), count)
    low = g.apply("div", g.apply("add", g.apply("mul", carry, _HALF_WORD), low), count)
    return g.cast(g.apply("add", g.apply("mul", high, _HALF_WORD), low), dtype)


def scatter_points(g: GraphBuilder, x: Value, indices: Value, updates: Value, reduction: ScatterReduction) -> Value:
    """As `scatter`, where the last axis of `indices` holds coordinates along the first axes of `x`."""
    *points, depth = indices.shape
    indexed = x.shape[:depth]
    rest = x.shape[depth:]
    rows = g.reshape(g.emit(RavelIndices(indexed), indices), (prod(points), *[1] * len(rest)))
    table = g.reshape(x, (prod(indexed), *rest))
    updates = g.reshape(updates, (prod(points), *rest))
    return g.reshape(scatter(g, table, rows, updates, 0, reduction), x.shape)


def scatter_on_zeros(g: GraphBuilder, shape: Shape, indices: Value, updates: Value, reduction: Reduction) -> Value:
    """Scatter along the last axis of a tensor of zeros."""
    return g.emit(Scatter(shape, len(shape) - 1, reduction), g.scalar(0, updates.dtype), indices, updates)


def fold_blocks(g: GraphBuilder, x: Value, window: Conv, image: Shape, block: Shape) -> Value:
    """Sum overlapping blocks into an image, which is known as col2im. `window` says where the blocks lie.

    `x` is (batch, channels * elements of a block, blocks).
    """
    counts = window.positions(image, block)
    padded = window.padded_extents(image)
    problem = f"{x.type} does not hold {prod(counts)} blocks of {list(block)}"
    require(len(x.shape) == 3 and equals(x.shape[1] % prod(block), 0), problem)
    require(equals(x.shape[2], prod(counts)), problem)
    planes = (x.shape[0], x.shape[1] // prod(block))

    def offsets(extents: Shape, steps: Shape, shape: Shape) -> Value:
        """Return where the points of a grid lie in the padded image."""
        total = g.sizes(0)
        for extent, step, pitch in zip(extents, steps, dense_strides(padded)):
            total = g.apply("add", g.reshape(total, (*total.shape, 1)), g.positions(extent, step=step * pitch))
        return g.reshape(total, shape)

    within_block = offsets(block, window.dilations, (prod(block), 1))
    corners = offsets(counts, window.strides, x.shape[2:])
    pixels = g.apply("add", within_block, corners)
    updates = g.reshape(x, (*planes, pixels.type.size))
    y = scatter_on_zeros(g, (*planes, prod(padded)), g.reshape(pixels, (pixels.type.size,)), updates, "add")
    inside = {2 + axis: AxisRange(start, size) for axis, (start, size) in enumerate(zip(window.pads, image))}
    return g.slice(g.reshape(y, (*planes, *padded)), inside)
