"""This process as a `Machine`. Single kernels are called through the same pool as a model's."""

import ctypes
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from strop.codegen.cpu.pool import pool_object
from strop.compiler.build import BuiltKernel
from strop.ir.loops import Array, round_up
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.measure.machines.machine import KERNELS_KEPT, NOISE, Machine, Sample
from strop.codegen.gpu.runner import gpu_bench
from strop.system.memory import address, allocate
from strop.runtime.model import Model, time_kernels
from strop.codegen.cpu.native import CallTable, Library, Pool
from strop.codegen.program import Call, Program
from strop.targets import Target
from strop.targets.facts import Facts
from strop.targets.host import host_facts

_MOST_ARGUMENTS = 512


class LocalMachine:
    def __init__(self) -> None:
        self._pools: dict[tuple[Target, int], tuple[Pool, int]] = {}
        self._noise = defaultdict[int, Array](lambda: allocate(0))

    def facts(self) -> Facts:
        return host_facts()

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        """Hung code ends with the worker."""

    def _pool(self, target: Target, threads: int, private_bytes: int) -> Pool:
        if self._pools.get((target, threads), (None, -1))[1] < private_bytes:
            library = Library([pool_object(target)], Pool.symbols)
            self._pools[target, threads] = Pool(library, threads, 2 * private_bytes, _MOST_ARGUMENTS), 2 * private_bytes
        return self._pools[target, threads][0]

    def _region(self, number: int, nbytes: int) -> int:
        if self._noise[number].size < nbytes:
            self._noise[number] = allocate(round_up(nbytes, 1 << 22))
            self._noise[number].view(np.float32).reshape(-1, NOISE.size)[:] = NOISE
        return address(self._noise[number])

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        if target.gpu:
            return gpu_bench(target).run_guarded(kernel, inputs, output)
        buffers = [*inputs, output, shared := Guarded(kernel.shared_bytes)]
        pool = self._pool(target, threads, kernel.private_bytes)
        pool.scratch.fill(POISON)
        output.poison()
        table = _table(kernel, [tuple((region, 0) for region in range(len(buffers)))])
        pool.run(table, (ctypes.c_void_p * len(buffers))(*(buffer.address for buffer in buffers)))
        beyond = pool.scratch.reshape(threads, -1)[:, kernel.private_bytes :][:, :SCRATCH_MARGIN]
        return shared.is_overrun() or bool((beyond != POISON).any())

    def time_samples(self, target: Target, threads: int, samples: Sequence[Sample]) -> list[Array]:
        if target.gpu:
            return gpu_bench(target).time_samples(samples)
        clocks = []
        for sample in samples:
            regions = (ctypes.c_void_p * len(sample.sizes))(*map(self._region, *zip(*enumerate(sample.sizes))))
            calls = (
                tuple((region, offset if region else offset + shift) for region, offset in sample.arguments)
                for shift in sample.shifts
            )
            table = _table(sample.kernel, calls)
            clocks.append(np.zeros(table.stages + 1, np.int64))
            self._pool(target, threads, sample.kernel.private_bytes).run(table, regions, clocks[-1])
        return clocks

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> "LocalModel":
        return LocalModel(Model(program, threads), feeds)


class LocalModel:
    def __init__(self, model: Model, feeds: Mapping[str, Array]) -> None:
        self._model, self._feeds = model, feeds

    def run(self, is_checked: bool) -> list[Array]:
        return self._model._execute(self._feeds, is_checked=is_checked)

    def time_kernels(self, warm_up: float = 0) -> Array:
        until = time.monotonic() + warm_up
        while time.monotonic() < until:
            self.run(is_checked=False)
        return time_kernels(self._model, self._feeds)

    def time_runs(self, count: int) -> Array:
        seconds = np.empty(count)
        for at in range(count):
            start = time.perf_counter()
            self.run(is_checked=False)
            seconds[at] = time.perf_counter() - start
        return seconds


@lru_cache(KERNELS_KEPT)
def _library(code: bytes, stages: tuple[tuple[str, int], ...]) -> Library:
    return Library([code], [symbol for symbol, _ in stages])


def _table(kernel: BuiltKernel, calls: Iterable[tuple[tuple[int, int], ...]]) -> CallTable:
    """A program that calls the kernel once with each list of arguments."""
    library = _library(kernel.code, kernel.stages)
    return CallTable([Call("", (), "", "", kernel.stages, arguments) for arguments in calls], library)


_attached: list[Machine] = [LocalMachine()]


def machine() -> Machine:
    """That of this process: itself, unless it is a worker that has been attached to a device."""
    return _attached[0]


def use_machine(other: Machine) -> None:
    _attached[0] = other
