"""Models at the edge of ONNX's rules, and values at the edge of their types."""

import numpy as np
import pytest
from frontends.agreement import assert_agrees
from frontends.support import assert_same, floats, one_node, run_onnxruntime, run_strop

X = floats(1, 2, 6, 7)
UNBOUNDED = [-np.inf, np.inf, np.nan, 1]


@pytest.mark.parametrize("auto_pad", ["VALID", "SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize(
    ("op", "attributes"), [("MaxPool", {}), ("AveragePool", {"count_include_pad": 1}), ("LpPool", {})]
)
def test_a_pool_follows_auto_pad_and_not_its_pads(op, attributes, auto_pad):
    window = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 2, 2], "auto_pad": auto_pad}
    with pytest.warns(UserWarning, match="both pads and auto_pad"):
        assert_agrees(op, X, **window, **attributes)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("bounds", [(None, None), (0, None), (None, 6), (-np.inf, np.inf)], ids=str)
def test_clip_has_the_largest_float_for_a_bound_that_is_left_out(dtype, bounds):
    given = [None if bound is None else np.array(bound, dtype) for bound in bounds]
    model, feeds = one_node("Clip", np.array(UNBOUNDED, dtype), *given)
    np.testing.assert_array_equal(run_strop(model, feeds)[0], run_onnxruntime(model, feeds)[0], strict=True)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("bounds", [{}, {"min": 0.0}, {"max": 6.0}], ids=str)
def test_clip_before_opset_11_has_the_largest_float32(dtype, bounds):
    model, feeds = one_node("Clip", np.array(UNBOUNDED, dtype), opset=10, **bounds)
    np.testing.assert_array_equal(run_strop(model, feeds)[0], run_onnxruntime(model, feeds)[0], strict=True)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_clip_with_no_bounds_keeps_the_extreme_integers(dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    assert_same(run_strop(*one_node("Clip", x)), [x])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_max_pool_gives_the_first_nan_of_a_window_and_its_index(dtype):
    x = np.array([[[np.nan, 9, 9, np.nan, np.nan, np.nan, -np.inf, -np.inf, 1, np.inf]]], dtype)
    maxima = np.array([[[np.nan, np.nan, np.nan, -np.inf, np.inf]]], dtype)
    expected = [maxima, np.array([[[0, 3, 4, 6, 9]]])]
    assert_agrees("MaxPool", x, kernel_shape=[2], strides=[2], outputs=("y", "at"), expected=expected)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [("MaxPool", {"kernel_shape": [2, 2]}), ("GlobalMaxPool", {}), ("ReduceMax", {"axes": [2, 3]})],
)
def test_a_nan_is_kept_wherever_it_stands_and_not_only_where_onnxruntime_keeps_it(op, attributes):
    x = floats(1, 5, 2, 2)
    for position in range(4):
        x[0, position].flat[position] = np.nan
    model, feeds = one_node(op, x, **attributes)
    (ours,), (theirs,) = run_strop(model, feeds), run_onnxruntime(model, feeds)
    assert np.isnan(ours).ravel().tolist() == [True, True, True, True, False]
    assert ours[0, 4] == theirs[0, 4]
