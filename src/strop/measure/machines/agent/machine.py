"""A device at the end of a connection, as a `Machine`."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from strop.codegen.back_ends import target_of
from strop.codegen.cpu import dims
from strop.codegen.cpu.main import code_of, raise_for_status
from strop.codegen.cpu.repeater import repeater_buffers, repeater_dims, repeater_object
from strop.codegen.cpu.size_errors import run_error, size_error
from strop.codegen.feeds import checked_feeds, contiguous, open_feeds
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.codegen.interface import KERNELS_KEPT, NOISE, TimedCalls
from strop.codegen.program import Manifest, Program
from strop.compiler.build import BuiltKernel
from strop.errors import ShapeError, StropError
from strop.graph import limits
from strop.graph.courses import Course
from strop.ir.host import MAIN
from strop.ir.loops import ALIGNMENT, Array, round_up
from strop.ir.sizes import value_of
from strop.ir.tensor import TensorType
from strop.measure.machines.agent.address import DeviceAddress
from strop.measure.machines.agent.client import Agent, DeviceBlock, DeviceRange, RunRequest, RunResult
from strop.measure.machines.agent.facts import ask_facts
from strop.measure.machines.agent.image import flatten
from strop.measure.machines.agent.launch import explained, launch
from strop.measure.machines.agent.protocol import EXIT_NO_MEMORY
from strop.measure.machines.loaded import use_machine
from strop.measure.process import CallFailed, DeviceLost, Interrupted, OutOfMemory
from strop.system.cores import Processor, fastest
from strop.system.pipes import Broken, Link
from strop.targets import Target
from strop.targets.facts import Facts

_PAUSES = (0, 1, 2, 4, 8)  # seconds before each attempt to reconnect
_PAGE = 4096
_WAKE_BELOW = 0.01  # seconds; threads fall asleep between requests, which a shorter run would feel
_ONE_RUN = 1e-6  # seconds of warming up; any time above 0 gives at least one run


class _DeviceMemory:
    """What one life of the agent holds. It is all sent again, as needed, after a crash or a new login."""

    def __init__(self, link: Link, processors: Sequence[Processor] = ()) -> None:
        self.agent = Agent(link)
        self.processors = processors
        self.owned: WeakKeyDictionary[Hashable, Any] = WeakKeyDictionary()
        self.loaded = lru_cache(KERNELS_KEPT + 1)(lambda code: self.load([code]))
        self._noise: dict[int, DeviceBlock] = {}
        self._scratch: DeviceBlock | None = None
        self._threads = 0  # of the agent's pool

    def load(self, objects: Iterable[bytes]) -> dict[str, DeviceRange]:
        """Send code to the device, and return where each of its symbols lies."""
        image = flatten(objects)
        block = self.agent.freeze(self.copy(np.frombuffer(image.code, np.uint8)), is_code=True)
        return {name: block.part(offset) for name, offset in image.symbols.items()}

    def copy(self, array: Array, is_guarded: bool = False) -> DeviceBlock:
        return self.agent.write(self.agent.allocate(array.nbytes, is_guarded), array)

    def mirror(self, buffer: Guarded) -> DeviceRange:
        if buffer not in self.owned:
            self.owned[buffer] = self.agent.freeze(self.copy(buffer.pages, is_guarded=True))
        return DeviceRange(self.owned[buffer], buffer.offset, 0)

    def noise(self, region: int, size: int) -> DeviceBlock:
        if region not in self._noise or self._noise[region].size < size:
            self._noise.pop(region, None)
            self._noise[region] = self.agent.fill(self.agent.allocate(round_up(size, 1 << 22)), NOISE.tobytes())
        return self._noise[region]

    def use_threads(self, threads: int) -> None:
        if threads != self._threads:
            self._threads = threads
            self._scratch = None
            self.agent.start_pool(threads, fastest(self.processors, threads))

    def scratch(self, threads: int, private_bytes: int) -> DeviceBlock:
        """Have a pool of that many threads, and return a block with an equal part for each."""
        self.use_threads(threads)
        if self._scratch is None or self._scratch.size < threads * private_bytes:
            stride = round_up(2 * private_bytes, _PAGE)  # so that most later kernels fit too
            self._scratch = self.agent.allocate(threads * stride)
        return self._scratch

    def repeating(
        self,
        target: Target,
        threads: int,
        kernel: BuiltKernel,
        arguments: Sequence[DeviceRange],
        is_shifted: Sequence[bool],
        shifts: Sequence[int],
    ) -> RunRequest:
        """Return the request that calls a kernel once for each shift."""
        main = self.loaded(repeater_object(target))[MAIN]
        code = self.loaded(kernel.code)
        scratch = self.scratch(threads, kernel.private_bytes)
        buffers = repeater_buffers(scratch.part(), [code[symbol] for symbol, _ in kernel.stages], arguments)
        sizes = repeater_dims(kernel, scratch.size // threads, is_shifted, shifts)
        return RunRequest(main, buffers, sizes, kernels=len(shifts))


class RemoteMachine:
    def __init__(self, address: DeviceAddress, architecture: str | None, facts: Facts | None = None) -> None:
        """With `facts`, the device has been met before, and must turn out to be the same."""
        self._address = address
        self._architecture = architecture
        self._facts = facts
        self._memory: _DeviceMemory | None = None
        self._allowance = np.inf
        self._on_wait: Callable[[float], None] = lambda _: None

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        self._allowance = timeout
        self._on_wait = on_wait

    def facts(self) -> Facts:
        self._connected()
        assert self._facts
        return self._facts

    def close(self) -> None:
        if self._memory:
            self._memory.agent.link.close()
        self._memory = None

    def _connected(self) -> _DeviceMemory:
        """Log in if need be. Only a device that has been met before gets several attempts."""
        if self._memory:
            return self._memory
        cause = ""
        for pause in _PAUSES if self._facts else (0,):
            self._on_wait(pause)
            time.sleep(pause)
            try:
                return self._log_in()
            except Broken as failure:
                cause = explained(self._address, failure)
            except StropError as error:
                cause = str(error)
                break
        spec = self._address.spec
        raise DeviceLost(f"lost {spec} and cannot reconnect: {cause}" if self._facts else f"cannot use {spec}: {cause}")

    def _log_in(self) -> _DeviceMemory:
        architecture = self._facts.architecture if self._facts else self._architecture
        memory = _DeviceMemory(launch(self._address, architecture, lambda seconds: self._on_wait(seconds)))
        facts = ask_facts(memory.agent, self._address)
        if self._facts not in (None, facts):
            memory.agent.link.close()
            raise StropError(f"it is now {facts}, and was {self._facts}. Start again.")
        memory.processors = facts.processors
        self._memory = memory
        self._facts = facts
        return memory

    @contextmanager
    def session(self) -> Iterator[_DeviceMemory]:
        memory = self._connected()
        try:
            yield memory
        except Broken as failure:
            self._memory = None
            if failure.status == EXIT_NO_MEMORY:
                raise OutOfMemory("the device ended the agent, probably for lack of memory") from None
            said = str(failure).splitlines()[-1]
            raise Interrupted(f"the connection to {self._address.spec} was cut ({said})") from None
        except (CallFailed, DeviceLost):
            self._memory = _DeviceMemory(memory.agent.link, memory.processors)
            raise
        except BaseException:  # replies may be outstanding
            self.close()
            raise

    def execute(self, memory: _DeviceMemory, runs: Iterable[RunRequest]) -> list[RunResult]:
        for run in runs:
            memory.agent.submit(run, self._allowance)
        results = memory.agent.results()
        self._allowance -= sum(result.seconds for result in results)
        return results

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        with self.session() as memory:
            agent = memory.agent
            used = kernel.private_bytes
            scratch = agent.fill(memory.scratch(threads, used), bytes([POISON]))
            result = agent.allocate(output.pages.size, is_guarded=True)
            shared = agent.allocate(round_up(kernel.shared_bytes, _PAGE), is_guarded=True)
            start = shared.size - round_up(kernel.shared_bytes, ALIGNMENT)
            stride = scratch.size // threads
            margins = [shared.part(0, start), shared.part(start + kernel.shared_bytes)]
            margins += [scratch.part(at * stride + used, min(stride - used, SCRATCH_MARGIN)) for at in range(threads)]
            arguments = [*map(memory.mirror, inputs), result.part(output.offset), shared.part(start)]
            run = memory.repeating(target, threads, kernel, arguments, [False] * len(arguments), shifts=[0])
            (done,) = self.execute(memory, [replace(run, fetched=[result.part()], margins=margins)])
        output.pages[:] = done.fetched[0]
        return done.is_overrun

    def time_calls(self, target: Target, threads: int, series: Sequence[TimedCalls]) -> list[Array]:
        def prepared(timed: TimedCalls) -> RunRequest:
            regions = [memory.noise(region, size) for region, size in enumerate(timed.sizes)]
            arguments = [regions[region].part(offset) for region, offset in timed.arguments]
            is_shifted = [region == 0 for region, _ in timed.arguments]
            return memory.repeating(target, threads, timed.kernel, arguments, is_shifted, timed.shifts)

        with self.session() as memory:
            return [result.nanoseconds for result in self.execute(memory, map(prepared, series))]

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> RemoteModel:
        self.facts().require_extensions(target_of(program.manifest))
        return RemoteModel(self, program, threads, feeds)


class _ModelRequest:
    """A model's inputs, and the sizes that follow from them.

    The outputs are allocated before `main` is called, so their sizes are worked out here. A late one gets no room, and
    is read from where the run leaves it. The inputs and the outputs pass through this process and must fit its memory,
    which therefore also bounds a run in which data decides sizes. Whether the arena fits, the device's system decides.
    """

    def __init__(self, manifest: Manifest, feeds: Mapping[str, Array]) -> None:
        self._manifest = manifest
        self.output_bytes = [tensor.nbytes for _, tensor in manifest.outputs]
        self.dims: list[int] = []
        if not manifest.is_open:
            self.inputs = checked_feeds(feeds, dict(manifest.inputs), manifest.signature)
            return

        arrays = open_feeds(feeds, manifest)
        self._shapes = {name: array.shape for name, array in arrays.items()}
        values = dims.axis_values(manifest.sizes, self._shapes)
        unmet = manifest.sizes.unmet(values)
        if unmet:
            raise self._early_refusal(dims.FIRST_UNMET - manifest.sizes.requirements.index(unmet))
        late = manifest.late_outputs
        self.output_bytes = [0 if at in late else value_of(size, values) for at, size in enumerate(self.output_bytes)]
        nbytes = sum(array.nbytes for array in arrays.values()) + sum(self.output_bytes)
        if nbytes > limits.MOST_BYTES:
            raise self._early_refusal(dims.OVER_LIMIT, nbytes)
        self.inputs = list(map(contiguous, arrays.values()))

        given = [size for shape in self._shapes.values() for size in shape]
        self.dims = [0] * dims.dims_length(manifest)
        self.dims[dims.ALLOWED_BYTES] = limits.MOST_BYTES if manifest.sizes.decided else dims.BYTES_CEILING
        self.dims[dims.FIRST_SIZE : dims.FIRST_SIZE + len(given)] = given

    def _early_refusal(self, status: int, nbytes: int = 0) -> ShapeError:
        return size_error(status, self._manifest.sizes, self._shapes, nbytes, limits.MOST_BYTES)

    def refusal(self, result: RunResult) -> StropError:
        return run_error(result.status, self._manifest, self._shapes, result.dims)

    def output_types(self, result: RunResult) -> list[TensorType]:
        """Return the outputs' types as a run has reported them."""
        inputs, outputs = ([tensor for _, tensor in named] for named in (self._manifest.inputs, self._manifest.outputs))
        if not self._manifest.is_open:
            return outputs
        slices = dims.shape_slices([*inputs, *outputs])[len(inputs) :]
        return [TensorType(tuple(result.dims[words]), tensor.dtype) for tensor, words in zip(outputs, slices)]


