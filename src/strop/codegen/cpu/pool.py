"""The thread pool: the threads that run a program's stages, and the memory that lasts from run to run.

Each thread has a slot, which holds a range of work items. For each stage, the caller deals the items evenly into the
slots. A thread takes items from the front of its own slot, and then from the back of the others. The stage ends when
all its items are done, not when all threads have arrived. So a thread that is asleep, or has lost its core, delays
nobody unless it holds an item.

A thread reads which stage to run only after it has claimed items. The caller cannot move on before those are done, so
what the thread reads is always the stage that its items belong to.

Every function here is generated code, which needs only the system's C library. A pool serves one run at a time.
"""

from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.cpu.systems.interface import LOCK_WORDS
from strop.ir.dtypes import BOOL, INDEX, POINTER, UINT64
from strop.ir.expr import FALSE, TRUE, Expr, Index, apply, cast, constant, equal, maximum, where
from strop.ir.functions import NULL, Field, Structure, is_null, moved, routine
from strop.ir.loops import Pointer

_SPINS_BETWEEN_CLOCKS = 256  # most waits are shorter, and never read the clock
_SPIN_NANOSECONDS = 20_000
_AWAKE_NANOSECONDS = 500_000  # bridges runs that come back to back, for which waking up would cost too much
_HUGE_PAGE = 2 << 20
_MOST_BYTES = 1 << 60  # more than any system maps, and little enough that rounding it up cannot overflow
_MOST_BLOCKS = 1 << 32
# A block that is replaced gets addresses for this many times its bytes, and at least for `_LEAST_ROOM`. They take
# memory only when used.
_GROWTH = 4
_LEAST_ROOM = 256 << 20
# A block is given back after this many runs in a row that each need less than half of its peak. Growing again costs
# page faults, so it takes many. If all of them need less than an eighth, it takes fewer.
_SMALL_RUNS = 128
_TINY_RUNS = 32
_END_SHIFT = 32
MOST_ITEMS = (1 << _END_SHIFT) - 1  # of one stage


class PoolInterface(Structure):
    """The start of a pool, which is all that a host function sees of it.

    So a host function imports nothing but its kernels, and runs on the pool of any release. `.strop` files depend on
    this layout: add fields only at its end.
    """

    launch = Field(POINTER)  # these three hold the functions of the same names below
    allocate = Field(POINTER)
    end_run = Field(POINTER)
    threads = Field(INDEX)
    scratch = Field(POINTER, on_new_line=True)
    scratch_stride = Field(INDEX)
    copy = Field(POINTER)  # holds the function of that name


class _Slot(Structure):
    items = Field(UINT64)  # the end of the range in the upper half, and its start in the lower; 0 if it is empty
    pool = Field(POINTER, on_new_line=True)
    number = Field(INDEX)
    thread = Field(POINTER)  # null if there is none
    _next = Field(INDEX, 0, on_new_line=True)


class _Block(Structure):
    """Memory that a host function has allocated."""

    mapping = Field(POINTER)
    mapped_bytes = Field(INDEX)
    start = Field(POINTER)
    usable_bytes = Field(INDEX)
    peak_bytes = Field(INDEX)  # the most that was asked of this mapping
    small_runs = Field(INDEX)  # in a row, up to now
    tiny_runs = Field(INDEX)


class _Pool(PoolInterface):
    stage = Field(POINTER)
    arguments = Field(POINTER)

    items_done = Field(INDEX, on_new_line=True)

    is_running = Field(INDEX, on_new_line=True)
    sleepers = Field(INDEX)
    is_closing = Field(INDEX)
    mutex = Field(INDEX, LOCK_WORDS, on_new_line=True)
    condition = Field(INDEX, LOCK_WORDS)

    # Only the thread that called the host function uses these.
    blocks = Field(POINTER, on_new_line=True)
    block_count = Field(INDEX)
    kernel_times = Field(POINTER)  # null unless runs are timed
    last_time = Field(INDEX)  # when the last stage of this run ended, or 0

    slots = Field(INDEX, 0, on_new_line=True)

    def slot(self, number: Index) -> _Slot:
        return _Slot(moved(self.slots.address, number * _Slot.nbytes))

    def block(self, number: Index) -> _Block:
        return _Block(moved(self.blocks.load(), number * _Block.nbytes))


def _pool_bytes(threads: Expr) -> Expr:
    return _Pool.nbytes + threads * _Slot.nbytes


def _is_set(flag: Expr) -> Expr:
    return ~equal(flag, 0)


# What the owner of a pool calls.


