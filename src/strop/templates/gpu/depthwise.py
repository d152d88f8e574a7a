"""Depthwise convolution on a GPU."""

from dataclasses import dataclass
from math import gcd, prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT, Expr, all_of, clamp, constant, fma, ravel, where, with_lanes, within
from strop.ir.loops import Array, Packing, ceil_div
from strop.templates.correlation import correlation, is_convolution, is_depthwise
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuSchedule
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.template import Workload, knob

_WIDEST = 13  # taps of a row, which are unrolled


@dataclass(frozen=True)
class GpuDepthwise(GpuSchedule):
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
        conv, x, (images, channels, *rows, columns) = correlation(io.variant.task), io.inputs[0], io.output.shape
        (*down, along), lanes, run = conv.axes, gcd(self.lanes, channels), min(self.run, columns)
        weights = k.packed(1, Packing(_pack, (), channels * prod(conv.window)))
        k.group_size = base.group_within(self.threads, io.target)
        for image, *row, number, vector in k.parallel(images, *rows, ceil_div(columns, run), channels // lanes):
            channel, first = vector * lanes, number * run * along.stride + along.origins[0]
            totals = [k.register(with_lanes(constant(0, FLOAT), lanes)) for _ in range(run)]
            for taps in k.grid(conv.window[:-1], "tap"):
                line = [k.let(at * a.stride + a.origins[0] + tap * a.dilation) for at, tap, a in zip(row, taps, down)]
                with k.when(all_of(within(at, axis.inputs) for at, axis in zip(line, down))):
                    inputs: dict[int, Expr] = {}
                    for tap in range(conv.window[-1]):
                        factor = k.let((weights + ravel((*taps, tap), conv.window) * channels + channel).load(lanes))
                        for output, total in enumerate(totals):
                            if (offset := output * along.stride + tap * along.dilation) not in inputs:
                                index = (image, channel, *line, clamp(first + offset, 0, along.inputs - 1))
                                value = where(within(first + offset, along.inputs), x.load(index, CHANNEL, lanes), 0)
                                inputs[offset] = k.let(value)
                            k.assign(total, fma(inputs[offset], factor, total))
            for output, total in enumerate(totals):
                with k.when(number * run + output < columns):
                    io.finish([(total, (image, channel, *row, number * run + output))], CHANNEL)

    def estimate(self, workload: Workload) -> float:
        conv, size = correlation(workload.task), workload.task.output.size
        _, channels, *_, columns = workload.task.output.shape
        lanes, run, (*rows, taps) = gcd(self.lanes, channels), min(self.run, columns), conv.window
        wide = base.instructions(lanes, workload.target)
        loads = min((run - 1) * conv.axes[-1].stride + taps, run * taps)
        each = prod(rows) * (run * taps * wide + (loads + taps) * (base.MEMORY_ACCESS + wide))
        each += 20 + run * wide * int(2 * epilogue_cycles(workload.variant))
        threads = size // columns // lanes * ceil_div(columns, run)
        cycles = base.stage_cycles(workload.target, ceil_div(threads, self.threads), self.threads, each, 2 * size)
        return cycles * (1 if self.threads == base.USUAL_GROUP else 1.01)


def _pack(weights: Array) -> Array:
    return np.ascontiguousarray(weights.reshape(len(weights), -1).T)
