"""Resize and Upsample, one axis at a time, from where each output position lies in the input.

Coordinates are computed in float32, as ONNX Runtime does: rounding decides which pixel is nearest.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from strop.frontends.onnx.bounds import check_tensor
from strop.frontends.onnx.context import NodeContext, normalize_axes
from strop.frontends.onnx.converters.constants import scalar
from strop.frontends.onnx.converters.movement import take_ranges
from strop.frontends.onnx.converters.registry import FLOATS, NUMBERS, converts, typed
from strop.frontends.onnx.refusals import invalid, unsupported
from strop.graph.graph import Constant, Value
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.ops import Gather, Interpolate
from strop.ops.base import require
from strop.ops.resize import Repeat
from strop.ops.taps import Filter, TapIndices, TapWeights

_FILTERS: tuple[Filter, ...] = ("nearest", "linear", "cubic")
_CROP = "tf_crop_and_resize"
_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    _CROP,
)
_TIE = 1e-6  # a coordinate this close to halfway is taken to be halfway
_ROUNDINGS = {  # a shift, and the function after it
    "round_prefer_floor": (-0.5 - _TIE, "ceil"),
    "round_prefer_ceil": (0.5 + _TIE, "floor"),
    "floor": (0, "floor"),
    "ceil": (0, "ceil"),
}


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis."""

    axis: int
    old: int
    new: int
    scale: np.float32

    def coordinates(self, mode: str) -> Array:
        """Where each output position lies in the input."""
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


def _bounded(x: Value, stretches: list[_Stretch]) -> list[_Stretch]:
    """Checked now, since coordinates are allocated before any node is made."""
    sizes = dict(enumerate(x.shape)) | {stretch.axis: stretch.new for stretch in stretches}
    check_tensor(TensorType(tuple(max(size, 1) for size in sizes.values()), x.dtype))
    return stretches


def _by_scales(x: Value, axes: tuple[int, ...], scales: Array) -> list[_Stretch]:
    fits = scales.size == len(axes) and bool(np.all((scales > 0) & np.isfinite(scales)))
    require(fits, f"scales {scales.tolist()} must be {len(axes)} positive numbers")
    pairs = zip(axes, scales.astype(np.float32).ravel())
    return _bounded(x, [_Stretch(axis, x.shape[axis], int(x.shape[axis] * scale), scale) for axis, scale in pairs])


def _by_sizes(x: Value, axes: tuple[int, ...], sizes: tuple[int, ...], policy: str) -> list[_Stretch]:
    olds = [x.shape[axis] for axis in axes]
    fits = len(sizes) == len(axes) and all(new > 0 if old else new == 0 for old, new in zip(olds, sizes))
    require(fits, f"sizes {list(sizes)} do not fit axes {list(axes)} of {x.type}")
    scales = [np.float32(new / old if old else 1) for old, new in zip(olds, sizes)]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
        sizes = tuple(int(old * scale + 0.5) for old, scale in zip(olds, scales))
    return _bounded(x, list(map(_Stretch, axes, olds, sizes, scales)))


_Coordinates = dict[_Stretch, Value]  # for the axes that change


def _scaled(stretches: Sequence[_Stretch], mode: str) -> _Coordinates:
    return {stretch: Constant.of(stretch.coordinates(mode)) for stretch in stretches if stretch.scale != 1}


def _cropped(node: NodeContext, stretches: Sequence[_Stretch]) -> _Coordinates:
    roi, count, coordinates = node.input(1), len(stretches), {}
    require(roi.shape == (2 * count,), f"the roi {roi.type} must be a start and an end for each of {count} axes")
    if _has(node, 2):
        starts, ends = node.known(1, "roi").reshape(2, count)
        if any(ends - starts != 1):
            feature = "scales with a cropping roi, for which ONNX's text and its runtimes give different shapes"
            raise unsupported(feature, "Export the model with sizes")
    roi, known = node.cast(roi, "float32"), node.contents(roi)
    for number, stretch in enumerate(stretches):
        is_whole = known is not None and known[number::count].tolist() == [0, 1]
        if not stretch.old or (is_whole and stretch.old == stretch.new):
            continue
        start, end = (take_ranges(node, roi, {0: range(at, at + 1)}) for at in (number, count + number))
        steps, last = (np.arange(stretch.new), stretch.new - 1) if stretch.new > 1 else (np.ones(stretch.new), 2)
        along = node.apply("mul", node.apply("sub", end, start), Constant.of(steps.astype("float32")))
        along = node.apply("div", node.apply("mul", along, stretch.old - 1), last)
        coordinates[stretch] = node.apply("add", along, node.apply("mul", start, stretch.old - 1))
    return coordinates


