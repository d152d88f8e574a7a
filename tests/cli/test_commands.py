"""Each command, as a user runs it."""

import json
import os
import subprocess
from contextlib import suppress

import numpy as np
import onnxruntime
import pytest
from frontends.support import floats, one_node
from networks import cli, cli_json, command, convolutions, saved
from portable import WINDOWS, posix_only, windows_only

from strop.cli.options import parse_duration, parse_shapes, parse_share
from strop.errors import InputError

pytestmark = pytest.mark.system

ODD = "[bold]'a\x1b[31m\"; DROP TABLE trials; 層"


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    model = saved(convolutions((16, 3), (8, 1), prefix=ODD), folder / "net.onnx")
    flags = ["--number", 1, "--repeat", 2, "--min-repeat-ms", 0, "--timeout", 20, "--early-stopping", 50]
    result = cli("tune", model, "--trials", 16, "--tuner", "xgb", "--tuning-records", folder / "t.db", *flags)
    return model, folder / "t.db", result


def test_tune_ends_with_before_after_and_where_the_time_went(tuned):
    said = tuned[2].stdout
    assert "Before ms" in said and "16 trials for 3 tasks" in said
    assert all(f"{activity} " in said for activity in ("search", "build", "verify", "measure"))
    assert "[bold]'a\\x1b[31m" in said and "\x1b" not in said
    assert "left" in tuned[2].stderr


def test_a_run_without_a_trial_asks_for_more_time_and_owns_up_to_estimates(tuned, db):
    said = " ".join(cli("tune", tuned[0], "--time", 0.001, "--db", db).stdout.split())
    assert "0 trials" in said and "Give a longer --time" in said and "the same command" not in said
    assert "not run whole" in said and "Untried kernels are estimated" in said
    assert "estimated" not in tuned[2].stdout


@posix_only("pseudo-terminals")
def test_a_terminal_gets_a_live_display(db):
    ours, theirs = os.openpty()
    shown, environment = b"", os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command("tune", "zoo:tiny", "--trials", 12, "--db", db, "--json"),
        stdout=subprocess.PIPE,
        stderr=theirs,
        env=environment,
    ) as tuner:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with an error
            while chunk := terminal.read(4096):
                shown += chunk
        result = json.loads(tuner.stdout.read())
    assert b"12 trials" in shown and b"searching" in shown and b"\x1b[2K" in shown
    assert result["trials"] == 12 and result["seconds"] > 0
    assert 0 < result["models"][0]["after_s"] <= result["models"][0]["before_s"]


