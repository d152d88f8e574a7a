"""Divide an ATen graph into parts that Strop runs, and the operators between them that PyTorch runs.

Views and the arithmetic on sizes are *free*: they belong to nobody, and whoever needs one repeats it. So a part returns
only tensors that own their memory, and results are views of one another exactly as in eager PyTorch.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule, Node

from strop.api.torch.nodes import NUMBERS, is_view, subgraph_of, value_of

Group = tuple[Node, ...]  # the operators of one part, in order


class Partition:
    def __init__(self, module: GraphModule, obstacles: Mapping[Node, str]) -> None:
        """`obstacles` has the operators that are left to PyTorch."""
        self.module = module
        self._obstacles = obstacles
        self._free: set[Node] = set()
        self._sources: dict[Node, set[Node]] = {}  # what each node reads, seen through the free nodes
        self._readers: dict[Node, list[Node]] = {node: [] for node in module.graph.nodes}
        for node in module.graph.nodes:
            reads = (self._sources[x] if x in self._free else {x} for x in node.all_input_nodes)
            self._sources[node] = set().union(*reads)
            if self._counts_as_free(node):
                self._free.add(node)
            else:
                for source in self._sources[node]:
                    self._readers[source].append(node)
        self.steps = list(self._steps())
        self.groups = [step for step in self.steps if isinstance(step, tuple)]

    def is_free(self, node: Node) -> bool:
        return node in self._free

    def results_of(self, group: Sequence[Node]) -> list[Node]:
        """Return the tensors that some operators compute, and that anything else reads."""
        members = set(group)
        tensors = (tensor for node in group for tensor in _tensors_from(node))
        return [x for x in tensors if x in self._free or not members.issuperset(self._readers[x])]

    def views_in(self, node: Node) -> list[Node]:
        """Return the view operators whose results a node reads."""
        return [x for x in map(producer_of, node.all_input_nodes) if x in self._free and is_view(x)]

    def joined(self, calls: Mapping[Group, tuple[Any, Sequence[Node]]]) -> GraphModule:
        """Return the graph with a call in the place of each group. `calls` has its function and its arguments."""
        graph = Graph()
        copies: dict[Node, Node] = {}

        def copy_of(node: Node) -> Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy_of)
                copies[node].meta = {}
            return copies[node]

        for node in self.module.graph.find_nodes(op="placeholder"):
            copy_of(node)
        for step in self.steps:
            if isinstance(step, tuple):
                function, arguments = calls[step]
                results = graph.call_function(function, tuple(map(copy_of, arguments)))
                for position, result in enumerate(self.results_of(step)):
                    copies[result] = graph.call_function(operator.getitem, (results, position))
            else:
                copy_of(step)
        copy_of(self.module.graph.output_node())
        return GraphModule(self.module, graph)

    def _counts_as_free(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return node.args[0] in self._free
        if node.op != "call_function":
            return subgraph_of(node) is not None
        return node not in self._obstacles and (is_view(node) or isinstance(value_of(node), NUMBERS))

    def _steps(self) -> Iterator[Node | Group]:
        """Yield PyTorch's operators, in their own order, and the groups. A group ends only when it has to."""
        group: dict[Node, None] = {}
        waiting: dict[Node, None] = {}  # PyTorch's operators that come after the group
        for node in self.module.graph.nodes:
            if node.op != "call_function" or node in self._free or node.target is operator.getitem:
                continue
            producers = set(map(producer_of, self._sources[node]))
            if node not in self._obstacles:
                if not producers.isdisjoint(waiting):
                    yield from (tuple(group), *waiting)
                    group, waiting = {}, {}
                group[node] = None
            elif waiting or not producers.isdisjoint(group):
                waiting[node] = None
            else:
                yield node
        if group:
            yield from (tuple(group), *waiting)


def producer_of(node: Node) -> Node:
    """Return the operator that computes a value, which may be one of its several results."""
    return producer_of(node.args[0]) if node.target is operator.getitem else node


def _tensors_from(node: Node) -> list[Node]:
    if isinstance(value_of(node), tuple | list):
        return [tensor for user in node.users for tensor in _tensors_from(user)]
    return [node]
