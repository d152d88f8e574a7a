"""The loop IR: how a kernel computes, as loops over memory and registers.

A kernel is a list of stages. A stage is a number of work items that may run in any order, on any threads. Each stage
ends before the next begins. On a processor, a stage is a function:

    void stage(void **arguments, void *private_scratch, int64 first_item, int64 end_item)

where `arguments` holds the kernel's inputs, then its output, then its shared scratch, and then the value of each
symbol, in the place of an address. The output never overlaps an input, and scratch holds nothing on entry. A kernel
whose output is empty is not run. A stage that has `is_first` is also told whether this call is its thread's first.

On a GPU a work item is one thread or, if the stage names a `thread`, a work-group whose threads share local
memory and meet at barriers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, overload

from msgspec import Struct
from numpy.typing import NDArray

from strop.ir.dtypes import FLOAT32, INT32, POINTER, DType
from strop.ir.expr import (
    Expr,
    Index,
    Value,
    Var,
    bounds,
    cast,
    clamp,
    constant,
    iota,
    linear,
    static,
    where,
    with_lanes,
)
from strop.ir.sizes import Dim, exact_quotient, is_open, maybe, nominal
from strop.ir.tensor import Shape

Array: TypeAlias = NDArray[Any]
ScratchScope: TypeAlias = Literal["shared", "private"]
ALIGNMENT = 64  # bytes; scratch, packed weights and the arena start on cache lines


class Buffer(Expr, frozen=True, eq=False):
    """The address of memory that the caller provides."""

    name: str
    argument: int | None  # its position among the arguments, or None for private scratch
    byte_offset: Dim = 0


class Local(Buffer, frozen=True, eq=False):
    """Memory that the threads of one work-group share."""

    size: int = 0  # elements


class Table(Expr, frozen=True):
    """The address of constant data that is part of the code."""

    element: DType
    values: tuple[float, ...]


class Address(Expr, frozen=True):
    """The address that lies `offset` elements after `base`."""

    base: Expr
    element: DType
    offset: Expr


class Load(Expr, frozen=True):
    """Lane `i` is element `offset + i * stride` of `base`, or `offset[i]` if that is a vector.

    A masked load reads only its first `active` lanes, which may be none or all. The others are 0. GPUs have no masks.
    """

    base: Expr
    offset: Expr
    stride: Expr
    active: Expr | None = None


class Parameter(Load, frozen=True):
    """A scalar at a fixed place in an input, such as a zero point. It is the same throughout a kernel's run.

    LLVM cannot tell that no store changes it. So a stage reads it on entry, with all that follows from it.
    """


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

    def load(self, lanes: int = 1, stride: Index = 1, active: Index | None = None) -> Expr:
        """Read `lanes` elements, each `stride` after the one before. Given `active`, read only that many."""
        lanes = max(lanes, self.offset.lanes)
        count = mask_length(active, lanes)
        if lanes > 1 and static(stride) == 0 and self.offset.lanes == 1:
            return only_active(with_lanes(self.load(active=count), lanes), count, 0)
        return Load(self.dtype, lanes, self.base, self.offset, constant(stride), count)

    @property
    def address(self) -> Expr:
        return Address(POINTER, 1, self.base, self.dtype, self.offset)

    def only_if(self, condition: Expr, otherwise: Pointer) -> Pointer:
        """Return this position where `condition` holds, and else the other."""
        return Pointer(where(condition, self.address, otherwise.address), self.dtype)


def mask_length(active: Index | None, lanes: int) -> Expr | None:
    """Return the number of active lanes as an index, or None if a vector of `lanes` is sure to need no mask."""
    return None if active is None or bounds(active)[0] >= lanes else constant(active)


def lane_mask(active: Index, lanes: int) -> Expr:
    """Return a vector that is true in its first `active` lanes."""
    return cast(iota(lanes), INT32) < cast(clamp(active, 0, lanes), INT32)


def only_active(vector: Expr, active: Index | None, fill: Value) -> Expr:
    """Keep the first `active` lanes of a vector, and put `fill` in the others."""
    count = mask_length(active, vector.lanes)
    return vector if count is None else where(lane_mask(count, vector.lanes), vector, fill)


class View(Struct, frozen=True):
    """A tensor in memory. Strides count elements."""

    start: Pointer
    shape: Shape
    strides: Shape
    block: int = 0  # if set, channels lie side by side in blocks of this many, and `strides[1]` is that of the blocks

    def at(self, *index: Index) -> Pointer:
        """Return the position of one element."""
        if not self.block:
            return self.start + linear(zip(index, self.strides, strict=True))
        channel = constant(index[1])
        block_index = (index[0], channel // self.block, *index[2:])
        return self.start + linear(zip(block_index, self.strides, strict=True)) + channel % self.block

    def load(self, index: Sequence[Index], axis: int, lanes: int, active: Index | None = None) -> Expr:
        """Read `lanes` elements along `axis`, from `index` on. They must not cross the end of a block."""
        return self.at(*index).load(lanes, self.stride(axis), active)

    def stride(self, axis: int) -> int:
        """Return the distance between neighbours along an axis. For channels, this holds only inside a block."""
        return 1 if self.block and axis == 1 else self.strides[axis]

    step = stride  # as older plugins call it


class Let(Struct, frozen=True):
    """Evaluate `value` once. `var` stands for it until the enclosing block ends."""

    var: Var
    value: Expr


class Assign(Struct, frozen=True):
    register: Register
    value: Expr


class Store(Struct, frozen=True):
    """Write lane `i` of `value` at `pointer + i * stride`. A masked store writes only its first `active` lanes."""

    pointer: Pointer
    value: Expr
    stride: Dim
    active: Expr | None = None


class Prefetch(Struct, frozen=True):
    """Ask for a cache line that will be read later. Any address is harmless."""

    pointer: Pointer
    soon: bool = False  # into the first-level cache, and not only the second


class Barrier(Struct, frozen=True):
    """Every thread of the work-group arrives, and then sees what the others wrote to local or to all memory."""

    memory: Literal["local", "all"]


class Loop(Struct, frozen=True):
    """`for var in range(start, stop)`."""

    var: Var
    start: Expr
    stop: Expr
    body: list[Statement]
    may_be_long: bool = False  # data may make it take seconds, so a run should be able to stop inside it


class If(Struct, frozen=True):
    condition: Expr
    body: list[Statement]


class FunctionStatement(Struct, frozen=True):
    """A statement that no kernel has, such as a call or a launch. `ir.functions` and `ir.host` define them."""


class MatrixStatement(Struct, frozen=True):
    """An instruction of a processor's matrix unit. `ir.matrices` defines them."""


