"""Drop the nodes that no output depends on."""

from dataclasses import replace

from strop.graph.graph import Graph


def remove_dead_nodes(graph: Graph) -> Graph:
    live = set(graph.results)
    for node in reversed(graph.nodes):
        if node in live:
            live.update(node.inputs)
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))
