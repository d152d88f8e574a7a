"""`make figures`: what it measures, what it saves, and what it writes into the manual."""

import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import decoders
import numpy as np
import pytest
from manual.pages import follow, page, section
from networks import convolutions, saved

import strop

ROOT = Path(__file__).parents[2]
BENCHMARKS = ROOT / "benchmarks"


@pytest.fixture(scope="module")
def scripts():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(BENCHMARKS)
        yield importlib.import_module


def test_the_pages_match_the_saved_figures(scripts):
    texts = scripts("headline_pages").page_texts(scripts("headline_data").read_figures(ROOT), ROOT)
    assert len(texts) == 3
    stale = [path.name for path, text in texts.items() if path.read_text("utf-8") != text]
    assert stale == [], "run python benchmarks/headline.py"


def test_the_scripts_and_options_that_the_pages_name_exist():
    commands = re.findall(r"`(\w+\.py)([^`]*)`", page("benchmarks.md") + page("benchmarks-tuner.md"))
    assert len(commands) > 20
    shared_options = (BENCHMARKS / "arguments.py").read_text("utf-8")
    for script, arguments in commands:
        source = (BENCHMARKS / script).read_text("utf-8") + shared_options
        assert [flag for flag in re.findall(r"--[\w-]+", arguments) if f'"{flag}"' not in source] == [], script


def test_means_say_what_a_peer_did_not_run(scripts, tmp_path):
    data, speeds = scripts("headline_data"), scripts("speeds")

    def result(model, untuned, tuned, notes=()):
        seconds = dict.fromkeys(["untuned", "tuned", *untuned], 1e-3)
        return speeds.Speeds(model, 1, seconds, {"untuned": untuned, "tuned": tuned}, notes=list(notes))

    results = [
        result("a", {"onnxruntime": 1, "openvino": 0.5}, {"onnxruntime": 2, "openvino": 1}),
        result("b<", {"onnxruntime": 4}, {"onnxruntime": 8}, ["no result from openvino"]),
    ]
    setting = data.Setting("compare.py --time 60", "A chip, avx2", "1.0", "3.11")
    part = data.MeasuredPart(setting, "2030-01-01", "", results, [speeds.Failure("c", 1, "it broke")])
    data.write_figures(data.Figures(data.FORMAT, {"float32": part}), tmp_path)
    sections = (f"<!-- figures: {name} -->\nold\n<!-- end -->\n" for name in ("headline", "float32", "int8"))
    (tmp_path / "README.md").write_text(f"Before\n{''.join(sections)}After\n")
    scripts("headline_pages").write_pages(data.read_figures(tmp_path), tmp_path)

    text = (tmp_path / "README.md").read_text()
    assert text.startswith("Before\n") and text.endswith("Not measured yet.\n<!-- end -->\nAfter\n")
    assert "| 2 models in float32, untuned | 2.00x | 0.50x (1 of 2) |" in text
    assert "| The same, tuned for 60 s | 4.00x | 1.00x (1 of 2) |" in text
    assert "| b< | 1 | 1.00 | 1.00 | 1.00 | not run | 8.00x |  | 4.00x | 8.00x |" in text
    assert "no result from openvino" in text and "c, threads=1: FAILED: it broke" in text and "old" not in text
    picture = ElementTree.parse(tmp_path / "docs/pictures/speed.svg").getroot()
    words = [word for word in picture.itertext() if word.strip()]
    assert words[-10:] == ["2.0", "1.0", "2.0", "a", "4.0", "8.0", "b<", "2.0", "4.0", "Geometric mean"]


@pytest.mark.parametrize(("text", "message"), [("{", "is damaged"), ('{"format": 99, "parts": 1}', "has format 99")])
def test_figures_that_cannot_be_read_are_not_overwritten(scripts, tmp_path, text, message):
    data = scripts("headline_data")
    (tmp_path / data.DATA).parent.mkdir(parents=True)
    (tmp_path / data.DATA).write_text(text)
    with pytest.raises(strop.InputError, match=message):
        data.read_figures(tmp_path)


def test_a_section_that_does_not_end_costs_no_text(scripts, tmp_path):
    (tmp_path / "README.md").write_text("<!-- figures: int8 -->\nProse\n<!-- figures: state -->\n<!-- end -->\n")
    with pytest.raises(strop.InputError, match="does not end"):
        scripts("headline_pages").write_pages(scripts("headline_data").read_figures(tmp_path), tmp_path)


def tiny_models(folder):
    saved(convolutions((8, 3)), folder / "float32/net.onnx")
    random = np.random.default_rng(0)
    for purpose in ("tune", "unseen"):
        (folder / "float32/net" / purpose).mkdir(parents=True)
        for number in range(3):
            np.savez(folder / f"float32/net/{purpose}/{number}.npz", x=random.standard_normal((1, 8, 12, 12), "f"))
    saved(convolutions((8, 3), batch="n"), folder / "streams/open.onnx")
    saved(decoders.decoder("grouped"), folder / "language/talker/model.onnx")
    (folder / "language/talker/genai_config.json").touch()
    (folder / "int8").mkdir()
    (folder / "int8/absent.onnx").symlink_to(folder / "nowhere")


@pytest.mark.system
def test_the_manuals_command_measures_what_is_there_and_resumes(need, tmp_path):
    need("onnxruntime")
    tiny_models(tmp_path / "models")
    (tmp_path / "docs").mkdir()
    for name in ("README.md", "docs/benchmarks.md"):
        shutil.copy(ROOT / name, tmp_path / name)
    runs = []

    def make(target, models, *options):
        assert f"\n{target}: has-models" in (ROOT / "Makefile").read_text()
        command = [sys.executable, BENCHMARKS / "headline.py", models.removeprefix("MODELS="), *options]
        brief = ["--brief", "--threads", "1", "--output", "."]
        runs.append(subprocess.run([*command, *brief], cwd=tmp_path, capture_output=True, text=True))
        return json.loads((tmp_path / "benchmarks/data/headline.json").read_text())["parts"]

    def all_but_one_part(*arguments):  # the two parts for tolerances differ only in their options
        make(*arguments, "--parts", "float32,int8,streams,language,state,branches,loose-tolerance")

    follow(section(page("benchmarks.md"), "Every headline figure"), 1, programs={"make": all_but_one_part})
    assert runs[0].returncode == 1 and "The part branches is left as it was" in runs[0].stderr
    text = (tmp_path / "docs/benchmarks.md").read_text("utf-8")
    assert text.count("FAILED") == 1 and "- absent, threads=1: FAILED" in text, runs[0].stderr
    assert "llama.cpp did not run" in text and "its requests are noise" in text
    assert text.count("| talker |") == 4 and text.count("| open |") == 1 and text.count("| net |") == 3
    assert "The language model talker, writing, untuned" in (tmp_path / "README.md").read_text("utf-8")

    before = json.loads((tmp_path / "benchmarks/data/headline.json").read_text())["parts"]
    (narrow,) = before["loose-tolerance"]["results"]
    assert narrow["errors"]["tuned"]["within_tolerance"] == 3 and narrow["errors"]["onnxruntime-int8"]["median"] > 1e-3
    assert make("figures", "models", "--resume", "--parts", "float32,int8") == before
    assert re.findall(r"min: (\w+)", runs[1].stderr) == ["int8"]
