"""The template for Winograd convolution on a small image: its knobs, its error and its estimate.

A small image uses each weight only a few times. Winograd's large tiles would save the most multiplications, but they
make the weights four times as large, and the kernel then waits for memory. Here the weights are stored transformed
along the height alone. Their transform along the width takes a few operations on registers.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import product
from math import sqrt
from typing import ClassVar

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div
from strop.ir.substitution import has_open_sizes
from strop.templates import cost, fitted
from strop.templates.correlation import Axis, correlation, is_convolution
from strop.templates.cpu.cook_toom import MOST_POINTS, TRANSFORM_STEPS
from strop.templates.cpu.small_winograd.axis import AxisPlan, axis_plan, largest_size
from strop.templates.cpu.small_winograd.kernel import SmallWinogradKernel
from strop.templates.cpu.small_winograd.products import Segment, steps_a_turn, sweeps
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.register_tile import RegisterTile, tile_counts
from strop.templates.template import Template, Workload, knob

_MOST_OUTPUTS = 20  # along an axis. The code grows with it, and a larger image uses each weight often enough
_MOST_VECTORS = 2  # a wider register tile has so few positions that transforming its weights would take over
_WEIGHT_REGISTERS = 3  # for each vector of filters
_SPARE_REGISTERS = 2  # for an input and a coefficient


def _plans(task: Task, size: tuple[int, ...]) -> tuple[AxisPlan, AxisPlan]:
    down, across = correlation(task).axes
    return axis_plan(down, size[0]), axis_plan(across, size[-1])


def _sizes(workload: Workload) -> list[tuple[int, ...]]:
    return list(product(*map(_sizes_along, correlation(workload.task).axes)))


def _sizes_along(axis: Axis) -> list[int]:
    """Return the smallest size for each number of tiles."""
    sizes = range(min(2, axis.outputs), largest_size(axis) + 1)
    return sorted({ceil_div(axis.outputs, ceil_div(axis.outputs, size)) for size in sizes})


def _tiles(workload: Workload) -> list[RegisterTile]:
    target = workload.target
    conv = correlation(workload.task)
    tiles = []
    for vectors in range(1, min(ceil_div(conv.filters, target.lanes), _MOST_VECTORS) + 1):
        free = target.registers - _SPARE_REGISTERS - _WEIGHT_REGISTERS * vectors
        tallest = free // (vectors + 1) if workload.dot.by_lane else free // vectors
        tiles += [RegisterTile(rows, vectors) for rows in sorted({tallest * 7 // 8, tallest})]
    return tiles


@dataclass(frozen=True)
class SmallWinograd(Template):
    """Winograd convolution of a whole small image, with weights that are only half transformed at compile time.

    for each image and panel of filters (parallel):
        transform the image, unless this thread has just done so
        for each point along the height, and each register tile of positions:
            for each channel: transform the weights along the width, and multiply
        transform the products back, finish and store

    With `shared`, all images are transformed in a stage of their own.
    """

    template: ClassVar[str] = "small_winograd"
    is_exact: ClassVar[bool] = False
    handles_open_sizes: ClassVar[bool] = True

    size: tuple[int, ...] = knob(_sizes, "outputs of one Winograd tile, along the height and the width")
    tile: RegisterTile = knob(_tiles, "positions x vectors of filters held in registers")
    shared: bool = knob([False, True], "let threads share the transformed image, or each transform it for itself")
    ahead: bool = knob(cost.on_many_threads, "fetch the shared image and the first weights early", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or variant.has_blocks:
            return False
        if not variant.inputs[1].constant or variant.task.op.is_exact:
            return False
        conv = correlation(variant.task)
        if conv.transposed or conv.groups > 1 or len(conv.axes) != 2 or has_open_sizes(conv.axes):
            return False
        return all(map(_is_suitable, conv.axes))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        down, across = _plans(io.variant.task, self.size)
        SmallWinogradKernel(k, io, down, across, self.tile, self.shared, self.shared and self.ahead).emit()

    def code_key(self, workload: Workload) -> Hashable:
        return replace(self, ahead=self.shared and self.ahead)

    def error(self, workload: Workload) -> float:
        down, across = _plans(workload.task, self.size)
        steps = correlation(workload.task).channels + TRANSFORM_STEPS
        return workload.rounding_error * down.amplification * across.amplification * sqrt(steps)

    def work(self, workload: Workload) -> tuple[int, int]:
        conv = correlation(workload.task)
        down, across = _plans(workload.task, self.size)
        pairs = conv.channels * conv.filters
        weights = pairs * len(down.mixtures) * conv.window[-1]
        return 2 * conv.images * down.positions * across.positions * pairs, weights * workload.element_bytes

    def estimate(self, workload: Workload) -> float:
        conv = correlation(workload.task)
        lanes = workload.target.lanes
        down, across = _plans(workload.task, self.size)
        positions = conv.images * down.positions * across.positions
        inputs = positions * conv.channels
        held_inputs = inputs if self.shared else inputs // conv.images
        channel_vectors = ceil_div(conv.channels, lanes)
        filter_vectors = ceil_div(conv.filters, lanes)
        panels = ceil_div(filter_vectors, self.tile.vectors)

        first_stage = positions * channel_vectors * fitted.SMALL_WINOGRAD_INPUT
        first_stage += fitted.SCRATCH_WRITE_FETCHES * cost.fetch(workload, inputs, held_inputs)
        x = workload.variant.inputs[0]
        if x.strides[CHANNEL] > 1:  # each lane is loaded by itself
            first_stage += x.type.size * fitted.AUTO_STRIDED_LOADS

        second_stage = self._multiply_cycles(workload, down, across, held_inputs)
        second_stage += positions * filter_vectors * fitted.SMALL_WINOGRAD_OUTPUT
        second_stage += conv.pixels * filter_vectors * epilogue_cycles(workload.variant)
        readers = min(ceil_div(workload.threads, conv.images), panels)  # the threads that work on one image
        if not self.shared:
            preparing = first_stage + cost.exchange(workload, x.type.size)
            return cost.on_threads(workload, readers * preparing + second_stage, conv.images * panels)
        if cost.has_many_threads(workload):  # they all read the same lines, so each waits for only a part
            waiting = readers * inputs * workload.element_bytes * fitted.FOREIGN_ROW_BYTE
            second_stage += waiting * (1 - fitted.NEXT_INPUTS_HIDDEN) if self.ahead else waiting
        else:
            first_stage += cost.exchange(workload, inputs)  # the lines that a thread writes were last read by others
            second_stage += readers * cost.exchange(workload, inputs)
        first_elapsed = cost.on_threads(workload, first_stage, conv.images * channel_vectors)
        return first_elapsed + cost.on_threads(workload, second_stage, conv.images * panels) + cost.TIE_BREAK

    def _multiply_cycles(self, workload: Workload, down: AxisPlan, across: AxisPlan, held_inputs: int) -> float:
        conv = correlation(workload.task)
        lanes = workload.target.lanes
        filter_vectors = ceil_div(conv.filters, lanes)
        inputs = down.positions * across.positions * conv.channels
        slice_size = conv.channels * conv.window[-1] * self.tile.vectors * lanes
        weights = len(down.mixtures) * conv.channels * conv.window[-1] * filter_vectors * lanes

        cycles = 0.0
        taps_read = 0
        for alike in sweeps(down, across, self.tile.rows):
            for segment in alike.segments:
                taps_read += len(alike.points) * segment.taps * conv.channels * filter_vectors * lanes
                for vectors, panels in tile_counts(filter_vectors, self.tile.vectors):
                    one_tile = _tile_cycles(workload, segment, alike.height, vectors, conv.channels)
                    cycles += panels * len(alike.points) * one_tile

        # Each register tile reads its slice, and each panel reads all the inputs.
        rereading = cost.fetch(workload, taps_read, slice_size)
        panel_count = ceil_div(filter_vectors, self.tile.vectors)
        rereading += cost.fetch(workload, panel_count * inputs, held_inputs + 2 * slice_size)
        one_image = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        all_images = conv.images * one_image
        if not self.shared:  # each further image reads all the weights again
            reading = cost.fetch(workload, weights, weights + inputs)
            later_image = cost.overlapped(one_image, reading, fitted.PREFETCHED_WEIGHTS_HIDDEN)
            all_images = one_image + (conv.images - 1) * later_image
        return cost.with_first_fetch(workload, all_images, weights, conv.images, prefetch=True)


def _tile_cycles(workload: Workload, segment: Segment, height: int, vectors: int, channels: int) -> float:
    """Return the time of one register tile, with its operands in the first-level cache."""
    dot = workload.dot
    steps = steps_a_turn(dot, workload.target)
    rows = height * len(segment.positions)
    loads = rows / steps + segment.taps * vectors
    multiplying = (rows + segment.operations) * vectors / dot.per_cycle
    step_cycles = max(multiplying, loads * fitted.LOAD, dot.latency * (1 + fitted.LATENCY_OVERHEAD))
    load_stall = fitted.LOAD_STALL if workload.target.has_memory_operands else fitted.IN_ORDER_LOAD_STALL
    step_cycles += load_stall * loads + fitted.LOOP_TURN / steps
    return channels * step_cycles + fitted.TILE_START + rows * vectors


def _is_suitable(axis: Axis) -> bool:
    most_taps = ceil_div(axis.tap_counts[0], axis.stride)
    return axis.dilation == 1 and 1 < most_taps < MOST_POINTS and 0 < axis.outputs <= _MOST_OUTPUTS
