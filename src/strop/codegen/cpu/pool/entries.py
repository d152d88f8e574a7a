"""The pool's functions that others call: its owner, and a host function."""

from strop.codegen.cpu.blocks import Blocks, allocate_block, free_blocks
from strop.codegen.cpu.pool.layout import Pool, pool_bytes
from strop.codegen.cpu.pool.sharing import announce, wait_for_end, work
from strop.codegen.cpu.pool.stopping import Progress, StageCall, is_stopping, must_stop, run_items
from strop.codegen.cpu.pool.width import allowed_threads
from strop.codegen.cpu.pool.workers import wake, wake_sleepers, worker
from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import INDEX, POINTER
from strop.ir.expr import Expr, constant, equal, maximum, minimum
from strop.ir.functions import NULL, is_null, moved, routine
from strop.ir.host import MORE_KERNELS, STOPPED
from strop.ir.loops import Pointer
from strop.targets.host import MOST_THREADS

_MOST_COPIED_BYTES = 16 << 20  # between two chances to stop


# What the owner of a pool calls.


@routine(INDEX, returns=POINTER)
def strop_pool_create(f: SystemBuilder, threads: Expr) -> None:
    """Start `threads - 1` workers, and return the pool, or null. If a worker is refused, the others do its items."""
    f.return_if(threads > MOST_THREADS, NULL)
    pool = Pool(f.map_memory(pool_bytes(threads)))
    f.return_if(is_null(pool.address), NULL)
    f.store(pool.launch, f.address_of(_launch))
    f.store(pool.allocate, f.address_of(_allocate))
    f.store(pool.end_run, f.address_of(_end_run))
    f.store(pool.copy, f.address_of(_copy))
    f.store(pool.must_stop, f.address_of(must_stop))
    f.store(pool.threads, threads)
    for number in f.loop(threads, start=1):
        slot = pool.slot(number)
        f.store(slot.pool, pool.address)
        f.store(slot.number, number)
        f.create_lock(slot.mutex, slot.condition)
        f.store(slot.thread, f.start_thread(worker, slot.address, number))
    f.return_(pool.address)


@routine(POINTER, POINTER)
def strop_pool_time(f: SystemBuilder, address: Expr, kernel_times: Expr) -> None:
    """Have each later launch add its nanoseconds to `kernel_times[kernel]`. Null ends that."""
    f.store(Pool(address).kernel_times, kernel_times)


@routine(POINTER, POINTER)
def strop_pool_watch(f: SystemBuilder, address: Expr, hook: Expr) -> None:
    """Have a long run call `int64 hook(void)` on the thread that started it.

    The hook returns the nanoseconds until it is to be called again, or 0 to stop the run.
    """
    f.store(Pool(address).hook, hook)


@routine(POINTER, INDEX)
def strop_pool_interrupt(f: SystemBuilder, address: Expr, is_wanted: Expr) -> None:
    """With 1, have the call of `main` that is running, or else the next one, return `STOPPED`.

    Any thread or signal handler may do that. 0 withdraws the request, and is allowed only while `main` is not running.
    """
    f.atomic_store(Pool(address).is_stopping, is_wanted, "relaxed")


@routine(POINTER)
def strop_pool_stop(f: SystemBuilder, address: Expr) -> None:
    """End the workers. A forked child has none, and must leave this out."""
    pool = Pool(address)
    threads = f.let(pool.threads.load())
    f.atomic_store(pool.is_closing, 1, "relaxed")
    for number in f.loop(threads, start=1):
        wake(f, pool.slot(number))
    for number in f.loop(threads, start=1):
        thread = pool.slot(number).thread.load()
        with f.when(~is_null(thread)):
            f.join_thread(thread)
    for number in f.loop(threads, start=1):  # only now, since workers wake one another
        f.destroy_lock(pool.slot(number).mutex, pool.slot(number).condition)


@routine(POINTER)
def strop_pool_free(f: SystemBuilder, address: Expr) -> None:
    """Give back all the memory of a pool that has no workers."""
    pool = Pool(address)
    free_blocks(f, Blocks(pool.blocks.address))
    f.unmap_memory(address, pool_bytes(pool.threads.load()))


POOL_FUNCTIONS = (
    strop_pool_create,
    strop_pool_time,
    strop_pool_watch,
    strop_pool_interrupt,
    strop_pool_stop,
    strop_pool_free,
)


# What a host function calls.


