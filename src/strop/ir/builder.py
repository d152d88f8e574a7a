"""Write loop IR as ordinary Python loops. This kernel doubles each element of a matrix:

    for (row,) in k.parallel(rows):
        for columns in k.tiles(width, lanes):
            k.store(y.at(row, columns.start), x.at(row, columns.start).load(columns.size) * 2)

The Python code runs while the kernel is generated, and each call to the builder adds a statement to it. So a Python
loop over a builder's method does not run once for each index. It runs once for each version of the loop's body that is
needed: above, once for whole vectors, and once more if the last vector is narrower.

A Python loop over `range` is unrolled, since every turn adds its own statements.

Any extent may be open (see `ir.sizes`). Tiles then keep their size, and the loops around them take their length at run
time. What is left over is done in smaller tiles, so the code above serves every `width` as it is. Along a vector's
lanes, `masked_tiles` is faster and makes less code: it finishes with one vector of which only some lanes are active.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import isqrt, prod
from typing import NamedTuple

from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, POINTER, DType, DTypeLike
from strop.ir.expr import (
    TRUE,
    Const,
    Expr,
    Index,
    Var,
    as_dim,
    bounds,
    clamp,
    constant,
    limits,
    maximum,
    minimum,
    ravel,
    split_offset,
    static,
    unravel,
    variable,
)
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
    Parameter,
    Pointer,
    Prefetch,
    Register,
    ScratchScope,
    Stage,
    Statement,
    Store,
    Table,
    ceil_div,
    mask_length,
    round_up,
)
from strop.ir.sizes import Dim, range_of

_LONGEST_LIMIT = 60  # characters of a formula


class Span(NamedTuple):
    """Consecutive indices. Their number is known while generating code, though the first may not be."""

    start: Expr
    size: int

    def indices(self) -> list[Expr]:
        return [self.start + offset for offset in range(self.size)]


class Piece(NamedTuple):
    """Consecutive indices, whose number may be known only at run time."""

    start: Expr
    size: Index


class MaskedSpan(NamedTuple):
    """Consecutive indices in the lanes of vectors. If `active` is given, they are one vector and only so many exist."""

    start: Expr
    size: int
    active: Expr | None = None


def tail_sizes(size: int) -> list[int]:
    """Return the smaller tiles that finish an open extent: 3 and 1 after tiles of 6, and 4 and 1 after tiles of 16.

    Each is one more version of the loop's body, and so adds to the time that building takes.
    """
    return sorted({isqrt(size - 1) + 1, 1} - {size, size - 1} | {1} - {size}, reverse=True)


def _brief_limits(index: Expr) -> tuple[Dim, Dim]:
    """Return an index's limits, with numbers in the place of long formulas. Those prove nothing, and multiply."""
    low, high = limits(index)
    if len(str(low)) > _LONGEST_LIMIT:
        low, _ = range_of(low)
    if len(str(high)) > _LONGEST_LIMIT:
        _, high = range_of(high)
    return low, high


