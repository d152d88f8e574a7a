"""The thread pool: the threads that run a program's stages, and the memory that lasts from run to run.

Each thread has a slot, which holds a range of work items. For each stage, the caller deals the items evenly into the
slots. A thread takes items from the front of its own slot, and then from the back of the others. The stage ends when
all its items are done, not when all threads have arrived. So a thread that is asleep, or has lost its core, delays
nobody unless it holds an item.

A thread reads which stage to run only after it has claimed items. The caller cannot move on before those are done, so
what the thread reads is always the stage that its items belong to.

A run can be stopped: by `strop_pool_interrupt`, or by the answer of a hook. Threads look for that between pieces of
their items, and from then on leave out all work. The hook is timed by a rough clock, which costs a few nanoseconds.

Every function here is generated code, which needs only the system's C library. A pool serves one run at a time.
"""

from typing import NamedTuple

from strop.codegen.cpu.blocks import Blocks, allocate_block, free_blocks
from strop.codegen.cpu.systems import SystemBuilder
from strop.codegen.cpu.systems.interface import LOCK_WORDS
from strop.ir.dtypes import BOOL, INDEX, POINTER, UINT64
from strop.ir.expr import FALSE, TRUE, Expr, Index, apply, cast, constant, equal, maximum, minimum, where
from strop.ir.functions import NULL, Field, Structure, is_null, moved, routine
from strop.ir.host import STOPPED
from strop.ir.loops import Pointer, Register

_SPINS_BETWEEN_CLOCKS = 256  # most waits are shorter, and never read the clock
_SPIN_NANOSECONDS = 20_000
_AWAKE_NANOSECONDS = 500_000  # bridges runs that come back to back, for which waking up would cost too much
HOOK_NANOSECONDS = 100_000_000  # from the start of a run until the hook is first asked
_PIECE_NANOSECONDS = 25_000_000  # a piece that takes this long grows no more
_PIECE_GROWTH = 16  # after a piece that the rough clock has not noticed, and that so took under 16 ms on any system
_MOST_COPIED_BYTES = 16 << 20  # between two chances to stop
_END_SHIFT = 32
MOST_ITEMS = (1 << _END_SHIFT) - 1  # of one stage


class PoolInterface(Structure):
    """The start of a pool, which is all that a host function sees of it.

    So a host function imports nothing but its kernels, and runs on the pool of any release. `.strop` files depend on
    this layout: add fields only at its end.
    """

    launch = Field(POINTER)  # these five hold the functions of the same names below
    allocate = Field(POINTER)
    copy = Field(POINTER)
    must_stop = Field(POINTER)
    end_run = Field(POINTER)
    threads = Field(INDEX)
    scratch = Field(POINTER, on_new_line=True)
    scratch_stride = Field(INDEX)


class _Slot(Structure):
    items = Field(UINT64)  # the end of the range in the upper half, and its start in the lower; 0 if it is empty
    pool = Field(POINTER, on_new_line=True)
    number = Field(INDEX)
    thread = Field(POINTER)  # null if there is none
    piece_time = Field(INDEX)  # when its last piece ended, by the rough clock
    _next = Field(INDEX, 0, on_new_line=True)


