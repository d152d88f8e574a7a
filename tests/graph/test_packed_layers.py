"""Products with packed weights take in the normalisations, gates and sibling products around them."""

import numpy as np
import pytest
from draws import draws
from frontends.support import assert_same, run_onnxruntime
from ml_dtypes import bfloat16
from packed_models import PackedModel, constant_bytes, kernels_of, kinds_of

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx.reader import read_model
from strop.frontends.onnx.source import load_source
from strop.graph.graph import Constant
from strop.graph.packed_weights import joined, pack_integers, unpacked
from strop.graph.quantized import use_floats
from strop.measure.work.oracle import oracles_of
from strop.ops.packed import PackedGather

WIDTH = 64
OPEN = {"x": ("batch", "length", WIDTH)}


def assert_agrees(model, *shapes):
    compiled = strop.compile(model, threads=2)
    for shape in shapes or [(2, 3)]:
        feeds = {"x": PackedModel().floats(*shape, WIDTH)}
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))


def norm(m, x):
    return m.node("SimplifiedLayerNormalization", x, m.floats(WIDTH), epsilon=1e-3)


def silu(m, x):
    return m.node("Mul", x, m.node("Sigmoid", x))


def gated(m, x, activation=silu, columns=48, **form):
    gate = activation(m, m.product(x, WIDTH, columns, **form))
    return m.node("Mul", gate, m.product(x, WIDTH, columns, zeros="packed", scales=bfloat16))


def layer():
    m = PackedModel()
    mixed = m.product(norm(m, "x"), WIDTH, WIDTH, bias=True)
    normalized, _, _, total = m.node("SkipSimplifiedLayerNormalization", "x", mixed, m.floats(WIDTH), outputs=4)
    return m.finish(OPEN, m.node("Add", total, m.product(gated(m, normalized), 48, WIDTH, block=16)))


def test_a_layer_is_nothing_but_products():
    assert kinds_of(layer()) == ["packed_matmul"] * 3


@pytest.mark.system
def test_a_fused_layer_is_right_at_any_size():
    assert_agrees(layer(), (1, 1), (2, 19))


@pytest.mark.parametrize(("columns", "kernels"), [(32, 1), (20, 2)])
def test_a_gate_may_be_any_function_of_whole_panels(columns, kernels):
    m = PackedModel()

    def activation(m, x):
        return m.node("Tanh", m.node("Mul", x, np.float32(0.7)))

    model = m.finish({"x": (2, 3, WIDTH)}, gated(m, "x", activation, columns, zeros="float"))
    assert len(kernels_of(model)) == kernels
    assert_agrees(model)


def split_gate(columns, also=lambda whole, left: ()):
    m = PackedModel()
    whole = m.product(norm(m, "x"), WIDTH, 2 * columns, zeros="packed", scales=bfloat16)
    left, right = m.node("Split", whole, axis=-1, num_outputs=2, outputs=2)
    return m.finish(OPEN, m.node("Sub", left, silu(m, right)), *also(whole, left))


def test_a_gate_may_take_the_halves_of_one_product():
    assert kinds_of(split_gate(48)) == ["packed_matmul"]
    assert_agrees(split_gate(48), (1, 1), (2, 9))


@pytest.mark.system
@pytest.mark.parametrize("form", [(24,), (16, lambda whole, _: [whole]), (16, lambda _, left: [left])])
def test_halves_that_are_no_whole_panels_or_have_other_readers_are_still_computed(form):
    assert_agrees(split_gate(*form))


@pytest.mark.system
def test_values_that_others_read_are_still_computed():
    m = PackedModel()
    normalized = norm(m, "x")
    gate = m.product(normalized, WIDTH, 32)
    y = m.node("Mul", silu(m, gate), m.product(normalized, WIDTH, 32))
    assert_agrees(m.finish({"x": (2, 3, WIDTH)}, y, gate, normalized))


