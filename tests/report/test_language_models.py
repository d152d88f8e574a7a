"""The commands on a language model, which tell its prompts from its single steps."""

import json

import decoders
import numpy as np
import pytest
from networks import saved
from typer.testing import CliRunner

import strop
from strop.cli import app

pytestmark = pytest.mark.system

BRIEF = ["--time", "10ms"]


def said(*args):
    result = CliRunner().invoke(app, [*map(str, args), "--threads", "1"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_both_phases(phases):
    prompt, step = phases
    assert (prompt["phase"], prompt["past"], step["phase"], step["tokens"]) == ("prompt", 0, "step", 1)
    assert prompt["tokens"] > 1 and step["past"] > 1
    for speed in phases:
        assert speed["tokens_per_s"] == pytest.approx(speed["tokens"] / speed["seconds"])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return saved(decoders.decoder("grouped", positions=100), tmp_path_factory.mktemp("decoder") / "decoder.onnx")


def test_profile_has_each_phase_and_a_mean_in_which_steps_count_most(model):
    result = json.loads(said("profile", model, *BRIEF, "--json"))
    assert_both_phases(result["phases"])
    prompt, step = result["phases"]
    assert result["total_s"] == pytest.approx((prompt["seconds"] + 32 * step["seconds"]) / 33)
    slowest = result["kernels"][0]
    in_phases = slowest["phase_seconds"]
    assert slowest["seconds"] == pytest.approx((in_phases["prompt"] + 32 * in_phases["step"]) / 33)


def test_bench_compares_each_phase_with_a_peer(need, model):
    need("onnxruntime")
    text = said("bench", model, "--vs", "onnxruntime", *BRIEF)
    assert "Prompts of" in text and "Steps after" in text and "Tokens/s" in text


def test_bench_ignores_the_spare_rows_of_a_window_sized_cache(need):
    need("onnxruntime")
    model = decoders.decoder("grouped", positions=100, local_window_size=80, sliding_window_cache=1)
    result = strop.bench(model, vs="onnxruntime", time=0.01, threads=1)
    assert result.match("onnxruntime").error < 2e-4


def test_a_saved_file_is_timed_on_the_generation_that_was_recorded(model, tmp_path):
    compiled = strop.compile(model, threads=1)
    compiled.save(tmp_path / "decoder.strop")
    requests = []
    for new, past in ((6, 0), (1, 6), (1, 7), (1, 8)):
        cache = np.zeros((1, 2, past, 16), np.float32)
        feeds = {"input_ids": decoders.tokens(1, new), "attention_mask": np.ones((1, past + new), np.int64)}
        requests.append(feeds | {"past_key_values.0.key": cache, "past_key_values.0.value": cache})
    timing = strop.bench(tmp_path / "decoder.strop", inputs=requests, time=10).timing()
    assert [(speed.phase, speed.tokens, speed.past) for speed in timing.phases] == [("prompt", 6, 0), ("step", 1, 7)]
    assert sum(count * speed.seconds for count, speed in zip((1, 3), timing.phases)) == pytest.approx(timing.total_s)


def test_tuning_reports_each_phase_before_and_after(model, tmp_path):
    tuning = ["--trials", "2", "--ops", "attention", "--db", tmp_path / "records.db"]
    (result,) = json.loads(said("tune", model, *tuning, "--json"))["models"]
    assert result["checked"] and result["error"] < 2e-4
    assert_both_phases(result["phases_before"])
    assert_both_phases(result["phases_after"])


def test_the_report_gives_tokens_a_second(model, tmp_path):
    said("report", model, *BRIEF, "-o", tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8").count("</b> tokens a second.") == 2
