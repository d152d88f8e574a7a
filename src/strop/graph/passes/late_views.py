"""Move a reshape or transpose behind the elementwise node that reads it, which can then fuse with the kernel before.

add(reshape(matmul(a, b)), c)  ->  reshape(add(matmul(a, b), reshape(c)))
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.ops import Concat, Elementwise, MatMul, Op, Reduce, Reshape, Transpose
from strop.ops.movement import Movement


def delay_views(graph: Graph) -> Graph:
    consumers, results = graph.consumers(), set(graph.results)
    sole: set[Value] = set()  # values with one reader
    row_major: set[Value] = set()  # products, reductions and their steps; elsewhere an operand's reshape might copy

    def delay(node: Node, original: Node) -> Value:
        result = node
        for view in node.inputs if isinstance(node.op, Elementwise) else ():
            if isinstance(view, Node) and isinstance(view.op, Reshape | Transpose) and view.shape == node.shape:
                (y,) = view.inputs
                can_fuse = isinstance(y, Node) and not isinstance(y.op, Movement | Concat) and {view, y} <= sole
                if can_fuse and (y in row_major or isinstance(view.op, Transpose)):
                    operands = [y if x is view else _before(view, x) for x in node.inputs]
                    if None not in operands:
                        sole.add(step := Node.of(node.op, filter(None, operands), node.origins))
                        row_major.update([step] * (y in row_major))
                        result = Node.of(view.op, [step], view.origins)
                        break
        is_step = isinstance(result.op, Elementwise) and not row_major.isdisjoint(result.inputs)
        row_major.update([result] * (is_step or isinstance(result.op, MatMul | Reduce)))
        sole.update([result] * (len(consumers[original]) == 1 and original not in results))
        return result

    return graph.rewrite(delay)


def _before(view: Node, x: Value) -> Value | None:
    """An operand that broadcasts against a view, as one that broadcasts against the view's input."""
    shape, aligned = view.inputs[0].shape, (1,) * (len(view.shape) - len(x.shape)) + x.shape

    def apply(op: Op, value: Value) -> Value:
        return (
            Constant.of(op.evaluate(value.array)) if isinstance(value, Constant) else Node.of(op, [value], view.origins)
        )

    if x.type.size == 1:
        return apply(Reshape(()), x)
    if isinstance(view.op, Transpose):
        return apply(view.op.inverse, x if x.shape == aligned else apply(Reshape(aligned), x))
    if aligned == view.shape:
        return apply(Reshape(shape), x)
    return apply(Reshape(shape[-1:]), x) if (x.type.size,) == x.shape[-1:] == shape[-1:] else None
