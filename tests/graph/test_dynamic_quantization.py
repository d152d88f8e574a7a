"""Models that quantise as they run."""

import numpy as np
import pytest
from frontends.support import floats, make_model, run_onnxruntime
from onnx import helper

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.task_file import read_task_file, to_text
from strop.graph.catalog import Catalog, ModelTraits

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


def codes(dtype, *shape):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def test_products_with_one_input_share_its_quantisation_and_its_totals():
    nodes = [node("DynamicQuantizeLinear", "x", "q scale zero")]
    nodes += [node("MatMulInteger", f"q {name} zero w_zero", f"y{name}") for name in "ab"]
    constants = {"a": codes("uint8", 21, 5), "b": codes("uint8", 21, 19), "w_zero": np.array(3, "uint8")}
    model = opened(make_model(nodes, {"x": X}, constants, outputs=("ya", "yb")))
    kinds = [variant.task.op.kind for variant in variants(model)]
    assert (kinds.count("integer_totals"), kinds.count("integer_matmul")) == (1, 2)
    assert_equal(strop.compile(model).run(None, {"x": X}), run_onnxruntime(model, {"x": X}))


@pytest.mark.parametrize("by_row", [False, True])
def test_a_tied_embedding_stays_bytes(by_row):
    table = codes("uint8", 300, 21) // (1 if by_row else 2)
    scale, zero = (abs(floats(300)), codes("uint8", 300)) if by_row else (np.float32(0.1), np.uint8(100))
    nodes = [
        node("DequantizeLinear", "table scale zero", "w", axis=0),
        node("Gather", "w ids", "x"),
        node("Transpose", "w", "tied"),
        node("MatMul", "x tied", "y"),
    ]
    feeds = {"ids": np.array([[0, 299, 7], [5, 5, -2]])}
    model = make_model(nodes, feeds, {"table": table, "scale": np.asarray(scale), "zero": np.asarray(zero)})
    places = (x for kernel in prepare(model, Options.of()).graph.kernels for x in kernel.inputs)
    large = {x.storage for x in places if x.operand.constant and x.operand.type.size >= table.size}
    assert [storage.type.dtype for storage in large] == ["uint8"]
    ((got,), (wanted,)) = strop.compile(model).run(None, feeds), run_onnxruntime(model, feeds)
    np.testing.assert_allclose(got, wanted, atol=1e-5 * abs(wanted).max())


def test_a_task_file_keeps_the_search_for_a_range(tmp_path):
    catalog = Catalog()
    (variant, *_) = variants(quantizing(node("Neg", "x", "t")))
    catalog.add(variant, [], ModelTraits.guess(variant.task))
    (tmp_path / "tasks.json").write_text(to_text(catalog))
    assert variant.output.header
    assert [entry.variant for entry in read_task_file(tmp_path / "tasks.json")] == [variant]
