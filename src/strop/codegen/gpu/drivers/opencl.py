"""OpenCL, through pyopencl."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyopencl as cl

from strop.codegen.gpu.drivers.driver import (
    Batch,
    CompiledStage,
    Dispatch,
    Driver,
    GroupTooLarge,
    KernelRefused,
    Memory,
)
from strop.codegen.gpu.shader import ShaderLaunch, stages_of
from strop.ir.loops import Array, round_up


class OpenCl(Driver):
    def __init__(self, device: Any) -> None:
        super().__init__((cl.Error,), has_clock=True)
        self._device = device
        with self.failures():
            self.context = cl.Context([device])
            self.queue = cl.CommandQueue(self.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def allocate(self, nbytes: int) -> Memory:
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, round_up(max(nbytes, 1), 16))

    def write(self, memory: Memory, offset: int, data: Array) -> None:
        if data.size:
            cl.enqueue_copy(self.queue, memory, data.reshape(-1).view(np.uint8), dst_offset=offset)

    def read(self, memory: Memory, offset: int, into: Array) -> None:
        if into.size:
            cl.enqueue_copy(self.queue, into.reshape(-1).view(np.uint8), memory, src_offset=offset)

    def compile(self, text: str) -> list[CompiledStage]:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                program = cl.Program(self.context, text).build("-w", cache_dir=False)  # drivers keep their own
        except cl.Error as error:
            raise KernelRefused(f"the OpenCL driver refused a kernel: {error}") from None
        launches = [launch for launch, _ in stages_of(text)]
        for launch in launches:
            self._check_group(program, launch)
        return [CompiledStage(launch, program) for launch in launches]

    def _check_group(self, program: Any, launch: ShaderLaunch) -> None:
        kernel = cl.Kernel(program, launch.name)
        allowed = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, self._device)
        if launch.threads > allowed:
            raise GroupTooLarge(
                f"its work-groups have {launch.threads} threads, and the driver allows {allowed} for this kernel",
                allowed,
            )

    def batch(self, dispatches: Sequence[Dispatch]) -> Batch:
        return _OpenClBatch(self, dispatches)


class _OpenClBatch(Batch):
    def __init__(self, driver: OpenCl, dispatches: Sequence[Dispatch]) -> None:
        super().__init__(driver, len(dispatches))
        self.queue = driver.queue
        self.launches = []
        self._held = dispatches  # a kernel does not keep its buffers alive
        for (launch, program), arguments in dispatches:
            kernel = cl.Kernel(program, launch.name)  # its own, which keeps its arguments
            for number, reach in enumerate(launch.arguments):
                memory, offset = arguments[reach.argument]
                kernel.set_arg(2 * number, memory)
                kernel.set_arg(2 * number + 1, np.uint64(offset))
            self.launches.append((kernel, (launch.groups * launch.threads,), (launch.threads,)))

    def _enqueued(self) -> list[Any]:
        return [cl.enqueue_nd_range_kernel(self.queue, *launch) for launch in self.launches]

    def submit(self) -> None:
        self._enqueued()
        self.queue.flush()

    def time_on_device(self) -> tuple[Array, float]:
        start = time.perf_counter()
        events = self._enqueued()
        self.queue.finish()
        waited = time.perf_counter() - start
        return np.array([1e-9 * (event.profile.end - event.profile.start) for event in events]), waited

    def time_on_host(self, number: int, repeats: int) -> float:
        self.queue.finish()
        start = time.perf_counter()
        for _ in range(repeats):
            cl.enqueue_nd_range_kernel(self.queue, *self.launches[number])
        self.queue.finish()
        return time.perf_counter() - start