@routine(INDEX, returns=POINTER)
def strop_pool_create(f: SystemBuilder, threads: Expr) -> None:
    """Start `threads - 1` workers, and return the pool, or null. If a worker is refused, the others do its items."""
    pool = _Pool(f.map_memory(_pool_bytes(threads)))
    f.return_if(is_null(pool.address), NULL)
    f.store(pool.launch, f.address_of(_launch))
    f.store(pool.allocate, f.address_of(_allocate))
    f.store(pool.end_run, f.address_of(_end_run))
    f.store(pool.copy, f.address_of(_copy))
    f.store(pool.threads, threads)
    f.create_lock(pool.mutex, pool.condition)
    for number in f.loop(threads, start=1):
        slot = pool.slot(number)
        f.store(slot.pool, pool.address)
        f.store(slot.number, number)
        f.store(slot.thread, f.start_thread(_worker, slot.address))
    f.return_(pool.address)


@routine(POINTER, POINTER)
def strop_pool_time(f: SystemBuilder, address: Expr, kernel_times: Expr) -> None:
    """Have each later launch add its nanoseconds to `kernel_times[kernel]`. Null ends that."""
    f.store(_Pool(address).kernel_times, kernel_times)


@routine(POINTER)
def strop_pool_stop(f: SystemBuilder, address: Expr) -> None:
    """End the workers. A forked child has none, and must leave this out."""
    pool = _Pool(address)
    f.call(_wake_workers, address, 1)
    for number in f.loop(f.let(pool.threads.load()), start=1):
        thread = pool.slot(number).thread.load()
        with f.when(~is_null(thread)):
            f.join_thread(thread)
    f.destroy_lock(pool.mutex, pool.condition)


@routine(POINTER)
def strop_pool_free(f: SystemBuilder, address: Expr) -> None:
    """Give back all the memory of a pool that has no workers."""
    pool = _Pool(address)
    for number in f.loop(f.let(pool.block_count.load())):
        _free_block(f, pool.block(number))
    _free_block_table(f, pool.blocks.load(), pool.block_count.load())
    f.unmap_memory(address, _pool_bytes(pool.threads.load()))


POOL_FUNCTIONS = (strop_pool_create, strop_pool_time, strop_pool_stop, strop_pool_free)


# What a host function calls.


@routine(POINTER, INDEX, POINTER, INDEX, POINTER)
def _launch(f: SystemBuilder, address: Expr, kernel: Expr, stage: Expr, items: Expr, arguments: Expr) -> None:
    pool = _Pool(address)
    f.return_if(items <= 0)
    kernel_times = f.let(pool.kernel_times.load())
    is_timed = ~is_null(kernel_times)
    with f.when(is_timed), f.when(equal(pool.last_time.load(), 0)):
        f.store(pool.last_time, f.nanoseconds())

    is_serial = f.let(equal(pool.threads.load(), 1) | equal(items, 1))
    with f.when(is_serial):
        f.call_address(stage, None, arguments, pool.scratch.load(), 0, items)
    with f.when(~is_serial):
        f.call(_share, address, stage, items, arguments)

    with f.when(is_timed):
        # Each interval starts where the last one ended, so that even a coarse clock gives the right sum.
        now = f.nanoseconds()
        total = Pointer(kernel_times, INDEX) + kernel
        f.store(total, total.load() + now - pool.last_time.load())
        f.store(pool.last_time, now)


