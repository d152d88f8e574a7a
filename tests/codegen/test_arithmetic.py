"""Primitives at the edges of their ranges, in generated code and in the evaluator."""

import math

import numpy as np
import pytest
from codegen.harness import NATIVE, RUNNABLE, comparable, run_op

from strop.ir.dtypes import TENSOR_DTYPES, DType
from strop.ops import Elementwise, Gather, MaxPool, Reduce, Softmax

each_target = pytest.mark.parametrize("target", RUNNABLE, ids=lambda target: f"{target.name}x{target.lanes}")
INTEGERS = [dtype for dtype in TENSOR_DTYPES if "int" in dtype]
_MAGNITUDES = np.concatenate([np.linspace(0, 110, 20001), np.logspace(-37, 38.5, 2000), [np.inf, np.nan]])
SWEEP = np.concatenate([_MAGNITUDES, -_MAGNITUDES, np.linspace(-4, 4, 20001)]).astype("float32")
EXACT = {"exp": np.exp, "tanh": np.tanh, "erf": np.vectorize(math.erf)}


def both(op, *arrays):
    return run_op(op, *arrays), op.evaluate(*arrays)


@each_target
@pytest.mark.parametrize("function", EXACT)
def test_elementary_functions_are_accurate_everywhere(function, target):
    with np.errstate(over="ignore"):
        want = EXACT[function](SWEEP.astype("float64")).astype("float32")
    np.testing.assert_allclose(run_op(Elementwise(function), SWEEP, target=target), want, 6e-7, 2e-38)


@pytest.mark.parametrize(("function", "low"), [("tanh", -1), ("erf", -1), ("sigmoid", 0)])
def test_saturating_functions_reach_their_limits_and_stay_inside(function, low):
    got = run_op(Elementwise(function), SWEEP)
    assert (np.nanmin(got), np.nanmax(got)) == (low, 1)


@each_target
@pytest.mark.parametrize("function", ["floor", "ceil", "round", "abs", "sqrt"])
def test_exact_functions(function, target):
    x = np.concatenate([np.arange(-9, 9, 0.5, "float32"), SWEEP[::50], SWEEP[22001:22003]])
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run_op(Elementwise(function), x, target=target), getattr(np, function)(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", ["floor", "ceil", "round"])
def test_rounding_without_instructions_for_it_is_exact_and_keeps_the_sign_of_zero(function, dtype, monkeypatch):
    large = 2.0 ** np.finfo(dtype).nmant
    edges = np.array([0, 0.5, 1, 1.5, 2.5, large / 2, large - 0.5, large, large + 1, 2 * large, 1e30, np.inf], dtype)
    x = np.concatenate([edges, np.nextafter(edges, -1), np.nextafter(edges, np.inf)])
    x = np.concatenate([x, -x])
    monkeypatch.setattr(type(NATIVE), "has_rounding", False)
    got = run_op(Elementwise(function), x)
    assert got.tobytes() == getattr(np, function)(x).tobytes()


@pytest.mark.parametrize(("function", "want"), [("min", np.minimum), ("max", np.maximum)])
def test_extremes_keep_nan(function, want):
    x = np.float32([np.nan, -np.inf, -1, 2, np.inf])
    for got in both(Elementwise(function), x[:, None], x):
        np.testing.assert_array_equal(got, want(x[:, None], x))


@pytest.mark.parametrize("function", ["relu", "hard_swish"])
def test_activations_keep_nan(function):
    for got in both(Elementwise(function), np.float32([np.nan, -5, 5])):
        np.testing.assert_array_equal(got, [np.nan, 0, 5])


def edges(dtype):
    dtype = DType.of(dtype)
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        return np.array([0, -0.0, 0.9, -0.9, 1.5, -7.5, 127, 300, -300, 2**31, 2.0**63, 1e30, -np.inf, np.nan], dtype)
    limits = np.iinfo(dtype)
    return np.array([0, 1, 2, 7, limits.max, limits.max - 1, limits.min, *[-1, -2, -7] * (limits.min < 0)], dtype)


def wrapped(value, dtype):
    limits = np.iinfo(dtype)
    return (value - limits.min) % 2**limits.bits + limits.min


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_division_truncates_and_never_traps(dtype):
    def quotient(a, b):
        return wrapped(abs(a) // abs(b) * (1 if a * b > 0 else -1), dtype) if b else 0

    x = edges(dtype)
    for got in both(Elementwise("div"), x[:, None], x):
        assert got.tolist() == [[quotient(a, b) for b in x.tolist()] for a in x.tolist()]


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("source", TENSOR_DTYPES)
def test_casts_wrap_integers_and_saturate_floats(source):
    x = edges(source)
    for dtype in TENSOR_DTYPES:
        if source.is_float and dtype in INTEGERS:
            limits = np.iinfo(dtype)
            want = [0 if math.isnan(v) else int(min(max(v, limits.min), limits.max)) for v in x.tolist()]
        else:
            want = x.astype(dtype.numpy)
        for got in both(Elementwise(f"to_{dtype}"), x):
            np.testing.assert_array_equal(comparable(got), comparable(np.array(want, dtype.numpy)), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int64", "uint64", "float64"])
@pytest.mark.parametrize("reducer", ["sum", "product", "max", "min"])
def test_reductions_of_other_types(reducer, dtype):
    x = np.random.default_rng(0).choice([1, 1, 1, 2, -1], (19, 21)).astype(dtype)
    ufunc = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}[reducer]
    for axis in (0, 1):
        for got in both(Reduce(reducer, (axis,)), x):
            np.testing.assert_array_equal(got, ufunc.reduce(x, axis, dtype, keepdims=True), strict=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_a_mean_of_narrow_integers_does_not_overflow(dtype):
    for got in both(Reduce("mean", (0,)), np.full(300, 100, dtype)):
        np.testing.assert_array_equal(got, np.array([100], dtype), strict=True)


def test_max_pool_of_integers_ignores_its_padding():
    for got in both(MaxPool((1,), (1,), (1, 1), (2,)), np.int8([[[-5, -128, -3]]])):
        assert got.tolist() == [[[-5, -5, -3, -3]]]


@pytest.mark.parametrize(("shape", "axes"), [((1 << 23,), (0,)), ((1 << 20, 8), (0,)), ((2048, 3, 1024), (0, 2))])
def test_long_sums_keep_their_small_terms(shape, axes):
    got = run_op(Reduce("mean", axes), np.full(shape, 0.1, "float32"))
    np.testing.assert_allclose(got, 0.1, rtol=2e-5)


def test_softmax_of_large_and_masked_values():
    x = np.float32([[1e30, 1e30, -1e30], [-np.inf, 200, -np.inf], [-1e4, -1e4, -np.inf]])
    for got in both(Softmax((1,)), x):
        np.testing.assert_array_equal(got, [[0.5, 0.5, 0], [0, 1, 0], [0.5, 0.5, 0]])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_no_index_leads_outside_a_buffer(dtype):
    x, indices = np.float32([10, 11, 12]), edges(dtype)
    for got in both(Gather(0), x, indices):
        np.testing.assert_array_equal(got, x[indices.clip(-3, 2)])
