"""Prefetch the pixels that the next block of Winograd tiles reads and writes.

The transforms do little arithmetic for each pixel, so they wait for large images. The products leave memory idle.
"""

from math import prod
from typing import NamedTuple

from strop.graph.task import Operand, Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, constant, unravel
from strop.ir.loops import View, ceil_div
from strop.ir.sizes import is_open, nominal
from strop.targets import Target
from strop.templates.cpu.winograd_tiling import WinogradTiling
from strop.templates.operands import CHANNEL, Operands
from strop.templates.register_tile import Blocks, PrefetchRange

_CACHE_SHARE = 0.6  # that the prefetched pixels may take
_MOST_GAP = 2  # times its channels, from one pixel to the next. A part of a concatenation has such gaps


def image_bytes(variant: Variant) -> int:
    """Return the usual size of the input, the output and any residuals."""
    x, _, *others = variant.inputs
    images = [x, *(other for other in (*others, variant.output) if other.shape == variant.output.shape)]
    return sum(nominal(image.type.nbytes) for image in images)


def prefetches_images(variant: Variant, target: Target, tiling: WinogradTiling, blocks: Blocks) -> bool:
    """Whether the images outgrow a core's own cache, and a block's pixels lie together and fit there."""
    is_plain = tiling.conv.groups == 1 and all(axis.residues == 1 for axis in tiling.axes)
    has_runs = _has_runs(variant.inputs[0]) or _has_runs(variant.output)
    nbytes = image_bytes(variant)
    block_fits = nbytes * blocks.most_rows < _CACHE_SHARE * target.l2_bytes * nominal(tiling.tiles)
    return is_plain and has_runs and nbytes > target.l2_bytes and block_fits


def _has_runs(image: Operand | View) -> bool:
    """Whether the pixels of a line are one piece of memory, or nearly."""
    pixel = image.strides[-1]
    is_channels_last = image.strides[CHANNEL] == 1 and not image.block and not is_open(pixel)
    return is_channels_last and 0 < pixel <= _MOST_GAP * image.shape[CHANNEL]


class _Image(NamedTuple):
    view: View
    box: list[int]  # the pixels along each axis that one tile adds to those of the tiles before it
    corner: list[int]  # where those of the first tile start


class NextTiles:
    """Shares out the pixels of some tiles among the products of all points, phases and panels."""

    def __init__(self, k: KernelBuilder, io: Operands, tiling: WinogradTiling, panels: int) -> None:
        self._k = k
        self._tiling = tiling
        self._panels = panels
        input_box = [axis.size * axis.axis.stride for axis in tiling.axes]
        last_corner = [nominal(min(axis.axis.origins)) + (axis.taps - 1) * axis.axis.stride for axis in tiling.axes]
        output_box = [axis.size * axis.axis.phases for axis in tiling.axes]
        images = [_Image(io.inputs[0], input_box, last_corner)]
        images += [_Image(x, output_box, [0] * len(output_box)) for x in io.finishing if x.shape == io.output.shape]
        self._images = [image for image in images if _has_runs(image.view)]

    def share(self, tiles: Span, point: Expr, panel: Expr) -> list[PrefetchRange]:
        """Return what one product fetches. The points take turns at the tiles' lines, and each panel takes a part."""
        k = self._k
        ranges = []
        for view, box, corner in self._images:
            line_shape = (tiles.size, *box[:-1])
            at_once = ceil_div(prod(line_shape), self._tiling.points)
            size = ceil_div(box[-1] * view.strides[-1], self._panels)
            for number in range(at_once):
                tile, *line = unravel((point * at_once + number) % prod(line_shape), line_shape)
                image, *position = unravel(k.let(tiles.start + tile), self._tiling.tile_shape)
                offsets = [*line, constant(0)]
                pixel = [at * side + offset + first for at, side, offset, first in zip(position, box, offsets, corner)]
                ranges.append(PrefetchRange(view.at(image, 0, *pixel) + panel * size, size))
        return ranges
