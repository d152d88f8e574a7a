"""Resampling. Coordinate conventions live in tables, so one operator serves them all."""

from dataclasses import dataclass
from typing import ClassVar

from strop.ir.expr import Expr, Index, fma
from strop.ir.tensor import Indices, Shape, Tensor, compute, reduce
from strop.ops.base import Op, require, require_one_type
from strop.ops.indexing import data_index

_MOST_UNROLLED = 4  # taps


@dataclass(frozen=True)
class Repeat(Op):
    """Each element, `factors[axis]` times over along each axis."""

    kind: ClassVar[str] = "repeat"

    factors: Shape

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        require(len(self.factors) == x.rank and all(self.factors), f"factors {list(self.factors)} do not fit {x.type}")
        shape = [size * factor for size, factor in zip(x.shape, self.factors)]
        return compute(shape, lambda i: x[[at // factor for at, factor in zip(i, self.factors)]], self.kind)


@dataclass(frozen=True)
class Interpolate(Op):
    """Inputs: x, then indices and weights, both (positions, taps).

    Along `axis`, output `p` is the sum over taps `t` of `x[indices[p, t]] * weights[p, t]`.
    """

    kind: ClassVar[str] = "interpolate"

    axis: int

    def define(self, *inputs: Tensor) -> Tensor:
        x, indices, weights = inputs
        axis = self.axis
        require_one_type((x, weights))
        require(0 <= axis < x.rank and x.shape[axis] > 0, f"{x.type} has nothing along axis {axis}")
        fits = indices.rank == 2 and indices.shape == weights.shape and indices.shape[1] > 0
        require(fits, f"indices {indices.type} and weights {weights.type} must be tables of one shape")
        positions, taps = indices.shape

        def sample(i: Indices, tap: Index) -> Expr:
            return x[*i[:axis], data_index(indices[i[axis], tap], x.shape[axis]), *i[axis + 1 :]]

        def element(i: Indices) -> Expr:
            total = sample(i, 0) * weights[i[axis], 0]
            for tap in range(1, taps):
                total = fma(sample(i, tap), weights[i[axis], tap], total)
            return total

        shape = (*x.shape[:axis], positions, *x.shape[axis + 1 :])
        if taps > _MOST_UNROLLED:
            return reduce("sum", shape, (taps,), lambda i, r: sample(i, r[0]) * weights[i[axis], r[0]], self.kind)
        return compute(shape, element, self.kind)
