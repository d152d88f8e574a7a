"""Take apart the masks of attention whose lengths are open, so that its kernel can compute them.

expand(where(keys <= queries, 0, lowest))  ->  where(expand(keys) <= expand(queries), 0, lowest)

A mask has a value for each query and key, but is usually made of vectors: positions, lengths, and a flag for each
key. Views move ahead of the elementwise nodes, onto those vectors. What still varies along both axes then becomes steps
of the attention, and is never stored.
"""

from typing import TypeAlias

from strop.graph.graph import Node, Value
from strop.ir.loops import dense_strides
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape
from strop.ops import Elementwise, Expand, Reshape, Slice, Transpose
from strop.ops.movement import Movement

_MOST_STEPS = 24  # of one mask; a kernel has them once for each register of a tile
_MOST_NODES = 64  # that are looked at, one before the other

Views: TypeAlias = tuple[tuple[Movement, Shape], ...]  # each with the shape of its input; the first is applied first


class Masks:
    """Rewrites the masks of one graph. Layers that share a mask also share its vectors."""

    def __init__(self) -> None:
        self._moved: dict[tuple[Value, Views], Value | None] = {}

    def taken_apart(self, mask: Value) -> tuple[Value, list[Node]]:
        """Return a value that broadcasts to `mask`, and those of its nodes that a kernel should compute, in order.

        A mask that has to be stored in any case is returned as it is.
        """
        moved = self._with_views(mask, (), _MOST_NODES) if has_open_sizes(mask.shape[-2:]) else None
        steps = list(_matrices(moved, {})) if moved else []
        return (moved, steps) if moved and len(steps) <= _MOST_STEPS else (mask, [])

    def _with_views(self, x: Value, views: Views, depth: int) -> Value | None:
        """Return what broadcasts to the views of `x`, if it can be computed from vectors. `x` broadcasts to theirs."""
        if (x, views) not in self._moved:
            self._moved[x, views] = self._move(x, views, depth) if depth else None
        return self._moved[x, views]

    def _move(self, x: Value, views: Views, depth: int) -> Value | None:
        viewed: Value | None = x
        for op, shape in views:
            viewed = viewed and _viewed(viewed, op, shape)
        if viewed is None or not _is_matrix(viewed):
            return viewed
        if not isinstance(x, Node):
            return None
        if isinstance(x.op, Movement):
            (source,) = x.inputs
            return self._with_views(source, ((x.op, source.shape), *views), depth - 1)
        if not isinstance(x.op, Elementwise):
            return None
        operands = [self._with_views(operand, views, depth - 1) for operand in x.inputs]
        return None if None in operands else Node.of(x.op, filter(None, operands), x.origins)


def _is_matrix(x: Value) -> bool:
    """Whether it may vary along both the queries and the keys."""
    return len(x.shape) > 1 and 1 not in x.shape[-2:]


def _matrices(x: Value, found: dict[Node, None]) -> dict[Node, None]:
    if isinstance(x, Node) and _is_matrix(x) and x not in found:
        for operand in x.inputs:
            _matrices(operand, found)
        found[x] = None
    return found


def _viewed(x: Value, op: Movement, shape: Shape) -> Value | None:
    """Apply a view of `shape` to a value that broadcasts to that shape. The axes along which it is repeated stay 1."""
    if all(size == 1 for size in x.shape):
        return x
    origins = x.origins if isinstance(x, Node) else ("mask",)
    own = (1,) * (len(shape) - len(x.shape)) + x.shape
    whole = op.output_shape(shape)

    def then(value: Value, view: Movement) -> Value:
        is_same = isinstance(view, Reshape | Expand) and view.shape == value.shape
        return value if is_same else Node.of(view, [value], origins)

    if isinstance(op, Expand):
        sizes = zip(own, whole[len(whole) - len(own) :])
        return then(then(x, Reshape(own)), Expand(tuple(1 if size == 1 else new for size, new in sizes)))
    if isinstance(op, Transpose):
        return then(then(x, Reshape(own)), op)
    if isinstance(op, Slice):
        spans = [(0, 1, 1) if size == 1 else span for size, span in zip(own, zip(op.starts, op.steps, op.sizes))]
        return then(then(x, Reshape(own)), Slice(*zip(*spans)))
    view = op.as_view(shape, dense_strides(own)) if isinstance(op, Reshape) else None
    if view is None:
        return None
    strides, _ = view
    return then(x, Reshape(tuple(size if stride != 0 else 1 for size, stride in zip(whole, strides))))
