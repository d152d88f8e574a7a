"""Normalisation and softmax on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import FLOAT, Expr, apply, minimum, unravel
from strop.ir.loops import axis_order, ceil_div
from strop.ir.tensor import Reducer
from strop.ops import Normalize, Softmax
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuSchedule
from strop.templates.operands import Operands, epilogue_cycles, is_float32
from strop.templates.template import Workload, knob

_LONGEST_ROW = 1 << 20  # a longer one is better split among work-groups, by an automatic schedule


def _length(variant: Variant) -> int:
    op = variant.task.op
    assert isinstance(op, Normalize | Softmax)
    return prod(variant.output.shape[axis] for axis in op.axes)


def _teams(workload: Workload) -> list[int]:
    return base.powers_of_two(1, min(_length(workload.variant), base.gpu_of(workload.target).most_threads))


@dataclass(frozen=True)
class GpuRows(GpuSchedule):
    """Normalisation or softmax. A team of threads goes through a row three times, and joins its sums in local memory.

    for each few rows (work-groups), and each thread of a row's team:
        find the mean or the maximum; sum the squares or the powers; scale, finish and store
    """

    template: ClassVar[str] = "gpu_rows"

    team: int = knob(_teams, "threads that share one row")
    threads: int = knob(base.group_sizes, "in a work-group, or else one team")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        is_plain = isinstance(variant.task.op, Normalize | Softmax) and is_float32(variant) and not variant.has_blocks
        return is_plain and bool(variant.output.shape) and _length(variant) <= _LONGEST_ROW

    def _team(self, io: Operands | Workload) -> int:
        return base.team_within(self.team, _length(io.variant), io.target)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op, x, length, team = io.variant.task.op, io.inputs[0], _length(io.variant), self._team(io)
        assert isinstance(op, Normalize | Softmax)
        outer, inner = ([axis for axis in axis_order(x.strides) if (axis in op.axes) == side] for side in (False, True))
        rows, k.group_size = prod(x.shape) // length, max(base.group_within(self.threads, io.target), team)
        for (group,), thread in k.work_groups(ceil_div(rows * team, k.group_size)):
            row = k.let(group * (k.group_size // team) + thread // team, "row")
            place = dict(zip(outer, map(k.let, unravel(minimum(row, rows - 1), [x.shape[axis] for axis in outer]))))

            def index(at: Expr) -> list[Expr]:
                whole = place | dict(zip(inner, unravel(at, [x.shape[axis] for axis in inner])))
                return [whole[axis] for axis in sorted(whole)]

            def reduced(reducer: Reducer, term: Callable[[Expr], Expr]) -> Expr:
                return base.team_reduction(
                    k, reducer, FLOAT, length, lambda at: term(k.let(x.at(*index(at)).load())), thread, team
                )

            result = _softmax(k, reduced) if isinstance(op, Softmax) else _normalized(k, reduced, op, length)
            with k.when(row < rows):
                for at in k.dealt(length, thread % team, team):
                    io.finish([(result(x.at(*index(at)).load()), index(at))], 0)

    def estimate(self, workload: Workload) -> float:
        variant, team, size = workload.variant, self._team(workload), workload.task.output.size
        op, length, threads = variant.task.op, _length(variant), max(self.threads, self._team(workload))
        assert isinstance(op, Normalize | Softmax)
        along_row = axis_order(variant.inputs[0].strides)[-1] in op.axes
        is_scattered = (team < 16) == along_row and not base.gpu_of(workload.target).is_cpu
        element = 4 * base.MEMORY_ACCESS * (base.SCATTERED if is_scattered else 1) + 20 + epilogue_cycles(variant)
        each = ceil_div(length, team) * element + 2 * base.team_cycles(team)
        groups, waits = ceil_div(size // length * team, threads), 1 + length / team / base.LOADS_IN_FLIGHT
        return base.stage_cycles(workload.target, groups, threads, each, 2 * size, waits)


def _softmax(k: KernelBuilder, reduced: Callable[[Reducer, Callable[[Expr], Expr]], Expr]) -> Callable[[Expr], Expr]:
    peak = reduced("max", lambda x: x)
    factor = k.let(1 / reduced("sum", lambda x: apply("exp", x - peak)))
    return lambda x: apply("exp", x - peak) * factor


def _normalized(
    k: KernelBuilder, reduced: Callable[[Reducer, Callable[[Expr], Expr]], Expr], op: Normalize, length: int
) -> Callable[[Expr], Expr]:
    mean = k.let(reduced("sum", lambda x: x) / length) if op.centred else 0
    factor = k.let(1 / apply("sqrt", reduced("sum", lambda x: (x - mean) * (x - mean)) / length + op.epsilon))
    return lambda x: (x - mean) * factor
