"""Operators that read an image at fractional coordinates which are data."""

from strop.frontends.onnx.converters.indexing import indices_from_zero
from strop.frontends.onnx.converters.registry import converts
from strop.frontends.onnx.converters.windows import filter_window
from strop.frontends.onnx.node import OnnxNode
from strop.graph.builder import FLOATS, GraphBuilder, require_dtype
from strop.graph.composites.arithmetic import add_channel_bias
from strop.graph.composites.sampling import affine_grid, deformable_conv, grid_sample
from strop.graph.graph import Value
from strop.ops import Conv
from strop.ops.base import require
from strop.ops.roi_align import RoiAlign
from strop.ops.taps import Filter, Outside

_FILTERS: dict[str, Filter] = {
    "linear": "linear",
    "nearest": "nearest",
    "cubic": "cubic",
    "bilinear": "linear",
    "bicubic": "cubic",
}


@converts("GridSample", limit="floats only")
def convert_grid_sample(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    grid = require_dtype(node.input(1), FLOATS)
    filter_ = _FILTERS[node.choice("mode", tuple(_FILTERS))]
    aligned = node.flag("align_corners")
    paddings: dict[str, Outside] = {"zeros": "marked", "border": "edge"}
    paddings["reflection"] = "reflect" if aligned else "symmetric"
    return grid_sample(g, x, grid, filter_, paddings[node.choice("padding_mode", tuple(paddings))], aligned)


@converts("AffineGrid")
def convert_affine_grid(g: GraphBuilder, node: OnnxNode) -> Value:
    theta = require_dtype(node.input(0), FLOATS)
    return affine_grid(g, theta, node.dims(1, "size"), node.flag("align_corners"))


@converts("RoiAlign")
def convert_roi_align(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    boxes = node.input(1)
    require(len(x.shape) == 4, f"the input {x.type} must have 4 axes")
    modes = ("half_pixel", "output_half_pixel")
    coordinates = node.choice("coordinate_transformation_mode", modes if node.opset >= 16 else modes[::-1])
    op = RoiAlign(
        (node.integer("output_height", 1), node.integer("output_width", 1)),
        "max" if node.choice("mode", ("avg", "max")) == "max" else "avg",
        node.integer("sampling_ratio", 0),
        node.real("spatial_scale", 1),
        coordinates == "half_pixel",
    )
    return g.emit(op, x, boxes, indices_from_zero(g, node, 2, x.shape[0]))


@converts("DeformConv")
def convert_deform_conv(g: GraphBuilder, node: OnnxNode) -> Value:
    x = require_dtype(node.input(0), FLOATS)
    weights = node.input(1)
    offsets = node.input(2)
    window = filter_window(g, node, x, weights)
    op = Conv(window.strides, window.dilations, window.pads(), node.integer("group", 1))
    y = deformable_conv(g, op, x, weights, offsets, node.optional(4), node.integer("offset_group", 1))
    return add_channel_bias(g, y, node.optional(3))
