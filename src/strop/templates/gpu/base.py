"""What GPU templates share: the device's limits, a model of its speed, and reducing across threads.

A *team* is neighbouring threads of one work-group that share one reduction. Its size is a power of two.
"""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import ClassVar

from strop.ir.builder import KernelBuilder, Span
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, constant
from strop.ir.loops import ceil_div, round_up
from strop.ir.tensor import Reducer, combine, identity
from strop.targets import Target
from strop.targets.gpu import Gpu
from strop.templates import cost, fitted
from strop.templates.template import Template, Workload

USUAL_GROUP = 64  # threads
LOADS_IN_FLIGHT = 4  # turns of a thread's loop that wait for memory together
WIDEST_LOAD = 4  # lanes that a thread loads in one instruction

_LONGEST_SUM = 256  # terms, beyond which a sum is taken in parts, or it would lose the small ones
_LONGEST_SHARE = 4096  # steps of one thread, as drivers stop those that run for long
_LARGEST_GROUP = 256  # a device allows more only for kernels that use few registers
_LOCKSTEP = 64  # threads that run together on the widest GPUs, so that a smaller group wastes the rest
# Of one compute unit:
_THREADS_A_CYCLE = 128
_THREADS_TO_HIDE_LATENCY = 512
_RESIDENT_THREADS = 1024


@dataclass(frozen=True)
class GpuTemplate(Template, ABC):
    for_gpu: ClassVar[bool] = True

    @classmethod
    def has_good_estimates(cls) -> bool:
        return False


def gpu_of(target: Target) -> Gpu:
    assert target.gpu is not None
    return target.gpu


def group_sizes(workload: Workload) -> list[int]:
    return [size for size in (32, 64, 128, 256) if size <= gpu_of(workload.target).most_threads] or [USUAL_GROUP]


def vector_widths(workload: Workload) -> list[int]:
    return sorted({1, WIDEST_LOAD, workload.target.lanes})


def sizes_covering(most: int, among: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256)) -> list[int]:
    """Return the sizes below twice `most`. For 20, those are 1, 2, 4, 8, 16 and 32."""
    return [size for size in among if size < 2 * most] or [1]


def previous_power_of_two(count: int) -> int:
    """Return the greatest power of two that is not above `count`."""
    return 1 << (count.bit_length() - 1)


def group_within(size: int, target: Target) -> int:
    """Return a size of work-group that the device takes, since a schedule may come from another or from a user."""
    return previous_power_of_two(min(size, _LARGEST_GROUP, gpu_of(target).most_threads))


def team_within(team: int, terms: int, target: Target) -> int:
    """Return a size of team that the device takes, enlarged if each thread's share of the terms would be too long."""
    return group_within(max(team, 2 * terms // _LONGEST_SHARE), target)


def instructions(lanes: int, target: Target) -> int:
    """Return the instructions of one operation on a vector."""
    return ceil_div(lanes, gpu_of(target).vector_lanes)


def access_instructions(is_scattered: bool, target: Target) -> float:
    """Return the cost of reading memory once. It `is_scattered` if neighbouring threads read far apart."""
    if is_scattered and not gpu_of(target).is_cpu:
        return fitted.GPU_MEMORY_ACCESS * (1 + fitted.GPU_SCATTERED_OVERHEAD)
    return fitted.GPU_MEMORY_ACCESS


def team_instructions(team: int) -> float:
    """Return each thread's cost of joining a team's results."""
    halvings = team.bit_length() - 1
    return halvings * (fitted.GPU_TEAM_STEP + fitted.GPU_BARRIER)


def with_group_overhead(cycles: float, threads: int) -> float:
    return cycles if threads == USUAL_GROUP else cycles * (1 + fitted.GPU_UNUSUAL_GROUP_OVERHEAD)


def stage_cycles(target: Target, groups: int, threads: int, each: float, moved_bytes: float, waits: float = 1) -> float:
    """Return the time of one launch of `groups` work-groups with `threads` threads.

    Each thread runs `each` instructions, and waits for memory `waits` times in a row.
    """
    gpu = gpu_of(target)
    groups_a_unit = ceil_div(groups, gpu.units)
    if gpu.is_cpu:
        instructions_a_cycle = 2 if gpu.vector_lanes > 1 else 1
        compute = groups_a_unit * threads * each / instructions_a_cycle
    else:
        threads_a_unit = groups_a_unit * round_up(threads, _LOCKSTEP)
        with_idle_slots = max(threads_a_unit, sqrt(threads_a_unit * _THREADS_TO_HIDE_LATENCY))
        compute = each * with_idle_slots / _THREADS_A_CYCLE
        compute += waits * fitted.GPU_MEMORY_LATENCY * max(threads_a_unit / _RESIDENT_THREADS, 1)
    memory = moved_bytes * fitted.GPU_MEMORY_BYTE / gpu.units
    return fitted.GPU_LAUNCH + cost.overlapped(compute, memory, fitted.GPU_MEMORY_HIDDEN)


def team_reduction(
    k: KernelBuilder, reducer: Reducer, dtype: DType, count: int, term: Callable[[Expr], Expr], thread: Expr, team: int
) -> Expr:
    """Reduce `term(0)` to `term(count - 1)`. Each thread of the team takes a share, and each gets the result."""

    def own_share(terms: Span) -> Expr:
        total = k.register(identity(reducer, dtype))
        for number in k.dealt(terms.size, thread % team, team):
            k.assign(total, combine(reducer, total, term(terms.start + number)))
        return total

    if count <= _LONGEST_SUM * team:
        return _across_team(k, reducer, own_share(Span(constant(0), count)), thread, team)
    total = k.register(identity(reducer, dtype))
    for part in k.tiles(count, _LONGEST_SUM * team, name="part"):
        k.assign(total, combine(reducer, total, own_share(part)))
    return _across_team(k, reducer, total, thread, team)


def _across_team(k: KernelBuilder, reducer: Reducer, value: Expr, thread: Expr, team: int) -> Expr:
    """Fold the second half of the team's values onto the first, in local memory, until one is left."""
    if team == 1:
        return k.let(value)
    values = k.local("team", k.group_size, value.dtype)
    member = k.let(thread % team, "member")
    own = values + thread
    k.store(own, value)
    k.barrier()
    half = team // 2
    while half:
        with k.when(member < half):
            k.store(own, combine(reducer, own.load(), (own + half).load()))
        k.barrier()
        half //= 2
    return k.let((values + (thread - member)).load())
