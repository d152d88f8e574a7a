"""Keep the quantised weights of a product of floats as bytes. Its kernel widens them in registers.

matmul(x, dequantize(w))  ->  widening_matmul(x, w - zero) * scale

If `w - zero` does not fit in int8, it is the float32 operand of a plain product, which can pack it in 16 bits.
Subtracting `sum(x) * zero` afterwards would keep bytes, but those two sums nearly cancel, and so lose digits.
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.quantized.nodes import NodeMaker, Quantized, centred_constant, quantized
from strop.ir.dtypes import FLOAT32, INT8
from strop.ops import MatMul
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
    return make.emit(MatMul(), x, make.cast(make.decode(weights._replace(scale=None)), FLOAT32))
