"""Depthwise convolution on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, all_of, clamp, constant, fma, ravel, where, with_lanes, within
from strop.ir.loops import Array, Packing, Pointer, Register, View, ceil_div
from strop.templates import fitted
from strop.templates.correlation import Axis, correlation, is_convolution, is_depthwise
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuTemplate
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.template import Workload, knob

_WIDEST = 13  # taps of a row, which are unrolled


@dataclass(frozen=True)
class GpuDepthwise(GpuTemplate):
    """Depthwise convolution. A thread holds a run of outputs along a row, one vector of channels each, and its
    neighbours hold the next channels.

    for each image, row, run of outputs and vector of channels (threads):
        for each row of the window inside the input: load each input once, for all outputs that use it
        finish and store
    """

    template: ClassVar[str] = "gpu_depthwise"

    lanes: int = knob(base.vector_widths, "channels in one vector, as far as they divide")
    run: int = knob([1, 2, 4, 7], "outputs along a row that one thread holds in registers")
    threads: int = knob(base.group_sizes, "in a work-group")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or variant.has_blocks or not variant.inputs[1].constant:
            return False
        conv = correlation(variant.task)
        return is_depthwise(variant.task) and not conv.transposed and conv.window[-1] <= _WIDEST

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        conv = correlation(io.variant.task)
        *row_axes, column_axis = conv.axes
        images, channels, *row_shape, columns = io.output.shape
        lanes = gcd(self.lanes, channels)
        run = min(self.run, columns)
        weights = k.packed(1, Packing(_pack, (), channels * prod(conv.window), io.variant.inputs[1].dtype))
        zero = with_lanes(constant(0, io.variant.task.output.dtype), lanes)

        k.group_size = base.group_within(self.threads, io.target)
        for image, *row, run_number, vector in k.parallel(
            images, *row_shape, ceil_div(columns, run), channels // lanes
        ):
            channel = vector * lanes
            outputs = Span(run_number * run, run)
            totals = [k.register(zero) for _ in range(run)]
            for taps in k.grid(conv.window[:-1], "tap"):
                input_row = [
                    k.let(at * axis.stride + axis.origins[0] + tap * axis.dilation)
                    for at, tap, axis in zip(row, taps, row_axes)
                ]
                with k.when(all_of(within(at, axis.inputs) for at, axis in zip(input_row, row_axes))):
                    row_weights = weights + ravel((*taps, 0), conv.window) * channels + channel
                    _add_row(k, io.inputs[0], (image, channel, *input_row), column_axis, row_weights, outputs, totals)
            for column, total in zip(outputs.indices(), totals):
                with k.when(column < columns):
                    io.finish([(total, (image, channel, *row, column))], CHANNEL)

    def estimate(self, workload: Workload) -> float:
        conv = correlation(workload.task)
        outputs = workload.task.output.size
        _, channels, *_, columns = workload.task.output.shape
        *window_rows, taps = conv.window
        lanes = gcd(self.lanes, channels)
        run = min(self.run, columns)
        operation = base.instructions(lanes, workload.target)

        inputs = min((run - 1) * conv.axes[-1].stride + taps, run * taps)
        window_row = run * taps * operation + (inputs + taps) * (fitted.GPU_MEMORY_ACCESS + operation)
        finishing = run * operation * int(2 * epilogue_cycles(workload.variant))  # a cycle is two instructions
        each = fitted.GPU_DEPTHWISE_START + prod(window_rows) * window_row + finishing
        threads = outputs // columns // lanes * ceil_div(columns, run)
        moved_bytes = 2 * outputs * workload.element_bytes
        cycles = base.stage_cycles(workload.target, ceil_div(threads, self.threads), self.threads, each, moved_bytes)
        return base.with_group_overhead(cycles, self.threads)


def _add_row(
    k: KernelBuilder, x: View, row: Sequence[Expr], axis: Axis, weights: Pointer, run: Span, totals: Sequence[Register]
) -> None:
    """Add one row of the window to each total of a run. `row` is the input's index along all axes but the last."""
    lanes = totals[0].lanes
    first_input = run.start * axis.stride + axis.origins[0]
    inputs: dict[int, Expr] = {}  # by distance from the first; each is loaded just before its first use
    for tap in range(axis.tap_counts[0]):
        weight = k.let((weights + tap * x.shape[CHANNEL]).load(lanes))
        for output, total in enumerate(totals):
            distance = output * axis.stride + tap * axis.dilation
            if distance not in inputs:
                column = first_input + distance
                nearest = x.load((*row, clamp(column, 0, axis.inputs - 1)), CHANNEL, lanes)
                inputs[distance] = k.let(where(within(column, axis.inputs), nearest, 0))
            k.assign(total, fma(inputs[distance], weight, total))


def _pack(weights: Array) -> Array:
    """Order the weights by tap, then channel."""
    return np.ascontiguousarray(weights.reshape(len(weights), -1).T)
