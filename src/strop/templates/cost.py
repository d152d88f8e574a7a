"""What the templates for processors build their estimates from. Every time is in cycles of one core."""

from strop.ir.loops import ceil_div
from strop.templates import fitted
from strop.templates.template import Workload

CYCLES_PER_SECOND = 3e9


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
    return size * elements * fitted.MEMORY_BYTE


def first_fetch(workload: Workload, elements: float) -> float:
    """Return the time to read weights for the first time in a run."""
    return workload.element_bytes * elements * (fitted.MEMORY_BYTE if workload.cold else fitted.L3_BYTE)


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
    one_block = cycles / blocks
    waiting = first_fetch(workload, weights) * min(blocks, workload.threads)
    hidden = fitted.PREFETCHED_WEIGHTS_HIDDEN if prefetch else fitted.WEIGHTS_HIDDEN
    return cycles - one_block + overlapped(one_block, waiting, hidden)


def on_threads(workload: Workload, cycles: float, items: int) -> float:
    """Return the time of a stage whose equal work items take `cycles` in all."""
    if workload.threads == 1 or items == 1:
        return cycles
    busiest_thread = cycles / items * ceil_div(items, workload.threads)
    # With more items than threads, a core that is ahead takes over from one that is behind.
    imbalance = 1 + fitted.THREAD_IMBALANCE * workload.threads / items
    return busiest_thread * imbalance + fitted.BARRIER
