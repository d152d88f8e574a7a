"""The examples of the reference pages that are written by hand."""

import json
import os
import platform
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest
from c_programs import build, execute
from decoders import decoder
from devices.on_agent import require_qemu
from devices.sshd import Server
from flow_models import parsed
from manual.pages import ROOT, blocks, follow, page, section
from networks import convolutions

import strop
from strop.frontends.onnx import zoo
from strop.runtime import read_programs
from strop.targets import can_run, resolve_target

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("reader")]
on_x86_linux = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not can_run(resolve_target("avx2")),
    reason="the page's reader has Linux and AVX2",
)

RELEASED_DATABASE = ROOT / "tests/data/releases/0.1.0/tuning.db"
ONE_LAYER = convolutions((8, 1))
EMBEDDING = parsed("""(int64[N, L] ids) => (float[N, L] y) <float[8] table = {0, 1, 2, 3, 4, 5, 6, 7}> {
    y = Gather(table, ids)
}""")
# It finds every pixel that is 0.
DETECTOR = parsed("""(float[1, 3, 32, 32] x) => (int64[N, 4] boxes) <float zero = {0}> {
    is_dark = Equal(x, zero)
    places = NonZero(is_dark)
    boxes = Transpose(places)
}""")


@pytest.fixture(autouse=True)
def _the_readers_model(reader):
    onnx.save(ONE_LAYER, "model.onnx")


def trials(db=None):
    return list(strop.Database(db).trials())


def targets(path):
    return {(program.manifest.target, program.manifest.system) for program in read_programs(path)}


def test_onnxruntime(monkeypatch):
    onnx.save(zoo.build("tiny"), "model.onnx")
    monkeypatch.setenv("STROP_RECORD", "recorded")
    printed = follow(page("reference/onnxruntime.md"), 1)
    assert printed.names["scores"].shape == (1, 10)
    assert [trial.device.threads for trial in trials()] == [2]


@pytest.mark.filterwarnings("error:Strop")
def test_pytorch():
    torch = pytest.importorskip("torch")
    names = follow(page("reference/pytorch.md"), 1).names
    module, x = names["module"], names["x"]
    for scores in (names["y"], *strop.load("classifier.strop").run(None, {"input": x})):
        np.testing.assert_allclose(scores, module(x).detach(), atol=1e-5)
    assert names["any_image"].run(None, {"input": torch.zeros(2, 3, 9, 7)})[0].shape == (2, 10)
    assert names["any_batch"].run(None, {"input": torch.zeros(20, 3, 32, 32)})[0].shape == (20, 10)
    assert names["scores"].shape == (40, 10) and len(trials()) == 2


def test_formats():
    text = page("reference/formats.md")
    shutil.copy(RELEASED_DATABASE, "tuning.db")
    follow(text, 0)
    ids = {name: {task.id for task in strop.tasks(f"{name}.json")} for name in ("a", "b", "both")}
    assert ids["both"] == ids["a"] | ids["b"]
    assert len(trials("copy.db")) == len(trials("records.jsonl")) == len(trials())

    keys = {key for line in Path("records.jsonl").read_text().splitlines() for key in json.loads(line)}
    assert [key for key in keys if f"`{key}`" not in section(text, "A trial")] == []

    for example in blocks(text, "json"):
        Path("tasks.json").write_text(example)
        assert [task.tunable for task in strop.tasks("tasks.json")] == [True] * len(json.loads(example)["tasks"])


def test_models():
    onnx.save(parsed("(float[4] x) => (float[4] y) { features = Relu(x) y = Neg(features) }"), "model.onnx")
    follow(page("reference/models.md"), 0)
    assert [x.name for x in strop.load("model.strop").get_outputs()] == ["y"]
    assert [x.name for x in strop.load("backbone.strop").get_outputs()] == ["features"]


