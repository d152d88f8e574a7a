"""How Winograd's tiles cover a convolution of any stride, dilation and number of phases.

Along each axis the convolution becomes one of stride 1 and dilation 1:
- a stride deals the taps into *input phases*, which are then summed like more channels;
- a dilation deals the positions into *residues*, which are tiled apart;
- a transposed convolution's phases are shifted to read the same inputs, and become more filters.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import cycle
from math import gcd, lcm, prod

import numpy as np

from strop.graph.task import Task
from strop.ir.expr import Expr, Index
from strop.ir.loops import Array, ceil_div
from strop.templates.correlation import Axis, Correlation, correlation
from strop.templates.cpu.cook_toom import LARGEST, Transform, transform
from strop.templates.register_tile import Panels


@dataclass(frozen=True)
class TiledAxis:
    axis: Axis
    size: int  # outputs of one tile

    @property
    def input_phases(self) -> int:
        return min(self.axis.stride // gcd(self.axis.stride, self.axis.dilation), max(self.axis.tap_counts))

    @property
    def residues(self) -> int:
        return self.axis.dilation // gcd(self.axis.stride, self.axis.dilation)

    @property
    def taps(self) -> int:
        return ceil_div(max(self.axis.tap_counts), self.input_phases)

    @property
    def shifts(self) -> list[int]:
        return [origin - min(self.axis.origins) for origin in self.axis.origins]

    @property
    def length(self) -> int:
        """Positions of one residue that some phase needs."""
        axis = self.axis
        ends = (shift + ceil_div(axis.outputs - at, axis.phases) for at, shift in enumerate(self.shifts))
        return ceil_div(max(ends), self.residues)

    @property
    def tiles(self) -> int:
        return self.residues * ceil_div(self.length, self.size)

    @property
    def transform(self) -> Transform:
        return transform(self.size, self.taps)

    def input(self, tile: Expr, phase: Expr, sample: Index) -> Expr:
        axis = self.axis
        along = (tile // self.residues * self.size + sample) * lcm(axis.stride, axis.dilation)
        return along + tile % self.residues * axis.stride + phase * axis.dilation + min(axis.origins)

    def output(self, tile: Expr, phase: Expr, shift: Expr, result: Index) -> Expr:
        position = (tile // self.residues * self.size + result) * self.residues + tile % self.residues
        return (position - shift) * self.axis.phases + phase


@dataclass(frozen=True)
class Tiling:
    conv: Correlation
    axes: tuple[TiledAxis, ...]

    @cached_property
    def tile_shape(self) -> tuple[int, ...]:
        return (self.conv.images, *(axis.tiles for axis in self.axes))

    @cached_property
    def tiles(self) -> int:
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
    def amplification(self) -> float:
        return prod(axis.transform.amplification for axis in self.axes)


@lru_cache(maxsize=1024)
def tiling(task: Task, sizes: tuple[int, ...]) -> Tiling:
    """Sizes that come from another task's schedule are moved to the nearest that have a transform."""
    conv, axes = correlation(task), []
    for axis, size in zip(conv.axes, cycle(sizes)):
        taps = TiledAxis(axis, 1).taps
        axes.append(TiledAxis(axis, min(max(size, 2), LARGEST + 1 - taps) if taps > 1 else 1))
    return Tiling(conv, tuple(axes))


def transform_weights(weights: Array, tiles: Tiling, panels: Panels) -> Array:
    """Ordered by group, phase, panel, point, input phase, channel and filter."""
    conv, rank = tiles.conv, len(tiles.axes)
    phases = conv.phase_weights(weights)
    window = [axis.taps * axis.input_phases for axis in tiles.axes]
    padded = np.zeros((conv.groups, len(phases), *window, conv.channels, conv.filters), np.float32)
    for number, phase in enumerate(phases):
        padded[:, number][tuple(map(slice, phase.shape))] = phase
    dealt = padded.reshape(
        -1, *(n for axis in tiles.axes for n in (axis.taps, axis.input_phases)), conv.channels, conv.filters
    )
    taps_first = np.moveaxis(dealt, range(1, 2 * rank, 2), range(1, rank + 1))
    matrix: Array = np.ones((1, 1))
    for axis in tiles.axes:
        matrix = np.kron(matrix, axis.transform.filter)
    count, taps = len(dealt), matrix.shape[1]
    result = np.empty((count, panels.size * tiles.points), np.float32)
    start = 0
    # Panels are cut before the transform, while the weights are still small.
    for part in panels.split(taps_first.reshape(count, -1, conv.filters)):
        floats = part.size // (count * taps) * tiles.points
        for source, row in zip(part, result) if floats else ():
            destination = row[start : start + floats].reshape(len(source), tiles.points, -1)
            np.matmul(matrix.astype(np.float32), source.reshape(len(source), taps, -1), out=destination)
        start += floats
    return result
