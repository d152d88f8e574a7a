"""Let kernels decode the quantised tensors that they read, so that no float copy is stored.

y = dequantize(x);  a + y;  b * y  ->  a + dequantize(x);  b * dequantize(x)
softmax(dequantize(x))             ->  dequantizing_softmax(x)

Fusion puts each reader's own `dequantize` into its kernel. This runs after the passes that look for patterns of floats.
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.quantized.nodes import is_decoding, is_quantised, quantized
from strop.graph.quantized.pools import pool_integers
from strop.ir.dtypes import FLOAT32
from strop.ops import Elementwise, Normalize, Op, Reshape, Softmax, Transpose
from strop.ops.dequantizing import DequantizingNormalize, DequantizingSoftmax


def dequantize_in_readers(graph: Graph) -> Graph:
    if not is_quantised(graph):
        return graph
    return pool_integers(graph, spares_statistics=False).rewrite(_with_own_decoding)


def _with_own_decoding(node: Node, _: Node) -> Value:
    if isinstance(node.op, Elementwise):
        copies = {x: copy for x in node.inputs if x.shape == node.shape and (copy := _own_copy(x))}
        return Node.of(node.op, (copies.get(x, x) for x in node.inputs), node.origins) if copies else node
    op = _dequantizing(node.op)
    source = _own_copy(node.inputs[0]) if op and node.dtype == FLOAT32 else None
    parts = source and quantized(source)
    if not op or not source or not parts or not parts.is_per_tensor:
        return node
    return Node.of(op, source.inputs, (*node.origins, *source.origins))


def _dequantizing(op: Op) -> Op | None:
    """Return the operator that does the same on a quantised tensor, if there is one."""
    if isinstance(op, Normalize):
        return DequantizingNormalize(op.axes, op.epsilon, op.centred)
    return DequantizingSoftmax(op.axes) if isinstance(op, Softmax) else None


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
