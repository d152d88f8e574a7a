"""Operators that select by value."""

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import USUAL_SIZE, OnnxNode
from strop.graph.builder import NUMBERS, GraphBuilder, normalize_axis, require_dtype
from strop.graph.composites.selection import compress, non_zero, suppress_non_maxima, unique
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.sizes import equals, least
from strop.ops.base import require
from strop.ops.indexing import GatherElements
from strop.ops.top_k import TopIndices


@converts("TopK")
def convert_top_k(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = require_dtype(node.input(), NUMBERS)
    axis = normalize_axis(node.integer("axis", -1), len(x.shape))
    counts = (node.integer("k"),) if node.opset < 10 else node.dims(1, "K", usual=least(x.shape[axis], USUAL_SIZE))
    require(len(counts) == 1, f"K must be one number, not {list(counts)}")
    node.ignore("sorted")  # without it any order is right
    indices = g.emit(TopIndices(axis, counts[0], node.flag("largest", True)), x)
    return [g.emit(GatherElements(axis), x, indices), indices]


@converts("NonZero")
def convert_non_zero(g: GraphBuilder, node: OnnxNode) -> Value:
    return non_zero(g, node.input())


def _along_axis(g: GraphBuilder, node: OnnxNode) -> tuple[Value, int]:
    """Return the input and its axis. With none, the input is flattened."""
    x = node.input()
    if node.has("axis"):
        return x, normalize_axis(node.integer("axis"), len(x.shape))
    return g.reshape(x, (x.type.size,)), 0


@converts("Compress")
def convert_compress(g: GraphBuilder, node: OnnxNode) -> Value:
    x, axis = _along_axis(g, node)
    return compress(g, x, node.input(1), axis)


@converts("Unique")
def convert_unique(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, axis = _along_axis(g, node)
    return list(unique(g, x, axis, node.flag("sorted", True)))


def _one_number(g: GraphBuilder, node: OnnxNode, position: int) -> Value | None:
    given = node.optional(position)
    if given is None:
        return None
    g.require(equals(given.type.size, 1), f"input {position} must be one number, not {given.type}")
    return g.reshape(given, ())


@converts("NonMaxSuppression")
def convert_non_max_suppression(g: GraphBuilder, node: OnnxNode) -> Value:
    most = _one_number(g, node, 2) or g.scalar(0, INT64)
    overlap = _one_number(g, node, 3) or g.scalar(0, FLOAT32)
    threshold = _one_number(g, node, 4)
    centered = node.flag("center_point_box")
    return suppress_non_maxima(g, node.input(0), node.input(1), most, overlap, threshold, centered)
