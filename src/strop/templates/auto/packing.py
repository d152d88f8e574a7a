"""Constant operands, rearranged at compile time into the order in which a nest reads them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strop.graph.task import Operand
from strop.ir.expr import Expr, Var, split
from strop.ir.loops import Array, Packing, ceil_div
from strop.ir.sizes import Dim, range_of
from strop.ir.tensor import Shape
from strop.templates.auto.nest import extent


class StridedView(NamedTuple):
    """A view of flat memory. The start and the strides count elements."""

    start: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, offset: Expr, axes: Sequence[Var]) -> StridedView:
        """Return what a linear offset meets as `axes` run."""
        terms, start = split(offset)
        strides = dict(terms)
        return cls(start, tuple(map(extent, axes)), tuple(strides.get(axis, 0) for axis in axes))

    def on(self, memory: Array, shift: int = 0) -> Array:
        byte_strides = [stride * memory.itemsize for stride in self.strides]
        return as_strided(memory[self.start + shift :], self.shape, byte_strides)


class Columns(NamedTuple):
    """An axis, cut into panels of vectors. The last vector is moved back to fit, so that all are equally long."""

    length: Dim
    lanes: int  # of a vector, which an axis that is shorter does not fill
    vectors: int  # in a panel

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panels(self) -> Dim:
        return ceil_div(self.length, self.width)

    @property
    def size(self) -> int:
        """The lanes that are in use."""
        _, longest = range_of(self.length)
        return min(self.lanes, longest)

    def starts(self, columns: int) -> list[int]:
        """Return where each vector starts in a panel of that many columns: 0, 8 and 12 for 20 columns and 8 lanes."""
        return [min(start, columns - self.size) for start in range(0, columns, self.lanes)]


@dataclass(frozen=True)
class ConstantInput:
    number: int  # among the kernel's inputs
    operand: Operand
    read: StridedView = StridedView(0, (), ())  # what the nest reads of it, in order

    def in_order(self) -> Packing:
        return Packing(_in_order, (self.operand, self.read), prod(self.read.shape), self.operand.dtype)

    def in_panels(self, view: StridedView, depth: int, columns: Columns) -> Packing:
        """`view` sees the result of `in_order` as (matrices..., steps..., columns), with `depth` steps in all."""
        size = prod(view.shape[:-1]) * columns.panels * columns.width
        return Packing(_in_panels, (self.operand, self.read, view, depth, columns), size, self.operand.dtype)


def _in_order(array: Array, operand: Operand, read: StridedView) -> Array:
    """Lay the array out as the nest's offsets expect it, and pick what they read."""
    before, length = (nbytes // operand.dtype.bytes for nbytes in operand.reach)
    memory = np.empty(max(length, 1), operand.dtype.numpy)
    StridedView(before, operand.shape, operand.strides).on(memory)[...] = array
    return read.on(memory, before).flatten()


def _in_panels(
    array: Array, operand: Operand, read: StridedView, view: StridedView, depth: int, columns: Columns
) -> Array:
    matrices = view.on(_in_order(array, operand, read)).reshape(-1, depth, columns.length)
    packed = np.zeros((len(matrices), columns.panels, depth * columns.width), matrices.dtype)
    for panel, first in enumerate(range(0, columns.length, columns.width)):
        starts = first + np.array(columns.starts(min(columns.width, columns.length - first)))
        picks = np.minimum(starts[:, None] + np.arange(columns.lanes), columns.length - 1).ravel()
        packed[:, panel, : depth * len(picks)] = matrices[:, :, picks].reshape(len(matrices), -1)
    return packed
