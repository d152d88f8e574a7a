"""The client's side of the agent's protocol: blocks of the device's memory, and runs of the code in them."""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from strop.ir.loops import Array
from strop.measure.machines.agent import protocol
from strop.measure.machines.agent.protocol import REPLY, REQUEST, Request, Status
from strop.measure.process import CallFailed, Crashed, DeviceLost, OutOfMemory, TimedOut
from strop.system.pipes import Broken, Link

_SILENCE = 60  # seconds beyond a run's own limit, after which the connection counts as cut
_LONGEST = 1e6


@dataclass(frozen=True, eq=False)
class Block:
    """It is freed on the device once nothing here refers to it."""

    number: int
    size: int

    def part(self, offset: int = 0, size: int | None = None) -> Range:
        return Range(self, offset, self.size - offset if size is None else size)


class Range(NamedTuple):
    block: Block
    offset: int
    size: int


@dataclass(frozen=True)
class Run:
    code: Block
    stages: Sequence[tuple[int, int, int, int]]  # a function's offset, its items, and the range of its arguments
    arguments: Sequence[tuple[int, int]]
    regions: Sequence[Range]
    shifts: Sequence[int] = (0,)  # the stages are called once for each, with region 0 moved by that much
    warm_up: float = 0  # seconds
    laps: int = 0  # whole runs to time, in the place of each stage of one
    fetched: Sequence[Range] = ()
    margins: Sequence[Range] = ()  # which should still hold poison afterwards


@dataclass
class Result:
    seconds: float  # in all
    is_overrun: bool
    clock: Array
    fetched: list[Array] = field(default_factory=list)


class Agent:
    """One life of the serving process. After a `CallFailed` its blocks are gone, and the link serves a new `Agent`."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._unused, self._released = list(range(protocol.MOST_BLOCKS - 1, -1, -1)), list[int]()
        self._awaited: list[tuple[Run, float]] = []

    def _send(self, kind: Request, block: int = 0, a: int = 0, b: int = 0, payload: bytes | memoryview = b"") -> None:
        self.link.send(REQUEST.pack(kind, block, a, b), payload)

    def describe(self, paths: Sequence[str]) -> tuple[str, dict[str, str]]:
        """What the processor says of itself, and the text of those files."""
        payload = b"".join(path.encode() + b"\0" for path in paths)
        self._send(Request.DESCRIBE, a=len(payload), payload=payload)
        _, size = self._reply(_SILENCE)
        processor, *texts = self.link.receive(size, _SILENCE).decode(errors="replace").split("\0")
        return processor, {path: text.strip() for path, text in zip(paths, texts)}

    def _free_released(self) -> None:
        while self._released:
            self._unused.append(self._released.pop())
            self._send(Request.UNMAP, self._unused[-1])

    def allocate(self, size: int, is_guarded: bool = False) -> Block:
        self._free_released()
        if not self._unused:
            raise MemoryError("the agent has no block left")
        block = Block(self._unused.pop(), size)
        weakref.finalize(block, self._released.append, block.number).atexit = False
        self._send(Request.MAP, block.number, size, is_guarded)
        return block

    def write(self, block: Block, contents: Array) -> Block:
        """The contents are not copied, and must stay as they are until `results`."""
        self._send(Request.WRITE, block.number, 0, contents.nbytes, contents.reshape(-1).view(np.uint8).data)
        return block

    def fill(self, block: Block, pattern: bytes) -> Block:
        self._send(Request.FILL, block.number, len(pattern), payload=pattern)
        return block

    def freeze(self, block: Block, is_code: bool = False) -> Block:
        self._send(Request.PROTECT, block.number, is_code)
        return block

    def start_pool(self, scratch: Block, threads: int) -> None:
        self._send(Request.POOL, scratch.number, threads, scratch.size // threads)

    def submit(self, run: Run, limit: float) -> None:
        """The agent ends a run that takes more than `limit` seconds."""

        def flat(ranges: Iterable[Range]) -> Iterable[int]:
            return chain.from_iterable((block.number, offset, size) for block, offset, size in ranges)

        limit = min(max(limit, 1e-3), _LONGEST)
        tables = run.stages, run.arguments, run.regions, run.shifts, run.fetched, run.margins
        words = [int(limit * 1e6), int(run.warm_up * 1e9), run.laps, run.code.number, *map(len, tables)]
        words += chain(*run.stages, *run.arguments, flat(run.regions), run.shifts, flat(run.fetched), flat(run.margins))
        self._send(Request.RUN, a=8 * len(words), payload=np.array(words, "<i8").tobytes())
        self._awaited.append((run, limit))

    def results(self) -> list[Result]:
        """Of the runs submitted. Raises `CallFailed` for the first that failed, and `Broken`."""
        awaited, self._awaited = self._awaited, []
        results, failures = [], list[Exception]()
        for run, limit in awaited:
            status, value = self._reply(limit + _SILENCE)
            if status == Status.DONE:
                results.append(self._result(run, value))
            elif not failures:
                failures.append(_failure(status, value, limit))
        if failures:
            self._send(Request.RESET)
            raise failures[0]
        return results

    def _reply(self, patience: float) -> tuple[int, int]:
        status, value = REPLY.unpack(self.link.receive(REPLY.size, patience))
        if not 0 <= status < len(Status) or value < 0:
            raise self._garbled()
        return status, value

    def _result(self, run: Run, size: int) -> Result:
        sizes = [8 * (3 + (run.laps or len(run.stages) * len(run.shifts))), *(part.size for part in run.fetched)]
        if size != sum(sizes):
            raise self._garbled()
        head, *fetched = np.split(np.frombuffer(self.link.receive(size, _SILENCE), np.uint8), np.cumsum(sizes)[:-1])
        words = head.view("<i8")
        return Result(float(words[0]) * 1e-9, bool(words[1]), words[2:], fetched)

    def _garbled(self) -> Broken:
        self.link.close()
        return Broken("its reply makes no sense, as if something else printed on the same stream")


def _failure(status: int, value: int, limit: float) -> CallFailed | DeviceLost:
    if status == Status.FAILED:
        if value == protocol.ENOMEM:
            return OutOfMemory("the device has too little memory")
        return DeviceLost(
            f"the device refuses to run generated code ({os.strerror(value)}). Check its security policy."
        )
    if value == protocol.SIGALRM:
        return TimedOut(f"no result within {limit:.3g} s")
    if value == protocol.SIGKILL:
        return OutOfMemory("the device killed the process, probably for lack of memory")
    return Crashed(f"killed by {protocol.SIGNALS.get(value, f'signal {value}')}")
