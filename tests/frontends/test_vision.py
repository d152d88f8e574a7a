"""Resizing, pooling, sampling and Fourier transforms."""

import numpy as np
import pytest
from frontends.agreement import assert_agrees, case, integers, run_folded
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
from onnx.helper import make_node

from strop.errors import UnsupportedError
from strop.frontends.onnx import read_model
from strop.graph.fusion import fuse
from strop.graph.layout.model import lay_out

X = floats(2, 4, 5, 7)
VOLUME = floats(1, 3, 4, 5, 6)
GRID = floats(2, 3, 6, 2) * 1.5
BOXES = np.array([[0.3, 1, 9, 7.5], [-9, -8, 60, 41], [4, 4, 4.2, 4.1], [30, 30, 40, 40]], "float32")
IMAGES = np.array([1, 0, 1, 0])
CROP = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
ROI = np.array([0, 0, -0.1, 0.3, 1, 1, 0.8, 1.2], "float32")
BOTH = {"outputs": ("y", "indices")}
CASES = [
    case("Resize", X, None, [1.0, 1.0, 2.0, 3.0]),
    case("Resize", floats(0, 4, 5, 7), None, [1.0, 1.0, 2.0, 1.5], mode="linear"),
    case("Resize", integers(0, 256, 1, 2, 5, 7, dtype="uint8"), None, [1.0, 1.0, 2.0, 0.6]),
    case("Resize", X, None, [1.0, 1.0, 1.7, 0.6], mode="cubic"),
    case("Resize", X, None, None, [2, 4, 9, 3], mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1),
    case("Resize", floats(1, 2, 9, 90), None, None, [1, 2, 13, 4], mode="linear", antialias=1, opset=18),
    case("Resize", X, None, [0.5, 0.4], axes=[3, 2], mode="cubic", antialias=1, exclude_outside=1, opset=18),
    case("Resize", X, ROI, None, [2, 4, 6, 5], mode="linear", **CROP),
    case("Resize", X, ROI.tolist(), None, [2, 4, 1, 9], **CROP),
    case("MaxPool", X.round(), kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 0], ceil_mode=1, **BOTH),
    case("MaxPool", VOLUME, kernel_shape=[2, 2, 2], dilations=[1, 2, 1], storage_order=1, **BOTH),
    case("MaxPool", integers(-128, -120, 1, 3, 9, dtype="int8"), kernel_shape=[3], pads=[1, 1]),
    case("AveragePool", X, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1, count_include_pad=1, opset=19),
    case("LpPool", X, kernel_shape=[2, 3], strides=[2, 2], pads=[0, 1, 0, 0], ceil_mode=1, opset=18),
    case("LpPool", X, kernel_shape=[2, 2], p=3, auto_pad="SAME_LOWER", opset=11),
    case("MaxUnpool", floats(1, 2, 2, 2), integers(0, 32, 1, 2, 2, 2), kernel_shape=[2, 2], strides=[2, 2]),
    case("Col2Im", floats(2, 12, 15), [5, 6], [2, 3], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 0, 3], opset=18),
    case("LRN", X, size=3, alpha=0.5),
    case("LRN", X, size=11, alpha=0.5, beta=0.6, bias=2.0),
    case("GridSample", floats(2, 37, 5, 7), GRID, mode="bilinear", opset=16),
    case("GridSample", X, GRID, mode="cubic", padding_mode="reflection", opset=20),
    case("GridSample", X, GRID[:, :0], opset=20),
    case("GridSample", VOLUME, floats(1, 2, 3, 4, 3), padding_mode="border", align_corners=1, opset=20),
    case("AffineGrid", floats(2, 2, 3), [2, 1, 4, 5], opset=20),
    case("AffineGrid", floats(2, 3, 4), [2, 1, 3, 2, 4], align_corners=1, opset=20),
    case("RoiAlign", floats(2, 35, 5, 7), BOXES, IMAGES, output_height=2, output_width=3, spatial_scale=0.5),
    case("RoiAlign", X - 2, BOXES, IMAGES, output_width=2, mode="max"),
    case("RoiAlign", X, BOXES, IMAGES, output_height=2, sampling_ratio=2, opset=10),
    case("RoiAlign", X, BOXES[:0], IMAGES[:0]),
    case("DeformConv", X, floats(3, 4, 2, 3), floats(2, 12, 4, 5), opset=19),
    case(
        "DeformConv",
        *(X, floats(6, 2, 2, 2), floats(2, 16, 3, 6) * 3, floats(6), floats(2, 8, 3, 6)),
        group=2,
        offset_group=2,
        strides=[2, 1],
        dilations=[1, 2],
        pads=[1, 0, 0, 1],
        opset=19,
    ),
    case("DFT", floats(2, 7, 3, 2), 9, inverse=1),
    case("DFT", floats(2, 10, 1), 8, onesided=1, opset=20),
    case("DFT", floats(5, 3, 2), 9, 0, onesided=1, inverse=1, opset=20),
    case("STFT", floats(2, 50, 1), 7, floats(12)),
    case("STFT", floats(1, 30, 2), 4, None, 8, onesided=0),
    case("MelWeightMatrix", 20, 128, 16000, np.array(60, "float32"), 7600.0),
]


