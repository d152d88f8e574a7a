"""Compute once what the model computes several times.

add(mean(x), mean(x))  ->  m = mean(x); add(m, m)
"""

from collections.abc import Hashable
from dataclasses import replace

from strop.graph.graph import Constant, Graph, Node, Value

_SMALL = 16  # elements; constants up to this size are compared by their contents


def merge_repeats(graph: Graph) -> Graph:
    first: dict[Hashable, Node] = {}
    twin: dict[Value, Node] = {}
    origins: dict[Node, list[str]] = {}

    def identify(value: Value) -> Hashable:
        if isinstance(value, Constant) and value.type.size <= _SMALL:
            return value.type, value.array.tobytes()
        return twin.get(value, value)

    for node in graph.nodes:
        twin[node] = first.setdefault((node.op, *map(identify, node.inputs)), node)
        origins.setdefault(twin[node], []).extend(node.origins)
    merged: dict[Node, Node] = {}

    def merge(node: Node, original: Node) -> Value:
        if twin[original] is original:
            merged[original] = Node(node.type, node.op, node.inputs, tuple(dict.fromkeys(origins[original])))
        return merged[twin[original]]

    graph = graph.rewrite(merge)
    # Each layer of a decoder checks the same positions. Fixed shapes keep the kernels that their stored plans name.
    return _without_repeated_checks(graph) if graph.sizes.count else graph


def _without_repeated_checks(graph: Graph) -> Graph:
    """A run reports the first check that fails, so a later one of the same value would never be seen."""
    messages: dict[Value, str] = {}
    for message, value in graph.checks.items():
        messages.setdefault(value, message)
    return replace(graph, checks={message: value for value, message in messages.items()})
