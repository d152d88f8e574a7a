"""Resize and Upsample."""

from typing import Any, get_args

import numpy as np

from strop.errors import unsupported
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.node import OnnxNode
from strop.frontends.onnx.refusals import invalid
from strop.graph.builder import GraphBuilder, normalize_axes
from strop.graph.composites.movement import split
from strop.graph.composites.resize import (
    ROUNDINGS,
    Coordinates,
    Stretch,
    cropped_coordinates,
    fill_outside,
    resize_filtered,
    resize_nearest,
    scaled_coordinates,
    stretches_by_scales,
    stretches_to_sizes,
    usual_size,
)
from strop.graph.graph import Value
from strop.ops import Reduce
from strop.ops.base import require_equal
from strop.ops.resize import CoordinateMode
from strop.ops.taps import Filter

_FILTERS: tuple[Filter, ...] = ("nearest", "linear", "cubic")
_CROP = "tf_crop_and_resize"
_COORDINATE_MODES: tuple[Any, ...] = (*get_args(CoordinateMode), _CROP)


def _filtered(g: GraphBuilder, node: OnnxNode, x: Value, coordinates: Coordinates, filter_: Filter) -> Value:
    antialias = node.flag("antialias")
    exclude_outside = node.flag("exclude_outside")
    return resize_filtered(g, x, coordinates, filter_, antialias, exclude_outside, node.real("cubic_coeff_a", -0.75))


def _region(g: GraphBuilder, node: OnnxNode, axes: int) -> Value:
    roi = node.input(1)
    require_equal(roi.shape, (2 * axes,), f"the roi {roi.type} must be a start and an end for each of {axes} axes")
    if _has(node, 2):
        starts, ends = split(g, roi, 0, [axes, axes])
        crops = g.emit(Reduce("max", (0,)), g.apply("not", g.apply("equal", g.apply("sub", ends, starts), 1)))
        feature = "scales with a cropping roi, for which ONNX's text and its runtimes give different shapes"
        refusal = unsupported(feature, "Export the model with sizes")
        if g.is_all_true(crops):
            raise refusal
        g.check(crops, str(refusal).removesuffix("."))
    return roi


@converts("Upsample")
def convert_upsample(g: GraphBuilder, node: OnnxNode) -> Value:
    x = node.input()
    filter_ = node.choice("mode", _FILTERS[:2])
    scales = g.constant(np.array(node.reals("scales"))) if node.opset < 9 else node.input(1)
    coordinates = scaled_coordinates(g, stretches_by_scales(g, x, tuple(range(len(x.shape))), scales), "asymmetric")
    return (
        resize_nearest(g, x, coordinates, None) if filter_ == "nearest" else _filtered(g, node, x, coordinates, filter_)
    )


def _has(node: OnnxNode, position: int) -> bool:
    value = node.optional(position)
    return value is not None and value.type.size != 0


def _stretches(g: GraphBuilder, node: OnnxNode, x: Value) -> list[Stretch]:
    axes = normalize_axes(node.ints("axes", range(len(x.shape))), len(x.shape))
    policy = node.choice("keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
    has_scales = _has(node, 2)
    has_sizes = _has(node, 3)
    if has_scales == has_sizes:
        raise invalid("it needs either scales or sizes, and not both")
    if has_scales:
        return stretches_by_scales(g, x, axes, node.input(2))
    sizes = node.dims(3, "sizes", usual=[usual_size(x, axis) for axis in axes])
    return stretches_to_sizes(g, x, axes, sizes, policy)


@converts("Resize", limit="a roi that crops needs sizes")
def convert_resize(g: GraphBuilder, node: OnnxNode) -> Value:
    if node.opset < 11:
        return convert_upsample(g, node)
    x = node.input()
    filter_ = node.choice("mode", _FILTERS)
    mode = node.choice("coordinate_transformation_mode", _COORDINATE_MODES)
    rounding = node.choice("nearest_mode", tuple(ROUNDINGS))
    fill = node.real("extrapolation_value", 0)
    stretches = _stretches(g, node, x)
    node.optional(1)  # the region matters only when cropping
    coordinates = (
        cropped_coordinates(g, stretches, _region(g, node, len(stretches)))
        if mode == _CROP
        else scaled_coordinates(g, stretches, mode)
    )
    if filter_ == "nearest":
        node.ignore("antialias", "cubic_coeff_a", "exclude_outside")  # ONNX gives them to the other filters only
        y = resize_nearest(g, x, coordinates, rounding)
    else:
        y = _filtered(g, node, x, coordinates, filter_)
    return fill_outside(g, y, coordinates, fill) if mode == _CROP else y
