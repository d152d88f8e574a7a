"""Running an x86-64 library's object inside this Linux process, with mocks in the place of some of libc.

Objects for macOS run too: x86-64 calls alike on both systems, and LLVM's linker reads both formats.
"""

import ctypes
import mmap
import time
from ctypes import CFUNCTYPE, c_int, c_int64, c_void_p
from types import SimpleNamespace

import llvmlite.binding as llvm
import pytest
from portable import WINDOWS

LIBC = None if WINDOWS else ctypes.CDLL(None)

_SAME_ON_MACOS = ["memcpy", "munmap", "sched_yield", "snprintf", "strcmp", "pthread_create", "pthread_join"]
_SAME_ON_MACOS += [f"pthread_mutex_{name}" for name in ("init", "destroy", "lock", "unlock")]
_SAME_ON_MACOS += [f"pthread_cond_{name}" for name in ("init", "destroy", "wait", "broadcast")]
_MMAP = CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int, c_int, c_int, c_int64)
_CLOCK_GETTIME = CFUNCTYPE(c_int, c_int, c_void_p)
_FUNCTIONS = {
    "create": CFUNCTYPE(c_void_p, c_int),
    "run": CFUNCTYPE(c_int, c_void_p, c_void_p, c_void_p),
    "destroy": CFUNCTYPE(None, c_void_p),
}


@_MMAP
def _anonymous_mmap(start, size, protection, _, file, offset):
    return _MMAP(("mmap", LIBC))(start, size, protection, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, file, offset)


@_CLOCK_GETTIME
def _monotonic_clock(_, into):
    return _CLOCK_GETTIME(("clock_gettime", LIBC))(time.CLOCK_MONOTONIC, into)


@CFUNCTYPE(c_int)
def _no_such_setting():
    return -1


@CFUNCTYPE(c_int64, c_int)
def _a_gibibyte(name):
    return {29: 1 << 14, 200: 1 << 16}[name]  # _SC_PAGESIZE and _SC_PHYS_PAGES


def macos_functions():
    """Return what stands in for each function that Strop's code imports on macOS."""
    different = {"mmap": _anonymous_mmap, "clock_gettime": _monotonic_clock, "sysctlbyname": _no_such_setting}
    different["sysconf"] = _a_gibibyte
    return {name: LIBC[name] for name in _SAME_ON_MACOS} | different


def load_object(path, system, mocks):
    """Return `create`, `run` and `destroy` of the library `m`. `mocks` are C functions by name."""
    if WINDOWS:
        pytest.skip("Windows passes arguments otherwise, so it cannot run this code")
    prefix = "_" if system == "darwin" else ""
    imports = macos_functions() | mocks if system == "darwin" else mocks
    builder = llvm.JITLibraryBuilder().add_current_process().add_object_img(path.read_bytes())
    for name, function in imports.items():
        builder.import_symbol(prefix + name, ctypes.cast(function, c_void_p).value)
    for name in _FUNCTIONS:
        builder.export_symbol(f"{prefix}m_{name}")
    linked = builder.link(llvm.create_lljit_compiler(use_jit_link=True), "m")
    functions = {name: signature(linked[f"{prefix}m_{name}"]) for name, signature in _FUNCTIONS.items()}
    return SimpleNamespace(**functions, kept_alive=(linked, imports))
