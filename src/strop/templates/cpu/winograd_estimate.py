"""The estimate of a Winograd convolution."""

from dataclasses import dataclass, replace
from math import prod

from strop.ir.loops import ceil_div, round_up
from strop.templates import cost, fitted
from strop.templates.cpu.padding import copy_cycles
from strop.templates.cpu.winograd_copied import run_length, runs_together
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_prefetches import image_bytes
from strop.templates.cpu.winograd_tiling import WinogradTiling
from strop.templates.operands import CHANNEL, epilogue_cycles
from strop.templates.register_tile import Blocks, RegisterTile, product_cycles
from strop.templates.rounding import rounding_of, row_cycles, scaling_cycles
from strop.templates.template import Workload


@dataclass(kw_only=True)
class WinogradEstimate:
    """One schedule of `Winograd` on one workload. The fields after `tiling` are its knobs, as they take effect."""

    workload: Workload
    tiling: WinogradTiling
    tile: RegisterTile
    block: int
    shared: bool
    prefetch: bool
    copies: bool
    prefetches_images: bool

    def __post_init__(self) -> None:
        workload = self.workload
        tiling = self.tiling
        self.blocks = Blocks(tiling.tiles, self.tile.rows, self.block)
        self.width = self.tile.vectors * workload.target.lanes
        self.panels = tiling.conv.matrices * ceil_div(tiling.conv.filters, self.width)
        block_points = tiling.points * self.blocks.most_rows
        self.block_inputs = block_points * tiling.depth
        self.block_scratch = self.block_inputs + block_points * self.width * _float_size(workload)
        self.images = image_bytes(workload.variant) // workload.element_bytes

    def by_block(self) -> float:
        """Return the time if threads divide the blocks of tiles and, with `shared`, the panels."""
        workload = self.workload
        tiling = self.tiling
        blocks = self.blocks
        conv = tiling.conv
        held_inputs = self.block_inputs * blocks.count * conv.groups if self.shared else self.block_inputs
        input_cycles = _copied_input_cycles if self.copies else _input_transform_cycles
        first_part = input_cycles(workload, tiling, held_inputs)
        second_part = self._multiply_cycles() + _output_transform_cycles(workload, tiling, self.block_scratch)
        if cost.has_many_threads(workload):
            second_part += self.panels * tiling.tiles * tiling.points * fitted.WINOGRAD_PANEL_POINT
            second_part += self._cold_start_cycles()
            if self.prefetch and not workload.task.precision:
                second_part += self.panels * blocks.tiles * tiling.points * fitted.WINOGRAD_PREFETCH_START

        fill = tiling.tiles / (blocks.most_rows * blocks.count)
        if self.shared:
            elapsed = self._in_two_stages(first_part, second_part, fill) + cost.TIE_BREAK
        else:
            elapsed = self._in_one_stage(first_part + second_part, fill)
        return elapsed + copy_cycles(workload, workload.dot.left) if self.copies else elapsed

    def _in_one_stage(self, cycles: float, fill: float) -> float:
        workload = self.workload
        blocks = self.blocks
        items = blocks.count * self.tiling.conv.groups
        if cost.has_many_threads(workload):
            return cost.on_threads(workload, cycles, items, fill)
        if blocks.count <= workload.threads:  # all wait for the thread that has the largest block
            cycles *= blocks.most_rows * blocks.count / self.tiling.tiles
        return cost.on_threads(workload, cycles, items)

    def _in_two_stages(self, first_part: float, second_part: float, fill: float) -> float:
        workload = self.workload
        tiling = self.tiling
        conv = tiling.conv
        if self.panels > 1:
            fill *= conv.matrices * round_up(conv.filters, workload.target.lanes) / (self.panels * self.width)
        exchanging = cost.exchange(workload, conv.groups * tiling.tiles * tiling.points * tiling.depth)
        if cost.has_many_threads(workload):  # the lines that a thread writes were last read by others
            first_part += exchanging
        first_stage = cost.on_threads(workload, first_part, tiling.tiles * conv.groups)
        return first_stage + cost.on_threads(workload, second_part + exchanging, self.blocks.count * self.panels, fill)

    def _cold_start_cycles(self) -> float:
        """Return what many threads wait in all for their own scratch, and for the blocks that several of them read."""
        all_blocks = self.blocks.count * self.tiling.conv.groups
        threads = min(self.workload.threads, self.blocks.count * self.panels if self.shared else all_blocks)
        own_scratch = self.block_scratch - self.block_inputs if self.shared else self.block_scratch
        read_again = max(threads - all_blocks, 0) * self.block_inputs
        waiting = threads * own_scratch * fitted.COLD_RESULT_BYTE + read_again * fitted.FOREIGN_ROW_BYTE
        return self.workload.element_bytes * waiting

    def _one_product_cycles(self) -> float:
        """Return the time to multiply all tiles at one point by one matrix of weights."""
        workload = self.workload
        tiling = self.tiling
        filters = tiling.conv.filters
        unroll = WinogradKernel.unroll
        return product_cycles(self.tile, workload.target, tiling.tiles, filters, tiling.depth, unroll, workload.dot)

    def _multiply_cycles(self) -> float:
        workload = self.workload
        tiling = self.tiling
        blocks = self.blocks
        conv = tiling.conv
        target = workload.target
        products = conv.matrices * tiling.points
        weights = products * tiling.depth * round_up(conv.filters, target.lanes)
        footprint = self.block_scratch + tiling.points * tiling.depth * self.width

        cycles = products * self._one_product_cycles()
        if workload.task.precision:
            cycles += tiling.points * self.panels * blocks.tiles * fitted.WINOGRAD_SCALED_TILE
        if self.prefetches_images:
            footprint += self.images // blocks.count
        cycles = self._with_image_fetch(cycles, weights)
        if workload.origin or workload.task.precision:
            # A short, wide tile wastes few rows. But it can wait longer for its panel than it multiplies.
            panel_size = tiling.depth * self.width
            waiting = fitted.WINOGRAD_PANEL_FETCHES * cost.fetch(workload, weights * blocks.tiles, panel_size)
            cycles = max(cycles, waiting)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        reading_inputs = cost.fetch(workload, self.panels * tiling.tiles * tiling.points * tiling.depth, footprint)
        one_block = cost.overlapped(cycles, reading_inputs, fitted.WINOGRAD_INPUTS_HIDDEN) / blocks.count

        # Every block reads all the weights. Each thread's first block finds them further away than its later ones.
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch else fitted.WINOGRAD_WEIGHTS_HIDDEN
        first_blocks = min(blocks.count, workload.threads)
        # If many threads all read the same weights, most find them in the shared cache.
        readers = replace(workload, cold=False) if first_blocks > cost.FEW_THREADS and not self.shared else workload
        first_fetch = cost.first_fetch(readers, weights, first_blocks) / first_blocks
        first_block = cost.overlapped(one_block, first_fetch, hidden)
        if cost.has_many_threads(workload) and not workload.task.precision and self._stays_in_l2(weights + footprint):
            hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN  # a prefetch would bring the weights no nearer
        later_block = cost.overlapped(one_block, cost.fetch(workload, weights, weights + footprint), hidden)
        return first_blocks * first_block + (blocks.count - first_blocks) * later_block

    def _stays_in_l2(self, elements: int) -> bool:
        return elements * self.workload.element_bytes <= self.workload.target.l2_bytes * (1 - fitted.CACHE_MARGIN)

    def _with_image_fetch(self, cycles: float, weights: int) -> float:
        """Add the wait for images that outgrow a core's own cache, unless they are prefetched."""
        workload = self.workload
        cache_size = workload.target.l2_bytes / workload.element_bytes
        is_hidden = self.prefetches_images
        if not workload.task.precision:
            if cost.has_many_threads(workload):  # no form of it prefetches them there
                return cycles
            if self.prefetches_images:
                cycles *= 1 + fitted.PREFETCH_OVERHEAD
            is_hidden = is_hidden and weights < cache_size  # more weights would push the pixels out again
        if is_hidden or self.images <= cache_size:
            return cycles
        return cycles + fitted.WINOGRAD_IMAGE_FETCHES * cost.fetch(workload, self.images, self.images)

    def by_point(self) -> float:
        """Return the time if threads divide the points of the transform."""
        workload = self.workload
        tiling = self.tiling
        blocks = self.blocks
        conv = tiling.conv
        target = workload.target
        products = conv.matrices * tiling.points
        columns = round_up(conv.filters, target.lanes)
        width = min(self.width, columns)
        panels = ceil_div(columns, width)
        inputs = conv.groups * tiling.points * tiling.tiles * tiling.depth
        results = products * tiling.tiles * columns * _float_size(workload)
        weights = products * tiling.depth * columns

        items = products * panels * blocks.tiles
        cycles = products * self._one_product_cycles()
        cycles += items * (fitted.WORK_ITEM + fitted.TILE_ITEM)
        if workload.task.precision:
            cycles += items * fitted.WINOGRAD_SCALED_TILE
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        # Each tile reads its panel, each panel its block's inputs, and each block its point's weights.
        block_inputs = blocks.most_rows * tiling.depth
        panel_size = tiling.depth * width
        tile_inputs = blocks.tile * tiling.depth
        inputs_read_again = products * blocks.count * block_inputs * (panels - 1)
        rereading = fitted.PANEL_REREAD * cost.fetch(workload, weights * blocks.tiles, panel_size + tile_inputs)
        rereading += cost.fetch(workload, inputs_read_again, block_inputs + panel_size)
        rereading += cost.fetch(workload, weights * (blocks.count - 1), block_inputs + tiling.depth * columns)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        sharers = workload.threads / products  # of one point
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch else fitted.WEIGHTS_HIDDEN
        readers = max(min(sharers, blocks.count), 1)
        cycles = cost.overlapped(cycles, cost.first_fetch(workload, weights, readers), hidden)
        foreign = inputs * max(sharers / blocks.count, 1) + results
        cycles += workload.element_bytes * foreign * fitted.FOREIGN_ROW_BYTE
        fill = tiling.tiles * columns / (blocks.tiles * min(blocks.tile, tiling.tiles) * panels * width)

        transforming = _input_transform_cycles(workload, tiling, inputs) + cost.exchange(workload, inputs)
        chunks = 1 if workload.task.precision else ceil_div(tiling.depth, WinogradKernel.chunk)
        input_items = tiling.tiles * conv.groups * chunks
        finishing = _output_transform_cycles(workload, tiling, results) + cost.exchange(workload, results)
        output_items = tiling.tiles * conv.matrices * ceil_div(conv.filters, WinogradKernel.chunk)
        return (
            cost.on_threads(workload, transforming, input_items)
            + cost.on_threads(workload, cycles, items, fill)
            + cost.on_threads(workload, finishing, output_items)
        )


