"""Evaluate the nodes whose inputs are all constant.

matmul(x, transpose(W))  ->  matmul(x, W')
"""

from collections.abc import Callable, Sequence
from functools import cache

from strop.graph.deferred import before_widening, computed, deferred, widened
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.limits import check_bytes
from strop.ir.dtypes import FLOAT32, HALF_DTYPES
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import TensorType
from strop.ops import Concat, Elementwise
from strop.ops.movement import Movement

_MOST_READERS = 4  # of a constant that stays deferred, since each of them computes it again


def fold_constants(graph: Graph, kept: Callable[[Node], bool] = lambda _: False) -> Graph:
    consumers = graph.consumers()
    computed_bytes = 0

    @cache
    def stored(constant: Constant) -> Constant:
        return Constant.of(constant.array)

    def fold(node: Node, original: Node) -> Value:
        nonlocal computed_bytes
        constants = [value for value in node.inputs if isinstance(value, Constant)]
        if len(constants) < len(node.inputs) or not node.op.is_task or has_open_sizes(node.op) or kept(node):
            return node
        if wide := _widened_last(node, constants):
            return wide
        operands = [
            stored(constant) if len(consumers[value]) > _MOST_READERS else constant
            for constant, value in zip(constants, original.inputs)
        ]
        if isinstance(node.op, Movement | Elementwise | Concat):  # one pass over the data
            return deferred(node.type, node.op.evaluate, operands)
        computed_bytes += node.type.nbytes
        check_bytes(computed_bytes, "the constants that the model computes")
        return computed(node.op.evaluate, operands)

    return graph.rewrite(fold)


def _widened_last(node: Node, constants: Sequence[Constant]) -> Constant | None:
    """Move weights of 16 bits as they are, and widen the result. So later passes still find them narrow."""
    if node.op == Elementwise(f"to_{FLOAT32}") and constants[0].dtype in HALF_DTYPES:
        return widened(constants[0], FLOAT32)
    if not isinstance(node.op, Movement | Concat) or node.dtype != FLOAT32:
        return None
    sources = list(map(before_widening, constants))
    dtype = sources[0].dtype
    if dtype not in HALF_DTYPES or any(source.dtype != dtype for source in sources):
        return None
    return widened(deferred(TensorType(node.shape, dtype), node.op.evaluate, sources), FLOAT32)
