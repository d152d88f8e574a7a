"""Whatever ends a run, its trials are kept and its workers go."""

import json
import sqlite3
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
from networks import cli, cli_json, command, wait_until
from portable import Stoppable, is_gone

import strop

pytestmark = pytest.mark.system


def keys(db):
    return [(t.variant, json.dumps(t.schedule, sort_keys=True)) for t in strop.Database(db).trials()]


@pytest.mark.parametrize(
    "how", [pytest.param("kill", marks=pytest.mark.wine), pytest.param("ctrl-c", marks=pytest.mark.wine), "terminate"]
)
def test_the_same_command_carries_on(db, how):
    with Stoppable(command("tune", "zoo:tiny", "--time", "5m", "--db", db), stderr=subprocess.PIPE, text=True) as tuner:
        try:
            wait_until(lambda: len(keys(db)) >= 12)
            exported = [json.loads(line) for line in cli("db", "export", "--db", db).stdout.splitlines()]
            workers = psutil.Process(tuner.pid).children(recursive=True)
            tuner.stop(how)
            _, said = tuner.communicate(timeout=30)
        finally:
            tuner.kill()
    assert workers
    wait_until(lambda: all(map(is_gone, workers)), seconds=10)
    if how != "kill":
        assert tuner.returncode == 130
        assert "Interrupted after" in said and "Traceback" not in said

    kept = keys(db)
    assert [(line["variant"], json.dumps(line["schedule"], sort_keys=True)) for line in exported] == kept[
        : len(exported)
    ]
    assert len(exported) >= 12 and all(line["status"] == "ok" and line["seconds"] > 0 for line in exported)
    assert sqlite3.connect(db).execute("PRAGMA integrity_check").fetchall() == [("ok",)]

    assert cli_json("tune", "zoo:tiny", "--trials", 10, "--db", db)["trials"] == 10
    after = keys(db)
    assert after[: len(kept)] == kept
    assert len(set(after)) == len(after) == len(kept) + 10


HANGING = """
import sys
sys.path.insert(0, sys.argv[1])
import networks, planted, strop
from strop.codegen.cpu.back_end import CpuBackEnd
planted.Planted.choices = classmethod(lambda cls, workload: {"fault": ["hangs"]})
CpuBackEnd.templates = (planted.Planted, CpuBackEnd.automatic_template)
strop.tune(networks.convolutions((16, 3)), trials=1, timeout=600, db=sys.argv[2])
"""


def test_a_worker_inside_a_hung_kernel_ends_with_the_tuner(db, tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(HANGING)
    with subprocess.Popen([sys.executable, script, Path(__file__).parent.parent, db]) as tuner:
        try:
            children = partial(psutil.Process(tuner.pid).children, recursive=True)
            wait_until(lambda: any(child.cpu_times().user > 2.5 for child in children()))
            workers = children()
        finally:
            tuner.kill()
    wait_until(lambda: all(map(is_gone, workers)), seconds=10)
    assert keys(db) == []
