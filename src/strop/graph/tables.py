"""Find the inputs that pick rows of tables, as a text's tokens pick their embeddings."""

from strop.graph.graph import Constant, Graph, Input, Node, Value
from strop.graph.patterns import function_of
from strop.ir.sizes import is_open
from strop.ops.indexing import Gather
from strop.ops.movement import Movement
from strop.ops.packed import PackedGather


def table_rows(graph: Graph) -> dict[str, int]:
    """Return, for each input whose elements are looked up as they are, the rows of the shortest such table."""
    rows: dict[str, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, PackedGather):
            indices, count = node.inputs[0], node.op.encoding.columns
        elif isinstance(node.op, Gather) and isinstance(node.inputs[0], Constant):
            indices, count = node.inputs[1], node.inputs[0].shape[node.op.axis]
        else:
            continue
        source = _before_moves(indices)
        if isinstance(source, Input) and source.dtype.is_integer and not is_open(count) and count:
            rows[source.name] = min(count, rows.get(source.name, count), int(source.dtype.max))
    return rows


def _before_moves(value: Value) -> Value:
    while isinstance(value, Node) and (isinstance(value.op, Movement) or (function_of(value) or "").startswith("to_")):
        value = value.inputs[0]
    return value
