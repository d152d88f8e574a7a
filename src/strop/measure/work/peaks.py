"""What the device can do at best, measured: arithmetic, and reading from each level of memory."""

from functools import cache

import numpy as np

from strop.codegen.back_ends import back_end_of
from strop.codegen.interface import Probe, TimedCalls
from strop.compiler.build import Rendered
from strop.compiler.limits import Peaks
from strop.ir.loops import Array
from strop.measure.machines.loaded import machine
from strop.measure.work.stopwatch import seconds_per_call
from strop.targets import Target


@cache
def measure_peaks(target: Target, threads: int) -> Peaks:
    back_end = back_end_of(target)
    probes = [back_end.arithmetic_probe(threads, machine().facts()), *back_end.memory_probes(threads)]
    flops, *cache_rates, memory_rate = (probe.amount / float(_times(probe, target, threads).min()) for probe in probes)
    return Peaks(flops, l2_rate=cache_rates[0], l3_rate=cache_rates[-1], memory_rate=memory_rate)


def measure_noise(target: Target, threads: int) -> float:
    """Return how much the time of the same work varies: the range between its quartiles, as a share of its median."""
    back_end = back_end_of(target)
    probe = back_end.arithmetic_probe(threads, machine().facts())._replace(calls=back_end.noise_calls)
    lower, median, upper = np.quantile(_times(probe, target, threads), (0.25, 0.5, 0.75))
    return float((upper - lower) / median)


def _times(probe: Probe, target: Target, threads: int) -> Array:
    """Return the seconds of each call. Region 0 is the probe's input, and region 1 its scratch."""
    kernel = Rendered(probe.kernel, target).build()
    calls = TimedCalls(kernel, [probe.input_bytes, kernel.shared_bytes], [(0, 0), (1, 0)], shifts=[0] * probe.calls)
    (seconds,) = seconds_per_call(target, threads, [calls])
    return seconds
