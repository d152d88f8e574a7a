"""Convolution and transposed convolution as a matrix product that reads input pixels in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

import numpy as np

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, all_of, constant, ravel, static, unravel, with_lanes, within
from strop.ir.loops import Array, Packing, Pointer, View, ceil_div, round_up
from strop.targets import Target
from strop.templates import cost
from strop.templates.correlation import Correlation, correlation, input_block, is_convolution, is_depthwise
from strop.templates.cpu.padding import padded_copy
from strop.templates.operands import CHANNEL, Operands, epilogue_cycles
from strop.templates.register_tile import (
    Blocks,
    Panels,
    RegisterTile,
    Sums,
    Turn,
    Wanted,
    block_sizes,
    product_cycles,
    product_traits,
    register_tiles,
)
from strop.templates.template import Template, Workload, knob

_LARGE_IMAGES = 1 << 20  # bytes of inputs and output, from which on they no longer wait in a core's own cache


def _tiles(workload: Workload) -> list[RegisterTile]:
    conv = correlation(workload.task)
    return register_tiles(workload.target, conv.pixels, conv.filters)


def _blocks(workload: Workload) -> list[int]:
    return block_sizes(correlation(workload.task).pixels, least=6, most=4096)


def _borders(workload: Workload) -> list[str]:
    return ["copy", "check"] if correlation(workload.task).is_padded else ["check"]


@dataclass(frozen=True)
class DirectConv(Template):
    """Direct convolution. A tile of output pixels by output channels is summed in registers, from inputs
    that are read in place and weights that were packed in the order of their use.

    for each block of pixels, group, phase and panel of filters (parallel):
        for each tile of pixels in the block:
            for each tap: accumulate over channels
            finish and store
    """

    template: ClassVar[str] = "direct"

    tile: RegisterTile = knob(_tiles, "pixels x vectors of filters held in registers")
    block: int = knob(_blocks, "pixels that use one weight panel before the next is taken")
    border: Literal["copy", "check"] = knob(_borders, "pad a copy of the input, or check each tap")
    unroll: int = knob([2, 4], "steps of the sum in one turn of its loop")
    prefetch: bool = knob([False, True], "fetch the next weight panel, and on servers the next block, ahead")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not is_convolution(variant):
            return False
        return not is_depthwise(variant.task) or correlation(variant.task).transposed

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        conv, x, lanes = correlation(io.variant.task), io.inputs[0], io.target.lanes
        checked = conv.is_padded and self.border == "check"
        if conv.is_padded and not checked:
            x = padded_copy(k, x, [(0, 0), (0, 0), *(axis.margins for axis in conv.axes)], lanes)
        panels = Panels(prod(conv.window) * conv.channels, conv.filters, self.tile.vectors * lanes, lanes)
        blocks = Blocks(conv.pixels, self.tile.rows, self.block)
        fetches_images = self._fetches_images(io.variant, io.target)
        run = conv.channels if checked else input_block(io.variant) or _channel_run(conv, x)
        if io.variant.inputs[1].constant:
            weights = k.packed(1, Packing(_pack, (conv, panels, run), conv.matrices * panels.size))
        else:
            weights = _pack_at_run_time(k, io.inputs[1], conv, panels, run)

        for block, group, *phase, number in k.parallel(blocks.count, conv.groups, *conv.phase_shape, panels.count):
            origins = [k.lookup(axis.origins, at, "origin") for axis, at in zip(conv.axes, phase)]
            counts = [k.lookup(axis.tap_counts, at, "taps") for axis, at in zip(conv.axes, phase)]
            patch = _Patch(conv, x, group, origins, counts)
            matrix = ravel((group, *phase), (conv.groups, *conv.phase_shape))
            for filters in k.tile(conv.filters, panels.width, number):
                panel = k.pin(weights + panels.offset(matrix, filters), "panel")
                for span, turn in blocks.each_tile(k, block):
                    pixels = [unravel(pixel, conv.pixel_shape) for pixel in span.indices()]
                    ahead = turn if self.prefetch else None
                    share = Turn(number * turn.of + turn.number, panels.count * turn.of)
                    wanted = _next_block(io, x, blocks, block, share) if fetches_images else []
                    sums = Sums(k, (span.size, filters.size), panel, panels, ahead, io.target, wanted)
                    if checked:
                        patch.sum_checked(k, sums, pixels, self.unroll)
                    else:
                        patch.sum_unchecked(k, sums, pixels, self.unroll, run)
                    _finish(k, io, sums, pixels, phase, group * conv.filters + filters.start)

    def _fetches_images(self, variant: Variant, target: Target) -> bool:
        conv = correlation(variant.task)
        return self.prefetch and self.block < conv.pixels and conv.matrices == 1 and _far_floats(variant, target) > 0

    def traits(self, workload: Workload) -> dict[str, float]:
        conv = correlation(workload.task)
        blocks = Blocks(conv.pixels, self.tile.rows, self.block)
        return product_traits(workload, self.tile, blocks, prod(conv.window) * conv.channels, conv.filters)

    def estimate(self, workload: Workload) -> float:
        conv, lanes = correlation(workload.task), workload.target.lanes
        blocks = Blocks(conv.pixels, self.tile.rows, self.block)
        matrices, width = conv.matrices, self.tile.vectors * lanes
        weights = workload.task.inputs[1].size / conv.filters * ceil_div(conv.filters, lanes) * lanes
        depth = max(workload.task.inputs[1].size // (matrices * conv.filters), 1)
        panels, source = matrices * ceil_div(conv.filters, width), workload.task.inputs[0].size
        compute = matrices * product_cycles(self.tile, workload.target, conv.pixels, conv.filters, depth, self.unroll)
        compute += workload.task.output.size / min(lanes, conv.filters) * epilogue_cycles(workload.variant)
        compute += panels * blocks.count * 20
        run = input_block(workload.variant)
        if run:  # each run of channels finds its rows again
            joined = conv.window[-1] if conv.axes[-1].dilation == 1 else 1
            compute += panels * blocks.tiles * depth / (run * joined) * 2
        copying = 0.0
        if conv.is_padded and self.border == "copy":
            copying = cost.on_threads(workload, source / lanes + 2 * cost.fetch(workload, source, 2 * source), 64)
        elif conv.is_padded:
            compute += panels * conv.pixels * prod(conv.window) * (2.5 + (conv.channels / run if run else 0))
        if self.prefetch:
            compute *= 1.01
        block_inputs = source * blocks.most_rows / conv.pixels
        block_outputs = workload.task.output.size * blocks.most_rows / conv.pixels
        reread = cost.fetch(workload, weights * blocks.tiles, depth * (width + self.tile.rows)) * 0.3
        reread += cost.fetch(workload, weights * (blocks.count - 1), weights + block_inputs + block_outputs)
        reread += cost.fetch(workload, source * (panels / conv.groups - 1), block_inputs + depth * width)
        reread += cost.fetch(workload, workload.task.output.size, block_outputs)
        compute = cost.overlapped(compute, reread, hidden=0.8)
        if far := _far_floats(workload.variant, workload.target):
            fits = 8 * far / blocks.count + 4 * weights < workload.target.l2_bytes / 2
            early = 1 - 1 / blocks.count if fits and self._fetches_images(workload.variant, workload.target) else 0
            compute = cost.overlapped(compute, cost.fetch(workload, far, far), hidden=0.4 + 0.5 * early)
        first = cost.first_fetch(workload, weights) * min(blocks.count, workload.threads)
        total = compute * (1 - 1 / blocks.count)
        total += cost.overlapped(compute / blocks.count, first, hidden=0.85 if self.prefetch else 0.3)
        return copying + cost.on_threads(workload, total, blocks.count * panels)


def _far_floats(variant: Variant, target: Target) -> int:
    """Of the images that come from the last cache, where that is slow."""
    floats = sum(x.type.size for x in (*variant.inputs, variant.output) if not x.constant)
    return floats if target.has_far_cache and 4 * floats > _LARGE_IMAGES else 0


def _next_block(io: Operands, x: View, blocks: Blocks, block: Expr, turn: Turn) -> list[Wanted]:
    """A tile's share of what the next block reads and writes, in those images that are channels-last."""
    conv = correlation(io.variant.task)
    image, *position = unravel(blocks.rows(block)[1], conv.pixel_shape)
    walks = [(view, [1] * len(position)) for view in io.finishing if view.shape == io.output.shape]
    wanted = []
    for view, strides in (*walks, (x, [axis.stride for axis in conv.axes])):
        floats = ceil_div(blocks.most_rows * view.strides[-1] * prod(strides), turn.of)
        is_dense = view.strides[CHANNEL] == 1 and 0 < view.strides[-1] <= 2 * view.shape[CHANNEL]
        if is_dense and prod(strides) <= prod(conv.window):  # otherwise, most of it would never be read
            start = view.at(image, 0, *(at * stride for at, stride in zip(position, strides)))
            wanted.append(Wanted(start + turn.number * floats, floats))
    return wanted


