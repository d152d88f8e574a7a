"""GELU, normalisation and attention, in the forms that exporters write them."""

import numpy as np
import pytest
from graph.models import Net

import strop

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


@pytest.mark.parametrize("axes", [[-1], [1], [1, 2]])
@pytest.mark.parametrize("write", [pytorch_norm, tensorflow_norm, repeated_mean_norm, rms_norm])
def test_normalisation(net, write, axes):
    assert kinds(net, write(net, net.input(2, 5, 19), axes, net.noise(19), net.noise(19))) == ["normalize+mul+add"]


def test_a_mean_and_a_variance_over_different_axes_are_no_layer_norm(net):
    x = net.input(6, 6)
    mean = net.ReduceMean(x, axes=[0])
    net.check(net.Div(net.Sub(x, mean), net.Sqrt(variance(net, x, mean, [1]))))


def test_a_long_row_with_a_large_mean(net):
    net.check(pytorch_norm(net, net.Add(net.input(2, 300_001), 30.0), [1], 1.0, 0.0))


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
