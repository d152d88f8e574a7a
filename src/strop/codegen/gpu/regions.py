"""A program's regions of memory, as buffers that are no larger than the device allows."""

from bisect import bisect
from collections.abc import Iterable
from typing import NamedTuple
from weakref import finalize

from strop.codegen.gpu.drivers.driver import Driver, Memory
from strop.codegen.program import Program
from strop.ir.loops import ALIGNMENT, Array
from strop.system.memory import address


class ByteRange(NamedTuple):
    start: int
    end: int


class Region:
    """One region of a program, as buffers that each start at some offset in it."""

    def __init__(self, buffers: Iterable[tuple[int, Memory]]) -> None:
        self._buffers = dict(buffers)
        self._starts = sorted(self._buffers)

    def locate(self, offset: int) -> tuple[Memory, int]:
        """Return the buffer that holds an offset of the region, and the offset in that buffer."""
        start = self._starts[bisect(self._starts, offset) - 1]
        return self._buffers[start], offset - start


def tensors_in(used: Iterable[ByteRange]) -> list[ByteRange]:
    """Return the ranges in order, each from an aligned start. Those that overlap become one."""
    merged: list[ByteRange] = []
    for start, end in sorted(used):
        aligned_start = start // ALIGNMENT * ALIGNMENT
        if merged and aligned_start < merged[-1].end:
            merged[-1] = ByteRange(merged[-1].start, max(end, merged[-1].end))
        else:
            merged.append(ByteRange(aligned_start, end))
    return merged


def pieces(used: Iterable[ByteRange], most_bytes: int) -> list[ByteRange]:
    """Return few ranges that cover those in use. They are cut only between tensors, so one may still be too long."""
    joined: list[ByteRange] = []
    for tensor in tensors_in(used):
        if joined and tensor.end - joined[-1].start <= most_bytes:
            joined[-1] = ByteRange(joined[-1].start, tensor.end)
        else:
            joined.append(tensor)
    return joined


def uploaded(driver: Driver, data: Array) -> Memory:
    memory = driver.allocate(data.nbytes)
    driver.write(memory, 0, data)
    return memory


_borrowed: dict[tuple[Driver, int], Memory] = {}


def borrowed_weights(driver: Driver, program: Program) -> Region:
    """Upload the weights that a program shares with others. Each is on the device once, until no program uses it."""
    parts = [part for part in program.borrowed if part.size]
    for part in parts:
        key = driver, id(part)
        if key not in _borrowed:
            _borrowed[key] = uploaded(driver, part)
            finalize(part, _borrowed.pop, key).atexit = False
    return Region((address(part) - address(program.weights), _borrowed[driver, id(part)]) for part in parts)
