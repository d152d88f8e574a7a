"""Which of a model's nodes are needed, and in what order."""

from collections.abc import Collection

import onnx

from strop.frontend.refusals import invalid


def node_name(node: onnx.NodeProto) -> str:
    # Protobuf returns bytes for a name that is not UTF-8.
    return str(node.name or next(filter(None, node.output), node.op_type))


def needed_nodes(graph: onnx.GraphProto, given: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, producers first and otherwise in the file's order.

    `given` names the values that need no producer.
    """
    nodes = list(graph.node)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in producers or name in given:
                raise invalid(f"value {name!r} is defined twice, the second time by node {node_name(node)!r}")
            producers[name] = position

    def sources(names: Collection[str], reader: str) -> list[int]:
        for name in names:
            if name not in producers and name not in given:
                raise invalid(f"{reader} needs the value {name!r}, which nothing defines")
        return [producers[name] for name in names if name in producers]

    needs: dict[int, list[int]] = {}
    pending = sources([output.name for output in graph.output], "the model's output")
    while pending:
        if (position := pending.pop()) not in needs:
            node = nodes[position]
            needs[position] = sources(list(filter(None, node.input)), f"node {node_name(node)!r}")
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
