"""Depthwise convolution and pooling: a window slides over each channel on its own.

Vectors lie along the channels. A *run* is a few neighbouring outputs of one row, whose windows overlap, so each input
is loaded once for all of them.
"""

from abc import ABC
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr
from strop.ir.loops import Packing, Pointer, ceil_div, round_up
from strop.ir.sizes import is_open
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Reducer
from strop.ops import Conv, MaxPool, Pool
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.correlation import correlation, is_convolution
from strop.templates.cpu.cell_kernel import convolve_bytes
from strop.templates.cpu.cell_tiling import CellTiling, cell_choices, takes_cells
from strop.templates.cpu.cells import CellShape
from strop.templates.cpu.sliding_kernel import (
    LONGEST_PREFETCHED_STRIDE,
    SHORTEST_RUN,
    WIDEST_UNROLLED,
    OutputRun,
    SlidingKernel,
    group_size_of,
    pack_at_run_time,
    pack_weights,
    vector_lanes,
    window_shape,
    windowed_op,
)
from strop.templates.operands import (
    CHANNEL,
    Operands,
    epilogue_cycles,
    has_plain_inputs,
    has_zero_point,
    stays_in_blocks,
)
from strop.templates.register_tile import block_sizes
from strop.templates.template import Template, Workload, knob

_SMALL_GROUPS = (1, 2, 4, 8)  # channels; no vector is shorter than half the largest
_SHUFFLE_REGISTERS = 3  # that each output of a group needs besides, as found in the assembly
_LONGEST_RUN = 16
_TALLEST_BAND = 32
_FEW_PIXELS = 1024  # in a larger image, each weight is used so often that the wait for it does not count


def _has_open_width(workload: Workload) -> bool:
    return is_open(workload.kernel_variant.output.shape[-1])


def _runs(workload: Workload) -> list[int]:
    """Return the lengths that fit in the registers, each shortened so that it cuts a fixed row evenly."""
    task = workload.task
    target = workload.target
    taps = window_shape(task)[-1]
    if taps > WIDEST_UNROLLED:
        return [1]
    if target.has_memory_operands:
        fitting = target.registers - taps - 1
    else:
        # Inputs wait in registers too: LLVM loads them early, and keeps a group's for all its shuffles.
        registers_an_output = windowed_op(task).strides[-1]
        if group_size_of(task) > 1:
            registers_an_output += _SHUFFLE_REGISTERS
        fitting = (target.registers - 2 * taps) // registers_an_output
    longest = min(max(fitting, SHORTEST_RUN), _LONGEST_RUN)
    if _has_open_width(workload):
        return list(range(SHORTEST_RUN, longest + 1))
    columns = task.output.shape[-1]
    return sorted({ceil_div(columns, ceil_div(columns, run)) for run in range(SHORTEST_RUN, longest + 1)})


def _bands(workload: Workload) -> list[int]:
    """Two threads should divide a depthwise layer by its rows, as they do the layers around it.

    Otherwise cache lines move between their cores. A trial cannot see that, so no taller band is offered.
    """
    images, _, *row_shape, _ = workload.task.output.shape
    rows = prod(row_shape)
    tallest = _TALLEST_BAND
    is_shared = workload.threads == cost.FEW_THREADS and images == 1 and isinstance(workload.task.op, Conv)
    if is_shared and rows // workload.threads > prod(window_shape(workload.task)[:-1]):
        tallest = min(ceil_div(rows, workload.threads), tallest)
    return block_sizes(rows, least=1, most=tallest)


def _channel_blocks(workload: Workload) -> list[int]:
    channels = workload.task.output.shape[CHANNEL]
    lanes = vector_lanes(workload.variant, workload.target)
    sizes = {size for size in (16, 32, 64, 128, 256) if lanes <= size < channels}
    if cost.has_many_threads(workload):
        sizes |= {round_up(size, lanes) for size in block_sizes(channels, least=lanes, most=channels - lanes)}
    return sorted({size for size in sizes if size < channels} | {channels})


def _downward(workload: Workload) -> list[bool]:
    x = workload.variant.inputs[0]
    has_rows = len(x.shape) > 3
    has_contiguous_channels = bool(x.block) or x.strides[CHANNEL] == 1
    has_short_steps = max(windowed_op(workload.task).strides) <= LONGEST_PREFETCHED_STRIDE
    return [False, True] if has_rows and has_contiguous_channels and has_short_steps else [False]


