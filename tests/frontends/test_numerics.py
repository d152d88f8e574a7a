"""Elementwise operators, reductions and masks, against ONNX Runtime or NumPy."""

import numpy as np
import pytest
from frontends.support import assert_same, floats, make_model, one_node, run_onnxruntime, run_strop
from onnx import TensorProto, helper

from strop.errors import StropError

X = floats(3, 4, 19)
WHOLE = np.rint(X * 3).astype("int32")
EXTREMES = np.float32([-np.inf, -1e30, -100, -1, 0, 1e-20, 1, 100, 1e30, np.inf, np.nan])


def case(op, *operands, **settings):
    return pytest.param(*one_node(op, *operands, **settings), id="-".join([op, *map(str, settings.values())]))


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        *(case("Pow", abs(X), exponent) for exponent in (1.0, 2.0, 3.0, 0.5, -0.5, -1.0, 2.5, [[[[2.0]]]])),
        case("Pow", X, WHOLE),
        case("Pow", WHOLE, abs(WHOLE[0]).astype("int64")),
        case("Pow", abs(WHOLE), abs(WHOLE[0]).astype("float32") / 2),
        case("Mod", WHOLE, WHOLE[0] | 1),
        case("Mod", WHOLE, WHOLE[0] | 1, fmod=1),
        case("Mod", X * 1e6, X[0], fmod=1),
        case("BitShift", WHOLE.astype("uint8"), WHOLE[0].astype("uint8") % 8, direction="RIGHT"),
        case("BitwiseXor", WHOLE, WHOLE[0], opset=18),
        case("Sign", WHOLE),
        case("IsInf", EXTREMES, detect_positive=0),
        case("IsInf", EXTREMES, detect_positive=0, detect_negative=0),
        case("Elu", EXTREMES, alpha=0.3),
        case("Selu", X, opset=7),
        case("Celu", X, alpha=2.0),
        case("Softplus", EXTREMES),
        case("Softsign", X),
        case("Mish", X * 20, opset=18),
        case("Gelu", X * 3, opset=20),
        case("Gelu", X * 3, opset=20, approximate="tanh"),
        case("Shrink", WHOLE, lambd=1.5, bias=1.0),
        case("ThresholdedRelu", X, opset=10),
        case("Dropout", X, outputs=("y", "mask")),
        case("Range", 0.0, 0.3, 0.1),
        case("Range", 10, -3, -4),
        case("Range", 3, 1, 1),
        case("EyeLike", X[0], k=2, dtype=TensorProto.INT64),
        case("Trilu", X, np.array(-1)),
        case("Trilu", X > 0, np.array(5), upper=0),
        case("OneHot", WHOLE.astype("int64"), 4, np.float32([2, 5]), axis=1),
        case("HannWindow", 400),
        case("HammingWindow", 400, periodic=0),
        case("BlackmanWindow", 400),
        case("ReduceL1", WHOLE, axes=[1], opset=11),
        case("ReduceL2", X, [0, -1], keepdims=0, opset=18),
        case("ReduceL2", WHOLE, axes=[2]),
        case("ReduceLogSum", abs(X)),
        case("ReduceLogSumExp", X * 200, axes=[1]),
        case("ReduceSumSquare", X, noop_with_empty_axes=1, opset=18),
        case("ArgMax", WHOLE, axis=-1, select_last_index=1),
        case("ArgMin", WHOLE.astype("float32"), axis=1, keepdims=0),
        *(case(op, X * 50, axis=1, opset=opset) for op in ("Hardmax", "LogSoftmax") for opset in (11, 13)),
        case("Softmax", X.astype("float64")),
        case("GlobalLpPool", X, p=3),
        case("LpNormalization", X * np.float32([[0], [1], [1], [1]])),
        case("LpNormalization", X, p=1, axis=0),
        case("CumSum", X, 1),
        case("CumSum", WHOLE, -1, exclusive=1, reverse=1),
        case("CumSum", X[:1], 0, exclusive=1),
        case("CumSum", floats(3000), 0),
    ],
)
def test_agrees_with_onnxruntime(model, feeds):
    assert_same(run_strop(model, feeds), run_onnxruntime(model, feeds))


def run(op, *operands, **settings):
    return run_strop(*one_node(op, *operands, **settings))[0]


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin", "ArgMax", "ArgMin"])
def test_nan_wins_an_extreme(op):
    x = np.where(X[0] > 1.7, np.nan, X[0])
    want = getattr(np, op.removeprefix("Reduce").lower())(x, 1, keepdims=True)
    np.testing.assert_array_equal(run(op, x, **({"axis": 1} if "Arg" in op else {"axes": [1]})), want)


def test_log_sum_exp_of_infinities():
    x = np.float32([[-np.inf, -np.inf, -np.inf], [-np.inf, 900, 900], [np.inf, np.inf, 1], [1, np.nan, np.inf]])
    with np.errstate(invalid="ignore"):
        want = np.logaddexp.accumulate(x, 1)
    assert_same([run("LogCumSumExp", x, axis=1, opset=29), run("ReduceLogSumExp", x, axes=[1])], [want, want[:, -1:]])


def test_log_softmax_keeps_the_digits_of_a_near_certainty():
    x = np.float32([[0, -20, -np.inf], [7, 7, -200]])
    np.testing.assert_allclose(run("LogSoftmax", x)[:, 0], [-np.exp(-20), -np.log(2)], 1e-6)


def test_integer_powers_are_exact():
    bases, exponents = np.int64([3, -3, -1, -1, 1, 2, 0, -1]), np.int64([39, 39, -3, 1000, -5, -1, 64, 1001])
    assert run("Pow", bases, exponents).tolist() == [3**39, -(3**39), -1, 1, 1, 0, 0, -1]


def test_casts_round_to_float16_and_leave_it():
    nodes = [
        helper.make_node("Cast", ["x"], ["half"], to=TensorProto.FLOAT16),
        helper.make_node("Cast", ["half"], ["y"], to=TensorProto.FLOAT),
        helper.make_node("CastLike", ["x", "half"], ["like"]),
    ]
    half = X.astype("float16")
    got = run_strop(make_model(nodes, {"x": X}, outputs=("y", "like")), {"x": X})
    for actual, wanted in zip(got, (half.astype("float32"), half), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def test_bit_cast_keeps_every_float16():
    bits = np.arange(1 << 16, dtype="uint16")
    np.testing.assert_array_equal(run("BitCast", bits.view("float16"), to=TensorProto.UINT16, opset=26), bits)


SPARSE = helper.make_sparse_tensor(
    helper.make_tensor("values", TensorProto.FLOAT, [1], [1]),
    helper.make_tensor("at", TensorProto.INT64, [1], [0]),
    [2],
)


@pytest.mark.parametrize(
    ("message", "built"),
    [
        ("'sparse_value'", one_node("Constant", sparse_value=SPARSE)),
        ("no range from 0 to 5 by 0", one_node("Range", 0, 5, 0)),
        ("differ in width", one_node("BitCast", X, to=TensorProto.INT64, opset=26)),
        ("LEFT or RIGHT", one_node("BitShift", WHOLE, WHOLE, direction="UP")),
        ("p must be 1 or 2", one_node("LpNormalization", X, p=3)),
        ("no elements along axis 0", one_node("ArgMax", X[:0])),
    ],
)
def test_refusals(message, built):
    with pytest.raises(StropError, match=message):
        run_strop(*built)
