"""What the device can do at best, measured: arithmetic, and reading from each level of memory."""

from functools import cache

import msgspec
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
def measure_peaks(target: Target, threads: int, with_integers: bool = False) -> Peaks:
    """`with_integers` adds the dot instructions of quantised models, and refuses a device that lacks them."""
    if with_integers:
        facts = machine().facts()
        facts.require_extensions(target)
        by_name = back_end_of(target).integer_probes(threads, facts)
        rates = {name: _best_rate(probe, target, threads) for name, probe in by_name.items()}
        return msgspec.structs.replace(measure_peaks(target, threads), integer_ops=rates)
    back_end = back_end_of(target)
    probes = [back_end.arithmetic_probe(threads, machine().facts()), *back_end.memory_probes(threads)]
    flops, *cache_rates, memory_rate = (_best_rate(probe, target, threads) for probe in probes)
    return Peaks(flops, l2_rate=cache_rates[0], l3_rate=cache_rates[-1], memory_rate=memory_rate)


def measure_memory_rate(target: Target, threads: int) -> float:
    """Return the bytes a second that memory gives now. On a shared machine, that changes from minute to minute."""
    return _best_rate(back_end_of(target).memory_probes(threads)[-1], target, threads)


def measure_noise(target: Target, threads: int) -> float:
    """Return how much the time of the same work varies: the range between its quartiles, as a share of its median."""
    back_end = back_end_of(target)
    probe = back_end.arithmetic_probe(threads, machine().facts())._replace(calls=back_end.noise_calls)
    lower, median, upper = np.quantile(_times(probe, target, threads), (0.25, 0.5, 0.75))
    return float((upper - lower) / median)


def _best_rate(probe: Probe, target: Target, threads: int) -> float:
    return probe.amount / float(_times(probe, target, threads).min())


def _times(probe: Probe, target: Target, threads: int) -> Array:
    """Return the seconds of each call. Region 0 is the probe's input, and region 1 its scratch."""
    kernel = Rendered(probe.kernel, target).build()
    calls = TimedCalls(kernel, [probe.input_bytes, kernel.shared_bytes], [(0, 0), (1, 0)], shifts=[0] * probe.calls)
    (seconds,) = seconds_per_call(target, threads, [calls])
    return seconds
