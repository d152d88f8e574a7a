"""Operators that read an image at fractional coordinates which are data."""

from collections.abc import Sequence
from math import prod

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.indexing import indices_from_zero
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.converters.windows import filter_window
from strop.graph.graph import Constant, Value
from strop.ops import Conv
from strop.ops.base import require
from strop.ops.roi_align import RoiAlign
from strop.ops.sample import Sample
from strop.ops.taps import Filter, Outside, TapIndices, TapWeights

_FILTERS: dict[str, Filter] = {
    "linear": "linear",
    "nearest": "nearest",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}


def _tables(node: NodeContext, x: Value, points: Sequence[Value], filter_: Filter, outside: Outside) -> list[Value]:
    """What `Sample` reads, from the coordinates along each spatial axis of x."""
    tables = []
    for at, extent in zip(points, x.shape[2:], strict=True):
        tables.append(node.emit(TapIndices(extent, filter_, outside=outside), at))
        tables.append(node.cast(node.emit(TapWeights(extent, filter_), at), x.dtype))
    return tables


def _component(node: NodeContext, vectors: Value, number: int) -> Value:
    picked = take_ranges(node, vectors, {len(vectors.shape) - 1: range(number, number + 1)})
    return node.reshape(picked, vectors.shape[:-1])


@converts("GridSample", limit="floats only")
def grid_sample(node: NodeContext) -> Value:
    x, grid = typed(node.input(0), FLOATS), typed(node.input(1), FLOATS)
    rank = len(x.shape) - 2
    fits = rank > 0 and len(grid.shape) == rank + 2 and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
    require(fits, f"the grid {grid.type} does not fit the input {x.type}")
    filter_, aligned = _FILTERS[node.choice("mode", tuple(_FILTERS))], node.flag("align_corners")
    paddings: dict[str, Outside] = {"zeros": "marked", "border": "edge"}
    paddings["reflection"] = "reflect" if aligned else "symmetric"
    outside, points = paddings[node.choice("padding_mode", tuple(paddings))], []
    for axis, extent in enumerate(x.shape[2:]):
        at = node.apply("add", _component(node, grid, rank - 1 - axis), 1)
        at = node.apply("mul", at, (extent - aligned) / 2)
        points.append(at if aligned else node.apply("sub", at, 0.5))
    return node.emit(Sample(), x, *_tables(node, x, points, filter_, outside))


@converts("AffineGrid", limit="constant size")
def affine_grid(node: NodeContext) -> Value:
    theta, size = typed(node.input(0), FLOATS), node.known_ints(1, "size")
    spatial, rank, aligned = size[2:], len(size) - 2, node.flag("align_corners")
    fits = rank > 0 and min(size) >= 0 and theta.shape == (size[0], rank, rank + 1)
    require(fits, f"the matrices {theta.type} do not fit a size of {list(size)}")
    # The sum of one broadcast term for each axis, so that the grid itself is never a constant.
    grid = _component(node, node.reshape(theta, (size[0], *[1] * rank, rank, rank + 1)), rank)
    for axis, extent in enumerate(spatial):
        steps = np.linspace(-1, 1, extent) if aligned else (2 * np.arange(extent) + 1) / max(extent, 1) - 1
        column = node.reshape(_component(node, theta, rank - 1 - axis), (size[0], 1, rank))
        term = node.apply("mul", column, Constant.of(steps.astype(theta.dtype)[:, None]))
        shape = (size[0], *(extent if other == axis else 1 for other in range(rank)), rank)
        grid = node.apply("add", grid, node.reshape(term, shape))
    return grid


@converts("RoiAlign")
def roi_align(node: NodeContext) -> Value:
    x, boxes = typed(node.input(0), FLOATS), node.input(1)
    require(len(x.shape) == 4, f"the input {x.type} must have 4 axes")
    modes = ("half_pixel", "output_half_pixel")
    coordinates = node.choice("coordinate_transformation_mode", modes if node.opset >= 16 else modes[::-1])
    op = RoiAlign(
        (node.integer("output_height", 1), node.integer("output_width", 1)),
        "max" if node.choice("mode", ("avg", "max")) == "max" else "avg",
        node.integer("sampling_ratio", 0),
        node.real("spatial_scale", 1),
        coordinates == "half_pixel",
    )
    return node.emit(op, x, boxes, indices_from_zero(node, 2, x.shape[0]))


@converts("DeformConv")
def deform_conv(node: NodeContext) -> Value:
    """Sample each window's taps into a run along the last axis, then convolve with one run a stride."""
    x, weights, offsets, mask = typed(node.input(0), FLOATS), node.input(1), node.input(2), node.optional(4)
    window, kernel = filter_window(node, x, weights), weights.shape[2:]
    (images, channels), rank, taps = x.shape[:2], len(kernel), prod(kernel)
    groups = node.integer("offset_group", 1)
    require(groups > 0 and channels % groups == 0, f"offset_group={groups} does not divide {channels} channels")
    plain = Conv(window.strides, window.dilations, window.pads())
    counts = plain.positions(window.spatial, kernel)
    runs = (images * groups, *counts[:-1], counts[-1] * taps)

    def by_tap(values: Value, each: int, role: str) -> Value:
        expected = (images, groups * taps * each, *counts)
        require(values.shape == expected, f"the {role} {values.type} must have shape {list(expected)}")
        split = node.reshape(values, (images * groups, taps, each, *counts))
        return node.transpose(split, (0, *range(3, 3 + rank), 1, 2))

    offsets, points = by_tap(offsets, rank, "offsets"), []
    for axis, tap in enumerate(np.indices(kernel).reshape(rank, taps)):
        origins = np.indices(counts, sparse=True)[axis][..., None] * plain.strides[axis] - plain.pads[axis]
        usual = Constant.of((origins + tap * plain.dilations[axis]).astype(x.dtype))
        points.append(node.reshape(node.apply("add", _component(node, offsets, axis), usual), runs))
    tables = _tables(node, x, points, "linear", "marked")
    if mask is not None:
        tables[1] = node.apply("mul", tables[1], node.reshape(by_tap(mask, 1, "mask"), (*runs, 1)))
    sampled = node.emit(Sample(), node.reshape(x, (images * groups, channels // groups, *window.spatial)), *tables)
    run = (*[1] * (rank - 1), taps)
    conv = Conv(run, (1,) * rank, (0,) * (2 * rank), node.integer("group", 1))
    sampled = node.reshape(sampled, (images, channels, *runs[1:]))
    y, bias = node.emit(conv, sampled, node.reshape(weights, (*weights.shape[:2], *run))), node.optional(3)
    return y if bias is None else node.apply("add", y, node.per_channel(bias, y, "bias"))
