"""A device at the end of a connection, as a `Machine`."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from strop.codegen.feeds import checked_feeds
from strop.codegen.guarded import POISON, SCRATCH_MARGIN, Guarded
from strop.codegen.interface import KERNELS_KEPT, NOISE, TimedCalls
from strop.codegen.program import Program
from strop.compiler.build import BuiltKernel
from strop.errors import InputError, StropError
from strop.ir.loops import ALIGNMENT, Array, round_up
from strop.measure.machines.agent.address import Address
from strop.measure.machines.agent.client import Agent, Block, Range, Result, Run
from strop.measure.machines.agent.facts import ask_facts
from strop.measure.machines.agent.image import flatten
from strop.measure.machines.agent.launch import explained, launch
from strop.measure.machines.agent.protocol import EXIT_NO_MEMORY
from strop.measure.machines.loaded import use_machine
from strop.measure.process import CallFailed, DeviceLost, Interrupted, OutOfMemory
from strop.system.pipes import Broken, Link
from strop.targets import Target
from strop.targets.facts import Facts

_PAUSES = (0, 1, 2, 4, 8)  # seconds before each attempt to reconnect
_PAGE = 4096
_WAKE_BELOW = 0.01  # seconds; threads fall asleep between requests, which a shorter run would feel


class _Memory:
    """What one life of the agent holds. It is all sent again, as needed, after a crash or a new login."""

    def __init__(self, link: Link) -> None:
        self.agent = Agent(link)
        self.owned: WeakKeyDictionary[Hashable, Any] = WeakKeyDictionary()
        self.kernel = lru_cache(KERNELS_KEPT)(lambda code: self.load([code]))
        self._noise: dict[int, Block] = {}
        self._pool: tuple[int, Block] | None = None

    def load(self, objects: Iterable[bytes]) -> tuple[Block, dict[str, int]]:
        image = flatten(objects)
        return self.agent.freeze(self.copy(np.frombuffer(image.code, np.uint8)), is_code=True), image.symbols

    def copy(self, array: Array, is_guarded: bool = False) -> Block:
        return self.agent.write(self.agent.allocate(array.nbytes, is_guarded), array)

    def mirror(self, buffer: Guarded) -> Range:
        if buffer not in self.owned:
            self.owned[buffer] = self.agent.freeze(self.copy(buffer.pages, is_guarded=True))
        return Range(self.owned[buffer], buffer.offset, 0)

    def noise(self, region: int, size: int) -> Range:
        if region not in self._noise or self._noise[region].size < size:
            self._noise.pop(region, None)
            self._noise[region] = self.agent.fill(self.agent.allocate(round_up(size, 1 << 22)), NOISE.tobytes())
        return self._noise[region].part()

    def scratch(self, threads: int, private_bytes: int) -> Block:
        """That of a pool which has been started."""
        if not self._pool or self._pool[0] != threads or self._pool[1].size < threads * private_bytes:
            self._pool = threads, self.agent.allocate(threads * round_up(2 * private_bytes, _PAGE))
            self.agent.start_pool(self._pool[1], threads)
        return self._pool[1]

    def stages(self, kernel: BuiltKernel, arguments: int) -> tuple[Block, list[tuple[int, int, int, int]]]:
        code, symbols = self.kernel(kernel.code)
        return code, [(symbols[symbol], items, 0, arguments) for symbol, items in kernel.stages]


class RemoteMachine:
    def __init__(self, address: Address, architecture: str | None, facts: Facts | None = None) -> None:
        """With `facts`, the device has been met before, and must turn out to be the same."""
        self._address, self._architecture, self._facts = address, architecture, facts
        self._memory: _Memory | None = None
        self._allowance = np.inf
        self._on_wait: Callable[[float], None] = lambda _: None

    def begin_call(self, timeout: float, on_wait: Callable[[float], None]) -> None:
        self._allowance, self._on_wait = timeout, on_wait

    def facts(self) -> Facts:
        self._connected()
        assert self._facts
        return self._facts

    def close(self) -> None:
        if self._memory:
            self._memory.agent.link.close()
        self._memory = None

    def _connected(self) -> _Memory:
        spec, cause = self._address.spec, ""
        for pause in () if self._memory else _PAUSES if self._facts else (0,):
            self._on_wait(pause)
            time.sleep(pause)
            try:
                self._log_in()
                break
            except Broken as failure:
                cause = explained(self._address, failure)
            except StropError as error:
                cause = str(error)
                break
        if not self._memory:
            raise DeviceLost(
                f"lost {spec} and cannot reconnect: {cause}" if self._facts else f"cannot use {spec}: {cause}"
            )
        return self._memory

    def _log_in(self) -> None:
        architecture = self._facts.architecture if self._facts else self._architecture
        memory = _Memory(launch(self._address, architecture, lambda seconds: self._on_wait(seconds)))
        facts = ask_facts(memory.agent, self._address)
        if self._facts not in (None, facts):
            memory.agent.link.close()
            raise StropError(f"it is now {facts}, and was {self._facts}. Start again.")
        self._memory, self._facts = memory, facts

    @contextmanager
    def session(self) -> Iterator[_Memory]:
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
            self._memory = _Memory(memory.agent.link)
            raise
        except BaseException:  # replies may be outstanding
            self.close()
            raise

    def execute(self, memory: _Memory, runs: Iterable[Run]) -> list[Result]:
        for run in runs:
            memory.agent.submit(run, self._allowance)
        results = memory.agent.results()
        self._allowance -= sum(result.seconds for result in results)
        return results

    def run_guarded(
        self, target: Target, threads: int, kernel: BuiltKernel, inputs: Sequence[Guarded], output: Guarded
    ) -> bool:
        with self.session() as memory:
            agent, used = memory.agent, kernel.private_bytes
            scratch = agent.fill(memory.scratch(threads, used), bytes([POISON]))
            result = agent.allocate(output.pages.size, is_guarded=True)
            shared = agent.allocate(round_up(kernel.shared_bytes, _PAGE), is_guarded=True)
            start, stride = shared.size - round_up(kernel.shared_bytes, ALIGNMENT), scratch.size // threads
            margins = [shared.part(0, start), shared.part(start + kernel.shared_bytes)]
            margins += [scratch.part(at * stride + used, min(stride - used, SCRATCH_MARGIN)) for at in range(threads)]
            regions = [*map(memory.mirror, inputs), result.part(output.offset), shared.part(start)]
            code, stages = memory.stages(kernel, len(regions))
            arguments = [(region, 0) for region in range(len(regions))]
            run = Run(code, stages, arguments, regions, fetched=[result.part()], margins=margins)
            (done,) = self.execute(memory, [run])
        output.pages[:] = done.fetched[0]
        return done.is_overrun

    def time_samples(self, target: Target, threads: int, samples: Sequence[TimedCalls]) -> list[Array]:
        def prepared(sample: TimedCalls) -> Run:
            memory.scratch(threads, sample.kernel.private_bytes)
            regions = [memory.noise(region, size) for region, size in enumerate(sample.sizes)]
            code, stages = memory.stages(sample.kernel, len(sample.arguments))
            return Run(code, stages, sample.arguments, regions, sample.shifts)

        with self.session() as memory:
            return [result.clock for result in self.execute(memory, map(prepared, samples))]

    def load_model(self, program: Program, threads: int, feeds: Mapping[str, Array]) -> RemoteModel:
        return RemoteModel(self, program, threads, feeds)


class RemoteModel:
    def __init__(self, device: RemoteMachine, program: Program, threads: int, feeds: Mapping[str, Array]) -> None:
        self._device, self._program, self._threads, manifest = device, program, threads, program.manifest
        self._inputs = checked_feeds(feeds, dict(manifest.inputs), manifest.signature)
        self._seconds = np.inf  # of a run

    def _placed(self, memory: _Memory) -> Run:
        program, manifest, allocate = self._program, self._program.manifest, memory.agent.allocate
        code, symbols = memory.load(program.objects[1:])  # the agent has its own pool
        stages, arguments = [], list[tuple[int, int]]()
        for call in manifest.calls:
            first = len(arguments)
            arguments += call.arguments
            stages += [(symbols[symbol], items, first, len(arguments)) for symbol, items in call.stages]
        given = [memory.copy(program.weights), allocate(manifest.arena_bytes), *map(memory.copy, self._inputs)]
        results = [allocate(tensor.nbytes).part() for _, tensor in manifest.outputs]
        checks = allocate(len(manifest.checks))
        results += [checks.part(at, 1) for at in range(checks.size)]
        return Run(code, stages, arguments, [*(block.part() for block in given), *results], fetched=results)

    def _execute(self, warm_up: float = 0, laps: int = 0, fetch: bool = False) -> Result:
        with self._device.session() as memory:
            if self not in memory.owned:
                memory.owned[self] = self._placed(memory)
            memory.scratch(self._threads, self._program.manifest.private_bytes)
            run, warm_up = memory.owned[self], max(warm_up, 1e-6 * (self._seconds < _WAKE_BELOW))
            run = replace(run, warm_up=warm_up, laps=laps, fetched=run.fetched if fetch else ())
            (result,) = self._device.execute(memory, [run])
        self._seconds = (result.clock[-1] - result.clock[0]) * 1e-9 / max(laps, 1)
        return result

    def run(self, is_checked: bool) -> list[Array]:
        manifest, fetched = self._program.manifest, self._execute(fetch=True).fetched
        for check, failed in zip(manifest.checks, fetched[len(manifest.outputs) :]):
            if is_checked and failed[0]:
                raise InputError(f"{check}.")
        return [raw.copy().view(y.dtype).reshape(y.shape) for (_, y), raw in zip(manifest.outputs, fetched)]

    def time_kernels(self, warm_up: float = 0) -> Array:
        boundaries = np.cumsum([0, *(len(call.stages) for call in self._program.manifest.calls)])
        return np.asarray(np.diff(self._execute(warm_up).clock[boundaries]) * 1e-9)

    def time_runs(self, count: int) -> Array:
        return np.diff(self._execute(laps=count).clock) * 1e-9


def attach(address: Address, facts: Facts) -> None:
    """Make this worker a station of a device that has been met before. It logs in when it first needs to."""
    use_machine(RemoteMachine(address, facts.architecture, facts))


def meet(address: Address, architecture: str | None) -> Facts:
    """Make this worker a station of a new device."""
    device = RemoteMachine(address, architecture)
    facts = device.facts()
    use_machine(device)
    return facts
