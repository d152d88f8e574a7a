"""Move and select integers, and not the floats that they stand for.

quantize(max_pool(dequantize(x)))  ->  max_pool(x)
quantize(concat(a, b))             ->  concat(quantize(a), quantize(b))

Decoding is put off, and quantising is done early. Where the two meet with equal parameters, both go.
"""

from collections.abc import Container

import numpy as np

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import (
    NodeMaker,
    Quantized,
    compacted,
    is_decoding,
    is_same,
    is_usual_scale,
    number,
    quantized,
    rewrite_with_readers,
)
from strop.ir.sizes import nominal
from strop.ir.substitution import has_open_sizes
from strop.ops import Concat, Elementwise, Expand, Gather, MaxPool, Pad, Transpose
from strop.ops.movement import Movement
from strop.ops.resize import RepeatElements

_DEEPEST = 16  # nodes over which one `quantize` moves


def move_integers(graph: Graph) -> Graph:
    def rule(node: Node, shared: Container[Value]) -> Value:
        if function_of(node) == "quantize":
            return _quantized_early(node, shared, _DEEPEST)
        if decoded := quantized(node):
            return _without_flip(node, decoded)
        if function_of(node) == "clip":  # of bytes, as for activations of 4 bits
            return _flipped_late(node, len(node.inputs)) or node
        if count := moved_inputs(node):
            return _flipped_late(node, count) or _decoded_late(node, count) or node
        return node

    return rewrite_with_readers(graph, rule)


def rectify_integers(graph: Graph) -> Graph:
    """Apply a ReLU to the integers, where a model does not quantise again before the next layer.

    conv(relu(dequantize(x, scale, zero)))  ->  conv(dequantize(clip(x, zero, 255), scale, zero))
    """
    consumers = graph.consumers()

    def rule(node: Node, original: Node) -> Value:
        x = quantized(node.inputs[0]) if function_of(node) == "relu" else None
        if x is None or not is_usual_scale(x.scale) or not x.is_per_tensor:
            return node
        if all(isinstance(reader.op, Elementwise) for reader in consumers[original]):
            return node
        make = NodeMaker(node.origins)
        dtype = x.integers.dtype
        return make.decode(x._replace(integers=make.apply("clip", x.integers, x.zero, number(dtype.max, dtype))))

    return graph.rewrite(rule)


def moved_inputs(node: Node) -> int:
    """Return how many of a node's first inputs its elements are picked from, or 0 if it computes new values."""
    op = node.op
    if isinstance(op, Concat | Pad):
        return len(node.inputs)
    if isinstance(op, MaxPool):
        return 1 if _has_no_empty_window(op) else 0
    return 1 if isinstance(op, Movement | Gather | RepeatElements) else 0


def _has_no_empty_window(op: MaxPool) -> bool:
    """The maximum of nothing but padding is minus infinity, for which no integer stands."""
    if has_open_sizes(op.kernel):
        return not any(op.pads)
    if has_open_sizes(op.pads):  # they keep the size of the image, and so are smaller than the window
        return set(op.dilations) == {1}
    is_dense = set(op.dilations) == {1} and all(0 <= pad < size for pad, size in zip(op.pads, op.kernel * 2))
    return is_dense or not any(op.pads)


def _with_inputs(node: Node, moved: list[Value]) -> Node:
    return Node.of(node.op, (*moved, *node.inputs[len(moved) :]), node.origins)


def _without_flip(node: Node, x: Quantized) -> Value:
    """dequantize(flip_sign(x), scale, zero)  ->  dequantize(x, scale, flip_sign(zero))"""
    if function_of(x.integers) != "flip_sign":
        return node
    make = NodeMaker(node.origins)
    return make.decode(Quantized(make.flip_sign(x.integers), x.scale, make.flip_sign(x.zero)))


def _flipped_late(node: Node, count: int) -> Value | None:
    """concat(flip_sign(a), b)  ->  flip_sign(concat(a, flip_sign(b)))"""
    sources = node.inputs[:count]
    if not any(function_of(x) == "flip_sign" for x in sources):
        return None
    make = NodeMaker(node.origins)
    return make.flip_sign(_with_inputs(node, [make.flip_sign(x) for x in sources]))


