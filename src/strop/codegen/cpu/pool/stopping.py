"""Run work items so that a run can be stopped: by `strop_pool_interrupt`, or by the answer of a hook.

Threads look for that between pieces of their items, and from then on leave out all work. The hook is timed by a rough
clock, which costs a few nanoseconds.
"""

from typing import NamedTuple

from strop.codegen.cpu.pool.layout import Pool, is_set
from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import BOOL, INDEX, POINTER
from strop.ir.expr import Expr, Index, constant, equal, maximum, minimum, where
from strop.ir.functions import is_null, routine
from strop.ir.loops import Register

HOOK_NANOSECONDS = 100_000_000  # from the start of a run until the hook is first asked
_PIECE_NANOSECONDS = 25_000_000  # a piece that takes this long grows no more
_PIECE_GROWTH = 16  # after a piece that the rough clock has not noticed, and that so took under 16 ms on any system


@routine(POINTER, returns=BOOL)
def must_stop(f: SystemBuilder, address: Expr) -> None:
    """Only the thread that called the host function may ask this."""
    pool = Pool(address)
    ask_hook_if_due(f, pool, f.rough_nanoseconds())
    f.return_(is_stopping(f, pool))


@routine(POINTER, returns=BOOL)
def _worker_must_stop(f: SystemBuilder, address: Expr) -> None:
    f.return_(is_stopping(f, Pool(address)))


def is_stopping(f: SystemBuilder, pool: Pool) -> Expr:
    return is_set(f.atomic_load(pool.is_stopping, "relaxed"))


def ask_hook_if_due(f: SystemBuilder, pool: Pool, now: Expr) -> None:
    with f.when(now >= pool.hook_time.load()):
        is_first_look = f.let(equal(pool.hook_time.load(), 0))
        f.store(pool.hook_time, now + HOOK_NANOSECONDS)
        with f.when(~is_first_look & ~is_null(pool.hook.load()) & ~is_stopping(f, pool)):
            pause = f.call_address(pool.hook.load(), INDEX)
            f.store(pool.hook_time, f.rough_nanoseconds() + pause)
            with f.when(pause <= 0):
                f.atomic_store(pool.is_stopping, 1, "relaxed")


class StageCall(NamedTuple):
    """What one thread passes to a stage's function, besides the items."""

    stage: Expr
    arguments: Expr
    scratch: Expr


class Progress(NamedTuple):
    """What one thread knows about its calls of one stage."""

    piece: Register  # the most items for the next call
    is_first_call: Register

    @classmethod
    def at_start(cls, f: SystemBuilder) -> "Progress":
        return cls(f.register(constant(1)), f.register(constant(1)))


def run_items(
    f: SystemBuilder, pool: Pool, me: Index, call: StageCall, items: tuple[Index, Expr], so_far: Progress
) -> None:
    """Run a range of items in pieces that are short enough to stop between them.

    An item may take far longer than any estimate says, so a piece starts as one item in each stage, and grows for as
    long as the pieces are quick. A short stage thus takes two or three calls.
    """
    first, end = items
    piece, is_first_call = so_far
    slot = pool.slot(me)
    stage, arguments, scratch = map(f.let, call)
    # A stage with long items asks this itself (see `long_items.py`), and the others take no such arguments.
    question = f.let(where(equal(me, 0), f.address_of(must_stop), f.address_of(_worker_must_stop)))
    start = f.register(constant(first))
    with f.forever():
        f.break_if(is_stopping(f, pool))
        count = f.let(minimum(end - start, piece))
        f.call_address(stage, None, arguments, scratch, start, start + count, question, pool.address, is_first_call)
        f.assign(start, start + count)
        f.assign(is_first_call, constant(0))

        now = f.rough_nanoseconds()
        elapsed = f.let(now - slot.piece_time.load())
        f.store(slot.piece_time, now)
        growth = where(equal(elapsed, 0), _PIECE_GROWTH, where(elapsed < _PIECE_NANOSECONDS, 2, 1))
        f.assign(piece, maximum(piece, count * growth))
        with f.when(equal(me, 0)):
            ask_hook_if_due(f, pool, now)
        f.break_if(start >= end)
