import json
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest
from manual.pages import follow, page, section

import strop

pytestmark = pytest.mark.system

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "compare.py"


def benchmark(*arguments):
    command = [sys.executable, SCRIPT, "--threads", "1", "--seconds", "0", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_folder_is_tuned_and_compared_past_a_bad_model(tiny, need, tmp_path):
    need("onnxruntime")
    (tmp_path / "broken.onnx").write_text("not a model")
    shutil.copy(tiny.onnx_file, tmp_path)
    done = benchmark(
        tmp_path, "--time", "2", "--vs", "onnxruntime", "--json", tmp_path / "out.json", "--keep", tmp_path / "kept"
    )
    assert done.returncode == 1
    assert "broken, threads=1: FAILED" in done.stdout

    saved = json.loads((tmp_path / "out.json").read_text())
    assert [failure["model"] for failure in saved["failures"]] == ["broken"], done.stdout
    (result,) = saved["results"]
    assert result["tuning"]["wall_s"] >= result["tuning"]["seconds"] > 0
    matches = {(match["name"], match["peer"]): match for match in result["comparison"]["matches"]}
    assert set(matches) == {("untuned", "onnxruntime"), ("tuned", "onnxruntime"), ("tuned", "untuned")}
    assert all(match["within_budget"] for match in matches.values())
    assert f"| {matches['tuned', 'onnxruntime']['speedup']:.2f}x |" in done.stdout

    assert len(list(strop.Database(tmp_path / "kept" / "tiny-1.db").trials())) >= result["tuning"]["trials"]
    again = benchmark(tiny.onnx_file, "--vs", "", "--keep", tmp_path / "kept")
    assert again.returncode == 2
    assert "tiny-1.db exists" in again.stderr


def test_dimensions_the_better_peer_and_the_gain_from_two_threads(need, tmp_path):
    need("onnxruntime", "openvino")
    text = '<ir_version: 8, opset_import: ["" : 17]> g (float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "m.onnx")
    options = ["--time", "0", "--threads", "1,2", "--dim", "n=3", "--dim", "elsewhere=2"]
    done = benchmark(tmp_path, *options, "--json", tmp_path / "out.json")
    assert done.returncode == 0, done.stderr
    one, two = (result["comparison"] for result in json.loads((tmp_path / "out.json").read_text())["results"])
    speedups = [match["speedup"] for match in one["matches"]]
    gains = [a["median_s"] / b["median_s"] for a, b in zip(one["timings"], two["timings"])]
    assert "Untuned over the fastest peer" in done.stdout
    for ratios in ([*speedups, min(speedups)], gains):
        assert " | ".join(f"{ratio:.2f}x" for ratio in ratios) in done.stdout


def test_the_manuals_command_with_no_tuning_and_no_peers(monkeypatch):
    monkeypatch.chdir(SCRIPT.parents[1])
    brief = "zoo:tiny --time 0 --threads 1 --seconds 0 --vs '' --shapes elsewhere:1x2"
    (printed,) = follow(section(page("benchmarks.md"), "Your own models"), 1, {"zoo:resnet18 --time 60": brief})
    assert "| Model | Threads | Untuned ms |\n" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["absent"], "absent: no such file"), (["zoo:tiny", "--only", "huge"], "no model is called huge")],
)
def test_bad_usage(arguments, message):
    done = benchmark("--vs", "", *arguments)
    assert done.returncode == 2
    assert message in done.stderr
