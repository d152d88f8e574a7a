"""Ending a run early: by the `terminate` of its options, and by signals."""

import ctypes
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from portable import WINDOWS, Stoppable
from runtime.flow_models import compiled, model_of

import strop
from strop.codegen.cpu.native import LoadedObjects
from strop.codegen.cpu.pool import strop_pool_interrupt
from strop.ir.host import OK, STOPPED
from strop.report.peers import worker
from strop.runtime import time_limit

FOREVER = np.array(2**40 - 1)
HALVING = """
    halving (float[64] x, int64 count) => (float[64] y) <float half = {0.5}> {
        y = Loop(count, "", x) <body = turn (int64 i, bool on, float[64] old) => (bool next, float[64] new) {
            next = Identity(on)
            new = Mul(old, half)
        }>
    }
"""
IDLING = """
    idling (float[64] x, int64 count) => (float[64] y) {
        y = Loop(count, "", x) <body = turn (int64 i, bool on, float[64] old) => (bool next, float[64] new) {
            next = Identity(on)
            new = Identity(old)
        }>
    }
"""
X = np.ones(64, np.float32)


class Impatient:
    """Options that ask to stop as soon as they are read in the middle of a run."""

    def __init__(self, patience=1):
        self.reads = 0
        self._patience = patience

    @property
    def terminate(self):
        self.reads += 1
        return self.reads > self._patience


@pytest.fixture(scope="module")
def halving():
    return compiled(HALVING, threads=2)


def assert_still_halves(model, options=None):
    np.testing.assert_array_equal(model.run(None, {"x": X, "count": 3}, options)[0], X / 8)


@pytest.mark.parametrize("make_options", [onnxruntime.RunOptions, SimpleNamespace])
def test_another_thread_ends_an_endless_loop(halving, make_options):
    options = make_options()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(strop.StoppedError, match="terminate"):
        halving.run(["y"], {"x": X, "count": FOREVER}, options)
    with pytest.raises(strop.StoppedError):
        assert_still_halves(halving, options)
    assert_still_halves(halving)
    options.terminate = False
    assert_still_halves(halving, options)


def test_a_run_off_the_main_thread_is_asked_again_and_again(halving):
    options = Impatient(patience=3)
    with ThreadPoolExecutor(1) as executor:
        stopped = executor.submit(halving.run, None, {"x": X, "count": FOREVER}, options)
        assert_still_halves(halving)
        assert isinstance(stopped.exception(), strop.StoppedError) and options.reads == 4


@pytest.mark.system
def test_measuring_an_endless_loop_ends(halving, monkeypatch, tmp_path):
    monkeypatch.setattr(time_limit, "LONGEST_RUN_SECONDS", 0.2)
    monkeypatch.setattr(worker, "_HUNG_SECONDS", 3)
    feeds = {"x": X, "count": FOREVER}
    with pytest.raises(strop.StoppedError, match="did not end within"):
        strop.profile(model_of(HALVING), inputs=feeds, threads=1, db=tmp_path / "tuning.db")
    halving.save(tmp_path / "halving.strop")
    with pytest.raises(strop.StropError, match="did not answer within"):
        strop.bench(tmp_path / "halving.strop", inputs=feeds, threads=1)


def test_a_loop_that_launches_nothing():
    model = compiled(IDLING)
    with pytest.raises(strop.StoppedError):
        model.run(None, {"x": X, "count": FOREVER}, Impatient())
    np.testing.assert_array_equal(model.run(None, {"x": X, "count": 5})[0], X)


@pytest.mark.parametrize("threads", [1, pytest.param(3, marks=pytest.mark.system)])
def test_one_kernel_that_would_take_minutes(threads):
    """On one thread its default schedule has very few items, so the kernel itself must ask."""
    text = "slow (float[1, 1, 2000, 2000] x, float[1, 1, 999, 999] w) => (float[1, 1, ?, ?] y) { y = Conv(x, w) }"
    model = compiled(text, threads)
    feeds = {x.name: np.zeros(x.shape, np.float32) for x in model.get_inputs()}
    options = Impatient(patience=3)  # more questions than there are such items
    with pytest.raises(strop.StoppedError):
        model.run(None, feeds, options)


