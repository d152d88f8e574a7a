"""Operators whose result is known while compiling."""

import numpy as np

from strop.frontend.context import NodeContext
from strop.frontend.converters.registry import converts
from strop.frontend.refusals import invalid
from strop.graph.graph import Constant, Value
from strop.ops import Expand
from strop.ops.base import require


@converts("Constant")
def constant(node: NodeContext) -> Value:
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


@converts("ConstantOfShape")
def constant_of_shape(node: NodeContext) -> Value:
    shape = node.known_ints(0, "shape")
    fill = node.array("value") if node.has("value") else np.zeros((), "float32")
    require(fill.size == 1, f"the value must be one element, not {fill.size}")
    require(min(shape, default=0) >= 0, f"shape {list(shape)} has a negative size")
    return node.emit(Expand(shape), Constant.of(fill.reshape(())))


@converts("Shape")
def shape(node: NodeContext) -> Value:
    sizes = node.input().shape
    return Constant.of(np.array(sizes[node.integer("start", 0) : node.integer("end", len(sizes))], "int64"))


@converts("Size")
def size(node: NodeContext) -> Value:
    return Constant.of(np.array(node.input().type.size, "int64"))
