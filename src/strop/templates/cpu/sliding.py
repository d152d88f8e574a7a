"""Depthwise convolution and pooling: a window slides over each channel on its own.

Vectors lie along the channels. A *run* is a few neighbouring outputs of one row, whose windows overlap, so each input
is loaded once for all of them.
"""

from abc import ABC
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from math import prod
from typing import ClassVar, NamedTuple, TypeAlias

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
from strop.ir.loops import Array, Packing, Pointer, Register, View, ceil_div, round_up
from strop.ir.sizes import is_open, surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Reducer, Shape, combine, identity
from strop.ops import Conv, Pool
from strop.ops.pool import taps_between
from strop.templates import cost, fitted
from strop.templates.correlation import correlation, is_convolution
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles, has_plain_inputs, stays_in_blocks
from strop.templates.register_tile import block_sizes, line_elements
from strop.templates.template import Template, Workload, knob

# For each input along a row, counted from the first that a run's windows span: the outputs that use it, and the tap.
Uses: TypeAlias = dict[int, list[tuple[int, int]]]

_SMALL_GROUPS = (1, 2, 4, 8)  # channels; no vector is shorter than half the largest
_SHUFFLE_REGISTERS = 3  # that each output of a group needs besides, as found in the assembly
_WIDEST_UNROLLED = 13  # taps; a wider window is a loop, and gives one output at a time
_SHORTEST_RUN = 4
_LONGEST_RUN = 16
_LONGEST_PREFETCHED_STRIDE = 3  # each pixel that a run moves over takes one more instruction


def _windowed_op(task: Task) -> Conv | Pool:
    assert isinstance(task.op, Conv | Pool)
    return task.op


def _window_shape(task: Task) -> Shape:
    return task.op.kernel if isinstance(task.op, Pool) else task.inputs[1].shape[2:]


def _group_size(task: Task) -> int:
    """Return the input channels that one output channel reads."""
    return task.inputs[1].shape[1] if isinstance(task.op, Conv) else 1


def _has_open_width(workload: Workload) -> bool:
    return workload.origin is not None and is_open(workload.origin[0].output.shape[-1])


def _runs(workload: Workload) -> list[int]:
    """Return the lengths that fit in the registers, each shortened so that it cuts a fixed row evenly."""
    task = workload.task
    target = workload.target
    taps = _window_shape(task)[-1]
    if taps > _WIDEST_UNROLLED:
        return [1]
    if target.has_memory_operands:
        fitting = target.registers - taps - 1
    else:
        # Inputs wait in registers too: LLVM loads them early, and keeps a group's for all its shuffles.
        registers_an_output = _windowed_op(task).strides[-1]
        if _group_size(task) > 1:
            registers_an_output += _SHUFFLE_REGISTERS
        fitting = (target.registers - 2 * taps) // registers_an_output
    longest = min(max(fitting, _SHORTEST_RUN), _LONGEST_RUN)
    if _has_open_width(workload):
        return list(range(_SHORTEST_RUN, longest + 1))
    columns = task.output.shape[-1]
    return sorted({ceil_div(columns, ceil_div(columns, run)) for run in range(_SHORTEST_RUN, longest + 1)})


def _bands(workload: Workload) -> list[int]:
    rows = prod(workload.task.output.shape[2:-1])
    return block_sizes(rows, least=1, most=32)


def _channel_blocks(workload: Workload) -> list[int]:
    channels = workload.task.output.shape[CHANNEL]
    return [*(size for size in (16, 32, 64, 128, 256) if size < channels), channels]


def _downward(workload: Workload) -> list[bool]:
    x = workload.variant.inputs[0]
    has_rows = len(x.shape) > 3
    has_contiguous_channels = bool(x.block) or x.strides[CHANNEL] == 1
    has_short_steps = max(_windowed_op(workload.task).strides) <= _LONGEST_PREFETCHED_STRIDE
    return [False, True] if has_rows and has_contiguous_channels and has_short_steps else [False]


