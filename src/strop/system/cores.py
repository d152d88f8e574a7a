"""Cores of mixed speeds: which of them are worth a thread, and on which to time code."""

from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

# Threads even out their work by taking items from one another, but each stage still waits for the item that a slow
# core holds. Below this speed, that costs about as much as the core adds. Intel's E-cores are above it, and Arm's
# little cores below.
LEAST_SPEED = Fraction(3, 5)
_ALIKE = Fraction(9, 10)  # some cores of one kind may run a few percent faster than the others


class Processor(NamedTuple):
    """A hardware thread that the process may use."""

    number: int
    core: Hashable
    speed: Fraction  # as a share of the fastest one's


def useful_cores(processors: Sequence[Processor]) -> int:
    return len({processor.core for processor in processors if processor.speed >= LEAST_SPEED})


def fastest(processors: Sequence[Processor], threads: int) -> list[int]:
    """Return the numbers of the processors on the fastest cores for so many threads, and on all that are like those."""
    speeds = sorted({processor.core: processor.speed for processor in processors}.values(), reverse=True)
    slowest = speeds[threads - 1] if threads <= len(speeds) else 0
    return [processor.number for processor in processors if processor.speed >= _ALIKE * slowest]
