"""Runs that share a machine take turns at timing, and runs that share a database lose nothing."""

import json
import os
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from networks import QUICK, convolutions, saved, wait_until
from portable import posix_only, symlink

import strop
from strop.measure import machine_lock
from strop.measure.machine_lock import MachineLock

HOLDER = """
import sys
from strop.measure.machine_lock import MachineLock
with getattr(MachineLock(), sys.argv[1])():
    print(flush=True)
    sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STROP_LOCK", str(tmp_path / "lock"))
    return tmp_path / "lock"


@contextmanager
def holder(kind):
    with subprocess.Popen([sys.executable, "-c", HOLDER, kind], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline()
            yield child
        finally:
            child.kill()


@contextmanager
def held(kind):
    """By another thread, which is quicker to start than a process."""
    taken, done = threading.Event(), threading.Event()

    def hold():
        with getattr(MachineLock(), kind)():
            taken.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    try:
        taken.wait()
        yield done.set
    finally:
        done.set()
        thread.join()


def is_free(kind):
    with getattr(MachineLock(), kind)(deadline=0) as is_turn:
        return is_turn


def test_work_is_shared_and_timing_is_not():
    with held("shared"):
        assert is_free("shared") and not is_free("alone")
    with held("alone"):
        assert not is_free("shared") and not is_free("alone")
    assert is_free("alone")


def test_new_work_waits_behind_a_run_that_waits_to_time():
    order = []

    def visit(kind):
        with getattr(MachineLock(), kind)():
            order.append(kind)

    timer, builder = (threading.Thread(target=visit, args=[kind]) for kind in ("alone", "shared"))
    with held("shared"):
        timer.start()
        wait_until(lambda: not is_free("shared"))
        builder.start()
        assert order == []
    timer.join()
    builder.join()
    assert order == ["alone", "shared"]


def test_an_inner_block_gives_up_the_outer_ones_lock_and_takes_it_again():
    lock = MachineLock()
    with ThreadPoolExecutor(1) as other, lock.shared():
        with lock.alone():
            assert not other.submit(is_free, "shared").result()
        with lock.released():
            assert other.submit(is_free, "alone").result()
        assert other.submit(is_free, "shared").result() and not other.submit(is_free, "alone").result()


def test_a_wait_ends_at_the_deadline_and_is_counted():
    lock = MachineLock()
    with held("alone"):
        lock.deadline = time.monotonic() + 0.2
        with lock.shared() as is_turn:
            assert not is_turn and time.monotonic() >= lock.deadline
    assert lock.clock() + lock.waited <= time.monotonic()
    assert is_free("alone")


def test_a_killed_holder_keeps_nobody_out():
    with holder("alone"):
        assert not is_free("shared")
    assert is_free("alone")


@posix_only("Ctrl-Z")
def test_a_stopped_holder_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(machine_lock, "_CHECK_SECONDS", 0.01)
    with holder("alone") as child:
        child.send_signal(signal.SIGSTOP)
        with pytest.warns(UserWarning, match="no longer waiting"), MachineLock().alone() as is_turn:
            assert is_turn
        assert is_free("alone")  # the later turns do not wait again
    assert is_free("alone")
    with held("shared"):
        assert not is_free("alone")


def test_a_turn_is_awaited_only_so_long(monkeypatch):
    monkeypatch.setattr(machine_lock, "_CHECK_SECONDS", 0.01)
    monkeypatch.setattr(machine_lock, "_LONGEST_WAIT_SECONDS", 0.01)
    with held("alone"), pytest.warns(UserWarning, match="no longer waiting"), MachineLock().alone() as is_turn:
        assert is_turn


@posix_only("umask")
def test_every_user_can_lock_the_files_whatever_the_umask(folder):
    umask = os.umask(0o077)
    try:
        assert is_free("alone")
    finally:
        os.umask(umask)
    assert folder.stat().st_mode & 0o7777 == 0o1777
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o444}


def test_a_link_in_the_folder_is_not_followed(folder, tmp_path):
    folder.mkdir()
    symlink(folder / "machine", tmp_path / "elsewhere")
    with pytest.warns(UserWarning, match="Set STROP_LOCK"):
        assert is_free("alone")
    assert not (tmp_path / "elsewhere").exists()


def test_an_unusable_folder_gives_a_warning(folder):
    folder.touch()
    with pytest.warns(UserWarning, match="may disturb the timings. Set STROP_LOCK"):
        assert is_free("alone")


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:waiting for another run")
def test_a_tuner_that_never_gets_its_turn_times_nothing_and_ends(db):
    with held("shared"):
        result = strop.tune(convolutions((8, 3)), time=1, db=db, **QUICK)
    assert (result.trials, result.stopped) == (0, "time") and result.spent_s["wait"] > 0


@pytest.mark.system
@pytest.mark.filterwarnings("ignore:waiting for another run")
@pytest.mark.parametrize("work", ["profile", "forecast", "bench"])
def test_other_commands_wait_to_time(db, work):
    limit = {} if work == "forecast" else {"time": 0.05}
    ended = []
    thread = threading.Thread(target=lambda: ended.append(getattr(strop, work)(convolutions((8, 3)), db=db, **limit)))
    with held("shared"):
        thread.start()
        wait_until(lambda: not is_free("shared") or not thread.is_alive())
        time.sleep(0.1)
        assert thread.is_alive()
    thread.join()
    assert ended


LOGGING_TUNER = """
import json, sys, time
import strop
from strop.measure.process import Worker

log, call, inside = [], Worker.call, time.CLOCK_MONOTONIC
def logged(self, timeout, function, *args):
    start = time.clock_gettime(inside)
    try:
        return call(self, timeout, function, *args)
    finally:
        log.append((function.__name__, start, time.clock_gettime(inside)))
Worker.call = logged
print(flush=True)
sys.stdin.readline()
result = strop.tune(sys.argv[1], trials=12, tuner="random", seed=int(sys.argv[3]), db=sys.argv[2], threads=1)
print(json.dumps({"trials": result.trials, "spent": result.spent_s, "seconds": result.seconds, "log": log}))
"""


@pytest.mark.system
def test_four_tuners_lose_nothing_and_never_work_while_one_times(db, tmp_path):
    model = saved(convolutions((16, 3), (24, 1)), tmp_path / "model.onnx")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    tuners = [subprocess.Popen([sys.executable, "-c", LOGGING_TUNER, model, db, str(n)], **pipes) for n in range(4)]
    try:
        for tuner in tuners:
            tuner.stdout.readline()
        for tuner in tuners:
            print(file=tuner.stdin, flush=True)
        runs = [json.loads(tuner.communicate(timeout=300)[0]) for tuner in tuners]
    finally:
        for tuner in tuners:
            tuner.kill()
    assert [run["trials"] for run in runs] == [12] * 4 and len(list(strop.Database(db).trials())) == 48
    assert sqlite3.connect(db).execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    for run in runs:
        timings = [call for call in run["log"] if call[0] in ("time_kernels", "time_plans", "measure_peaks")]
        others = [call for other in runs if other is not run for call in other["log"]]
        assert timings and not [(a, b) for a in timings for b in others if a[1] < b[2] and b[1] < a[2]]
        assert sum(run["spent"].values()) <= run["seconds"]  # waiting is not counted twice
    assert any(run["spent"].get("wait") for run in runs)
