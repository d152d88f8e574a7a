"""Candidates that are wrong, crash or hang are recorded as such, and tuning goes on."""

import pytest
from networks import QUICK, convolutions, error_against_onnxruntime
from planted import FAULTS, Planted

import strop
from strop.schedules import space


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr(space, "TEMPLATES", (Planted, *space.TEMPLATES))
    space.default_schedule.cache_clear()
    yield
    space.default_schedule.cache_clear()


def test_each_fault_is_rejected_once_and_never_compiled(planted, db):
    model = convolutions((8, 3))
    result = strop.tune(model, trials=len(FAULTS) + 6, tuner="grid", timeout=1, db=db, **QUICK)

    trials = list(strop.Database(db).trials())
    bad = {t.schedule["knobs"]["fault"]: t for t in trials if t.schedule["template"] == "planted"}
    assert {fault: trial.status for fault, trial in bad.items()} == FAULTS
    assert all(trial.seconds is None for trial in bad.values())
    assert "1 of 1152 values are wrong" in bad["wrong_value"].detail
    assert "SIG" in bad["writes_input"].detail
    assert "planted" in bad["raises"].detail
    assert result.failed == {"wrong": 3, "crashed": 3, "timeout": 1, "build_error": 1}
    assert sum(trial.status == "ok" for trial in trials) == 6
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1, strict=True), model) < 1e-5

    again = strop.tune(model, trials=2, tuner="grid", timeout=1, db=db, **QUICK)
    assert (again.trials, again.failed) == (2, {})


def test_a_default_that_failed_is_not_compiled(planted, db, monkeypatch):
    monkeypatch.setattr(Planted, "estimate", lambda self, _: 1.0 if self.fault == "wrong_value" else 1e30)
    model = convolutions((8, 3))
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1), model) > 1e-3
    assert strop.tune(strop.tasks(model), trials=1, ops="conv", db=db, **QUICK).failed == {"wrong": 1}
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1), model) < 1e-5
    with pytest.raises(strop.NotTunedError, match="all trials failed"):
        strop.compile(model, db=db, threads=1, strict=True)
