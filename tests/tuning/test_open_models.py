"""Tuning a model whose sizes are open."""

import json
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pytest
from networks import QUICK, convolutions, error_against_onnxruntime
from onnx import TensorProto, helper, numpy_helper
from portable import posix_only

import strop
from strop import extend
from strop.measure import trial as steps
from strop.measure.work import kernels
from strop.templates.cost import CYCLES_PER_SECOND
from strop.templates.cpu.matmul import TiledMatMul

pytestmark = pytest.mark.system


def product(rows="rows"):
    weights = np.random.default_rng(0).standard_normal((64, 96)).astype(np.float32)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [rows, 64])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "product")
    graph = helper.make_graph([node], "product", [x], [y], [numpy_helper.from_array(weights, "w")])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def noise(*shape):
    return {"x": np.random.default_rng(1).standard_normal(shape).astype(np.float32)}


def timed_sizes(db):
    return sorted({m.sizes for trial in strop.Database(db).trials() for m in trial.measurements})


def explained(model, db, **options):
    return strop.explain(model, "product", db=db, threads=1, **options)


@pytest.fixture
def clock(monkeypatch):
    """Trials are built and verified. A call takes its estimate, times what `clock(schedule, rows)` gives."""
    time_together = steps.time_together

    def use(slowness):
        @dataclass
        class Device:
            outcomes: list

            def call(self, timeout, function, point, built, timer):
                assert function is kernels.time_kernels
                rows = point.task.output.shape[0]
                schedules = [outcome.schedule for outcome in self.outcomes if outcome.status == "ok"]
                parts = [s.part_for(point) if s.template == "by_size" else s for s in schedules]
                return [part.estimate(point) / CYCLES_PER_SECOND * slowness(part, rows) for part in parts]

        monkeypatch.setattr(steps, "time_together", lambda _, round, all: time_together(Device(all), round, all))

    return use


def test_a_plan_that_was_tuned_with_ranges_is_found_with_none(db):
    model = convolutions((16, 3), (8, 1), size="side")
    result = strop.tune(model, trials=12, dims={"side": (6, 40)}, db=db, **QUICK)
    (tuned,) = result.models
    assert (result.trials, result.failed) == (12, {})
    assert tuned.checked and tuned.error < 1e-4 and 0 < tuned.after_s <= tuned.before_s
    sides = {size for sizes in timed_sizes(db) for size in sizes}
    assert len(sides) >= 3 and 6 <= min(sides) < max(sides) <= 40

    explanation = strop.explain(model, "conv0", db=db, threads=1)
    assert "checked inside this model" in explanation.basis
    assert explanation.schedule == next(kernel.schedule for kernel in tuned.kernels if kernel.name == "conv0")
    compiled = strop.compile(model, db=db, threads=1, strict=True)
    for side in (1, 7, 50):
        assert error_against_onnxruntime(compiled, model, noise(1, 8, side, side)) < 2e-4


def test_a_run_with_no_budget_picks_the_slowest_task_and_stops_by_itself(db):
    result = strop.tune(product(), top=1, early_stopping=4, dims={"rows": (4, 40)}, db=db, **QUICK)
    assert result.stopped in ("converged", "early_stopping") and result.trials and result.models[0].checked


def test_sample_requests_give_the_sizes_and_the_data(db):
    samples = [noise(rows, 64) for rows in (3, 3, 20, 90)]
    (tuned,) = strop.tune(product(), trials=3, inputs=samples, db=db, **QUICK).models
    assert tuned.checked and timed_sizes(db) == [(3,), (20,), (90,)]


@dataclass(frozen=True)
class ForgetsTails(TiledMatMul):
    """It is right only where the number of rows is even."""

    template: ClassVar[str] = "forgets_tails"

    def emit(self, k, io):
        super().emit(k, io)
        rows = io.output.shape[0]
        for _ in k.parallel(rows % 2):
            last = io.output.at(rows - 1, 0)
            k.store(last, last.load() + 1)


def test_a_schedule_that_is_wrong_at_sizes_which_are_not_expected_fails(db):
    samples = [noise(rows, 64) for rows in (16, 64)]
    plugins = [ForgetsTails]
    strop.tune(product(), trials=4, inputs=samples, template="forgets_tails", plugins=plugins, db=db, **QUICK)
    planted = [trial for trial in strop.Database(db).trials() if trial.schedule["template"] == "forgets_tails"]
    assert planted and all(trial.status == "wrong" and "as matmul 1x64" in trial.detail for trial in planted)


