"""The client's side of the agent's protocol: blocks of the device's memory, and runs of the code in them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from strop.ir.host import OUT_OF_MEMORY
from strop.ir.loops import Array
from strop.measure.machines.agent import protocol
from strop.measure.machines.agent.protocol import REPLY, REQUEST, ReplyStatus, RequestKind
from strop.measure.process import CallFailed, Crashed, DeviceLost, OutOfMemory, TimedOut
from strop.system.pipes import Broken, Link

_SILENCE = 60  # seconds beyond a run's own limit, after which the connection counts as cut
_LONGEST = 1e6  # seconds
_RESULT_WORDS = 3  # before the times
_TOO_LITTLE_MEMORY = "the device has too little memory"


@dataclass(frozen=True, eq=False)
class DeviceBlock:
    """It is freed on the device once nothing here refers to it."""

    number: int
    size: int

    def part(self, offset: int = 0, size: int | None = None) -> DeviceRange:
        return DeviceRange(self, offset, self.size - offset if size is None else size)


class DeviceRange(NamedTuple):
    block: DeviceBlock
    offset: int
    size: int


@dataclass(frozen=True)
class RunRequest:
    """Calls of a host function. The last one is timed kernel by kernel, unless there are `laps`."""

    main: DeviceRange
    buffers: Sequence[DeviceRange]
    dims: Sequence[int]
    kernels: int  # that the function times
    warm_up: float = 0  # seconds
    laps: int = 0  # whole runs to time
    fetched: Sequence[DeviceRange] = ()
    margins: Sequence[DeviceRange] = ()  # which should still hold poison afterwards


@dataclass
class RunResult:
    seconds: float  # in all
    is_overrun: bool
    status: int  # what the host function returned
    nanoseconds: Array  # of each lap, or else of each kernel
    dims: list[int]  # as the host function has left them
    fetched: list[Array]


class Agent:
    """One life of the serving process. After a `CallFailed` its blocks are gone, and the link serves a new `Agent`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._unused = list(reversed(range(protocol.MOST_BLOCKS)))  # blocks' numbers
        self._released: list[int] = []
        self._awaited: list[tuple[RunRequest, float]] = []

    def _send(
        self, kind: RequestKind, block: int = 0, a: int = 0, b: int = 0, payload: bytes | memoryview = b""
    ) -> None:
        self.link.send(REQUEST.pack(kind, block, a, b), payload)

    def describe(self, paths: Sequence[str]) -> tuple[str, dict[str, str]]:
        """Return what the processor says of itself, and the text of those files."""
        payload = b"".join(path.encode() + b"\0" for path in paths)
        self._send(RequestKind.DESCRIBE, a=len(payload), payload=payload)
        _, size = self._reply(_SILENCE)
        processor, *texts = self.link.receive(size, _SILENCE).decode(errors="replace").split("\0")
        return processor, {path: text.strip() for path, text in zip(paths, texts)}

    def _free_released(self) -> None:
        while self._released:
            self._unused.append(self._released.pop())
            self._send(RequestKind.UNMAP, self._unused[-1])

    def allocate(self, size: int, is_guarded: bool = False) -> DeviceBlock:
        self._free_released()
        if not self._unused:
            raise MemoryError("the agent has no block left")
        block = DeviceBlock(self._unused.pop(), size)
        weakref.finalize(block, self._released.append, block.number).atexit = False
        self._send(RequestKind.MAP, block.number, size, is_guarded)
        return block

    def write(self, block: DeviceBlock, contents: Array) -> DeviceBlock:
        """The contents are not copied, and must stay as they are until `results`."""
        self._send(RequestKind.WRITE, block.number, 0, contents.nbytes, contents.reshape(-1).view(np.uint8).data)
        return block

    def fill(self, block: DeviceBlock, pattern: bytes) -> DeviceBlock:
        self._send(RequestKind.FILL, block.number, len(pattern), payload=pattern)
        return block

    def freeze(self, block: DeviceBlock, is_code: bool = False) -> DeviceBlock:
        self._send(RequestKind.PROTECT, block.number, is_code)
        return block

    def start_pool(self, threads: int, processors: Sequence[int]) -> None:
        """From now on, the agent and its pool keep to the processors of these numbers."""
        words = max(processors, default=0) // 64 + 1
        mask = sum(1 << number for number in processors).to_bytes(8 * words, "little")
        self._send(RequestKind.POOL, a=len(mask), b=threads, payload=mask)

    def submit(self, run: RunRequest, limit: float) -> None:
        """The agent ends a run that takes more than `limit` seconds."""

        def flat(ranges: Iterable[DeviceRange]) -> Iterable[int]:
            return chain.from_iterable((block.number, offset, size) for block, offset, size in ranges)

        limit = min(max(limit, 1e-3), _LONGEST)
        lists = (run.buffers, run.dims, run.fetched, run.margins)
        words = [*flat([run.main]), int(limit * 1e6), int(run.warm_up * 1e9), run.laps, run.kernels, *map(len, lists)]
        words += chain(flat(run.buffers), run.dims, flat(run.fetched), flat(run.margins))
        self._send(RequestKind.RUN, a=8 * len(words), payload=np.array(words, "<i8").tobytes())
        self._awaited.append((run, limit))

    def results(self) -> list[RunResult]:
        """Wait for the runs that were submitted. Raises `CallFailed` for the first that failed, and `Broken`."""
        awaited, self._awaited = self._awaited, []
        results = []
        failures: list[Exception] = []
        for run, limit in awaited:
            status, value = self._reply(limit + _SILENCE)
            if status != ReplyStatus.DONE:
                failures.append(_failure(status, value, limit))
                continue
            results.append(self._result(run, value))
            if results[-1].status == OUT_OF_MEMORY:
                failures.append(OutOfMemory(_TOO_LITTLE_MEMORY))
        if failures:
            self._send(RequestKind.RESET)
            raise failures[0]
        return results

    def read_buffer(self, number: int, size: int) -> Array:
        """Return the first bytes of one of the last run's buffers, at the address that the run has left there."""
        self._send(RequestKind.READ_BUFFER, number, size)
        if self._reply(_SILENCE) != (ReplyStatus.DONE, size):
            raise self._garbled()
        return np.frombuffer(self.link.receive(size, _SILENCE), np.uint8)

    def _reply(self, patience: float) -> tuple[int, int]:
        status, value = REPLY.unpack(self.link.receive(REPLY.size, patience))
        if not 0 <= status < len(ReplyStatus) or value < 0:
            raise self._garbled()
        return status, value

    def _result(self, run: RunRequest, size: int) -> RunResult:
        times_end = _RESULT_WORDS + (run.laps or run.kernels)
        sizes = [8 * (times_end + len(run.dims)), *(part.size for part in run.fetched)]
        if size != sum(sizes):
            raise self._garbled()
        head, *fetched = np.split(np.frombuffer(self.link.receive(size, _SILENCE), np.uint8), np.cumsum(sizes)[:-1])
        words = head.view("<i8")
        nanoseconds, overrun_bytes, status = words[:_RESULT_WORDS].tolist()
        times = words[_RESULT_WORDS:times_end]
        return RunResult(nanoseconds * 1e-9, overrun_bytes > 0, status, times, words[times_end:].tolist(), fetched)

    def _garbled(self) -> Broken:
        self.link.close()
        return Broken("its reply makes no sense, as if something else printed on the same stream")


def _failure(status: int, value: int, limit: float) -> CallFailed | DeviceLost:
    if status == ReplyStatus.FAILED:
        if value == protocol.ENOMEM:
            return OutOfMemory(_TOO_LITTLE_MEMORY)
        return DeviceLost(
            f"the device refuses to run generated code ({os.strerror(value)}). Check its security policy."
        )
    if value == protocol.SIGALRM:
        return TimedOut(f"no result within {limit:.3g} s")
    if value == protocol.SIGKILL:
        return OutOfMemory("the device killed the process, probably for lack of memory")
    return Crashed(f"killed by {protocol.SIGNALS.get(value, f'signal {value}')}")
