"""What templates build their estimates from. Everything is in cycles of one core."""

from strop.ir.loops import ceil_div
from strop.templates.template import Workload

CYCLES_PER_SECOND = 3e9
FMA_PER_CYCLE = 2
FMA_LATENCY = 4
BARRIER = 1500

_L2_RATE, _L3_RATE, _MEMORY_RATE = 28, 14, 5  # bytes a cycle


def fetch(workload: Workload, floats: float, footprint: float) -> float:
    """Reading `floats`, when `footprint` floats are touched between one use of them and the next."""
    target, size = workload.target, 4 * footprint
    if size <= target.l1_bytes * 0.75:
        return 0
    if size <= target.l2_bytes * 0.75:
        return 4 * floats / _L2_RATE
    return 4 * floats / (_L3_RATE if size <= target.l3_bytes / 2 else _MEMORY_RATE)


def first_fetch(workload: Workload, floats: float) -> float:
    """Reading weights for the first time in a run."""
    return 4 * floats / (_MEMORY_RATE if workload.cold else _L3_RATE)


def exchange(workload: Workload, floats: float) -> float:
    """Reading what other cores have just written. It is priced for cores that share no cache."""
    return 4 * floats * (1 - 1 / workload.threads) / _MEMORY_RATE


def overlapped(compute: float, memory: float, hidden: float) -> float:
    """Computing and fetching together, when a share `hidden` of the shorter hides behind the longer."""
    return max(compute, memory) + (1 - hidden) * min(compute, memory)


def on_threads(workload: Workload, cycles: float, items: int) -> float:
    """The time of a stage whose equal work items take `cycles` in all."""
    if workload.threads == 1 or items == 1:
        return cycles
    # With more items than threads, a core that is ahead takes over from one that is behind.
    unevenness = 1 + 0.02 * workload.threads / items
    return cycles / items * ceil_div(items, workload.threads) * unevenness + BARRIER
