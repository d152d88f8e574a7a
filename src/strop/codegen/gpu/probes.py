"""Kernels that show what a GPU can do at best."""

from functools import reduce
from operator import add

from strop.codegen.interface import Probe
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import FLOAT32
from strop.ir.expr import fma
from strop.targets.gpu import Gpu
from strop.targets.target import KIB, MIB

_GROUP_THREADS = 64
_CHAINS = 8  # of multiply-adds that do not wait for each other, in each thread
_STEPS = 2000
_ARITHMETIC_CALLS = 7
_LOADS = 64  # of each thread
_SUMS = 4  # that share a thread's loads
_READING_CALLS = 3  # a software device takes a tenth of a second for each


def arithmetic(gpu: Gpu) -> Probe:
    """Return a kernel of nothing but multiply-adds, with enough threads to keep every unit busy."""
    threads = gpu.units * (256 if gpu.is_cpu else 4096)
    lanes = gpu.vector_lanes
    k = _builder(gpu)
    source = k.argument(0, FLOAT32, "source")
    for (item,) in k.parallel(threads):
        own = source + item % k.group_size  # or the compiler would do the work once for a whole group
        factor, *sums = (k.register((own + number * lanes).load(lanes)) for number in range(_CHAINS + 1))
        for _ in k.loop(_STEPS):
            for total in sums:
                k.assign(total, fma(total, factor, factor))
        k.store(k.scratch("result", lanes, "private"), reduce(add, sums))
    input_bytes = 4 * KIB
    operations = 2 * lanes * _CHAINS * _STEPS * threads
    return Probe(k.finish([(0, input_bytes)]), input_bytes, operations, _ARITHMETIC_CALLS)


def reading(gpu: Gpu, lanes: int, is_cached: bool) -> Probe:
    """Return a kernel that sums a block that the cache holds, or else a far larger one."""
    k = _builder(gpu)
    source = k.argument(0, FLOAT32, "source")
    step = k.group_size * lanes  # the floats that a group reads with one load in each thread
    group_bytes = FLOAT32.bytes * step * _LOADS
    groups = min((32 if gpu.is_cpu else 256) * MIB, gpu.argument_bytes) // group_bytes
    distinct_groups = min(groups, MIB // group_bytes) if is_cached else groups
    result = k.scratch("result", groups * step, "shared")
    for (group,), thread in k.work_groups(groups):
        start = source + group % distinct_groups * step * _LOADS
        if gpu.is_cpu:  # it runs one thread after another, so each reads a range of its own
            start += thread * lanes * _LOADS
            stride = lanes
        else:  # neighbouring threads read neighbouring addresses
            start += thread * lanes
            stride = step
        sums = [k.register((start + number * stride).load(lanes)) for number in range(_SUMS)]
        for turn in k.loop(_LOADS // _SUMS, 1):
            for number, total in enumerate(sums):
                k.assign(total, total + (start + (turn * _SUMS + number) * stride).load(lanes))
        k.store(result + group * step + thread * lanes, reduce(add, sums))
    input_bytes = group_bytes * distinct_groups
    return Probe(k.finish([(0, input_bytes)]), input_bytes, group_bytes * groups, _READING_CALLS)


def _builder(gpu: Gpu) -> KernelBuilder:
    k = KernelBuilder(arguments=1)
    k.group_size = min(_GROUP_THREADS, gpu.most_threads)
    return k
