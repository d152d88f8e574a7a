"""Build a concatenation on an earlier one that it begins with, so that both can share their memory.

concat(a, b);  concat(a, b, c)  ->  ab = concat(a, b);  concat(ab, c)
"""

from strop.graph.graph import Graph, Node, Value
from strop.ops import Concat


def nest_concats(graph: Graph) -> Graph:
    latest: dict[tuple[Concat, Value], tuple[tuple[Value, ...], Node]] = {}  # by first part: all parts, and the whole

    def nest(node: Node, _: Node) -> Value:
        op = node.op
        if not isinstance(op, Concat):
            return node
        parts = node.inputs
        if (op, parts[0]) in latest:
            earlier_parts, earlier = latest[op, parts[0]]
            shared = len(earlier_parts)
            if shared < len(parts) and parts[:shared] == earlier_parts:
                node = Node.of(op, (earlier, *parts[shared:]), node.origins)
        latest[op, parts[0]] = parts, node
        return node

    return graph.rewrite(nest)
