"""Run single kernels in this process, on the same thread pool as a model's."""

import ctypes
from collections.abc import Sequence
from functools import cached_property, lru_cache

from strop.codegen.cpu.host import pool_object
from strop.codegen.cpu.native import LoadedMain, LoadedObjects, ThreadPool
from strop.codegen.cpu.repeater import repeater_buffers, repeater_dims, repeater_object
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.codegen.interface import KERNELS_KEPT, NOISE, KernelRunner, TimedCalls
from strop.codegen.kernel import BuiltKernel
from strop.ir.host import OK
from strop.ir.loops import Array, round_up
from strop.system.memory import address, allocate
from strop.targets import Target
from strop.targets.target import MIB

_PAGE = 4096
_REGION_STEP = 4 * MIB  # regions grow in steps, so that few kernels need a new one


class CpuRunner(KernelRunner):
    def __init__(self, target: Target) -> None:
        self._target = target
        self._pools: dict[int, ThreadPool] = {}  # these two by thread count
        self._scratches: dict[int, Array] = {}
        self._regions: dict[int, Array] = {}

    def load(self, kernel: BuiltKernel) -> None:
        _loaded(kernel.code, _symbols_of(kernel))

    def warm_up(self, calls: TimedCalls) -> None:
        """Object code is complete once it is loaded."""

    def run_guarded(self, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded) -> bool:
        shared = Guarded(kernel.shared_bytes)
        arguments = [buffer.address for buffer in (*inputs, output, shared)]
        scratch = self._scratch(threads, kernel.private_bytes)
        scratch.fill(POISON)
        output.poison()
        self._repeat(threads, kernel, arguments, [False] * len(arguments), shifts=[0])
        margins = scratch[:, kernel.private_bytes :][:, :SCRATCH_MARGIN]
        return shared.is_overrun() or bool((margins != POISON).any())

    def time_calls(self, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        times = []
        for calls in series:
            regions = [self._region(number, nbytes) for number, nbytes in enumerate(calls.sizes)]
            arguments = [regions[region] + offset for region, offset in calls.arguments]
            is_shifted = [region == 0 for region, _ in calls.arguments]
            times.append(self._repeat(threads, calls.kernel, arguments, is_shifted, calls.shifts))
        return times

    @cached_property
    def _repeater(self) -> LoadedMain:
        return LoadedMain([repeater_object(self._target)])

    def _repeat(
        self,
        threads: int,
        kernel: BuiltKernel,
        arguments: Sequence[int],
        is_shifted: Sequence[bool],
        shifts: Sequence[int],
    ) -> Array:
        """Call the kernel once for each shift, and return the nanoseconds that each call took."""
        code = _loaded(kernel.code, _symbols_of(kernel))
        scratch = self._scratch(threads, kernel.private_bytes)
        buffers = repeater_buffers(address(scratch), [code[symbol] for symbol, _ in kernel.stages], arguments)
        dims = repeater_dims(kernel, scratch.shape[1], is_shifted, shifts)
        c_buffers = (ctypes.c_void_p * len(buffers))(*buffers)
        c_dims = (ctypes.c_int64 * len(dims))(*dims)

        if threads not in self._pools:
            self._pools[threads] = ThreadPool(pool_object(self._target), threads)
        pool = self._pools[threads]
        with pool.timing(len(shifts)) as nanoseconds:
            if self._repeater.call(pool.address, c_buffers, c_dims) != OK:
                raise MemoryError("cannot allocate the list of a kernel's arguments")
        return nanoseconds

    def _scratch(self, threads: int, private_bytes: int) -> Array:
        """Return a row of at least that many bytes for each thread."""
        if threads not in self._scratches or self._scratches[threads].shape[1] < private_bytes:
            stride = round_up(2 * private_bytes, _PAGE)  # so that most later kernels fit too
            self._scratches[threads] = allocate(threads * stride).reshape(threads, stride)
        return self._scratches[threads]

    def _region(self, number: int, nbytes: int) -> int:
        """Return the address of at least that many bytes of noise."""
        if number not in self._regions or self._regions[number].size < nbytes:
            self._regions[number] = allocate(round_up(nbytes, _REGION_STEP))
            self._regions[number].view(NOISE.dtype).reshape(-1, NOISE.size)[:] = NOISE
        return address(self._regions[number])


def _symbols_of(kernel: BuiltKernel) -> tuple[str, ...]:
    return tuple(symbol for symbol, _ in kernel.stages)


@lru_cache(KERNELS_KEPT)
def _loaded(code: bytes, symbols: tuple[str, ...]) -> LoadedObjects:
    return LoadedObjects([code], list(symbols))
