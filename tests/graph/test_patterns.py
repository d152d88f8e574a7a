"""GELU, normalisation and attention, in the forms that exporters write them."""

import numpy as np
import pytest
from frontends.support import make_model, run_onnxruntime
from graph.models import Net, to_kernels
from templates import reference

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx import read_model

LOWEST = float(np.finfo("float32").min)


@pytest.fixture
def net():
    return Net()


def kinds(net, *outputs):
    """Each kernel as its operator and steps, once the outputs have been found right."""
    net.check(*outputs, threads=2)
    variants = [kernel.variant for kernel in net.kernels(*outputs)]
    return ["+".join([str(v.task).split()[0], *(step.function for step in v.steps)]) for v in variants]


def cubic(n, x):
    return n.Add(x, n.Mul(n.Pow(x, 3.0), 0.044715))


GELUS = {
    "torchscript": ("gelu", lambda n, x: n.Mul(n.Mul(x, n.Add(n.Erf(n.Div(x, 2**0.5)), 1.0)), 0.5)),
    "dynamo": ("gelu", lambda n, x: n.Mul(x, n.Mul(0.5, n.Add(n.Erf(n.Div(x, 2**0.5)), 1.0)))),
    "tf2onnx": ("gelu", lambda n, x: n.Mul(n.Mul(0.5, x), n.Add(1.0, n.Erf(n.Mul(x, 0.5**0.5))))),
    "gpt2": ("gelu_tanh", lambda n, x: n.Mul(n.Mul(x, 0.5), n.Add(n.Tanh(n.Mul(cubic(n, x), 0.7978846)), 1.0))),
}


@pytest.mark.parametrize("form", GELUS)
def test_gelu(net, form):
    function, write = GELUS[form]
    y = write(net, net.Add(net.Mul(net.MatMul(net.input(5, 9), net.input(9, 11)), 0.7), net.noise(11)))
    assert kinds(net, y) == [f"matmul+mul+add+{function}"]


def test_what_is_nearly_gelu_is_left_alone(net):
    x = net.input(40)
    assert "gelu" not in kinds(net, net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 1.42)), 1.0)), 0.5))[0]


HARD_SWISHES = {
    "paddle": ("hard_swish", lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 6.0)), 6.0)),
    "keras": ("hard_swish", lambda n, x: n.Mul(x, n.Mul(n.Clip(n.Add(x, 3.0), 0.0, 6.0), 1 / 6))),
    "another function": ("div", lambda n, x: n.Div(n.Mul(x, n.Clip(n.Add(x, 3.0), 0.0, 7.0)), 6.0)),
}


@pytest.mark.parametrize("form", HARD_SWISHES)
def test_hard_swish(net, form):
    last_step, write = HARD_SWISHES[form]
    x = net.input(5, 9)
    y = write(net, net.MatMul(x, net.noise(9, 11)))
    model = make_model(net.nodes, {x: ["rows", 9]}, net.constants, [y])
    (kernel,) = to_kernels(read_model(model, Binding(is_open=True))).kernels
    assert kernel.variant.steps[-1].function == last_step
    assert reference.error(strop.compile(model).run(None, net.feeds)[0], run_onnxruntime(model, net.feeds)[0]) < 1e-5


def variance(n, x, mean, axes):
    deviation = n.Sub(x, mean)
    return n.Add(n.ReduceMean(n.Mul(deviation, deviation), axes=axes), 1e-3)


def pytorch_norm(n, x, axes, gain, bias):
    deviation = n.Sub(x, n.ReduceMean(x, axes=axes))
    spread = n.Sqrt(n.Add(n.ReduceMean(n.Pow(deviation, 2.0), axes=axes), 1e-3))
    return n.Add(n.Mul(n.Div(deviation, spread), gain), bias)


def tensorflow_norm(n, x, axes, gain, bias):
    mean = n.ReduceMean(x, axes=axes)
    scale = n.Mul(n.Reciprocal(n.Sqrt(variance(n, x, mean, axes))), gain)
    return n.Add(n.Mul(x, scale), n.Sub(bias, n.Mul(mean, scale)))


def repeated_mean_norm(n, x, axes, gain, bias):
    spread = n.Sqrt(variance(n, x, n.ReduceMean(x, axes=axes), axes))
    return n.Add(n.Mul(gain, n.Div(n.Sub(x, n.ReduceMean(x, axes=axes)), spread)), bias)


