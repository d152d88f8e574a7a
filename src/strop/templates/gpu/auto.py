"""Automatic schedules for a GPU, from the same nests and register tiles as for a processor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, minimum, unravel
from strop.ir.loops import ceil_div
from strop.ops.procedure import Procedure
from strop.targets import Target
from strop.templates import fitted
from strop.templates.auto.flatten import FlatKernel, flatten, store_choices
from strop.templates.auto.lanes import arithmetic, store, vectorised
from strop.templates.auto.nest import Nest, extent, loads, stride_along, volume
from strop.templates.auto.placing import placed_nests
from strop.templates.auto.sweep import emit_sweep
from strop.templates.auto.tiles import emit_tiles
from strop.templates.auto.tiling import AxisRoles, Tiling, chosen_roles, role_choices, vector_axis
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuTemplate, gpu_of
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile
from strop.templates.template import LANE_TYPE, Workload, knob
from strop.templates.vectors import next_power_of_two

_LEAST_PIECE = 1024  # steps in one piece of a split reduction
_PROCEDURE_FLOPS = 32  # for each instruction of a thread; a procedure's schedules differ only in their threads


def _flatten(variant: Variant, stores: bool, split: int = 1) -> FlatKernel:
    return flatten(variant, stores, split, partitions=False)  # each border would be another launch


def _main_nest(workload: Workload) -> Nest | None:
    return None if isinstance(workload.task.op, Procedure) else _flatten(workload.variant, False).main


def _main_reduction(workload: Workload) -> Nest | None:
    main = _main_nest(workload)
    return main if main and main.reduced else None


def _teams(workload: Workload) -> list[int]:
    main = _main_reduction(workload)
    if main is None:
        return [1]
    most = min(volume(main.reduced) // 2, gpu_of(workload.target).most_threads)
    return base.sizes_covering(most, among=(1, 4, 16, 64, 256))


def _stores(workload: Workload) -> list[bool]:
    if _main_nest(workload) is None:
        return [False]
    return store_choices(_flatten(workload.variant, False), _flatten(workload.variant, True))


def _vectors(workload: Workload) -> list[int]:
    main = _main_nest(workload)
    return list(range(len(main.axes))) if main and main.axes else [0]


def _shares(workload: Workload) -> list[int]:
    main = _main_reduction(workload)
    if main is None:
        return [0]
    return list(range(max(len(role_choices(main, vector)) for vector in _vectors(workload))))


def _rows(workload: Workload) -> list[int]:
    return [1, 2, 4, 8] if _main_reduction(workload) else [1]


def _splits(workload: Workload) -> list[int]:
    main = _main_reduction(workload)
    if main is None:
        return [1]
    most = min(extent(main.reduced[0]), volume(main.reduced) // _LEAST_PIECE)
    return [parts for parts in (1, 4, 16, 64, 256) if parts <= max(most, 1)]


@dataclass(frozen=True)
class GpuAuto(GpuTemplate):
    """An automatic schedule, derived from the operator's definition alone. Each of its nests is a kernel, and the knobs
    shape the one with the most work.

    for each tile of rows and vector (threads): reduce in registers, finish and store
    or, for each result (a team of threads): reduce a share each, combine in local memory, finish and store
    """

    template: ClassVar[str] = "gpu_auto"

    team: int = knob(_teams, "threads that share the reduction of one result")
    store: bool = knob(_stores, "compute values that have several uses once, into scratch")
    vector: int = knob(_vectors, "the axis of vectors and of neighbouring threads, from the output's innermost", 0)
    lanes: int = knob(base.vector_widths, "results in one vector")
    share: int = knob(_shares, "which operand's vectors the rows of a tile share, from the most used", 0)
    rows: int = knob(_rows, "vectors that one thread holds in registers")
    threads: int = knob(base.group_sizes, "in a work-group")
    split: int = knob(_splits, "pieces of the reduction that are taken side by side")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return True

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        usual_threads = base.group_within(self.threads, io.target)
        k.group_size = usual_threads
        op = io.variant.task.op
        if isinstance(op, Procedure):
            k.widest_float = gpu_of(io.target).widest_float
            op.emit(k, io.inputs, io.output)
            return
        kernel = _flatten(io.variant, self.store, self.split)
        for nest, placed in placed_nests(k, io, kernel):
            schedule = self._for_nest(kernel, nest, io.target)
            if not kernel.is_in_recurrence(nest):
                k.group_size = schedule.threads
            if schedule.team > 1:
                _emit_teams(k, placed, schedule.team)
            elif nest.reduced:
                emit_tiles(k, placed, schedule._tiling(), replace(io.target, lanes=schedule.lanes), kernel.constants)
            else:
                emit_sweep(k, placed, schedule._tiling()._replace(block=schedule.lanes), schedule.lanes)
            k.group_size = usual_threads  # for a recurrence that may begin next

    def _tiling(self) -> Tiling:
        """Return the tiling in which a work item, which is a thread, is a single tile."""
        return Tiling(self.vector, self.share, RegisterTile(self.rows, 1), block=self.rows, unroll=2)

    def _for_nest(self, kernel: FlatKernel, nest: Nest, target: Target) -> "GpuAuto":
        schedule = self if nest is kernel.main else _default_for(kernel, nest, target)
        return schedule._clamped(kernel, nest, target)

    def _clamped(self, kernel: FlatKernel, nest: Nest, target: Target) -> "GpuAuto":
        """Return the schedule within the limits of the nest and the device. A knob with no effect is at its least."""
        team = 1
        if _can_use_teams(kernel, nest) and (self.team > 1 or not nest.axes):
            team = base.team_within(self.team, volume(nest.reduced), target)
        threads = max(base.group_within(self.threads, target), team)
        if team > 1:
            return replace(self, team=team, vector=0, lanes=1, share=0, rows=1, threads=threads)

        axis = vector_axis(nest, self.vector)
        length = 1 if axis is None else extent(axis)
        lanes = min(base.previous_power_of_two(self.lanes), next_power_of_two(length))
        if nest.reduced and length > lanes:
            lanes = gcd(lanes, length)  # or the last vector would be moved back, onto another thread's
        rows = min(self.rows, chosen_roles(nest, self._tiling()).height) if nest.reduced else 1
        share = self.share if rows > 1 else 0
        return replace(self, team=1, lanes=lanes, share=share, rows=rows, threads=threads)

    def code_key(self, workload: Workload) -> Hashable:
        if _main_nest(workload) is None:
            return self.threads
        kernel = _flatten(workload.variant, self.store, self.split)
        return self._clamped(kernel, kernel.main, workload.target) if kernel.main else self.threads

    def estimate(self, workload: Workload) -> float:
        target = workload.target
        if _main_nest(workload) is None:
            return base.stage_cycles(target, 1, self.threads, workload.task.flops / _PROCEDURE_FLOPS, 0)
        kernel = _flatten(workload.variant, self.store, self.split)
        cycles = 0.0
        for nest, runs in kernel.runs.items():
            only_group = base.group_within(self.threads, target) if kernel.is_in_recurrence(nest) else None
            cycles += runs * self._for_nest(kernel, nest, target)._nest_cycles(nest, target, only_group)
        return base.with_group_overhead(cycles, self.threads)

    def _nest_cycles(self, nest: Nest, target: Target, only_group: int | None = None) -> float:
        """The knobs must be clamped. In a recurrence there is only one work-group, of the given size."""
        axis = nest.reduced[-1] if self.team > 1 else vector_axis(nest, self.vector)
        results = volume(nest.axes)
        offsets = [nest.destination.offset, *(load.offset for load in loads(nest.value))]
        each = len(nest.axes) * fitted.GPU_AUTO_AXIS + self.rows * self._finish_instructions(nest, offsets, target)
        moved = len(offsets) * results
        if nest.reduced and axis is not None:
            roles = chosen_roles(nest, self._tiling())
            steps = ceil_div(volume(nest.reduced), self.team)
            each += steps * self._step_instructions(roles, axis, target) + base.team_instructions(self.team)
            moved += sum(access.size for access in roles.accesses)

        length = extent(axis) if axis is not None and nest.axes and self.team == 1 else 1
        threads = ceil_div(results // length, self.rows) * ceil_div(length, self.lanes) * self.team
        waits = max(volume(nest.reduced) / self.team / base.LOADS_IN_FLIGHT, 1)
        if only_group:
            turns = ceil_div(threads, only_group)
            return base.stage_cycles(target, 1, only_group, turns * each, 0, turns * waits)
        groups = ceil_div(threads, self.threads)
        return base.stage_cycles(target, groups, min(self.threads, threads), each, LANE_TYPE.nbytes(moved), waits)

    def _finish_instructions(self, nest: Nest, offsets: Sequence[Expr], target: Target) -> float:
        """Return the cost of finishing one vector, which loads or stores at each of the `offsets`."""
        axis = None if self.team > 1 else vector_axis(nest, self.vector)
        strides = [1 if axis is None else stride_along(offset, axis) for offset in offsets]
        accessing = sum(self._access_instructions(stride, target) for stride in strides)
        return accessing + arithmetic(nest.value) * base.instructions(self.lanes, target)

    def _step_instructions(self, roles: AxisRoles, axis: Var, target: Target) -> float:
        """Return the cost of one step of the reduction. Neighbouring threads lie along `axis`."""
        operations = max(arithmetic(roles.nest.element), 1)
        total = fitted.GPU_AUTO_STEP + self.rows * base.instructions(self.lanes, target) * operations
        for access in roles.accesses:
            one_load = self._access_instructions(stride_along(access.load.offset, axis), target)
            if not access.is_regular:
                one_load += fitted.GPU_AUTO_IRREGULAR_ACCESS
            total += one_load if roles.is_shared(access) else self.rows * one_load
        return total

    def _access_instructions(self, stride: int | None, target: Target) -> float:
        """Return the cost of loading or storing a vector whose lanes lie `stride` apart."""
        if stride not in (0, 1):
            return self.lanes * base.access_instructions(True, target)
        loads = 1 if stride == 0 or gpu_of(target).is_cpu else max(self.lanes // base.WIDEST_LOAD, 1)
        return loads * fitted.GPU_MEMORY_ACCESS


def _can_use_teams(kernel: FlatKernel, nest: Nest) -> bool:
    """A team reads its operands in place, and needs work-groups of its own."""
    if not nest.reduced or kernel.is_in_recurrence(nest):
        return False
    return not any(load.base in kernel.constants for load in loads(nest.element))


@lru_cache(maxsize=2048)
def _default_for(kernel: FlatKernel, nest: Nest, target: Target) -> GpuAuto:
    """For a nest other than the main one, return the best estimate among a few schedules."""
    simplest = GpuAuto(team=1, store=False, vector=0, lanes=1, share=0, rows=1, threads=base.USUAL_GROUP, split=1)
    schedules = [simplest]
    for vector in range(len(nest.axes)):
        for lanes, rows in ((1, 1), (4, 1), (4, 4)):
            schedules.append(replace(simplest, vector=vector, lanes=lanes, rows=rows))
    schedules += [replace(simplest, team=16), replace(simplest, team=64)]
    clamped = [schedule._clamped(kernel, nest, target) for schedule in schedules]
    return min(clamped, key=lambda schedule: schedule._nest_cycles(nest, target))


def _emit_teams(k: KernelBuilder, nest: Nest, team: int) -> None:
    """Each result is reduced by one team, and stored by its first thread."""
    results = volume(nest.axes)
    for (group,), thread in k.work_groups(ceil_div(results * team, k.group_size)):
        result = k.let(group * (k.group_size // team) + thread // team, "result")
        # A team past the last result repeats it, since every thread must reach the barriers.
        indices = unravel(minimum(result, results - 1), map(extent, nest.axes))
        at = {axis: Span(k.let(index), 1) for axis, index in zip(nest.axes, indices)}

        def term(step: Expr) -> Expr:
            point = zip(nest.reduced, unravel(step, map(extent, nest.reduced)))
            return vectorised(nest.element, at | {axis: Span(index, 1) for axis, index in point})

        total = base.team_reduction(k, nest.reducer, nest.element.dtype, volume(nest.reduced), term, thread, team)
        with k.when((result < results) & (thread % team < 1)):
            store(k, nest, at, None, total)
