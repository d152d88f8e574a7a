"""Damaged files of every kind are refused cleanly, or do no harm. STROP_SOAK=N tries N times as many."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from portable import posix_only


@pytest.mark.system
@posix_only("timer of processor time")
def test_damaged_files(tmp_path):
    command = [sys.executable, "-m", "faults.fuzzer", tmp_path, os.environ.get("STROP_SOAK") or "1"]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert result.returncode == 0, f"the files are in {tmp_path}\n{result.stdout}{result.stderr}"
