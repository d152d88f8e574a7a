"""Keep activations unsigned, whatever the model says, since that is what integer products take.

dequantize(quantize(x, scale, int8(-128)), scale, int8(-128))  ->  the same with uint8(0)

Each `quantize` is followed by a `flip_sign`, which `moving.py` takes along until a reader undoes it.
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import function_of
from strop.graph.quantized.nodes import NodeMaker


def make_unsigned(graph: Graph) -> Graph:
    def unsigned(node: Node, _: Node) -> Value:
        if function_of(node) not in ("quantize", "round_to") or not node.dtype.is_signed:
            return node
        make = NodeMaker(node.origins)
        *operands, zero = node.inputs
        return make.flip_sign(make.emit(node.op, *operands, make.flip_sign(zero)))

    return graph.rewrite(unsigned)