@pytest.mark.parametrize(("op", "operands", "settings"), CASES)
def test_agrees_with_onnxruntime(op, operands, settings):
    assert_agrees(op, *operands, **settings)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["linear", "nearest", "cubic"])
def test_grid_sample_conventions(mode, padding, aligned):
    model, feeds = one_node("GridSample", X, GRID, mode=mode, padding_mode=padding, align_corners=aligned, opset=20)
    assert_same(run_folded(model, feeds), run_onnxruntime(model, feeds))


def test_integers_are_resized_to_the_nearest_that_their_type_holds():
    x, resize = integers(0, 2, 1, 1, 4, 4, dtype="uint8") * 255, (None, [1.0, 1.0, 2.0, 2.0])
    (exact,) = run_onnxruntime(*one_node("Resize", x.astype("float32"), *resize, mode="cubic"))
    assert_agrees("Resize", x, *resize, mode="cubic", expected=[exact.round().clip(0, 255).astype("uint8")])


def test_upsampling_by_whole_factors_is_one_channels_last_kernel():
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("Resize", ["a", "", "scales"], ["b"], "up"),
        make_node("Conv", ["b", "w"], ["y"]),
    ]
    constants = {"w": floats(8, 8, 1, 1), "scales": np.array([1, 1, 2, 2], "float32")}
    graph = read_model(make_model(nodes, {"x": [1, 8, 4, 4]}, constants)).without_dead_nodes()
    (kernel,) = (kernel for kernel in lay_out(graph, fuse(graph)).kernels if "up" in kernel.nodes)
    assert kernel.variant.inputs[0].strides[1] == kernel.variant.output.strides[1] == 1


def test_valid_padding_rounds_up_with_a_warning():
    with pytest.warns(UserWarning, match="auto_pad=VALID"):
        assert_agrees("MaxPool", X, kernel_shape=[2, 2], strides=[2, 2], auto_pad="VALID", ceil_mode=1)


def test_wild_coordinates_spoil_only_their_own_results():
    wild = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], "float32")
    for padding in ("zeros", "reflection"):
        model, feeds = one_node("GridSample", X, GRID.copy(), padding_mode=padding, opset=20)
        feeds["in1"][:, 0, :5, 0] = wild
        (y,) = run_strop(model, feeds)
        assert_same([y[:, :, 1:]], [run_onnxruntime(model, feeds | {"in1": GRID})[0][:, :, 1:]])
    boxes = np.concatenate([BOXES, np.stack(np.meshgrid(*[wild] * 4), -1).reshape(-1, 4)])
    (y,) = run_strop(*one_node("RoiAlign", X, boxes, np.resize(IMAGES, len(boxes))))
    assert_same([y[:4]], run_onnxruntime(*one_node("RoiAlign", X, BOXES, IMAGES)))


@pytest.mark.parametrize(
    ("built", "message"),
    [
        (
            one_node(
                "AveragePool",
                X,
                kernel_shape=[2, 2],
                strides=[3, 3],
                dilations=[2, 2],
                ceil_mode=1,
                count_include_pad=1,
            ),
            "count_include_pad=1 with ceil_mode=1 and dilations",
        ),
        (one_node("Resize", X, ROI.tolist(), [1.0, 1.0, 2.0, 2.0], **CROP), "scales with a cropping roi"),
        (one_node("DFT", floats(1, 9000, 1)), "a transform of 9000 points"),
    ],
)
def test_refusals(built, message):
    with pytest.raises(UnsupportedError, match=message):
        read_model(built[0])