def _decoded_late(node: Node, count: int) -> Value | None:
    """concat(dequantize(a), dequantize(b))  ->  dequantize(concat(a, b))"""
    sources = node.inputs[:count]
    decoding = next((x for x in sources if isinstance(x, Node) and is_decoding(x)), None)
    first = decoding and quantized(decoding)
    if not decoding or not first or (isinstance(node.op, MaxPool) and not is_usual_scale(first.scale)):
        return None
    make = NodeMaker([*node.origins, *decoding.origins[:1]])
    if not first.is_per_tensor:
        return _moved_with_parameters(make, node, first)
    integers = [_integers_of(x, first) for x in sources]
    if not all(integers):
        return None
    return make.decode(first._replace(integers=_with_inputs(node, list(filter(None, integers)))))


def _integers_of(value: Value, like: Quantized) -> Value | None:
    """Return the integers that give exactly this value with the parameters of `like`, if they are at hand."""
    own = quantized(value)
    if own:
        return own.integers if is_same(own.scale, like.scale) and is_same(own.zero, like.zero) else None
    if not (isinstance(value, Constant) and isinstance(like.scale, Constant) and isinstance(like.zero, Constant)):
        return None
    parameters = (like.scale.array, like.zero.array)
    integers = Elementwise("quantize").evaluate(value.array, *parameters)
    is_exact = np.array_equal(Elementwise("dequantize").evaluate(integers, *parameters), value.array)
    return Constant.of(integers) if is_exact else None


def _moved_with_parameters(make: NodeMaker, node: Node, x: Quantized) -> Value | None:
    """Move a tensor whose scales vary, such as the weights of a `Gemm`. The scales move with it."""
    scale = x.scale and _moved_parameter(make, node, x.scale, x.integers)
    zero = _moved_parameter(make, node, x.zero, x.integers)
    if zero is None or (x.scale and scale is None):
        return None
    return make.decode(Quantized(_with_inputs(node, [x.integers]), scale, zero))


def _moved_parameter(make: NodeMaker, node: Node, parameter: Value, x: Value) -> Value | None:
    """Return what a scale or a zero point of `x` is for the node's result, if that is cheap to tell."""
    op = node.op
    if not isinstance(op, Gather | Movement):
        return None
    if not parameter.shape or isinstance(op, Expand):
        return parameter
    if isinstance(op, Gather):
        return _gathered_parameter(make, op, node, parameter)
    if not isinstance(parameter, Constant):
        return None
    if isinstance(op, Transpose):
        return compacted(op.evaluate(np.array(parameter.array, ndmin=len(x.shape))))
    if not isinstance(x, Constant) or has_open_sizes(op):
        return None
    return compacted(op.evaluate(np.broadcast_to(parameter.array, x.shape)))


def _gathered_parameter(make: NodeMaker, op: Gather, node: Node, parameter: Value) -> Value:
    """An embedding may have a scale for each row, which is looked up with the row."""
    table, indices = node.inputs
    shape = (1,) * (len(table.shape) - len(parameter.shape)) + parameter.shape
    if shape[op.axis] == 1:
        return make.reshape(parameter, (*shape[: op.axis], *[1] * len(indices.shape), *shape[op.axis + 1 :]))
    return make.emit(op, make.reshape(parameter, shape), indices)


def _quantized_early(node: Node, shared: Container[Value], depth: int) -> Value:
    """Move a `quantize` back over up to `depth` nodes, and drop it where it meets its own `dequantize`."""
    x, scale, zero = node.inputs
    source = quantized(x)
    if source and is_usual_scale(scale) and is_same(source.scale, scale) and is_same(source.zero, zero):
        return source.integers
    if not isinstance(x, Node) or x in shared or not depth or scale.shape or zero.shape:
        return node
    sources = x.inputs[: moved_inputs(x)]
    if not sources:
        return node
    if isinstance(x.op, MaxPool):
        moves = is_usual_scale(scale)  # which keeps the order of the values
    else:
        moves = nominal(sources[0].type.size) <= nominal(x.type.size)  # or more elements would be quantised
    if not moves:
        return node
    early = (Node.of(node.op, (part, scale, zero), node.origins) for part in sources)
    return _with_inputs(x, [_quantized_early(part, shared, depth - 1) for part in early])
