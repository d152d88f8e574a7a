"""What the device can do at best, measured: arithmetic, and reading from each level of memory."""

import ctypes
from functools import cache, reduce
from operator import add

import numpy as np

from strop.compiler.build import Rendered
from strop.compiler.limits import Peaks
from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT, fma
from strop.measure.loaded import LoadedKernel, pool_for
from strop.measure.stopwatch import cold_bytes, noise
from strop.targets import Target

_STEPS = 100_000
_STREAMS = 4
_TRIES = 7


@cache
def measure_peaks(target: Target, threads: int) -> Peaks:
    chains = target.registers - 4
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT, "source")
    for _ in k.parallel(threads):
        factor, *sums = (k.register((source + at * target.lanes).load(target.lanes)) for at in range(chains + 1))
        for _ in k.loop(_STEPS):
            for total in sums:
                k.assign(total, fma(total, factor, factor))
        k.store(k.scratch("result", target.lanes, "private"), reduce(add, sums))
    flops = 2 * target.lanes * chains * _STEPS * threads / _fastest(k, target, threads, 4096)
    sizes = target.l2_bytes * threads // 2, min(4 * target.l2_bytes * threads, target.l3_bytes), cold_bytes(target)
    return Peaks(flops, *(_read_rate(target, threads, size) for size in sizes))


def _read_rate(target: Target, threads: int, nbytes: int) -> float:
    lanes, passes = target.lanes, max((16 << 20) // nbytes, 1)
    vectors = nbytes // (4 * lanes * threads * _STREAMS) - 2  # not a power of two, or the streams would collide
    k = KernelBuilder(arguments=1)
    source = k.argument(0, FLOAT, "source")
    for (thread,) in k.parallel(threads):
        starts = [source + (thread * _STREAMS + stream) * vectors * lanes for stream in range(_STREAMS)]
        sums = [k.register(start.load(lanes)) for start in starts * 2]
        for _, pair in k.grid([passes, vectors // 2]):
            for number, total in enumerate(sums):
                k.assign(total, total + (starts[number // 2] + (2 * pair + number % 2) * lanes).load(lanes))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    return passes * nbytes / _fastest(k, target, threads, nbytes)


def _fastest(k: KernelBuilder, target: Target, threads: int, nbytes: int) -> float:
    built = Rendered(k.finish(), target).build()
    clock = np.zeros(_TRIES + 1, np.int64)
    table = LoadedKernel(built).table([((0, 0),)] * _TRIES)
    pool_for(target, threads, built.private_bytes).run(table, (ctypes.c_void_p * 1)(noise(nbytes)), clock)
    return float(np.diff(clock).min()) * 1e-9
