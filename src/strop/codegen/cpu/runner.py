"""Run single kernels in this process, through the same pool of threads as a model's."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from strop.codegen.cpu.native import CallTable, Library, Pool
from strop.codegen.cpu.pool import pool_object
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.codegen.interface import KERNELS_KEPT, NOISE, KernelRunner, TimedCalls
from strop.codegen.kernel import BuiltKernel
from strop.codegen.program import Call
from strop.ir.loops import Array, round_up
from strop.system.memory import address, allocate
from strop.targets import Target
from strop.targets.target import MIB

_MOST_ARGUMENTS = 512
_REGION_STEP = 4 * MIB  # regions grow in steps, so that few kernels need a new one


class CpuRunner(KernelRunner):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._pools: dict[int, tuple[Pool, int]] = {}  # by thread count, each with its bytes of scratch for a thread
        self._regions: dict[int, Array] = {}

    def load(self, kernel: BuiltKernel) -> None:
        _library(kernel.code, kernel.stages)

    def warm_up(self, calls: TimedCalls) -> None:
        """Object code is complete once it is loaded."""

    def run_guarded(self, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded) -> bool:
        shared = Guarded(kernel.shared_bytes)
        buffers = [*inputs, output, shared]
        pool = self._pool(threads, kernel.private_bytes)
        pool.scratch.fill(POISON)
        output.poison()
        table = _table(kernel, [tuple((region, 0) for region in range(len(buffers)))])
        pool.run(table, _pointers([buffer.address for buffer in buffers]))
        margins = pool.scratch.reshape(threads, -1)[:, kernel.private_bytes :][:, :SCRATCH_MARGIN]
        return shared.is_overrun() or bool((margins != POISON).any())

    def time_calls(self, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        clocks = []
        for calls in series:
            regions = _pointers([self._region(number, nbytes) for number, nbytes in enumerate(calls.sizes)])
            table = _table(calls.kernel, calls.arguments_by_call())
            clock = np.zeros(table.stages + 1, np.int64)
            self._pool(threads, calls.kernel.private_bytes).run(table, regions, clock)
            clocks.append(clock)
        return clocks

    def _pool(self, threads: int, private_bytes: int) -> Pool:
        if threads not in self._pools or self._pools[threads][1] < private_bytes:
            room = 2 * private_bytes  # so that most later kernels fit too
            library = Library([pool_object(self._target)], Pool.symbols)
            self._pools[threads] = Pool(library, threads, room, _MOST_ARGUMENTS), room
        return self._pools[threads][0]

    def _region(self, number: int, nbytes: int) -> int:
        """Return the address of at least that many bytes of noise."""
        if number not in self._regions or self._regions[number].size < nbytes:
            self._regions[number] = allocate(round_up(nbytes, _REGION_STEP))
            self._regions[number].view(NOISE.dtype).reshape(-1, NOISE.size)[:] = NOISE
        return address(self._regions[number])


def _pointers(addresses: Sequence[int]) -> "ctypes.Array[ctypes.c_void_p]":
    return (ctypes.c_void_p * len(addresses))(*addresses)


@lru_cache(KERNELS_KEPT)
def _library(code: bytes, stages: tuple[tuple[str, int], ...]) -> Library:
    return Library([code], [symbol for symbol, _ in stages])


def _table(kernel: BuiltKernel, calls: Iterable[tuple[tuple[int, int], ...]]) -> CallTable:
    """Return a program that calls the kernel once with each list of arguments."""
    library = _library(kernel.code, kernel.stages)
    return CallTable([Call("", (), "", "", kernel.stages, arguments) for arguments in calls], library)
