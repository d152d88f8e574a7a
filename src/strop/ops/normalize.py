"""The core of layer, instance, group and RMS normalisation. Scale and bias are separate nodes."""

from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.expr import apply
from strop.ir.tensor import Shape, Tensor, TensorType, compute
from strop.ops.base import Op
from strop.ops.reduction import reduce_axes


@dataclass(frozen=True)
class AnyNormalize(Op):
    """What normalisations of floats and of quantised tensors share."""

    axes: Shape  # ascending; normalised together
    epsilon: float = 1e-5
    centred: bool = True

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        total = reduce_axes("sum", x, self.axes)
        count = prod(x.shape[axis] for axis in self.axes)
        deviation = compute(x.shape, lambda i: x[i] - total[i] / count) if self.centred else x
        squares = reduce_axes("sum", compute(x.shape, lambda i: deviation[i] * deviation[i]), self.axes)
        return compute(x.shape, lambda i: deviation[i] * (1 / apply("sqrt", squares[i] / count + self.epsilon)))

    def flops(self, *inputs: TensorType) -> int:
        return 5 * inputs[0].size


@dataclass(frozen=True)
class Normalize(AnyNormalize):
    """(x - mean) / sqrt(variance + epsilon). If not `centred`, the mean is taken to be 0."""

    kind: ClassVar[str] = "normalize"
