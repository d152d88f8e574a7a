"""Float weights are stored once, and in 16 bits if the model has them so."""

import subprocess
import sys

import numpy as np
import pytest
from decoders import PlainLoop, decoder, tokens
from frontends.support import make_model
from onnx import TensorProto, helper, numpy_helper
from packed_models import kernels_of, kinds_of

import strop
from strop.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32

WIDTH, WORDS = 96, 701
IDS = np.array([[0, WORDS - 1, -1, 17, 350, 3, 3, 688, 689, 100, 200]])


def noise(*shape, dtype=FLOAT32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype.numpy)


def model_of(nodes, constants, rows="rows", output=TensorProto.FLOAT):
    """It takes `ids` and gives `y`."""
    graph = helper.make_graph(
        nodes,
        "weights",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [1, rows])],
        [helper.make_tensor_value_info("y", output, None)],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)])


def node(operator, *names, **attributes):
    return helper.make_node(operator, names[:-1], names[-1:], **attributes)


def saved_bytes(model, folder):
    model.save(folder / "model.strop")
    return (folder / "model.strop").stat().st_size


@pytest.mark.parametrize(
    ("dtype", "rows", "casts_weights"),
    [
        (BFLOAT16, IDS.size, True),
        (FLOAT16, "rows", False),
        pytest.param(FLOAT16, IDS.size, True, marks=pytest.mark.system),
        pytest.param(BFLOAT16, "rows", False, marks=pytest.mark.system),
    ],
)
def test_declared_weights_stay_in_16_bits(dtype, rows, casts_weights, tmp_path):
    weights = {name: noise(WORDS, WIDTH, dtype=dtype, seed=seed) for seed, name in enumerate(("table", "up", "down"))}
    nodes = [node("Cast", name, f"{name}'", to=TensorProto.FLOAT) for name in weights if casts_weights]
    table, up, down = (f"{name}'" if casts_weights else name for name in weights)
    nodes += [
        node("Flatten", "ids", "column", axis=2),
        node("Gather", table, "column", "rows"),
        node("Flatten", "rows", "x"),
        node("Gemm", "x", up, "wide", transB=1, alpha=0.3),
        node("MatMul", "wide", down, "result"),
        node("Cast", "result", "y", to=TensorProto.FLOAT),
    ]
    model = strop.compile(model_of(nodes, weights, rows))
    table, up, down = (array.astype(np.float64) for array in weights.values())
    want = 0.3 * table[IDS[0]] @ up.T @ down
    np.testing.assert_allclose(model.run(None, {"ids": IDS})[0], want, atol=1e-5 * np.abs(want).max())
    assert saved_bytes(model, tmp_path) < 1.3 * sum(array.nbytes for array in weights.values())


def tied(table, head=None, rows="rows"):
    nodes = [node("Gather", "table", "ids", "x"), node("MatMul", "x", "head", "y")]
    if head is None:
        code = helper.np_dtype_to_tensor_dtype(table.dtype)
        return model_of([node("Transpose", "table", "head"), *nodes], {"table": table}, rows, code)
    return model_of(nodes, {"table": table, "head": head}, rows)


@pytest.mark.parametrize("head", ["transposed", "stored again", "almost the same"])
def test_a_tied_embedding_is_stored_once(head, tmp_path):
    table = noise(WORDS, WIDTH)
    matrix = table.T.copy()
    matrix[-1, -1] += head == "almost the same"
    model = strop.compile(tied(table, None if head == "transposed" else matrix), threads=2)
    for ids in (IDS, IDS[:, 1:2]):
        np.testing.assert_allclose(model.run(None, {"ids": ids})[0], table[ids] @ matrix, atol=1e-4)
    assert saved_bytes(model, tmp_path) // table.nbytes == (2 if head == "almost the same" else 1)
    with pytest.raises(strop.InputError, match=r"out of range|outside"):
        model.run(None, {"ids": IDS + 1})


