"""The thread pool: who runs which work item, and that each runs once and sees what the stage before it wrote."""

import ctypes
import sys
import time
from functools import cache, partial
from random import Random

import numpy as np
import psutil
import pytest
from devices.on_agent import emulated_arm, on_linux

from strop.codegen.cpu.functions import render_functions
from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.cpu.machine import object_code
from strop.codegen.cpu.native import LoadedMain, LoadedObjects, ThreadPool
from strop.codegen.cpu.pool import sharing
from strop.codegen.cpu.pool.layout import TAG_SHIFT, Pool
from strop.codegen.cpu.pool.width import allowed_threads
from strop.codegen.cpu.systems import system_builder
from strop.compiler.build import Rendered
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import constant, equal, maximum, where
from strop.ir.functions import build_functions, symbol
from strop.ir.host import BY_CYCLES, MAIN, MOST_CYCLES, OK, UNKNOWN_CYCLES, HostBuilder
from strop.ir.loops import Pointer
from strop.measure.machines.agent.client import RunRequest
from strop.targets import TARGETS, resolve_target
from strop.templates import cost

ITEMS = 1 << 17
PAGE = 4096
TARGET = resolve_target()


def marking_kernel(target):
    """Item i adds 1 to `counts[i]`, and notes in `places[i]` where its scratch lies.

    It writes the launch's number to its own element of one row of `marks`, and counts a fault in `counts` unless the
    other row, read from its far end, has the number of the launch before.
    """
    k = KernelBuilder(arguments=4)
    counts, places, marks, launch = (
        k.argument(n, INDEX, name) for n, name in enumerate(["counts", "places", "m", "l"])
    )
    scratch = k.scratch("mine", 1, "private", INDEX)
    for (item,) in k.parallel(ITEMS):
        number, items_before = k.let(launch.load()), k.let((launch + 1).load())
        k.store(scratch, item)
        seen = (marks + (1 - number % 2) * ITEMS + maximum(items_before - 1 - item, 0)).load()
        is_right = equal(seen, number - 1) & equal(scratch.load(), item)
        k.store(counts + item, (counts + item).load() + where(is_right, 1, 1 << 32))
        k.store(marks + number % 2 * ITEMS + item, number)
        k.store(Pointer(places.address, POINTER) + item, scratch.address)
    return Rendered(k.finish(), target).build()


def launching_objects(target):
    """`dims` has the number of launches, and then four words for each: see `launch`."""
    kernel = marking_kernel(target)
    ((stage, _),) = kernel.stages
    host = HostBuilder()
    scratch = host.allocate(0, host.threads * PAGE)
    host.use_scratch(scratch, PAGE)
    host.store(Pointer(host.buffer(3), POINTER), scratch)
    launch = Pointer(host.allocate(1, PAGE), INDEX)
    host.store(launch + 1, constant(1))
    arguments = host.argument_list([host.buffer(0), host.buffer(1), host.buffer(2), launch.address])
    for number in host.loop(host.dim(0)):
        items, cycles, threads, private_bytes = (host.dim(1 + 4 * number + n) for n in range(4))
        host.store(launch, number + 1)
        host.launch(0, symbol(stage), items, arguments, cycles=cycles, threads=threads, private_bytes=private_bytes)
        host.store(launch + 1, items)
    return [host_object(host.finish(), target), kernel.code]


@cache
def launching_main():
    return LoadedMain(launching_objects(TARGET))


def launch(items, cycles=UNKNOWN_CYCLES, threads=BY_CYCLES, private_bytes=0):
    return items, cycles, threads, private_bytes


def run(pool, launches):
    """Check that each item has run once in each launch. Return the offset of the scratch of the last launch's items."""
    counts, places, marks, start = (np.zeros(size, np.int64) for size in (ITEMS, ITEMS, 2 * ITEMS, 1))
    buffers = np.array([array.ctypes.data for array in (counts, places, marks, start)])
    dims = np.array([len(launches), *np.ravel(launches)], np.int64)
    assert launching_main().call(pool.address, buffers.ctypes.data, dims.ctypes.data) == OK
    assert np.array_equal(counts, right_counts(launches))
    return places[: launches[-1][0]] - start


def right_counts(launches):
    ends = np.bincount([items for items, *_ in launches], minlength=ITEMS + 1)
    return len(launches) - np.cumsum(ends)[:-1]


def random_launches(random, pool_threads, count):
    def one():
        items = random.choice([1, 2, 3, pool_threads - 1, pool_threads + 1, random.randint(1, 300)])
        if random.random() < 0.02:
            items = random.randint(250, 2000) * min(pool_threads, 60)  # more than one item in a grain
        cycles = random.choice([UNKNOWN_CYCLES, 1 << random.randint(1, 48)])
        return launch(items, cycles, random.choice([BY_CYCLES, random.randint(1, pool_threads + 1)]))

    return [one() for _ in range(count)]


