"""Convolution and transposed convolution on a GPU, as a product whose left matrix is never built."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, all_of, clamp, ravel, unravel, where, within
from strop.ir.loops import Array
from strop.templates.correlation import Correlation, correlation, is_convolution, is_depthwise
from strop.templates.gpu.product import Batch, Extents, GpuProduct, Matrices, Reader, in_panels, packed_panels
from strop.templates.operands import CHANNEL, Operands


@dataclass(frozen=True)
class GpuConv(GpuProduct):
    template: ClassVar[str] = "gpu_conv"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or variant.has_blocks or not variant.inputs[1].constant:
            return False
        return not is_depthwise(variant.task) or correlation(variant.task).transposed

    @classmethod
    def extents(cls, variant: Variant) -> Extents:
        conv, is_contiguous = correlation(variant.task), variant.inputs[0].strides[CHANNEL] == 1
        taps, batch = prod(max(size, 1) for size in conv.window), (conv.groups, *conv.phase_shape)
        return Extents(batch, conv.pixels, taps, conv.channels, conv.filters, is_contiguous, 8 * len(conv.axes))

    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices:
        return _Patches(k, io, self.extents(io.variant), self.width)


class _Patches(Matrices):
    """A matrix for each group and phase, whose rows are pixels and whose runs are taps."""

    def __init__(self, k: KernelBuilder, io: Operands, size: Extents, width: int) -> None:
        self.k, self.io, self.size, self.conv = k, io, size, correlation(io.variant.task)
        self.weights = packed_panels(k, _pack, (self.conv,), self.conv.matrices, size, width)

    def left(self, batch: Batch, row: Expr) -> Callable[[Expr], Reader]:
        k, conv, x, (group, *phase) = self.k, self.conv, self.io.inputs[0], batch
        image, *position = unravel(row, conv.pixel_shape)
        axes = list(zip(conv.axes, phase))
        corner = [
            k.let(at * axis.stride + k.lookup(axis.origins, f, "origin")) for at, (axis, f) in zip(position, axes)
        ]
        counts = [k.lookup(axis.tap_counts, f, "taps") for axis, f in axes]

        def run(number: Expr) -> Reader:
            taps = unravel(number, conv.window)
            places = [k.let(first + tap * axis.dilation) for first, tap, axis in zip(corner, taps, conv.axes)]
            in_image = (within(at, axis.inputs) for at, axis in zip(places, conv.axes))
            inside = k.let(all_of((*in_image, *(tap < count for tap, count in zip(taps, counts)))), "inside")
            nearest = (clamp(at, 0, axis.inputs - 1) for at, axis in zip(places, conv.axes))
            start, stride = k.pin(x.at(image, group * conv.channels, *nearest)), x.strides[CHANNEL]
            return lambda channel, lanes: where(inside, (start + channel * stride).load(lanes, stride), 0)

        return run

    def right(self, batch: Batch, panel: Expr) -> Callable[[Expr], Reader]:
        matrix = ravel(batch, self.size.batch)
        return lambda step: lambda column, lanes: self.weights.at(matrix, panel, step, column).load(lanes)

    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None:
        (group, *phase), (image, *position), axes = batch, unravel(row, self.conv.pixel_shape), self.conv.axes
        pixel = [at * axis.phases + f for at, f, axis in zip(position, phase, axes)]
        with self.k.when(all_of(at < axis.outputs for at, axis in zip(pixel, axes) if axis.outputs % axis.phases)):
            self.io.finish([(value, (image, group * self.conv.filters + column, *pixel))], CHANNEL)


def _pack(weights: Array, conv: Correlation, width: int) -> Array:
    """Every phase gets the largest window, with zeros for the taps that it lacks."""
    phases, window = conv.phase_weights(weights), [max(size, 1) for size in conv.window]
    matrices = np.zeros((conv.groups, len(phases), *window, conv.channels, conv.filters), np.float32)
    for number, phase in enumerate(phases):
        matrices[:, number][tuple(map(slice, phase.shape))] = phase
    return in_panels(matrices.reshape(conv.matrices, -1, conv.filters), width)
