"""The commands of the README, of getting started and of every how-to, taken from the pages."""

import fnmatch
import shlex
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from decoders import PlainLoop, decoder, write_model_folder
from manual.pages import ROOT, command, follow, page
from networks import cli, convolutions

import strop
from strop.frontends.onnx import zoo

pytestmark = [pytest.mark.system, pytest.mark.usefixtures("reader")]

# A model of a few small layers stands in for ResNet.
NODES = {"conv1": "conv", "layer4.1.relu": "pointwise.relu", "layer1.*": "depth*"}
TINY = {"zoo:resnet18": "zoo:tiny", "224, 224": "32, 32", "(1, 1000)": "(1, 10)"} | NODES


def test_every_how_to_is_followed_here():
    here = Path(__file__).read_text("utf-8")
    assert [path.name for path in (ROOT / "docs/how-to").iterdir() if f'"how-to/{path.name}"' not in here] == []


def test_the_nodes_that_the_pages_name_are_resnets():
    uses = [use for task in strop.tasks("zoo:resnet18") for variant in task.variants for use in variant.kernels]
    assert [name for name in NODES if not fnmatch.filter([node for use in uses for node in use.nodes], name)] == []


@pytest.mark.wine
def test_the_readme_among_spaces_and_accents(tmp_path, monkeypatch):
    folder = tmp_path / "José's modèles #1 層"
    folder.mkdir()
    monkeypatch.chdir(folder)
    for variable in ("STROP_DB", "STROP_CACHE", "STROP_LOCK"):
        monkeypatch.setenv(variable, str(folder / variable))
    monkeypatch.setenv("TMPDIR", str(folder))
    model = folder / "réseau 層.onnx"
    onnx.save(zoo.build("tiny"), model)
    follow(page("../README.md"), 2, TINY | {"zoo:resnet18": shlex.quote(str(model))})
    assert "réseau 層" in Path("report.html").read_text("utf-8")
    assert len(list(strop.Database().trials())) == 2 and any((folder / "STROP_CACHE").iterdir())
    assert "Wrote" in cli("compile", model, "-o", folder / "modèle 層.strop").stdout  # through a pipe, in any encoding
    assert [x.name for x in strop.load("modèle 層.strop").get_inputs()] == ["x"]
    model.unlink()  # which Windows refuses while it is still mapped


def test_from_the_readme_to_a_tuned_layer():
    """One reader goes through these pages, with one database."""
    follow(page("../README.md"), 6, TINY)
    assert Path("report.html").exists()
    assert "Tuned: 6 of 6" in follow(page("tutorial.md"), 1, TINY)[1]

    tuned, forecast = follow(page("how-to/choose-a-budget.md"), 1, TINY)
    assert "Time went to" in tuned and "80% interval" in forecast and "Trials" in forecast and "floor" in forecast

    profile, tuned, explained = follow(page("how-to/one-layer.md"), 2, TINY)
    assert "Of limit" in profile and "+ pointwise.relu" in profile
    assert "for 2 tasks" in tuned and explained.startswith("pointwise\n")

    assert "for 3 tasks" in follow(page("how-to/widen-the-search.md"), 2, TINY)[0]
    model, kernel, assembly, _, task, _ = follow(page("how-to/explain.md"), 0, TINY)
    assert "It did not change" in model and "Loops" in kernel and "ret" in assembly
    assert "in registers" in task


def test_many_models():
    Path("models/more").mkdir(parents=True)
    model = zoo.build("tiny")
    for path in ("models/a.onnx", "models/more/b.onnx"):
        onnx.save(model, path)
    for tensor in (model.graph.input[0], model.graph.output[0]):
        tensor.type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, "new.onnx")
    stand_ins = {
        "zoo:resnet18 zoo:resnet50": "models/",
        "zoo:resnet18": "models/a.onnx",
        "zoo:mobilenet_v2": "new.onnx",
    }
    assert "2 models" in follow(page("how-to/many-models.md"), 6, stand_ins)[0]
    assert [task.uses for task in strop.tasks("tasks.json")] == [2 * task.uses for task in strop.tasks("zoo:tiny")]


def test_changing_sizes():
    onnx.save(convolutions((8, 1), batch="batch"), "encoder.onnx")
    Path("requests").mkdir()
    for batch in (2, 5):
        np.savez(f"requests/{batch}.npz", x=np.ones((batch, 8, 12, 12), np.float32))
    picked, _, given, sampled, timed, _ = follow(page("how-to/changing-sizes.md"), 1)
    assert "picked by Strop" in picked and "batch 1 to 4" in given and "batch 2 to 5" in sampled and "Total ms" in timed


