"""Each family of operators is compiled once, and agrees with ONNX Runtime at several sizes."""

import subprocess
import sys
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from frontends.agreement import integers
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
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


def other(*shape):
    return np.flip(floats(*shape)).copy()


def ones(*shape):
    """A padding mask whose last position is off, if it has several."""
    return np.broadcast_to(np.arange(shape[-1]) < max(shape[-1] - 1, 1), shape).astype("int32")


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        case("InstanceNormalization", lambda x: (x, weights(4), weights(4))),
        case("GroupNormalization", lambda x: (x, weights(4), weights(4)), num_groups=2, opset=21),
        case("LayerNormalization", lambda x: (x, other(*x.shape[2:]), other(x.shape[3])), axis=2, outputs="yms"),
        case("LRN", lambda x: (x.transpose(0, 2, 1, 3).copy(),), size=5),
        case("Hardmax", lambda x: (x,), axis=2),
        case("CumSum", lambda x: (x, 3), exclusive=1, reverse=1),
        case("Det", lambda x: (floats(len(x), x.shape[2], x.shape[2]) / 3,)),
        case("Einsum", lambda x: (x, other(len(x), x.shape[3], x.shape[3])), equation="bchw,bww->bch"),
        case(
            "Einsum", lambda x: (x, other(1 + x.shape[2] % 2 * (len(x) - 1), x.shape[3], 5)), equation="bchw,bwk->bkh"
        ),
        case("Conv", lambda x: (x, other(len(x) + 1, 4, (x.shape[2] + 1) // 2, 1))),
        case("MaxUnpool", lambda x: (x, np.arange(x.size).reshape(x.shape) * 3), kernel_shape=[2, 2], strides=[2, 2]),
        case(
            "Col2Im",
            lambda x: (x.reshape(len(x), 4, x.shape[2] * x.shape[3]), ShapeOf((x.shape[2], x.shape[3] + 1)), [2, 2]),
            pads=[1, 0, 0, 0],
            opset=18,
        ),
        case("GridSample", lambda x: (x, other(len(x), x.shape[3], 3, 2))),
        case("GridSample", lambda x: (x, other(len(x), 2, x.shape[2], 2)), padding_mode="reflection", align_corners=1),
        case("AffineGrid", lambda x: (floats(len(x), 2, 3), ShapeOf(x.shape)), opset=20),
        case(
            "RoiAlign",
            lambda x: (x, np.sort(abs(floats(x.shape[3] - 1, 4))) * 3, integers(0, len(x), x.shape[3] - 1)),
            output_height=2,
        ),
        case(
            "DeformConv", lambda x: (x, weights(3, 4, 1, 3), other(len(x), 6, *x.shape[2:])), pads=[0, 1] * 2, opset=19
        ),
        case("DFT", lambda x: (x[:, 0, :, :1],), onesided=1),
        case("DFT", lambda x: (floats(len(x), x.shape[2], 2),), inverse=1),
        case("STFT", lambda x: (floats(len(x), 7 + x.shape[3], 1), 3, weights(8), 8)),
        case("DynamicQuantizeLinear", lambda x: (x,), outputs="ysz"),
        case("DequantizeLinear", lambda x: (x.astype("int8"), other(x.shape[2])), axis=2),
        case(
            "MatMulInteger",
            lambda x: (integers(0, 256, *x.shape, dtype="uint8"), np.full((x.shape[3], 2), 255, "uint8")),
        ),
    ],
)
def test_operators_on_images(op, operands, settings):
    assert_agrees_at([(2, 5, 6), (1, 1, 1), (3, 2, 17)], op, lambda *size: operands(image(*size)), **settings)


def with_state(op, gates, steps, batch):
    parameters = (weights(2, gates * 3, 5), weights(2, gates * 3, 3), weights(2, gates * 6))
    lengths = integers(1, steps + 1, batch, dtype="int32")
    return floats(steps, batch, 5), *parameters, *((lengths, other(2, batch, 3)) if op == "GRU" else ())


@pytest.mark.parametrize(("op", "gates", "outputs"), [("RNN", 1, "yh"), ("GRU", 3, "yh"), ("LSTM", 4, "yhc")])
def test_recurrent_layers(op, gates, outputs):
    settings = {"direction": "bidirectional", "hidden_size": 3, "outputs": outputs}
    assert_agrees_at([(4, 2), (1, 1), (9, 5)], op, lambda *size: with_state(op, gates, *size), **settings)


def with_past(batch, count, past):
    new = (floats(batch, count, 64), floats(batch, count, 32), other(batch, count, 32))
    return new, (floats(batch, 2, past, 16), other(batch, 2, past, 16))


def standard(batch, count, past, mask=None):
    new, cache = with_past(batch, count, past)
    return *new, mask, *cache


def multi_head(batch, count, past, mask):
    new, cache = with_past(batch, count, past)
    return new[0][..., :32].copy(), *new[1:], None, mask, None, *cache


def grouped(batch, count, past):
    new, cache = with_past(batch, count, past)
    angles = (np.cos(floats(40, 8)).tolist(), np.sin(floats(40, 8)).tolist())
    return *new, *cache, np.full(batch, past + count - 1, "int32"), ShapeOf((past + count,), ("int32",)), *angles


STANDARD = {"q_num_heads": 4, "kv_num_heads": 2, "opset": 23, "outputs": "ykv"}
MICROSOFT = {"domain": "com.microsoft", "outputs": "ykv"}


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        case("Attention", standard, is_causal=1, **STANDARD),
        case("Attention", lambda b, n, past: standard(b, n, past, floats(b, 1, n, past + n)), **STANDARD),
        case(
            "MultiHeadAttention",
            lambda b, n, past: multi_head(b, n, past, ones(b, past + n)),
            num_heads=2,
            unidirectional=1,
            **MICROSOFT,
        ),
        case(
            "Attention",
            lambda b, n, past: (floats(b, n, 8), weights(8, 24), weights(24), np.int32([n] * b + [1] * b * (past > 4))),
            num_heads=2,
            domain="com.microsoft",
        ),
        case("GroupQueryAttention", grouped, num_heads=4, kv_num_heads=2, do_rotary=1, **MICROSOFT),
        case(
            "RotaryEmbedding",
            lambda b, n, past: (floats(b, 2, n, 8), weights(9, 2), weights(9, 2), integers(0, 9, b, n)),
            rotary_embedding_dim=4,
            opset=23,
        ),
    ],
)
def test_attention_over_prompts_and_growing_caches(op, operands, settings):
    assert_agrees_at([(2, 5, 0), (2, 1, 4), (1, 1, 0), (1, 7, 9)], op, operands, **settings)


