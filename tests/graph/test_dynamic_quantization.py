"""Models that quantise as they run."""

import numpy as np
import pytest
from frontends.support import floats, make_model, run_onnxruntime
from onnx import helper

import strop
from strop.compiler.prepare import Options, prepare

X = floats(2, 6, 21)


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(), outputs.split(), **attributes)


def opened(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "n"
    return model


def variants(model):
    return [kernel.variant for kernel in prepare(model, Options.of()).graph.kernels]


def quantizing(*nodes):
    nodes = [*nodes, node("DynamicQuantizeLinear", "t", "y scale zero")]
    return make_model(nodes, {"x": X}, outputs=("y", "scale", "zero"))


def assert_equal(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_a_producer_finds_the_range_through_views_and_at_any_size():
    model = opened(quantizing(node("Neg", "x", "n"), node("Transpose", "n", "t", perm=[1, 0, 2])))
    assert variants(model)[0].output.header
    assert "quantization_parameters" not in [variant.task.op.kind for variant in variants(model)]
    compiled = strop.compile(model, threads=2)
    ties = np.resize(np.arange(-20.5, 235, 0.5, "float32"), (2, 700, 21))
    for x in (X, abs(X), X * 0, ties, -ties):
        assert_equal(compiled.run(None, {"x": x}), run_onnxruntime(model, {"x": x}))
    y, scale, zero = compiled.run(None, {"x": X[:, :0]})
    assert (y.size, scale, zero) == (0, 1, 0)
    y, scale, zero = compiled.run(None, {"x": np.where(X > 1, np.float32("nan"), X)})
    assert np.isnan(scale) and zero == 0 and not y.any()


@pytest.mark.parametrize(
    "last", [node("Concat", "n x", "t", axis=1), node("Split", "n", "t u v", axis=1)], ids=["concat", "slice"]
)
def test_a_range_covers_no_more_and_no_less_than_its_tensor(last):
    model = quantizing(node("Neg", "x", "n"), last)
    x = X * np.arange(1, 7, dtype="float32")[:, None]
    assert_equal(strop.compile(model).run(None, {"x": x}), run_onnxruntime(model, {"x": x}))
