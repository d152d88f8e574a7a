"""Weights that 16 bits hold exactly are packed in 16 bits, and give the same results."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.describe import describe
from strop.graph.narrow import NARROW_DTYPES, rounded_to
from strop.ir.dtypes import FLOAT16

DEPTH, COLUMNS = 200, 700


def product(weights):
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["rows", DEPTH])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["rows", COLUMNS])],
        [numpy_helper.from_array(weights, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


@pytest.mark.parametrize("dtype", NARROW_DTYPES)
@pytest.mark.parametrize("last", [2.0**-24, 1 + 2.0**-20], ids=["fits", "one weight does not"])
def test_every_weight_keeps_its_value(dtype, last, tmp_path):
    weights = rounded_to(dtype, np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), np.float32))
    weights[-1, -1] = last
    model = strop.compile(product(weights), threads=2)
    model.save(path := tmp_path / "model.strop")
    for runnable in (model, strop.load(path)):
        for rows in (1, 3, DEPTH):
            (y,) = runnable.run(None, {"x": np.eye(DEPTH, dtype=np.float32)[-rows:]})
            np.testing.assert_array_equal(y, weights[-rows:])
    is_smaller_in_memory = model._program.weights.nbytes < weights.nbytes
    assert is_smaller_in_memory == (last < 1)
    assert path.stat().st_size < weights.nbytes  # a file narrows all the pieces that fit, whatever the others hold


def test_products_that_differ_only_in_their_weights_are_told_apart():
    weights = np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), np.float32)
    models = [product(weights), product(rounded_to(FLOAT16, weights))]
    variants = [prepare(model, Options.of()).graph.kernels[0].variant for model in models]
    assert [describe(variant) for variant in variants] == ["row-major", "row-major, weights that fit float16"]