@on_x86_linux
def test_c_library(tmp_path):
    pytest.importorskip("ziglang")
    follow(page("reference/c-library.md"), 0)
    assert [name for name in ("libnet.so", "libnet.dylib", "net.dll", "net.lib") if not Path(name).exists()] == []

    def printed_by(program, model):
        strop.save_library(model, "libnet.a")
        build(tmp_path, Path(program), "libnet.a")
        return execute(tmp_path, "./program").stdout.decode()

    assert printed_by("encode.c", strop.compile(EMBEDDING)) == "The first output has 24 bytes\n"
    assert printed_by("detect.c", strop.compile(DETECTOR)) == f"Found {3 * 32 * 32} boxes\n"

    model = strop.compile(decoder("grouped"))
    logit = model.new_state().run(None, {"input_ids": np.array([[1, 5, 2]])})[0][0, -1, 0]
    assert printed_by("prompt.c", model) == f"After 3 tokens, token 0 has the logit {logit:.3f}\n"


@on_x86_linux
def test_targets(capsys):
    text = page("reference/targets.md")
    fleet = section(text, "Tuning for a fleet")
    follow(text.replace(fleet, ""), 0)
    assert targets("model-arm.strop") == {("neon", "linux")}
    best = "avx512" if can_run(resolve_target("avx512")) else "avx2"
    assert capsys.readouterr().out.split() == [best, "avx2"]

    # This machine, with two of its targets, stands in for the older and the newer one.
    machines = {
        "--db old.db": "--db old.db --target sse4",
        "--db new.db": "--db new.db --target avx2",
        "avx2,avx512 --records-of znver3 --records-of znver4": "sse4,avx2 --records-of sse4 --records-of avx2",
    }
    follow(fleet, 1, machines)
    assert targets("model.strop") == {("sse4", "linux"), ("avx2", "linux")}


@on_x86_linux
def test_devices(tmp_path_factory, monkeypatch):
    require_qemu()
    with Server(tmp_path_factory.mktemp("sshd")) as sshd:
        monkeypatch.setenv("STROP_SSH", sshd.client)
        stand_ins = {"ssh://pi@board": sshd.address(), "4-7": str(min(os.sched_getaffinity(0)))}
        printed = follow(page("reference/devices.md"), 1, stand_ins)
    assert [trial.status for trial in trials()] == ["ok"] and sshd.logins >= 2
    assert Path("out.npz").exists() and "taskset" in printed.by("strop bench")


@pytest.fixture
def dask():
    """Start Dask's programs in the background, as a reader would on other machines."""
    pytest.importorskip("distributed")
    started = []

    def start(*arguments):
        started.append(psutil.Popen([sys.executable, "-m", "dask", *arguments], stderr=subprocess.DEVNULL))

    yield start
    processes = [process for parent in started for process in (parent, *parent.children(recursive=True))]
    for process in processes:
        process.kill()
    psutil.wait_procs(started)


def test_cluster(dask):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    follow(page("reference/cluster.md"), 1, {"HOST:8786": f"127.0.0.1:{port}", ":8787": ":0"}, {"dask": dask})
    assert [trial.status for trial in trials()] == ["ok", "ok"]


def test_gpus():
    try:
        strop.explain("model.onnx", target="opencl")
    except strop.InputError as error:
        pytest.skip(str(error))
    follow(page("reference/gpus.md"), 1)
    assert [(trial.device.target, trial.status) for trial in trials()] == [("opencl", "ok")]
    assert Path("out.npz").exists()


def test_windows():
    follow(page("reference/windows.md"), 1, {"zoo:resnet18": "model.onnx"})
    assert targets("both.strop") == {("avx2", "linux"), ("avx2", "windows")}


def test_report():
    onnx.save(convolutions((4, 1)), "other.onnx")
    follow(page("reference/report.md"), 1, {"zoo:resnet18 zoo:mobilenet_v2": "model.onnx other.onnx"})
    assert trials()[0].task in Path("report.html").read_text("utf-8")


def test_tvm():
    operands = [["TENSOR", [2, 32], "float32"], ["TENSOR", [10, 32], "float32"], None, "float32"]
    Path("old.log").write_text(json.dumps({"input": ["llvm", "dense_pack.x86", operands, {}], "version": 0.2}) + "\n")
    assert "matmul" in follow(page("reference/tvm.md"), 1).by("strop tasks")
    assert [trial.status for trial in trials()] == ["ok"]


def test_upgrading():
    shutil.copy(RELEASED_DATABASE, "tuning.db")
    released = len(trials())
    follow(page("reference/upgrading.md"), 1)
    assert (len(trials()), len(trials("new.db"))) == (released + 1, released + 2)