def test_products_of_one_input_are_joined_with_their_biases():
    m = PackedModel()
    x = norm(m, "x")
    forms = {20: {"bias": True}, 16: {"zeros": "packed", "scales": "float16"}, 7: {"bias": True, "zeros": "float"}}
    parts = [m.product(x, WIDTH, columns, **form) for columns, form in forms.items()]
    other = m.product(x, WIDTH, 5, bits=8)
    model = m.finish({"x": (2, 3, WIDTH)}, m.node("Concat", *parts, other, axis=-1))
    assert kinds_of(model).count("packed_matmul") == 2
    assert_agrees(model)


def test_layers_that_share_weights_store_them_once():
    def model_of(layers):
        m = PackedModel()
        gate, up = m.weights(WIDTH, WIDTH), m.weights(WIDTH, WIDTH)
        x = "x"
        for _ in range(layers):
            x = m.node("Mul", *(m.product(x, WIDTH, WIDTH, weights=weights) for weights in (gate, up)))
        return m.finish(OPEN, x)

    assert constant_bytes(model_of(3)) == constant_bytes(model_of(1))


@pytest.mark.filterwarnings("ignore:Strop runs this quantised model")
def test_a_back_end_without_packed_products_gets_floats():
    m = PackedModel()
    fields, scales, zeros = m.weights(40, 21, block=16, zeros="packed")
    rows = m.node("GatherBlockQuantized", fields.reshape(21, -1), "ids", scales, zeros, block_size=16)
    feeds = {"ids": np.array([[3, 21, -21]])}
    model = m.finish(feeds, m.product(rows, 48, 9, bits=2, block=16, zeros="float"))
    graph = use_floats(read_model(load_source(model), Binding(), {}))
    assert not any(node.op.kind.startswith("packed") for node in graph.without_dead_nodes().nodes)
    values = {x: x.array for node in graph.nodes for x in node.inputs if isinstance(x, Constant)}
    values[graph.inputs[0]] = feeds["ids"]
    for node in graph.nodes:
        values[node] = node.op.evaluate(*(values[x] for x in node.inputs))
    assert_same([values[x] for x in graph.outputs.values()], run_onnxruntime(model, feeds))


@draws(12)
def test_packed_and_joined_matrices_hold_their_weights(seed):
    random = np.random.default_rng(seed)
    bits = random.choice((2, 4, 8))
    depth, block = (int(size) for size in random.integers(1, 70, 2))
    parts = []
    wanted = []
    for columns in random.integers(2, 40, 3):
        integers = random.integers(2**bits, size=(columns, depth)) - random.choice((0, 2 ** (bits - 1)))
        integers = integers.astype("int8" if integers.min() < 0 else "uint8")
        blocks = (columns, -(-depth // block))
        scales = random.standard_normal(blocks).astype(random.choice((bfloat16, np.float16, np.float32))).astype("f4")
        zeros = random.integers(-1, 4, blocks if random.integers(2) else ()).astype("int8")
        matrix = pack_integers(*map(Constant.of, (integers, scales, zeros)), block)
        by_position = np.arange(depth) // block
        weights = (integers.astype("f4") - np.broadcast_to(zeros, blocks)[:, by_position]) * scales[:, by_position]
        np.testing.assert_array_equal(unpacked(matrix).array, weights)
        if not parts or matrix.encoding.bits == parts[0].encoding.bits:
            parts.append(matrix)
            wanted.append(weights)
    whole = joined(parts)
    starts = np.cumsum([0, *(16 * part.encoding.panels for part in parts)])
    used = np.concatenate([start + np.arange(len(weights)) for start, weights in zip(starts, wanted)])
    rows = PackedGather(whole.encoding).evaluate(used, *(tensor.array for tensor in whole.tensors))
    np.testing.assert_array_equal(rows, np.concatenate(wanted))


def test_a_trial_notices_one_wrong_code():
    m = PackedModel()
    (kernel,) = kernels_of(m.finish({"x": (2, WIDTH)}, m.product("x", WIDTH, 16, level=4, scales=bfloat16)))
    oracle, _ = oracles_of(kernel.variant)
    x, codes, scales = (buffer.read().copy() for buffer in oracle.inputs)
    for is_wrong in (False, True):
        codes[0, 1, 2, 3, 0] ^= is_wrong
        oracle.output.write(kernel.variant.task.op.evaluate(x, codes, scales))
        assert bool(oracle.judge(1e-5)[1]) == is_wrong
