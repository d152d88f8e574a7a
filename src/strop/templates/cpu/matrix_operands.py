"""Convolutions and matrix products in the one form that the `matrix` template computes: a batch of convolutions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import TRUE, Expr, constant, ravel, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View
from strop.ir.sizes import Dim
from strop.ops.matmul import AnyMatMul
from strop.templates.correlation import Axis, Correlation, correlation
from strop.templates.cpu.padding import padded_copy
from strop.templates.cpu.patch_rows import RowGrid
from strop.templates.operands import CHANNEL, Operands
from strop.templates.product import batched_product, row_start
from strop.templates.register_tile import Panels

_MERGED_FILTERS = 16  # small groups are merged until they fill a register
_MERGED_CHANNELS = 4


@lru_cache(maxsize=256)
def as_convolution(task: Task) -> Correlation:
    """Return the task's convolution. For a matrix product, the rows are the pixels, and each matrix is a group."""
    if not isinstance(task.op, AnyMatMul):
        return correlation(task).with_merged_groups(_MERGED_FILTERS, _MERGED_CHANNELS)
    product = batched_product(task)
    axes = tuple(Axis(size, size, 1, 1, (0,), ((0,),)) for size in product.row_shape)
    return Correlation(1, prod(product.batch_shape), product.depth, product.columns, axes, transposed=False)


def input_strides(variant: Variant) -> tuple[Dim, ...] | None:
    """Return the strides of the input's image, channel and pixel axes. With None, its channels are not contiguous."""
    x = variant.inputs[0]
    conv = as_convolution(variant.task)
    strides = x.strides
    if isinstance(variant.task.op, AnyMatMul):
        row_strides = (0,) * len(conv.axes) + x.strides[:-1]  # the input may lack the output's outer axes
        strides = (0, x.strides[-1], *row_strides[-len(conv.axes) :])
    return strides if strides[CHANNEL] == 1 or (conv.channels == 1 and conv.groups == 1) else None


def column_axis(variant: Variant) -> int:
    """Return the axis of the output along which the filters lie."""
    return len(variant.output.shape) - 1 if isinstance(variant.task.op, AnyMatMul) else CHANNEL


class MatrixOperands(ABC):
    """Where each product of the batch has its operands. A `batch` is an index into `batch_shape`."""

    batch_shape: tuple[Dim, ...]

    def __init__(self, k: KernelBuilder, io: Operands, grid: RowGrid) -> None:
        self.k = k
        self.io = io
        self.grid = grid
        self.conv = grid.conv
        self.column_axis = column_axis(io.variant)
        lanes = io.target.lanes
        self.panels = Panels(grid.steps * grid.step, self.conv.filters, lanes, lanes, dot=grid.dot, has_totals=True)
        self.panel_stride = replace(self.panels, columns=lanes).size

    @abstractmethod
    def inputs(self, batch: Sequence[Expr]) -> tuple[View, list[Expr]]:
        """Return the channels that a product reads, and where its first pixel has its first tap."""

    @abstractmethod
    def weights(self, batch: Sequence[Expr], first: Expr, end: Expr) -> Pointer:
        """Make the panels from `first` up to `end` ready, and return where the first of them starts."""

    @abstractmethod
    def output_index(self, batch: Sequence[Expr], pixel: Sequence[Expr], column: Expr) -> tuple[Expr, ...]:
        """Return where a result belongs."""

    def exists(self, index: Sequence[Expr]) -> Expr:
        """Return the condition that an `output_index` lies inside the output."""
        return TRUE

    def _packed_panel(self, start: Pointer, matrix: Expr, number: Expr) -> Pointer:
        return self.k.pin(start + self.panels.offset(matrix, Span(number * self.panels.width, self.panels.width)))


def matrix_operands(k: KernelBuilder, io: Operands, grid: RowGrid, most_panels: int) -> MatrixOperands:
    """`most_panels` is the number that one work item uses."""
    if isinstance(io.variant.task.op, AnyMatMul):
        return _ProductOperands(k, io, grid, most_panels)
    return _ConvOperands(k, io, grid)


