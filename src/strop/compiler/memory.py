"""Decide where each activation lies: in the arena while its segment runs, or in a block that outlasts the segment."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import count

from strop.codegen.interface import BackEnd
from strop.codegen.kernel import BuiltKernel
from strop.codegen.program import ARENA, ChosenAddress, SegmentMemory, variable_region
from strop.compiler.arena import Lifetime, Maxima, allocate_arena, allocate_open_arena
from strop.graph.flow import all_segments
from strop.graph.kernels import Kernel, KernelGraph, Overlay, Storage
from strop.graph.open_sizes import SymbolValues
from strop.ir.formulas import replace_atoms
from strop.ir.sizes import Dim, is_open, least, nominal, symbol, symbol_atom, value_of


class MemoryPlan:
    def __init__(
        self, graph: KernelGraph, codes: Sequence[BuiltKernel], launches: Sequence[int], back_end: BackEnd
    ) -> None:
        """`codes` has one entry for each kernel. So has `launches`: the first of the kernels that run at its time."""
        self._graph = graph
        self._launches = launches
        self._back_end = back_end
        self._maxima = Maxima(_largest_request(graph))
        self._kept = _kept_storages(graph)
        presents = {cache.present for cache in graph.caches}
        self._presents = {number for number, name in enumerate(graph.outputs) if name in presents}
        self.codes = list(codes)  # in the program's symbols
        # The region and the offset of each activation, by its storage, and of each kernel's scratch, by its number.
        self.places: dict[Hashable, tuple[int, Dim]] = {}

        # The flow's variables are followed by one for each segment's kept block, and then by these.
        self._overlay_variables = count(graph.variables + len(all_segments(graph.flow)))

        members: dict[int, list[int]] = defaultdict(list)
        for number, kernel in enumerate(graph.kernels):
            members[kernel.segment].append(number)
        self.segments = tuple(self._segment(x.number, members[x.number]) for x in all_segments(graph.flow))

    def _segment(self, segment: int, numbers: Sequence[int]) -> SegmentMemory:
        graph = self._graph
        for number in numbers:
            self.codes[number] = _in_symbols_of_program(self.codes[number], graph.kernels[number], self._maxima)
        lifetimes = self._lifetimes(numbers)
        kept = {key: life._replace(last=numbers[-1]) for key, life in lifetimes.items() if key in self._kept}
        passing = {key: life for key, life in lifetimes.items() if key not in self._kept}
        kept_variable = graph.variables + segment
        arena_bytes = self._allocate(passing, ARENA)
        kept_bytes = self._allocate(kept, variable_region(kept_variable))
        private_bytes = self._maxima.of(self.codes[number].private_bytes for number in numbers)

        written = dict.fromkeys(graph.kernels[number].output.storage for number in numbers)
        late = graph.sizes.decided_among(graph.outputs.values())
        late_outputs = tuple((x.number, x.type.nbytes) for x in written if x.role == "output" and x.number in late)
        presents = tuple((x.number, x.type.shape) for x in written if x.role == "output" and x.number in self._presents)
        chosen = tuple(self._choose_address(x, x.overlay) for x in written if x.overlay)
        maxima = self._maxima.end_segment()
        return SegmentMemory(
            arena_bytes, private_bytes, kept_bytes, kept_variable, late_outputs, presents, maxima, chosen
        )

    def _choose_address(self, storage: Storage, overlay: Overlay) -> ChosenAddress:
        """Have kernels reach an activation through a variable, since only a run knows where it lies."""
        variable = next(self._overlay_variables)
        chosen = ChosenAddress(variable, overlay.is_there, overlay.output, *self.places[storage])
        self.places[storage] = (variable_region(variable), 0)
        return chosen

    def _lifetimes(self, numbers: Sequence[int]) -> dict[Hashable, Lifetime]:
        """Return those of the activations that some kernels are the first to use, and of their shared scratch."""
        lifetimes: dict[Hashable, Lifetime] = {}
        for number in numbers:
            kernel = self._graph.kernels[number]
            for storage in (place.storage for place in (*kernel.inputs, kernel.output)):
                if storage.role == "activation" and storage not in self.places:
                    first = lifetimes[storage].first if storage in lifetimes else self._launches[number]
                    lifetimes[storage] = Lifetime(first, number, storage.nbytes)
            lifetimes[number] = Lifetime(number, number, self.codes[number].shared_bytes)
        return lifetimes

    def _allocate(self, lifetimes: dict[Hashable, Lifetime], region: int) -> Dim:
        """Give each of these a place in a region, and return its size."""
        back_end = self._back_end
        offsets: dict[Hashable, Dim]
        if self._graph.sizes.count:
            offsets, nbytes = allocate_open_arena(lifetimes, self._maxima, back_end.alignment)
        else:
            offsets, nbytes = allocate_arena(lifetimes, back_end.largest_buffer, back_end.alignment)
        self.places.update({key: (region, offset) for key, offset in offsets.items()})
        return nbytes


def _kept_storages(graph: KernelGraph) -> set[Hashable]:
    """Return the storages that are used after the segment that writes them."""
    segments: dict[Storage, int] = {}
    kept = {place.storage for place in graph.held}
    for kernel in graph.kernels:
        for place in (*kernel.inputs, kernel.output):
            if segments.setdefault(place.storage, kernel.segment) != kernel.segment:
                kept.add(place.storage)
    return {storage for storage in kept if storage.type.size != 0}


def _largest_request(graph: KernelGraph) -> SymbolValues:
    """Return the expected sizes at which the activations take most memory, since a tight arena saves most there."""
    if not graph.expected:
        return tuple(nominal(symbol(number)) for number in range(graph.sizes.count))
    nbytes = {kernel.output.storage.type.nbytes for kernel in graph.kernels}
    requests = [course.values for course in graph.expected]
    return max(requests, key=lambda request: sum(value_of(dim, request) for dim in nbytes))


def _in_symbols_of_program(code: BuiltKernel, kernel: Kernel, maxima: Maxima) -> BuiltKernel:
    """Like `BuiltKernel.at`, where the values of the kernel's symbols are symbols of the program."""
    values = tuple(maxima.of([meaning]) for meaning in kernel.symbols)
    renamed = {symbol_atom(number): value for number, value in enumerate(values)}
    has_output = least(kernel.output.operand.type.size, 1)

    def scratch(nbytes: Dim) -> Dim:
        """A kernel with an empty output is not launched, however long its inputs' axes are."""
        return replace_atoms(nbytes, renamed) * has_output if is_open(nbytes) else nbytes

    return replace(
        code,
        stages=tuple((name, replace_atoms(items, renamed)) for name, items in code.stages),
        rounds=tuple((name, replace_atoms(count, renamed)) for name, count in code.rounds),
        shared_bytes=scratch(code.shared_bytes),
        private_bytes=scratch(code.private_bytes),
        symbol_values=values,
    )
