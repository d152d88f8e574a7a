"""WebGPU, through wgpu, which drives Metal on Apple's hardware and Vulkan elsewhere."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import lib

from strop.codegen.gpu.drivers.bindings import Separator, binding_of
from strop.codegen.gpu.drivers.driver import Batch, CompiledStage, Dispatch, Driver, KernelRefused, Memory
from strop.codegen.gpu.shader import ROW_OF_GROUPS, stages_of
from strop.ir.loops import Array, ceil_div, round_up

_STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
_TIMESTAMPS = "timestamp-query"
_MOST_QUERIES = 4096  # in one set


class WebGpu(Driver):
    def __init__(self, adapter: Any) -> None:
        super().__init__((wgpu.GPUError, RuntimeError), has_clock=_TIMESTAMPS in adapter.features)
        with self.failures():
            self.device = adapter.request_device_sync(
                required_features=[_TIMESTAMPS] if self.has_clock else [], required_limits=adapter.limits
            )
        # wgpu's Python classes do not offer the length of a tick.
        self.tick_seconds = 1e-9 * lib.wgpuQueueGetTimestampPeriod(self.device.queue._internal)
        self.alignment = max(self.device.limits["min-storage-buffer-offset-alignment"], 16)

    def allocate(self, nbytes: int) -> Memory:
        return self.device.create_buffer(size=round_up(max(nbytes, 1), 16), usage=_STORAGE)

    def write(self, memory: Memory, offset: int, data: Array) -> None:
        if data.size:
            raw = data.reshape(-1).view(np.uint8)
            if raw.size % 4:  # WebGPU copies whole words
                raw = np.pad(raw, (0, -raw.size % 4))
            self.device.queue.write_buffer(memory, offset, raw)

    def read(self, memory: Memory, offset: int, into: Array) -> None:
        if into.size:
            data = self.device.queue.read_buffer(memory, offset, round_up(into.nbytes, 4))
            into.reshape(-1).view(np.uint8)[:] = np.frombuffer(data, np.uint8, into.nbytes)

    def compile(self, text: str) -> list[CompiledStage]:
        kernels = []
        for launch, source in stages_of(text):
            kinds = ["storage"] * len(launch.arguments) + ["uniform"]
            entries = [
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for binding, kind in enumerate(kinds)
            ]
            try:
                group = self.device.create_bind_group_layout(entries=entries)
                pipeline = self.device.create_compute_pipeline(
                    layout=self.device.create_pipeline_layout(bind_group_layouts=[group]),
                    compute={"module": self.device.create_shader_module(code=source), "entry_point": launch.name},
                )
            except wgpu.GPUError as error:
                raise KernelRefused(f"the WebGPU driver refused a kernel: {error}") from None
            kernels.append(CompiledStage(launch, (pipeline, group)))
        return kernels

    def batch(self, dispatches: Sequence[Dispatch]) -> Batch:
        return _WebGpuBatch(self, dispatches)


class _Command(NamedTuple):
    pipeline: Any
    bind_group: Any
    grid: tuple[int, int]


class _WebGpuBatch(Batch):
    def __init__(self, driver: WebGpu, dispatches: Sequence[Dispatch]) -> None:
        super().__init__(driver, len(dispatches))
        self.driver = driver
        self.device = driver.device
        separator = Separator(driver, driver.alignment)
        # For each dispatch: its own command, and any copies that it needs, which count towards its time.
        self._commands = [list(map(self._bound, separator.separated(dispatch))) for dispatch in dispatches]

    def _bound(self, dispatch: Dispatch) -> _Command:
        """Each argument is bound only as far as it reaches, since a binding may be far smaller than a buffer."""
        launch = dispatch.stage.launch
        pipeline, layout = dispatch.stage.handle
        resources = []
        starts = np.zeros(round_up(max(len(launch.arguments), 1), 4), np.int32)
        for number, reach in enumerate(launch.arguments):
            binding = binding_of(dispatch, reach, self.driver.alignment)
            _, offset = dispatch.arguments[reach.argument]
            starts[number] = offset - binding.start
            resources.append({"buffer": binding.memory, "offset": binding.start, "size": binding.size})
        resources.append({"buffer": self.device.create_buffer_with_data(data=starts, usage=wgpu.BufferUsage.UNIFORM)})
        entries = [{"binding": number, "resource": resource} for number, resource in enumerate(resources)]
        grid = min(launch.groups, ROW_OF_GROUPS), ceil_div(launch.groups, ROW_OF_GROUPS)
        return _Command(pipeline, self.device.create_bind_group(layout=layout, entries=entries), grid)

    def _encode(self, encoder: Any, commands: Sequence[_Command], **settings: Any) -> None:
        compute_pass = encoder.begin_compute_pass(**settings)
        for command in commands:
            compute_pass.set_pipeline(command.pipeline)
            compute_pass.set_bind_group(0, command.bind_group)
            compute_pass.dispatch_workgroups(*command.grid)
        compute_pass.end()

    def submit(self) -> None:
        encoder = self.device.create_command_encoder()
        self._encode(encoder, [command for commands in self._commands for command in commands])
        self.device.queue.submit([encoder.finish()])

    def time_on_device(self) -> tuple[Array, float]:
        step = _MOST_QUERIES // 2  # each dispatch takes two timestamps
        seconds = np.zeros(len(self._commands))
        waited = 0.0
        for first in range(0, len(self._commands), step):
            seconds[first : first + step], part_waited = self._stamped(self._commands[first : first + step])
            waited += part_waited
        return seconds, waited

    def _stamped(self, passes: Sequence[Sequence[_Command]]) -> tuple[Array, float]:
        """Run each list of commands between two timestamps. Returns their seconds, and how long the host waited."""
        count = 2 * len(passes)
        usage = wgpu.BufferUsage.QUERY_RESOLVE | wgpu.BufferUsage.COPY_SRC
        ticks = self.device.create_buffer(size=8 * count, usage=usage)
        queries = self.device.create_query_set(type="timestamp", count=count)
        encoder = self.device.create_command_encoder()
        for number, commands in enumerate(passes):
            indices = {"beginning_of_pass_write_index": 2 * number, "end_of_pass_write_index": 2 * number + 1}
            self._encode(encoder, commands, timestamp_writes={"query_set": queries, **indices})
        encoder.resolve_query_set(queries, 0, count, ticks, 0)
        data, waited = self._run_and_read(encoder, ticks)
        stamps = np.frombuffer(data, np.int64)
        return (stamps[1::2] - stamps[::2]) * self.driver.tick_seconds, waited

    def time_on_host(self, number: int, repeats: int) -> float:
        marker = self.driver.allocate(0)
        self.device.queue.read_buffer(marker)  # waits for earlier work
        encoder = self.device.create_command_encoder()
        self._encode(encoder, self._commands[number] * repeats)
        _, waited = self._run_and_read(encoder, marker)
        return waited

    def _run_and_read(self, encoder: Any, memory: Memory) -> tuple[memoryview, float]:
        """Run the commands. Returns the memory's contents after them, and how long the host waited."""
        commands = encoder.finish()
        start = time.perf_counter()
        self.device.queue.submit([commands])
        data = self.device.queue.read_buffer(memory)
        return data, time.perf_counter() - start
