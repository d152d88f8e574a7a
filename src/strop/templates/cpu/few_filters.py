"""Convolution of bytes with very few filters, such as the last layer of a network that makes a mask or a picture.

Weights with a zero point bring one too, whose single filter is all ones. A direct convolution puts filters along its
vectors, so one filter uses one lane. Here each lane takes another word of the patch, and the lanes are added last.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from strop.graph.task import Variant
from strop.ir import expr
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Index, cast, constant, with_lanes
from strop.ir.loops import Packing, Pointer
from strop.ir.sizes import Dim
from strop.ops.integer_products import IntegerConv
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates import cost, fitted
from strop.templates.correlation import correlation, is_integer_convolution
from strop.templates.cpu.padding import copy_cycles
from strop.templates.cpu.patches import Patches, conv_input, pack_filters
from strop.templates.cpu.pixel_tiles import TilesInRows
from strop.templates.cpu.words import Stretches, copied_dtype
from strop.templates.operands import Operands, dot_of, epilogue_cycles, has_dot
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import Panels
from strop.templates.template import Template, Workload, knob
from strop.templates.vectors import sums_of_each

_MOST_FILTERS = 8
_LEAST_ROW = 8  # inputs under one row of the window
_BLOCK = 256  # pixels in one work item
_FOLDING = 1.5  # cycles that each pixel's vector takes in `sums_of_each`


def _borders(workload: Workload) -> list[str]:
    return ["copy", "check"] if correlation(workload.task).is_padded else ["check"]


@dataclass(frozen=True)
class FewFilters(Template):
    """Convolution of bytes with few filters. Vectors lie along the channels, and their lanes are added at the end.

    for each block of pixels (parallel):
        for each tile of neighbours in a row, and each filter:
            for each tap and vector of channels: add its products to each pixel's vector
            add the lanes of each, finish and store
    """

    template: ClassVar[str] = "few_filters"
    handles_open_sizes: ClassVar[bool] = True

    border: Literal["copy", "check"] = knob(_borders, "pad a copy of the input, or check each tap")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, IntegerConv) or not is_integer_convolution(variant) or not has_dot(variant):
            return False
        conv = correlation(variant.task)
        return conv.groups == 1 and conv.filters <= _MOST_FILTERS and conv.channels * conv.window[-1] >= _LEAST_ROW

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        conv = correlation(io.variant.task)
        lanes = self._lanes(io.variant, io.target)
        source = conv_input(k, io, conv, self.border == "copy", lanes)
        assert source.stretches and source.zero is not None
        panels = Panels(source.stretches.depth(conv), conv.filters, width=1, lanes=1, dot=io.dot, has_totals=True)
        settings = (conv.without_images(), panels, source.run, source.stretches)
        weights = k.packed(1, Packing(pack_filters, settings, panels.size, io.dot.right))
        tiles = TilesInRows(conv, lanes, _BLOCK)

        for (block,) in k.parallel(tiles.blocks.count):
            patches = Patches(k, conv, source, group=0, phase=[0] * len(conv.axes))
            for pixels, _ in tiles.each_tile(k, block):
                image, *position = pixels[0]
                for number in k.loop(conv.filters, name="filter"):
                    panel = k.pin(weights + panels.offset(0, Span(number, 1)), "panel")
                    sums = _LaneSums(k, len(pixels), panel, io.dot, lanes)
                    patches.accumulate_words(sums, pixels, unroll=1)
                    centring = panels.totals(panel, 1, 0).load() * cast(source.zero, io.dot.accumulator)
                    io.finish([(sums.totals() - centring, (image, number, *position))], axis=len(position) + 1)

    def _lanes(self, variant: Variant, target: Target) -> int:
        """Return the lanes of the widest vector that a stretch of the patch fills. A tile has as many pixels."""
        dot = dot_of(variant, target)
        stretches = Stretches.of(correlation(variant.task), variant.inputs[0], dot, self.border == "copy")
        words = max(stretches.length // stretches.word, 2)
        return min(1 << (words.bit_length() - 1), target.lanes)

    def estimate(self, workload: Workload) -> float:
        variant = workload.variant
        dot = workload.dot
        conv = correlation(workload.task)
        lanes = self._lanes(variant, workload.target)
        stretches = Stretches.of(conv, variant.inputs[0], dot, self.border == "copy", lanes)
        blocks = TilesInRows(conv, lanes, _BLOCK).blocks
        vectors = stretches.depth(conv) // stretches.word

        # Each multiplication loads its own inputs, which lie in two cache lines unless the pixels are whole vectors.
        loading = fitted.LOAD * (2 if conv.channels % stretches.word else 1)
        multiplying = (2 if dot.inputs_as or dot.rows_at_once > 1 else 1) / dot.per_cycle
        a_pixel = vectors * (max(loading, multiplying) + fitted.SHARED_CORE_LOAD) + _FOLDING
        if conv.is_padded and not stretches.is_copied:
            a_pixel += prod(conv.window) * fitted.TAP_CHECK
        if variant.output.strides[-1] != 1:
            a_pixel += fitted.AUTO_STRIDED_STORE
        a_tile = max(blocks.tile * a_pixel, vectors * dot.latency) + fitted.TILE_START
        cycles = conv.filters * blocks.tiles * (a_tile + TOGETHER * epilogue_cycles(variant))
        inputs = workload.task.inputs[0].size
        cycles = cost.overlapped(cycles, cost.fetch(workload, inputs, inputs), fitted.REREAD_HIDDEN)
        cycles = cost.on_threads(workload, cycles + blocks.count * fitted.WORK_ITEM, blocks.count)
        return cycles + (copy_cycles(workload, copied_dtype(dot)) if stretches.is_copied else 0)


class _LaneSums:
    """A vector for each pixel of a tile, whose lanes hold parts of its sum."""

    def __init__(self, k: KernelBuilder, pixels: int, panel: Pointer, dot: Dot, lanes: int) -> None:
        self._k = k
        self._panel = panel
        self._dot = dot
        self._zero = with_lanes(constant(0, dot.accumulator), lanes)
        self._registers = [k.register(self._zero) for _ in range(pixels)]

    def accumulate(self, rows: Sequence[Pointer], steps: Index, stride: Dim, first: Index, unroll: int) -> None:
        """Like `Sums.accumulate`, for inputs that lie side by side and fill whole vectors."""
        k = self._k
        rows = [k.pin(row, "row") for row in rows]
        is_widened = rows[0].dtype != self._dot.left
        for span in k.tiles(steps, self._zero.lanes * self._dot.products, name="step"):
            weights = (self._panel + first + span.start).load(span.size)
            weights = k.let(cast(weights, rows[0].dtype) if is_widened else weights, "w")
            for row, register in zip(rows, self._registers, strict=True):
                k.assign(register, expr.dot((row + span.start).load(span.size), weights, register))

    def totals(self) -> Expr:
        """Return a vector with each pixel's sum."""
        filling = [self._zero] * (self._zero.lanes - len(self._registers))
        return with_lanes(sums_of_each(self._k, [*self._registers, *filling]), len(self._registers))
