"""Write the segments of a host function: compute their sizes, allocate their memory and launch their kernels.

Block 0 of the pool is the arena, followed by each thread's scratch. Every segment starts it afresh. What must outlast
a segment lies in a block of that segment's own. In a loop it has two, which alternate, so that a turn can read what
the one before it wrote.
"""

from collections.abc import Iterable
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from strop.codegen.cpu import dims
from strop.codegen.cpu.blocks import ARENA_BLOCK
from strop.codegen.cpu.cache_checks import CacheChecks
from strop.codegen.cpu.outline import CallOutline, Location, OpenOutline, Outline
from strop.codegen.cpu.pool import MOST_ITEMS
from strop.codegen.cpu.siblings import run_siblings, sibling_arguments
from strop.codegen.cpu.sizes import SizeWriter
from strop.codegen.program import ARENA, ChosenAddress, SegmentMemory, variable_of
from strop.graph.flow import LoopStep, Segment, all_steps
from strop.ir.dtypes import FLOAT64, INDEX, POINTER, UINT8
from strop.ir.expr import Expr, Index, cast, constant, equal, maximum, minimum, where
from strop.ir.functions import NULL, is_null, moved, symbol
from strop.ir.host import BY_CYCLES, MORE_KERNELS, MOST_CYCLES, OK, CallCycles, HostBuilder, cycles_of_round
from strop.ir.loops import Pointer, Register
from strop.ir.sizes import LARGEST_SYMBOL, Dim, is_open

_PAGE = 4096  # each thread's scratch starts on one
_MOST_TOUCHED_BYTES = 32 << 20
# All threads' scratch takes at most so many bytes, or else what so many threads need. A kernel that needs more than
# its part then runs on fewer threads.
_MOST_SCRATCH_BYTES = 256 << 20
_THREADS_WITH_ANY_SCRATCH = 8


class _Launch(NamedTuple):
    """A `CallOutline` whose sizes have been computed."""

    call: CallOutline
    stages: list[tuple[str, Expr]]
    symbols: list[Expr]
    rounds: dict[str, Expr]
    cycles: Expr
    private_bytes: Expr


