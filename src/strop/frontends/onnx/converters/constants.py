"""Operators that make a tensor from numbers and sizes alone."""

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts, with_own_dtype
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.frontends.onnx.tensors import NIBBLES
from strop.graph.builder import NUMBERS, GraphBuilder, ModelValue, require_dtype
from strop.graph.composites.ranges import arithmetic_range
from strop.graph.graph import Value
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.sizes import equals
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


@converts("ConstantOfShape")
def convert_constant_of_shape(g: GraphBuilder, node: OnnxNode) -> list[Value | ModelValue]:
    shape = node.dims(0, "shape")
    fill = node.array("value") if node.has("value") else np.zeros((), FLOAT32)
    require(fill.size == 1, f"the value must be one element, not {fill.size}")
    element = g.constant(fill.reshape(()))
    if element.dtype in NIBBLES:
        return [ModelValue(g.emit(Expand(shape), g.widen(element, g.origin_name).value), element.dtype)]
    return [g.emit(Expand(shape), element)]


@converts("Range")
def convert_arithmetic_range(g: GraphBuilder, node: OnnxNode) -> Value:
    node.ignore("stash_type")  # each element is computed afresh, in double precision
    operands = [require_dtype(node.input(position), NUMBERS) for position in range(3)]
    for x in operands:
        g.require(equals(x.type.size, 1), f"its start, limit and delta must each be one number, not {x.type}")
    start, limit, delta = (g.cast(g.reshape(x, ()), operands[0].dtype) for x in operands)
    return arithmetic_range(g, start, limit, delta)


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