def _extrapolated(node: NodeContext, y: Value, coordinates: _Coordinates, value: float) -> Value:
    fill = node.cast(scalar(value, "float32"), y.dtype)
    for stretch, at in coordinates.items():
        inside = node.apply("equal", node.apply("clip", at, 0, stretch.old - 1), at)
        y = node.apply("where", node.reshape(inside, (stretch.new, *[1] * (len(y.shape) - stretch.axis - 1))), y, fill)
    return y


def _in_cheapest_order(coordinates: _Coordinates) -> list[tuple[_Stretch, Value]]:
    """Shrink before enlarging. The last axis may not be vectorised, so it is done while the tensor is smallest."""
    shrinking = sorted((s for s in coordinates if s.new <= s.old), key=lambda s: s.axis)
    growing = sorted((s for s in coordinates if s.new > s.old), key=lambda s: -s.axis)
    return [(stretch, coordinates[stretch]) for stretch in shrinking + growing]


def _nearest(node: NodeContext, x: Value, coordinates: _Coordinates, rounding: str | None) -> Value:
    """With no `rounding`, as in the first opsets: down when enlarging and up when shrinking."""
    factors = [1] * len(x.shape)
    for stretch, at in _in_cheapest_order(coordinates):
        shift, function = _ROUNDINGS[rounding or ("ceil" if stretch.scale < 1 else "floor")]
        nearest = node.apply(function, node.apply("add", node.cast(at, "float64"), shift))
        indices = node.cast(node.apply("clip", nearest, 0, stretch.old - 1), "int32")
        factor, known = stretch.new // max(stretch.old, 1), node.contents(indices)
        if factor and known is not None and np.array_equal(known, np.arange(stretch.old).repeat(factor)):
            factors[stretch.axis] = factor
        else:
            x = node.emit(Gather(stretch.axis), x, indices)
    return node.emit(Repeat(tuple(factors)), x) if max(factors, default=1) > 1 else x


def _filtered(node: NodeContext, x: Value, coordinates: _Coordinates, filter_: Filter) -> Value:
    """Integers are rounded to the nearest at the end."""
    antialias, exclude_outside = node.flag("antialias"), node.flag("exclude_outside")
    slope, dtype = node.real("cubic_coeff_a", -0.75), typed(x, NUMBERS).dtype
    if dtype not in FLOATS and coordinates:
        x = node.cast(x, "float32" if np.dtype(dtype).itemsize <= 2 else "float64")
    for stretch, at in _in_cheapest_order(coordinates):
        taps = (stretch.old, filter_, max(1 / float(stretch.scale), 1.0) if antialias else 1.0)
        indices = node.emit(TapIndices(*taps), at)
        weights = node.emit(TapWeights(*taps, slope, exclude_outside), node.cast(at, x.dtype))
        x = node.emit(Interpolate(stretch.axis), x, indices, weights)
    return x if x.dtype == dtype else node.cast(node.apply("round", x), dtype)


@converts("Upsample", limit="constant scales")
def upsample(node: NodeContext) -> Value:
    x = node.input()
    filter_ = node.choice("mode", _FILTERS[:2])
    scales = np.array(node.reals("scales")) if node.opset < 9 else node.known(1, "scales")
    coordinates = _scaled(_by_scales(x, tuple(range(len(x.shape))), scales), "asymmetric")
    return _nearest(node, x, coordinates, None) if filter_ == "nearest" else _filtered(node, x, coordinates, filter_)


def _has(node: NodeContext, position: int) -> bool:
    return (value := node.optional(position)) is not None and value.type.size > 0


def _stretches(node: NodeContext, x: Value) -> list[_Stretch]:
    axes = normalize_axes(node.ints("axes", range(len(x.shape))), len(x.shape))
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    has_scales, has_sizes = _has(node, 2), _has(node, 3)
    if has_scales == has_sizes:
        raise invalid("it needs either scales or sizes, and not both")
    if has_scales:
        return _by_scales(x, axes, node.known(2, "scales"))
    return _by_sizes(x, axes, node.known_ints(3, "sizes"), policy)


@converts("Resize", limit="constant scales or sizes; a roi that crops needs sizes")
def resize(node: NodeContext) -> Value:
    if node.opset < 11:
        return upsample(node)
    x, filter_ = node.input(), node.choice("mode", _FILTERS)
    mode = node.choice("coordinate_transformation_mode", _COORDINATE_MODES)
    rounding, fill = node.choice("nearest_mode", tuple(_ROUNDINGS)), node.real("extrapolation_value", 0)
    stretches = _stretches(node, x)
    node.optional(1)  # the region matters only when cropping
    coordinates = _cropped(node, stretches) if mode == _CROP else _scaled(stretches, mode)
    if filter_ == "nearest":
        node.ignore("antialias", "cubic_coeff_a", "exclude_outside")  # ONNX gives them to the other filters only
        y = _nearest(node, x, coordinates, rounding)
    else:
        y = _filtered(node, x, coordinates, filter_)
    return _extrapolated(node, y, coordinates, fill) if mode == _CROP else y
