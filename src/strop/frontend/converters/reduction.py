"""Reductions, global pooling and softmax."""

from typing import Literal

from strop.frontend.context import NodeContext, normalize_axes, normalize_axis
from strop.frontend.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.graph.graph import Value
from strop.ir.tensor import Reducer
from strop.ops import Reduce, Softmax
from strop.ops.base import require

_REDUCERS: dict[str, Reducer | Literal["mean"]] = {
    "ReduceMax": "max",
    "ReduceMean": "mean",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceSum": "sum",
}


@converts(*_REDUCERS)
def reduction(node: NodeContext) -> Value:
    reducer = _REDUCERS[node.op_type]
    x = node.input() if reducer in ("max", "min") else typed(node.input(), NUMBERS)
    given = node.moved_ints("axes", 1, since=13 if reducer == "sum" else 18, default=())
    keeps_axes = node.flag("keepdims", True)
    if node.flag("noop_with_empty_axes") and not given:
        return x
    axes = tuple(sorted(normalize_axes(given or range(len(x.shape)), len(x.shape))))
    result = node.emit(Reduce(reducer, axes), x) if axes else x
    if keeps_axes:
        return result
    return node.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axes")
    axes = tuple(range(2, len(x.shape)))
    return node.emit(Reduce("max" if node.op_type == "GlobalMaxPool" else "mean", axes), x)


@converts("Softmax")
def softmax(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    rank = len(x.shape)
    if node.opset >= 13:
        return node.emit(Softmax((normalize_axis(node.integer("axis", -1), rank),)), x)
    # Earlier opsets flatten the input to a matrix at the axis, so all later axes take part.
    return node.emit(Softmax(tuple(range(normalize_axis(node.integer("axis", 1), rank), rank))), x)
