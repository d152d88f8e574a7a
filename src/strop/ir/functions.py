"""Whole functions in the loop IR: they call one another and the C library, share memory with other threads, and return.

A kernel needs none of this. The host function, the thread pool and a C library's entry points are written with it:

    @routine(POINTER, returns=INDEX)
    def length(f: FunctionBuilder, text: Expr) -> None:
        count = f.register(constant(0))
        with f.forever():
            with f.when(equal((Pointer(text, UINT8) + count).load(), 0)):
                f.return_(count)
            f.assign(count, count + 1)

As in a kernel, a load or a register is read by each statement that uses it. `let` reads it once and keeps the value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal, TypeAlias

from msgspec import Struct

from strop.ir.block_builder import BlockBuilder
from strop.ir.dtypes import INT32, POINTER, UINT8, DType
from strop.ir.expr import Const, Expr, Index, Var, constant, equal
from strop.ir.loops import FunctionStatement, Pointer, Statement, round_up

# As in C11. A read that acquires sees everything that another thread wrote before the write that released.
Ordering: TypeAlias = Literal["relaxed", "acquire", "release", "seq_cst"]
Argument: TypeAlias = Expr | Pointer | int | str
NULL = Const(POINTER, 1, 0)
SHARING_BYTES = 128  # threads that write closer together than this take a cache line from each other


class Symbol(Expr, frozen=True):
    """The address that the linker gives to a name."""

    name: str


class Text(Expr, frozen=True):
    """The address of a constant string, in UTF-8 with a zero byte at its end."""

    value: str


class Words(Expr, frozen=True):
    """The address of constant data: 8 bytes for each value, which is an integer or another constant address."""

    values: tuple[Expr, ...]


class Forever(FunctionStatement, frozen=True):
    """Repeat the body until it reaches a `Break` or a `Return`."""

    body: list[Statement]


class Break(FunctionStatement, frozen=True):
    """Leave the innermost `Forever`."""


class Continue(FunctionStatement, frozen=True):
    """Go back to the start of the innermost `Forever`."""


class Return(FunctionStatement, frozen=True):
    value: Expr | None


class StackMemory(FunctionStatement, frozen=True):
    """Bind `var` to bytes that last until the function returns. They start on a cache line, and hold nothing yet."""

    var: Var
    nbytes: int


class Invoke(FunctionStatement, frozen=True):
    """Call the function at an address, as C would."""

    result: Var | None
    function: Expr
    arguments: tuple[Expr, ...]
    variadic_from: int | None = None  # for a function such as `printf`, the position of its `...`


class Atomic(FunctionStatement, frozen=True):
    """An access to memory that other threads use at the same time. `FunctionBuilder` describes each operation."""

    result: Var | None
    operation: Literal["load", "store", "add", "exchange", "compare_exchange"]
    pointer: Pointer
    operands: tuple[Expr, ...]
    ordering: Ordering


class Function(Struct, frozen=True):
    name: str
    parameters: tuple[Var, ...]
    result: DType | None
    body: list[Statement]
    is_exported: bool  # whether other objects may call it


class Routine(Struct, frozen=True):
    """A function that is not yet built: its signature, and the Python code that writes its body."""

    name: str
    parameters: tuple[DType, ...]
    result: DType | None
    write: Callable[..., None]  # takes a builder, and then the parameters

    @property
    def address(self) -> Expr:
        return symbol(self.name)


def routine(*parameters: DType, returns: DType | None = None) -> Callable[[Callable[..., None]], Routine]:
    """Make a `Routine` of a Python function, under that function's name."""
    return lambda write: Routine(write.__name__.lstrip("_"), parameters, returns, write)


def symbol(name: str) -> Expr:
    return Symbol(POINTER, 1, name)


def words(values: Iterable[Argument]) -> Expr:
    return Words(POINTER, 1, tuple(map(_as_expr, values)))


def c_int(value: int) -> Expr:
    return constant(value, INT32)


def is_null(address: Expr) -> Expr:
    return equal(address, NULL)


def moved(address: Expr, nbytes: Index) -> Expr:
    """Return the address that lies `nbytes` further on."""
    return (Pointer(address, UINT8) + nbytes).address


def _as_expr(argument: Argument) -> Expr:
    if isinstance(argument, Pointer):
        return argument.address
    if isinstance(argument, str):
        return Text(POINTER, 1, argument)
    return constant(argument)


class Structure:
    """A C struct at an address. A subclass lists its `Field`s, which follow those of its base class."""

    nbytes = 0

    def __init__(self, address: Expr) -> None:
        self.address = address


