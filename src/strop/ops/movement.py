"""Operators that only move elements. Most cost nothing: they become views of their input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import ClassVar

from strop.ir.expr import Expr, Var, linear, split, unravel, variable, where
from strop.ir.loops import dense_strides
from strop.ir.tensor import Indices, Shape, Tensor, compute
from strop.ops.base import Op, broadcast_shapes, require, require_one_type


@dataclass(frozen=True)
class Movement(Op, ABC):
    """Each output element is one element of the only input."""

    @abstractmethod
    def output_shape(self, shape: Shape) -> Shape: ...

    @abstractmethod
    def source(self, index: Indices, shape: Shape) -> Indices:
        """Return the input index for an output index; `shape` is the input's."""

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        return compute(self.output_shape(x.shape), lambda i: x[self.source(i, x.shape)], self.kind)

    def as_view(self, shape: Shape, strides: Shape) -> tuple[Shape, int] | None:
        """Return the strides and offset that show the output in the input's memory, if there are any."""
        axes = tuple(variable("i", size) for size in self.output_shape(shape))
        index = tuple(axis if axis.high else axis * 0 for axis in axes)
        terms, offset = split(linear(zip(self.source(index, shape), strides)))
        if not all(isinstance(atom, Var) for atom, _ in terms):
            return None
        return tuple(dict(terms).get(axis, 0) for axis in axes), offset


@dataclass(frozen=True)
class Reshape(Movement):
    kind: ClassVar[str] = "reshape"

    shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        fits = prod(shape) == prod(self.shape) and min(self.shape, default=0) >= 0
        require(fits, f"shape {list(shape)} cannot be reshaped to {list(self.shape)}")
        return self.shape

    def source(self, index: Indices, shape: Shape) -> Indices:
        return unravel(linear(zip(index, dense_strides(self.shape))), shape)


@dataclass(frozen=True)
class Transpose(Movement):
    kind: ClassVar[str] = "transpose"

    order: Shape  # the input axis that each output axis takes

    @classmethod
    def of_matrices(cls, rank: int) -> "Transpose":
        """Return the transpose that swaps the last two axes."""
        return cls((*range(rank - 2), rank - 1, rank - 2))

    @property
    def inverse(self) -> "Transpose":
        return Transpose(tuple(map(self.order.index, range(len(self.order)))))

    def output_shape(self, shape: Shape) -> Shape:
        is_permutation = sorted(self.order) == list(range(len(shape)))
        require(is_permutation, f"{list(self.order)} is not an order of the axes of {list(shape)}")
        return tuple(shape[axis] for axis in self.order)

    def source(self, index: Indices, shape: Shape) -> Indices:
        return tuple(index[self.order.index(axis)] for axis in range(len(shape)))


@dataclass(frozen=True)
class Slice(Movement):
    """Along every axis, `size` elements from `start`, `step` apart."""

    kind: ClassVar[str] = "slice"

    starts: Shape
    steps: Shape
    sizes: Shape

    def output_shape(self, shape: Shape) -> Shape:
        for start, step, size, extent in zip(self.starts, self.steps, self.sizes, shape, strict=True):
            inside = size == 0 or (0 <= start < extent and 0 <= start + (size - 1) * step < extent)
            require(inside, f"the slice reaches outside shape {list(shape)}")
        return self.sizes

    def source(self, index: Indices, shape: Shape) -> Indices:
        return tuple(at * step + start for at, start, step in zip(index, self.starts, self.steps))


@dataclass(frozen=True)
class Expand(Movement):
    kind: ClassVar[str] = "expand"

    shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        return broadcast_shapes(shape, self.shape)

    def source(self, index: Indices, shape: Shape) -> Indices:
        return index[len(index) - len(shape) :]


@dataclass(frozen=True)
class Concat(Op):
    kind: ClassVar[str] = "concat"

    axis: int

    def starts(self, *shapes: Shape) -> list[int]:
        """Return where each input begins along the axis, and then the total: [0, 2, 5] for sizes 2 and 3."""
        return list(accumulate((shape[self.axis] for shape in shapes), initial=0))

    def define(self, *inputs: Tensor) -> Tensor:
        require_one_type(inputs)
        axis = self.axis
        shapes = [tensor.shape for tensor in inputs]
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        listed = ", ".join(str(list(shape)) for shape in shapes)
        require(len(others) == 1 and 0 <= axis < inputs[0].rank, f"{listed} cannot be joined on axis {axis}")
        starts = self.starts(*shapes)

        def pick(i: Indices, first: int, end: int) -> Expr:
            if end - first == 1:
                return inputs[first].padded((*i[:axis], i[axis] - starts[first], *i[axis + 1 :]), 0)
            middle = (first + end) // 2
            return where(i[axis] < starts[middle], pick(i, first, middle), pick(i, middle, end))

        return compute((*shapes[0][:axis], starts[-1], *shapes[0][axis + 1 :]), lambda i: pick(i, 0, len(inputs)))