def test_a_model_with_fixed_shapes_in_float32_keeps_its_kernels():
    assert "matmul" in kinds_of(tied(noise(WORDS, WIDTH), rows=3))
    assert "packed_matmul" in kinds_of(tied(noise(WORDS, WIDTH, dtype=FLOAT16), rows=3))


@pytest.mark.system
def test_a_model_of_bfloat16_runs_from_its_file_alone(tmp_path):
    table = noise(WORDS, WIDTH, dtype=BFLOAT16)
    assert saved_bytes(strop.compile(tied(table)), tmp_path) < 1.5 * table.nbytes
    np.savez(tmp_path / "in.npz", ids=IDS)
    command = [sys.executable, "-m", "strop", "run", "model.strop", "--inputs", "in.npz", "-o", "out.npz"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    got = np.load(tmp_path / "out.npz")["y"].view(BFLOAT16.numpy)
    wide = table.astype(np.float32)
    np.testing.assert_allclose(got.astype(np.float32), wide[IDS] @ wide.T, rtol=2**-8, atol=1e-4)


def test_bfloat16_is_rounded_only_at_casts_and_outputs():
    nodes = [node("Mul", "x", "x", "square"), node("Sub", "square", "one", "y")]
    x = np.array([1 + 2**-7, 3, np.inf], BFLOAT16.numpy)
    model = make_model(nodes, {"x": x}, {"one": np.ones(1, BFLOAT16.numpy)}, ["y"], opset=21)
    (y,) = strop.compile(model).run(None, {"x": x})
    assert y.dtype == BFLOAT16.numpy
    assert y.tolist() == [2**-6, 8, np.inf]


@pytest.mark.system
def test_a_cache_of_bfloat16_stays_in_place():
    def value(name, length):
        return helper.make_tensor_value_info(name, TensorProto.BFLOAT16, [1, 2, length, 8])

    inputs = [value("past_key_values.0.key", "past"), value("x", "new")]
    nodes = [node("Concat", "past_key_values.0.key", "x", "present.0.key", axis=2)]
    graph = helper.make_graph(nodes, "cache", inputs, [value("present.0.key", "total")])
    model = strop.compile(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]))
    x = noise(1, 2, 3, 8, dtype=BFLOAT16)
    want = np.concatenate([x, x], 2).tolist()
    assert model.run(None, {"past_key_values.0.key": x, "x": x})[0].tolist() == want
    state = model.new_state()
    for _ in range(2):
        state.run(None, {"x": x})
    assert list(state.in_place) == ["past_key_values.0.key"]
    assert state.tensors()["past_key_values.0.key"].tolist() == want


@pytest.mark.system
def test_the_kernels_of_float_weights_pass_their_trials(tmp_path):
    model = tied(noise(WORDS, WIDTH, dtype=BFLOAT16), rows=20)
    summary = strop.tune(model, trials=6, db=tmp_path / "trials.db")
    assert summary.trials > 0
    assert not summary.failed


def test_a_layer_of_a_float_decoder_has_four_products():
    kernels = kernels_of(decoder(heads=8, kv_heads=8, width=32))
    ops = [kernel.variant.task.op for kernel in kernels if kernel.variant.task.op.kind == "packed_matmul"]
    taken_in = [(op.epsilon is not None, bool(op.gate), op.encoding.columns) for op in ops]
    assert taken_in == [(True, False, 768), (False, False, 256), (True, True, 1024), (False, False, 256)]


@pytest.mark.system
@pytest.mark.parametrize("spelling", ["plain", "grouped"])
def test_a_float_decoder_agrees_with_its_plain_products(spelling):
    model = decoder(spelling, heads=8, kv_heads=8, width=32)
    pipelines = (None, strop.Pipeline(disabled="pack_float_weights"))
    packed, plain = (PlainLoop(strop.compile(model, pipeline=x, threads=2), width=32) for x in pipelines)
    for length in (21, 1, 1) if spelling == "grouped" else (21, 1, 3):
        ids = tokens(2, length, seed=length)
        np.testing.assert_allclose(packed.step(ids), plain.step(ids), atol=2e-5)
