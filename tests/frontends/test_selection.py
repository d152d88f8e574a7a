"""Selections whose size data decides, against ONNX Runtime. Each model is compiled once, with open sizes."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from draws import draws
from frontends.agreement import run_folded
from frontends.support import assert_same, floats, make_model, run_onnxruntime
from onnx import helper

import strop


@cache
def one_open_node(op, *inputs, outputs=("y",), **attributes):
    """Each input is a dtype and then its dimensions. They are called a, b, c and so on."""
    names = "abcde"[: len(inputs)]
    model = make_model([helper.make_node(op, names, outputs, "n", **attributes)], {}, outputs=outputs)
    for name, (dtype, *dims) in zip(names, inputs):
        code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        model.graph.input.append(helper.make_tensor_value_info(name, code, dims))
    return model, strop.compile(model, threads=2)


def assert_agrees(models, *arrays, expected=None):
    model, compiled = models
    feeds = dict(zip("abcde", map(np.asarray, arrays)))
    expected = expected or run_onnxruntime(model, feeds)
    assert_same(compiled.run(None, feeds), expected)
    assert_same(run_folded(model, feeds), expected)


@draws(20)
def test_non_zero(seed):
    random = np.random.default_rng(seed)
    shape = random.choice([0, 1, 2, 5, 33, 70, 600], 2)
    x = random.choice(np.float32([np.nan, 1e-30, -2]), (shape[0], 3, shape[1]))
    x[random.random(x.shape) >= random.choice([0, 0.001, 0.5, 1])] = random.choice([0.0, -0.0])
    assert_agrees(one_open_node("NonZero", ("float32", "n", 3, "m")), x)


@pytest.mark.parametrize("length", [16_384 * 2 - 1, 16_384 * 2, 16_384 * 64 + 5, 16_384 * 65 + 40, 3_000_001])
def test_compress_shares_out_a_long_condition(length):
    random = np.random.default_rng(length)
    x = random.integers(0, 100, (length, 1), "int8")
    assert_agrees(one_open_node("Compress", ("int8", "n", "k"), ("bool", "m")), x, random.random(length) < 0.3)


@pytest.mark.parametrize("length", [0, 3, 7, 9])
def test_compress_drops_the_excess_of_the_axis_or_of_the_condition(length):
    models = one_open_node("Compress", ("float32", 2, "n"), ("bool", "m"), axis=-1)
    assert_agrees(models, floats(2, 7), np.arange(length) % 3 != 1)


def unique(dtype, *dims, **attributes):
    return one_open_node("Unique", (dtype, *dims), outputs=("y", "firsts", "inverse", "counts"), **attributes)


@draws(12)
def test_unique_elements(seed):
    random = np.random.default_rng(seed)
    pool = random.integers(-(2**63), 2**63 - 1, random.choice([1, 5, 900])) >> random.choice([0, 40, 60])
    x = random.choice(pool, (random.choice([0, 1, 20, 21, 700]), 2))
    assert_agrees(unique("int64", "n", 2, sorted=0), x)


@draws(12)
def test_unique_slices(seed):
    random = np.random.default_rng(seed)
    x = random.choice(np.float32([-1.5, 0.1, 3e9]), (2, random.choice([1, 9, 300]), random.integers(1, 3)))
    assert_agrees(unique("float32", 2, "n", "m", axis=-2), x)


def test_unique_takes_the_zeros_for_equal_and_all_nans_too():
    """As NumPy does. What ONNX Runtime makes of NaN depends on where it stands."""
    for repeats in (1, 9):
        x = np.tile(np.float32([np.nan, -0.0, np.inf, 0.0, -np.nan, -np.inf]), repeats)
        values, *tables = np.unique(x, True, True, True)
        expected = [np.stack([values] * 2)[..., None], *tables]
        assert_agrees(unique("float32", 2, "n", "m", axis=-2), np.stack([x] * 2)[..., None], expected=expected)


def suppression(inputs=5, **attributes):
    types = [("float32", "b", "n", 4), ("float32", "b", "c", "n"), ("int64", 1), ("float32",), ("float32", 1)]
    return one_open_node("NonMaxSuppression", *types[:inputs], **attributes)


@draws(40)
def test_non_max_suppression(seed):
    random = np.random.default_rng(seed)
    images, classes = random.choice([1, 2, 3], 2)
    count = random.choice([0, 1, 7, 41, 600])
    # Whole numbers give ties, empty boxes, and overlaps that are exactly at the limit.
    starts = random.integers(0, random.choice([4, 60]), (images, count, 2))
    sizes = random.integers(-2, 9, starts.shape)
    scores = random.standard_normal((images, classes, count), "float32").round(random.choice([0, 5]))
    limits = [[random.choice([-1, 2, 33, 2**63 - 1, 2**63 - 1])], np.float32(random.choice([0, 0.2, 0.5, 0.5, 1]))]
    if seed % 2:
        scores[scores < -1] = -np.inf
        assert_agrees(suppression(4, center_point_box=1), np.dstack([starts, sizes]).astype("f"), scores, *limits)
    else:
        threshold = np.float32([random.choice([-9, 0, 2])])
        assert_agrees(suppression(), np.dstack([starts, starts + sizes]).astype("f"), scores, *limits, threshold)


def test_suppression_goes_on_when_the_best_boxes_are_all_alike():
    boxes = np.float32([[0, 0, 1, 1]] * 900 + [[5, 5, 6, 6], [8, 8, 9, 9], [2, 2, 3, 3]])[None]
    scores = np.linspace(1, 0.1, 903, dtype="f")[None, None]
    expected = [np.array([[0, 0, 0], [0, 0, 900], [0, 0, 901]])]
    assert_agrees(suppression(), boxes, scores, [3], np.float32(0.5), np.float32([0]), expected=expected)


@pytest.mark.parametrize("overlap", [-0.1, 1.5, np.nan])
def test_an_overlap_that_is_no_share_is_an_error_that_leaves_the_model_usable(overlap):
    arrays = [floats(1, 9, 4), floats(1, 2, 9), np.array([5]), np.array(0.3, "f"), np.float32([0])]
    with pytest.raises(strop.StropError, match=r"node 'n' \(NonMaxSuppression\).*between 0 and 1"):
        suppression()[1].run(None, dict(zip("abcde", arrays)) | {"d": np.array(overlap, "f")})
    assert_agrees(suppression(), *arrays)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 1), ("int64", 0), ("uint8", 1)])
def test_top_k_of_many(dtype, largest):
    model = make_model(
        [helper.make_node("TopK", ["a", "k"], ["y", "at"], axis=0, largest=largest)],
        {"a": np.zeros((1, 2), dtype)},
        {"k": [70]},
        outputs=("y", "at"),
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    compiled = strop.compile(model, threads=2)
    random = np.random.default_rng(0)
    for length, spread in product([70, 71, 150, 5000], [0, 3, 100, 1e15]):
        x = (random.standard_normal((length, 2)) * spread).astype("int64").astype(dtype)
        order = np.argsort(-x.astype(float) if largest else x, 0, kind="stable")[:70]
        assert_same(compiled.run(None, {"a": x}), [np.take_along_axis(x, order, 0), order])
