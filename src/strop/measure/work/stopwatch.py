"""Time kernels as a model will meet them: activations in the cache, weights not."""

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

_HOPELESS = (2.0, 2.0, 1.3)  # how much slower than the best a candidate may seem and still get each next turn
_WARM_UP_BELOW = 0.01  # seconds; a longer call warms the caches by itself
_MOST_CALLS = 2000
_LONG_SAMPLE_SECONDS = 0.02  # several ticks of the coarsest clock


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
    """Places for weights, none of which is used again until all the others have been."""

    position = 0

    def take(self, nbytes: int, ring_bytes: int) -> int:
        start = self.position if self.position + nbytes <= ring_bytes else 0
        self.position = start + nbytes
        return start


_ring = _Ring()


def _offsets(target: Target, sizes: Sequence[int]) -> tuple[list[int], int]:
    alignment = back_end_of(target).alignment
    ends = np.cumsum([0, *(round_up(size, alignment) for size in sizes)]).tolist()
    return ends[:-1], ends[-1]


def sample_of(workload: Workload, kernel: BuiltKernel, calls: int) -> TimedCalls:
    """Several calls, each of which finds its weights somewhere new in a ring."""
    target, operands = workload.target, (*workload.variant.inputs, workload.variant.output)
    extents = [x.reach for x in operands]
    packings = kernel.packings
    sizes = [packings[at].nbytes if at in packings else span for at, (_, span) in enumerate(extents)]
    befores = [0 if at in packings else before for at, (before, _) in enumerate(extents)]
    weight_offsets, weight_bytes = _offsets(target, [size * x.constant for size, x in zip(sizes, operands[:-1])])
    input_offsets, input_bytes = _offsets(target, [size * (not x.constant) for size, x in zip(sizes, operands[:-1])])
    output_offsets, output_bytes = _offsets(target, [sizes[-1], kernel.shared_bytes])
    ring = max(target.cold_bytes if workload.cold else target.l3_bytes // 2, 2 * weight_bytes)
    inputs = [
        (0, weight_offsets[at] + befores[at]) if x.constant else (1, input_offsets[at] + befores[at])
        for at, x in enumerate(operands[:-1])
    ]
    shifts = [_ring.take(weight_bytes, ring) for _ in range(calls)]
    return TimedCalls(
        kernel, (ring, input_bytes, output_bytes), (*inputs, (2, befores[-1]), (2, output_offsets[1])), shifts
    )


def seconds_per_call(target: Target, threads: int, samples: Sequence[TimedCalls], flops: int = 0) -> list[Array]:
    """For each sample, the time of each call. `flops` is the work of one call, if that is known.

    Every time is plausible: a sample for which the machine's clock gives one that is not is timed again.
    """
    least = back_end_of(target).least_seconds(flops)
    times = []
    for sample, nanoseconds in zip(samples, machine().time_samples(target, threads, samples)):
        seconds = nanoseconds * 1e-9
        if not np.all(seconds >= least):
            seconds[:] = _mean_of_many_calls(target, threads, sample, least)
        times.append(seconds)
    return times


def _mean_of_many_calls(target: Target, threads: int, sample: TimedCalls, least: float) -> float:
    """Seconds a call, where the machine's clock is too coarse for one. If it is broken, they are by this process's."""
    while True:
        start = time.perf_counter()
        (nanoseconds,) = machine().time_samples(target, threads, [sample])
        waited = time.perf_counter() - start
        calls = len(sample.shifts)
        by_machine = float(nanoseconds.sum()) * 1e-9
        is_plausible = least * calls <= by_machine <= 2 * waited
        # Until the machine's clock has ticked, the wait may be mostly for a network, so it must be far longer.
        is_long = by_machine >= _LONG_SAMPLE_SECONDS if is_plausible else waited >= 10 * _LONG_SAMPLE_SECONDS
        if is_long or calls >= _MOST_CALLS:
            return (by_machine if is_plausible else waited) / calls
        sample = replace(sample, shifts=(8 * list(sample.shifts))[:_MOST_CALLS])


def time_together(workload: Workload, kernels: Sequence[BuiltKernel], timer: Timer) -> list[float]:
    """Seconds a call, for each kernel. They take turns, so that a slow spell meets them all."""
    where, most_calls = (workload.target, workload.threads), back_end_of(workload.target).most_timed_calls
    flops = workload.task.flops
    seconds = np.concatenate(seconds_per_call(*where, [sample_of(workload, kernel, 1) for kernel in kernels], flops))
    samples = np.full((timer.repeat, len(kernels)), np.nan)
    for turn in range(timer.repeat):
        warm_ups, planned = (seconds < _WARM_UP_BELOW).astype(int), {}
        for at, kernel in enumerate(kernels):
            if (turn or not warm_ups[at]) and seconds[at] > _HOPELESS[min(turn, 2)] * seconds.min():
                samples[0, at] = samples[0, at] if turn else seconds[at]
                continue
            calls = max(timer.number, min(math.ceil(timer.min_repeat_ms * 1e-3 / seconds[at]), most_calls))
            planned[at] = sample_of(workload, kernel, warm_ups[at] + calls)
        for at, times in zip(planned, seconds_per_call(*where, list(planned.values()), flops)):
            samples[turn, at] = np.median(times[warm_ups[at] :])
        seconds = _polished(samples[: turn + 1])
    return list(seconds.tolist())


def _polished(samples: Array) -> Array:
    """Each kernel's median over the turns, once every turn is scaled to the speed of the quickest."""
    samples = samples[~np.isnan(samples).all(axis=1)]
    slowness = np.nanmedian(samples / np.nanmedian(samples, axis=0), axis=1, keepdims=True)
    return np.asarray(np.nanmedian(samples / slowness, axis=0) * slowness.min())
