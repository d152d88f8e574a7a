"""Convolution and transposed convolution as a matrix product that reads input pixels in place.

The product's rows are output pixels, its columns are filters (output channels), and its depth is taps x channels.
A transposed convolution is one such product for each *phase* of its output; a plain one has a single phase.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FALSE, Expr, equal, minimum
from strop.ir.loops import View, ceil_div, round_up
from strop.ir.sizes import Dim, is_open, maybe
from strop.targets import Target
from strop.templates import cost
from strop.templates.correlation import Correlation, correlation, is_convolution, is_depthwise, is_integer_convolution
from strop.templates.cpu.direct_estimate import DirectEstimate
from strop.templates.cpu.direct_images import (
    far_images,
    has_dense_pixels,
    has_few_planes,
    next_inputs,
    planes_below,
    result_rows,
    share_of_pixels,
)
from strop.templates.cpu.direct_weights import gate_weights, gating_cycles, packed_weights
from strop.templates.cpu.patches import ConvInput, Patches, Pixel, conv_input
from strop.templates.cpu.pixel_tiles import (
    PixelTiles,
    TilesAcrossTwoRows,
    TilesInRows,
    divides_by_open_sizes,
    skips_padding,
)
from strop.templates.cpu.words import copied_dtype
from strop.templates.first_sums import FirstSums
from strop.templates.gates import apart_from_gate, gate_operand, ungated, ungated_workload
from strop.templates.operands import CHANNEL, Operands, dot_of, has_dot, has_plain_inputs, has_zero_point
from strop.templates.register_tile import (
    HALVES,
    HalvedSums,
    Panels,
    PrefetchSlot,
    RegisterTile,
    Sums,
    block_sizes,
    dividing_tiles,
    halved_panels,
    input_offset,
    narrowest_first,
    register_tiles,
    tiles_for_threads,
)
from strop.templates.template import Template, Workload, knob

_LEAST_BLOCK = 6  # pixels; one register tile
_MOST_BLOCK = 4096
_MOST_HALVED_VECTORS = 3  # of filters; with more, half a vector is too small a share


@lru_cache(maxsize=256)
def _product(variant: Variant, target: Target) -> Correlation:
    """Return the convolution as it is computed. On integers, small groups are merged."""
    conv = correlation(variant.task)
    if not has_zero_point(variant) or variant.has_blocks:  # a merged group might cross the end of a block
        return conv
    return conv.with_merged_groups(target.lanes, dot_of(variant, target).products)


def _tiles(workload: Workload) -> list[RegisterTile]:
    conv = _product(workload.variant, workload.target)
    tiles = tiles_for_threads(workload, conv.pixels, conv.filters)
    if _has_short_steps(workload):
        tiles += register_tiles(workload.target, conv.pixel_shape[-1], conv.filters, workload.dot)
    if any(_ahead(workload)):
        tiles += dividing_tiles(tiles, conv.pixels)
    if any(_halves(workload)):
        vectors = ceil_div(HALVES * conv.filters, workload.target.lanes)
        halved = register_tiles(workload.target, conv.pixels, HALVES * conv.filters, workload.dot)
        tiles += [tile for tile in halved if vectors % tile.vectors == 0]
    return narrowest_first(tiles)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(correlation(workload.task).pixels, least=_LEAST_BLOCK, most=_MOST_BLOCK)


def _borders(workload: Workload) -> list[str]:
    may_copy = correlation(workload.task).is_padded or copied_dtype(workload.dot) != workload.dot.left
    return ["copy", "check"] if may_copy else ["check"]


def _has_short_steps(workload: Workload) -> bool:
    """Whether it multiplies bytes, so quickly that even divisions by fixed sizes count."""
    conv = correlation(workload.task)
    has_rows = 1 < conv.pixel_shape[-1] < conv.pixels
    return has_zero_point(workload.variant) and has_rows and not conv.is_pointwise


def _in_rows(workload: Workload) -> list[bool]:
    return [False, True] if divides_by_open_sizes(workload) or _has_short_steps(workload) else [False]


def _can_halve(variant: Variant) -> bool:
    """Whether the steps of its sums are pairs of floats that lie side by side, and its weights are packed ahead."""
    x, weights, *_ = variant.inputs
    has_pairs = x.strides[CHANNEL] == 1 and correlation(variant.task).channels % HALVES == 0
    return has_plain_inputs(variant) and has_pairs and weights.constant and not variant.has_blocks


def _halves(workload: Workload) -> list[bool]:
    """Halves gain if the last vector of filters is half empty, or if a tile of one vector waits for its loads."""
    conv = correlation(workload.task)
    lanes = workload.target.lanes
    is_half_empty = 0 < conv.filters % lanes <= lanes // HALVES and conv.filters < _MOST_HALVED_VECTORS * lanes
    may_gain = (is_half_empty or conv.filters <= lanes) and conv.pixels > 1 and not workload.dot.by_lane
    return [False, True] if may_gain and _can_halve(workload.variant) else [False]


def _planes(workload: Workload) -> list[bool]:
    """A trial could not see the gain, since it finds its input in the cache. So there is no choice."""
    return [has_few_planes(workload.variant)]


def _ahead(workload: Workload) -> list[bool]:
    return [False] if has_zero_point(workload.variant) else cost.on_many_threads(workload)


@dataclass(frozen=True)
class DirectConv(Template):
    """Direct convolution. A tile of output pixels by output channels is summed in registers, from inputs
    that are read in place and weights that were packed in the order of their use.

    for each block of pixels, group, phase and panel of filters (parallel, by single tiles if `by_tile`):
        for each tile of pixels in the block:
            for each tap: accumulate over channels
            finish and store
    """

    template: ClassVar[str] = "direct"
    handles_open_sizes: ClassVar[bool] = True

    tile: RegisterTile = knob(_tiles, "pixels x vectors of filters held in registers")
    block: int = knob(_blocks, "pixels that use one weight panel before the next is taken")
    border: Literal["copy", "check"] = knob(_borders, "pad a copy of the input, or check each tap")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel, and on servers the next block, ahead")
    in_rows: bool = knob(_in_rows, "keep each tile inside one row, so that its pixels are easy to find", default=False)
    by_tile: bool = knob(cost.on_many_threads, "make each tile a work item, for equal shares", default=False)
    results: bool = knob(cost.on_many_threads, "fetch a tile's outputs and residuals during its sums", default=False)
    halves: bool = knob(_halves, "sum two channels at once, for half as many filters in a vector", default=False)
    planes: bool = knob(_planes, "fetch the next rows of a planar input with few channels ahead", default=False)
    ahead: bool = knob(_ahead, "fetch the next tile's inputs, and a first tile's own weights", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        gate = gate_operand(variant)
        if gate:  # it goes into the weights, which all images share
            return gate.shape[0] == 1 and cls.applies(ungated(variant))
        if is_integer_convolution(variant):
            return has_dot(variant)
        if not is_convolution(variant):
            return False
        return not is_depthwise(variant.task) or correlation(variant.task).transposed

    @classmethod
    def choices(cls, workload: Workload) -> dict[str, Sequence[Hashable]]:
        return super().choices(ungated_workload(workload))

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        with apart_from_gate(k, io) as (operands, gate):
            self._convolve(k, operands, gate)

    def _convolve(self, k: KernelBuilder, io: Operands, gate: View | None) -> None:
        conv = _product(io.variant, io.target)
        tiles = self._pixel_tiles(conv, io.variant)
        first_sums = FirstSums(k, io, CHANNEL)
        source = conv_input(k, io, conv, copies=self.border == "copy")
        panels = self._panels(io, conv, source)
        packed = packed_weights(k, io, conv, panels, source)
        weights = k.scratch("gated", panels.size, "private", packed.dtype) if gate else packed
        kind_of_sums = HalvedSums if self._is_halved(io.variant) else Sums
        prefetches_images = self._prefetches_images(conv, far_images(io.variant, io.target))
        is_copied = conv.is_padded and self.border == "copy"
        prefetches_planes = self.planes and has_few_planes(io.variant) and not is_copied

        panel_shape = (conv.groups, *conv.phase_shape, panels.count)
        for block, (group, *phase, panel_number), only in tiles.work_items(k, panel_shape, self.by_tile):
            if gate:
                with k.when(k.is_first_item()):
                    gate_weights(k, packed, gate, panels, weights)
            patches = Patches(k, conv, source, group, phase)
            skips: Expr = FALSE
            if source.zero is not None and skips_padding(conv, tiles):
                skips = k.let(equal(source.zero, input_offset(io.dot)), "skips")  # padding is then multiplied as 0
            for filters in k.tile(panels.columns, panels.width, panel_number):
                panel = k.pin(weights + panels.offset(conv.matrix(group, phase), filters), "panel")
                firsts = _first_filters(conv, panels, filters, io.target.lanes)
                channels = [group * conv.filters + first for first in firsts]
                starts = first_sums.of_panel(panel, panels, filters.size, channels) if panels.has_totals else []
                for pixels, slot in tiles.each_tile(k, block, only):
                    next_panel = slot if self.prefetch else None
                    next_block = []
                    if prefetches_images:
                        in_block = tiles.slot_in_block(slot, panel_number, panels.count)
                        after = tiles.pixel_after(block)
                        next_block = share_of_pixels(io, source.view, after, tiles.blocks.most_rows, in_block)
                    if prefetches_planes:
                        next_block += planes_below(io, pixels, panel_number, panels.count)
                    if self.ahead and has_dense_pixels(io.variant):
                        next_block += next_inputs(io, source.view, pixels)

                    is_cold = self._is_cold(k, slot) if self.ahead else None
                    results = None
                    if self.results:
                        results = result_rows(k, io, pixels, phase, Span(channels[0], filters.size), panels.depth)
                    shape = (len(pixels), filters.size)
                    sums = kind_of_sums(
                        k, shape, panel, panels, next_panel, io.target, next_block, wanted_rows=results, is_cold=is_cold
                    )
                    if starts:
                        sums.start_from(starts)
                        patches.accumulate_words(sums, pixels, self.unroll, skips)
                    else:
                        patches.accumulate(sums, pixels, self.unroll)
                    if isinstance(sums, HalvedSums):
                        sums.join()
                    finish_tile(k, first_sums.operands, sums, pixels, phase, channels)

    def _is_cold(self, k: KernelBuilder, slot: PrefetchSlot) -> Expr:
        """Whether a tile reads a panel that no earlier tile of its thread has read or prefetched."""
        starts_panel = equal(slot.number, 0)
        starts_thread = k.is_first_item() if self.by_tile else k.is_first_item() & starts_panel
        return k.let(starts_thread if self.prefetch else starts_thread | starts_panel, "is_cold")

    def _is_halved(self, variant: Variant) -> bool:
        return self.halves and _can_halve(variant)

    def _panels(self, io: Operands, conv: Correlation, source: ConvInput) -> Panels:
        lanes = io.target.lanes
        if self._is_halved(io.variant):
            return halved_panels(conv.depth, conv.filters, self.tile.vectors, lanes, io.dot)
        width = self.tile.vectors * lanes
        if not source.stretches:
            return Panels(conv.depth, conv.filters, width, lanes, dot=io.dot)
        # Part of a vector of bytes is slow to load and to store, so the last vector repeats some filters.
        columns = round_up(conv.filters, lanes) if conv.filters > lanes else conv.filters
        depth = source.stretches.depth(conv)
        return Panels(depth, columns, width, lanes, dot=io.dot, has_totals=source.zero is not None)

    def _pixel_tiles(self, conv: Correlation, variant: Variant) -> PixelTiles:
        width = conv.pixel_shape[-1]
        kind = PixelTiles
        if self.in_rows:
            kind = TilesInRows
        elif has_zero_point(variant) and not is_open(width) and self.tile.rows <= width and maybe(width < conv.pixels):
            kind = TilesAcrossTwoRows
        return kind(conv, self.tile.rows, self.block)

    def _prefetches_images(self, conv: Correlation, images: Dim) -> bool:
        has_next_block = maybe(self.block < conv.pixels)
        return self.prefetch and not self.ahead and has_next_block and conv.matrices == 1 and images != 0

    def traits(self, workload: Workload) -> dict[str, float]:
        return self._estimate_for(ungated_workload(workload)).traits()

    def estimate(self, workload: Workload) -> float:
        plain = ungated_workload(workload)
        cycles = self._estimate_for(plain).cycles()
        return cycles + gating_cycles(plain) if gate_operand(workload.variant) else cycles

    def _estimate_for(self, workload: Workload) -> DirectEstimate:
        variant = workload.variant
        conv = _product(variant, workload.target)
        return DirectEstimate(
            workload=workload,
            conv=conv,
            tiles=self._pixel_tiles(conv, variant),
            tile=self.tile,
            unroll=self.unroll,
            copies=self.border == "copy",
            prefetch=self.prefetch,
            prefetches_images=self._prefetches_images(conv, far_images(variant, workload.target)),
            in_rows=self.in_rows,
            by_tile=self.by_tile,
            results=self.results,
            ahead=self.ahead,
            is_halved=self._is_halved(variant),
        )


def _first_filters(conv: Correlation, panels: Panels, columns: Span, lanes: int) -> list[Expr]:
    """Return the filter in the first lane of each vector of a panel's results."""
    firsts = [columns.start + column for column in range(0, columns.size, lanes)]
    if panels.columns > conv.filters:
        firsts[-1] = minimum(firsts[-1], conv.filters - lanes)
    return firsts


def finish_tile(
    k: KernelBuilder, io: Operands, sums: Sums, pixels: Sequence[Pixel], phase: Sequence[Expr], channels: Sequence[Expr]
) -> None:
    """Apply the epilogue to a tile's sums, and store them. Each vector of a row starts at one of `channels`."""
    conv = correlation(io.variant.task)
    is_ragged = any(axis.is_ragged for axis in conv.axes)
    results = []
    for row, (image, *position) in enumerate(pixels):
        pixel = conv.output_pixel(position, phase)
        vectors = [(value, (image, channel, *pixel)) for channel, (_, value) in zip(channels, sums.row(row))]
        if is_ragged:
            with k.when(conv.is_in_output(pixel)):
                io.finish(vectors, CHANNEL)
        else:
            results += vectors
    io.finish(results, CHANNEL)
