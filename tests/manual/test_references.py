"""The generated references are up to date and their examples run, and the manual names no flag that is not there."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from manual.pages import DOCS, ROOT, follow, page
from references import command_line, operators, python_interface
from references.command_line import commands

import strop
from strop.frontends.onnx.zoo import ARCHITECTURES

STALE = "run `make references`"


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def missing(names, page_name):
    text = page(page_name)
    return [name for name in names if f"`{name}`" not in text]


def test_the_page_on_the_command_line_is_up_to_date():
    assert page("reference/cli.md") == command_line.page(), STALE


def test_the_page_on_python_is_up_to_date():
    assert page("reference/python.md") == python_interface.page(), STALE


def test_the_page_on_operators_is_up_to_date():
    assert operators.converted() in page("reference/operators.md"), STALE
    if not operators.has_pinned_onnx():
        pytest.skip("the rest of the page lists the operators of the onnx release in constraints.txt")
    assert page("reference/operators.md") == operators.page(), STALE


@pytest.mark.system
def test_the_examples_in_the_help_texts(reader):
    printed = follow(page("reference/cli.md"), 2, {"zoo:resnet18": "zoo:tiny"})
    assert len(printed) == sum("Example:" in command.help for _, command in commands())
    assert [output.shape for output in np.load("outputs.npz").values()] == [(1, 10)]
    assert list(strop.Database("other.db").trials())


@pytest.mark.system
def test_the_examples_in_the_docstrings(reader, capsys):
    follow(page("reference/python.md"), 2)
    assert "[('x', [1, 3, 32, 32])]" in capsys.readouterr().out
    assert Path("tiny.h").exists()
    assert {task.op for task in strop.tasks("convolutions.json")} == {"conv"}


def test_every_variable_and_built_in_model_is_documented():
    assert missing([f"zoo:{name}" for name in ARCHITECTURES], "reference/cli.md") == []
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src/strop").rglob("*.py"))
    assert missing(set(re.findall(r'environ\S*"(STROP_\w+)"', source)), "reference/environment.md") == []


def test_every_command_in_the_manual_has_its_flags():
    known = {name: flags(command) for name, command in commands()}
    for path in DOCS.rglob("*.md"):
        for name, rest in re.findall(r"(?m)(?:^|`)strop ((?:db )?[a-z]+)([^`\n#]*)", path.read_text("utf-8")):
            used = set(re.findall(r" (--?[a-z][\w-]*)", re.sub(r'"[^"]*"', "", rest)))
            assert used <= known[name], (path, name)


def test_the_architecture_names_every_package():
    names = [path.stem for path in (ROOT / "src/strop").iterdir() if path.suffix != ".typed" and path.name[0].isalpha()]
    assert missing(names, "architecture.md") == []


def test_help_imports_nothing_heavy():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "strop", "--help"], capture_output=True, text=True)
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", ran.stderr))
    assert "Commands:" in ran.stdout and "..." not in ran.stdout.partition("Commands:")[2]
    assert {name.split(".")[1] for name in imported if name.startswith("strop.")} <= {"cli", "errors", "system"}
    heavy = {"jinja2", "llvmlite", "msgspec", "numpy", "onnx", "psutil", "rich", "sqlite3"}
    assert not heavy & {name.split(".")[0] for name in imported}
