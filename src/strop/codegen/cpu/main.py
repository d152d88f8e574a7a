"""A program's host function: writing it, and understanding what it returns.

Its `buffers` are the model's inputs, its outputs, and then `Program.weight_blocks`. With no `buffers` it only
allocates. Its error number n means that check n has failed. Shapes are fixed, so it reads no `dims`.
"""

from bisect import bisect
from collections.abc import Callable
from dataclasses import replace

import msgspec

from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.program import ARENA, FIRST_INPUT, WEIGHTS, Call, Manifest, Program
from strop.errors import InputError
from strop.ir.dtypes import UINT8
from strop.ir.expr import Expr
from strop.ir.functions import is_null, moved, symbol
from strop.ir.host import FIRST_ERROR, OK, OUT_OF_MEMORY, HostBuilder, HostFunction
from strop.ir.loops import Pointer, round_up
from strop.system.memory import address
from strop.targets import Target

_PAGE = 4096  # each thread's scratch starts on one


def with_host_function(program: Program, target: Target) -> Program:
    """Turn a program's list of calls into code, and add the thread pool."""
    objects = (pool_object(target), host_object(host_function(program), target), *program.objects)
    calls = tuple(Call(call.name, call.nodes, call.task, call.schedule) for call in program.manifest.calls)
    return replace(program, manifest=msgspec.structs.replace(program.manifest, calls=calls), objects=objects)


def pool_of(program: Program) -> bytes:
    return program.objects[0]


def code_of(program: Program) -> tuple[bytes, ...]:
    """Return the objects of the host function and its kernels, which run on any pool."""
    return program.objects[1:]


def host_function(program: Program) -> HostFunction:
    manifest = program.manifest
    host = HostBuilder()

    # One block holds the arena, the checks' bytes and each thread's scratch, so that they share huge pages.
    scratch_offset = round_up(manifest.arena_bytes + len(manifest.checks), _PAGE)
    scratch_stride = round_up(manifest.private_bytes, _PAGE)
    arena = host.allocate(0, scratch_offset + host.threads * scratch_stride)
    checks = Pointer(arena, UINT8) + manifest.arena_bytes
    host.use_scratch(moved(arena, scratch_offset), scratch_stride)
    host.return_if(is_null(host.buffers), OK)

    locate = _locator(host, program, arena, checks)
    for number, call in enumerate(manifest.calls):
        arguments = host.argument_list([locate(region, offset) for region, offset in call.arguments])
        for stage, items in call.stages:
            host.launch(number, symbol(stage), items, arguments)

    for check in host.loop(len(manifest.checks)):
        host.return_if((checks + check).load() > 0, FIRST_ERROR + check)
    return host.finish()


def _locator(host: HostBuilder, program: Program, arena: Expr, checks: Pointer) -> Callable[[int, int], Expr]:
    """Return a function that gives the address of an argument from its region and offset."""
    tensor_count = len(program.manifest.inputs) + len(program.manifest.outputs)
    # Borrowed weights lie apart, and elsewhere in each process. Each is a buffer, so that the code is always the same.
    first_weights = address(program.weights)
    blocks = enumerate(program.weight_blocks, tensor_count)
    buffer_by_start = {address(block) - first_weights: number for number, block in blocks if block.size}
    starts = sorted(buffer_by_start)

    def locate(region: int, offset: int) -> Expr:
        if region == ARENA:
            return moved(arena, offset)
        if region == WEIGHTS:
            starts_before = bisect(starts, offset)
            if not starts_before:  # an empty weight, which is never read
                return arena
            start = starts[starts_before - 1]
            return moved(host.buffer(buffer_by_start[start]), offset - start)
        tensor = region - FIRST_INPUT
        if tensor < tensor_count:
            return moved(host.buffer(tensor), offset)
        return (checks + (tensor - tensor_count)).address

    return locate


def raise_for_status(status: int, manifest: Manifest, is_checked: bool) -> None:
    """The outputs are complete even if a check has failed, so that is an error only if `is_checked`."""
    if status == OUT_OF_MEMORY:
        raise MemoryError(f"cannot allocate {manifest.arena_bytes:,} bytes")
    if status >= FIRST_ERROR and is_checked:
        raise InputError(f"{manifest.checks[status - FIRST_ERROR]}.")