def _next_weights(workload: Workload) -> list[bool]:
    _, _, *pixel_shape = workload.task.output.shape
    return [False, True] if len(pixel_shape) > 1 and prod(pixel_shape) <= _FEW_PIXELS else [False]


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
    A convolution of bytes first interleaves a work item's pixels, so that each lane multiplies several taps at once.
    """

    handles_open_sizes: ClassVar[bool] = True

    run: int = knob(_runs, "outputs along a row held in registers")
    band: int = knob(_bands, "rows in one work item")
    channels: int = knob(_channel_blocks, "channels in one work item")
    downward: bool = knob(_downward, "take each run down the whole band, and prefetch its next row", default=False)

    @property
    def _prefetches_weights(self) -> bool:
        return False

    def _slide(self, k: KernelBuilder, io: Operands, reducer: Reducer, weights: Pointer | None) -> None:
        """Reduce each window, multiplying by packed weights if there are any."""
        kernel = SlidingKernel(k, io, reducer, weights)
        images, _, *row_shape, _ = io.output.shape
        rows = prod(row_shape)
        item_vectors = kernel.vectors_for(self.channels)

        for image, band, block in k.parallel(images, ceil_div(rows, self.band), ceil_div(kernel.vectors, item_vectors)):
            for vectors in kernel.channel_passes(block, item_vectors):
                for row, run in self._rows_and_runs(kernel, band):
                    for vector in k.loop(vectors.stop, vectors.start, "vector"):
                        if self.downward and row:
                            kernel.prefetch_below(image, vectors.base + vector, row, run.columns)
                        if self._prefetches_weights and row:
                            kernel.prefetch_weights(vectors.base + vector + item_vectors, row[-1], self.band)
                        kernel.compute(image, vectors.base + vector, row, run)

    def _rows_and_runs(self, kernel: SlidingKernel, band: Expr) -> Iterator[tuple[Sequence[Expr], OutputRun]]:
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
        window_rows = prod(window_shape(workload.task)[:-1])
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
        vectors = ceil_div(channels, vector_lanes(workload.variant, workload.target))
        compute = 0.0
        for length, count in self._runs_in_row(workload, columns):
            one_run = vectors * self._vector_cycles(workload, length)
            one_run += ceil_div(channels, channels_a_pass) * fitted.SLIDING_RUN
            compute += images * rows * count * one_run
        hidden = fitted.STREAM_HIDDEN
        if self.downward:
            compute *= 1 + fitted.SLIDING_PREFETCH_OVERHEAD
        if self._prefetches_far_rows(workload):
            hidden += fitted.SLIDING_PREFETCH_HIDDEN
        if self._prefetches_weights:
            compute *= 1 + fitted.PREFETCH_OVERHEAD
        cycles = cost.overlapped(compute, self._memory_cycles(workload, channels_a_pass), hidden)
        cycles += self._weight_cycles(workload)
        items = images * ceil_div(rows, self.band) * ceil_div(channels, self.channels)
        item_vectors = min(ceil_div(self.channels, vector_lanes(workload.variant, workload.target)), vectors)
        fill = images * rows * vectors / (items * min(self.band, rows) * item_vectors)
        return cost.on_threads(workload, cycles, items, fill / (1 + fitted.SLIDING_UNEVEN_OVERHEAD))

    def _prefetches_far_rows(self, workload: Workload) -> bool:
        """Whether prefetching gains. A small input is still in the cache of the core that wrote it."""
        is_small = workload.task.inputs[0].nbytes <= workload.target.l2_bytes * (1 - fitted.CACHE_MARGIN)
        return self.downward and (cost.has_many_threads(workload) or not is_small)

    def _weight_cycles(self, workload: Workload) -> float:
        """Return the wait for the weights, when they are first read. Nothing prefetches those of the first block."""
        weights = sum(x.size for x in workload.task.inputs[1:])
        later_blocks = 1 - 1 / ceil_div(workload.task.output.shape[CHANNEL], self.channels)
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN * later_blocks if self._prefetches_weights else 0
        images, _, *row_shape, _ = workload.task.output.shape
        readers = min(images * ceil_div(prod(row_shape), self.band), workload.threads, cost.FEW_THREADS)
        return cost.first_fetch(workload, weights, readers) * (1 - hidden)

    def _runs_in_row(self, workload: Workload, columns: int) -> list[tuple[int, float]]:
        """Return each length of run, and how many have it. An open width stands for the widths near it too."""
        if not _has_open_width(workload):
            return [(self.run, ceil_div(columns, self.run))]
        in_short_runs = columns if columns < self.run else self.run / 3
        short = min(self.run, SHORTEST_RUN)
        return [(self.run, (columns - in_short_runs) / self.run), (short, (in_short_runs + short / 2) / short)]

    def _vector_cycles(self, workload: Workload, length: int) -> float:
        """Return the time of one run, for one vector of channels."""
        op = windowed_op(workload.task)
        window = window_shape(workload.task)
        taps = window[-1]
        group_size = group_size_of(workload.task)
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
        scale = x.dtype.bytes / workload.element_bytes  # `cost.fetch` counts elements of the usual size
        inputs = task.inputs[0].size * scale
        channels = task.output.shape[CHANNEL]
        width = x.shape[-1]
        row_size = width * scale

        window_rows = prod(window_shape(task)[:-1])
        reads_of_a_row = window_rows / prod(windowed_op(task).strides[:-1])
        rereads = inputs * max(reads_of_a_row - 1, 0)
        if self.downward:  # only the rows that a band shares with the last have been away for long
            run_width = min(self.run * windowed_op(task).strides[-1] + 2 * window_shape(task)[-1], width)
            band = min(self.band, prod(task.output.shape[2:-1]))
            rereading = cost.fetch(workload, rereads / band, window_rows * row_size * channels)
            held_by_run = window_rows * run_width * scale * channels_a_pass
            rereading += cost.fetch(workload, rereads - rereads / band, held_by_run)
        else:
            held = window_rows * row_size * (channels_a_pass if self.band > 1 else channels)
            rereading = cost.fetch(workload, rereads, held)
            if not rereading and not cost.has_many_threads(workload):  # rows that bands share were away for longer
                bands = ceil_div(prod(task.output.shape[2:-1]), self.band)
                shared = rereads / self.band * (1 - 1 / bands)
                rereading = cost.fetch(workload, shared, window_rows * row_size * channels)

        moved = inputs + task.output.size * scale
        streaming = cost.fetch(workload, moved, moved)
        if cost.has_many_threads(workload):  # other cores hold the tensors, and the rows that two threads share
            thread_rows = max(self.band, prod(task.output.shape[2:-1]) * task.output.shape[0] / workload.threads)
            streaming = max(streaming, workload.element_bytes * (moved + rereads / thread_rows) * fitted.L3_BYTE)
        if channels_a_pass < channels:  # short pieces defeat the prefetcher
            piece = x.block * width * self.band if x.block else self.channels
            jump = fitted.SLIDING_PREFETCHED_JUMP if self._prefetches_far_rows(workload) else fitted.SLIDING_JUMP
            streaming *= 1 + jump / piece
        return rereading + streaming


@dataclass(frozen=True)
class DepthwiseConv(Sliding):
    template: ClassVar[str] = "depthwise"

    cell: CellShape = knob(["row"], "on bytes, which neighbours share a lane of the dot instruction", default="row")
    next_weights: bool = knob(_next_weights, "fetch the weights of the next block of channels ahead", default=False)

    @property
    def _prefetches_weights(self) -> bool:
        return self.next_weights

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if has_zero_point(variant):
            return takes_cells(variant)
        if not isinstance(variant.task.op, Conv) or not is_convolution(variant):
            return False
        conv = correlation(variant.task)
        return conv.groups > 1 and conv.channels == conv.filters and conv.channels in _SMALL_GROUPS

    @classmethod
    def choices(cls, workload: Workload) -> dict[str, Sequence[Hashable]]:
        if has_zero_point(workload.variant):
            return {**cell_choices(workload), "next_weights": [False]}
        return super().choices(workload)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        if has_zero_point(io.variant):
            convolve_bytes(k, io, self._tiling(io.variant, io.target))
            return
        channels, *one_filter = io.inputs[1].shape
        lanes = min(io.target.lanes, channels)
        if io.variant.inputs[1].constant:
            size = round_up(channels, lanes) * prod(one_filter)
            weights = k.packed(1, Packing(pack_weights, (lanes,), size, io.dot.right))
        else:
            weights = pack_at_run_time(k, io.inputs[1], lanes)
        self._slide(k, io, "sum", weights)

    def estimate(self, workload: Workload) -> float:
        if has_zero_point(workload.variant):
            return self._tiling(workload.variant, workload.target).estimate(workload)
        return super().estimate(workload)

    def traits(self, workload: Workload) -> dict[str, float]:
        traits = super().traits(workload)
        if has_zero_point(workload.variant):
            tiling = self._tiling(workload.variant, workload.target)
            traits["window_in_l1"] = tiling.item_bytes / workload.target.l1_bytes
        return traits

    def instruction(self, workload: Workload) -> Dot:
        if not workload.task.multiplies_integers:
            return workload.dot
        return self._tiling(workload.variant, workload.target).dot

    def _finds_totals(self, variant: Variant) -> bool:
        return has_zero_point(variant)

    def _tiling(self, variant: Variant, target: Target) -> CellTiling:
        return CellTiling(variant, target, self.run, self.band, self.channels, self.cell)


@dataclass(frozen=True)
class Pooling(Sliding):
    template: ClassVar[str] = "pooling"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, Pool) or has_open_sizes(op.kernel) or is_open(variant.output.shape[CHANNEL]):
            return False
        x = variant.task.inputs[0]
        picks_bytes = isinstance(op, MaxPool) and x.dtype.is_integer and x.dtype.bytes == 1 and bool(x.size)
        return (picks_bytes or has_plain_inputs(variant)) and stays_in_blocks(variant)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        assert isinstance(op, Pool)
        self._slide(k, io, op.reducer, None)
