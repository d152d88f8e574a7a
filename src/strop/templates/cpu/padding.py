"""A stage that copies a tensor into scratch, with a border around it."""

from collections.abc import Sequence
from math import prod
from typing import TypeAlias

from strop.graph.layout import strides as layouts
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, all_of, cast, constant, shuffle, static, with_lanes, within
from strop.ir.loops import Pointer, View, axis_order, ceil_div, dense_strides, unfolded
from strop.ir.sizes import Dim
from strop.templates import cost, fitted
from strop.templates.operands import CHANNEL
from strop.templates.template import Workload
from strop.templates.vectors import joined, next_power_of_two, transposed

Margins: TypeAlias = Sequence[tuple[Dim, Dim]]  # for each axis, the zeros before its start and after its end

COPY_ITEMS = 64  # the work items of a copy, roughly
_MOST_INTERLEAVED = 8  # planes that a copy interleaves in registers
_INTERLEAVED_PIXELS = 16  # at a time


def padded_copy(
    k: KernelBuilder,
    x: View,
    margins: Margins,
    lanes: int,
    fill: Expr | None = None,
    channels_last: bool = False,
    slack: int = 0,
) -> View:
    """Emit the stage. Return a view with the indices of `x`, which may also be read within `margins` of its edges.

    The copy keeps the order in memory of the axes of `x`, unless `channels_last` is set. Its border holds `fill`, by
    default 0, and it has the type of that. After its end, `slack` more elements may be read, which hold anything.
    """
    if fill is None:
        fill = constant(0, x.start.dtype)
    if x.block:
        plain = View(x.start, *unfolded(x.shape, x.strides, x.block))
        padded = padded_copy(k, plain, [*margins[:2], (0, 0), *margins[2:]], lanes, fill)
        return View(padded.start, x.shape, (*padded.strides[:2], *padded.strides[3:]), x.block)
    shape = tuple(size + sum(margin) for size, margin in zip(x.shape, margins, strict=True))
    order = layouts.channels_last(len(shape)) if channels_last else axis_order(x.strides)
    strides = dense_strides(shape, order)
    copy = View(k.scratch("padded", prod(shape) + slack, "shared", fill.dtype), shape, strides)
    inside = View(copy.at(*(before for before, _ in margins)), x.shape, strides)

    if channels_last:
        *outer_axes, row_axis, _ = order
        inner_size = shape[CHANNEL]
    else:
        outer_axes, row_axis, inner_size = _rows_of(x, margins)
    length = x.shape[row_axis] * inner_size
    before, after = (margin * inner_size for margin in margins[row_axis])

    for item in k.parallel(*(shape[axis] for axis in outer_axes)):
        in_copy = dict(zip(outer_axes, item))
        index = [in_copy[axis] - margins[axis][0] if axis in in_copy else 0 for axis in range(len(shape))]
        row = k.pin(inside.at(*index) + (-margins[CHANNEL][0] if channels_last else 0))
        has_source = k.let(all_of(within(index[axis], x.shape[axis]) for axis in outer_axes))
        clear(k, row + -before, before, lanes, fill)
        clear(k, row + length, after, lanes, fill)
        with k.when(has_source):
            if channels_last:
                pixels = View(x.at(*index), (x.shape[-1], x.shape[CHANNEL]), (x.strides[-1], x.strides[CHANNEL]))
                copy_pixels(k, pixels, pixels.shape[0], row, margins[CHANNEL], lanes, fill)
            else:
                _copy(k, x.at(*index), x.strides[order[-1]], row, length, lanes)
        with k.when(~has_source):
            clear(k, row, length, lanes, fill)
    return inside


