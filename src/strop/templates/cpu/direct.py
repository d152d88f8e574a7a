"""Convolution and transposed convolution as a matrix product that reads input pixels in place.

The product's rows are output pixels, its columns are filters (output channels), and its depth is taps x channels.
A transposed convolution is one such product for each *phase* of its output; a plain one has a single phase.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod
from typing import ClassVar, Literal

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FALSE, Expr, Index, equal, minimum, ravel, repeated, with_lanes
from strop.ir.loops import ALIGNMENT, Packing, Pointer, View, ceil_div, round_up
from strop.ir.sizes import Dim, is_open, maybe
from strop.ir.substitution import has_open_sizes
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.correlation import (
    Axis,
    Correlation,
    correlation,
    input_block,
    is_convolution,
    is_depthwise,
    is_integer_convolution,
)
from strop.templates.cpu.padding import COPY_ITEMS, copy_cycles
from strop.templates.cpu.patches import ConvInput, Patches, Pixel, conv_input, pack_filters
from strop.templates.cpu.pixel_tiles import PixelTiles, TilesAcrossTwoRows, TilesInRows
from strop.templates.cpu.words import Stretches, copied_dtype
from strop.templates.first_sums import FirstSums, without_bias
from strop.templates.gates import apart_from_gate, gate_operand, ungated, ungated_workload
from strop.templates.operands import (
    CHANNEL,
    Operands,
    dot_of,
    epilogue_cycles,
    has_dot,
    has_plain_inputs,
    has_zero_point,
)
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import (
    HALVES,
    Blocks,
    HalvedSums,
    Panels,
    PrefetchRange,
    PrefetchRows,
    PrefetchSlot,
    RegisterTile,
    Sums,
    block_sizes,
    halved_panels,
    input_offset,
    narrower_tiles,
    product_cycles,
    product_traits,
    register_tiles,
)
from strop.templates.template import Template, Workload, knob

_LARGE_IMAGES = 1 << 20  # bytes; inputs and an output that are larger do not stay in a core's own cache
_LEAST_SKIPPED = 0.01  # the share of a product's work that is worth testing for
_LEAST_SKIPPING_DEPTH = 256  # a shorter sum is not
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
    tiles_for = narrower_tiles if workload.threads > cost.FEW_THREADS else register_tiles
    tiles = tiles_for(workload.target, conv.pixels, conv.filters, workload.dot)
    if _has_short_steps(workload):
        tiles += register_tiles(workload.target, conv.pixel_shape[-1], conv.filters, workload.dot)
    if any(_halves(workload)):
        vectors = ceil_div(HALVES * conv.filters, workload.target.lanes)
        halved = register_tiles(workload.target, conv.pixels, HALVES * conv.filters, workload.dot)
        tiles += [tile for tile in halved if vectors % tile.vectors == 0]
    return sorted(set(tiles), key=lambda tile: (tile.vectors, tile.rows))


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(correlation(workload.task).pixels, least=6, most=4096)


def _borders(workload: Workload) -> list[str]:
    may_copy = correlation(workload.task).is_padded or copied_dtype(workload.dot) != workload.dot.left
    return ["copy", "check"] if may_copy else ["check"]


def divides_by_open_sizes(workload: Workload) -> bool:
    """Whether a pixel's position takes slow divisions. A pointwise convolution needs none, nor does a single row."""
    if not workload.origin:
        return False
    variant, _ = workload.origin
    conv = correlation(variant.task)
    long_axes = [size for size in conv.pixel_shape if size != 1]
    return not conv.is_pointwise and any(map(is_open, long_axes[1:]))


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
        packed = _packed_weights(k, io, conv, panels, source)
        weights = k.scratch("gated", panels.size, "private", packed.dtype) if gate else packed
        kind_of_sums = HalvedSums if self._is_halved(io.variant) else Sums
        prefetches_images = self._prefetches_images(conv, _far_images(io.variant, io.target))

        panel_shape = (conv.groups, *conv.phase_shape, panels.count)
        for block, (group, *phase, panel_number), only in tiles.work_items(k, panel_shape, self.by_tile):
            if gate:
                with k.when(k.is_first_item()):
                    _gate_weights(k, packed, gate, panels, weights)
            patches = Patches(k, conv, source, group, phase)
            skips: Expr = FALSE
            if source.zero is not None and _skips_padding(conv, tiles):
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

                    results = None
                    if self.results:
                        results = result_rows(k, io, pixels, phase, Span(channels[0], filters.size), panels.depth)
                    shape = (len(pixels), filters.size)
                    sums = kind_of_sums(k, shape, panel, panels, next_panel, io.target, next_block, wanted_rows=results)
                    if starts:
                        sums.start_from(starts)
                        patches.accumulate_words(sums, pixels, self.unroll, skips)
                    else:
                        patches.accumulate(sums, pixels, self.unroll)
                    if isinstance(sums, HalvedSums):
                        sums.join()
                    finish_tile(k, first_sums.operands, sums, pixels, phase, channels)

    def _is_halved(self, variant: Variant) -> bool:
        return self.halves and _can_halve(variant)

    def _vector_filters(self, workload: Workload) -> int:
        """Return the filters in one vector of a tile."""
        return workload.target.lanes // HALVES if self._is_halved(workload.variant) else workload.target.lanes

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
        return self.prefetch and has_next_block and conv.matrices == 1 and images != 0

    def traits(self, workload: Workload) -> dict[str, float]:
        workload = ungated_workload(workload)
        conv = _product(workload.variant, workload.target)
        blocks = self._pixel_tiles(conv, workload.variant).blocks
        return product_traits(workload, self.tile, blocks, *self._as_tiled(workload, conv, conv.depth), workload.dot)

    def _as_tiled(self, workload: Workload, conv: Correlation, depth: int) -> tuple[int, int]:
        """Return the depth and the columns of a product that takes its tiles as long as this one."""
        if self._is_halved(workload.variant):
            return ceil_div(depth, HALVES), HALVES * conv.filters
        return depth, conv.filters

    def estimate(self, workload: Workload) -> float:
        if gate_operand(workload.variant):
            plain = ungated_workload(workload)
            return self.estimate(plain) + _gating_cycles(plain)
        conv = _product(workload.variant, workload.target)
        lanes = self._vector_filters(workload)
        blocks = self._pixel_tiles(conv, workload.variant).blocks
        panels = conv.matrices * ceil_div(conv.filters, self.tile.vectors * lanes)
        stretches = self._stretches(workload, conv)
        weights_a_filter = workload.task.inputs[1].size * conv.merged // conv.filters
        if stretches:
            weights_a_filter = weights_a_filter * stretches.steps // stretches.length
        depth = max(weights_a_filter // conv.matrices, 1)  # the mean over the phases
        weights = weights_a_filter * round_up(conv.filters, lanes)

        if stretches:
            cycles = self._integer_cycles(workload, conv, blocks, panels, depth, stretches)
        else:
            cycles = self._compute_cycles(workload, conv, blocks, panels, depth)
        rereading = self._reread_cycles(workload, conv, blocks, panels, depth, weights)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        cycles = self._with_image_fetch(workload, conv, blocks, weights, cycles)
        cycles = self._with_first_fetch(workload, cycles, weights, blocks, panels)
        cycles = self._on_threads(workload, conv, blocks, panels, depth, cycles)
        if stretches:
            if 1 < workload.threads <= cost.FEW_THREADS:
                cycles *= 1 + fitted.UNEVEN_CORES * workload.threads / max(blocks.count * panels, workload.threads)
            return cycles + (copy_cycles(workload, copied_dtype(workload.dot)) if stretches.is_copied else 0)
        if conv.is_padded and self.border == "copy":
            inputs = workload.task.inputs[0].size
            copying = inputs / lanes + fitted.COPY_FETCHES * cost.fetch(workload, inputs, 2 * inputs)
            cycles += cost.on_threads(workload, copying, COPY_ITEMS)
        return cycles

    def _with_first_fetch(self, workload: Workload, cycles: float, weights: int, blocks: Blocks, panels: int) -> float:
        """Nothing prefetches a thread's first panel, and the panel after its last is another thread's."""
        waiting = cost.with_first_fetch(workload, cycles, weights, blocks.count, self.prefetch)
        if workload.threads <= cost.FEW_THREADS:
            return waiting
        if self.prefetch:
            return waiting + workload.threads * weights / panels * workload.element_bytes * fitted.THREAD_WEIGHT_BYTE
        first_panels = min(workload.threads / (panels * blocks.count), 1)  # their share of all
        prefetched = cost.with_first_fetch(workload, cycles, weights, blocks.count, True)
        return waiting - first_panels * (waiting - prefetched)

    def _on_threads(
        self, workload: Workload, conv: Correlation, blocks: Blocks, panels: int, depth: int, cycles: float
    ) -> float:
        """Share out the product. Each of many threads first waits for its inputs and for its first panel."""
        items = panels * (blocks.tiles if self.by_tile else blocks.count)
        if self.by_tile:
            cycles += items * (fitted.WORK_ITEM + fitted.TILE_ITEM)
        if workload.threads <= cost.FEW_THREADS:
            return cost.on_threads(workload, cycles, items)
        lanes = self._vector_filters(workload)
        columns = round_up(conv.filters, lanes)
        width = min(self.tile.vectors * lanes, columns)
        threads = min(workload.threads, items)
        readers = min(max(threads / (blocks.count * conv.groups), 1), panels / conv.groups)  # of one input
        waiting = workload.task.inputs[0].size * readers * fitted.FOREIGN_ROW_BYTE
        waiting += threads * depth * width * fitted.FIRST_PANEL_BYTE
        panel_readers = min(max(blocks.count, threads / panels), threads)
        waiting += conv.matrices * depth * columns * panel_readers * fitted.THREAD_WEIGHT_BYTE
        has_next_block = self._prefetches_images(conv, _far_images(workload.variant, workload.target))
        cycles += result_cycles(workload.variant, self.results, threads / blocks.count if has_next_block else 1)
        item_pixels = min(blocks.tile, blocks.extent) if self.by_tile else blocks.most_rows
        fill = conv.matrices * blocks.extent * columns / (items * item_pixels * width)
        return cost.on_threads(workload, cycles + workload.element_bytes * waiting, items, fill)

    def _stretches(self, workload: Workload, conv: Correlation) -> Stretches | None:
        if not has_zero_point(workload.variant):
            return None
        return Stretches.of(conv, workload.variant.inputs[0], workload.dot, self.border == "copy")

    def _integer_cycles(
        self, workload: Workload, conv: Correlation, blocks: Blocks, panels: int, depth: int, stretches: Stretches
    ) -> float:
        """Like `_compute_cycles`. The products are so quick that all that lies between them counts."""
        variant = workload.variant
        tiles = panels * blocks.tiles
        rows = panels * blocks.extent
        stretches_a_row = depth / stretches.steps
        vectors = conv.matrices * blocks.extent * ceil_div(conv.filters, workload.target.lanes)

        cycles = conv.matrices * self._product_cycles(workload, conv, blocks, depth)
        if _skips_padding(conv, self._pixel_tiles(conv, variant)):  # as after a ReLU, whose zero point is 0
            in_one_row = 1 if self.in_rows else 1 - (blocks.tile - 1) / conv.pixel_shape[-1]
            cycles *= 1 - conv.axes[0].padding_share * in_one_row
        weight_loads = vectors / blocks.tile
        cycles += (rows + weight_loads) * depth / stretches.word * fitted.SHARED_CORE_LOAD
        cycles += tiles * round_up(round(vectors / tiles), TOGETHER) * epilogue_cycles(without_bias(variant, CHANNEL))
        if variant.output.strides[CHANNEL] != 1 and not variant.output.block:
            cycles += workload.task.output.size * fitted.AUTO_STRIDED_STORE
        cycles += panels * blocks.count * fitted.WORK_ITEM
        cycles += tiles * stretches_a_row * fitted.CHANNEL_RUN
        if not conv.is_pointwise and self.in_rows:
            cycles += tiles * fitted.PIXEL_ADDRESS
        elif not conv.is_pointwise:
            finding = fitted.PIXEL_ADDRESS if divides_by_open_sizes(workload) else fitted.NEXT_PIXEL_ADDRESS
            cycles += rows * (finding + stretches_a_row * fitted.STRETCH_ADDRESS)
        if conv.is_padded and not stretches.is_copied:
            cycles += rows * stretches_a_row * fitted.TAP_CHECK
        if copied_dtype(workload.dot) != workload.dot.left and not stretches.is_copied and not workload.dot.by_lane:
            vector_steps = workload.target.lanes * stretches.word
            cycles += rows * stretches_a_row * ceil_div(stretches.length, vector_steps) * fitted.WIDENED_VECTOR
        return cycles * (1 + fitted.PREFETCH_OVERHEAD) if self.prefetch else cycles

    def _compute_cycles(self, workload: Workload, conv: Correlation, blocks: Blocks, panels: int, depth: int) -> float:
        """Return the time that the instructions take, if every operand is in the first-level cache."""
        target = workload.target
        output_vectors = workload.task.output.size / min(target.lanes, conv.filters)
        cycles = conv.matrices * self._product_cycles(workload, conv, blocks, depth)
        cycles += output_vectors * epilogue_cycles(workload.variant)
        if self._is_halved(workload.variant):
            cycles += conv.matrices * conv.pixels * ceil_div(conv.filters, target.lanes) * fitted.JOINED_HALVES
        cycles += panels * blocks.count * fitted.WORK_ITEM
        if not self.in_rows and divides_by_open_sizes(workload):
            cycles += panels * conv.pixels * fitted.PIXEL_ADDRESS
        channel_block = input_block(workload.variant)
        if channel_block:
            joined_taps = conv.window[-1] if conv.axes[-1].dilation == 1 else 1
            cycles += panels * blocks.tiles * depth / (channel_block * joined_taps) * fitted.CHANNEL_RUN
        if conv.is_padded and self.border == "check":
            channel_blocks = conv.channels / channel_block if channel_block else 0
            cycles += panels * conv.pixels * prod(conv.window) * (fitted.TAP_CHECK + channel_blocks)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        return cycles

    def _product_cycles(self, workload: Workload, conv: Correlation, blocks: Blocks, depth: int) -> float:
        steps, columns = self._as_tiled(workload, conv, depth)

        def cycles_of(pixels: int, tile_rows: int) -> float:
            tile = RegisterTile(tile_rows, self.tile.vectors)
            return product_cycles(tile, workload.target, pixels, columns, steps, self.unroll, workload.dot)

        if not workload.origin:
            return cycles_of(blocks.extent, blocks.tile)
        tile_rows = self.tile.rows
        tiled = conv.pixel_shape[-1] if self.in_rows else conv.pixels  # the pixels that end in a tile of their own
        if tiled < tile_rows:
            return cycles_of(conv.pixels, 1)
        # An open size stands for those near it too, where the last tile repeats half of itself on average.
        done_twice = conv.pixels / tiled * (tile_rows - 1) / 2
        return cycles_of(tile_rows, tile_rows) * (conv.pixels + done_twice) / tile_rows

    def _reread_cycles(
        self, workload: Workload, conv: Correlation, blocks: Blocks, panels: int, depth: int, weights: int
    ) -> float:
        """Return the time to fetch what has left the first-level cache when it is used again."""
        inputs = workload.task.inputs[0].size
        outputs = workload.task.output.size * _output_weight(workload.variant)
        block_inputs = inputs * blocks.most_rows / conv.pixels
        block_outputs = outputs * blocks.most_rows / conv.pixels
        panel_size = depth * self.tile.vectors * self._vector_filters(workload)
        tile_inputs = depth * self.tile.rows

        # Each tile reads its panel, each block all the weights, and each panel its block's inputs.
        cycles = fitted.PANEL_REREAD * cost.fetch(workload, weights * blocks.tiles, panel_size + tile_inputs)
        cycles += cost.fetch(workload, weights * (blocks.count - 1), weights + block_inputs + block_outputs)
        cycles += cost.fetch(workload, inputs * (panels / conv.groups - 1), block_inputs + panel_size)
        return cycles + cost.fetch(workload, outputs, block_outputs)

    def _with_image_fetch(
        self, workload: Workload, conv: Correlation, blocks: Blocks, weights: int, cycles: float
    ) -> float:
        """Add the wait for images that come from a slow last cache."""
        images = _far_images(workload.variant, workload.target)
        if not images:
            return cycles
        hidden = fitted.IMAGES_HIDDEN
        two_blocks = 2 * images / blocks.count
        fits = (two_blocks + weights) * workload.element_bytes < workload.target.l2_bytes / 2
        if fits and self._prefetches_images(conv, images):
            hidden += fitted.PREFETCHED_IMAGES_HIDDEN * (1 - 1 / blocks.count)  # all blocks but the first
        return cost.overlapped(cycles, cost.fetch(workload, images, images), hidden)


def _skips_padding(conv: Correlation, tiles: PixelTiles) -> bool:
    """Whether tiles of bytes leave out the rows of the window above and below the image: a tenth, for 3 rows on 7."""
    axis = conv.axes[0]
    if len(conv.axes) == 1 or not any(axis.margins) or not isinstance(tiles, TilesInRows | TilesAcrossTwoRows):
        return False
    if conv.depth < _LEAST_SKIPPING_DEPTH:
        return False
    return has_open_sizes(axis) or axis.padding_share >= _LEAST_SKIPPED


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


def result_rows(
    k: KernelBuilder, io: Operands, pixels: Sequence[Pixel], phase: Sequence[Expr], channels: Span, depth: Dim
) -> PrefetchRows:
    """Return what `finish_tile` reads and writes in channels-last images, as if the tile's pixels lay in one row."""
    conv = correlation(io.variant.task)
    image, *position = pixels[0]
    first = (image, channels.start, *conv.output_pixel(position, phase))
    views = [x for x in io.finishing if x.shape == io.output.shape and x.strides[CHANNEL] == 1 and not x.block]
    starts = [(k.pin(view.at(*first), "ahead"), view.strides[-1] * conv.axes[-1].phases) for view in views]
    return PrefetchRows(starts, len(pixels), channels.size, depth)


def result_cycles(variant: Variant, prefetches: bool, cold_share: float) -> float:
    """Return what many threads pay for the output and any residuals. No block before has fetched the `cold_share`."""
    nbytes = sum(x.type.nbytes for x in (*variant.inputs[2:], variant.output) if x.shape == variant.output.shape)
    if prefetches:
        return nbytes / ALIGNMENT * fitted.RESULT_PREFETCH
    return nbytes * min(cold_share, 1) * fitted.COLD_RESULT_BYTE


def _output_weight(variant: Variant) -> int:
    """Return as how many inputs an estimate counts one output. The sums of bytes may be stored as floats."""
    return variant.output.dtype.bytes if has_zero_point(variant) else 1


def _far_images(variant: Variant, target: Target) -> Dim:
    """Return the `large_images` if the last cache is slow to answer, and otherwise 0."""
    return large_images(variant) if target.has_far_cache else 0


def large_images(variant: Variant) -> Dim:
    """Return the elements of the inputs and the output, if they may outgrow a core's own cache. Otherwise return 0."""
    elements = sum(prod(x.shape) for x in variant.inputs if not x.constant)
    elements += prod(variant.output.shape) * _output_weight(variant)
    return elements if maybe(variant.inputs[0].dtype.nbytes(elements) > _LARGE_IMAGES) else 0


def share_of_pixels(io: Operands, x: View, first: Pixel, count: Dim, slot: PrefetchSlot) -> list[PrefetchRange]:
    """Return what one tile prefetches of all that some pixels read and write, in channels-last images."""
    conv = correlation(io.variant.task)
    image, *position = first
    # Each image, with the pixels that it moves along each axis for one pixel of the output.
    images = [(view, [1] * len(position)) for view in io.finishing if view.shape == io.output.shape]
    images.append((x, [axis.stride for axis in conv.axes]))
    wanted = []
    for view, strides in images:
        is_dense = view.strides[CHANNEL] == 1 and view.strides[-1] in range(1, 2 * view.shape[CHANNEL] + 1)
        is_mostly_read = prod(strides) <= prod(conv.window)
        if is_dense and is_mostly_read:
            share = ceil_div(count * view.strides[-1] * prod(strides), slot.of)
            start = view.at(image, 0, *(at * stride for at, stride in zip(position, strides)))
            wanted.append(PrefetchRange(start + slot.number * share, share))
    return wanted


def _packed_weights(k: KernelBuilder, io: Operands, conv: Correlation, panels: Panels, source: ConvInput) -> Pointer:
    if io.variant.inputs[1].constant:
        settings = (conv.without_images(), panels, source.run, source.stretches)
        return k.packed(1, Packing(pack_filters, settings, conv.matrices * panels.size, io.dot.right))
    return _pack_at_run_time(k, io.inputs[1], conv, panels, source.run)


def _gate_weights(k: KernelBuilder, packed: Pointer, gate: View, panels: Panels, gated: Pointer) -> None:
    """Copy the packed weights of a 1x1 convolution, and multiply those of each channel by its factor."""
    vector = panels.lanes * panels.products
    for filters in k.tiles(panels.columns, panels.width, name="panel"):
        width = round_up(filters.size, panels.lanes)
        for word in k.tiles(panels.depth, panels.products, name="step"):
            factors = k.let(repeated(gate.load((0, word.start, 0, 0), CHANNEL, word.size), panels.lanes), "factors")
            first = panels.offset(0, filters) + word.start * width
            source, copy = k.pin(packed + first), k.pin(gated + first)
            for at in range(0, width * panels.products, vector):
                k.store(copy + at, (source + at).load(vector) * factors)


def _gating_cycles(workload: Workload) -> float:
    """Return the time of `_gate_weights`, which every thread runs. Nothing hides its wait for the weights."""
    weights = workload.task.inputs[1].size
    fetching = cost.first_fetch(workload, weights) + fitted.COPY_FETCHES * cost.fetch(workload, weights, 2 * weights)
    return weights / workload.target.lanes + fetching


def _pack_at_run_time(k: KernelBuilder, weights: View, conv: Correlation, panels: Panels, run: int) -> Pointer:
    """Emit a stage that does what `pack_filters` does."""
    packed = k.scratch("weights", conv.matrices * panels.size, "shared", weights.start.dtype)
    for group, *phase, panel_number in k.parallel(conv.groups, *conv.phase_shape, panels.count):
        tap_counts = [k.lookup(axis.tap_counts, at, "taps") for axis, at in zip(conv.axes, phase)]
        first_taps = [k.lookup(_first_taps(axis), at, "tap") for axis, at in zip(conv.axes, phase)]
        extents: list[Index] = [conv.channels // run, *tap_counts, run]
        for filters in k.tile(conv.filters, panels.width, panel_number):
            width = round_up(filters.size, panels.lanes)
            panel = packed + panels.offset(conv.matrix(group, phase), filters)
            for index in k.grid(extents, "step"):
                run_number, *taps, channel_in_run = index
                channel = run_number * run + channel_in_run
                at = [first + tap * _tap_step(axis) for first, tap, axis in zip(first_taps, taps, conv.axes)]
                if conv.transposed:
                    values = weights.load((group * conv.channels + channel, filters.start, *at), 1, filters.size)
                else:
                    values = weights.load((group * conv.filters + filters.start, channel, *at), 0, filters.size)
                k.store(panel + ravel(index, extents) * width, with_lanes(values, width))
    return packed


def _first_taps(axis: Axis) -> list[int]:
    """Return each phase's first tap of the weights."""
    return [taps[0] if taps else 0 for taps in axis.taps]


def _tap_step(axis: Axis) -> int:
    """Return the distance in the weights from one tap of a phase to its next, which all phases share."""
    return next((taps[1] - taps[0] for taps in axis.taps if len(taps) > 1), 0)