def test_compile_then_run(tuned, tmp_path):
    model, db, _ = tuned
    assert "Tuned: 3 of 3" in cli("compile", model, "-o", tmp_path / "m.strop", "--db", db, "--strict").stdout
    feeds = {"x": np.random.default_rng(0).standard_normal((1, 8, 12, 12)).astype(np.float32)}
    np.savez(tmp_path / "in.npz", **feeds)
    (want,) = onnxruntime.InferenceSession(model).run(None, feeds)
    for source in (tmp_path / "m.strop", model):
        cli("run", source, "--inputs", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")["a1"], want, atol=1e-4)


def test_compile_says_why_kernels_missed(tuned, tmp_path):
    model, db, _ = tuned
    said = cli("compile", model, "-o", tmp_path / "m.strop", "--db", db, "--threads", 7).stdout
    assert "Tuned: 0 of 3" in said and "3 not tuned, because the trials are from another thread count" in said
    assert "not tuned" in cli("compile", model, "-o", tmp_path / "s.strop", "--strict", status=1).stderr
    assert not (tmp_path / "s.strop").exists()


def test_inputs_bind_open_dimensions(tmp_path):
    model = saved(convolutions((4, 1), batch="n"), tmp_path / "open.onnx")
    np.savez(tmp_path / "in.npz", x=np.ones((3, 8, 12, 12), np.float32))
    assert cli_json("run", model, "--inputs", tmp_path / "in.npz")["outputs"][0]["shape"] == [3, 4, 12, 12]


def test_bench():
    result = cli_json("bench", "zoo:tiny", "--vs", "onnxruntime", "--time", "0.2")
    assert [timing["name"] for timing in result["timings"]] == ["strop", "onnxruntime"]
    assert result["matches"][0]["within_budget"]


def test_profile(tuned):
    model, db, _ = tuned
    result = cli_json("profile", model, "--db", db, "--time", "0.1")
    kernels = {kernel["name"]: kernel for kernel in result["kernels"]}
    assert kernels[f"{ODD}0"]["nodes"] == [f"{ODD}0", "activation0"] and kernels[f"{ODD}0"]["tuned"]
    assert {k["task"] for k in kernels.values()} == {task["id"] for task in cli_json("tasks", model)["tasks"]}
    assert sum(k["seconds"] for k in kernels.values()) == pytest.approx(result["sum_s"])
    assert sum(k["share"] for k in kernels.values()) == pytest.approx(1)
    assert result["total_s"] > 0 and all(k["limit_s"] > 0 and k["gflops"] > 0 for k in kernels.values())
    assert "+ activation1" in cli("profile", model, "--db", db, "--time", "0.1").stdout


def test_explain(tuned):
    model, db, _ = tuned
    said = cli("explain", model, "activation0", "--db", db).stdout
    for part in ("held in registers", "From the default", "Runners-up", "parallel for item in range(", "+= "):
        assert part in said
    whole = cli("explain", model, "--db", db).stdout
    assert "Tuning changed the schedules of" in whole and "Weights are packed" in whole and "layouts" in whole
    assert "fmuladd.v16f32" in cli("explain", model, "activation0", "--llvm", "--target", "avx512").stdout
    assert "Name one of them" in cli("explain", model, "activation*", status=2).stderr


def test_forecast(tuned):
    model, db, _ = tuned
    result = cli_json("forecast", model, "--db", db, "--time", "1s", "--time", "5m")
    short, long = result["budgets"]
    assert (short["budget_s"], long["budget_s"], result["trials"]) == (1, 300, 16)
    assert 0 < result["floor_s"] <= long["low_s"] <= long["expected_s"] <= short["expected_s"] <= result["current_s"]
    # The floor, and whether more trials would pay, rest on what this machine measures just now.
    assert long["expected_s"] < short["expected_s"] < result["current_s"] or long["expected_s"] == result["floor_s"]
    assert long["expected_s"] <= long["high_s"] <= result["current_s"]
    assert result["advice"].startswith("Tune for about") == (result["recommended_s"] > 0)
    said = cli("forecast", model, "--db", db).stdout
    assert any(advice in said for advice in ("Tune for about", "Progress has stalled", "would not pay"))


def test_a_stalled_forecast_names_the_kernels(tmp_path):
    model, _ = one_node("TopK", floats(4, 5000), [2000], outputs=("y", "where"))
    del model.graph.output[0]  # fetching the values can be tuned, and might be worth it
    result = cli_json("forecast", saved(model, tmp_path / "m.onnx"))
    assert result["recommended_s"] == 0 and "stalled" in result["advice"]
    assert result["stalled"][0]["name"] == "n" and "only one schedule" in result["stalled"][0]["suggestion"]


def test_tasks_reports_a_bad_source_and_goes_on(tuned, tmp_path):
    result = cli("tasks", tmp_path / "gone.onnx", tuned[0], "-o", tmp_path / "tasks.json", "-v", status=2)
    assert "gone.onnx does not exist" in result.stderr
    assert "4 nodes: 4 are part of kernels" in result.stdout and "3 kernels in 3 variants of 3 tasks" in result.stdout
    listed = cli_json("tasks", tmp_path / "tasks.json", "--ops", "conv")["tasks"]
    assert [(task["op"], task["uses"]) for task in listed] == [("conv", 1), ("conv", 1)]


def test_database_commands(tuned, tmp_path):
    db, copy = tuned[1], tmp_path / "copy.db"
    (tmp_path / "all.jsonl").write_text(cli("db", "export", "--db", db).stdout)
    assert "Added 16 trials" in cli("db", "import", tmp_path / "all.jsonl", "--db", copy).stdout
    assert cli_json("db", "merge", db, copy, "-o", tmp_path / "merged.db") == {"trials": 16}
    assert "3 tasks, 16 trials, 1 plan" in cli("db", "list", "--db", copy).stdout
    kept = cli_json("db", "best", "-o", tmp_path / "best.db", "--db", copy)["trials"]
    assert cli_json("db", "prune", "--keep", 1, "--db", copy) == {"trials": 16 - kept}


def unsupported():
    model = convolutions((4, 1), (4, 1))
    model.graph.node[1].op_type, model.graph.node[3].op_type = "Frobnicate", "Twiddle"
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("contents", "flags", "message"),
    [
        (None, [], "does not exist"),
        (b"", [], "is empty"),
        (b"just some text", [], "not an ONNX model"),
        (convolutions((8, 3)).SerializeToString()[:999], [], "truncated"),
        (convolutions((8, 3), batch="n").SerializeToString(), ["--dim", "m=1:4"], "no open dimension 'm'"),
        (convolutions((8, 3)).SerializeToString(), ["--shapes", "x:1x8x9x9"], "fixed at 12"),
        (unsupported(), [], "Frobnicate: node 'activation0'\n  Twiddle: node 'activation1'"),
    ],
    ids=["missing", "empty", "text", "truncated", "wrong range", "wrong shape", "unsupported"],
)
def test_bad_models_get_one_message_and_status_2(tmp_path, db, contents, flags, message):
    path = tmp_path / "bad.onnx"
    if contents is not None:
        path.write_bytes(contents)
    result = cli("tune", path, "--db", db, *flags, status=2)
    assert message in result.stderr and result.stderr.count("error:") == 1 and not result.stdout


