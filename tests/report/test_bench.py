import importlib.util
import math
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import onnx
import psutil
import pytest
from networks import convolutions
from onnx import numpy_helper

import strop
from strop.errors import InputError
from strop.report.peers.bench import SideBySide
from strop.report.peers.comparison import speedup
from strop.report.peers.rotation import MIN_ROUNDS

WRONG_OPENVINO = """
import numpy
from unittest.mock import MagicMock
__version__, Core, port = "1", MagicMock(), MagicMock()
port.get_names.return_value = [{name!r}]
Core().read_model().is_dynamic.return_value = False
compiled = Core().compile_model()
compiled.outputs, compiled.get_property.return_value = [port], 1
compiled.create_infer_request().infer().to_tuple.return_value = [numpy.ones({shape}, "f")]
"""


def run(tiny, peers, threads=1, seconds=0.0):
    return SideBySide({"strop": tiny.compiled}, tiny.onnx_file, peers, threads, seconds).repeat(tiny.feeds)


def workers(parent):
    return [child for child in parent.children() if "strop.report.peers.worker" in child.cmdline()]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def fake_module(tmp_path, monkeypatch):
    """Put a module ahead of the installed ones, for workers too."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda name, source: (tmp_path / f"{name}.py").write_text(source)


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino", "ncnn"])
def test_a_peer_is_timed_and_agrees(tiny, need, peer):
    need(peer)
    comparison = run(tiny, [peer, peer], threads=2, seconds=0.2)
    assert [timing.name for timing in comparison.timings] == ["strop", peer]
    for timing in comparison.timings:
        assert 0 < timing.lower_quartile_s <= timing.median_s <= timing.upper_quartile_s
        assert timing.runs >= comparison.rounds >= MIN_ROUNDS
        assert timing.version[0].isdigit()
    assert 0 < comparison.match(peer).speedup < math.inf
    assert comparison.within_budget
    assert not workers(psutil.Process())


@pytest.mark.parametrize("peer", ["onnxruntime", "openvino", "ncnn"])
def test_open_dimensions_an_unused_input_and_several_outputs(tmp_path, need, peer):
    need(peer)
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[n, 4] x, float[2] unused) => (float[n, 4] z, float[n, 4] a) { z = Relu(x) a = Add(x, z) }
    """)
    onnx.save(model, tmp_path / "m.onnx")
    strop.compile(model, shapes={"x": (3, 4)}, db=tmp_path / "db").save(tmp_path / "m.strop")
    feeds = {"x": np.arange(-6, 6, dtype=np.float32).reshape(4, 3).T, "unused": np.zeros(2, np.float32)}
    assert (
        SideBySide({"strop": tmp_path / "m.strop"}, tmp_path / "m.onnx", [peer], 1, 0).repeat(feeds).match(peer).error
        == 0
    )


def test_several_builds_meet_each_other(tiny):
    comparison = SideBySide({"old": tiny.compiled, "new": tiny.compiled}, None, [], 1, 0).repeat(tiny.feeds)
    assert [(match.name, match.peer, match.error) for match in comparison.matches] == [("new", "old", 0)]


@pytest.mark.system
@pytest.mark.parametrize("peer", ["onnxruntime", "ncnn"])
def test_other_weights_are_outside_the_budget(tiny, need, tmp_path, peer):
    need(peer)
    model = onnx.load(tiny.onnx_file)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor) * 2, tensor.name))
    onnx.save(model, tmp_path / "other.onnx")
    comparison = run(replace(tiny, onnx_file=tmp_path / "other.onnx"), [peer])
    assert comparison.match(peer).error > 0.01
    assert not comparison.within_budget


def test_peers_that_refuse_or_die_are_reported(tiny, need, tmp_path, fake_module):
    need("onnxruntime")
    fake_module("openvino", "import os; print('out of luck', flush=True); os._exit(7)")
    (tmp_path / "bad.onnx").write_text("not a model")
    comparison = run(replace(tiny, onnx_file=tmp_path / "bad.onnx"), ["onnxruntime", "openvino"])
    assert [timing.name for timing in comparison.timings] == ["strop"]
    refused, died = comparison.refusals
    assert (refused.name, died.name) == ("onnxruntime", "openvino")
    assert "bad.onnx" in refused.reason
    assert died.reason == "its process died (ended with status 7): out of luck"