@pytest.mark.filterwarnings("error:Strop")
def test_torch_compile():
    pytest.importorskip("torch")
    follow(page("how-to/torch-compile.md"), 1, {'"time": 60': '"trials": 1'})
    assert list(strop.Database().trials())


def test_trading_error_for_speed(capsys):
    Path("samples").mkdir()
    for seed in range(6):
        np.savez(f"samples/{seed}.npz", x=np.random.default_rng(seed).standard_normal((1, 3, 32, 32), np.float32))
    untuned, forecast, _, tuned, explained, timed, _ = follow(page("how-to/trade-error-for-speed.md"), 2, TINY)
    assert "by a cautious default" in untuned and "on noise" in untuned and "looser tolerance" in forecast
    assert "Tuned within a tolerance of 2e-2" in tuned and "Precisions" in explained and "budget 2e-02" in timed
    assert capsys.readouterr().out.startswith("Accuracy(tolerance='top_class=1e-2', basis='tuned'")


def test_generating_text(capfd):
    pytest.importorskip("tokenizers")
    shutil.copytree(ROOT / "examples", "examples")
    model = decoder("grouped")
    write_model_folder(Path("smollm2"), model)
    questions = {"What is the capital of France?": "w7 w8", "And of Italy?": "w9"}
    chat, _, again = follow(page("how-to/generate-text.md"), 0, questions | {"[1, 4093, 198]": "[1, 7]"})

    def continued(prompt, count):
        loop, tokens = PlainLoop(onnxruntime.InferenceSession(model.SerializeToString())), [prompt]
        for _ in range(count):
            tokens.append([loop.step(np.array(tokens[-1:]))[0, -1].argmax().item()])
        return [token for (token,) in tokens[1:]]

    first = continued([1, 7, 8, 2], 40)
    second = continued([1, 7, 8, 2, *first, 1, 9, 2], 40)
    printed = capfd.readouterr()
    *answers, from_python = (chat + again + printed.out).splitlines()
    assert answers == [" ".join(f"w{token}" for token in own) for own in (first, second, first)]
    assert "[read 4 tokens" in printed.err.splitlines()[1]  # the last of the first answer, and the second question
    assert from_python == str(continued([1, 7], 20))


def test_swapping_into_a_package(monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", onnxruntime.InferenceSession)  # to undo the page's swap
    onnx.save(convolutions((8, 1), batch="batch"), "model.onnx")
    Path("my_program.py").write_text(
        "import os, numpy, strop\n"
        "os.environ['STROP_RECORD'] = 'recorded'\n"
        "strop.InferenceSession('model.onnx').run(None, {'x': numpy.ones((3, 8, 12, 12), 'float32')})\n"
    )
    stand_ins = {
        "from rapidocr_onnxruntime import RapidOCR": "from onnxruntime import InferenceSession",
        'RapidOCR()("page.png")': 'InferenceSession("model.onnx")',
        "STROP_RECORD=recorded python": "python",
    }
    _, tuned, _ = follow(page("how-to/swap-into-a-package.md"), 1, stand_ins)
    assert "batch 3 (as in the sample requests)" in tuned and Path("report.html").exists()


def test_carrying_on():
    interrupted, *_, listed = follow(page("how-to/carry-on.md"), 2, TINY)
    assert "carries on" in interrupted and "copy.db" in listed
    trials = [(trial.variant, str(trial.schedule)) for trial in strop.Database("copy.db").trials()]
    assert len(set(trials)) == len(trials) > 2


def test_own_passes_and_operators():
    shutil.copytree(ROOT / "examples", "examples")
    assert "similarity" in follow(page("how-to/own-passes.md"), 2)[-1]
    assert list(Path("graphs").glob("*fold_output_scale*"))


def test_an_arm_board():
    pytest.importorskip("ziglang")
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-aarch64")
    board, _ = page("how-to/another-machine.md").split("## A Mac's GPU")
    assert "neon" in follow(board, 6, {"ssh://pi@board": "exec:qemu-aarch64"})[1]
    command("compile", "zoo:tiny", "--records-of", "qemu", "--strict", "-o", "tiny.o")
    assert Path("libtiny.a").exists() and Path("tiny.h").exists()


def test_a_gpu_in_a_cluster():
    pytest.importorskip("distributed")
    try:
        strop.explain("zoo:tiny", target="vulkan")
    except strop.InputError as error:
        pytest.skip(str(error))
    _, mac = page("how-to/another-machine.md").split("## A Mac's GPU")
    assert "vulkan" in follow(mac, 2, {"tls://HOST:8786": "local:1", "metal": "vulkan"})[-1]
