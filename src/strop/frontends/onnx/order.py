"""Which of a graph's nodes are needed, and in what order."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import onnx

from strop.frontends.onnx.refusals import invalid


def node_name(node: onnx.NodeProto) -> str:
    # Protobuf returns bytes for a name that is not UTF-8.
    return str(node.name or next(filter(None, node.output), node.op_type))


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the node's inputs, and the values that its subgraphs take from around it."""
    names = list(filter(None, node.input))
    for graph in subgraphs(node):
        own = {value.name for value in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        inside = [*(name for inner in graph.node for name in reads(inner)), *(value.name for value in graph.output)]
        names += [name for name in inside if name not in own]
    return names


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], wanted: Collection[str], given: Container[str], outer: Container[str] = ()
) -> list[onnx.NodeProto]:
    """Return the nodes that the `wanted` values depend on, producers first and otherwise in the file's order.

    `given` names the values that need no producer, and `outer` those of an enclosing graph.
    """
    nodes = list(nodes)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise invalid(f"value {name!r} is defined twice, the second time by node {node_name(node)!r}")
            producers[name] = position

    def sources(names: Collection[str], reader: str) -> list[int]:
        for name in names:
            if name not in producers and name not in given and name not in outer:
                raise invalid(f"{reader} needs the value {name!r}, which nothing defines")
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}
    pending = sources(wanted, "the model's output")
    while pending:
        position = pending.pop()
        if position not in needs:
            node = nodes[position]
            needs[position] = sources(reads(node), f"node {node_name(node)!r}")
            pending += needs[position]

    ordered: dict[int, onnx.NodeProto] = {}
    entered: set[int] = set()
    pending = sorted(needs, reverse=True)
    while pending:
        position = pending.pop()
        waiting = [source for source in needs[position] if source not in ordered]
        if not waiting:
            ordered[position] = nodes[position]
        elif position in entered:
            raise invalid(f"node {node_name(nodes[position])!r} depends on its own output through a cycle")
        else:
            entered.add(position)
            pending += [position, *waiting]
    return list(ordered.values())


def names_used(nodes: Iterable[onnx.NodeProto], wanted: Iterable[str]) -> set[str]:
    return {*wanted, *(name for node in nodes for name in reads(node))}
