"""Make a graph of its own from some operators of an ATen graph."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from strop.api.torch.nodes import NUMBERS, aten, obstacle_of_tensor, value_of
from strop.api.torch.partition import Partition, producer_of
from strop.api.torch.tensors import Order, inverse, order_of


class Extraction:
    """`module` takes the values of `inputs` and then of `weights`, and returns those of `results`.

    Its inputs and results have their axes in the order in which they lie in memory. So a channels-last tensor passes in
    or out without a copy, and has the strides that the code around it was traced with.
    """

    def __init__(self, partition: Partition, group: Sequence[Node], weights: Collection[Node]) -> None:
        self._partition = partition
        self._members = set(group)
        self._all_weights = weights
        self._graph = Graph()
        self._copies: dict[Node, Any] = {}
        self._placeholders: dict[Node, Node] = {}
        self.orders: dict[Node, Order] = {}

        # Strop keeps formulas for the sizes of its inputs, and knows nothing about a number that it is fed.
        self._axes: dict[Any, tuple[Node, int]] = {}
        for tensor in (*self._tensors_read(group), *partition.module.graph.find_nodes(op="placeholder")):
            value = value_of(tensor)
            if isinstance(value, torch.Tensor) and not obstacle_of_tensor(value):
                for axis, size in enumerate(value.shape):
                    if isinstance(size, torch.SymInt):
                        self._axes.setdefault(size.node.expr, (tensor, axis))

        for node in group:
            self._copy_of(node)
        self.results = partition.results_of(group)
        self.orders |= {result: order_of(value_of(result)) for result in self.results}
        self._graph.output(tuple(self._permuted(self._copy_of(x), self.orders[x]) for x in self.results))

        self.inputs = [node for node in self._placeholders if node not in weights]
        self.weights = [node for node in self._placeholders if node in weights]
        for node in reversed([*self.inputs, *self.weights]):
            first = next(iter(self._graph.nodes))
            if first is not self._placeholders[node]:
                first.prepend(self._placeholders[node])
        self.module = GraphModule(partition.module, self._graph)

    def _is_inside(self, node: Node) -> bool:
        return self._partition.is_free(node) or producer_of(node) in self._members

    def _tensors_read(self, nodes: Sequence[Node]) -> Iterator[Node]:
        for node in nodes:
            for argument in node.all_input_nodes:
                if not self._is_inside(argument):
                    yield argument
                elif self._partition.is_free(argument) and not isinstance(value_of(argument), NUMBERS):
                    yield from self._tensors_read([argument])

    def _copy_of(self, node: Node) -> Any:
        if node not in self._copies:
            self._copies[node] = self._new_copy(node)
        return self._copies[node]

    def _new_copy(self, node: Node) -> Any:
        value = value_of(node)
        if isinstance(value, int | float):
            return value
        if isinstance(value, torch.SymInt):
            formula = value.node.expr
            if formula.is_number:
                return int(formula)
            if formula in self._axes:
                tensor, axis = self._axes[formula]
                return self._add(aten.sym_size.int, (self._copy_of(tensor), axis), value)
        if self._is_inside(node):
            return self._graph.node_copy(node, self._copy_of)
        is_activation = isinstance(value, torch.Tensor) and node not in self._all_weights
        order = self.orders[node] = order_of(value) if is_activation else ()
        placeholder = self._placeholders[node] = self._graph.placeholder(f"given_{len(self._placeholders)}")
        placeholder.meta["val"] = value.permute(order) if order else value
        return self._permuted(placeholder, inverse(order))

    def _permuted(self, node: Node, order: Order) -> Node:
        return self._add(aten.permute.default, (node, list(order)), value_of(node).permute(order)) if order else node

    def _add(self, target: object, arguments: tuple[Any, ...], value: object) -> Node:
        node = self._graph.call_function(target, arguments)
        node.meta["val"] = value
        return node
