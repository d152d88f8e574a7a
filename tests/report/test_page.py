"""The HTML report: its numbers, its file, and its behaviour in a real browser."""

import json
import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from networks import cli, convolutions, saved
from portable import file_name, symlink

import strop
from strop.records import Measurement, RecordStore

ODD = "</script><img src=x onerror=alert(1)><!--\"'&amp;{{7*7}}\n\x1b\u202e層אב"
SHOWN = "</script><img src=x onerror=alert(1)><!--\"'&amp;{{7*7}}\\n\\x1b\\u202e層אב"
TASK = "conv", (1, 8, 12, 12), (16, 8, 3, 3)


def data_of(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text("utf-8"))[1])


def record(db, task, times):
    """A trial for each time, a second apart and costing two; a string is the message of a crash."""
    variant = task._entries[0].variant
    device = strop.forecast(task, time=1, threads=1, db=db).device
    with RecordStore(db, writable=True) as store, store.transaction():
        store.add_variant(variant)
        for at, time in enumerate(times):
            trial = strop.Trial(
                task.id, variant.id, device, {"template": "gone", "knobs": {}}, "ok", str(at), "", at, 2.0
            )
            if isinstance(time, str):
                store.add_trial(replace(trial, status="crashed", detail=time))
            else:
                store.add_trial(replace(trial, measurements=(Measurement(time, "warm", at),)))


def test_the_curve_follows_the_best_trial_and_failures_group_by_cause(tmp_path, db):
    task = strop.task(*TASK)
    record(db, task, [4e-3, 5e-3, "signal 11 at 0x7f", 2e-3, "signal 11 at 0xa0", 1e-3, "no memory"])
    result = strop.write_report(task, tmp_path / "r.html", threads=1, db=db)
    page = data_of(tmp_path / "r.html")
    assert (result.tasks, result.trials, result.failed_trials) == (1, 7, 3)
    spent, latencies = zip(*page["curve"]["past"])
    assert spent == (0, 2, 4, 6, 8, 10, 12, 14)
    assert [seconds / result.current_s for seconds in latencies] == pytest.approx([4, 4, 4, 4, 2, 2, 1, 1], rel=1e-2)
    assert all(
        page["curve"]["floor_s"] <= b["low_s"] <= b["expected_s"] <= b["high_s"] for b in page["curve"]["future"]
    )
    assert [(c["example"], c["trials"]) for c in page["causes"]] == [("signal 11 at 0x7f", 2), ("no memory", 1)]


