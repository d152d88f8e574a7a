"""Tell from a node's tensor expression whether it works row by row, and where its inputs have those rows."""

from strop.graph.graph import Node
from strop.ir.rewrite import children, dependencies, walk
from strop.ir.tensor import Read, Tensor, placeholder


def input_row_axes(node: Node, axis: int) -> tuple[int | None, ...] | None:
    """Return the axis that has the rows in each input, or None for an input that all rows read alike.

    Return None unless each row of the node follows from the same row of its inputs, whatever its number.
    """
    inputs = [placeholder(x.shape, x.dtype) for x in node.inputs]
    output = node.op.define(*inputs)
    axes: dict[Tensor, int | None] = {output: axis}
    for tensor in reversed(dependencies(output)):
        if tensor not in inputs and not _note_row_axes(tensor, axes):
            return None
    return tuple(axes.get(x) for x in inputs)


def _note_row_axes(tensor: Tensor, axes: dict[Tensor, int | None]) -> bool:
    """Add to `axes` which axis of each tensor that this one reads has its rows. Return False if it mixes them."""
    if tensor.body is None:
        return False
    axis = axes[tensor]
    row = None if axis is None else tensor.axes[axis]
    for part in walk(tensor.body):
        operands = list(children(part))
        if isinstance(part, Read):
            position = next((at for at, index in enumerate(part.indices) if index is row), None)
            if axes.setdefault(part.tensor, position) != position:
                return False
            if axis is not None and position is not None:
                if part.tensor.shape[position] != tensor.shape[axis]:
                    return False
                del operands[position]
        if any(operand is row for operand in operands):
            return False
    return tensor.body is not row