class _ConvOperands(MatrixOperands):
    def __init__(self, k: KernelBuilder, io: Operands, grid: RowGrid) -> None:
        super().__init__(k, io, grid)
        conv = self.conv
        self.batch_shape = (conv.groups, *conv.phase_shape)
        settings = (replace(grid, conv=conv.without_images()), self.panels)
        self._weights = k.packed(1, Packing(_pack_filters, settings, conv.matrices * self.panels.size, grid.dot.right))
        self._x = io.inputs[0]
        self._margins: list[tuple[Dim, Dim]] = [(0, 0)] * len(conv.axes)
        if input_strides(io.variant) is None:
            self._margins = [axis.margins for axis in conv.axes]
            lanes = io.target.lanes_of(grid.dot.left)
            margins = [(0, 0), (0, 0), *self._margins]
            self._x = padded_copy(k, self._x, margins, lanes, io.zero_point, channels_last=True)

    def inputs(self, batch: Sequence[Expr]) -> tuple[View, list[Expr]]:
        conv = self.conv
        group, *phase = batch
        start = self._x.at(0, group * conv.channels, *(-before for before, _ in self._margins))
        sizes = (axis.inputs + sum(margin) for axis, margin in zip(conv.axes, self._margins))
        origins = [
            self.k.lookup(axis.origins, at, "origin") + before
            for axis, at, (before, _) in zip(conv.axes, phase, self._margins)
        ]
        return View(start, (conv.images, conv.channels, *sizes), self._x.strides), origins

    def weights(self, batch: Sequence[Expr], first: Expr, end: Expr) -> Pointer:
        return self._packed_panel(self._weights, ravel(batch, self.batch_shape), first)

    def output_index(self, batch: Sequence[Expr], pixel: Sequence[Expr], column: Expr) -> tuple[Expr, ...]:
        group, *phase = batch
        image, *position = pixel
        return (image, group * self.conv.filters + column, *self.conv.output_pixel(position, phase))

    def exists(self, index: Sequence[Expr]) -> Expr:
        return self.conv.is_in_output(index[2:])


def _pack_filters(weights: Array, grid: RowGrid, panels: Panels) -> Array:
    matrices = np.stack([grid.in_step_order(phase) for phase in grid.conv.phase_weights(weights)], axis=1)
    return panels.pack(matrices.reshape(-1, panels.depth, panels.columns))


class _ProductOperands(MatrixOperands):
    def __init__(self, k: KernelBuilder, io: Operands, grid: RowGrid, most_panels: int) -> None:
        super().__init__(k, io, grid)
        self._product = batched_product(io.variant.task)
        self.batch_shape = self._product.batch_shape
        self._b = io.inputs[1]
        self._is_packed = io.variant.inputs[1].constant
        if self._is_packed:
            size = prod(self._b.shape[:-2]) * self.panels.size
            self._weights = k.packed(1, Packing(_pack_matrices, (self.panels,), size, grid.dot.right))
        else:
            self._weights = k.scratch("panels", most_panels * self.panel_stride, "private", grid.dot.right)

    def inputs(self, batch: Sequence[Expr]) -> tuple[View, list[Expr]]:
        corner = [constant(0)] * len(self.conv.axes)
        strides = input_strides(self.io.variant)
        assert strides
        shape = (1, self.conv.channels, *self._product.row_shape)
        return View(row_start(self.io.inputs[0], (*batch, *corner)), shape, strides), corner

    def weights(self, batch: Sequence[Expr], first: Expr, end: Expr) -> Pointer:
        k = self.k
        b = self._b
        panels = self.panels
        matrix = self._product.matrix_of(b, batch)
        if self._is_packed:
            return self._packed_panel(self._weights, ravel(matrix, b.shape[:-2]), first)
        start = self._packed_panel(self._weights, constant(0), constant(0))
        word = panels.width * panels.products
        unpadded = replace(panels, depth=self.conv.channels)
        for number in k.loop(end, first, "panel"):
            panel = k.pin(start + (number - first) * self.panel_stride, "panel")
            for at in k.loop(panels.depth // panels.products, unpadded.padded_depth // panels.products, "word"):
                k.store(panel + at * word, with_lanes(constant(0, panel.dtype), word))
            for columns in k.masked_tile(panels.columns, panels.width, panels.lanes, number):
                unpadded.copy(k, b.at(*matrix, 0, 0), b.strides[-2:], columns, panel)
        return start

    def output_index(self, batch: Sequence[Expr], pixel: Sequence[Expr], column: Expr) -> tuple[Expr, ...]:
        return (*batch, *pixel[1:], column)


def _pack_matrices(b: Array, panels: Panels) -> Array:
    matrices = b.reshape(-1, *b.shape[-2:])
    return panels.pack(np.pad(matrices, [(0, 0), (0, panels.depth - matrices.shape[1]), (0, 0)]))
