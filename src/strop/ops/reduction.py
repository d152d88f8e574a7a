"""Reductions along axes, and softmax."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from strop.ir.expr import Expr, apply, cast
from strop.ir.tensor import Indices, Reducer, Shape, Tensor, compute, reduce
from strop.ops.base import Op, require


def reduce_axes(reducer: Reducer, x: Tensor, axes: Shape) -> Tensor:
    """Reduce `axes`, leaving them with extent 1."""
    require(all(0 <= axis < x.rank for axis in axes), f"{x.type} has no axes {list(axes)}")

    def element(i: Indices, r: Indices) -> Expr:
        return x[[r[axes.index(axis)] if axis in axes else i[axis] for axis in range(x.rank)]]

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduce(reducer, shape, [x.shape[axis] for axis in axes], element)


@dataclass(frozen=True)
class Reduce(Op):
    kind: ClassVar[str] = "reduce"

    reducer: Reducer | Literal["mean"]
    axes: Shape  # ascending; they stay in the output with extent 1

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.reducer != "mean":
            return reduce_axes(self.reducer, x, self.axes)
        wide = "int64" if x.dtype.startswith("int") else "uint64" if "int" in x.dtype else x.dtype
        total = reduce_axes("sum", compute(x.shape, lambda i: cast(x[i], wide)), self.axes)
        count = prod(x.shape[axis] for axis in self.axes)
        return compute(total.shape, lambda i: cast(total[i] / count, x.dtype))


@dataclass(frozen=True)
class Softmax(Op):
    kind: ClassVar[str] = "softmax"

    axes: Shape  # ascending; normalised together

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        peak = reduce_axes("max", x, self.axes)
        powers = compute(x.shape, lambda i: apply("exp", x[i] - peak[i]), "powers")
        total = reduce_axes("sum", powers, self.axes)
        return compute(x.shape, lambda i: powers[i] / total[i])
