"""Reading an image at points that data names."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.dtypes import INDEX
from strop.ir.expr import Expr, cast
from strop.ir.tensor import Indices, Tensor, reduce
from strop.ops.base import Op, require, require_equal, require_one_type


@dataclass(frozen=True)
class SamplePoints(Op):
    """Inputs: x (batch, channels, *spatial), then indices and weights (batch, *points, taps) for each spatial axis.

    The output is (batch, channels, *points). A pixel outside x is 0.
    """

    kind: ClassVar[str] = "sample"
    prefers_channels_last: ClassVar[bool] = True

    def define(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        indices = inputs[1::2]
        weights = inputs[2::2]
        require_one_type((x, *weights))
        shape = indices[0].shape
        problem = f"the points do not fit {x.type}"
        require(len(indices) == len(weights) == x.rank - 2 == len(shape) - 2, problem)
        for table in inputs[1:]:
            require_equal(table.shape, (x.shape[0], *shape[1:]), problem)

        def term(i: Indices, r: Indices) -> Expr:
            entries = [(i[0], *i[2:], tap) for tap in r]
            weight = weights[0][entries[0]]
            for table, entry in zip(weights[1:], entries[1:]):
                weight *= table[entry]
            pixel = (cast(table[entry], INDEX) for table, entry in zip(indices, entries))
            return x.padded((*i[:2], *pixel), 0) * weight

        return reduce("sum", (*x.shape[:2], *shape[1:-1]), shape[-1:] * len(indices), term)
