"""From fractional coordinates along one axis to tables of the pixels around each, and of their weights.

Resizing and sampling read only these tables, which are constants wherever the coordinates are.
"""

from abc import ABC
from dataclasses import dataclass, field
from math import ceil
from typing import ClassVar, Literal, TypeAlias

from strop.ir.dtypes import INDEX, INT32
from strop.ir.expr import Expr, apply, cast, clamp, constant, maximum, minimum, where, within
from strop.ir.sizes import Dim, greatest
from strop.ir.tensor import Indices, Tensor, compute
from strop.ops.base import Op
from strop.ops.indexing import require_source
from strop.ops.reduction import reduce_axes

Filter: TypeAlias = Literal["nearest", "linear", "cubic"]
# Beyond the ends: -1; the end pixel; mirrored about the end pixel's centre; mirrored about its outer side.
Outside: TypeAlias = Literal["marked", "edge", "reflect", "symmetric"]

RADIUS = {"nearest": 0, "linear": 1, "cubic": 2}  # in pixels
_FARTHEST = 2.0**40  # so that an infinite coordinate is merely outside


@dataclass(frozen=True)
class _Taps(Op, ABC):
    """Input: coordinates, in pixels. The output has a further axis, of taps."""

    extent: Dim
    filter: Filter
    widening: float = 1.0  # of the filter, against aliasing
    open_radius: Dim = field(default=0, kw_only=True)  # of the widened filter, if open sizes decide the widening

    @property
    def taps(self) -> Dim:
        radius = self.open_radius or ceil(RADIUS[self.filter] * self.widening)
        return 2 * radius or 1

    def locate(self, coordinates: Tensor, i: Indices) -> tuple[Expr, Expr]:
        """Return a tap's pixel, and its distance from the coordinate."""
        require_source(self.extent, coordinates.type.size, "an empty axis cannot be sampled")
        at = clamp(coordinates[i[:-1]], -_FARTHEST, _FARTHEST)
        whole = apply("round" if self.filter == "nearest" else "floor", at)
        step = i[-1] - (self.taps - 1) // 2
        return cast(whole, INDEX) + step, apply("abs", cast(step, at.dtype) - (at - whole))


@dataclass(frozen=True)
class TapIndices(_Taps):
    kind: ClassVar[str] = "tap_indices"

    outside: Outside = "edge"

    def define(self, *inputs: Tensor) -> Tensor:
        (at,) = inputs
        return compute((*at.shape, self.taps), lambda i: cast(self._inside(self.locate(at, i)[0]), INT32))

    def _inside(self, pixel: Expr) -> Expr:
        if self.outside == "marked":
            return where(within(pixel, self.extent), pixel, -1)
        if self.outside == "edge" or self.extent == 1:
            return clamp(pixel, 0, self.extent - 1)
        if self.outside == "symmetric":
            period = greatest(2 * self.extent, 1)
            return minimum(pixel % period, period - 1 - pixel % period)
        period = greatest(2 * (self.extent - 1), 1)
        return minimum(pixel % period, period - pixel % period)


@dataclass(frozen=True)
class TapWeights(_Taps):
    """With an `open_radius`, a second input holds the inverse of the widening."""

    kind: ClassVar[str] = "tap_weights"

    cubic_slope: float = -0.75  # of Keys's filter, one pixel from its centre
    exclude_outside: bool = False

    def define(self, *inputs: Tensor) -> Tensor:
        at = inputs[0]
        narrowing = inputs[1][()] if self.open_radius else 1 / self.widening

        def weight(i: Indices) -> Expr:
            pixel, distance = self.locate(at, i)
            value = self._response(distance * narrowing)
            return where(within(pixel, self.extent), value, 0) if self.exclude_outside else value

        weights = compute((*at.shape, self.taps), weight)
        if self.widening == 1 and not self.open_radius and not self.exclude_outside:
            return weights
        total = reduce_axes("sum", weights, (at.rank,))
        return compute(weights.shape, lambda i: weights[i] / total[i])

    def _response(self, distance: Expr) -> Expr:
        if self.filter == "nearest":
            return constant(1, distance.dtype)
        if self.filter == "linear":
            return maximum(1 - distance, 0)
        a = self.cubic_slope
        d = minimum(distance, 2)
        return where(d < 1, (d * (a + 2) - (a + 3)) * d * d + 1, (d - 1) * (d - 2) * (d - 2) * a)
