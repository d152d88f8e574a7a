"""The pool's threads, Python's threads, and forks."""

import gc
import multiprocessing
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from portable import posix_only

import strop


def thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


@pytest.mark.parametrize("threads", [2, 3, 2 * os.cpu_count() + 5])
@pytest.mark.wine
def test_any_number_of_threads_gives_the_same_output(convnet, threads):
    path, feeds, want = convnet
    model = strop.load(path, threads=threads)
    for pause in [0, 0, 0.002] * 10:  # long enough for the workers to fall asleep
        np.testing.assert_array_equal(model.run(None, feeds)[0], want)
        time.sleep(pause)


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2"])
def test_a_bad_thread_count(convnet, threads):
    with pytest.raises(strop.InputError, match="is not a thread count"):
        strop.load(convnet[0], threads=threads)


@pytest.mark.wine
def test_several_python_threads_at_once(convnet):
    path, feeds, _ = convnet
    model = strop.load(path, threads=2)
    batches = [{name: x + np.float32(shift) for name, x in feeds.items()} for shift in range(8)]
    wanted = [model.run(None, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(lambda batch: model.run(None, batch), batches * 10)), wanted * 10)


def test_a_run_releases_the_gil(convnet):
    """With forced switches put off, another thread gets the GIL only if this one gives it up."""
    path, feeds, _ = convnet
    model, done, seen = strop.load(path, threads=1), threading.Event(), set()
    model.run(None, feeds)
    main = threading.get_ident()

    def watch():  # more than once, since NumPy and finalisers give the GIL up too
        while not done.wait(0.001):
            seen.add(sys._current_frames()[main].f_code.co_qualname)

    watcher = threading.Thread(target=watch)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        watcher.start()
        deadline = time.monotonic() + 10
        while "NativeProgram.run" not in seen and time.monotonic() < deadline:
            model.run(None, feeds)
    finally:
        sys.setswitchinterval(interval)
        done.set()
        watcher.join()
    assert "NativeProgram.run" in seen


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("busy", [False, True], ids=["idle", "during a run"])
@posix_only("forks")
def test_after_a_fork(convnet, busy):
    path, feeds, want = convnet
    model, done = strop.load(path, threads=2), threading.Event()
    model.run(None, feeds)

    def keep_running():
        while busy and not done.is_set():
            model.run(None, feeds)

    def in_child():
        for runner in (model, strop.load(path, threads=2)):
            np.testing.assert_array_equal(runner.run(None, feeds)[0], want)
        gc.collect()

    background = threading.Thread(target=keep_running)
    background.start()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    done.set()
    child.join(30)
    child.kill()
    background.join()
    assert child.exitcode == 0
    np.testing.assert_array_equal(model.run(None, feeds)[0], want)


@pytest.mark.skipif(sys.platform != "linux", reason="thread ids are stable only on Linux")
def test_workers_sleep_when_idle_and_end_with_their_model(convnet):
    path, feeds, _ = convnet
    model, before = strop.load(path, threads=4), thread_ids()
    model.run(None, feeds)
    workers = thread_ids() - before
    assert len(workers) == 3

    def cpu_seconds():
        return sum(t.user_time + t.system_time for t in psutil.Process().threads() if t.id in workers)

    time.sleep(0.1)
    start = cpu_seconds()
    time.sleep(0.4)
    assert cpu_seconds() - start < 0.03
    del model
    deadline = time.monotonic() + 5  # a thread stays listed for a moment after it has been joined
    while workers & thread_ids() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not workers & thread_ids()
