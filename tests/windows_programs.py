"""Building C programs for Windows with Zig, and running them there or under Wine."""

import os
import sys
from pathlib import Path

import pytest
from c_programs import STRICT, execute, needs

TARGET = "avx2-windows"
ZIG = [sys.executable, "-m", "ziglang"]
ZIG_CC = [*ZIG, "cc", "-target", "x86_64-windows-gnu", "-s"]
_START = Path(__file__).parent / "export/windows_start.c"
_PREFIX = Path(os.environ.get("STROP_WINE", Path(__file__).parents[1] / "build/wine")).absolute() / "prefix"


def launcher():
    """What precedes a program in a command. This skips the test where no program for Windows can be built and run."""
    pytest.importorskip("ziglang")
    if sys.platform == "win32":
        return []
    needs("wine")
    if not (_PREFIX / "ready").exists():
        pytest.skip("Wine has no prefix yet; `make test-wine` makes one")
    return ["env", f"WINEPREFIX={_PREFIX}", "WINEDEBUG=-all", "LC_ALL=C.UTF-8", "wine"]


def compiled(folder, source):
    """`source` is a path, or C itself. Returns the object's name."""
    if isinstance(source, str):
        (folder / "main.c").write_text(source)
        source = folder / "main.c"
    output = f"{source.stem}.obj"
    flags = ["-std=c99", *STRICT, "-O1", "-UNDEBUG", "-D__USE_MINGW_ANSI_STDIO=0", "-I."]
    execute(folder, *ZIG_CC, *flags, "-c", source, "-o", output)
    return output


def linked(folder, output, *inputs):
    execute(folder, *ZIG_CC, "-nostdlib", *inputs, "-lkernel32", "-lucrtbase", "-o", output)
    return folder / output


def build(folder, source, *libraries):
    """Return the command that runs the program. Its standard streams are binary."""
    start = launcher()
    objects = [compiled(folder, source), compiled(folder, _START)]
    flags = "-Wl,--subsystem,console,--entry,mainCRTStartup"
    return [*start, linked(folder, "program.exe", flags, *objects, *libraries)]
