"""Group each node with the elementwise nodes after it that can work on its values in registers.

conv -> add(bias) -> add(skip) -> relu      one group
conv -> sigmoid -> mul(conv's value)        one group: no value but the last is read outside it
"""

from collections.abc import Mapping
from typing import TypeAlias

from strop.graph.graph import Graph, Node, Value
from strop.ops import Concat, Elementwise
from strop.ops.movement import Movement
from strop.ops.procedure import Procedure

Group: TypeAlias = tuple[Node, ...]  # the main node first; only the last one's value is stored

_LONGEST_GROUP = 24  # the steps are repeated for every register of a tile, so code grows with them


def fuse(graph: Graph, is_enabled: bool = True) -> list[Group]:
    """Every node's group, in an order in which the groups can run."""
    consumers, outputs = graph.consumers(), set(graph.results)
    position = {node: index for index, node in enumerate(graph.nodes)}
    taken: set[Node] = set()
    groups = []
    for node in graph.nodes:
        if node not in taken:
            is_alone = not is_enabled or isinstance(node.op, Movement | Concat | Procedure)
            group = (node,) if is_alone else _grow(node, consumers, outputs, position, taken)
            taken.update(group)
            groups.append(group)
    return sorted(groups, key=lambda group: position[group[-1]])


def _grow(
    main: Node,
    consumers: Mapping[Value, list[Node]],
    outputs: set[Value],
    position: Mapping[Node, int],
    taken: set[Node],
) -> Group:
    members, length = [main], 1
    waiting: set[Node] = set()  # nodes outside the group that read one of its members
    while members[-1] not in outputs and len(members) < _LONGEST_GROUP:
        waiting.update(consumers[members[-1]])
        node = min(waiting, key=position.__getitem__)
        if node in taken or not isinstance(node.op, Elementwise) or node.shape != main.shape:
            break
        waiting.remove(node)
        members.append(node)
        if not waiting:
            length = len(members)
    return tuple(members[:length])
