"""Budgets, the order of trials, and what `compile` makes of them."""

import sqlite3
from collections import Counter

import numpy as np
import pytest
from networks import QUICK, convolutions, error_against_onnxruntime, fingerprint, saved
from onnx import helper, numpy_helper

import strop
from strop.codegen.space import _default_schedule
from strop.compiler import accuracy
from strop.measure import trial as steps
from strop.templates.cost import CYCLES_PER_SECOND
from strop.templates.cpu.winograd import Winograd
from strop.tuning import check

THREE_LAYERS = (16, 3), (24, 1), (8, 3)


def counts(db):
    return Counter(trial.task for trial in strop.Database(db).trials())


def schedules(model, db, **options):
    return {k.name: k.schedule for k in strop.profile(model, time=0.01, db=db, threads=1, **options).kernels}


def test_a_tuned_model_is_right_and_uses_the_plan_that_was_checked(db, tmp_path):
    model, seen = convolutions(*THREE_LAYERS), []
    result = strop.tune(model, trials=30, db=db, progress=seen.append, **QUICK)

    (tuned,) = result.models
    assert (result.trials, result.stopped, result.failed, result.tasks) == (30, "trials", {}, 4)
    assert tuned.checked and tuned.error < 1e-4 and 0 < tuned.after_s <= tuned.before_s
    assert set(result.spent_s) == {"read", "search", "build", "verify", "measure", "check"}
    assert 0.7 * result.seconds < sum(result.spent_s.values()) < 1.01 * result.seconds
    assert list(dict.fromkeys(p.stage for p in seen)) == ["reading", "searching", "checking"]
    assert all(p.remaining_s is not None for p in seen if p.stage != "reading")
    assert schedules(model, db) == {kernel.name: kernel.schedule for kernel in tuned.kernels}
    assert "checked inside this model" in strop.explain(model, "conv0", db=db, threads=1).basis

    for name in "ab":
        strop.compile(model, db=db, threads=1, strict=True).save(tmp_path / f"{name}.strop")
    assert fingerprint(tmp_path / "a.strop") == fingerprint(tmp_path / "b.strop")
    assert error_against_onnxruntime(strop.load(tmp_path / "a.strop"), model) < 2e-4

    strop.tune(strop.tasks(model), only="conv0", trials=2, db=db, **QUICK)
    assert "checked" not in strop.explain(model, "conv0", db=db, threads=1).basis
    assert "checked" in strop.explain(model, "conv1", db=db, threads=1).basis


@pytest.mark.system
@pytest.mark.parametrize("tuner", ["xgb", "random", "grid"])
def test_every_task_gets_a_trial_before_any_gets_two(db, tuner):
    model = convolutions(*THREE_LAYERS)
    assert strop.tune(strop.tasks(model), trials=2, tuner=tuner, db=db, **QUICK).untried_tasks == 2  # with a copy
    with pytest.raises(strop.NotTunedError, match=r"1 kernel\(s\)(.|\n)*there are no trials"):
        strop.compile(model, db=db, threads=1, strict=True)
    strop.tune(strop.tasks(model), trials=6, tuner=tuner, db=db, **QUICK)
    assert len(counts(db)) == 4 and counts(db).total() == 8
    assert len({trial.task for trial in list(strop.Database(db).trials())[:4]}) == 4


@pytest.mark.system
def test_a_time_budget_ends_the_run(db):
    assert strop.tune(convolutions(*THREE_LAYERS), time=3, db=db).stopped == "time"


def test_with_no_budget_it_stops_by_itself(db):
    result = strop.tune(strop.task("max_pool", (1, 16, 8, 8), kernel=2, strides=2), db=db, **QUICK)
    assert result.stopped in ("converged", "exhausted") and result.trials > 0


@pytest.mark.system
def test_an_exhausted_space_is_not_tried_again(db):
    task = strop.task("matmul", (1, 8), (8, 16))
    assert strop.tune(task, trials=100, db=db, **QUICK).stopped == "exhausted"
    assert strop.tune(task, trials=100, db=db, **QUICK).trials == 0


