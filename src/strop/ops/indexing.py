"""Operators that pick elements by a rule that no view can show."""

from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias

from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import Expr, all_of, cast, clamp, minimum, ravel, where
from strop.ir.sizes import Dim, greatest, least, maybe
from strop.ir.tensor import Indices, Shape, Tensor, TensorType, compute, reduce
from strop.ops.base import Op, require, require_equal, require_one_type

PadMode: TypeAlias = Literal["constant", "reflect", "edge", "wrap"]


def data_index(value: Expr, extent: Dim) -> Expr:
    """Make an index that was read from a tensor safe. A negative one counts from the end, and any is clamped."""
    index = cast(value, INDEX)
    return clamp(where(index < 0, index + extent, index), 0, extent - 1)


def require_source(extent: Dim, count: Dim, problem: str) -> None:
    """Require that an axis from which `count` elements are taken is not empty, unless that count is 0."""
    require(least(count, 1) <= extent, problem)


@dataclass(frozen=True)
class AnyOutside(Op):
    """Whether any index lies outside -extent to extent - 1. Several extents go with the last axis."""

    kind: ClassVar[str] = "any_outside"

    extents: Shape
    wraps: bool = True  # if not, indices start at `first`
    first: Dim = 0

    def define(self, *inputs: Tensor) -> Tensor:
        (indices,) = inputs
        is_one = len(self.extents) == 1
        require(is_one or indices.shape[-1:] == (len(self.extents),), f"{indices.type} are not indices of that rank")

        def is_outside(_: Indices, r: Indices) -> Expr:
            values = [cast(indices[r if is_one else (*r, at)], INT64) for at in range(len(self.extents))]
            lows = [-extent if self.wraps else self.first for extent in self.extents]
            return ~all_of((at >= low) & (at < extent) for at, low, extent in zip(values, lows, self.extents))

        return reduce("max", (), indices.shape if is_one else indices.shape[:-1], is_outside)


@dataclass(frozen=True)
class Gather(Op):
    """Inputs: x and indices, whose axes take the place of `axis`."""

    kind: ClassVar[str] = "gather"

    axis: int

    def define(self, *inputs: Tensor) -> Tensor:
        x, indices = inputs
        axis = self.axis
        end = self.axis + indices.rank
        require(0 <= axis < x.rank, f"{x.type} has no axis {axis}")
        require(indices.dtype.is_integer, f"indices must be integers, not {indices.dtype}")
        require_source(x.shape[axis], indices.type.size, f"axis {axis} of {x.type} is empty")

        def element(i: Indices) -> Expr:
            return x[*i[:axis], data_index(indices[i[axis:end]], x.shape[axis]), *i[end:]]

        return compute((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), element, self.kind)

    def flops(self, *inputs: TensorType) -> int:
        return self.output_type(*inputs).size


@dataclass(frozen=True)
class GatherElements(Op):
    """Inputs: x and indices of the same rank, each of which replaces its own position along `axis`."""

    kind: ClassVar[str] = "gather_elements"

    axis: int

    def define(self, *inputs: Tensor) -> Tensor:
        x, indices = inputs
        axis = self.axis
        problem = f"the indices {indices.type} do not fit {x.type}"
        require(0 <= axis < x.rank == indices.rank, problem)
        for other, (count, size) in enumerate(zip(indices.shape, x.shape)):
            require(other == axis or count <= size, problem)
        require_source(x.shape[axis], indices.type.size, f"axis {axis} of {x.type} is empty")
        return compute(indices.shape, lambda i: x[*i[:axis], data_index(indices[i], x.shape[axis]), *i[axis + 1 :]])


def _point(indices: Tensor, at: Indices, extents: Shape) -> Indices:
    """Return the index that lies along the last axis of `indices`."""
    for extent in extents:
        require_source(extent, indices.type.size, f"shape {list(extents)} has no element to index")
    return tuple(data_index(indices[*at, axis], extent) for axis, extent in enumerate(extents))


@dataclass(frozen=True)
class GatherPoints(Op):
    """Inputs: x (*batch, *indexed, *rest) and indices (*batch, *points, len(indexed)).

    The output is (*batch, *points, *rest).
    """

    kind: ClassVar[str] = "gather_points"

    batch_axes: int = 0

    def define(self, *inputs: Tensor) -> Tensor:
        x, indices = inputs
        batch = self.batch_axes
        problem = f"the indices {indices.type} do not fit {x.type}"
        require(0 <= batch < indices.rank and batch + indices.shape[-1] <= x.rank, problem)
        require_equal(x.shape[:batch], indices.shape[:batch], problem)
        outer = indices.rank - 1
        end = batch + indices.shape[-1]

        def element(i: Indices) -> Expr:
            return x[*i[:batch], *_point(indices, i[:outer], x.shape[batch:end]), *i[outer:]]

        return compute((*indices.shape[:-1], *x.shape[end:]), element, self.kind)


@dataclass(frozen=True)
class RavelIndices(Op):
    """The row-major position in `extents` of each index along the input's last axis."""

    kind: ClassVar[str] = "ravel_indices"

    extents: Shape

    def define(self, *inputs: Tensor) -> Tensor:
        (indices,) = inputs
        extents = self.extents
        require(indices.shape[-1:] == (len(extents),), f"{indices.type} are not indices into {list(extents)}")
        return compute(indices.shape[:-1], lambda i: cast(ravel(_point(indices, i, extents), extents), INT64))


@dataclass(frozen=True)
class Pad(Op):
    """Inputs: x and, in constant mode, the scalar to fill with."""

    kind: ClassVar[str] = "pad"

    pads: Shape  # the start of every axis, then the end of every one; none is negative
    mode: PadMode = "constant"

    def define(self, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        require_one_type(inputs)
        fits = len(self.pads) == 2 * x.rank and all(maybe(pad >= 0) for pad in self.pads)
        require(fits, f"pads {list(self.pads)} do not fit {x.type}")
        shape = tuple(map(sum, zip(x.shape, self.pads, self.pads[x.rank :])))
        if self.mode != "constant":
            for old, new in zip(x.shape, shape):
                require_source(old, new, f"an empty axis of {x.type} has nothing to repeat in {self.mode} mode")

        def element(i: Indices) -> Expr:
            at = [index - pad for index, pad in zip(i, self.pads)]
            if self.mode == "constant":
                return x.padded(at, inputs[1][()])
            return x[[a if old == new else self._inside(a, old) for a, old, new in zip(at, x.shape, shape)]]

        return compute(shape, element, self.kind)

    def _inside(self, index: Expr, extent: Dim) -> Expr:
        if self.mode == "edge" or extent == 1:
            return clamp(index, 0, extent - 1)
        if self.mode == "wrap":
            return index % extent
        period = greatest(2 * (extent - 1), 1)
        return minimum(index % period, period - index % period)
