"""Join built kernels, packed weights and an arena into a program.

This decides where each argument of each kernel lies. The back end then turns that list of calls into what it runs: on
a processor, the host function.
"""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, KernelCall, Manifest, Program
from strop.compiler.arena import Lifetime, allocate_arena
from strop.compiler.build import BuiltKernel
from strop.compiler.weights import SharedWeights, Weight, pack
from strop.graph.kernels import KernelGraph, Placement
from strop.graph.limits import check_bytes
from strop.graph.task import Variant
from strop.ir.loops import Packing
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
    offsets, arena_bytes = allocate_arena(_lifetimes(graph, built), back_end.largest_buffer, back_end.alignment)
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

    def locate(place: Placement, packing: Packing | None) -> tuple[int, int]:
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
    for number, kernel in enumerate(graph.kernels):
        code = built[kernel.variant]
        places = enumerate((*kernel.inputs, kernel.output))
        operands = [locate(place, code.packings.get(position)) for position, place in places]
        shared_scratch = (ARENA, offsets[number])
        arguments = (*operands, shared_scratch)
        schedule = str(schedules[kernel.variant])
        calls.append(KernelCall(kernel.name, kernel.nodes, kernel.variant.task.id, schedule, code.stages, arguments))

    used = [built[kernel.variant] for kernel in graph.kernels]
    manifest = Manifest(
        target=target.name,
        system=target.system,
        threads=threads,
        inputs=tuple(graph.inputs.items()),
        outputs=tuple(graph.outputs.items()),
        calls=tuple(calls),
        arena_bytes=arena_bytes,
        private_bytes=max((code.private_bytes for code in used), default=0),
        checks=graph.checks,
    )
    objects = tuple({code.digest: code.code for code in used}.values())
    return back_end.complete(Program(manifest, objects, block, tuple(parts) if shared else ()))


def _lifetimes(graph: KernelGraph, built: Mapping[Variant, BuiltKernel]) -> dict[Hashable, Lifetime]:
    """Return the lifetime of each activation by its storage, and of each kernel's shared scratch by its number."""
    lifetimes: dict[Hashable, Lifetime] = {}
    for number, kernel in enumerate(graph.kernels):
        for storage in (place.storage for place in (*kernel.inputs, kernel.output)):
            if storage.role == "activation":
                first = lifetimes[storage].first if storage in lifetimes else number
                lifetimes[storage] = Lifetime(first, number, storage.type.nbytes)
        lifetimes[number] = Lifetime(number, number, built[kernel.variant].shared_bytes)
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
