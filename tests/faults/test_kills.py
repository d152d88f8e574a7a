"""Kills at random moments. STROP_SOAK=10 makes 50 of them."""

import json
import os
import random
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from uuid import uuid4

import psutil
import pytest
from draws import draws
from networks import convolutions, saved, wait_until
from portable import Stoppable

import strop

pytestmark = pytest.mark.system

# The command, but it notes each trial that it takes for finished, and can be held at a stage.
WITNESSED = """
import os, sys, time
from strop.cli import main, progress
from strop.measure.labs.local import LocalLab
from strop.tuning.variant_search import VariantSearch

log, record, show = os.open(sys.argv.pop(1), os.O_WRONLY), VariantSearch.record, progress.ProgressDisplay.__call__
def noted(self, outcomes):
    trials = record(self, outcomes)
    os.write(log, "".join(f"trial {trial.variant} {trial.code}\\n" for trial in trials).encode())
    return trials
def pause(where):
    os.write(log, f"at {where}\\n".encode())
    if where in os.environ["HOLD"]:
        time.sleep(600)
VariantSearch.record, close = noted, LocalLab.close
progress.ProgressDisplay.__call__ = lambda self, now: (show(self, now), now.subject and pause(now.stage))
LocalLab.close = lambda self: (pause("closing"), close(self))
main()
"""


class Tuner:
    def __init__(self, folder, db, *options, hold=""):
        self.log, self.db, self.mark = folder / f"{uuid4().hex}.log", db, uuid4().hex
        self.log.touch()
        model = saved(convolutions((16, 3), (24, 1), (32, 3)), folder / "model.onnx")
        self.process = Stoppable(
            [sys.executable, "-c", WITNESSED, self.log, "tune", model, "--db", db, "--json", *options],
            env=os.environ | {"HOLD": hold, "MARK": self.mark},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def reach(self, text):
        wait_until(lambda: text in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()[1]

    def finished(self):
        return {tuple(line.split(" ")[1:]) for line in self.log.read_text().splitlines() if line.startswith("trial")}

    def survivors(self):
        """Found by their environment, since orphans are nobody's children."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if "strop.measure.worker" in process.cmdline() and process.environ().get("MARK") == self.mark:
                    yield process

    def end(self, how):
        """Check all that must hold after any end, and return what it printed."""
        try:
            self.process.stop(how)
            printed, said = self.process.communicate(timeout=60)
        finally:
            self.process.kill()
        wait_until(lambda: not list(self.survivors()), seconds=30)
        assert self.finished() <= {(trial.variant, trial.code) for trial in strop.Database(self.db).trials()}
        with closing(sqlite3.connect(self.db)) as connection:
            assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
            assert not connection.execute("PRAGMA foreign_key_check").fetchall()
        if how == "kill":
            return None
        assert self.process.returncode == 130 and "Traceback" not in said, said
        assert said.count("Interrupted") == 1 and json.loads(printed)["stopped"] == "interrupted"
        return json.loads(printed), said


@pytest.fixture(scope="module")
def one_db(tmp_path_factory):
    """Each run carries on from the wreck of the last."""
    return tmp_path_factory.mktemp("kills") / "tuning.db"


@draws(5)
def test_a_run_ends_cleanly_at_any_moment(one_db, tmp_path, seed):
    chance, how = random.Random(seed), ("kill", "ctrl-c", "kill", "terminate")[seed % 4]
    db = tmp_path / "new.db" if seed % 5 == 0 else one_db
    tuner = Tuner(tmp_path, db, "--time", "5m", "--space", "wide", "--tuner", "random", "--seed", str(seed))
    if db is one_db:
        tuner.reach("trial" if seed % 3 else "at reading")
    else:
        wait_until(db.exists)  # while it is made, and the workers start
    time.sleep(chance.random() ** 2)
    if ending := tuner.end(how):
        assert abs(ending[0]["trials"] - len(tuner.finished())) <= 4  # the round that was being stored


@pytest.mark.parametrize(("stage", "is_repeated"), [("reading", False), ("checking", True)])
def test_ctrl_c_tells_what_was_gained(db, tmp_path, stage, is_repeated):
    tuner = Tuner(tmp_path, db, "--trials", "6", hold=stage + " closing" * is_repeated)
    tuner.reach(f"at {stage}")
    assert wait_until(lambda: list(tuner.survivors()))
    if is_repeated:  # the second comes while it tidies up
        tuner.process.stop("ctrl-c")
        tuner.reach("at closing")
    result, said = tuner.end("ctrl-c")
    assert (result["stage"], result["trials"]) == (stage, len(tuner.finished()))
    if stage == "checking":
        assert "after 6 trials, kernels" in said and result["before_s"] > 0 and result["best_s"] > 0
