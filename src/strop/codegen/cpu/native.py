"""Object code that is loaded into this process: kernels, a host function, and the thread pool."""

import itertools
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_int64, c_void_p
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from strop.codegen.cpu.pool import (
    POOL_FUNCTIONS,
    strop_pool_create,
    strop_pool_free,
    strop_pool_stop,
    strop_pool_time,
    strop_pool_watch,
)
from strop.codegen.cpu.windows_image import WindowsImage
from strop.ir.dtypes import INDEX, POINTER, DType
from strop.ir.functions import Routine
from strop.ir.host import MAIN
from strop.ir.loops import Array
from strop.system.forking import compiling
from strop.system.host import SYSTEM, request_matrix_unit
from strop.system.memory import address

_C_TYPES: dict[DType | None, Any] = {None: None, INDEX: c_int64, POINTER: c_void_p}
_MAIN_TYPE = CFUNCTYPE(c_int64, c_void_p, c_void_p, c_void_p)
_HOOK_TYPE = CFUNCTYPE(c_int64)
_library_numbers = itertools.count()  # llvmlite never frees a name
_unused_trackers: list[Any] = []


@cache
def _linker() -> Any:
    """Return LLVM's JITLink, which puts all of an object's sections in one mapping.

    Code reaches its constants by short offsets. llvmlite's default linker maps the two separately, and aborts the
    process if they land too far apart, as they can on either side of a large array.
    """
    request_matrix_unit()  # a worker runs kernels for a target that another process has detected
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def _linked_by_llvm(objects: Iterable[bytes], symbols: Iterable[str]) -> Any:
    with compiling:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for code in objects:
            builder.add_object_img(code)
        for symbol in symbols:
            builder.export_symbol(symbol)
        return builder.link(_linker(), f"strop{next(_library_numbers)}")


class LoadedObjects:
    """Linked objects, which stay loaded for as long as this lives."""

    def __init__(self, objects: Iterable[bytes], symbols: Iterable[str]) -> None:
        self._tracker = WindowsImage(objects, symbols) if SYSTEM == "windows" else _linked_by_llvm(objects, symbols)
        weakref.finalize(self, _unload, self._tracker).atexit = False

    def __getitem__(self, symbol: str) -> int:
        return int(self._tracker[symbol])


def _unload(tracker: Any) -> None:
    """Unload under the lock that a fork waits for. A finaliser must not block, so it may leave that to the next."""
    _unused_trackers.append(tracker)
    if compiling.acquire(blocking=False):
        try:
            while _unused_trackers:
                _unused_trackers.pop().close()
        finally:
            compiling.release()


class LoadedMain:
    """A host function, and the kernels that it launches."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        self._code = LoadedObjects(objects, [MAIN])
        self.call = _MAIN_TYPE(self._code[MAIN])  # takes the pool, the buffers and the dims, and gives up the GIL


class _PoolFunctions:
    def __init__(self, code: bytes) -> None:
        self._code = LoadedObjects([code], [function.name for function in POOL_FUNCTIONS])
        self.create = self._bound(strop_pool_create)
        self.time = self._bound(strop_pool_time)
        self.watch = self._bound(strop_pool_watch)
        self.stop = self._bound(strop_pool_stop)
        self.free = self._bound(strop_pool_free)

    def _bound(self, function: Routine) -> Any:
        signature = CFUNCTYPE(_C_TYPES[function.result], *(_C_TYPES[dtype] for dtype in function.parameters))
        return signature(self._code[function.name])


@cache
def _pool_functions(code: bytes) -> _PoolFunctions:
    """Nearly all the programs of a process have the same pool, so its code is loaded only once."""
    return _PoolFunctions(code)


class ThreadPool:
    """Threads, and the memory that host functions allocate. It serves one run at a time."""

    def __init__(self, code: bytes, threads: int) -> None:
        self._functions = _pool_functions(code)
        self.address: int = self._functions.create(threads)
        if not self.address:
            raise MemoryError(f"cannot allocate a pool of {threads:,} threads")
        self._finalizer = weakref.finalize(self, _destroy, self._functions, self.address, os.getpid())
        self._finalizer.atexit = False  # a daemon thread may still be in a run

    def close(self) -> None:
        """End the threads and free the memory now, whoever still refers to this."""
        self._finalizer()

    def watch(self, hook: Callable[[], int]) -> None:
        """See `strop_pool_watch`. An exception that the hook raises is lost."""
        self._hook = _HOOK_TYPE(hook)
        self._functions.watch(self.address, self._hook)

    @contextmanager
    def timing(self, kernels: int) -> Iterator[Array]:
        """Yield an array to which the runs inside the block add each kernel's nanoseconds."""
        nanoseconds = np.zeros(kernels, np.int64)
        try:
            self._functions.time(self.address, address(nanoseconds))
            yield nanoseconds
        finally:
            self._functions.time(self.address, None)


def _destroy(functions: _PoolFunctions, pool: int, owner: int) -> None:
    if os.getpid() == owner:  # a forked child has the memory but not the threads
        functions.stop(pool)
    functions.free(pool)
