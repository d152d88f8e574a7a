"""A program's regions of memory, as buffers that are no larger than the device allows."""

from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple
from weakref import finalize

from strop.codegen.gpu.drivers.driver import Driver, Memory
from strop.codegen.program import Program
from strop.ir.loops import ALIGNMENT, Array
from strop.system.memory import address


class Span(NamedTuple):
    start: int
    end: int


class Region:
    """Buffers, by the offset at which each starts."""

    def __init__(self, buffers: Iterable[tuple[int, Memory]]) -> None:
        self._buffers = dict(buffers)
        self._starts = sorted(self._buffers)

    def locate(self, offset: int) -> tuple[Memory, int]:
        start = self._starts[bisect(self._starts, offset) - 1]
        return self._buffers[start], offset - start


def tensors_in(used: Iterable[Span]) -> list[Span]:
    """The spans in use, in order, each from an aligned start. Those that overlap become one."""
    uncut: list[Span] = []
    for start, end in sorted(used):
        start = start // ALIGNMENT * ALIGNMENT
        if uncut and start < uncut[-1].end:
            start, end = uncut[-1].start, max(end, uncut.pop().end)
        uncut.append(Span(start, end))
    return uncut


def pieces(used: Iterable[Span], most_bytes: int) -> list[Span]:
    """Few spans that cover those in use. They are cut only between tensors, so one may still be too long."""
    joined: list[Span] = []
    for start, end in tensors_in(used):
        is_near = joined and end - joined[-1].start <= most_bytes
        joined.append(Span(joined.pop().start if is_near else start, end))
    return joined


def uploaded(driver: Driver, data: Array) -> Memory:
    memory = driver.allocate(data.nbytes)
    driver.write(memory, 0, data)
    return memory


_borrowed: dict[tuple[Driver, int], Memory] = {}


def borrowed_weights(driver: Driver, program: Program) -> Region:
    """Programs that share a weight here share it on the device too."""
    parts = [part for part in program.borrowed if part.size]
    for part in parts:
        if (key := (driver, id(part))) not in _borrowed:
            _borrowed[key] = uploaded(driver, part)
            finalize(part, _borrowed.pop, key).atexit = False
    return Region((address(part) - address(program.weights), _borrowed[driver, id(part)]) for part in parts)
