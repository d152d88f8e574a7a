"""Let a window-sized cache keep all its tokens in a run in place.

    latest_rows(tokens), which has a window's rows  ->  latest_rows(tokens), which has them all if `room` is set

The window's mask hides the old tokens anyway. So a state moves no row, can be cut back to any length, and loses
nothing in a run that fails.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from strop.graph.caches import Cache
from strop.graph.graph import Graph, Node, Value
from strop.ir.dtypes import BOOL
from strop.ir.sizes import Dim, greatest, least
from strop.ops.cache import LatestRows
from strop.ops.sizes import FromSizes

_LACKS_TOKENS = (
    "a window-sized cache holds fewer tokens than came before, but in a state it must hold all. "
    "Start from an empty state, or from the tensors of another"
)


def with_whole_windows(graph: Graph, caches: Sequence[Cache], room: Dim) -> Graph:
    presents = {graph.outputs[cache.present] for cache in caches if cache.window}
    if not presents:
        return graph
    is_in_place = least(room, 1)
    missing: list[Dim] = []

    def keep_all(node: Node, original: Node) -> Value:
        op = node.op
        if original not in presents or not isinstance(op, LatestRows):
            return node
        missing.append(op.missing)
        rows = greatest(op.rows, node.inputs[0].shape[2] * is_in_place)
        return Node.of(replace(op, rows=rows), node.inputs, node.origins)

    graph = graph.rewrite(keep_all)
    lacks_tokens = least(reduce(greatest, missing), is_in_place)
    check = Node.of(FromSizes.of((), BOOL, [lacks_tokens]), (), ["window:check"])
    return replace(graph, nodes=(*graph.nodes, check), checks={_LACKS_TOKENS: check, **graph.checks})
