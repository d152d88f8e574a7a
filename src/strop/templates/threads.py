"""How many threads a kernel uses. That is no part of its code, so one mechanism serves every template.

Each launch tells the thread pool how long the kernel would take on one thread, and the pool applies
`cost.best_threads`. A schedule's `launch_threads`, which only tuning sets, takes the place of that rule.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import isqrt

from strop.graph.kernel_sizes import open_elements
from strop.graph.open_sizes import SymbolValues
from strop.ir.host import MOST_CYCLES, UNKNOWN_CYCLES, CallCycles
from strop.ir.loops import ceil_div
from strop.ir.sizes import is_open
from strop.ops.procedure import Procedure
from strop.templates import cost
from strop.templates.by_size import BySize, size_of
from strop.templates.template import Schedule, Workload

_DOUBTFUL_BARRIERS = 4  # another count is worth a trial if its estimate is worse by less than so many barriers
_SEVERAL_THREADS = 4  # from here on, even a large kernel may be faster on half the pool, as where cores are unequal


def call_cycles(workload: Workload, schedule: Schedule) -> CallCycles:
    """Return a kernel's time on one thread, as a function of its size that is simple enough to work out in each run.

    It errs on the high side, since a few idle threads cost microseconds, and too few threads cost far more.
    """
    # A user's estimate only has to rank schedules, and a procedure's time depends on its data.
    if not schedule.is_built_in() or isinstance(workload.task.op, Procedure):
        return CallCycles()
    alone = replace(workload, threads=1)
    estimates = [min(schedule.estimate(point), MOST_CYCLES) for point, _ in alone.points]
    elements = list(map(open_elements(workload.variant), workload.sizes))
    if not all(elements):
        return CallCycles(max(round(max(estimates)), 1))
    fixed_bytes = sum(x.type.nbytes for x in workload.variant.inputs if not is_open(x.type.size))
    reading = cost.first_fetch(alone.usual, fixed_bytes / alone.usual.element_bytes)
    an_element = max(cycles / count for cycles, count in zip(estimates, elements))
    return CallCycles(max(round(min(reading, *estimates)), 1), an_element)


def cycles_at(workload: Workload, schedule: Schedule, sizes: Sequence[SymbolValues] = ()) -> list[int]:
    """Return what a launch tells the pool at each of some `sizes`, by default the expected ones."""
    cycles = call_cycles(workload, schedule)
    return [cycles.at(count) for count in map(open_elements(workload.variant), sizes or workload.sizes)]


def thread_counts(workload: Workload, schedule: Schedule, sizes: Sequence[SymbolValues] = ()) -> list[int]:
    """Return how many threads the kernel may use at each of some `sizes`, by default the expected ones.

    A stage with fewer work items uses fewer.
    """
    counts = []
    for values, cycles in zip(sizes or workload.sizes, cycles_at(workload, schedule, sizes)):
        part = schedule.part_for(workload.at(values)) if isinstance(schedule, BySize) else schedule
        usual = workload.threads if cycles == UNKNOWN_CYCLES else cost.best_threads(cycles, workload.threads)
        counts.append(min(part.launch_threads or usual, workload.threads))
    return counts


def has_own_count(schedule: Schedule) -> bool:
    parts = schedule.parts if isinstance(schedule, BySize) else [schedule]
    return any(part.launch_threads for part in parts)


def with_other_counts(workload: Workload, schedule: Schedule) -> list[Schedule]:
    """Return the schedule with each other thread count that might be faster.

    With open sizes, the count is for the smallest calls only. A run far larger than any trial must not be held to it.
    """
    pool = workload.threads
    if pool == 1 or (workload.variant.is_open and not schedule.is_built_in()):
        return []
    usual = thread_counts(workload, schedule)[0]
    cycles = cycles_at(workload, schedule)[0]

    def time_on(threads: int) -> float:
        return cycles if threads == 1 else cycles / threads + cost.barrier(threads, pool)

    longest = time_on(usual) + _DOUBTFUL_BARRIERS * cost.barrier(pool, pool)
    half = ceil_div(usual, 2)
    counts = [count for count in (1, half, min(2 * usual, pool), pool) if time_on(count) < longest]
    if usual >= _SEVERAL_THREADS:
        counts.append(half)
    return [_with_count(workload, schedule, count) for count in dict.fromkeys(counts) if count != usual]


def _with_count(workload: Workload, schedule: Schedule, threads: int) -> Schedule:
    if not workload.variant.is_open:
        return replace(schedule, launch_threads=threads)
    if isinstance(schedule, BySize):
        first, *others = schedule.parts
        return replace(schedule, parts=(replace(first, launch_threads=threads), *others))
    smallest, *larger = (size_of(point.variant) for point, _ in workload.points)
    next_size = min([*larger, 4 * smallest])
    limit = isqrt(smallest * max(next_size, smallest)) + 1
    return BySize((replace(schedule, launch_threads=threads), schedule), (limit,))
