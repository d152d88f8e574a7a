"""A convolution's operands as a register tile reads them. A *patch* is the inputs under one pixel's window."""

from collections.abc import Iterator, Sequence
from math import lcm, prod
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from strop.ir.builder import KernelBuilder
from strop.ir.expr import (
    FALSE,
    Expr,
    Index,
    all_of,
    cast,
    constant,
    maximum,
    minimum,
    ravel,
    static,
    where,
    with_lanes,
    within,
)
from strop.ir.loops import Array, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, nominal
from strop.templates.correlation import Correlation, input_block
from strop.templates.cpu.padding import padded_copy
from strop.templates.cpu.words import Stretches, copied_dtype
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import Panels, Sums, line_elements

Pixel: TypeAlias = Sequence[Expr]  # the image, then the position along each spatial axis


class ConvInput(NamedTuple):
    view: View
    run: int  # channels that are summed at one tap before the next tap is taken
    needs_checks: bool  # whether a tap may fall outside the view
    stretches: Stretches | None = None  # of a convolution of bytes
    zero: Expr | None = None  # the zero point, which a tap outside the input reads


def conv_input(k: KernelBuilder, io: Operands, conv: Correlation, copies: bool, lanes: int = 1) -> ConvInput:
    """Return the input as tiles read it. If it needs padding and `copies` is set, emit the stage that pads a copy.

    Bytes are read in words that fill that many `lanes`.
    """
    x = io.inputs[0]
    margins = [(0, 0), (0, 0), *(axis.margins for axis in conv.axes)]
    zero = io.zero_point
    if zero is not None:
        stretches = Stretches.of(conv, io.variant.inputs[0], io.dot, copies, lanes)
        if stretches.is_copied:
            dtype = copied_dtype(io.dot)
            at_once = io.target.lanes_of(dtype)
            x = padded_copy(k, x, margins, at_once, cast(zero, dtype), channels_last=True, slack=stretches.word - 1)
        return ConvInput(x, conv.channels, conv.is_padded and not stretches.is_copied, stretches, zero)
    if conv.is_padded and not copies:
        return ConvInput(x, conv.channels, needs_checks=True)
    if conv.is_padded:
        x = padded_copy(k, x, margins, io.target.lanes_of(x.start.dtype))
    return ConvInput(x, input_block(io.variant) or _channel_run(conv, x), needs_checks=False)


def _channel_run(conv: Correlation, x: View) -> int:
    """Return all the channels, or 1 if neighbouring taps lie closer in memory than neighbouring channels."""
    taps_are_closer = not x.block and 0 < abs(nominal(x.strides[-1])) < abs(nominal(x.strides[CHANNEL]))
    phases_are_alike = len(set(conv.axes[-1].tap_counts)) == 1
    return 1 if taps_are_closer and phases_are_alike else conv.channels


class _SumLoop(NamedTuple):
    """One of the nested loops over a patch."""

    extent: Expr
    stride: Dim  # in the input


class _Summing(Protocol):
    def accumulate(self, rows: Sequence[Pointer], steps: Index, stride: Dim, first: Index, unroll: int) -> None: ...


