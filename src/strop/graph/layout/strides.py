"""Which orders of axes in memory suit an operator, and which let a view go without a copy."""

from collections.abc import Container, Mapping, Sequence
from typing import Literal, TypeAlias

from msgspec.structs import replace

from strop.graph.graph import Graph, Node, Value
from strop.graph.layout import blocks
from strop.graph.task import Operand
from strop.ir.loops import axis_order
from strop.ir.sizes import Dim, nominal, surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape, TensorType
from strop.ops import Concat, Elementwise, Interpolate, Op, Pad, Reshape, Slice, Transpose
from strop.ops.conv import AnyConv
from strop.ops.movement import Movement

Order: TypeAlias = Shape | Literal["blocked"]  # axes from outermost to innermost

_FEW_CHANNELS = 8  # below this, a convolution reads any layout as fast as a converted one


def channels_last(rank: int) -> Shape:
    """Return the order of axes in which channels are innermost: (0, 2, 3, 1) for rank 4."""
    return (0, *range(2, rank), 1)


def dense_operand(tensor: TensorType, order: Order | None) -> Operand:
    """Return a tensor in that order, with no gaps. One that cannot be blocked is channels-last instead."""
    if not isinstance(order, str):
        return Operand.dense(tensor, order)
    if blocks.can_block(tensor):
        return blocks.blocked(tensor)
    return Operand.dense(tensor, channels_last(len(tensor.shape)))


def is_planar(operand: Operand) -> bool:
    """Return whether an operand is row-major, perhaps with gaps between rows."""
    moving = [abs(nominal(stride)) for stride in operand.strides if stride]
    return not operand.block and moving == sorted(moving, reverse=True) and moving[-1:] in ([], [1])


def reads_any_layout(op: Op, shape: Shape) -> bool:
    return isinstance(op, AnyConv) and op.groups == 1 and surely(shape[1] < _FEW_CHANNELS)


def innermost(operand: Operand) -> int | None:
    """Return the axis with the smallest stride, or None for a single element."""
    return axis_order(operand.strides)[-1] if any(operand.strides) else None


def view_of(operand: Operand, op: Movement) -> tuple[Operand, Dim] | None:
    """Return a movement's result as a view of its input's memory, and its offset there; None if it needs a copy."""
    shape = op.output_shape(operand.shape)
    if not all(shape):
        return replace(operand, shape=shape, strides=(0,) * len(shape), block=0), 0
    if operand.block:
        return blocks.sliced(operand, op)
    found = op.as_view(operand.shape, operand.strides)
    if found is None:
        return None
    strides, offset = found
    is_constant = operand.constant and not has_open_sizes((shape, strides, offset))  # or it could not be packed
    return replace(operand, shape=shape, strides=strides, constant=is_constant), offset


def layout_before_views(views: Sequence[Node], result: Operand) -> Operand | None:
    """Return the layout from which some reshapes and transposes reach `result` with no copy, if there is one."""
    for node in reversed(views):
        undo = node.op.inverse if isinstance(node.op, Transpose) else Reshape(node.inputs[0].shape)
        found = view_of(result, undo)
        if found is None:
            return None
        result, _ = found
    return result


def layout_for_views(value: Value, usual: Operand, consumers: Mapping[Value, list[Node]]) -> Operand:
    """Return the `usual` layout of a value, or one with the same innermost axis that spares a later reshape a copy.

    Attention's output (batch, heads, sequence, size) is transposed and then reshaped to merge its heads. If it is
    written with the sequence outside the heads, both are views.
    """
    views: list[Node] = []
    layout: Operand | None = usual  # of the last view, or None once a view has needed a copy
    readers = consumers[value]
    while len(readers) == 1:
        (reader,) = readers
        if not isinstance(reader.op, Reshape | Transpose):
            break
        views.append(reader)
        found = view_of(layout, reader.op) if layout else None
        layout = found[0] if found else None
        if layout is None and isinstance(reader.op, Reshape):
            better = layout_before_views(views, Operand.dense(reader.type))
            return better if better and innermost(better) == innermost(usual) else usual
        readers = consumers[reader]
    return usual


def wanted_channels_last(graph: Graph, planar: Container[Node] = ()) -> set[Value]:
    """Return the values that some operator wants channels-last, directly or through others that keep the layout."""
    wanted: set[Value] = set()
    for node in reversed(graph.nodes):
        if node in planar:
            continue
        if node.op.prefers_channels_last and not reads_any_layout(node.op, node.inputs[0].shape):
            wanted.add(node.inputs[0])
        elif node in wanted and isinstance(node.op, Elementwise | Concat | Slice | Pad):
            wanted.update(value for value in node.inputs if len(value.shape) == len(node.shape))
    return wanted


def last_enlargements(graph: Graph) -> set[Node]:
    """Return the interpolations that at least double an outer axis, and after which only elementwise steps follow.

    Results are planar. These nodes do best to read a planar copy, so that the tensor is transposed while it is small.
    """
    consumers = graph.consumers()
    found: set[Node] = set()
    ending = {result for result in graph.results if not consumers[result]}
    for node in reversed(graph.nodes):
        if node not in ending:
            continue
        if isinstance(node.op, Elementwise):
            ending.update(x for x in node.inputs if x.shape == node.shape and set(consumers[x]) == {node})
        elif isinstance(node.op, Interpolate):
            is_doubled = nominal(node.type.size) >= 2 * nominal(node.inputs[0].type.size)
            if is_doubled and node.op.axis < len(node.shape) - 1:
                found.add(node)
    return found
