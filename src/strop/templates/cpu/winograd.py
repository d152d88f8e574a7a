"""Convolution and transposed convolution by Winograd's minimal filtering."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod, sqrt
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Index, all_of, constant, ravel, unravel, where, within
from strop.ir.loops import Packing, Pointer, View, ceil_div, round_up
from strop.templates import cost
from strop.templates.correlation import correlation, input_block, is_convolution, is_depthwise
from strop.templates.cpu.cook_toom import LARGEST
from strop.templates.cpu.separable import Separable
from strop.templates.cpu.winograd_tiling import TiledAxis, Tiling, tiling, transform_weights
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.register_tile import (
    Blocks,
    Panels,
    RegisterTile,
    Sums,
    product_cycles,
    product_traits,
    register_tiles,
    stacked_matrices,
)
from strop.templates.template import Template, Workload, knob

_CHUNK = 64  # channels that are transformed together; one tile of them stays in the first-level cache
_MOST_AMPLIFICATION = 150  # two axes of the largest transform stay under it
_MOST_SIZES = 10


def _sizes(workload: Workload) -> list[tuple[int, ...]]:
    """The tile sizes that no other beats in both multiplications and bytes of weights, and the cubic ones."""
    plain = [TiledAxis(axis, 1) for axis in correlation(workload.task).axes]
    along = [range(2, min(LARGEST + 1 - a.taps, max(a.length, 2)) + 1) if a.taps > 1 else [1] for a in plain]
    options = {sizes: tiling(workload.task, sizes) for sizes in product(*along)}
    ordered = sorted(options, key=lambda s: (options[s].points, options[s].tiles, s))
    kept: list[tuple[int, ...]] = []
    fewest = float("inf")
    for sizes in ordered:
        work = options[sizes].points * options[sizes].tiles
        is_accurate = options[sizes].amplification <= _MOST_AMPLIFICATION or not kept
        if is_accurate and (work < fewest or (len(set(sizes)) == 1 and work < 1.2 * fewest)):
            kept.append(sizes)
            fewest = min(fewest, work)
    while len(kept) > _MOST_SIZES:
        kept.remove(max(kept, key=lambda sizes: max(sizes) / min(sizes)))
    return kept


def _tiles(workload: Workload) -> list[RegisterTile]:
    counts = [tiling(workload.task, sizes).tiles for sizes in _sizes(workload)]
    filters = correlation(workload.task).filters
    return register_tiles(workload.target, max(counts), filters)


def _blocks(workload: Workload) -> list[int]:
    most = max(tiling(workload.task, sizes).tiles for sizes in _sizes(workload))
    sizes = [6, 12, 18, 24, 36, 48, 72, 108, 192]
    return sizes[: sum(size < most for size in sizes) + 1]


@dataclass(frozen=True)
class Winograd(Template):
    """Winograd convolution. Tiles of the input are transformed so that a few large matrix products, with
    weights transformed at compile time, do the work in fewer multiplications and with more rounding error.

    for each block of tiles and each group (parallel):
        transform the block's inputs
        for each phase and panel of filters:
            for each point of the transform: multiply, by register tiles
            transform the products back, finish and store

    With `shared`, all inputs are transformed in a stage of their own, and panels are work items too.
    """

    template: ClassVar[str] = "winograd"
    is_exact: ClassVar[bool] = False

    size: tuple[int, ...] = knob(_sizes, "outputs of one Winograd tile, along each axis")
    tile: RegisterTile = knob(_tiles, "Winograd tiles x vectors of filters held in registers")
    block: int = knob(_blocks, "Winograd tiles that are transformed and multiplied together")
    shared: bool = knob([False, True], "let threads share the transformed inputs and divide the filters")
    prefetch: bool = knob([False, True], "fetch the next weight panel while this one is in use")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant) or is_depthwise(variant.task):
            return False
        if not variant.inputs[1].constant or variant.task.op.is_exact:
            return False
        return 1 < max(TiledAxis(axis, 1).taps for axis in correlation(variant.task).axes) < LARGEST

    def error(self, workload: Workload) -> float:
        tiles = tiling(workload.task, self.size)
        # Rounding errors add up like noise: those of the sum, and some 16 steps' worth in the transforms.
        return 2.4e-8 * tiles.amplification * sqrt(tiles.depth + 16)

    def work(self, workload: Workload) -> tuple[int, int]:
        tiles = tiling(workload.task, self.size)
        weights = tiles.conv.matrices * tiles.points * tiles.depth * tiles.conv.filters
        return 2 * weights * tiles.tiles, 4 * weights

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        tiles = tiling(io.variant.task, self.size)
        conv, blocks = tiles.conv, Blocks(tiles.tiles, self.tile.rows, self.block)
        nest = _Nest(k, io, tiles, blocks, self)
        if self.shared:
            spectra = stacked_matrices(k, "spectra", tiles.points, tiles.tiles, tiles.depth, conv.groups)
            for tile, group in k.parallel(tiles.tiles, conv.groups):
                nest.transform_input(tile, group, spectra, tile)
            for block, group, *phase, panel in k.parallel(blocks.count, conv.groups, *nest.panel_shape):
                nest.multiply_and_finish(block, group, phase, panel, spectra, 0)
        else:
            spectra = stacked_matrices(k, "spectra", tiles.points, blocks.most_rows, tiles.depth)
            for block, group in k.parallel(blocks.count, conv.groups):
                first, end = map(k.let, blocks.rows(block))
                for tile in k.loop(end, first, "tile"):
                    nest.transform_input(tile, group, spectra, tile - first)
                for *phase, panel in k.grid(nest.panel_shape, "panel"):
                    nest.multiply_and_finish(block, group, phase, panel, spectra, first)

    def traits(self, workload: Workload) -> dict[str, float]:
        tiles, (flops, weight_bytes) = tiling(workload.task, self.size), self.work(workload)
        blocks, l2_bytes = Blocks(tiles.tiles, self.tile.rows, self.block), workload.target.l2_bytes
        return product_traits(workload, self.tile, blocks, tiles.depth, tiles.conv.filters) | {
            "points": tiles.points,
            "saving": workload.task.flops / flops,
            "block_in_l2": 4 * tiles.points * blocks.most_rows * tiles.depth / l2_bytes,
            "weights_in_l2": weight_bytes / l2_bytes,
        }

    def estimate(self, workload: Workload) -> float:
        tiles, target = tiling(workload.task, self.size), workload.target
        conv, blocks = tiles.conv, Blocks(tiles.tiles, self.tile.rows, self.block)
        matrices, width = conv.matrices, self.tile.vectors * target.lanes
        panels, vectors = matrices * ceil_div(conv.filters, width), ceil_div(conv.filters, target.lanes)
        samples, passes = tiles.tiles * tiles.points, len(self.size) - self.size.count(1)
        spectra, products = (tiles.points * blocks.most_rows * tiles.depth, tiles.points * blocks.most_rows * width)
        weights = matrices * tiles.points * tiles.depth * vectors * target.lanes

        x = workload.variant.inputs[0]
        gathers = min(conv.channels, target.lanes) if x.strides[CHANNEL] > 1 and not x.block else 0
        reads = conv.groups * samples * prod(tiles.input_phases)
        forward = reads * (ceil_div(conv.channels, target.lanes) * (1.7 * passes + gathers) + 2)
        held = spectra * (blocks.count * conv.groups if self.shared else 1)
        forward += 1.5 * cost.fetch(workload, conv.groups * samples * tiles.depth, held)
        backward = matrices * vectors * samples * (1.4 * passes + 0.5)
        backward += workload.task.output.size / min(target.lanes, conv.filters) * epilogue_cycles(workload.variant)
        backward += 0.5 * cost.fetch(workload, matrices * vectors * samples * target.lanes, products + spectra)
        compute = product_cycles(self.tile, target, tiles.tiles, conv.filters, tiles.depth, 4)
        compute *= matrices * tiles.points * (1.01 if self.prefetch else 1)
        footprint = spectra + products + tiles.points * tiles.depth * width
        compute = cost.overlapped(compute, cost.fetch(workload, panels * samples * tiles.depth, footprint), 0.7)

        hidden = 0.85 if self.prefetch else 0.4
        firsts = 1 if self.shared and blocks.count == 1 else min(blocks.count, workload.threads)
        each = compute / blocks.count
        total = backward + firsts * cost.overlapped(each, cost.first_fetch(workload, weights), hidden)
        total += (blocks.count - firsts) * cost.overlapped(
            each, cost.fetch(workload, weights, weights + footprint), hidden
        )
        if self.shared:
            total += cost.exchange(workload, conv.groups * samples * tiles.depth)
            first_stage = cost.on_threads(workload, forward, tiles.tiles * conv.groups)
            return first_stage + cost.on_threads(workload, total, blocks.count * panels) + 1
        uneven = blocks.most_rows * blocks.count / tiles.tiles if blocks.count <= workload.threads else 1
        return cost.on_threads(workload, (forward + total) * uneven, blocks.count * conv.groups)


class _Blocks(Pointer, frozen=True, kw_only=True):
    """The start of a block of channels. Adding an index moves it by that many channels."""

    size: int
    stride: Expr

    def __add__(self, elements: Index) -> Pointer:
        channel = constant(elements)
        return Pointer(self.base, self.dtype, self.offset + channel // self.size * self.stride + channel % self.size)


class _Nest:
    def __init__(self, k: KernelBuilder, io: Operands, tiles: Tiling, blocks: Blocks, schedule: Winograd) -> None:
        self.k, self.io, self.tiles, self.conv, self.blocks = k, io, tiles, tiles.conv, blocks
        self.lanes, self.prefetch = io.target.lanes, schedule.prefetch
        self.panels = Panels(tiles.depth, self.conv.filters, schedule.tile.vectors * self.lanes, self.lanes)
        self.panel_shape = (*self.conv.phase_shape, self.panels.count)
        floats = self.conv.matrices * tiles.points * self.panels.size
        self.weights = k.packed(1, Packing(transform_weights, (tiles, self.panels), floats))
        self.products = stacked_matrices(k, "products", tiles.points, blocks.most_rows, self.panels.width)
        self.separable = Separable(k, self.lanes, tiles.point_shape, max(_CHUNK, self.panels.width))

    def transform_input(self, tile: Expr, group: Expr, spectra: View, row: Expr) -> None:
        k, x, tiles, channels = self.k, self.io.inputs[0], self.tiles, self.conv.channels
        image, *position = map(k.let, unravel(tile, tiles.tile_shape))
        block, stride = input_block(self.io.variant), x.step(CHANNEL)
        chunk = min(round_up(ceil_div(channels, ceil_div(channels, _CHUNK)), block or self.lanes), channels)
        for phase in k.grid(tiles.input_phases, "phase"):
            for part in k.overlapping_tiles(channels, chunk, "chunk"):
                start = k.let(part.start)

                column = ravel(phase, tiles.input_phases) * channels + start

                def source(point: Sequence[Expr]) -> tuple[Pointer, Index]:
                    at = [axis.input(p, f, s) for axis, p, f, s in zip(tiles.axes, position, phase, point)]
                    inside = all_of(within(index, axis.axis.inputs) for index, axis in zip(at, tiles.axes))
                    pixel = k.pin(x.at(image, group * channels + start, *at)).only_if(inside, k.zeros(chunk))
                    if block:
                        first, between = k.pin(pixel), k.let(where(inside, x.strides[CHANNEL], 0))
                        return _Blocks(first.base, first.dtype, first.offset, size=block, stride=between), 1
                    return k.pin(pixel), stride if stride in (0, 1) else k.let(where(inside, stride, 0))

                def sink(point: Sequence[Expr]) -> Callable[[Span, Expr], None]:
                    spectrum = k.pin(spectra.at(group, ravel(point, tiles.point_shape), row, column))
                    return lambda span, value: k.store(spectrum + span.start, value)

                self.separable.transform([axis.transform.input for axis in tiles.axes], chunk, source, sink)

    def multiply_and_finish(
        self, block: Expr, group: Expr, phase: Sequence[Expr], panel: Expr, spectra: View, first_row: Index
    ) -> None:
        k, tiles, conv = self.k, self.tiles, self.conv
        first, end = map(k.let, self.blocks.rows(block))
        matrix = ravel((group, *phase), (conv.groups, *conv.phase_shape))
        for filters in k.tile(conv.filters, self.panels.width, panel):
            weights = self.weights + self.panels.offset(matrix, filters) * tiles.points
            for point in k.loop(tiles.points, name="point"):
                weights_here = k.pin(weights + point * tiles.depth * round_up(filters.size, self.lanes))
                for span, turn in self.blocks.each_tile(k, block):
                    prefetch = turn if self.prefetch else None
                    sums = Sums(k, (span.size, filters.size), weights_here, self.panels, prefetch, self.io.target)
                    rows = [spectra.at(group, point, tile - first_row, 0) for tile in span.indices()]
                    sums.accumulate(rows, tiles.depth, 1, 0, unroll=4)
                    for tile, registers in zip(span.indices(), sums.registers):
                        for vector, register in enumerate(registers):
                            k.store(self.products.at(0, point, tile - first, vector * self.lanes), register)
            for tile in k.loop(end, first, "tile"):
                self._transform_output(
                    tile, tile - first, phase, Span(group * conv.filters + filters.start, filters.size)
                )

    def _transform_output(self, tile: Expr, row: Expr, phase: Sequence[Expr], filters: Span) -> None:
        k, tiles = self.k, self.tiles
        image, *position = map(k.let, unravel(tile, tiles.tile_shape))
        shifts = [k.lookup(axis.shifts, at, "shift") for axis, at in zip(tiles.axes, phase)]

        def source(point: Sequence[Expr]) -> tuple[Pointer, Index]:
            return k.pin(self.products.at(0, ravel(point, tiles.point_shape), row, 0)), 1

        def sink(result: Sequence[Expr]) -> Callable[[Span, Expr], None]:
            at = [axis.output(*place) for axis, *place in zip(tiles.axes, position, phase, shifts, result)]
            inside = k.let(all_of(within(index, axis.axis.outputs) for index, axis in zip(at, tiles.axes)))
            finish = self.io.finisher((image, filters.start, *at), CHANNEL)

            def write(span: Span, value: Expr) -> None:
                with k.when(inside):
                    finish(value, span.start)

            return write

        self.separable.transform([axis.transform.output for axis in tiles.axes], filters.size, source, sink)
