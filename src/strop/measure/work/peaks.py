"""What the device can do at best, measured: arithmetic, and reading from each level of memory."""

from functools import cache, reduce
from operator import add

import numpy as np

from strop.compiler.build import Rendered
from strop.compiler.limits import Peaks
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import fma
from strop.ir.loops import Array
from strop.measure.machines.loaded import machine
from strop.measure.machines.machine import Sample
from strop.measure.work import gpu_peaks
from strop.measure.work.stopwatch import cold_bytes, seconds_per_call
from strop.targets import Target

_STEPS = 100_000
_STREAMS = 4
_TRIES, _NOISE_TRIES = 7, 200


@cache
def measure_peaks(target: Target, threads: int) -> Peaks:
    if target.gpu:
        works = gpu_peaks.arithmetic(target, _TRIES), *(gpu_peaks.reading(target, x) for x in (True, False))
        compute, cached, memory = (float(n / seconds_per_call(target, 1, [sample])[0].min()) for sample, n in works)
        return Peaks(compute, cached, cached, memory)
    kernel, flops = _arithmetic(target, threads)
    rate = flops / _times(kernel, target, threads, 4096).min()
    sizes = target.l2_bytes * threads // 2, min(4 * target.l2_bytes * threads, target.l3_bytes), cold_bytes(target)
    return Peaks(float(rate), *(_read_rate(target, threads, size) for size in sizes))


def measure_noise(target: Target, threads: int) -> float:
    """How much the time of the same work varies: the range between its quartiles, as a share of its median."""
    if target.gpu:
        (times,) = seconds_per_call(target, 1, [gpu_peaks.arithmetic(target, _NOISE_TRIES // 4)[0]])
    else:
        times = _times(_arithmetic(target, threads)[0], target, threads, 4096, _NOISE_TRIES)
    lower, median, upper = np.quantile(times, (0.25, 0.5, 0.75))
    return float((upper - lower) / median)


def _arithmetic(target: Target, threads: int) -> tuple[KernelBuilder, int]:
    """A kernel of nothing but multiply-adds, and its number of operations."""
    chains, steps = target.registers - 4, _STEPS // (100 if machine().facts().is_emulated else 1)
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT32, "source")
    for _ in k.parallel(threads):
        factor, *sums = (k.register((source + at * target.lanes).load(target.lanes)) for at in range(chains + 1))
        for _ in k.loop(steps):
            for total in sums:
                k.assign(total, fma(total, factor, factor))
        k.store(k.scratch("result", target.lanes, "private"), reduce(add, sums))
    return k, 2 * target.lanes * chains * steps * threads


def _read_rate(target: Target, threads: int, nbytes: int) -> float:
    lanes, passes = target.lanes, max((16 << 20) // nbytes, 1)
    vectors = nbytes // (4 * lanes * threads * _STREAMS) - 2  # not a power of two, or the streams would collide
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT32, "source")
    for (thread,) in k.parallel(threads):
        starts = [source + (thread * _STREAMS + stream) * vectors * lanes for stream in range(_STREAMS)]
        sums = [k.register(start.load(lanes)) for start in starts * 2]
        for _, pair in k.grid([passes, vectors // 2]):
            for number, total in enumerate(sums):
                k.assign(total, total + (starts[number // 2] + (2 * pair + number % 2) * lanes).load(lanes))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    return passes * nbytes / float(_times(k, target, threads, nbytes).min())


def _times(k: KernelBuilder, target: Target, threads: int, nbytes: int, tries: int = _TRIES) -> Array:
    sample = Sample(Rendered(k.finish(), target).build(), [nbytes], [(0, 0)], [0] * tries)
    return seconds_per_call(target, threads, [sample])[0]
