"""Sites are the kernels whose layout can be chosen, such as convolutions. This says what each choice means."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

from strop.graph.fusion import Group
from strop.graph.graph import Node
from strop.graph.layout import blocks, strides
from strop.graph.task import Operand
from strop.ir.sizes import surely
from strop.ir.tensor import TensorType
from strop.ops import Concat, Op
from strop.ops.indexing import AnyOutside
from strop.ops.movement import Movement

Layout: TypeAlias = Literal["channels_last", "planar", "blocked"]
LAYOUTS: tuple[Layout, ...] = get_args(Layout)


class UniqueNames:
    """Makes names unique: `conv`, `conv#2`, and so on."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def unique(self, name: str) -> str:
        unique = name
        while self._counts[unique]:
            self._counts[name] += 1
            unique = f"{name}#{self._counts[name]}"
        self._counts[unique] += 1
        return unique


def kernel_name(main: Node) -> str:
    return f"{main.origins[0]}:check" if isinstance(main.op, AnyOutside) else main.origins[0]


def sites(groups: Sequence[Group]) -> dict[str, Group]:
    """Return the groups whose layout can be chosen, in order, under their kernels' names."""
    names = UniqueNames()
    found = {}
    for group in groups:
        main = group[0]
        if main.op.is_task and not isinstance(main.op, Movement | Concat) and main.type.size:
            name = names.unique(kernel_name(main))
            is_image = main.type.dtype.is_float and len(main.shape) > 2
            if main.op.prefers_channels_last or (main.op.kind == "custom" and is_image):
                found[name] = group
    return found


def order_for(op: Op, tensor: TensorType, layout: Layout) -> strides.Order:
    """Return the order of axes in which an operator in that layout has its first input or its output."""
    rank = len(tensor.shape)
    if layout == "blocked" and blocks.takes_blocks(op) and blocks.groups_fit(op, tensor.shape[1]):
        return "blocked"
    return tuple(range(rank)) if layout == "planar" else strides.channels_last(rank)


def input_conversion(op: Op, x: Operand, layout: Layout) -> strides.Order | None:
    """Return the order into which an operator in that layout needs its first input copied, or None for no copy.

    Channels-last and blocked both have vectors of channels, so an operator that writes one can read the other.
    """
    if layout == "planar":
        return None if strides.is_planar(x) else order_for(op, x.type, layout)
    if x.block:
        return None if order_for(op, x.type, "blocked") == "blocked" else strides.channels_last(len(x.shape))
    if x.strides[1] == 1 or surely(x.shape[1] <= 1) or strides.reads_any_layout(op, x.shape):
        return None
    return order_for(op, x.type, layout if blocks.can_block(x.type) and not x.constant else "channels_last")


def reads_blocked(main: Node, number: int, x: Operand) -> bool:
    """Return whether a kernel can read its input of that number in blocks. The epilogue's inputs count too."""
    op = main.op
    if not op.prefers_channels_last or not blocks.takes_blocks(op):
        return blocks.takes_blocks(op)
    if number < len(main.inputs):
        return number == 0
    return len(x.shape) == len(main.shape) and blocks.groups_fit(op, main.shape[1])
