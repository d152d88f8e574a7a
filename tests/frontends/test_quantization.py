"""Quantised operators, against ONNX Runtime, or NumPy where they must be exact."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
from onnx import helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare

X = floats(2, 6, 21)
SCALE = np.float32(0.02)


def codes(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, endpoint=True)


def scales(*shape):
    return abs(floats(*shape)) / 100 + np.float32(0.001)


def run_with_constants(op, x, *constants, **attributes):
    names = {f"c{position}": value for position, value in enumerate(constants)}
    model = make_model([helper.make_node(op, ["x", *names], ["y"], **attributes)], {"x": x}, names)
    return run_strop(model, {"x": x})[0], model


@pytest.mark.parametrize("dtype", ["uint8", "int16"])
@pytest.mark.parametrize(
    ("shape", "attributes"), [((), {}), ((6,), {}), ((21,), {"axis": -1}), ((2, 6, 3), {"axis": 2, "block_size": 8})]
)
def test_quantize_and_dequantize(shape, attributes, dtype):
    parameters = (np.asarray(scales(*shape)), np.asarray(codes(dtype, *shape)))
    for op, x in (("QuantizeLinear", X), ("DequantizeLinear", codes(dtype, *X.shape))):
        built = one_node(op, x, *parameters, opset=21, **attributes)
        assert_same(run_strop(*built), run_onnxruntime(*built))


@pytest.mark.parametrize("x", [X, abs(X), X * 0], ids=["mixed", "positive", "zero"])
def test_dynamic_quantization(x):
    built = one_node("DynamicQuantizeLinear", x, outputs=("y", "scale", "zero"))
    assert_same(run_strop(*built), run_onnxruntime(*built))


def test_the_user_is_told_once_if_only_filters_are_quantised():
    nodes = [
        helper.make_node("DequantizeLinear", ["q", "scale"], ["w"]),
        helper.make_node("Conv", ["x", "w"], ["hidden"]),
        helper.make_node("Conv", ["hidden", "w"], ["y"]),
    ]
    with pytest.warns(UserWarning, match="no faster or smaller") as warnings:
        strop.tasks(make_model(nodes, {"x": X}, {"q": codes("int8", 6, 6, 1), "scale": SCALE}))
    assert len(warnings) == 1


def kernels_after_quantizing(nodes, x, **constants):
    """Check the answer, and return the kernels. The nodes read the quantised `x` as "real"."""
    parameters = {"scale": np.float32(1 / 32), "zero": np.int8(-9)}
    first = [
        helper.make_node("QuantizeLinear", ["x", *parameters], ["q"]),
        helper.make_node("DequantizeLinear", ["q", *parameters], ["real"]),
    ]
    model = make_model([*first, *nodes], {"x": x}, parameters | constants)
    assert_same(run_strop(model, {"x": x}), run_onnxruntime(model, {"x": x}))
    return [kernel.variant for kernel in prepare(model, Options.of()).graph.kernels]


def test_a_product_after_an_unquantised_relu_runs_on_integers():
    nodes = [
        helper.make_node("Relu", ["real"], ["positive"]),
        helper.make_node("DequantizeLinear", ["stored", "scale"], ["w"]),
        helper.make_node("MatMul", ["positive", "w"], ["y"]),
    ]
    kernels = kernels_after_quantizing(nodes, X, stored=codes("int8", 21, 4))
    assert [kernel.task.op.kind for kernel in kernels] == ["elementwise", "integer_matmul"]


def test_a_transposed_sum_stores_no_floats_on_the_way():
    nodes = [
        helper.make_node("DequantizeLinear", ["stored", "scale"], ["w"]),
        helper.make_node("MatMul", ["real", "w"], ["product"]),
        helper.make_node("Transpose", ["product"], ["turned"]),
        helper.make_node("Add", ["turned", "real"], ["y"]),
    ]
    kernels = kernels_after_quantizing(nodes, floats(8, 8), stored=codes("int8", 8, 8))
    assert "dequantize" not in [getattr(kernel.task.op, "function", None) for kernel in kernels]


@pytest.mark.parametrize("depth", [40, 3001])
def test_integer_products_are_exact(depth):
    a, b, zero = codes("uint8", 2, 5, depth) | 0xC0, codes("int8", depth, 19) | 0x40, codes("int8", 19) | -0x80
    want = (a.astype("int32") - 3) @ (b.astype("int32") - zero)
    assert_same([run_with_constants("MatMulInteger", a, b, np.uint8(3), zero)[0]], [want])
    assert_same(run_strop(*one_node("MatMulInteger", a, b, np.uint8(3), zero)), [want])


@pytest.mark.parametrize(("shape", "group"), [((8, 32, 3, 3), 1), ((8, 32, 1, 1), 1), ((32, 1, 3, 3), 32)])
def test_integer_convolutions_are_exact(shape, group):
    x, constants = codes("uint8", 1, 32, 9, 9), (codes("uint8", *shape), np.uint8(7), np.uint8(1))
    got, model = run_with_constants("ConvInteger", x, *constants, group=group, pads=[1, 0, 1, 1])
    assert_same([got], run_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize(
    ("op", "shape", "weights", "bias"),
    [
        ("QLinearConv", (1, 5, 9, 9), (7, 5, 3, 3), [np.arange(7, dtype="int32") * 900]),
        ("QLinearMatMul", (9, 40), (40, 7), []),
    ],
)
def test_requantized_results_are_within_one_step(op, shape, weights, bias):
    x, filters = codes("uint8", *shape), (codes("int8", *weights) // 2, scales(7), np.zeros(7, "int8"))
    got, model = run_with_constants(op, x, SCALE, np.uint8(120), *filters, SCALE * 4, np.uint8(101), *bias)
    (want,) = run_onnxruntime(model, {"x": x})
    assert got.dtype == want.dtype
    assert abs(got.astype(int) - want).max() <= 1
    assert (got != want).mean() < 0.01
