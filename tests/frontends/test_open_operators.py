"""Each family of operators is compiled once, and agrees with ONNX Runtime at several sizes."""

from itertools import product
from typing import NamedTuple

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime
from onnx import helper

import strop
from strop.api.open_model import OpenModel
from strop.frontends.onnx import Binding, read_model


class ShapeOf(NamedTuple):
    """An operand that the model computes: the shape of another input."""

    shape: tuple[int, ...]
    then: tuple[str, ...] = ()  # "ratio" divides it by the first operand's shape; "int32" makes a scalar of it


def open_model(op, requests, domain="", **settings):
    """A model of one node and its feeds for each request. The axes on which the requests differ are open."""
    feeds = []
    for operands in requests:
        arrays = [np.zeros(x.shape, bool) if isinstance(x, ShapeOf) else x for x in operands]
        model, feed = one_node(op, *arrays, **settings)
        feeds.append(feed)
    (node,) = model.graph.node
    node.domain = domain
    model.opset_import.add(domain="com.microsoft", version=1)
    for info in model.graph.input:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if len({feed[info.name].shape[axis] for feed in feeds}) > 1:
                dim.dim_param = f"{info.name}_{axis}"
    for position, operand in enumerate(requests[0]):
        if isinstance(operand, ShapeOf):
            for step in _shape_nodes(node.input[position], operand.then):
                model.graph.node.insert(len(model.graph.node) - 1, step)
            node.input[position] = step.output[0]
    return model, feeds


def _shape_nodes(source, then):
    shape = f"{source}.shape"
    yield helper.make_node("Shape", [source], [shape])
    if "ratio" in then:
        yield helper.make_node("Shape", ["in0"], ["old"])
        yield helper.make_node("Cast", ["old"], ["old.float"], to=1)
        yield helper.make_node("Cast", [shape], ["new.float"], to=1)
        yield helper.make_node("Div", ["new.float", "old.float"], ["scales"])
    if "int32" in then:
        yield helper.make_node("Squeeze", [shape], [f"{source}.size"])
        yield helper.make_node("Cast", [f"{source}.size"], [f"{source}.int32"], to=6)


def compile_once(model):
    compiled = strop.compile(model, threads=2)
    assert not isinstance(compiled, OpenModel)
    return compiled


def assert_agrees_at(sizes, op, operands, **settings):
    model, requests = open_model(op, [operands(*size) for size in sizes], **settings)
    compiled = compile_once(model)
    for feeds in requests:
        print({name: array.shape for name, array in feeds.items()})
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))


def case(op, operands, **settings):
    return pytest.param(op, operands, settings, id=op)


def image(batch, height, width):
    return floats(batch, 4, height, width)


def weights(*shape):
    return floats(*shape).tolist()


IMAGES = [(1, 5, 6), (2, 8, 7), (3, 3, 17), (0, 4, 4), (1, 13, 3)]
SMALL_IMAGES = [*IMAGES, (1, 1, 1), (2, 2, 1)]


@pytest.mark.parametrize(
    ("op", "others", "settings"),
    [
        ("Conv", [weights(6, 2, 3, 5), weights(6)], {"auto_pad": "SAME_UPPER", "strides": [2, 3], "group": 2}),
        ("Conv", [weights(3, 4, 2, 2)], {"auto_pad": "SAME_LOWER", "strides": [3, 2]}),
        ("ConvTranspose", [weights(4, 3, 3, 3)], {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 0]}),
        ("ConvTranspose", [weights(4, 3, 3, 4)], {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
        ("MaxPool", [], {"kernel_shape": [3, 2], "strides": [2, 2], "auto_pad": "SAME_UPPER", "outputs": "yz"}),
        ("MaxPool", [], {"kernel_shape": [2, 3], "strides": [2, 3], "pads": [1] * 4, "ceil_mode": 1}),
        ("AveragePool", [], {"kernel_shape": [3, 3], "strides": [2, 2], "auto_pad": "SAME_LOWER"}),
        (
            "AveragePool",
            [],
            {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1, "count_include_pad": 1},
        ),
        ("LpPool", [], {"kernel_shape": [3, 3], "strides": [2, 1], "pads": [1] * 4}),
    ],
)
def test_windows(op, others, settings):
    assert_agrees_at(SMALL_IMAGES, op, lambda *size: (image(*size), *others), **settings)


RESIZES = [(1, 5, 6, 7, 3), (2, 8, 7, 8, 21), (1, 1, 1, 4, 1), (1, 13, 30, 1, 9), (3, 7, 14, 3, 49)]
MODES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]


def to_sizes(batch, height, width, *new):
    return image(batch, height, width), None, None, ShapeOf((batch, 4, *new))


@pytest.mark.parametrize(
    "settings",
    [
        *({"mode": "linear", "coordinate_transformation_mode": mode} for mode in MODES[1:4]),
        {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
        {"mode": "nearest"},
        {"mode": "cubic", "exclude_outside": 1},
        {"mode": "linear", "antialias": 1},
    ],
    ids=str,
)
def test_resize_to_the_size_of_another_input(settings):
    assert_agrees_at(RESIZES, "Resize", to_sizes, opset=19, **settings)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize("scales", [(2.0, 3.0), (1.7, 0.6)])
def test_resize_by_scales(mode, scales):
    sizes = [*IMAGES, (1, 10, 5), (1, 0, 5)]
    assert_agrees_at(sizes, "Resize", lambda *size: (image(*size), None, [1.0, 1.0, *scales]), mode=mode, opset=19)


def test_resize_by_scales_that_follow_from_sizes():
    def operands(height, width, *new):
        return image(1, height, width), ShapeOf((1, 4, *new), ("ratio",))

    assert_agrees_at([size[1:] for size in RESIZES], "Resize", operands, opset=10)


@pytest.mark.parametrize(
    "settings",
    [
        {"keep_aspect_ratio_policy": "not_larger"},
        {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0},
    ],
    ids=str,
)
def test_resize_to_a_fixed_size(settings):
    def operands(*size):
        return image(*size), [0.1, -0.2, 0.8, 0.9], None, [7, 9]

    assert_agrees_at(IMAGES[:3], "Resize", operands, axes=[2, 3], mode="linear", opset=19, **settings)


@pytest.mark.parametrize(("mode", "rounding"), list(product(MODES, ["floor", "round_prefer_floor", "ceil"])))
def test_a_whole_factor_repeats_pixels_wherever_it_does_with_fixed_sizes(mode, rounding):
    def kinds(shape):
        node = helper.make_node(
            "Resize", ["x", "", "scales"], ["y"], coordinate_transformation_mode=mode, nearest_mode=rounding
        )
        model = make_model([node], {"x": shape}, {"scales": np.float32([1, 3])}, opset=19)
        return read_model(model, Binding(is_open=True)).nodes[-1].op.kind

    assert kinds([2, "width"]) == kinds([2, 101]) or mode == "align_corners"
