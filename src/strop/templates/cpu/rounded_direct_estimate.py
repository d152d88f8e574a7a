"""The estimate of a direct convolution in a narrow precision."""

from dataclasses import dataclass
from math import gcd, prod
from typing import NamedTuple

from strop.ir.dtypes import FLOAT32
from strop.ir.loops import ceil_div, round_up
from strop.templates import cost, fitted
from strop.templates.correlation import correlation
from strop.templates.cpu.bands import Bands
from strop.templates.cpu.direct_images import can_prefetch_images, large_images, result_cycles
from strop.templates.cpu.pixel_tiles import divides_by_open_sizes
from strop.templates.cpu.rounded_bands import FEW_CHANNELS
from strop.templates.cpu.words import Stretches
from strop.templates.operands import CHANNEL, epilogue_cycles
from strop.templates.register_tile import Blocks, RegisterTile, product_cycles
from strop.templates.rounding import rounding_of, row_cycles, scaling_cycles
from strop.templates.template import Workload


class _Cut(NamedTuple):
    """How a schedule cuts the pixels, for its estimate."""

    blocks: int
    most_pixels: int  # of one block
    tile: int  # pixels
    rows: int  # of all tiles together, with those that are repeated
    inputs: float  # the pixels that one block rounds
    rounding: float  # cycles, for one block of one group


