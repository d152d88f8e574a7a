"""Convolution and transposed convolution in one form, so that each algorithm serves both.

A transposed convolution of stride s is s small convolutions along each axis, one for each *phase*
of its output, and none of them multiplies by an inserted zero. A plain convolution has one phase.

    output[position * phases + phase] = sum of
        input[position * stride + origins[phase] + t * dilation] * weights[taps[phase][t]]
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import gcd, prod

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.loops import Array, ceil_div
from strop.ops import Conv, ConvTranspose
from strop.templates.operands import is_float32, stays_in_blocks


@dataclass(frozen=True)
class Axis:
    inputs: int
    outputs: int
    stride: int
    dilation: int
    origins: tuple[int, ...]
    taps: tuple[tuple[int, ...], ...]

    @property
    def phases(self) -> int:
        return len(self.origins)

    @property
    def positions(self) -> int:
        return ceil_div(self.outputs, self.phases)

    @property
    def tap_counts(self) -> list[int]:
        return [len(taps) for taps in self.taps]

    @property
    def margins(self) -> tuple[int, int]:
        """How far reads reach before the input's start, and past its end."""
        reach = max(at + (count - 1) * self.dilation for at, count in zip(self.origins, self.tap_counts))
        return max(-min(self.origins), 0), max((self.positions - 1) * self.stride + reach + 1 - self.inputs, 0)


def _transposed_axis(inputs: int, outputs: int, kernel: int, stride: int, dilation: int, pad: int) -> Axis:
    origins, taps = [], []
    for phase in range(stride):
        landing = [tap for tap in reversed(range(kernel)) if (phase + pad - tap * dilation) % stride == 0]
        origins.append((phase + pad - landing[0] * dilation) // stride if landing else 0)
        taps.append(tuple(landing))
    return Axis(inputs, outputs, 1, dilation // gcd(stride, dilation), tuple(origins), tuple(taps))


@dataclass(frozen=True)
class Correlation:
    images: int
    groups: int
    channels: int  # that one group reads
    filters: int  # that one group writes
    axes: tuple[Axis, ...]
    transposed: bool

    @cached_property
    def pixel_shape(self) -> tuple[int, ...]:
        return (self.images, *(axis.positions for axis in self.axes))

    @cached_property
    def pixels(self) -> int:
        return prod(self.pixel_shape)

    @cached_property
    def phase_shape(self) -> tuple[int, ...]:
        return tuple(axis.phases for axis in self.axes)

    @cached_property
    def matrices(self) -> int:
        """Of weights: one for each group and phase."""
        return self.groups * prod(self.phase_shape)

    @cached_property
    def window(self) -> tuple[int, ...]:
        """The most taps that a phase has."""
        return tuple(max(axis.tap_counts) for axis in self.axes)

    @cached_property
    def is_padded(self) -> bool:
        return any(any(axis.margins) for axis in self.axes)

    def phase_weights(self, weights: Array) -> list[Array]:
        """For each phase, in row-major order, its weights as (groups, *taps, channels, filters)."""
        grouped = weights.reshape(self.groups, -1, *weights.shape[1:])
        arranged = np.moveaxis(grouped, (1, 2), (-2, -1) if self.transposed else (-1, -2))
        if not self.transposed:
            return [arranged]
        phases = product(*(axis.taps for axis in self.axes))
        return [arranged[np.ix_(range(self.groups), *taps)] for taps in phases]


@lru_cache(maxsize=256)
def correlation(task: Task) -> Correlation:
    op, (x, weights) = task.op, task.inputs
    assert isinstance(op, Conv | ConvTranspose)
    transposed = isinstance(op, ConvTranspose)
    axes = []
    for inputs, outputs, kernel, stride, dilation, pad in zip(
        x.shape[2:], task.output.shape[2:], weights.shape[2:], op.strides, op.dilations, op.pads
    ):
        if transposed:
            axes.append(_transposed_axis(inputs, outputs, kernel, stride, dilation, pad))
        else:
            axes.append(Axis(inputs, outputs, stride, dilation, (-pad,), (tuple(range(kernel)),)))
    channels, filters = x.shape[1] // op.groups, task.output.shape[1] // op.groups
    return Correlation(x.shape[0], op.groups, channels, filters, tuple(axes), transposed)


def is_convolution(variant: Variant) -> bool:
    """Of float32 tensors, transposed or not, and with no group astride two blocks."""
    return isinstance(variant.task.op, Conv | ConvTranspose) and is_float32(variant) and stays_in_blocks(variant)


def input_block(variant: Variant) -> int:
    """The size of the input's blocks, if a group reads more than one. Otherwise its channels have one stride."""
    block = variant.inputs[0].block
    return block if correlation(variant.task).channels > block else 0


def is_depthwise(task: Task) -> bool:
    conv = correlation(task)
    return conv.groups > 1 and conv.channels == conv.filters == 1
