"""Reductions, norms, global pooling, softmax and running totals."""

from collections.abc import Callable
from functools import partial

from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, normalize_axis, require_dtype
from strop.graph.composites.arithmetic import hardmax, log_softmax, log_sum, log_sum_exp, norm, reduced, sum_of_squares
from strop.graph.composites.axes import for_axes, for_axis
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT64
from strop.ir.tensor import Shape
from strop.ops import Softmax
from strop.ops.base import require
from strop.ops.cumulative import Cumulative
from strop.ops.reduction import ArgExtreme

_REDUCTIONS: dict[str, Callable[[GraphBuilder, Value, Shape], Value]] = {
    "ReduceL1": partial(norm, order=1),
    "ReduceL2": partial(norm, order=2),
    "ReduceLogSum": log_sum,
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": partial(reduced, reducer="max"),
    "ReduceMean": partial(reduced, reducer="mean"),
    "ReduceMin": partial(reduced, reducer="min"),
    "ReduceProd": partial(reduced, reducer="product"),
    "ReduceSum": reduced,
    "ReduceSumSquare": sum_of_squares,
}
_NEED_FLOATS = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def _apply_keepdims(g: GraphBuilder, node: OnnxNode, y: Value, axes: Shape) -> Value:
    kept = [size for axis, size in enumerate(y.shape) if axis not in axes]
    return y if node.flag("keepdims", True) else g.reshape(y, kept)


@converts(*_REDUCTIONS)
def convert_reduction(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input() if node.op_type in ("ReduceMax", "ReduceMin") else require_dtype(node.input(), NUMBERS)
    given = node.moved_integers("axes", 1, since=13 if node.op_type == "ReduceSum" else 18, default=())
    # With no axes at all, what comes before and after the reduction itself still applies, such as the square.
    default = () if node.flag("noop_with_empty_axes") else tuple(range(len(x.shape)))
    terms = g.cast(x, FLOAT64) if node.op_type in _NEED_FLOATS and x.dtype not in FLOATS else x

    def reduce(inner: GraphBuilder, axes: Shape) -> Value:
        y = _REDUCTIONS[node.op_type](inner, inner.capture(terms), axes)
        return _apply_keepdims(inner, node, inner.cast(y, x.dtype), axes)

    if given.type.size == 0:
        return reduce(g, default)
    return for_axes(g, given, len(x.shape), reduce)


@converts("ArgMax", "ArgMin")
def convert_arg_extreme(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), NUMBERS)
    axis = normalize_axis(node.integer("axis", 0), len(x.shape))
    op = ArgExtreme("max" if node.op_type == "ArgMax" else "min", axis, node.flag("select_last_index"))
    return _apply_keepdims(g, node, g.emit(op, x), (axis,))


@converts("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
def convert_global_pool(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    require(len(x.shape) > 2, f"the input {x.type} has no spatial axes")
    axes = tuple(range(2, len(x.shape)))
    if node.op_type == "GlobalLpPool":
        return norm(g, x, axes, node.integer("p", 2))
    return reduced(g, x, axes, "max" if node.op_type == "GlobalMaxPool" else "mean")


def _softmax_axes(node: OnnxNode) -> Shape:
    rank = len(node.input().shape)
    if node.opset >= 13:
        return (normalize_axis(node.integer("axis", -1), rank),)
    # Earlier opsets flatten the input to a matrix at the axis, so all later axes take part.
    return tuple(range(normalize_axis(node.integer("axis", 1), rank), rank))


@converts("Softmax")
def convert_softmax(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.emit(Softmax(_softmax_axes(node)), require_dtype(node.input(), FLOATS))


@converts("LogSoftmax")
def convert_log_softmax(g: GraphBuilder, node: OnnxNode) -> Value:
    return log_softmax(g, require_dtype(node.input(), FLOATS), _softmax_axes(node))


@converts("Hardmax")
def convert_hardmax(g: GraphBuilder, node: OnnxNode) -> Value:
    return hardmax(g, require_dtype(node.input(), FLOATS), _softmax_axes(node))


@converts("CumSum", "CumProd")
def convert_cumulative(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), NUMBERS)
    exclusive = node.flag("exclusive")
    reverse = node.flag("reverse")

    def accumulate(inner: GraphBuilder, axis: int) -> Value:
        op = Cumulative("sum" if node.op_type == "CumSum" else "product", axis, exclusive, reverse)
        return inner.emit(op, inner.capture(x)) if x.type.size else x

    return for_axis(g, node.integers(1, "axis"), len(x.shape), accumulate)


@converts("LogCumSumExp")
def convert_log_cum_sum_exp(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(), FLOATS)
    op = Cumulative("log_sum_exp", normalize_axis(node.integer("axis", 0), len(x.shape)))
    return g.emit(op, x) if x.type.size else x
