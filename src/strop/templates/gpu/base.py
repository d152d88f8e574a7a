"""What GPU templates share: the device's limits, a model of its speed, and reducing across threads."""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from strop.ir.builder import KernelBuilder
from strop.ir.dtypes import DType
from strop.ir.expr import Expr, constant
from strop.ir.loops import ceil_div, round_up
from strop.ir.tensor import Reducer, combine, identity
from strop.targets import Target
from strop.targets.gpu import Gpu
from strop.templates.template import Schedule, Workload

USUAL_GROUP = 64
MEMORY_ACCESS, SCATTERED, BARRIER = 3, 5, 12  # in instructions; scattered accesses take that many times more
LOADS_IN_FLIGHT = 4  # turns of a thread's loop that wait for memory together
LOCAL_ACCESS = 4  # likewise, for each two floats

_LONGEST_SUM = 256  # terms, beyond which a sum is taken in parts, or float32 would lose the small ones
_LONGEST_SHARE = 4096  # steps of one thread, as drivers stop those that run for long
_LARGEST_GROUP = 256  # a device allows more only for kernels that use few registers
_LAUNCH, _MEMORY_LATENCY = 6000, 500  # cycles
_THREADS_A_CYCLE, _BYTES_A_CYCLE = 128, 8  # of one unit
_THREADS_TO_HIDE_LATENCY, _RESIDENT_THREADS = 512, 1024  # on one unit
_LOCKSTEP = 64  # threads that run together on the widest GPUs, so that a smaller group wastes the rest


@dataclass(frozen=True)
class GpuSchedule(Schedule, ABC):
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
    return sorted({1, 4, workload.target.lanes})


def group_within(size: int, target: Target) -> int:
    """A power of two, since a schedule may come from another device or from a user."""
    return 1 << min(size, _LARGEST_GROUP, gpu_of(target).most_threads).bit_length() - 1


def team_within(team: int, count: int, target: Target) -> int:
    return group_within(max(team, 2 * count // _LONGEST_SHARE), target)


def instructions(lanes: int, target: Target) -> int:
    """For one operation on a vector."""
    return ceil_div(lanes, gpu_of(target).vector_lanes)


def stage_cycles(target: Target, groups: int, threads: int, each: float, floats: float, waits: float = 1) -> float:
    """Work-groups whose threads each run `each` instructions and wait for memory `waits` times in a row, and which
    together move that many floats."""
    gpu = gpu_of(target)
    if gpu.is_cpu:
        compute = ceil_div(groups, gpu.units) * threads * each / (2 if gpu.vector_lanes > 1 else 1)
    else:
        on_one_unit = ceil_div(groups, gpu.units) * round_up(threads, _LOCKSTEP)
        compute = each * max(on_one_unit, (on_one_unit * _THREADS_TO_HIDE_LATENCY) ** 0.5) / _THREADS_A_CYCLE
        compute += waits * _MEMORY_LATENCY * max(on_one_unit / _RESIDENT_THREADS, 1)
    memory = 4 * floats / (_BYTES_A_CYCLE * gpu.units)
    return _LAUNCH + max(compute, memory) + 0.2 * min(compute, memory)


def team_cycles(team: int) -> float:
    """Of joining a team's results, for each thread."""
    return (team.bit_length() - 1) * (4 + BARRIER)


def team_reduction(
    k: KernelBuilder, reducer: Reducer, dtype: DType, count: int, term: Callable[[Expr], Expr], thread: Expr, team: int
) -> Expr:
    """Every thread gets the reduction of its team's terms. A team is neighbours in a work-group, a power of two."""

    def share(first: Expr, size: int) -> Expr:
        total = k.register(identity(reducer, dtype))
        for number in k.dealt(size, thread % team, team):
            k.assign(total, combine(reducer, total, term(first + number)))
        return total

    if count <= _LONGEST_SUM * team:
        return _across_team(k, reducer, share(constant(0), count), thread, team)
    total = k.register(identity(reducer, dtype))
    for part in k.tiles(count, _LONGEST_SUM * team, name="part"):
        k.assign(total, combine(reducer, total, share(*part)))
    return _across_team(k, reducer, total, thread, team)


def _across_team(k: KernelBuilder, reducer: Reducer, value: Expr, thread: Expr, team: int) -> Expr:
    if team == 1:
        return k.let(value)
    values, member = k.local("team", k.group_size, value.dtype), k.let(thread % team, "member")
    k.store(values + thread, value)
    k.barrier()
    while team := team // 2:
        with k.when(member < team):
            k.store(values + thread, combine(reducer, (values + thread).load(), (values + thread + team).load()))
        k.barrier()
    return k.let((values + (thread - member)).load())


def powers_of_two(least: int, most: int, among: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 256)) -> list[int]:
    """Up to the first that covers `most`."""
    return [size for size in among if least <= size < 2 * most] or [least]
