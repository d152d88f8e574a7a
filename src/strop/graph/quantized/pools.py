"""Pool and reduce a quantised tensor on its integers. No float tensor is stored, and the order of a sum cannot matter.

mean(dequantize(x))          ->  integer_sum(x, zero) / count * scale
max(dequantize(x))           ->  dequantize(max(x))
average_pool(dequantize(x))  ->  float(integer_conv(x, ones, zero)) * (scale / count)
"""

from math import prod

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import NodeMaker, Quantized, is_usual_scale, number, quantized
from strop.graph.quantized.products import LONGEST_SUM
from strop.ir.dtypes import FLOAT32, INT8
from strop.ir.sizes import greatest, is_open, surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape
from strop.ops import AveragePool, Expand, Reduce
from strop.ops.integer_products import IntegerConv
from strop.ops.integer_sum import IntegerSum
from strop.ops.pool import SumPool


def pool_integers(graph: Graph, spares_statistics: bool = True) -> Graph:
    """`spares_statistics` leaves what may be part of a normalisation or a softmax, for later passes to recognise."""
    consumers = graph.consumers()

    def rule(node: Node, original: Node) -> Value:
        x = quantized(node.inputs[0]) if isinstance(node.op, Reduce | AveragePool) else None
        if x is None or x.scale is None or not x.is_per_tensor or node.dtype != FLOAT32:
            return node
        if isinstance(node.op, AveragePool):
            return _averaged(node, node.op, x) or node
        if spares_statistics and any(function_of(reader) == "sub" for reader in consumers[original.inputs[0]]):
            return node
        assert isinstance(node.op, Reduce)
        return _reduced(NodeMaker(node.origins), node.op, x) or node

    return graph.rewrite(rule)


def _reduced(make: NodeMaker, op: Reduce, x: Quantized) -> Value | None:
    assert x.scale
    if op.reducer in ("sum", "mean"):
        return make.apply("mul", make.emit(IntegerSum(op.axes, op.reducer == "mean"), x.integers, x.zero), x.scale)
    has_elements = all(surely(x.integers.shape[axis] > 0) for axis in op.axes)  # no integer stands for infinity
    if op.reducer in ("max", "min") and has_elements and is_usual_scale(x.scale):
        return make.decode(x._replace(integers=make.emit(op, x.integers)))
    return None


def _averaged(node: Node, op: AveragePool, x: Quantized) -> Value | None:
    assert x.scale
    make = NodeMaker(node.origins)
    integers, zero = x.integers, x.zero
    shape = integers.shape
    if op.kernel == shape[2:] and not any(op.pads) and op.reach(op.kernel) == op.kernel:
        return _reduced(make, Reduce("mean", tuple(range(2, len(shape)))), x)
    if integers.dtype.bits != INT8.bits or is_open(shape[1]) or not shape[1] or has_open_sizes(op.kernel):
        return None
    if prod(op.kernel) > LONGEST_SUM or not all(surely(pad >= 0) for pad in op.pads):
        return None
    if integers.dtype.is_signed:
        integers, zero = make.flip_sign(integers), make.flip_sign(zero)
    ones = make.emit(Expand((shape[1], 1, *op.kernel)), number(1, INT8))
    conv = IntegerConv(op.strides, op.dilations, _pads_with_overhang(op, shape[2:]), groups=shape[1])
    sums = make.cast(make.emit(conv, integers, ones, zero), FLOAT32)
    if sums.shape != node.shape:  # with `ceil_mode`, an open size may have another formula
        return None
    return make.apply("mul", sums, make.apply("div", x.scale, _tap_counts(make, op, shape[2:])))


def _pads_with_overhang(op: AveragePool, spatial: Shape) -> Shape:
    """Return pads that also hold the part of a last window which `ceil_mode` lets hang over."""
    if not op.ceil_mode:
        return op.pads
    rank = len(spatial)
    axes = zip(op.positions(spatial, op.kernel), op.strides, op.reach(op.kernel), spatial, op.pads)
    after = (greatest((count - 1) * stride + reach - size - before, 0) for count, stride, reach, size, before in axes)
    return (*op.pads[:rank], *after)


def _tap_counts(make: NodeMaker, op: AveragePool, spatial: Shape) -> Value:
    """Return what each window's sum is divided by: a scalar, or an image of one channel."""
    rank = len(spatial)
    pads = _pads_with_overhang(op, spatial)
    if op.count_pads:  # the pads are then part of the image, but the overhang is not
        spatial = op.padded_extents(spatial)
        pads = (*[0] * rank, *(whole - own for whole, own in zip(pads[rank:], op.pads[rank:])))
    if all(surely(pad <= 0) for pad in pads):
        return number(prod(op.kernel), FLOAT32)
    image = make.emit(Expand((1, 1, *spatial)), number(1, FLOAT32))
    return make.emit(SumPool(op.strides, op.dilations, pads, op.kernel), image)
