"""A compiled model that is ready to run."""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from strop.errors import InputError, ShapeError
from strop.ir.loops import Array
from strop.ir.tensor import TensorType
from strop.runtime.file import read_program, write_program
from strop.runtime.memory import address, allocate
from strop.runtime.native import CallTable, Library, Pool, stage_symbols
from strop.runtime.program import ARENA, FIRST_INPUT, WEIGHTS, Program
from strop.targets import TARGETS, can_run, default_threads
from strop.targets.host import checked_threads

_ONNX_TYPES = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class TensorInfo:
    """An input or output of a model."""

    name: str
    shape: list[int]
    dtype: str  # as NumPy names it

    @property
    def type(self) -> str:
        """As ONNX Runtime names it."""
        return f"tensor({_ONNX_TYPES.get(self.dtype, self.dtype)})"


class _Context:
    """What one run needs for itself. Runs that overlap each take their own."""

    def __init__(self, program: Program, library: Library, threads: int) -> None:
        manifest = program.manifest
        most_arguments = max((len(call.arguments) for call in manifest.calls), default=0)
        self.pool = Pool(library, threads, manifest.private_bytes, most_arguments)
        self.arena = allocate(manifest.arena_bytes)
        self.failed = ctypes.create_string_buffer(len(manifest.checks))
        self.first_check = FIRST_INPUT + len(manifest.inputs) + len(manifest.outputs)
        self.regions = (ctypes.c_void_p * (self.first_check + len(manifest.checks)))()
        self.regions[WEIGHTS], self.regions[ARENA] = address(program.weights), address(self.arena)
        self.regions[self.first_check :] = [ctypes.addressof(self.failed) + at for at in range(len(self.failed))]


class Model:
    """Made by `strop.compile` and `strop.load`. It may be used from several threads, and after a fork."""

    def __init__(self, program: Program, threads: int) -> None:
        self._program, self._threads = program, threads
        self._inputs, self._outputs = dict(program.manifest.inputs), dict(program.manifest.outputs)
        self._table: CallTable | None = None
        self._idle: list[_Context] = []
        manifest = program.manifest
        if manifest.target in TARGETS and can_run(replace(TARGETS[manifest.target], system=manifest.system)):
            library = Library(program.objects, [*Pool.symbols, *stage_symbols(manifest.calls)])
            self._table = CallTable(manifest.calls, library)
        _models.add(self)

    @property
    def threads(self) -> int:
        return self._threads

    @property
    def target(self) -> str:
        return self._program.manifest.target

    def get_inputs(self) -> list[TensorInfo]:
        return _describe(self._inputs)

    def get_outputs(self) -> list[TensorInfo]:
        return _describe(self._outputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.strop` file, which `strop.load` reads."""
        write_program(self._program, path)

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike]) -> list[Array]:
        """Compute the named outputs, or with `None` all of them. The arrays returned are the caller's own."""
        if not output_names:
            return self._execute(input_feed)
        if isinstance(output_names, str):
            raise InputError(f"output names must be a list. Pass [{output_names!r}], or None for all outputs.")
        for name in output_names:
            if name not in self._outputs:
                raise InputError(f"the model has no output {name!r}. Choose from {_listed(self._outputs)}.")
        outputs = dict(zip(self._outputs, self._execute(input_feed)))
        return [outputs[name] for name in output_names]

    def _execute(
        self, feeds: Mapping[str, ArrayLike], clock: Array | None = None, is_checked: bool = True
    ) -> list[Array]:
        table = self._runnable()
        inputs = checked_feeds(feeds, self._inputs)
        outputs = [np.empty(output.shape, output.dtype) for output in self._outputs.values()]
        try:
            context = self._idle.pop()  # list operations are atomic, so no lock is needed
        except IndexError:
            context = _Context(self._program, table.library, self._threads)
        try:
            context.regions[FIRST_INPUT : context.first_check] = [address(array) for array in inputs + outputs]
            context.pool.run(table, context.regions, clock)
            if is_checked and (failed := context.failed.raw.find(1)) >= 0:
                raise InputError(f"{self._program.manifest.checks[failed]}.")
        finally:
            self._idle.append(context)
        return outputs

    def _runnable(self) -> CallTable:
        if self._table is None:
            built_for = f"{self.target} on {self._program.manifest.system}"
            raise InputError(f"this machine cannot run code for {built_for}. Compile the model again here.")
        return self._table


def checked_feeds(feeds: Mapping[str, Any], inputs: Mapping[str, TensorType]) -> list[Array]:
    if not isinstance(feeds, Mapping):
        raise InputError(f"inputs must be a dict of arrays, with the keys {_listed(inputs)}.")
    if feeds.keys() != inputs.keys():
        faults = [f"input {name!r} is missing" for name in inputs if name not in feeds]
        faults += [f"there is no input {name!r}" for name in feeds if name not in inputs]
        raise InputError(f"{'; '.join(faults)}. Give exactly {_listed(inputs)}.")
    return [_checked_array(name, feeds[name], expected) for name, expected in inputs.items()]


def _checked_array(name: str, value: Any, expected: TensorType) -> Array:
    try:
        # Python's numbers have no width, so they take the model's, but floats never become integers.
        array = np.asarray(value)
        signed = expected.dtype.removeprefix("u")  # NumPy counts unsigned integers as another kind
        if isinstance(value, list | tuple | int | float) and np.can_cast(array.dtype, signed, "same_kind"):
            array = np.asarray(value, expected.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {name!r} is not an array ({error}). Give a {expected} array.") from None
    if array.dtype != expected.dtype and array.dtype.name != expected.dtype:
        raise InputError(
            f"input {name!r} is {array.dtype.name}, but the model takes {expected.dtype}. "
            f"Convert it with .astype('{expected.dtype}')."
        )
    if array.shape != expected.shape:
        raise ShapeError(
            f"input {name!r} has shape {list(array.shape)}, but the model was compiled for "
            f"{list(expected.shape)}. Give that shape, or compile for this one."
        )
    if array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative:
        return array
    return np.array(array, expected.dtype, order="C")


def _describe(tensors: Mapping[str, TensorType]) -> list[TensorInfo]:
    return [TensorInfo(name, list(tensor.shape), tensor.dtype) for name, tensor in tensors.items()]


def _listed(tensors: Mapping[str, TensorType]) -> str:
    return ", ".join(f"{name!r} ({tensor})" for name, tensor in tensors.items()) or "none"


def load_model(path: str | os.PathLike[str], threads: int | None = None) -> Model:
    """With no `threads`, a model takes those it was compiled for, as far as this machine has them."""
    program = read_program(path)
    model = Model(program, checked_threads(threads, min(program.manifest.threads, default_threads())))
    model._runnable()
    return model


def run_unchecked(model: Model, feeds: Mapping[str, ArrayLike]) -> list[Array]:
    """For generated inputs, which need not be valid indices. Kernels clamp those that are not."""
    return model._execute(feeds, is_checked=False)


def time_kernels(model: Model, feeds: Mapping[str, ArrayLike]) -> Array:
    """Run once, and return the seconds that each kernel took."""
    clock = np.zeros(model._runnable().stages + 1, np.int64)
    model._execute(feeds, clock, is_checked=False)
    boundaries = list(accumulate((len(call.stages) for call in model._program.manifest.calls), initial=0))
    return np.diff(clock[boundaries]) * 1e-9


_models: "weakref.WeakSet[Model]" = weakref.WeakSet()


def _forget_threads() -> None:
    """Threads do not survive a fork, so a child starts new pools."""
    for model in _models:
        model._idle.clear()


os.register_at_fork(after_in_child=_forget_threads)
