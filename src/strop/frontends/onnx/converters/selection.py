"""Operators that select by value. Except for TopK, data decides their shapes, so it must be constant."""

import numpy as np

from strop.errors import OpenSizeError
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import DataDependentError
from strop.graph.builder import NUMBERS, GraphBuilder, normalize_axis, require_dtype
from strop.graph.graph import Node, Value
from strop.ir.dtypes import INT64
from strop.ir.loops import Array
from strop.ops import Expand, Gather
from strop.ops.base import require
from strop.ops.indexing import GatherElements
from strop.ops.top_k import TopIndices

_OF_CONSTANTS = "of constants only"


@converts("TopK", limit="K from constants and sizes")
def convert_top_k(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x = require_dtype(node.input(), NUMBERS)
    axis = normalize_axis(node.integer("axis", -1), len(x.shape))
    counts = (node.integer("k"),) if node.opset < 10 else node.dims(1, "K")
    require(len(counts) == 1, f"K must be one number, not {list(counts)}")
    node.ignore("sorted")  # without it any order is right
    indices = g.emit(TopIndices(axis, counts[0], node.flag("largest", True)), x)
    return [g.emit(GatherElements(axis), x, indices), indices]


def _deciding(g: GraphBuilder, node: OnnxNode, position: int, default: float | None = None) -> Array:
    if default is not None and node.optional(position) is None:
        return np.array(default)
    value = node.input(position)
    contents = g.contents(value)
    if contents is not None:
        return contents
    if g.source(value) is None:
        raise OpenSizeError("the shape of its output depends on elements that are computed from open sizes")
    raise DataDependentError(
        "the shape of its output depends on run-time data, and Strop needs it to follow from the inputs' shapes"
    )


def _positions(g: GraphBuilder, array: Array) -> Value:
    return g.constant(np.ascontiguousarray(array, INT64))


@converts("NonZero", limit=_OF_CONSTANTS)
def convert_non_zero(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    if isinstance(x, Node) and isinstance(x.op, Expand) and len(x.shape) == 1 and g.is_all_true(x.inputs[0]):
        return g.reshape(g.positions(x.shape[0]), (1, *x.shape))  # how older exporters write `arange(n)`
    return _positions(g, np.argwhere(_deciding(g, node, 0)).T)


def _along_axis(g: GraphBuilder, node: OnnxNode) -> tuple[Value, int]:
    """Return the input and its axis. With none, the input is flattened."""
    x = node.input()
    if node.has("axis"):
        return x, normalize_axis(node.integer("axis"), len(x.shape))
    return g.reshape(x, (x.type.size,)), 0


@converts("Compress", limit="constant condition")
def convert_compress(g: GraphBuilder, node: OnnxNode) -> Value:
    x, axis = _along_axis(g, node)
    kept = np.flatnonzero(_deciding(g, node, 1))
    require(int(kept.max(initial=-1)) < x.shape[axis], f"the condition is true beyond the end of {x.type}")
    return g.emit(Gather(axis), x, _positions(g, kept))


@converts("Unique", limit=_OF_CONSTANTS)
def convert_unique(g: GraphBuilder, node: OnnxNode) -> list[Value]:
    x, axis = _along_axis(g, node)
    contents = _deciding(g, node, 0).reshape(x.shape)
    _, firsts, inverse, counts = np.unique(contents, True, True, True, axis if len(x.shape) > 1 else None)
    order = np.arange(len(firsts)) if node.flag("sorted", True) else np.argsort(firsts)
    tables = [_positions(g, table) for table in (firsts[order], np.argsort(order)[inverse.ravel()], counts[order])]
    return [g.emit(Gather(axis), x, tables[0]), *tables]


@converts("NonMaxSuppression", limit=_OF_CONSTANTS)
def convert_non_max_suppression(g: GraphBuilder, node: OnnxNode) -> Value:
    boxes = _deciding(g, node, 0)
    scores = _deciding(g, node, 1)
    most, overlap, least = (_deciding(g, node, *which).item() for which in ((2, 0), (3, 0), (4, -np.inf)))
    fits = scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4)
    require(fits, f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    a = boxes[..., :2]
    b = boxes[..., 2:]
    if node.flag("center_point_box"):
        a, b = a - b / 2, a + b / 2
    lows = np.minimum(a, b)
    highs = np.maximum(a, b)
    selected = []
    for image, category in np.ndindex(scores.shape[:2]):
        low = lows[image]
        high = highs[image]
        score = scores[image, category]
        areas = (high - low).prod(1)
        waiting = np.argsort(-score, kind="stable")
        waiting = waiting[score[waiting] > least]
        for _ in range(most):
            if not waiting.size:
                break
            best = waiting[0]
            waiting = waiting[1:]
            selected.append((image, category, best))
            shared = (np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])).clip(0).prod(1)
            with np.errstate(all="ignore"):
                waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
    return _positions(g, np.reshape(selected, (-1, 3)))
