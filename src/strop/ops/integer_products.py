"""The products of quantised models, which sum `(x - zero) * weights` exactly in int32.

Their inputs are `x` in uint8, the weights in int8 or int16, and the zero point of `x`, a uint8 scalar. Padding adds
nothing to a sum, so it is as if it held the zero point. The passes of `graph/quantized` bring every other form to this.

They are no subclasses of `Conv` and `MatMul`, so code that is written for those never meets a third input.
"""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import INT8, INT16, INT32, UINT8
from strop.ir.expr import cast, constant
from strop.ir.tensor import Tensor, compute
from strop.ops.base import Op, require
from strop.ops.conv import AnyConv, AnyConvTranspose
from strop.ops.matmul import AnyMatMul
from strop.ops.reduction import reduce_axes


@dataclass(frozen=True)
class IntegerProduct(Op):
    """The product of the next base class, on operands that are widened to int32."""

    def define(self, *inputs: Tensor) -> Tensor:
        x, weights, zero = inputs
        require(x.dtype == UINT8, f"an integer product takes uint8, not {x.type}")
        require(weights.dtype in (INT8, INT16), f"an integer product takes int8 or int16 weights, not {weights.type}")
        require(zero.dtype == UINT8 and not zero.rank, f"the zero point must be a uint8 scalar, not {zero.type}")
        centred = compute(x.shape, lambda i: cast(x[i], INT32) - cast(zero[()], INT32), "centred")
        widened = compute(weights.shape, lambda i: cast(weights[i], INT32), "widened")
        return super().define(centred, widened)  # type: ignore[safe-super]


@dataclass(frozen=True)
class IntegerConv(IntegerProduct, AnyConv):
    kind: ClassVar[str] = "integer_conv"


@dataclass(frozen=True)
class IntegerConvTranspose(IntegerProduct, AnyConvTranspose):
    kind: ClassVar[str] = "integer_conv_transpose"


@dataclass(frozen=True)
class IntegerMatMul(IntegerProduct, AnyMatMul):
    kind: ClassVar[str] = "integer_matmul"


@dataclass(frozen=True)
class IntegerTotals(Op):
    """The sums of `x - zero` along an axis, in int32. Inputs: `x` in uint8, and its zero point, a uint8 scalar.

    A matrix product needs them if its weights have a zero point.
    """

    kind: ClassVar[str] = "integer_totals"

    axis: int  # it stays in the output with extent 1

    def define(self, *inputs: Tensor) -> Tensor:
        x, zero = inputs
        require(
            x.dtype == zero.dtype == UINT8 and not zero.rank, f"{x.type} and {zero.type} must be uint8 and a scalar"
        )
        totals = reduce_axes("sum", compute(x.shape, lambda i: cast(x[i], INT32)), (self.axis,))
        of_zeros = cast(zero[()], INT32) * cast(constant(x.shape[self.axis]), INT32)
        return compute(totals.shape, lambda i: totals[i] - of_zeros)
