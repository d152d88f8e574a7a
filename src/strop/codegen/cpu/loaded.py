"""A program whose object code is loaded into this process, and the threads and memory that its runs need."""

import ctypes
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu.main import code_of, pool_of, raise_for_status
from strop.codegen.cpu.native import LoadedMain, ThreadPool
from strop.codegen.feeds import checked_array, checked_feeds
from strop.codegen.program import Program
from strop.errors import InputError
from strop.ir.loops import Array
from strop.system.forking import call_in_forked_child
from strop.system.memory import address
from strop.targets import Target, can_run

# The quickest way to an array's address. It raises TypeError unless the array is contiguous and writable.
_borrow: Any = (ctypes.c_char * 0).from_buffer


def require_runnable(target: Target) -> None:
    if not can_run(target):
        built_for = f"{target.name} on {target.system}"
        raise InputError(f"this machine cannot run code for {built_for}. Compile the model again here.")


class _Workspace:
    """What one run needs for itself: a pool, and a list of buffers. Runs that overlap each take their own."""

    def __init__(self, pool: ThreadPool) -> None:
        self.pool = pool
        self.pool_address = ctypes.c_void_p(pool.address)  # ctypes passes this sooner than an int
        self.buffers: Any = None
        self.copied_from: object = None  # the first buffers of the program that last ran here


class Workspaces:
    """Those of one model, or of all the shapes of one. List operations are atomic, so no lock is needed."""

    def __init__(self) -> None:
        self.idle: list[_Workspace] = []
        _all.add(self)


_all: weakref.WeakSet[Workspaces] = weakref.WeakSet()


def _forget_threads() -> None:
    """Threads do not survive a fork, so a child starts new pools."""
    for workspaces in _all:
        workspaces.idle.clear()


call_in_forked_child(_forget_threads)


class NativeProgram:
    """A processor's `LoadedProgram`."""

    def __init__(self, program: Program, target: Target, threads: int, workspaces: Workspaces) -> None:
        manifest = program.manifest
        self._program = program
        self._target = target
        self._threads = threads
        self._workspaces = workspaces
        self._inputs = dict(manifest.inputs)
        self._signature = manifest.signature

        tensors = enumerate((*manifest.inputs, *manifest.outputs))
        slots = [(number, name, tensor.shape, tensor.dtype.numpy) for number, (name, tensor) in tensors]
        self._input_slots = slots[: len(self._inputs)]
        self._output_slots = slots[len(self._inputs) :]
        addresses = [0] * len(slots) + [address(block) for block in program.weight_blocks]
        self._first_buffers = (ctypes.c_void_p * len(addresses))(*addresses)
        self._main = self._loaded() if can_run(target) else None

    def _loaded(self) -> LoadedMain:
        require_runnable(self._target)
        return LoadedMain(code_of(self._program))

    def _new_workspace(self) -> _Workspace:
        return _Workspace(ThreadPool(pool_of(self._program), self._threads))

    def run(self, feeds: Mapping[str, ArrayLike], is_checked: bool = True, times: Array | None = None) -> list[Array]:
        """Small models spend most of a call here, so arrays that are already right take the shortest way.

        `times` gets the nanoseconds of each kernel.
        """
        main = self._main or self._loaded()
        idle = self._workspaces.idle
        held: dict[str, Any]  # until the run ends, whatever happens to the caller's dict
        if type(feeds) is dict and len(feeds) == len(self._input_slots):
            held = feeds.copy()
        else:
            held = dict(zip(self._inputs, checked_feeds(feeds, self._inputs, self._signature)))
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = self._new_workspace()
        try:
            if workspace.copied_from is not self._first_buffers:
                workspace.copied_from = None  # in case Ctrl-C comes between the next two lines
                workspace.buffers = type(self._first_buffers).from_buffer_copy(self._first_buffers)
                workspace.copied_from = self._first_buffers
            buffers = workspace.buffers

            for number, name, shape, dtype in self._input_slots:
                array = held.get(name)
                if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
                    try:
                        buffers[number] = start = ctypes.addressof(_borrow(array))
                        if not start % dtype.itemsize:
                            continue
                    except TypeError:
                        pass
                elif array is None:
                    checked_feeds(held, self._inputs, self._signature)  # raises, and names what is missing
                held[name] = array = checked_array(name, array, self._inputs[name])
                buffers[number] = address(array)

            outputs = []
            for number, _, shape, dtype in self._output_slots:
                array = np.empty(shape, dtype)
                outputs.append(array)
                buffers[number] = ctypes.addressof(_borrow(array))

            if times is None:
                status = main.call(workspace.pool_address, buffers, None)
            else:
                with workspace.pool.timing(times.size) as nanoseconds:
                    status = main.call(workspace.pool_address, buffers, None)
                times[:] = nanoseconds
        finally:
            idle.append(workspace)
        if status:
            raise_for_status(status, self._program.manifest, is_checked)
        return outputs

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        nanoseconds = np.empty(len(self._program.manifest.calls))
        self.run(feeds, is_checked=False, times=nanoseconds)
        return nanoseconds * 1e-9
