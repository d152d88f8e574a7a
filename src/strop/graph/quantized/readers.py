"""Give each elementwise reader a `dequantize` of its own, which fusion then puts into the reader's kernel.

y = dequantize(x);  a + y;  b * y  ->  a + dequantize(x);  b * dequantize(x)
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.quantized.nodes import is_decoding, quantized
from strop.ops import Elementwise, Reshape, Transpose


def dequantize_in_readers(graph: Graph) -> Graph:
    def with_own_copies(node: Node, _: Node) -> Value:
        if not isinstance(node.op, Elementwise):
            return node
        copies = {x: copy for x in node.inputs if x.shape == node.shape and (copy := _own_copy(x))}
        return Node.of(node.op, (copies.get(x, x) for x in node.inputs), node.origins) if copies else node

    return graph.rewrite(with_own_copies)


def _own_copy(x: Value) -> Node | None:
    """Return a new node that decodes `x`. A view that earlier passes have put after the decoding goes before it."""
    if not isinstance(x, Node):
        return None
    if is_decoding(x):
        return Node(x.type, x.op, x.inputs, x.origins)
    source = _own_copy(x.inputs[0]) if isinstance(x.op, Reshape | Transpose) else None
    parts = source and quantized(source)
    if not source or not parts or not parts.is_per_tensor:
        return None
    return Node.of(source.op, (Node.of(x.op, [parts.integers], x.origins), *source.inputs[1:]), source.origins)
