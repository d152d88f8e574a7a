"""How the products of one panel of filters are cut into register tiles.

A *sweep* is the work for one point along the height. It reads one *slice* of the panel, which holds for each channel
the taps along the width, already transformed along the height. It covers that point's positions along the height and
all positions along the width, in several register tiles.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from strop.ir.loops import ceil_div
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.cpu.small_winograd.axis import AxisPlan, Mixture, Point


class Segment(NamedTuple):
    """The positions along the width that one register tile takes."""

    positions: range
    mixtures: tuple[Mixture, ...]  # the distinct weights among them
    taps: int  # that it loads
    operations: int  # that make its weights from those


class Sweeps(NamedTuple):
    """The sweeps that have one height, and so share their code."""

    points: list[Point]
    height: int
    segments: list[Segment]


def sweeps(down: AxisPlan, across: AxisPlan, rows: int) -> list[Sweeps]:
    """Return all sweeps, in the order in which they run. A register tile has up to `rows` positions."""
    result = []
    for height in sorted({point.tiles for point in down.points}, reverse=True):
        points = [point for point in down.points if point.tiles == height]
        result.append(Sweeps(points, height, _segments(tuple(across.by_position), max(rows // height, 1))))
    return result


def slices(down: AxisPlan) -> list[Mixture]:
    """Return the transformed weights along the height, in the order in which sweeps first read them."""
    in_order = sorted(down.points, key=lambda point: -point.tiles)
    return list(dict.fromkeys(point.mixture for point in in_order))


@lru_cache(maxsize=1024)
def _segments(by_position: tuple[Mixture, ...], most: int) -> list[Segment]:
    count = ceil_div(len(by_position), most)
    edges = [number * len(by_position) // count for number in range(count + 1)]
    segments = []
    for start, end in pairwise(edges):
        mixtures = tuple(dict.fromkeys(by_position[start:end]))
        taps = sum(any(coefficients) for coefficients in zip(*mixtures))
        segments.append(Segment(range(start, end), mixtures, taps, _operations(mixtures)))
    return segments


def _operations(mixtures: Sequence[Mixture]) -> int:
    """Count the multiply-adds that make these weights. Two opposite points share all but one of theirs."""
    count = 0
    before = None
    for mixture in mixtures:
        magnitudes = tuple(map(abs, mixture))
        terms = len(mixture) - mixture.count(0)
        count += 1 if magnitudes == before else terms - 1
        before = magnitudes
    return count


def steps_a_turn(dot: Dot, target: Target) -> int:
    """Return the channels in one turn of the sum's loop. One is work enough, unless inputs are loaded by vectors."""
    return target.lanes if dot.by_lane else 1
