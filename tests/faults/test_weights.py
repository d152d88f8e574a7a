"""Compiling holds the weights about once, and nothing that lasts depends on the model's files."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from frontends.support import assert_same, floats, make_model, run_onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

import strop
from strop.frontends.onnx import load_proto

WIDTH, LAYERS = 1024, 48
WEIGHT_BYTES = 4 * WIDTH * WIDTH * LAYERS

# The peak is Linux's own count for this program. `ru_maxrss` would start from the parent's size.
GROWTH_OF_PEAK = """
import pathlib, sys, onnx, strop

def peak():
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

path, given_as = sys.argv[1:]
strop.compile("zoo:tiny", threads=1)
source = {"path": str, "bytes": lambda path: pathlib.Path(path).read_bytes(), "proto": onnx.load}[given_as](path)
pathlib.Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from the present size
before = peak()
strop.compile(source, threads=1, db=pathlib.Path(path).with_name("tuning.db")).save(path + ".strop")
print(peak() - before)
"""


def layers(kind, width, count, batch=2):
    """Products whose weights are stored, or replaced by passes, in one of the ways that real models have."""
    random = np.random.default_rng(0)
    nodes, constants = [], {"scale": 1 + random.random(width, "float32")}
    for number in range(count):
        x, w, y = f"x{number}", f"w{number}", f"x{number + 1}"
        weights = (random.random((width, width), "float32") - 0.5) * width**-0.5
        if kind == "constant nodes":
            nodes.append(make_node("Constant", [], [w], value=numpy_helper.from_array(weights)))
        elif kind == "float16":
            constants[f"{w}.half"] = weights.astype("float16")
            nodes.append(make_node("Cast", [f"{w}.half"], [w], to=TensorProto.FLOAT))
        else:
            constants[w] = weights
        if kind == "batch norm":
            nodes.append(make_node("Gemm", [x, w], [f"{y}.raw"], transB=1))
            nodes.append(make_node("BatchNormalization", [f"{y}.raw", *["scale"] * 4], [y]))
        else:
            nodes.append(make_node("MatMul", [x, w], [y]))
    model = make_model(nodes, {"x0": (batch, width)}, constants, [f"x{count}"])
    if kind == "float_data":
        for tensor in model.graph.initializer:
            values = numpy_helper.to_array(tensor)
            tensor.CopyFrom(helper.make_tensor(tensor.name, tensor.data_type, values.shape, values))
    return model


def save(model, folder, is_external):
    copy = onnx.load_from_string(model.SerializeToString())  # saving takes external data out of the proto
    onnx.save(copy, folder / "m.onnx", save_as_external_data=is_external, location="m.data")
    return folder / "m.onnx"


def overwrite(folder):
    for path in (folder / "m.onnx", folder / "m.data"):
        if path.exists():
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))


@pytest.fixture(scope="module")
def records_with_a_plan(tmp_path_factory):
    """With plans on record, weights are hashed."""
    db = tmp_path_factory.mktemp("planned") / "tuning.db"
    strop.tune("zoo:tiny", trials=1, threads=1, db=db)
    return db


@pytest.mark.system
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize(
    ("kind", "is_external", "given_as"),
    [
        ("plain", True, "path"),
        ("batch norm", False, "path"),
        ("constant nodes", False, "path"),
        ("float16", False, "bytes"),
        ("batch norm", False, "proto"),
    ],
)
def test_compiling_and_saving_hold_the_weights_once(tmp_path, records_with_a_plan, kind, is_external, given_as):
    path = save(layers(kind, WIDTH, LAYERS), tmp_path, is_external)
    records = strop.Database(tmp_path / "tuning.db")
    records.merge(records_with_a_plan)
    assert records.plans()
    output = subprocess.check_output([sys.executable, "-c", GROWTH_OF_PEAK, path, given_as])
    stored = WEIGHT_BYTES // 2 if kind == "float16" else WEIGHT_BYTES
    assert 0.9 < int(output) / stored < 1.4


@pytest.mark.parametrize("kind", ["plain", "batch norm", "constant nodes", "float16", "float_data"])
def test_weights_that_are_read_in_place_give_the_same_program(tmp_path, kind):
    model, feeds = layers(kind, 200, 2), {"x0": floats(2, 200)}
    programs = set()
    for source in (model, model.SerializeToString(), save(model, tmp_path, is_external=False)):
        compiled = strop.compile(source, threads=1)
        assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))
        assert_same(run_onnxruntime(load_proto(source), feeds), run_onnxruntime(model, feeds))
        compiled.save(tmp_path / "m.strop")
        programs.add((tmp_path / "m.strop").read_bytes())
    assert len(programs) == 1


def test_a_long_chain_of_large_constants_is_computed_in_linear_time():
    nodes = [make_node("Mean", [f"w{n}", f"w{n}"], [f"w{n + 1}"]) for n in range(600)]
    x = floats(200, 200)
    model = make_model([*nodes, make_node("Add", ["x", "w600"], ["y"])], {"x": x}, {"w0": x})
    assert_same(strop.compile(model, threads=1).run(None, {"x": x}), [x + x])


@pytest.mark.parametrize("batch", [2, "n"])
@pytest.mark.parametrize("is_external", [False, True])
def test_a_model_does_not_change_with_its_files(tmp_path, is_external, batch):
    model, feeds = layers("batch norm", 200, 2, batch), {"x0": floats(2, 200)}
    compiled = strop.compile(save(model, tmp_path, is_external), threads=1)
    overwrite(tmp_path)
    assert_same(compiled.run(None, feeds), run_onnxruntime(model, feeds))


@pytest.mark.system
def test_tuning_goes_on_when_the_models_file_is_emptied(tmp_path, db):
    path = save(layers("plain", 200, 2), tmp_path, is_external=False)

    def empty(progress):
        if progress.trials:
            path.write_bytes(b"")

    result = strop.tune(path, trials=4, threads=1, db=db, progress=empty)
    assert path.stat().st_size == 0 and result.models[0].checked
