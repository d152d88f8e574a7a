"""Convolution and transposed convolution by Winograd's minimal filtering.

The output is cut into tiles. With a 3x3 window, a tile of 4x4 outputs reads 6x6 inputs. These are transformed into
36 *points*, each point is multiplied by its own matrix of weights, and the 36 products are transformed back into the
16 outputs. That takes 36 multiplications for each channel and filter, where the direct way takes 144.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import inf, sqrt
from typing import ClassVar, Literal

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import ceil_div
from strop.targets import Target
from strop.templates import cost
from strop.templates.correlation import correlation, is_convolution, is_depthwise
from strop.templates.cpu.cook_toom import MOST_POINTS, TRANSFORM_STEPS
from strop.templates.cpu.winograd_copied import CopiedWinogradKernel, can_copy
from strop.templates.cpu.winograd_estimate import WinogradEstimate
from strop.templates.cpu.winograd_kernel import WinogradKernel
from strop.templates.cpu.winograd_points import WinogradByPoint
from strop.templates.cpu.winograd_prefetches import NextTiles, image_bytes, prefetches_images
from strop.templates.cpu.winograd_rounded import RoundedWinogradByPoint, RoundedWinogradKernel
from strop.templates.cpu.winograd_tiling import TiledAxis, winograd_tiling
from strop.templates.operands import Operands
from strop.templates.register_tile import Blocks, RegisterTile, product_traits, tiles_for_threads
from strop.templates.rounding import MOST_DEPTH, ROUNDED_PRECISIONS
from strop.templates.template import Template, Workload, knob

_MOST_AMPLIFICATION = 150  # two axes of the largest transform stay under it
_PRECISION_ERRORS = 3  # on noise. On images, the finer scales then still give less error than a direct convolution has
_MOST_SIZES = 10
_BLOCK_SIZES = (6, 12, 18, 24, 36, 48, 72, 108, 192)  # tiles
_MOST_EVEN_BLOCK = 32  # tiles; the usual sizes above it lie close enough together
_SMALL_WEIGHTS = 0.25  # of the second-level cache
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
    return tiles_for_threads(workload, _most_tiles(workload), correlation(workload.task).filters)


def _blocks(workload: Workload) -> list[int]:
    """A narrow precision leaves out the smallest block. Its products are so quick that it would wait for weights."""
    blocks = tile_blocks(_most_tiles(workload))
    if cost.has_many_threads(workload):  # these give each thread two blocks, one, or half of one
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
    """In a narrow precision, `prefetch` decides this too. On many threads, the next block is mostly another's."""
    cache_bytes = workload.target.l2_bytes
    if image_bytes(workload.variant) <= cache_bytes or workload.task.precision or cost.has_many_threads(workload):
        return [False]
    # Beside small weights it gains inside a model. A trial could not see that, since it finds its images in a cache.
    tilings = (winograd_tiling(workload.task, size) for size in _sizes(workload))
    most_weights = max(tiling.points * tiling.depth * tiling.conv.filters * tiling.conv.matrices for tiling in tilings)
    return [True] if most_weights * workload.element_bytes < _SMALL_WEIGHTS * cache_bytes else [False, True]


def tile_blocks(most_tiles: int) -> list[int]:
    """Return sizes of blocks, up to the first that holds all the tiles."""
    smaller = [size for size in _BLOCK_SIZES if size < most_tiles]
    return list(_BLOCK_SIZES[: len(smaller) + 1])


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
        if not cost.has_many_threads(workload):
            return [self]
        forms = [replace(self, shared=shared, by_point=False) for shared in (False, True)]
        return [*forms, replace(forms[0], block=_blocks(workload.usual)[0])]  # which may give each thread one tile

    def code_key(self, workload: Workload) -> Hashable:
        variant = workload.kernel_variant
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
        estimate = WinogradEstimate(
            workload=workload,
            tiling=winograd_tiling(workload.task, self.size),
            tile=self.tile,
            block=self.block,
            shared=self.shared,
            prefetch=self.prefetch,
            copies=self._copies(workload.variant),
            prefetches_images=self._prefetches_images(workload.variant, workload.target),
        )
        cycles = estimate.by_point() if self.by_point else estimate.by_block()
        return cycles + cost.TIE_BREAK if self.images else cycles
