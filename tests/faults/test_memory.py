"""Memory stays flat over many runs and trials. The 20,000 real trials are for `make soak-faults`."""

import gc

import cachetools
import numpy as np
import psutil
import pytest
from networks import QUICK, convolutions

import strop
from strop.measure import process
from strop.records import RecordStore
from strop.tuning import run
from strop.tuning.history import History

pytestmark = pytest.mark.system

MIB = 1 << 20


def test_100_000_runs_take_no_memory(db):
    model = strop.compile(convolutions((8, 1), size=2), db=db, threads=1)
    feeds, sizes = {"x": np.ones((1, 8, 2, 2), np.float32)}, []
    for runs in (1000, 100_000):
        for _ in range(runs):
            model.run(None, feeds)
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < MIB  # ten bytes a run


def test_worn_workers_are_replaced_and_no_trial_suffers(db, monkeypatch):
    monkeypatch.setattr(process, "_CALLS_A_LIFE", 12)
    seen = []

    def note(_):
        seen.append({child.pid for child in psutil.Process().children()})

    result = strop.tune(convolutions((16, 3)), trials=16, tuner="random", db=db, progress=note, **QUICK)
    assert (result.trials, result.failed, result.models[0].checked) == (16, {}, True)
    assert seen[-1] != seen[0] and len(seen[-1]) == len(seen[0])


def test_trials_that_leave_memory_are_neither_forgotten_nor_repeated(db, monkeypatch):
    monkeypatch.setattr(run, "history_cache", lambda: cachetools.LRUCache(1))
    held = []

    def note(_):
        held.append(sum(isinstance(thing, History) for thing in gc.get_objects()))

    gc.collect()
    result = strop.tune(convolutions((16, 3), (24, 3), (8, 1)), trials=30, tuner="grid", db=db, progress=note, **QUICK)
    with RecordStore(db) as store:
        trials = list(store.trials())
    assert result.trials == len({(trial.variant, trial.code) for trial in trials}) == len(trials) == 30
    assert max(held) == 1 and result.models[0].checked


def test_the_check_reads_each_history_once(db, monkeypatch):
    monkeypatch.setattr(run, "history_cache", lambda: cachetools.LRUCache(1))
    stages, read, original = [], [], History.__init__

    def reading(self, space, *others):
        read.extend([space.workload.variant] * (stages[-1] == "checking"))
        original(self, space, *others)

    monkeypatch.setattr(History, "__init__", reading)
    model = convolutions((16, 3), (24, 3), (8, 1))
    result = strop.tune(model, trials=8, db=db, progress=lambda progress: stages.append(progress.stage), **QUICK)
    assert result.models[0].checked and len(read) == len(set(read)) > 1


@pytest.mark.soak
def test_20_000_trials_take_little_memory(db):
    shapes = [(size, filters) for size in range(6, 16) for filters in (16, 24, 32, 40)]
    tasks = [strop.task("conv", (1, 8, n, n), (filters, 8, 3, 3), pads=1) for n, filters in shapes]
    own, workers = [], []

    def note(progress):
        this = psutil.Process()
        own.append((progress.trials, this.memory_info().rss))
        workers.append((progress.trials, max(child.memory_info().rss for child in this.children())))

    def growth(sizes):
        """Of the second half's peak over the first's, by when the bounded caches have filled."""
        return max(size for _, size in sizes) - max(size for trials, size in sizes if trials <= 10_000)

    assert strop.tune(tasks, trials=20_000, space="wide", db=db, progress=note, **QUICK).trials == 20_000
    assert growth(workers) < 30 * MIB and growth(own) < 8 * MIB
