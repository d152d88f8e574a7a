"""What a direct convolution prefetches of its input, its output and its residuals, and what waiting for them costs."""

from collections.abc import Sequence
from math import prod

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, ravel, unravel
from strop.ir.loops import ALIGNMENT, View, ceil_div
from strop.ir.sizes import Dim, maybe
from strop.targets import Target
from strop.templates import fitted
from strop.templates.correlation import correlation
from strop.templates.cpu.patches import Pixel
from strop.templates.operands import CHANNEL, Operands, has_zero_point
from strop.templates.register_tile import PrefetchRange, PrefetchRows, PrefetchSlot

_LARGE_IMAGES = 1 << 20  # bytes; inputs and an output that are larger do not stay in a core's own cache
_MOST_PLANES = 4
_MOST_GAP = 2  # times its channels, from one pixel to the next. A part of a concatenation has such gaps


def large_images(variant: Variant) -> Dim:
    """Return the elements of the inputs and the output, if they may outgrow a core's own cache. Otherwise return 0."""
    elements = sum(prod(x.shape) for x in variant.inputs if not x.constant)
    elements += prod(variant.output.shape) * output_weight(variant)
    return elements if maybe(variant.inputs[0].dtype.nbytes(elements) > _LARGE_IMAGES) else 0


def far_images(variant: Variant, target: Target) -> Dim:
    """Return the `large_images` if the last cache is slow to answer, and otherwise 0."""
    return large_images(variant) if target.has_far_cache else 0


def can_prefetch_images(variant: Variant, blocks: Dim) -> bool:
    """Whether a convolution in so many `blocks` of pixels, with one matrix of weights, has large images to prefetch."""
    return maybe(blocks > 1) and correlation(variant.task).matrices == 1 and large_images(variant) != 0


def output_weight(variant: Variant) -> int:
    """Return the size of one output, counted in inputs. That is 4 where a convolution of bytes stores floats."""
    return variant.output.dtype.bytes if has_zero_point(variant) else 1


def share_of_pixels(io: Operands, x: View, first: Pixel, count: Dim, slot: PrefetchSlot) -> list[PrefetchRange]:
    """Return what one tile prefetches of all that some pixels read and write, in channels-last images."""
    conv = correlation(io.variant.task)
    image, *position = first
    # Each image, with the pixels that it moves along each axis for one pixel of the output.
    images = [(view, [1] * len(position)) for view in io.finishing if view.shape == io.output.shape]
    images.append((x, [axis.stride for axis in conv.axes]))
    wanted = []
    for view, strides in images:
        is_dense = view.strides[CHANNEL] == 1 and view.strides[-1] in range(1, _MOST_GAP * view.shape[CHANNEL] + 1)
        is_mostly_read = prod(strides) <= prod(conv.window)
        if is_dense and is_mostly_read:
            share = ceil_div(count * view.strides[-1] * prod(strides), slot.of)
            start = view.at(image, 0, *(at * stride for at, stride in zip(position, strides)))
            wanted.append(PrefetchRange(start + slot.number * share, share))
    return wanted


def has_few_planes(variant: Variant) -> bool:
    """Whether the input is a picture with a dense plane for each of a few channels, as a model's input usually is."""
    x = variant.inputs[0]
    conv = correlation(variant.task)
    if len(conv.axes) != 2 or conv.matrices > 1 or x.block or has_zero_point(variant):
        return False
    return conv.channels <= _MOST_PLANES and x.strides[-1] == 1 and x.strides[-2] == x.shape[-1]


def planes_below(io: Operands, pixels: Sequence[Pixel], panel: Expr, panels: int) -> list[PrefetchRange]:
    """Return what one tile prefetches in each plane. A row of tiles covers the lines that the next row adds.

    A tile reads a little from each of many short lines, which a processor's own prefetcher does not follow.
    """
    conv = correlation(io.variant.task)
    down, across = conv.axes
    image, row, column = pixels[0]
    first_new_line = row * down.stride + down.origins[0] + (conv.window[0] - 1) * down.dilation + 1
    a_pixel = down.stride * across.stride  # elements
    share = ceil_div(len(pixels) * a_pixel, panels)
    starts = (io.inputs[0].at(image, channel, first_new_line, 0) for channel in range(conv.channels))
    return [PrefetchRange(start + column * a_pixel + panel * share, share) for start in starts]


def has_dense_pixels(variant: Variant) -> bool:
    """Whether all filters read all channels of a float input, in which each line of pixels is one piece of memory."""
    x = variant.inputs[0]
    conv = correlation(variant.task)
    if conv.matrices > 1 or x.block or has_zero_point(variant):
        return False
    return x.strides[CHANNEL] == 1 and x.strides[-1] == conv.channels


def next_inputs(io: Operands, x: View, pixels: Sequence[Pixel]) -> list[PrefetchRange]:
    """Return the inputs that the next tile is the first to read, as if its pixels lay in one row."""
    conv = correlation(io.variant.task)
    count = len(pixels)
    image, *position = unravel(ravel(pixels[0], conv.pixel_shape) + count, conv.pixel_shape)
    *corner, column = (at * axis.stride + axis.origins[0] for at, axis in zip(position, conv.axes))
    last_taps = [at + (taps - 1) * axis.dilation for at, taps, axis in zip(corner, conv.window, conv.axes)]
    start = x.at(image, 0, *last_taps, column)
    step = conv.axes[-1].stride * conv.channels
    if conv.window[-1] < conv.axes[-1].stride:
        return [PrefetchRange(start + pixel * step, conv.window[-1] * conv.channels) for pixel in range(count)]
    new_lines = min(conv.axes[-2].stride, conv.window[-2]) if corner else 1
    return [PrefetchRange(start + -line * x.strides[-2], count * step) for line in range(new_lines)]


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
