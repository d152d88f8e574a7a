"""What the branches and loops of a model require of its inputs' sizes, for making up requests that can run."""

from strop.graph.graph import Graph
from strop.graph.open_sizes import OpenSizes, Requirement
from strop.graph.subgraphs import Branch, WithBodies
from strop.ir.formulas import symbols_in


def sizes_for_all_paths(graph: Graph) -> OpenSizes:
    """Return the model's sizes with the requirements of both sides of every branch. They may contradict each other."""
    return _requiring_inner(graph, (0, 1))


def sizes_for_each_path(graph: Graph) -> list[OpenSizes]:
    """Return them with the requirements of every first side, and with those of every second side."""
    return list(dict.fromkeys(_requiring_inner(graph, (side,)) for side in (0, 1)))


def _requiring_inner(graph: Graph, sides: tuple[int, ...]) -> OpenSizes:
    return graph.sizes.requiring(_inner_requirements(graph, sides))


def _inner_requirements(graph: Graph, sides: tuple[int, ...]) -> list[Requirement]:
    requirements: list[Requirement] = []
    for node in graph.nodes:
        op = node.op
        if not isinstance(op, WithBodies):
            continue
        bodies = list(op.bodies)
        if isinstance(op, Branch):
            is_picked_by_sizes = max(symbols_in(op.condition)) < len(graph.sizes.axes)  # so any sizes find their way
            bodies = [] if is_picked_by_sizes else [bodies[side] for side in sides]
        for body in bodies:
            requirements += [*body.graph.sizes.requirements, *_inner_requirements(body.graph, sides)]
    return requirements
