"""The blocks of the README, the tutorial, the how-tos and the pages on extending, taken from the pages."""

import fnmatch
import platform
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from c_programs import STRICT
from decoders import PlainLoop, decoder, write_model_folder
from manual import hub
from manual.pages import ROOT, blocks, command, follow, page, section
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
    in_python = {'"zoo:resnet18"': repr(str(model))}
    follow(page("../README.md"), 2, in_python | TINY | {"zoo:resnet18": shlex.quote(str(model))})
    assert "réseau 層" in Path("report.html").read_text("utf-8")
    assert len(list(strop.Database().trials())) == 2 and any((folder / "STROP_CACHE").iterdir())
    assert "Wrote" in cli("compile", model, "-o", folder / "modèle 層.strop").stdout  # through a pipe, in any encoding
    assert [x.name for x in strop.load("modèle 層.strop").get_inputs()] == ["x"]
    model.unlink()  # which Windows refuses while it is still mapped


def test_from_the_readme_to_a_tuned_layer():
    """One reader goes through these pages, with one database."""
    follow(page("../README.md"), 6, TINY)
    assert Path("report.html").exists()
    assert "Tuned: 6 of 6" in follow(page("tutorial.md"), 1, TINY).by("strop compile")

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
    onnx.save(convolutions((8, 1), batch="batch_size"), "encoder.onnx")
    Path("requests").mkdir()
    for batch in (2, 5):
        np.savez(f"requests/{batch}.npz", x=np.ones((batch, 8, 12, 12), np.float32))
    printed = follow(page("how-to/changing-sizes.md"), 1)
    assert "picked by Strop" in printed.by("strop tune") and "picked by Strop" in printed.by("strop compile")
    assert "batch_size 1 to 4" in printed.by("--dim") and "batch_size 2 to 5" in printed.by("--inputs")
    assert "Total ms" in printed.by("strop bench")


def test_serving_embeddings():
    pytest.importorskip("tokenizers", "1")
    printed = follow(page("how-to/serve-embeddings.md"), 1, programs={"hf": hub.hf})
    assert "Open sizes of minilm: batch_size 4, " in printed.by("strop tune")
    embed, texts = printed.names["embed"], printed.names["texts"]
    peer = onnxruntime.InferenceSession("minilm/onnx/model.onnx")
    one_by_one = np.concatenate([embed(peer, [text]) for text in texts])
    assert one_by_one.shape == (128, hub.WIDTH)
    np.testing.assert_allclose(np.concatenate(printed.names["answers"]), one_by_one, atol=1e-5)


def test_running_a_quantised_model():
    old = convolutions((8, 1))
    old.opset_import[0].version = 11  # which has no scale for each channel
    onnx.save(old, "cnn.onnx")
    Path("samples").mkdir()
    np.savez("samples/0.npz", x=np.random.default_rng(0).standard_normal((1, 8, 12, 12), np.float32))
    printed = follow(page("how-to/run-a-quantised-model.md"), 1, {"101, 7592, 2088, 102": "2, 9, 5"}, {"hf": hub.hf})
    assert 0.99 < printed.names["similarity"] < 1
    assert "integer_matmul" in printed.by("strop tasks") and "integer_matmul" in command("tasks", "dynamic.onnx")
    assert "integer_conv" in command("tasks", "static.onnx")
    assert [x.name for x in onnxruntime.InferenceSession("static.onnx").get_inputs()] == ["x"]


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="the page is for x86-64 Linux")
def test_shipping_a_c_library(capsys):
    text = page("how-to/ship-a-c-library.md")
    onnx.save(convolutions((8, 1)), "model.onnx")
    strict = {"cc main.c": f"cc {' '.join(STRICT)} main.c"}
    printed = follow(text, 1, {"zoo:resnet18": "model.onnx", "3, 224, 224": "8, 12, 12"} | strict)
    from_python = capsys.readouterr().out
    assert from_python.startswith("class ") and printed.count(from_python) == 2  # the shared and the static library
    for flags in re.findall(r"\| `(--target .*?)` \|", text):
        assert "Wrote" in command("compile", "model.onnx", *flags.split())


@pytest.mark.filterwarnings("error:Strop")
def test_torch_compile():
    pytest.importorskip("torch")
    follow(page("how-to/torch-compile.md"), 1, {'"time": 60': '"trials": 1'})
    assert list(strop.Database().trials())


