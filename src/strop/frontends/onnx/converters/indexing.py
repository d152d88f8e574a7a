"""Operators that read or write by indices or by position, and Pad."""

import numpy as np

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import USUAL_SIZE, OnnxNode
from strop.graph.builder import NUMBERS, GraphBuilder, normalize_axis, require_dtype
from strop.graph.composites.axes import by_axis, known_axes
from strop.graph.composites.movement import (
    ScatterReduction,
    gather,
    one_hot,
    pad,
    reverse_sequences,
    scatter,
    scatter_points,
    split,
    triangle,
)
from strop.graph.graph import Value
from strop.ir.dtypes import INT64, DType
from strop.ir.sizes import Dim, equals, is_open
from strop.ops import Gather
from strop.ops.base import require, require_equal
from strop.ops.indexing import AnyOutside, GatherElements, GatherPoints, PadMode
from strop.ops.scatter import Scatter

_PAD_MODES: tuple[PadMode, ...] = ("constant", "reflect", "edge", "wrap")
_REDUCTIONS: tuple[ScatterReduction, ...] = ("none", "add", "mul", "max", "min", "mean")


def checked_indices(g: GraphBuilder, node: OnnxNode, position: int, *extents: Dim) -> Value:
    """Return an input of indices, and check that they lie from -extent, or from 0 if the node asks, to extent - 1."""
    indices = node.indices(position)
    g.check_indices(indices, *extents, wraps=node.wraps_indices)
    return indices


def indices_from_zero(g: GraphBuilder, node: OnnxNode, position: int, extent: Dim) -> Value:
    """As `checked_indices`, for indices that cannot count from the end."""
    indices = node.input(position)
    require(indices.dtype.is_integer, f"input {position} must hold integers, not {indices.dtype}")
    if indices.type.size != 0:
        problem = f"a value of input {position} is out of range. Keep it within 0 to {extent - 1}"
        g.check(g.emit(AnyOutside((extent,), wraps=False), indices), problem)
    return indices


