"""The script that fits the estimates' constants."""

import subprocess
import sys
from pathlib import Path

import pytest

import strop

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "fit_estimates.py"

pytestmark = pytest.mark.system


def run(*arguments):
    return subprocess.run([sys.executable, SCRIPT, *arguments], capture_output=True, text=True, check=False)


def test_it_fits_to_a_tuning_database_and_reports_on_other_data(tmp_path):
    database = tmp_path / "records.db"
    strop.tune("zoo:tiny", trials=80, db=database)
    result = run("fit", database)
    assert result.returncode == 0, result.stderr
    assert "\nLOAD = " in result.stdout
    assert result.stdout.count("held out") == 2


def test_it_times_the_kernels_that_a_constant_changes():
    result = run("gains", "zoo:tiny", "--threads", "1", "--without", "LOAD", "LOAD_STALL", "LOOP_TURN")
    assert result.returncode == 0, result.stderr
    _, names, changed, worst_model, *_ = result.stdout.splitlines()[-1].split("|")
    assert names.strip() == "LOAD, LOAD_STALL, LOOP_TURN"
    assert int(changed) > 0
    assert "zoo:tiny on 1" in worst_model


def test_a_file_that_is_no_recording_is_refused_without_a_traceback(tmp_path):
    (tmp_path / "spaces.json").write_text("[]")
    result = run("fit", tmp_path / "spaces.json")
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
