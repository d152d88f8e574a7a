"""Refuse a run that goes beyond a decoder's table of positions, where the model itself would go on.

A model that takes `table[past : past + new]` gets fewer rows at the table's end, and no error. If one row is left, all
the new tokens get that position. If none is, they get no logits.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from msgspec import structs

from strop.graph.graph import Graph, Node
from strop.graph.open_sizes import Requirement
from strop.graph.subgraphs import on_every_graph
from strop.ir.sizes import Condition, Dim, greatest, is_open, least
from strop.ops import Slice


def within_tables(model: Graph, new_rows: Collection[Dim]) -> Graph:
    """`new_rows` are the dims that count a run's new positions."""

    def require(graph: Graph) -> Graph:
        added = [requirement for node in graph.nodes for requirement in _requirements(node, new_rows)]
        if not added:
            return graph
        # They come first, since the others may fail too, and would not name the cause.
        sizes = graph.sizes
        bare = structs.replace(sizes, requirements=(), later=())
        return replace(graph, sizes=bare.requiring([*added, *sizes.all_requirements]))

    return on_every_graph(require, model)


def _requirements(node: Node, new_rows: Collection[Dim]) -> Iterator[Requirement]:
    if not isinstance(node.op, Slice):
        return
    for rows, start, size in zip(node.inputs[0].shape, node.op.starts, node.op.sizes):
        if is_open(rows) or not is_open(start):
            continue
        for count in new_rows:
            fits: object = start + count <= rows
            if size == greatest(least(start + count, rows) - start, 0) and isinstance(fits, Condition):
                yield Requirement(fits, f"the table of positions at node {node.origins[0]!r}")
