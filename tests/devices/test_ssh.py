"""Tuning through a real sshd."""

import json
from contextlib import suppress

import psutil
import pytest
from networks import QUICK, convolutions, wait_until
from planted import FAULTS, Planted

import strop
from strop.codegen import space
from strop.codegen.cpu.back_end import CpuBackEnd

pytestmark = pytest.mark.system
MODEL = convolutions((8, 3))
SEARCH = {"ops": "conv", "tuner": "random", **QUICK}


def stored(db):
    """Each trial's schedule, after checking that all are sound and none is there twice."""
    trials = list(strop.Database(db).trials())
    schedules = {json.dumps([trial.variant, trial.schedule], sort_keys=True) for trial in trials}
    assert {trial.status for trial in trials} <= {"ok"} and len(schedules) == len(trials)
    return schedules


def are_gone(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def test_each_bad_candidate_costs_one_trial_and_no_login(sshd, db, monkeypatch, request):
    monkeypatch.setattr(CpuBackEnd, "templates", (Planted, *CpuBackEnd.templates))
    space._default_schedule.cache_clear()
    request.addfinalizer(space._default_schedule.cache_clear)
    settings = SEARCH | {"tuner": "grid", "timeout": 1}
    result = strop.tune(MODEL, trials=len(FAULTS) + 3, device=sshd.address(), db=db, **settings)

    trials = list(strop.Database(db).trials())
    assert {t.schedule["knobs"]["fault"]: t.status for t in trials if t.schedule["template"] == "planted"} == FAULTS
    assert sum(trial.status == "ok" for trial in trials) == 3 and result.models[0].checked
    assert sshd.logins == 1
    (agent,) = sshd.agents.iterdir()
    assert not (agent.stat().st_mode | sshd.agents.stat().st_mode) & 0o077
    wait_until(lambda: not sshd.sessions())

    copied = agent.stat().st_ino
    strop.compile(MODEL, device=sshd.address(), db=db, threads=1, strict=True)
    assert agent.stat().st_ino == copied
    with pytest.raises(strop.NotTunedError):
        strop.compile(MODEL, db=db, threads=1, strict=True)


def test_a_cut_connection_is_mended_and_spoils_no_trial(sshd, db):
    before, sessions = set(), []

    def cut_once(progress):
        if progress.trials and not sessions:
            before.update(stored(db))
            sessions.extend(sshd.sessions())
            sshd.cut()

    result = strop.tune(MODEL, trials=24, device=sshd.address(), db=db, progress=cut_once, **SEARCH)
    assert (result.trials, result.failed, sshd.logins) == (24, {}, 2)
    assert before and before < stored(db) and len(stored(db)) == 24
    wait_until(lambda: are_gone(sessions))


def test_a_device_that_stays_away_stops_the_run_and_keeps_its_trials(sshd, db, monkeypatch):
    monkeypatch.setattr("strop.measure.machines.agent.machine._PAUSES", (0, 0.1, 0.2))
    counts = []

    def unplug(progress):
        counts.append(progress.trials)
        if progress.trials:
            sshd.stop()

    with pytest.raises(strop.StropError, match=r"lost ssh://.* cannot reconnect: it does not answer"):
        strop.tune(MODEL, trials=200, device=sshd.address(), db=db, progress=unplug, **SEARCH)
    assert len(stored(db)) >= max(counts) > 0


def test_each_failure_to_start_names_its_cause(sshd):
    causes = {
        "impostor": "host key is not the one on record",
        "unknown": "host key is not known",
        "stranger": "refused the login",
        "full": "disk is full",
    }
    result = strop.doctor(device=list(map(sshd.address, causes)))
    assert not result.ok
    for check, cause in zip(result.devices, causes.values(), strict=True):
        (finding,) = check.findings
        assert finding.status == "error" and cause in finding.value and finding.remedy
    assert list(sshd.agents.iterdir()) == []