def test_a_model_that_ncnn_cannot_run_is_a_refusal(tmp_path, need):
    need("ncnn")
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        g (float[3, 3] x) => (float y) { y = Det(x) }
    """)
    onnx.save(model, tmp_path / "m.onnx")
    comparison = strop.bench(tmp_path / "m.onnx", vs="ncnn", time=0.01, db=tmp_path / "db")
    assert [refusal.name for refusal in comparison.refusals] == ["ncnn"]
    assert comparison.within_budget
    assert not list(tmp_path.glob("*ncnn*"))


@pytest.mark.system
@pytest.mark.parametrize("peers", [["onnxruntime", "openvino"], ["openvino"]])
def test_a_wrong_peer_takes_the_blame(tiny, need, fake_module, peers):
    need("onnxruntime")
    (output,) = strop.load(tiny.compiled).get_outputs()
    fake_module("openvino", WRONG_OPENVINO.format(name=output.name, shape=output.shape))
    comparison = run(tiny, peers)
    (refusal,) = comparison.refusals
    assert refusal.name == "openvino"
    assert "from onnxruntime's, with which Strop agrees" in refusal.reason
    assert comparison.timing("openvino") and not comparison.match("openvino")
    assert comparison.within_budget


def test_ncnn_needs_its_converter(tiny, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "pnnx" else name)
    with pytest.raises(InputError, match="pnnx is not installed: run pip install --no-deps ncnn pnnx"):
        run(tiny, ["ncnn"])


def test_openvino_never_imports_its_usage_reporting(tiny, need, fake_module, tmp_path):
    need("openvino")
    marker = tmp_path / "imported"
    fake_module("openvino_telemetry", f"open({str(marker)!r}, 'w').close()")
    assert run(tiny, ["openvino"]).match("openvino")
    assert not marker.exists()


def test_workers_end_when_the_parent_is_killed(tiny, fake_module, tmp_path):
    marker = tmp_path / "loading"
    fake_module("onnxruntime", f"import time; open({str(marker)!r}, 'w').close(); time.sleep(120)")
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import sys, numpy\n"
        "from strop.report.peers.bench import SideBySide\n"
        "engines = SideBySide({'strop': sys.argv[1]}, sys.argv[2], ['onnxruntime'], 2, 1)\n"
        "engines.repeat({'x': numpy.zeros((1, 3, 32, 32), 'f')})\n"
    )
    with subprocess.Popen([sys.executable, script, tiny.compiled, tiny.onnx_file]) as parent:
        try:
            wait_for(lambda: marker.exists() or parent.poll() is not None)
            children = workers(psutil.Process(parent.pid))
        finally:
            parent.kill()
    assert len(children) == 2  # one idle, one busy
    wait_for(lambda: all(map(is_gone, children)))


@pytest.mark.system
def test_a_model_with_inputs_of_bfloat16_is_timed(db):
    text = '<ir_version: 8, opset_import: ["" : 17]> g (bfloat16[4] x) => (bfloat16[4] y) { y = Add(x, x) }'
    assert strop.bench(onnx.parser.parse_model(text), time=0.01, threads=1, db=db).timing().runs >= MIN_ROUNDS


def test_wrong_feeds_are_bad_input(tiny):
    with pytest.raises(InputError, match="x"):
        run(replace(tiny, feeds={"x": np.zeros(3, np.float32)}), [])
    assert not workers(psutil.Process())


def test_a_missing_peer_gets_the_install_command(tiny, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"openvino is not installed\. .* pip install .onnxruntime>=.* .openvino>="):
        run(tiny, ["openvino"])


@pytest.mark.parametrize(
    ("peers", "threads", "seconds", "message"),
    [
        (["abacus"], 1, 0, "unknown peer 'abacus': choose from onnxruntime, openvino"),
        (["onnxruntime"], 1, 0, "give the ONNX file"),
        ([], 0, 0, "threads must be at least 1"),
        ([], 1, math.nan, "0 or more seconds"),
    ],
)
def test_bad_requests(tiny, fake_module, peers, threads, seconds, message):
    fake_module("onnxruntime", "")
    with pytest.raises(InputError, match=message):
        SideBySide({"strop": tiny.compiled}, None, peers, threads, seconds).repeat(tiny.feeds)


def test_a_ratio_ignores_slow_spells_and_stray_runs():
    ours = [[1, 1, 50], [10], [10], [30]]
    theirs = [[2], [20, 20], [20], [2]]
    assert speedup(ours, theirs) == 2


@pytest.mark.system
@pytest.mark.parametrize("batch", [1, "open"])
def test_every_given_request_is_compared_however_short_the_time(batch):
    model = convolutions((64, 3), size=8, channels=64, batch=batch)
    requests = [{"x": np.zeros((1, 64, 8, 8), np.float32)} for _ in range(90)]
    requests.append({"x": np.random.default_rng(0).standard_normal((1, 64, 8, 8), np.float32)})
    rounded = strop.Pipeline(precisions={"*": "int16"})  # which is exact only for the zeros
    result = strop.bench(model, vs="onnxruntime", inputs=requests, pipeline=rounded, time=0.001, threads=1)
    assert result.compared == len(requests)
    assert result.match("onnxruntime").error > 1e-6
