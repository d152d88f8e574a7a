"""The loop IR: how a kernel computes, as loops over memory and registers.

A kernel is a list of stages. A stage is a number of work items that may run in any order, on any
threads; each stage ends before the next begins. The calling convention of a stage is

    void stage(void **arguments, void *private_scratch, int64 first_item, int64 end_item)

where `arguments` holds the kernel's inputs, then its output, then its shared scratch. The output
never overlaps an input, and scratch holds nothing on entry.

On a GPU a work item is one thread or, if the stage names a `thread`, a work-group whose threads share local
memory and meet at barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from numpy.typing import NDArray

from strop.ir.dtypes import POINTER, DType
from strop.ir.expr import Expr, Index, Var, constant, linear, where, with_lanes
from strop.ir.tensor import Shape

Array: TypeAlias = NDArray[Any]
Scope: TypeAlias = Literal["shared", "private"]
ALIGNMENT = 64  # bytes; scratch, packed weights and the arena start on cache lines


class Buffer(Expr, frozen=True, eq=False):
    """Memory that the caller provides: `byte_offset` into an argument, or into private scratch."""

    name: str
    argument: int | None
    byte_offset: int = 0


class Local(Buffer, frozen=True, eq=False):
    """Memory that the threads of one work-group share."""

    size: int = 0  # elements


class Table(Expr, frozen=True):
    """The address of constant data that is part of the code."""

    element: DType
    values: tuple[float, ...]


class Address(Expr, frozen=True):
    base: Expr
    element: DType
    offset: Expr


class Load(Expr, frozen=True):
    """Lane `i` is element `offset + i * stride` of `base`, or `offset[i]` if that is a vector."""

    base: Expr
    offset: Expr
    stride: Expr


class Register(Expr, frozen=True, eq=False):
    """A mutable local value."""

    name: str


class Pointer(Struct, frozen=True):
    """A typed position in memory. Adding an index moves it by that many elements."""

    base: Expr
    dtype: DType
    offset: Expr = constant(0)

    def __add__(self, elements: Index) -> Pointer:
        return Pointer(self.base, self.dtype, self.offset + elements)

    def load(self, lanes: int = 1, stride: Index = 1) -> Expr:
        step = constant(stride)
        if lanes > 1 and step == constant(0):
            return with_lanes(self.load(), lanes)
        return Load(self.dtype, max(lanes, self.offset.lanes), self.base, self.offset, step)

    @property
    def address(self) -> Expr:
        return Address(POINTER, 1, self.base, self.dtype, self.offset)

    def only_if(self, condition: Expr, otherwise: Pointer) -> Pointer:
        return Pointer(where(condition, self.address, otherwise.address), self.dtype)


class View(Struct, frozen=True):
    """A tensor in memory. Strides count elements."""

    start: Pointer
    shape: Shape
    strides: Shape
    block: int = 0  # if set, runs of this many channels are contiguous, and `strides[1]` lies between the runs

    def at(self, *index: Index) -> Pointer:
        if self.block:
            channel = constant(index[1])
            blocks = (index[0], channel // self.block, *index[2:])
            return self.start + linear(zip(blocks, self.strides, strict=True)) + channel % self.block
        return self.start + linear(zip(index, self.strides, strict=True))

    def load(self, index: Sequence[Index], axis: int, lanes: int) -> Expr:
        """`lanes` elements along `axis`, which must not cross the end of a block."""
        return self.at(*index).load(lanes, self.step(axis))

    def step(self, axis: int) -> int:
        """The distance between neighbours along an axis, inside a block."""
        return 1 if self.block and axis == 1 else self.strides[axis]


class Let(Struct, frozen=True):
    var: Var
    value: Expr


class Assign(Struct, frozen=True):
    register: Register
    value: Expr


class Store(Struct, frozen=True):
    """Write lane `i` of `value` at `pointer + i * stride`."""

    pointer: Pointer
    value: Expr
    stride: int


class Prefetch(Struct, frozen=True):
    """Ask for a cache line that will be read later. Any address is harmless."""

    pointer: Pointer


class Barrier(Struct, frozen=True):
    """Every thread of the work-group arrives, and then sees what the others wrote to local or to all memory."""

    memory: Literal["local", "all"]


class Loop(Struct, frozen=True):
    var: Var
    start: Expr
    stop: Expr
    body: list[Statement]


class If(Struct, frozen=True):
    condition: Expr
    body: list[Statement]


Statement: TypeAlias = Let | Assign | Store | Prefetch | Barrier | Loop | If


@dataclass(frozen=True)
class Stage:
    item: Var
    items: int
    body: list[Statement]
    group_size: int = 0  # threads that a GPU starts together
    thread: Var | None = None  # within its group


@dataclass(frozen=True)
class Packing:
    """How a constant operand is rearranged at compile time: `function(array, *settings)`.

    It is a value, so equal packings of one array can share their result.
    """

    function: Callable[..., Array]
    settings: tuple[Hashable, ...]
    floats: int  # in the result

    @property
    def nbytes(self) -> int:
        return 4 * self.floats

    def __call__(self, array: Array) -> Array:
        packed = self.function(array, *self.settings)
        assert packed.nbytes == self.nbytes, f"{self.function.__name__} gave {packed.size} values, not {self.floats}"
        return packed


@dataclass(frozen=True)
class LoopKernel:
    stages: tuple[Stage, ...]
    packings: dict[int, Packing]  # by argument
    shared_bytes: int
    private_bytes: int
    reaches: tuple[tuple[int, int], ...] = ()  # for each input and the output: its bytes before its start, and in all


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps, `order` listing the axes from outermost to innermost.

    An axis of extent 1 gets stride 0, so that equal layouts have equal strides.
    """
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step if shape[axis] > 1 else 0
        step *= shape[axis]
    return tuple(strides)


def unfolded(shape: Shape, strides: Shape, block: int) -> tuple[Shape, Shape]:
    """The shape and strides of the same memory with no blocks: axis 1 counts them, and a new axis 2 runs inside one."""
    if not block:
        return shape, strides
    return (shape[0], shape[1] // block, block, *shape[2:]), (*strides[:2], 1, *strides[2:])


def axis_order(strides: Sequence[int]) -> Shape:
    """The axes from outermost to innermost in memory. Those with no stride come first."""
    return tuple(sorted(range(len(strides)), key=lambda axis: (strides[axis] != 0, -abs(strides[axis]))))


def ceil_div(amount: int, step: int) -> int:
    return -(-amount // step)


def round_up(amount: int, step: int) -> int:
    return ceil_div(amount, step) * step
