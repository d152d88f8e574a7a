"""Reductions along axes, and softmax."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar, Literal

from strop.ir.dtypes import INT32, INT64, DType
from strop.ir.expr import Expr, apply, cast, equal, where
from strop.ir.sizes import surely
from strop.ir.tensor import Indices, Reducer, Shape, Tensor, compute, reduce
from strop.ops.base import Op, require


def reduce_axes(reducer: Reducer, x: Tensor, axes: Shape) -> Tensor:
    """Reduce `axes`, leaving them with extent 1."""
    require(all(0 <= axis < x.rank for axis in axes), f"{x.type} has no axes {list(axes)}")

    def element(i: Indices, r: Indices) -> Expr:
        return x[[r[axes.index(axis)] if axis in axes else i[axis] for axis in range(x.rank)]]

    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return reduce(reducer, shape, [x.shape[axis] for axis in axes], element)


def _extreme(reducer: Reducer, x: Tensor, axes: Shape) -> Tensor:
    """Return the maximum or minimum, which is NaN if any element is, as in NumPy."""
    return reduce_axes("max_or_nan" if reducer == "max" else "min_or_nan", x, axes)


@dataclass(frozen=True)
class Reduce(Op):
    """A sum, product, mean, maximum or minimum over some axes."""

    kind: ClassVar[str] = "reduce"

    reducer: Reducer | Literal["mean"]
    axes: Shape  # ascending; they stay in the output with extent 1

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        if self.reducer in ("max", "min"):
            return _extreme(self.reducer, x, self.axes)
        if self.reducer != "mean":
            return reduce_axes(self.reducer, x, self.axes)
        wide = DType.integer(64, x.dtype.is_signed) if x.dtype.is_integer else x.dtype
        total = reduce_axes("sum", compute(x.shape, lambda i: cast(x[i], wide)), self.axes)
        count = prod(x.shape[axis] for axis in self.axes)
        return compute(total.shape, lambda i: cast(total[i] / count, x.dtype))


@dataclass(frozen=True)
class ArgExtreme(Op):
    """The position of the greatest or least element. As in NumPy, NaN beats any number."""

    kind: ClassVar[str] = "arg_extreme"

    reducer: Literal["max", "min"]
    axis: int  # it stays in the output with extent 1
    last: bool = False  # of equal elements

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        peak = _extreme(self.reducer, x, (self.axis,))
        extent = x.shape[self.axis]
        require(extent > 0, f"{x.type} has no elements along axis {self.axis}")
        dtype = INT32 if surely(extent < 1 << 31) else INT64  # vector units compare the narrow type faster

        def candidate(i: Indices) -> Expr:
            wins = equal(x[i], peak[i]) | ~equal(x[i], x[i])
            return where(wins, cast(i[self.axis], dtype), 0 if self.last else extent - 1)

        winner = reduce_axes("max" if self.last else "min", compute(x.shape, candidate), (self.axis,))
        return compute(winner.shape, lambda i: cast(winner[i], INT64))


@dataclass(frozen=True)
class LogPartition(Op):
    """log(sum(exp(x))), where the greatest element is 0.

    That element's term, 1, stays out of the sum, which keeps the digits of a result that is nearly 0.
    """

    kind: ClassVar[str] = "log_partition"

    axes: Shape  # ascending; they stay in the output with extent 1

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        peaks = reduce_axes("sum", compute(x.shape, lambda i: cast(equal(x[i], 0), x.dtype)), self.axes)
        lesser = compute(x.shape, lambda i: where(equal(x[i], 0), 0, apply("exp", x[i])))
        total = reduce_axes("sum", lesser, self.axes)
        return compute(total.shape, lambda i: apply("log1p", peaks[i] - 1 + total[i]))


@dataclass(frozen=True)
class AnySoftmax(Op):
    """What the softmaxes of floats and of quantised tensors share."""

    axes: Shape  # ascending; normalised together

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        peak = reduce_axes("max", x, self.axes)
        powers = compute(x.shape, lambda i: apply("exp", x[i] - peak[i]), "powers")
        total = reduce_axes("sum", powers, self.axes)
        return compute(x.shape, lambda i: powers[i] / total[i])


@dataclass(frozen=True)
class Softmax(AnySoftmax):
    """The exponential of each element, divided by the sum of those in its row."""

    kind: ClassVar[str] = "softmax"
