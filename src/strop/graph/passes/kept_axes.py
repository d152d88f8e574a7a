"""Undo the reshapes that TensorFlow and JAX put around a reduction, so that patterns see plain arithmetic.

x - expand(reshape(reshape(sum(x), [n]) * c, [n, 1]), [n, m])  ->  x - sum(x) * c

A *statistic* is the result of a reduction, with its reduced axes of size 1, or arithmetic on such results and scalars.
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.ir.tensor import Shape
from strop.ops import Elementwise, Expand, Reduce, Reshape
from strop.ops.base import broadcast_shapes

_MOST_NODES = 16  # after a reduction


def keep_reduced_axes(graph: Graph) -> Graph:
    statistics: set[Value] = set()
    twins: dict[Value, Node] = {}  # for a statistic in another shape, a node that computes it with its axes kept
    depths: dict[Value, int] = {}  # of the twins that are new nodes

    def keep(node: Node, _: Node) -> Value:
        if isinstance(node.op, Reduce):
            statistics.add(node)
        elif isinstance(node.op, Reshape):
            (x,) = node.inputs
            twin = x if isinstance(x, Node) and x in statistics else twins.get(x)
            if twin is not None and twin.shape == node.shape:
                return twin
            if twin is not None:
                twins[node] = twin
        elif isinstance(node.op, Elementwise):
            node = _without_expands(node, statistics)
            tensors = [x for x in node.inputs if x in statistics or x in twins or not _is_scalar(x)]
            if tensors and statistics.issuperset(tensors):
                statistics.add(node)
            elif tensors and all(x in twins and x.shape == node.shape for x in tensors):
                depth = 1 + max(depths.get(x, 0) for x in tensors)
                if len({twins[x].shape for x in tensors}) == 1 and depth <= _MOST_NODES:
                    operands = [twins.get(x) or _without_axes(x) for x in node.inputs]
                    twins[node] = Node.of(node.op, operands, node.origins)
                    depths[node] = depth
                    statistics.add(twins[node])
        return node

    return graph.rewrite(keep)


def _is_scalar(value: Value) -> bool:
    return value.shape == () or (isinstance(value, Constant) and value.type.size == 1)


def _without_axes(scalar: Value) -> Value:
    return Constant.of(scalar.array.reshape(())) if isinstance(scalar, Constant) else scalar


def _without_expands(node: Node, statistics: set[Value]) -> Node:
    """Let an elementwise node broadcast statistics by itself, if another operand has the whole shape."""

    def unexpanded(x: Value) -> Value:
        if not isinstance(x, Node) or not isinstance(x.op, Expand):
            return x
        (source,) = x.inputs
        return source if source in statistics and _has_only_ones_to_fill(source.shape, x.shape) else x

    operands = tuple(map(unexpanded, node.inputs))
    if operands == node.inputs or broadcast_shapes(*(x.shape for x in operands)) != node.shape:
        return node
    return Node.of(node.op, operands, node.origins)


def _has_only_ones_to_fill(shape: Shape, whole: Shape) -> bool:
    """Whether it broadcasts in every run. An open size that is 1 only in some needs its `Expand`."""
    return all(size in (1, whole_size) for size, whole_size in zip(reversed(shape), reversed(whole)))
