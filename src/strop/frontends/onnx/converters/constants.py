"""Operators whose result is known while compiling."""

import math

import numpy as np

from strop.errors import OpenSizeError, unsupported
from strop.frontends.onnx.converters.registry import converts, with_own_dtype
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, ModelValue, require_dtype
from strop.graph.graph import Value
from strop.graph.size_data import is_number, truncated
from strop.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from strop.ir.loops import ceil_div
from strop.ir.sizes import Real, greatest
from strop.ops import Expand
from strop.ops.base import require
from strop.ops.sizes import Formula


@converts("Constant", limit="no sparse values or strings")
def convert_constant(g: GraphBuilder, node: OnnxNode) -> Value:
    if node.has("sparse_value"):
        raise unsupported("the attribute 'sparse_value'", "Export the model with dense weights")
    if node.has("value"):
        return g.constant(node.array("value"))
    for name, read, dtype in (
        ("value_float", node.real, FLOAT32),
        ("value_floats", node.reals, FLOAT32),
        ("value_int", node.integer, INT64),
        ("value_ints", node.ints, INT64),
    ):
        if node.has(name):
            return g.constant(np.array(read(name), dtype))
    node.refuse_unread()
    raise invalid("it has no value")


@converts("ConstantOfShape", limit="shape from constants and sizes")
def convert_constant_of_shape(g: GraphBuilder, node: OnnxNode) -> Value:
    shape = node.dims(0, "shape")
    fill = node.array("value") if node.has("value") else np.zeros((), FLOAT32)
    require(fill.size == 1, f"the value must be one element, not {fill.size}")
    g.require_sizes(shape, f"shape {list(shape)} has a negative size")
    return g.emit(Expand(shape), g.constant(fill.reshape(())))


@converts("Range", limit="start, limit and delta from constants and sizes")
def convert_arithmetic_range(g: GraphBuilder, node: OnnxNode) -> Value:
    dtype = require_dtype(node.input(), NUMBERS).dtype
    node.ignore("stash_type")  # each element is computed afresh, in double precision
    start, limit, delta = (node.formulas(at, role).item() for at, role in enumerate(("start", "limit", "delta")))
    problem = f"there is no range from {start} to {limit} by {delta}"
    require(delta != 0 and all(map(math.isfinite, filter(is_number, (start, limit, delta)))), problem)
    if dtype in FLOATS:
        return _float_range(g, start, limit, delta, dtype)
    if g.facts.surely(delta <= 0):
        g.require(delta < 0, problem)
        count = ceil_div(start - limit, -delta)
    elif g.facts.surely(delta >= 0):
        g.require(delta > 0, problem)
        count = ceil_div(limit - start, delta)
    else:
        raise OpenSizeError(f"the sign of its step, {delta}, must be known while compiling")
    return g.cast(g.positions(greatest(count, 0), start, delta), dtype)


def _float_range(g: GraphBuilder, start: Formula, limit: Formula, delta: Formula, dtype: DType) -> Value:
    # The span is rounded to the type, and the quotient is not, as in ONNX's shape inference.
    span = Real.of("sub", limit, start)
    if dtype == FLOAT32:
        span = Real.of("float32", span)
    count = truncated(Real.of("ceil", Real.of("div", span, delta)), g.facts)
    positions = g.positions(greatest(count, 0))
    if start == 0 and delta == 1:
        return g.cast(positions, dtype)
    return g.cast(g.apply("add", g.apply("mul", g.cast(positions, FLOAT64), delta), start), dtype)


@converts("EyeLike")
def convert_eye_like(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    like = node.input().type
    require(len(like.shape) == 2, f"the input {like} is not a matrix")
    dtype = node.dtype("dtype", "the result") if node.has("dtype") else node.declared_type(0)
    rows, columns = like.shape
    diagonal = g.reshape(g.positions(rows, start=node.integer("k", 0)), (rows, 1))
    return [with_own_dtype(g.cast(g.apply("equal", diagonal, g.positions(columns)), dtype))]


@converts("Shape")
def convert_shape(g: GraphBuilder, node: OnnxNode) -> Value:
    sizes = node.input().shape
    return g.sizes(sizes[node.integer("start", 0) : node.integer("end", len(sizes))])


@converts("Size")
def convert_size(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.sizes(node.input().type.size)
