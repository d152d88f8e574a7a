"""Operators whose result is known while compiling."""

import math

import numpy as np

from strop.frontends.onnx.bounds import check_tensor
from strop.frontends.onnx.context import Held, NodeContext
from strop.frontends.onnx.converters.registry import FLOATS, NUMBERS, converts, exactly, typed
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.frontends.onnx.tensors import read_dtype
from strop.graph.graph import Constant, Value
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.ops import Expand
from strop.ops.base import require


def counting(count: int) -> Array:
    """0, 1, 2 and so on, unless the model asks for too many."""
    check_tensor(TensorType((count,), "int64"))
    return np.arange(count)


def positions(count: int) -> Value:
    return Constant.of(counting(count))


def scalar(value: float, dtype: str) -> Value:
    return Constant.of(np.array(value, dtype))


@converts("Constant", limit="no sparse values or strings")
def constant(node: NodeContext) -> Value:
    if node.has("sparse_value"):
        raise unsupported("the attribute 'sparse_value'", "Export the model with dense weights")
    if node.has("value"):
        return Constant.of(node.array("value"))
    for name, read, dtype in (
        ("value_float", node.real, "float32"),
        ("value_floats", node.reals, "float32"),
        ("value_int", node.integer, "int64"),
        ("value_ints", node.ints, "int64"),
    ):
        if node.has(name):
            return Constant.of(np.array(read(name), dtype))
    node.refuse_unread()
    raise invalid("it has no value")


@converts("ConstantOfShape", limit="constant shape")
def constant_of_shape(node: NodeContext) -> Value:
    shape = node.known_ints(0, "shape")
    fill = node.array("value") if node.has("value") else np.zeros((), "float32")
    require(fill.size == 1, f"the value must be one element, not {fill.size}")
    require(min(shape, default=0) >= 0, f"shape {list(shape)} has a negative size")
    return node.emit(Expand(shape), Constant.of(fill.reshape(())))


@converts("Range", limit="constant start, limit and delta")
def arithmetic_range(node: NodeContext) -> Value:
    dtype = typed(node.input(), NUMBERS).dtype
    node.ignore("stash_type")  # each element is computed afresh, in double precision
    start, limit, delta = (node.known(at, role).item() for at, role in enumerate(("start", "limit", "delta")))
    require(
        delta != 0 and math.isfinite(limit - start + delta), f"there is no range from {start} to {limit} by {delta}"
    )
    # The span is rounded to the type, and the quotient is not, as in ONNX's shape inference.
    count = math.ceil(np.array(limit - start, dtype).item() / delta) if dtype in FLOATS else -((start - limit) // delta)
    return Constant.of((start + counting(max(count, 0)) * delta).astype(dtype))


@converts("EyeLike")
def eye_like(node: NodeContext) -> list[Value | Held]:
    like = node.input().type
    require(len(like.shape) == 2, f"the input {like} is not a matrix")
    dtype = read_dtype(node.integer("dtype"), "the result") if node.has("dtype") else node.declared_type(0)
    return [exactly(Constant.of(np.eye(like.shape[0], like.shape[1], node.integer("k", 0), dtype)))]


@converts("Shape")
def shape(node: NodeContext) -> Value:
    sizes = node.input().shape
    return Constant.of(np.array(sizes[node.integer("start", 0) : node.integer("end", len(sizes))], "int64"))


@converts("Size")
def size(node: NodeContext) -> Value:
    return Constant.of(np.array(node.input().type.size, "int64"))
