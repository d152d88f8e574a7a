"""Winograd's algorithm along one whole axis of an image, with no multiplication wasted.

The transform of a filter evaluates it as a polynomial: at the point p, the taps (a, b, c) give `a + p b + p p c`.
A tile of m outputs needs any m + 2 points. So a shorter last tile uses fewer of the same points, and 7 outputs in
tiles of 4 take 6 + 5 multiplications. A stride deals the taps into phases, each with a transform of its own.

Each multiplication has a *position*. Transformed inputs and products are stored by their positions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import inf, sqrt
from typing import NamedTuple, TypeAlias

import numpy as np

from strop.ir.loops import ceil_div
from strop.templates.correlation import Axis
from strop.templates.cpu.cook_toom import MOST_POINTS, Matrix, finite_points, transform_at

Mixture: TypeAlias = tuple[float, ...]  # a transformed weight, as a coefficient for each tap


class Point(NamedTuple):
    """Neighbouring positions, one for each tile, that are multiplied by the same weight."""

    mixture: Mixture
    first: int
    tiles: int


class TilePhase(NamedTuple):
    """What one phase of the taps adds to one tile."""

    inputs: range  # some may lie in the padding
    positions: list[int]
    to_positions: Matrix
    scales: Sequence[float]  # of its results. They are left out of the weights, whose transform is then shorter
    to_outputs: Matrix


class Tile(NamedTuple):
    outputs: range
    phases: list[TilePhase]


@dataclass(frozen=True)
class AxisPlan:
    points: tuple[Point, ...]
    tiles: tuple[Tile, ...]
    amplification: float  # how much larger rounding errors are than in the plain sum

    @cached_property
    def mixtures(self) -> list[Mixture]:
        """The distinct weights, in the order of their first use."""
        return list(dict.fromkeys(point.mixture for point in self.points))

    @cached_property
    def by_position(self) -> list[Mixture]:
        return [point.mixture for point in self.points for _ in range(point.tiles)]

    @property
    def positions(self) -> int:
        return len(self.by_position)


def largest_size(axis: Axis) -> int:
    """Return the most outputs that a tile can have."""
    most_taps = ceil_div(axis.tap_counts[0], axis.stride)
    return min(MOST_POINTS + 1 - most_taps, axis.outputs)


@lru_cache(maxsize=256)
def axis_plan(axis: Axis, size: int) -> AxisPlan:
    """Cover an axis with tiles of `size` outputs, or of the nearest size that has a transform."""
    size = min(max(size, 2), largest_size(axis))
    window = axis.tap_counts[0]
    tiles = [Tile(range(first, min(first + size, axis.outputs)), []) for first in range(0, axis.outputs, size)]
    last_size = len(tiles[-1].outputs)
    points: list[Point] = []
    variance = 0.0
    # The phases with the fewest taps come first. They read the fewest weights, so prefetching gets ahead.
    for phase in reversed(range(min(axis.stride, window))):
        taps = range(phase, window, axis.stride)
        whole = _algorithm(size, size, len(taps))
        last = _algorithm(last_size, size, len(taps))
        variance += max(whole.amplification, last.amplification) ** 2 * len(taps) / window

        first_positions = {}
        for name in _in_order_of_use(whole.names):
            first_positions[name] = sum(point.tiles for point in points)
            coefficients = dict(zip(taps, _powers(name, len(taps))))
            mixture = tuple(coefficients.get(tap, 0.0) for tap in range(window))
            count = len(tiles) if name in last.names else len(tiles) - 1
            points.append(Point(mixture, first_positions[name], count))

        for number, tile in enumerate(tiles):
            own = last if tile is tiles[-1] else whole
            first_input = tile.outputs.start * axis.stride + axis.origins[0] + phase
            inputs = range(first_input, first_input + len(own.names) * axis.stride, axis.stride)
            positions = [first_positions[name] + number for name in own.names]
            tile.phases.append(TilePhase(inputs, positions, own.to_positions, own.scales, own.to_outputs))
    return AxisPlan(tuple(points), tuple(tiles), sqrt(variance))


class _Algorithm(NamedTuple):
    """That of one phase in one tile."""

    names: Sequence[float]  # of its points: their values or, for a single tap, the numbers of their outputs
    to_positions: Matrix
    scales: Sequence[float]
    to_outputs: Matrix
    amplification: float


def _algorithm(outputs: int, whole_size: int, taps: int) -> _Algorithm:
    """Return an algorithm for so many outputs, with points that a tile of `whole_size` has too."""
    if taps == 1:
        identity = tuple(map(tuple, np.eye(outputs).tolist()))
        return _Algorithm(range(outputs), identity, [1] * outputs, identity, 1)
    offered = finite_points(whole_size + taps - 1) if whole_size + taps > 3 else (0.0,)
    points = _best_points(offered, outputs + taps - 2)
    transform = transform_at(points, taps)
    scales = [row[0] for row in transform.filter[:-1]] + [1]
    return _Algorithm((*points, inf), transform.input, scales, transform.output, transform.amplification)


def _best_points(offered: Sequence[float], count: int) -> tuple[float, ...]:
    """Choose the points that round least: pairs of opposite points near 1, and 0 for an odd count."""
    nearest_first = sorted((point for point in offered if point), key=lambda point: max(abs(point), 1 / abs(point)))
    zero = [0] if count % 2 and 0 in offered else []
    chosen = (zero + nearest_first)[:count]
    return tuple(point for point in offered if point in chosen)


def _in_order_of_use(names: Sequence[float]) -> list[float]:
    """Put 0 after the first pair of points. Its weight is free, so two register tiles then have equal work."""
    if inf not in names or 0 not in names:
        return list(names)
    others = [name for name in names if name != 0]
    return [*others[:2], 0, *others[2:]]


def _powers(point: float, taps: int) -> list[float]:
    if point == inf:
        return [0.0] * (taps - 1) + [1.0]
    return [float(point) ** power for power in range(taps)]
