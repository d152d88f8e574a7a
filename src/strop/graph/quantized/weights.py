"""Keep the quantised weights of a product of floats as bytes. Its kernel widens them in registers.

matmul(x, dequantize(w))  ->  widening_matmul(x, w - zero) * scale

If `w - zero` does not fit in int8, it is `(widening_matmul(x, w) - sum(x) * zero) * scale`, with both made signed.
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.quantized.nodes import NodeMaker, Quantized, centred_constant, quantized
from strop.ir.dtypes import FLOAT32, INT8
from strop.ops import MatMul, Reduce
from strop.ops.matmul import WideningMatMul


def keep_weights_narrow(graph: Graph) -> Graph:
    def rule(node: Node, _: Node) -> Value:
        if not isinstance(node.op, MatMul) or node.dtype != FLOAT32 or isinstance(node.inputs[0], Constant):
            return node
        weights = quantized(node.inputs[1])
        if weights is None or not _are_bytes_by_column(weights):
            return node
        assert weights.scale
        make = NodeMaker(node.origins)
        return make.apply("mul", _sums(make, node.inputs[0], weights), weights.scale)

    return graph.rewrite(rule)


def _are_bytes_by_column(weights: Quantized) -> bool:
    if not all(isinstance(part, Constant) for part in weights) or weights.integers.dtype.bits != INT8.bits:
        return False
    return all(part and part.shape[-2:-1] in ((), (1,)) for part in (weights.scale, weights.zero))


def _sums(make: NodeMaker, x: Value, weights: Quantized) -> Value:
    centred = centred_constant(weights, [INT8])
    if centred:
        return make.emit(WideningMatMul(), x, centred)
    integers, _, zero = weights
    if not integers.dtype.is_signed:
        integers, zero = map(make.flip_sign, (integers, zero))
    totals = make.emit(Reduce("sum", (len(x.shape) - 1,)), x)
    factor = make.apply("neg", make.cast(zero, FLOAT32))
    return make.apply("multiply_add", totals, factor, make.emit(WideningMatMul(), x, integers))
