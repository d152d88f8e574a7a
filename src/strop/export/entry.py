"""The functions that a C library exports. `header.h.in` describes them for their users.

They are built for the oldest processor of the architecture, and call no other object of the library before
`is_supported` has agreed.
"""

from collections.abc import Sequence
from functools import partial

from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.machine import baseline_object_code
from strop.codegen.cpu.pool import strop_pool_create, strop_pool_free, strop_pool_stop
from strop.codegen.cpu.systems import SystemBuilder, system_builder
from strop.codegen.program import Manifest
from strop.export.interface import MOST_THREADS, Status, messages
from strop.export.processor import is_supported
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, apply, cast, constant, equal, minimum, where, within
from strop.ir.functions import (
    NULL,
    Field,
    Routine,
    Structure,
    build_functions,
    c_int,
    is_null,
    moved,
    routine,
    symbol,
    words,
)
from strop.ir.host import FIRST_ERROR, MAIN, OK, OUT_OF_MEMORY
from strop.ir.loops import Pointer
from strop.ir.tensor import TensorType
from strop.targets import Target

WEIGHTS_SYMBOL = "strop_weights"


class _Handle(Structure):
    pool = Field(POINTER)
    is_running = Field(INDEX)
    buffers = Field(POINTER, 0)  # the host function's, as many as it takes


class _TensorDescription(Structure):
    """`NAME_tensor` in the header."""

    name = Field(POINTER)
    dtype = Field(POINTER)
    rank = Field(INDEX)
    shape = Field(POINTER)
    size = Field(INDEX)  # in bytes
    element_bytes = Field(INDEX)


def _descriptions(tensors: Sequence[tuple[str, TensorType]]) -> Expr:
    """Return the address of an array of `_TensorDescription`."""
    fields: list[Expr | int | str] = []
    for name, tensor in tensors:
        fields += [name, str(tensor.dtype), len(tensor.shape), words(tensor.shape), tensor.nbytes, tensor.dtype.bytes]
    return words(fields)


def entry_symbol(function: str) -> str:
    """Return the name under which `entry_object` defines one of the library's functions."""
    return f"export.{function}"


def entry_object(manifest: Manifest, target: Target) -> bytes:
    """Return an object that needs the program's objects, the processor's probes and `WEIGHTS_SYMBOL`."""
    functions = build_functions(_EntryPoints(manifest, target).routines, partial(system_builder, target))
    return baseline_object_code(render_functions(functions, target), target)


