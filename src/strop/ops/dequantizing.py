"""Float operators that read a quantised tensor in place, so that no float copy of it is stored.

Their inputs are the integers, then their scale, then their zero point. The last two are scalars.
They are no subclasses of `Softmax` and `Normalize`, so code that is written for those never meets integers.
"""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.tensor import Tensor
from strop.ops.base import Op, require
from strop.ops.elementwise import Elementwise
from strop.ops.normalize import AnyNormalize
from strop.ops.reduction import AnySoftmax


@dataclass(frozen=True)
class Dequantizing(Op):
    """The operator of the next base class, on `(integers - zero) * scale`."""

    def define(self, *inputs: Tensor) -> Tensor:
        integers, scale, zero = inputs
        require(integers.dtype.is_integer, f"{self.kind} takes integers, not {integers.type}")
        require(not scale.rank and not zero.rank, f"{scale.type} and {zero.type} must be scalars")
        return super().define(Elementwise("dequantize").define(*inputs))  # type: ignore[safe-super]


@dataclass(frozen=True)
class DequantizingSoftmax(Dequantizing, AnySoftmax):
    kind: ClassVar[str] = "dequantizing_softmax"


@dataclass(frozen=True)
class DequantizingNormalize(Dequantizing, AnyNormalize):
    kind: ClassVar[str] = "dequantizing_normalize"
