"""Pools and reductions of a quantised tensor are taken on its integers."""

from random import Random

import numpy as np
import pytest
from draws import draws
from onnx import TensorProto, helper, numpy_helper
from templates import reference

import strop
from strop import ops
from strop.compiler.options import Options
from strop.compiler.prepare import prepare

SCALE = np.float32(0.037)


def after_dequantizing(nodes, shape, zero):
    """The nodes read `real`, and write `y`."""
    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in [("scale", SCALE), ("zero", zero)]]
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(zero.dtype), shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    nodes = [helper.make_node("DequantizeLinear", ["x", "scale", "zero"], ["real"]), *nodes]
    graph = helper.make_graph(nodes, "pool", [x], [y], constants)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def integers(dtype, shape=(), seed=0):
    return np.random.default_rng(seed).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def decoded(x, zero):
    return (x.astype(np.float64) - zero) * SCALE


def kinds(source):
    return [kernel.variant.task.op.kind for kernel in prepare(source, Options.of()).graph.kernels]


@pytest.mark.system
@draws(8)
def test_an_average_pool_divides_by_the_taps_that_count(seed):
    draw = Random(seed)
    rank = draw.choice((1, 2, 2, 3))
    kernel, strides, dilations = ([draw.choice(x) for _ in range(rank)] for x in [(2, 3), (1, 2, 3), (1, 1, 1, 2)])
    pads = [draw.randrange(2) for _ in range(2 * rank)]
    count_pads = draw.random() < 0.6 and max(dilations) == 1
    op = ops.AveragePool(strides, dilations, pads, tuple(kernel), draw.random() < 0.6, count_pads)
    node = helper.make_node(
        "AveragePool",
        ["real"],
        ["y"],
        kernel_shape=kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        ceil_mode=op.ceil_mode,
        count_include_pad=op.count_pads,
    )
    dtype, channels = draw.choice((np.uint8, np.int8)), draw.choice((1, 3, 16, 40))
    zero = integers(dtype, seed=seed)
    is_open = seed % 3 == 0
    shapes = [(2, channels, *(draw.randint(6, 12) for _ in range(rank))) for _ in range(3 if is_open else 1)]
    source = after_dequantizing([node], ("n", channels, *"abc"[:rank]) if is_open else shapes[0], zero)
    assert (is_open and op.ceil_mode) or "integer_conv" in kinds(source)
    model = strop.compile(source)
    for shape in shapes:
        x = integers(dtype, shape, seed)
        np.testing.assert_allclose(
            model.run(None, {"x": x})[0], reference.apply(op, decoded(x, zero)), rtol=1e-6, atol=1e-12
        )


@pytest.mark.parametrize(
    ("operator", "attributes", "function", "dtype"),
    [
        ("GlobalAveragePool", {}, np.mean, np.uint8),
        ("AveragePool", {"kernel_shape": [5, 7]}, np.mean, np.int16),
        ("GlobalMaxPool", {}, np.max, np.int8),
    ],
)
def test_a_global_pool_is_one_kernel(operator, attributes, function, dtype):
    x, zero = integers(dtype, (2, 19, 5, 7)), integers(dtype, seed=1)
    source = after_dequantizing([helper.make_node(operator, ["real"], ["y"], **attributes)], x.shape, zero)
    assert len(kinds(source)) == 1
    (got,) = strop.compile(source).run(None, {"x": x})
    np.testing.assert_allclose(got, function(decoded(x, zero), (2, 3), keepdims=True), rtol=1e-6)


@pytest.mark.system
@pytest.mark.parametrize("length", [1 << 25, "length"])
def test_a_sum_beyond_32_bits_does_not_wrap(length):
    source = after_dequantizing([helper.make_node("ReduceSum", ["real"], ["y"])], [length], np.uint8(3))
    (got,) = strop.compile(source).run(None, {"x": np.full(1 << 25, 255, np.uint8)})
    assert got.tolist() == [np.float32(252 << 25) * SCALE]


def test_a_mean_inside_a_normalisation_stays_there():
    nodes = [
        helper.make_node("Constant", [], ["axes"], value_ints=[-1]),
        helper.make_node("Constant", [], ["epsilon"], value_float=1e-5),
        helper.make_node("ReduceMean", ["real", "axes"], ["mean"]),
        helper.make_node("Sub", ["real", "mean"], ["deviation"]),
        helper.make_node("Mul", ["deviation", "deviation"], ["square"]),
        helper.make_node("ReduceMean", ["square", "axes"], ["variance"]),
        helper.make_node("Add", ["variance", "epsilon"], ["raised"]),
        helper.make_node("Sqrt", ["raised"], ["spread"]),
        helper.make_node("Div", ["deviation", "spread"], ["y"]),
    ]
    assert kinds(after_dequantizing(nodes, (4, 32), np.uint8(7))) == ["dequantizing_normalize"]
