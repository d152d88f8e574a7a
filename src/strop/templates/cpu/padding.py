"""A stage that copies a tensor into scratch, with a border around it."""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, all_of, constant, with_lanes, within
from strop.ir.loops import Pointer, View, axis_order, dense_strides, unfolded
from strop.ir.sizes import Dim

Margins: TypeAlias = Sequence[tuple[Dim, Dim]]  # for each axis, the zeros before its start and after its end


def padded_copy(k: KernelBuilder, x: View, margins: Margins, lanes: int, fill: Expr | None = None) -> View:
    """Emit the stage. Return a view with the indices of `x`, which may also be read within `margins` of its edges.

    The copy keeps the order in memory of the axes of `x`. Its border holds `fill`, by default 0.
    """
    if fill is None:
        fill = constant(0, x.start.dtype)
    if x.block:
        plain = View(x.start, *unfolded(x.shape, x.strides, x.block))
        padded = padded_copy(k, plain, [*margins[:2], (0, 0), *margins[2:]], lanes, fill)
        return View(padded.start, x.shape, (*padded.strides[:2], *padded.strides[3:]), x.block)
    shape = tuple(size + sum(margin) for size, margin in zip(x.shape, margins, strict=True))
    strides = dense_strides(shape, axis_order(x.strides))
    copy = View(k.scratch("padded", prod(shape), "shared", x.start.dtype), shape, strides)
    inside = View(copy.at(*(before for before, _ in margins)), x.shape, strides)

    outer_axes, row_axis, inner_size = _rows_of(x, margins)
    stride = x.strides[axis_order(x.strides)[-1]]
    length = x.shape[row_axis] * inner_size
    before, after = (margin * inner_size for margin in margins[row_axis])

    for item in k.parallel(*(shape[axis] for axis in outer_axes)):
        in_copy = dict(zip(outer_axes, item))
        index = [in_copy[axis] - margins[axis][0] if axis in in_copy else 0 for axis in range(len(shape))]
        row = k.pin(inside.at(*index))
        has_source = k.let(all_of(within(index[axis], x.shape[axis]) for axis in outer_axes))
        _clear(k, row + -before, before, lanes, fill)
        _clear(k, row + length, after, lanes, fill)
        with k.when(has_source):
            for span in k.overlapping_tiles(length, lanes):
                k.store(row + span.start, (x.at(*index) + span.start * stride).load(span.size, stride))
        with k.when(~has_source):
            _clear(k, row, length, lanes, fill)
    return inside


def _rows_of(x: View, margins: Margins) -> tuple[list[int], int, Dim]:
    """Cut `x` into the longest rows that are evenly spaced both in it and in the copy.

    Return the axes outside a row, a row's outermost axis, and the elements in one step of that axis. A row of a
    channels-last image is width x channels, so that gives the axes of images and height, the axis of width, and the
    number of channels.
    """
    *outer_axes, row_axis = axis_order(x.strides)
    stride = x.strides[row_axis]
    inner_size = 1
    while outer_axes and not any(margins[row_axis]):
        length = x.shape[row_axis] * inner_size
        if x.strides[outer_axes[-1]] != length * stride:
            break
        inner_size = length
        row_axis = outer_axes.pop()
    return outer_axes, row_axis, inner_size


def _clear(k: KernelBuilder, start: Pointer, count: Dim, lanes: int, fill: Expr) -> None:
    if count:
        for span in k.overlapping_tiles(count, lanes):
            k.store(start + span.start, with_lanes(fill, span.size))