Statement: TypeAlias = Let | Assign | Store | Prefetch | Barrier | Loop | If | FunctionStatement | MatrixStatement


@dataclass(frozen=True)
class Stage:
    """Work items that may run at the same time. `body` runs once for each value of `item` below `items`."""

    item: Var
    items: Dim
    body: list[Statement]
    group_size: int = 0  # threads that a GPU starts together
    thread: Var | None = None  # the thread's number within its work-group
    rounds: Dim = 1  # how many times all its items run, each time after the last has ended; only on a processor
    is_first: Var | None = None  # true in the first of its items that a thread runs; only on a processor
    launch_threads: int = 0  # how many of a processor's threads may take part, if its schedule says so


@dataclass(frozen=True)
class Packing:
    """How a constant operand is rearranged at compile time: `function(array, *settings)`.

    It is compared by value, so kernels that pack one array in the same way share the result.
    """

    function: Callable[..., Array]
    settings: tuple[Hashable, ...]
    floats: int  # the number of elements in the result, whatever their type
    dtype: DType = FLOAT32

    @property
    def nbytes(self) -> int:
        return DType.of(self.dtype).nbytes(self.floats)

    def __call__(self, array: Array) -> Array:
        packed = self.function(array, *self.settings)
        assert packed.nbytes == self.nbytes, f"{self.function.__name__} gave {packed.size} values, not {self.floats}"
        return packed


@dataclass(frozen=True)
class LoopKernel:
    stages: tuple[Stage, ...]
    packings: dict[int, Packing]  # by the position of the argument
    shared_bytes: Dim  # of scratch for all threads together
    private_bytes: Dim  # of scratch for each thread
    # For each input and the output: the bytes that lie before its first element, and the bytes that it spans in all.
    reaches: tuple[tuple[int, int], ...] = ()
    first_symbol: int = 0  # the position of symbol 0 among the arguments


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Return strides that leave no gaps. `order` lists the axes from outermost to innermost; the default is row-major.

    An axis of extent 1 gets stride 0, so that equal layouts have equal strides.
    """
    if order is None:
        order = range(len(shape))
    strides = [0] * len(shape)
    inner_size = 1
    for axis in reversed(order):
        if maybe(shape[axis] > 1):
            strides[axis] = inner_size
        if strides[axis] or not is_open(shape[axis]):  # an open size that is at most 1 only decides whether it is empty
            inner_size *= shape[axis]
    return tuple(strides)


def unfolded(shape: Shape, strides: Shape, block: int) -> tuple[Shape, Shape]:
    """Describe a tensor with blocks of channels by a plain shape and strides, with one more axis.

    With blocks of 16, the shape `(n, 64, h, w)` becomes `(n, 4, 16, h, w)`.
    """
    if not block:
        return shape, strides
    return (shape[0], shape[1] // block, block, *shape[2:]), (*strides[:2], 1, *strides[2:])


def axis_order(strides: Sequence[int]) -> Shape:
    """Return the axes from outermost to innermost in memory. Those with stride 0 come first."""
    moving = [abs(nominal(stride)) for stride in strides if stride != 0]
    # A size such as `n - turn` is nominally 0. A stride then still lies outside those of which it is a multiple.
    is_unclear = any(map(is_open, strides)) and (0 in moving or len(set(moving)) < len(moving))

    def key(axis: int) -> tuple[bool, int, int]:
        stride = strides[axis]
        divisors = [other for other in strides if is_unclear and exact_quotient(stride, other) is not None]
        return stride != 0, -len(divisors), -abs(nominal(stride))

    return tuple(sorted(range(len(strides)), key=key))


@overload
def ceil_div(amount: int, divisor: int) -> int: ...
@overload
def ceil_div(amount: Expr, divisor: int) -> Expr: ...
def ceil_div(amount: Index, divisor: int) -> Index:
    return (amount + divisor - 1) // divisor


def round_up(amount: int, multiple: int) -> int:
    return ceil_div(amount, multiple) * multiple
