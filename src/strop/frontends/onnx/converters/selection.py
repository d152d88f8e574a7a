"""Operators that select by value. Except for TopK, data decides their shapes, so it must be constant."""

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axis
from strop.frontends.onnx.converters.registry import NUMBERS, converts, typed
from strop.frontends.onnx.refusals import DataDependentError
from strop.graph.graph import Constant, Value
from strop.ir.loops import Array
from strop.ops import Gather
from strop.ops.base import require
from strop.ops.indexing import GatherElements
from strop.ops.top_k import TopIndices

_OF_CONSTANTS = "of constants only"


@converts("TopK", limit="constant K")
def top_k(node: NodeContext) -> list[Value]:
    x = typed(node.input(), NUMBERS)
    axis = normalize_axis(node.integer("axis", -1), len(x.shape))
    counts = (node.integer("k"),) if node.opset < 10 else node.known_ints(1, "K")
    require(len(counts) == 1, f"K must be one number, not {list(counts)}")
    node.ignore("sorted")  # without it any order is right
    indices = node.emit(TopIndices(axis, counts[0], node.flag("largest", True)), x)
    return [node.emit(GatherElements(axis), x, indices), indices]


def _deciding(node: NodeContext, position: int, default: float | None = None) -> Array:
    if default is not None and node.optional(position) is None:
        return np.array(default)
    if (contents := node.contents(node.input(position))) is None:
        raise DataDependentError(
            "the shape of its output depends on run-time data, and Strop fixes every shape while compiling"
        )
    return contents


def _positions(array: Array) -> Value:
    return Constant.of(np.ascontiguousarray(array, "int64"))


@converts("NonZero", limit=_OF_CONSTANTS)
def non_zero(node: NodeContext) -> Value:
    return _positions(np.argwhere(_deciding(node, 0)).T)


def _along_axis(node: NodeContext) -> tuple[Value, int]:
    """The input and its axis. With none, the input is flattened."""
    x = node.input()
    if node.has("axis"):
        return x, normalize_axis(node.integer("axis"), len(x.shape))
    return node.reshape(x, (x.type.size,)), 0


@converts("Compress", limit="constant condition")
def compress(node: NodeContext) -> Value:
    (x, axis), kept = _along_axis(node), np.flatnonzero(_deciding(node, 1))
    require(kept.max(initial=-1) < x.shape[axis], f"the condition is true beyond the end of {x.type}")
    return node.emit(Gather(axis), x, _positions(kept))


@converts("Unique", limit=_OF_CONSTANTS)
def unique(node: NodeContext) -> list[Value]:
    x, axis = _along_axis(node)
    contents = _deciding(node, 0).reshape(x.shape)
    _, firsts, inverse, counts = np.unique(contents, True, True, True, axis if len(x.shape) > 1 else None)
    order = np.arange(len(firsts)) if node.flag("sorted", True) else np.argsort(firsts)
    tables = [_positions(table) for table in (firsts[order], np.argsort(order)[inverse.ravel()], counts[order])]
    return [node.emit(Gather(axis), x, tables[0]), *tables]


@converts("NonMaxSuppression", limit=_OF_CONSTANTS)
def non_max_suppression(node: NodeContext) -> Value:
    boxes, scores = _deciding(node, 0), _deciding(node, 1)
    most, overlap, least = (_deciding(node, *which).item() for which in ((2, 0), (3, 0), (4, -np.inf)))
    fits = scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4)
    require(fits, f"boxes {list(boxes.shape)} do not fit scores {list(scores.shape)}")
    a, b = boxes[..., :2], boxes[..., 2:]
    if node.flag("center_point_box"):
        a, b = a - b / 2, a + b / 2
    lows, highs, selected = np.minimum(a, b), np.maximum(a, b), []
    for image, category in np.ndindex(scores.shape[:2]):
        low, high, score = lows[image], highs[image], scores[image, category]
        areas, waiting = (high - low).prod(1), np.argsort(-score, kind="stable")
        waiting = waiting[score[waiting] > least]
        for _ in range(most):
            if not waiting.size:
                break
            best, waiting = waiting[0], waiting[1:]
            selected.append((image, category, best))
            shared = (np.minimum(high[best], high[waiting]) - np.maximum(low[best], low[waiting])).clip(0).prod(1)
            with np.errstate(all="ignore"):
                waiting = waiting[~(shared / (areas[best] + areas[waiting] - shared) > overlap)]
    return _positions(np.reshape(selected, (-1, 3)))
