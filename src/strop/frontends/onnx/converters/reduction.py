"""Reductions, norms, global pooling, softmax and running totals."""

from collections.abc import Callable
from functools import partial
from math import inf, prod
from typing import Literal

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axes, normalize_axis
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.elementwise import raised
from strop.frontends.onnx.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.frontends.onnx.refusals import invalid
from strop.graph.graph import Constant, Value
from strop.ir.tensor import Reducer, Shape
from strop.ops import Reduce, Softmax
from strop.ops.base import require
from strop.ops.cumulative import Cumulative
from strop.ops.reduction import ArgExtreme, LogPartition


def _reduce(node: NodeContext, x: Value, axes: Shape, reducer: Reducer | Literal["mean"] = "sum") -> Value:
    return node.emit(Reduce(reducer, axes), x) if axes else x


def _sum_of_squares(node: NodeContext, x: Value, axes: Shape) -> Value:
    return _reduce(node, raised(node, x, 2), axes)


def _norm(node: NodeContext, x: Value, axes: Shape, order: int) -> Value:
    require(order > 0, f"p must be positive, not {order}")
    powers = raised(node, node.apply("abs", x) if order % 2 else x, order)
    return raised(node, _reduce(node, powers, axes), 1 / order)


def _log_sum(node: NodeContext, x: Value, axes: Shape) -> Value:
    return node.apply("log", _reduce(node, x, axes))


def _log_sum_exp(node: NodeContext, x: Value, axes: Shape) -> Value:
    largest = float(np.finfo(x.dtype).max)
    peak = node.apply("clip", _reduce(node, x, axes, "max"), -largest, largest)  # infinity less itself is NaN
    return node.apply("add", _log_sum(node, node.apply("exp", node.apply("sub", x, peak)), axes), peak)


_REDUCTIONS: dict[str, Callable[[NodeContext, Value, Shape], Value]] = {
    "ReduceL1": partial(_norm, order=1),
    "ReduceL2": partial(_norm, order=2),
    "ReduceLogSum": _log_sum,
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": partial(_reduce, reducer="max"),
    "ReduceMean": partial(_reduce, reducer="mean"),
    "ReduceMin": partial(_reduce, reducer="min"),
    "ReduceProd": partial(_reduce, reducer="product"),
    "ReduceSum": _reduce,
    "ReduceSumSquare": _sum_of_squares,
}
_NEED_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _as_wanted(node: NodeContext, reduced: Value, axes: Shape) -> Value:
    kept = [size for axis, size in enumerate(reduced.shape) if axis not in axes]
    return reduced if node.flag("keepdims", True) else node.reshape(reduced, kept)


@converts(*_REDUCTIONS, limit="constant axes")
def reduction(node: NodeContext) -> Value:
    x = node.input() if node.op_type in ("ReduceMax", "ReduceMin") else typed(node.input(), NUMBERS)
    given = node.moved_ints("axes", 1, since=13 if node.op_type == "ReduceSum" else 18, default=())
    # With no axes at all, the steps before and after the reduction itself still apply.
    default = () if node.flag("noop_with_empty_axes") else range(len(x.shape))
    axes = tuple(sorted(normalize_axes(given or default, len(x.shape))))
    terms = node.cast(x, "float64") if node.op_type in _NEED_FLOATS and x.dtype not in FLOATS else x
    return _as_wanted(node, node.cast(_REDUCTIONS[node.op_type](node, terms, axes), x.dtype), axes)


@converts("ArgMax", "ArgMin")
def arg_extreme(node: NodeContext) -> Value:
    x = typed(node.input(), NUMBERS)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    op = ArgExtreme("max" if node.op_type == "ArgMax" else "min", axis, node.flag("select_last_index"))
    return _as_wanted(node, node.emit(op, x), (axis,))


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def global_pool(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axes")
    axes = tuple(range(2, len(x.shape)))
    if node.op_type == "GlobalLpPool":
        return _norm(node, x, axes, node.integer("p", 2))
    return _reduce(node, x, axes, "max" if node.op_type == "GlobalMaxPool" else "mean")


@converts("LpNormalization")
def lp_normalization(node: NodeContext) -> Value:
    x, order = typed(node.input(), FLOATS), node.integer("p", 2)
    if order not in (1, 2):
        raise invalid(f"p must be 1 or 2, not {order}")
    norm = _norm(node, x, (normalize_axis(node.integer("axis", -1), len(x.shape)),), order)
    divisor = node.apply("where", node.apply("equal", norm, 0), scalar(inf, x.dtype), norm)
    return node.apply("div", x, divisor)


def _softmax_axes(node: NodeContext) -> Shape:
    rank = len(node.input().shape)
    if node.opset >= 13:
        return (normalize_axis(node.integer("axis", -1), rank),)
    # Earlier opsets flatten the input to a matrix at the axis, so all later axes take part.
    return tuple(range(normalize_axis(node.integer("axis", 1), rank), rank))


@converts("Softmax")
def softmax(node: NodeContext) -> Value:
    return node.emit(Softmax(_softmax_axes(node)), typed(node.input(), FLOATS))


@converts("LogSoftmax")
def log_softmax(node: NodeContext) -> Value:
    x, axes = typed(node.input(), FLOATS), _softmax_axes(node)
    shifted = node.apply("sub", x, _reduce(node, x, axes, "max"))
    return node.apply("sub", shifted, node.emit(LogPartition(axes), shifted))


@converts("Hardmax")
def hardmax(node: NodeContext) -> Value:
    x, axes = typed(node.input(), FLOATS), _softmax_axes(node)
    if not x.type.size:
        return x
    before, count, after = x.shape[: axes[0]], prod(x.shape[axis] for axis in axes), x.shape[axes[-1] + 1 :]
    winners = node.emit(ArgExtreme("max", len(before)), node.reshape(x, (*before, count, *after)))
    positions = Constant.of(np.arange(count).reshape(count, *[1] * len(after)))
    return node.reshape(node.cast(node.apply("equal", winners, positions), x.dtype), x.shape)


@converts("CumSum", "CumProd", limit="constant axis")
def cumulative(node: NodeContext) -> Value:
    x, given = typed(node.input(), NUMBERS), node.known_ints(1, "axis")
    require(len(given) == 1, f"it takes one axis, not {list(given)}")
    axis, exclusive, reverse = normalize_axis(given[0], len(x.shape)), node.flag("exclusive"), node.flag("reverse")
    op = Cumulative("sum" if node.op_type == "CumSum" else "product", axis, exclusive, reverse)
    return node.emit(op, x) if x.type.size else x


@converts("LogCumSumExp")
def log_cum_sum_exp(node: NodeContext) -> Value:
    x = typed(node.input(), FLOATS)
    op = Cumulative("log_sum_exp", normalize_axis(node.integer("axis", 0), len(x.shape)))
    return node.emit(op, x) if x.type.size else x
