"""A stage that copies a tensor into scratch, with a border of zeros."""

from collections.abc import Sequence
from math import prod

from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT, all_of, constant, with_lanes, within
from strop.ir.loops import Pointer, View, axis_order, dense_strides, unfolded
from strop.ir.tensor import Shape


def padded_layout(shape: Shape, strides: Shape, margins: Sequence[tuple[int, int]]) -> tuple[Shape, Shape]:
    """The copy's shape and strides. It keeps the source's order of axes."""
    padded = tuple(size + sum(margin) for size, margin in zip(shape, margins, strict=True))
    return padded, dense_strides(padded, axis_order(strides))


def padded_copy(k: KernelBuilder, x: View, margins: Sequence[tuple[int, int]], lanes: int) -> View:
    """Returns a view with the indices of `x`, which may also be read within `margins` of its edges."""
    if x.block:
        plain = View(x.start, *unfolded(x.shape, x.strides, x.block))
        padded = padded_copy(k, plain, [*margins[:2], (0, 0), *margins[2:]], lanes)
        return View(padded.start, x.shape, (*padded.strides[:2], *padded.strides[3:]), x.block)
    shape, strides = padded_layout(x.shape, x.strides, margins)
    copy = View(k.scratch("padded", prod(shape), "shared"), shape, strides)
    inside = View(copy.at(*(before for before, _ in margins)), x.shape, strides)

    # A row is the innermost axis, with those outside it for as long as both tensors run on unbroken.
    outer = list(axis_order(x.strides))
    row = outer.pop()
    unit, step = 1, x.strides[row]
    while outer and not any(margins[row]) and x.strides[outer[-1]] == x.shape[row] * unit * step:
        unit, row = unit * x.shape[row], outer.pop()
    before, length, total = margins[row][0] * unit, x.shape[row] * unit, shape[row] * unit

    def clear(start: Pointer, count: int) -> None:
        for span in k.overlapping_tiles(count, lanes) if count else ():
            k.store(start + span.start, with_lanes(constant(0, FLOAT), span.size))

    for item in k.parallel(*(shape[axis] for axis in outer)):
        at = dict(zip(outer, item))
        index = [at[axis] - margins[axis][0] if axis in at else 0 for axis in range(len(shape))]
        destination = k.pin(inside.at(*index))
        in_source = k.let(all_of(within(index[axis], x.shape[axis]) for axis in outer))
        clear(destination + -before, before)
        clear(destination + length, total - before - length)
        with k.when(in_source):
            for span in k.overlapping_tiles(length, lanes):
                k.store(destination + span.start, (x.at(*index) + span.start * step).load(span.size, step))
        with k.when(~in_source):
            clear(destination, length)
    return inside
