"""Sums and means of a quantised tensor, taken on its integers."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.dtypes import FLOAT32, INT32, INT64
from strop.ir.expr import Expr, cast, constant
from strop.ir.sizes import Dim, surely
from strop.ir.tensor import Indices, Shape, Tensor, compute
from strop.ops.base import Op, require
from strop.ops.reduction import reduce_axes


@dataclass(frozen=True)
class IntegerSum(Op):
    """Inputs: integers, and their zero point. The sum of `x - zero` is exact, and only then becomes a float32."""

    kind: ClassVar[str] = "integer_sum"

    axes: Shape  # ascending; they stay in the output with extent 1
    is_mean: bool = False

    def define(self, *inputs: Tensor) -> Tensor:
        x, zero = inputs
        require(x.dtype.is_integer and x.dtype.bits < INT32.bits, f"an integer sum takes 8 or 16 bits, not {x.type}")
        require(zero.dtype == x.dtype and not zero.rank, f"the zero point must be a {x.dtype} scalar, not {zero.type}")
        count = prod(x.shape[axis] for axis in self.axes)
        wide = INT32 if surely(count * 2**x.dtype.bits <= INT32.max) else INT64
        totals = reduce_axes("sum", compute(x.shape, lambda i: cast(x[i], wide)), self.axes)
        return CentredTotals(count, self.is_mean).define(totals, zero)


@dataclass(frozen=True)
class CentredTotals(Op):
    """The end of an `IntegerSum`. Inputs: totals of `count` integers each, and the zero point of those integers."""

    kind: ClassVar[str] = "centred_totals"

    count: Dim
    is_mean: bool = False

    def define(self, *inputs: Tensor) -> Tensor:
        totals, zero = inputs
        wide = totals.dtype
        require(wide in (INT32, INT64), f"totals must be int32 or int64, not {totals.type}")
        require(zero.dtype.is_integer and not zero.rank, f"the zero point must be an integer scalar, not {zero.type}")

        def element(index: Indices) -> Expr:
            total = cast(totals[index] - cast(zero[()], wide) * constant(self.count, wide), FLOAT32)
            return total / constant(self.count, FLOAT32) if self.is_mean else total

        return compute(totals.shape, element)
