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
from strop.ir.tensor import Shape
from strop.templates.auto.nest import extent


class Window(NamedTuple):
    """A strided view of flat memory."""

    start: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, offset: Expr, axes: Sequence[Var]) -> Window:
        """What a linear offset meets as `axes` run."""
        terms, start = split(offset)
        return cls(start, tuple(map(extent, axes)), tuple(dict(terms).get(axis, 0) for axis in axes))

    def on(self, memory: Array, shift: int = 0) -> Array:
        return as_strided(memory[self.start + shift :], self.shape, [4 * stride for stride in self.strides])


class Columns(NamedTuple):
    """An axis, cut into panels of vectors. The last vector is moved back to fit, so that all are equally long."""

    length: int
    lanes: int  # of a vector, which an axis that is shorter does not fill
    vectors: int  # in a panel

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def panels(self) -> int:
        return ceil_div(self.length, self.width)

    @property
    def size(self) -> int:
        return min(self.lanes, self.length)

    def starts(self, columns: int) -> list[int]:
        """Of the vectors of a panel with that many columns."""
        return [min(start, columns - self.size) for start in range(0, columns, self.lanes)]


@dataclass(frozen=True)
class Constant:
    number: int  # of the input
    operand: Operand
    window: Window = Window(0, (), ())  # what the nest reads of it, in order

    def in_order(self) -> Packing:
        return Packing(_in_order, (self.operand, self.window), prod(self.window.shape))

    def in_panels(self, view: Window, depth: int, columns: Columns) -> Packing:
        """`view` sees the ordered constant as (..., steps that number `depth`, columns)."""
        floats = prod(view.shape[:-1]) * columns.panels * columns.width
        return Packing(_in_panels, (self.operand, self.window, view, depth, columns), floats)


def _in_order(array: Array, operand: Operand, window: Window) -> Array:
    before, length = (nbytes // np.dtype(operand.dtype).itemsize for nbytes in operand.reach)
    memory = np.empty(max(length, 1), np.float32)
    Window(before, operand.shape, operand.strides).on(memory)[...] = array
    return window.on(memory, before).flatten()


def _in_panels(array: Array, operand: Operand, window: Window, view: Window, depth: int, columns: Columns) -> Array:
    matrices = view.on(_in_order(array, operand, window)).reshape(-1, depth, columns.length)
    packed = np.zeros((len(matrices), columns.panels, depth * columns.width), np.float32)
    for panel, first in enumerate(range(0, columns.length, columns.width)):
        starts = first + np.array(columns.starts(min(columns.width, columns.length - first)))
        picks = np.minimum(starts[:, None] + np.arange(columns.lanes), columns.length - 1).ravel()
        packed[:, panel, : depth * len(picks)] = matrices[:, :, picks].reshape(len(matrices), -1)
    return packed
