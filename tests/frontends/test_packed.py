"""Weights of a few bits in every form that files have, against ONNX Runtime."""

import json

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, run_onnxruntime, run_strop
from ml_dtypes import bfloat16, iinfo, int4, uint4
from onnx.reference import ReferenceEvaluator
from packed_models import PackedModel, constant_bytes, in_bytes, kinds_of

import strop

system = pytest.mark.system


def slow(*values):
    return pytest.param(*values, marks=system)


def assert_agrees(model, feeds):
    assert_same(run_strop(model, feeds), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("shape", "columns", "form"),
    [
        ((2, 3, 40), 21, {"block": 16, "zeros": "packed", "bias": True, "scales": bfloat16}),
        slow((1, 200), 5, {"block": 128, "zeros": "float", "scales": "float16"}),
        slow((70,), 33, {"bits": 8, "zeros": "packed"}),
        slow((5, 80), 16, {"bits": 2, "block": 16, "zeros": "packed"}),
        slow((2, 64), 17, {"bits": 2}),
    ],
)
def test_products_keep_their_weights_packed(shape, columns, form):
    m = PackedModel()
    feeds = {"x": m.floats(*shape)}
    model = m.finish(feeds, m.product("x", shape[-1], columns, **form))
    assert kinds_of(model) == ["packed_matmul"]
    assert_agrees(model, feeds)


@system
def test_a_float16_model():
    m = PackedModel()
    feeds = {"x": m.floats(3, 64, dtype="float16")}
    model = m.finish(feeds, m.product("x", 64, 20, zeros="float", bias=True, dtype="float16"))
    np.testing.assert_allclose(*run_strop(model, feeds), *run_onnxruntime(model, feeds), atol=2e-2, strict=True)


def test_accuracy_level_4_rounds_activations_unless_exact():
    def model_at(level):
        m = PackedModel()
        return m.finish({"x": (2, 96)}, m.product("x", 96, 16, level=level))

    x = PackedModel(1).floats(2, 96)
    x[1, 32:64] = 0
    blocks = x.reshape(2, 3, 32)
    steps = np.maximum(abs(blocks).max(-1, keepdims=True), 1e-9) / 127
    rounded = (np.rint(blocks / steps) * steps).reshape(x.shape)
    for exact, seen in ((False, rounded), (True, x)):
        got = strop.compile(model_at(4), exact=exact, threads=1).run(None, {"x": x})
        assert_same(got, run_onnxruntime(model_at(0), {"x": seen}))


@system
@pytest.mark.filterwarnings("ignore:Strop runs this quantised model")
@pytest.mark.parametrize(("is_even", "product"), [(True, "packed_matmul"), (False, "matmul")])
def test_blocks_that_are_named_for_each_position(is_even, product):
    m = PackedModel()
    groups = m.random.permutation(64) // 16 if is_even else m.random.integers(4, size=64)
    feeds = {"x": m.floats(3, 64)}
    # With packed zero points, ONNX Runtime does not follow its own formula here.
    model = m.finish(feeds, m.product("x", 64, 20, block=16, zeros="float", groups=groups.astype("int32")))
    assert kinds_of(model)[-1] == product
    assert_agrees(model, feeds)


@system
def test_weights_that_are_inputs_are_expanded_in_each_run():
    m = PackedModel()
    feeds = dict(zip(("x", "fields", "scales", "zeros"), (m.floats(3, 40), *m.weights(40, 5, 4, 16, "packed"))))
    model = m.finish(feeds, m.product("x", 40, 5, block=16, weights=list(feeds)[1:]))
    with pytest.warns(UserWarning, match="in float32"):
        assert_agrees(model, feeds)


@pytest.mark.parametrize(
    ("part", "message"), [(0, "does not hold 8 rows of 64 values"), (1, "must hold 16 values"), (2, "8 rows of 2")]
)
def test_operands_of_the_wrong_size_are_refused(part, message):
    m = PackedModel()
    weights = list(m.weights(64, 8, zeros="packed"))
    weights[part] = weights[part][:-1]
    with pytest.raises(strop.ShapeError, match=message):
        strop.tasks(m.finish({"x": (1, 64)}, m.product("x", 64, 8, weights=weights)))


@pytest.mark.parametrize(("part", "message"), [(0, "64 values in 4 bits"), (2, "2 values in 4 bits")])
def test_operands_of_more_bits_are_not_misread(part, message):
    m = PackedModel()
    weights = list(m.weights(64, 8, zeros="packed"))
    weights[part] = m.weights(64, 8, bits=8, zeros="packed")[part]
    with pytest.raises(strop.ShapeError, match=message):
        strop.tasks(m.finish({"x": (1, 64)}, m.product("x", 64, 8, weights=weights)))


def test_blocks_that_end_inside_a_byte_are_refused():
    m = PackedModel()
    with pytest.raises(strop.UnsupportedError, match="block_size=5 with bits=4"):
        strop.tasks(m.finish({"x": (1, 20)}, m.product("x", 20, 8, block=5)))


