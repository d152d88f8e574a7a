import ctypes
import gc
import os
import shutil
import signal

import pytest
from portable import WINDOWS

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell makes its background jobs ignore Ctrl-C, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if WINDOWS:
    ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
# Many tests build kernels without `strop.compile`, which collects garbage less often. Python's 700 cost them a tenth.
gc.set_threshold(200_000)


@pytest.fixture(scope="session", autouse=True)
def _private_files(tmp_path_factory):
    """No test may read or change the user's own records or cached kernels."""
    of_this_process = tmp_path_factory.getbasetemp()
    of_all_processes = of_this_process.parent if "PYTEST_XDIST_WORKER" in os.environ else of_this_process
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STROP_DB", str(tmp_path_factory.mktemp("records") / "unused.db"))
        patch.setenv("STROP_CACHE", str(of_all_processes / "kernel-cache"))
        patch.setenv("STROP_LOCK", str(tmp_path_factory.mktemp("lock")))  # nor wait for another process's tests
        yield


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuning.db"


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed: run make env")
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        pytest.skip("Chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        # Playwright's own flags turn off the sandbox, background networking, updates and sync.
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


def pytest_collection_modifyitems(config, items):
    """Leave out what only Windows can run, so that a skip means a missing program or feature."""
    if not WINDOWS:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("windows")])
        items[:] = [item for item in items if not item.get_closest_marker("windows")]


def pytest_collection_finish():
    """Strop collects garbage after each model that it surveys, and would walk through all the tests each time."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def _frozen_survivors():
    """The same goes for what earlier tests have imported and cached, which grows to millions of objects."""
    gc.collect()
    gc.freeze()
