"""Rotary position embeddings."""

import numpy as np

from strop.frontends.onnx.context import NodeContext
from strop.frontends.onnx.converters.attention import merge_heads, split_heads
from strop.frontends.onnx.converters.constants import positions
from strop.frontends.onnx.converters.indexing import check_between
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, converts, typed
from strop.frontends.onnx.refusals import unsupported
from strop.graph.graph import Constant, Value
from strop.ops import Concat, Gather
from strop.ops.base import require


def rotate(node: NodeContext, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turn pairs of features of (batch, heads, sequence, size) by angles (batch, sequence, pairs)."""
    batch, _, sequence, size = typed(x, FLOATS).shape
    fits = len(cos.shape) == 3 and cos.shape == sin.shape and cos.shape[0] in (1, batch) and cos.shape[1] == sequence
    require(fits and 2 * cos.shape[2] <= size, f"cosines {cos.type} and sines {sin.type} do not fit heads {x.type}")
    pairs = cos.shape[2]
    # With an axis for the two of a pair, the rotation is x * cos + swapped * (-sin, sin), and nothing is joined.
    axis, paired, single = (4, (pairs, 2), (pairs, 1)) if interleaved else (3, (2, pairs), (1, pairs))
    turning = node.reshape(take_ranges(node, x, {3: range(2 * pairs)}), (*x.shape[:3], *paired))
    cos, sin = (node.reshape(table, (table.shape[0], 1, sequence, *single)) for table in (cos, sin))
    signs = Constant.of(np.array([-1, 1], x.dtype).reshape((1, 2) if interleaved else (2, 1)))
    across = node.apply("mul", take_ranges(node, turning, {axis: range(1, -1, -1)}), node.apply("mul", sin, signs))
    turned = node.reshape(node.apply("add", node.apply("mul", turning, cos), across), (*x.shape[:3], 2 * pairs))
    return (
        turned if 2 * pairs == size else node.emit(Concat(3), turned, take_ranges(node, x, {3: range(2 * pairs, size)}))
    )


def look_up(node: NodeContext, cos: Value, sin: Value, at: Value) -> tuple[Value, Value]:
    fits = len(cos.shape) == 2 and cos.shape == sin.shape and "int" in at.dtype
    require(fits, f"cosines {cos.type} and sines {sin.type} cannot be looked up by {at.type}")
    check_between(node, at, 0, cos.shape[0] - 1, "position")
    return node.emit(Gather(0), cos, at), node.emit(Gather(0), sin, at)


def _embed(node: NodeContext, cos: Value, sin: Value, heads: int) -> Value:
    x = node.input(0)
    split = x if len(x.shape) == 4 else split_heads(node, x, heads)
    width = node.integer("rotary_embedding_dim", 0) or split.shape[3]
    require(2 * cos.shape[-1] == width, f"the cosines {cos.type} must be half as wide as the {width} rotated features")
    y = rotate(node, split, cos, sin, node.flag("interleaved"))
    return y if len(x.shape) == 4 else merge_heads(node, y)


@converts("RotaryEmbedding")
def rotary_embedding(node: NodeContext) -> Value:
    cos, sin = node.input(1), node.input(2)
    if (at := node.optional(3)) is not None:
        cos, sin = look_up(node, cos, sin, at)
    return _embed(node, cos, sin, node.integer("num_heads", 0))


@converts("com.microsoft.RotaryEmbedding", limit="no scale or packed batches")
def microsoft_rotary_embedding(node: NodeContext) -> Value:
    if node.flag("is_packed_batching") or node.real("scale", 1) != 1:
        raise unsupported("is_packed_batching, or a scale other than 1")
    x, at = node.input(0), node.input(1)
    if len(at.shape) < 2:  # only the first position is given
        at = node.apply("add", node.reshape(at, (1, 1)), positions(x.shape[-2]))
    cos, sin = look_up(node, node.input(2), node.input(3), at)
    return _embed(node, cos, sin, node.integer("num_heads", 0) or x.shape[-1] // (2 * cos.shape[-1]))