def test_trading_error_for_speed():
    pytest.importorskip("tokenizers", "1")
    fewer = {"texts[:64]": "texts[:8]", "texts[64:96]": "texts[8:12]"}
    printed = follow(page("how-to/trade-error-for-speed.md"), 2, fewer, {"hf": hub.hf})
    assert "by a cautious default" in printed.by("strop compile") and "on noise" in printed.by("strop compile")
    assert "looser tolerance" in printed.by("strop forecast")
    assert "Tuned within a tolerance of 2e-2" in printed.by("2e-2 --inputs samples -o model.strop")
    assert "Precisions" in printed.by("strop explain") and "budget 2e-02" in printed.by("--inputs unseen")
    assert "on 4 requests" in " ".join(printed.by("--inputs unseen").split())
    accuracy = printed.names["model"].accuracy
    assert (accuracy.tolerance, accuracy.basis) == ("cosine=1e-4", "tuned") and accuracy.error <= 1e-4


def test_generating_text(capfd):
    pytest.importorskip("tokenizers", "1")
    shutil.copytree(ROOT / "examples", "examples")
    model = decoder("grouped")

    def export(*arguments):
        write_model_folder(Path(arguments[arguments.index("-o") + 1]), model)

    stand_ins = {
        "python -m venv exporter": "",
        "exporter/bin/pip": "pip",
        "python -m venv optimum": "",
        "optimum/bin/pip": "pip",
        r"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n": "w1 {question} w2",
        r"<|im_start|>system\nAnswer in one sentence.<|im_end|>\n": "w3 w4",
        "What is the capital of France?": "w7 w8",
        "What is the capital of Italy?": "w5",
        "What is the capital of Japan?": "w6",
        "And of Italy?": "w9",
    }
    exporters = {"exporter/bin/python": export, "optimum/bin/optimum-cli": lambda *arguments: None}
    chat = follow(page("how-to/generate-text.md"), 0, stand_ins, exporters).by("generate.py")
    peer = onnxruntime.InferenceSession(model.SerializeToString())

    def continued(prompt):
        loop, tokens = PlainLoop(peer), [prompt]
        for _ in range(40):
            tokens.append([loop.step(np.array(tokens[-1:]))[0, -1].argmax().item()])
        return [token for (token,) in tokens[1:]]

    def written(*answers):
        return [" ".join(f"w{token}" for token in answer) for answer in answers]

    first = continued([1, 7, 8, 2])
    printed = capfd.readouterr()
    assert printed.out.splitlines() == written(first, continued([3, 4, 1, 5, 2]), continued([3, 4, 1, 6, 2]))
    assert chat.splitlines() == written(first, continued([1, 7, 8, 2, *first, 1, 9, 2]))
    assert "[read 4 tokens" in printed.err.splitlines()[1]  # the last of the first answer, and the second question


def test_swapping_into_a_package():
    pytest.importorskip("magika")
    onnx.save(convolutions((8, 1)), "model.onnx")
    text = page("how-to/swap-into-a-package.md")
    printed = follow(text, 1)
    assert isinstance(printed.names["session"], strop.InferenceSession)
    assert printed.count(blocks(text, "text")[0]) == 3  # untuned, while recording, and tuned
    assert "as in the sample requests" in printed.by("strop tune") and Path("report.html").exists()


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
    board = section(page("how-to/another-machine.md"), "An Arm board")
    assert "neon" in follow(board, 6, {"ssh://pi@board": "exec:qemu-aarch64"}).by("strop compile")
    command("compile", "zoo:tiny", "--records-of", "qemu", "--strict", "-o", "tiny.o")
    assert Path("libtiny.a").exists() and Path("tiny.h").exists()


def test_a_gpu_in_a_cluster():
    pytest.importorskip("distributed")
    try:
        strop.explain("zoo:tiny", target="vulkan")
    except strop.InputError as error:
        pytest.skip(str(error))
    mac = section(page("how-to/another-machine.md"), "A Mac's GPU")
    assert "vulkan" in follow(mac, 2, {"tls://HOST:8786": "local:1", "metal": "vulkan"})[-1]


def test_extending_with_operators():
    follow(page("extending/operators.md"), 0)  # its blocks assert their own results


def test_extending_with_a_pass():
    follow(page("extending/passes.md"), 0)
    (after,) = Path("shortened").glob("*shorten_roots*")
    assert "abs" in after.read_text("utf-8") and "sqrt" not in after.read_text("utf-8")


@pytest.mark.filterwarnings("ignore:.*the budget ended first")
def test_extending_the_search(capsys):
    follow(page("extending/templates.md"), 3)
    assert re.search(r"(?m)^ok .*row_by_row", capsys.readouterr().out)
    assert follow(page("extending/strategies.md"), 2).names["result"].trials == 2
    follow(page("extending/knobs.md"), 1)