class _EntryPoints:
    def __init__(self, manifest: Manifest, target: Target) -> None:
        self._manifest = manifest
        self._target = target
        self._tensor_count = len(manifest.inputs) + len(manifest.outputs)
        self._handle_bytes = _Handle.nbytes + POINTER.nbytes(self._tensor_count + 1)  # the weights come last

        self.try_create = Routine(entry_symbol("try_create"), (INT32, POINTER), INT32, self._try_create)
        self.destroy = Routine(entry_symbol("destroy"), (POINTER,), None, self._destroy)
        self.routines = [
            self.try_create,
            self.destroy,
            Routine(entry_symbol("create"), (INT32,), POINTER, self._create),
            Routine(entry_symbol("run"), (POINTER, POINTER, POINTER), INT32, self._run),
            Routine(entry_symbol("input"), (INT32,), POINTER, partial(_describe, manifest.inputs)),
            Routine(entry_symbol("output"), (INT32,), POINTER, partial(_describe, manifest.outputs)),
            Routine(entry_symbol("error_text"), (INT32,), POINTER, self._error_text),
        ]

    def _try_create(self, f: SystemBuilder, asked: Expr, result: Expr) -> None:
        f.return_if(is_null(result), c_int(Status.ERROR_NULL))
        f.store(Pointer(result, POINTER), NULL)
        f.return_if(~f.call(is_supported(self._target)), c_int(Status.ERROR_PROCESSOR))
        f.return_if((asked < 0) | (asked > MOST_THREADS), c_int(Status.ERROR_THREADS))
        threads = f.register(cast(asked, INDEX))
        with f.when(equal(asked, 0)):
            f.assign(threads, minimum(f.usable_cores(), self._manifest.threads))

        handle = _Handle(f.map_memory(self._handle_bytes))
        f.return_if(is_null(handle.address), c_int(Status.ERROR_MEMORY))
        # The address is read from memory, since large weights may lie further away than an instruction reaches.
        weights = Pointer(words([symbol(WEIGHTS_SYMBOL)]), POINTER).load()
        f.store(handle.buffers + self._tensor_count, weights)
        pool = f.call_external(strop_pool_create.name, POINTER, threads)
        f.store(handle.pool, pool)
        with f.when(~is_null(pool)):
            status = f.call_external(MAIN, INDEX, pool, NULL, NULL)  # allocates now, so that no run has to
            with f.when(equal(status, OK)):
                f.store(Pointer(result, POINTER), handle.address)
                f.return_(c_int(Status.OK))
        f.call(self.destroy, handle.address)
        f.return_(c_int(Status.ERROR_MEMORY))

    def _create(self, f: SystemBuilder, threads: Expr) -> None:
        handle = f.stack(1, POINTER)
        f.call(self.try_create, threads, handle)
        f.return_(handle.load())

    def _destroy(self, f: SystemBuilder, address: Expr) -> None:
        f.return_if(is_null(address))
        pool = f.let(_Handle(address).pool.load())
        with f.when(~is_null(pool)):
            f.call_external(strop_pool_stop.name, None, pool)
            f.call_external(strop_pool_free.name, None, pool)
        f.unmap_memory(address, self._handle_bytes)

    def _run(self, f: SystemBuilder, address: Expr, inputs: Expr, outputs: Expr) -> None:
        f.return_if(is_null(address), c_int(Status.ERROR_NULL))
        handle = _Handle(address)
        f.return_if(f.atomic_exchange(handle.is_running, 1, "acquire") > 0, c_int(Status.ERROR_BUSY))

        def bind(slots: Pointer, given: Expr, tensors: Sequence[tuple[str, TensorType]]) -> Expr:
            return f.call(_bind_buffers, slots, given, _descriptions(tensors), len(tensors))

        status = f.register(bind(handle.buffers, inputs, self._manifest.inputs))
        with f.when(equal(status, Status.OK)):
            f.assign(status, bind(handle.buffers + len(self._manifest.inputs), outputs, self._manifest.outputs))
        with f.when(equal(status, Status.OK)):
            f.assign(status, _c_status(f.call_external(MAIN, INDEX, handle.pool.load(), handle.buffers, NULL)))
        f.atomic_store(handle.is_running, 0, "release")
        f.return_(status)

    def _error_text(self, f: SystemBuilder, status: Expr) -> None:
        texts = messages(self._manifest, self._target)
        table = Pointer(words([*texts, "unknown status"]), POINTER)
        number = cast(status, INDEX)
        f.return_((table + where(within(number, len(texts)), number, len(texts))).load())


def _describe(tensors: Sequence[tuple[str, TensorType]], f: SystemBuilder, number: Expr) -> None:
    position = cast(number, INDEX)
    f.return_if(~within(position, len(tensors)), NULL)
    f.return_(moved(_descriptions(tensors), position * _TensorDescription.nbytes))


def _c_status(status: Expr) -> Expr:
    """Turn the host function's status into the library's."""
    error = where(equal(status, OUT_OF_MEMORY), Status.ERROR_MEMORY, status - FIRST_ERROR + Status.ERROR_INPUT)
    return cast(where(equal(status, OK), constant(Status.OK), error), INT32)


@routine(POINTER, POINTER, POINTER, INDEX, returns=INT32)
def _bind_buffers(f: SystemBuilder, slots: Expr, given: Expr, descriptions: Expr, count: Expr) -> None:
    """Check the caller's list of buffers, and copy it to `slots`. An empty tensor's buffer may be anything."""
    for number in f.loop(count):
        f.return_if(is_null(given), c_int(Status.ERROR_NULL))
        tensor = _TensorDescription(moved(descriptions, number * _TensorDescription.nbytes))
        is_empty = f.let(equal(tensor.size.load(), 0))
        buffer = f.let(where(is_empty, slots, (Pointer(given, POINTER) + number).load()))
        f.return_if(is_null(buffer), c_int(Status.ERROR_NULL))
        excess = apply("and", cast(buffer, INDEX), tensor.element_bytes.load() - 1)
        f.return_if(~equal(excess, 0), c_int(Status.ERROR_ALIGNMENT))
        f.store(Pointer(slots, POINTER) + number, buffer)
    f.return_(c_int(Status.OK))