def rms_norm(n, x, axes, gain, bias):
    spread = n.Sqrt(n.Add(n.ReduceMean(n.Pow(x, 2.0), axes=axes), 1e-3))
    return n.Add(n.Mul(gain, n.Mul(x, n.Div(1.0, spread))), bias)


def flax_norm(n, x, axes, gain, bias, share=None):
    """The reduced axes are dropped, and come back just before they are needed. The input must be 2 x 5 x 19."""
    kept = np.ones((2, 5, 19)).sum(tuple(axes), keepdims=True)
    mean, squares = (n.Mul(n.ReduceSum(y, axes, keepdims=0), share or 1 / kept.max()) for y in (x, n.Mul(x, x)))
    spread = n.Sqrt(n.Add(n.Reshape(n.Max(0.0, n.Sub(squares, n.Mul(mean, mean))), kept.shape), 1e-3))
    deviation = n.Sub(x, n.Expand(n.Reshape(mean, kept.shape), [2, 5, 19]))
    return n.Add(n.Mul(deviation, n.Mul(n.Reciprocal(spread), gain)), bias)


def test_a_sum_that_is_scaled_by_another_factor_is_no_mean(net):
    assert "normalize" not in "".join(kinds(net, flax_norm(net, net.input(2, 5, 19), [2], 1.5, 0.5, share=1 / 20)))


@pytest.mark.parametrize("axes", [[-1], [1], [1, 2]])
@pytest.mark.parametrize("write", [pytorch_norm, tensorflow_norm, repeated_mean_norm, rms_norm, flax_norm])
def test_normalisation(net, write, axes):
    assert kinds(net, write(net, net.input(2, 5, 19), axes, net.noise(19), net.noise(19))) == ["normalize+mul+add"]


def test_a_mean_and_a_variance_over_different_axes_are_no_layer_norm(net):
    x = net.input(6, 6)
    mean = net.ReduceMean(x, axes=[0])
    net.check(net.Div(net.Sub(x, mean), net.Sqrt(variance(net, x, mean, [1]))))


def test_a_long_row_with_a_large_mean(net):
    net.check(pytorch_norm(net, net.Add(net.input(2, 300_001), 30.0), [1], 1.0, 0.0))


def jax_softmax(n, x, peak_axis, sum_axis):
    def restored(statistic, axis):
        return n.Unsqueeze(statistic, [axis])

    peak = n.Max(-np.inf, n.ReduceMax(x, axes=[peak_axis], keepdims=0))
    powers = n.Exp(n.Sub(x, restored(peak, peak_axis)))
    return n.Div(powers, restored(n.ReduceSum(powers, [sum_axis], keepdims=0), sum_axis))


@pytest.mark.parametrize(("peak_axis", "sum_axis"), [(1, 1), (0, 0), (0, 1)])
def test_softmax_is_found_if_both_reductions_have_one_axis(net, peak_axis, sum_axis):
    found = kinds(net, jax_softmax(net, net.input(7, 7), peak_axis, sum_axis))
    assert (found == ["softmax"]) == (peak_axis == sum_axis)


def one_hot_product(n, classes, weights, dtype="int32"):
    """Some indices name no class."""
    x = n.input(3, 40, 1)
    n.feeds[x] = np.arange(-60, 60).reshape(3, 40, 1).astype(dtype)
    return n.MatMul(n.Cast(n.Equal(x, np.array(classes, dtype)), to=1), weights)


def lookup_kinds(net, y):
    """`kinds`, without its run on NaNs, which integers cannot hold."""
    model = net.model(y)
    (got,) = strop.compile(model).run(None, net.feeds)
    assert reference.error(got, run_onnxruntime(model, net.feeds)[0]) < 1e-5
    return [kernel.variant.task.op.kind for kernel in net.kernels(y)]


@pytest.mark.parametrize("first", [0, 5, -3])
def test_a_one_hot_times_weights_is_a_table_with_the_steps_after_it_folded_in(net, first):
    product = one_hot_product(net, range(first, first + 9), net.noise(9, 20))
    y = net.Tanh(net.Add(product, net.noise(1, 1, 20)))
    assert lookup_kinds(net, y) == ["elementwise", "gather"]
    assert not net.kernels(y)[-1].variant.steps


def test_the_one_hot_operator_is_a_table_too(net):
    x = net.input(50)
    net.feeds[x] = np.arange(-25, 25)
    assert "matmul" not in lookup_kinds(net, net.MatMul(net.OneHot(x, 9, [0.0, 1.0]), net.noise(9, 20)))


