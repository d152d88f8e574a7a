"""Evaluate the nodes whose inputs are all constant.

matmul(x, transpose(W))  ->  matmul(x, W')
"""

from collections.abc import Callable
from functools import cache

from strop.graph.deferred import computed, deferred
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.limits import check_bytes
from strop.ir.substitution import has_open_sizes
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
