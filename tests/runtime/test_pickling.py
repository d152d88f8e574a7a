"""Models go to other processes, as process pools send them."""

import copy
import gc
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnx
import pytest
from portable import posix_only

import strop
from strop.api.compiling import seeded_feeds

PLUGIN = """
from strop import extend

def factor():
    return 3

@extend.operator(domain="example", op_type="Triple")
def triple(x):
    return extend.compute(x.shape, lambda row, column: x[row, column] * factor())

@extend.graph_pass(level=0)
def unchanged(graph):
    return graph
"""
X = np.random.default_rng(0).standard_normal((3, 64), np.float32)
WEIGHTS = np.random.default_rng(1).standard_normal((64, 32), np.float32)


def open_proto(last="Relu"):
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17, "example": 1]>
        dense (float[rows, 64] x) => (float[rows, 32] y) {{ product = MatMul(x, weights)  y = {last}(product) }}
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    return model


@pytest.fixture(params=["compiled", "loaded", "open", "open, with external data"])
def model(request, tmp_path):
    if request.param == "open":
        return strop.compile(open_proto(), threads=3)
    if request.param == "open, with external data":
        onnx.save(open_proto(), tmp_path / "m.onnx", save_as_external_data=True)
        return strop.compile(tmp_path / "m.onnx", threads=3)
    compiled = strop.compile(open_proto(), dims={"rows": 3}, threads=3)
    if request.param == "compiled":
        return compiled
    compiled.save(tmp_path / "m.strop")
    return strop.load(tmp_path / "m.strop", threads=3)


@pytest.mark.parametrize("copied", [lambda model: pickle.loads(pickle.dumps(model)), copy.copy, copy.deepcopy])
def test_a_copy_gives_the_same_bits_and_leaves_the_original_whole(model, copied):
    twin = copied(model)
    assert (twin.threads, twin.target, twin.get_inputs()) == (3, model.target, model.get_inputs())
    (got,) = twin.run(None, {"x": X})
    del twin
    gc.collect()
    np.testing.assert_array_equal(got, model.run(None, {"x": X})[0])
    np.testing.assert_allclose(got, np.maximum(X @ WEIGHTS, 0), atol=1e-4)


def test_a_copy_does_not_save_over_its_source(tmp_path):
    onnx.save(open_proto(), tmp_path / "m.onnx")
    twin = pickle.loads(pickle.dumps(strop.compile(tmp_path / "m.onnx", dims={"rows": 3})))
    with pytest.raises(strop.InputError, match=r"m\.onnx"):
        twin.save(tmp_path / "m.onnx")


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:.*use of fork")
@pytest.mark.parametrize("start", ["spawn", pytest.param("fork", marks=posix_only("forks"))])
def test_a_process_pool(start, tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    fixed = strop.compile("zoo:tiny", threads=2)
    custom = strop.compile(open_proto("example.Triple"), plugins=tmp_path / "plugin.py")
    jobs = [(fixed, seeded_feeds(fixed, 0)), (strop.compile(open_proto()), {"x": X}), (custom, {"x": X})]
    wanted = [model.run(None, feeds) for model, feeds in jobs]
    with ProcessPoolExecutor(1, multiprocessing.get_context(start)) as pool:
        for (model, feeds), want in zip(jobs, wanted):
            np.testing.assert_array_equal(pool.submit(model.run, None, feeds).result(), want)
