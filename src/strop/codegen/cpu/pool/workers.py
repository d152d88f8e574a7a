"""The life of a worker: it waits for a stage that includes it, and sleeps when none has for a while.

A stage includes the threads with the lowest numbers, and only those are ever woken. So a model of small kernels leaves
most of a large pool asleep. Waking takes long, so a run starts by waking as many as the run before it used.

Each worker sleeps on a lock of its own. Whoever wakes others wakes only a few, and these go on with the rest.
"""

from strop.codegen.cpu.pool.layout import SLEEPERS_A_WORD, Pool, Slot, is_set, width_of
from strop.codegen.cpu.pool.sharing import spin, work
from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import BOOL, INDEX, POINTER
from strop.ir.expr import FALSE, TRUE, Expr, apply, constant, equal, minimum, where
from strop.ir.functions import NULL, routine
from strop.ir.loops import Pointer

_AWAKE_NANOSECONDS = 500_000  # bridges runs that come back to back, for which waking up would cost too much
_AWAKE_IN_RUN_NANOSECONDS = 5_000_000  # if the run wants the thread; after such a wait, waking adds only a few percent
_WOKEN_BY_ONE = 4
_NO_STAGE = 0  # in the place of an announcement


@routine(POINTER, returns=POINTER)
def worker(f: SystemBuilder, slot_address: Expr) -> None:
    slot = Slot(slot_address)
    pool = Pool(f.let(slot.pool.load()))
    me = f.let(slot.number.load())
    last = f.register(constant(_NO_STAGE))
    with f.forever():
        _sleep(f, pool, me, last)
        f.return_if(_is_closing(f, pool), NULL)
        wake_sleepers(f, pool, f.atomic_load(pool.wanted, "relaxed"))
        with f.forever():
            announcement = f.call(_wait_for_stage, pool.address, me, last)
            f.break_if(equal(announcement, _NO_STAGE))
            f.assign(last, announcement)
            f.call(work, pool.address, me, announcement)


def _is_closing(f: SystemBuilder, pool: Pool) -> Expr:
    return is_set(f.atomic_load(pool.is_closing, "relaxed"))


def _is_new_for(me: Expr, announcement: Expr, last: Expr) -> Expr:
    return ~equal(announcement, last) & (me < width_of(announcement))


@routine(POINTER, INDEX, INDEX, returns=INDEX)
def _wait_for_stage(f: SystemBuilder, address: Expr, me: Expr, last: Expr) -> None:
    """Return the announcement of a stage after `last` that includes the thread, or `_NO_STAGE` once it should sleep."""
    pool = Pool(address)

    def look() -> None:
        announcement = f.atomic_load(pool.announcement, "acquire")
        f.return_if(_is_new_for(me, announcement, last), announcement)

    start = f.register(constant(0))
    with f.forever():
        spin(f, look)
        now = f.nanoseconds()
        f.assign(start, where(equal(start, 0), now, start))
        f.return_if((now - start > _AWAKE_IN_RUN_NANOSECONDS) | _is_closing(f, pool), _NO_STAGE)
        with f.when(now - start > _AWAKE_NANOSECONDS):
            f.return_if(me >= f.atomic_load(pool.wanted, "relaxed"), _NO_STAGE)


def _sleeper_bit(pool: Pool, number: Expr) -> tuple[Pointer, Expr]:
    return pool.sleepers + number / SLEEPERS_A_WORD, apply("shl", 1, number % SLEEPERS_A_WORD)


def _sleep(f: SystemBuilder, pool: Pool, me: Expr, last: Expr) -> None:
    """Sleep until the thread's bit is cleared, or the pool is closing."""
    slot = pool.slot(me)
    word, bit = _sleeper_bit(pool, me)
    # The caller announces a stage and then reads the bits, so one of the two sees the other's write.
    f.atomic_add(word, bit, "seq_cst")
    with f.when(_is_new_for(me, f.atomic_load(pool.announcement, "seq_cst"), last)):
        f.call(_clear_sleeper, pool.address, me)
    f.lock(slot.mutex)
    with f.forever():
        f.break_if(~is_set(apply("and", f.atomic_load(word, "acquire"), bit)) | _is_closing(f, pool))
        f.wait(slot.condition, slot.mutex)
    f.unlock(slot.mutex)


@routine(POINTER, INDEX, returns=BOOL)
def _clear_sleeper(f: SystemBuilder, address: Expr, number: Expr) -> None:
    """Clear a thread's bit. Return false if it was not set, or another thread has been quicker."""
    word, bit = _sleeper_bit(Pool(address), number)
    with f.forever():
        bits = f.atomic_load(word, "relaxed")
        f.return_if(~is_set(apply("and", bits, bit)), FALSE)
        f.return_if(f.compare_exchange(word, bits, bits - bit, "seq_cst"), TRUE)


def wake_sleepers(f: SystemBuilder, pool: Pool, threads: Expr) -> None:
    """See to it that the first so many threads wake up. If none of them sleeps, this reads just a word or a few."""
    asleep = f.register(constant(0))
    for word in f.loop(f.let((threads + SLEEPERS_A_WORD - 1) / SLEEPERS_A_WORD)):
        mask = apply("shl", 1, minimum(threads - word * SLEEPERS_A_WORD, SLEEPERS_A_WORD)) - 1
        f.assign(asleep, asleep | apply("and", f.atomic_load(pool.sleepers + word, "seq_cst"), mask))
    with f.when(is_set(asleep)):
        f.call(_wake_a_few, pool.address, threads)


@routine(POINTER, INDEX)
def _wake_a_few(f: SystemBuilder, address: Expr, threads: Expr) -> None:
    woken = f.register(constant(0))
    for number in f.loop(threads, start=1):
        with f.when(f.call(_clear_sleeper, address, number)):
            wake(f, Pool(address).slot(number))
            f.assign(woken, woken + 1)
            f.return_if(woken >= _WOKEN_BY_ONE)


def wake(f: SystemBuilder, slot: Slot) -> None:
    """Have a sleeper look again at its bit, and at whether the pool is closing."""
    f.lock(slot.mutex)  # so that it is not between its last look and its sleep
    f.unlock(slot.mutex)
    f.wake_all(slot.condition)
