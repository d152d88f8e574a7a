"""The least time that the hardware allows a kernel."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct

from strop.codegen.space import Space
from strop.graph.task import Variant
from strop.templates import Schedule, Workload
from strop.templates.operands import is_quantized


class Peaks(Struct, frozen=True, omit_defaults=True):
    """Measured on all of a device's threads: FLOP/s, and bytes a second."""

    flops: float
    l2_rate: float
    l3_rate: float
    memory_rate: float
    integer_ops: dict[str, float] = {}  # a second, by dot instruction. They are measured only where they are needed


def need_integer_peaks(variants: Iterable[Variant]) -> bool:
    return any(is_quantized(x) or x.task.multiplies_integers or x.task.precision for x in variants)


class Limit(NamedTuple):
    seconds: float
    bound: Literal["compute", "memory"]


def limit(schedule: Schedule, workload: Workload, peaks: Peaks) -> Limit:
    """For the schedule's algorithm: its arithmetic at the peak rate, or each byte moved once, if that is slower.

    For an open variant it is the mean over the expected sizes, and the bound is that of the usual one.
    """
    seconds = workload.mean(lambda point: _fixed_limit(schedule, point, peaks).seconds)
    return Limit(seconds, _fixed_limit(schedule, workload.usual, peaks).bound)


def _fixed_limit(schedule: Schedule, workload: Workload, peaks: Peaks) -> Limit:
    variant = workload.variant
    target = workload.target
    flops, weight_bytes = schedule.work(workload)
    moved = sum(x.type.nbytes for x in (*variant.inputs, variant.output) if not x.constant)
    rate = peaks.l3_rate if moved <= target.l3_bytes else peaks.memory_rate
    memory = moved / (peaks.l2_rate if moved <= target.l2_bytes * workload.threads else rate)
    memory = max(memory, weight_bytes / (peaks.memory_rate if workload.cold else peaks.l3_rate))
    compute = flops / peaks.integer_ops.get(schedule.instruction(workload).name, peaks.flops)
    return Limit(compute, "compute") if compute >= memory else Limit(memory, "memory")


def floor(space: Space, peaks: Peaks) -> Limit:
    """The limit of the cheapest algorithm in a space."""
    usual = space.workload.usual
    algorithms = {(schedule.work(usual), schedule.instruction(usual)): schedule for schedule in space.algorithms}
    return min(limit(schedule, space.workload, peaks) for schedule in algorithms.values())
