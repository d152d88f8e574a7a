"""Write loop IR as ordinary Python loops.

    for (row,) in k.parallel(rows):
        for columns in k.tiles(width, lanes):
            k.store(y.at(row, columns.start), x.at(row, columns.start).load(columns.size) * 2)

A Python loop over a builder method runs its body once for each version of the code that is needed:
above, once for whole vectors and once for a narrower last one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from math import prod
from typing import NamedTuple

from strop.ir.dtypes import FLOAT32, FLOAT64, INDEX, POINTER, DType, DTypeLike
from strop.ir.expr import Const, Expr, Index, Var, bounds, constant, linear, minimum, split, static, unravel, variable
from strop.ir.loops import (
    ALIGNMENT,
    Assign,
    Barrier,
    Buffer,
    If,
    Let,
    Local,
    Loop,
    LoopKernel,
    Packing,
    Pointer,
    Prefetch,
    Register,
    Scope,
    Stage,
    Statement,
    Store,
    Table,
    ceil_div,
    round_up,
)


class Span(NamedTuple):
    """A run of indices whose length is known while generating code."""

    start: Expr
    size: int

    def indices(self) -> list[Expr]:
        return [self.start + offset for offset in range(self.size)]


class KernelBuilder:
    def __init__(self, arguments: int) -> None:
        """`arguments` counts the kernel's inputs and its output."""
        self._shared_argument = arguments
        self._stages: list[Stage] = []
        self._body: list[Statement] = []
        self._packings: dict[int, Packing] = {}
        self._scratch_bytes = {"shared": 0, "private": 0}
        self._is_sequential = False
        self._inlined: Sequence[int] | None = None
        self._thread: Var | None = None  # of the one work-group that runs a sequence
        self.group_size = 0  # for a GPU: the threads in each group of the stages to come
        self.widest_float = FLOAT64  # that the target has

    def finish(self, reaches: Sequence[tuple[int, int]] = ()) -> LoopKernel:
        sizes = self._scratch_bytes
        return LoopKernel(tuple(self._stages), self._packings, sizes["shared"], sizes["private"], tuple(reaches))

    def argument(self, position: int, dtype: DTypeLike, name: str) -> Pointer:
        return Pointer(Buffer(POINTER, 1, name, position), DType.of(dtype))

    def packed(self, position: int, packing: Packing, name: str = "weights") -> Pointer:
        """A constant argument, rearranged at compile time."""
        position = position if self._inlined is None else self._inlined[position]
        self._packings[position] = packing
        return self.argument(position, FLOAT32, name)

    def scratch(self, name: str, size: int, scope: Scope, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Temporary memory: `shared` lasts through all stages, `private` through one work item."""
        dtype = DType.of(dtype)
        scope = scope if self._inlined is None else "private"
        offset = self._scratch_bytes[scope]
        self._scratch_bytes[scope] += round_up(dtype.nbytes(size), ALIGNMENT)
        argument = self._shared_argument if scope == "shared" else None
        return Pointer(Buffer(POINTER, 1, name, argument, offset), dtype)

    def local(self, name: str, size: int, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Memory for the threads of one work-group."""
        return Pointer(Local(POINTER, 1, name, None, 0, size), DType.of(dtype))

    def zeros(self, size: int) -> Pointer:
        return Pointer(Table(POINTER, 1, FLOAT32, (0.0,) * size), FLOAT32)

    def lookup(self, values: Sequence[int], position: Index, name: str) -> Expr:
        """`values[position]`, for a position known only at run time."""
        if len(set(values)) == 1:
            return constant(values[0])
        var = Var(INDEX, 1, name, min(values), max(values))
        table = Pointer(Table(POINTER, 1, INDEX, tuple(values)), INDEX)
        self._body.append(Let(var, (table + position).load()))
        return var

    def let(self, value: Expr, name: str = "t") -> Expr:
        """Evaluate now, so that later uses neither repeat a load nor see later assignments."""
        if isinstance(value, Const | Var):
            return value
        limits = bounds(value) if value.dtype == INDEX else ()
        var = Var(value.dtype, value.lanes, name, *limits)
        self._body.append(Let(var, value))
        return var

    def pin(self, pointer: Pointer, name: str = "p") -> Pointer:
        """Compute an address now, outside the loops that use it. Those a constant apart share a register."""
        terms, displacement = split(pointer.offset)
        address = Pointer(pointer.base, pointer.dtype, linear(terms)).address
        return Pointer(self.let(address, name), pointer.dtype, constant(displacement))

    def register(self, initial: Expr, name: str = "acc") -> Register:
        register = Register(initial.dtype, initial.lanes, name)
        self.assign(register, initial)
        return register

    def assign(self, register: Register, value: Expr) -> None:
        self._body.append(Assign(register, value))

    def store(self, pointer: Pointer, value: Expr, stride: int = 1) -> None:
        self._body.append(Store(pointer, value, stride))

    def prefetch(self, pointer: Pointer) -> None:
        self._body.append(Prefetch(pointer))

    def barrier(self) -> None:
        self._body.append(Barrier("local"))

    @contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        outer, self._body = self._body, body
        yield
        self._body = outer

    def parallel(self, *extents: int) -> Iterator[tuple[Expr, ...]]:
        """Begin a stage with one work item for each index. Neighbours tend to share a thread."""
        if self._thread is not None:
            yield from (unravel(item, extents) for item in self.dealt(prod(extents), self._thread))
            self._body.append(Barrier("all"))
        elif self._is_sequential:
            yield from self.grid(extents)
        else:
            yield from self._stage(extents, None)

    def work_groups(self, *extents: int) -> Iterator[tuple[tuple[Expr, ...], Var]]:
        """Begin a stage with a work-group for each index. Yields that index, and the thread's number in its group."""
        thread = variable("thread", self.group_size)
        return ((index, thread) for index in self._stage(extents, thread))

    def _stage(self, extents: Sequence[int], thread: Var | None) -> Iterator[tuple[Expr, ...]]:
        stage = Stage(variable("item", prod(extents)), prod(extents), [], self.group_size, thread)
        if stage.items:
            self._stages.append(stage)
            with self._inside(stage.body):
                yield tuple(self.let(part, "i") for part in unravel(stage.item, extents))

    def dealt(self, count: int, member: Expr, among: int | None = None) -> Iterator[Expr]:
        """Loop over one thread's share of `count` things, which go round a work-group or `among` part of it."""
        among = among or self.group_size
        for turn in self.loop(ceil_div(count, among), name="turn"):
            with self.when((number := turn * among + member) < count):
                self._body.append(Let(var := Var(INDEX, 1, "n", 0, count - 1), number))
                yield var

    def sequence(self, steps: int) -> Iterator[Expr]:
        """A stage of steps that depend on one another. Stages inside it are plain loops, or share a work-group."""
        if self.group_size and self._thread is None:
            for _, thread in self.work_groups():
                self._thread = thread
                yield from self.loop(steps, name="time")
            self._thread = None
        elif self._thread is not None:
            yield from self.loop(steps, name="time")
        else:
            for _ in self.parallel():
                outside, self._is_sequential = self._is_sequential, True
                yield from self.loop(steps, name="time")
                self._is_sequential = outside

    @contextmanager
    def inlined(self, positions: Sequence[int]) -> Iterator[None]:
        """Another kernel's code inside one work item. Its inputs are the arguments at `positions`."""
        self._is_sequential, self._inlined = True, positions
        yield
        self._is_sequential, self._inlined = False, None

    def loop(self, stop: Index, start: Index = 0, name: str = "i") -> Iterator[Expr]:
        first, end = constant(start), constant(stop)
        count = static(end - first)
        if count == 1:
            yield first
        elif bounds(end - first)[1] > 0:
            loop = Loop(Var(INDEX, 1, name, bounds(first)[0], bounds(end)[1] - 1), first, end, [])
            self._body.append(loop)
            with self._inside(loop.body):
                yield loop.var

    def grid(self, extents: Sequence[Index], name: str = "i") -> Iterator[tuple[Expr, ...]]:
        """Nested loops, the first outermost."""
        if not extents:
            yield ()
            return
        for outer in self.loop(extents[0], name=name):
            for inner in self.grid(extents[1:], name):
                yield (outer, *inner)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        body: list[Statement] = []
        if not isinstance(condition, Const):
            self._body.append(If(condition, body))
        elif condition.value:
            body = self._body
        with self._inside(body):
            yield

    def tiles(
        self, extent: int, size: int, first: Index = 0, end: Index | None = None, name: str = "tile"
    ) -> Iterator[Span]:
        """Loop over tiles `first` to `end` of `extent`. A shorter last tile gets code of its own."""
        whole, rest = divmod(extent, size)
        end = constant(ceil_div(extent, size) if end is None else end)
        if whole:
            for tile in self.loop(minimum(end, whole) if rest else end, first, name):
                yield Span(tile * size, size)
        if rest:
            with self.when((end > whole) & (constant(first) <= whole)):
                yield Span(constant(whole * size), rest)

    def tile(self, extent: int, size: int, number: Expr) -> Iterator[Span]:
        """One tile of `extent`. A shorter last tile gets code of its own."""
        whole, rest = divmod(extent, size)
        if whole:
            with self.when(number < whole):
                yield Span(number * size, size)
        if rest:
            with self.when(number >= whole):
                yield Span(constant(whole * size), rest)

    def overlapping_tiles(self, extent: int, size: int, name: str = "tile") -> Iterator[Span]:
        """Loop over equal tiles, the last moved back to fit. For work that is harmless to repeat."""
        size = min(size, extent)
        for tile in self.loop(ceil_div(extent, size), name=name):
            yield Span(minimum(tile * size, extent - size), size)
