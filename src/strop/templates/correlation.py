"""Convolution and transposed convolution in one form, so that each algorithm serves both.

A transposed convolution of stride s is s small convolutions along each axis, one for each *phase*
of its output, and none of them multiplies by an inserted zero. A plain convolution has one phase.

    output[position * phases + phase] = sum of
        input[position * stride + origins[phase] + t * dilation] * weights[taps[phase][t]]
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.expr import Expr, all_of, ravel
from strop.ir.loops import Array, ceil_div
from strop.ir.sizes import Dim, greatest, is_open
from strop.ir.substitution import has_open_sizes
from strop.ops import Conv, ConvTranspose
from strop.ops.conv import AnyConv, AnyConvTranspose
from strop.ops.integer_products import IntegerConv, IntegerConvTranspose
from strop.templates.operands import CHANNEL, has_plain_inputs, stays_in_blocks


@dataclass(frozen=True)
class Axis:
    """One spatial axis. A 3-tap convolution padded by 1 has `origins=(-1,)` and `taps=((0, 1, 2),)`."""

    inputs: Dim
    outputs: Dim
    stride: int
    dilation: int
    origins: tuple[Dim, ...]  # for each phase, the first input that position 0 reads
    taps: tuple[tuple[int, ...], ...]  # for each phase, the weights' taps in the order of the inputs that they meet

    @property
    def phases(self) -> int:
        return len(self.origins)

    @property
    def positions(self) -> Dim:
        """The outputs of one phase. The last position may lie past the end for the later phases."""
        return ceil_div(self.outputs, self.phases)

    @property
    def tap_counts(self) -> list[int]:
        return [len(taps) for taps in self.taps]

    @property
    def margins(self) -> tuple[Dim, Dim]:
        """How far reads reach before the input's start, and past its end."""
        reach = max(at + (count - 1) * self.dilation for at, count in zip(self.origins, self.tap_counts))
        first_read = min(self.origins)
        last_read = (self.positions - 1) * self.stride + reach
        return greatest(-first_read, 0), greatest(last_read + 1 - self.inputs, 0)

    @property
    def padding_share(self) -> float:
        """The share of all taps, at all positions, that meet only padding. The sizes must be numbers."""
        outside = 0
        for origin, count in zip(self.origins, self.tap_counts):
            for start in range(origin, origin + count * self.dilation, self.dilation):
                before = ceil_div(max(-start, 0), self.stride)
                after = max(self.positions - ceil_div(max(self.inputs - start, 0), self.stride), 0)
                outside += min(before + after, self.positions)
        return outside / (self.positions * sum(self.tap_counts))

    @property
    def is_ragged(self) -> bool:
        """Whether the output may end before the last position has had all its phases."""
        return self.outputs % self.phases != 0


