"""One program for every size: its answers, its refusals, its memory and its file."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from frontends.support import assert_same, floats, make_model, run_onnxruntime
from onnx.helper import make_node

import strop
from strop.graph import limits

W = floats(8, 20)
TABLE = floats(10, 8)


def two_inputs():
    """y = relu(a @ w) @ b.T, beside the rows of a table. The widths of `a` and `b` are settled by the weights."""
    nodes = [
        make_node("MatMul", ["a", "w"], ["product"], "dense"),
        make_node("Relu", ["product"], ["positive"]),
        make_node("Gemm", ["positive", "b"], ["y"], "scores", transB=1),
        make_node("Gather", ["table", "ids"], ["rows"], "embed"),
        make_node("Concat", ["rows", "a"], ["joined"], "join", axis=1),
    ]
    inputs = {"a": ["rows", 8], "b": ["columns", None], "ids": np.zeros(1, "int64")}
    model = make_model(nodes, inputs, {"w": W, "table": TABLE}, outputs=("y", "joined"))
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "count"
    return model


def request(rows, columns):
    return {"a": floats(rows, 8), "b": floats(columns, 20), "ids": np.arange(rows) % 10}


def check(model, rows, columns):
    feeds = request(rows, columns)
    expected = [np.maximum(feeds["a"] @ W, 0) @ feeds["b"].T, np.hstack([TABLE[feeds["ids"]], feeds["a"]])]
    assert_same(model.run(None, feeds), expected)


@pytest.fixture(scope="module")
def model():
    return strop.compile(two_inputs(), threads=2)


def test_any_size_runs_in_a_saved_or_pickled_copy_too(model, tmp_path):
    model.save(tmp_path / "m.strop")
    for copy in (model, strop.load(tmp_path / "m.strop", threads=3), pickle.loads(pickle.dumps(model))):
        assert type(copy) is strop.Model
        assert [x.shape for x in copy.get_inputs()] == [["rows", 8], ["columns", None], ["count"]]
        assert copy.get_outputs()[0] == strop.TensorInfo("y", ["rows", "columns"], "float32")
        for rows, columns in [(3, 5), (0, 2), (70, 33), (1, 1), (2, 0)]:
            check(copy, rows, columns)


def test_damage_to_a_formula_is_refused(model, tmp_path):
    path = tmp_path / "m.strop"
    model.save(path)
    stored = path.read_bytes()
    starts = [found.end() for found in re.finditer(b'"formula":"', stored)]
    assert starts
    for start in (starts[0], starts[-1]):
        for junk in (b"n9", b"1.", b"((", b"n\0", b"77"):
            path.write_bytes(stored[:start] + junk + stored[start + 2 :])
            with pytest.raises(strop.InputError, match="damaged"):
                strop.load(path)


def test_inputs_of_any_kind_and_layout(model):
    feeds = request(4, 3)
    odd = {"a": feeds["a"].astype(">f4"), "b": np.asfortranarray(feeds["b"]), "ids": feeds["ids"].tolist()}
    assert_same(model.run(None, odd), model.run(None, feeds))


def test_threads_run_different_sizes_at_once(model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: check(model, size, 41 - size), list(range(40)) * 3))


def huge(*shape):
    return np.broadcast_to(np.float32(0), shape)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"a": floats(3)}, "input 'a' has shape [rows, 8], which [3] does not fit"),
        ({"a": floats(3, 7)}, "which [3, 7] does not fit"),
        ({"b": floats(5, 19)}, "input 'b' [5, 19], input 'a' [3, 8], input 'ids' [3] do not fit: node 'scores' (Gemm)"),
        ({"ids": np.arange(4)}, "node 'join' (Concat) needs"),
        ({"b": huge(1 << 36, 20)}, "bytes of memory, and may use"),
        ({"b": huge(1 << 41, 20)}, "more memory than any machine has"),
        ({"a": huge(1 << 32, 8), "b": huge(1 << 32, 20), "ids": np.broadcast_to(0, 1 << 32)}, "than any machine"),
    ],
)
def test_bad_sizes_leave_the_model_usable(model, wrong, message):
    with pytest.raises(strop.ShapeError, match=re.escape(message)):
        model.run(None, request(3, 5) | wrong)
    check(model, 3, 5)


def test_a_failed_check_is_forgotten_when_its_kernel_has_nothing_to_do(model):
    with pytest.raises(strop.InputError, match="embed"):
        model.run(None, request(1, 1) | {"ids": np.array([10])})
    check(model, 0, 1)


def outer_sum():
    """The arena holds n x n floats, though the input and the output are small."""
    nodes = [make_node("Gemm", ["x", "x"], ["outer"], transB=1), make_node("MatMul", ["outer", "x"], ["y"])]
    return make_model(nodes, {"x": ["n", 1]})


def test_the_arena_counts_towards_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES", 1 << 24)
    model = strop.compile(outer_sum(), threads=1)
    with pytest.raises(strop.ShapeError, match=r"input 'x' \[3000, 1\] would take 3\d,...,... bytes"):
        model.run(None, {"x": floats(3000, 1)})
    assert_same(model.run(None, {"x": floats(30, 1)}), run_onnxruntime(outer_sum(), {"x": floats(30, 1)}))


def test_a_rare_peak_is_given_back():
    model = strop.compile(outer_sum(), threads=1)
    process = psutil.Process()
    model.run(None, {"x": floats(4096, 1)})
    peak = process.memory_info().rss
    for size in range(50):
        model.run(None, {"x": floats(size, 1)})
    assert peak - process.memory_info().rss > 48 << 20


def test_an_empty_tensor_may_have_long_axes():
    nodes = [make_node("Transpose", ["x"], ["turned"], perm=[0, 2, 1]), make_node("MatMul", ["x", "turned"], ["y"])]
    model = strop.compile(make_model(nodes, {"x": ["a", "b", "c"]}), threads=2)
    assert model.run(None, {"x": np.empty((0, 1 << 20, 3), "float32")})[0].shape == (0, 1 << 20, 1 << 20)
    with pytest.raises(strop.ShapeError, match="than any machine"):
        model.run(None, {"x": np.empty((0, 1 << 39, 3), "float32")})


def test_what_is_refused_when_it_compiles(db):
    with pytest.raises(strop.NotTunedError, match="dense"):
        strop.compile(two_inputs(), strict=True, db=db)
    with pytest.raises(strop.ShapeError, match="dense"):
        strop.compile(make_model([make_node("MatMul", ["x", "w"], ["y"], "dense")], {"x": ["n", 9]}, {"w": W}))
