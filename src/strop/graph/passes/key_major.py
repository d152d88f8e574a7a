"""Turn attention that has a row for each key, as Einsum leaves it, into the usual form.

transpose(softmax(k @ q, axis=-2)) @ v  ->  softmax(transpose(q) @ transpose(k), axis=-1) @ v
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.layout.strides import layout_before_views
from strop.graph.task import Operand
from strop.ops import Elementwise, MatMul, Reshape, Softmax, Transpose

_MOST_NODES = 8  # between the first product and the softmax


def put_queries_first(graph: Graph) -> Graph:
    def turn(node: Node, _: Node) -> Value:
        if not isinstance(node.op, MatMul):
            return node
        source = node.inputs[0]
        views: list[Node] = []
        while isinstance(source, Node) and isinstance(source.op, Reshape | Transpose):
            views.insert(0, source)
            source = source.inputs[0]
        rank = len(source.shape)
        if not isinstance(source, Node) or source.op != Softmax((rank - 2,)) or not source.type.size:
            return node
        key_major = Operand.dense(source.type, Transpose.of_matrices(rank).order)
        if layout_before_views(views, Operand.dense(node.inputs[0].type)) != key_major:
            return node
        scores = _transposed_product(source.inputs[0], _MOST_NODES)
        if scores is None:
            return node
        weights = Node.of(Softmax((rank - 1,)), [scores], source.origins)
        left = Node.of(Reshape(node.inputs[0].shape), [weights], [name for view in views for name in view.origins])
        return Node.of(node.op, (left, node.inputs[1]), node.origins)

    return graph.rewrite(turn)


def _transposed_product(value: Value, depth: int) -> Value | None:
    """Return the transpose of a value that comes from a product, computed from the transposed product."""
    if not isinstance(value, Node) or not depth or len(value.shape) < 2:
        return None
    if isinstance(value.op, MatMul):
        return Node.of(value.op, [_transposed(x, value.origins) for x in reversed(value.inputs)], value.origins)
    for number, x in enumerate(value.inputs if isinstance(value.op, Elementwise | Reshape) else ()):
        if x.shape[-2:] == value.shape[-2:] and (inner := _transposed_product(x, depth - 1)):
            if isinstance(value.op, Reshape):
                return Node.of(Reshape((*value.shape[:-2], *inner.shape[-2:])), [inner], value.origins)
            inputs = [inner if at == number else _transposed(y, value.origins) for at, y in enumerate(value.inputs)]
            return Node.of(value.op, inputs, value.origins)
    return None


def _transposed(x: Value, origins: tuple[str, ...]) -> Value:
    if x.type.size == 1:
        return x
    if len(x.shape) == 1:
        return Node.of(Reshape((*x.shape, 1)), [x], origins)
    return Node.of(Transpose.of_matrices(len(x.shape)), [x], origins)
