"""Join built kernels, packed weights and an arena into a program."""

from collections.abc import Hashable, Mapping
from typing import TypeAlias

import numpy as np

from strop.codegen.pool import pool_object
from strop.compiler.arena import Lifetime, allocate_arena
from strop.compiler.build import BuiltKernel
from strop.graph.kernels import KernelGraph, Placement
from strop.graph.task import Variant
from strop.ir.loops import ALIGNMENT, Array, Packing, round_up
from strop.runtime.memory import allocate
from strop.runtime.program import ARENA, FIRST_INPUT, WEIGHTS, Call, Manifest, Program
from strop.schedules import Schedule
from strop.targets import Target

Plan: TypeAlias = Mapping[Variant, Schedule]


def link(graph: KernelGraph, plan: Plan, built: Mapping[Variant, BuiltKernel], target: Target, threads: int) -> Program:
    offsets, arena_bytes = allocate_arena(_lifetimes(graph, built))
    weights = _Weights()

    def locate(place: Placement, packing: Packing | None) -> tuple[int, int]:
        storage, offset = place.storage, place.offset * np.dtype(place.operand.dtype).itemsize
        match storage.role:
            case "input":
                return FIRST_INPUT + storage.number, offset
            case "output":
                return FIRST_INPUT + len(graph.inputs) + storage.number, offset
            case "activation":
                return ARENA, offsets[storage] + offset
        return WEIGHTS, weights.add(place, packing) + (0 if packing else offset)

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
    objects = (pool_object(target), *{code.digest: code.code for code in used}.values())
    return Program(manifest, objects, weights.join())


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


class _Weights:
    """Constants in the order of their first use, so that a run streams through them."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[int, Placement, Packing | None]] = {}
        self._size = 0

    def add(self, place: Placement, packing: Packing | None) -> int:
        key = (place, packing) if packing else place.storage
        if key not in self._entries:
            self._entries[key] = self._size, place, packing
            self._size += round_up((packing or place.storage.type).nbytes, ALIGNMENT)
        return self._entries[key][0]

    def join(self) -> Array:
        block = allocate(self._size)
        for offset, place, packing in self._entries.values():
            array = packing(place.array) if packing else place.storage.array
            assert array is not None
            block[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        return block