def test_early_stopping(db):
    result = strop.tune(strop.task("conv", (1, 8, 12, 12), (8, 8, 3, 3)), trials=500, early_stopping=3, db=db, **QUICK)
    assert result.stopped == "early_stopping" and 4 <= result.trials < 100


@pytest.mark.system
def test_a_task_tuned_alone_serves_a_model_with_any_activation(db):
    strop.tune(strop.task("Conv", (1, 8, 12, 12), (16, 8, 3, 3), pads=1), trials=5, db=db, **QUICK)
    tried = [trial.schedule for trial in strop.Database(db).trials()]
    for activation in ("Relu", "Sigmoid"):
        model = convolutions((16, 3), activation=activation)
        assert error_against_onnxruntime(strop.compile(model, db=db, threads=1, strict=True), model) < 2e-4
        assert "same task" in strop.explain(model, "conv0", db=db, threads=1).basis
    assert strop.tune(model, skip_tuned=True, ops="conv", trials=5, db=db, **QUICK).trials == 0

    strop.tune(strop.tasks(model, ops="conv"), trials=2, db=db, **QUICK)
    assert all(trial.schedule in tried for trial in list(strop.Database(db).trials())[5:])


def test_records_belong_to_their_device(db):
    model = convolutions((16, 3))
    strop.tune(strop.tasks(model), trials=2, db=db, **QUICK)
    with pytest.raises(strop.NotTunedError, match=r"another thread count \(1, not 3\)"):
        strop.compile(model, db=db, threads=3, strict=True)


@pytest.mark.system
def test_records_outlive_the_compiler(db):
    model = convolutions((16, 3))
    strop.tune(strop.tasks(model), trials=4, db=db, **QUICK)
    chosen = schedules(model, db)

    with sqlite3.connect(db) as connection:  # as if another version had made the same code
        connection.execute("UPDATE trials SET generator = 'older'")
    assert schedules(model, db) == chosen
    strop.compile(model, db=db, threads=1, strict=True)
    strop.tune(strop.tasks(model), trials=3, db=db, **QUICK)
    assert len({str(trial.schedule) for trial in strop.Database(db).trials()}) == 7

    with sqlite3.connect(db) as connection:  # and as if it had made other code, which was very fast
        connection.execute("UPDATE trials SET generator = 'older', code = 'other'")
        connection.execute("UPDATE measurements SET seconds = seconds / 100")
    with pytest.raises(strop.NotTunedError, match="code that has since changed"):
        strop.compile(model, db=db, threads=1, strict=True)
    strop.tune(strop.tasks(model), trials=1, db=db, **QUICK)
    current = list(strop.Database(db).trials())[-1]
    assert strop.explain(model, "conv0", db=db, threads=1).seconds == pytest.approx(current.seconds)


@pytest.fixture
def one_winograd_leads(monkeypatch):
    """Trials take the time of their estimates, and Winograd has one size, so that no milder one can take its place."""

    def estimated(device, round, outcomes):
        for outcome in (outcome for outcome in outcomes if outcome.status == "ok"):
            outcome.seconds = outcome.schedule.estimate(round.workload) / CYCLES_PER_SECOND
            outcome.seconds_by_size = {(): outcome.seconds}

    choices = Winograd.choices
    monkeypatch.setattr(Winograd, "choices", staticmethod(lambda workload: choices(workload) | {"size": [(4, 5)]}))
    monkeypatch.setattr(steps, "time_together", estimated)
    _default_schedule.cache_clear()
    yield
    _default_schedule.cache_clear()


