"""The estimate of a direct convolution, and what the cost model learns from."""

from dataclasses import dataclass
from math import prod

from strop.ir.loops import ceil_div, round_up
from strop.templates import cost, fitted
from strop.templates.correlation import Correlation, input_block
from strop.templates.cpu.direct_images import far_images, has_dense_pixels, output_weight, result_cycles
from strop.templates.cpu.padding import COPY_ITEMS, copy_cycles
from strop.templates.cpu.pixel_tiles import PixelTiles, divides_by_open_sizes, skips_padding
from strop.templates.cpu.words import Stretches, copied_dtype
from strop.templates.first_sums import without_bias
from strop.templates.operands import CHANNEL, epilogue_cycles, has_zero_point
from strop.templates.quantized_epilogue import TOGETHER
from strop.templates.register_tile import (
    ENOUGH_ROWS,
    HALVES,
    RegisterTile,
    product_cycles,
    product_traits,
    uneven_panels,
)
from strop.templates.template import Workload

_PREFETCHED_SHARE = 0.5  # of the second-level cache, that the weights and two blocks of pixels may take
_SET_PERIOD = 4096  # bytes, after which addresses fall into the same set of the first-level cache


@dataclass(kw_only=True)
class DirectEstimate:
    """One schedule of `DirectConv` on one workload. The fields after `tiles` are its knobs, as they take effect."""

    workload: Workload
    conv: Correlation
    tiles: PixelTiles
    tile: RegisterTile
    unroll: int
    copies: bool
    prefetch: bool
    prefetches_images: bool
    in_rows: bool
    by_tile: bool
    results: bool
    ahead: bool
    is_halved: bool

    def __post_init__(self) -> None:
        workload = self.workload
        conv = self.conv
        self.blocks = self.tiles.blocks
        self.prefetches_inputs = self.ahead and has_dense_pixels(workload.variant)
        self.inputs = workload.task.inputs[0].size
        if cost.has_many_threads(workload) and conv.matrices == 1:  # a stride may pass over most of them
            self.inputs = min(self.inputs, conv.pixels * conv.depth)
        self.lanes = workload.target.lanes // HALVES if self.is_halved else workload.target.lanes  # filters a vector
        self.panels = conv.matrices * ceil_div(conv.filters, self.tile.vectors * self.lanes)
        self.stretches: Stretches | None = None
        weights_a_filter = workload.task.inputs[1].size * conv.merged // conv.filters
        if has_zero_point(workload.variant):
            self.stretches = Stretches.of(conv, workload.variant.inputs[0], workload.dot, self.copies)
            weights_a_filter = weights_a_filter * self.stretches.steps // self.stretches.length
        self.depth = max(weights_a_filter // conv.matrices, 1)  # the mean over the phases
        self.weights = weights_a_filter * round_up(conv.filters, self.lanes)

    def traits(self) -> dict[str, float]:
        steps, columns = self._as_tiled(self.conv.depth)
        return product_traits(self.workload, self.tile, self.blocks, steps, columns, self.workload.dot)

    def _as_tiled(self, depth: int) -> tuple[int, int]:
        """Return the depth and the columns of a product that takes its tiles as long as this one."""
        if self.is_halved:
            return ceil_div(depth, HALVES), HALVES * self.conv.filters
        return depth, self.conv.filters

    def cycles(self) -> float:
        workload = self.workload
        conv = self.conv
        stretches = self.stretches
        cycles = self._integer_cycles(stretches) if stretches else self._compute_cycles()
        cycles = cost.overlapped(cycles, self._reread_cycles(), fitted.REREAD_HIDDEN)
        cycles = self._with_image_fetch(cycles)
        cycles = self._with_first_fetch(cycles)
        cycles = self._on_threads(cycles)
        if stretches:
            if workload.threads > 1 and not cost.has_many_threads(workload):
                items = max(self.blocks.count * self.panels, workload.threads)
                cycles *= 1 + fitted.UNEVEN_CORES * workload.threads / items
            return cycles + (copy_cycles(workload, copied_dtype(workload.dot)) if stretches.is_copied else 0)
        if conv.is_padded and self.copies:
            inputs = workload.task.inputs[0].size
            copying = inputs / self.lanes + fitted.COPY_FETCHES * cost.fetch(workload, inputs, 2 * inputs)
            cycles += cost.on_threads(workload, copying, COPY_ITEMS)
        return cycles

    def _with_first_fetch(self, cycles: float) -> float:
        """Nothing prefetches a thread's first panel, and the panel after its last is another thread's."""
        workload = self.workload
        blocks = self.blocks
        if not cost.has_many_threads(workload):
            # A single pixel reads the weights in one stream, which such a processor prefetches best by itself.
            is_streamed = blocks.extent == 1 and workload.target.needs_one_stream
            return cost.with_first_fetch(workload, cycles, self.weights, blocks.count, self.prefetch or is_streamed)
        waiting = cost.with_first_fetch(workload, cycles, self.weights, blocks.count, self.prefetch)
        if self.prefetch:
            panel_bytes = self.weights / self.panels * workload.element_bytes
            return waiting + workload.threads * panel_bytes * fitted.THREAD_WEIGHT_BYTE
        first_panels = min(workload.threads / (self.panels * blocks.count), 1)  # their share of all
        prefetched = cost.with_first_fetch(workload, cycles, self.weights, blocks.count, True)
        return waiting - first_panels * (waiting - prefetched)

    def _on_threads(self, cycles: float) -> float:
        """Share out the product. Each of many threads first waits for its inputs and for its first panel."""
        workload = self.workload
        conv = self.conv
        blocks = self.blocks
        items = self.panels * (blocks.tiles if self.by_tile else blocks.count)
        if self.by_tile:
            cycles += items * (fitted.WORK_ITEM + fitted.TILE_ITEM)
        columns = round_up(conv.filters, self.lanes)
        width = min(self.tile.vectors * self.lanes, columns)
        if not cost.has_many_threads(workload):
            if conv.matrices == 1 and not self.stretches:  # bytes have a term of their own for uneven threads
                cycles *= uneven_panels(workload, blocks, columns, width)
            return cost.on_threads(workload, cycles, items)
        if self._rows_share_sets():
            cycles *= 1 + fitted.CROWDED_ROW_OVERHEAD * max(blocks.tile - ENOUGH_ROWS + 1, 0)
        threads = min(workload.threads, items)
        readers = min(max(threads / (blocks.count * conv.groups), 1), self.panels / conv.groups)  # of one input
        waiting = self.inputs * readers * fitted.FOREIGN_ROW_BYTE
        if self.prefetches_inputs:
            waiting *= 1 - fitted.NEXT_INPUTS_HIDDEN
        first_panel_hidden = fitted.JUST_AHEAD_HIDDEN if self.ahead else 0
        waiting += threads * self.depth * width * fitted.FIRST_PANEL_BYTE * (1 - first_panel_hidden)
        panel_readers = min(max(blocks.count, threads / self.panels), threads)
        waiting += conv.matrices * self.depth * columns * panel_readers * fitted.THREAD_WEIGHT_BYTE
        cycles += result_cycles(workload.variant, self.results, threads / blocks.count if self.prefetches_images else 1)
        item_pixels = min(blocks.tile, blocks.extent) if self.by_tile else blocks.most_rows
        fill = conv.matrices * blocks.extent * columns / (items * item_pixels * width)
        return cost.on_threads(workload, cycles + workload.element_bytes * waiting, items, fill)

    def _rows_share_sets(self) -> bool:
        """Whether a tile's rows of floats lie whole pages apart, and so meet in one set of the first-level cache."""
        x = self.workload.variant.inputs[0]
        distance = x.strides[-1] * self.conv.axes[-1].stride * x.dtype.bytes
        return not self.stretches and distance % _SET_PERIOD == 0

    def _integer_cycles(self, stretches: Stretches) -> float:
        """Like `_compute_cycles`. The products are so quick that all that lies between them counts."""
        workload = self.workload
        conv = self.conv
        blocks = self.blocks
        variant = workload.variant
        tiles = self.panels * blocks.tiles
        rows = self.panels * blocks.extent
        stretches_a_row = self.depth / stretches.steps
        vectors = conv.matrices * blocks.extent * ceil_div(conv.filters, workload.target.lanes)

        cycles = conv.matrices * self._product_cycles()
        if skips_padding(conv, self.tiles):  # as after a ReLU, whose zero point is 0
            in_one_row = 1 if self.in_rows else 1 - (blocks.tile - 1) / conv.pixel_shape[-1]
            cycles *= 1 - conv.axes[0].padding_share * in_one_row
        weight_loads = vectors / blocks.tile
        cycles += (rows + weight_loads) * self.depth / stretches.word * fitted.SHARED_CORE_LOAD
        cycles += tiles * round_up(round(vectors / tiles), TOGETHER) * epilogue_cycles(without_bias(variant, CHANNEL))
        if variant.output.strides[CHANNEL] != 1 and not variant.output.block:
            cycles += workload.task.output.size * fitted.AUTO_STRIDED_STORE
        cycles += self.panels * blocks.count * fitted.WORK_ITEM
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

    def _compute_cycles(self) -> float:
        """Return the time that the instructions take, if every operand is in the first-level cache."""
        workload = self.workload
        conv = self.conv
        blocks = self.blocks
        target = workload.target
        output_vectors = workload.task.output.size / min(target.lanes, conv.filters)
        cycles = conv.matrices * self._product_cycles()
        cycles += output_vectors * epilogue_cycles(workload.variant)
        if self.is_halved:
            cycles += conv.matrices * conv.pixels * ceil_div(conv.filters, target.lanes) * fitted.JOINED_HALVES
        cycles += self.panels * blocks.count * fitted.WORK_ITEM
        if not self.in_rows and divides_by_open_sizes(workload):
            cycles += self.panels * conv.pixels * fitted.PIXEL_ADDRESS
        channel_block = input_block(workload.variant)
        if channel_block:
            joined_taps = conv.window[-1] if conv.axes[-1].dilation == 1 else 1
            cycles += self.panels * blocks.tiles * self.depth / (channel_block * joined_taps) * fitted.CHANNEL_RUN
        if conv.is_padded and not self.copies:
            channel_blocks = conv.channels / channel_block if channel_block else 0
            cycles += self.panels * conv.pixels * prod(conv.window) * (fitted.TAP_CHECK + channel_blocks)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
            is_planar = not channel_block and workload.variant.inputs[0].strides[CHANNEL] != 1
            if is_planar and not conv.is_pointwise:
                cycles += self.panels * blocks.tiles * self.depth / conv.window[-1] * fitted.PLANAR_PREFETCH
        return cycles

    def _product_cycles(self) -> float:
        workload = self.workload
        conv = self.conv
        blocks = self.blocks
        steps, columns = self._as_tiled(self.depth)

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

    def _reread_cycles(self) -> float:
        """Return the time to fetch what has left the first-level cache when it is used again."""
        workload = self.workload
        conv = self.conv
        blocks = self.blocks
        inputs = self.inputs
        outputs = workload.task.output.size * output_weight(workload.variant)
        block_inputs = inputs * blocks.most_rows / conv.pixels
        block_outputs = outputs * blocks.most_rows / conv.pixels
        panel_size = self.depth * self.tile.vectors * self.lanes
        tile_inputs = self.depth * self.tile.rows

        # Each tile reads its panel, each block all the weights, and each panel its block's inputs.
        cycles = fitted.PANEL_REREAD * cost.fetch(workload, self.weights * blocks.tiles, panel_size + tile_inputs)
        cycles += cost.fetch(workload, self.weights * (blocks.count - 1), self.weights + block_inputs + block_outputs)
        cycles += cost.fetch(workload, inputs * (self.panels / conv.groups - 1), block_inputs + panel_size)
        return cycles + cost.fetch(workload, outputs, block_outputs)

    def _with_image_fetch(self, cycles: float) -> float:
        """Add the wait for images that come from a slow last cache."""
        workload = self.workload
        blocks = self.blocks
        images = far_images(workload.variant, workload.target)
        if not images:
            return cycles
        hidden = fitted.IMAGES_HIDDEN
        two_blocks = 2 * images / blocks.count
        fits = (two_blocks + self.weights) * workload.element_bytes < workload.target.l2_bytes * _PREFETCHED_SHARE
        if fits and self.prefetches_images:
            hidden += fitted.PREFETCHED_IMAGES_HIDDEN * (1 - 1 / blocks.count)  # all blocks but the first
        elif self.prefetches_inputs and self.results:
            hidden += fitted.PREFETCHED_IMAGES_HIDDEN
        return cost.overlapped(cycles, cost.fetch(workload, images, images), hidden)
