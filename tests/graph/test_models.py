"""Whole models through `strop.compile`, against ONNX Runtime."""

from random import Random

import numpy as np
import pytest
from draws import draws
from graph.models import Net, random_net

import strop


@pytest.fixture
def net():
    return Net()


def functions(kernels):
    return [[step.function for step in kernel.variant.steps] for kernel in kernels]


@draws(15)
def test_a_random_graph(seed):
    draw = Random(seed)
    net, outputs = random_net(draw)
    net.check(*outputs, threads=draw.randint(1, 3), levels=range(4))


@pytest.mark.parametrize("product", ["conv", "grouped", "transposed", "matmul"])
def test_batch_norm_folds_into_one_bias(net, product):
    x = net.input(2, 6) if product == "matmul" else net.input(1, 6, 1, 1)
    y = {
        "conv": lambda: net.conv(x, 6, 4),
        "grouped": lambda: net.conv(x, 3, 4, group=2),
        "transposed": lambda: net.ConvTranspose(x, net.noise(6, 2, 3, 3), net.noise(4), group=2),
        "matmul": lambda: net.Gemm(x, net.noise(6, 4), net.noise(4)),
    }[product]()
    y = net.Relu(net.norm(net.norm(y, 4), 4))
    assert functions(net.kernels(y)) == [["add", "relu"]]
    net.check(y)


def test_batch_norm_leaves_shared_values_alone(net):
    x, weights = net.input(1, 4, 5, 5), net.constant(net.noise(4, 4, 3, 3))
    read_twice, also_output, alone = (net.Conv(x, weights, net.noise(4)) for _ in range(3))
    net.check(net.Add(net.norm(read_twice, 4), read_twice), net.norm(also_output, 4), also_output, net.norm(alone, 4))


def test_a_scale_that_varies_over_pixels_is_not_folded(net):
    x = net.input(1, 4, 4, 4)
    net.check(net.Mul(net.conv(x, 4, 4), net.noise(4)), net.Mul(net.MatMul(x, net.noise(4, 4)), net.noise(4, 1)))


def test_a_closed_diamond_is_one_kernel(net):
    y = net.conv(net.input(1, 3, 5, 5), 3, 8)
    y = net.Mul(net.Sigmoid(y), y)
    assert functions(net.kernels(y)) == [["add", "sigmoid", "mul"]]
    net.check(y)


def test_diamonds_through_another_kernel(net):
    y = net.Relu(net.conv(net.input(1, 3, 5, 5), 3, 8))
    residual = net.Add(net.conv(y, 8, 8), y)
    net.check(net.Mul(residual, net.Sigmoid(net.GlobalAveragePool(residual))))


def test_a_chain_longer_than_one_kernel(net):
    y = x = net.input(3, 9)
    for _ in range(40):
        y = net.Tanh(net.Add(y, net.Mul(y, x)))
    net.check(y)


def test_views_cost_no_kernel(net):
    y = net.Transpose(net.Reshape(net.input(2, 3, 8), [6, 2, 4]), perm=[2, 0, 1])
    y = net.Relu(net.Expand(net.Slice(y, [3, 0], [0, 1], [0, 2], [-2, 1]), [2, 6, 5]))
    assert len(net.kernels(y)) == 1
    net.check(y)


def test_flattening_a_channels_last_value(net):
    y = net.conv(net.input(2, 3, 4, 5), 3, 6)
    net.check(net.MatMul(net.Flatten(y), net.noise(120, 7)), net.Reshape(y, [2, 6, 20]))


def test_concat_of_repeated_constant_and_empty_parts(net):
    x = net.input(1, 3, 4, 4)
    y = net.conv(x, 3, 5)
    joined = net.Concat(y, x, net.noise(1, 2, 4, 4), net.input(1, 0, 4, 4), y, axis=1)
    net.check(joined, net.conv(net.Concat(joined, x, axis=1), 18, 4))


def test_outputs_that_are_inputs_constants_duplicates_or_read_later(net):
    x = net.input(1, 8, 3, 3)
    y = net.conv(x, 8, 8)
    z = net.Relu(x)
    constants = net.constant(net.noise(2, 3)), net.Neg(net.noise(3))
    net.check(x, *constants, y, net.Identity(y), net.Identity(y), z, net.conv(net.Add(y, z), 8, 2))


def test_an_unused_input_and_a_dead_node(net):
    x, unused = net.input(4), net.input(2)
    net.Exp(unused)
    y = net.Relu(x)
    assert len(net.kernels(y)) == 1
    net.check(y)


def test_scalars(net):
    a, b = net.input(), net.input()
    total = net.ReduceSum(net.Mul(net.input(3, 2), a), keepdims=0)
    net.check(a, net.Add(net.Mul(a, b), 2.0), total, net.Reshape(total, [1, 1]), net.Less(a, b))


def test_zeros_of_both_signs_are_different_constants(net):
    x = net.input(5)
    net.check(net.Div(net.Abs(x), 0.0), net.Div(net.Abs(x), -0.0), net.Mul(net.Abs(x), np.inf))


def test_empty_tensors(net):
    empty, images = net.input(3, 0), net.input(0, 4, 5, 5)
    pooled = net.MaxPool(net.norm(net.conv(images, 4, 2), 2), kernel_shape=[2, 2])
    sliced = net.Slice(net.input(4, 2), [2], [2])
    net.check(empty, net.Relu(empty), net.Transpose(empty), net.Softmax(empty), pooled, net.Tanh(sliced))


def test_sums_over_nothing_are_zero(net):
    empty = net.Relu(net.input(3, 0))
    product = net.Add(net.Mul(net.MatMul(empty, net.noise(0, 4)), 2.0), 1.0)
    model = strop.compile(net.model(product, net.ReduceSum(empty, [1]), net.Pad(empty, [0, 1, 0, 1], 7.0)))
    assert [y.tolist() for y in model.run(None, net.feeds)] == [[[1] * 4] * 3, [[0]] * 3, [[7, 7]] * 3]


def test_steps_that_change_the_type(net):
    y = net.conv(net.input(1, 3, 5, 5), 3, 11)
    mask = net.And(net.Greater(net.conv(y, 11, 11), 0.5), True)
    net.check(mask, net.Where(mask, y, 0.0), net.Add(net.Cast(net.Mul(net.MatMul(y, y), 0.3), to=7), 2**60 + 1))


def test_weights_that_are_inputs(net):
    x, weights = net.input(1, 4, 5, 5), net.input(4, 4, 3, 3)
    net.check(net.norm(net.Conv(x, weights), 4), net.ConvTranspose(x, net.Relu(weights), strides=[2, 2]))


def test_one_constant_both_packed_and_plain(net):
    weights = net.constant(net.noise(9, 9))
    net.check(net.Add(net.MatMul(net.input(9, 9), weights), weights), net.MatMul(weights, net.input(9, 2)))