@routine(POINTER, INDEX, INDEX, returns=POINTER)
def _allocate(f: SystemBuilder, address: Expr, number: Expr, nbytes: Expr) -> None:
    """Return the start of a block of at least `nbytes`, or null."""
    pool = _Pool(address)
    f.return_if((nbytes < 0) | (nbytes > _MOST_BYTES) | (number < 0) | (number > _MOST_BLOCKS), NULL)
    with f.when(number >= pool.block_count.load()):
        _grow_block_table(f, pool, 2 * number + 1)
    block = _Block(f.let(pool.block(number).address))
    wanted = maximum(nbytes, 1)
    peak_bytes = f.let(maximum(block.peak_bytes.load(), wanted))
    least_mapped = maximum(wanted, _HUGE_PAGE)
    small_runs = f.let(where(least_mapped < peak_bytes // 2, block.small_runs.load() + 1, 0))
    tiny_runs = f.let(where(least_mapped < peak_bytes // 8, block.tiny_runs.load() + 1, 0))
    is_worth_keeping = (small_runs < _SMALL_RUNS) & (tiny_runs < _TINY_RUNS)
    with f.when((wanted <= block.usable_bytes.load()) & is_worth_keeping):
        f.store(block.peak_bytes, peak_bytes)
        f.store(block.small_runs, small_runs)
        f.store(block.tiny_runs, tiny_runs)
        f.return_(block.start.load())

    is_first = f.let(is_null(block.mapping.load()))
    _free_block(f, block)  # before the next is mapped, so that the two never take memory at once
    f.store(block.peak_bytes, wanted)
    f.store(block.small_runs, constant(0))
    f.store(block.tiny_runs, constant(0))
    with f.when(~is_first):
        # Room to grow keeps the pages that are in use, which a new mapping would have to fault in again.
        start = f.call(_map_block, block.address, maximum(wanted * _GROWTH, _LEAST_ROOM))
        f.return_if(~is_null(start), start)
    f.return_(f.call(_map_block, block.address, wanted))


@routine(POINTER, POINTER, INDEX)
def _copy(f: SystemBuilder, destination: Expr, source: Expr, nbytes: Expr) -> None:
    with f.when(nbytes > 0):
        f.call_external("memcpy", None, destination, source, nbytes)


@routine(POINTER)
def _end_run(f: SystemBuilder, address: Expr) -> None:
    pool = _Pool(address)
    f.store(pool.last_time, constant(0))
    f.atomic_store(pool.is_running, 0, "relaxed")


# Memory.


@routine(POINTER, INDEX, returns=POINTER)
def _map_block(f: SystemBuilder, address: Expr, nbytes: Expr) -> None:
    """Give an empty block its memory, and return the start of that, or null."""
    block = _Block(address)
    # A block that fills half a huge page is rounded up to whole ones, and gets one more so that it can start on one.
    is_huge = nbytes >= _HUGE_PAGE // 2
    usable_bytes = where(is_huge, (nbytes + _HUGE_PAGE - 1) // _HUGE_PAGE * _HUGE_PAGE, nbytes)
    mapped_bytes = where(is_huge, usable_bytes + _HUGE_PAGE, usable_bytes)
    mapping = f.map_memory(mapped_bytes)
    f.return_if(is_null(mapping), NULL)
    with f.when(is_huge):
        f.ask_for_huge_pages(mapping, mapped_bytes)
    start = moved(mapping, where(is_huge, -cast(mapping, INDEX) % _HUGE_PAGE, 0))
    f.store(block.mapped_bytes, mapped_bytes)
    f.store(block.mapping, mapping)
    f.store(block.start, start)
    f.store(block.usable_bytes, usable_bytes)
    f.return_(start)


def _grow_block_table(f: SystemBuilder, pool: _Pool, count: Expr) -> None:
    """Make room for `count` blocks. If there is no memory for that, the calling function returns null."""
    old_table = f.let(pool.blocks.load())
    old_count = f.let(pool.block_count.load())
    table = f.map_memory(count * _Block.nbytes)
    f.return_if(is_null(table), NULL)
    for word in f.loop(old_count * (_Block.nbytes // INDEX.bytes)):
        f.store(Pointer(table, INDEX) + word, (Pointer(old_table, INDEX) + word).load())
    f.store(pool.blocks, table)
    f.store(pool.block_count, count)
    _free_block_table(f, old_table, old_count)


def _free_block_table(f: SystemBuilder, table: Expr, count: Expr) -> None:
    with f.when(count > 0):
        f.unmap_memory(table, count * _Block.nbytes)


def _free_block(f: SystemBuilder, block: _Block) -> None:
    mapping = f.let(block.mapping.load())
    with f.when(~is_null(mapping)):
        f.store(block.mapping, NULL)
        f.store(block.usable_bytes, constant(0))
        f.unmap_memory(mapping, block.mapped_bytes.load())


# Threads.


def _packed(first: Expr, end: Expr) -> Expr:
    """Return a range of items in the form that a slot holds."""
    both = apply("shl", cast(end, UINT64), _END_SHIFT) | cast(first, UINT64)
    return where(equal(first, end), 0, both)


def _unpacked(items: Expr) -> tuple[Expr, Expr]:
    first = apply("and", items, (1 << _END_SHIFT) - 1)
    end = apply("shr", items, _END_SHIFT)
    return cast(first, INDEX), cast(end, INDEX)


@routine(POINTER, POINTER, INDEX, POINTER)
def _share(f: SystemBuilder, address: Expr, stage: Expr, items: Expr, arguments: Expr) -> None:
    """Run a stage on all threads, of which the caller is thread 0."""
    pool = _Pool(address)
    f.store(pool.stage, stage)
    f.store(pool.arguments, arguments)
    f.atomic_store(pool.items_done, 0, "relaxed")
    with f.when(~_is_set(f.atomic_load(pool.is_running, "relaxed"))):
        # A worker counts itself as a sleeper and then reads `is_running`, so one of the two sees the other's write.
        f.atomic_store(pool.is_running, 1, "seq_cst")
        with f.when(f.atomic_load(pool.sleepers, "seq_cst") > 0):
            f.call(_wake_workers, address, 0)

    threads = f.let(pool.threads.load())
    first = f.register(constant(0))
    for owner in f.loop(threads):
        end = f.let(items * (owner + 1) / threads)
        f.atomic_store(pool.slot(owner).items, _packed(first, end), "release")
        f.assign(first, end)

    f.call(_work, address, 0)
    with f.forever():
        f.break_if(f.call(_spin, pool.items_done, items, TRUE))


@routine(POINTER, INDEX)
def _work(f: SystemBuilder, address: Expr, me: Expr) -> None:
    """Run items until every slot is empty, starting with the thread's own."""
    pool = _Pool(address)
    threads = f.let(pool.threads.load())
    owner = f.register(me)
    done = f.register(constant(0))
    with f.forever():
        slot = pool.slot(owner)
        with f.forever():
            items = f.atomic_load(slot.items, "relaxed")
            f.break_if(equal(items, 0))
            first, end = _unpacked(items)
            # Taking a third of what is left needs few claims, and leaves small pieces to even out the end.
            count = (end - first + 2) / 3
            is_mine = equal(owner, me)
            rest = where(is_mine, _packed(first + count, end), _packed(first, end - count))
            with f.when(f.compare_exchange(slot.items, items, rest, "acquire")):
                start = f.let(where(is_mine, first, end - count))
                scratch = moved(pool.scratch.load(), me * pool.scratch_stride.load())
                f.call_address(pool.stage.load(), None, pool.arguments.load(), scratch, start, start + count)
                f.assign(done, done + count)
        f.assign(owner, where(equal(owner + 1, threads), 0, owner + 1))
        f.break_if(equal(owner, me))
    f.atomic_add(pool.items_done, done, "release")


@routine(POINTER, returns=POINTER)
def _worker(f: SystemBuilder, slot_address: Expr) -> None:
    """The whole life of a worker thread."""
    slot = _Slot(slot_address)
    pool = _Pool(f.let(slot.pool.load()))
    me = f.let(slot.number.load())
    with f.forever():
        is_closing = _sleep(f, pool)
        f.return_if(is_closing, NULL)
        with f.forever():
            f.break_if(~f.call(_wait_for_items, slot.items))
            f.call(_work, pool.address, me)


@routine(POINTER, returns=BOOL)
def _wait_for_items(f: SystemBuilder, items: Expr) -> None:
    """Return true as soon as the slot has items, or false once it is time to sleep."""
    f.return_if(f.call(_spin, items, 0, FALSE), TRUE)
    deadline = f.nanoseconds() + _AWAKE_NANOSECONDS
    with f.forever():
        f.return_if(f.call(_spin, items, 0, FALSE), TRUE)
        f.return_if(f.nanoseconds() > deadline, FALSE)


@routine(POINTER, INDEX, BOOL, returns=BOOL)
def _spin(f: SystemBuilder, word: Expr, value: Expr, until_equal: Expr) -> None:
    """Spin until the word equals `value` or, without `until_equal`, until it differs. Return whether it came to that.

    It gives up after `_SPIN_NANOSECONDS`, and then offers the core to any thread that is waiting for one. The clock
    sets that bound, because a pause takes up to 140 cycles on x86 and next to none on Arm.
    """
    deadline = f.register(constant(0))
    with f.forever():
        for _ in f.loop(_SPINS_BETWEEN_CLOCKS):
            is_equal = equal(f.atomic_load(Pointer(word, INDEX), "acquire"), value)
            f.return_if(equal(is_equal, until_equal), TRUE)
            f.pause()
        now = f.nanoseconds()
        with f.when(equal(deadline, 0)):
            f.assign(deadline, now + _SPIN_NANOSECONDS)
        f.break_if(now >= deadline)
    f.yield_core()
    f.return_(FALSE)


def _sleep(f: SystemBuilder, pool: _Pool) -> Expr:
    """Sleep until a run is under way or the pool is closing. Return whether it is closing."""
    f.lock(pool.mutex)
    f.atomic_add(pool.sleepers, 1, "seq_cst")
    with f.forever():
        f.break_if(_is_set(f.atomic_load(pool.is_running, "seq_cst")) | _is_set(pool.is_closing.load()))
        f.wait(pool.condition, pool.mutex)
    is_closing = f.let(_is_set(pool.is_closing.load()))
    f.atomic_add(pool.sleepers, -1, "seq_cst")
    f.unlock(pool.mutex)
    return is_closing


@routine(POINTER, INDEX)
def _wake_workers(f: SystemBuilder, address: Expr, is_closing: Expr) -> None:
    pool = _Pool(address)
    f.lock(pool.mutex)  # so that no worker is between its last look and its sleep
    f.store(pool.is_closing, is_closing)
    f.unlock(pool.mutex)
    f.wake_all(pool.condition)
