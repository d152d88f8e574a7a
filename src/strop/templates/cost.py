"""What the templates for processors build their estimates from. Every time is in cycles of one core.

An estimate first adds up the time that all threads spend on a stage. `on_threads` then turns that into elapsed time.
"""

from strop.ir.loops import ceil_div
from strop.templates import fitted
from strop.templates.template import Workload

CYCLES_PER_SECOND = 3e9
FEW_THREADS = 2  # a pool of up to so many has the cheap barrier
TIE_BREAK = 1  # is added to the more complex of two forms, so that the simpler one wins a tie


def has_many_threads(workload: Workload) -> bool:
    """Whether the pool has more than `FEW_THREADS`. Other knobs are then searched, and estimates have more terms.

    Each of many threads has little work in a kernel. It then matters that their shares are equal, and that each waits
    for its first weights and for inputs that other cores wrote.
    """
    return workload.threads > FEW_THREADS


def fetch(workload: Workload, elements: float, footprint: float) -> float:
    """Return the time to read `elements`, if `footprint` elements are touched between one use of them and the next.

    The footprint decides which cache still holds them. Reading from the first-level cache is free.
    """
    target = workload.target
    size = workload.element_bytes
    footprint_bytes = size * footprint
    usable = 1 - fitted.CACHE_MARGIN
    if footprint_bytes <= target.l1_bytes * usable:
        return 0
    if footprint_bytes <= target.l2_bytes * usable:
        return size * elements * fitted.L2_BYTE
    if footprint_bytes <= target.l3_bytes * (1 - fitted.L3_MARGIN):
        return size * elements * fitted.L3_BYTE
    return size * elements * memory_byte(workload)


def memory_byte(workload: Workload) -> float:
    """Return a thread's time for one byte from memory, while all the others read too."""
    return max(fitted.MEMORY_BYTE, workload.threads * fitted.SHARED_MEMORY_BYTE)


def first_fetch(workload: Workload, elements: float, readers: float = 1) -> float:
    """Return the time to read weights for the first time in a run, if that many threads each read all of them.

    Each reader fetches them at its own core's speed. They cross the shared memory once, and all threads wait for that.
    """
    nbytes = workload.element_bytes * elements
    by_cores = nbytes * (fitted.MEMORY_BYTE if workload.cold else fitted.L3_BYTE) * readers
    return max(by_cores, nbytes * workload.threads * fitted.SHARED_MEMORY_BYTE)


def exchange(workload: Workload, elements: float) -> float:
    """Return the time to read what all the threads have just written. It is priced for cores that share no cache."""
    written_by_others = elements * (1 - 1 / workload.threads)
    return workload.element_bytes * written_by_others * fitted.MEMORY_BYTE


def overlapped(compute: float, memory: float, hidden: float) -> float:
    """Return the time to compute and fetch together, if the share `hidden` of the shorter passes during the longer.

    With `hidden=0` that is their sum, and with `hidden=1` the longer of the two.
    """
    if compute > memory:
        return compute + (1 - hidden) * memory
    return memory + (1 - hidden) * compute


def with_first_fetch(workload: Workload, cycles: float, weights: float, blocks: int, prefetch: bool) -> float:
    """Add the first reading of the weights to a product that takes `cycles` in all its `blocks` of rows.

    Each thread meets the weights in its first block, and only that block's work can hide the wait.
    """
    readers = min(blocks, workload.threads)
    first_blocks = cycles / blocks * (readers if has_many_threads(workload) else 1)
    waiting = first_fetch(workload, weights, readers)
    hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if prefetch else fitted.WEIGHTS_HIDDEN
    return cycles - first_blocks + overlapped(first_blocks, waiting, hidden)


def on_many_threads(workload: Workload) -> list[bool]:
    """Return the choices of a knob that is on or off, and that can gain only on many threads."""
    return [False, True] if has_many_threads(workload) else [False]


def barrier(threads: int, pool: int) -> float:
    """Return the time to start a stage on two or more `threads` of a `pool` of so many, and to wait for them."""
    if pool <= FEW_THREADS:
        return fitted.BARRIER
    return fitted.WIDE_BARRIER + threads * fitted.BARRIER_THREAD


def best_threads(cycles: float, pool: int) -> int:
    """Return how many of a pool's threads are worth using for work that takes one thread so many `cycles`.

    That is all of them, or a half, a quarter and so on, or one. With so few choices, neighbouring kernels mostly agree,
    and a thread finds in its cache the part that it wrote. The thread pool applies the same rule to each launch.
    """
    threads = pool
    # Halving adds `cycles / threads` to each thread's work, and takes half of the threads out of the barrier.
    while threads > FEW_THREADS and 2 * cycles < fitted.BARRIER_THREAD * threads * threads:
        threads = ceil_div(threads, 2)
    return threads if cycles * (threads - 1) > barrier(threads, pool) * threads else 1


def on_threads(workload: Workload, cycles: float, items: int, fill: float = 1) -> float:
    """Return the time of a stage whose work items take `cycles` in all. The mean item is `fill` times the largest."""
    threads = workload.threads
    if threads > FEW_THREADS:
        threads = min(best_threads(cycles, threads), max(items, 1))
    if threads == 1 or items == 1:
        return cycles
    turns: float = ceil_div(items, threads)
    overhead = fitted.THREAD_IMBALANCE
    if has_many_threads(workload):
        if workload.origin:  # runs of other sizes have a few more or fewer items, and wait for half of one on average
            turns = max(items / threads + 0.5, 1) if items > threads else turns
        turns += 1 / fill - 1
        overhead = fitted.WIDE_THREAD_IMBALANCE
    # With more items than threads, a core that is ahead takes over from one that is behind.
    imbalance = 1 + overhead * threads / items
    return cycles / items * turns * imbalance + barrier(threads, workload.threads)