@pytest.mark.parametrize("op", ["CumSum", "Hardmax"])
def test_an_empty_axis_gives_an_empty_result(op):
    model, requests = open_model(op, [(floats(2, size), *([1] if op == "CumSum" else [])) for size in (0, 3)])
    (y,) = compile_once(model).run(None, requests[0])
    assert y.shape == (2, 0)


def test_linear_attention_over_no_tokens_keeps_its_state():
    def operands(count, decays):
        new = (floats(2, count, 8), other(2, count, 8), floats(2, count, 6))
        return *new, floats(2, 2, 4, 3), -abs(floats(2, count, decays))

    settings = {"q_num_heads": 2, "kv_num_heads": 2, "update_rule": "gated", "outputs": "ys", "opset": 27}
    model, requests = open_model("LinearAttention", [operands(0, 8), operands(3, 2), operands(5, 8)], **settings)
    compiled = compile_once(model)
    assert_same(compiled.run(["s"], requests[0]), [requests[0]["in3"]])
    for feeds in requests[1:]:
        assert_same(compiled.run(None, feeds), run_strop(model, feeds))


def test_a_causal_mask_needs_no_search_for_queries_that_see_nothing():
    model, _ = open_model("Attention", [standard(1, 2, 3), standard(2, 3, 4)], is_causal=1, **STANDARD)
    assert "reduce" not in [node.op.kind for node in read_model(model, Binding(is_open=True)).nodes]


@pytest.mark.system
def test_onnxs_own_cases_are_right_with_every_axis_open():
    script = Path(__file__).parents[2] / "benchmarks" / "conformance.py"
    done = subprocess.run([sys.executable, script, "--open", "numpy", "--each", "1"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    fixed = {line.split(": ")[1].split("_")[0] for line in done.stdout.splitlines() if line.startswith("fixed: ")}
    assert fixed <= {"constantofshape"}  # the length of its one input is a rank
