"""Resize and Upsample, one axis at a time, through tables of positions worked out here.

Coordinates are computed in float32, as ONNX Runtime does: rounding decides which pixel is nearest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from strop.frontend.context import NodeContext, normalize_axes
from strop.frontend.converters.registry import FLOATS, converts, typed
from strop.frontend.refusals import invalid, unsupported
from strop.graph.graph import Constant, Value
from strop.ir.loops import Array
from strop.ops import Gather, Interpolate
from strop.ops.base import require

_COORDINATE_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)
_TIE = 1e-6  # a coordinate this close to halfway is taken to be halfway
_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5 - _TIE),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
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


def _by_scales(x: Value, axes: tuple[int, ...], scales: Array) -> list[_Stretch]:
    fits = scales.size == len(axes) and bool(np.all((scales > 0) & np.isfinite(scales)))
    require(fits, f"scales {scales.tolist()} must be {len(axes)} positive numbers")
    pairs = zip(axes, scales.astype(np.float32).ravel())
    return [_Stretch(axis, x.shape[axis], int(x.shape[axis] * scale), scale) for axis, scale in pairs]


def _by_sizes(x: Value, axes: tuple[int, ...], sizes: tuple[int, ...], policy: str) -> list[_Stretch]:
    olds = [x.shape[axis] for axis in axes]
    fits = len(sizes) == len(axes) and all(new > 0 if old else new == 0 for old, new in zip(olds, sizes))
    require(fits, f"sizes {list(sizes)} do not fit axes {list(axes)} of {x.type}")
    scales = [np.float32(new / old if old else 1) for old, new in zip(olds, sizes)]
    if policy != "stretch":
        scales = [min(scales) if policy == "not_larger" else max(scales)] * len(axes)
        sizes = tuple(int(old * scale + 0.5) for old, scale in zip(olds, scales))
    return list(map(_Stretch, axes, olds, sizes, scales))


def _resample(node: NodeContext, x: Value, stretch: _Stretch, mode: str, rounding: str | None) -> Value:
    """Take the position that `rounding` gives or, with none, mix the two on either side."""
    if stretch.scale == 1:
        return x
    last = stretch.old - 1
    at = stretch.coordinates(mode).astype(np.float64).clip(0, last)
    if rounding is not None:
        return node.emit(Gather(stretch.axis), x, Constant.of(_ROUNDINGS[rounding](at).astype("int32")))
    below = np.floor(at)
    indices = np.stack([below, np.minimum(below + 1, last)], axis=1).astype("int32")
    weights = np.stack([1 - (at - below), at - below], axis=1).astype(x.dtype)
    return node.emit(Interpolate(stretch.axis), typed(x, FLOATS), Constant.of(indices), Constant.of(weights))


@converts("Upsample")
def upsample(node: NodeContext) -> Value:
    x = node.input()
    is_nearest = node.choice("mode", ("nearest", "linear")) == "nearest"
    scales = np.array(node.reals("scales")) if node.opset < 9 else node.known(1, "scales")
    for stretch in _by_scales(x, tuple(range(len(x.shape))), scales):
        rounding = "ceil" if stretch.scale < 1 else "floor"
        x = _resample(node, x, stretch, "asymmetric", rounding if is_nearest else None)
    return x


def _stretches(node: NodeContext, x: Value) -> list[_Stretch]:
    axes = normalize_axes(node.ints("axes", range(len(x.shape))), len(x.shape))
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    given = (node.optional(2), node.optional(3))
    has_scales, has_sizes = (value is not None and value.type.size > 0 for value in given)
    if has_scales == has_sizes:
        raise invalid("it needs either scales or sizes, and not both")
    if has_scales:
        return _by_scales(x, axes, node.known(2, "scales"))
    return _by_sizes(x, axes, node.known_ints(3, "sizes"), policy)


@converts("Resize")
def resize(node: NodeContext) -> Value | Sequence[Value]:
    if node.opset < 11:
        return upsample(node)
    x = node.input()
    is_nearest = node.choice("mode", ("nearest", "linear")) == "nearest"
    mode = node.choice("coordinate_transformation_mode", _COORDINATE_MODES)
    rounding = node.choice("nearest_mode", tuple(_ROUNDINGS))
    if node.flag("antialias"):
        raise unsupported("antialias=1")
    # These and the region of interest matter only to cubic, antialiased or cropping resizes.
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    node.optional(1)
    for stretch in _stretches(node, x):
        x = _resample(node, x, stretch, mode, rounding if is_nearest else None)
    return x