class _Pool(PoolInterface):
    stage = Field(POINTER)
    arguments = Field(POINTER)

    items_done = Field(INDEX, on_new_line=True)

    is_running = Field(INDEX, on_new_line=True)
    sleepers = Field(INDEX)
    is_closing = Field(INDEX)
    is_stopping = Field(INDEX)
    mutex = Field(INDEX, LOCK_WORDS, on_new_line=True)
    condition = Field(INDEX, LOCK_WORDS)

    # Only the thread that called the host function uses these.
    blocks = Field(INDEX, Blocks.nbytes // INDEX.bytes, on_new_line=True)
    hook = Field(POINTER)  # or null
    hook_time = Field(INDEX)  # when to ask it next, by the rough clock; 0 until this run has read that clock
    kernel_times = Field(POINTER)  # null unless runs are timed
    last_time = Field(INDEX)  # when the last stage of this run ended, or 0

    slots = Field(INDEX, 0, on_new_line=True)

    def slot(self, number: Index) -> _Slot:
        return _Slot(moved(self.slots.address, number * _Slot.nbytes))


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
    f.store(pool.must_stop, f.address_of(_must_stop))
    f.store(pool.threads, threads)
    f.create_lock(pool.mutex, pool.condition)
    for number in f.loop(threads, start=1):
        slot = pool.slot(number)
        f.store(slot.pool, pool.address)
        f.store(slot.number, number)
        f.store(slot.thread, f.start_thread(_worker, slot.address, number))
    f.return_(pool.address)


@routine(POINTER, POINTER)
def strop_pool_time(f: SystemBuilder, address: Expr, kernel_times: Expr) -> None:
    """Have each later launch add its nanoseconds to `kernel_times[kernel]`. Null ends that."""
    f.store(_Pool(address).kernel_times, kernel_times)


@routine(POINTER, POINTER)
def strop_pool_watch(f: SystemBuilder, address: Expr, hook: Expr) -> None:
    """Have a long run call `int64 hook(void)` on the thread that started it.

    The hook returns the nanoseconds until it is to be called again, or 0 to stop the run.
    """
    f.store(_Pool(address).hook, hook)


@routine(POINTER, INDEX)
def strop_pool_interrupt(f: SystemBuilder, address: Expr, is_wanted: Expr) -> None:
    """With 1, have the call of `main` that is running, or else the next one, return `STOPPED`.

    Any thread or signal handler may do that. 0 withdraws the request, and is allowed only while `main` is not running.
    """
    f.atomic_store(_Pool(address).is_stopping, is_wanted, "relaxed")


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
    free_blocks(f, Blocks(pool.blocks.address))
    f.unmap_memory(address, _pool_bytes(pool.threads.load()))


POOL_FUNCTIONS = (
    strop_pool_create,
    strop_pool_time,
    strop_pool_watch,
    strop_pool_interrupt,
    strop_pool_stop,
    strop_pool_free,
)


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
        _run_items(f, pool, 0, stage, arguments, (0, items), _Progress.at_start(f))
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
    f.return_if(_is_stopping(f, pool), NULL)  # the size may come from a kernel that was left out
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
            f.return_if(f.call(_must_stop, address))


@routine(POINTER, returns=BOOL)
def _must_stop(f: SystemBuilder, address: Expr) -> None:
    pool = _Pool(address)
    _ask_hook_if_due(f, pool, f.rough_nanoseconds())
    f.return_(_is_stopping(f, pool))


@routine(POINTER, INDEX, returns=INDEX)
def _end_run(f: SystemBuilder, address: Expr, status: Expr) -> None:
    """Return the run's status. Whatever a run finds after it has left out work counts for nothing."""
    pool = _Pool(address)
    f.store(pool.last_time, constant(0))
    f.store(pool.hook_time, constant(0))
    f.store(Blocks(pool.blocks.address).is_in_run, constant(0))
    f.atomic_store(pool.is_running, 0, "relaxed")
    f.return_if(~_is_stopping(f, pool), status)
    f.atomic_store(pool.is_stopping, 0, "relaxed")
    f.return_(STOPPED)


# Stopping.


@routine(POINTER, returns=BOOL)
def _worker_must_stop(f: SystemBuilder, address: Expr) -> None:
    f.return_(_is_stopping(f, _Pool(address)))


def _is_stopping(f: SystemBuilder, pool: _Pool) -> Expr:
    return _is_set(f.atomic_load(pool.is_stopping, "relaxed"))


def _ask_hook_if_due(f: SystemBuilder, pool: _Pool, now: Expr) -> None:
    with f.when(now >= pool.hook_time.load()):
        is_first_look = f.let(equal(pool.hook_time.load(), 0))
        f.store(pool.hook_time, now + HOOK_NANOSECONDS)
        with f.when(~is_first_look & ~is_null(pool.hook.load()) & ~_is_stopping(f, pool)):
            pause = f.call_address(pool.hook.load(), INDEX)
            f.store(pool.hook_time, f.rough_nanoseconds() + pause)
            with f.when(pause <= 0):
                f.atomic_store(pool.is_stopping, 1, "relaxed")


class _Progress(NamedTuple):
    """What one thread knows about its calls of one stage."""

    piece: Register  # the most items for the next call
    is_first_call: Register

    @classmethod
    def at_start(cls, f: SystemBuilder) -> "_Progress":
        return cls(f.register(constant(1)), f.register(constant(1)))


def _run_items(
    f: SystemBuilder, pool: _Pool, me: Index, stage: Expr, arguments: Expr, items: tuple[Index, Expr], so_far: _Progress
) -> None:
    """Run a range of items in pieces that are short enough to stop between them.

    Nothing tells how long an item takes, so a piece starts as one item in each stage, and grows for as long as the
    pieces are quick. A short stage thus takes two or three calls.
    """
    first, end = items
    piece, is_first_call = so_far
    slot = pool.slot(me)
    scratch = f.let(moved(pool.scratch.load(), me * pool.scratch_stride.load()))
    # A stage with long items asks this itself (see `long_items.py`), and the others take no such arguments.
    must_stop = f.let(where(equal(me, 0), f.address_of(_must_stop), f.address_of(_worker_must_stop)))
    start = f.register(constant(first))
    with f.forever():
        f.break_if(_is_stopping(f, pool))
        count = f.let(minimum(end - start, piece))
        f.call_address(stage, None, arguments, scratch, start, start + count, must_stop, pool.address, is_first_call)
        f.assign(start, start + count)
        f.assign(is_first_call, constant(0))

        now = f.rough_nanoseconds()
        elapsed = f.let(now - slot.piece_time.load())
        f.store(slot.piece_time, now)
        growth = where(equal(elapsed, 0), _PIECE_GROWTH, where(elapsed < _PIECE_NANOSECONDS, 2, 1))
        f.assign(piece, maximum(piece, count * growth))
        with f.when(equal(me, 0)):
            _ask_hook_if_due(f, pool, now)
        f.break_if(start >= end)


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
        _ask_hook_if_due(f, pool, f.rough_nanoseconds())


@routine(POINTER, INDEX)
def _work(f: SystemBuilder, address: Expr, me: Expr) -> None:
    """Run items until every slot is empty, starting with the thread's own."""
    pool = _Pool(address)
    threads = f.let(pool.threads.load())
    owner = f.register(me)
    done = f.register(constant(0))
    so_far = _Progress.at_start(f)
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
                _run_items(f, pool, me, pool.stage.load(), pool.arguments.load(), (start, start + count), so_far)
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