class Field:
    """A member of a `Structure`. Reading the attribute gives a `Pointer` to it."""

    def __init__(self, dtype: DType, count: int = 1, *, on_new_line: bool = False) -> None:
        """`on_new_line` keeps it out of the cache lines of the fields before it."""
        self._dtype = dtype
        self._count = count
        self._alignment = SHARING_BYTES if on_new_line else dtype.bytes

    def __set_name__(self, owner: type[Structure], name: str) -> None:
        self._offset = round_up(owner.nbytes, self._alignment)
        owner.nbytes = self._offset + self._dtype.nbytes(self._count)

    def __get__(self, structure: Structure, owner: type) -> Pointer:
        return Pointer(moved(structure.address, self._offset), self._dtype)


class FunctionBuilder(BlockBuilder):
    """Writes the body of one function."""

    def __init__(self) -> None:
        super().__init__()
        self.routines_used: list[Routine] = []

    def build(self, source: Routine, is_exported: bool) -> Function:
        parameters = tuple(Var(dtype, 1, "parameter") for dtype in source.parameters)
        source.write(self, *parameters)
        return Function(source.name, parameters, source.result, self._body, is_exported)

    @contextmanager
    def forever(self) -> Iterator[None]:
        """Repeat the block until it reaches `break_` or `return_`."""
        loop = Forever([])
        self._body.append(loop)
        with self._inside(loop.body):
            yield

    def break_(self) -> None:
        self._body.append(Break())

    def break_if(self, condition: Expr) -> None:
        with self.when(condition):
            self.break_()

    def continue_if(self, condition: Expr) -> None:
        with self.when(condition):
            self._body.append(Continue())

    def return_(self, value: Index | None = None) -> None:
        self._body.append(Return(None if value is None else constant(value)))

    def return_if(self, condition: Expr, value: Index | None = None) -> None:
        with self.when(condition):
            self.return_(value)

    def stack(self, count: int, dtype: DType = UINT8) -> Pointer:
        """Return room for `count` elements, which lasts until the function returns."""
        var = Var(POINTER, 1, "stack")
        self._body.append(StackMemory(var, dtype.nbytes(count)))
        return Pointer(var, dtype)

    def address_of(self, function: Routine) -> Expr:
        """Return the address of a routine, and have it built into the same object."""
        self.routines_used.append(function)
        return function.address

    def call(self, function: Routine, *arguments: Argument) -> Expr:
        """Call a routine, which is built into the same object."""
        return self.call_address(self.address_of(function), function.result, *arguments)

    def call_external(
        self, name: str, result: DType | None, *arguments: Argument, variadic_from: int | None = None
    ) -> Expr:
        """Call a function of the C library or of another object. A Python `int` is passed as 64 bits."""
        return self.call_address(symbol(name), result, *arguments, variadic_from=variadic_from)

    def call_address(
        self, function: Expr, result: DType | None, *arguments: Argument, variadic_from: int | None = None
    ) -> Expr:
        """Call the function at an address, and return its result. That is `NULL` if it has none or none is wanted."""
        var = None if result is None else Var(result, 1, "result")
        self._body.append(Invoke(var, function, tuple(map(_as_expr, arguments)), variadic_from))
        return NULL if var is None else var

    def atomic_load(self, pointer: Pointer, ordering: Ordering) -> Expr:
        value = Var(pointer.dtype, 1, "value")
        self._body.append(Atomic(value, "load", pointer, (), ordering))
        return value

    def atomic_store(self, pointer: Pointer, value: Index, ordering: Ordering) -> None:
        self._body.append(Atomic(None, "store", pointer, (constant(value, pointer.dtype),), ordering))

    def atomic_add(self, pointer: Pointer, amount: Index, ordering: Ordering) -> None:
        self._body.append(Atomic(None, "add", pointer, (constant(amount, pointer.dtype),), ordering))

    def atomic_exchange(self, pointer: Pointer, value: Index, ordering: Ordering) -> Expr:
        """Store `value`, and return what was there."""
        old = Var(pointer.dtype, 1, "old")
        self._body.append(Atomic(old, "exchange", pointer, (constant(value, pointer.dtype),), ordering))
        return old

    def compare_exchange(self, pointer: Pointer, expected: Expr, value: Expr, ordering: Ordering) -> Expr:
        """Store `value` only if the memory still holds `expected`, and return whether it did."""
        old = Var(pointer.dtype, 1, "old")
        self._body.append(Atomic(old, "compare_exchange", pointer, (expected, value), ordering))
        return equal(old, expected)


def build_functions(exported: Sequence[Routine], new_builder: Callable[[], FunctionBuilder]) -> list[Function]:
    """Build the routines that an object exports, and then all those that they use."""
    functions: dict[str, Function] = {}
    waiting = list(exported)
    while waiting:
        source = waiting.pop(0)
        if source.name not in functions:
            builder = new_builder()
            functions[source.name] = builder.build(source, is_exported=source in exported)
            waiting += builder.routines_used
    return list(functions.values())
