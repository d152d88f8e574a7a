"""Max, sum and average pooling, in any number of dimensions."""

from abc import ABC
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import Expr, all_of, cast, constant, equal, maximum, minimum, ravel, unravel, where, within
from strop.ir.loops import ceil_div
from strop.ir.sizes import Dim, indicator
from strop.ir.tensor import Indices, Reducer, Shape, Tensor, TensorType, compute, identity, reduce
from strop.ops.base import require
from strop.ops.window import Windowed


@dataclass(frozen=True)
class Pool(Windowed, ABC):
    reducer: ClassVar[Reducer]

    kernel: Shape
    ceil_mode: bool = False  # keep a last window that overhangs the padding, unless it begins there

    def finish(self, total: Expr, position: Indices, spatial: Shape) -> Expr:
        """Return the output at `position`, from the reduction of its window."""
        return total

    def positions(self, spatial: Shape, kernel: Shape) -> Shape:
        if not self.ceil_mode:
            return super().positions(spatial, kernel)
        counts = []
        axes = zip(spatial, self.padded_extents(spatial), self.reach(kernel), self.strides, self.pads)
        for size, padded, reach, stride, pad in axes:
            count = ceil_div(padded - reach, stride) + 1
            last_begins_in_padding = (count - 1) * stride >= size + pad
            counts.append(count - indicator(last_begins_in_padding))
            require(counts[-1] > 0, f"a window of {list(kernel)} does not fit an input of {list(spatial)}")
        return tuple(counts)

    def define(self, *inputs: Tensor) -> Tensor:
        (x,) = inputs
        self.check_geometry(x, self.kernel)
        counts = self.positions(x.shape[2:], self.kernel)
        covered = tuple((n - 1) * s + r for n, s, r in zip(counts, self.strides, self.reach(self.kernel)))
        kept = compute((*x.shape[:2], *self.kept_extents(x.shape[2:])), lambda i: x[i], "kept")
        padded = self.pad(kept, identity(self.reducer, x.dtype), covered)
        shape = (*x.shape[:2], *counts)
        totals = reduce(self.reducer, shape, self.kernel, lambda i, r: padded[*i[:2], *self.taps(i[2:], r)])
        return compute(shape, lambda i: self.finish(totals[i], i[2:], x.shape[2:]))

    def flops(self, *inputs: TensorType) -> int:
        return self.output_type(*inputs).size * prod(self.kernel)


@dataclass(frozen=True)
class MaxPool(Pool):
    """The largest element of each window. A window that holds a NaN gives NaN."""

    kind: ClassVar[str] = "max_pool"
    reducer: ClassVar[Reducer] = "max_or_nan"


@dataclass(frozen=True)
class MaxPoolIndices(Windowed):
    """Inputs: x and its maxima. Where in the flattened x each window first has its maximum; -1 if it is all padding."""

    kind: ClassVar[str] = "max_pool_indices"

    kernel: Shape
    column_major: bool = False  # how the spatial axes are flattened

    def define(self, *inputs: Tensor) -> Tensor:
        x, maxima = inputs
        self.check_geometry(x, self.kernel)
        spatial = x.shape[2:]
        pixels = prod(x.shape[2:])

        def candidate(i: Indices, r: Indices) -> Expr:
            at = [tap - pad for tap, pad in zip(self.taps(i[2:], r), self.pads)]
            element = x.padded((*i[:2], *at), 0)
            matches = equal(element, maxima[i]) | ~equal(element, element)  # a NaN is its window's maximum
            return cast(where(all_of(map(within, at, spatial)) & matches, ravel(at, spatial), pixels), INT64)

        first = reduce("min", maxima.shape, self.kernel, candidate)

        def position(i: Indices) -> Expr:
            pixel = cast(first[i], INDEX)
            if self.column_major:
                pixel = ravel(unravel(pixel, spatial)[::-1], spatial[::-1])
            return where(first[i] < pixels, cast(ravel(i[:2], x.shape[:2]) * pixels + pixel, INT64), -1)

        return compute(maxima.shape, position)


@dataclass(frozen=True)
class SumPool(Pool):
    kind: ClassVar[str] = "sum_pool"
    reducer: ClassVar[Reducer] = "sum"


@dataclass(frozen=True)
class AveragePool(Pool):
    """The mean of each window. With `count_pads`, the padding counts as zeros."""

    kind: ClassVar[str] = "average_pool"
    reducer: ClassVar[Reducer] = "sum"

    count_pads: bool = False

    def finish(self, total: Expr, position: Indices, spatial: Shape) -> Expr:
        count = constant(1)
        kept = self.kept_extents(spatial)
        for axis, (at, padded) in enumerate(zip(position, self.padded_extents(spatial))):
            low, high = (0, padded) if self.count_pads else (self.pads[axis], self.pads[axis] + kept[axis])
            first, end = taps_between(at * self.strides[axis], low, high, self.kernel[axis], self.dilations[axis])
            count *= maximum(end - first, 0)
        return total * (1 / cast(count, total.dtype))


def taps_between(origin: Expr, low: Dim, high: Dim, taps: int, dilation: int) -> tuple[Expr, Expr]:
    """Return the first tap and the end of the taps for which low <= origin + tap * dilation < high."""
    first = maximum((low - origin + dilation - 1) // dilation, 0)
    end = minimum((high - origin + dilation - 1) // dilation, taps)
    return first, end