def _transposed_axis(inputs: Dim, outputs: Dim, kernel: int, stride: int, dilation: int, pad: int) -> Axis:
    origins = []
    taps = []
    for phase in range(stride):
        landing = [tap for tap in reversed(range(kernel)) if (phase + pad - tap * dilation) % stride == 0]
        origins.append((phase + pad - landing[0] * dilation) // stride if landing else 0)
        taps.append(tuple(landing))
    return Axis(inputs, outputs, 1, dilation // gcd(stride, dilation), tuple(origins), tuple(taps))


@dataclass(frozen=True)
class Correlation:
    """For each group and phase, a product of pixels x depth by depth x filters."""

    images: Dim
    groups: int
    channels: int  # that one group reads
    filters: int  # that one group writes
    axes: tuple[Axis, ...]
    transposed: bool
    merged: int = 1  # groups of the weights in each of its own

    @cached_property
    def pixel_shape(self) -> tuple[Dim, ...]:
        return (self.images, *(axis.positions for axis in self.axes))

    @cached_property
    def pixels(self) -> Dim:
        return prod(self.pixel_shape)

    @cached_property
    def phase_shape(self) -> tuple[int, ...]:
        return tuple(axis.phases for axis in self.axes)

    @cached_property
    def matrices(self) -> int:
        """The number of weight matrices: one for each group and phase."""
        return self.groups * prod(self.phase_shape)

    @cached_property
    def window(self) -> tuple[int, ...]:
        """The most taps that a phase has."""
        return tuple(max(axis.tap_counts) for axis in self.axes)

    @cached_property
    def depth(self) -> int:
        """The terms in the sum of one output, for a phase that has the whole window."""
        return prod(self.window) * self.channels

    @cached_property
    def is_pointwise(self) -> bool:
        """Whether each output pixel reads only the input pixel at its own position."""
        return not self.is_padded and prod((*self.window, *self.phase_shape, *(axis.stride for axis in self.axes))) == 1

    @cached_property
    def is_padded(self) -> bool:
        return any(any(axis.margins) for axis in self.axes)

    def without_images(self) -> "Correlation":
        """Return only what the order of the weights depends on, so that all sizes of image share one packing."""
        axes = (replace(axis, inputs=0, outputs=0, origins=(0,) * axis.phases) for axis in self.axes)
        return replace(self, images=0, axes=tuple(axes))

    def with_merged_groups(self, lanes: int, products: int) -> "Correlation":
        """Join neighbouring groups that are too small to fill a vector with filters, or a word with channels.

        Four groups of 4 channels and 4 filters become one of 16 and 16, whose weights are zero between the groups.
        """

        def dots_a_group(count: int) -> float:
            return ceil_div(count * self.filters, lanes) * ceil_div(count * self.channels, products) / count

        counts = [count for count in range(lanes, 0, -1) if self.groups % count == 0]
        count = min((count for count in counts if count == 1 or count * self.filters <= 2 * lanes), key=dots_a_group)
        channels = self.channels * count
        return replace(self, groups=self.groups // count, channels=channels, filters=self.filters * count, merged=count)

    def matrix(self, group: Expr, phase: Sequence[Expr]) -> Expr:
        """Return the number of the weight matrix of a group and phase."""
        return ravel((group, *phase), (self.groups, *self.phase_shape))

    def output_pixel(self, position: Sequence[Expr], phase: Sequence[Expr]) -> list[Expr]:
        """Return the spatial index in the output of one phase at one position."""
        return [at * axis.phases + offset for at, offset, axis in zip(position, phase, self.axes)]

    def is_in_output(self, pixel: Sequence[Expr]) -> Expr:
        """Return the condition that an `output_pixel` exists. It is constant unless an axis is ragged."""
        return all_of(at < axis.outputs for at, axis in zip(pixel, self.axes) if axis.is_ragged)

    def phase_weights(self, weights: Array) -> list[Array]:
        """For each phase, in row-major order, its weights as (groups, *taps, channels, filters)."""
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        if self.merged > 1:
            grouped = _block_diagonal(grouped, self.merged)
        if not self.transposed:
            return [np.moveaxis(grouped, (1, 2), (-1, -2))]
        arranged = np.moveaxis(grouped, (1, 2), (-2, -1))
        phases = product(*(axis.taps for axis in self.axes))
        return [arranged[np.ix_(range(self.groups), *taps)] for taps in phases]


def _block_diagonal(grouped: Array, count: int) -> Array:
    """Cut the rows of [group, row, column, *taps] into `count` blocks, and give each block columns of its own."""
    groups, rows, columns, *taps = grouped.shape
    spread = np.zeros((groups, count, rows // count, count, columns, *taps), grouped.dtype)
    for block, values in enumerate(np.split(grouped, count, axis=1)):
        spread[:, block, :, block] = values
    return spread.reshape(groups, rows, count * columns, *taps)


@lru_cache(maxsize=256)
def correlation(task: Task) -> Correlation:
    op = task.op
    x, weights = task.inputs[:2]
    assert isinstance(op, AnyConv | AnyConvTranspose)
    transposed = isinstance(op, AnyConvTranspose)
    axes = []
    for inputs, outputs, kernel, stride, dilation, pad in zip(
        x.shape[2:], task.output.shape[2:], weights.shape[2:], op.strides, op.dilations, op.pads
    ):
        if transposed:
            axes.append(_transposed_axis(inputs, outputs, kernel, stride, dilation, pad))
        else:
            axes.append(Axis(inputs, outputs, stride, dilation, (-pad,), (tuple(range(kernel)),)))
    channels = x.shape[CHANNEL] // op.groups
    filters = task.output.shape[CHANNEL] // op.groups
    return Correlation(x.shape[0], op.groups, channels, filters, tuple(axes), transposed)


def is_convolution(variant: Variant) -> bool:
    """Whether it is a convolution, transposed or not, that the templates can compute in its types and layouts."""
    return isinstance(variant.task.op, Conv | ConvTranspose) and has_plain_inputs(variant) and _has_usual_form(variant)


def is_integer_convolution(variant: Variant) -> bool:
    """Like `is_convolution`, for quantised inputs. The weights must be constant."""
    if not isinstance(variant.task.op, IntegerConv | IntegerConvTranspose) or not variant.inputs[1].constant:
        return False
    return all(x.size for x in variant.task.inputs) and _has_usual_form(variant)


def _has_usual_form(variant: Variant) -> bool:
    """The batch and the image may be open, and so may the pads, unless they decide which taps a phase has."""
    op = variant.task.op
    x, weights = variant.task.inputs[:2]
    if is_open(x.shape[CHANNEL]) or has_open_sizes(weights):
        return False
    if isinstance(op, AnyConvTranspose) and has_open_sizes(op.pads[: len(op.strides)]):
        return False
    return stays_in_blocks(variant)


def input_block(variant: Variant) -> int:
    """Return the size of the input's channel blocks, or 0 if each group's channels lie evenly spaced."""
    block = variant.inputs[0].block
    return block if correlation(variant.task).channels > block else 0


def is_depthwise(task: Task) -> bool:
    conv = correlation(task)
    return conv.groups > 1 and conv.channels == conv.filters == 1
