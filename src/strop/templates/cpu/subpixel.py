"""Transposed convolution with few filters, such as the last layer of a decoder that makes a mask or a picture.

A direct convolution puts filters along its vectors, so one filter uses one lane. Here the phases of the output count
as more filters: one filter with a stride of 2x2 becomes a plain convolution with four. Their results are then
interleaved into rows of the output, along which the epilogue has whole vectors.

Along each axis, before the pads crop the output:

    output[position * stride + phase] = sum of input[position - t] * weights[phase + t * stride]
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd, prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, all_of, maximum, minimum, ravel, within
from strop.ir.loops import Array, Packing, Pointer, ceil_div, round_up
from strop.ops.conv import AnyConvTranspose
from strop.templates import cost, fitted
from strop.templates.correlation import Axis, Correlation, is_convolution, is_integer_convolution
from strop.templates.cpu.patches import Patches, conv_input, pack_filters
from strop.templates.cpu.words import Stretches
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles, has_dot
from strop.templates.register_tile import Panels, RegisterTile, Sums, product_cycles, register_tiles
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import SIDE_BY_SIDE, parts

_MOST_FILTERS = 8  # more fill at least half of the widest vector
_MOST_COLUMNS = 64  # filters x phases; each is stored by code of its own
_PIECE_TILES = 16  # register tiles in one work item; their results stay in the first-level cache
_UNROLL = 4


def _transposed_op(task: Task) -> AnyConvTranspose:
    assert isinstance(task.op, AnyConvTranspose)
    return task.op


@lru_cache(maxsize=256)
def _plain(task: Task) -> Correlation:
    """Return the plain convolution that gives every phase, at each position of which the pads leave something."""
    op = _transposed_op(task)
    x, weights = task.inputs[:2]
    axes = []
    for inputs, outputs, kernel, stride, pad in zip(
        x.shape[2:], task.output.shape[2:], weights.shape[2:], op.strides, op.pads
    ):
        taps = ceil_div(kernel, stride)
        first = pad // stride
        positions = ceil_div(outputs + pad, stride) - first
        axes.append(Axis(inputs, positions, 1, 1, (first - taps + 1,), (tuple(range(taps)),)))
    filters = weights.shape[1] * prod(op.strides)
    return Correlation(x.shape[0], 1, x.shape[CHANNEL], filters, tuple(axes), transposed=False)


def _tiles(workload: Workload) -> list[RegisterTile]:
    conv = _plain(workload.task)
    return register_tiles(workload.target, conv.pixel_shape[-1], conv.filters, workload.dot)


@dataclass(frozen=True)
class SubpixelConv(Template):
    """Transposed convolution with few filters. All phases of all filters are summed side by side in vectors,
    and then interleaved into rows of the output.

    for each image, row of positions and piece of that row (parallel):
        for each panel of filters and phases, and each tile of positions: accumulate, and interleave into scratch
        for each filter and row of the output: finish and store, in vectors along the row
    """

    template: ClassVar[str] = "subpixel"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "positions x vectors of filters and phases held in registers")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        op = variant.task.op
        if not isinstance(op, AnyConvTranspose) or not variant.inputs[1].constant:
            return False
        if not is_convolution(variant) and not (is_integer_convolution(variant) and has_dot(variant)):
            return False
        filters = variant.output.shape[CHANNEL]
        has_few_columns = filters <= _MOST_FILTERS and filters < filters * prod(op.strides) <= _MOST_COLUMNS
        return has_few_columns and op.groups == 1 and max(op.dilations) == 1

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = _transposed_op(io.variant.task)
        conv = _plain(io.variant.task)
        lanes = io.target.lanes
        source = conv_input(k, io, conv, copies=False)
        depth = source.stretches.depth(conv) if source.stretches else conv.depth
        has_zero = source.zero is not None
        panels = Panels(depth, conv.filters, self.tile.vectors * lanes, lanes, dot=io.dot, has_totals=has_zero)
        settings = (op.strides, conv.without_images(), panels, source.run, source.stretches)
        weights = k.packed(1, Packing(_pack, settings, panels.size, io.dot.right))
        piece_size = _PIECE_TILES * self.tile.rows
        rows = _OutputRows(k, io, piece_size)
        *row_shape, width = conv.pixel_shape

        for *row, piece in k.parallel(*row_shape, ceil_div(width, piece_size)):
            patches = Patches(k, conv, source, group=0, phase=[0] * len(conv.axes))
            first = piece * piece_size
            end_tile = minimum((piece + 1) * _PIECE_TILES, ceil_div(width, self.tile.rows))
            for columns in k.tiles(conv.filters, panels.width, name="panel"):
                panel = k.pin(weights + panels.offset(0, columns), "panel")
                for tile in k.tiles(width, self.tile.rows, piece * _PIECE_TILES, end_tile):
                    sums = Sums(k, (tile.size, columns.size), panel, panels, None, io.target)
                    if source.zero is not None:
                        sums.centre(source.zero)
                    patches.accumulate(sums, [(*row, at) for at in tile.indices()], _UNROLL)
                    rows.interleave(sums, tile.start - first, columns)
            rows.finish(row, first)

    def estimate(self, workload: Workload) -> float:
        task = workload.task
        conv = _plain(task)
        target = workload.target
        *row_shape, width = conv.pixel_shape
        items = prod(row_shape) * ceil_div(width, _PIECE_TILES * self.tile.rows)
        one_row = product_cycles(self.tile, target, width, conv.filters, conv.depth, _UNROLL, workload.dot)
        cycles = prod(row_shape) * one_row + items * fitted.WORK_ITEM
        if conv.is_padded:
            cycles += conv.pixels * prod(conv.window) * fitted.TAP_CHECK

        outputs = task.output.size
        cycles += outputs / gcd(_transposed_op(task).strides[-1], target.lanes) * fitted.AUTO_STRIDED_STORE
        cycles += outputs / target.lanes * epilogue_cycles(workload.variant)
        if workload.variant.output.strides[-1] != 1:
            cycles += outputs * fitted.AUTO_STRIDED_STORE
        return cost.on_threads(workload, cycles, items)


class _OutputRows:
    """Scratch for the rows of output that one work item makes: one for each filter and phase of the outer axes."""

    def __init__(self, k: KernelBuilder, io: Operands, positions: int) -> None:
        self.k = k
        self.io = io
        self.op = _transposed_op(io.variant.task)
        self.stride = self.op.strides[-1]
        self.shape = (io.output.shape[CHANNEL], *self.op.strides[:-1])
        self.length = positions * self.stride
        self.row_stride = round_up(self.length, io.target.lanes)
        self.start = k.scratch("rows", prod(self.shape) * self.row_stride, "private", io.dot.accumulator)

    def interleave(self, sums: Sums, position: Expr, columns: Span) -> None:
        """Store a tile whose first row is at `position` of the piece. A position's phases go side by side."""
        together = gcd(self.stride, self.io.target.lanes)
        start = self.k.pin(self.start + position * self.stride)
        for number in range(len(sums.registers)):
            for first_column, vector in sums.row(number):
                for part_number, part in enumerate(parts(vector, together)):
                    column = columns.start + first_column + part_number * together
                    offset = column // self.stride * self.row_stride + column % self.stride
                    self.k.store(start + number * self.stride + offset, part)

    def finish(self, row: Sequence[Expr], first_position: Expr) -> None:
        """Apply the epilogue to what the pads leave of each row, and store it. `row` is the image and its positions."""
        k = self.k
        image, *positions = row
        *outer_sizes, width = self.io.output.shape[2:]
        *outer_starts, start = (
            at * stride - pad % stride
            for at, stride, pad in zip((*positions, first_position), self.op.strides, self.op.pads)
        )
        first = k.let(maximum(start, 0), "first")
        count = k.let(maximum(minimum(start + self.length, width) - first, 0), "count")
        for channel, *phases in k.grid(self.shape, "row"):
            outer = [at + phase for at, phase in zip(outer_starts, phases)]
            values = k.pin(self.start + ravel((channel, *phases), self.shape) * self.row_stride + (first - start))
            with k.when(all_of(map(within, outer, outer_sizes))):
                self._finish_row(values, count, (image, channel, *outer), first)

    def _finish_row(self, values: Pointer, count: Expr, row: Sequence[Expr], first: Expr) -> None:
        lanes = self.io.target.lanes
        for span in self.k.masked_tiles(count, SIDE_BY_SIDE * lanes, lanes):
            results = []
            for offset in range(0, span.size, lanes):
                at = span.start + offset
                vector = (values + at).load(min(lanes, span.size - offset), 1, span.active)
                results.append((self.k.let(vector), (*row, first + at)))
            self.io.finish(results, len(row), span.active)


def _pack(
    weights: Array, strides: Sequence[int], conv: Correlation, panels: Panels, run: int, stretches: Stretches | None
) -> Array:
    """Pack the plain convolution's filters, which are ordered by filter and phase. Missing taps are zeros."""
    channels, filters, *kernel = weights.shape
    padded = np.pad(weights, [(0, 0), (0, 0), *((0, -size % stride) for size, stride in zip(kernel, strides))])
    split = padded.reshape(channels, filters, *(size for pair in zip(conv.window, strides) for size in pair))
    tap_axes = tuple(range(2, split.ndim, 2))
    phase_axes = tuple(range(3, split.ndim, 2))
    plain = np.flip(split, tap_axes).transpose(1, *phase_axes, 0, *tap_axes)
    return pack_filters(plain.reshape(conv.filters, channels, *conv.window), conv, panels, run, stretches)
