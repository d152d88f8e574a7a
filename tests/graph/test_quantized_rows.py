"""Softmax, normalisation and attention between quantised tensors store no floats, and divide by no scale."""

from random import Random

import numpy as np
import pytest
from codegen.harness import RUNNABLE, run_kernel
from draws import draws
from frontends.support import run_onnxruntime
from onnx import helper, numpy_helper
from templates import cases, reference

import strop
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.graph.task import Operand, Task, Variant
from strop.ir.tensor import TensorType
from strop.ops import Normalize
from strop.ops.dequantizing import DequantizingNormalize, DequantizingSoftmax
from strop.templates.auto import Auto
from strop.templates.cpu.rows import Rows


class Network:
    """A model from the bytes `x` to the bytes `y`."""

    def __init__(self, shape, scale=0.05, zero=100):
        self.shape = shape
        self.nodes = []
        self.constants = []
        self.x = self.add("DequantizeLinear", "x", np.float32(scale), np.uint8(zero))

    def add(self, operator, *inputs, **attributes):
        names = [x if isinstance(x, str) else self._constant(x) for x in inputs]
        self.nodes.append(helper.make_node(operator, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def _constant(self, value):
        self.constants.append(numpy_helper.from_array(np.asarray(value), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def rounded(self, x, scale, zero):
        parameters = (np.float32(scale), np.uint8(zero))
        return self.add("DequantizeLinear", self.add("QuantizeLinear", x, *parameters), *parameters)

    def model(self, result, scale, zero):
        self.add("QuantizeLinear", result, np.float32(scale), np.uint8(zero))
        self.nodes[-1].output[0] = "y"
        uint8 = helper.np_dtype_to_tensor_dtype(np.dtype(np.uint8))
        x, y = helper.make_tensor_value_info("x", uint8, self.shape), helper.make_tensor_value_info("y", uint8, None)
        graph = helper.make_graph(self.nodes, "rows", [x], [y], self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 17)])


def variants(source):
    return [kernel.variant for kernel in prepare(source, Options.of()).graph.kernels]


def kinds(source):
    return [variant.task.op.kind for variant in variants(source)]


def assert_agrees(source, *shapes):
    """A value next to a tie may round either way."""
    model = strop.compile(source)
    for shape in shapes:
        feeds = {"x": np.random.default_rng(0).integers(0, 256, shape, np.uint8)}
        (got,), (wanted,) = model.run(None, feeds), run_onnxruntime(source, feeds)
        assert np.abs(got.astype(int) - wanted).max() <= 1
        assert np.mean(got != wanted) < 0.01


def layer_norm(network):
    gain, bias = np.random.default_rng(1).standard_normal((2, 37), np.float32)
    return network.model(network.add("LayerNormalization", network.x, gain, bias), 0.031, 120)


def softmax(network):
    return network.model(network.add("Softmax", network.x), 1 / 255, 0)


@pytest.mark.parametrize("layer", [layer_norm, softmax])
def test_it_is_one_kernel_from_bytes_to_bytes(layer):
    source = layer(Network((9, 37)))
    (variant,) = variants(source)
    assert "quantize" not in [step.function for step in variant.steps]
    assert_agrees(source, (9, 37))


@pytest.mark.system
@pytest.mark.parametrize("layer", [layer_norm, softmax])
def test_it_is_right_at_every_size(layer):
    assert_agrees(layer(Network(("rows", "columns" if layer is softmax else 37))), (1, 37), (70, 37))


@pytest.mark.system
def test_scores_that_hold_a_quantised_mask_do_not_overflow():
    assert_agrees(softmax(Network((9, 37), scale=2e36, zero=128)), (9, 37))


@pytest.mark.system
def test_a_row_of_equal_integers_is_normalised_to_zero():
    network = Network((256, 37))
    normalised = network.add("LayerNormalization", network.x, np.ones(37, np.float32), epsilon=1e-12)
    x = np.arange(256, dtype=np.uint8)[:, None].repeat(37, 1)
    (got,) = strop.compile(network.model(normalised, 0.001, 128)).run(None, {"x": x})
    assert np.all(got == 128)


@pytest.mark.system
def test_a_normalisation_with_roundings_inside_takes_its_mean_on_integers():
    network = Network((9, 37))
    add = network.add
    deviation = add("Sub", network.x, add("ReduceMean", network.x, axes=[-1]))
    variance = network.rounded(add("ReduceMean", add("Mul", deviation, deviation), axes=[-1]), 0.11, 0)
    source = network.model(add("Div", deviation, add("Sqrt", variance)), 0.02, 128)
    assert "integer_sum" in kinds(source)
    assert_agrees(source, (9, 37))


def attention(weights_of, scale=1 / 255):
    network = Network((2, "length", 8))
    scores = network.add("MatMul", network.x, network.add("Transpose", network.x, perm=[0, 2, 1]))
    weights = network.rounded(weights_of(network, network.rounded(scores, 0.4937, 128)), scale, 0)
    return network.model(network.add("MatMul", weights, network.x), 0.05, 100)


@pytest.mark.system
def test_attention_over_an_open_length_multiplies_integers():
    source = attention(lambda network, scores: network.add("Softmax", scores))
    assert kinds(source).count("integer_matmul") == 2
    assert_agrees(source, (2, 1, 8), (2, 70, 8))


@pytest.mark.parametrize(
    ("operator", "attributes", "scale"),
    [("Sigmoid", {}, 0.004), ("Softmax", {"axis": 1}, 0.004), ("Softmax", {}, 1e-8)],
)
def test_an_open_sum_that_might_overflow_stays_in_float(operator, attributes, scale):
    assert "matmul" in kinds(attention(lambda network, scores: network.add(operator, scores, **attributes), scale))


@pytest.mark.system
@draws(10)
def test_any_schedule_decodes_as_it_reads(seed):
    draw, target = Random(f"quantised rows {seed}"), RUNNABLE[seed % len(RUNNABLE)]
    template = Auto if seed % 5 == 4 else Rows
    while True:
        floats = cases.rows(draw)
        plain = floats.op
        is_norm = isinstance(plain, Normalize)
        op = DequantizingNormalize(plain.axes, 0.01, plain.centred) if is_norm else DequantizingSoftmax(plain.axes)
        x = TensorType(floats.output.shape, draw.choice(("uint8", "int8", "int16")))
        task = Task(op, (x, TensorType(()), TensorType((), x.dtype)))
        inputs = (cases.operand(draw, x, broadcasts=False), *map(Operand.dense, task.inputs[1:]))
        variant = Variant(task, inputs, cases.operand(draw, task.output, broadcasts=False))
        if x.size < 1e5 and template.applies(variant):
            break
    random = np.random.default_rng(seed)
    values, zero = (random.integers(x.dtype.min, x.dtype.max, shape, x.dtype.numpy, True) for shape in (x.shape, ()))
    scale = np.array(draw.choice((9, -4)) / x.dtype.max, np.float32)
    got = run_kernel(variant, cases.schedule(draw, template, variant, target), target, [values, scale, zero], 2)
    np.testing.assert_allclose(got, reference.apply(plain, (values.astype(float) - zero) * scale), rtol=1e-4, atol=1e-5)