class RemoteModel:
    def __init__(self, device: RemoteMachine, program: Program, threads: int, feeds: Mapping[str, Array]) -> None:
        self._device = device
        self._program = program
        self._threads = threads
        self._last_dims: list[int] = []
        self._seed = 0
        self._run_numbers: Iterator[int] = itertools.repeat(0)
        self.feed(feeds)

    def feed(self, feeds: Mapping[str, Array]) -> None:
        self._request = _ModelRequest(self._program.manifest, feeds)
        self._seconds = np.inf  # of a run

    def seed(self, seed: int) -> None:
        self._seed = int(np.uint64(seed).astype(np.int64))
        self._run_numbers = itertools.count()

    def _next_dims(self) -> list[int]:
        words = list(self._request.dims)
        if self._program.manifest.is_random:
            layout = dims.layout_of(self._program.manifest)
            words[layout.seed] = self._seed
            words[layout.run] = next(self._run_numbers)
        return words

    def _placed(self, memory: _DeviceMemory) -> RunRequest:
        """Send what the device lacks of the program and its inputs, and return the request that runs it."""
        if self not in memory.owned:
            weights = [memory.copy(block).part() for block in self._program.weight_blocks]
            memory.owned[self] = memory.load(code_of(self._program))[MAIN], weights
        request = self._request
        if request not in memory.owned:
            main, weights = memory.owned[self]
            inputs = [memory.copy(array).part() for array in request.inputs]
            outputs = [memory.agent.allocate(nbytes).part() for nbytes in request.output_bytes]
            buffers = [*inputs, *outputs, *weights]
            kernels = len(self._program.manifest.calls)
            memory.owned[request] = RunRequest(main, buffers, request.dims, kernels, fetched=outputs)
        run: RunRequest = memory.owned[request]
        return run

    def _execute(self, warm_up: float = 0, laps: int = 0, fetch: bool = False) -> RunResult:
        if self._seconds < _WAKE_BELOW:
            warm_up = max(warm_up, _ONE_RUN)
        with self._device.session() as memory:
            run = self._placed(memory)
            memory.use_threads(self._threads)
            run = replace(run, dims=self._next_dims(), warm_up=warm_up, laps=laps, fetched=run.fetched if fetch else ())
            (result,) = self._device.execute(memory, [run])
            if fetch and result.status >= 0:
                self._fetch_late_outputs(memory.agent, result)
        if result.status < 0:
            raise self._request.refusal(result)
        self._last_dims = result.dims
        self._seconds = result.nanoseconds.sum() * 1e-9 / max(laps, 1)
        return result

    def _fetch_late_outputs(self, agent: Agent, result: RunResult) -> None:
        manifest = self._program.manifest
        types = self._request.output_types(result)
        for number in manifest.late_outputs:
            result.fetched[number] = agent.read_buffer(len(manifest.inputs) + number, types[number].nbytes)

    def run(self, is_checked: bool) -> list[Array]:
        result = self._execute(fetch=True)
        raise_for_status(result.status, self._program.manifest, is_checked)
        types = self._request.output_types(result)
        return [raw.copy().view(y.dtype).reshape(y.shape) for y, raw in zip(types, result.fetched)]

    def course(self) -> Course:
        return dims.course_of(self._program.manifest, self._last_dims)

    def time_kernels(self, warm_up: float = 0) -> Array:
        return self._execute(warm_up).nanoseconds * 1e-9

    def time_runs(self, count: int) -> Array:
        return self._execute(laps=count).nanoseconds * 1e-9


def attach(address: DeviceAddress, facts: Facts) -> None:
    """Make this worker a worker of a device that has been met before. It logs in when it first needs to."""
    use_machine(RemoteMachine(address, facts.architecture, facts))


def meet(address: DeviceAddress, architecture: str | None) -> Facts:
    """Make this worker a worker of a new device."""
    device = RemoteMachine(address, architecture)
    facts = device.facts()
    use_machine(device)
    return facts