class BlockBuilder:
    """Builds a list of statements: values, stores, loops and branches."""

    def __init__(self) -> None:
        self._body: list[Statement] = []  # where the next statement goes

    @contextmanager
    def _inside(self, body: list[Statement]) -> Iterator[None]:
        """Send statements to the body of a loop or a branch."""
        outer = self._body
        self._body = body
        yield
        self._body = outer

    def append(self, statement: Statement) -> None:
        """Add a statement for which there is no method here."""
        self._body.append(statement)

    # Values

    def let(self, value: Expr, name: str = "t") -> Expr:
        """Evaluate `value` here. Otherwise each use evaluates it again, and sees the stores and assignments between."""
        if isinstance(value, Const | Var) or as_dim(value) is not None:
            return value
        if value.dtype == INDEX:
            var = Var(INDEX, value.lanes, name, *_brief_limits(value))
        else:
            var = Var(value.dtype, value.lanes, name)
        self._body.append(Let(var, value))
        return var

    def let_within(self, index: Expr, extent: Dim, name: str = "t") -> Expr:
        """Like `let`, for an index that is sure to lie in `range(extent)`. Dividing it is then cheaper."""
        var = variable(name, extent)
        self._body.append(Let(var, index))
        return var

    def pin(self, pointer: Pointer, name: str = "p") -> Pointer:
        """Compute an address here, and not in the loops that use it.

        The constant part of the offset is left out, so `x + i` and `x + i + 8` are pinned to the same register.
        """
        varying, displacement = split_offset(pointer.offset)
        address = Pointer(pointer.base, pointer.dtype, varying).address
        return Pointer(self.let(address, name), pointer.dtype, constant(displacement))

    def lookup(self, values: Sequence[int], position: Index, name: str) -> Expr:
        """Return `values[position]`, for a position that is known only at run time."""
        if len(set(values)) == 1:
            return constant(values[0])
        var = Var(INDEX, 1, name, min(values), max(values))
        table = Pointer(Table(POINTER, 1, INDEX, tuple(values)), INDEX)
        self._body.append(Let(var, (table + position).load()))
        return var

    def register(self, initial: Expr, name: str = "acc") -> Register:
        """Return a new value that `assign` can change, such as a running sum."""
        register = Register(initial.dtype, initial.lanes, name)
        self.assign(register, initial)
        return register

    def assign(self, register: Register, value: Expr) -> None:
        self._body.append(Assign(register, value))

    # Memory

    def store(self, pointer: Pointer, value: Expr, stride: Dim = 1, active: Index | None = None) -> None:
        """Write lane `i` of `value` at `pointer + i * stride`. Given `active`, write only that many lanes."""
        self._body.append(Store(pointer, value, stride, mask_length(active, value.lanes)))

    def prefetch(self, pointer: Pointer, soon: bool = False) -> None:
        """Ask for a cache line that will be read later, or `soon`. Any address is harmless."""
        self._body.append(Prefetch(pointer, soon))

    def zeros(self, size: int, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Return read-only memory that holds `size` zeros."""
        dtype = DType.of(dtype)
        return Pointer(Table(POINTER, 1, dtype, (0.0,) * size), dtype)

    # Loops and branches

    def loop(self, stop: Index, start: Index = 0, name: str = "i", may_be_long: bool = False) -> Iterator[Expr]:
        """Loop from `start` up to `stop`. For a single turn no loop is written, and for none the body is left out.

        `may_be_long` lets a run stop inside a loop that data can make take seconds.
        """
        start = constant(start)
        stop = constant(stop)
        count = stop - start
        if static(count) == 1:
            yield start
            return
        _, most_turns = bounds(count)
        if most_turns <= 0:
            return
        lowest_start, _ = limits(start)
        _, highest_stop = limits(stop)
        loop = Loop(Var(INDEX, 1, name, lowest_start, highest_stop - 1), start, stop, [], may_be_long)
        self._body.append(loop)
        with self._inside(loop.body):
            yield loop.var

    def grid(self, extents: Sequence[Index], name: str = "i") -> Iterator[tuple[Expr, ...]]:
        """Nest one loop for each extent, with the first outermost."""
        if not extents:
            yield ()
            return
        for outer in self.loop(extents[0], name=name):
            for inner in self.grid(extents[1:], name):
                yield (outer, *inner)

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        """Run the block only if `condition` holds. A condition that is already known leaves no branch."""
        body: list[Statement]
        if isinstance(condition, Const):
            body = self._body if condition.value else []
        else:
            body = []
            self._body.append(If(condition, body))
        with self._inside(body):
            yield

    def tiles(
        self,
        extent: Index,
        size: int,
        first: Index = 0,
        end: Index | None = None,
        name: str = "tile",
        tails: Sequence[int] | None = None,
    ) -> Iterator[Span]:
        """Cut `extent` indices into tiles of `size`, and loop over them all, or over those from `first` up to `end`.

        `tiles(10, 4)` yields twice: a tile of 4 inside a loop of two turns, and then the tile of 2 that starts at 8.

        If the last tile's size is known only at run time, it is covered by tiles of the sizes in `tails`, which go down
        to 1. By default those are `tail_sizes(size)`.
        """
        whole_tiles, last_size = self._divided(extent, size)
        first = constant(first)
        is_to_the_end = end is None
        end = constant((constant(extent) + size - 1) // size if end is None else end)
        if static(whole_tiles) != 0:
            stop = whole_tiles if is_to_the_end else minimum(end, whole_tiles)
            for tile in self.loop(end if static(last_size) == 0 else stop, first, name):
                yield Span(tile * size, size)
        if static(last_size) != 0:
            is_included = first <= whole_tiles
            with self.when(is_included if is_to_the_end else (end > whole_tiles) & is_included):
                yield from self._tail(whole_tiles * size, last_size, size, tails, name)

    def tile(self, extent: Index, size: int, number: Expr, tails: Sequence[int] | None = None) -> Iterator[Span]:
        """Pick tile `number` of those that `tiles` loops over. It too yields again for a last tile that is shorter."""
        whole_tiles, last_size = self._divided(extent, size)
        if static(whole_tiles) != 0:
            with self.when(number < whole_tiles):
                yield Span(number * size, size)
        if static(last_size) != 0:
            with self.when(number >= whole_tiles):
                yield from self._tail(whole_tiles * size, last_size, size, tails, "tail")

    def _divided(self, extent: Index, size: int) -> tuple[Expr, Expr]:
        """Return the number of whole tiles, and of the indices that are left."""
        extent = self.let(constant(extent), "extent")
        return extent // size, extent % size

    def _tail(self, start: Expr, count: Expr, size: int, tails: Sequence[int] | None, name: str) -> Iterator[Span]:
        """Loop over the `count` indices that the whole tiles leave."""
        known = static(count)
        if known is not None:
            yield Span(start, known)
            return
        for tail in tail_sizes(size) if tails is None else tails:
            for turn in self.loop(count // tail, name=name):
                yield Span(start + turn * tail, tail)
            start += count // tail * tail
            count %= tail

    def masked_tiles(
        self, extent: Index, size: int, lanes: int, first: Index = 0, end: Index | None = None, name: str = "tile"
    ) -> Iterator[MaskedSpan]:
        """Like `tiles`, along the lanes of vectors. `size` is a multiple of `lanes`.

        If the last tile's size is known only at run time, a loop over single masked vectors covers it. Pass their
        `active` to each load and store.
        """
        whole_tiles, last_size = self._divided(extent, size)
        if static(last_size) is not None:
            for span in self.tiles(extent, size, first, end, name):
                yield MaskedSpan(*span)
            return
        if static(whole_tiles) != 0:
            for tile in self.loop(whole_tiles if end is None else minimum(end, whole_tiles), first, name):
                yield MaskedSpan(tile * size, size)
        is_included = whole_tiles >= first
        with self.when(is_included if end is None else is_included & (whole_tiles < end)):
            yield from self._masked_tail(whole_tiles * size, last_size, lanes)

    def masked_tile(self, extent: Index, size: int, lanes: int, number: Expr) -> Iterator[MaskedSpan]:
        """Pick tile `number` of those that `masked_tiles` loops over."""
        whole_tiles, last_size = self._divided(extent, size)
        if static(last_size) is not None:
            for span in self.tile(extent, size, number):
                yield MaskedSpan(*span)
            return
        if static(whole_tiles) != 0:
            with self.when(number < whole_tiles):
                yield MaskedSpan(number * size, size)
        with self.when(number >= whole_tiles):
            yield from self._masked_tail(whole_tiles * size, last_size, lanes)

    def _masked_tail(self, start: Expr, count: Expr, lanes: int) -> Iterator[MaskedSpan]:
        for vector in self.loop((count + lanes - 1) // lanes, name="vector"):
            active = self.let(clamp(count - vector * lanes, 1, lanes), "active")
            yield MaskedSpan(start + vector * lanes, lanes, active)

    def pieces(self, extent: Index, size: int, name: str = "piece") -> Iterator[Piece]:
        """Like `tiles`, for a body that loops over the indices. For an open extent, one version of it serves all."""
        if static(extent) is not None:
            for span in self.tiles(extent, size, name=name):
                yield Piece(*span)
            return
        for number in self.loop((constant(extent) + size - 1) // size, name=name):
            start = number * size
            yield Piece(start, self.let(maximum(minimum(extent - start, size), 1), "count"))

    def piece(self, extent: Index, size: int, number: Expr) -> Iterator[Piece]:
        """Pick piece `number` of those that `pieces` loops over."""
        if static(extent) is not None:
            for span in self.tile(extent, size, number):
                yield Piece(*span)
        else:
            start = number * size
            yield Piece(start, self.let(clamp(extent - start, 1, size), "count"))

    def overlapping_tiles(self, extent: Index, size: int, name: str = "tile") -> Iterator[Span]:
        """Loop over tiles of one size, so that one version of the body serves all. The last is moved back to fit.

        The tiles of `overlapping_tiles(10, 4)` start at 0, 4 and 6. Use it for work that is harmless to repeat.
        An open extent may be shorter than one tile, so it has a second version, for single indices.
        """
        size = min(size, bounds(extent)[1])
        has_whole_tile = constant(extent) >= size
        with self.when(has_whole_tile):
            for tile in self.loop((extent + size - 1) // size, name=name):
                yield Span(minimum(tile * size, extent - size), size)
        if size > 1 and static(has_whole_tile) != 1:
            with self.when(~has_whole_tile):
                for index in self.loop(extent, name=name):
                    yield Span(index, 1)


class KernelBuilder(BlockBuilder):
    """Builds one kernel: its stages, and the memory that they need. All statements go inside a stage."""

    def __init__(self, arguments: int) -> None:
        """`arguments` counts the kernel's inputs and its output."""
        super().__init__()
        self.group_size = 0  # on a GPU: the threads in each work-group of the stages to come
        self.widest_float = FLOAT64  # that the target has
        self._stages: list[Stage] = []
        self._packings: dict[int, Packing] = {}
        self._scratch_bytes = {"shared": 0, "private": 0}
        self._shared_scratch_position = arguments  # it is passed after the output

        # Inside `sequence` and `inlined`, code that asks for a new stage stays in the current one.
        self._is_one_thread = False  # which then does all the work items
        self._group_thread: Var | None = None  # set if one work-group does them
        self._is_inlined = False
        self._positions: Sequence[int] | None = None  # see `_renumbered`

    def finish(self, reaches: Sequence[tuple[int, int]] = ()) -> LoopKernel:
        return LoopKernel(
            stages=tuple(self._stages),
            packings=self._packings,
            shared_bytes=self._scratch_bytes["shared"],
            private_bytes=self._scratch_bytes["private"],
            reaches=tuple(reaches),
            first_symbol=self._shared_scratch_position + 1,
        )

    # Memory

    def argument(self, position: int, dtype: DTypeLike, name: str) -> Pointer:
        """Return the start of an input or of the output."""
        return Pointer(Buffer(POINTER, 1, name, position), DType.of(dtype))

    def packed(self, position: int, packing: Packing, name: str = "weights") -> Pointer:
        """Return the start of a constant input, as `packing` rearranges it at compile time."""
        if self._positions is not None:
            position = self._positions[position]
        self._packings[position] = packing
        return self.argument(position, packing.dtype, name)

    def scratch(self, name: str, size: Dim, scope: ScratchScope, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Reserve temporary memory for `size` elements.

        All threads see "shared" memory, which lasts through all stages. "private" memory lasts through one work item,
        or through one stage if it is written where `is_first_item` holds.
        """
        dtype = DType.of(dtype)
        if self._is_inlined:
            scope = "private"  # the whole inlined kernel is inside one work item
        byte_offset = self._scratch_bytes[scope]
        self._scratch_bytes[scope] += round_up(dtype.nbytes(size), ALIGNMENT)
        argument = self._shared_scratch_position if scope == "shared" else None
        return Pointer(Buffer(POINTER, 1, name, argument, byte_offset), dtype)

    def parameter(self, pointer: Pointer) -> Expr:
        """Read a scalar. If it has a fixed place in an input, it is a `Parameter`, which no loop reads again."""
        position = pointer.base.argument if isinstance(pointer.base, Buffer) else None
        is_input = position is not None and position < self._shared_scratch_position - 1
        if not is_input or static(pointer.offset) is None:
            return pointer.load()
        return Parameter(pointer.dtype, 1, pointer.base, pointer.offset, constant(1))

    # Stages

    def parallel(self, *extents: Dim) -> Iterator[tuple[Expr, ...]]:
        """Begin a stage with one work item for each index into `extents`. Neighbouring items tend to share a thread."""
        if self._group_thread is not None:
            for item in self.dealt(prod(extents), self._group_thread):
                yield unravel(item, extents)
            self._body.append(Barrier("all"))
        elif self._is_one_thread:
            yield from self.grid(extents)
        else:
            yield from self._stage(extents, thread=None)

    def _stage(self, extents: Sequence[int], thread: Var | None, rounds: Dim = 1) -> Iterator[tuple[Expr, ...]]:
        items = prod(extents)
        if not items:
            return
        stage = Stage(variable("item", items), items, [], self.group_size, thread, rounds)
        self._stages.append(stage)
        with self._inside(stage.body):
            yield tuple(self.let(index, "i") for index in unravel(stage.item, extents))

    def is_first_item(self) -> Expr:
        """Return whether no item of this stage has run on this thread yet. Only processors can tell.

        A thread can thus prepare in private scratch what all its items need, which saves a stage and its barrier.
        """
        if self._is_one_thread:
            return TRUE
        stage = self._stages[-1]
        is_first = Var(BOOL, 1, "is_first") if stage.is_first is None else stage.is_first
        self._stages[-1] = replace(stage, is_first=is_first)
        return is_first

    @property
    def runs_items_in_order(self) -> bool:
        """Whether `parallel` is a plain loop here, as it is inside `sequence` and `inlined`."""
        return self._is_one_thread

    def rounds(self, count: Dim, *extents: Dim) -> Iterator[tuple[Expr, tuple[Expr, ...]]]:
        """Begin a stage that runs `count` times, on a processor. Yield the number of the round, and the item's index.

        A round sees all that the rounds before it wrote. Each item counts its rounds, on a cache line of its own.
        """
        spacing = ALIGNMENT // INDEX.bytes
        counters = self.scratch("rounds", prod(extents) * spacing, "shared", INDEX)
        for _ in self.parallel():
            for item in self.loop(prod(extents)):
                self.store(counters + item * spacing, constant(0))
        for index in self._stage(extents, thread=None, rounds=count):
            counter = counters + ravel(index, extents) * spacing
            number = Var(INDEX, 1, "round", 0, count - 1)
            self._body.append(Let(number, counter.load()))
            self.store(counter, number + 1)
            yield number, index

    @contextmanager
    def stages_if(self, flag: Dim) -> Iterator[None]:
        """Give the stages of the block work items only in runs in which `flag` is 1. In the others it must be 0."""
        first = len(self._stages)
        yield
        self._stages[first:] = [replace(stage, items=stage.items * flag) for stage in self._stages[first:]]

    def sequence(self, steps: Dim) -> Iterator[Expr]:
        """Begin a stage that is one loop, each turn of which needs the turn before, as in a recurrent layer.

        One thread runs all of it, or one work-group on a GPU. `parallel` inside it is a loop, and begins no stage.
        """
        if self._group_thread is not None:
            yield from self.loop(steps, name="time")
        elif self.group_size:
            for _, thread in self.work_groups():
                self._group_thread = thread
                yield from self.loop(steps, name="time")
            self._group_thread = None
        else:
            for _ in self.parallel():
                was_one_thread = self._is_one_thread
                self._is_one_thread = True
                yield from self.loop(steps, name="time")
                self._is_one_thread = was_one_thread

    @contextmanager
    def inlined(self, positions: Sequence[int]) -> Iterator[None]:
        """Write a whole other kernel inside one work item. Its input `n` is this kernel's input `positions[n]`."""
        self._is_one_thread = self._is_inlined = True
        with self._renumbered(positions):
            yield
        self._is_one_thread = self._is_inlined = False

    @contextmanager
    def _renumbered(self, positions: Sequence[int]) -> Iterator[None]:
        """Write another kernel as part of this one. Its input `n` is this kernel's input `positions[n]`."""
        outer = self._positions
        self._positions = positions
        yield
        self._positions = outer

    # Work-groups, on a GPU

    def work_groups(self, *extents: int) -> Iterator[tuple[tuple[Expr, ...], Var]]:
        """Begin a stage with one work-group for each index. Yield that index, and the thread's number in its group."""
        thread = variable("thread", self.group_size)
        for index in self._stage(extents, thread):
            yield index, thread

    def local(self, name: str, size: int, dtype: DTypeLike = FLOAT32) -> Pointer:
        """Reserve memory for `size` elements that the threads of one work-group share."""
        return Pointer(Local(POINTER, 1, name, argument=None, size=size), DType.of(dtype))

    def barrier(self) -> None:
        """Wait for all threads of the work-group. Each then sees what the others wrote to local memory."""
        self._body.append(Barrier("local"))

    def dealt(self, count: int, member: Expr, among: int | None = None) -> Iterator[Expr]:
        """Share out the numbers below `count` among some threads, and loop over those of thread `member`.

        Among 4 threads, member 1 gets 1, 5, 9 and so on. By default the whole work-group takes part.
        """
        threads = among or self.group_size
        for turn in self.loop(ceil_div(count, threads), name="turn"):
            number = turn * threads + member
            with self.when(number < count):
                bounded = Var(INDEX, 1, "n", 0, count - 1)
                self._body.append(Let(bounded, number))
                yield bounded