def test_records_are_judged_over_the_sizes_that_are_expected_now(db, clock):
    clock(lambda schedule, rows: 1 if schedule.prefetch == (rows > 40) else 10)
    values = {"tile": [(4, 2)], "block": [24], "unroll": [4], "near": [False], "prefetch": [False, True]}
    knobs = extend.Knobs("matmul", set=values)
    strop.tune(strop.tasks(product(), dims={"rows": (4, 400)}), trials=4, knobs=knobs, db=db, **QUICK)
    # Neither size was timed. The tuned tile divides 12, so the estimates do not prefer the default there.
    few = explained(product(), db, dims={"rows": (12, 12)})
    many = explained(product(), db, dims={"rows": (150, 300)})
    assert "prefetch=false" in few.schedule and few.basis.startswith("tuned")
    assert "prefetch=true" in many.schedule and many.basis.startswith("tuned")


@pytest.mark.parametrize(
    ("first", "second"), [(product(48), product()), (product(), product(48))], ids=["fixed", "open"]
)
def test_fixed_and_open_trials_guide_each_other(db, clock, first, second):
    clock(lambda schedule, rows: 1 if schedule.unroll == 2 else 3)
    assert "unroll=2" not in explained(second, None).schedule
    strop.tune(strop.tasks(first), trials=16, template="matmul", db=db, **QUICK)
    guess = explained(second, db)
    assert "nearest tuned task" in guess.basis and "unroll=2" in guess.schedule

    strop.tune(strop.tasks(second), trials=5, template="matmul", db=db, **QUICK)
    unrolls = [trial.schedule["knobs"]["unroll"] for trial in strop.Database(db).trials(guess.task)]
    assert unrolls[0] == 2 and unrolls.count(2) >= 3


def test_a_kernel_takes_a_schedule_for_each_range_of_sizes(db, clock, tmp_path):
    clock(lambda schedule, rows: 100 if schedule.prefetch == (rows > 40) else 200)
    options = {"dims": {"rows": (4, 400)}}
    knobs = extend.Knobs("matmul", set={"tile": [(4, 2)], "block": [24], "unroll": [4]})
    strop.tune(strop.tasks(product(), **options), trials=14, template="matmul", knobs=knobs, db=db, **QUICK)
    explanation = explained(product(), db, **options)
    few, *_, many = explanation.schedule.split(";")
    assert few.startswith("by_size below") and "prefetch=false" in few and "prefetch=true" in many
    assert [knob.value for knob in explanation.knobs if knob.name == "template"][:2] == ["matmul", "matmul"]

    strop.Database(db).best(tmp_path / "best.jsonl")
    assert explained(product(), tmp_path / "best.jsonl", **options).schedule == explanation.schedule
    compiled = strop.compile(product(), db=db, threads=1, **options)
    for rows in range(1, 200, 3):
        assert error_against_onnxruntime(compiled, product(), noise(rows, 64)) < 1e-5


def test_a_task_file_keeps_open_tasks_and_their_sizes(db, tmp_path):
    model = convolutions((16, 3), (8, 1), size="side")
    tasks = strop.tasks(model, dims={"side": (6, 40)})
    tasks.save(tmp_path / "tasks.json")
    read = strop.tasks(tmp_path / "tasks.json")
    assert [task.variants for task in read] == [task.variants for task in tasks]
    read.save(tmp_path / "again.json")
    document = json.loads((tmp_path / "again.json").read_text())
    assert document == json.loads((tmp_path / "tasks.json").read_text()) and document["version"] == 2

    assert strop.tune(tmp_path / "tasks.json", trials=len(tasks), db=db, **QUICK).failed == {}
    expected = {tuple(values) for task in document["tasks"] for values in task["variants"][0]["expected"]}
    assert set(timed_sizes(db)) == expected
    strop.compile(model, dims={"side": (6, 40)}, db=db, threads=1, strict=True)


def test_an_open_task_that_is_written_by_hand_serves_models(db):
    task = strop.task("matmul", "n0x64", (64, 96), expected=[[5], [50]])
    strop.tune(task, trials=1, db=db, **QUICK)
    assert timed_sizes(db) == [(5,), (50,)] and "same task" in explained(product(), db).basis


@pytest.mark.parametrize(
    ("expected", "message"),
    [((), "need"), ([[]], "a value for each"), ([[-1]], ">= 0"), ([[0]], "no result"), ([[1 << 39]], "not a tensor")],
)
def test_expected_sizes_that_do_not_fit_are_refused(expected, message):
    with pytest.raises(strop.InputError, match=message):
        strop.task("matmul", ("n0", 64), (64, 96), expected=expected)


@pytest.mark.parametrize(
    "where",
    [pytest.param({"device": "exec:env"}, marks=posix_only("agent")), {"cluster": "local:1"}],
    ids=["agent", "dask"],
)
def test_trials_and_the_check_run_elsewhere(db, where):
    if "cluster" in where:
        pytest.importorskip("distributed")
    result = strop.tune(product(), trials=3, dims={"rows": (4, 200)}, db=db, **where, **QUICK)
    assert (result.trials, result.failed, result.models[0].checked) == (3, {}, True)
    assert len(timed_sizes(db)) == 3
