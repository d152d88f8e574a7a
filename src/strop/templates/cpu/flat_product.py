"""Matrix products and 1x1 convolutions, seen alike."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

from strop.graph.task import Task
from strop.ir.expr import Expr, unravel
from strop.ir.loops import Array, Pointer, View
from strop.ir.sizes import Dim
from strop.ir.tensor import Shape
from strop.ops import Conv, MatMul
from strop.templates.operands import CHANNEL
from strop.templates.product import row_start


@dataclass(frozen=True)
class FlatProduct:
    """A matrix product or a 1x1 convolution, as rows x depth by depth x columns."""

    row_shape: Shape
    depth: int
    columns: int
    conv_strides: Shape | None  # None for a matrix product

    @property
    def rows(self) -> Dim:
        return prod(self.row_shape)

    @property
    def column_axis(self) -> int:
        return len(self.row_shape) if self.conv_strides is None else CHANNEL

    def input(self, x: View, row: Expr) -> tuple[Pointer, Dim]:
        """Return where a row starts, and its stride."""
        index = unravel(row, self.row_shape)
        if self.conv_strides is None:
            return row_start(x, index), x.strides[-1]
        pixel = [at * stride for at, stride in zip(index[1:], self.conv_strides)]
        return x.at(index[0], 0, *pixel), x.strides[CHANNEL]

    def output_index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        index = unravel(row, self.row_shape)
        return (*index[: self.column_axis], column, *index[self.column_axis :])

    def matrix(self, weights: Array) -> Array:
        """Return the weights as depth x columns."""
        return weights.reshape(self.depth, -1) if self.conv_strides is None else weights.reshape(-1, self.depth).T


def is_flat_product(task: Task) -> bool:
    op = task.op
    if isinstance(op, MatMul):
        return prod(task.inputs[1].shape[:-2]) == 1
    return isinstance(op, Conv) and op.groups == 1 and prod(task.inputs[1].shape[2:]) == 1 and not any(op.pads)


@lru_cache(maxsize=256)
def flat_product(task: Task) -> FlatProduct:
    shape = task.output.shape
    weights = task.inputs[1]
    if isinstance(task.op, Conv):
        return FlatProduct((shape[0], *shape[2:]), weights.shape[1], shape[CHANNEL], task.op.strides)
    return FlatProduct(shape[:-1], weights.shape[-2], shape[-1], None)
