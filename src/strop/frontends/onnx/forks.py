"""Nodes that go one of two ways, such as `If`, and what to do where the ways give different ranks.

A value has one rank. So the nodes that read such a result are converted once inside each way, as far as it takes for
the ranks to agree again:

    t = If(c, Squeeze(x), x)                y = If(c, Reshape(Relu(Squeeze(x))),
    y = Reshape(Relu(t))            ->                Reshape(Relu(x)))
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias

import onnx

from strop.errors import ShapeError, UnsupportedError
from strop.frontends.onnx.order import reads, subgraphs
from strop.frontends.onnx.unsupported import Obstacles
from strop.graph.builder import GraphBuilder
from strop.graph.composites.control import RanksDiffer
from strop.graph.composites.items import Item, branch
from strop.ir.sizes import Dim

MOST_OPEN_FORKS = 5  # whose ranks differ at one place in a graph. Each doubles the code there

# Converts the nodes that follow some values, and returns the values that those leave.
Sequel: TypeAlias = Callable[[GraphBuilder, list[Item]], list[Item]]
# Builds the outputs of a node that are wanted, and returns what the sequel, if there is one, makes of them.
Way: TypeAlias = Callable[[GraphBuilder, Sequel | None], list[Item]]


class Fork(NamedTuple):
    """What a converter returns for a node that takes `then` where a `flag` is 1, and else `otherwise`."""

    condition: Dim
    then: Way
    otherwise: Way


def followed(g: GraphBuilder, values: list[Item], sequel: Sequel | None) -> list[Item]:
    return sequel(g, values) if sequel else values


def join(g: GraphBuilder, fork: Fork, sequel: Sequel | None, shapes: Collection[int] = ()) -> list[Item]:
    """Build both ways, each with the sequel. `shapes` is as for `branch`."""
    tried: list[Way] = []

    def body(way: Way, inner: GraphBuilder) -> list[Item]:
        tried.append(way)
        return way(inner, sequel)

    try:
        return branch(g, fork.condition, partial(body, fork.then), partial(body, fork.otherwise), shapes)
    except Obstacles as obstacles:
        if fork.otherwise not in tried and g.facts.maybe(fork.condition <= 0):
            _add_obstacles(obstacles, g, fork.otherwise)
        raise


def _add_obstacles(obstacles: Obstacles, g: GraphBuilder, way: Way) -> None:
    try:
        inner, _ = g.nested(lambda inner: way(inner, None))
    except (ShapeError, RanksDiffer):
        return
    except UnsupportedError as error:
        obstacles.add(error)
    else:
        g.discard(inner)


@dataclass
class Reach:
    """How far the different ranks of a node's results are known to spread."""

    values: set[str] = field(default_factory=set)  # whose readers are converted inside the ways
    is_to_the_end: bool = False  # whether that also goes for what follows the node's graph
    rounds: int = 0

    def extend(self, differing: Collection[str], later: Sequence[onnx.NodeProto]) -> None:
        """Take in some values. After the first rounds, guess further and further, so that a long way takes few."""
        self.values.update(differing)
        readers = [(node, reads(node)) for node in later]
        newest = set(differing)
        for _ in range(2**self.rounds // 4):
            outputs = {name for node, names in readers if not newest.isdisjoint(names) for name in node.output}
            # A guess does not take in another fork, since that would double its code too.
            newest = outputs - {name for node, names in readers if _may_fork(node) for name in names} - {""}
            self.values.update(newest)
        self.rounds += 1


def _may_fork(node: onnx.NodeProto) -> bool:
    return node.op_type == "Squeeze" or any(subgraphs(node))


class Division(NamedTuple):
    """The nodes that come later in a graph than a fork, by when they are converted."""

    before: list[onnx.NodeProto]  # those that do not depend on it, but that the next need
    inside: list[onnx.NodeProto]
    after: list[onnx.NodeProto]


def divide(
    later: Sequence[onnx.NodeProto], reach: Reach, unsettled: Collection[str], outputs: Collection[str]
) -> Division:
    """`unsettled` are the results of the fork, and of others that wait for it. `outputs` are the graph's."""
    if not reach.values and not reach.is_to_the_end:
        return Division([], [], list(later))
    needed = set(outputs if reach.is_to_the_end else ())
    is_needed = []
    for node in reversed(later):
        names = reads(node)
        is_needed.append(not reach.values.isdisjoint(names) or not needed.isdisjoint(node.output))
        if is_needed[-1]:
            needed.update(names)

    division = Division([], [], [])
    dependent = set(unsettled) - {""}
    for node in later:
        if not is_needed.pop():
            division.after.append(node)
        elif dependent.isdisjoint([*reads(node), *node.output]):
            division.before.append(node)
        else:
            division.inside.append(node)
            dependent.update(filter(None, node.output))
    return division
