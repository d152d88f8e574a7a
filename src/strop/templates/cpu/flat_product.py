"""Matrix products, 1x1 convolutions and convolutions of patches that do not overlap, seen alike."""

from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from strop.graph.task import Task, Variant
from strop.ir.builder import KernelBuilder, MaskedSpan
from strop.ir.expr import Expr, unravel
from strop.ir.loops import Array, Pointer, View
from strop.ir.sizes import Dim, is_open
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Shape
from strop.ops import Conv, MatMul
from strop.templates.operands import CHANNEL
from strop.templates.product import row_start
from strop.templates.rounding import RowReader, strided

_WIDEST_VECTOR = 16  # lanes, on any target


@dataclass(frozen=True)
class FlatProduct:
    """A product of rows x depth by depth x columns. A convolution's steps are ordered by tap and channel."""

    row_shape: Shape
    depth: int
    columns: int
    conv_strides: Shape | None  # None for a matrix product
    window: Shape = ()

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

    def reader(self, k: KernelBuilder, x: View, row: Expr) -> RowReader:
        """Return what loads the steps of a row. Those of a patch lie in one run of memory for each of its lines."""
        start, stride = self.input(x, row)
        start = k.pin(start, "row")
        lines = self.window[:-1]
        if prod(lines) == 1:
            return strided(start, stride)
        run = self.depth // prod(lines)

        def read(steps: MaskedSpan) -> Expr:
            line = unravel(steps.start // run, lines)
            offset = sum(at * line_stride for at, line_stride in zip(line, x.strides[2:]))
            return (start + offset + steps.start % run).load(steps.size)

        return read

    def output_index(self, row: Expr, column: Expr) -> tuple[Expr, ...]:
        index = unravel(row, self.row_shape)
        return (*index[: self.column_axis], column, *index[self.column_axis :])

    def matrix(self, weights: Array) -> Array:
        """Return the weights as depth x columns."""
        if self.conv_strides is None:
            return weights.reshape(self.depth, -1)
        return np.moveaxis(weights, CHANNEL, -1).reshape(-1, self.depth).T


def is_flat_product(task: Task) -> bool:
    op = task.op
    if isinstance(op, MatMul):
        return prod(task.inputs[1].shape[:-2]) == 1
    return isinstance(op, Conv) and op.groups == 1 and prod(task.inputs[1].shape[2:]) == 1 and not any(op.pads)


def is_patch_product(variant: Variant) -> bool:
    """Whether it is a convolution whose windows do not overlap, and each line of a window is some whole vectors."""
    op = variant.task.op
    if not isinstance(op, Conv) or op.groups > 1 or has_open_sizes(op) or any(op.pads) or max(op.dilations) > 1:
        return False
    x, weights = variant.inputs[:2]
    _, channels, *window = weights.shape
    if is_open(weights.type.size) or tuple(window) != op.strides:
        return False
    return x.strides[CHANNEL] == 1 and x.strides[-1] == channels and channels * window[-1] % _WIDEST_VECTOR == 0


@lru_cache(maxsize=256)
def flat_product(task: Task) -> FlatProduct:
    shape = task.output.shape
    weights = task.inputs[1]
    if isinstance(task.op, Conv):
        depth = prod(weights.shape[1:])
        return FlatProduct((shape[0], *shape[2:]), depth, shape[CHANNEL], task.op.strides, weights.shape[2:])
    return FlatProduct(shape[:-1], weights.shape[-2], shape[-1], None)