@pytest.mark.system
def test_winograd_is_given_up_where_the_model_magnifies_its_error(one_winograd_leads, db):
    """The output is a small difference of large sums, so only the plain sum's rounding is within budget."""
    model = convolutions((32, 3), channels=32, size=24, activation="Identity")
    weights = numpy_helper.to_array(model.graph.initializer[0])
    model.graph.initializer[0].CopyFrom(numpy_helper.from_array(weights - weights.mean(1, keepdims=True), "w0"))
    model.graph.node[0].attribute[0].CopyFrom(helper.make_attribute("pads", [0] * 4))
    random = np.random.default_rng(0)
    feeds = {
        "x": (random.standard_normal((1, 32, 24, 24)) + 220 * random.standard_normal((1, 1, 24, 24))).astype(np.float32)
    }
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1), model, feeds) > 2e-4

    (result,) = strop.tune(model, trials=6, inputs=feeds, db=db, **QUICK).models
    assert result.backed_off and result.error <= 1e-4
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1), model, feeds) < 2e-4
    for source in (strop.tasks(model), model):  # neither newer records nor a check on noise undo it
        strop.tune(source, trials=6, db=db, **QUICK)
        assert error_against_onnxruntime(strop.compile(model, db=db, threads=1), model, feeds) < 2e-4


@pytest.mark.system
@pytest.mark.parametrize(("winograd_error", "kept"), [(1.5e-4, True), (2.5e-4, False)])
def test_a_model_within_the_budget_is_not_slowed_for_a_margin(
    one_winograd_leads, db, monkeypatch, winograd_error, kept
):
    def error_of(got, want):
        return winograd_error if accuracy.relative_error(got, want) > 2e-7 else 0

    monkeypatch.setattr(accuracy, "ALLOWANCE", 0)
    monkeypatch.setattr("strop.tuning.accuracy.relative_error", error_of)
    monkeypatch.setattr(check, "_is_faster", lambda *_: False)
    model = convolutions((32, 3), channels=32, size=24)
    assert schedules(model, db)["conv0"].startswith("winograd")
    (result,) = strop.tune(model, trials=1, ops="conv", db=db, **QUICK).models
    assert schedules(model, db)["conv0"].startswith("winograd") == kept
    assert result.error == (winograd_error if kept else 0)


@pytest.mark.system
def test_exact_leaves_out_winograd(db):
    model = convolutions((32, 3), channels=32, size=24)
    assert schedules(model, db)["conv0"].startswith("winograd")
    strop.tune(model, trials=6, ops="conv", exact=True, db=db, **QUICK)
    assert {trial.schedule["template"] for trial in strop.Database(db).trials()} == {"direct"}
    assert schedules(model, db, exact=True)["conv0"].startswith("direct")


@pytest.mark.system
def test_many_models_share_trials_and_a_bad_one_is_left_out(db, tmp_path):
    folder = tmp_path / "models"
    paths = [saved(convolutions((16, 3), (8 * n, 1), seed=n), folder / f"m{n}.onnx") for n in (1, 2, 3)]
    (folder / "broken.onnx").write_text("not a model")
    with pytest.warns(UserWarning, match="broken.onnx was left out"):
        result = strop.tune(folder, trials=4, db=db, **QUICK)
    assert [(model.name, model.checked) for model in result.models] == [("m1", True), ("m2", True), ("m3", True)]
    assert [failure.source for failure in result.failures] == [str(folder / "broken.onnx")]
    assert set(counts(db).values()) == {1}
    for path in paths:
        strop.compile(path, db=db, threads=1, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": 0}, "not a length of time"),
        ({"time": "soon"}, "not a length of time"),
        ({"trials": -1}, "whole number"),
        ({"threads": 0}, "not a thread count"),
        ({"tuner": "ga"}, "xgb, random or grid"),
        ({"repeat": 0}, "must be positive"),
        ({"top": 0}, "1 or more"),
        ({"ops": "convv"}, "Did you mean 'conv'"),
        ({"target": "cuda"}, "no target 'cuda'"),
        ({"inputs": {"y": np.zeros(1)}}, "'y', which is not an input"),
    ],
)
def test_bad_options(db, options, message):
    with pytest.raises(strop.InputError, match=message):
        strop.tune(convolutions((8, 1)), db=db, **options)
