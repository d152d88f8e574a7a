"""Time kernels as a model will meet them: activations in the nearest caches, and weights further away."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.interface import TimedCalls
from strop.compiler.build import BuiltKernel
from strop.errors import InputError
from strop.ir.loops import Array, round_up
from strop.measure.machines.loaded import machine
from strop.targets import Target
from strop.templates import Workload

# How many times slower than the best a candidate may seem and still be timed in the first, the second and later turns.
_MOST_SLOWNESS = (2.0, 2.0, 1.3)
_WARM_UP_BELOW = 0.01  # seconds; a longer call warms the caches by itself
_LONGEST_HICCUP = 0.1  # seconds; a shorter first call may have been interrupted, so no kernel is dropped for it
_MOST_CALLS = 2000
_WEIGHTS, _INPUTS, _OUTPUTS = range(3)  # the regions of memory in which a timed kernel's arguments lie
_LONG_SERIES_SECONDS = 0.02  # several ticks of the coarsest clock


@dataclass(frozen=True)
class Timer:
    """How long to time. A sample is the median of its calls, and a measurement the median of its samples."""

    number: int = 1  # calls in a sample, at least
    repeat: int = 3  # samples, taken in turns with the other candidates
    min_repeat_ms: float = 1.0  # a sample lasts at least this long
    timeout: float = 10  # seconds that a candidate may take, beyond what its size explains

    def __post_init__(self) -> None:
        if min(self.number, self.repeat) < 1 or not 0 <= self.min_repeat_ms < math.inf or not self.timeout > 0:
            raise InputError("--number, --repeat and --timeout must be positive, and --min-repeat-ms 0 or more.")


class _Ring:
    """Hands out places for weights in a circle, so that a place has left the cache before it is used again."""

    def __init__(self) -> None:
        self._position = 0

    def take(self, nbytes: int, ring_bytes: int) -> int:
        start = self._position if self._position + nbytes <= ring_bytes else 0
        self._position = start + nbytes
        return start


_ring = _Ring()


def calls_of(workload: Workload, kernel: BuiltKernel, count: int) -> TimedCalls:
    """Return that many calls of a kernel, each of which finds its weights at a new place in the ring."""
    target = workload.target
    alignment = back_end_of(target).alignment
    sizes = [0, 0, 0]  # of the regions
    arguments = []

    def add_argument(region: int, before: int, nbytes: int) -> None:
        arguments.append((region, sizes[region] + before))
        sizes[region] += round_up(nbytes, alignment)

    for position, operand in enumerate(workload.variant.inputs):
        packing = kernel.packings.get(position)
        before, nbytes = (0, packing.nbytes) if packing else operand.reach
        add_argument(_WEIGHTS if operand.constant else _INPUTS, before, nbytes)
    add_argument(_OUTPUTS, *workload.variant.output.reach)
    add_argument(_OUTPUTS, 0, kernel.shared_bytes)

    weight_bytes = sizes[_WEIGHTS]
    ring_bytes = max(target.cold_bytes if workload.cold else target.l3_bytes // 2, 2 * weight_bytes)
    shifts = [_ring.take(weight_bytes, ring_bytes) for _ in range(count)]
    return TimedCalls(kernel, (ring_bytes, sizes[_INPUTS], sizes[_OUTPUTS]), tuple(arguments), shifts)


def seconds_per_call(target: Target, threads: int, series: Sequence[TimedCalls], flops: int = 0) -> list[Array]:
    """Return, for each series of calls, the time of each call. `flops` is the work of one call, if that is known.

    Every time is plausible: where the machine's clock gives one that is not, the series is timed again.
    """
    least = back_end_of(target).least_seconds(flops)
    times = []
    for calls, nanoseconds in zip(series, machine().time_calls(target, threads, series)):
        seconds = nanoseconds * 1e-9
        if not np.all(seconds >= least):
            seconds[:] = _mean_of_many_calls(target, threads, calls, least)
        times.append(seconds)
    return times


def _mean_of_many_calls(target: Target, threads: int, calls: TimedCalls, least: float) -> float:
    """Return the seconds of one call, where the machine's clock is too coarse to time one alone.

    If that clock is broken altogether, this process's own takes its place.
    """
    while True:
        count = len(calls.shifts)
        start = time.perf_counter()
        (nanoseconds,) = machine().time_calls(target, threads, [calls])
        waited = time.perf_counter() - start
        by_machine = float(nanoseconds.sum()) * 1e-9
        if least * count <= by_machine <= 2 * waited:
            seconds = by_machine
            is_long_enough = by_machine >= _LONG_SERIES_SECONDS
        else:
            seconds = waited
            is_long_enough = waited >= 10 * _LONG_SERIES_SECONDS  # far longer, as it may be mostly a network's delay
        if is_long_enough or count >= _MOST_CALLS:
            return seconds / count
        calls = replace(calls, shifts=(8 * list(calls.shifts))[:_MOST_CALLS])


def time_together(workload: Workload, kernels: Sequence[BuiltKernel], timer: Timer) -> list[float]:
    """Return the seconds of one call of each kernel.

    The kernels take turns, so that a slow period of the machine affects them all. One that is far behind the best
    gets no more turns.
    """
    most_calls = back_end_of(workload.target).most_timed_calls

    def timed(series: Sequence[TimedCalls]) -> list[Array]:
        return seconds_per_call(workload.target, workload.threads, series, workload.task.flops)

    seconds = np.concatenate(timed([calls_of(workload, kernel, 1) for kernel in kernels]))  # a first guess
    by_turn = np.full((timer.repeat, len(kernels)), np.nan)
    for turn in range(timer.repeat):
        slowest_allowed = _MOST_SLOWNESS[min(turn, len(_MOST_SLOWNESS) - 1)] * seconds.min()
        warm_up_calls = np.where(seconds < _WARM_UP_BELOW, 1, 0)
        planned = {}
        for number, kernel in enumerate(kernels):
            is_known = turn > 0 or seconds[number] > _LONGEST_HICCUP
            if not is_known or seconds[number] <= slowest_allowed:
                calls_to_fill = math.ceil(timer.min_repeat_ms * 1e-3 / seconds[number])
                count = max(timer.number, min(calls_to_fill, most_calls))
                planned[number] = calls_of(workload, kernel, warm_up_calls[number] + count)
            elif turn == 0:
                by_turn[0, number] = seconds[number]
        for number, times in zip(planned, timed(list(planned.values()))):
            by_turn[turn, number] = np.median(times[warm_up_calls[number] :])
        seconds = _medians_without_drift(by_turn[: turn + 1])
    return list(seconds.tolist())


def _medians_without_drift(by_turn: Array) -> Array:
    """Return each kernel's median over the turns, after scaling every turn to the speed of the quickest one.

    `by_turn` has a row for each turn and a column for each kernel. It holds NaN where a kernel was not timed.
    """
    by_turn = by_turn[~np.isnan(by_turn).all(axis=1)]
    slowness = np.nanmedian(by_turn / np.nanmedian(by_turn, axis=0), axis=1, keepdims=True)
    return np.asarray(np.nanmedian(by_turn / slowness, axis=0) * slowness.min())