def test_many_trials_are_sampled_but_the_best_is_kept(tmp_path, db):
    task = strop.task(*TASK)
    record(db, task, [1e-3 if number == 1234 else 2e-3 for number in range(3000)])
    strop.write_report(task, tmp_path / "r.html", threads=1, db=db)
    trials = data_of(tmp_path / "r.html")["tasks"][0]["variants"][0]["trials"]
    assert trials["count"] == 3000 and len(trials["points"]) < 500 and [1235, 1e-3] in trials["points"]


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ("tasks.json", "is also an input"),
        ("link.html", "is also an input"),
        ("models/a.onnx", "is not an HTML page"),
        ("tuning.db", "is the database"),
        ("tuning.db-wal", "is the database"),
        ("models", "is a folder"),
        ("missing/r.html", "its folder is missing"),
        ("tasks.json/r.html", "its folder is missing"),
    ],
)
def test_it_replaces_nothing_precious(tmp_path, db, output, message):
    strop.tasks(saved(convolutions((8, 1)), tmp_path / "models/a.onnx")).save(tmp_path / "tasks.json")
    symlink(tmp_path / "link.html", "tasks.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    with pytest.raises(strop.InputError, match=message):
        strop.write_report([tmp_path / "models", tmp_path / "tasks.json"], tmp_path / output, db=db)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_an_old_page_survives_a_failure_and_yields_to_a_new_one(tmp_path, db):
    (path := tmp_path / "r.html").write_text("<html>old")
    with pytest.raises(strop.InputError):
        strop.write_report(tmp_path / "missing.onnx", path, db=db)
    assert path.read_text() == "<html>old"
    strop.write_report(strop.task(*TASK), path, threads=1, db=db)
    assert "There are no trials" in path.read_text("utf-8") and list(tmp_path.iterdir()) == [path]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Two models that share a task, with real trials and one crash."""
    folder = tmp_path_factory.mktemp("report")
    saved(convolutions((16, 3), (8, 1), prefix=ODD), folder / file_name("models/<b>odd\udcff.onnx"))
    saved(convolutions((16, 3), *[(16, 1)] * 12), folder / "models/plain.onnx")
    db, path = folder / "t.db", folder / "r.html"
    strop.tune(strop.tasks(folder / "models"), trials=12, threads=1, db=db)
    with RecordStore(db, writable=True) as store:
        trial = replace(list(store.trials())[-1], schedule={"template": "gone", "knobs": {}}, code="", measurements=())
        store.add_trial(replace(trial, status="crashed", detail=ODD))
    result = strop.write_report(folder / "models", path, time=0.02, threads=1, db=db)
    assert (result.models, result.trials, result.failed_trials) == (2, 13, 1)
    return path


@pytest.fixture
def visit(browser):
    """Opens a file. At the end, the page must have logged nothing and asked for nothing else."""
    page, noise, opened = browser.new_page(), [], set()
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda happening: noise.append(happening))
    page.on("request", lambda request: request.url in opened or noise.append(request))

    def open_file(path: Path):
        opened.add(path.as_uri())
        page.goto(path.as_uri())
        assert not re.search(r"NaN|undefined|Infinity|\[object", page.inner_text("main"))
        return page

    yield open_file
    page.close()
    assert noise == []


def column(page, section, number):
    return [text.split("\n")[0] for text in page.locator(f"{section} td:nth-child({number})").all_inner_texts()]


@pytest.mark.system
def test_kernels_sort_search_and_turn_pages(visit, report):
    page, data = visit(report), data_of(report)
    assert column(page, "#kernels", 1)[0] == max(data["kernels"], key=lambda kernel: kernel["seconds"])["name"]
    page.fill("#kernels input", "PLAIN")
    heading = page.locator("#kernels").get_by_role("button", name="Kernel")
    heading.press("Enter")
    assert column(page, "#kernels", 1)[-3:] == ["conv8", "conv9", "conv10"]  # by number, not by digit
    page.locator("#kernels").get_by_role("button", name="Next").click()
    assert column(page, "#kernels", 1)[:2] == ["conv11", "conv12"]
    heading.click()
    assert page.get_attribute("#kernels th", "aria-sort") == "descending"
    assert column(page, "#kernels", 1).index("conv12") < column(page, "#kernels", 1).index("conv9")
    fused = next(kernel for kernel in data["kernels"] if kernel["name"] == "conv12")
    page.fill("#kernels input", fused["nodes"][0])
    assert "conv12" in column(page, "#kernels", 1) and len(column(page, "#kernels", 1)) <= 2
    page.fill("#kernels input", "no such node")
    assert "Nothing matches" in page.inner_text("#kernels")


@pytest.mark.system
def test_names_stay_text(visit, report):
    page = visit(report)
    page.fill("#kernels input", "</script>")
    assert {f"{SHOWN}0", f"{SHOWN}1"} <= set(column(page, "#kernels", 1))
    assert page.inner_text("h1") == "<b>odd\\udcff, plain" and page.title().endswith("<b>odd\\udcff, plain")
    assert column(page, "#sharing", 1) == ["<b>odd\\udcff, plain"]
    assert f"Crashed\n{SHOWN}" in page.inner_text("#failures")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2


@pytest.mark.system
def test_the_keyboard_leads_from_the_roofline_to_a_schedule(visit, report):
    page = visit(report)
    page.press("#roofline svg", "ArrowRight")
    description = page.inner_text("#tip").split("\n")[1]
    assert "GFLOP/s" in page.inner_text("#tip")
    page.keyboard.press("Enter")
    page.locator("#task:focus").wait_for()
    assert page.inner_text("#task h3") == description
    variants = next(task for task in data_of(report)["tasks"] if page.url.endswith(task["id"]))["variants"]
    assert column(page, "#task", 2) in [list(variant["knobs"].values()) for variant in variants]
    assert page.locator("#task circle.trial").count() > 0


@pytest.mark.system
def test_choosing_a_point_of_speed_against_error_gives_its_flag(visit, tmp_path):
    model = convolutions((64, 1), (64, 1), channels=64)
    strop.write_report(model, path := tmp_path / "r.html", time=0.02, threads=1)
    if not (trade_offs := data_of(path)["trade_offs"]):
        pytest.skip("this processor has no faster precision")
    page = visit(path)
    page.press("#errors svg", "End")
    page.keyboard.press("Enter")
    assert page.inner_text("#errors .advice code") == f"--tolerance {trade_offs[0]['points'][-1]['flag']}"
    assert "estimates" in page.inner_text("#errors figcaption")


@pytest.mark.system
def test_a_narrow_dark_window(visit, report):
    page = visit(report)
    light = page.evaluate("getComputedStyle(document.body).color")
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("getComputedStyle(document.body).color") != light
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.system
def test_a_task_file_and_a_bad_source_with_no_database(visit, tmp_path, db):
    strop.tasks("zoo:tiny").save(tasks := tmp_path / "tasks.json")
    path = tmp_path / "r.html"
    said = cli("report", tasks, tmp_path / "<i>.onnx", "-o", path, "--db", db, "--threads", 1, status=2)
    page = visit(path)
    assert "Wrote" in said.stdout and not db.exists()
    assert "There are no trials" in page.inner_text("header") and "<i>.onnx was left out" in page.inner_text("header")
    assert all(time.startswith("~") for time in column(page, "#kernels", 2))
    assert page.locator("#latency .band").count() == 1 and page.locator("#roofline circle").count() > 0


@pytest.mark.system
def test_latency_is_plotted_against_size(visit, tmp_path, db):
    path = tmp_path / "r.html"
    strop.write_report(convolutions((8, 3), batch=ODD), path, dims={ODD: (1, 64)}, time=0.02, threads=1, db=db)
    (by_size,) = data_of(path)["by_size"]
    page = visit(path)
    assert page.locator("#sizes circle").count() == len(by_size["requests"]) > 10
    assert f"{SHOWN} 1 to 64 (as given)" in page.inner_text("#sizes figcaption")
    page.press("#sizes svg", "Home")
    assert page.inner_text("#tip").endswith(f"{SHOWN} 1") and page.locator("img").count() == 0