def test_a_step_that_differs_between_positions_stays_out_of_the_table(net):
    y = net.Add(one_hot_product(net, range(9), net.noise(9, 20)), net.noise(40, 1))
    assert lookup_kinds(net, y) == ["elementwise", "gather"]


def test_repeated_classes_and_infinite_weights_keep_their_product(net):
    weights = net.noise(4, 20)
    assert "matmul" in lookup_kinds(net, one_hot_product(net, [0, 1, 1, 2], weights))
    spoilt = np.where(weights > 1.5, np.float32("inf"), weights)
    assert "matmul" in lookup_kinds(net, one_hot_product(net, range(4), spoilt))


@pytest.mark.parametrize("shift", [0.0, -4.0])
@pytest.mark.parametrize("activation", ["Sigmoid", "gelu"])
def test_a_maximum_is_taken_before_a_costly_activation(net, activation, shift):
    """After the shift every element is negative, and the greatest GELU is that of the least."""
    x = net.Add(net.Mul(net.input(3, 6, 40), 0.5), shift)
    y = net.GlobalMaxPool(GELUS["gpt2"][1](net, x) if activation == "gelu" else net.Sigmoid(x))
    first, *others = kinds(net, y)
    assert first == "mul+add" and all(kind.startswith("reduce+") for kind in others)


def test_a_bias_fuses_with_a_convolution_across_a_squeeze(net):
    y = net.Squeeze(net.Conv(net.input(2, 8, 30, 1), net.noise(16, 8, 3, 1)), [3])
    assert "conv+add+relu" in kinds(net, net.Relu(net.Add(y, net.noise(16, 1))))


def heads(n, order=(0, 2, 1, 3)):
    return n.Transpose(n.Reshape(n.input(2, 11, 18), [2, 11, 3, 6]), perm=order)


def product(n):
    return n.MatMul(heads(n), heads(n, (0, 2, 3, 1)))


def guarded(n, shares):
    return n.Where(n.IsNaN(shares), 0.0, shares)


def some_rows_all_masked(n):
    return np.where((n.noise(2, 1, 11, 11) > 0) & (n.noise(11, 1) > 0), 0, -np.inf)


SHARES = {
    "bert": lambda n: n.Softmax(n.Add(n.Div(product(n), 6**0.5), n.input(2, 1, 1, 11))),
    "sdpa": lambda n: n.Softmax(n.MatMul(n.Mul(heads(n), 0.6), n.Mul(heads(n, (0, 2, 3, 1)), 0.6))),
    "dynamo": lambda n: guarded(n, n.Softmax(n.Add(product(n), some_rows_all_masked(n)))),
    "gpt2": lambda n: n.Softmax(n.Add(n.Where(np.tri(11) > 0, n.Div(product(n), 2.0), LOWEST), n.input(1, 11))),
    "keras": lambda n: n.Transpose(n.Softmax(n.Add(product(n), n.input(11)), axis=2), perm=[0, 1, 3, 2]),
    "capped": lambda n: n.Softmax(n.Mul(n.Tanh(n.Div(product(n), 3.0)), 3.0)),
}


@pytest.mark.parametrize("form", SHARES)
def test_attention(net, form):
    joined = net.Reshape(net.Transpose(net.MatMul(SHARES[form](net), heads(net)), perm=[0, 2, 1, 3]), [2, 11, 18])
    assert kinds(net, net.MatMul(joined, net.noise(18, 4))) == ["attention", "matmul"]


def test_attention_whose_heads_are_merged_with_the_batch_but_for_the_mask(net):
    scores = net.Reshape(net.MatMul(net.input(6, 5, 4), net.input(6, 4, 7)), [2, 3, 5, 7])
    shares = net.Softmax(net.Reshape(net.Add(scores, net.input(2, 1, 1, 7)), [6, 5, 7]))
    assert kinds(net, net.Relu(net.MatMul(shares, net.input(6, 7, 4))))[0].startswith("attention")


def test_attention_whose_shares_are_an_output_too(net):
    shares = net.Softmax(product(net))
    assert kinds(net, net.MatMul(shares, heads(net)), shares) == ["matmul", "softmax", "matmul"]


def merged(n, x):
    return n.Reshape(x, [6, 11, 6])


