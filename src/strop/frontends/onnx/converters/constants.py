"""Operators whose result, or whose branch, is known while compiling."""

import math

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts, with_own_dtype
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, ModelValue, require_dtype
from strop.graph.graph import Value
from strop.graph.limits import check_tensor
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.tensor import TensorType
from strop.ops import Expand
from strop.ops.base import require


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


@converts("ConstantOfShape", limit="constant shape")
def convert_constant_of_shape(g: GraphBuilder, node: OnnxNode) -> Value:
    shape = node.known_ints(0, "shape")
    fill = node.array("value") if node.has("value") else np.zeros((), FLOAT32)
    require(fill.size == 1, f"the value must be one element, not {fill.size}")
    require(min(shape, default=0) >= 0, f"shape {list(shape)} has a negative size")
    return g.emit(Expand(shape), g.constant(fill.reshape(())))


@converts("Range", limit="constant start, limit and delta")
def convert_arithmetic_range(g: GraphBuilder, node: OnnxNode) -> Value:
    dtype = require_dtype(node.input(), NUMBERS).dtype
    node.ignore("stash_type")  # each element is computed afresh, in double precision
    start, limit, delta = (node.known(at, role).item() for at, role in enumerate(("start", "limit", "delta")))
    require(
        delta != 0 and math.isfinite(limit - start + delta), f"there is no range from {start} to {limit} by {delta}"
    )
    # The span is rounded to the type, and the quotient is not, as in ONNX's shape inference.
    count = math.ceil(np.array(limit - start, dtype).item() / delta) if dtype in FLOATS else -((start - limit) // delta)
    count = max(count, 0)
    check_tensor(TensorType((count,), INT64))
    return g.constant((start + np.arange(count) * delta).astype(dtype))


@converts("EyeLike")
def convert_eye_like(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    like = node.input().type
    require(len(like.shape) == 2, f"the input {like} is not a matrix")
    dtype = node.dtype("dtype", "the result") if node.has("dtype") else node.declared_type(0)
    return [with_own_dtype(g.constant(np.eye(like.shape[0], like.shape[1], node.integer("k", 0), dtype)))]


@converts("Shape")
def convert_shape(g: GraphBuilder, node: OnnxNode) -> Value:
    sizes = node.input().shape
    return g.sizes(sizes[node.integer("start", 0) : node.integer("end", len(sizes))])


@converts("Size")
def convert_size(g: GraphBuilder, node: OnnxNode) -> Value:
    return g.sizes(node.input().type.size)


@converts("If", limit="constant condition")
def convert_if(g: GraphBuilder, node: OnnxNode) -> list[ModelValue]:
    condition = node.known(0, "condition")
    require(condition.size == 1, f"the condition must be one value, not {condition.size}")
    node.ignore("then_branch", "else_branch")
    return node.subgraph("then_branch" if condition.item() else "else_branch")
