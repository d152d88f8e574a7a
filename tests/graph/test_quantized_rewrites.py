"""What each rewrite of a quantised graph promises. NumPy evaluates most graphs here, so that nothing is compiled."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from draws import draws
from frontends.support import make_model, run_onnxruntime
from graph.models import Net
from graph.odd_quantized import OddNet
from onnx import helper
from templates import reference

import strop
from strop.codegen.cpu.back_end import CpuBackEnd
from strop.compiler.options import Options
from strop.compiler.prepare import prepare
from strop.frontends.onnx import read_model
from strop.graph.dump import Dump
from strop.graph.fused import run_passes
from strop.graph.graph import Constant
from strop.graph.patterns import function_of
from strop.graph.pipeline import ResolvedPipeline
from strop.graph.quantized import rounds_activations

pytestmark = pytest.mark.filterwarnings("ignore:Strop runs this quantised model in float32")

STEP = 1 / 32
USUAL = (STEP, np.uint8(120))


class QuantizedNet(Net):
    def input(self, *shape):
        name = super().input(*shape)
        self.feeds[name] = np.round(self.feeds[name] * 64) / 64
        return name

    def given(self, array):
        name = super().input()
        self.feeds[name] = array
        return name

    def integers(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return self._noise.integers(limits.min, limits.max, shape, dtype, endpoint=True)

    def real(self, *shape, parameters=USUAL):
        """An input of bytes, dequantised."""
        return self.DequantizeLinear(self.given(self.integers(parameters[1].dtype, *shape)), *parameters)

    def weights(self, *shape):
        return self.DequantizeLinear(self.integers("int8", *shape), 1 / 256)

    def model(self, *outputs):
        model = make_model(self.nodes, self.feeds, self.constants, outputs, opset=21)
        model.ir_version = 10
        return model

    def rewritten(self, *outputs):
        """Check that the passes keep the answers, and return the names of the nodes that they leave."""
        model = self.model(*outputs)
        graph = after_passes(model)
        assert_equal(evaluate(graph, self.feeds), run_onnxruntime(model, self.feeds))
        return [function_of(node) or node.op.kind for node in graph.nodes]


def after_passes(model):
    return run_passes(read_model(model), ResolvedPipeline().without(CpuBackEnd.skipped_passes), Dump(None)).graph


def evaluate(graph, feeds):
    arrays = {x: feeds[x.name] for x in graph.inputs}

    def array_of(value):
        return value.array if isinstance(value, Constant) else arrays[value]

    for node in graph.nodes:
        arrays[node] = node.op.evaluate(*map(array_of, node.inputs))
    return list(map(array_of, graph.outputs.values()))


def assert_equal(got, wanted):
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


@pytest.fixture
def net():
    return QuantizedNet()


@draws(20)
def test_the_passes_keep_the_answers_of_odd_graphs(seed):
    odd = OddNet(seed)
    model = odd.random_model()
    assert_equal(evaluate(after_passes(model), odd.feeds), run_onnxruntime(model, odd.feeds))


@pytest.mark.system
@draws(8)
def test_odd_graphs_are_exact_at_each_level(seed):
    odd = OddNet(1_000_000 + seed)
    model = odd.random_model()
    compiled = strop.compile(model, threads=1, opt_level=3 - seed % 4)
    assert_equal(compiled.run(None, odd.feeds), run_onnxruntime(model, odd.feeds))


# Moving


@pytest.mark.parametrize("zero", [np.uint8(120), np.int8(-9)], ids=["unsigned", "signed"])
def test_a_pool_and_a_pad_between_equal_scales_touch_no_floats(net, zero):
    padded = net.Pad(net.real(1, 2, 4, 4, parameters=(STEP, zero)), [0, 0, 1, 1, 0, 0, 0, 0], 0.25)
    left = net.rewritten(net.QuantizeLinear(net.MaxPool(padded, kernel_shape=[2, 2]), STEP, zero))
    assert not {"quantize", "dequantize", "round_to"} & set(left)


def test_a_pad_keeps_a_value_that_lies_between_two_steps(net):
    assert net.rewritten(net.Pad(net.real(3), [1, 1], STEP / 2)) == ["dequantize", "pad"]


def test_a_pool_with_a_negative_scale_compares_floats(net):
    pooled = net.MaxPool(net.real(1, 2, 4, 4, parameters=(-STEP, np.uint8(120))), kernel_shape=[2, 2])
    assert net.rewritten(pooled) == ["dequantize", "max_pool"]


def test_each_part_of_a_concatenation_is_quantised_alone(net):
    joined = net.Concat(net.input(2, 3), net.real(2, 5), axis=1)
    assert net.rewritten(net.QuantizeLinear(joined, *USUAL)) == ["quantize", "concat"]


def test_an_embedding_dequantises_only_the_rows_that_it_looks_up(net):
    table = net.DequantizeLinear(net.integers("int8", 9, 4), net.noise(9), axis=0)
    assert net.rewritten(net.Gather(table, net.given(np.array([8, 0]))))[-1] == "dequantize"


# Products


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 1), ("int8", 1), ("uint16", 2), ("int16", 2)])
def test_there_is_one_product_for_each_byte_of_an_activation(net, dtype, count):
    x = net.real(3, 2, parameters=(STEP, net.integers(dtype)))
    assert net.rewritten(net.MatMul(x, net.weights(2, 5))).count("integer_matmul") == count


def test_scales_that_vary_along_the_sum_stay_in_floats(net):
    x = net.real(3, 2, parameters=([STEP, 2 * STEP], np.uint8([3, 200])))
    assert "integer_matmul" not in net.rewritten(net.MatMul(x, net.weights(2, 5)))


def test_a_sum_that_would_wrap_stays_in_floats(net):
    x = net.DequantizeLinear(net.given(np.full((1, 1 << 17), 128, "uint8")), 1.0)
    weights = net.DequantizeLinear(np.full((1 << 17, 1), -128, "int8"), 1.0, np.int8(0))
    assert "integer_matmul" not in net.rewritten(net.MatMul(x, net.Concat(weights, weights, axis=1)))


def test_weights_far_from_the_middle_of_their_range_lose_no_digits(net):
    weights = (30 + 5 * net.noise(4096, 4)).astype("uint8")
    weights[0] = 255
    x = np.abs(net.noise(2, 4096))
    model = net.model(net.MatMul(net.given(x), net.DequantizeLinear(weights, 0.5, np.uint8(30))))
    (got,) = strop.compile(model, threads=1).run(None, net.feeds)
    assert reference.error(got, x @ (weights - 30.0) / 2) < 1e-5


# Rescaling


def test_a_bias_a_relu_and_a_division_cost_no_float_operation(net):
    biased = net.Add(net.MatMul(net.real(3, 8), net.weights(8, 5)), np.arange(5) / 8)
    left = net.rewritten(net.QuantizeLinear(net.Relu(biased), STEP, np.uint8(0)))
    assert left == ["integer_matmul", "add", "to_float32", "mul", "round_to"]


@pytest.mark.parametrize(("zero", "high", "stays"), [(0, 8.0, False), (0, 6.0, True), (1, 8.0, True)])
def test_a_clip_stays_unless_the_rounding_saturates_at_both_bounds(net, zero, high, stays):
    clipped = net.Clip(net.Mul(net.input(50), 8.0), 0.0, high)
    assert ("clip" in net.rewritten(net.QuantizeLinear(clipped, STEP, np.uint8(zero)))) == stays


def test_a_bias_does_not_make_long_sums_wrap(net):
    depth = np.iinfo("int32").max // 255**2
    sums = net.MatMulInteger(net.given(np.full((1, depth), 255, "uint8")), np.full((depth, 1), 255, "uint8"))
    net.rewritten(net.Add(net.Mul(net.Cast(sums, to=1), STEP), 2.0**14))


def test_a_tiny_scale_does_not_make_the_terms_of_a_difference_overflow(net):
    a, b = (net.DequantizeLinear(net.given(np.uint8([255, 200])), 1.0) for _ in range(2))
    assert net.rewritten(net.QuantizeLinear(net.Sub(a, b), 1e-37, np.uint8(120)))[-1] == "quantize"


# Whole models


def test_rounded_weights_do_not_loosen_the_checks_of_a_model(net):
    weights = net.DequantizeLinear(net.QuantizeLinear(net.Transpose(net.noise(5, 8)), *USUAL), *USUAL)
    y = net.MatMul(net.input(3, 8), weights)
    assert not rounds_activations(read_model(net.model(y)))
    assert rounds_activations(read_model(net.model(net.QuantizeLinear(y, *USUAL))))


def branching_model(net):
    """Both branches convolve values that are dequantised outside them. Its batch and its height are open."""
    x = net.DequantizeLinear(net.QuantizeLinear("x", *USUAL), *USUAL)
    weights = net.weights(4, 8, 3, 3)

    def branch(stride):
        name = f"stride{stride}"
        conv = helper.make_node("Conv", [x, weights], [name], pads=[1] * 4, strides=[stride] * 2)
        return helper.make_graph([conv], name, [], [helper.make_empty_tensor_value_info(name)])

    y = net.If("is_dense", then_branch=branch(1), else_branch=branch(2))
    return make_model(net.nodes, {"x": ("n", 8, "h", 5), "is_dense": np.array(True)}, net.constants, [y])


@pytest.mark.filterwarnings("error")
def test_a_branch_multiplies_the_integers_of_a_value_from_outside(net):
    assert [task.op.kind for task in prepare(branching_model(net), Options.of()).tasks].count("integer_conv") == 2


@pytest.mark.system
def test_a_saved_branch_serves_several_threads(net, tmp_path):
    source = branching_model(net)
    strop.compile(source, threads=2).save(tmp_path / "m.strop")
    model = strop.load(tmp_path / "m.strop")
    requests = [{"x": net.noise(1 + n % 2, 8, n, 5), "is_dense": np.array(n % 3 > 0)} for n in range(1, 25)]
    with ThreadPoolExecutor(4) as pool:
        for feeds, got in zip(requests, pool.map(lambda feeds: model.run(None, feeds), requests)):
            assert_equal(got, run_onnxruntime(source, feeds))
