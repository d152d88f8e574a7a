"""What the functions of a C library share: the handle, the descriptions of tensors, and the checks of buffers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from strop.codegen.program import Manifest
from strop.export.interface import Status
from strop.ir.dtypes import INDEX, INT32, POINTER
from strop.ir.expr import Expr, apply, cast, constant, equal, where
from strop.ir.functions import Field, FunctionBuilder, Structure, c_int, is_null, moved, routine, words
from strop.ir.host import FIRST_ERROR, OK, OUT_OF_MEMORY
from strop.ir.loops import Pointer
from strop.ir.sizes import is_open
from strop.ir.tensor import TensorType

OPEN = -1  # in a described shape


def entry_symbol(function: str) -> str:
    """Return the name under which `EntryPoints` defines one of the library's functions."""
    return f"export.{function}"


class Exclusive(Structure):
    """An object of the caller's that only one thread may use at a time."""

    busy_status: int  # what the other threads get meanwhile
    is_busy = Field(INDEX)


Held = TypeVar("Held", bound=Exclusive)


class Handle(Exclusive):
    busy_status = Status.ERROR_BUSY
    pool = Field(POINTER)
    # The host function's buffers, as many as it takes. Its dims follow them, and then the records of lent memory.
    buffers = Field(POINTER, 0)


class TensorDescription(Structure):
    """`NAME_tensor` in the header."""

    name = Field(POINTER)
    dtype = Field(POINTER)
    rank = Field(INDEX)
    shape = Field(POINTER)
    size = Field(INDEX)  # in bytes
    element_bytes = Field(INDEX)

    @classmethod
    def at(cls, descriptions: Expr, number: Expr) -> "TensorDescription":
        return cls(moved(descriptions, number * cls.nbytes))


def input_descriptions(manifest: Manifest) -> Expr:
    """Return the address of an array of `TensorDescription`."""
    shapes = manifest.input_shapes()
    return _descriptions(
        manifest.inputs, [[dim if isinstance(dim, int) else OPEN for dim in shape] for shape in shapes.values()]
    )


def output_descriptions(manifest: Manifest) -> Expr:
    shapes = [[OPEN if is_open(dim) else dim for dim in tensor.shape] for _, tensor in manifest.outputs]
    return _descriptions(manifest.outputs, shapes)


def _descriptions(tensors: Sequence[tuple[str, TensorType]], shapes: Sequence[Sequence[int]]) -> Expr:
    fields: list[Expr | int | str] = []
    for (name, tensor), shape in zip(tensors, shapes):
        nbytes = 0 if OPEN in shape else tensor.nbytes
        fields += [name, str(tensor.dtype), len(shape), words(shape), nbytes, tensor.dtype.bytes]
    return words(fields)


@contextmanager
def holding(f: FunctionBuilder, held: Held) -> Iterator[Held]:
    """Have a handle or a state for this thread alone, or return the reason why not. The block must not return."""
    f.return_if(is_null(held.address), c_int(Status.ERROR_NULL))
    f.return_if(f.atomic_exchange(held.is_busy, 1, "acquire") > 0, c_int(held.busy_status))
    yield held
    f.atomic_store(held.is_busy, 0, "release")


def c_status(status: Expr) -> Expr:
    """Turn the status of a host function that has accepted its sizes into the library's."""
    error = where(equal(status, OUT_OF_MEMORY), Status.ERROR_MEMORY, status - FIRST_ERROR + Status.ERROR_INPUT)
    return cast(where(equal(status, OK), constant(Status.OK), error), INT32)


@routine(POINTER, POINTER, INDEX, INDEX, returns=INT32)
def bind_buffer(f: FunctionBuilder, slot: Expr, given: Expr, nbytes: Expr, element_bytes: Expr) -> None:
    """Check the address of a caller's buffer, and store it in `slot`. An empty tensor's may be anything."""
    is_aligned = f.let(equal(apply("and", cast(given, INDEX), element_bytes - 1), 0))
    with f.when(~equal(nbytes, 0)):
        f.return_if(is_null(given), c_int(Status.ERROR_NULL))
        f.return_if(~is_aligned, c_int(Status.ERROR_ALIGNMENT))
    f.store(Pointer(slot, POINTER), where(is_aligned & ~is_null(given), given, slot))
    f.return_(c_int(Status.OK))


def return_if_failed(f: FunctionBuilder, status: Expr) -> None:
    f.return_if(~equal(status, Status.OK), status)
