"""A program's host function: writing it, and understanding what it returns.

Its `buffers` are the model's inputs, its outputs, and then `Program.weight_blocks`. With no `buffers` it only
allocates. Its error number n means that check n has failed. `dims.py` describes the `dims` of a program with open
sizes. One with fixed shapes reads none, and all its sizes and offsets are numbers in its code.

It follows the program's flow (see `graph.flow`). `segments.py` writes the code of each segment, and this file the rest.
"""

from collections.abc import Iterable
from dataclasses import replace

import msgspec

from strop.codegen.cpu import dims
from strop.codegen.cpu.cache import cached_function
from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.cpu.outline import OpenOutline, Outline, outline_of
from strop.codegen.cpu.segments import SegmentWriter
from strop.codegen.cpu.sizes import SizeWriter
from strop.codegen.program import KernelCall, Manifest, Program
from strop.errors import InputError
from strop.graph.flow import BranchStep, DrawStep, Flow, LoopStep, ReadStep, Segment, StackedTensor, all_steps
from strop.graph.open_sizes import PLAIN_SETTINGS
from strop.ir.dtypes import BOOL, INDEX, UINT8, UINT64
from strop.ir.expr import Expr, apply, cast, constant, equal, maximum, minimum, where
from strop.ir.functions import NULL, moved
from strop.ir.host import FIRST_ERROR, OUT_OF_MEMORY, HostBuilder, HostFunction
from strop.ir.loops import Pointer
from strop.ir.sizes import LARGEST_SYMBOL
from strop.ops.random import hashed
from strop.targets import Target

_FIRST_STACKED_PARTS = 16  # that a stack has room for, if its loop may stop early


def with_host_function(program: Program, target: Target) -> Program:
    """Turn a program's list of calls into code, and add the thread pool."""
    outline = outline_of(program)
    main = cached_function(repr(outline), target, lambda: host_object(_MainWriter(outline).write(), target))
    calls = tuple(
        KernelCall(call.name, call.nodes, call.task, call.schedule, segment=call.segment)
        for call in program.manifest.calls
    )
    manifest = msgspec.structs.replace(program.manifest, calls=calls, is_random=bool(_draws_of(outline.flow)))
    return replace(program, manifest=manifest, objects=(pool_object(target), main, *program.objects), host_plan=None)


def _draws_of(flow: Flow) -> list[DrawStep]:
    return [step for step in all_steps(flow) if isinstance(step, DrawStep)]


def pool_of(program: Program) -> bytes:
    return program.objects[0]


def code_of(program: Program) -> tuple[bytes, ...]:
    """Return the objects of the host function and its kernels, which run on any pool."""
    return program.objects[1:]


def raise_for_status(status: int, manifest: Manifest, is_checked: bool) -> None:
    """The outputs are complete even if a check has failed, so that is an error only if `is_checked`."""
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {manifest.arena_bytes:,} bytes")
    if status >= FIRST_ERROR and is_checked:
        raise InputError(f"{manifest.checks[status - FIRST_ERROR]}.")


