"""Read an image at fractional coordinates that are data."""

from collections.abc import Sequence
from math import prod

import numpy as np

from strop.graph.builder import GraphBuilder
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64
from strop.ir.sizes import equals, greatest
from strop.ir.tensor import Shape
from strop.ops import Conv
from strop.ops.base import require, require_equal
from strop.ops.sample import SamplePoints
from strop.ops.taps import Filter, Outside, TapIndices, TapWeights


def _tap_tables(g: GraphBuilder, x: Value, points: Sequence[Value], filter_: Filter, outside: Outside) -> list[Value]:
    """Return the indices and weights that `SamplePoints` reads, given coordinates along each spatial axis."""
    tables = []
    for at, extent in zip(points, x.shape[2:], strict=True):
        tables.append(g.emit(TapIndices(extent, filter_, outside=outside), at))
        tables.append(g.cast(g.emit(TapWeights(extent, filter_), at), x.dtype))
    return tables


def grid_sample(g: GraphBuilder, x: Value, grid: Value, filter_: Filter, outside: Outside, aligned: bool) -> Value:
    """Read (batch, channels, *spatial) at the points of a grid, whose last axis holds (x, y, ...) from -1 to 1.

    -1 and 1 are the centres of the corner pixels if `aligned`, and otherwise their outer edges.
    """
    rank = len(x.shape) - 2
    problem = f"the grid {grid.type} does not fit the input {x.type}"
    require(rank > 0 and len(grid.shape) == rank + 2, problem)
    require_equal((grid.shape[0], grid.shape[-1]), (x.shape[0], rank), problem)
    points = []
    for axis, extent in enumerate(x.shape[2:]):
        half_span = g.apply("div", g.sizes(extent - 1 if aligned else extent, grid.dtype), 2)
        at = g.apply("mul", g.apply("add", g.pick(grid, -1, rank - 1 - axis), 1), half_span)
        points.append(at if aligned else g.apply("sub", at, 0.5))
    return g.emit(SamplePoints(), x, *_tap_tables(g, x, points, filter_, outside))


def affine_grid(g: GraphBuilder, theta: Value, size: Shape, aligned: bool) -> Value:
    """Return the grid for `grid_sample` that applies one affine matrix to each image of an output of `size`."""
    spatial = size[2:]
    rank = len(spatial)
    problem = f"the matrices {theta.type} do not fit a size of {list(size)}"
    require(rank > 0, problem)
    g.require_sizes(size, problem)
    require_equal(theta.shape, (size[0], rank, rank + 1), problem)
    # The sum of one broadcast term for each axis, so that the grid itself is never a constant.
    grid = g.pick(g.reshape(theta, (size[0], *[1] * rank, rank, rank + 1)), -1, rank)
    for axis, extent in enumerate(spatial):
        halves = g.cast(g.positions(extent, start=0 if aligned else 1, step=2), FLOAT64)  # of a pixel, from -1
        centres = g.apply("sub", g.apply("div", halves, greatest(extent - 1 if aligned else extent, 1)), 1)
        column = g.reshape(g.pick(theta, -1, rank - 1 - axis), (size[0], 1, rank))
        term = g.apply("mul", column, g.reshape(g.cast(centres, theta.dtype), (extent, 1)))
        shape = (size[0], *(extent if other == axis else 1 for other in range(rank)), rank)
        grid = g.apply("add", grid, g.reshape(term, shape))
    return grid


def deformable_conv(
    g: GraphBuilder, op: Conv, x: Value, weights: Value, offsets: Value, mask: Value | None, offset_groups: int
) -> Value:
    """Convolve as `op` does, with each tap moved by an offset and multiplied by a mask.

    Each window's taps are sampled into a run along the last axis. A convolution then takes one run at each stride.
    """
    images, channels, *spatial = x.shape
    kernel = tuple(map(int, weights.shape[2:]))  # its size becomes a stride, which must be a number
    rank = len(kernel)
    taps = prod(kernel)
    fits = offset_groups > 0 and equals(channels % offset_groups, 0)
    require(fits, f"offset_group={offset_groups} does not divide {channels} channels")
    counts = op.positions(x.shape[2:], kernel)
    runs = (images * offset_groups, *counts[:-1], counts[-1] * taps)

    def by_tap(values: Value, each: int, role: str) -> Value:
        expected = (images, offset_groups * taps * each, *counts)
        require_equal(values.shape, expected, f"the {role} {values.type} must have shape {list(expected)}")
        parts = g.reshape(values, (images * offset_groups, taps, each, *counts))
        return g.transpose(parts, (0, *range(3, 3 + rank), 1, 2))

    offsets = by_tap(offsets, rank, "offsets")
    points = []
    for axis, tap in enumerate(np.indices(kernel).reshape(rank, taps)):
        corners = g.positions(counts[axis], -op.pads[axis], op.strides[axis])
        corners = g.reshape(corners, (*(count if other == axis else 1 for other, count in enumerate(counts)), 1))
        unmoved = g.cast(g.apply("add", corners, g.constant(tap * op.dilations[axis])), x.dtype)
        points.append(g.reshape(g.apply("add", g.pick(offsets, -1, axis), unmoved), runs))
    tables = _tap_tables(g, x, points, "linear", "marked")
    if mask is not None:
        tables[1] = g.apply("mul", tables[1], g.reshape(by_tap(mask, 1, "mask"), (*runs, 1)))
    sampled = g.emit(
        SamplePoints(), g.reshape(x, (images * offset_groups, channels // offset_groups, *spatial)), *tables
    )
    sampled = g.reshape(sampled, (images, channels, *runs[1:]))
    run = (*[1] * (rank - 1), taps)
    over_runs = Conv(run, (1,) * rank, (0,) * (2 * rank), op.groups)
    return g.emit(over_runs, sampled, g.reshape(weights, (*weights.shape[:2], *run)))
