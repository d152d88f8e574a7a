"""Join built kernels, packed weights and an arena into a program.

This decides where each argument of each kernel lies. The back end then turns that list of calls into what it runs: on
a processor, the host function.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import TypeAlias

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, KernelCall, Manifest, Program
from strop.compiler.arena import Lifetime, Maxima, allocate_arena, allocate_open_arena
from strop.compiler.build import BuiltKernel
from strop.compiler.weights import SharedWeights, Weight, pack
from strop.graph.kernels import Kernel, KernelGraph, Placement
from strop.graph.limits import check_bytes
from strop.graph.open_sizes import OpenSizes, Requirement, SymbolValues
from strop.graph.task import Variant
from strop.ir.loops import Packing
from strop.ir.sizes import Condition, Dim, is_open, least, nominal, sole_atom, substitute, symbol, value_of
from strop.system.memory import address, allocate
from strop.targets import Target
from strop.templates import Schedule

Schedules: TypeAlias = Mapping[Variant, Schedule]


def link(
    graph: KernelGraph,
    schedules: Schedules,
    built: Mapping[Variant, BuiltKernel],
    target: Target,
    threads: int,
    shared: SharedWeights | None = None,
) -> Program:
    """With `shared`, the program borrows its weights from there, and has no block of its own."""
    back_end = back_end_of(target)
    maxima = Maxima(_largest_request(graph))
    codes = [_in_symbols_of_program(built[kernel.variant], kernel, maxima) for kernel in graph.kernels]
    lifetimes = _lifetimes(graph, codes)
    if graph.sizes.axes:
        offsets, arena_bytes = allocate_open_arena(lifetimes, maxima, back_end.alignment)
    else:
        offsets, arena_bytes = allocate_arena(lifetimes, back_end.largest_buffer, back_end.alignment)
    weights = _weights(graph, built)
    weight_bytes = sum(weight.nbytes for weight in weights.values())
    output_bytes = sum(output.nbytes for output in graph.outputs.values())
    check_bytes(arena_bytes + weight_bytes + output_bytes, "the model's weights and activations")
    if shared:
        block = allocate(0)  # only an address, from which the borrowed weights' offsets count
        parts = shared.borrow(list(weights.values()))
    else:
        block, parts = pack(list(weights.values()))
    # NumPy gives an empty slice no meaningful address.
    starts = {identity: address(part) - address(block) if part.size else 0 for identity, part in zip(weights, parts)}

    def locate(place: Placement, packing: Packing | None) -> tuple[int, Dim]:
        """Return an argument's region and its byte offset there."""
        storage = place.storage
        offset = place.offset * place.operand.dtype.bytes
        match storage.role:
            case "input":
                return FIRST_INPUT + storage.number, offset
            case "output":
                return FIRST_INPUT + len(graph.inputs) + storage.number, offset
            case "activation":
                return ARENA, offsets[storage] + offset
        start = starts[Weight(place, packing).identity]
        return WEIGHTS, start if packing else start + offset  # a packed weight holds only the view that is used

    calls = []
    for number, (kernel, code) in enumerate(zip(graph.kernels, codes)):
        places = (*kernel.inputs, kernel.output)
        operands = [locate(place, code.packings.get(position)) for position, place in enumerate(places)]
        shared_scratch = (ARENA, offsets[number])
        call = KernelCall(
            name=kernel.name,
            nodes=kernel.nodes,
            task=kernel.variant.task.id,
            schedule=str(schedules[kernel.variant]),
            stages=code.stages,
            arguments=(*operands, shared_scratch),
            symbols=code.symbol_values,
            elements=tuple(prod(place.operand.shape) for place in places) if kernel.symbols else (),
        )
        calls.append(call)

    private_bytes = maxima.of(code.private_bytes for code in codes)
    manifest = Manifest(
        target=target.name,
        system=target.system,
        threads=threads,
        inputs=tuple(graph.inputs.items()),
        outputs=tuple(graph.outputs.items()),
        calls=tuple(calls),
        arena_bytes=arena_bytes,
        private_bytes=private_bytes,
        checks=graph.checks,
        sizes=_with_no_negative_size(graph),
        expected=graph.expected,
        maxima=maxima.entries,
    )
    objects = tuple({code.digest: code.code for code in codes}.values())
    return back_end.complete(Program(manifest, objects, block, tuple(parts) if shared else ()))


