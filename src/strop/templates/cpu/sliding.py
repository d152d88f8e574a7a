"""Depthwise convolution and pooling: a window slides over each channel on its own."""

from abc import ABC
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from math import prod
from typing import ClassVar, TypeAlias

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Expr, Index, apply, fma, minimum, ravel, shuffle, unravel, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.ir.tensor import Reducer, Shape, combine, identity
from strop.ops import Conv, Pool
from strop.ops.pool import taps_between
from strop.ops.window import Windowed
from strop.templates import cost
from strop.templates.correlation import correlation, is_convolution
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles, is_float32, stays_in_blocks
from strop.templates.register_tile import block_sizes
from strop.templates.template import Schedule, Workload, knob

Offsets: TypeAlias = Sequence[int]  # of inputs along a row, from the first that a run's windows span

_SMALL_GROUPS = (1, 2, 4, 8)  # no vector is shorter than half the largest
_HELD_FOR_GROUPS = 3  # more registers for each output, as found in the assembly
_WIDEST_UNROLLED = 13  # taps; a wider window is a loop, and gives one output at a time


def _window(task: Task) -> tuple[Windowed, Shape]:
    assert isinstance(task.op, Conv | Pool)
    return task.op, task.op.kernel if isinstance(task.op, Pool) else task.inputs[1].shape[2:]


def _depth(task: Task) -> int:
    """The channels in a group."""
    return task.inputs[1].shape[1] if isinstance(task.op, Conv) else 1


def _mates(start: Pointer, stride: int, channels: Span, mate: int, depth: int) -> Expr:
    """For each channel `c` of a vector, channel `c ^ mate`, which is of the same group."""
    near = mate % min(depth, channels.size)
    if far := mate - near:  # a group of two vectors
        start += (far - 2 * (channels.start % depth)) * stride
    value = start.load(channels.size, stride)
    return shuffle(value, value, (lane ^ near for lane in range(channels.size))) if near else value


def _runs(workload: Workload) -> list[int]:
    (op, (*_, taps)), target = _window(workload.task), workload.target
    outputs, fitting = workload.task.output.shape[-1], target.registers - taps - 1
    if not target.has_memory_operands:
        # Inputs wait in registers too: LLVM loads them early, and keeps a group's for all its shuffles.
        fitting = (target.registers - 2 * taps) // (op.strides[-1] + _HELD_FOR_GROUPS * (_depth(workload.task) > 1))
    most = 1 if taps > _WIDEST_UNROLLED else min(max(fitting, 4), 16)
    return sorted({ceil_div(outputs, ceil_div(outputs, size)) for size in range(min(4, most), most + 1)})


def _bands(workload: Workload) -> list[int]:
    return block_sizes(prod(workload.task.output.shape[2:-1]), 1, 32)


def _channel_blocks(workload: Workload) -> list[int]:
    channels = workload.task.output.shape[CHANNEL]
    return [*(size for size in (16, 32, 64, 128, 256) if size < channels), channels]


