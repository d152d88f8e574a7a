import subprocess
import sys

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model
from gpu.harness import target_for
from onnx import helper

import strop.backend
from strop.api import backend as implementation

X = floats(2, 6)
RESHAPE = make_model(
    [helper.make_node("Reshape", ["x", "shape"], ["y"])], {"x": ("rows", 6), "shape": np.array([3, 4])}
)


def test_inputs_go_by_position_or_name_and_so_do_outputs():
    nodes = [helper.make_node("Sub", ["a", "b"], ["y"]), helper.make_node("Neg", ["a"], ["z"])]
    prepared = strop.backend.prepare(make_model(nodes, {"a": X, "b": X}, outputs=("z", "y")), threads=1)
    assert_same(prepared.run([X, 3 * X]), [-X, -2 * X])
    assert_same([prepared.run({"b": X, "a": 3 * X})["y"]], [2 * X])


def test_a_model_is_compiled_once_for_all_shapes_and_values(monkeypatch):
    compiled = []
    monkeypatch.setattr(
        implementation, "compile", lambda *a, **k: compiled.append(strop.compile(*a, **k)) or compiled[-1]
    )
    prepared = strop.backend.prepare(RESHAPE, threads=1)
    for x, shape in [(X, [3, 4]), (-X, [3, 4]), (X, [-1, 2]), (X[:1], [-1, 2])]:
        assert_same(prepared.run([x, np.array(shape)]), [x.reshape(shape)])
    assert [type(model) for model in compiled] == [strop.Model]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("shape", [np.int32([3, 4]), np.float64([3, 4]), np.uint64([3, 4])], ids=lambda x: x.dtype.name)
def test_a_shape_of_the_wrong_type_is_refused(shape, has_run):
    prepared = strop.backend.prepare(RESHAPE, threads=1)
    if has_run:
        prepared.run([X, np.int64([3, 4])])
    with pytest.raises(strop.InputError, match=f"'shape' is {shape.dtype}"):
        prepared.run([X, shape])


def test_a_zero_that_decides_a_size_keeps_its_sign():
    nodes = [helper.make_node("Range", ["start", "end", "step"], ["y"]), helper.make_node("Neg", ["start"], ["z"])]
    constants = {"end": np.float32(3), "step": np.float32(1)}
    prepared = strop.backend.prepare(make_model(nodes, {"start": np.float32(0)}, constants, ("y", "z")), threads=1)
    for zero in np.float32([0.0, -0.0, 0.0]):
        y, z = prepared.run([zero])
        assert y.tolist() == [0, 1, 2] and np.signbit(z) != np.signbit(zero)


@pytest.mark.system
def test_for_a_gpu_the_inputs_that_decide_sizes_become_constants():
    target_for("vulkan")
    prepared = strop.backend.prepare(RESHAPE, target="vulkan")
    for x, shape in [(X, [3, 4]), (-X, [3, 4]), (X, [-1, 2]), (X[:1], [-1, 2])]:
        assert_same(prepared.run([x, np.array(shape)]), [x.reshape(shape)])
    node = helper.make_node("ReduceSum", ["x", "axes"], ["y"], keepdims=0)
    assert_same(strop.backend.run_node(node, [X, np.array([-1])], target="vulkan"), [X.sum(1)])
    with pytest.raises(strop.UnsupportedError, match="the count of 'y'"):
        strop.backend.run_node(helper.make_node("NonZero", ["x"], ["y"]), [X], target="vulkan")


def test_one_node_runs_at_the_opset_given():
    node = helper.make_node("ReduceSum", ["x"], ["y"], axes=[1])
    assert_same(strop.backend.run_node(node, [X], opset_version=11), [X.sum(1, keepdims=True)])
    clip = helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_same(strop.backend.run_node(clip, [X, np.float32(0)]), [np.minimum(X, 0)])


def test_refusals():
    assert strop.backend.supports_device("CPU")
    with pytest.raises(strop.StropError, match="no device 'CUDA'"):
        strop.backend.prepare(RESHAPE, "CUDA")
    with pytest.raises(strop.StropError, match="Give one for each"):
        strop.backend.run_model(RESHAPE, [X])


def test_it_needs_no_import_of_its_own():
    script = "import strop; print(strop.backend.supports_device('CPU'))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
