"""Join built kernels, packed weights and an arena into a program."""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

from strop.codegen.back_ends import back_end_of
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, Call, Manifest, Program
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

Plan: TypeAlias = Mapping[Variant, Schedule]


def link(
    graph: KernelGraph,
    plan: Plan,
    built: Mapping[Variant, BuiltKernel],
    target: Target,
    threads: int,
    shared: SharedWeights | None = None,
) -> Program:
    back_end = back_end_of(target)
    offsets, arena_bytes = allocate_arena(_lifetimes(graph, built), back_end.largest_buffer, back_end.alignment)
    weights = _weights(graph, built)
    weight_bytes, output_bytes = (sum(x.nbytes for x in group.values()) for group in (weights, graph.outputs))
    check_bytes(arena_bytes + weight_bytes + output_bytes, "the model's weights and activations")
    block, parts = (allocate(0), shared.borrow([*weights.values()])) if shared else pack([*weights.values()])
    # NumPy gives an empty slice no meaningful address.
    starts = {identity: address(part) - address(block) if part.size else 0 for identity, part in zip(weights, parts)}

    def locate(place: Placement, packing: Packing | None) -> tuple[int, int]:
        storage, offset = place.storage, place.offset * place.operand.dtype.bytes
        match storage.role:
            case "input":
                return FIRST_INPUT + storage.number, offset
            case "output":
                return FIRST_INPUT + len(graph.inputs) + storage.number, offset
            case "activation":
                return ARENA, offsets[storage] + offset
        return WEIGHTS, starts[Weight(place, packing).identity] + (0 if packing else offset)

    calls = []
    for number, kernel in enumerate(graph.kernels):
        code = built[kernel.variant]
        places = enumerate((*kernel.inputs, kernel.output))
        arguments = (*(locate(place, code.packings.get(at)) for at, place in places), (ARENA, offsets[number]))
        task, schedule = kernel.variant.task.id, str(plan[kernel.variant])
        calls.append(Call(kernel.name, kernel.nodes, task, schedule, code.stages, arguments))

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
    """Of each activation, and under its number, of each kernel's shared scratch."""
    lifetimes: dict[Hashable, Lifetime] = {}
    for number, kernel in enumerate(graph.kernels):
        for storage in (place.storage for place in (*kernel.inputs, kernel.output)):
            if storage.role == "activation":
                first = lifetimes[storage].first if storage in lifetimes else number
                lifetimes[storage] = Lifetime(first, number, storage.type.nbytes)
        lifetimes[number] = Lifetime(number, number, built[kernel.variant].shared_bytes)
    return lifetimes


def _weights(graph: KernelGraph, built: Mapping[Variant, BuiltKernel]) -> dict[Hashable, Weight]:
    """The distinct ones, in the order of their first use."""
    weights = (
        Weight(place, built[kernel.variant].packings.get(at))
        for kernel in graph.kernels
        for at, place in enumerate(kernel.inputs)
        if place.storage.role == "constant"
    )
    return {weight.identity: weight for weight in weights}
