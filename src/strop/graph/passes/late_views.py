"""Move a reshape or transpose behind the elementwise node that reads it, which can then fuse with the kernel before.

add(reshape(matmul(a, b)), c)  ->  reshape(add(matmul(a, b), reshape(c)))
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.patterns import with_one_reader
from strop.ir.substitution import has_open_sizes
from strop.ops import Concat, Elementwise, Op, Reduce, Reshape, Transpose
from strop.ops.matmul import AnyMatMul
from strop.ops.movement import Movement
from strop.ops.packed import PackedMatMul


def delay_views(graph: Graph) -> Graph:
    has_one_reader = with_one_reader(graph)
    read_once: set[Value] = set()
    row_major: set[Value] = set()  # products, reductions and their epilogues; elsewhere an operand's reshape might copy

    def swap(node: Node, view: Value) -> Node | None:
        """Return an elementwise node with one of its inputs moved behind it, if that is a view and it pays."""
        if not isinstance(view, Node) or not isinstance(view.op, Reshape | Transpose) or view.shape != node.shape:
            return None
        (y,) = view.inputs
        can_fuse = isinstance(y, Node) and not isinstance(y.op, Movement | Concat) and {view, y} <= read_once
        if not can_fuse or (isinstance(view.op, Reshape) and y not in row_major and not _keeps_long_axes(view)):
            return None
        operands = [y if x is view else _operand_before_view(view, x) for x in node.inputs]
        if None in operands:
            return None
        earlier = Node.of(node.op, filter(None, operands), node.origins)
        read_once.add(earlier)
        if y in row_major:
            row_major.add(earlier)
        return Node.of(view.op, [earlier], view.origins)

    def delay(node: Node, original: Node) -> Value:
        if isinstance(node.op, Elementwise):
            for value in node.inputs:
                if swapped := swap(node, value):
                    node = swapped
                    break
        is_epilogue = isinstance(node.op, Elementwise) and not row_major.isdisjoint(node.inputs)
        if is_epilogue or isinstance(node.op, AnyMatMul | PackedMatMul | Reduce):
            row_major.add(node)
        if original in has_one_reader:
            read_once.add(node)
        return node

    return graph.rewrite(delay)


def _keeps_long_axes(view: Node) -> bool:
    """Whether a reshape only adds or drops axes of size 1, as around a 1-D convolution. That suits any layout."""
    return [size for size in view.shape if size != 1] == [size for size in view.inputs[0].shape if size != 1]


def _operand_before_view(view: Node, x: Value) -> Value | None:
    """Turn an operand that broadcasts against a view into one that broadcasts against the view's input."""
    shape = view.inputs[0].shape
    aligned = (1,) * (len(view.shape) - len(x.shape)) + x.shape

    def apply(op: Op, value: Value) -> Value:
        if isinstance(value, Constant) and not has_open_sizes(op):
            return Constant.of(op.evaluate(value.array))
        return Node.of(op, [value], view.origins)

    if x.type.size == 1:
        return apply(Reshape(()), x)
    if isinstance(view.op, Transpose):
        return apply(view.op.inverse, x if x.shape == aligned else apply(Reshape(aligned), x))
    if aligned == view.shape:
        return apply(Reshape(shape), x)
    if (x.type.size,) == x.shape[-1:] == shape[-1:]:
        return apply(Reshape(shape[-1:]), x)
    if not _keeps_long_axes(view):
        return None
    along_long_axes = (own for own, size in zip(aligned, view.shape) if size != 1)
    return apply(Reshape(tuple(1 if size == 1 else next(along_long_axes) for size in shape)), x)
