"""Kernels that show what a GPU can do at best."""

from functools import reduce
from operator import add

from strop.compiler.build import Rendered
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import fma
from strop.measure.machines.machine import Sample
from strop.targets import Target
from strop.targets.target import MIB
from strop.templates.gpu.base import gpu_of, group_within

_CHAINS, _STEPS = 8, 2000
_LOADS = 64  # of each thread
_READS = 3  # a software device takes a tenth of a second for each


def arithmetic(target: Target, tries: int) -> tuple[Sample, int]:
    """Nothing but multiply-adds, and their number of operations."""
    gpu = gpu_of(target)
    threads, lanes = gpu.units * (256 if gpu.is_cpu else 4096), gpu.vector_lanes
    k = KernelBuilder(arguments=1)
    k.group_size, source = group_within(64, target), k.argument(0, FLOAT32, "source")
    for (item,) in k.parallel(threads):
        own = source + item % k.group_size  # or the compiler would do the work once for a whole group
        factor, *sums = (k.register((own + at * lanes).load(lanes)) for at in range(_CHAINS + 1))
        for _ in k.loop(_STEPS):
            for total in sums:
                k.assign(total, fma(total, factor, factor))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    return _sample(k, target, 4096, tries), 2 * lanes * _CHAINS * _STEPS * threads


def reading(target: Target, is_cached: bool) -> tuple[Sample, int]:
    """Loads from a block that the cache holds, or from a far larger one; and the bytes that they read."""
    gpu, lanes = gpu_of(target), target.lanes
    total = min((32 if gpu.is_cpu else 256) * MIB, gpu.argument_bytes)
    k = KernelBuilder(arguments=1)
    k.group_size, source = group_within(64, target), k.argument(0, FLOAT32, "source")
    step = k.group_size * lanes
    groups = total // (4 * step * _LOADS)
    distinct = min(groups, MIB // (4 * step * _LOADS)) if is_cached else groups
    result = k.scratch("result", groups * step, "shared")
    for (group,), thread in k.work_groups(groups):
        # A GPU wants neighbouring threads to read neighbouring addresses; a processor runs one after another.
        first, stride = (thread * lanes * _LOADS, lanes) if gpu.is_cpu else (thread * lanes, step)
        start = source + group % distinct * step * _LOADS + first
        sums = [k.register((start + at * stride).load(lanes)) for at in range(4)]
        for turn in k.loop(_LOADS // len(sums), 1):
            for at, part in enumerate(sums):
                k.assign(part, part + (start + (turn * len(sums) + at) * stride).load(lanes))
        k.store(result + group * step + thread * lanes, reduce(add, sums))
    return _sample(k, target, 4 * step * _LOADS * distinct, _READS), 4 * step * _LOADS * groups


def _sample(k: KernelBuilder, target: Target, nbytes: int, tries: int) -> Sample:
    kernel = Rendered(k.finish([(0, nbytes)]), target).build()
    return Sample(kernel, [nbytes, kernel.shared_bytes], [(0, 0), (1, 0)], [0] * tries)
