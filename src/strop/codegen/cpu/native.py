"""Object code loaded into this process, and the state that one run of it needs."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Iterable, Sequence
from ctypes import c_int64, c_void_p
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from strop.codegen.program import Call
from strop.ir.loops import Array, round_up
from strop.system.forking import compiling
from strop.system.memory import address, allocate

_POOL_FUNCTIONS = {
    "strop_pool_bytes": ctypes.CFUNCTYPE(c_int64, c_int64),
    "strop_pool_start": ctypes.CFUNCTYPE(None, c_void_p, c_int64, c_void_p, c_int64, c_void_p),
    "strop_pool_stop": ctypes.CFUNCTYPE(None, c_void_p),
    "strop_run": ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_void_p),
}
_library_numbers = itertools.count()  # llvmlite never frees a name
_unused_trackers: list[Any] = []


@cache
def _linker() -> Any:
    """Return LLVM's JITLink, which puts all of an object's sections in one mapping.

    Code reaches its constants by short offsets. llvmlite's default linker maps the two separately, and aborts the
    process if they land too far apart, as they can on either side of a large array.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


class Library:
    """Linked objects, which stay loaded for as long as this lives."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        with compiling:
            builder = llvm.JITLibraryBuilder().add_current_process()
            for code in objects:
                builder.add_object_img(code)
            for symbol in symbols:
                builder.export_symbol(symbol)
            self._tracker = builder.link(_linker(), f"strop{next(_library_numbers)}")
        weakref.finalize(self, _unload, self._tracker).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])


def _unload(tracker: Any) -> None:
    """Under the lock that a fork waits for. A finaliser must not block, so it may leave its work to the next."""
    _unused_trackers.append(tracker)
    if compiling.acquire(blocking=False):
        try:
            while _unused_trackers:
                _unused_trackers.pop().close()
        finally:
            compiling.release()


def stage_symbols(calls: Iterable[Call]) -> list[str]:
    return [symbol for call in calls for symbol, _ in call.stages]


class CallTable:
    """Calls in the form that `strop_run` reads."""

    def __init__(self, calls: Sequence[Call], library: Library) -> None:
        stages: list[tuple[int, int, int, int]] = []
        arguments: list[tuple[int, int]] = []
        for call in calls:
            first = len(arguments)
            arguments += call.arguments
            stages += [(library[symbol], items, first, len(arguments)) for symbol, items in call.stages]
        self.library, self.stages = library, len(stages)
        self._tables = np.array(stages, np.int64), np.array(arguments, np.int64)
        self._header = np.array([address(self._tables[0]), len(stages), address(self._tables[1])], np.int64)
        self.address = address(self._header)


class Pool:
    """Threads and their scratch. It serves one run at a time."""

    symbols = tuple(_POOL_FUNCTIONS)

    def __init__(self, library: Library, threads: int, private_bytes: int, most_arguments: int) -> None:
        functions = {name: signature(library[name]) for name, signature in _POOL_FUNCTIONS.items()}
        stride = round_up(private_bytes, 4096)
        state, scratch = allocate(functions["strop_pool_bytes"](threads)), allocate(threads * stride)
        arguments = allocate(8 * most_arguments)
        self._state, self._run = address(state), functions["strop_run"]
        functions["strop_pool_start"](self._state, threads, address(scratch), stride, address(arguments))
        needed = (library, state, scratch, arguments)
        stop = weakref.finalize(self, _stop, functions["strop_pool_stop"], self._state, os.getpid(), needed)
        stop.atexit = False  # a daemon thread may still be in a run
        self.scratch = scratch

    def run(self, table: CallTable, regions: Any, clock: Array | None = None) -> None:
        """One native call, without the GIL. `clock` gets the nanoseconds before each stage and at the end."""
        self._run(self._state, table.address, regions, None if clock is None else address(clock))


def _stop(stop: Any, state: int, owner: int, needed: object) -> None:
    if os.getpid() == owner:  # a forked child has the memory but not the threads
        stop(state)