class Patches:
    """The left side of the product for one group and phase: for any pixel, the inputs under its window."""

    def __init__(
        self, k: KernelBuilder, conv: Correlation, source: ConvInput, group: Index, phase: Sequence[Index]
    ) -> None:
        self.k = k
        self.conv = conv
        self.source = source
        self.x = source.view
        self.group = group
        self.origins = [k.lookup(axis.origins, at, "origin") for axis, at in zip(conv.axes, phase)]
        self.tap_loops = [
            _SumLoop(k.lookup(axis.tap_counts, at, "taps"), axis.dilation * stride)
            for axis, at, stride in zip(conv.axes, phase, self.x.strides[2:])
        ]
        self.outside = self._outside_pixel() if source.needs_checks and source.stretches else None

    def _outside_pixel(self) -> Pointer:
        """Fill scratch with the zero point, as the pixel that every tap outside the input reads."""
        dtype = self.x.start.dtype
        zero = constant(0, dtype) if self.source.zero is None else self.source.zero
        line = line_elements(dtype)
        size = round_up(self.conv.channels, line)
        pixel = self.k.scratch("outside", size, "private", dtype)
        for span in self.k.tiles(size, line):
            self.k.store(pixel + span.start, with_lanes(zero, span.size))
        return pixel

    def accumulate(self, sums: Sums, pixels: Sequence[Pixel], unroll: int) -> None:
        """Add each pixel's patch times the weight panel to that pixel's row of `sums`."""
        if self.source.stretches:
            self.accumulate_words(sums, pixels, unroll)
        elif self.source.needs_checks:
            self._accumulate_checked(sums, pixels, unroll)
        else:
            self._accumulate_unchecked(sums, pixels, unroll)

    def accumulate_words(self, sums: _Summing, pixels: Sequence[Pixel], unroll: int, skips: Expr = FALSE) -> None:
        """Like `accumulate`, for narrow numbers: for each stretch of the patch, for each of its words.

        Where `skips` holds, the padding adds nothing, and the rows of the window that meet only padding are left out.
        The pixels must then lie in at most two rows.
        """
        k = self.k
        stretches = self.source.stretches
        assert stretches
        loops = self.tap_loops[:-1] if stretches.is_row else self.tap_loops
        starts = [k.pin(self._start(pixel)) for pixel in pixels]
        corners = [[k.let(at) for at in self._corner(pixel)] for pixel in pixels] if self.outside else []
        pixel_distance = self.conv.axes[-1].stride * nominal(self.x.strides[-1])
        if lcm(pixel_distance, stretches.word) < min(stretches.steps_in_order, 2 * unroll * stretches.word):
            starts = _unrelated(k, starts)

        extents = [loop.extent for loop in loops]
        for taps in self._taps(extents, (pixels[0], pixels[-1]), skips):
            offset = sum(tap * loop.stride for tap, loop in zip(taps, loops))
            rows = [start + offset for start in starts]
            if self.outside:
                inside = [self._is_inside(corner, taps) for corner in corners]
                rows = [k.pin(row.only_if(condition, self.outside)) for row, condition in zip(rows, inside)]
            first = ravel(taps, extents) * stretches.steps
            in_order = stretches.steps_in_order
            sums.accumulate(rows, in_order, 1, first, unroll)
            if in_order < stretches.length:
                last_words = [row + (stretches.length - stretches.word) for row in rows]
                sums.accumulate(last_words, stretches.word, 1, first + in_order, unroll)

    def _taps(self, extents: Sequence[Expr], ends: tuple[Pixel, Pixel], skips: Expr) -> Iterator[tuple[Expr, ...]]:
        """Loop over the taps. Where `skips` holds, those of the first axis must meet the input at one of the `ends`."""
        k = self.k
        if skips == FALSE:
            yield from k.grid(extents, "tap")
            return
        axis = self.conv.axes[0]
        tops = [self._corner(pixel)[0] for pixel in ends]
        above = maximum(-maximum(*tops), 0)
        not_below = maximum(axis.inputs - minimum(*tops), 0)
        first = k.let(where(skips, ceil_div(above, axis.dilation), 0), "first")
        end = k.let(where(skips, minimum(ceil_div(not_below, axis.dilation), extents[0]), extents[0]))
        for tap in k.loop(end, first, "tap"):
            for others in k.grid(extents[1:], "tap"):
                yield (tap, *others)

    def _accumulate_unchecked(self, sums: Sums, pixels: Sequence[Pixel], unroll: int) -> None:
        """For each run of channels, for each tap, for each channel of the run."""
        k = self.k
        run = self.source.run
        runs = self.conv.channels // run
        loops = list(self.tap_loops)
        if runs > 1:
            loops.insert(0, _SumLoop(constant(runs), self.x.strides[CHANNEL]))
        if run > 1 or runs == 1:
            loops.append(_SumLoop(constant(run), self.x.stride(CHANNEL)))
        outer_loops, steps, stride = _join_inner_loops(loops)

        starts = [self._start(pixel) for pixel in pixels]
        pixel_distance = abs(self.conv.axes[-1].stride * nominal(self.x.strides[-1]))
        if pixel_distance < min(steps, 2 * unroll) * abs(nominal(stride)):
            starts = _unrelated(k, starts)

        extents = [loop.extent for loop in outer_loops]
        for index in k.grid(extents, "tap"):
            offset = sum(at * loop.stride for at, loop in zip(index, outer_loops))
            rows = [start + offset for start in starts]
            sums.accumulate(rows, steps, stride, ravel(index, extents) * steps, self._unrolled(steps, unroll))

    def _accumulate_checked(self, sums: Sums, pixels: Sequence[Pixel], unroll: int) -> None:
        """For each tap, for each contiguous piece of the channels. A tap outside the input reads zeros."""
        k = self.k
        channels = self.conv.channels
        piece_stride = self.x.strides[CHANNEL]
        piece = channels if piece_stride == 1 else 1
        if self.x.block:
            piece = min(self.x.block, channels)
        starts = [k.pin(self._start(pixel)) for pixel in pixels]
        corners = [[k.let(at) for at in self._corner(pixel)] for pixel in pixels]

        extents: list[Index] = [*(loop.extent for loop in self.tap_loops), channels // piece]
        for index in k.grid(extents, "tap"):
            *taps, piece_number = index
            offset = sum(tap * loop.stride for tap, loop in zip(taps, self.tap_loops)) + piece_number * piece_stride
            rows = [
                k.pin((start + offset).only_if(self._is_inside(corner, taps), k.zeros(piece, start.dtype)))
                for start, corner in zip(starts, corners)
            ]
            sums.accumulate(rows, piece, 1, ravel(index, extents) * piece, self._unrolled(piece, unroll))

    def _corner(self, pixel: Pixel) -> list[Expr]:
        """Return the position in the input of a pixel's first tap."""
        return [at * axis.stride + origin for at, axis, origin in zip(pixel[1:], self.conv.axes, self.origins)]

    def _start(self, pixel: Pixel) -> Pointer:
        return self.x.at(pixel[0], self.group * self.conv.channels, *self._corner(pixel))

    def _is_inside(self, corner: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        reads = zip(corner, taps, self.conv.axes)
        return all_of(within(at + tap * axis.dilation, axis.inputs) for at, tap, axis in reads if any(axis.margins))

    def _unrolled(self, steps: int, unroll: int) -> int:
        """One block's channels are too few to pay for a loop."""
        return steps if steps == self.x.block else unroll


def _unrelated(k: KernelBuilder, starts: Sequence[Pointer]) -> list[Pointer]:
    """If LLVM saw that neighbours share inputs, it would keep those in registers and spill the sums."""
    return [Pointer(k.let(start.address, "pixel"), start.dtype) for start in starts]


def _join_inner_loops(loops: Sequence[_SumLoop]) -> tuple[list[_SumLoop], int, Dim]:
    """Make one long loop of the innermost ones. Return the loops that remain, and the long one's steps and stride.

    In a channels-last input, the 3 taps of a row and their 64 channels are 192 steps with a stride of 1.
    """
    outer = list(loops)
    steps = 1
    stride = 0
    while outer:
        count = static(outer[-1].extent)
        if count is None:
            break
        if steps == 1:
            stride = outer[-1].stride
        elif count > 1 and outer[-1].stride != steps * stride:
            break
        steps *= count
        outer.pop()
    return outer, steps, stride


def pack_filters(
    weights: Array, conv: Correlation, panels: Panels, run: int, stretches: Stretches | None = None
) -> Array:
    return panels.pack(filter_matrices(weights, conv, panels, run, stretches))


def filter_matrices(weights: Array, conv: Correlation, panels: Panels, run: int, stretches: Stretches | None) -> Array:
    """Return the weights as [matrix, step, column]. Steps are ordered by run of channels, tap, and channel of the run.

    If the panels have more columns than there are filters, their last vector is moved back, and repeats some.
    """
    phases = conv.phase_weights(weights)
    matrices = np.zeros((conv.groups, len(phases), panels.depth, conv.filters), weights.dtype)
    for number, phase in enumerate(phases):
        in_runs = phase.reshape(*phase.shape[:-2], conv.channels // run, run, conv.filters)
        ordered = np.moveaxis(in_runs, -3, 1)  # (group, run, *taps, channel, filter)
        rows = ordered.reshape(conv.groups, prod(ordered.shape[1:-1]), conv.filters)
        if stretches:
            rows = stretches.spread(rows)
        matrices[:, number, : rows.shape[1]] = rows
    if panels.columns > conv.filters:
        before_last = matrices[..., : panels.columns - panels.lanes]
        matrices = np.concatenate([before_last, matrices[..., -panels.lanes :]], axis=-1)
    return matrices.reshape(-1, panels.depth, panels.columns)
