"""The host function that calls a single kernel over and over, for a trial.

It learns the kernel from its `buffers` and `dims`. So one copy serves every trial, here and on a device, and a trial
builds nothing but its kernel.
"""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from typing import TypeVar

from strop.codegen.cpu.cache import cached_function
from strop.codegen.cpu.host import host_object
from strop.codegen.kernel import BuiltKernel
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.functions import moved
from strop.ir.host import BY_CYCLES, HostBuilder, HostFunction, cycles_of_round
from strop.ir.loops import Pointer
from strop.targets import Target

_Address = TypeVar("_Address")


def repeater_buffers(scratch: _Address, stages: Sequence[_Address], arguments: Sequence[_Address]) -> list[_Address]:
    """`stages` are the kernel's functions, and `scratch` has room for every thread."""
    return [scratch, *stages, *arguments]


def repeater_dims(
    kernel: BuiltKernel, scratch_stride: int, is_shifted: Sequence[bool], shifts: Sequence[int]
) -> list[int]:
    """There is one call for each shift, by which the arguments that are marked in `is_shifted` are moved.

    When the run is timed, each call counts as a kernel of its own.
    """
    items = [count for _, count in kernel.stages]
    rounds = [dict(kernel.rounds).get(symbol, 1) for symbol, _ in kernel.stages]
    lists = (items, list(map(int, is_shifted)), kernel.symbol_values, shifts)
    threads = [dict(kernel.threads).get(symbol, BY_CYCLES) for symbol, _ in kernel.stages]
    return [scratch_stride, kernel.cycles, *map(len, lists), *chain(*lists), *rounds, *threads]


@cache
def repeater_object(target: Target) -> bytes:
    return cached_function("repeater", target, lambda: host_object(_repeater(), target))


def _repeater() -> HostFunction:
    host = HostBuilder()
    scratch_stride, cycles, stage_count, argument_count, symbol_count, call_count = map(host.dim, range(6))
    items = Pointer(host.dims, INDEX) + 6
    is_shifted = items + stage_count
    symbol_values = is_shifted + argument_count
    shifts = symbol_values + symbol_count
    rounds = shifts + call_count
    threads = rounds + stage_count
    stages = Pointer(host.buffers, POINTER) + 1
    arguments = stages + stage_count

    host.use_scratch(host.buffer(0), scratch_stride)
    memory = host.allocate(1, (argument_count + symbol_count) * POINTER.bytes)  # block 0 is a model's arena
    shifted = Pointer(memory, POINTER)
    for number in host.loop(symbol_count):  # their values follow the addresses
        host.store(Pointer(memory, INDEX) + argument_count + number, (symbol_values + number).load())
    for call in host.loop(call_count):
        for number in host.loop(argument_count):
            shift = (shifts + call).load() * (is_shifted + number).load()
            host.store(shifted + number, moved((arguments + number).load(), shift))
        for number in host.loop(stage_count):
            own_rounds = host.let((rounds + number).load())
            for _ in host.loop(own_rounds):
                host.launch(
                    call,
                    (stages + number).load(),
                    (items + number).load(),
                    shifted.address,
                    cycles=cycles_of_round(cycles, own_rounds),
                    threads=(threads + number).load(),
                )
    return host.finish()
