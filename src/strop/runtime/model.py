"""A compiled model that is ready to run."""

import ctypes
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import InputError
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.codegen.feeds import checked_array, checked_feeds, listed
from strop.runtime.file import program_from_bytes, program_to_bytes, read_program, write_program
from strop.codegen.gpu.drivers.opening import placed
from strop.codegen.gpu.loaded import Resident
from strop.system.memory import address
from strop.codegen.cpu.native import CallTable, Library, Pool, stage_symbols
from strop.codegen.program import FIRST_INPUT, Manifest, Program
from strop.codegen.cpu.workspace import Workspace, Workspaces
from strop.system.files import PathLike, refuse_to_replace
from strop.targets import TARGETS, Target, can_run, default_threads, resolve_target
from strop.targets.host import checked_threads
from strop.targets.host_gpus import as_target

__all__ = ["Model", "TensorInfo", "checked_feeds", "load_model", "target_of", "time_kernels"]

_ONNX_TYPES = {"float32": "float", "float64": "double"}
# The quickest way to an array's address. It raises TypeError unless the array is contiguous and writable.
_borrow: Any = (ctypes.c_char * 0).from_buffer


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    shape: list[Any]  # sizes; an open dimension has its name, or None
    dtype: str  # as NumPy names it

    @property
    def type(self) -> str:
        """As ONNX Runtime names it."""
        return f"tensor({_ONNX_TYPES.get(self.dtype, self.dtype)})"


class Model:
    """Made by `strop.compile` and `strop.load`. It may be used from several threads and, on a CPU, after a fork."""

    _sources: Sequence[PathLike] = ()  # the ONNX file and its external data, which saving must not replace

    def __init__(self, program: Program, threads: int, workspaces: Workspaces | None = None) -> None:
        self._program, self._threads, self._workspaces = program, threads, workspaces or Workspaces()
        self._inputs, self._outputs = dict(program.manifest.inputs), dict(program.manifest.outputs)
        self._signature, self._checks, self._token = program.manifest.signature, program.manifest.checks, object()
        tensors = enumerate((*program.manifest.inputs, *program.manifest.outputs), FIRST_INPUT)
        slots = [(region, name, tensor.shape, np.dtype(tensor.dtype)) for region, (name, tensor) in tensors]
        self._input_slots, self._output_slots = slots[: len(self._inputs)], slots[len(self._inputs) :]
        self._table: CallTable | None = None
        manifest = program.manifest
        self._resident = manifest.gpu and Resident(program, target_of(manifest), self._workspaces.on_gpu)
        if manifest.target in TARGETS and can_run(target_of(manifest)):
            library = Library(program.objects, [*Pool.symbols, *stage_symbols(manifest.calls)])
            self._table = CallTable(manifest.calls, library)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy takes what a `.strop` file would hold, and loads its own code and threads."""
        return _unpickled, (program_to_bytes(self._program), self._threads), {"_sources": self._sources}

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._program.manifest.target

    def get_inputs(self) -> list[TensorInfo]:
        return [_describe(name, tensor) for name, tensor in self._inputs.items()]

    def get_outputs(self) -> list[TensorInfo]:
        return [_describe(name, self._outputs[name]) for name in self._signature.outputs or self._outputs]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.strop` file, which `strop.load` reads. `strop.save_library` writes a C library."""
        refuse_to_replace(path, self._sources)
        write_program(self._fixed_program(), path)

    def _fixed_program(self) -> Program:
        return self._program

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike], run_options: object = None
    ) -> list[Array]:
        """Compute the named outputs, or with `None` all of them. The arrays returned are the caller's own.

        run_options: accepted so that calls written for ONNX Runtime work, and ignored.
        """
        if not output_names:
            if not self._signature.outputs:
                return self._execute(input_feed)
            output_names = self._signature.outputs
        if isinstance(output_names, str):
            raise InputError(f"output names must be a list. Pass [{output_names!r}], or None for all outputs.")
        for name in output_names:
            if name not in self._outputs:
                known = listed(self._outputs)
                raise InputError(f"the model has no output {name!r}. Choose from {known}.").quoting(known)
        outputs = dict(zip(self._outputs, self._execute(input_feed)))
        if len(set(output_names)) < len(output_names):  # writing to one must not change its twin
            return [outputs[name].copy() for name in output_names]
        return [outputs[name] for name in output_names]

    def _execute(
        self, feeds: Mapping[str, ArrayLike], clock: Array | None = None, is_checked: bool = True
    ) -> list[Array]:
        """Small models spend most of a call here, so arrays that are already right take the shortest way."""
        if self._resident:
            results, faults = self._resident.run(checked_feeds(feeds, self._inputs, self._signature))
            if faults and is_checked:
                raise InputError(f"{faults[0]}.")
            return results
        table, idle = self._table or self._runnable(), self._workspaces.idle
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

    def _runnable(self) -> CallTable:
        if self._table is None:
            built_for = f"{self.target} on {self._program.manifest.system}"
            raise InputError(f"this machine cannot run code for {built_for}. Compile the model again here.")
        return self._table


def _unpickled(data: bytes, threads: int) -> Model:
    return Model(program_from_bytes(data), threads)


def target_of(manifest: Manifest) -> Target:
    if manifest.gpu:
        return as_target(manifest.target, manifest.gpu)
    if manifest.target not in TARGETS:
        raise InputError(f"the model is compiled for {manifest.target}, which this Strop does not know. Upgrade Strop.")
    return replace(TARGETS[manifest.target], system=manifest.system)


def _describe(name: str, tensor: TensorType) -> TensorInfo:
    return TensorInfo(name, list(tensor.shape), tensor.dtype)


def load_model(path: str | os.PathLike[str], threads: int | None = None, target: str | None = None) -> Model:
    """With no `threads`, a model takes those it was compiled for, as far as this machine has them."""
    program = read_program(path)
    if program.manifest.gpu or (target and resolve_target(target).name != program.manifest.target):
        program = placed(program, target)
    model = Model(program, checked_threads(threads, min(program.manifest.threads, default_threads())))
    if not program.manifest.gpu:
        model._runnable()
    return model


def time_kernels(model: Model, feeds: Mapping[str, ArrayLike]) -> Array:
    """Run once, and return the seconds that each kernel took."""
    if model._resident:
        return model._resident.time_kernels(checked_feeds(feeds, model._inputs, model._signature))
    clock = np.zeros(model._runnable().stages + 1, np.int64)
    model._execute(feeds, clock, is_checked=False)
    boundaries = list(accumulate((len(call.stages) for call in model._program.manifest.calls), initial=0))
    return np.diff(clock[boundaries]) * 1e-9
