"""Write loop IR as ordinary Python loops. This kernel doubles each element of a matrix:

    for (row,) in k.parallel(rows):
        for columns in k.tiles(width, lanes):
            k.store(y.at(row, columns.start), x.at(row, columns.start).load(columns.size) * 2)

The Python code runs while the kernel is generated, and each call to the builder adds a statement to it. So a Python
loop over a builder's method does not run once for each index. It runs once for each version of the loop's body that is
needed: above, once for whole vectors, and once more if the last vector is narrower.

A Python loop over `range` is unrolled, since every turn adds its own statements.

`KernelBuilder` has three layers: statements (`block_builder.py`), tiles (`tiling.py`), and stages (this file).
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod

from strop.ir.dtypes import BOOL, FLOAT32, FLOAT64, INDEX, POINTER, DType, DTypeLike
from strop.ir.expr import TRUE, Expr, Var, constant, ravel, static, unravel, variable
from strop.ir.loops import (
    ALIGNMENT,
    Barrier,
    Buffer,
    Let,
    Local,
    LoopKernel,
    Packing,
    Parameter,
    Pointer,
    ScratchScope,
    Stage,
    ceil_div,
    round_up,
)
from strop.ir.sizes import Dim
from strop.ir.tiling import MaskedSpan, Piece, Span, TilingBuilder

__all__ = ["KernelBuilder", "MaskedSpan", "Piece", "Span"]  # the builder, and what its loops yield


class KernelBuilder(TilingBuilder):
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

        With the scope "shared", all threads see the same memory, and it keeps its contents through all stages.

        With "private", each thread has its own, and it keeps its contents through one work item. What is written where
        `is_first_item` holds is kept through the whole stage.
        """
        dtype = DType.of(dtype)
        if self._is_inlined:
            scope = "private"  # the whole inlined kernel is inside one work item
        byte_offset = self._scratch_bytes[scope]
        self._scratch_bytes[scope] += round_up(dtype.nbytes(size), ALIGNMENT)
        argument = self._shared_scratch_position if scope == "shared" else None
        return Pointer(Buffer(POINTER, 1, name, argument, byte_offset), dtype)

    def parameter(self, pointer: Pointer) -> Expr:
        """Read a scalar, such as a quantisation scale.

        If the scalar has a fixed place in an input, it is read once, and not in each turn of a loop.
        """
        position = pointer.base.argument if isinstance(pointer.base, Buffer) else None
        is_input = position is not None and position < self._shared_scratch_position - 1
        if not is_input or static(pointer.offset) is None:
            return pointer.load()
        return Parameter(pointer.dtype, 1, pointer.base, pointer.offset, constant(1))

    # Stages

    def parallel(self, *extents: Dim) -> Iterator[tuple[Expr, ...]]:
        """Begin a stage with one work item for each index into `extents`, and yield that index.

        The threads share out the work items. Neighbouring items tend to run on the same thread. A stage starts when all
        items of the stage before it have ended.
        """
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
        """Return the condition that this is the first work item that this thread runs in the stage.

        Under it, a thread can prepare in private scratch what all its items need. That saves a stage, and the wait at
        its end. It is not available on GPUs.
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
        """Begin a stage that runs `count` times. Yield the number of the round, and the work item's index.

        A round sees all that the rounds before it wrote. It is not available on GPUs.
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
        """Run the stages inside this `with` block only if `flag` is 1.

        `flag` is a size that may be open. It must be 0 or 1 in every run.
        """
        first = len(self._stages)
        yield
        self._stages[first:] = [replace(stage, items=stage.items * flag) for stage in self._stages[first:]]

    def sequence(self, steps: Dim) -> Iterator[Expr]:
        """Begin a stage that is one loop, in which each turn needs the turn before, as in a recurrent layer.

        One thread runs the whole loop. On a GPU, one work-group does. Inside the loop, `parallel` is a plain loop and
        begins no stage.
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
