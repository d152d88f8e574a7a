"""What dynamic quantisation finds out about a tensor before it rounds it."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import FLOAT32, UINT8
from strop.ir.expr import Expr, apply, equal, maximum, minimum, where
from strop.ir.tensor import Indices, Tensor, TensorType, compute, reduce
from strop.ops.base import Op, require


@dataclass(frozen=True)
class QuantizationParameters(Op):
    """The scale and the zero point with which uint8 covers all of a tensor and 0, as two floats.

    The scale is 1 if the tensor is empty or all zeros, and NaN if any element is.
    """

    kind: ClassVar[str] = "quantization_parameters"

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        require(x.dtype == FLOAT32, f"dynamic quantisation takes float32, not {x.type}")

        def on_each_side(i: Indices, r: Indices) -> Expr:
            element = x.broadcast(r)
            return where(i[0] < 1, -element, element)

        peaks = reduce("max_or_nan", (2,), x.shape or (1,), on_each_side)
        scale, zero = parameters_for(-maximum(peaks[0], 0), maximum(peaks[1], 0))
        return compute((2,), lambda i: where(i[0] < 1, scale, zero))

    def flops(self, *inputs: TensorType) -> int:
        return 2 * max(inputs[0].size, 1)


def parameters_for(low: Expr, high: Expr) -> tuple[Expr, Expr]:
    """Return the scale and the zero point for a range that includes 0."""
    scale = where(equal(high, low), 1, (high - low) / UINT8.max)
    zero = maximum(0, apply("round", -low / scale))  # 0 for NaN
    return scale, minimum(zero, UINT8.max)