class _MainWriter:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._host = HostBuilder()
        self._sizes = SizeWriter(self._host)
        self._segments = SegmentWriter(self._host, self._sizes, outline)
        self._words = Pointer(self._host.dims, INDEX)
        self._draw_counts = {step: self._host.register(constant(0), "draws") for step in _draws_of(outline.flow)}

    def write(self) -> HostFunction:
        host = self._host
        open_sizes = self._outline.open_sizes
        if open_sizes:
            self._read_axes(open_sizes)
            self._read_settings(open_sizes)
        self._flow(self._outline.flow, constant(0))
        if open_sizes:
            self._segments.report_shapes(open_sizes.late_outputs)
        for check in host.loop(self._outline.checks):
            host.return_if(self._segments.has_failed(check), FIRST_ERROR + check)
        return host.finish()

    def _read_axes(self, outline: OpenOutline) -> None:
        """Check the inputs' shapes and the requirements on them, and give the axes' symbols their values."""
        host = self._host
        for stale in host.loop(outline.layout.length, start=outline.layout.decided):
            host.store(self._words + stale, constant(0))
        open_words = set(outline.axis_words)
        declared = (dim for tensor in outline.inputs for dim in tensor.shape)
        for word, dim in enumerate(declared, dims.FIRST_SIZE):
            given = host.dim(word)
            host.return_if(given < 0 if word in open_words else ~equal(given, dim), dims.WRONG_SHAPE)
        for number, word in enumerate(outline.axis_words):
            self._sizes.bind(number, host.dim(word))
        for number, condition in enumerate(outline.conditions):
            host.return_if(~self._sizes.holds(condition), dims.FIRST_UNMET - number)

    def _read_settings(self, outline: OpenOutline) -> None:
        """A word of 0 stands for a setting's plain value."""
        words = {"room": outline.layout.room, "last_rows": outline.layout.last_rows}
        for name, number in outline.settings.items():
            given = self._host.dim(words[name])
            self._host.return_if(given < 0, dims.TOO_LARGE)
            self._sizes.bind(number, self._host.let(where(equal(given, 0), PLAIN_SETTINGS[name], given)))

    def _decide(self, symbol: int, value: Expr) -> None:
        """Give a symbol its value in the middle of a run, and tell the caller."""
        value = self._host.let(value)
        self._report(symbol, value)
        self._host.return_if(value < 0, dims.TOO_LARGE)
        self._sizes.bind(symbol, value)

    def _report(self, symbol: int, value: Expr) -> None:
        outline = self._outline.open_sizes
        assert outline
        self._host.store(self._words + (outline.layout.decided + symbol - len(outline.axis_words)), value)
        self._host.store(self._words + outline.layout.latest, constant(symbol + 1))

    def _flow(self, flow: Flow, parity: Expr) -> None:
        """`parity` is 0 and 1 in alternate turns of the innermost loop."""
        for step in flow:
            match step:
                case Segment():
                    self._segments.write(step, parity)
                case ReadStep():
                    self._read(step)
                case DrawStep():
                    self._draw(step)
                case BranchStep():
                    self._branch(step, parity)
                case LoopStep():
                    self._loop(step)

    def _read(self, step: ReadStep) -> None:
        elements = Pointer(self._segments.held(step.tensor), UINT8 if step.dtype == BOOL else step.dtype)
        for position, symbol in enumerate(step.symbols):
            value = cast((elements + position).load(), INDEX)
            self._decide(symbol, minimum(value, 1) if step.dtype == BOOL else value)

    def _draw(self, step: DrawStep) -> None:
        """A key is a hash of the seed, the run's number, the step's number and how often this run has taken it."""
        host = self._host
        assert self._outline.open_sizes
        layout = self._outline.open_sizes.layout
        count = self._draw_counts[step]
        seed = host.dim(layout.seed) if step.seed is None else constant(step.seed)
        step_number = list(self._draw_counts).index(step)
        state = cast(seed, UINT64)
        # The first hash keeps apart the runs of two seeds that are a multiple of the generator's step apart.
        for counter in (constant(0), host.dim(layout.run), constant(step_number), count):
            state = host.let(hashed(state, counter))
        host.assign(count, count + 1)
        for position, symbol in enumerate(step.symbols):
            word = apply("and", hashed(state, constant(position)), LARGEST_SYMBOL - 1)
            self._sizes.bind(symbol, host.let(cast(word, INDEX)))

    def _branch(self, step: BranchStep, parity: Expr) -> None:
        host = self._host
        is_first = host.let(~equal(self._sizes.value(step.condition), 0))
        merged = [host.register(constant(0), "size") for _ in step.sizes]
        for side, is_taken in enumerate((is_first, ~is_first)):
            with host.when(is_taken), self._sizes.scope():
                self._flow(step.bodies[side], parity)
                for register, size in zip(merged, step.sizes):
                    host.assign(register, self._sizes.value(size.by_branch[side]))
                for tensor in step.tensors:
                    self._segments.assign(tensor.variable, self._segments.held(tensor.by_branch[side]))
        for register, size in zip(merged, step.sizes):
            self._decide(size.symbol, register)

    def _loop(self, step: LoopStep) -> None:
        host = self._host
        segments = self._segments
        limit = self._sizes.value(step.limit)
        turn = host.register(constant(0), "turn")
        sizes = [host.register(self._sizes.value(size.first), "size") for size in step.sizes]
        for tensor in step.carried:
            segments.assign(tensor.variable, segments.held(tensor.first))
        first_parts = limit if step.goes_on == 1 else minimum(limit, _FIRST_STACKED_PARTS)
        stacks = [_Stack(host, self._sizes, segments, tensor, first_parts) for tensor in step.stacked]

        with host.forever(), self._sizes.scope():
            host.break_if(turn >= limit)
            host.stop_if_asked()
            self._decide(step.turn, turn)
            for register, size in zip(sizes, step.sizes):
                self._decide(size.symbol, register)
            self._flow(step.body, host.let(turn % 2))
            if stacks and step.goes_on == 1:
                self._report(step.turns, limit)  # the stacks take room for all turns at once, so a refusal names this
            for stack in stacks:
                stack.append()
            # One carried tensor may become another, so all the addresses are read before any is changed.
            addresses = [host.let(segments.held(tensor.next)) for tensor in step.carried]
            for tensor, address in zip(step.carried, addresses):
                segments.assign(tensor.variable, address)
            for register, size in zip(sizes, step.sizes):
                host.assign(register, self._sizes.value(size.next))
            host.assign(turn, turn + 1)
            host.break_if(equal(self._sizes.value(step.goes_on), 0))
            self._break_if_failed(step.checks)

        self._decide(step.turns, turn)
        for register, size in zip(sizes, step.sizes):
            self._decide(size.last, register)

    def _break_if_failed(self, checks: Iterable[int]) -> None:
        """The next turn would overwrite a check's byte, and a loop over clamped indices might never end."""
        for check in checks:
            self._host.break_if(self._segments.has_failed(check))


