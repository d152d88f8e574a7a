"""Append to a cache of 16-bit floats before widening it, so that the past's rows reach the present as they are.

to_float16(concat(to_float32(past), new))  ->  concat(past, to_float16(new))

Attention then reads the present widened, and so sees the new rows rounded, as it will in every later run.
"""

from functools import reduce

from strop.graph.graph import Graph, Node, Value
from strop.ir.dtypes import FLOAT32, HALF_DTYPES, DType
from strop.ops import Concat, Elementwise
from strop.ops.cache import LatestRows, WriteRows
from strop.ops.movement import Movement

_WIDEN = Elementwise(f"to_{FLOAT32}")


def append_before_widening(graph: Graph) -> Graph:
    return reduce(_appended_as, HALF_DTYPES, graph)


def _appended_as(graph: Graph, dtype: DType) -> Graph:
    narrow = Elementwise(f"to_{dtype}")
    narrowings = {x for x in graph.outputs.values() if isinstance(x, Node) and x.op == narrow}
    if not narrowings:
        return graph
    parts: set[Value] = {node.inputs[0] for node in narrowings}  # that only move on their way to such an output
    for node in reversed(graph.nodes):
        if node in parts and _only_moves(node):
            parts.update(node.inputs)
    halves: set[Value] = {x for x in graph.inputs if x.dtype == dtype}  # and what is made of them here

    def before_widening(value: Value) -> Value | None:
        if isinstance(value, Node) and value.op == _WIDEN and value.inputs[0] in halves:
            return value.inputs[0]
        return None

    def narrowed(value: Value, reader: Node) -> Value:
        if not value.dtype.is_float:
            return value
        return before_widening(value) or Node.of(narrow, [value], reader.origins)

    def move(node: Node, original: Node) -> Value:
        if original in narrowings:
            return before_widening(node.inputs[0]) or node
        if original not in parts or not _only_moves(node) or not before_widening(node.inputs[0]):
            return node
        half = Node.of(node.op, [narrowed(value, node) for value in node.inputs], node.origins)
        halves.add(half)
        return Node.of(_WIDEN, [half], node.origins)

    return graph.rewrite(move).without_dead_nodes()


def _only_moves(node: Node) -> bool:
    return isinstance(node.op, Movement | Concat | WriteRows | LatestRows)
