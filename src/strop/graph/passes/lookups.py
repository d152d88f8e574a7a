"""Read tables in the place of computing with one-hot vectors.

matmul(to_float32(equal(index, [0, 1, 2])), W)  ->  gather(W with a row of zeros, index, or 3 if it is out of range)
gelu(gather(table, index))                      ->  gather(gelu(table), index)
"""

import numpy as np

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import Pattern, matches, with_one_reader
from strop.ir.dtypes import FLOAT32, INT64
from strop.ir.sizes import nominal
from strop.ops import Elementwise, Gather, MatMul, Reshape

_IS_HOT: Pattern = [("equal", "index", "classes"), ("equal", "classes", "index")]
_ONE_HOT: Pattern = [("to_float32", _IS_HOT), ("where", _IS_HOT, 1, 0)]
_LARGEST_TABLE = 1 << 18  # elements; the table is computed while compiling, and the old one may be needed too


def look_up_one_hots(graph: Graph) -> Graph:
    def look_up(node: Node, _: Node) -> Value:
        if not isinstance(node.op, MatMul) or node.dtype != FLOAT32:
            return node
        one_hot, weights = node.inputs
        if not isinstance(weights, Constant) or len(weights.shape) != 2:
            return node
        for match in matches(_ONE_HOT, one_hot):
            index = match.values["index"]
            first = _first_class(match.values["classes"], weights.shape[0])
            # A weight that is infinite or NaN spoils its whole column, since it is multiplied by the zeros too.
            if first is not None and index.shape == (*one_hot.shape[:-1], 1) and np.isfinite(weights.array).all():
                return _rows(weights, index, first, [*match.origins, *node.origins])
        return node

    return graph.rewrite(look_up)


def _first_class(classes: Value, count: int) -> int | None:
    """If a constant holds `count` consecutive integers along its last axis, return the first."""
    if not isinstance(classes, Constant) or not classes.dtype.is_integer:
        return None
    if count == 0 or classes.shape[-1:] != (count,) or classes.type.size != count:
        return None
    numbers = classes.array.ravel().tolist()
    first: int = numbers[0]
    return first if numbers == list(range(first, first + count)) else None


def _rows(weights: Constant, index: Value, first: int, origins: list[str]) -> Node:
    """Return row `index - first` of the weights, or zeros where there is no such row."""
    count = weights.shape[0]

    def apply(function: str, *operands: Value) -> Node:
        return Node.of(Elementwise(function), operands, origins)

    def number(value: int, like: Value) -> Constant:
        return Constant.of(np.array(value, like.dtype.numpy))

    index = Node.of(Reshape(index.shape[:-1]), [index], origins)
    nearest = apply("clip", index, number(first, index), number(first + count - 1, index))
    is_in_range = apply("equal", nearest, index)
    row = apply("to_int64", nearest)
    row = apply("sub", row, Constant.of(np.array(first, index.dtype.numpy).astype(INT64)))
    row = apply("where", is_in_range, row, number(count, row))
    table = Constant.of(np.pad(weights.array, [(0, 1), (0, 0)]))
    return Node.of(Gather(0), [table, row], origins)


def fold_into_tables(graph: Graph) -> Graph:
    has_one_reader = with_one_reader(graph)
    lookups: set[Value] = set()  # gathers of rows from a small constant, each with one reader

    def fold(node: Node, original: Node) -> Value:
        if isinstance(node.op, Elementwise):
            variables = {x for x in node.inputs if not isinstance(x, Constant)}
            if len(variables) == 1 and variables <= lookups:
                node = _applied_to_table(node, variables.pop()) or node
        if node.op == Gather(0) and original in has_one_reader:
            table = node.inputs[0]
            if isinstance(table, Constant) and table.type.size <= min(_LARGEST_TABLE, nominal(node.type.size)):
                lookups.add(node)
        return node

    return graph.rewrite(fold)


def _applied_to_table(node: Node, lookup: Value) -> Node | None:
    """Return a gather in the place of an elementwise node, if that does the same to every row."""
    assert isinstance(lookup, Node)
    table, indices = lookup.inputs
    row_rank = len(table.shape) - 1
    operands = []
    for x in node.inputs:
        source = table if x is lookup else x
        assert isinstance(source, Constant)
        outer_rank = 0 if x is lookup else max(len(x.shape) - row_rank, 0)
        if any(size != 1 for size in source.shape[:outer_rank]):
            return None
        operands.append(source.array.reshape(source.shape[outer_rank:]))
    if node.shape != lookup.shape:
        return None
    return Node.of(lookup.op, [Constant.of(node.op.evaluate(*operands)), indices], lookup.origins + node.origins)
