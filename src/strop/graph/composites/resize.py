"""Resize a tensor, one axis at a time, from where each output position lies in the input.

Coordinates are computed in float32, as ONNX Runtime does: rounding decides which pixel is nearest. They are one vector
for each axis, which is a constant if the sizes are fixed, and is otherwise computed in each run.

    stretches = stretches_to_sizes(g, x, (2, 3), (64, 64))
    y = resize_filtered(g, x, scaled_coordinates(g, stretches, "half_pixel"), "linear")
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import TypeAlias

import numpy as np

from strop.graph.builder import FLOATS, NUMBERS, GraphBuilder, require_dtype
from strop.graph.composites.control import branch, flag
from strop.graph.graph import Node, Value
from strop.graph.limits import check_tensor
from strop.ir.dtypes import FLOAT32, FLOAT64, INT32, INT64
from strop.ir.sizes import Dim, equals, exact_quotient, greatest, indicator, is_open, nominal
from strop.ir.tensor import Shape, TensorType
from strop.ops import Gather, Interpolate, Reduce
from strop.ops.base import require
from strop.ops.indexing import require_source
from strop.ops.resize import CoordinateMode, RepeatElements, SourceCoordinates
from strop.ops.taps import RADIUS, Filter, TapIndices, TapWeights

_TIE = 1e-6  # a coordinate this close to halfway is taken to be halfway
ROUNDINGS = {  # a shift, and the function after it
    "round_prefer_floor": (-0.5 - _TIE, "ceil"),
    "round_prefer_ceil": (0.5 + _TIE, "floor"),
    "floor": (0, "floor"),
    "ceil": (0, "ceil"),
}
_IMAGE_AXES = 2
_SHORT_AXIS = 3  # pixels: the first, the last, and one that stands for all between them


@dataclass(frozen=True)
class Stretch:
    """What happens to one axis."""

    axis: int
    old: Dim
    new: Dim
    scale: float | Value  # rounded to float32; a scalar of the graph if only a run knows it


def _scale_of(g: GraphBuilder, scalar: Value) -> float | Value:
    known = g.contents(scalar)
    return scalar if known is None else float(known)


def _scalar(g: GraphBuilder, scale: float | Value) -> Value:
    return scale if isinstance(scale, Value) else g.scalar(scale, FLOAT32)


def usual_size(x: Value, axis: int) -> Dim:
    """Guess what becomes of an axis: the batch and the channels stay, and the others double."""
    return x.shape[axis] * (2 if axis >= 2 else 1)


def _scaled_size(g: GraphBuilder, x: Value, axis: int, scale: Value, rounds_to_nearest: bool = False) -> Dim:
    product = g.apply("mul", g.sizes(x.shape[axis], FLOAT32), scale)
    rounded = g.cast(g.apply("add", product, 0.5) if rounds_to_nearest else product, INT64)
    role = f"new size of axis {axis}"
    (new,) = g.shortened(g.read_sizes(rounded, role, usual_size(x, axis)), role)
    return new


def _scale_between(g: GraphBuilder, old: Dim, new: Dim) -> Value:
    """Return `new / old`, which is a number wherever one is a multiple of the other. It is 1 for an empty axis."""
    growth = exact_quotient(new, old)
    if growth and not is_open(growth):
        return g.scalar(growth, FLOAT32)
    shrinkage = exact_quotient(old, new)
    if shrinkage and not is_open(shrinkage):
        return g.scalar(1 / shrinkage, FLOAT32)
    return g.cast(g.apply("div", g.sizes(greatest(new, 1), FLOAT64), greatest(old, 1)), FLOAT32)


def _bounded(x: Value, stretches: list[Stretch]) -> list[Stretch]:
    """Refuse a result that is too large, before its coordinates are computed."""
    sizes = dict(enumerate(x.shape)) | {stretch.axis: stretch.new for stretch in stretches}
    check_tensor(TensorType(tuple(size or 1 for size in sizes.values()), x.dtype))
    return stretches


def stretches_by_scales(g: GraphBuilder, x: Value, axes: Shape, scales: Value) -> list[Stretch]:
    """Stretch axes by a vector of scales."""
    known = g.known_elements(scales)
    fits = len(known) == len(axes) and all(0 < scale < math.inf for scale in known if isinstance(scale, int | float))
    words = ", ".join("?" if scale is None else str(scale) for scale in known)
    require(fits, f"scales [{words}] must be {len(axes)} positive numbers")
    stretches = []
    for position, (axis, formula) in enumerate(zip(axes, known)):
        if formula is None:
            scale = g.cast(g.pick(g.reshape(scales, (len(axes),)), 0, position), FLOAT32)
            is_positive = g.apply("less", g.scalar(0, FLOAT32), scale)
            g.check(g.apply("not", is_positive), "scales must be positive. Check the inputs that decide them")
        else:
            scale = g.scalar(formula, FLOAT32)
        stretches.append(Stretch(axis, x.shape[axis], _scaled_size(g, x, axis, scale), _scale_of(g, scale)))
    return _bounded(x, stretches)


def stretches_to_sizes(g: GraphBuilder, x: Value, axes: Shape, sizes: Shape, policy: str = "stretch") -> list[Stretch]:
    """Stretch axes to these sizes. The policies "not_larger" and "not_smaller" keep the aspect ratio."""
    olds = [x.shape[axis] for axis in axes]
    problem = f"sizes {list(sizes)} do not fit axes {list(axes)} of {x.type}"
    require(len(sizes) == len(axes), problem)
    for old, new in zip(olds, sizes):  # both are empty, or neither is
        require_source(new, old, problem)
        require_source(old, new, problem)
    scales = [_scale_between(g, old, new) for old, new in zip(olds, sizes)]
    if policy != "stretch":
        common = reduce(partial(g.apply, "min" if policy == "not_larger" else "max"), scales)
        scales = [common] * len(axes)
        sizes = tuple(_scaled_size(g, x, axis, common, rounds_to_nearest=True) for axis in axes)
    return _bounded(x, list(map(Stretch, axes, olds, sizes, [_scale_of(g, scale) for scale in scales])))


Coordinates: TypeAlias = dict[Stretch, Value]  # for each axis that changes, where its new positions lie in the old
_Resampler: TypeAlias = Callable[[GraphBuilder, Value, Value], Value]  # gets a tensor, and one axis's coordinates


def scaled_coordinates(g: GraphBuilder, stretches: Sequence[Stretch], mode: CoordinateMode) -> Coordinates:
    """Spread the output over the whole input."""
    return {
        stretch: g.emit(SourceCoordinates(stretch.old, stretch.new, mode), _scalar(g, stretch.scale))
        for stretch in stretches
        if stretch.scale != 1
    }


def cropped_coordinates(g: GraphBuilder, stretches: Sequence[Stretch], roi: Value) -> Coordinates:
    """Spread the output over a region. `roi` holds each axis's start and then each one's end, from 0 to 1."""
    count = len(stretches)
    coordinates = {}
    known = g.contents(roi)
    roi = g.cast(roi, FLOAT32)
    for number, stretch in enumerate(stretches):
        is_whole = known is not None and known[number::count].tolist() == [0, 1]
        if stretch.old == 0 or (is_whole and stretch.old == stretch.new):
            continue
        start, end = (g.slice(roi, {0: range(at, at + 1)}) for at in (number, count + number))
        # Position p lies p / last of the way from start to end. A single position lies halfway.
        if_single = indicator(stretch.new <= 1)
        positions = g.positions(stretch.new, start=if_single)
        last = stretch.new - 1 + 2 * if_single
        along = g.apply("mul", g.apply("sub", end, start), g.cast(positions, FLOAT32))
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
    shrinking = sorted((s for s in coordinates if nominal(s.new) <= nominal(s.old)), key=lambda s: s.axis)
    growing = sorted((s for s in coordinates if s not in shrinking), key=lambda s: -s.axis)
    return [(stretch, coordinates[stretch]) for stretch in shrinking + growing]


def _along(g: GraphBuilder, x: Value, coordinates: Coordinates, stretch: Stretch, resample: _Resampler) -> Value:
    """Resample one axis. Where data leaves it open which axes change, a run skips each that does not.

    That saves a pass over the tensor, and keeps one sample's NaN, times a weight of 0, out of the next sample.
    """
    at = coordinates[stretch]
    undecided = [each for each, its in coordinates.items() if g.source(its) or g.depends_on_data(each.new)]
    if len(undecided) <= _IMAGE_AXES or stretch not in undecided or not g.facts.maybe(equals(stretch.new, stretch.old)):
        return resample(g, x, at)
    moves = g.apply("not", g.apply("equal", at, g.cast(g.positions(stretch.new), FLOAT32)))
    has_new_size = g.apply("not", g.apply("equal", g.sizes(stretch.new), stretch.old))
    changes = g.apply("or", g.emit(Reduce("max", (0,)), moves), has_new_size)

    def resampled(inner: GraphBuilder) -> list[Value]:
        return [resample(inner, inner.capture(x), inner.capture(at))]

    def unchanged(inner: GraphBuilder) -> list[Value]:
        inner.require(equals(stretch.new, stretch.old), "the axis changes its size")
        return [x]

    (y,) = branch(g, flag(g, changes), resampled, unchanged)
    return y


def resize_nearest(g: GraphBuilder, x: Value, coordinates: Coordinates, rounding: str | None) -> Value:
    """Take the nearest pixel by one of `ROUNDINGS`. With none, round down when enlarging and up when shrinking."""
    factors = [1] * len(x.shape)
    for stretch, at in _in_cheapest_order(coordinates):
        factor = _repeats(g, stretch, at, rounding)
        if factor:
            factors[stretch.axis] = factor
        else:
            x = _along(g, x, coordinates, stretch, partial(_take_nearest, stretch, rounding))
    return g.emit(RepeatElements(tuple(factors)), x) if max(factors, default=1) > 1 else x


def _take_nearest(stretch: Stretch, rounding: str | None, g: GraphBuilder, x: Value, at: Value) -> Value:
    return g.emit(Gather(stretch.axis), x, _nearest_pixels(g, stretch, at, rounding))


def _nearest_pixels(g: GraphBuilder, stretch: Stretch, at: Value, rounding: str | None) -> Value:
    def rounded(name: str) -> Value:
        shift, function = ROUNDINGS[name]
        return g.apply(function, g.apply("add", g.cast(at, FLOAT64), shift))

    if rounding:
        nearest = rounded(rounding)
    elif isinstance(stretch.scale, Value):
        is_shrinking = g.apply("less", g.capture(stretch.scale), 1)
        nearest = g.apply("where", is_shrinking, rounded("ceil"), rounded("floor"))
    else:
        nearest = rounded("ceil" if stretch.scale < 1 else "floor")
    return g.cast(g.apply("clip", nearest, 0, stretch.old - 1), INT32)


def _repeats(g: GraphBuilder, stretch: Stretch, at: Value, rounding: str | None) -> int | None:
    """Return how often each pixel is repeated, if that is all that happens along the axis."""
    factor = exact_quotient(stretch.new, stretch.old)
    if not factor or is_open(factor):
        return None
    if is_open(stretch.old):
        op = at.op if isinstance(at, Node) else None
        if not isinstance(op, SourceCoordinates) or op.mode == "align_corners" or stretch.scale != factor:
            return None
        # In the other modes, `factor` positions further on is exactly one pixel further on, at any size.
        stretch = replace(stretch, old=_SHORT_AXIS, new=_SHORT_AXIS * factor)
        at = scaled_coordinates(g, [stretch], op.mode)[stretch]
    pixels = g.contents(_nearest_pixels(g, stretch, at, rounding))
    return factor if pixels is not None and np.array_equal(pixels, np.arange(stretch.old).repeat(factor)) else None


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

    def interpolate(stretch: Stretch, g: GraphBuilder, x: Value, at: Value) -> Value:
        widening = 1.0
        open_radius: Dim = 0
        narrowing = []
        if antialias and isinstance(stretch.scale, Value):
            scale = g.apply("min", g.cast(g.capture(stretch.scale), FLOAT64), 1)
            radius = g.apply("ceil", g.apply("mul", g.apply("div", g.scalar(1, FLOAT64), scale), RADIUS[filter_]))
            (open_radius,) = g.read_sizes(
                g.cast(radius, INT64), f"filter radius of axis {stretch.axis}", 2 * RADIUS[filter_]
            )
            narrowing = [g.cast(scale, x.dtype)]
        elif antialias and isinstance(stretch.scale, float):
            widening = max(1 / stretch.scale, 1.0)
        indices = TapIndices(stretch.old, filter_, widening, open_radius=open_radius)
        weights = TapWeights(
            stretch.old, filter_, widening, cubic_coefficient, exclude_outside, open_radius=open_radius
        )
        tables = (g.emit(indices, at), g.emit(weights, g.cast(at, x.dtype), *narrowing))
        return g.emit(Interpolate(stretch.axis), x, *tables)

    for stretch, _ in _in_cheapest_order(coordinates):
        x = _along(g, x, coordinates, stretch, partial(interpolate, stretch))
    return x if x.dtype == dtype else g.cast(g.apply("round", x), dtype)
