import subprocess
import sys

from strop.report.peers.worker import time_runs


def test_a_turn_has_one_run_at_least_and_a_limit():
    assert len(time_runs(lambda: None, 0)) == 1
    assert len(time_runs(lambda: None, 60, limit=5)) == 5


def test_a_process_that_keeps_burning_is_not_taken_for_idle():
    script = (
        "import itertools, time\n"
        "from strop.report.peers.worker import wait_until_idle\n"
        "wait_until_idle()\n"
        "print('idle')\n"
        "time.process_time = itertools.count().__next__\n"
        "wait_until_idle(0.05)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "idle\n"
    assert "still busy 0.05 s after a run" in done.stderr
