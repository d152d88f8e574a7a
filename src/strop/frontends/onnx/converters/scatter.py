"""Operators that write to places named by indices. All are one scatter along an axis."""

from math import prod
from typing import Literal

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axis
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.indexing import indices_from_zero
from strop.frontends.onnx.converters.registry import NUMBERS, converts, typed
from strop.graph.graph import Constant, Value
from strop.ir.tensor import Shape
from strop.ops import Expand
from strop.ops.base import require
from strop.ops.indexing import RavelIndices
from strop.ops.scatter import Reduction, Scatter

_REDUCTIONS: tuple[Reduction | Literal["mean"], ...] = ("none", "add", "mul", "max", "min", "mean")
_HALF_WORD = 1 << 32


def _scatter(node: NodeContext, x: Value, indices: Value, updates: Value, axis: int) -> Value:
    reduction = node.choice("reduction", _REDUCTIONS)
    if reduction != "mean":
        return node.emit(Scatter(x.shape, axis, reduction), x, indices, updates)
    return _mean(node, typed(x, NUMBERS), indices, updates, Scatter(x.shape, axis, "add"))


def _mean(node: NodeContext, x: Value, indices: Value, updates: Value, add: Scatter) -> Value:
    """Of each element and its updates, rounded down. Integers are summed in two halves, which cannot overflow."""
    dtype, wide = x.dtype, x.dtype.rstrip("0123456789") + "64"
    x, updates, one = node.cast(x, wide), node.cast(updates, wide), scalar(1, wide)
    count = node.emit(add, one, indices, node.emit(Expand(updates.shape), one))

    def total(function: str, operand: float) -> Value:
        return node.emit(add, node.apply(function, x, operand), indices, node.apply(function, updates, operand))

    if wide == "float64":
        mean = node.apply("div", node.emit(add, x, indices, updates), count)
        if dtype != wide:
            return node.cast(mean, dtype)
        unscaled = node.apply("mul", node.apply("div", total("div", _HALF_WORD), count), _HALF_WORD)
        return node.apply("where", node.apply("less", node.apply("abs", mean), np.inf), mean, unscaled)
    high, low = total("shift_right", 32), total("and", _HALF_WORD - 1)
    carry = node.apply("modulo", high, count)
    high = node.apply("div", node.apply("sub", high, carry), count)
    low = node.apply("div", node.apply("add", node.apply("mul", carry, _HALF_WORD), low), count)
    return node.cast(node.apply("add", node.apply("mul", high, _HALF_WORD), low), dtype)


@converts("Scatter", "ScatterElements")
def scatter_elements(node: NodeContext) -> Value:
    x, updates = node.input(0), node.input(2)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    indices = node.indices(1, x.shape[axis])
    require(indices.shape == updates.shape, f"the indices {indices.type} do not fit the updates {updates.type}")
    return _scatter(node, x, indices, updates, axis)


@converts("ScatterND")
def scatter_nd(node: NodeContext) -> Value:
    x, indices, updates = node.input(0), node.input(1), node.input(2)
    require(len(indices.shape) > 0 and indices.shape[-1] <= len(x.shape), f"{indices.type} cannot index {x.type}")
    *points, depth = indices.shape
    indexed, rest = x.shape[:depth], x.shape[depth:]
    require(updates.shape == (*points, *rest), f"the updates {updates.type} must have shape {[*points, *rest]}")
    rows = node.reshape(node.emit(RavelIndices(indexed), node.indices(1, *indexed)), (prod(points), *[1] * len(rest)))
    table, updates = node.reshape(x, (prod(indexed), *rest)), node.reshape(updates, (prod(points), *rest))
    return node.reshape(_scatter(node, table, rows, updates, 0), x.shape)


@converts("TensorScatter")
def tensor_scatter(node: NodeContext) -> Value:
    cache, update = node.input(0), node.input(1)
    rank, is_circular = len(cache.shape), node.choice("mode", ("linear", "circular")) == "circular"
    axis = normalize_axis(node.integer("axis", -2), rank)
    require(axis > 0, "the sequence axis cannot be the batch axis")
    others = {(len(x.shape), x.shape[:axis], x.shape[axis + 1 :]) for x in (cache, update)}
    fits = len(others) == 1 and update.shape[axis] <= cache.shape[axis]
    require(fits, f"the update {update.type} does not fit the cache {cache.type}")
    room, length = cache.shape[axis], update.shape[axis]
    positions: Value = Constant.of(np.arange(length, dtype="int64").reshape(length, *[1] * (rank - axis - 1)))
    if (starts := node.optional(2)) is not None:
        require(starts.shape == cache.shape[:1], f"the write indices {starts.type} must be one for each sequence")
        starts = node.apply("modulo", starts, room) if is_circular else indices_from_zero(node, 2, room - length + 1)
        positions = node.apply("add", node.reshape(starts, (*starts.shape, *[1] * (rank - 1))), positions)
        if is_circular:
            positions = node.apply("modulo", positions, room)
    return node.emit(Scatter(cache.shape, axis), cache, positions, update)


def scatter_on_zeros(node: NodeContext, shape: Shape, indices: Value, updates: Value, reduction: Reduction) -> Value:
    """Along the last axis."""
    zero = scalar(0, updates.dtype)
    return node.emit(Scatter(shape, len(shape) - 1, reduction), zero, indices, updates)