def _input_transform_cycles(workload: Workload, tiling: WinogradTiling, held_inputs: int) -> float:
    conv = tiling.conv
    lanes = workload.target.lanes
    x = workload.variant.inputs[0]
    vector_cycles = fitted.WINOGRAD_INPUT_PASS * tiling.passes
    if x.strides[CHANNEL] > 1 and not x.block:  # each lane is loaded by itself
        vector_cycles += min(conv.channels, lanes)
    points = conv.groups * tiling.tiles * tiling.points * prod(tiling.input_phases)
    cycles = points * (ceil_div(conv.channels, lanes) * vector_cycles + fitted.WINOGRAD_INPUT_POINT)
    if workload.task.precision:
        point_cycles = fitted.WINOGRAD_ROUNDING * row_cycles(rounding_of(workload.dot), lanes, tiling.depth)
        cycles += conv.groups * tiling.tiles * tiling.points * point_cycles
    return cycles + fitted.SCRATCH_WRITE_FETCHES * cost.fetch(workload, points * conv.channels, held_inputs)


def _copied_input_cycles(workload: Workload, tiling: WinogradTiling, held_inputs: int) -> float:
    lanes = workload.target.lanes
    points = tiling.tiles * tiling.points
    transforms = prod(tiling.input_phases[:-1]) // runs_together(tiling, lanes)
    vectors = points * transforms * ceil_div(run_length(tiling), lanes)
    cycles = vectors * fitted.WINOGRAD_INPUT_PASS * tiling.passes
    return cycles + fitted.SCRATCH_WRITE_FETCHES * cost.fetch(workload, points * tiling.depth, held_inputs)


def _output_transform_cycles(workload: Workload, tiling: WinogradTiling, block_scratch: int) -> float:
    conv = tiling.conv
    lanes = workload.target.lanes
    product_vectors = conv.matrices * tiling.tiles * tiling.points * ceil_div(conv.filters, lanes)
    output_vectors = workload.task.output.size / min(lanes, conv.filters)
    cycles = product_vectors * (fitted.WINOGRAD_OUTPUT_PASS * tiling.passes + fitted.WINOGRAD_OUTPUT_VECTOR)
    cycles += output_vectors * epilogue_cycles(workload.variant)
    if workload.task.precision:
        cycles += product_vectors * scaling_cycles(rounding_of(workload.dot))
    products = product_vectors * lanes * _float_size(workload)
    return cycles + fitted.WINOGRAD_PRODUCT_FETCHES * cost.fetch(workload, products, block_scratch)


def _float_size(workload: Workload) -> int:
    """Return the size of a product, in the elements that `cost` counts. It is a float, whatever the operands are."""
    return workload.task.output.dtype.bytes // workload.element_bytes
