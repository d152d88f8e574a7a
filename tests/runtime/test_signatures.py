"""Inputs and outputs as exporters leave them."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, onnxruntime, run_onnxruntime, run_strop
from onnx.helper import make_node

import strop
from strop.graph.limits import MOST_BYTES

X = floats(2, 3)
ADD = [make_node("Add", ["x", "w"], ["y"])]


@pytest.mark.parametrize("dims", [(2, 3), ("n", 3)])
def test_outputs_that_repeat_or_are_inputs_or_weights(dims):
    names = ["y", "x", "y", "w"]
    model = strop.compile(make_model(ADD, {"x": dims}, {"w": X + 1}, names), threads=1)
    assert [y.name for y in model.get_outputs()] == names
    outputs = model.run(None, {"x": X})
    assert_same(outputs, [2 * X + 1, X, 2 * X + 1, X + 1])
    assert not np.shares_memory(outputs[0], outputs[2]) and not np.shares_memory(outputs[1], X)


def test_a_weight_listed_as_an_input_cannot_be_fed(tmp_path):
    source = make_model(ADD, {"x": X, "w": X}, {"w": X})
    strop.compile(source, threads=1).save(tmp_path / "m.strop")
    model = strop.load(tmp_path / "m.strop")
    assert [x.name for x in model.get_inputs()] == ["x"]
    with pytest.raises(strop.InputError, match="'w' is a weight, which is compiled in"):
        model.run(None, {"x": X, "w": X})
    with pytest.raises(strop.ShapeError, match="'w', which is a weight"):
        strop.compile(source, shapes={"w": (2, 3)})


@pytest.mark.parametrize("x", [np.array(2, "f"), np.zeros((0, 3), "f"), X.astype("float16")], ids=str)
def test_scalars_empty_tensors_and_float16_under_odd_names(x):
    nodes = [make_node("Add", ["a:0 層", "w"], ["a/b\n"])]
    source = make_model(nodes, {"a:0 層": x}, {"w": x}, ["a/b\n"])
    assert_same(run_strop(source, {"a:0 層": x}), [np.asarray(x + x)])


def test_as_many_inputs_under_a_wrong_name(adder):
    with pytest.raises(strop.InputError, match="input 'n' is missing; there is no input 'm'"):
        adder.run(None, {"a": X, "b": X[0], "m": np.zeros(2, "uint8")})


def test_a_model_larger_than_memory_is_refused():
    nodes = [make_node(op, ["x"], [op]) for op in ("Relu", "Neg", "Abs")]
    with pytest.raises(strop.UnsupportedError, match="weights and activations would take"):
        strop.compile(make_model(nodes, {"x": [MOST_BYTES // 8 >> 20, 1 << 20]}, outputs=("Relu", "Neg", "Abs")))


@pytest.mark.parametrize("dims", [(2, 3), ("n", 3)])
def test_a_scalar_input_takes_one_element_in_any_shape(dims):
    source = make_model(ADD, {"x": dims, "w": ()})
    model = strop.compile(source, threads=1)
    for shape in [(1,), (), (1, 1)]:
        feeds = {"x": X, "w": np.full(shape, 2, "float32")}
        assert_same(model.run(None, feeds), run_onnxruntime(source, feeds))
    with pytest.raises(strop.InputError, match=r"'w' has shape"):
        model.run(None, {"x": X, "w": X[0]})


def test_arrays_that_bind_shapes_may_give_a_scalar_as_one_element(tmp_path):
    source, feeds = make_model(ADD, {"x": X, "w": ()}), {"x": X, "w": np.float32([2])}
    strop.compile(source, shapes={"w": [1]}, threads=1).save(tmp_path / "m.strop")
    for model in (source, tmp_path / "m.strop"):
        assert_same([y for _, y in strop.run(model, inputs=feeds, threads=1)], [X + 2])


def test_a_vector_input_takes_no_scalar():
    model = strop.compile(make_model(ADD, {"x": X, "w": (1,)}), threads=1)
    with pytest.raises(strop.InputError, match=r"'w' has shape \[\]"):
        model.run(None, {"x": X, "w": np.float32(2)})


@pytest.mark.parametrize("dims", [(2, 3), ("n", 3)])
def test_run_takes_onnxruntimes_third_argument(dims):
    model = strop.compile(make_model(ADD, {"x": dims}, {"w": X}), threads=1)
    assert_same(model.run(None, {"x": X}, None), [X + X])
    assert_same(model.run(["y"], {"x": X}, run_options=onnxruntime.RunOptions()), [X + X])
