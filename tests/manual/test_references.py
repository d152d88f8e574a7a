"""The references leave nothing out, and the manual names no flag that is not there."""

import inspect
import re
import subprocess
import sys

import typer
from manual.pages import ROOT

import strop
from strop.cli import app
from strop.frontends.onnx.zoo import ARCHITECTURES

DOCS = ROOT / "docs"


def commands(group=None, path=""):
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} ")
        else:
            yield path + name, command


def flags(command):
    return {flag for parameter in command.params for flag in parameter.opts if flag.startswith("-")}


def missing(names, page, pattern=r"(?<![\w-]){}(?![\w-])"):
    text = (DOCS / page).read_text("utf-8")
    return [name for name in names if not re.search(pattern.format(re.escape(name)), text)]


def test_every_command_flag_variable_and_built_in_model_is_documented():
    assert missing([name for name, _ in commands()], "reference/cli.md", "`{}[` ]") == []
    assert missing({flag for _, command in commands() for flag in flags(command)}, "reference/cli.md") == []
    assert missing([f"zoo:{name}" for name in ARCHITECTURES], "reference/cli.md") == []
    source = "".join(path.read_text("utf-8") for path in (ROOT / "src/strop").rglob("*.py"))
    assert missing(set(re.findall(r'environ\S*"(STROP_\w+)"', source)), "reference/cli.md") == []


def test_every_flag_has_help():
    assert [(name, p.name) for name, command in commands() for p in command.params if not p.help] == []


def test_every_command_in_the_manual_has_its_flags():
    known = {name: flags(command) for name, command in commands()}
    for page in DOCS.rglob("*.md"):
        for name, rest in re.findall(r"(?m)(?:^|`)strop ((?:db )?[a-z]+)([^`\n#]*)", page.read_text("utf-8")):
            used = set(re.findall(r" (--?[a-z][\w-]*)", re.sub(r'"[^"]*"', "", rest)))
            assert used <= known[name], (page, name)


def test_every_public_name_and_argument_is_documented():
    assert missing(strop.__all__, "reference/python.md", r"(`|── |strop\.|(?m:^)){}\b") == []
    functions = [function for name in strop.__all__ if inspect.isfunction(function := getattr(strop, name))]
    arguments = {name for function in functions for name in inspect.signature(function).parameters}
    as_flags = {flag[2:].replace("-", "_") for flag in flags(dict(commands())["tune"])}
    assert missing(arguments - as_flags, "reference/python.md") == []


def test_the_index_leads_to_every_page():
    indexes = {page: page.read_text("utf-8") for page in DOCS.rglob("README.md")}
    listed = {
        (page.parent / link).resolve() for page, text in indexes.items() for link in re.findall(r"\]\((.*?)\)", text)
    }
    assert {page.resolve() for page in DOCS.rglob("*.md")} - listed == {(DOCS / "README.md").resolve()}


def test_the_architecture_names_every_package():
    names = [path.stem for path in (ROOT / "src/strop").iterdir() if path.suffix != ".typed" and path.name[0].isalpha()]
    assert missing(names, "architecture.md", "`{}`") == []


def test_help_imports_nothing_heavy():
    ran = subprocess.run([sys.executable, "-X", "importtime", "-m", "strop", "--help"], capture_output=True, text=True)
    imported = set(re.findall(r"(?m)^import time:.*\| +(\S+)$", ran.stderr))
    assert "Commands:" in ran.stdout and "..." not in ran.stdout.partition("Commands:")[2]
    assert {name.split(".")[1] for name in imported if name.startswith("strop.")} <= {"cli", "errors", "system"}
    heavy = {"jinja2", "llvmlite", "msgspec", "numpy", "onnx", "psutil", "rich", "sqlite3"}
    assert not heavy & {name.split(".")[0] for name in imported}
