"""Products with packed weights take in the normalisations, gates and sibling products around them."""

import numpy as np
import pytest
from frontends.support import assert_same, run_onnxruntime
from ml_dtypes import bfloat16
from packed_models import PackedModel, constant_bytes, kernels_of, kinds_of

import strop
from strop.frontends.binding import Binding
from strop.frontends.onnx.reader import read_model
from strop.frontends.onnx.source import load_source
from strop.graph.graph import Constant
from strop.graph.quantized import use_floats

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