class _Stack:
    """A tensor that grows in each turn. When it is full, it moves to the other of its two blocks."""

    def __init__(
        self, host: HostBuilder, sizes: SizeWriter, segments: SegmentWriter, tensor: StackedTensor, turns: Expr
    ) -> None:
        """Unless the tensor is carried, all its parts have one size, and it starts with room for that many `turns`."""
        first = tensor.first
        self._host = host
        self._sizes = sizes
        self._segments = segments
        self._tensor = tensor
        self._turns_ahead = constant(1) if first else turns
        self._blocks = segments.new_blocks(2)
        self._side = host.register(constant(0), "side")
        self._room = host.register(constant(0), "bytes")
        self._used = host.register(sizes.value(first.nbytes if first else 0), "bytes")
        segments.assign(tensor.variable, segments.held(first.tensor) if first else NULL)

    def append(self) -> None:
        host = self._host
        segments = self._segments
        variable = self._tensor.variable
        added = self._sizes.value(sum(part.nbytes for part in self._tensor.parts))
        # It moves at most once in a turn, since a part may lie in the block that it leaves.
        with host.when(self._used + added > self._room), self._sizes.scope():
            self._sizes.refuse_above(added, dims.BYTES_CEILING / maximum(self._turns_ahead, 1))
            host.assign(self._room, self._used + maximum(self._used, self._turns_ahead * added))
            host.assign(self._side, where(equal(self._side, 0), 1, 0))
            larger = segments.claim(self._blocks + self._side, self._room)
            host.copy(larger, segments.variable(variable), self._used)
            segments.assign(variable, larger)
        for part in self._tensor.parts:
            nbytes = self._sizes.value(part.nbytes)
            host.copy(moved(segments.variable(variable), self._used), segments.held(part.tensor), nbytes)
            host.assign(self._used, self._used + nbytes)
