"""Automatic schedules for a GPU, from the same nests and register tiles as for a processor."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from math import gcd
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import FLOAT, Expr, minimum, unravel
from strop.ir.loops import ceil_div
from strop.ops.procedure import Procedure
from strop.targets import Target
from strop.templates.auto.flatten import Program, flatten
from strop.templates.auto.lanes import arithmetic, store, vectorised
from strop.templates.auto.nest import Nest, extent, loads, stride_along, volume
from strop.templates.auto.placing import placed_nests
from strop.templates.auto.sweep import emit_sweep
from strop.templates.auto.tiles import emit_tiles
from strop.templates.auto.tiling import Tiling, roles, vector_axis, ways_to_share
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuSchedule, gpu_of
from strop.templates.operands import Operands
from strop.templates.register_tile import RegisterTile
from strop.templates.template import Workload, knob


def _program(variant: Variant, stores: bool, split: int = 1) -> Program:
    return flatten(variant, stores, split, partitions=False)  # each border would be another launch


def _main(workload: Workload) -> Nest | None:
    return None if isinstance(workload.task.op, Procedure) else _program(workload.variant, False).main


def _teams(workload: Workload) -> list[int]:
    depth = volume(main.reduced) if (main := _main(workload)) else 1
    return base.powers_of_two(1, min(depth // 2, gpu_of(workload.target).most_threads), among=(1, 4, 16, 64, 256))


def _stores(workload: Workload) -> list[bool]:
    if not _main(workload):
        return [False]
    inlined, stored = (len(_program(workload.variant, stores).scratch) for stores in (False, True))
    return [False, True][: 1 + (stored > inlined)]


def _vectors(workload: Workload) -> list[int]:
    return list(range(max(len(main.axes), 1) if (main := _main(workload)) else 1))


def _shares(workload: Workload) -> list[int]:
    main = _main(workload)
    return list(range(max(len(ways_to_share(main, v)) for v in _vectors(workload)) if main and main.reduced else 1))


def _rows(workload: Workload) -> list[int]:
    return [1, 2, 4, 8] if (main := _main(workload)) and main.reduced else [1]


def _splits(workload: Workload) -> list[int]:
    main = _main(workload)
    most = min(extent(main.reduced[0]), volume(main.reduced) // 1024) if main and main.reduced else 1
    return [parts for parts in (1, 4, 16, 64, 256) if parts <= max(most, 1)]


@dataclass(frozen=True)
class GpuAuto(GpuSchedule):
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

    def _tiling(self) -> Tiling:
        return Tiling(self.vector, self.share, RegisterTile(self.rows, 1), self.rows, unroll=2)

    def _fitted(self, program: Program, nest: Nest, target: Target) -> "GpuAuto":
        """With the knobs that do not bear on this nest at their least."""
        own = self if nest is program.main else _plain(program, nest, target)
        axis, depth = vector_axis(nest, own.vector), volume(nest.reduced)
        team = 1
        if nest.reduced and nest in program.steps and not any(x.base in program.constants for x in loads(nest.element)):
            is_shared = own.team > 1 or not nest.axes
            team = base.team_within(own.team, depth, target) if is_shared else 1
        threads = max(base.group_within(own.threads, target), team)
        lanes = 1 if axis is None else min(1 << own.lanes.bit_length() - 1, 1 << (extent(axis) - 1).bit_length())
        if nest.reduced and axis is not None and extent(axis) > lanes:
            lanes = gcd(lanes, extent(axis))  # or the last vector would be moved back, onto another thread's
        if team > 1:
            return replace(own, team=team, vector=0, lanes=1, share=0, rows=1, threads=threads)
        rows = min(own.rows, roles(nest, own._tiling()).height) if nest.reduced else 1
        return replace(own, team=1, lanes=lanes, share=own.share * (rows > 1), rows=rows, threads=threads)

    def essence(self, workload: Workload) -> Hashable:
        program = _program(workload.variant, self.store, self.split) if _main(workload) else None
        return self._fitted(program, program.main, workload.target) if program and program.main else self.threads

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        k.group_size = in_recurrences = base.group_within(self.threads, io.target)
        if isinstance(op := io.variant.task.op, Procedure):
            k.widest_float = k.widest_float if gpu_of(io.target).has_float64 else FLOAT
            op.emit(k, io.inputs, io.output)
            return
        program = _program(io.variant, self.store, self.split)
        for nest, placed in placed_nests(k, io, program):
            own = self._fitted(program, nest, io.target)
            k.group_size = own.threads if nest in program.steps else in_recurrences
            if own.team > 1:
                _emit_teams(k, placed, own.team)
            elif nest.reduced:
                emit_tiles(k, placed, own._tiling(), replace(io.target, lanes=own.lanes), program.constants)
            else:
                emit_sweep(k, placed, own._tiling()._replace(block=own.lanes), own.lanes)
            k.group_size = in_recurrences

    def estimate(self, workload: Workload) -> float:
        target = workload.target
        if not _main(workload):
            return base.stage_cycles(target, 1, self.threads, workload.task.flops / 32, 0)
        program = _program(workload.variant, self.store, self.split)
        in_recurrences = base.group_within(self.threads, target)
        cycles = (
            runs
            * self._fitted(program, nest, target)._cycles(
                nest, target, None if nest in program.steps else in_recurrences
            )
            for nest, runs in program.runs.items()
        )
        return sum(cycles) * (1 if self.threads == base.USUAL_GROUP else 1.01)

    def _cycles(self, nest: Nest, target: Target, only_group: int | None = None) -> float:
        """For fitted knobs. A recurrence has only one work-group, of the given size."""
        axis = nest.reduced[-1] if self.team > 1 else vector_axis(nest, self.vector)
        wide, is_cpu = base.instructions(self.lanes, target), gpu_of(target).is_cpu

        def access(stride: int | None) -> float:
            if stride in (0, 1):
                return base.MEMORY_ACCESS * (1 if is_cpu or not stride else max(self.lanes // 4, 1))
            return base.MEMORY_ACCESS * self.lanes * (1 if is_cpu else base.SCATTERED)

        offsets = [nest.destination.offset, *(load.offset for load in loads(nest.value))]
        strides = [1 if axis is None or self.team > 1 else stride_along(offset, axis) for offset in offsets]
        each = 6 * len(nest.axes) + self.rows * (sum(map(access, strides)) + arithmetic(nest.value) * wide)
        results, floats = volume(nest.axes), float(len(offsets) * volume(nest.axes))
        if nest.reduced and axis is not None:
            part = roles(nest, self._tiling())
            step = 2 + self.rows * wide * max(arithmetic(nest.element), 1)
            for operand in part.accesses:
                count = 1 if part.is_shared(operand) else self.rows
                step += count * (access(stride_along(operand.load.offset, axis)) + 4 * (not operand.is_regular))
                floats += operand.size
            each += ceil_div(volume(nest.reduced), self.team) * step + base.team_cycles(self.team)
        length = extent(axis) if axis is not None and nest.axes and self.team == 1 else 1
        threads = ceil_div(results // length, self.rows) * ceil_div(length, self.lanes) * self.team
        waits = max(volume(nest.reduced) / self.team / base.LOADS_IN_FLIGHT, 1)
        if only_group:
            turns = ceil_div(threads, only_group)
            return base.stage_cycles(target, 1, only_group, turns * each, 0, turns * waits)
        return base.stage_cycles(
            target, ceil_div(threads, self.threads), min(self.threads, threads), each, floats, waits
        )


@lru_cache(maxsize=2048)
def _plain(program: Program, nest: Nest, target: Target) -> GpuAuto:
    """For a lesser nest: the best estimate among a few."""
    usual, alone = GpuAuto(1, False, 0, 1, 0, 1, base.USUAL_GROUP, 1), replace(program, main=nest)
    others = [
        replace(usual, vector=v, lanes=n, rows=r) for v in range(len(nest.axes)) for n, r in ((1, 1), (4, 1), (4, 4))
    ]
    fitted = (
        s._fitted(alone, nest, target) for s in (usual, *others, replace(usual, team=16), replace(usual, team=64))
    )
    return min(fitted, key=lambda schedule: schedule._cycles(nest, target))


def _emit_teams(k: KernelBuilder, nest: Nest, team: int) -> None:
    results = volume(nest.axes)
    for (group,), thread in k.work_groups(ceil_div(results * team, k.group_size)):
        result = k.let(group * (k.group_size // team) + thread // team, "result")
        indices = unravel(minimum(result, results - 1), map(extent, nest.axes))
        at = {axis: Span(k.let(index), 1) for axis, index in zip(nest.axes, indices)}

        def term(step: Expr) -> Expr:
            point = zip(nest.reduced, unravel(step, map(extent, nest.reduced)))
            return vectorised(nest.element, at | {axis: Span(index, 1) for axis, index in point})

        total = base.team_reduction(k, nest.reducer, nest.element.dtype, volume(nest.reduced), term, thread, team)
        with k.when((result < results) & (thread % team < 1)):
            store(k, nest, at, None, total)