@pytest.mark.system
def test_a_long_recurrence():
    model = compiled("""
        slow (float[steps, 1, 1] x, float[1, 2048, 1] w, float[1, 2048, 2048] r) => (float[1, 1, 2048] last) {
            all, last = RNN<hidden_size = 2048>(x, w, r)
        }
    """)
    feeds = {"w": np.full((1, 2048, 1), 0.5, np.float32), "r": np.zeros((1, 2048, 2048), np.float32)}
    options = Impatient(patience=3)  # so that the product of the inputs is over
    with pytest.raises(strop.StoppedError):
        model.run(None, feeds | {"x": np.ones((10_000, 1, 1), np.float32)}, options)
    np.testing.assert_allclose(model.run(None, feeds | {"x": np.ones((40, 1, 1), np.float32)})[0], np.tanh(0.5), 1e-6)


@pytest.mark.system
def test_suppression_among_very_many_boxes():
    model = compiled("""
        slow (float[1, n, 4] boxes, float[1, 1, n] scores) => (int64[?, 3] kept) <int64 most = {1000000}> {
            kept = NonMaxSuppression(boxes, scores, most)
        }
    """)
    boxes = np.arange(0, 600_000, 2, dtype=np.float32)[None, :, None] + np.float32([0, 0, 1, 1])
    with pytest.raises(strop.StoppedError):
        model.run(None, {"boxes": boxes, "scores": boxes[None, :, :, 0]}, Impatient(patience=3))
    assert len(model.run(None, {"boxes": boxes[:, :50], "scores": boxes[None, :, :50, 0]})[0]) == 50


def test_a_request_to_the_pool_stops_one_run():
    model = compiled("twice (float[64] x) => (float[64] y) { y = Add(x, x) }")
    model.run(None, {"x": X})
    (workspace,) = model._workspaces.idle
    code = LoadedObjects(model._program.objects[:1], [strop_pool_interrupt.name])
    interrupt = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(code[strop_pool_interrupt.name])
    main = model._loaded_program._main
    interrupt(workspace.pool_address, 1)
    assert [main.call(workspace.pool_address, None, None) for _ in range(2)] == [STOPPED, OK]
    interrupt(workspace.pool_address, 1)
    interrupt(workspace.pool_address, 0)
    np.testing.assert_array_equal(model.run(None, {"x": X})[0], 2 * X)


CHILD = """
import signal, sys, threading
import numpy as np, strop

model = strop.load(sys.argv[1])
x = np.ones(64, np.float32)

def report(*_):
    print("handled", model.run(None, {"x": x, "count": 1})[0][0], flush=True)

def leave(*_):
    sys.exit(7)

class Options:
    reads = 0
    @property
    def terminate(self):
        self.reads += 1
        if self.reads == 2:
            print("running", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)
if sys.platform != "win32":
    signal.signal(signal.SIGUSR1, report)
    signal.signal(signal.SIGTERM, leave)
try:
    model.run(None, {"x": x, "count": 2**40 - 1}, Options())
except KeyboardInterrupt:
    print("interrupted", model.run(None, {"x": x, "count": 2})[0][0], flush=True)
if sys.platform == "win32":
    signal.signal(signal.SIGINT, leave)
threading.Timer(0.2, print, ["running"], {"flush": True}).start()
model.run(None, {"x": x, "count": 2**40 - 1})
"""


@pytest.mark.wine
def test_signals_reach_their_handlers_in_the_middle_of_a_run(halving, tmp_path):
    halving.save(tmp_path / "halving.strop")
    command = [sys.executable, "-c", CHILD, tmp_path / "halving.strop"]
    with Stoppable(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout.readline() == "running\n"
            if not WINDOWS:
                child.send_signal(signal.SIGUSR1)
                assert child.stdout.readline() == "handled 0.5\n"
            child.stop("ctrl-c")
            assert child.stdout.readline() == "interrupted 0.25\n"
            assert child.stdout.readline() == "running\n"
            child.stop("ctrl-c" if WINDOWS else "terminate")
            assert (child.wait(30), child.stderr.read()) == (7, "")
        finally:
            child.kill()
