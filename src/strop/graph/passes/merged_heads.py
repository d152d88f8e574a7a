"""Multiply matrices with their batch axes apart, where merging those axes would need a copy.

matmul(reshape(q), reshape(k))  ->  reshape(matmul(q, k))

Exporters write attention on `(batch * heads, sequence, size)`, although the heads of one token lie side by side in
memory. They also repeat each head of keys for a group of queries, and merge the two axes. The reshape moves on through
the masks, the softmax and the next product, after which the model usually takes the axes apart again.

`nn.MultiheadAttention` merges the axes, transposes, and takes them apart at once. They are then never merged:

reshape(transpose(reshape(x)))  ->  transpose(reshape(x))
"""

from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.layout.strides import view_of
from strop.graph.patterns import matches, scalar
from strop.graph.task import Operand
from strop.ir.loops import dense_strides
from strop.ir.sizes import is_open
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape
from strop.ops import Elementwise, Expand, Reshape, Softmax, Transpose
from strop.ops.matmul import AnyMatMul
from strop.ops.movement import Movement

_MOST_NODES = 8  # that are looked at before an operand


def keep_heads_apart(graph: Graph) -> Graph:
    delayed: dict[Value, Value] = {}  # the reshapes that this pass has made, with their inputs

    def delay(node: Node, _: Node) -> Value:
        if isinstance(node.op, Reshape) and node.inputs[0] in delayed:
            return _reshaped(node.inputs[0], node.shape, node.origins)
        if never_merged := _without_merging(node):
            return never_merged
        batch = _wanted_batch(node, delayed)
        if batch is None:
            return node
        operands = [_with_batch(x, node.shape[:-2], batch, node.origins) for x in node.inputs]
        if None in operands:
            return node
        op = Softmax((len(batch) + 1,)) if isinstance(node.op, Softmax) else node.op
        apart = Node.of(op, filter(None, operands), node.origins)
        merged = Node.of(Reshape(node.shape), [apart], node.origins)
        delayed[merged] = apart
        return merged

    return graph.rewrite(delay)


def _without_merging(node: Node) -> Node | None:
    """If a reshape splits the first axis of a transposed copy, return the same tensor as a view of the original."""
    (turned,) = node.inputs if isinstance(node.op, Reshape) else (None,)
    if not isinstance(turned, Node) or not isinstance(turned.op, Transpose) or node.shape[2:] != turned.shape[1:]:
        return None
    (merged,) = turned.inputs
    # Models with fixed shapes keep the kernels of their stored plans.
    if not isinstance(merged, Node) or not isinstance(merged.op, Reshape) or not has_open_sizes(node.shape):
        return None
    (source,) = merged.inputs
    split, *others = turned.op.order
    apart = Reshape((*merged.shape[:split], *node.shape[:2], *merged.shape[split + 1 :]))
    layout = _usual_layout(source)
    if len(node.shape) != len(turned.shape) + 1 or view_of(layout, merged.op) or not view_of(layout, apart):
        return None
    order = (split, split + 1, *(axis + 1 if axis > split else axis for axis in others))
    return Node.of(Transpose(order), [Node.of(apart, [source], merged.origins)], (*turned.origins, *node.origins))


def _wanted_batch(node: Node, delayed: dict[Value, Value]) -> Shape | None:
    """Return the batch axes with which a node should be computed, or None to leave it as it is."""
    is_product = isinstance(node.op, AnyMatMul) and not any(isinstance(x, Constant) for x in node.inputs[:2])
    if not (is_product or isinstance(node.op, Elementwise) or node.op == Softmax((len(node.shape) - 1,))):
        return None
    whole_operands = [x for x in node.inputs if x.shape[:-2] == node.shape[:-2]]
    found = [delayed[x].shape[:-2] for x in whole_operands if x in delayed]
    if is_product:
        found += filter(None, map(_batch_before_copy, whole_operands))
    return found[0] if found and node.type.size != 0 else None


