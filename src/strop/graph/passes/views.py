"""Join reshapes and transposes that follow one another, and drop those that change nothing.

reshape(reshape(x, a), b)  ->  reshape(x, b)
"""

from strop.graph.graph import Graph, Node, Value
from strop.ops import Reshape, Transpose

_MOST_ORIGINS = 8  # names that a merged view takes from the earlier one; a chain of views may be very long


def merge_views(graph: Graph) -> Graph:
    def merge(node: Node, _: Node) -> Value:
        op = node.op
        if not isinstance(op, Reshape | Transpose):
            return node
        (x,) = node.inputs
        if isinstance(x, Node) and type(x.op) is type(op):
            if isinstance(x.op, Transpose) and isinstance(op, Transpose):
                op = Transpose(tuple(x.op.order[axis] for axis in op.order))
            node = Node.of(op, x.inputs, x.origins[-_MOST_ORIGINS:] + node.origins)
            x = x.inputs[0]
        return x if op in (Reshape(x.shape), Transpose(tuple(range(len(x.shape))))) else node

    return graph.rewrite(merge)
