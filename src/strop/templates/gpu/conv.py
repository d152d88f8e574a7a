"""Convolution and transposed convolution on a GPU, as a product whose left matrix is never built."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, all_of, clamp, ravel, unravel, where, within
from strop.ir.loops import Array
from strop.templates.correlation import Correlation, correlation, is_convolution, is_depthwise
from strop.templates.gpu.product import (
    Batch,
    GpuProduct,
    Matrices,
    ProductSize,
    Reader,
    RowReader,
    in_panels,
    packed_panels,
)
from strop.templates.operands import CHANNEL, Operands

_ADDRESSING = 8  # instructions that find and check a tap along one axis


@dataclass(frozen=True)
class GpuConv(GpuProduct):
    template: ClassVar[str] = "gpu_conv"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or variant.has_blocks or not variant.inputs[1].constant:
            return False
        return not is_depthwise(variant.task) or correlation(variant.task).transposed

    @classmethod
    def product_size(cls, variant: Variant) -> ProductSize:
        conv = correlation(variant.task)
        return ProductSize(
            batch=(conv.groups, *conv.phase_shape),
            rows=conv.pixels,
            runs=prod(_padded_window(conv)),
            run=conv.channels,
            columns=conv.filters,
            run_is_contiguous=variant.inputs[0].strides[CHANNEL] == 1,
            addressing=_ADDRESSING * len(conv.axes),
        )

    def matrices(self, k: KernelBuilder, io: Operands) -> Matrices:
        return _ConvMatrices(k, io, self.product_size(io.variant), self.width)


class _ConvMatrices(Matrices):
    """A product for each group and phase, whose rows are pixels and whose runs are taps."""

    def __init__(self, k: KernelBuilder, io: Operands, size: ProductSize, width: int) -> None:
        self.k = k
        self.io = io
        self.size = size
        self.conv = correlation(io.variant.task)
        self.weights = packed_panels(k, io, _pack, (self.conv,), self.conv.matrices, size, width)

    def left(self, batch: Batch, row: Expr) -> RowReader:
        k = self.k
        conv = self.conv
        x = self.io.inputs[0]
        group, *phase = batch
        image, *position = unravel(row, conv.pixel_shape)
        corner = [
            k.let(at * axis.stride + k.lookup(axis.origins, axis_phase, "origin"))
            for at, axis, axis_phase in zip(position, conv.axes, phase)
        ]
        tap_counts = [k.lookup(axis.tap_counts, axis_phase, "taps") for axis, axis_phase in zip(conv.axes, phase)]

        def read_tap(number: Expr) -> Reader:
            """A tap that is outside the input, or that this phase lacks, loads the nearest pixel and gives zeros."""
            taps = unravel(number, conv.window)
            pixel = [k.let(first + tap * axis.dilation) for first, tap, axis in zip(corner, taps, conv.axes)]
            in_image = [within(at, axis.inputs) for at, axis in zip(pixel, conv.axes)]
            in_phase = [tap < count for tap, count in zip(taps, tap_counts)]
            is_inside = k.let(all_of(in_image + in_phase), "inside")
            nearest = [clamp(at, 0, axis.inputs - 1) for at, axis in zip(pixel, conv.axes)]
            start = k.pin(x.at(image, group * conv.channels, *nearest))
            stride = x.strides[CHANNEL]
            return lambda channel, lanes: where(is_inside, (start + channel * stride).load(lanes, stride), 0)

        return read_tap

    def right(self, batch: Batch, panel: Expr, step: Expr, column: Expr, lanes: int) -> Expr:
        return self.weights.at(ravel(batch, self.size.batch), panel, step, column).load(lanes)

    def finish(self, batch: Batch, row: Expr, column: Expr, value: Expr) -> None:
        group, *phase = batch
        image, *position = unravel(row, self.conv.pixel_shape)
        pixel = self.conv.output_pixel(position, phase)
        with self.k.when(self.conv.is_in_output(pixel)):
            self.io.finish([(value, (image, group * self.conv.filters + column, *pixel))], CHANNEL)


def _padded_window(conv: Correlation) -> list[int]:
    return [max(taps, 1) for taps in conv.window]


def _pack(weights: Array, conv: Correlation, width: int) -> Array:
    """Every phase gets the largest window, with zeros for the taps that it lacks."""
    phases = conv.phase_weights(weights)
    matrices = np.zeros((conv.groups, len(phases), *_padded_window(conv), conv.channels, conv.filters), weights.dtype)
    for number, phase in enumerate(phases):
        matrices[:, number][tuple(map(slice, phase.shape))] = phase
    return in_panels(matrices.reshape(conv.matrices, -1, conv.filters), width)