def _batch_before_copy(x: Value, depth: int = _MOST_NODES) -> Shape | None:
    """If an operand's batch axes come from a reshape that no strides can express, return them as they were before."""
    if not isinstance(x, Node) or not depth:
        return None
    if matrices := _matrices_source(x):
        return _batch_before_copy(matrices, depth - 1)
    if _keeps_heads(x):
        batch = _batch_before_copy(x.inputs[0], depth - 1)
        return (x.shape[0], *batch[1:]) if batch and batch[0] == x.inputs[0].shape[0] else None
    if not _regroups_batch(x):
        return None
    (source,) = x.inputs
    return source.shape[:-2] if view_of(_usual_layout(source), Reshape(x.shape)) is None else None


def _usual_layout(x: Value, depth: int = _MOST_NODES) -> Operand:
    """Return the strides of a value, if the tensor that it is a view of is row-major."""
    if isinstance(x, Node) and isinstance(x.op, Movement) and depth:
        view = view_of(_usual_layout(x.inputs[0], depth - 1), x.op)
        if view:
            return view[0]
    return Operand.dense(x.type)


def _regroups_batch(node: Node) -> bool:
    return isinstance(node.op, Reshape) and len(node.shape) > 2 and node.shape[-2:] == node.inputs[0].shape[-2:]


def _keeps_heads(node: Node) -> bool:
    """Whether a node broadcasts only the first axis and open axes of its matrices, as where two open sizes meet."""
    if not isinstance(node.op, Expand) or not 2 < len(node.shape) == len(node.inputs[0].shape):
        return False
    old = node.inputs[0].shape
    return node.shape[1:-2] == old[1:-2] and all(a == b or is_open(a) for a, b in zip(old[-2:], node.shape[-2:]))


def _matrices_source(x: Value) -> Value | None:
    """If a value only transposes or scales the matrices of another, return that one."""
    if isinstance(x, Node) and len(x.shape) > 2:
        if x.op == Transpose.of_matrices(len(x.shape)):
            return x.inputs[0]
        for match in matches(("mul", "x", "factor"), x):
            if scalar(match.values["factor"]) is not None and match.values["x"].shape == x.shape:
                return match.values["x"]
    return None


def _with_batch(x: Value, old: Shape, new: Shape, origins: tuple[str, ...], depth: int = _MOST_NODES) -> Value | None:
    """Turn an operand that broadcasts to the `old` batch axes into one that broadcasts to the `new`, if possible."""
    if len(x.shape) <= 2:
        return x
    source = _matrices_source(x)
    if isinstance(x, Node) and source is not None and depth and _batch_before_copy(x):
        operands = [_with_batch(operand, old, new, origins, depth - 1) for operand in x.inputs]
        op = Transpose.of_matrices(len(new) + 2) if isinstance(x.op, Transpose) else x.op
        return None if None in operands else Node.of(op, filter(None, operands), x.origins)
    if isinstance(x, Node) and _keeps_heads(x) and depth and _batch_before_copy(x) == new:
        (few,) = x.inputs
        regrouped = _with_batch(few, few.shape[:-2], (few.shape[0], *new[1:]), origins, depth - 1)
        return regrouped and Node.of(Expand((*new, *x.shape[-2:])), [regrouped], x.origins)

    # The axes along which the operand is repeated are those whose stride is 0.
    own = (1,) * (len(old) + 2 - len(x.shape)) + x.shape[:-2]
    view = Reshape(new).as_view(old, dense_strides(own))
    if view is None:
        return None
    strides, _ = view
    batch = tuple(size if stride != 0 else 1 for size, stride in zip(new, strides))
    return _reshaped(x, (*batch, *x.shape[-2:]), origins)


def _reshaped(x: Value, shape: Shape, origins: tuple[str, ...]) -> Value:
    if isinstance(x, Node) and isinstance(x.op, Reshape):
        origins = (*x.origins, *origins)
        x = x.inputs[0]
    return x if x.shape == shape else Node.of(Reshape(shape), [x], origins)
