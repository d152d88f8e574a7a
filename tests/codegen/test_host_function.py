"""Host functions that branch, loop, allocate and read `dims`: here, and on an agent."""

import ctypes
from contextlib import closing

import numpy as np
import psutil
import pytest
from devices.on_agent import emulated_arm, on_linux

from strop.codegen.cpu.host import host_object, pool_object
from strop.codegen.cpu.native import LoadedMain, ThreadPool
from strop.compiler.build import Rendered
from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import INDEX, INT64
from strop.ir.expr import cast, equal
from strop.ir.functions import symbol
from strop.ir.host import FIRST_ERROR, MAIN, OK, OUT_OF_MEMORY, HostBuilder
from strop.ir.loops import Pointer
from strop.measure.machines.agent.address import parse_address
from strop.measure.machines.agent.client import RunRequest
from strop.measure.machines.agent.machine import RemoteMachine
from strop.measure.process import OutOfMemory
from strop.targets import TARGETS, resolve_target

HALVE, TRIPLE, COPY = range(3)  # the kernels' numbers
MOST_ITEMS = 1 << 20


def elementwise(function, target):
    """A kernel with one element an item, which passes through private scratch."""
    k = KernelBuilder(arguments=2)
    x, y = k.argument(0, INT64, "x"), k.argument(1, INT64, "y")
    kept = k.scratch("kept", 1, "private", INT64)
    for (item,) in k.parallel(MOST_ITEMS):
        k.store(kept, function((x + item).load()))
        k.store(y + item, kept.load())
    return Rendered(k.finish(), target).build()


def collatz_objects(target):
    """Apply Collatz's step to all `dims[0]` elements until the first is 1, each time into a block of its own.

    It gives up with error 0 after `dims[1]` steps. Otherwise it writes the number of steps to `dims[1]`.
    """
    kernels = [elementwise(f, target) for f in (lambda x: x / 2, lambda x: x * 3 + 1, lambda x: x)]
    host = HostBuilder()
    size, most_steps = host.dim(0), host.dim(1)

    def launch(kernel, source, result):
        ((stage, _),) = kernels[kernel].stages
        host.launch(kernel, symbol(stage), size, host.argument_list([source, result]))

    host.use_scratch(host.allocate(0, host.threads * 4096), 4096)
    current = host.register(host.buffer(0))
    steps = host.register(size * 0)
    with host.when(size > 0), host.forever():
        first = host.let(cast(Pointer(current, INT64).load(), INDEX))
        host.break_if(equal(first, 1))
        host.return_if(steps >= most_steps, FIRST_ERROR)
        host.assign(steps, steps + 1)
        result = host.allocate(steps, size * INT64.bytes)
        with host.when(equal(first % 2, 0)):
            launch(HALVE, current, result)
        with host.when(equal(first % 2, 1)):
            launch(TRIPLE, current, result)
        host.assign(current, result)
    launch(COPY, current, host.buffer(1))
    host.store(Pointer(host.dims, INDEX) + 1, steps)
    return [host_object(host.finish(), target), *(kernel.code for kernel in kernels)]


def collatz(x):
    steps = 0
    while x.size and x[0] != 1:
        x = x * 3 + 1 if x[0] % 2 else x // 2
        steps += 1
    return x, steps


class Here:
    def __init__(self, threads):
        target = resolve_target()
        self.main = LoadedMain(collatz_objects(target))
        self.pool = ThreadPool(pool_object(target), threads)

    def run(self, x, most_steps=1000, size=None):
        y = np.full_like(x, -1)
        buffers = (ctypes.c_void_p * 2)(x.ctypes.data, y.ctypes.data)
        dims = (ctypes.c_int64 * 2)(x.size if size is None else size, most_steps)
        with self.pool.timing(kernels=3) as self.times:
            status = self.main.call(self.pool.address, buffers, dims)
        return status, y, dims[1]


@pytest.mark.parametrize("threads", [1, 3])
def test_data_and_dims_decide_what_runs(threads):
    here = Here(threads)
    for first, size in [(6, 5), (27, 1000), (1, 7), (5, 0), (4, 300_000), (7, 1)]:
        x = first + np.arange(size)
        status, y, steps = here.run(x)
        want, wanted_steps = collatz(x)
        assert (status, steps) == (OK, wanted_steps)
        np.testing.assert_array_equal(y, want)


def test_time_goes_to_the_kernels_that_ran():
    here = Here(2)
    here.run(8 + np.arange(100_000))
    assert here.times[HALVE] > 0 and here.times[TRIPLE] == 0 and here.times[COPY] > 0


def test_the_pool_serves_on_after_an_error():
    here, x = Here(2), 27 + np.arange(64)
    assert here.run(x, most_steps=10)[0] == FIRST_ERROR
    for too_large in (1 << 55, 1 << 59):
        assert here.run(x, size=too_large)[0] == OUT_OF_MEMORY
    np.testing.assert_array_equal(here.run(x)[1], collatz(x)[0])


def test_blocks_are_kept_between_runs_and_end_with_their_pool():
    here, x = Here(1), 1024 + np.arange(MOST_ITEMS)  # ten blocks of 8 MiB
    process = psutil.Process()
    here.run(x)
    first = process.memory_info().vms
    for _ in range(3):
        here.run(x)
    assert process.memory_info().vms < first + 5 * x.nbytes
    del here.pool
    assert process.memory_info().vms < first - 5 * x.nbytes


@pytest.mark.system
@on_linux
@pytest.mark.parametrize("is_arm", [False, True], ids=["native", "arm"])
def test_the_agent_runs_the_same_function(is_arm):
    target = TARGETS["neon"] if is_arm else resolve_target()
    x = 27 + np.arange(500)
    objects = collatz_objects(target)

    def run(dims):
        with machine.session() as memory:
            code = memory.load(objects)
            result = memory.agent.allocate(x.nbytes).part()
            memory.use_threads(3)
            request = RunRequest(code[MAIN], [memory.copy(x).part(), result], dims, kernels=3, fetched=[result])
            return machine.execute(memory, [request])[0]

    with emulated_arm() if is_arm else closing(RemoteMachine(parse_address("exec:env"), None)) as machine:
        with pytest.raises(OutOfMemory):
            run([1 << 55, 1000])
        assert run([x.size, 10]).status == FIRST_ERROR
        done = run([x.size, 1000])
    assert done.status == OK and all(done.nanoseconds > 0)
    np.testing.assert_array_equal(done.fetched[0].view(np.int64), collatz(x)[0])
