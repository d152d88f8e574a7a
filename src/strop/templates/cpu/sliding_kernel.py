"""The loops of a sliding window whose lanes each hold one element: float convolutions, and pooling."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import (
    Expr,
    apply,
    constant,
    fma,
    maximum,
    minimum,
    ravel,
    shuffle,
    unravel,
    where,
    with_lanes,
    within,
)
from strop.ir.loops import Array, Pointer, Register, View, ceil_div, round_up
from strop.ir.sizes import surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Reducer, Shape, combine, identity
from strop.ops import Conv, Pool
from strop.ops.pool import taps_between
from strop.targets import Target
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import line_elements

# For each input along a row, counted from the first that a run's windows span: the outputs that use it, and the tap.
Uses: TypeAlias = dict[int, list[tuple[int, int]]]

WIDEST_UNROLLED = 13  # taps; a wider window is a loop, and gives one output at a time
SHORTEST_RUN = 4
LONGEST_PREFETCHED_STRIDE = 3  # each pixel that a run moves over takes one more instruction


def windowed_op(task: Task) -> Conv | Pool:
    assert isinstance(task.op, Conv | Pool)
    return task.op


def window_shape(task: Task) -> Shape:
    return task.op.kernel if isinstance(task.op, Pool) else task.inputs[1].shape[2:]


def group_size_of(task: Task) -> int:
    """Return the input channels that one output channel reads."""
    return task.inputs[1].shape[1] if isinstance(task.op, Conv) else 1


def vector_lanes(variant: Variant, target: Target) -> int:
    """Return the channels in one vector. If bytes do not fill a register, a half or a quarter of one holds them."""
    channels = variant.output.shape[CHANNEL]
    lanes = target.lanes_of(variant.inputs[0].dtype)
    while lanes > max(channels, target.lanes):
        lanes //= 2
    return min(lanes, channels)


class _VectorRange(NamedTuple):
    """The vectors of channels from `base + start` to `base + stop`."""

    base: Expr
    start: Expr
    stop: Expr


class OutputRun(NamedTuple):
    columns: Span
    uses: Uses  # of the inputs that may be inside the image
    checks: Mapping[int, Expr] = {}  # for those of them that may also be outside: whether they are inside


class SlidingKernel:
    """Emits the loops inside one work item."""

    def __init__(self, k: KernelBuilder, io: Operands, reducer: Reducer, weights: Pointer | None) -> None:
        self.k = k
        self.io = io
        self.reducer = reducer
        self.weights = weights
        self.x = io.inputs[0]
        self.op = windowed_op(io.variant.task)
        self.window = window_shape(io.variant.task)
        self.group_size = group_size_of(io.variant.task)
        self.is_unrolled = self.window[-1] <= WIDEST_UNROLLED
        self.channels = io.output.shape[CHANNEL]
        self.lanes = vector_lanes(io.variant, io.target)
        self.vectors = ceil_div(self.channels, self.lanes)
        self.block_vectors = self.x.block // self.lanes  # in one block of a channel-blocked input, or 0
        self.columns = io.output.shape[-1]
        self.left_pad = self.op.pads[len(self.window) - 1]
        self.width = self.op.kept_extents(self.x.shape[2:])[-1]
        self.nothing = with_lanes(identity(reducer, self.x.start.dtype), self.lanes)

    def vectors_for(self, channels: int) -> int:
        """Return the vectors of a work item that takes about that many channels. It takes whole blocks."""
        return round_up(ceil_div(channels, self.lanes), self.block_vectors or 1)

    def channel_passes(self, item: Expr, item_vectors: int) -> Iterator[_VectorRange]:
        """Loop over the parts of a work item's channels that go through the rows together: all, or each block."""
        zero = constant(0)
        if not self.block_vectors:
            yield _VectorRange(zero, item * item_vectors, minimum((item + 1) * item_vectors, self.vectors))
            return
        item_blocks = item_vectors // self.block_vectors
        end = minimum((item + 1) * item_blocks, self.vectors // self.block_vectors)
        for block in self.k.loop(end, item * item_blocks):
            yield _VectorRange(block * self.block_vectors, zero, constant(self.block_vectors))

    def rows(self, band: Expr, size: int) -> Iterator[tuple[Expr, ...]]:
        """Loop over the rows of a band of `size`. Yield each one's index along the spatial axes before the last."""
        shape = self.io.output.shape[2:-1]
        for number in self.k.loop(minimum((band + 1) * size, prod(shape)), band * size, "row"):
            yield tuple(map(self.k.let, unravel(number, shape)))

    def runs(self, length: int) -> Iterator[OutputRun]:
        """Loop over the runs of a row."""
        if not self.is_unrolled:
            for column in self.k.loop(self.columns, name="column"):
                yield OutputRun(Span(column, 1), {0: [(0, 0)]})
        elif has_open_sizes((self.columns, self.left_pad, self.width)):
            yield from map(self._with_checks, self._overlapping_runs(length))
        else:
            yield from self._runs_by_borders(length)

    def _overlapping_runs(self, length: int) -> Iterator[Span]:
        """Cover a row with long runs, and the rest with short ones. The last of each is moved back to fit.

        With runs of 12, a row of 29 has those at 0 and 12, and short ones at 24 and 25. A row of 34 has long ones at 0,
        12 and 22. Only a row that no run fits is done in single outputs.
        """
        k = self.k
        columns = constant(self.columns)
        sizes = sorted({length, min(length, SHORTEST_RUN), 1}, reverse=True)
        done = constant(0)
        for size in sizes:
            has_shorter_runs = size > SHORTEST_RUN
            most_repeated = size // 3 if has_shorter_runs else size - 1
            count = k.let(where(columns >= size, maximum(columns - done + most_repeated, 0) // size, 0), "runs")
            for number in k.loop(count, name="run"):
                yield Span(k.let(minimum(done + number * size, columns - size), "column"), size)
            done += count * size

    def _with_checks(self, columns: Span) -> OutputRun:
        """Check the inputs that lie outside the image if this is the first run of its row, or the last."""
        stride = self.op.strides[-1]
        last_start = self.columns - columns.size
        uses = self._uses(columns.size)
        checks = {}
        for offset in uses:
            at = offset - self.left_pad
            if not surely(at >= 0) or not surely(last_start * stride + at < self.width):
                checks[offset] = within(columns.start * stride + at, self.width)
        return OutputRun(columns, uses, checks)

    def _runs_by_borders(self, length: int) -> Iterator[OutputRun]:
        """Neighbours that lose the same inputs to the borders share their code."""
        uses_of = cache(self._uses)

        def size_and_inputs(start: int) -> tuple[int, list[int]]:
            """Only inputs that some tap reads count, or a wide dilation would make every run differ."""
            size = min(length, self.columns - start)
            origin = start * self.op.strides[-1] - self.left_pad
            used = list(uses_of(size))
            return size, used[bisect_left(used, -origin) : bisect_left(used, self.width - origin)]

        for (size, inside), alike in groupby(range(0, self.columns, length), size_and_inputs):
            starts = list(alike)
            uses = {offset: uses_of(size)[offset] for offset in inside}
            for number in self.k.loop(len(starts), name="run"):
                yield OutputRun(Span(number * length + starts[0], size), uses)

    def _uses(self, outputs: int) -> Uses:
        """For 2 outputs of 3 taps: `{0: [(0, 0)], 1: [(0, 1), (1, 0)], 2: [(0, 2), (1, 1)], 3: [(1, 2)]}`."""
        uses: Uses = {}
        for output in range(outputs):
            for tap in range(self.window[-1]):
                offset = output * self.op.strides[-1] + tap * self.op.dilations[-1]
                uses.setdefault(offset, []).append((output, tap))
        return dict(sorted(uses.items()))

    def prefetch_below(self, image: Expr, vector: Expr, row: Sequence[Expr], columns: Span) -> None:
        """Fetch the inputs that the run below this one needs besides, for one vector of channels.

        A run reads one cache line from each of many pixels, which the processor's own prefetcher cannot follow.
        """
        op = self.op
        reach = op.reach(self.window)
        *outer, last_row = (
            at * stride - pad + span - 1 for at, stride, pad, span in zip(row, op.strides, op.pads, reach)
        )
        *_, row_step, column_step = (min(stride, LONGEST_PREFETCHED_STRIDE) for stride in op.strides)
        sharing = max(line_elements(self.x.start.dtype) // self.lanes, 1)  # vectors in a line; they take turns
        first_column = columns.start * column_step + vector % sharing
        for step in range(max(row_step - reach[-2], 0), row_step):
            start = self.k.pin(self.x.at(image, vector * self.lanes, *outer, last_row + step + 1, first_column))
            for column in range(0, columns.size * column_step, sharing):
                self.k.prefetch(start + column * self.x.strides[-1])

    def prefetch_weights(self, vector: Expr, row: Expr, band: int) -> None:
        """Fetch the weights of one vector of channels. Each row of a band takes its share."""
        assert self.weights is not None
        size = prod(self.window) * self.group_size * self.lanes
        share = ceil_div(size, band)
        start = self.k.pin(self.weights + vector * size + row % band * share)
        for distance in range(0, share, line_elements(start.dtype)):
            self.k.prefetch(start + distance)

    def compute(self, image: Expr, vector: Expr, row: Sequence[Expr], run: OutputRun) -> None:
        """Compute, finish and store one run of outputs, for one vector of channels."""
        k = self.k
        x = self.x
        op = self.op
        # The last vector overlaps its neighbour, so that all have one size.
        channel = minimum(vector * self.lanes, self.channels - self.lanes)
        totals = [k.register(self.nothing) for _ in range(run.columns.size)]
        corner = [at * stride - pad for at, stride, pad in zip((*row, run.columns.start), op.strides, op.pads)]
        window = View(k.pin(x.at(image, channel, *corner)), x.shape[2:], x.strides[2:])
        weights = None
        if self.weights is not None:
            weights = k.pin(self.weights + vector * (prod(self.window) * self.group_size * self.lanes))

        for taps in self._window_rows(corner):
            inputs = k.pin(window.at(*(tap * dilation for tap, dilation in zip(taps, op.dilations))))
            if weights is None:
                self._pool_row(totals, inputs, run)
            else:
                row_weights = weights + ravel(taps, self.window) * self.group_size * self.lanes
                self._convolve_row(totals, inputs, run, row_weights, channel)

        results = []
        for column, total in zip(run.columns.indices(), totals):
            value = op.finish(total, (*row, column), x.shape[2:]) if isinstance(op, Pool) else total
            results.append((value, (image, channel, *row, column)))
        self.io.finish(results, CHANNEL)

    def _window_rows(self, corner: Sequence[Expr]) -> Iterator[tuple[Expr, ...]]:
        """Loop over the first tap of each row of the window that is inside the input; in a wide one, over each tap."""
        looped = corner[:-1] if self.is_unrolled else corner
        axes = zip(looped, self.op.kept_extents(self.x.shape[2:]), self.window, self.op.dilations)
        ranges = [taps_between(at, 0, extent, taps, dilation) for at, extent, taps, dilation in axes]
        for taps in _nested_loops(self.k, ranges):
            yield (*taps, constant(0)) if self.is_unrolled else taps

    def _pool_row(self, totals: Sequence[Register], inputs: Pointer, run: OutputRun) -> None:
        for offset, users in run.uses.items():
            load = (inputs + offset * self.x.strides[-1]).load(self.lanes, self.x.stride(CHANNEL))
            value = self._if_inside(load, run.checks.get(offset))
            for output, _ in users:
                self.k.assign(totals[output], combine(self.reducer, totals[output], value))

    def _convolve_row(
        self, totals: Sequence[Register], inputs: Pointer, run: OutputRun, weights: Pointer, channel: Expr
    ) -> None:
        """In turn `swap`, output channel `c` reads input channel `c ^ swap`. So it meets each channel of its group."""
        k = self.k
        for swap in range(self.group_size):
            factors: dict[int, Expr] = {}  # by tap; each is loaded just before its first use
            for offset, users in run.uses.items():
                load = self._load_swapped(inputs + offset * self.x.strides[-1], channel, swap)
                value = self._if_inside(load, run.checks.get(offset))
                for output, tap in users:
                    if tap not in factors:
                        factors[tap] = k.let((weights + (tap * self.group_size + swap) * self.lanes).load(self.lanes))
                    k.assign(totals[output], fma(value, factors[tap], totals[output]))

    def _if_inside(self, load: Expr, is_inside: Expr | None) -> Expr:
        """Carry out a load. If it has a check and that fails, give the value that changes no total."""
        if is_inside is None:
            return self.k.let(load)
        value = self.k.register(self.nothing, "input")
        with self.k.when(is_inside):
            self.k.assign(value, load)
        return value

    def _load_swapped(self, start: Pointer, channel: Expr, swap: int) -> Expr:
        """Load channel `c ^ swap` for each channel `c` of the vector that begins at `channel`."""
        stride = self.x.stride(CHANNEL)
        inside_vector = swap % min(self.group_size, self.lanes)
        between_vectors = swap - inside_vector
        if between_vectors:  # the group is two vectors, so each reads the other
            start += (between_vectors - 2 * (channel % self.group_size)) * stride
        value = start.load(self.lanes, stride)
        if not inside_vector:
            return value
        return shuffle(value, value, (lane ^ inside_vector for lane in range(self.lanes)))


def _nested_loops(k: KernelBuilder, ranges: Sequence[tuple[Expr, Expr]]) -> Iterator[tuple[Expr, ...]]:
    if not ranges:
        yield ()
        return
    start, stop = ranges[0]
    for tap in k.loop(stop, start, "tap"):
        for inner in _nested_loops(k, ranges[1:]):
            yield (tap, *inner)


def pack_weights(weights: Array, lanes: int) -> Array:
    """Order the weights by vector of channels, tap, swap and lane. The last vector overlaps its neighbour."""
    channels, group_size = weights.shape[:2]
    vector_starts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
    output_channel = vector_starts[:, None, None] + np.arange(lanes)
    swap = np.arange(group_size)[:, None]
    by_tap = weights.reshape(channels, group_size, -1)
    picked = by_tap[output_channel, (output_channel % group_size) ^ swap]  # (vector, swap, lane, tap)
    return np.ascontiguousarray(picked.transpose(0, 3, 1, 2))


def pack_at_run_time(k: KernelBuilder, weights: View, lanes: int) -> Pointer:
    """Emit a stage that does what `pack_weights` does."""
    channels, group_size, *window = weights.shape
    shape = (ceil_div(channels, lanes), *window, group_size, lanes)
    packed = k.scratch("weights", prod(shape), "shared", weights.start.dtype)
    for (vector,) in k.parallel(shape[0]):
        for *tap, swap, lane in k.grid(shape[1:]):
            channel = k.let(minimum(vector * lanes, channels - lanes) + lane)
            in_group = apply("xor", channel % group_size, swap) if group_size > 1 else 0
            k.store(packed + ravel((vector, *tap, swap, lane), shape), weights.at(channel, in_group, *tap).load())
    return packed
