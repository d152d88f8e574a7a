"""How a depthwise window is cut into the words that an integer dot instruction takes.

One lane of the instruction multiplies a word of 2 or 4 elements. In a depthwise convolution a lane is one channel, so
its word has to hold neighbouring pixels: a *cell*. With cells of 2x2, every 3x3 window lies in four of them:

    a b | c .        . a | b c        Where the window starts inside a cell is its *shift*.
    d e | f .        . d | e f        Each shift has weights of its own, which are 0 at the dots.
    ----+----        ----+----
    g h | i .        . g | h i
    . . | . .        . . | . .
"""

from dataclasses import dataclass
from itertools import product
from math import gcd, prod
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from strop.ir.dtypes import DType
from strop.ir.expr import Expr, Index, constant, minimum, static
from strop.ir.loops import Array, ceil_div
from strop.templates.correlation import Axis, Correlation

CellShape: TypeAlias = Literal["square", "column", "tall", "row", "group"]

SINGLE_ROW = Axis(inputs=1, outputs=1, stride=1, dilation=1, origins=(0,), taps=((0,),))


@dataclass(frozen=True)
class CellAxis:
    """The cells along one axis. Cell `n` holds the inputs `n * step + member * dilation`, for each of `size` members.

    Inputs and outputs are counted from the first of a work item.
    """

    taps: int
    stride: int
    dilation: int
    size: int
    step: int

    @classmethod
    def of(cls, taps: int, stride: int, dilation: int, size: int, overlaps: bool = False) -> "CellAxis":
        if dilation > 1:  # a cell starts wherever a window may
            return cls(taps, stride, dilation, size, gcd(stride, dilation))
        return cls(taps, stride, dilation, size, ceil_div(size, 2) if overlaps else size)

    @property
    def shifts(self) -> range:
        return range(0, self.step, gcd(self.step, self.stride))

    @property
    def spacing(self) -> int:
        """The distance, in cells, between those that one window reads."""
        return self.size * self.dilation // self.step

    @property
    def most_words(self) -> int:
        """The cells that a window reads at its worst shift."""
        return ceil_div(self.shifts[-1] + self.taps, self.size)

    def inputs(self, cell: Expr) -> list[Expr]:
        return [cell * self.step + member * self.dilation for member in range(self.size)]

    def first_cell(self, output: Index) -> Expr:
        return constant(output) * self.stride // self.step

    def shift_number(self, output: Expr) -> Expr:
        """Return the position of an output's shift in `shifts`."""
        return output * self.stride % self.step // self.shifts.step

    def words(self, output: Expr) -> int:
        """Return the cells that an output's window reads. If its shift is not known yet, that is the most."""
        number = static(self.shift_number(output))
        return self.most_words if number is None else ceil_div(self.shifts[number] + self.taps, self.size)

    def cells_read(self, outputs: int) -> int:
        """Return the cells that lie under so many windows."""
        return (outputs - 1) * self.stride // self.step + (self.most_words - 1) * self.spacing + 1

    def cells_needed(self, outputs: Index) -> Expr:
        """Like `cells_read`, without the last ones if all their weights are 0. Those may hold anything."""
        last = constant(outputs) - 1
        last_read = self.first_cell(last) + (self.most_words - 1) * self.spacing
        last_input = last * self.stride + (self.taps - 1) * self.dilation
        return minimum(last_read, last_input // self.step) + 1


class Cells(NamedTuple):
    """The cells of a convolution. A signal counts as an image of one row."""

    group: CellAxis  # along the input channels that one output reads
    planes: tuple[CellAxis, ...]  # along the axes before the rows; a work item has one output on each
    rows: CellAxis
    columns: CellAxis

    @classmethod
    def of(cls, conv: Correlation, shape: CellShape, products: int) -> "Cells":
        """Return cells of `products` elements. Tall ones are columns that overlap by half, for fewer shifts."""
        *planes, rows, columns = image_axes(conv)
        depth = min(1 << (conv.channels - 1).bit_length(), products) if shape == "group" else 1
        height = {"square": min(2, products), "column": products, "tall": products}.get(shape, 1)
        width = products // (depth * height)
        return cls(
            CellAxis.of(conv.channels, depth, 1, depth),
            tuple(CellAxis.of(len(axis.taps[0]), axis.dilation, axis.dilation, 1) for axis in planes),
            CellAxis.of(len(rows.taps[0]), rows.stride, rows.dilation, height, overlaps=shape == "tall"),
            CellAxis.of(len(columns.taps[0]), columns.stride, columns.dilation, width),
        )

    @property
    def axes(self) -> tuple[CellAxis, ...]:
        return (self.group, *self.planes, self.rows, self.columns)

    @property
    def weight_shape(self) -> tuple[int, ...]:
        """The words of one channel's weights: the shift and then the word, along each axis in turn."""
        return tuple(count for axis in self.axes for count in (len(axis.shifts), axis.most_words))


def image_axes(conv: Correlation) -> tuple[Axis, ...]:
    return conv.axes if len(conv.axes) > 1 else (SINGLE_ROW, *conv.axes)


@dataclass(frozen=True)
class ChannelSlices:
    """The output channels in slices of one width, which are interleaved together. The last is moved back to fit."""

    channels: int
    width: int
    lanes: int  # of a vector of sums

    @property
    def count(self) -> int:
        return ceil_div(self.channels, self.width)

    @property
    def vectors(self) -> int:
        """In one slice."""
        return ceil_div(self.width, self.lanes)

    def first_channel(self, number: Index) -> Expr:
        return minimum(number * self.width, self.channels - self.width)


def pack_cells(weights: Array, cells: Cells, slices: ChannelSlices, dtype: DType, sums: DType) -> Array:
    """Order the weights by vector of channels, `weight_shape`, lane and member.

    Each vector begins with its totals: the sum of each channel's weights, in the type of the `sums`.
    """
    by_tap = weights.reshape(len(weights), *(axis.taps for axis in cells.axes))
    shape = [count for axis in cells.axes for count in (len(axis.shifts), axis.most_words * axis.size)]
    shifted = np.zeros((len(weights), *shape), dtype)
    for shifts in product(*(enumerate(axis.shifts) for axis in cells.axes)):
        places = [(number, slice(shift, shift + axis.taps)) for (number, shift), axis in zip(shifts, cells.axes)]
        shifted[:, *(part for place in places for part in place)] = by_tap

    split = [count for axis in cells.axes for count in (len(axis.shifts), axis.most_words, axis.size)]
    member_axes = range(3, 1 + len(split), 3)
    words = np.moveaxis(shifted.reshape(len(weights), *split), member_axes, range(-len(member_axes), 0))
    words = words.reshape(len(weights), prod(cells.weight_shape), -1)
    totals = weights.reshape(len(weights), -1).sum(axis=1, dtype=sums.numpy)

    first_channels = np.minimum(np.arange(slices.count) * slices.width, slices.channels - slices.width)
    channels = first_channels[:, None] + np.arange(slices.vectors * slices.lanes) % slices.width
    by_vector = channels.reshape(-1, slices.lanes)
    vectors = words[by_vector].swapaxes(1, 2).reshape(len(by_vector), -1)
    return np.concatenate([totals[by_vector].view(dtype), vectors], axis=1)