def new_pool(threads):
    return ThreadPool(pool_object(TARGET), threads)


def word_of(pool, name):
    return ctypes.c_int64.from_address(pool.address + vars(Pool)[name]._offset)


@pytest.mark.parametrize("threads", [2, 3, 11, 70])
def test_each_item_runs_once_whatever_the_widths_of_the_stages(threads):
    pool, random = new_pool(threads), Random(threads)
    for pause in (0, 0.002):  # long enough for the workers to fall asleep
        run(pool, random_launches(random, threads, 150))
        time.sleep(pause)


@pytest.mark.system
@pytest.mark.parametrize("threads", [2, 5, 65, 200])
def test_many_stages_on_many_threads(threads):
    pool, random = new_pool(threads), Random(threads)
    for _ in range(20):
        run(pool, random_launches(random, threads, 400))
        time.sleep(random.choice([0, 0.0005, 0.002]))


@pytest.mark.system
@on_linux
def test_many_threads_on_arm():
    launches = random_launches(Random(0), 70, 500)
    objects = launching_objects(TARGETS["neon"])
    with emulated_arm() as machine, machine.session() as memory:
        buffers = [memory.copy(np.zeros(size, np.int64)).part() for size in (ITEMS, ITEMS, 2 * ITEMS, 1)]
        memory.use_threads(70)
        dims = [len(launches), *np.ravel(launches).tolist()]
        request = RunRequest(memory.load(objects)[MAIN], buffers, dims, kernels=1, fetched=buffers[:1])
        (done,) = machine.execute(memory, [request])
    assert done.status == OK
    assert np.array_equal(done.fetched[0].view(np.int64), right_counts(launches))


def test_tags_start_again_and_no_old_one_is_mistaken():
    pool = new_pool(12)
    run(pool, [launch(50)])  # which leaves the first tag in every slot
    word_of(pool, "last_tag").value = sharing._LAST_TAG - (2 << TAG_SHIFT)
    run(pool, [launch(50, threads=2), launch(50, threads=2), launch(50), launch(50)])
    assert word_of(pool, "last_tag").value == 2 << TAG_SHIFT


@pytest.mark.parametrize(
    "stage, width",
    [
        (launch(500, cycles=2000), 1),
        (launch(500, cycles=10_000), 10),
        (launch(500, cycles=10**9), 40),
        (launch(500), 40),
        (launch(3), 3),
        (launch(500, cycles=2000, threads=5), 5),
        (launch(500, cycles=10**9, threads=1), 1),
        (launch(500, threads=1000), 40),
        (launch(500, private_bytes=7 * PAGE), 5),
    ],
)
def test_only_the_first_threads_take_part(stage, width):
    pool = new_pool(40)
    offsets = run(pool, [stage])
    stride = max(stage[3], PAGE)
    assert word_of(pool, "widest").value == width
    assert not np.any(offsets % stride)
    assert offsets.max() < width * stride


def test_the_pool_and_the_estimates_choose_the_same_threads():
    functions = build_functions([allowed_threads], partial(system_builder, TARGET))
    code = LoadedObjects([object_code(render_functions(functions, TARGET), TARGET)], [allowed_threads.name])
    native = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(code[allowed_threads.name])
    for pool in (1, 2, 3, 4, 7, 16, 24, 100, 1024):
        for cycles in (*(round(1.1**power) for power in range(200)), MOST_CYCLES):
            assert native(pool, cycles, BY_CYCLES) == cost.best_threads(cycles, pool)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the counts of context switches from /proc")
def test_only_the_threads_that_a_run_needs_are_woken():
    def ids():
        return {thread.id for thread in psutil.Process().threads()}

    def switches_once_asleep():
        """Return how often each worker has given up its core, once that has stopped changing."""
        counts, deadline = None, time.monotonic() + 10
        while time.monotonic() < deadline:
            time.sleep(0.01)
            workers = [psutil.Process(worker) for worker in worker_ids]
            is_asleep = all(worker.status() == psutil.STATUS_SLEEPING for worker in workers)
            earlier, counts = counts, np.array([sum(worker.num_ctx_switches()) for worker in workers])
            if is_asleep and np.array_equal(earlier, counts):
                return counts
        pytest.fail("the workers do not fall asleep")

    def woken_by(launches):
        before = switches_once_asleep()
        run(pool, launches)
        return np.count_nonzero(switches_once_asleep() - before)

    others = ids()
    pool = new_pool(40)
    worker_ids = ids() - others
    assert woken_by([launch(500, cycles=100)]) == 0
    assert woken_by([launch(500, threads=4)] * 3) == 3
    assert woken_by([launch(500, cycles=100)]) == 3  # they are woken ahead, in case this run is like the last
    assert woken_by([launch(500, cycles=100)]) == 0
    assert woken_by([launch(500)] * 10) == 39
