"""Models that ask for too much are refused before anything is allocated, and wild values do no harm."""

import tracemalloc

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
from onnx.helper import make_node

import strop
from strop.graph.limits import HIGHEST_RANK, MOST_BYTES

X = floats(2, 3)
HUGE = 2**45
WILD = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30], "float32")
IMAGE = floats(1, 2, 4, 5)


def refusal(model):
    """NumPy reports its arrays to tracemalloc, even those whose pages are never touched."""
    strop.compile(one_node("Relu", X)[0], threads=1)  # or imports would count
    tracemalloc.start()
    try:
        with pytest.raises(strop.UnsupportedError) as caught:
            strop.compile(model, threads=1)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    return str(caught.value)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("ConstantOfShape", [[HUGE]], {}),
        ("Expand", [X, [HUGE, 2, 3]], {}),
        ("Range", [0, HUGE, 1], {}),
        ("Range", [0.0, 1.0, 1e-30], {}),
        ("Tile", [X, [HUGE, 1]], {}),
        *[("Pad", [X, [0, 0, 0, HUGE]], {"mode": mode}) for mode in ("constant", "edge", "reflect")],
        ("Resize", [X, None, None, [2, HUGE]], {}),
        ("Resize", [X, None, [1.0, 1e15]], {"mode": "linear"}),
        ("OneHot", [np.array([1]), HUGE, [0.0, 1.0]], {}),
    ],
)
def test_a_huge_result(op, operands, attributes):
    text = refusal(one_node(op, *operands, **attributes)[0])
    assert text.startswith(f"node 'n' ({op})") and "Use smaller shapes" in text


def test_a_size_that_wraps_to_zero_in_64_bits():
    with pytest.raises(strop.InputError, match=r"4294967296,4294967296\] would take"):
        strop.compile(one_node("ConstantOfShape", [2**32] * 2)[0], threads=1)


def test_a_huge_input():
    assert "Use smaller shapes" in refusal(make_model([make_node("Relu", ["x"], ["y"])], {"x": [HUGE]}))


def test_a_huge_weight_with_no_data():
    model, _ = one_node("Add", X, [1.0])
    model.graph.initializer[0].dims[0] = HUGE
    assert "initializer 'in1'" in refusal(model)


def test_constants_that_are_too_large_only_together():
    nodes = [make_node("ConstantOfShape", ["shape"], [name]) for name in "abc"]
    model = make_model(nodes, {}, {"shape": [MOST_BYTES // 8]}, outputs="abc")
    assert "the constants that the model computes" in refusal(model)


def test_the_highest_rank():
    shape = [*[1] * (HIGHEST_RANK - 2), *X.shape]
    assert_same(run_strop(*one_node("Neg", X.reshape(shape))), [-X.reshape(shape)])
    for model, _ in (one_node("Neg", X.reshape(1, *shape)), one_node("Reshape", X, [1, *shape])):
        assert f"{HIGHEST_RANK + 1} axes" in refusal(model)


@pytest.mark.parametrize("code", [6, 7], ids=["int32", "int64"])
def test_wild_values_cast_to_indices(code):
    nodes = [make_node("Cast", ["x"], ["at"], to=code), make_node("Gather", ["table", "at"], ["y"])]
    compiled = strop.compile(make_model(nodes, {"x": [1]}, {"table": X}), threads=1)
    for value in WILD[1:]:
        with pytest.raises(strop.InputError, match="out of range"):
            compiled.run(None, {"x": np.array([value])})
    assert_same(compiled.run(None, {"x": WILD[:1]}), [X[:1]])  # NaN casts to 0


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_wild_values_in_a_resize(mode):
    settings = {"mode": mode, "coordinate_transformation_mode": "tf_crop_and_resize"}
    roi = np.array([0, 0, 0.1, 0.2, 1, 1, 0.9, 0.7], "float32")
    model, feeds = one_node("Resize", IMAGE, roi, None, [1, 2, 3, 7], **settings)
    compiled = strop.compile(model, threads=1)
    for value in WILD:
        compiled.run(None, feeds | {"in1": np.full_like(roi, value)})
    assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))

    model, feeds = one_node("Resize", IMAGE, None, None, [1, 2, 3, 7], mode=mode)
    spoilt = IMAGE.copy()
    spoilt[0, 0] = WILD
    (y,) = run_strop(model, {"in0": spoilt})
    assert_same([y[:, 1]], [run_onnxruntime(model, feeds)[0][:, 1]])


@pytest.mark.parametrize("scale", [np.nan, np.inf])
def test_a_wild_scale_is_refused(scale):
    with pytest.raises(strop.InputError, match="positive numbers"):
        strop.compile(one_node("Resize", X, None, [1.0, scale])[0], threads=1)