@pytest.mark.parametrize(
    ("edit", "message"),
    [({"bits": 0}, "not 0"), ({"block": 0}, "positive"), ({"zero": -1}, "byte"), ({"levels": [1], "zero": 0}, "16 le")],
)
def test_a_task_file_with_an_impossible_encoding_is_refused(tmp_path, edit, message):
    m = PackedModel()
    strop.tasks(m.finish({"x": (1, 64)}, m.product("x", 64, 8))).save(path := tmp_path / "tasks.json")
    document = json.loads(path.read_text())
    document["tasks"][0]["attributes"]["encoding"] |= edit
    path.write_text(json.dumps(document))
    with pytest.raises(strop.InputError, match=message):
        strop.tasks(path)


def levels_model(kind, depth, width, **attributes):
    m = PackedModel()
    fields = m.random.integers(256, size=-(-depth * 19 // 2), dtype="uint8")
    scales = m.floats(-(-depth * 19 // 32)) / 4
    y = m.node("MatMulBnb4", "x", fields, scales, K=depth, N=19, block_size=32, quant_type=kind, **attributes)
    return m.finish({"x": ("rows", width)}, y)


@pytest.mark.parametrize(("kind", "depth"), [(1, 64), slow(0, 48), slow(1, 21)])
def test_weights_that_pick_from_levels(kind, depth):
    assert_agrees(levels_model(kind, depth, depth), {"x": PackedModel(1).floats(3, depth)})


@system
def test_levels_that_are_not_transposed_are_expanded():
    """ONNX Runtime reads out of bounds in this form, so it only gives the weights."""
    (weights,) = run_onnxruntime(levels_model(0, 64, 64), {"x": np.eye(64, dtype="float32")})
    x = PackedModel(1).floats(3, 19)
    with pytest.warns(UserWarning, match="in float32"):
        assert_same(run_strop(levels_model(0, 64, 19, transB=0), {"x": x}), [x @ weights.T])


def integers(m, dtype, *shape):
    return m.random.integers(iinfo(dtype).min, iinfo(dtype).max, shape, endpoint=True).astype(dtype)


@pytest.mark.parametrize(
    ("dtype", "bits", "shape", "axis", "block_axis", "has_zeros"),
    [
        ("uint8", 4, (21, 48), 0, 1, True),
        slow("uint8", 2, (21, 48), 0, 1, False),
        slow("uint8", 8, (21, 40), 0, 1, False),
        slow("uint8", 4, (5, 3, 48), 0, 2, True),
        slow(int4, 4, (21, 40), 0, 1, False),
        slow(uint4, 4, (21, 40), 0, -1, True),
        slow(int4, 4, (40, 6), 0, 0, True),
        slow(uint4, 4, (20, 7, 3), 1, 0, False),
    ],
)
def test_lookups(dtype, bits, shape, axis, block_axis, has_zeros):
    m = PackedModel()

    def stored(*sizes):
        return (
            in_bytes(m.random.integers(2**bits, size=sizes), bits) if dtype == "uint8" else integers(m, dtype, *sizes)
        )

    blocks = list(shape)
    blocks[block_axis] = -(-shape[block_axis] // 16)
    rows = shape[axis]
    feeds = {"ids": np.array([[0, rows - 1, -1, rows], [3, -rows, 4, -rows - 1]])}
    operands = stored(*shape), "ids", m.floats(*blocks), stored(*blocks) if has_zeros else None
    y = m.node("GatherBlockQuantized", *operands, bits=bits, block_size=16, gather_axis=axis, quantize_axis=block_axis)
    assert_agrees(m.finish(feeds, y), feeds)


@pytest.mark.parametrize(
    ("dtype", "block", "has_zeros", "is_gemm"),
    [(int4, 32, False, False), slow(uint4, 12, True, True), slow(int4, 0, True, False), slow("uint8", 16, True, True)],
)
def test_dequantised_weights_are_packed(dtype, block, has_zeros, is_gemm):
    m = PackedModel()
    order = slice(None, None, -1 if is_gemm else 1)
    sizes = (-(-300 // block), 19)[order] if block else (19,)
    operands = integers(m, dtype, *(300, 19)[order]), m.floats(*sizes) / 8 / iinfo(dtype).max
    zeros = integers(m, dtype, *sizes) if has_zeros else None
    weights = m.node("DequantizeLinear", *operands, zeros, axis=int(is_gemm == bool(block)), block_size=block)
    y = m.node("Gemm", "x", weights, m.floats(19), transB=1, alpha=0.5) if is_gemm else m.node("MatMul", "x", weights)
    feeds = {"x": m.floats(3, 300)}
    model = m.finish(feeds, y)
    assert kinds_of(model) == ["packed_matmul"]
    assert_same(run_strop(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("form", ["reshaped", slow("copied"), slow("dequantised")])
def test_tied_weights_are_stored_once(form):
    m = PackedModel()
    fields, scales, _ = m.weights(64, 2048)
    nibbles = (np.stack([fields & 15, fields >> 4], -1).reshape(2048, 64).astype("int8") - 8).astype(int4)
    if form == "dequantised":
        table = m.node("DequantizeLinear", nibbles, scales, axis=1, block_size=32)
        y = m.node("MatMul", m.node("Gather", table, "ids"), m.node("Transpose", table))
    else:
        weights = m.name(fields), m.name(scales), None
        table = m.node("Reshape", weights[0], np.array([2048, 32])) if form == "reshaped" else nibbles
        rows = m.node("GatherBlockQuantized", table, "ids", scales, block_size=32)
        y = m.product(rows, 64, 2048, weights=weights)
    feeds = {"ids": np.array([[5, 2047, 16]])}
    model = m.finish(feeds, y)
    assert constant_bytes(model) == fields.nbytes + scales.nbytes
    assert_agrees(model, feeds)


def test_a_block_that_is_longer_than_the_depth_takes_no_more_room():
    m = PackedModel()
    feeds = {"ids": np.array([1, 15])}
    rows = m.node("GatherBlockQuantized", integers(m, int4, 16, 40), "ids", m.floats(16, 1), block_size=1 << 20)
    model = m.finish(feeds, m.product(rows, 40, 16, block=256, level=4))
    assert constant_bytes(model) == 2 * 16 * (40 // 2 + 4)
    assert_agrees(model, feeds)


def test_large_weights_of_four_bits_outlive_the_reading_of_their_file(tmp_path):
    m = PackedModel()
    weights = m.node("DequantizeLinear", integers(m, int4, 512, 512), m.floats(16, 512), axis=0, block_size=32)
    onnx.save(m.finish({"x": (1, 512)}, m.node("MatMul", "x", weights)), path := tmp_path / "model.onnx")
    assert constant_bytes(path) == 512 * 512 // 2 + 16 * 512 * 4


@system
def test_a_model_with_integer_products_packs_the_weights_of_its_others():
    m = PackedModel()

    def weights():
        return m.node("DequantizeLinear", integers(m, "int8", 40, 40), m.floats(40) / 512, integers(m, "int8", 40))

    steps = np.float32(1 / 32), np.uint8(128)
    rounded = m.node("DequantizeLinear", m.node("QuantizeLinear", "x", *steps), *steps)
    feeds = {"x": m.floats(3, 40)}
    model = m.finish(feeds, m.node("MatMul", m.node("MatMul", rounded, weights()), weights()))
    assert [kind for kind in kinds_of(model) if kind.endswith("matmul")] == ["integer_matmul", "packed_matmul"]
    assert_same(run_strop(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize(
    ("dtype", "block", "blocks"), [("uint16", 32, 2), slow("uint8", 16, 3), slow("uint8", 32, 257)]
)
def test_blocks_that_do_not_suit_integer_products_stay_packed(dtype, block, blocks):
    m = PackedModel()
    steps = np.float32(1 / 32), np.array(128, dtype)
    rounded = m.node("DequantizeLinear", m.node("QuantizeLinear", "x", *steps), *steps)
    operands = integers(m, int4, blocks * block, 16), m.floats(blocks, 16) / 8 / blocks
    feeds = {"x": m.floats(3, blocks * block)}
    model = m.finish(feeds, m.node("MatMul", rounded, m.node("DequantizeLinear", *operands, axis=0, block_size=block)))
    assert kinds_of(model)[-1] == "packed_matmul"
    assert_same(run_strop(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@system
def test_a_table_of_bytes_that_is_dequantised_after_its_lookup_is_tied_too():
    m = PackedModel()
    table, scale, zero = map(m.name, (integers(m, "uint8", 256, 64), np.float32(1 / 512), np.uint8(101)))
    rows = m.node("DequantizeLinear", m.node("Gather", table, "ids"), scale, zero)
    y = m.node("MatMul", m.node("Tanh", rows), m.node("DequantizeLinear", m.node("Transpose", table), scale, zero))
    feeds = {"ids": np.array([5, 255, -16])}
    model = m.finish(feeds, y)
    assert constant_bytes(model) == 256 * 64 + 256 * 2
    assert_same(run_strop(model, feeds), ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.filterwarnings("ignore:Strop runs this quantised model")
def test_only_weights_that_are_expanded_need_room_for_their_floats(monkeypatch):
    def model_of(axis):
        m = PackedModel()
        x = "x"
        for _ in range(4):
            scales = m.floats(64, 2) if axis else m.floats(2, 64)
            weights = m.node("DequantizeLinear", integers(m, int4, 64, 64), scales, axis=axis, block_size=32)
            x = m.node("Gemm", x, weights, transB=1)
        return m.finish({"x": (1, 64)}, x)

    monkeypatch.setattr("strop.graph.limits.MOST_BYTES", 3 * 64 * 64 * 4)
    assert kinds_of(model_of(axis=1)) == ["packed_matmul"] * 4
    with pytest.raises(strop.UnsupportedError, match="the constants that the model computes"):
        kinds_of(model_of(axis=0))
