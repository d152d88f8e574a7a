"""How Winograd's tiles cover a convolution of any stride, dilation and number of phases.

Along each axis the convolution becomes one of stride 1 and dilation 1:
- a stride of 2 splits inputs and taps into even and odd *input phases*, which are then summed like more channels;
- a dilation of 2 splits the output into even and odd *residues*, which are tiled apart;
- a transposed convolution's phases are shifted to read the same inputs, and become more filters.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import cycle
from math import gcd, lcm, prod

import numpy as np

from strop.graph.task import Task
from strop.ir.expr import Expr, Index
from strop.ir.loops import Array, ceil_div
from strop.ir.sizes import Dim, greatest
from strop.templates.correlation import Axis, Correlation, correlation
from strop.templates.cpu.cook_toom import MOST_POINTS, Transform, transform
from strop.templates.register_tile import Panels


@dataclass(frozen=True)
class TiledAxis:
    axis: Axis
    size: int  # outputs of one tile
    is_narrow: bool = False  # whether the points are rounded to a narrow precision

    @property
    def input_phases(self) -> int:
        return min(self.axis.stride // gcd(self.axis.stride, self.axis.dilation), max(self.axis.tap_counts))

    @property
    def residues(self) -> int:
        return self.axis.dilation // gcd(self.axis.stride, self.axis.dilation)

    @property
    def taps(self) -> int:
        """The taps of one input phase."""
        return ceil_div(max(self.axis.tap_counts), self.input_phases)

    @property
    def shifts(self) -> list[int]:
        """For each phase of the output, by how many positions it is moved to read the same inputs as the others."""
        return [origin - min(self.axis.origins) for origin in self.axis.origins]

    @property
    def length(self) -> Dim:
        """The positions of one residue that some phase needs."""
        axis = self.axis
        ends = (shift + ceil_div(axis.outputs - phase, axis.phases) for phase, shift in enumerate(self.shifts))
        return ceil_div(reduce(greatest, ends), self.residues)

    @property
    def tiles(self) -> Dim:
        return self.residues * ceil_div(self.length, self.size)

    @property
    def transform(self) -> Transform:
        return transform(self.size, self.taps, self.is_narrow)

    def input(self, tile: Expr, input_phase: Expr, point: Index) -> Expr:
        """Return the index in the input of one point of a tile. It may lie outside the input."""
        axis = self.axis
        residue = tile % self.residues
        along = (tile // self.residues * self.size + point) * lcm(axis.stride, axis.dilation)
        return along + residue * axis.stride + input_phase * axis.dilation + min(axis.origins)

    def output(self, tile: Expr, phase: Expr, shift: Expr, result: Index) -> Expr:
        """Return the index in the output of one result of a tile. It may lie outside the output."""
        position = (tile // self.residues * self.size + result) * self.residues + tile % self.residues
        return (position - shift) * self.axis.phases + phase


@dataclass(frozen=True)
class WinogradTiling:
    """For each point of a tile, the convolution is a product of tiles x depth by depth x filters."""

    conv: Correlation
    axes: tuple[TiledAxis, ...]

    @cached_property
    def tile_shape(self) -> tuple[Dim, ...]:
        return (self.conv.images, *(axis.tiles for axis in self.axes))

    @cached_property
    def tiles(self) -> Dim:
        return prod(self.tile_shape)

    @cached_property
    def point_shape(self) -> tuple[int, ...]:
        return tuple(axis.size + axis.taps - 1 for axis in self.axes)

    @cached_property
    def points(self) -> int:
        return prod(self.point_shape)

    @cached_property
    def input_phases(self) -> tuple[int, ...]:
        return tuple(axis.input_phases for axis in self.axes)

    @cached_property
    def depth(self) -> int:
        return prod(self.input_phases) * self.conv.channels

    @cached_property
    def passes(self) -> int:
        """The axes along which a tile is transformed."""
        return sum(1 for points in self.point_shape if points > 1)

    @cached_property
    def amplification(self) -> float:
        """How much larger rounding errors are than in the plain sum."""
        return prod(axis.transform.amplification for axis in self.axes)

    @property
    def filter_transform(self) -> Array:
        """The matrix of points x taps, for all the axes at once."""
        return reduce(np.kron, (np.array(axis.transform.filter) for axis in self.axes))

    def without_images(self) -> "WinogradTiling":
        """Return only what the transformed weights depend on, so that all sizes of image share them."""
        conv = self.conv.without_images()
        return WinogradTiling(conv, tuple(replace(tiled, axis=axis) for axis, tiled in zip(conv.axes, self.axes)))


@lru_cache(maxsize=1024)
def winograd_tiling(task: Task, sizes: tuple[int, ...]) -> WinogradTiling:
    """Sizes that come from another task's schedule are moved to the nearest that have a transform."""
    conv = correlation(task)
    axes = []
    for axis, wanted in zip(conv.axes, cycle(sizes)):
        taps = TiledAxis(axis, 1).taps
        largest = MOST_POINTS + 1 - taps
        size = min(max(wanted, 2), largest) if taps > 1 else 1
        axes.append(TiledAxis(axis, size, task.precision is not None))
    return WinogradTiling(conv, tuple(axes))


def transform_weights(weights: Array, tiling: WinogradTiling, panels: Panels) -> Array:
    """Return the transformed weights, ordered by group, phase, panel, point, input phase, channel and filter."""
    to_points = tiling.filter_transform.astype(weights.dtype)
    taps = to_points.shape[1]

    matrices = tiling.conv.matrices
    result = np.empty((matrices, panels.size * tiling.points), weights.dtype)
    start = 0
    # Panels are cut before the transform, while the weights are still small.
    for part in panels.split(weights_by_tap(weights, tiling)):
        if not part.size:
            continue
        length = part.size // (matrices * taps) * tiling.points
        for source, row in zip(part, result):
            destination = row[start : start + length].reshape(len(source), tiling.points, -1)
            np.matmul(to_points, source.reshape(len(source), taps, -1), out=destination)
        start += length
    return result


def weights_by_tap(weights: Array, tiling: WinogradTiling) -> Array:
    """Return the weights as (group and phase, tap and input phase and channel, filter). Missing taps are zeros."""
    conv = tiling.conv
    phases = conv.phase_weights(weights)
    window = [axis.taps * axis.input_phases for axis in tiling.axes]
    padded = np.zeros((conv.groups, len(phases), *window, conv.channels, conv.filters), weights.dtype)
    for number, phase in enumerate(phases):
        padded[:, number][tuple(map(slice, phase.shape))] = phase

    split_window = [size for axis in tiling.axes for size in (axis.taps, axis.input_phases)]
    split = padded.reshape(conv.matrices, *split_window, conv.channels, conv.filters)
    rank = len(tiling.axes)
    taps_first = np.moveaxis(split, range(1, 2 * rank, 2), range(1, rank + 1))
    return taps_first.reshape(conv.matrices, -1, conv.filters)
