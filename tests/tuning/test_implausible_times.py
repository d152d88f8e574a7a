"""Times that no hardware could give: from a processor's clock, and in records that earlier releases stored."""

import numpy as np
import pytest
from msgspec.structs import replace
from networks import QUICK, convolutions

import strop
from strop.codegen.space import Space, default_schedule
from strop.compiler.build import build, generator_of
from strop.compiler.options import Options, timing_of
from strop.compiler.prepare import prepare
from strop.measure.machines.loaded import LocalMachine
from strop.measure.work.stopwatch import Timer, calls_of, seconds_per_call, time_together
from strop.records import Measurement, RecordStore, StoredPlan, Trial, standings
from strop.targets import Device, resolve_target

NETWORK = convolutions((8, 3))
OPTIONS = Options(resolve_target("native"), 1)


@pytest.fixture
def workload():
    return next(w for w in OPTIONS.workloads(prepare(NETWORK, OPTIONS).graph) if w.task.op.kind == "conv")


def trial_of(workload, schedule, seconds, at=1.0):
    code = build(workload.variant, schedule, workload.target).digest
    identity = workload.task.id, workload.variant.id, OPTIONS.device, schedule.to_json()
    measurements = (Measurement(seconds, timing_of(workload), at),)
    return Trial(*identity, "ok", code, generator_of(schedule), at, measurements=measurements)


def two_schedules(workload):
    space = Space(workload, exact=True)
    first, second, *_ = space.distinct(space.promising)
    return first, second


def seconds_by(clock, workload, monkeypatch):
    """Of five calls, on a machine where a call takes 10 ns and `clock` turns true nanoseconds into readings."""

    def time_calls(self, target, threads, samples):
        really_time(self, target, threads, samples)
        return [np.diff(clock(10 * np.arange(len(x.shifts) + 1))) for x in samples]

    really_time = LocalMachine.time_calls
    monkeypatch.setattr(LocalMachine, "time_calls", time_calls)
    kernel = build(workload.variant, two_schedules(workload)[0], workload.target)
    (seconds,) = seconds_per_call(workload.target, 1, [calls_of(workload, kernel, 5)])
    return seconds


def test_a_kernel_is_not_dropped_for_one_interrupted_call(workload, monkeypatch):
    def time_calls(self, target, threads, series):
        times = [np.full(len(calls.shifts), 200_000) for calls in series]
        times[0][0] = interruptions.pop() if interruptions else times[0][0]
        return times

    interruptions = [12_000_000]
    monkeypatch.setattr(LocalMachine, "time_calls", time_calls)
    kernels = [build(workload.variant, schedule, workload.target) for schedule in two_schedules(workload)]
    assert time_together(workload, kernels, Timer()) == pytest.approx([2e-4, 2e-4])


def test_a_clock_that_is_too_coarse_for_one_call_times_many(workload, monkeypatch):
    np.testing.assert_allclose(seconds_by(lambda true: true // 42 * 42, workload, monkeypatch), 1e-8, rtol=0.01)


@pytest.mark.parametrize("clock", [np.zeros_like, np.negative], ids=["stopped", "backwards"])
def test_a_broken_clock_gives_way_to_the_hosts(clock, workload, monkeypatch):
    assert seconds_by(clock, workload, monkeypatch).min() > 1e-8


@pytest.mark.parametrize(
    ("target", "flops", "seconds", "counts"),
    [
        ("avx2", 0, 1e-9, False),
        ("avx2", 0, 2e-8, True),
        ("metal", 0, 2e-8, False),
        ("metal", 0, 2e-6, True),
        ("metal", 10**10, 2e-6, False),
    ],
)
def test_only_plausible_times_have_a_standing(target, flops, seconds, counts):
    trial = Trial("t", "v", Device("any", target, 1), {}, "ok", "c", "g", 0)
    ranked = standings([replace(trial, measurements=(Measurement(seconds, "cold", 0),))], "cold", flops)
    assert [standing.seconds for standing in ranked] == pytest.approx([seconds] if counts else [])


@pytest.mark.parametrize("plan_seconds", [None, 0.0, float("nan"), 1e-3])
def test_a_stored_trial_of_1_ns_does_not_win_even_through_a_plan(workload, db, plan_seconds):
    honest, mistimed = two_schedules(workload)
    with RecordStore(db, writable=True) as store:
        store.add_variant(workload.variant)
        store.add_trial(trial_of(workload, honest, 1e-5))
        store.add_trial(trial := trial_of(workload, mistimed, 1e-9))
        if plan_seconds is not None:
            kernels = {trial.variant: (trial.schedule, trial.code)}
            key = prepare(NETWORK, OPTIONS).key
            store.add_plan(StoredPlan(key, False, OPTIONS.device, 2.0, plan_seconds, 1.0, kernels, trial.generator))
    assert strop.explain(NETWORK, "conv0", db=db, threads=1).schedule == str(honest)
    assert strop.Database(db.with_name("copy.db")).merge(strop.Database(db)) == 2


@pytest.mark.system
def test_a_mistimed_schedule_is_timed_again(workload, db):
    default = default_schedule(workload)
    with RecordStore(db, writable=True) as store:
        store.add_variant(workload.variant)
        store.add_trial(trial_of(workload, default, 1e-9))
    strop.tune(NETWORK, trials=3, ops="conv", db=db, **QUICK)
    first = next(iter(strop.Database(db).trials()))
    assert max(measurement.seconds for measurement in first.measurements) > 1e-8
