"""Go through whole tensors in the order of their memory, in work items of about the same size."""

from collections.abc import Iterator, Sequence
from math import prod

from strop.graph.task import Operand
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, Index, linear, minimum, unravel
from strop.ir.loops import Pointer, View, axis_order, ceil_div, unfolded
from strop.ir.sizes import Dim, greatest

USUAL_ITEM = 16384  # elements
ITEM_SIZES = (USUAL_ITEM // 4, USUAL_ITEM, USUAL_ITEM * 4)


class Lines:
    """Tensors of one shape, as lines along the first one's innermost axis. Dense tensors in one order are one line.

    A work item takes a piece of a long line, or several short lines.
    """

    def __init__(self, tensors: Sequence[View | Operand], item_size: int = USUAL_ITEM) -> None:
        """Either all tensors have blocks of channels, or none."""
        shapes, layouts = zip(*(unfolded(x.shape, x.strides, x.block) for x in tensors))
        sizes: list[Dim] = [1]
        strides: list[tuple[Dim, ...]] = [(1,) * len(tensors)]  # for each axis, that of each tensor
        for axis in axis_order(layouts[0]):
            size = shapes[0][axis]
            own = tuple(layout[axis] for layout in layouts)
            if sizes[-1] == 1 or strides[-1] == tuple(size * stride for stride in own):
                sizes[-1] *= size
                strides[-1] = own
            else:
                sizes.append(size)
                strides.append(own)
        *self._outer, self._length = sizes
        *self._outer_strides, self.strides = strides
        self._item_size = item_size
        self._together = greatest(item_size // greatest(self._length, 1), 1) if self._outer else 1
        self._pieces = ceil_div(self._length, item_size)
        self._groups = ceil_div(prod(self._outer), self._together)

    @property
    def items(self) -> Dim:
        return self._groups * self._pieces

    def pieces(self, k: KernelBuilder, item: Expr, starts: Sequence[Pointer]) -> Iterator[tuple[list[Pointer], Index]]:
        """Loop over a work item's pieces of lines. Yield where one starts in each tensor, and its length."""
        group, number = unravel(item, (self._groups, self._pieces))
        first = k.let(group * self._together, "first")
        for line in k.loop(minimum(first + self._together, prod(self._outer)), first, "line"):
            for piece in k.piece(self._length, self._item_size, number):
                index = (*unravel(line, self._outer), piece.start)
                by_tensor = zip(starts, zip(*self._outer_strides, self.strides))
                yield [k.pin(start + linear(zip(index, strides))) for start, strides in by_tensor], piece.size
