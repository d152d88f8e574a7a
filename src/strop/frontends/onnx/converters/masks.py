"""Operators that choose between values by position."""

import numpy as np

from strop.frontends.onnx.context import NodeContext, normalize_axis
from strop.frontends.onnx.converters.constants import positions, scalar
from strop.frontends.onnx.converters.registry import NUMBERS, converts, typed
from strop.graph.graph import Constant, Value
from strop.ops import Gather
from strop.ops.base import require


@converts("Trilu")
def trilu(node: NodeContext) -> Value:
    x = node.input()
    require(len(x.shape) >= 2, f"the input {x.type} is not a matrix")
    rows, columns = x.shape[-2:]
    diagonal: Value = Constant.of(np.arange(rows).reshape(rows, 1))
    if (offset := node.optional(1)) is not None:
        diagonal = node.apply("add", diagonal, node.apply("clip", node.reshape(offset, ()), -rows, columns))
    column = Constant.of(np.arange(columns))
    kept = node.apply("less_or_equal", *((diagonal, column) if node.flag("upper", True) else (column, diagonal)))
    return node.apply("where", kept, x, scalar(0, x.dtype))


@converts("OneHot", limit="constant depth")
def one_hot(node: NodeContext) -> Value:
    indices, values = node.cast(typed(node.input(0), NUMBERS), "int64"), node.input(2)
    depth, axis = int(node.known(1, "depth").item()), normalize_axis(node.integer("axis", -1), len(indices.shape) + 1)
    require(depth >= 0, f"the depth {depth} is negative")
    require(values.shape == (2,), f"the values must be two, off and on, not {values.type}")
    if node.opset >= 11:
        indices = node.apply("where", node.apply("less", indices, 0), node.apply("add", indices, depth), indices)
    before, after = indices.shape[:axis], indices.shape[axis:]
    classes = node.reshape(positions(depth), (depth, *[1] * len(after)))
    is_hot = node.apply("equal", node.reshape(indices, (*before, 1, *after)), classes)
    on, off = (node.emit(Gather(0), values, Constant.of(np.array(at))) for at in (1, 0))
    return node.apply("where", is_hot, on, off)
