"""A schedule that consists of others, each for a range of sizes."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import islice
from math import isqrt
from typing import ClassVar

from strop.graph.task import Json, Variant
from strop.ir.builder import KernelBuilder
from strop.ir.loops import LoopKernel, Packing
from strop.ir.sizes import Dim, greatest, indicator
from strop.targets import Target
from strop.targets.dots import Dot
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Schedule, Template, Workload

_MOST_LOWERED = 3  # candidates for one size, to see whether they pack the weights in the same way


@dataclass(frozen=True)
class BySize(Template):
    """A few schedules in one kernel, each for a range of sizes. They share one packing of the weights. A call's size
    is the number of elements in the kernel's output and in those inputs that are not constant.

    for each schedule: if the size is in its range, run its stages
    """

    template: ClassVar[str] = "by_size"
    handles_open_sizes: ClassVar[bool] = True

    parts: tuple[Schedule, ...]
    limits: tuple[int, ...]  # the size from which each part but the first is used

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return False  # it is never searched: `combined` makes it from schedules that were

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        raise NotImplementedError("each part has a builder of its own; see `lower`")

    def lower(self, variant: Variant, target: Target) -> LoopKernel:
        """Return all the parts' stages. Outside its range, a part's stages have no work items."""
        size = size_of(variant)
        kernels = [part.lower(variant, target) for part in self.parts]
        last = kernels[-1]
        stages = []
        shared_bytes = []
        is_taken: Dim = 0  # 1 in the ranges of the parts so far
        for kernel, limit in zip(kernels, (*self.limits, None)):
            # In another variant or release, a part may pack its weights differently. The next then takes its range.
            if kernel.packings == last.packings:
                is_below = 1 if limit is None else indicator(size < limit)
                is_used = is_below - is_taken
                is_taken = is_below
                stages += [replace(stage, items=stage.items * is_used) for stage in kernel.stages]
                shared_bytes.append(kernel.shared_bytes * is_used)
        private_bytes = reduce(greatest, (kernel.private_bytes for kernel in kernels))
        return replace(last, stages=tuple(stages), shared_bytes=sum(shared_bytes), private_bytes=private_bytes)

    def part_for(self, workload: Workload) -> Schedule:
        """Return the part that runs, for a workload with fixed shapes."""
        return self.parts[bisect_right(self.limits, size_of(workload.variant))]

    def estimate(self, workload: Workload) -> float:
        return self.part_for(workload).estimate(workload)

    def work(self, workload: Workload) -> tuple[int, int]:
        return self.part_for(workload).work(workload)

    def instruction(self, workload: Workload) -> Dot:
        return self.part_for(workload).instruction(workload)

    def error(self, workload: Workload) -> float:
        return max(part.error(workload) for part in self.parts)

    def is_within(self, workload: Workload, error_limit: float) -> bool:
        return all(part.is_within(workload, error_limit) for part in self.parts)

    @property
    def is_exact(self) -> bool:  # type: ignore[override]
        return all(part.is_exact for part in self.parts)

    @property
    def algorithm(self) -> Hashable:
        return frozenset(part.algorithm for part in self.parts)

    def ranges(self) -> list[str]:
        """Describe each part's range of sizes."""
        return [f"below {self.limits[0]} elements", *(f"from {limit}" for limit in self.limits)]

    def to_json(self) -> Json:
        knobs = {"parts": [part.to_json() for part in self.parts], "limits": list(self.limits)}
        return {"template": self.template, "knobs": knobs}

    def __str__(self) -> str:
        return f"{self.template} " + "; ".join(f"{sizes}: {part}" for sizes, part in zip(self.ranges(), self.parts))


def combined(
    workload: Workload, main: Schedule, times: Mapping[Schedule, Sequence[float]], ratio: float, least_saved: float
) -> Schedule:
    """Return `main`, with other schedules for the expected sizes at which those are clearly faster.

    `times` has each schedule's time at each of the workload's points. Since each part costs time to compile, it must
    take under `ratio` times as long as `main`, and save more than `least_saved`.
    """
    sizes = [size_of(point.variant) for point, _ in workload.points]
    if len(set(sizes)) < 2 or sizes != sorted(sizes) or not main.is_built_in():
        return main
    error_limit = 0 if main.is_exact else main.error(workload.usual)
    parts: list[Schedule] = []
    limits = []
    for position, main_time in enumerate(times[main]):
        slowest = min(ratio * main_time, main_time - least_saved)
        faster = [other for other in times if times[other][position] < slowest and other.is_built_in()]
        faster.sort(key=lambda other: (other not in parts[-1:], times[other][position]))
        likely = (other for other in faster if _may_pack_alike(other, main) and other.is_within(workload, error_limit))
        alike = (other for other in islice(likely, _MOST_LOWERED) if _packs_alike(workload, other, main))
        part = next(alike, main)
        if not parts:
            parts.append(part)
        elif part != parts[-1] and sizes[position] > sizes[position - 1]:
            parts.append(part)
            limits.append(isqrt(sizes[position - 1] * sizes[position]) + 1)
    return BySize(tuple(parts), tuple(limits)) if limits else parts[0]


def size_of(variant: Variant) -> Dim:
    """Return the size by which a call is given to a part."""
    return sum(x.type.size for x in (*variant.inputs, variant.output) if not x.constant)


def _may_pack_alike(one: Schedule, other: Schedule) -> bool:
    """A quick guess. Packed weights lie in panels as wide as the register tile."""

    def widths(schedule: Schedule) -> list[int]:
        return [value.vectors for value in schedule.knobs.values() if isinstance(value, RegisterTile)]

    return type(one) is type(other) and widths(one) == widths(other)


def _packs_alike(workload: Workload, one: Schedule, other: Schedule) -> bool:
    variant = workload.variant
    if not any(x.constant for x in variant.inputs):
        return True
    return _packings(variant, one, workload.target) == _packings(variant, other, workload.target)


@lru_cache(maxsize=256)
def _packings(variant: Variant, schedule: Schedule, target: Target) -> dict[int, Packing]:
    return schedule.lower(variant, target).packings
