"""Run quantised models in float32, on a back end that has no integer products.

dequantize(x, scale, zero)     ->  (float(x) - float(zero)) * scale
centre(x, a) @ centre(w, b)    ->  int32((float(x) - float(a)) @ (float(w) - float(b)))

A product of integers stays exact: a long sum is cut into parts that float32 holds, and those are added in int32.
"""

from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from strop.errors import warn_while_compiling
from strop.graph.composites.quantization import IN_FLOAT32_WARNING
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.packed_weights import PackedMatrix, unpacked
from strop.graph.passes.constants import fold_constants
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import NodeMaker, is_decoding, is_quantised, number, quantized
from strop.graph.subgraphs import all_nodes
from strop.ir.dtypes import FLOAT32, INT32, UINT8
from strop.ir.loops import Array, ceil_div
from strop.ir.substitution import has_open_sizes
from strop.ops import Conv, ConvTranspose, Gather, MatMul, Transpose
from strop.ops.integer_products import IntegerProduct
from strop.ops.movement import Movement, slice_along
from strop.ops.packed import PackedGather, PackedMatMul

_EXACT = 2**24  # float32 holds every whole number up to this
_BYTE_RANGE = 255  # the greatest distance of a byte from its zero point


def use_floats(graph: Graph) -> Graph:
    if not is_quantised(graph) and not any(isinstance(node.op, PackedMatMul | PackedGather) for node in graph.nodes):
        return graph
    warn_while_compiling(IN_FLOAT32_WARNING)
    return fold_constants(graph, kept=is_decoding).rewrite(_in_floats)


def warn_of_float_products(graph: Graph) -> Graph:
    """Tell the user of a model with quantised weights, none of whose products keeps them as integers."""
    products = (node for node in graph.nodes if isinstance(node.op, Conv | ConvTranspose | MatMul))
    operands = filter(None, (quantized(x) for node in products for x in node.inputs))
    has_quantised_weights = any(isinstance(x.integers, Constant) for x in operands)
    keeps_integers = any(isinstance(node.op, IntegerProduct | PackedMatMul) for node in all_nodes(graph))
    if has_quantised_weights and not keeps_integers:
        warn_while_compiling(IN_FLOAT32_WARNING)
    return graph


def _in_floats(node: Node, _: Node) -> Value:
    """Scales become operands of plain arithmetic, and so literals. WebGPU lets a kernel have only a few inputs."""
    make = NodeMaker(node.origins)
    match function_of(node), node.inputs:
        case "dequantize", (x, scale, zero):
            return make.apply("mul", _less_zero(make, x, zero), scale)
        case "quantize", (x, scale, zero):
            return _rounded(make, make.apply("div", x, scale), zero)
        case "round_to", (x, zero):
            return _rounded(make, x, zero)
    if isinstance(node.op, Conv | MatMul) and node.dtype == INT32:
        return _exact_product(make, node) or node
    if isinstance(node.op, PackedMatMul):
        weights = unpacked(PackedMatrix.of(node.op.encoding, node.inputs))
        return make.emit(MatMul(), node.inputs[0], make.emit(Transpose((1, 0)), weights))
    if isinstance(node.op, PackedGather):
        return _rows_or_zeros(make, unpacked(PackedMatrix.of(node.op.encoding, node.inputs)), node.inputs[0])
    return node


def _rows_or_zeros(make: NodeMaker, table: Value, indices: Value) -> Value:
    rows = table.shape[0]
    above = make.apply("less_or_equal", number(-rows, indices.dtype), indices)
    is_inside = make.apply("and", above, make.apply("less", indices, number(rows, indices.dtype)))
    picked = make.emit(Gather(0), table, indices)
    return make.apply("where", make.reshape(is_inside, (*indices.shape, 1)), picked, number(0, FLOAT32))


def _less_zero(make: NodeMaker, x: Value, zero: Value) -> Value:
    if isinstance(zero, Constant) and not zero.shape and not zero.array:
        return make.cast(x, FLOAT32)
    return make.apply("sub", make.cast(x, FLOAT32), make.cast(zero, FLOAT32))


def _rounded(make: NodeMaker, x: Value, zero: Value) -> Value:
    return make.cast(make.apply("add", make.apply("round", x), make.cast(zero, x.dtype)), zero.dtype)


class _Centred(NamedTuple):
    """Bytes less their zero point."""

    floats: Value
    magnitudes: Array  # a bound for each element


def _centred(make: NodeMaker, value: Value) -> _Centred | None:
    if isinstance(value, Node) and isinstance(value.op, Movement):
        source = _centred(make, value.inputs[0])
        return source and _Centred(make.emit(value.op, source.floats), value.op.evaluate(source.magnitudes))
    parts = quantized(value)
    if parts is None or parts.integers.dtype.bits != UINT8.bits or has_open_sizes(value.shape):
        return None
    integers, _, zero = parts
    magnitudes = np.broadcast_to(np.int16(_BYTE_RANGE), value.shape)
    if isinstance(integers, Constant) and isinstance(zero, Constant):
        magnitudes = np.abs(np.subtract(integers.array, zero.array, dtype=np.int16))
    return _Centred(_less_zero(make, integers, zero), magnitudes)


def _exact_product(make: NodeMaker, node: Node) -> Value | None:
    """Return None for a product of other integers, and for a filter so large that one channel's sum might round."""
    op = node.op
    assert isinstance(op, Conv | MatMul)
    x, weights = (_centred(make, operand) for operand in node.inputs)
    if x is None or weights is None or not weights.magnitudes.size:
        return None
    if isinstance(op, Conv):
        axis = 1
        terms = weights.magnitudes.reshape(*weights.floats.shape[:2], -1).sum(2)
    else:
        axis = len(weights.floats.shape) - 2
        terms = weights.magnitudes
    total = terms.shape[axis]
    depth = total
    while np.add.reduceat(terms, range(0, total, depth), axis, np.int64).max() > _EXACT // _BYTE_RANGE:
        if depth == 1:
            return None
        depth = ceil_div(depth, 2)

    def part(span: range) -> Value:
        if isinstance(op, Conv):
            left = _channels_of_groups(make, x.floats, op.groups, span)
        else:
            left = _sliced(make, x.floats, len(x.floats.shape) - 1, span)
        right = _sliced(make, weights.floats, axis, span)
        return make.cast(make.emit(replace(op, whole_numbers=True), left, right), INT32)

    spans = [range(total)[start : start + depth] for start in range(0, total, depth)]
    return reduce(partial(make.apply, "add"), map(part, spans))


def _sliced(make: NodeMaker, x: Value, axis: int, span: range) -> Value:
    if len(span) == x.shape[axis]:
        return x
    return make.emit(slice_along(x.shape, axis, span.start, len(span)), x)


def _channels_of_groups(make: NodeMaker, x: Value, groups: int, span: range) -> Value:
    """Keep the same channels of each group."""
    batch, channels, *pixels = x.shape
    if len(span) * groups == channels:
        return x
    if groups == 1:
        return _sliced(make, x, 1, span)
    kept = _sliced(make, make.reshape(x, (batch, groups, channels // groups, *pixels)), 2, span)
    return make.reshape(kept, (batch, groups * len(span), *pixels))
