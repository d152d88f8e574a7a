"""Runs the code blocks of a page, as a reader would type them but with small budgets.

`strop` commands run in this process, which saves a second of imports for each.
"""

import os
import re
import shlex
import subprocess
import sys
import time
from pathlib import Path

from portable import Stoppable
from typer.testing import CliRunner

import strop
from strop.cli import app

ROOT = Path(__file__).parent.parent.parent
_SHORT = ["--time", "0.05"]


def follow(page, trials, stand_ins=()):
    """What each command printed. `tune` gets `trials` in the place of its time, and `stand_ins` replace text."""
    printed = []
    names = {}
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", page, re.DOTALL):
        for real, stand_in in dict(stand_ins).items():
            block = block.replace(real, stand_in)
        if language == "python":
            exec(re.sub(r"\btime=\d+", f"trials={trials}", block), names)
            continue
        for line in block.splitlines():
            assert "$" not in line, "a reader's shell may lack the variable, or split it otherwise"
            words = shlex.split(line, comments=True)
            if words[0] == "python":
                subprocess.run([sys.executable, *words[1:]], check=True)
            elif "press Ctrl-C" in line:
                printed.append(_interrupted(words[1:]))
            elif words[:2] != ["pip", "install"]:  # test_install.py does that
                assert words[0] == "strop", line
                printed.append(command(*_scaled(words[1:], trials)))
    return printed


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)
    return result.stdout


def _scaled(arguments, trials):
    if arguments[0] == "forecast" or "--time" not in arguments:  # a forecast's time is not spent
        return arguments
    at = arguments.index("--time")
    return [*arguments[:at], *(["--trials", str(trials)] if arguments[0] == "tune" else _SHORT), *arguments[at + 2 :]]


def _trials_on_record():
    return sum(1 for _ in strop.Database().trials()) if os.path.exists(os.environ["STROP_DB"]) else 0


def _interrupted(arguments):
    before = _trials_on_record()
    with Stoppable([sys.executable, "-m", "strop", *arguments], stderr=subprocess.PIPE, text=True) as tuner:
        try:
            while tuner.poll() is None and _trials_on_record() == before:
                time.sleep(0.1)
            tuner.stop("ctrl-c")
            said = tuner.communicate(timeout=120)[1]
        finally:
            tuner.kill()
    assert tuner.returncode == 130, said
    return said
