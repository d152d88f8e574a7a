"""Candidates that are wrong, crash or hang are recorded as such, and tuning goes on."""

import sys

import pytest
from networks import QUICK, convolutions, error_against_onnxruntime
from planted import FAULTS, Planted
from portable import WINDOWS

import strop
from strop.codegen import space
from strop.codegen.cpu.back_end import CpuBackEnd

pytestmark = pytest.mark.system


@pytest.fixture
def planted(monkeypatch):
    monkeypatch.setattr(CpuBackEnd, "templates", (Planted, *CpuBackEnd.templates))
    space._default_schedule.cache_clear()
    yield
    space._default_schedule.cache_clear()


def test_each_fault_is_rejected_once_and_never_compiled(planted, db):
    model = convolutions((8, 3))
    result = strop.tune(model, trials=len(FAULTS) + 6, ops="conv", tuner="grid", timeout=3, db=db, **QUICK)

    trials = list(strop.Database(db).trials())
    bad = {t.schedule["knobs"]["fault"]: t for t in trials if t.schedule["template"] == "planted"}
    assert {fault: trial.status for fault, trial in bad.items()} == FAULTS
    assert all(trial.seconds is None for trial in bad.values())
    assert "1 of 1152 values are wrong" in bad["wrong_value"].detail
    assert ("access violation" if WINDOWS else "SIG") in bad["writes_input"].detail
    assert "planted" in bad["raises"].detail
    assert result.failed == {"wrong": 3, "crashed": 3, "timeout": 1, "build_error": 1}
    assert sum(trial.status == "ok" for trial in trials) == 6
    assert error_against_onnxruntime(strop.compile(model, db=db, threads=1, strict=True), model) < 1e-5

    again = strop.tune(model, trials=2, ops="conv", tuner="grid", timeout=3, db=db, **QUICK)
    assert (again.trials, again.failed) == (2, {})


@pytest.mark.parametrize("fault", ["wrong_value", "hangs"])
def test_a_default_that_failed_is_neither_run_nor_compiled(planted, db, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(Planted, "estimate", lambda self, _: 1.0 if self.fault == fault else 1e30)
    model = convolutions((8, 3))
    assert strop.explain(model, "conv0", db=db, threads=1).schedule == f"planted fault={fault}"
    result = strop.tune(model, trials=1, timeout=3, db=db, **QUICK)
    assert result.failed == {FAULTS[fault]: 1} and result.models[0].checked and not result.models[0].backed_off

    strop.Database(db).best(tmp_path / "best.db")
    for records in (db, tmp_path / "best.db"):
        assert error_against_onnxruntime(strop.compile(model, db=records, threads=1), model) < 1e-5
    with pytest.raises(strop.NotTunedError, match="all trials failed"):
        strop.compile(model, db=db, threads=1, strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a limit on address space")
def test_a_task_too_large_for_memory_blames_no_schedule_and_stops_nothing(db):
    import resource

    huge = strop.task("conv", (1, 16, 30000, 30000), (16, 16, 1, 1))
    small = strop.task("conv", (1, 16, 8, 8), (16, 16, 1, 1))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (32 << 30, limits[1]))  # the workers inherit it
    try:
        with pytest.warns(UserWarning, match="30000.*left as it is.*Memory"):
            result = strop.tune([huge, small], trials=3, db=db, **QUICK)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert (result.trials, result.failed, result.untried_tasks) == (3, {}, 1)