@converts("Gather")
def convert_gather(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    return gather(g, x, checked_indices(g, node, 1, x.shape[axis]), axis)


@converts("GatherElements")
def convert_gather_elements(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    return g.emit(GatherElements(axis), x, checked_indices(g, node, 1, x.shape[axis]))


@converts("GatherND")
def convert_gather_nd(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input(0)
    indices = node.input(1)
    batch = node.integer("batch_dims", 0)
    picked = g.emit(GatherPoints(batch), x, indices)
    checked_indices(g, node, 1, *x.shape[batch : batch + indices.shape[-1]])
    return picked


@converts("ReverseSequence")
def convert_reverse_sequence(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    axes = (node.integer("batch_axis", 1), node.integer("time_axis", 0))
    require(len(x.shape) >= 2 and sorted(axes) == [0, 1], "the batch and time axes must be the input's first two")
    order = (*axes, *range(2, len(x.shape)))
    x = g.transpose(x, order)
    lengths = indices_from_zero(g, node, 1, x.shape[1] + 1)
    return g.transpose(reverse_sequences(g, x, lengths), order)


def _fill(g: GraphBuilder, node: OnnxNode, dtype: DType) -> Value:
    if node.opset < 11:
        return g.constant(np.array(node.real("value", 0), dtype))
    given = node.optional(2)
    if given is None or given.type.size == 0:
        return g.scalar(0, dtype)
    return g.reshape(given, ())


@converts("Trilu")
def convert_trilu(g: GraphBuilder, node: OnnxNode) -> Value:
    return triangle(g, node.input(), node.optional(1), node.flag("upper", True))


@converts("OneHot")
def convert_one_hot(g: GraphBuilder, node: OnnxNode) -> Value:
    indices = g.cast(require_dtype(node.input(0), NUMBERS), INT64)
    values = node.input(2)
    g.require(equals(node.input(1).type.size, 1), f"the depth must be one number, not {node.input(1).type}")
    (depth,) = g.read_sizes(g.cast(g.reshape(node.input(1), ()), INT64), "depth", USUAL_SIZE)
    axis = normalize_axis(node.integer("axis", -1), len(indices.shape) + 1)
    require_equal(values.shape, (2,), f"the values must be two, off and on, not {values.type}")
    if node.opset >= 11:
        indices = g.apply("where", g.apply("less", indices, 0), g.apply("add", indices, depth), indices)
    is_hot = one_hot(g, indices, depth, axis)
    on = g.emit(Gather(0), values, g.scalar(1, INT64))
    off = g.emit(Gather(0), values, g.scalar(0, INT64))
    return g.apply("where", is_hot, on, off)


@converts("Pad")
def convert_pad(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    rank = len(x.shape)
    amounts = node.moved_integers("pads", 1, since=11)
    mode = node.choice("mode", _PAD_MODES)
    fill = _fill(g, node, x.dtype)
    axes = node.integers(3, "axes", range(rank))
    known = known_axes(g, axes, rank)
    if known is None:
        count = axes.type.size
        require(amounts.type.size == 2 * count, f"the pads {amounts.type} must be two for each of {count} axes")
        sides = split(g, g.reshape(amounts, (2 * count,)), 0, (count, count))
        amounts = g.concat([by_axis(g, side, axes, rank, default=0) for side in sides], 0)
        known = tuple(range(rank))
    return pad(g, x, known, g.read_integers(amounts, "pads", usual=0), mode, fill)


@converts("Scatter", "ScatterElements")
def convert_scatter_elements(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input(0)
    updates = node.input(2)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    indices = checked_indices(g, node, 1, x.shape[axis])
    require_equal(indices.shape, updates.shape, f"the indices {indices.type} do not fit the updates {updates.type}")
    return scatter(g, x, indices, updates, axis, node.choice("reduction", _REDUCTIONS))


@converts("ScatterND")
def convert_scatter_nd(g: GraphBuilder, node: OnnxNode) -> Value:
    x, indices, updates = map(node.input, (0, 1, 2))
    require(len(indices.shape) > 0 and indices.shape[-1] <= len(x.shape), f"{indices.type} cannot index {x.type}")
    *points, depth = indices.shape
    if is_open(depth):  # the ranks leave it one value
        depth = max(len(points) + len(x.shape) - len(updates.shape), 0)
        g.require(equals(indices.shape[-1], depth), f"{indices.type} cannot index {x.type}")
        indices = g.reshape(indices, (*points, depth))
    expected = (*points, *x.shape[depth:])
    require_equal(updates.shape, expected, f"the updates {updates.type} must have shape {list(expected)}")
    indices = checked_indices(g, node, 1, *x.shape[:depth])
    return scatter_points(g, x, indices, updates, node.choice("reduction", _REDUCTIONS))


@converts("TensorScatter")
def convert_tensor_scatter(g: GraphBuilder, node: OnnxNode) -> Value:
    cache = node.input(0)
    update = node.input(1)
    rank = len(cache.shape)
    is_circular = node.choice("mode", ("linear", "circular")) == "circular"
    axis = normalize_axis(node.integer("axis", -2), rank)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    problem = f"the update {update.type} does not fit the cache {cache.type}"
    require(len(update.shape) == rank, problem)
    room = cache.shape[axis]
    length = update.shape[axis]
    require_equal(update.shape, (*cache.shape[:axis], length, *cache.shape[axis + 1 :]), problem)
    require(length <= room, problem)
    positions = g.reshape(g.positions(length), (length, *[1] * (rank - axis - 1)))
    starts = node.optional(2)
    if starts is not None:
        require_equal(starts.shape, cache.shape[:1], f"the write indices {starts.type} must be one for each sequence")
        starts = g.apply("modulo", starts, room) if is_circular else indices_from_zero(g, node, 2, room - length + 1)
        positions = g.apply("add", g.reshape(starts, (*starts.shape, *[1] * (rank - 1))), positions)
        if is_circular:
            positions = g.apply("modulo", positions, room)
    return g.emit(Scatter(cache.shape, axis), cache, positions, update)