def _channel_run(conv: Correlation, x: View) -> int:
    """The channels that are summed at each tap before the next: all, or one if taps lie closer together than they."""
    taps_are_closer = not x.block and 0 < abs(x.strides[-1]) < abs(x.strides[CHANNEL])
    return 1 if taps_are_closer and len(set(conv.axes[-1].tap_counts)) == 1 else conv.channels


def _finish(
    k: KernelBuilder, io: Operands, sums: Sums, pixels: Sequence[Sequence[Expr]], phase: Sequence[Expr], channel: Expr
) -> None:
    axes, results = correlation(io.variant.task).axes, []
    for row, (image, *position) in enumerate(pixels):
        at_output = [p * axis.phases + f for p, f, axis in zip(position, phase, axes)]
        vectors = [(value, (image, channel + column, *at_output)) for column, value in sums.row(row)]
        if ragged := [at < axis.outputs for at, axis in zip(at_output, axes) if axis.outputs % axis.phases]:
            with k.when(all_of(ragged)):
                io.finish(vectors, CHANNEL)
        else:
            results += vectors
    io.finish(results, CHANNEL)


@dataclass(frozen=True)
class _Patch:
    """The inputs that one group and phase sum over, for any pixel."""

    conv: Correlation
    x: View
    group: Expr
    origins: Sequence[Expr]
    tap_counts: Sequence[Expr]

    def _corner(self, pixel: Sequence[Expr]) -> list[Expr]:
        return [at * axis.stride + origin for at, axis, origin in zip(pixel[1:], self.conv.axes, self.origins)]

    def _start(self, pixel: Sequence[Expr]) -> Pointer:
        return self.x.at(pixel[0], self.group * self.conv.channels, *self._corner(pixel))

    def _loops(self) -> list[tuple[Expr, int]]:
        """The extent and the input stride of each loop over taps."""
        axes = zip(self.tap_counts, self.conv.axes, self.x.strides[2:])
        return [(count, axis.dilation * stride) for count, axis, stride in axes]

    def _unrolled(self, steps: int, unroll: int) -> int:
        """One block's channels are too few to pay for a loop."""
        return steps if steps == self.x.block else unroll

    def sum_unchecked(
        self, k: KernelBuilder, sums: Sums, pixels: Sequence[Sequence[Expr]], unroll: int, run: int
    ) -> None:
        """For each run of channels, for each tap, for each channel of the run."""
        runs, loops = self.conv.channels // run, self._loops()
        if runs > 1:
            loops.insert(0, (constant(runs), self.x.strides[CHANNEL]))
        if run > 1 or runs == 1:
            loops.append((constant(run), self.x.step(CHANNEL)))
        steps, stride = 1, 0
        while loops and (count := static(loops[-1][0])) is not None:  # join loops into one long run
            if count > 1 and steps > 1 and loops[-1][1] != steps * stride:
                break
            stride, steps = loops[-1][1] if steps == 1 else stride, steps * count
            loops.pop()
        starts = [self._start(pixel) for pixel in pixels]
        if abs(self.conv.axes[-1].stride * self.x.strides[-1]) < min(steps, 2 * unroll) * abs(stride):
            # If LLVM saw that neighbours share inputs, it would keep those in registers and spill the sums.
            starts = [Pointer(k.let(start.address, "pixel"), start.dtype) for start in starts]
        for index in k.grid([extent for extent, _ in loops], "tap"):
            offset = sum(at * step for at, (_, step) in zip(index, loops))
            rows = [start + offset for start in starts]
            first = ravel(index, [extent for extent, _ in loops]) * steps
            sums.accumulate(rows, steps, stride, first, self._unrolled(steps, unroll))

    def sum_checked(self, k: KernelBuilder, sums: Sums, pixels: Sequence[Sequence[Expr]], unroll: int) -> None:
        """A tap outside the input reads from a row of zeros."""
        conv, stride = self.conv, self.x.strides[CHANNEL]
        run = min(self.x.block, conv.channels) or (conv.channels if stride == 1 else 1)
        starts = [k.pin(self._start(pixel)) for pixel in pixels]
        corners = [[k.let(at) for at in self._corner(pixel)] for pixel in pixels]
        extents: list[Index] = [*self.tap_counts, conv.channels // run]
        for index in k.grid(extents, "tap"):
            offset = sum(at * step for at, (_, step) in zip(index, self._loops())) + index[-1] * stride
            rows = []
            for start, corner in zip(starts, corners):
                reads = zip(corner, index, conv.axes)
                inside = all_of(within(at + t * a.dilation, a.inputs) for at, t, a in reads if any(a.margins))
                rows.append(k.pin((start + offset).only_if(inside, k.zeros(run))))
            sums.accumulate(rows, run, 1, ravel(index, extents) * run, self._unrolled(run, unroll))


def _pack_at_run_time(k: KernelBuilder, weights: View, conv: Correlation, panels: Panels, run: int) -> Pointer:
    """A stage that does what `_pack` does."""
    packed = k.scratch("weights", conv.matrices * panels.size, "shared")
    for group, *phase, number in k.parallel(conv.groups, *conv.phase_shape, panels.count):
        counts = [k.lookup(axis.tap_counts, at, "taps") for axis, at in zip(conv.axes, phase)]
        firsts = [k.lookup([taps[0] if taps else 0 for taps in a.taps], at, "tap") for a, at in zip(conv.axes, phase)]
        steps = [next((taps[1] - taps[0] for taps in axis.taps if len(taps) > 1), 0) for axis in conv.axes]
        extents: list[Index] = [conv.channels // run, *counts, run]
        for filters in k.tile(conv.filters, panels.width, number):
            width = round_up(filters.size, panels.lanes)
            panel = packed + panels.offset(ravel((group, *phase), (conv.groups, *conv.phase_shape)), filters)
            for index in k.grid(extents, "step"):
                channel, taps = index[0] * run + index[-1], index[1:-1]
                at = [first + tap * step for first, tap, step in zip(firsts, taps, steps)]
                if conv.transposed:
                    values = weights.load((group * conv.channels + channel, filters.start, *at), 1, filters.size)
                else:
                    values = weights.load((group * conv.filters + filters.start, channel, *at), 0, filters.size)
                k.store(panel + ravel(index, extents) * width, with_lanes(values, width))
    return packed


def _pack(weights: Array, conv: Correlation, panels: Panels, run: int) -> Array:
    """A panel's rows are ordered by run of channels, tap, and channel of the run."""
    phases = conv.phase_weights(weights)
    matrices = np.zeros((conv.groups, len(phases), panels.depth, conv.filters), np.float32)
    for number, phase in enumerate(phases):
        ordered = np.moveaxis(phase.reshape(*phase.shape[:-2], conv.channels // run, run, conv.filters), -3, 1)
        depth = prod(ordered.shape[1:-1])
        matrices[:, number, :depth] = ordered.reshape(conv.groups, depth, conv.filters)
    return panels.pack(matrices.reshape(-1, panels.depth, conv.filters))
