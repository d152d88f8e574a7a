"""How the threads of a stage divide its work items.

What costs time here is a cache line that moves between cores. So the caller writes only one: it *announces* the stage,
and each thread works out its own *share* of the items. Thread n gets the same part of every stage of one width.

A thread *claims* items from the front of its own share, and then from the back of others'. A share is counted in
*grains*, which are single items unless there are very many. One word in the owner's slot holds all its claims:

    | tag: the stage's number | the first grain that is left | how many are left | threads that hold claimed grains |

A word with an older tag stands for a share that nobody has touched. So no slot needs to be prepared, and the share of
a thread that is asleep, or has lost its core, can be taken whole. Such a thread delays nobody unless it holds an item.
The stage ends when the word of each share is just its tag. The caller reads them all, so no counter is fought over.

A thread may be so late that its stage has ended. Its claim then fails, since the word that it expects is gone for good.
One whose claim succeeds keeps the stage from ending, so what it reads of the stage after that is right.
"""

from collections.abc import Callable
from typing import NamedTuple

from strop.codegen.cpu.pool.layout import TAG_SHIFT, Pool, tag_of, width_of
from strop.codegen.cpu.pool.stopping import Progress, StageCall, ask_hook_if_due, run_items
from strop.codegen.cpu.systems import SystemBuilder
from strop.ir.dtypes import BOOL, INDEX, POINTER
from strop.ir.expr import FALSE, TRUE, Expr, apply, constant, equal, maximum, minimum, where
from strop.ir.functions import moved, routine

_COUNT_BITS = TAG_SHIFT // 3
_MOST_GRAINS = (1 << _COUNT_BITS) - 1  # of one share
_LAST_TAG = 1 << 62

# A slow core holds up a stage by the time that it needs for its last claim. So a long share is claimed in small parts.
_CLAIMS_A_SHARE = 16
_SHORT_CLAIM_CYCLES = 30_000  # a claim is not cut below this for that reason
# If each thread looked at every slot, a stage would move as many cache lines as its width squared.
_MOST_VAIN_LOOKS = 8  # in a row, by a worker. The caller looks at all

_SPINS_BETWEEN_CLOCKS = 256  # most waits are shorter, and never read the clock
_SPIN_NANOSECONDS = 20_000


def announce(f: SystemBuilder, pool: Pool, width: Expr) -> Expr:
    """Let the first `width` threads start on the stage that the pool's fields describe. Return the announcement."""
    with f.when(pool.last_tag.load() >= _LAST_TAG):
        f.call(_forget_tags, pool.address)
    tag = f.let(pool.last_tag.load() + (1 << TAG_SHIFT))
    f.store(pool.last_tag, tag)
    f.atomic_store(pool.announcement, tag + width, "seq_cst")  # `workers.py` says why releasing is not enough
    return tag + width


@routine(POINTER)
def _forget_tags(f: SystemBuilder, address: Expr) -> None:
    """Start counting again, after days of work. No slot may keep a tag that a later stage will have."""
    pool = Pool(address)
    f.atomic_store(pool.announcement, 0, "relaxed")  # first, so that a late thread takes no slot for untouched
    for number in f.loop(f.let(pool.threads.load())):
        f.atomic_store(pool.slot(number).claims, 0, "release")
    f.store(pool.last_tag, constant(0))


class _Dealing(NamedTuple):
    """How one stage is cut. Every thread works out the same."""

    announcement: Expr
    items: Expr
    grain: Expr  # in items
    grains: Expr
    largest_claim: Expr  # in grains

    @classmethod
    def read(cls, f: SystemBuilder, pool: Pool, announcement: Expr) -> "_Dealing":
        """A thread that is late may read a later stage's numbers, but it then gets no claim to use them on."""
        width = width_of(announcement)
        items = f.atomic_load(pool.items, "relaxed")
        cycles = f.atomic_load(pool.cycles, "relaxed")
        grain = f.register(constant(1))
        grains = f.register(items)
        with f.when(items > _MOST_GRAINS * width):  # most stages are spared these divisions
            f.assign(grain, (items - 1) / (_MOST_GRAINS * width) + 1)
            f.assign(grains, (items - 1) / grain + 1)
        largest_claim = f.register(constant(_MOST_GRAINS))
        with f.when(cycles > _SHORT_CLAIM_CYCLES * width):
            part = (grains - 1) / (_CLAIMS_A_SHARE * width) + 1
            f.assign(largest_claim, maximum(part, grains * _SHORT_CLAIM_CYCLES / cycles))
        return cls(announcement, items, f.let(grain), f.let(grains), f.let(largest_claim))

    def start_of_share(self, owner: Expr) -> Expr:
        return self.grains * owner / width_of(self.announcement)

    def first_item(self, grain: Expr) -> Expr:
        return minimum(grain * self.grain, self.items)


class _Claims(NamedTuple):
    """The counts in a slot's word."""

    first: Expr
    left: Expr
    holders: Expr

    @classmethod
    def of(cls, word: Expr) -> "_Claims":
        return cls(*(apply("and", apply("shr", word, place * _COUNT_BITS), _MOST_GRAINS) for place in (2, 1, 0)))

    def word(self, tag: Expr) -> Expr:
        first = where(equal(self.left, 0), 0, self.first)
        return tag + first * (1 << 2 * _COUNT_BITS) + self.left * (1 << _COUNT_BITS) + self.holders


