"""Operators that read or write by indices, and those that select by value."""

import numpy as np
import pytest
from frontends.agreement import assert_agrees, case, integers
from frontends.support import assert_same, floats, one_node, run_onnxruntime

import strop

X = floats(2, 8, 4, 6)
TABLE = floats(5, 37)
TOP = {"outputs": ("values", "indices")}
FAR = 2**63 - 1
CASES = [
    case("Gather", TABLE, integers(-5, 5, 2, 3)),
    case("Gather", X, np.array(-2, "int32"), axis=2),
    case("Gather", TABLE, integers(0, 5, 0)),
    case("GatherElements", X, integers(-4, 4, 2, 1, 7, 5), axis=-2),
    case("GatherND", X, integers(-2, 2, 3, 2)),
    case("GatherND", X, integers(-4, 4, 2, 5, 3), batch_dims=1),
    case("Scatter", TABLE, np.array([[3], [0]]), floats(2, 1), opset=10),
    *(
        case("ScatterElements", TABLE, integers(-3, 3, 4, 50), floats(4, 50), axis=1, reduction=reduction, opset=18)
        for reduction in ("none", "mul", "min")
    ),
    *(case("ScatterND", TABLE, integers(-5, 5, 9, 1), floats(9, 37), reduction=r, opset=18) for r in ("add", "max")),
    case("ScatterND", X > 0, np.array([[1, -1], [0, 3]]), floats(2, 4, 6) > 0),
    case("ScatterND", TABLE, integers(0, 5, 0, 2), floats(0)),
    case("TensorScatter", X, floats(2, 8, 2, 6), np.array([2, 0]), opset=24),
    case("TensorScatter", X, floats(2, 3, 4, 6), np.array([7, 21]), axis=1, mode="circular", opset=24),
    case("TopK", X, k=8, axis=1, opset=9, **TOP),
    case("TopK", integers(0, 9, 3, 200, dtype="int32"), [37], largest=0, **TOP),
    case("TopK", X.astype("float64"), [1], axis=0, **TOP),
    case("TopK", TABLE, [0], **TOP),
    case("Tile", X, [2, 1, 1, 3]),
    case("Tile", TABLE, [0, 2]),
    *(case("DepthToSpace", X, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    case("SpaceToDepth", X, blocksize=2, opset=7),
    case("ReverseSequence", X, np.array([5, 8]), batch_axis=0, time_axis=1),
    case("ReverseSequence", floats(4, 3), np.array([0, 1, 3])),
    case("CenterCropPad", X, [7, 3], axes=[2, -1], opset=18),
    case("Pad", X, pads=[0, 0, 1, 2, 0, 0, 3, -1], mode="reflect", opset=7),
    case("Pad", TABLE > 0, [1, 0, 0, 2], np.array(True), opset=25),
    case("Pad", floats(0, 3), [1, 0, 1, 0]),
    case("Det", floats(3, 5, 5)),
    case("Det", np.array([[0, 1, 2], [0, 3, 4], [0, 5, 7]], "float32")),
    case("NonZero", [[0, 2], [3, 0], [1, 1]]),
    case("Compress", X, [False, True, True], axis=1),
    case("Compress", TABLE, [False, False]),
    case("Compress", TABLE, np.array([[False], [True]]), axis=0),
    case("NonZero", X > 0),
    case("NonZero", floats(3, 0)),
    case("Unique", floats(0), outputs=tuple("abcd")),
    case("Unique", integers(-3, 3, 2, 50, dtype="int8"), axis=1, sorted=0, outputs=tuple("abcd")),
    case("NonMaxSuppression", floats(2, 600, 4), floats(2, 3, 600), [2**63 - 1], [0.2], [1.0]),
    case("NonMaxSuppression", floats(1, 9, 4), floats(1, 1, 9)),
    *(case("Unique", [3, 1, 3, 7, 1, 0], sorted=flag, outputs=tuple("abcd")) for flag in (0, 1)),
    case("Unique", [[2, 1, 2], [0, 5, 0]], axis=1, sorted=0, outputs=tuple("abcd")),
    *(
        case("NonMaxSuppression", abs(floats(2, 30, 4)).tolist(), floats(2, 3, 30).tolist(), [9], [0.2], [0.1], **form)
        for form in ({}, {"center_point_box": 1})
    ),
]


@pytest.mark.parametrize(("op", "operands", "settings"), CASES)
def test_agrees_with_onnxruntime(op, operands, settings):
    assert_agrees(op, *operands, **settings)


@pytest.mark.parametrize("values", [[FAR, FAR - 2, FAR - 3], [-FAR, 4, -FAR], [-3, 1, 0]])
def test_a_scattered_mean_of_integers_rounds_down_and_cannot_overflow(values):
    operands = np.array([values[0], 7]), np.array([0, -2]), np.array(values[1:])
    expected = [np.array([sum(values) // 3, 7])]
    assert_agrees("ScatterElements", *operands, reduction="mean", opset=29, expected=expected)


def test_top_k_puts_nan_first_and_takes_the_zeros_for_equal():
    x = np.array([-0.0, np.inf, -np.nan, 0.0, -np.inf, np.nan, -1], "float32")
    for largest, order in ((1, [2, 5, 1, 0, 3, 6]), (0, [4, 6, 0, 3, 1, 2])):
        assert_agrees("TopK", x, [6], largest=largest, expected=[x[order], np.array(order)], **TOP)


def test_top_k_of_many():
    assert_agrees("TopK", floats(100_000).round(2), [1000], **TOP)


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        case("Gather", TABLE, np.array([1, 4])),
        case("GatherND", TABLE, np.array([[1, 36]])),
        case("ScatterND", TABLE, np.array([[1], [4]]), floats(2, 37)),
        case("TensorScatter", X, floats(2, 8, 2, 6), np.array([0, 2]), opset=24),
        case("ReverseSequence", floats(4, 2), np.array([1, 4])),
    ],
)
def test_an_index_out_of_range_is_an_error_that_leaves_the_model_usable(op, operands, settings):
    model, feeds = one_node(op, *operands, **settings)
    compiled = strop.compile(model, threads=2)
    name = next(name for name, array in feeds.items() if array.dtype == "int64")
    for indices in (feeds[name] + 1, feeds[name] - 99, np.full_like(feeds[name], FAR), feeds[name] + 2**32):
        with pytest.raises(strop.StropError, match=f"node 'n' \\({op}\\).*out of range"):
            compiled.run(None, feeds | {name: indices})
    assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))
