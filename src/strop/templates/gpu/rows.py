"""Normalisation and softmax on a GPU."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import ClassVar, TypeAlias

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder
from strop.ir.expr import Expr, apply, minimum, unravel
from strop.ir.loops import axis_order, ceil_div
from strop.ir.tensor import Reducer
from strop.ops import Normalize, Softmax
from strop.targets import Target
from strop.templates import fitted
from strop.templates.gpu import base
from strop.templates.gpu.base import GpuTemplate
from strop.templates.operands import Operands, epilogue_cycles, has_plain_inputs
from strop.templates.template import Workload, knob

Formula: TypeAlias = Callable[[Expr], Expr]  # of one element
ReduceRow: TypeAlias = Callable[[Reducer, Formula], Expr]  # reduces a formula over the row's elements

_LONGEST_ROW = 1 << 20  # a longer one is better split among work-groups, by an automatic schedule
_COALESCING_TEAM = 16  # threads; a smaller team's reads are too short to fill a request to memory
_ACCESSES = 4  # of each element: three reads and a write


def _length(variant: Variant) -> int:
    op = variant.task.op
    assert isinstance(op, Normalize | Softmax)
    return prod(variant.output.shape[axis] for axis in op.axes)


def _teams(workload: Workload) -> list[int]:
    return base.sizes_covering(min(_length(workload.variant), base.gpu_of(workload.target).most_threads))


@dataclass(frozen=True)
class GpuRows(GpuTemplate):
    """Normalisation or softmax. A team of threads goes through a row three times, and joins its sums in local memory.

    for each few rows (work-groups), and each thread of a row's team:
        find the mean or the maximum; sum the squares or the powers; scale, finish and store
    """

    template: ClassVar[str] = "gpu_rows"

    team: int = knob(_teams, "threads that share one row")
    threads: int = knob(base.group_sizes, "in a work-group, or else one team")

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        if not isinstance(variant.task.op, Normalize | Softmax) or not has_plain_inputs(variant) or variant.has_blocks:
            return False
        return bool(variant.output.shape) and _length(variant) <= _LONGEST_ROW

    def _team(self, variant: Variant, target: Target) -> int:
        return base.team_within(self.team, _length(variant), target)

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        op = io.variant.task.op
        assert isinstance(op, Normalize | Softmax)
        x = io.inputs[0]
        outer_axes = [axis for axis in axis_order(x.strides) if axis not in op.axes]
        row_axes = [axis for axis in axis_order(x.strides) if axis in op.axes]
        length = _length(io.variant)
        rows = prod(x.shape) // length
        team = self._team(io.variant, io.target)

        k.group_size = max(base.group_within(self.threads, io.target), team)
        for (group,), thread in k.work_groups(ceil_div(rows * team, k.group_size)):
            row = k.let(group * (k.group_size // team) + thread // team, "row")
            # A team past the last row repeats that row, since every thread must reach the barriers.
            position = unravel(minimum(row, rows - 1), [x.shape[axis] for axis in outer_axes])
            outer_index = dict(zip(outer_axes, map(k.let, position)))

            def index(element: Expr) -> list[Expr]:
                by_axis = outer_index | dict(zip(row_axes, unravel(element, [x.shape[axis] for axis in row_axes])))
                return [by_axis[axis] for axis in sorted(by_axis)]

            def reduce_row(reducer: Reducer, formula: Formula) -> Expr:
                def term(element: Expr) -> Expr:
                    return formula(k.let(x.at(*index(element)).load()))

                return base.team_reduction(k, reducer, x.start.dtype, length, term, thread, team)

            result = _softmax(k, reduce_row) if isinstance(op, Softmax) else _normalize(k, reduce_row, op, length)
            with k.when(row < rows):
                for element in k.dealt(length, thread % team, team):
                    io.finish([(result(x.at(*index(element)).load()), index(element))], 0)

    def estimate(self, workload: Workload) -> float:
        variant = workload.variant
        op = variant.task.op
        assert isinstance(op, Normalize | Softmax)
        size = workload.task.output.size
        length = _length(variant)
        team = self._team(variant, workload.target)
        threads = max(self.threads, team)

        # Neighbouring threads are on one row in a large team, and on neighbouring rows in a small one.
        rows_are_contiguous = axis_order(variant.inputs[0].strides)[-1] in op.axes
        is_scattered = team < _COALESCING_TEAM if rows_are_contiguous else team >= _COALESCING_TEAM
        element = _ACCESSES * base.access_instructions(is_scattered, workload.target)
        element += fitted.GPU_ROW_ELEMENT + epilogue_cycles(variant)
        each = ceil_div(length, team) * element + 2 * base.team_instructions(team)
        groups = ceil_div(size // length * team, threads)
        waits = 1 + length / team / base.LOADS_IN_FLIGHT
        return base.stage_cycles(workload.target, groups, threads, each, 2 * size * workload.element_bytes, waits)


def _softmax(k: KernelBuilder, reduce_row: ReduceRow) -> Formula:
    """Emit the two reductions, and return the formula of the result."""
    peak = reduce_row("max", lambda x: x)
    factor = k.let(1 / reduce_row("sum", lambda x: apply("exp", x - peak)))
    return lambda x: apply("exp", x - peak) * factor


def _normalize(k: KernelBuilder, reduce_row: ReduceRow, op: Normalize, length: int) -> Formula:
    """Emit the reductions, and return the formula of the result."""
    mean = k.let(reduce_row("sum", lambda x: x) / length) if op.centred else 0
    variance = reduce_row("sum", lambda x: (x - mean) * (x - mean)) / length
    factor = k.let(1 / apply("sqrt", variance + op.epsilon))
    return lambda x: (x - mean) * factor
