"""Single kernels on a GPU of this machine: checked inside poisoned margins, and timed by the device's clock."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from strop.compiler.build import BuiltKernel
from strop.ir.loops import Array, round_up
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.measure.machines.machine import NOISE, Sample
from strop.codegen.gpu.drivers.driver import Batch, Dispatch, Kernel, Memory
from strop.codegen.gpu.drivers.opening import driver_of
from strop.codegen.gpu.regions import uploaded
from strop.targets import Target

_MARGIN = SCRATCH_MARGIN  # bytes; a GPU has no pages that could be made inaccessible
_GROWTH = 1 << 22


class GpuBench:
    def __init__(self, target: Target) -> None:
        assert target.gpu
        self._driver, self._most_bytes = driver_of(target), target.gpu.buffer_bytes
        self._noise: dict[int, tuple[Memory, int]] = {}
        self._launched: dict[str, list[Kernel]] = {}

    def compile(self, kernel: BuiltKernel) -> list[Kernel]:
        with self._driver.failures():
            return self._driver.compiled(kernel.code.decode())

    def launch_once(self, sample: Sample) -> None:
        """Some drivers leave most of their compiling to the first launch."""
        if self._launched.get(sample.kernel.digest) is not (stages := self.compile(sample.kernel)):
            self.time_samples([sample])
            self._launched[sample.kernel.digest] = stages
            if len(self._launched) > self._driver.compiled.cache_info().currsize:
                del self._launched[next(iter(self._launched))]

    def run_guarded(self, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded) -> bool:
        """Returns whether it changed anything but the output's pages and its scratch."""
        output.poison()
        guarded = [*inputs, output, scratch := Guarded(kernel.shared_bytes)]
        self._check_size(max(x.pages.size for x in guarded) + 2 * _MARGIN)
        with self._driver.turn():
            buffers = [uploaded(self._driver, _with_margins(x)) for x in guarded]
            self._batch(kernel, [[(memory, _MARGIN + x.offset) for memory, x in zip(buffers, guarded)]]).submit()
            is_intact = True
            for memory, x in zip(buffers, guarded):
                self._driver.read(memory, 0, found := np.empty(x.pages.size + 2 * _MARGIN, np.uint8))
                if x in (output, scratch):
                    x.pages[:] = found[_MARGIN:-_MARGIN]
                is_intact &= np.array_equal(found, _with_margins(x))
        return not is_intact or scratch.is_overrun()

    def time_samples(self, samples: Sequence[Sample]) -> list[Array]:
        clocks = []
        with self._driver.turn():
            for sample in samples:
                regions = [self._region(number, nbytes) for number, nbytes in enumerate(sample.sizes)]
                calls = [
                    [(regions[region], offset if region else offset + shift) for region, offset in sample.arguments]
                    for shift in sample.shifts
                ]
                clocks.append(np.cumsum([0, *self._batch(sample.kernel, calls).time()]) * 1e9)
        return clocks

    def _batch(self, kernel: BuiltKernel, calls: Sequence[Sequence[tuple[Memory, int]]]) -> Batch:
        stages = self.compile(kernel)
        return self._driver.batch([Dispatch(stage, arguments) for arguments in calls for stage in stages])

    def _region(self, number: int, nbytes: int) -> Memory:
        if self._noise.get(number, (None, -1))[1] < nbytes:
            self._check_size(nbytes)
            self._noise.pop(number, None)
            size = min(round_up(nbytes, _GROWTH), self._most_bytes // 16 * 16)
            self._noise[number] = uploaded(self._driver, np.resize(NOISE, size // NOISE.itemsize)), size
        return self._noise[number][0]

    def _check_size(self, nbytes: int) -> None:
        if round_up(nbytes, 16) > self._most_bytes:
            raise MemoryError(f"measuring it takes a buffer of {nbytes:,} bytes, which the device does not allow")


def _with_margins(buffer: Guarded) -> Array:
    return np.pad(buffer.pages, _MARGIN, constant_values=POISON)


@cache
def gpu_bench(target: Target) -> GpuBench:
    return GpuBench(target)
