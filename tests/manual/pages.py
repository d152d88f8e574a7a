"""Follows a page of the manual as a reader would, but with small budgets.

The blocks of a page are taken in order, in the current folder:

| Block | What happens |
|---|---|
| Any language, with `title="NAME"` | It is saved as the file NAME |
| `python` | It runs in this process. The blocks of a page share their variables |
| `sh` | Each command runs, and must succeed |
| Any other | Nothing. `blocks` returns them to a test that wants them |

`strop` commands run in this process, which saves a second of imports for each.
"""

import ast
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from portable import Stoppable
from typer.testing import CliRunner

import strop
from strop.cli import app

ROOT = Path(__file__).parent.parent.parent
DOCS = ROOT / "docs"

_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)
_ASSIGNMENT = re.compile(r"[A-Z_][A-Z0-9_]*=")
_SHORT_SECONDS = 0.05
_TIMING_COMMANDS = {"bench", "profile", "report"}
_TIMING_FUNCTIONS = {"bench", "profile", "write_report"}


class Printed(list):
    """What each command wrote to its standard output, in order. `names` has the variables of the Python blocks."""

    def __init__(self, names):
        super().__init__()
        self.commands = []
        self.names = names

    def by(self, text):
        """The output of the first command that has this text in it."""
        outputs = [output for line, output in zip(self.commands, self, strict=True) if text in line]
        assert outputs, f"no command has {text!r}"
        return outputs[0]


def page(name):
    return (DOCS / name).read_text("utf-8")


def section(text, heading):
    """The part of a page under this heading, with its subsections."""
    prose = _BLOCK.sub(lambda block: " " * len(block[0]), text)  # a comment in a block is no heading
    start = re.search(rf"^(#+) {re.escape(heading)}$", prose, re.MULTILINE)
    assert start, f"no heading {heading!r}"
    end = re.compile(rf"^#{{1,{len(start[1])}}} ", re.MULTILINE).search(prose, start.end())
    return text[start.start() : end.start() if end else None]


def blocks(text, language):
    return [block for own, _, block in _BLOCK.findall(text) if own == language]


def follow(text, trials, stand_ins=(), programs=(), names=None):
    """Run the blocks of a page, and return what its commands printed.

    Each `tune` gets `trials` in the place of its budget. `stand_ins` maps text in the blocks to its replacement.
    `programs` maps a program's name to a function, which is called with the arguments in the place of that program.
    `names` has variables for the Python blocks to start with.
    """
    assert not re.search(r"^[ >]+```(sh|python)", text, re.MULTILINE), "an indented block would not be run"
    printed = Printed({} if names is None else names)
    printed.names.setdefault("__name__", "__main__")
    with pytest.MonkeyPatch.context() as shell:
        for language, title, block in _BLOCK.findall(text):
            for real, stand_in in dict(stand_ins).items():
                block = block.replace(real, stand_in)
            if language == "python":
                block = _scaled_python(block, trials)
            if title:
                Path(title).write_text(block, "utf-8")
            elif language == "python":
                exec(block, printed.names)
            elif language == "sh":
                for line in block.replace("\\\n", " ").splitlines():
                    output = _type(line, trials, dict(programs), shell)
                    if output is not None:
                        printed.commands.append(line)
                        printed.append(output)
    return printed


def command(*arguments):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, (arguments, result.output)
    return result.stdout


def _type(line, trials, programs, shell):
    """Run one line. Return its output, or None if it only prepares the shell."""
    words = shlex.split(line, comments=True)
    if not words or words[:2] in (["pip", "install"], ["pip", "uninstall"]):  # test_install.py installs Strop
        return None
    if words[0] == "export":
        shell.setenv(*words[1].split("=", 1))
        return None
    if words[0] == "cd":
        shell.chdir(words[1])
        return None
    with pytest.MonkeyPatch.context() as for_this_line:
        while _ASSIGNMENT.match(words[0]):
            for_this_line.setenv(*words.pop(0).split("=", 1))
        program, *arguments = words
        if program in programs:
            return programs[program](*arguments) or ""
        if program not in ("strop", "python"):
            if not shutil.which(program) and "/" not in program:
                pytest.skip(f"needs {program}")
            return _output_of(line, shell=True)
        assert "$" not in line, "a reader's shell may lack the variable, or split it otherwise"
        if program == "python":
            return _output_of([sys.executable, *arguments])
        if "press Ctrl-C" in line:
            return _interrupted(arguments)
        return command(*_scaled_command(arguments, trials))


def _output_of(program, shell=False):
    return subprocess.run(
        program, shell=shell, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    ).stdout


def _scaled_command(arguments, trials):
    if arguments[0] == "tune":
        return [*_without("--time", _without("--trials", arguments)), "--trials", str(trials)]
    if arguments[0] in _TIMING_COMMANDS:
        return [*_without("--time", arguments), "--time", str(_SHORT_SECONDS)]
    return arguments


def _without(flag, arguments):
    if flag not in arguments:
        return arguments
    at = arguments.index(flag)
    return [*arguments[:at], *arguments[at + 2 :]]


def _scaled_python(source, trials):
    tree = ast.parse(source)
    for call in ast.walk(tree):
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute):
            continue
        if call.func.attr == "tune":
            budget = ast.keyword("trials", ast.Constant(trials))
        elif call.func.attr in _TIMING_FUNCTIONS:
            budget = ast.keyword("time", ast.Constant(_SHORT_SECONDS))
        else:
            continue
        call.keywords = [keyword for keyword in call.keywords if keyword.arg not in ("time", "trials")] + [budget]
    return ast.unparse(tree)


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
