"""Direct convolution of float32 in a narrow precision. Each thread rounds the inputs that it is about to multiply."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import INDEX
from strop.ir.expr import Expr, all_of, equal, maximum, minimum, static, unravel
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, is_open
from strop.templates import cost
from strop.templates.correlation import Correlation, correlation, is_convolution, is_depthwise
from strop.templates.cpu.bands import Bands, row_axis
from strop.templates.cpu.direct import finish_tile
from strop.templates.cpu.direct_images import can_prefetch_images, result_rows, share_of_pixels
from strop.templates.cpu.patches import Pixel, filter_matrices
from strop.templates.cpu.pixel_tiles import PixelTiles
from strop.templates.cpu.rounded_bands import FEW_CHANNELS, RoundedBands, window_rounding
from strop.templates.cpu.rounded_direct_estimate import RoundedDirectEstimate
from strop.templates.cpu.words import Stretches
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import (
    Blocks,
    Panels,
    PrefetchRange,
    PrefetchSlot,
    RegisterTile,
    Sums,
    block_sizes,
    narrowest_first,
    product_traits,
    tiles_for_threads,
)
from strop.templates.rounding import (
    MOST_DEPTH,
    ROUNDED_PRECISIONS,
    RoundedPanels,
    RoundedRows,
    Rounding,
    RowReader,
    rounding_of,
)
from strop.templates.template import Template, Workload, knob

_LEAST_BLOCK = 6  # pixels; one register tile
_MOST_BLOCK = 4096
_LONGEST_WORD = 8  # inputs, on any target


def _scales_each_pixel(variant: Variant) -> bool:
    """Whether all the phases of a position read one and the same pixel, whose channels lie side by side."""
    conv = correlation(variant.task)
    x = variant.inputs[0]
    has_one_tap = all(set(axis.tap_counts) == {1} and len(set(axis.origins)) == 1 for axis in conv.axes)
    return has_one_tap and not conv.is_padded and (x.strides[CHANNEL] == 1 or bool(x.block))


def _tiles(workload: Workload) -> list[RegisterTile]:
    conv = correlation(workload.task)
    _, *image = conv.pixel_shape
    lines = [conv.pixels] if _scales_each_pixel(workload.variant) else [prod(image), image[-1]]
    return narrowest_first(tile for line in lines for tile in tiles_for_threads(workload, line, conv.filters))


def _blocks(workload: Workload) -> list[int]:
    conv = correlation(workload.task)
    if _scales_each_pixel(workload.variant):
        return block_sizes(conv.pixels, least=_LEAST_BLOCK, most=_MOST_BLOCK)
    height, *row_shape = conv.pixel_shape[1 + row_axis(conv) :]
    row = prod(row_shape)
    heights = block_sizes(height, least=ceil_div(_LEAST_BLOCK, row), most=max(_MOST_BLOCK // row, 4))
    return [rows * row for rows in heights]


def _in_rows(workload: Workload) -> list[bool]:
    conv = correlation(workload.task)
    has_rows = row_axis(conv) < len(conv.axes) - 1
    return [False, True] if has_rows and not _scales_each_pixel(workload.variant) else [False]


@dataclass(frozen=True)
class RoundedConv(Template):
    """Direct convolution in a narrow precision. A block of inputs is rounded into the cache, and multiplied by
    filters that were rounded as they were packed. Under a window of one tap each pixel has a scale. Under a larger
    one, a block is a band of rows of one image, and has one scale.

    for each block of pixels, group, phase and panel of filters (parallel):
        if this thread does not hold the block's inputs yet: round them
        for each tile of pixels in the block:
            for each tap: accumulate over channels
            scale back, finish and store
    """

    template: ClassVar[str] = "rounded_direct"
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = ROUNDED_PRECISIONS

    tile: RegisterTile = knob(_tiles, "pixels x vectors of filters held in registers")
    block: int = knob(_blocks, "pixels whose inputs are rounded together, and use one weight panel after another")
    unroll: int = knob([2, 4], "words of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel and the next block ahead")
    in_rows: bool = knob(_in_rows, "keep each tile inside one row, so that its pixels are easy to find")
    results: bool = knob(cost.on_many_threads, "fetch a tile's outputs and residuals during its sums", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        task = variant.task
        if not task.precision or not is_convolution(variant) or not variant.inputs[1].constant:
            return False
        conv = correlation(task)
        most_steps = prod(conv.window) * round_up(conv.channels, _LONGEST_WORD)
        return not is_depthwise(task) and most_steps <= MOST_DEPTH

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        if _scales_each_pixel(io.variant):
            self._emit_pixels(k, io)
        else:
            self._emit_bands(k, io)

    def _emit_pixels(self, k: KernelBuilder, io: Operands) -> None:
        conv = correlation(io.variant.task)
        tiles = PixelTiles(conv, self.tile.rows, self.block)
        blocks = tiles.blocks
        rounding = rounding_of(io.dot)
        weights = _Weights(k, io, rounding, self.tile.vectors, Stretches.of_codes(conv, io.dot))
        panels = weights.panels
        rows = RoundedRows(k, rounding, io.target.lanes, blocks.most_rows, conv.channels)
        depth = panels.depth  # the code of 0 fills each row's last word

        items = (blocks.count, conv.groups, *conv.phase_shape, panels.count)
        for block, group, *phase, panel_number in k.parallel(*items):
            first, end = blocks.rows(block)
            if is_open(conv.pixels):  # the last tile is moved back, and may leave its block
                first = maximum(minimum(first, conv.pixels - blocks.tile), 0)
            first = k.let(first, "first")
            with _when_new(k, block * conv.groups + group, [*phase, panel_number]):
                rows.round(0, end - first, lambda row: _reader(k, io.inputs[0], conv, group, first + row))
            for panel, scales, filters, channels in weights.panel(group, phase, panel_number):
                for tile, slot in blocks.overlapping_tiles(k, block):
                    wanted = []
                    if self.prefetch and can_prefetch_images(io.variant, blocks.count):
                        in_block = tiles.slot_in_block(slot, panel_number, panels.count)
                        wanted = share_of_pixels(io, io.inputs[0], tiles.pixel_after(block), blocks.most_rows, in_block)
                    pixels: list[Pixel] = [unravel(at, conv.pixel_shape) for at in tile.indices()]
                    sums = self._sums(k, io, pixels, phase, Span(channels[0], filters), panel, panels, slot, wanted)
                    slots = Span(k.let(tile.start - first, "slot"), tile.size).indices()
                    rows.centre(sums, slots)
                    sums.accumulate([rows.codes(at) for at in slots], depth, 1, 0, self.unroll)
                    rows.scale_back(sums, slots, scales)
                    finish_tile(k, io, sums, pixels, phase, channels)

    def _emit_bands(self, k: KernelBuilder, io: Operands) -> None:
        conv = correlation(io.variant.task)
        bands = Bands(conv, self.tile.rows, self.block, self.in_rows)
        rounding = window_rounding(conv, io.dot)
        weights = _Weights(k, io, rounding, self.tile.vectors, Stretches.of_codes(conv, io.dot))
        panels = weights.panels
        inputs = RoundedBands(k, io, bands)

        for band, group, *phase, panel_number in k.parallel(bands.count, conv.groups, *conv.phase_shape, panels.count):
            with _when_new(k, band * conv.groups + group, [*phase, panel_number]):
                inputs.round(band, group)
            is_finite = k.let(inputs.is_finite, "is_finite")
            for panel, scales, filters, channels in weights.panel(group, phase, panel_number):
                with k.when(is_finite):
                    patches = inputs.patches(band, phase)
                    for pixels, slot in bands.each_tile(k, band):
                        wanted = []
                        if self.prefetch and can_prefetch_images(io.variant, bands.count):
                            in_band = PrefetchSlot(panel_number * slot.of + slot.number, panels.count * slot.of)
                            after = bands.first_pixel(band + 1)
                            wanted = share_of_pixels(io, io.inputs[0], after, bands.most_pixels, in_band)
                            wanted += _share_of_planes(io.inputs[0], conv, after, bands.most_pixels, in_band)
                        sums = self._sums(k, io, pixels, phase, Span(channels[0], filters), panel, panels, slot, wanted)
                        inputs.multiply(sums, patches, pixels, scales, self.unroll)
                        finish_tile(k, io, sums, pixels, phase, channels)
                with k.when(~is_finite):
                    for pixel, sums in inputs.in_floats(band, phase, panel, panels, filters, scales):
                        finish_tile(k, io, sums, [pixel], phase, channels)

    def _sums(
        self,
        k: KernelBuilder,
        io: Operands,
        pixels: Sequence[Pixel],
        phase: Sequence[Expr],
        channels: Span,
        panel: Pointer,
        panels: Panels,
        slot: PrefetchSlot,
        wanted: Sequence[PrefetchRange],
    ) -> Sums:
        results = result_rows(k, io, pixels, phase, channels, panels.depth) if self.results else None
        next_panel = slot if self.prefetch else None
        return Sums(k, (len(pixels), channels.size), panel, panels, next_panel, io.target, wanted, wanted_rows=results)

    def traits(self, workload: Workload) -> dict[str, float]:
        conv = correlation(workload.task)
        blocks = Blocks(conv.pixels, self.tile.rows, self.block)
        return product_traits(workload, self.tile, blocks, conv.depth, conv.filters, workload.dot)

    def estimate(self, workload: Workload) -> float:
        estimate = RoundedDirectEstimate(
            workload=workload,
            scales_each_pixel=_scales_each_pixel(workload.variant),
            tile=self.tile,
            block=self.block,
            unroll=self.unroll,
            prefetch=self.prefetch,
            in_rows=self.in_rows,
            results=self.results,
        )
        return estimate.cycles()


@contextmanager
def _when_new(k: KernelBuilder, block: Expr, part: Sequence[Expr]) -> Iterator[None]:
    """Run the body unless this thread's last work item had the same block. `part` is the item's index in the block."""
    if k.runs_items_in_order or all(static(at) == 0 for at in part):
        with k.when(all_of(at < 1 for at in part)):
            yield
        return
    last = k.scratch("block", 1, "private", INDEX)
    with k.when(k.is_first_item() | ~equal(last.load(), block)):
        k.store(last, block)
        yield


def _share_of_planes(x: View, conv: Correlation, first: Pixel, count: Dim, slot: PrefetchSlot) -> list[PrefetchRange]:
    """Like `share_of_pixels`, for the planar input of a first layer."""
    if x.strides[-1] != 1 or not 1 < conv.channels <= FEW_CHANNELS:
        return []
    image, *position = first
    source = [at * axis.stride for at, axis in zip(position, conv.axes)]
    share = ceil_div(count * prod(axis.stride for axis in conv.axes), slot.of)
    return [PrefetchRange(x.at(image, plane, *source) + slot.number * share, share) for plane in range(conv.channels)]


def _reader(k: KernelBuilder, x: View, conv: Correlation, group: Expr, number: Expr) -> RowReader:
    """Return the reader of the one pixel of input under a position."""
    image, *position = unravel(number, conv.pixel_shape)
    source = [at * axis.stride + axis.origins[0] for at, axis in zip(position, conv.axes)]
    start = k.pin(x.at(image, group * conv.channels, *source), "pixel")
    pixel = View(start, (1, conv.channels), (0, x.strides[CHANNEL]), x.block)
    return lambda steps: pixel.load((0, steps.start), CHANNEL, steps.size, steps.active)


class _Weights:
    """The filters' codes and scales."""

    def __init__(self, k: KernelBuilder, io: Operands, rounding: Rounding, vectors: int, stretches: Stretches) -> None:
        self._k = k
        self._conv = conv = correlation(io.variant.task)
        lanes = io.target.lanes
        depth = stretches.depth(conv)
        self.panels = Panels(depth, conv.filters, vectors * lanes, lanes, dot=io.dot, has_totals=rounding.has_zero)
        self._rounded = RoundedPanels(self.panels, rounding, conv.matrices)
        settings = (conv.without_images(), self._rounded, stretches)
        self._start = k.packed(1, Packing(_pack, settings, self._rounded.size, io.dot.right))

    def panel(
        self, group: Expr, phase: Sequence[Expr], number: Expr
    ) -> Iterator[tuple[Pointer, Pointer, int, list[Expr]]]:
        """Pick a panel. Yield its codes, its scales, how many filters it has, and the first channel of each vector."""
        k = self._k
        conv = self._conv
        matrix = conv.matrix(group, phase)
        for filters in k.tile(conv.filters, self.panels.width, number):
            codes = k.pin(self._start + self.panels.offset(matrix, filters), "panel")
            scales = k.pin(self._rounded.scales(self._start, matrix, filters.start), "scales")
            first = group * conv.filters + filters.start
            yield codes, scales, filters.size, [first + at for at in range(0, filters.size, self.panels.lanes)]


def _pack(weights: Array, conv: Correlation, rounded: RoundedPanels, stretches: Stretches) -> Array:
    return rounded.pack(filter_matrices(weights, conv, rounded.panels, conv.channels, stretches))
