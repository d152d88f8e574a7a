"""The left side of a product as a matrix unit reads it: rows that lie at one stride.

A convolution's patches do not lie so, and each work item gathers those of its block into scratch. It need not gather
every tap, since one pixel's second tap is the next pixel's first. Along an axis that is *shifted*, the rows hold only
the first tap, and the others are read from later rows. For 3x3 taps:

    shifted    a row holds    pixel p reads the rows
    none       9 taps         p
    last       3 taps         p + x, for x below 3
    outer      3 taps         p + y * width
    all        1 tap          p + y * (width + 2) + x

With a stride of 2, a row holds two taps along such an axis, and so on.

The rows then form a *grid* that is longer than the output along the shifted axes. The products of its extra positions
are computed and dropped.

A matrix product is a convolution with one tap. Its rows, like those of a pointwise convolution, may be read in place.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Literal, TypeAlias

import numpy as np

from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.expr import (
    Expr,
    Index,
    all_of,
    clamp,
    constant,
    linear,
    maximum,
    minimum,
    ravel,
    static,
    unravel,
    where,
    with_lanes,
    within,
)
from strop.ir.loops import Array, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, greatest, is_open
from strop.targets.dots import Dot
from strop.templates.correlation import Correlation
from strop.templates.operands import CHANNEL
from strop.templates.register_tile import line_elements
from strop.templates.vectors import next_power_of_two

Shifted: TypeAlias = Literal["none", "last", "outer", "all"]

_UNROLLED_LINES = 8  # of one copy
_LEAST_LANES = 16  # of a masked copy


@dataclass(frozen=True)
class RowGrid:
    """Where the patches of a convolution lie among the rows. A *step* is the depth that one instruction multiplies."""

    conv: Correlation
    shifted: Shifted  # but for axes with both a stride and a dilation
    dot: Dot

    @cached_property
    def gathered_taps(self) -> tuple[int, ...]:
        """For each axis, the taps that one row holds."""
        counts = []
        for number, (axis, taps) in enumerate(zip(self.conv.axes, self.conv.window), 1):
            is_named = self.shifted in ("all", "last" if number == len(self.conv.axes) else "outer")
            is_shifted = is_named and 1 in (axis.stride, axis.dilation)
            counts.append(min(axis.stride, taps) if is_shifted else taps)
        return tuple(counts)

    @cached_property
    def shifted_taps(self) -> tuple[int, ...]:
        """For each axis, the rows over which a pixel's taps are spread."""
        return tuple(map(ceil_div, self.conv.window, self.gathered_taps))

    @cached_property
    def shape(self) -> tuple[Dim, ...]:
        axes = zip(self.conv.axes, self.shifted_taps)
        *outer, width = (axis.positions + (taps - 1) * axis.dilation for axis, taps in axes)
        if self.conv.pixel_shape[-1] % 2 == 0:  # so that pixels can be finished in pairs
            width = round_up(width, 2)
        return (self.conv.images, *outer, width)

    def has_runs_of(self, count: int) -> bool:
        """Whether each `count` pixels in turn lie side by side, in one line of the output and in one tile."""
        return self.conv.pixel_shape[-1] % count == 0 and self.shape[-1] % count == 0

    @cached_property
    def shifts(self) -> list[Dim]:
        """For each axis, the rows from one shifted tap to the next."""
        return [axis.dilation * prod(self.shape[number + 2 :]) for number, axis in enumerate(self.conv.axes)]

    @cached_property
    def halo(self) -> Dim:
        """The rows from a pixel's first tap to its last."""
        return sum((taps - 1) * shift for taps, shift in zip(self.shifted_taps, self.shifts))

    @cached_property
    def positions(self) -> Dim:
        """The rows that are multiplied: all up to that of the last pixel."""
        return greatest(prod(self.shape) - self.halo - self.extra_columns, 0)

    @cached_property
    def extra_columns(self) -> Dim:
        """Those of the grid that no pixel reads."""
        axis = self.conv.axes[-1]
        return self.shape[-1] - axis.positions - (self.shifted_taps[-1] - 1) * axis.dilation

    @cached_property
    def row_depth(self) -> Dim:
        return prod(self.gathered_taps) * self.conv.channels

    @cached_property
    def step(self) -> int:
        longest = self.dot.rows * self.dot.products
        return longest if is_open(self.row_depth) else min(longest, round_up(self.row_depth, self.dot.products))

    @cached_property
    def steps_a_row(self) -> Dim:
        return greatest(ceil_div(self.row_depth, self.step), 1)

    @cached_property
    def steps(self) -> Dim:
        return self.steps_a_row if is_open(self.steps_a_row) else len(self._step_places[0])

    @cached_property
    def _step_places(self) -> tuple[list[int], ...]:
        """For each step, its number within its row, and then that row's shifted tap along each axis.

        Steps that share cache lines are neighbours. Those that lie wholly outside the window are left out.
        """
        window = np.ones((1, *self.conv.window, self.conv.channels, 1), bool)
        is_used = self._in_steps(window).any(axis=(0, 2, 3)).reshape(self.steps_a_row, *self.shifted_taps)
        return tuple(places.tolist() for places in is_used.nonzero())

    @cached_property
    def row_stride(self) -> Dim:
        """In scratch. An odd number of cache lines spreads a tile's rows over the cache's sets."""
        if self.steps_a_row == 1:
            return max(next_power_of_two(self.step), _LEAST_LANES)
        return (self.steps_a_row // 2 * 2 + 1) * self.step

    def step_offset(self, k: KernelBuilder, number: Expr) -> Expr:
        """Return where a step starts, from the start of a pixel's row."""
        if prod(self.shifted_taps) == 1:
            return number * self.step
        in_row, *taps = (k.lookup(places, number, "place") for places in self._step_places)
        return linear(zip(taps, self.shifts)) * self.row_stride + in_row * self.step

    def in_step_order(self, weights: Array) -> Array:
        """Turn weights of [group, *taps, channel, filter] into [group, depth, filter], with zeros to fill the steps."""
        used = np.ravel_multi_index(self._step_places, (self.steps_a_row, *self.shifted_taps))
        return self._in_steps(weights)[:, used].reshape(len(weights), -1, weights.shape[-1])

    def _in_steps(self, weights: Array) -> Array:
        """Return the weights as [group, step, depth within it, filter], with the steps outside the window too."""
        groups, *taps, channels, filters = weights.shape
        missing_taps = [(0, a * b - count) for a, b, count in zip(self.shifted_taps, self.gathered_taps, taps)]
        whole = np.pad(weights, [(0, 0), *missing_taps, (0, 0), (0, 0)])
        split_taps = (size for pair in zip(self.shifted_taps, self.gathered_taps) for size in pair)
        split = whole.reshape(groups, *split_taps, channels, filters)
        shifted_first = np.moveaxis(split, range(1, 2 * len(taps), 2), range(1, len(taps) + 1))
        rows = shifted_first.reshape(groups, prod(self.shifted_taps), self.row_depth, filters)
        rows = np.pad(rows, [(0, 0), (0, 0), (0, self.steps_a_row * self.step - self.row_depth), (0, 0)])
        steps = rows.reshape(groups, -1, self.steps_a_row, self.step, filters).swapaxes(1, 2)
        return steps.reshape(groups, -1, self.step, filters)

    def pixels_before(self, position: Expr) -> Expr:
        """Return how many pixels lie before a position, which may be the one after the last."""
        if self.halo == 0:
            return position
        count = constant(0)
        for size, pixels, inner_pixels, inner_size in self._from_last_axis():
            at = position // inner_size % size
            count = where(at < pixels, at * inner_pixels + count, pixels * inner_pixels)
        return position // prod(self.shape[1:]) * prod(self.conv.pixel_shape[1:]) + count

    def _from_last_axis(self) -> Iterator[tuple[Dim, Dim, Dim, Dim]]:
        pixel_shape = self.conv.pixel_shape
        for axis in range(len(self.shape) - 1, 0, -1):
            yield self.shape[axis], pixel_shape[axis], prod(pixel_shape[axis + 1 :]), prod(self.shape[axis + 1 :])

    def stride_in_place(self, strides: Sequence[Dim]) -> int | None:
        """Return the distance between the rows of an input with these strides, if they can be read where they are."""
        conv = self.conv
        if not conv.is_pointwise or is_open(conv.channels):
            return None
        pixel_axes = zip(conv.pixel_shape, (strides[0], *strides[2:]))
        long_axes = [(size, stride) for size, stride in pixel_axes if size != 1]
        stride = long_axes[-1][1] if long_axes else conv.channels
        if is_open(stride) or stride < conv.channels:
            return None
        expected = stride
        for size, own_stride in reversed(long_axes):
            if own_stride != expected:
                return None
            expected *= size
        return stride


class PatchRows:
    """The rows of one kernel's work items. Call `gather` for a block, and then `tile` for each of its tiles."""

    def __init__(self, k: KernelBuilder, grid: RowGrid, fill: Expr, block: int, stride_in_place: int | None) -> None:
        """`fill` stands for inputs outside the image, and `block` is the most positions of a work item."""
        self.k = k
        self.grid = grid
        self.fill = fill
        self.stride_in_place = stride_in_place
        self._first_gathered: Dim = 0  # the positions before it are read in place
        tile = 2 * grid.dot.rows
        if stride_in_place:
            # A tile reads whole steps of all its rows. Near the input's end, that would go past it.
            unsafe_rows = ceil_div(grid.steps_a_row * grid.step - grid.row_depth, stride_in_place)
            is_all_safe = not unsafe_rows and grid.positions % grid.dot.rows == 0
            safe_rows = greatest(grid.positions - unsafe_rows, 0)
            self._first_gathered = round_up(safe_rows, tile) if is_all_safe else safe_rows // tile * tile
            block = min(block, tile + unsafe_rows)
        size = (round_up(block, tile) + grid.halo) * grid.row_stride
        self._scratch = k.scratch("patches", size, "private", fill.dtype)

    def gather(self, x: View, origins: Sequence[Expr], first: Expr, end: Expr) -> None:
        """Make the positions from `first` up to `end` ready. In `x`, the first pixel's first tap is at `origins`."""
        k = self.k
        self._x = x
        self._first = k.let(maximum(first, self._first_gathered), "first")
        end = k.let(end + self.grid.halo, "end")
        *line_shape, width = self.grid.shape
        with k.when(self._first < end):
            for line in k.loop((end - 1) // width + 1, self._first // width, "line"):
                start = k.let(maximum(self._first - line * width, 0), "start")
                stop = k.let(minimum(end - line * width, width), "stop")
                rows = k.pin(self._scratch + (line * width - self._first) * self.grid.row_stride, "rows")
                self._gather_line([k.let(at) for at in unravel(line, line_shape)], origins, start, stop, rows)

    def tile(self, position: Expr) -> tuple[Pointer, Expr]:
        """Return where a tile's first row is, and the stride of its rows."""
        k = self.k
        gathered = self._scratch + (position - self._first) * self.grid.row_stride
        if not self.stride_in_place:
            return k.pin(gathered, "rows"), constant(self.grid.row_stride)
        is_in_place = position < self._first_gathered
        start = (self._x.start + position * self.stride_in_place).only_if(is_in_place, gathered)
        return k.pin(start, "rows"), k.let(where(is_in_place, self.stride_in_place, self.grid.row_stride), "stride")

    def _gather_line(
        self, line: Sequence[Expr], origins: Sequence[Expr], start: Expr, stop: Expr, rows: Pointer
    ) -> None:
        """Gather some positions along the last axis. A *run* is neighbouring taps that one copy takes."""
        k = self.k
        grid = self.grid
        x = self._x
        channels = grid.conv.channels
        *outer_axes, axis = grid.conv.axes
        image, *outer_positions = line
        are_contiguous = axis.dilation == 1 and x.strides[-1] == channels
        run = grid.gathered_taps[-1] if are_contiguous else 1
        run_shape = (*grid.gathered_taps[:-1], grid.gathered_taps[-1] // run)

        for taps in k.grid(run_shape, "tap"):
            reads = zip(outer_axes, outer_positions, origins, taps)
            outer = [at * own.stride + origin + tap * own.dilation for own, at, origin, tap in reads]
            first_column = origins[-1] + taps[-1] * axis.dilation  # that position 0 reads
            source = k.pin(x.at(image, 0, *outer, first_column), "source")
            destination = k.pin(rows + ravel(taps, run_shape) * run * channels, "run")
            low, high = start, stop  # between them, the whole run lies inside the input
            if self._may_leave_input:
                has_line = k.let(all_of(within(at, size) for at, size in zip(outer, x.shape[2:])))
                low = k.let(clamp((axis.stride - 1 - first_column) // axis.stride, start, stop), "low")
                after_last = (x.shape[-1] - run - first_column) // axis.stride + 1
                high = k.let(where(has_line, clamp(after_last, low, stop), low), "high")
                for number in k.loop(stop - start - (high - low), name="edge"):
                    at = k.let(start + number + where(start + number < low, 0, high - low), "position")
                    for tap in k.loop(run, name="tap"):
                        column = at * axis.stride + tap
                        is_inside = has_line & within(first_column + column, x.shape[-1])
                        pixel = source + column * x.strides[-1]
                        self._copy_or_fill(is_inside, pixel, destination + at * grid.row_stride + tap * channels)
            for at in k.loop(high, low, "position"):
                pixel = source + at * axis.stride * x.strides[-1]
                self._copy(pixel, destination + at * grid.row_stride, run * channels)

    @property
    def _may_leave_input(self) -> bool:
        """Besides padding, rows may hold taps that have no weights: after the window, or after those of a phase."""
        grid = self.grid
        axes = zip(grid.conv.axes, grid.shifted_taps, grid.gathered_taps)
        return (
            grid.conv.is_padded or grid.extra_columns != 0 or any(min(axis.tap_counts) < a * b for axis, a, b in axes)
        )

    def _copy_or_fill(self, is_inside: Expr, source: Pointer, destination: Pointer) -> None:
        k = self.k
        channels = self._x.shape[CHANNEL]
        is_inside = k.let(is_inside)
        destination = k.pin(destination)
        with k.when(is_inside):
            self._copy(source, destination, channels)
        with k.when(~is_inside):
            for span in self._vectors(channels):
                self._store(destination, span, with_lanes(self.fill, span.size))

    def _copy(self, source: Pointer, destination: Pointer, count: Dim) -> None:
        for span in self._vectors(count):
            self._store(destination, span, (source + span.start).load(span.size, 1, span.active))

    def _store(self, destination: Pointer, span: MaskedSpan, vector: Expr) -> None:
        """A row is written from left to right. So a store needs no mask if what it adds stays inside the row."""
        spare = self.grid.row_stride - self.grid.row_depth
        active = None if span.active is None else static(span.active)
        fits = active is not None and span.size - active <= spare
        self.k.store(destination + span.start, vector, 1, None if fits else span.active)

    def _vectors(self, count: Index) -> Iterator[MaskedSpan]:
        """Cover `count` elements with vectors. The last is masked."""
        line = line_elements(self.fill.dtype)
        known = static(count)
        if known is None:
            yield from self.k.masked_tiles(count, line, line)
            return
        lines, rest = divmod(known, line)
        for number in range(lines) if lines <= _UNROLLED_LINES else self.k.loop(lines, name="line"):
            yield MaskedSpan(constant(number * line), line)
        if rest:
            lanes = max(next_power_of_two(rest), _LEAST_LANES)
            yield MaskedSpan(constant(lines * line), lanes, constant(rest))