@dataclass(frozen=True, kw_only=True)
class RoundedDirectEstimate:
    """One schedule of `RoundedConv` on one workload. The fields after `scales_each_pixel` are its knobs."""

    workload: Workload
    scales_each_pixel: bool
    tile: RegisterTile
    block: int
    unroll: int
    prefetch: bool
    in_rows: bool
    results: bool

    def cycles(self) -> float:
        workload = self.workload
        conv = correlation(workload.task)
        target = workload.target
        cut = self._cut()
        stretches = Stretches.of_codes(conv, workload.dot)
        panels = conv.matrices * ceil_div(conv.filters, self.tile.vectors * target.lanes)
        weights_a_filter = workload.task.inputs[1].size // conv.filters * stretches.steps // stretches.length
        depth = max(weights_a_filter // conv.matrices, 1)  # the mean over the phases
        weights = weights_a_filter * round_up(conv.filters, target.lanes)

        cycles = self._tile_cycles(cut, panels, depth, stretches)
        cycles = cost.overlapped(cycles, self._reread_cycles(cut, panels, depth), fitted.REREAD_HIDDEN)
        # Where a thread's range of items ends inside a block, the next thread rounds that block again.
        blocks = cut.blocks * conv.groups
        threads = min(workload.threads, cut.blocks * panels)
        rounded_blocks = blocks + threads - gcd(blocks, threads)
        cycles += rounded_blocks * cut.rounding
        if cost.has_many_threads(workload):  # it reads them from the caches of other cores
            block_bytes = FLOAT32.bytes * cut.inputs * conv.channels
            cycles += rounded_blocks * block_bytes * fitted.FOREIGN_ROW_BYTE
            cycles += weights * workload.element_bytes * min(cut.blocks, threads) * fitted.THREAD_WEIGHT_BYTE
            has_next_block = self.prefetch and can_prefetch_images(workload.variant, cut.blocks)
            cycles += result_cycles(workload.variant, self.results, threads / cut.blocks if has_next_block else 1)
        cycles = self._with_image_fetch(cut, weights, cycles)
        cycles = cost.with_first_fetch(workload, cycles, weights, cut.blocks, self.prefetch)
        columns = round_up(conv.filters, target.lanes)
        largest_item = cut.most_pixels * min(self.tile.vectors * target.lanes, columns)
        fill = conv.matrices * conv.pixels * columns / (cut.blocks * panels * largest_item)
        return cost.on_threads(workload, cycles, cut.blocks * panels, fill)

    def _tile_cycles(self, cut: _Cut, panels: int, depth: int, stretches: Stretches) -> float:
        """Return the time of the tiles' instructions, if every operand is in the first-level cache."""
        workload = self.workload
        conv = correlation(workload.task)
        target = workload.target
        tile = RegisterTile(cut.tile, self.tile.vectors)
        products = product_cycles(tile, target, cut.rows, conv.filters, depth, self.unroll, workload.dot)
        finishing = epilogue_cycles(workload.variant) + scaling_cycles(rounding_of(workload.dot))
        cycles = conv.matrices * (products + cut.rows * ceil_div(conv.filters, target.lanes) * finishing)
        cycles += panels * cut.blocks * fitted.WORK_ITEM
        cycles += panels * cut.rows / cut.tile * depth / stretches.steps * fitted.CHANNEL_RUN
        if not self.in_rows and not conv.is_pointwise and conv.pixel_shape[-1] < conv.pixels:
            one_address = fitted.PIXEL_ADDRESS if divides_by_open_sizes(workload) else fitted.NEXT_PIXEL_ADDRESS
            cycles += panels * cut.rows * one_address
        return cycles * (1 + fitted.PREFETCH_OVERHEAD) if self.prefetch else cycles

    def _reread_cycles(self, cut: _Cut, panels: int, depth: int) -> float:
        """Return the time to fetch what has left the first-level cache when it is used again. Sizes count codes."""
        workload = self.workload
        conv = correlation(workload.task)
        in_float = FLOAT32.bytes / workload.element_bytes
        panel = depth * min(self.tile.vectors * workload.target.lanes, round_up(conv.filters, workload.target.lanes))
        weights = panels * panel
        codes = cut.inputs * conv.channels
        outputs = workload.task.output.size * in_float / cut.blocks
        floats = codes * in_float

        # Each tile reads its panel, each block all the weights, and each panel its block's codes.
        tiles = cut.rows / cut.tile
        cycles = fitted.PANEL_REREAD * cost.fetch(workload, weights * tiles, panel + depth * cut.tile)
        cycles += cost.fetch(workload, weights * (cut.blocks - 1), weights + codes + floats + outputs)
        cycles += cost.fetch(workload, codes * panels * cut.blocks, codes + panel)
        return cycles + cost.fetch(workload, outputs * cut.blocks, outputs)

    def _with_image_fetch(self, cut: _Cut, weights: int, cycles: float) -> float:
        """Add the wait for images. Nothing is multiplied during the rounding, so only a prefetch hides its input."""
        workload = self.workload
        variant = workload.variant
        conv = correlation(workload.task)
        in_float = FLOAT32.bytes / workload.element_bytes
        inputs = cut.blocks * cut.inputs * conv.groups * conv.channels * in_float
        results = in_float * sum(x.type.size for x in (*variant.inputs[2:], variant.output) if not x.constant)
        images = inputs + results
        fits = (2 * images / cut.blocks + weights) * workload.element_bytes < workload.target.l2_bytes / 2
        prefetched = 0.0
        if fits and self.prefetch and can_prefetch_images(variant, cut.blocks):
            prefetched = 1 - 1 / cut.blocks  # all blocks but the first
        cycles += cost.fetch(workload, inputs * (1 - prefetched), images)
        if not large_images(variant):
            return cycles
        hidden = fitted.IMAGES_HIDDEN + fitted.PREFETCHED_IMAGES_HIDDEN * prefetched
        return cost.overlapped(cycles, cost.fetch(workload, results + inputs * prefetched, images), hidden)

    def _cut(self) -> _Cut:
        workload = self.workload
        conv = correlation(workload.task)
        if self.scales_each_pixel:
            blocks = Blocks(conv.pixels, self.tile.rows, self.block)
            rounding = blocks.most_rows * row_cycles(rounding_of(workload.dot), workload.target.lanes, conv.channels)
            # An open size stands for those near it too, where the last tile repeats half of itself on average.
            rows = conv.pixels + (self.tile.rows // 2 if workload.origin else 0)
            is_split = conv.pixels < self.tile.rows and workload.origin
            tile = 1 if is_split else self.tile.rows
            return _Cut(blocks.count, blocks.most_rows, tile, rows, conv.pixels / blocks.count, rounding)
        bands = Bands(conv, self.tile.rows, self.block, self.in_rows)
        pixels = prod(bands.input_shape)
        per_vector = fitted.BAND_VECTOR
        if workload.variant.inputs[0].strides[CHANNEL] != 1 and conv.channels > 1:
            per_vector += fitted.BAND_PLANAR_VECTOR
        rounding = pixels * conv.channels / workload.target.lanes * per_vector
        rounding += pixels / bands.input_shape[-1] * fitted.BAND_LINE
        floats = pixels * conv.channels * FLOAT32.bytes / workload.element_bytes
        rounding += fitted.BAND_FETCHES * cost.fetch(workload, floats, 2 * floats + pixels * conv.channels)
        if conv.channels > FEW_CHANNELS:
            rounding += pixels * fitted.BAND_PIXEL
        tile = bands.tile if bands.shortest_line >= self.tile.rows or not workload.origin else 1
        return _Cut(bands.count, bands.most_pixels, tile, bands.tiles * bands.tile, pixels, rounding)
