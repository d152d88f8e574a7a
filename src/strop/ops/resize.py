"""Resampling. Coordinate conventions live in tables, so one operator serves them all."""

from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from strop.ir.dtypes import FLOAT32, FLOAT64
from strop.ir.expr import Expr, Index, cast, constant, equal, fma, where
from strop.ir.sizes import Dim, greatest, is_open
from strop.ir.tensor import Indices, Shape, Tensor, compute, reduce
from strop.ops.base import Op, require, require_equal, require_one_type
from strop.ops.indexing import data_index, require_source

CoordinateMode: TypeAlias = Literal[
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_half_pixel_for_nn"
]

_MOST_UNROLLED = 4  # taps


@dataclass(frozen=True)
class SourceCoordinates(Op):
    """Where each of `new` positions lies among `old` ones. Input: the scale from old to new, a float32 scalar.

    It rounds at the same steps as ONNX Runtime does, since rounding decides which pixel is nearest.
    """

    kind: ClassVar[str] = "source_coordinates"

    old: Dim
    new: Dim
    mode: CoordinateMode

    def define(self, *inputs: Tensor) -> Tensor:
        (scale,) = inputs

        def element(i: Indices) -> Expr:
            at = cast(i[0], FLOAT32)
            return where(equal(scale[()], 1), at, self._scaled(at, scale[()]))

        return compute((self.new,), element, self.kind)

    def _scaled(self, at: Expr, scale: Expr) -> Expr:
        match self.mode:
            case "align_corners":
                return at * (self.old - 1) / greatest(self.new - 1, 1)
            case "asymmetric":
                return at / scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / scale
            case "pytorch_half_pixel":
                return where(constant(self.new) > 1, (at + 0.5) / scale - 0.5, 0)
            case "half_pixel_symmetric":
                old = constant(self.old, FLOAT32)
                offset = old / 2 * (1 - self.new / (scale * old))
                return cast(cast(offset, FLOAT64) + (cast(at, FLOAT64) + 0.5) / cast(scale, FLOAT64) - 0.5, FLOAT32)
        return (at + 0.5) / scale - 0.5


@dataclass(frozen=True)
class RepeatElements(Op):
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
        problem = f"indices {indices.type} and weights {weights.type} must be tables of one shape"
        require_equal(indices.shape, weights.shape, problem)
        require(indices.rank == 2 and indices.shape[1] != 0, problem)
        positions, taps = indices.shape
        require(0 <= axis < x.rank, f"{x.type} has no axis {axis}")
        require_source(x.shape[axis], positions, f"{x.type} has nothing along axis {axis}")

        def sample(i: Indices, tap: Index) -> Expr:
            return x[*i[:axis], data_index(indices[i[axis], tap], x.shape[axis]), *i[axis + 1 :]]

        def element(i: Indices) -> Expr:
            total = sample(i, 0) * weights[i[axis], 0]
            for tap in range(1, taps):
                total = fma(sample(i, tap), weights[i[axis], tap], total)
            return total

        shape = (*x.shape[:axis], positions, *x.shape[axis + 1 :])
        if is_open(taps) or taps > _MOST_UNROLLED:
            return reduce("sum", shape, (taps,), lambda i, r: sample(i, r[0]) * weights[i[axis], r[0]], self.kind)
        return compute(shape, element, self.kind)
