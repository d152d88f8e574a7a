"""Convolution and transposed convolution by Winograd's minimal filtering.

The output is cut into tiles. With a 3x3 window, a tile of 4x4 outputs reads 6x6 inputs. These are transformed into
36 *points*, each point is multiplied by its own matrix of weights, and the 36 products are transformed back into the
16 outputs. That takes 36 multiplications for each channel and filter, where the direct way takes 144.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf, prod, sqrt
from typing import ClassVar, Literal

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div, round_up
from strop.targets import Target
from strop.templates import cost, fitted
from strop.templates.correlation import correlation, is_convolution, is_depthwise
from strop.templates.cpu.cook_toom import MOST_POINTS, TRANSFORM_STEPS
from strop.templates.cpu.padding import copy_cycles
from strop.templates.cpu.winograd_copied import CopiedWinogradKernel, can_copy, run_length, runs_together
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_points import WinogradByPoint
from strop.templates.cpu.winograd_prefetches import NextTiles, image_bytes, prefetches_images
from strop.templates.cpu.winograd_rounded import RoundedWinogradByPoint, RoundedWinogradKernel
from strop.templates.cpu.winograd_tiling import TiledAxis, WinogradTiling, winograd_tiling
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.register_tile import (
    Blocks,
    RegisterTile,
    narrower_tiles,
    product_cycles,
    product_traits,
    register_tiles,
)
from strop.templates.rounding import MOST_DEPTH, ROUNDED_PRECISIONS, rounding_of, row_cycles, scaling_cycles
from strop.templates.template import Template, Workload, knob

_MOST_AMPLIFICATION = 150  # two axes of the largest transform stay under it
_PRECISION_ERRORS = 3  # on noise. On images, the finer scales then still give less error than a direct convolution has
_MOST_SIZES = 10
_MOST_EVEN_BLOCK = 32  # tiles; the usual sizes above it lie close enough together
_SQUARE_ALLOWANCE = 1.2  # times the multiplications, for which a tile with equal sides is still tried


def _sizes(workload: Workload) -> list[tuple[int, ...]]:
    """Return the tile sizes that no other beats in both multiplications and size of weights, and the square ones."""
    along_axes = [_sizes_along(TiledAxis(axis, 1)) for axis in correlation(workload.task).axes]
    tilings = {size: winograd_tiling(workload.task, size) for size in product(*along_axes)}
    kept: list[tuple[int, ...]] = []
    fewest = inf
    for size in sorted(tilings, key=lambda size: (tilings[size].points, tilings[size].tiles, size)):
        tiling = tilings[size]
        if kept and tiling.amplification > _MOST_AMPLIFICATION:
            continue
        multiplications = tiling.points * tiling.tiles
        allowance = _SQUARE_ALLOWANCE if len(set(size)) == 1 else 1
        if multiplications < allowance * fewest:
            kept.append(size)
            fewest = min(fewest, multiplications)
    while len(kept) > _MOST_SIZES:
        kept.remove(max(kept, key=lambda size: max(size) / min(size)))
    return kept


def _sizes_along(axis: TiledAxis) -> Sequence[int]:
    if axis.taps <= 1:
        return [1]
    largest = min(MOST_POINTS + 1 - axis.taps, max(axis.length, 2))
    return range(2, largest + 1)


def _most_tiles(workload: Workload) -> int:
    return max(winograd_tiling(workload.task, size).tiles for size in _sizes(workload))


def _tiles(workload: Workload) -> list[RegisterTile]:
    filters = correlation(workload.task).filters
    if workload.threads <= cost.FEW_THREADS:
        return register_tiles(workload.target, _most_tiles(workload), filters, workload.dot)
    return narrower_tiles(workload.target, _most_tiles(workload), filters, workload.dot)


def _blocks(workload: Workload) -> list[int]:
    """A narrow product is so quick that it waits for a panel which only the smallest block uses."""
    blocks = tile_blocks(_most_tiles(workload))
    if workload.threads > cost.FEW_THREADS:  # these give each thread two blocks, one, or half of one
        tile_counts = {winograd_tiling(workload.task, size).tiles for size in _sizes(workload)}
        counts = (2 * workload.threads, workload.threads, workload.threads // 2)
        even = {ceil_div(tiles, count) for tiles in tile_counts for count in counts}
        blocks = sorted({*blocks, *(size for size in even if blocks[0] < size < _MOST_EVEN_BLOCK)})
    return blocks[1:] if workload.task.precision and len(blocks) > 1 else blocks


def _shared(workload: Workload) -> list[bool]:
    """Ranking starts from the last. From True, a narrow kernel would never reach the small blocks that prefetch."""
    return [True, False] if workload.task.precision else [False, True]


def _borders(workload: Workload) -> list[str]:
    return ["check", "copy"] if can_copy(workload.variant) else ["check"]


def _images(workload: Workload) -> list[bool]:
    """In a narrow precision, `prefetch` decides this too."""
    is_large = image_bytes(workload.variant) > workload.target.l2_bytes
    return [False, True] if is_large and not workload.task.precision else [False]


def tile_blocks(most_tiles: int) -> list[int]:
    """Return sizes of blocks, up to the first that holds all the tiles."""
    sizes = [6, 12, 18, 24, 36, 48, 72, 108, 192]
    smaller = [size for size in sizes if size < most_tiles]
    return sizes[: len(smaller) + 1]


@dataclass(frozen=True)
class Winograd(Template):
    """Winograd convolution. Tiles of the input are transformed so that a few large matrix products, with
    weights transformed at compile time, do the work in fewer multiplications and with more rounding error.

    for each block of tiles and each group (parallel):
        transform the block's inputs; in a narrow precision, round them
        for each phase and panel of filters:
            for each point of the transform: multiply, by register tiles
            transform the products back, finish and store

    With `shared`, all inputs are transformed in a stage of their own, and panels are work items too.
    With `by_point`, the products are a second stage, whose items are register tiles, and a third transforms them back.
    """

    template: ClassVar[str] = "winograd"
    is_exact: ClassVar[bool] = False
    handles_open_sizes: ClassVar[bool] = True
    precisions: ClassVar[frozenset[str]] = ROUNDED_PRECISIONS

    size: tuple[int, ...] = knob(_sizes, "outputs of one Winograd tile, along each axis")
    tile: RegisterTile = knob(_tiles, "Winograd tiles x vectors of filters held in registers")
    block: int = knob(_blocks, "Winograd tiles that are transformed and multiplied together")
    shared: bool = knob(_shared, "let threads share the transformed inputs and divide the filters")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")
    by_point: bool = knob(cost.on_many_threads, "let many threads divide the points of the transform", default=False)
    border: Literal["check", "copy"] = knob(_borders, "check each pixel, or pad a copy of the input", default="check")
    images: bool = knob(_images, "fetch the next block's pixels during this block's products", default=False)

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or is_depthwise(variant.task):
            return False
        if not variant.inputs[1].constant or variant.task.op.is_exact:
            return False
        conv = correlation(variant.task)
        if variant.task.precision and conv.depth > MOST_DEPTH:
            return False
        most_taps = max(TiledAxis(axis, 1).taps for axis in conv.axes)
        return 1 < most_taps < MOST_POINTS

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        tiling = winograd_tiling(io.variant.task, self.size)
        kernel: WinogradKernel
        if io.variant.task.precision:
            rounded = RoundedWinogradByPoint if self.by_point else RoundedWinogradKernel
            kernel = rounded(k, io, tiling, self.tile, self.block, self.prefetch)
        else:
            plain = WinogradByPoint if self.by_point else WinogradKernel
            if self._copies(io.variant):
                plain = CopiedWinogradKernel
            kernel = plain(k, io, tiling, io.dot, self.tile, self.block, self.prefetch, io.dot.accumulator)
        if self._prefetches_images(io.variant, io.target):
            kernel.next_tiles = NextTiles(k, io, tiling, tiling.conv.matrices * kernel.panels.count)
        kernel.emit(self.shared)

    def _copies(self, variant: Variant) -> bool:
        return self.border == "copy" and not self.by_point and can_copy(variant)

    def _prefetches_images(self, variant: Variant, target: Target) -> bool:
        is_wanted = self.prefetch if variant.task.precision else self.images
        if not is_wanted or self.shared or self.by_point:
            return False
        tiling = winograd_tiling(variant.task, self.size)
        return prefetches_images(variant, target, tiling, Blocks(tiling.tiles, self.tile.rows, self.block))

    def _forms(self, workload: Workload) -> list[Template]:
        if workload.threads <= cost.FEW_THREADS:
            return [self]
        return [replace(self, shared=shared, by_point=False) for shared in (False, True)]

    def code_key(self, workload: Workload) -> Hashable:
        variant = workload.origin[0] if workload.origin else workload.variant
        border = self.border if self._copies(variant) else "check"
        images = self.images and not variant.task.precision and self._prefetches_images(variant, workload.target)
        return replace(self, shared=self.shared or self.by_point, border=border, images=images)

    def error(self, workload: Workload) -> float:
        tiling = winograd_tiling(workload.task, self.size)
        precision = workload.task.precision
        if precision:
            return tiling.amplification * precision.error(tiling.depth)
        # Rounding errors add up like noise, with the square root of their number.
        return workload.rounding_error * tiling.amplification * sqrt(tiling.depth + TRANSFORM_STEPS)

    def is_within(self, workload: Workload, error_limit: float) -> bool:
        """Whoever chose a precision has accepted its error. Sizes that stay near that are within any limit."""
        usual = workload.usual
        return self.error(usual) <= max(error_limit, _PRECISION_ERRORS * usual.task.precision_error)

    def work(self, workload: Workload) -> tuple[int, int]:
        tiling = winograd_tiling(workload.task, self.size)
        weights = tiling.conv.matrices * tiling.points * tiling.depth * tiling.conv.filters
        return 2 * weights * tiling.tiles, weights * workload.element_bytes

    def traits(self, workload: Workload) -> dict[str, float]:
        tiling = winograd_tiling(workload.task, self.size)
        blocks = Blocks(tiling.tiles, self.tile.rows, self.block)
        flops, weight_bytes = self.work(workload)
        block_bytes = tiling.points * blocks.most_rows * tiling.depth * workload.element_bytes
        return product_traits(workload, self.tile, blocks, tiling.depth, tiling.conv.filters, workload.dot) | {
            "points": tiling.points,
            "saving": workload.task.flops / flops,
            "block_in_l2": block_bytes / workload.target.l2_bytes,
            "weights_in_l2": weight_bytes / workload.target.l2_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        tiling = winograd_tiling(workload.task, self.size)
        blocks = Blocks(tiling.tiles, self.tile.rows, self.block)
        if self.by_point:
            return self._cycles_by_point(workload, tiling, blocks)
        copying = copy_cycles(workload, workload.dot.left) if self._copies(workload.variant) else 0
        return copying + self._cycles_by_block(workload, tiling, blocks)

    def _cycles_by_block(self, workload: Workload, tiling: WinogradTiling, blocks: Blocks) -> float:
        conv = tiling.conv
        width = self.tile.vectors * workload.target.lanes
        panels = conv.matrices * ceil_div(conv.filters, width)
        block_inputs = tiling.points * blocks.most_rows * tiling.depth
        block_scratch = block_inputs + tiling.points * blocks.most_rows * width * _float_size(workload)

        held_inputs = block_inputs * blocks.count * conv.groups if self.shared else block_inputs
        input_cycles = _copied_input_cycles if self._copies(workload.variant) else _input_transform_cycles
        first_part = input_cycles(workload, tiling, held_inputs)
        second_part = self._multiply_cycles(workload, tiling, blocks, panels, block_scratch)
        second_part += _output_transform_cycles(workload, tiling, block_scratch)
        fill = tiling.tiles / (blocks.most_rows * blocks.count)
        if workload.threads > cost.FEW_THREADS:
            second_part += panels * tiling.tiles * tiling.points * fitted.WINOGRAD_PANEL_POINT
            second_part += self._cold_start_cycles(workload, tiling, blocks, panels, block_scratch)
        if self.shared:
            fill *= (
                conv.matrices * round_up(conv.filters, workload.target.lanes) / (panels * width) if panels > 1 else 1
            )
            second_part += cost.exchange(workload, conv.groups * tiling.tiles * tiling.points * tiling.depth)
            if workload.threads > cost.FEW_THREADS:  # the lines that a thread writes were last read by others
                first_part += cost.exchange(workload, conv.groups * tiling.tiles * tiling.points * tiling.depth)
            first_stage = cost.on_threads(workload, first_part, tiling.tiles * conv.groups)
            second_stage = cost.on_threads(workload, second_part, blocks.count * panels, fill)
            return first_stage + second_stage + 1  # so that the simpler form wins a tie
        cycles = first_part + second_part
        if workload.threads > cost.FEW_THREADS:
            return cost.on_threads(workload, cycles, blocks.count * conv.groups, fill)
        if blocks.count <= workload.threads:  # all wait for the thread that has the largest block
            cycles *= blocks.most_rows * blocks.count / tiling.tiles
        return cost.on_threads(workload, cycles, blocks.count * conv.groups)

    def _cold_start_cycles(
        self, workload: Workload, tiling: WinogradTiling, blocks: Blocks, panels: int, block_scratch: int
    ) -> float:
        """Return what many threads wait in all for their own scratch, and for the blocks that several of them read."""
        block_inputs = tiling.points * blocks.most_rows * tiling.depth
        all_blocks = blocks.count * tiling.conv.groups
        threads = min(workload.threads, blocks.count * panels if self.shared else all_blocks)
        own_scratch = block_scratch - block_inputs if self.shared else block_scratch
        read_again = max(threads - all_blocks, 0) * block_inputs
        waiting = threads * own_scratch * fitted.COLD_RESULT_BYTE + read_again * fitted.FOREIGN_ROW_BYTE
        return workload.element_bytes * waiting

    def _cycles_by_point(self, workload: Workload, tiling: WinogradTiling, blocks: Blocks) -> float:
        conv = tiling.conv
        target = workload.target
        products = conv.matrices * tiling.points
        columns = round_up(conv.filters, target.lanes)
        width = min(self.tile.vectors * target.lanes, columns)
        panels = ceil_div(columns, width)
        inputs = conv.groups * tiling.points * tiling.tiles * tiling.depth
        results = products * tiling.tiles * columns * _float_size(workload)
        weights = products * tiling.depth * columns

        items = products * panels * blocks.tiles
        cycles = products * product_cycles(
            self.tile, target, tiling.tiles, conv.filters, tiling.depth, WinogradKernel.unroll, workload.dot
        )
        cycles += items * (fitted.WORK_ITEM + fitted.TILE_ITEM)
        if workload.task.precision:
            cycles += items * fitted.WINOGRAD_SCALED_TILE
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        # Each tile reads its panel, each panel its block's inputs, and each block its point's weights.
        block_inputs = blocks.most_rows * tiling.depth
        panel_size = tiling.depth * width
        rereading = fitted.PANEL_REREAD * cost.fetch(
            workload, weights * blocks.tiles, panel_size + blocks.tile * tiling.depth
        )
        rereading += cost.fetch(
            workload, products * blocks.count * block_inputs * (panels - 1), block_inputs + panel_size
        )
        rereading += cost.fetch(workload, weights * (blocks.count - 1), block_inputs + tiling.depth * columns)
        cycles = cost.overlapped(cycles, rereading, fitted.REREAD_HIDDEN)
        sharers = workload.threads / products  # of one point
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch else fitted.WEIGHTS_HIDDEN
        cycles = cost.overlapped(
            cycles, cost.first_fetch(workload, weights, max(min(sharers, blocks.count), 1)), hidden
        )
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

    def _multiply_cycles(
        self, workload: Workload, tiling: WinogradTiling, blocks: Blocks, panels: int, block_scratch: int
    ) -> float:
        conv = tiling.conv
        target = workload.target
        products = conv.matrices * tiling.points
        weights = products * tiling.depth * round_up(conv.filters, target.lanes)
        footprint = block_scratch + tiling.points * tiling.depth * self.tile.vectors * target.lanes

        cycles = products * product_cycles(
            self.tile, target, tiling.tiles, conv.filters, tiling.depth, WinogradKernel.unroll, workload.dot
        )
        if workload.task.precision:
            cycles += tiling.points * panels * blocks.tiles * fitted.WINOGRAD_SCALED_TILE
        images = image_bytes(workload.variant) // workload.element_bytes
        is_prefetched = self._prefetches_images(workload.variant, target)
        if is_prefetched:
            footprint += images // blocks.count
        if is_prefetched and not workload.task.precision:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
            is_prefetched = weights * workload.element_bytes < target.l2_bytes  # more would push the pixels out again
        if not is_prefetched and images * workload.element_bytes > target.l2_bytes:
            cycles += fitted.WINOGRAD_IMAGE_FETCHES * cost.fetch(workload, images, images)
        if workload.origin or workload.task.precision:
            # A short, wide tile wastes few rows. But it can wait longer for its panel than it multiplies.
            panel_size = tiling.depth * self.tile.vectors * target.lanes
            waiting = fitted.WINOGRAD_PANEL_FETCHES * cost.fetch(workload, weights * blocks.tiles, panel_size)
            cycles = max(cycles, waiting)
        if self.prefetch:
            cycles *= 1 + fitted.PREFETCH_OVERHEAD
        reading_inputs = cost.fetch(workload, panels * tiling.tiles * tiling.points * tiling.depth, footprint)
        one_block = cost.overlapped(cycles, reading_inputs, fitted.WINOGRAD_INPUTS_HIDDEN) / blocks.count

        # Every block reads all the weights. Each thread's first block finds them further away than its later ones.
        hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if self.prefetch else fitted.WINOGRAD_WEIGHTS_HIDDEN
        first_blocks = min(blocks.count, workload.threads)
        # If many threads all read the same weights, most find them in the shared cache.
        readers = replace(workload, cold=False) if first_blocks > cost.FEW_THREADS and not self.shared else workload
        first_fetch = cost.first_fetch(readers, weights, first_blocks) / first_blocks
        first_block = cost.overlapped(one_block, first_fetch, hidden)
        later_block = cost.overlapped(one_block, cost.fetch(workload, weights, weights + footprint), hidden)
        return first_blocks * first_block + (blocks.count - first_blocks) * later_block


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