def _largest_request(graph: KernelGraph) -> SymbolValues:
    """Return the expected sizes at which the activations take most memory, since a tight arena saves most there."""
    if not graph.expected:
        return tuple(nominal(symbol(number)) for number in range(len(graph.sizes.axes)))
    nbytes = {kernel.output.storage.type.nbytes for kernel in graph.kernels}
    return max(graph.expected, key=lambda request: sum(value_of(dim, request) for dim in nbytes))


def _in_symbols_of_program(code: BuiltKernel, kernel: Kernel, maxima: Maxima) -> BuiltKernel:
    """Like `BuiltKernel.at`, where the values of the kernel's symbols are symbols of the program."""
    values = tuple(maxima.of([meaning]) for meaning in kernel.symbols)
    renamed = {atom: value for number, value in enumerate(values) if (atom := sole_atom(symbol(number)))}
    has_output = least(kernel.output.operand.type.size, 1)

    def scratch(nbytes: Dim) -> Dim:
        """A kernel with an empty output is not launched, however long its inputs' axes are."""
        return substitute(nbytes, renamed) * has_output if is_open(nbytes) else nbytes

    return replace(
        code,
        stages=tuple((name, substitute(items, renamed)) for name, items in code.stages),
        shared_bytes=scratch(code.shared_bytes),
        private_bytes=scratch(code.private_bytes),
        symbol_values=values,
    )


def _with_no_negative_size(graph: KernelGraph) -> OpenSizes:
    """Require that no axis is negative. Operators should have seen to that, but memory is safe only if all have."""
    origins: dict[Dim, str] = {}
    for kernel in graph.kernels:
        for place in (*kernel.inputs, kernel.output):
            for dim in filter(is_open, place.operand.shape):
                origins.setdefault(dim, f"node {(*kernel.nodes, kernel.name)[0]!r}")
    for name, tensor in graph.outputs.items():
        for dim in filter(is_open, tensor.shape):
            origins.setdefault(dim, f"output {name!r}")
    conditions: dict[object, str] = {dim >= 0: origin for dim, origin in origins.items()}
    added = (Requirement(x, origin) for x, origin in conditions.items() if isinstance(x, Condition))
    return OpenSizes(graph.sizes.axes, (*graph.sizes.requirements, *added))


def _lifetimes(graph: KernelGraph, codes: Sequence[BuiltKernel]) -> dict[Hashable, Lifetime]:
    """Return the lifetime of each activation by its storage, and of each kernel's shared scratch by its number."""
    lifetimes: dict[Hashable, Lifetime] = {}
    for number, kernel in enumerate(graph.kernels):
        for storage in (place.storage for place in (*kernel.inputs, kernel.output)):
            if storage.role == "activation":
                first = lifetimes[storage].first if storage in lifetimes else number
                lifetimes[storage] = Lifetime(first, number, storage.type.nbytes)
        lifetimes[number] = Lifetime(number, number, codes[number].shared_bytes)
    return lifetimes


def _weights(graph: KernelGraph, built: Mapping[Variant, BuiltKernel]) -> dict[Hashable, Weight]:
    """Return the distinct weights, in the order of their first use."""
    weights = (
        Weight(place, built[kernel.variant].packings.get(at))
        for kernel in graph.kernels
        for at, place in enumerate(kernel.inputs)
        if place.storage.role == "constant"
    )
    return {weight.identity: weight for weight in weights}