@routine(POINTER, INDEX, POINTER, INDEX, POINTER, INDEX, INDEX, INDEX)
def _launch(
    f: SystemBuilder,
    address: Expr,
    kernel: Expr,
    stage: Expr,
    items: Expr,
    arguments: Expr,
    cycles: Expr,
    threads: Expr,
    private_bytes: Expr,
) -> None:
    """`LaunchStage` describes the parameters."""
    pool = Pool(address)
    f.return_if(items <= 0)
    kernel_times = f.let(pool.kernel_times.load())
    is_timed = ~is_null(kernel_times)
    with f.when(is_timed), f.when(equal(pool.last_time.load(), 0)):
        f.store(pool.last_time, f.nanoseconds())

    pool_threads = f.let(pool.threads.load())
    with f.when(equal(f.atomic_load(pool.wanted, "relaxed"), 0)):
        _start_run(f, pool)
    width = f.register(minimum(f.call(allowed_threads, pool_threads, cycles, threads), items))
    stride = f.register(pool.scratch_stride.load())
    with f.when(private_bytes > stride):
        f.assign(width, minimum(width, pool_threads * stride / private_bytes))
        f.assign(stride, private_bytes)

    with f.when(width <= 1):
        run_items(f, pool, 0, StageCall(stage, arguments, pool.scratch.load()), (0, items), Progress.at_start(f))
    with f.when(width > 1):
        f.store(pool.stage, stage)
        f.store(pool.arguments, arguments)
        f.store(pool.stage_stride, stride)
        f.atomic_store(pool.items, items, "relaxed")
        f.atomic_store(pool.cycles, cycles, "relaxed")
        _share(f, pool, width)

    with f.when(is_timed):
        # Each interval starts where the last one ended, so that even a coarse clock gives the right sum.
        now = f.nanoseconds()
        kernels = f.let(kernel // MORE_KERNELS + 1)
        share = f.let((now - pool.last_time.load()) / kernels)
        for sibling in f.loop(kernels):
            total = Pointer(kernel_times, INDEX) + (kernel % MORE_KERNELS + sibling)
            f.store(total, total.load() + share)
        f.store(pool.last_time, now)


def _start_run(f: SystemBuilder, pool: Pool) -> None:
    """Wake the threads that the last run used. They then get ready while the first, narrow stages run."""
    wanted = f.let(maximum(pool.widest.load(), 1))
    f.store(pool.widest, constant(1))
    f.atomic_store(pool.wanted, wanted, "relaxed")
    wake_sleepers(f, pool, wanted)


def _share(f: SystemBuilder, pool: Pool, width: Expr) -> None:
    """Run the stage that the pool's fields describe on its first `width` threads."""
    f.store(pool.widest, maximum(pool.widest.load(), width))
    with f.when(width > f.atomic_load(pool.wanted, "relaxed")):
        f.atomic_store(pool.wanted, width, "relaxed")
    announcement = f.let(announce(f, pool, width))
    wake_sleepers(f, pool, width)
    f.call(work, pool.address, 0, announcement)
    wait_for_end(f, pool, announcement)


@routine(POINTER, INDEX, INDEX, returns=POINTER)
def _allocate(f: SystemBuilder, address: Expr, number: Expr, nbytes: Expr) -> None:
    """Return the start of a block of at least `nbytes`, or null."""
    pool = Pool(address)
    f.return_if(is_stopping(f, pool), NULL)  # the size may come from a kernel that was left out
    f.return_(f.call(allocate_block, pool.blocks, number, nbytes))


@routine(POINTER, POINTER, POINTER, INDEX)
def _copy(f: SystemBuilder, address: Expr, destination: Expr, source: Expr, nbytes: Expr) -> None:
    done = f.register(constant(0))
    with f.forever():
        f.return_if(done >= nbytes)
        count = f.let(minimum(nbytes - done, _MOST_COPIED_BYTES))
        f.call_external("memcpy", None, moved(destination, done), moved(source, done), count)
        f.assign(done, done + count)
        with f.when(done < nbytes):
            f.return_if(f.call(must_stop, address))


@routine(POINTER, INDEX, returns=INDEX)
def _end_run(f: SystemBuilder, address: Expr, status: Expr) -> None:
    """Return the run's status. Whatever a run finds after it has left out work counts for nothing."""
    pool = Pool(address)
    f.store(pool.last_time, constant(0))
    f.store(pool.hook_time, constant(0))
    f.store(Blocks(pool.blocks.address).is_in_run, constant(0))
    f.atomic_store(pool.wanted, 0, "relaxed")
    f.return_if(~is_stopping(f, pool), status)
    f.atomic_store(pool.is_stopping, 0, "relaxed")
    f.return_(STOPPED)