def test_bad_files_and_flags(tuned, tmp_path):
    (tmp_path / "in.npz").write_text("no")
    assert "not an .npz" in cli("run", tuned[0], "--inputs", tmp_path / "in.npz", status=2).stderr
    assert "cannot write" in cli("compile", tuned[0], "-o", tmp_path / "no" / "m.strop", status=2).stderr
    assert "ends in .strop" in cli("compile", tuned[0], "-o", tuned[0], status=2).stderr
    assert "No such option" in cli("tune", tuned[0], "--fast", status=2).stderr


def test_spellings_of_options():
    assert [parse_duration(text) for text in ("90", "90s", "1.5m", "1h30m", "2 min")] == [90, 90, 90, 5400, 120]
    assert [parse_share(text) for text in ("2%", "0.02", "100%")] == [0.02, 0.02, 1]
    assert parse_shapes(["x:1x3x8x8", "input:0:2x5", "a:[1, 2] b:[] c:3,4"]) == {
        "x": (1, 3, 8, 8),
        "input:0": (2, 5),
        "a": (1, 2),
        "b": (),
        "c": (3, 4),
    }
    for parse, text in [(parse_duration, "1m30"), (parse_duration, "-5"), (parse_duration, "0"), (parse_share, "2")]:
        with pytest.raises(InputError, match="is not a"):
            parse(text)
    for text in ("1x3x", "x:", "x:1x-3", "x:1xN", ""):
        with pytest.raises(InputError, match="is not a shape"):
            parse_shapes([text])


def test_an_output_never_replaces_an_input(tuned, tmp_path):
    model, db, _ = tuned
    broken = tmp_path / "mine.json"
    broken.write_text('[{"op": "conv",}]')
    before = [path.read_bytes() for path in (model, db, broken)]
    for arguments in (
        ["tasks", model, "-o", model],
        ["tasks", model, "-o", db],
        ["tasks", broken, model, "-o", broken],
    ):
        assert "would be lost" in cli(*arguments, status=2).stderr
    assert "would be lost" in cli("run", model, "-o", model, status=2).stderr
    assert [path.read_bytes() for path in (model, db, broken)] == before
    cli("db", "export", "--db", db, "-o", os.devnull)
    if not WINDOWS:
        assert cli("db", "export", "--db", db, "-o", "/dev/stdout").stdout.count('"task_definition"') == 16


@pytest.mark.wine
@windows_only("shells that expand no wildcards")
def test_the_command_line_expands_wildcards_of_files_and_not_of_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(convolutions((8, 1)), tmp_path / "conv_a.onnx")
    saved(convolutions((8, 3)), tmp_path / "conv_b.onnx")
    assert cli_json("tune", "*.onnx", "--only", "conv*", "--trials", 2, "--db", "t.db")["trials"] == 2
