"""How a depthwise convolution on bytes is cut into work items and runs, and how long that takes."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod

from strop.graph.task import Variant
from strop.ir.expr import require_static
from strop.ir.loops import ceil_div
from strop.ir.sizes import greatest, is_open, least
from strop.ops.integer_products import IntegerConv
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.correlation import Correlation, correlation, is_integer_convolution
from strop.templates.cpu.cells import Cells, CellShape, ChannelSlices, image_axes
from strop.templates.first_sums import without_bias
from strop.templates.operands import CHANNEL, epilogue_cycles
from strop.templates.register_tile import tile_counts
from strop.templates.template import Workload
from strop.templates.vectors import SIDE_BY_SIDE

WIDEST_UNROLLED = 8  # words; a wider window is a loop
SHORT_RUNS = (4, 2, 1)  # that finish a row of open width

_SLICE = 16  # channels; their bytes fill the shortest vector of any target
_FILTERS = (1, 2, 4, 8)  # of a group; these divide a slice
_LARGEST_GROUP = 8  # input channels
_LONGEST_RUN = 16
_OTHER_REGISTERS = 6  # for weights and inputs
_WIDEST_ITEM = 64  # columns


def takes_cells(variant: Variant) -> bool:
    """Whether it is a convolution of bytes in small groups, whose channels lie side by side."""
    if not isinstance(variant.task.op, IntegerConv) or not is_integer_convolution(variant):
        return False
    conv = correlation(variant.task)
    has_small_groups = conv.groups > 1 and conv.channels <= _LARGEST_GROUP and conv.filters in _FILTERS
    return has_small_groups and variant.inputs[0].strides[CHANNEL] == 1 and not variant.has_blocks


def cell_choices(workload: Workload) -> dict[str, Sequence[Hashable]]:
    """Return the values of the knobs."""
    conv = correlation(workload.task)
    dot = _lane_dot(workload.variant, workload.target)
    *_, rows, columns = (axis.outputs for axis in image_axes(conv))
    *_, open_rows, open_columns = image_axes(correlation(workload.kernel_variant.task))

    vectors = _slices(workload.variant, workload.target).vectors
    step = max(SIDE_BY_SIDE // vectors, dot.products)  # the shifts repeat after so many outputs
    longest = min((workload.target.registers - _OTHER_REGISTERS - dot.temporaries) // vectors, _LONGEST_RUN)
    runs = list(range(step, max(longest, step) + 1, step))
    if not is_open(open_columns.outputs):
        runs = sorted({min(run, columns) for run in runs})
    bands = [2, 4, 8, 16]
    if not is_open(open_rows.outputs):
        bands = sorted({min(band, rows) for band in (1, 2, 4, 8, 14, 16, 28)})
    channels = conv.groups * conv.filters
    blocks = [*(size for size in (16, 32, 48, 64, 96, 128, 192, 256) if size < channels), channels]

    shapes: list[CellShape] = ["row", "square", "column", "tall"] if len(conv.axes) > 1 else ["row"]
    by_cells: dict[Cells, CellShape] = {}
    for shape in [*shapes, "group"]:
        by_cells.setdefault(Cells.of(conv, shape, dot.products), shape)
    return {"run": runs, "band": bands, "channels": blocks, "downward": [False], "cell": list(by_cells.values())}


def _lane_dot(variant: Variant, target: Target) -> Dot:
    """Return an instruction that sums each lane by itself. The inputs are converted to the type that it takes."""
    x, weights = variant.inputs[:2]
    if weights.dtype.bits > x.dtype.bits:
        return target.dot(weights.dtype)
    dot = target.dot(x.dtype, weights.dtype)
    if dot.rows_at_once > 1:  # the channels of a depthwise convolution share no operand
        return target.dot(weights.dtype)
    return target.dot(dot.inputs_as) if dot.inputs_as else dot


def _slices(variant: Variant, target: Target) -> ChannelSlices:
    channels = variant.output.shape[CHANNEL]
    width = max(_SLICE, target.lanes) if channels >= _SLICE else target.lanes
    return ChannelSlices(channels, min(width, channels), target.lanes)


@dataclass(frozen=True)
class CellTiling:
    """The sizes that follow from a variant and the knobs of the `depthwise` template."""

    variant: Variant
    target: Target
    run: int
    band: int
    channels: int
    shape: CellShape

    @cached_property
    def conv(self) -> Correlation:
        return correlation(self.variant.task)

    @cached_property
    def dot(self) -> Dot:
        return _lane_dot(self.variant, self.target)

    @cached_property
    def cells(self) -> Cells:
        return Cells.of(self.conv, self.shape, self.dot.products)

    @cached_property
    def slices(self) -> ChannelSlices:
        return _slices(self.variant, self.target)

    @property
    def rows(self) -> int:
        return image_axes(self.conv)[-2].outputs

    @property
    def columns(self) -> int:
        return self.conv.axes[-1].outputs

    @cached_property
    def item_runs(self) -> int:
        """The runs of a row that one work item takes."""
        most = ceil_div(_WIDEST_ITEM, self.run)
        if is_open(self.columns):
            return most
        runs = ceil_div(self.columns, self.run)
        return ceil_div(runs, ceil_div(runs, most))

    @cached_property
    def item_slices(self) -> int:
        return min(ceil_div(self.channels, self.slices.width), self.slices.count)

    @property
    def blocks(self) -> int:
        return ceil_div(self.slices.count, self.item_slices)

    @property
    def item_rows(self) -> int:
        return self.band if is_open(self.rows) else min(self.band, self.rows)

    @cached_property
    def scratch_shape(self) -> tuple[int, ...]:
        """The cells of a work item, along each axis."""
        columns = greatest(least(self.item_runs * self.run, self.columns), 1)
        outputs = (1, *(1 for _ in self.cells.planes), self.item_rows, columns)
        return tuple(axis.cells_read(count) for axis, count in zip(self.cells.axes, outputs))

    # The rest is for fixed shapes.

    @property
    def planes(self) -> int:
        """The images, times the outputs along any axes before the rows."""
        return self.conv.pixels // (self.rows * self.columns)

    @property
    def items(self) -> int:
        pieces = ceil_div(self.columns, self.item_runs * self.run)
        return self.planes * ceil_div(self.rows, self.band) * pieces * self.blocks

    @property
    def item_bytes(self) -> int:
        """The size of a work item's cells and weights."""
        words = prod(self.scratch_shape) + prod(self.cells.weight_shape)
        return words * self.item_slices * self.slices.width * self.word_bytes

    @property
    def word_bytes(self) -> int:
        return self.dot.left.nbytes(self.dot.products)

    def estimate(self, workload: Workload) -> float:
        cells = self.cells
        vectors = self.slices.count * self.slices.vectors
        positions = self.planes * prod(axis.most_words for axis in cells.planes)
        for axis, extent, piece in (
            (cells.rows, self.rows, self.band),
            (cells.columns, self.columns, self.item_runs * self.run),
        ):
            positions *= sum(
                require_static(axis.cells_needed(size)) * count for size, count in tile_counts(extent, piece)
            )
        words = positions * cells.group.most_words * vectors
        interleaving = words * self.dot.products * fitted.CELL_MEMBER + positions * self.blocks * fitted.CELL_POSITION

        one_row = 0.0
        for length, count in self._runs_in_row(workload):
            one_row += count * (self.slices.count * self._run_cycles(length) + self.blocks * fitted.SLIDING_RUN)
        compute = interleaving + self.planes * self.rows * one_row + self.items * fitted.CELL_ITEM
        cycles = cost.overlapped(compute, self._memory_cycles(workload, words), fitted.STREAM_HIDDEN)
        cycles *= 1 + fitted.CELL_SCRATCH_OVERHEAD * self.item_bytes / self.target.l2_bytes
        largest_item = self.item_rows * min(self.item_runs * self.run, self.columns) * self.item_slices
        fill = self.conv.pixels * self.slices.count / (self.items * largest_item)
        cycles = cost.on_threads(workload, cycles, self.items, fill)
        has_patches = self.items > self.planes * self.blocks
        if cost.has_many_threads(workload) and self.variant.output.has_totals and has_patches:
            cycles += cost.barrier(cost.FEW_THREADS, workload.threads)  # one more stage adds up their totals
        return cycles

    def _runs_in_row(self, workload: Workload) -> list[tuple[int, int]]:
        """Return each length of run, and how many have it."""
        if not is_open(workload.kernel_variant.output.shape[-1]):
            return tile_counts(self.columns, self.run)
        runs = []
        rest = self.columns
        for length in (self.run, *SHORT_RUNS):
            count, rest = divmod(rest, length)
            runs.append((length, count))
        return runs

    def _run_cycles(self, length: int) -> float:
        """Return the time of one run, for one slice of channels."""
        axis = self.cells.columns
        products = sum(ceil_div(at * axis.stride % axis.step + axis.taps, axis.size) for at in range(length))
        weights = min(len(axis.shifts), length) * axis.most_words
        inputs = min(axis.cells_read(length), products)
        if axis.most_words > WIDEST_UNROLLED:
            inputs = min(ceil_div(length * axis.stride, axis.step), length) * axis.most_words

        multiplying = products / self.dot.per_cycle
        loading = (inputs + weights) * fitted.SLIDING_LOAD
        waiting = axis.most_words * self.dot.latency * fitted.SLIDING_LATENCY
        window_row = max(self.slices.vectors * max(multiplying, loading), waiting) + fitted.SLIDING_WINDOW_ROW
        window_rows = prod(outer.most_words for outer in self.cells.axes[:-1])
        return window_rows * window_row + self.slices.vectors * length * self._finishing + fitted.SLIDING_VECTOR

    @cached_property
    def _finishing(self) -> float:
        return epilogue_cycles(without_bias(self.variant, CHANNEL))

    def _memory_cycles(self, workload: Workload, words: int) -> float:
        element = workload.element_bytes
        moved = (self.variant.inputs[0].type.nbytes + self.variant.output.type.nbytes) / element
        streaming = cost.fetch(workload, moved, moved)
        if cost.has_many_threads(workload):  # other cores hold the tensors
            streaming = max(streaming, element * moved * fitted.L3_BYTE)
        if self.blocks > 1:  # short pieces defeat the prefetcher
            streaming *= 1 + fitted.SLIDING_JUMP / self.channels
        written_and_read = 2 * words * self.slices.lanes * self.word_bytes / element
        scratch = cost.fetch(workload, written_and_read, self.item_bytes / element)
        weights = self.slices.channels * prod(self.cells.weight_shape) * self.word_bytes / element
        waiting = cost.first_fetch(workload, weights)
        if self.blocks > 1:  # each block prefetches the next one's
            waiting *= 1 - fitted.PREFETCHED_WEIGHTS_HIDDEN * (1 - 1 / self.blocks)
        return streaming + scratch + waiting
