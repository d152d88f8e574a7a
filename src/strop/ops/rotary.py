"""Rotary position embedding."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.expr import Expr, minimum, where
from strop.ir.tensor import Indices, Tensor, compute
from strop.ops.base import Op, broadcast_shapes, require, require_one_type


@dataclass(frozen=True)
class Rotate(Op):
    """Rotate pairs of features: `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`. Further features stay.

    Inputs: x (*rows, features), then cosines and sines whose rows broadcast to those of x. A row of each has a value
    for each pair, or one for each feature of a pair.
    """

    kind: ClassVar[str] = "rotate"

    pairs: int
    interleaved: bool = False  # whether a feature is paired with its neighbour, or with the one `pairs` further on

    def define(self, *inputs: Tensor) -> Tensor:
        x, cos, sin = inputs
        require_one_type(inputs)
        width = 2 * self.pairs
        require(x.rank > 0 and 0 < width <= x.shape[-1], f"{x.type} does not hold {self.pairs} pairs of features")
        for table in (cos, sin):
            fits = table.shape[-1:] in ((self.pairs,), (width,))
            fits = fits and broadcast_shapes(x.shape[:-1], table.shape[:-1]) == x.shape[:-1]
            require(fits, f"the angles {table.type} do not fit {x.type}")

        def element(i: Indices) -> Expr:
            *row, feature = i
            at = minimum(feature, width - 1)
            pair, side = (at // 2, at % 2) if self.interleaved else (at % self.pairs, at // self.pairs)
            partner = x[(*row, at + (1 - 2 * side) * (1 if self.interleaved else self.pairs))]
            cosine, sine = (table.broadcast((*row, at if table.shape[-1] == width else pair)) for table in (cos, sin))
            rotated = x[i] * cosine + where(side < 1, -partner, partner) * sine
            return where(feature < width, rotated, x[i])

        return compute(x.shape, element, self.kind)
