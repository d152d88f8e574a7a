"""The matrix product."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.expr import Expr
from strop.ir.sizes import equals
from strop.ir.tensor import Indices, Tensor, TensorType, reduce
from strop.ops.base import Op, broadcast_shapes, require, require_one_type
from strop.ops.precision import Narrowable


@dataclass(frozen=True)
class AnyMatMul(Op):
    """What all matrix products share."""

    def define(self, *inputs: Tensor) -> Tensor:
        a, b = inputs
        require_one_type(inputs)
        fits = min(a.rank, b.rank) >= 2 and equals(a.shape[-1], b.shape[-2])
        require(fits, f"{a.type} cannot be multiplied by {b.type}")

        def product(i: Indices, r: Indices) -> Expr:
            return a.broadcast((*i[:-1], r[0])) * b.broadcast((*i[:-2], r[0], i[-1]))

        shape = (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
        return reduce("sum", shape, a.shape[-1:], product)

    def flops(self, *inputs: TensorType) -> int:
        return 2 * self.output_type(*inputs).size * inputs[0].shape[-1]


@dataclass(frozen=True)
class MatMul(AnyMatMul, Narrowable):
    """Inputs: a (*batch, rows, depth) and b (*batch, depth, columns). Batch axes broadcast."""

    kind: ClassVar[str] = "matmul"

    whole_numbers: bool = False  # whether the floats hold small integers, whose sums must come out exactly

    @property
    def is_exact(self) -> bool:
        return self.whole_numbers
