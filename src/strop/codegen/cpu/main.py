"""A program's host function: writing it, and understanding what it returns.

Its `buffers` are the model's inputs, its outputs, and then `Program.weight_blocks`. With no `buffers` it only
allocates. Its error number n means that check n has failed. Shapes are fixed, so it reads no `dims`.
"""

from bisect import bisect
from dataclasses import replace
from typing import NamedTuple

import msgspec

from strop.codegen.cpu.cache import cached_function
from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, KernelCall, Manifest, Program
from strop.errors import InputError
from strop.ir.dtypes import UINT8
from strop.ir.functions import is_null, moved, symbol
from strop.ir.host import FIRST_ERROR, OK, OUT_OF_MEMORY, HostBuilder, HostFunction
from strop.ir.loops import Pointer, round_up
from strop.system.memory import address
from strop.targets import Target

_PAGE = 4096  # each thread's scratch starts on one


class _Outline(NamedTuple):
    """All that decides a host function's code. It is the same in every process, so it can name that in the cache."""

    arena_bytes: int
    private_bytes: int
    checks: int
    stages: list[tuple[tuple[str, int], ...]]  # of each kernel
    arguments: list[list[tuple[int | None, int]]]  # of each kernel: the buffer, or None for the arena, and the offset


def with_host_function(program: Program, target: Target) -> Program:
    """Turn a program's list of calls into code, and add the thread pool."""
    outline = _outline(program)
    main = cached_function(repr(outline), target, lambda: host_object(_host_function(outline), target))
    calls = tuple(KernelCall(call.name, call.nodes, call.task, call.schedule) for call in program.manifest.calls)
    manifest = msgspec.structs.replace(program.manifest, calls=calls)
    return replace(program, manifest=manifest, objects=(pool_object(target), main, *program.objects))


def pool_of(program: Program) -> bytes:
    return program.objects[0]


def code_of(program: Program) -> tuple[bytes, ...]:
    """Return the objects of the host function and its kernels, which run on any pool."""
    return program.objects[1:]


def _host_function(outline: _Outline) -> HostFunction:
    host = HostBuilder()

    # One block holds the arena, the checks' bytes and each thread's scratch, so that they share huge pages.
    scratch_offset = round_up(outline.arena_bytes + outline.checks, _PAGE)
    scratch_stride = round_up(outline.private_bytes, _PAGE)
    arena = host.allocate(0, scratch_offset + host.threads * scratch_stride)
    host.use_scratch(moved(arena, scratch_offset), scratch_stride)
    host.return_if(is_null(host.buffers), OK)

    for kernel, (stages, places) in enumerate(zip(outline.stages, outline.arguments)):
        addresses = [moved(arena if buffer is None else host.buffer(buffer), offset) for buffer, offset in places]
        arguments = host.argument_list(addresses)
        for stage, items in stages:
            host.launch(kernel, symbol(stage), items, arguments)

    checks = Pointer(arena, UINT8) + outline.arena_bytes
    for check in host.loop(outline.checks):
        host.return_if((checks + check).load() > 0, FIRST_ERROR + check)
    return host.finish()


def _outline(program: Program) -> _Outline:
    manifest = program.manifest
    tensor_count = len(manifest.inputs) + len(manifest.outputs)
    # Borrowed weights lie apart, and elsewhere in each process, so each of them is a buffer of its own.
    origin = address(program.weights)
    blocks = enumerate(program.weight_blocks, tensor_count)
    buffer_by_start = {address(block) - origin: number for number, block in blocks if block.size}
    starts = sorted(buffer_by_start)

    def locate(region: int, offset: int) -> tuple[int | None, int]:
        if region == ARENA:
            return None, offset
        if region == WEIGHTS:
            starts_before = bisect(starts, offset)
            if not starts_before:  # an empty weight, which is never read
                return None, 0
            start = starts[starts_before - 1]
            return buffer_by_start[start], offset - start
        tensor = region - FIRST_INPUT
        if tensor < tensor_count:
            return tensor, offset
        check = tensor - tensor_count
        return None, manifest.arena_bytes + check

    stages = [call.stages for call in manifest.calls]
    arguments = [[locate(region, offset) for region, offset in call.arguments] for call in manifest.calls]
    return _Outline(manifest.arena_bytes, manifest.private_bytes, len(manifest.checks), stages, arguments)


def raise_for_status(status: int, manifest: Manifest, is_checked: bool) -> None:
    """The outputs are complete even if a check has failed, so that is an error only if `is_checked`."""
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {manifest.arena_bytes:,} bytes")
    if status >= FIRST_ERROR and is_checked:
        raise InputError(f"{manifest.checks[status - FIRST_ERROR]}.")