@dataclass(frozen=True)
class Sliding(Template, ABC):
    """A sliding window, as in depthwise convolution and pooling. A run of outputs along a row is held in
    registers, one vector of channels each.

    for each image, band of rows and block of channels (parallel):
        for each row, run of outputs along it, and vector of channels:
            for each row of the window inside the input: load each input once, for all outputs that use it
            finish and store

    With `downward`, the loop over rows is inside that over runs, so a window's rows stay in the first-level cache.
    A channel-blocked input is taken one block at a time, through all the rows of the band.
    In groups of 2, 4 or 8 channels, each input is also shuffled to meet each of its group's outputs.
    Runs at the left and right borders get code of their own, without the taps that fall outside.
    If the width is open, all runs share their code, and check only their outermost inputs.
    """

    handles_open_sizes: ClassVar[bool] = True

    run: int = knob(_runs, "outputs along a row held in registers")
    band: int = knob(_bands, "rows in one work item")
    channels: int = knob(_channel_blocks, "channels in one work item")
    downward: bool = knob(_downward, "take each run down the whole band, and prefetch its next row", default=False)

    def _slide(self, k: KernelBuilder, io: Operands, reducer: Reducer, weights: Pointer | None) -> None:
        """Reduce each window, multiplying by packed weights if there are any."""
        kernel = _SlidingKernel(k, io, reducer, weights)
        images, _, *row_shape, _ = io.output.shape
        rows = prod(row_shape)
        item_vectors = kernel.vectors_for(self.channels)

        for image, band, block in k.parallel(images, ceil_div(rows, self.band), ceil_div(kernel.vectors, item_vectors)):
            for vectors in kernel.channel_passes(block, item_vectors):
                for row, run in self._rows_and_runs(kernel, band):
                    for vector in k.loop(vectors.stop, vectors.start, "vector"):
                        if self.downward and row:
                            kernel.prefetch_below(image, vectors.base + vector, row, run.columns)
                        kernel.compute(image, vectors.base + vector, row, run)

    def _rows_and_runs(self, kernel: "_SlidingKernel", band: Expr) -> Iterator[tuple[Sequence[Expr], "_OutputRun"]]:
        if self.downward:
            for run in kernel.runs(self.run):
                for row in kernel.rows(band, self.band):
                    yield row, run
        else:
            for row in kernel.rows(band, self.band):
                for run in kernel.runs(self.run):
                    yield row, run

    def traits(self, workload: Workload) -> dict[str, float]:
        images, channels, *row_shape, _ = workload.task.output.shape
        x = workload.variant.inputs[0]
        window_rows = prod(_window_shape(workload.task)[:-1])
        held_bytes = x.dtype.nbytes(window_rows * x.shape[-1] * (x.block or self.channels))
        return {
            "blocks_a_thread": images * ceil_div(prod(row_shape), self.band) / workload.threads,
            "channel_blocks": ceil_div(channels, self.channels),
            "window_in_l1": held_bytes / workload.target.l1_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        images, channels, *row_shape, columns = workload.task.output.shape
        rows = prod(row_shape)
        channels_a_pass = workload.variant.inputs[0].block or self.channels
        compute = 0.0
        for length, count in self._runs_in_row(workload, columns):
            one_run = ceil_div(channels, workload.target.lanes) * self._vector_cycles(workload, length)
            one_run += ceil_div(channels, channels_a_pass) * fitted.SLIDING_RUN
            compute += images * rows * count * one_run
        hidden = fitted.STREAM_HIDDEN
        if self.downward:
            compute *= 1 + fitted.SLIDING_PREFETCH_OVERHEAD
            hidden += fitted.SLIDING_PREFETCH_HIDDEN
        cycles = cost.overlapped(compute, self._memory_cycles(workload, channels_a_pass), hidden)
        items = images * ceil_div(rows, self.band) * ceil_div(channels, self.channels)
        return cost.on_threads(workload, cycles, items)

    def _runs_in_row(self, workload: Workload, columns: int) -> list[tuple[int, float]]:
        """Return each length of run, and how many have it. An open width stands for the widths near it too."""
        if not _has_open_width(workload):
            return [(self.run, ceil_div(columns, self.run))]
        in_short_runs = columns if columns < self.run else self.run / 3
        short = min(self.run, _SHORTEST_RUN)
        return [(self.run, (columns - in_short_runs) / self.run), (short, (in_short_runs + short / 2) / short)]

    def _vector_cycles(self, workload: Workload, length: int) -> float:
        """Return the time of one run, for one vector of channels."""
        op = _windowed_op(workload.task)
        window = _window_shape(workload.task)
        taps = window[-1]
        group_size = _group_size(workload.task)
        inputs = min((length - 1) * op.strides[-1] + op.reach(window)[-1], length * taps)

        multiplying = length * taps / workload.dot.per_cycle
        loading = (inputs + taps) * fitted.SLIDING_LOAD
        waiting = taps * workload.dot.latency * fitted.SLIDING_LATENCY
        window_row = group_size * (max(multiplying, loading, waiting) + fitted.SLIDING_WINDOW_ROW)
        finishing = length * epilogue_cycles(workload.variant)
        return prod(window[:-1]) * window_row + finishing + fitted.SLIDING_VECTOR

    def _memory_cycles(self, workload: Workload, channels_a_pass: int) -> float:
        task = workload.task
        x = workload.variant.inputs[0]
        inputs = task.inputs[0].size
        channels = task.output.shape[CHANNEL]
        width = x.shape[-1]

        window_rows = prod(_window_shape(task)[:-1])
        reads_of_a_row = window_rows / prod(_windowed_op(task).strides[:-1])
        rereads = inputs * max(reads_of_a_row - 1, 0)
        if self.downward:  # only the rows that a band shares with the last have been away for long
            run_width = min(self.run * _windowed_op(task).strides[-1] + 2 * _window_shape(task)[-1], width)
            band = min(self.band, prod(task.output.shape[2:-1]))
            rereading = cost.fetch(workload, rereads / band, window_rows * width * channels)
            rereading += cost.fetch(workload, rereads - rereads / band, window_rows * run_width * channels_a_pass)
        else:
            held = window_rows * width * (channels_a_pass if self.band > 1 else channels)
            rereading = cost.fetch(workload, rereads, held)

        moved = inputs + task.output.size
        streaming = cost.fetch(workload, moved, moved)
        if channels_a_pass < channels:  # short pieces defeat the prefetcher
            piece = x.block * width * self.band if x.block else self.channels
            streaming *= 1 + (fitted.SLIDING_PREFETCHED_JUMP if self.downward else fitted.SLIDING_JUMP) / piece
        return rereading + streaming


@dataclass(frozen=True)
class DepthwiseConv(Sliding):
    template: ClassVar[str] = "depthwise"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, Conv) or not is_convolution(variant):
            return False
        conv = correlation(variant.task)
        return conv.groups > 1 and conv.channels == conv.filters and conv.channels in _SMALL_GROUPS

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        channels, *one_filter = io.inputs[1].shape
        lanes = min(io.target.lanes, channels)
        if io.variant.inputs[1].constant:
            size = round_up(channels, lanes) * prod(one_filter)
            weights = k.packed(1, Packing(_pack, (lanes,), size, io.dot.right))
        else:
            weights = _pack_at_run_time(k, io.inputs[1], lanes)
        self._slide(k, io, "sum", weights)


