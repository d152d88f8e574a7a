"""Resize a tensor, one axis at a time, from where each output position lies in the input.

Coordinates are computed in float32, as ONNX Runtime does: rounding decides which pixel is nearest.

    stretches = stretches_to_sizes(x, (2, 3), (64, 64))
    y = resize_filtered(g, x, scaled_coordinates(g, stretches, "half_pixel"), "linear")
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, require_dtype
from strop.graph.graph import Value
from strop.graph.limits import check_tensor
from strop.ir.dtypes import FLOAT32, FLOAT64, INT32
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.ops import Gather, Interpolate
from strop.ops.base import require
from strop.ops.resize import Repeat
from strop.ops.taps import Filter, TapIndices, TapWeights

_TIE = 1e-6  # a coordinate this close to halfway is taken to be halfway
ROUNDINGS = {  # a shift, and the function after it
    "round_prefer_floor": (-0.5 - _TIE, "ceil"),
    "round_prefer_ceil": (0.5 + _TIE, "floor"),
    "floor": (0, "floor"),
    "ceil": (0, "ceil"),
}


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    old: int
    new: int
    scale: np.float32

    def coordinates(self, mode: str) -> Array:
        """Return where each output position lies in the input."""
        at = np.arange(self.new, dtype=np.float32)
        match mode:
            case "align_corners" | "pytorch_half_pixel" if self.new == 1:
                return at
            case "align_corners":
                return at * (self.old - 1) / (self.new - 1)
            case "asymmetric":
                return at / self.scale
            case "tf_half_pixel_for_nn":
                return (at + 0.5) / self.scale
            case "half_pixel_symmetric":
                offset = self.old / 2 * (1 - self.new / (self.scale * self.old))
                return (offset + (at.astype(np.float64) + 0.5) / self.scale - 0.5).astype(np.float32)
        return (at + 0.5) / self.scale - 0.5


def _bounded(x: Value, stretches: list[Stretch]) -> list[Stretch]:
    """Refuse a result that is too large. It is done now, since coordinates are allocated before any node is made."""
    sizes = dict(enumerate(x.shape)) | {stretch.axis: stretch.new for stretch in stretches}
    check_tensor(TensorType(tuple(max(size, 1) for size in sizes.values()), x.dtype))
    return stretches


def stretches_by_scales(x: Value, axes: tuple[int, ...], scales: Array) -> list[Stretch]:
    fits = scales.size == len(axes) and bool(np.all((scales > 0) & np.isfinite(scales)))
    require(fits, f"scales {scales.tolist()} must be {len(axes)} positive numbers")
    pairs = zip(axes, scales.astype(np.float32).ravel())
    return _bounded(x, [Stretch(axis, x.shape[axis], int(x.shape[axis] * scale), scale) for axis, scale in pairs])


def stretches_to_sizes(
    x: Value, axes: tuple[int, ...], sizes: tuple[int, ...], policy: str = "stretch"
) -> list[Stretch]:
    """Stretch axes to these sizes. The policies "not_larger" and "not_smaller" keep the aspect ratio."""
    olds = [x.shape[axis] for axis in axes]
    fits = len(sizes) == len(axes) and all(new > 0 if old else new == 0 for old, new in zip(olds, sizes))
    require(fits, f"sizes {list(sizes)} do not fit axes {list(axes)} of {x.type}")
    scales = [np.float32(new / old if old else 1) for old, new in zip(olds, sizes)]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
        sizes = tuple(int(old * scale + 0.5) for old, scale in zip(olds, scales))
    return _bounded(x, list(map(Stretch, axes, olds, sizes, scales)))


Coordinates: TypeAlias = dict[Stretch, Value]  # for each axis that changes, where its new positions lie in the old


def scaled_coordinates(g: GraphBuilder, stretches: Sequence[Stretch], mode: str) -> Coordinates:
    """Spread the output over the whole input, by one of the modes of `Stretch.coordinates`."""
    return {stretch: g.constant(stretch.coordinates(mode)) for stretch in stretches if stretch.scale != 1}


def cropped_coordinates(g: GraphBuilder, stretches: Sequence[Stretch], roi: Value) -> Coordinates:
    """Spread the output over a region. `roi` holds each axis's start and then each one's end, from 0 to 1."""
    count = len(stretches)
    coordinates = {}
    known = g.contents(roi)
    roi = g.cast(roi, FLOAT32)
    for number, stretch in enumerate(stretches):
        is_whole = known is not None and known[number::count].tolist() == [0, 1]
        if not stretch.old or (is_whole and stretch.old == stretch.new):
            continue
        start, end = (g.slice(roi, {0: range(at, at + 1)}) for at in (number, count + number))
        # Position p lies p / last of the way from start to end. A single position lies halfway.
        positions = np.arange(stretch.new) if stretch.new > 1 else np.ones(stretch.new)
        last = stretch.new - 1 if stretch.new > 1 else 2
        along = g.apply("mul", g.apply("sub", end, start), g.constant(positions.astype(FLOAT32)))
        along = g.apply("div", g.apply("mul", along, stretch.old - 1), last)
        coordinates[stretch] = g.apply("add", along, g.apply("mul", start, stretch.old - 1))
    return coordinates


def fill_outside(g: GraphBuilder, y: Value, coordinates: Coordinates, value: float) -> Value:
    """Put `value` wherever a coordinate lies outside the input."""
    fill = g.cast(g.scalar(value, FLOAT32), y.dtype)
    for stretch, at in coordinates.items():
        inside = g.apply("equal", g.apply("clip", at, 0, stretch.old - 1), at)
        y = g.apply("where", g.reshape(inside, (stretch.new, *[1] * (len(y.shape) - stretch.axis - 1))), y, fill)
    return y


def _in_cheapest_order(coordinates: Coordinates) -> list[tuple[Stretch, Value]]:
    """Shrink before enlarging. The last axis may not be vectorised, so it is done while the tensor is smallest."""
    shrinking = sorted((s for s in coordinates if s.new <= s.old), key=lambda s: s.axis)
    growing = sorted((s for s in coordinates if s.new > s.old), key=lambda s: -s.axis)
    return [(stretch, coordinates[stretch]) for stretch in shrinking + growing]


def resize_nearest(g: GraphBuilder, x: Value, coordinates: Coordinates, rounding: str | None) -> Value:
    """Take the nearest pixel by one of `ROUNDINGS`. With none, round down when enlarging and up when shrinking."""
    factors = [1] * len(x.shape)
    for stretch, at in _in_cheapest_order(coordinates):
        shift, function = ROUNDINGS[rounding or ("ceil" if stretch.scale < 1 else "floor")]
        nearest = g.apply(function, g.apply("add", g.cast(at, FLOAT64), shift))
        indices = g.cast(g.apply("clip", nearest, 0, stretch.old - 1), INT32)
        factor = stretch.new // max(stretch.old, 1)
        known = g.contents(indices)
        if factor and known is not None and np.array_equal(known, np.arange(stretch.old).repeat(factor)):
            factors[stretch.axis] = factor
        else:
            x = g.emit(Gather(stretch.axis), x, indices)
    return g.emit(Repeat(tuple(factors)), x) if max(factors, default=1) > 1 else x


def resize_filtered(
    g: GraphBuilder,
    x: Value,
    coordinates: Coordinates,
    filter_: Filter,
    antialias: bool = False,
    exclude_outside: bool = False,
    cubic_coefficient: float = -0.75,
) -> Value:
    """Interpolate between pixels. Integers are rounded to the nearest at the end.

    antialias: widen the filter when shrinking.
    exclude_outside: give pixels beyond the edge no weight.
    """
    dtype = require_dtype(x, NUMBERS).dtype
    if dtype not in FLOATS and coordinates:
        x = g.cast(x, FLOAT32 if dtype.bytes <= 2 else FLOAT64)
    for stretch, at in _in_cheapest_order(coordinates):
        taps = (stretch.old, filter_, max(1 / float(stretch.scale), 1.0) if antialias else 1.0)
        indices = g.emit(TapIndices(*taps), at)
        weights = g.emit(TapWeights(*taps, cubic_coefficient, exclude_outside), g.cast(at, x.dtype))
        x = g.emit(Interpolate(stretch.axis), x, indices, weights)
    return x if x.dtype == dtype else g.cast(g.apply("round", x), dtype)
