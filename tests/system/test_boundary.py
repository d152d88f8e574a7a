"""Only `strop.system` calls or detects the operating system. import-linter covers whole modules, and this the rest."""

import ast
import re
from pathlib import Path

import pytest

import strop

SOURCE = Path(strop.__file__).parent
# The parts of `os` that mean the same on every system.
PORTABLE = {"environ", "fsdecode", "fsencode", "fspath", "getpid", "path", "PathLike", "sep", "urandom"}
PORTABLE |= {"access", "W_OK", "devnull", "fstat", "link", "listdir", "stat_result", "strerror", "utime", "walk"}
FORBIDDEN = {"sys.platform", "ctypes.CDLL", "ctypes.cdll", "ctypes.WinDLL", "ctypes.windll"}


def dotted_names(node):
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return [(node.value.id, node.attr)]
    if isinstance(node, ast.ImportFrom):
        return [(node.module, alias.name) for alias in node.names]
    return []


def uses_of_the_system(text):
    found = []
    for node in ast.walk(ast.parse(text)):
        for module, name in dotted_names(node):
            if f"{module}.{name}" in FORBIDDEN or (module == "os" and name not in PORTABLE):
                found.append(f"{module}.{name}")
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and re.match("/(proc|sys)/", node.value):
            found.append(node.value)
    return found


@pytest.mark.parametrize("text", ["sys.platform", "from sys import platform", "os.fork()", "open('/proc/cpuinfo')"])
def test_a_use_is_noticed(text):
    assert uses_of_the_system(text)


def test_no_other_package_uses_the_system():
    # Code that is generated for a target uses that target's system, and does not run in this process.
    exempt = [SOURCE / "system", SOURCE / "codegen/cpu/systems"]
    files = [path for path in SOURCE.rglob("*.py") if not any(map(path.is_relative_to, exempt))]
    uses = {str(path.relative_to(SOURCE)): uses_of_the_system(path.read_text("utf-8")) for path in files}
    assert {name: found for name, found in uses.items() if found} == {}
