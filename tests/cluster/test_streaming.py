"""Several devices share one search. Those that fail on cue are stand-ins; the coordinator is real."""

import shutil
import threading
import time

import pytest
from networks import QUICK, convolutions

import strop
from strop.api.tasks import as_sources
from strop.compiler.build import BuiltKernel
from strop.compiler.limits import Peaks
from strop.compiler.options import Options
from strop.measure import trial as steps
from strop.measure.labs.remote import RemoteLab
from strop.measure.machine_lock import MachineLock
from strop.measure.process import DeviceLost, Interrupted, TimedOut
from strop.measure.work import kernels
from strop.measure.work.peaks import measure_peaks
from strop.records.exchange import open_to_write
from strop.tuning.run import TuningRun
from strop.tuning.settings import Settings
from strop.tuning.strategies.strategy import GridSearch

CONV = strop.task("conv", (1, 16, 12, 12), (16, 16, 3, 3))


class StandIn:
    name = "stand-in"

    def __init__(self, rounds=float("inf"), failure=DeviceLost, meeting=None, code=str):
        self.rounds, self.failure, self.meeting, self.code = rounds, failure, meeting, code
        self.built, self.timed = [], []

    def call(self, timeout, function, *args):
        if function is kernels.build_if_new:
            self.built.append(args[1])
            code = self.code(args[1])
            return kernels.Duplicate(code) if code in args[2] else BuiltKernel(code, b"", (), {}, 0, 0)
        if function is kernels.time_kernels:
            if len(self.timed) >= self.rounds:
                raise self.failure("it was unplugged.")
            if self.meeting and len(args[1]) > 1:
                self.meeting, _ = None, self.meeting.wait(30)
            self.timed.append([built.digest for built in args[1]])
            return [1e-3 + 1e-6 * sum(built.digest.encode()) for built in args[1]]
        return {kernels.verify: kernels.KernelVerdict(0, ""), measure_peaks: Peaks(1e11, 1e11, 1e11, 1e10)}.get(
            function
        )

    def interrupt(self):
        pass

    close = renew_if_worn = interrupt


def tune(db, workers, builder=None, task=CONV, tuner="random", **settings):
    options = Options.of(threads=1)
    with open_to_write(db) as store, RemoteLab(options.target, [builder or StandIn()], workers) as lab:
        return TuningRun(options, Settings(tuner=tuner, **settings), store, lab, lambda _: None).run(as_sources(task))


def stored(db):
    codes = [trial.code for trial in strop.Database(db).trials()]
    assert len(set(codes)) == len(codes)
    return codes


class ProposesItself(GridSearch):
    def propose(self, count):
        return [schedule for schedule in self.space if schedule not in self.seconds][:count]


@pytest.mark.parametrize("tuner", ["random", ProposesItself])
def test_one_task_keeps_all_devices_busy_at_once_within_an_exact_budget(db, tuner):
    meeting, builder = threading.Barrier(4), StandIn()
    result = tune(db, [StandIn(meeting=meeting) for _ in range(4)], builder, tuner=tuner, trials=51)
    assert (result.trials, result.stopped) == (51, "trials")
    assert len(stored(db)) == len(builder.built) == len(set(builder.built)) == 51
    assert sum(result.spent_s.values()) <= result.seconds


def test_rounds_that_overlap_do_not_store_the_same_code_twice(db):
    builder = StandIn(code=lambda schedule: str(sum(str(schedule).encode()) % 3))
    result = tune(db, [StandIn() for _ in range(4)], builder, strop.task("matmul", (4, 8), (8, 16)), trials=1000)
    assert result.stopped == "exhausted" and result.trials == len(stored(db)) <= 3


def test_a_control_that_cannot_be_built_again_keeps_its_trial(db):
    tune(db, [StandIn()], trials=1)
    (first,) = strop.Database(db).trials()

    def code(schedule):
        if str(schedule) == first.code:
            raise TimedOut("no result within 120 s")
        return str(schedule)

    result = tune(db, [StandIn()], StandIn(code=code), trials=4)
    assert result.failed == {} and [trial.status for trial in strop.Database(db).trials()] == ["ok"] * 5


def test_early_stopping_counts_what_is_under_way(db):
    assert tune(db, [StandIn() for _ in range(4)], trials=500, early_stopping=3).stopped == "early_stopping"


@pytest.mark.parametrize("failure", [DeviceLost, Interrupted])
def test_the_others_take_over_from_a_lost_device(db, failure):
    with pytest.warns(UserWarning, match="stand-in is left out.*unplugged"):
        result = tune(db, [StandIn(1, failure), StandIn()], trials=60)
    assert (result.trials, result.failed, len(stored(db))) == (60, {}, 60)


@pytest.mark.filterwarnings("ignore:stand-in is left out")
def test_when_no_device_is_left_the_finished_trials_are_kept(db):
    workers = [StandIn(2), StandIn(3)]
    with pytest.raises(strop.StropError, match=r"no device is left. it was unplugged.\nFinished trials are kept"):
        tune(db, workers, trials=100)
    assert set(stored(db)) == {code for worker in workers for codes in worker.timed for code in codes}


def test_nothing_works_on_a_machine_while_it_times():
    inside, seen = [], []

    def visit(alone):
        for _ in range(10):
            with MachineLock().alone() if alone else MachineLock().shared():
                inside.append(alone)
                time.sleep(0.001)
                seen.append(list(inside))
                inside.remove(alone)

    threads = [threading.Thread(target=visit, args=[alone]) for alone in (True, True, False, False)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 40 and all(company == [True] for company in seen if True in company)


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("cc"), reason="the agent needs a C compiler")
def test_real_devices_share_a_run(db, monkeypatch):
    used, measure_round = set(), steps.measure_round
    monkeypatch.setattr(steps, "measure_round", lambda device, round: used.add(device) or measure_round(device, round))
    devices = ["exec:env", "exec:env"]
    result = strop.tune(convolutions((16, 3)), device=devices, trials=14, tuner="random", db=db, **QUICK)
    assert (result.trials, result.failed, len(stored(db)), len(used)) == (14, {}, 14, 2)
    assert result.models[0].checked
