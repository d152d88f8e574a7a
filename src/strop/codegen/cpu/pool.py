"""The thread pool's object code. `pool.ll` describes how it works."""

from functools import cache
from importlib.resources import files
from string import Template

from strop.codegen.cpu.machine import object_code
from strop.targets import Target

_PAUSE = {
    "x86_64": ("declare void @llvm.x86.sse2.pause()", "call void @llvm.x86.sse2.pause()"),
    "aarch64": ("declare void @llvm.aarch64.hint(i32)", "call void @llvm.aarch64.hint(i32 1)"),
}
# CLOCK_MONOTONIC, and for macOS CLOCK_UPTIME_RAW, since its CLOCK_MONOTONIC counts only whole microseconds.
_MONOTONIC_CLOCK = {"linux": 1, "darwin": 8}


@cache
def pool_object(target: Target) -> bytes:
    declare_pause, pause = _PAUSE[target.architecture]
    source = Template(files(__package__).joinpath("pool.ll").read_text())
    clock = _MONOTONIC_CLOCK[target.system]
    text = source.substitute(triple=target.triple, declare_pause=declare_pause, pause=pause, clock=clock)
    return object_code(text, target)