@routine(POINTER, INDEX, INDEX)
def work(f: SystemBuilder, address: Expr, me: Expr, announcement: Expr) -> None:
    """Run the thread's own share, and then what is left of others. After thread 0 has done so, all is claimed."""
    pool = Pool(address)
    width = f.let(width_of(announcement))
    dealing = _Dealing.read(f, pool, announcement)
    so_far = Progress.at_start(f)
    owner = f.register(me)
    step = f.register(constant(1))
    vain_looks = f.register(constant(0))
    with f.forever():
        has_claimed = _empty_share(f, pool, dealing, me, f.let(owner), so_far)
        is_mine = f.let(equal(owner, me))
        f.assign(vain_looks, where(has_claimed | is_mine, 0, vain_looks + 1))
        f.break_if(~equal(me, 0) & (vain_looks >= _MOST_VAIN_LOOKS))
        with f.when(is_mine & (width > _MOST_VAIN_LOOKS + 1)):
            f.assign(step, f.call(_step_among, width))
            for other in f.loop(f.let(where(equal(me, 0), width, 0))):
                f.prefetch(pool.slot(other).claims, soon=True)  # so that the caller waits for them all at once
        f.assign(owner, where(owner + step >= width, owner + step - width, owner + step))
        f.break_if(equal(owner, me))


def _empty_share(f: SystemBuilder, pool: Pool, dealing: _Dealing, me: Expr, owner: Expr, so_far: Progress) -> Expr:
    """Claim and run grains of a share until none is left, and return whether there were any.

    If the stage turns out to have ended, the function in which this stands returns.
    """
    tag = tag_of(dealing.announcement)
    claims = pool.slot(owner).claims
    is_mine = equal(owner, me)
    is_holder = f.register(FALSE)
    with f.forever():
        word = f.atomic_load(claims, "acquire")
        is_touched = f.let(equal(tag_of(word), tag))
        counts = _Claims.of(word)
        f.break_if(is_touched & equal(counts.left, 0))
        with f.when(~is_touched):
            # Whoever wrote a later tag had seen a later announcement, and the load above has acquired that.
            f.return_if(~equal(f.atomic_load(pool.announcement, "relaxed"), dealing.announcement))
        share_start = f.let(dealing.start_of_share(owner))
        left = f.register(counts.left)
        with f.when(~is_touched):  # its other counts are 0, since its last stage has ended
            f.assign(left, dealing.start_of_share(owner + 1) - share_start)

        # Taking a third of what is left needs few claims, and leaves small pieces to even out the end.
        count = f.let(minimum((left + 2) / 3, dealing.largest_claim))
        first = counts.first + where(is_mine, count, 0)
        rest = _Claims(first, left - count, counts.holders + where(is_holder, 0, 1))
        with f.when(f.compare_exchange(claims, word, rest.word(tag), "seq_cst")):
            f.assign(is_holder, TRUE)
            start = share_start + counts.first + where(is_mine, 0, left - count)
            items = f.let(dealing.first_item(start)), f.let(dealing.first_item(start + count))
            scratch = moved(pool.scratch.load(), me * pool.stage_stride.load())
            run_items(f, pool, me, StageCall(pool.stage.load(), pool.arguments.load(), scratch), items, so_far)
    with f.when(is_holder):
        f.atomic_add(claims, -1, "release")
    return is_holder


@routine(INDEX, returns=INDEX)
def _step_among(f: SystemBuilder, width: Expr) -> None:
    """Return a step by which a thread visits each share once, and by which its first few looks are spread evenly.

    Neighbours would not do: slow cores, and the long items of a stage, tend to lie side by side.
    """
    step = f.register(3 * width / 8)
    with f.forever():
        divisor = f.register(width)
        rest = f.register(step)
        with f.forever():  # Euclid's algorithm
            smaller = f.let(divisor - divisor / rest * rest)
            f.assign(divisor, rest)
            f.assign(rest, smaller)
            f.break_if(equal(rest, 0))
        f.return_if(equal(divisor, 1), step)
        f.assign(step, step + 1)


def wait_for_end(f: SystemBuilder, pool: Pool, announcement: Expr) -> None:
    """Have the caller wait until all that has been claimed is done."""
    with f.forever():
        f.break_if(f.call(_spin_until_end, pool.address, announcement))
        ask_hook_if_due(f, pool, f.rough_nanoseconds())
    for owner in f.loop(f.let(width_of(announcement))):
        f.atomic_load(pool.slot(owner).claims, "acquire")  # for what its holders have written


@routine(POINTER, INDEX, returns=BOOL)
def _spin_until_end(f: SystemBuilder, address: Expr, announcement: Expr) -> None:
    pool = Pool(address)

    def look() -> None:
        # These loads neither branch nor acquire, so that their cache misses overlap.
        unfinished = f.register(constant(0))
        for owner in f.loop(f.let(width_of(announcement))):
            f.assign(unfinished, unfinished | f.atomic_load(pool.slot(owner).claims, "relaxed"))
        f.return_if(equal(unfinished, tag_of(announcement)), TRUE)

    spin(f, look)
    f.return_(FALSE)


def spin(f: SystemBuilder, look: Callable[[], None]) -> None:
    """Repeat the code that `look` writes, which should return from the function once it sees what it waits for.

    This gives up after `_SPIN_NANOSECONDS`, and then offers the core to any thread that is waiting for one. The clock
    sets that bound, because a pause takes up to 140 cycles on x86 and next to none on Arm.
    """
    deadline = f.register(constant(0))
    with f.forever():
        for _ in f.loop(_SPINS_BETWEEN_CLOCKS):
            look()
            f.pause()
        now = f.nanoseconds()
        with f.when(equal(deadline, 0)):
            f.assign(deadline, now + _SPIN_NANOSECONDS)
        f.break_if(now >= deadline)
    f.yield_core()
