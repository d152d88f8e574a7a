"""Run single kernels on a GPU of this machine: checked inside poisoned margins, and timed by the device's clock."""

from collections.abc import Sequence

import numpy as np
from cachetools import FIFOCache

from strop.codegen.gpu.drivers.driver import COMPILED_KERNELS_KEPT, Batch, CompiledStage, Dispatch, Driver, Memory
from strop.codegen.gpu.regions import uploaded
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.codegen.interface import NOISE, KernelRunner, TimedCalls
from strop.codegen.kernel import BuiltKernel
from strop.ir.loops import Array, round_up
from strop.targets.gpu import Gpu
from strop.targets.target import MIB

_MARGIN = SCRATCH_MARGIN  # bytes on either side of a buffer; a GPU has no pages that could be made inaccessible
_REGION_STEP = 4 * MIB  # regions grow in steps, so that few kernels need a new one
_BUFFER_UNIT = 16  # drivers round the size of a buffer up to a multiple of this


class GpuRunner(KernelRunner):
    def __init__(self, gpu: Gpu, driver: Driver) -> None:
        self._driver = driver
        self._most_bytes = gpu.buffer_bytes // _BUFFER_UNIT * _BUFFER_UNIT
        self._regions: dict[int, tuple[Memory, int]] = {}  # each with its size
        self._warm: FIFOCache[str, list[CompiledStage]] = FIFOCache(COMPILED_KERNELS_KEPT)  # by digest

    def load(self, kernel: BuiltKernel) -> None:
        self._stages(kernel)

    def warm_up(self, calls: TimedCalls) -> None:
        """Some drivers leave most of their compiling to the first launch."""
        stages = self._stages(calls.kernel)
        if self._warm.get(calls.kernel.digest) is not stages:  # it is new, or the driver has compiled it again
            self.time_calls(1, [calls])
            self._warm[calls.kernel.digest] = stages

    def run_guarded(self, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded) -> bool:
        output.poison()
        scratch = Guarded(kernel.shared_bytes)
        on_host = [*inputs, output, scratch]
        self._check_size(max(buffer.pages.size for buffer in on_host) + 2 * _MARGIN)
        is_overrun = False
        with self._driver.turn():
            on_device = [uploaded(self._driver, _with_margins(buffer)) for buffer in on_host]
            arguments = [(memory, _MARGIN + buffer.offset) for memory, buffer in zip(on_device, on_host)]
            self._batch(kernel, [arguments]).submit()
            for memory, buffer in zip(on_device, on_host):
                found = np.empty(buffer.pages.size + 2 * _MARGIN, np.uint8)
                self._driver.read(memory, 0, found)
                if buffer in (output, scratch):
                    buffer.pages[:] = found[_MARGIN:-_MARGIN]
                if not np.array_equal(found, _with_margins(buffer)):
                    is_overrun = True
        return is_overrun or scratch.is_overrun()

    def time_calls(self, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        times = []
        with self._driver.turn():
            for calls in series:
                regions = [self._region(number, nbytes) for number, nbytes in enumerate(calls.sizes)]
                arguments_by_call = [
                    [(regions[region], offset) for region, offset in arguments]
                    for arguments in calls.arguments_by_call()
                ]
                seconds = self._batch(calls.kernel, arguments_by_call).time()
                times.append(np.reshape(seconds, (len(calls.shifts), -1)).sum(axis=1) * 1e9)
        return times

    def _stages(self, kernel: BuiltKernel) -> list[CompiledStage]:
        with self._driver.failures():
            return self._driver.compiled(kernel.code.decode())

    def _batch(self, kernel: BuiltKernel, arguments_by_call: Sequence[Sequence[tuple[Memory, int]]]) -> Batch:
        stages = self._stages(kernel)
        return self._driver.batch([Dispatch(stage, arguments) for arguments in arguments_by_call for stage in stages])

    def _region(self, number: int, nbytes: int) -> Memory:
        """Return a buffer with at least that many bytes of noise."""
        if number not in self._regions or self._regions[number][1] < nbytes:
            self._check_size(nbytes)
            self._regions.pop(number, None)  # first, so that the device need not hold both
            size = min(round_up(nbytes, _REGION_STEP), self._most_bytes)
            self._regions[number] = uploaded(self._driver, np.resize(NOISE, size // NOISE.itemsize)), size
        return self._regions[number][0]

    def _check_size(self, nbytes: int) -> None:
        if nbytes > self._most_bytes:
            raise MemoryError(f"measuring it takes a buffer of {nbytes:,} bytes, which the device does not allow")


def _with_margins(buffer: Guarded) -> Array:
    return np.pad(buffer.pages, _MARGIN, constant_values=POISON)
