"""Move a broadcast that only a run decides to the inputs of the kernel before it, so that it does not stop fusion.

add(expand(matmul(q, k)), mask)  ->  add(matmul(expand(q), expand(k)), mask)

Two open sizes that meet in an addition are nearly always equal, and then the view changes nothing. If one is 1 after
all, the product is computed several times over, which is slower but still right.
"""

from strop.graph.graph import Graph, Node, Value
from strop.graph.patterns import with_one_reader
from strop.ir.sizes import Dim
from strop.ops import Elementwise, Expand, Normalize, Softmax
from strop.ops.conv import AnyConv, is_pointwise_conv
from strop.ops.matmul import AnyMatMul
from strop.ops.window import Windowed

_MOST_NODES = 16  # that one broadcast moves past

NewSizes = dict[int, Dim]  # by axis, counted from the end as -1, -2...


def broadcast_early(graph: Graph) -> Graph:
    has_one_reader = with_one_reader(graph)
    read_once: set[Value] = set()

    def expanded(x: Value, sizes: NewSizes, origins: tuple[str, ...], nodes_left: int) -> Value:
        """Return `x` with the new sizes on those of its axes that are not always 1."""
        own = {axis: size for axis, size in sizes.items() if -axis <= len(x.shape) and x.shape[axis] not in (1, size)}
        if not own:
            return x
        if isinstance(x, Node) and x in read_once and nodes_left and (by_input := _sizes_by_input(x, own)):
            is_light = isinstance(x.op, Elementwise | Softmax)  # anything else begins the kernel
            further = nodes_left - 1 if is_light else 0
            inputs = [expanded(value, new, origins, further) for value, new in zip(x.inputs, by_input)]
            moved = Node.of(x.op, inputs, x.origins)
            read_once.add(moved)
            return moved
        shape = tuple(own.get(axis, size) for axis, size in enumerate(x.shape, -len(x.shape)))
        return Node.of(Expand(shape), [x], origins)

    def move(node: Node, original: Node) -> Value:
        result: Value = node
        if sizes := _run_time_sizes(node):
            result = expanded(node.inputs[0], sizes, node.origins, _MOST_NODES)
        if original in has_one_reader:
            read_once.add(result)
        else:
            read_once.discard(result)
        return result

    return graph.rewrite(move)


def _run_time_sizes(node: Node) -> NewSizes:
    """Return the new sizes of an Expand that changes only axes of which a run decides; otherwise none."""
    if not isinstance(node.op, Expand):
        return {}
    shape = node.inputs[0].shape
    sizes = {axis: node.shape[axis] for axis in node.op.run_time_axes(shape)}
    changed = tuple(sizes.get(axis, size) for axis, size in enumerate(shape, -len(shape)))
    return sizes if changed == node.shape else {}


def _sizes_by_input(node: Node, sizes: NewSizes) -> list[NewSizes] | None:
    """Return the sizes that each input needs for the node to give these, or None if it mixes along such an axis."""
    op = node.op
    rank = len(node.shape)
    if isinstance(op, Elementwise):
        return [sizes] * len(node.inputs)
    if isinstance(op, Softmax | Normalize):
        return None if any(axis + rank in op.axes for axis in sizes) else [sizes]
    if isinstance(op, AnyMatMul):
        of_left = {axis: size for axis, size in sizes.items() if axis != -1}
        of_right = {axis: size for axis, size in sizes.items() if axis != -2}
        return [of_left, of_right, *[{}] * (len(node.inputs) - 2)]
    if isinstance(op, AnyConv) and is_pointwise_conv(op, node.inputs[1].shape) and 1 - rank not in sizes:
        return [sizes, *[{}] * (len(node.inputs) - 1)]
    if isinstance(op, Windowed) and list(sizes) == [-rank]:
        return [sizes, *[{}] * (len(node.inputs) - 1)]
    return None
