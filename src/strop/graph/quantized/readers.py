"""Give each elementwise reader a `dequantize` of its own, which fusion then puts into the reader's kernel.

y = dequantize(x);  a + y;  b * y  ->  a + dequantize(x);  b * dequantize(x)
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.quantized.nodes import is_decoding
from strop.ops import Elementwise


def dequantize_in_readers(graph: Graph) -> Graph:
    def with_own_copies(node: Node, _: Node) -> Value:
        if not isinstance(node.op, Elementwise):
            return node
        decoded = (x for x in node.inputs if isinstance(x, Node) and is_decoding(x) and x.shape == node.shape)
        copies: dict[Value, Value] = {x: Node(x.type, x.op, x.inputs, x.origins) for x in decoded}
        return Node.of(node.op, (copies.get(x, x) for x in node.inputs), node.origins) if copies else node

    return graph.rewrite(with_own_copies)