@dataclass(frozen=True)
class Sliding(Schedule, ABC):
    """A sliding window, as in depthwise convolution and pooling. A run of outputs along a row is held in
    registers, one vector of channels each.

    for each image, band of rows and block of channels (parallel):
        for each row, run of outputs along it, and vector of channels:
            for each row of the window inside the input: load each input once, for all outputs that use it
            finish and store

    A channel-blocked input is taken one block at a time, through all the rows of the band.
    In groups of 2, 4 or 8 channels, each input is also shuffled to meet each of its group's outputs.
    Runs at the left and right borders get code of their own, without the taps that fall outside.
    """

    run: int = knob(_runs, "outputs along a row held in registers")
    band: int = knob(_bands, "rows in one work item")
    channels: int = knob(_channel_blocks, "channels in one work item")

    def _each_run(
        self, k: KernelBuilder, io: Operands
    ) -> Iterator[tuple[Expr, Span, Expr, tuple[Expr, ...], Span, Offsets]]:
        """Yields image, channels, their vector's number, row, run, and the valid input offsets of the run."""
        images, channels, *rows, columns = io.output.shape
        lanes = min(io.target.lanes, channels)
        vectors, step = ceil_div(channels, lanes), ceil_div(self.channels, lanes)
        plane = io.inputs[0].block // lanes  # vectors in one block of the layout
        step = round_up(step, plane or 1)

        def parts(block: Expr) -> Iterator[Callable[[], Iterator[Expr]]]:
            """For each part of an item's channels that goes through the rows together, the loop over its vectors."""
            if not plane:
                yield lambda: k.loop(minimum((block + 1) * step, vectors), block * step, "vector")
                return
            for part in k.loop(minimum((block + 1) * (step // plane), vectors // plane), block * (step // plane)):
                yield lambda: (part * plane + vector for vector in k.loop(plane, name="vector"))

        for image, band, block in k.parallel(images, ceil_div(prod(rows), self.band), ceil_div(vectors, step)):
            for each_vector in parts(block):
                for flat_row in k.loop(minimum((band + 1) * self.band, prod(rows)), band * self.band, "row"):
                    row = tuple(map(k.let, unravel(flat_row, rows)))
                    for run, valid in self._row_runs(k, io.variant.task, columns):
                        for vector in each_vector():
                            # The last vector overlaps its neighbour, so that all have one size.
                            span = Span(minimum(vector * lanes, channels - lanes), lanes)
                            yield image, span, vector, row, run, valid

    def _row_runs(self, k: KernelBuilder, task: Task, columns: int) -> Iterator[tuple[Span, Offsets]]:
        op, kernel = _window(task)
        stride, pad = op.strides[-1], op.pads[len(kernel) - 1]
        width = op.kept_extents(task.inputs[0].shape[2:])[-1]
        if kernel[-1] > _WIDEST_UNROLLED:
            yield from ((Span(column, 1), ()) for column in k.loop(columns, name="column"))
            return

        everywhere = range(self.run * stride + op.reach(kernel)[-1])
        offsets = cache(lambda size: list(_uses(size, kernel[-1], op, everywhere)))

        def form(start: int) -> tuple[int, Offsets]:
            """Only offsets that some tap reads count, or a wide dilation would make every run differ."""
            size, origin = min(self.run, columns - start), start * stride - pad
            used = offsets(size)
            return size, used[bisect_left(used, -origin) : bisect_left(used, width - origin)]

        for (size, valid), alike in groupby(range(0, columns, self.run), form):
            starts = list(alike)
            for number in k.loop(len(starts), name="run"):
                yield Span(number * self.run + starts[0], size), valid

    def _slide(self, k: KernelBuilder, io: Operands, reducer: Reducer, weights: Pointer | None) -> None:
        """Reduce each window, multiplying by packed weights if there are any."""
        x, (op, kernel) = io.inputs[0], _window(io.variant.task)
        unrolled, depth = kernel[-1] <= _WIDEST_UNROLLED, _depth(io.variant.task)
        for image, channels, vector, row, run, valid in self._each_run(k, io):
            totals = [k.register(with_lanes(identity(reducer, FLOAT), channels.size)) for _ in range(run.size)]
            corner = [at * stride - pad for at, stride, pad in zip((*row, run.start), op.strides, op.pads)]
            looped = zip(corner[:-1] if unrolled else corner, op.kept_extents(x.shape[2:]), kernel, op.dilations)
            window = View(k.pin(x.at(image, channels.start, *corner)), x.shape[2:], x.strides[2:])
            filters = k.pin(weights + vector * (prod(kernel) * depth * channels.size)) if weights else None
            uses = _uses(run.size, kernel[-1], op, valid) if unrolled else {0: [(0, 0)]}
            for taps in _each_tap(k, [taps_between(at, 0, size, n, d) for at, size, n, d in looped]):
                first_tap: Sequence[Index] = (*taps, 0) if unrolled else taps
                inputs = k.pin(window.at(*(tap * dilation for tap, dilation in zip(first_tap, op.dilations))))
                for mate in range(depth):
                    factors: dict[int, Expr] = {}
                    for offset, users in uses.items():
                        value = k.let(_mates(inputs + offset * x.strides[-1], x.step(CHANNEL), channels, mate, depth))
                        for output, tap in users:
                            if filters is None:
                                k.assign(totals[output], combine(reducer, totals[output], value))
                                continue
                            if tap not in factors:
                                position = ((ravel(first_tap, kernel) + tap) * depth + mate) * channels.size
                                factors[tap] = k.let((filters + position).load(channels.size))
                            k.assign(totals[output], fma(value, factors[tap], totals[output]))
            results = []
            for column, total in zip(run.indices(), totals):
                value = op.finish(total, (*row, column), x.shape[2:]) if isinstance(op, Pool) else total
                results.append((value, (image, channels.start, *row, column)))
            io.finish(results, CHANNEL)

    def traits(self, workload: Workload) -> dict[str, float]:
        images, channels, *rows, _ = workload.task.output.shape
        held = 4 * workload.task.inputs[0].shape[-1] * prod(_window(workload.task)[1][:-1])
        held *= workload.variant.inputs[0].block or self.channels
        return {
            "blocks_a_thread": images * ceil_div(prod(rows), self.band) / workload.threads,
            "channel_blocks": ceil_div(channels, self.channels),
            "window_in_l1": held / workload.target.l1_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        (op, kernel), lanes = _window(workload.task), workload.target.lanes
        images, channels, *rows, columns = workload.task.output.shape
        items = images * ceil_div(prod(rows), self.band) * ceil_div(channels, self.channels)
        inputs = min((self.run - 1) * op.strides[-1] + op.reach(kernel)[-1], self.run * kernel[-1])
        per_row = max(self.run * kernel[-1] / cost.FMA_PER_CYCLE, (inputs + kernel[-1]) / 1.5)
        per_row = max(per_row, kernel[-1] * cost.FMA_LATENCY * 0.8) + 2
        depth = _depth(workload.task)
        per_run = (
            prod(kernel[:-1]) * (per_row * depth + inputs * (depth - 1) / 3)
            + self.run * epilogue_cycles(workload.variant)
            + 6
        )
        runs = images * prod(rows) * ceil_div(columns, self.run)
        block = workload.variant.inputs[0].block
        together = block or self.channels
        compute = runs * (ceil_div(channels, lanes) * per_run + ceil_div(channels, together) * 12)
        source, width = workload.task.inputs[0].size, workload.task.inputs[0].shape[-1]
        window_rows = prod(kernel[:-1]) / prod(op.strides[:-1])
        held = width * prod(kernel[:-1]) * (together if self.band > 1 else channels)
        memory = cost.fetch(workload, source * max(window_rows - 1, 0), held)
        piece = block * width * self.band or self.channels
        scattered = 1 + 32 / piece * (together < channels)  # short pieces defeat the prefetcher
        moved = source + workload.task.output.size
        memory += cost.fetch(workload, moved, moved) * scattered
        return cost.on_threads(workload, cost.overlapped(compute, memory, hidden=0.5), items)


def _each_tap(k: KernelBuilder, ranges: Sequence[tuple[Expr, Expr]]) -> Iterator[tuple[Expr, ...]]:
    if not ranges:
        yield ()
        return
    for tap in k.loop(ranges[0][1], ranges[0][0], "tap"):
        for inner in _each_tap(k, ranges[1:]):
            yield (tap, *inner)


def _uses(outputs: int, taps: int, op: Windowed, valid: Offsets) -> dict[int, list[tuple[int, int]]]:
    """For each input along a run, from left to right, the outputs that use it and through which tap."""
    uses: dict[int, list[tuple[int, int]]] = {}
    for output in range(outputs):
        for tap in range(taps):
            if (offset := output * op.strides[-1] + tap * op.dilations[-1]) in valid:
                uses.setdefault(offset, []).append((output, tap))
    return dict(sorted(uses.items()))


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
        channels, *window = io.inputs[1].shape
        lanes = min(io.target.lanes, channels)
        packing = Packing(_pack, (lanes,), round_up(channels, lanes) * prod(window))
        is_constant = io.variant.inputs[1].constant
        self._slide(k, io, "sum", k.packed(1, packing) if is_constant else _pack_at_run_time(k, io.inputs[1], lanes))


@dataclass(frozen=True)
class Pooling(Sliding):
    template: ClassVar[str] = "pooling"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return isinstance(variant.task.op, Pool) and is_float32(variant) and stays_in_blocks(variant)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        assert isinstance(op, Pool)
        self._slide(k, io, op.reducer, None)


def _pack_at_run_time(k: KernelBuilder, weights: View, lanes: int) -> Pointer:
    """A stage that does what `_pack` does."""
    channels, depth, *kernel = weights.shape
    shape = (ceil_div(channels, lanes), *kernel, depth, lanes)
    packed = k.scratch("weights", prod(shape), "shared")
    for (vector,) in k.parallel(shape[0]):
        for *tap, mate, lane in k.grid(shape[1:]):
            channel = k.let(minimum(vector * lanes, channels - lanes) + lane)
            value = weights.at(channel, apply("xor", channel % depth, mate) if depth > 1 else 0, *tap).load()
            k.store(packed + ravel((vector, *tap, mate, lane), shape), value)
    return packed


def _pack(weights: Array, lanes: int) -> Array:
    """Ordered by vector of channels, tap, mate and lane; the last vector overlaps its neighbour."""
    channels, depth = weights.shape[:2]
    own = np.minimum(np.arange(0, round_up(channels, lanes), lanes), channels - lanes)[:, None, None] + np.arange(lanes)
    by_mate = weights.reshape(channels, depth, -1)[own, (own % depth) ^ np.arange(depth)[:, None]]
    return np.ascontiguousarray(by_mate.transpose(0, 3, 1, 2))