class SegmentWriter:
    """It also keeps the addresses that kernels and steps use, and counts the memory that a run holds."""

    def __init__(self, host: HostBuilder, sizes: SizeWriter, outline: Outline) -> None:
        self._host = host
        self._sizes = sizes
        self._outline = outline
        self._words = Pointer(host.dims, INDEX)
        self._checks = self._memory_for_checks()
        self._arena = host.register(NULL, "arena")
        self._variables: dict[int, Register] = {}
        self._block_count = 1
        self._caches = CacheChecks(host, sizes, outline.open_sizes)

        self._arena_bytes = host.register(constant(0), "bytes")  # the most that a segment of this run has needed
        self._block_bytes = host.stack(self._most_blocks, INDEX)  # the same for the other blocks
        for block in host.loop(self._most_blocks, start=1):
            host.store(self._block_bytes + block, constant(0))
        for check in host.loop(outline.checks):
            host.store(self._checks + check, constant(0, UINT8))  # so that it passes if its kernel is skipped

    def _memory_for_checks(self) -> Pointer:
        """Where data decides sizes, the caller sees the checks too. One that has failed may explain a refusal."""
        open_sizes = self._outline.open_sizes
        if open_sizes and open_sizes.layout.checks < open_sizes.layout.length:
            return Pointer((self._words + open_sizes.layout.checks).address, UINT8)
        return self._host.stack(max(self._outline.checks, 1))

    @cached_property
    def _most_blocks(self) -> int:
        outline = self._outline
        kept = sum(memory.kept_bytes != 0 for memory in outline.memory)
        stacks = sum(len(step.stacked) for step in all_steps(outline.flow) if isinstance(step, LoopStep))
        return 1 + 2 * (kept + stacks) + sum(len(memory.late_outputs) for memory in outline.memory)

    @property
    def _open(self) -> OpenOutline:
        assert self._outline.open_sizes
        return self._outline.open_sizes

    # Addresses

    def variable(self, number: int) -> Expr:
        return self._variables[number]

    def assign(self, variable: int, address: Expr) -> None:
        if variable in self._variables:
            self._host.assign(self._variables[variable], address)
        else:
            self._variables[variable] = self._host.register(address, "variable")

    def held(self, number: int) -> Expr:
        return self._address(self._outline.held[number])

    def has_failed(self, check: Index) -> Expr:
        return (self._checks + check).load() > 0

    def _address(self, location: Location) -> Expr:
        match location.base:
            case "arena":
                start: Expr = self._arena
            case "checks":
                start = self._checks.address
            case "buffer":
                start = self._host.buffer(location.number)
            case "variable":
                start = self.variable(location.number)
        return moved(start, self._sizes.value(location.offset))

    def _choose_address(self, chosen: ChosenAddress, is_output: Expr, offset: Expr) -> None:
        own = self._arena if chosen.region == ARENA else self.variable(variable_of(chosen.region))
        output = self._host.buffer(len(self._open.inputs) + chosen.output)
        self.assign(chosen.variable, where(is_output > 0, output, moved(own, offset)))

    # Segments

    def write(self, segment: Segment, parity: Expr) -> None:
        host = self._host
        sizes = self._sizes
        memory = self._outline.memory[segment.number]
        for requirement in segment.requirements:
            number = len(self._open.conditions) + self._requirement_numbers[requirement]
            host.return_if(~sizes.holds(requirement.condition), dims.FIRST_UNMET - number)
        if segment.number == 0:
            self._caches.check_first_shapes()
        self._caches.check_presents(memory.presents)
        for number, entry in memory.maxima:
            sizes.bind_greatest(number, entry)
        # Computing a size may refuse the run, so all of them are computed before anything is allocated.
        cycles_of = cache(self._cycles_of)  # most kernels of a model are alike
        calls = self._outline.calls[segment.number]
        launches = [self._launch_of(call, cycles_of(call.cycles, call.elements)) for call in calls]
        choices = [(x, sizes.value(x.is_output), sizes.value(x.offset)) for x in memory.chosen]

        if launches or segment.number == 0:
            self._start_arena(memory, is_first=segment.number == 0)
        if memory.kept_bytes != 0:
            kept = self.claim(self.new_blocks(2) + parity, sizes.value(memory.kept_bytes))
            self.assign(memory.kept_variable, kept)
        for output, nbytes in memory.late_outputs:
            self._place_output(output, sizes.value(self._caches.output_bytes(output, nbytes)))
        for choice in choices:
            self._choose_address(*choice)
        if launches and len(self._outline.memory) > 1:
            visits = self._words + (self._open.layout.visits + segment.number)
            host.store(visits, visits.load() + 1)

        for launch in launches:
            if launch.call.siblings:
                self._launch_siblings(launch)
            else:
                self._launch_stages(launch)

    def _launch_stages(self, launch: _Launch) -> None:
        host = self._host
        arguments = host.argument_list([*map(self._address, launch.call.arguments), *launch.symbols])
        for stage, items in launch.stages:
            rounds = launch.rounds.get(stage, constant(1))
            for _ in host.loop(rounds, name="round"):
                host.launch(
                    launch.call.kernel,
                    symbol(stage),
                    items,
                    arguments,
                    cycles=cycles_of_round(launch.cycles, rounds) if stage in launch.rounds else launch.cycles,
                    threads=dict(launch.call.threads).get(stage, BY_CYCLES),
                    private_bytes=launch.private_bytes,
                )

    def _launch_siblings(self, launch: _Launch) -> None:
        host = self._host
        call = launch.call
        ((stage, items),) = launch.stages
        lists = [[*map(self._address, own), *launch.symbols] for own in (call.arguments, *call.siblings)]
        host.launch(
            call.kernel + len(call.siblings) * MORE_KERNELS,
            host.address_of(run_siblings),
            items * len(lists),
            host.argument_list(sibling_arguments(symbol(stage), items, lists)),
            cycles=minimum(launch.cycles * len(lists), MOST_CYCLES),
            threads=dict(call.threads).get(stage, BY_CYCLES),
            private_bytes=launch.private_bytes,
        )

    @cached_property
    def _requirement_numbers(self) -> dict[object, int]:
        return {requirement: number for number, requirement in enumerate(self._open.later)}

    def _cycles_of(self, cycles: CallCycles, elements: tuple[Dim, ...]) -> Expr:
        """Do what `CallCycles.at` does, in floats that cannot overflow."""
        counts = [cast(self._sizes.value(count), FLOAT64) for count in elements if is_open(count) and cycles.an_element]
        if not counts:
            return constant(cycles.least)
        total = minimum(sum(counts[1:], counts[0]) * cycles.an_element, float(MOST_CYCLES))
        return self._host.let(maximum(cast(total, INDEX), cycles.least), "cycles")

    def _launch_of(self, call: CallOutline, cycles: Expr) -> _Launch:
        """Compute what a call needs, and refuse sizes that its kernel or the pool cannot take."""
        sizes = self._sizes
        for location in chain(call.arguments, *call.siblings):
            sizes.value(location.offset)
        symbols = list(map(sizes.value, call.symbols))
        stages = [(stage, sizes.value(items)) for stage, items in call.stages]
        if call.elements:
            for elements in call.elements:
                sizes.bound(elements)
            has_output = sizes.value(call.elements[-1]) > 0
            stages = [(stage, where(has_output, items, 0)) for stage, items in stages]
            for value in symbols:
                sizes.refuse_above(where(has_output, value, 0), LARGEST_SYMBOL)
            for _, items in stages:
                sizes.refuse_above(items, MOST_ITEMS // (1 + len(call.siblings)))
        items_of = dict(stages)
        rounds = {stage: where(items_of[stage] > 0, sizes.value(count), 0) for stage, count in call.rounds}
        return _Launch(call, stages, symbols, rounds, cycles, _in_pages(sizes.value(call.private_bytes)))

    # Memory

    def _start_arena(self, memory: SegmentMemory, is_first: bool) -> None:
        """One block holds the arena and each thread's scratch, so that they share huge pages."""
        host = self._host
        scratch_offset = host.let(_in_pages(self._sizes.value(memory.arena_bytes)))
        private_bytes = host.let(_in_pages(self._sizes.value(memory.private_bytes)))
        if self._outline.open_sizes:
            self._sizes.refuse_above(private_bytes, dims.BYTES_CEILING / host.threads)
        least_threads = minimum(host.threads, _THREADS_WITH_ANY_SCRATCH)
        all_scratch = maximum(least_threads * private_bytes, _MOST_SCRATCH_BYTES)
        scratch_stride = host.let(minimum(private_bytes, _in_pages(all_scratch / host.threads + 1)))
        nbytes = host.let(scratch_offset + host.threads * scratch_stride)
        if is_first:
            self._allocate_first_arena(nbytes)
        else:
            with host.when(nbytes > self._arena_bytes):
                self._count_bytes(nbytes - self._arena_bytes)
                self._allocate_arena(nbytes)
        host.use_scratch(moved(self._arena, scratch_offset), scratch_stride)

    def _allocate_first_arena(self, nbytes: Expr) -> None:
        host = self._host
        if not self._outline.open_sizes:
            host.assign(self._arena, host.allocate(ARENA_BLOCK, nbytes))
        else:
            self._report_first_sizes(nbytes)
            block_bytes = self._allocate_arena(nbytes)
            # A caller that allocates ahead of its runs wants to spare them the page faults too.
            touched_bytes = where(is_null(host.buffers), minimum(block_bytes, _MOST_TOUCHED_BYTES), 0)
            for page in host.loop(host.let(touched_bytes // _PAGE)):
                host.store(Pointer(self._arena, UINT8) + page * _PAGE, constant(0, UINT8))
        host.return_if(is_null(host.buffers), OK)

    def _allocate_arena(self, nbytes: Expr) -> Expr:
        host = self._host
        block_bytes = host.let(maximum(nbytes, host.dim(dims.KEPT_BYTES)))
        host.store(self._words + dims.WORKING_BYTES, nbytes)
        host.assign(self._arena_bytes, nbytes)
        host.assign(self._arena, host.allocate(ARENA_BLOCK, block_bytes))
        return block_bytes

    def _report_first_sizes(self, working_bytes: Expr) -> None:
        """Tell the caller the outputs' sizes and the memory, as far as the inputs' shapes decide them."""
        host = self._host
        outline = self._open
        early = [number for number in range(len(outline.outputs)) if number not in outline.late_outputs]
        self.report_shapes(early)
        for number in outline.late_outputs:
            for word in self._shape_words(number):
                host.store(self._words + word, constant(dims.NOT_YET_KNOWN))

        nbytes = working_bytes
        inputs = (self._caches.input_bytes(number, tensor) for number, tensor in enumerate(outline.inputs))
        outputs = (self._caches.output_bytes(number, outline.outputs[number].nbytes) for number in early)
        for own_bytes in (*inputs, *outputs):
            nbytes = host.let(minimum(nbytes + self._sizes.value(own_bytes), dims.BYTES_CEILING))
        host.store(self._words + dims.WORKING_BYTES, working_bytes)
        host.store(self._words + dims.NEEDED_BYTES, constant(0))
        self._count_bytes(nbytes)
        host.return_if(~equal(host.dim(dims.ONLY_SIZES), 0), OK)

    def report_shapes(self, outputs: Iterable[int]) -> None:
        for number in outputs:
            for word, dim in zip(self._shape_words(number), self._open.outputs[number].shape):
                self._host.store(self._words + word, self._sizes.value(dim))

    def _shape_words(self, output: int) -> range:
        words = self._shape_slices[len(self._open.inputs) + output]
        return range(words.start, words.stop)

    @cached_property
    def _shape_slices(self) -> list[slice]:
        return dims.shape_slices([*self._open.inputs, *self._open.outputs])

    def _count_bytes(self, nbytes: Expr) -> None:
        """Add to the memory that the run needs, and refuse too much."""
        host = self._host
        needed_bytes = host.let(minimum(host.dim(dims.NEEDED_BYTES) + nbytes, dims.BYTES_CEILING))
        host.store(self._words + dims.NEEDED_BYTES, needed_bytes)
        host.return_if(needed_bytes >= dims.BYTES_CEILING, dims.TOO_LARGE)
        host.return_if(needed_bytes > host.dim(dims.ALLOWED_BYTES), dims.OVER_LIMIT)

    def new_blocks(self, count: int) -> int:
        """Return the first number of some blocks that nothing else uses."""
        self._block_count += count
        return self._block_count - count

    def claim(self, block: Index, nbytes: Expr) -> Expr:
        """Return the address of a block with at least that many bytes. What it held before is lost.

        What a block grows by within a run counts twice. So a loop whose tensors grow without end is refused at half of
        the allowed memory, before the system runs out, and whatever reads them after the loop still has room.
        """
        host = self._host
        counted = self._block_bytes + block
        most_bytes = host.let(maximum(nbytes, counted.load()))
        added = host.let(minimum(most_bytes - counted.load(), dims.BYTES_CEILING))
        self._count_bytes(host.let(where(counted.load() > 0, 2 * added, added)))
        host.store(counted, most_bytes)
        return host.allocate(block, most_bytes)

    def _place_output(self, output: int, nbytes: Expr) -> None:
        """Write a late output to the caller's buffer if that has room, and else to a block, whose address it gets."""
        host = self._host
        self._count_bytes(nbytes)  # of the caller's own array, whichever it is
        with host.when(nbytes > host.dim(self._open.layout.capacities + output)):
            slot = Pointer(host.buffers, POINTER) + (len(self._open.inputs) + output)
            host.store(slot, self.claim(self.new_blocks(1), nbytes))


def _in_pages(nbytes: Expr) -> Expr:
    return (nbytes + (_PAGE - 1)) // _PAGE * _PAGE
