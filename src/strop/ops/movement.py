"""Operators that only move elements. Most cost nothing: they become views of their input."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import accumulate
from math import prod
from typing import ClassVar

from strop.ir.expr import Expr, Var, linear, split, unravel, variable, where
from strop.ir.loops import dense_strides
from strop.ir.sizes import Dim, broadcasts_to, equals, indicator, is_open, maybe, surely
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

    def as_view(self, shape: Shape, strides: Shape) -> tuple[Shape, Dim] | None:
        """Return the strides and offset that show the output in the input's memory, if there are any."""
        axes = tuple(variable("i", size) for size in self.output_shape(shape))
        index = tuple(axis if axis.high else axis * 0 for axis in axes)
        terms, offset = split(linear(zip(self.source(index, shape), strides)))
        if not all(isinstance(atom, Var) for atom, _ in terms):
            return None
        return tuple(dict(terms).get(axis, 0) for axis in axes), offset


@dataclass(frozen=True)
class Reshape(Movement):
    """The same elements in the same order, with another shape."""

    kind: ClassVar[str] = "reshape"

    shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        fits = all(maybe(size >= 0) for size in self.shape) and equals(prod(shape), prod(self.shape))
        require(fits, f"shape {list(shape)} cannot be reshaped to {list(self.shape)}")
        return self.shape

    def as_view(self, shape: Shape, strides: Shape) -> tuple[Shape, Dim] | None:
        if strides == dense_strides(shape):
            return dense_strides(self.output_shape(shape)), 0
        return super().as_view(shape, strides)

    def source(self, index: Indices, shape: Shape) -> Indices:
        return unravel(linear(zip(index, dense_strides(self.shape))), shape)


@dataclass(frozen=True)
class Transpose(Movement):
    """The same elements with the axes in another order."""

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
    """Along every axis, `size` elements from `start`, `step` apart.

    Open starts and sizes are not checked. Whoever makes the slice must clamp them to the input.
    """

    kind: ClassVar[str] = "slice"

    starts: Shape
    steps: Shape
    sizes: Shape

    def output_shape(self, shape: Shape) -> Shape:
        for start, step, size, extent in zip(self.starts, self.steps, self.sizes, shape, strict=True):
            ends = (start, start + (size - 1) * step)
            is_outside = surely(size > 0) and any(surely(end < 0) or surely(end >= extent) for end in ends)
            require(maybe(size >= 0) and not is_outside, f"the slice reaches outside shape {list(shape)}")
        return self.sizes

    def source(self, index: Indices, shape: Shape) -> Indices:
        return tuple(at * step + start for at, start, step in zip(index, self.starts, self.steps))


def slice_along(shape: Shape, axis: int, start: Dim, count: Dim) -> Slice:
    """Return the slice that keeps `count` positions of one axis of a shape, and the whole of the other axes."""
    axis %= len(shape)
    starts = tuple(start if other == axis else 0 for other in range(len(shape)))
    return Slice(starts, (1,) * len(shape), (*shape[:axis], count, *shape[axis + 1 :]))


@dataclass(frozen=True)
class Expand(Movement):
    """Broadcast against `shape`. Where an open size meets another size, it must be that size or 1 in each run."""

    kind: ClassVar[str] = "expand"

    shape: Shape

    def output_shape(self, shape: Shape) -> Shape:
        sizes = list(shape)
        for axis in self.run_time_axes(shape):
            fits = broadcasts_to(shape[axis], self.shape[axis])
            require(fits, f"shape {list(shape)} cannot be broadcast to {list(self.shape)}")
            sizes[axis] = self.shape[axis]
        return broadcast_shapes(tuple(sizes), self.shape)

    def run_time_axes(self, shape: Shape) -> list[int]:
        """Return the axes, counted from the end as -1, -2..., of which only a run knows whether they broadcast."""
        pairs = zip(range(-1, -len(shape) - 1, -1), reversed(shape), reversed(self.shape))
        return [
            axis for axis, own, new in pairs if own != new and 1 not in (own, new) and (is_open(own) or is_open(new))
        ]

    def source(self, index: Indices, shape: Shape) -> Indices:
        own = list(index[len(index) - len(shape) :])
        for axis in self.run_time_axes(shape):
            if maybe(equals(shape[axis], 1)):
                own[axis] *= indicator(shape[axis] > 1)
        return tuple(own)


@dataclass(frozen=True)
class Concat(Op):
    """The inputs joined along one axis."""

    kind: ClassVar[str] = "concat"

    axis: int

    def starts(self, *shapes: Shape) -> list[Dim]:
        """Return where each input begins along the axis, and then the total: [0, 2, 5] for sizes 2 and 3."""
        return list(accumulate((shape[self.axis] for shape in shapes), initial=0))

    def define(self, *inputs: Tensor) -> Tensor:
        require_one_type(inputs)
        axis = self.axis
        shapes = [tensor.shape for tensor in inputs]
        problem = f"{', '.join(str(list(shape)) for shape in shapes)} cannot be joined on axis {axis}"
        require(len(set(map(len, shapes))) == 1 and 0 <= axis < inputs[0].rank, problem)
        starts = self.starts(*shapes)
        joined = [min(sizes, key=is_open) for sizes in zip(*shapes)]  # a number, if any part has one
        for shape in dict.fromkeys(shapes):
            for other_axis in set(range(len(shape))) - {axis}:
                require(equals(shape[other_axis], joined[other_axis]), problem)
        joined[axis] = starts[-1]

        def pick(i: Indices, first: int, end: int) -> Expr:
            if end - first == 1:
                return inputs[first].padded((*i[:axis], i[axis] - starts[first], *i[axis + 1 :]), 0)
            middle = (first + end) // 2
            return where(i[axis] < starts[middle], pick(i, first, middle), pick(i, middle, end))

        return compute(joined, lambda i: pick(i, 0, len(inputs)))
