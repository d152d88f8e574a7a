"""A program whose object code is loaded into this process."""

import ctypes
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.codegen.cpu.native import CallTable, Library, Pool, stage_symbols
from strop.codegen.cpu.workspace import Workspace, Workspaces
from strop.codegen.feeds import checked_array, checked_feeds
from strop.codegen.program import FIRST_INPUT, Program
from strop.errors import InputError
from strop.ir.loops import Array
from strop.system.memory import address
from strop.targets import Target, can_run

# The quickest way to an array's address. It raises TypeError unless the array is contiguous and writable.
_borrow: Any = (ctypes.c_char * 0).from_buffer


def require_runnable(target: Target) -> None:
    if not can_run(target):
        built_for = f"{target.name} on {target.system}"
        raise InputError(f"this machine cannot run code for {built_for}. Compile the model again here.")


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
        self._checks = manifest.checks
        self._token = object()
        tensors = enumerate((*manifest.inputs, *manifest.outputs), FIRST_INPUT)
        slots = [(region, name, tensor.shape, np.dtype(tensor.dtype)) for region, (name, tensor) in tensors]
        self._input_slots = slots[: len(self._inputs)]
        self._output_slots = slots[len(self._inputs) :]
        self._table = self._linked() if can_run(target) else None

    def _linked(self) -> CallTable:
        require_runnable(self._target)
        calls = self._program.manifest.calls
        return CallTable(calls, Library(self._program.objects, [*Pool.symbols, *stage_symbols(calls)]))

    def run(self, feeds: Mapping[str, ArrayLike], is_checked: bool = True, clock: Array | None = None) -> list[Array]:
        """Small models spend most of a call here, so arrays that are already right take the shortest way."""
        table = self._table or self._linked()
        idle = self._workspaces.idle
        held: dict[str, Any]  # until the run ends, whatever happens to the caller's dict
        if type(feeds) is dict and len(feeds) == len(self._input_slots):
            held = feeds.copy()
        else:
            held = dict(zip(self._inputs, checked_feeds(feeds, self._inputs, self._signature)))
        try:
            workspace = idle.pop()
        except IndexError:
            workspace = Workspace()
        try:
            if workspace.user is not self._token:
                workspace.set_up(self._token, self._program, table.library, self._threads)
            regions, outputs = workspace.regions, []
            for region, name, shape, dtype in self._input_slots:
                array = held.get(name)
                if type(array) is np.ndarray and array.dtype is dtype and array.shape == shape:
                    try:
                        regions[region] = start = ctypes.addressof(_borrow(array))
                        if not start % dtype.itemsize:
                            continue
                    except TypeError:
                        pass
                elif array is None:
                    checked_feeds(held, self._inputs, self._signature)
                held[name] = array = checked_array(name, array, self._inputs[name])
                regions[region] = address(array)
            for region, _, shape, dtype in self._output_slots:
                outputs.append(array := np.empty(shape, dtype))
                regions[region] = ctypes.addressof(_borrow(array))
            workspace.pool.run(table, regions, clock)
            if self._checks and is_checked and (failed := workspace.failed.raw.find(1)) >= 0:
                raise InputError(f"{self._checks[failed]}.")
        finally:
            idle.append(workspace)
        return outputs

    def time_kernels(self, feeds: Mapping[str, ArrayLike]) -> Array:
        table = self._table or self._linked()
        clock = np.zeros(table.stages + 1, np.int64)
        self.run(feeds, is_checked=False, clock=clock)
        boundaries = list(accumulate((len(call.stages) for call in self._program.manifest.calls), initial=0))
        return np.diff(clock[boundaries]) * 1e-9
