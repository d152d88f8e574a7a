"""Winograd convolution of bytes, for targets that have to multiply them as 16-bit integers anyway.

With at most four points along an axis, the transforms only add and subtract, once the filter's is doubled. Transformed
inputs and weights then fit 16 bits, and the result is exactly a power of two times the plain sum. A 3x3 window takes
16 multiplications for 2x2 outputs, where the direct way takes 36.

Transformed weights would take 3.6 times the memory. So they stay bytes, and each work item transforms those it needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import ClassVar

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import INT8, INT16, INT32, UINT8
from strop.ir.expr import Expr, Index, apply, cast, with_lanes
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.correlation import correlation, is_integer_convolution
from strop.templates.cpu.cook_toom import multiply
from strop.templates.cpu.separable import SeparableTransform
from strop.templates.cpu.winograd import tile_blocks
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_tiling import TiledAxis, WinogradTiling, weights_by_tap, winograd_tiling
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.register_tile import (
    Blocks,
    Panels,
    PrefetchRange,
    PrefetchSlot,
    RegisterTile,
    Sums,
    line_elements,
    product_cycles,
    product_traits,
    register_tiles,
)
from strop.templates.template import Template, Workload, knob

_POINTS = 4  # along an axis; with more, the transforms have other factors than 1 and 2
_LEAST_CHANNELS = 8
_LARGEST_PRODUCT = int(UINT8.max * -INT8.min)

# Cycles for one vector of one point. They come from counting instructions.
_INPUT_CYCLES = 4
_WEIGHT_CYCLES = 1.5
_OUTPUT_CYCLES = 3.5
_ADDRESS_CYCLES = 4  # for one point of a tile, however many vectors it has


def _tiling(task: Task) -> WinogradTiling:
    return winograd_tiling(task, tuple(_POINTS + 1 - TiledAxis(axis, 1).taps for axis in correlation(task).axes))


def _tiles(workload: Workload) -> list[RegisterTile]:
    tiling = _tiling(workload.task)
    return register_tiles(workload.target, tiling.tiles, tiling.conv.filters, workload.target.dot(INT16))


def _blocks(workload: Workload) -> list[int]:
    return tile_blocks(_tiling(workload.task).tiles)


def _unroll(target: Target) -> int:
    """Return the words in one turn of a sum: a whole register of inputs, or as few as keep LLVM from spilling."""
    return 4 if target.dot(INT16).by_lane else 2


@dataclass(frozen=True)
class IntegerWinograd(Template):
    """Winograd convolution of bytes. Tiles of the input and the weights are transformed into 16-bit integers, whose
    products give exactly the sums of the plain convolution in fewer multiplications.

    for each block of tiles and each group (parallel):
        transform the block's inputs
        for each phase and panel of filters:
            transform the panel's weights
            for each point of the transform: multiply, by register tiles
            transform the products back, finish and store

    With `shared`, all inputs are transformed in a stage of their own, and panels are work items too.
    """

    template: ClassVar[str] = "integer_winograd"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "Winograd tiles x vectors of filters held in registers")
    block: int = knob(_blocks, "Winograd tiles that are transformed and multiplied together")
    shared: bool = knob([False, True], "let threads share the transformed inputs and divide the filters")
    prefetch: bool = knob([False, True], "fetch the next panel's weights while this one is in use")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_integer_convolution(variant):
            return False
        x, weights = variant.inputs[:2]
        if weights.dtype != INT8 or x.strides[CHANNEL] != 1 or x.block:
            return False
        conv = correlation(variant.task)
        most_taps = max(TiledAxis(axis, 1).taps for axis in conv.axes)
        if conv.channels < _LEAST_CHANNELS or not 1 < most_taps < _POINTS:
            return False
        # Sums may wrap on the way, as long as each result fits before it is halved again.
        return conv.depth * _LARGEST_PRODUCT << _tiling(variant.task).passes <= INT32.max

    @classmethod
    def runs_on(cls, variant: Variant, target: Target) -> bool:
        """An instruction for bytes does twice the products of one for 16 bits, which leaves nothing to gain."""
        return target.dot(UINT8, INT8).inputs_as == INT16

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        _IntegerKernel(k, io, self).emit(self.shared)

    def work(self, workload: Workload) -> tuple[int, int]:
        tiling = _tiling(workload.task)
        products = tiling.conv.matrices * tiling.points * tiling.tiles * tiling.depth * tiling.conv.filters
        _, constant_bytes = super().work(workload)
        return 2 * products, constant_bytes

    def traits(self, workload: Workload) -> dict[str, float]:
        tiling = _tiling(workload.task)
        target = workload.target
        blocks = Blocks(tiling.tiles, self.tile.rows, self.block)
        traits = product_traits(workload, self.tile, blocks, tiling.depth, tiling.conv.filters, target.dot(INT16))
        return traits | {"block_in_l2": INT16.nbytes(tiling.points * blocks.most_rows * tiling.depth) / target.l2_bytes}

    def estimate(self, workload: Workload) -> float:
        tiling = _tiling(workload.task)
        conv = tiling.conv
        blocks = Blocks(tiling.tiles, self.tile.rows, self.block)
        panels = conv.matrices * ceil_div(conv.filters, self.tile.vectors * workload.target.lanes)

        input_points = conv.groups * tiling.tiles * tiling.points * prod(tiling.input_phases)
        input_vectors = ceil_div(conv.channels, workload.target.lanes_of(INT16))
        first_part = input_points * (input_vectors * _INPUT_CYCLES + _ADDRESS_CYCLES)
        second_part = self._panel_cycles(workload, tiling, blocks, panels)
        if self.shared:
            spectra_bytes = INT16.nbytes(input_points * conv.channels)
            second_part += cost.exchange(workload, spectra_bytes) + cost.fetch(workload, spectra_bytes, spectra_bytes)
            first_stage = cost.on_threads(workload, first_part, tiling.tiles * conv.groups)
            return first_stage + cost.on_threads(workload, second_part, blocks.count * panels) + cost.TIE_BREAK
        return cost.on_threads(workload, first_part + second_part, blocks.count * conv.groups)

    def _panel_cycles(self, workload: Workload, tiling: WinogradTiling, blocks: Blocks, panels: int) -> float:
        """Return the time to transform the weights, to multiply, and to transform back. `cost` counts in bytes here."""
        conv = tiling.conv
        target = workload.target
        width = self.tile.vectors * target.lanes
        products = conv.matrices * tiling.points
        vectors = ceil_div(conv.filters, target.lanes)
        cycles = products * product_cycles(
            self.tile, target, tiling.tiles, conv.filters, tiling.depth, _unroll(target), target.dot(INT16)
        )
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD

        # Each panel reads its block's transformed inputs again, and passes its weights and products through scratch.
        block_bytes = INT16.nbytes(tiling.points * blocks.most_rows * tiling.depth)
        weight_bytes = INT16.nbytes(tiling.points * tiling.depth * width)
        product_bytes = INT32.nbytes(tiling.points * blocks.most_rows * width)
        footprint = block_bytes + weight_bytes + product_bytes
        reading = cost.fetch(workload, panels * blocks.count * footprint, footprint)
        cycles = cost.overlapped(cycles, reading, fitted.WINOGRAD_INPUTS_HIDDEN)

        cycles += blocks.count * products * vectors * tiling.depth / 2 * _WEIGHT_CYCLES
        cycles += products * tiling.tiles * vectors * _OUTPUT_CYCLES
        cycles += panels * tiling.tiles * tiling.points * _ADDRESS_CYCLES
        cycles += workload.task.output.size / min(target.lanes, conv.filters) * epilogue_cycles(workload.variant)
        return cost.with_first_fetch(workload, cycles, workload.task.inputs[1].size, blocks.count, self.prefetch)


class _IntegerKernel(WinogradKernel):
    chunk = 128

    def __init__(self, k: KernelBuilder, io: Operands, schedule: IntegerWinograd) -> None:
        tiling = _tiling(io.variant.task)
        target = io.target
        self._taps = prod(axis.taps for axis in tiling.axes)
        super().__init__(k, io, tiling, target.dot(INT16), schedule.tile, schedule.block, schedule.prefetch, INT32)
        self.unroll = _unroll(target)
        self.input_transform = SeparableTransform(k, target.lanes_of(INT16), tiling.point_shape, self.chunk, INT16)
        self._zero = io.inputs[2].start
        self._zeros = k.scratch("padding", self.chunk, "private", UINT8)
        # One more cache line keeps the points' panels out of each other's sets.
        self._point_size = self.panels.padded_depth * self.panels.width + line_elements(INT16)
        self._transformed = k.scratch("weights", tiling.points * self._point_size, "private", INT16)
        self._next_weights = PrefetchRange(self.weights, 0)

    def transform_input(self, tile: Expr, group: Expr, inputs: View, row: Expr) -> None:
        self.k.store(self._zeros, with_lanes(self.k.parameter(self._zero), self.chunk))
        super().transform_input(tile, group, inputs, row)

    def _padding(self, channels: int) -> Pointer:
        return self._zeros

    def _as_input(self, loaded: Expr) -> Expr:
        return cast(loaded, INT16) - cast(self.k.parameter(self._zero), INT16)

    def _as_output(self, transformed: Expr) -> Expr:
        return apply("shr", transformed, self.tiling.passes)

    def _packing(self) -> Packing:
        count = self.conv.matrices * self._taps * self.panels.size
        return Packing(_pack, (self.tiling.without_images(), self._tap_panels), count, INT8)

    @property
    def _tap_panels(self) -> Panels:
        """The panels of the weights as they are stored. Each has the steps of one tap after those of the last."""
        return replace(self.panels, depth=self._taps * self.panels.padded_depth)

    def _panels_of(self, matrix: Index, filters: Span) -> tuple[Pointer, int]:
        """Transform the weights into scratch. The panels of all taps are alike, so this goes vector by vector."""
        k = self.k
        stored = k.pin(self.weights + self._tap_panels.offset(matrix, filters))
        tap_size = self.panels.padded_depth * round_up(filters.size, self.lanes)
        for span in k.tiles(tap_size, self.input_transform.lanes, name="weights"):
            taps = [(stored + tap * tap_size + span.start).load(span.size) for tap in range(self._taps)]
            for point, vector in enumerate(self._to_points([cast(tap, INT16) for tap in taps], self.tiling.axes)):
                k.store(self._transformed + point * self._point_size + span.start, vector)
        self._next_weights = PrefetchRange(stored + self._taps * tap_size, self._taps * tap_size)
        return self._transformed, self._point_size

    def _to_points(self, taps: Sequence[Expr], axes: Sequence[TiledAxis]) -> Iterator[Expr]:
        """Yield the transform of a window's weights. Each point is asked for late, so that few are in registers."""
        if not axes:
            yield from taps
            return
        axis, *inner_axes = axes
        scale = 2 if axis.taps > 1 else 1
        matrix = tuple(tuple(round(scale * factor) for factor in row) for row in axis.transform.filter)
        inner = len(taps) // axis.taps
        held = [self.k.let(tap) for tap in taps]
        lines = [multiply(matrix, held[start::inner]) for start in range(inner)]
        for point in zip(*lines):
            yield from self._to_points(point, inner_axes)

    def _sums(
        self, shape: tuple[int, int], panel: Pointer, point: Expr, slot: PrefetchSlot, wanted: list[PrefetchRange]
    ) -> Sums:
        start, size = self._next_weights
        share = ceil_div(size, self.tiling.points)
        weights = [PrefetchRange(start + point * share, share)] if self.prefetch else []
        return Sums(self.k, shape, panel, self.panels, None, self.io.target, weights + wanted)


def _pack(weights: Array, tiling: WinogradTiling, panels: Panels) -> Array:
    matrices = tiling.conv.matrices
    by_tap = weights_by_tap(weights, tiling).reshape(matrices, -1, tiling.depth, tiling.conv.filters)
    in_whole_words = np.pad(by_tap, [(0, 0), (0, 0), (0, -tiling.depth % panels.products), (0, 0)])
    return panels.pack(in_whole_words.reshape(matrices, panels.depth, -1))
