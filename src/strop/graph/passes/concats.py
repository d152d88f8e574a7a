"""Build a concatenation on an earlier one that it begins with, so that both can share their memory.

concat(a, b);  concat(a, b, c)  ->  ab = concat(a, b);  concat(ab, c)
"""

from strop.graph.graph import Graph, Node, Value
from strop.ops import Concat


def nest_concats(graph: Graph) -> Graph:
    latest: dict[tuple[Concat, Value], tuple[tuple[Value, ...], Node]] = {}  # by first part: all parts, and the whole

    def nest(node: Node, _: Node) -> Value:
        if not isinstance(op := node.op, Concat):
            return node
        parts = node.inputs
        if (earlier := latest.get((op, parts[0]))) and parts[: len(earlier[0])] == earlier[0] != parts:
            node = Node.of(op, (earlier[1], *parts[len(earlier[0]) :]), node.origins)
        latest[op, parts[0]] = parts, node
        return node

    return graph.rewrite(nest)