@pytest.mark.parametrize("has_mask", [False, True])
def test_merging_heads_with_the_batch_needs_no_copy(net, has_mask):
    queries = net.Mul(merged(net, heads(net)), 0.5)
    scores = net.MatMul(queries, net.Transpose(merged(net, heads(net)), perm=[0, 2, 1]))
    if has_mask:
        scores = net.Reshape(net.Add(net.Reshape(scores, [2, 3, 11, 11]), net.input(2, 1, 1, 11)), [6, 11, 11])
    apart = net.Reshape(net.MatMul(net.Softmax(scores), merged(net, heads(net))), [2, 3, 11, 6])
    joined = net.Reshape(net.Transpose(apart, perm=[0, 2, 1, 3]), [2, 11, 18])
    assert kinds(net, net.MatMul(joined, net.noise(18, 4))) == ["attention", "matmul"]


@pytest.mark.parametrize("mask", [(2, 1, 1, 7), (1, 6, 1, 7), (7,)], ids=str)
def test_repeating_keys_for_a_group_of_heads_needs_no_copy(net, mask):
    def repeated():
        return net.Reshape(net.Expand(net.input(2, 2, 1, 7, 4), [2, 2, 3, 7, 4]), [2, 6, 7, 4])

    scores = net.MatMul(net.input(2, 6, 5, 4), net.Transpose(repeated(), perm=[0, 1, 3, 2]))
    assert kinds(net, net.MatMul(net.Softmax(net.Add(scores, net.input(*mask))), repeated())) == ["attention"]


def test_large_weights_that_are_an_output_are_written_once(net):
    scores = net.Div(net.MatMul(net.input(4, 520, 8), net.input(4, 8, 515)), 3.0)
    shares = net.Softmax(net.Add(scores, net.input(515)))
    outputs = net.MatMul(shares, net.input(4, 515, 8)), net.Reshape(shares, [1, 4, 520, 515])
    assert kinds(net, *outputs) == ["attention_weights", "matmul"]


def test_steps_fuse_through_views(net):
    x = net.input(2, 5, 8)
    y = net.Reshape(net.Gemm(net.Reshape(x, [10, 8]), net.noise(8, 8), net.noise(8)), [2, 5, 8])
    z = net.Add(net.Transpose(net.Relu(net.Add(net.Mul(y, net.noise(8)), x)), perm=[0, 2, 1]), net.noise(8, 1))
    assert kinds(net, net.MatMul(z, net.noise(5, 3))) == ["matmul+add+add+relu", "add", "matmul"]


def test_the_parts_of_concatenations_are_computed_in_place(net):
    parts = [net.conv(net.input(1, 3, 6, 6), 3, 8)]
    for _ in range(3):
        parts.append(net.conv(net.Concat(*parts, axis=1), 8 * len(parts), 8))
    assert kinds(net, net.conv(net.Concat(*parts, axis=1), 32, 4)) == ["conv+add"] * 5


def test_a_channel_shuffle_is_one_copy(net):
    y = net.Reshape(net.conv(net.input(1, 3, 6, 6), 3, 16), [1, 2, 8, 6, 6])
    y = net.Reshape(net.Transpose(y, perm=[0, 2, 1, 3, 4]), [1, 16, 6, 6])
    assert kinds(net, net.conv(y, 16, 4)) == ["conv+add", "identity", "conv+add"]


def test_rounding_by_a_huge_bias_and_scales_that_would_overflow_are_not_folded(net):
    x, identity = net.input(4, 4), np.eye(4)
    net.check(net.Add(net.Add(net.MatMul(x, identity), 12582912.0), -12582912.0))
    net.check(net.Mul(net.MatMul(net.Mul(x, 1e-30), identity * 1e10), 1e30))


def test_attention_over_no_keys(net):
    scores = net.Add(net.MatMul(net.input(2, 3, 2), net.input(2, 2, 0)), net.input(1, 2, 3, 0))
    model = strop.compile(net.model(net.MatMul(net.Softmax(scores), net.input(2, 0, 5))))
    np.testing.assert_array_equal(model.run(None, net.feeds)[0], np.zeros((1, 2, 3, 5), "float32"), strict=True)


def test_a_long_row_of_short_lines_keeps_its_digits(net):
    x = net.input(1, 100_000, 4)
    net.feeds[x] = values = np.where(net.feeds[x] > 2.5, net.feeds[x], np.float32(0.7))
    (got,) = strop.compile(net.model(net.LayerNormalization(x, np.ones(4), axis=1))).run(None, net.feeds)
    wide = values.astype(float)
    np.testing.assert_allclose(got, (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5), atol=1e-4)


def test_a_lookup_keeps_its_name_beside_the_check_of_its_indices(net):
    y = net.Gather(net.noise(5, 3), net.Cast(net.input(4), to=7), name="lookup")
    assert {"lookup", "lookup:check"} <= {kernel.name for kernel in net.kernels(y)}
