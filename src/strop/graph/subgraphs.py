"""Branches and loops: the operators that own graphs.

A sub-graph is a `Graph` like any other, and goes through the same passes. Its inputs are the values that it takes from
around it, and it shares the model's symbols. Constants need no input. `graph.composites` builds these nodes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

from strop.graph.flow import CarriedSize, MergedSize
from strop.graph.graph import Graph, Node, Value
from strop.ir.sizes import Dim
from strop.ops.control import Control


class Body:
    """Holds a sub-graph, so that an operator can be hashed and searched for sizes without going through all of it."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def __repr__(self) -> str:
        return f"<{len(self.graph.nodes)} nodes>"


@dataclass(frozen=True)
class WithBodies(Control):
    """The node's inputs are those of its bodies, in order. `Result` nodes stand for what it gives."""

    bodies: tuple[Body, ...]


@dataclass(frozen=True)
class Branch(WithBodies):
    """Run the first body if `condition` is not 0, and else the second. Its results are the outputs of that body."""

    kind: ClassVar[str] = "branch"

    condition: Dim
    sizes: tuple[MergedSize, ...]  # of the results, where the bodies differ


@dataclass(frozen=True)
class Repeat(WithBodies):
    """Run one body up to `limit` times, and stop early after a turn in which `goes_on` is 0.

    The first outputs of the body are carried: in the next turn they take the place of the inputs that `carried`
    numbers. Its other outputs are stacked along a new first axis. The results are the last carried values, and then the
    stacks.
    """

    kind: ClassVar[str] = "repeat"

    limit: Dim
    goes_on: Dim
    turn: int  # the symbol that counts the turns inside the body, from 0
    turns: int  # the symbol that gets their number afterwards
    carried: tuple[int, ...]
    sizes: tuple[CarriedSize, ...]


def operands_by_body(node: Node) -> Iterator[tuple[Graph, tuple[Value, ...]]]:
    """Yield each of a node's sub-graphs, with the values that its inputs stand for."""
    assert isinstance(node.op, WithBodies)
    start = 0
    for body in node.op.bodies:
        end = start + len(body.graph.inputs)
        yield body.graph, node.inputs[start:end]
        start = end


def all_graphs(graph: Graph) -> Iterator[Graph]:
    """Yield a graph, and then every sub-graph at any depth."""
    yield graph
    for node in graph.nodes:
        if isinstance(node.op, WithBodies):
            for body in node.op.bodies:
                yield from all_graphs(body.graph)


def all_nodes(graph: Graph) -> Iterator[Node]:
    """Yield the nodes of a graph and of its sub-graphs, each body just before the node that owns it."""
    for node in graph.nodes:
        if isinstance(node.op, WithBodies):
            for body in node.op.bodies:
                yield from all_nodes(body.graph)
        yield node


def on_every_graph(function: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """Apply a function, such as a pass, to each sub-graph from the innermost out, and then to the graph itself."""

    def with_new_bodies(node: Node, original: Node) -> Value:
        if not isinstance(node.op, WithBodies):
            return node
        bodies = tuple(Body(on_every_graph(function, body.graph)) for body in node.op.bodies)
        return Node(node.type, replace(node.op, bodies=bodies), node.inputs, node.origins)

    has_bodies = any(isinstance(node.op, WithBodies) for node in graph.nodes)
    return function(graph.rewrite(with_new_bodies) if has_bodies else graph)