@dataclass(frozen=True)
class Pooling(Sliding):
    template: ClassVar[str] = "pooling"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, Pool) or has_open_sizes(op.kernel) or is_open(variant.output.shape[CHANNEL]):
            return False
        return has_plain_inputs(variant) and stays_in_blocks(variant)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        assert isinstance(op, Pool)
        self._slide(k, io, op.reducer, None)


class _VectorRange(NamedTuple):
    """The vectors of channels from `base + start` to `base + stop`."""

    base: Expr
    start: Expr
    stop: Expr


class _OutputRun(NamedTuple):
    columns: Span
    uses: Uses  # of the inputs that may be inside the image
    checks: Mapping[int, Expr] = {}  # for those of them that may also be outside: whether they are inside


class _SlidingKernel:
    """Emits the loops inside one work item."""

    def __init__(self, k: KernelBuilder, io: Operands, reducer: Reducer, weights: Pointer | None) -> None:
        self.k = k
        self.io = io
        self.reducer = reducer
        self.weights = weights
        self.x = io.inputs[0]
        self.op = _windowed_op(io.variant.task)
        self.window = _window_shape(io.variant.task)
        self.group_size = _group_size(io.variant.task)
        self.is_unrolled = self.window[-1] <= _WIDEST_UNROLLED
        self.channels = io.output.shape[CHANNEL]
        self.lanes = min(io.target.lanes, self.channels)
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

    def runs(self, length: int) -> Iterator[_OutputRun]:
        """Loop over the runs of a row."""
        if not self.is_unrolled:
            for column in self.k.loop(self.columns, name="column"):
                yield _OutputRun(Span(column, 1), {0: [(0, 0)]})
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
        sizes = sorted({length, min(length, _SHORTEST_RUN), 1}, reverse=True)
        done = constant(0)
        for size in sizes:
            has_shorter_runs = size > _SHORTEST_RUN
            most_repeated = size // 3 if has_shorter_runs else size - 1
            count = k.let(where(columns >= size, maximum(columns - done + most_repeated, 0) // size, 0), "runs")
            for number in k.loop(count, name="run"):
                yield Span(k.let(minimum(done + number * size, columns - size), "column"), size)
            done += count * size

    def _with_checks(self, columns: Span) -> _OutputRun:
        """Check the inputs that lie outside the image if this is the first run of its row, or the last."""
        stride = self.op.strides[-1]
        last_start = self.columns - columns.size
        uses = self._uses(columns.size)
        checks = {}
        for offset in uses:
            at = offset - self.left_pad
            if not surely(at >= 0) or not surely(last_start * stride + at < self.width):
                checks[offset] = within(columns.start * stride + at, self.width)
        return _OutputRun(columns, uses, checks)

    def _runs_by_borders(self, length: int) -> Iterator[_OutputRun]:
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
                yield _OutputRun(Span(number * length + starts[0], size), uses)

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
        *_, row_step, column_step = (min(stride, _LONGEST_PREFETCHED_STRIDE) for stride in op.strides)
        sharing = max(line_elements(self.x.start.dtype) // self.lanes, 1)  # vectors in a line; they take turns
        first_column = columns.start * column_step + vector % sharing
        for step in range(max(row_step - reach[-2], 0), row_step):
            start = self.k.pin(self.x.at(image, vector * self.lanes, *outer, last_row + step + 1, first_column))
            for column in range(0, columns.size * column_step, sharing):
                self.k.prefetch(start + column * self.x.strides[-1])

    def compute(self, image: Expr, vector: Expr, row: Sequence[Expr], run: _OutputRun) -> None:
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

    def _pool_row(self, totals: Sequence[Register], inputs: Pointer, run: _OutputRun) -> None:
        for offset, users in run.uses.items():
            load = (inputs + offset * self.x.strides[-1]).load(self.lanes, self.x.stride(CHANNEL))
            value = self._if_inside(load, run.checks.get(offset))
            for output, _ in users:
                self.k.assign(totals[output], combine(self.reducer, totals[output], value))

    def _convolve_row(
        self, totals: Sequence[Register], inputs: Pointer, run: _OutputRun, weights: Pointer, channel: Expr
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


def _pack(weights: Array, lanes: int) -> Array:
    """Order the weights by vector of channels, tap, swap and lane. The last vector overlaps its neighbour."""
    channels, group_size = weights.shape[:2]
    vector_starts = np.minimum(np.arange(0, channels, lanes), channels - lanes)
    output_channel = vector_starts[:, None, None] + np.arange(lanes)
    swap = np.arange(group_size)[:, None]
    by_tap = weights.reshape(channels, group_size, -1)
    picked = by_tap[output_channel, (output_channel % group_size) ^ swap]  # (vector, swap, lane, tap)
    return np.ascontiguousarray(picked.transpose(0, 3, 1, 2))


def _pack_at_run_time(k: KernelBuilder, weights: View, lanes: int) -> Pointer:
    """Emit a stage that does what `_pack` does."""
    channels, group_size, *window = weights.shape
    shape = (ceil_div(channels, lanes), *window, group_size, lanes)
    packed = k.scratch("weights", prod(shape), "shared", weights.start.dtype)
    for (vector,) in k.parallel(shape[0]):
        for *tap, swap, lane in k.grid(shape[1:]):
            channel = k.let(minimum(vector * lanes, channels - lanes) + lane)
            in_group = apply("xor", channel % group_size, swap) if group_size > 1 else 0
            k.store(packed + ravel((vector, *tap, swap, lane), shape), weights.at(channel, in_group, *tap).load())
    return packed
