"""What a user does, from the command line, with a little of each extra. `make test-lowest` runs this file."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
from gpu.harness import target_for
from onnx.reference import ReferenceEvaluator
from portable import WINE

from strop.frontends.onnx import zoo

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    onnx.save(zoo.build("tiny"), folder / "tiny.onnx")
    return folder


@pytest.fixture(scope="module")
def strop(folder):
    def command(*args):
        ran = subprocess.run([sys.executable, "-m", "strop", *args], cwd=folder, capture_output=True, text=True)
        assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stdout + ran.stderr
        return ran.stdout

    return command


@pytest.fixture(scope="module")
def assert_right(folder, strop):
    """Run a compiled model, and compare its output with that of ONNX's own evaluator."""
    model = onnx.load(folder / "tiny.onnx")
    shape = [dimension.dim_value for dimension in model.graph.input[0].type.tensor_type.shape.dim]
    feeds = {model.graph.input[0].name: np.random.default_rng(0).standard_normal(shape, np.float32)}
    np.savez(folder / "inputs.npz", **feeds)
    (expected,) = ReferenceEvaluator(model).run(None, feeds)

    def check(compiled):
        strop("run", compiled, "--inputs", "inputs.npz", "-o", "outputs.npz")
        with np.load(folder / "outputs.npz") as outputs:
            np.testing.assert_allclose(outputs[model.graph.output[0].name], expected, rtol=1e-3, atol=1e-4)

    return check


def test_tune_compile_run_bench_and_report(folder, strop, assert_right):
    assert "Commands" in strop("--help")
    assert "numpy" in strop("doctor")
    strop("tune", "tiny.onnx", "--trials", "32", "--db", "t.db")
    strop("db", "export", "--db", "t.db", "-o", "t.jsonl")
    trials = map(json.loads, (folder / "t.jsonl").read_text("utf-8").splitlines())
    assert [trial["status"] for trial in trials] == ["ok"] * 32

    strop("compile", "tiny.onnx", "--db", "t.db", "--strict", "-o", "tiny.strop")
    assert_right("tiny.strop")

    peers = ["onnxruntime"] if WINE else ["onnxruntime", "openvino"]
    bench = strop("bench", "tiny.onnx", "--db", "t.db", "--vs", ",".join(peers), "--time", "0.2", "--json")
    matches = json.loads(bench)["matches"]
    assert [match["peer"] for match in matches] == peers
    assert all(match["error"] < 1e-3 for match in matches)

    report = strop("report", "tiny.onnx", "--db", "t.db", "--time", "0.1", "-o", "report.html", "--json")
    assert json.loads(report)["trials"] == 32
    assert "tiny" in (folder / "report.html").read_text("utf-8")


def test_a_shared_library_for_another_system(folder, strop):
    pytest.importorskip("ziglang")
    strop("compile", "tiny.onnx", "--target", "llvm -mtriple=arm64-apple-darwin", "-o", "libtiny.dylib")
    assert b"@rpath/libtiny.dylib" in (folder / "libtiny.dylib").read_bytes()


def test_a_cluster(strop):
    pytest.importorskip("distributed")
    tuned = strop("tune", "tiny.onnx", "--cluster", "local:1", "--trials", "4", "--db", "cluster.db", "--json")
    assert (json.loads(tuned)["trials"], json.loads(tuned)["failed"]) == (4, {})


@pytest.mark.parametrize("api", ["opencl", "vulkan"])
def test_a_gpu(strop, assert_right, api):
    target_for(api)  # which skips the test where there is no driver
    strop("compile", "tiny.onnx", "--target", api, "-o", f"{api}.strop")
    assert_right(f"{api}.strop")