def copy_cycles(workload: Workload, dtype: DType) -> float:
    """Return the time to copy the first input, channels-last and in that type."""
    x = workload.variant.inputs[0]
    size = x.type.size
    channels = x.shape[CHANNEL]
    if x.strides[CHANNEL] == 1 or channels == 1:
        cycles = size / min(workload.target.lanes_of(dtype), size if x.strides[-1] == channels else channels)
    elif x.strides[-1] == 1 and channels <= _MOST_INTERLEAVED:
        cycles = size / _INTERLEAVED_PIXELS * fitted.AUTO_SHUFFLED_LOADS
    else:
        cycles = size * fitted.AUTO_STRIDED_LOADS
    written = size * dtype.bytes // x.dtype.bytes
    cycles += fitted.COPY_FETCHES * cost.fetch(workload, written, size + written)
    return cost.on_threads(workload, cycles, COPY_ITEMS)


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


def copy_pixels(
    k: KernelBuilder, pixels: View, count: Index, row: Pointer, margin: tuple[Dim, Dim], lanes: int, fill: Expr
) -> None:
    """Copy the start of a row that is indexed by [pixel, channel]. Each pixel gets `margin` more channels."""
    _, channels = pixels.shape
    pixel_stride, channel_stride = pixels.strides
    before, after = margin
    size = before + channels + after
    if pixels.block:
        for pixel in k.loop(count, name="pixel"):
            for span in k.tiles(channels, min(lanes, pixels.block)):
                k.store(row + pixel * size + span.start, pixels.load((pixel, span.start), CHANNEL, span.size))
    elif pixel_stride == size == channels and (channel_stride == 1 or channels == 1):
        _copy(k, pixels.start, 1, row, count * size, lanes)
    elif pixel_stride == 1 and 1 < size <= _MOST_INTERLEAVED:
        for span in k.overlapping_tiles(count, _INTERLEAVED_PIXELS):
            planes = [cast(pixels.load((span.start, at), 0, span.size), row.dtype) for at in range(channels)]
            filler = with_lanes(fill, span.size)
            k.store(row + span.start * size, _interleaved([*[filler] * before, *planes, *[filler] * after]))
    elif pixel_stride == 1 and size == channels > 1 and row.dtype.is_float:
        _transpose(k, pixels, count, row, min(lanes, next_power_of_two(channels + 1) // 2))
    else:
        for pixel in k.loop(count, name="pixel"):
            start = row + pixel * size
            clear(k, start, before, lanes, fill)
            _copy(k, pixels.at(pixel, 0), channel_stride, start + before, channels, lanes)
            clear(k, start + before + channels, after, lanes, fill)


def _transpose(k: KernelBuilder, pixels: View, count: Index, row: Pointer, size: int) -> None:
    """Copy planar pixels in squares of that size."""
    _, channels = pixels.shape
    for span in k.overlapping_tiles(count, size):
        for planes in k.overlapping_tiles(channels, size):
            if span.size == size:
                vectors = transposed(k, [pixels.load((span.start, at), 0, size) for at in planes.indices()])
            else:
                vectors = [pixels.load((at, planes.start), CHANNEL, size) for at in span.indices()]
            for pixel, vector in zip(span.indices(), vectors):
                k.store(row + pixel * channels + planes.start, vector)


def _interleaved(planes: Sequence[Expr]) -> Expr:
    """Like `vectors.interleaved`, as one shuffle whose two operands each hold half of the planes."""
    pixels = planes[0].lanes
    half = 1 << (ceil_div(len(planes), 2) - 1).bit_length()  # the planes in each operand of the shuffle
    whole = [with_lanes(plane, max(pixels, 2)) for plane in (*planes, *[planes[-1]] * (2 * half - len(planes)))]
    picks = (number * whole[0].lanes + at for at in range(pixels) for number in range(len(planes)))
    return shuffle(joined(whole[:half]), joined(whole[half:]), picks)


def _copy(k: KernelBuilder, source: Pointer, stride: Dim, destination: Pointer, count: Index, lanes: int) -> None:
    for span in k.overlapping_tiles(count, lanes):
        values = (source + span.start * stride).load(span.size, stride)
        k.store(destination + span.start, cast(values, destination.dtype))


def clear(k: KernelBuilder, start: Pointer, count: Index, lanes: int, fill: Expr) -> None:
    if static(count) != 0:
        for span in k.overlapping_tiles(count, lanes):
            k.store(start + span.start, with_lanes(fill, span.size))
