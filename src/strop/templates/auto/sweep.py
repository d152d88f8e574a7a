"""A nest with no reduction: one pass over its output, a vector at a time."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, minimum
from strop.ir.loops import ceil_div
from strop.templates import cost, fitted
from strop.templates.auto.lanes import store, store_cycles
from strop.templates.auto.nest import Nest, extent, loads, variables, volume
from strop.templates.auto.tiling import Tiling, vector_axis
from strop.templates.template import Workload

ITEM_ELEMENTS = 4096  # work in one item: enough to be worth sending to another core


class _SweepLoop(NamedTuple):
    """How one axis is cut."""

    axis: Var
    step: int  # elements in one turn
    turns: int  # in one work item

    @property
    def items(self) -> int:
        return ceil_div(extent(self.axis), self.step * self.turns)


def _sweep_loops(nest: Nest, tiling: Tiling, lanes: int) -> list[_SweepLoop]:
    """Return the loops from the outermost to the vectors'. A work item takes whole inner axes while they fit."""
    vector = vector_axis(nest, tiling.vector)
    vector_last = sorted(nest.axes, key=lambda axis: axis is vector)
    room = tiling.block
    loops = []
    for axis in reversed(vector_last):
        step = lanes * tiling.tile.vectors if axis is vector else 1
        turns = min(ceil_div(room, step), ceil_div(extent(axis), step))
        loops.append(_SweepLoop(axis, step, turns))
        room = max(room // (step * turns), 1)
    return loops[::-1]


def emit_sweep(k: KernelBuilder, nest: Nest, tiling: Tiling, lanes: int) -> None:
    def emit_loops(loops: Sequence[_SweepLoop], item: Sequence[Expr], at: Mapping[Var, Span]) -> None:
        if not loops:
            store(k, nest, at, vector_axis(nest, tiling.vector))
            return
        axis, step, turns = loops[0]
        end = minimum((item[0] + 1) * turns, ceil_div(extent(axis), step))
        for span in k.tiles(extent(axis), step, item[0] * turns, end):
            emit_loops(loops[1:], item[1:], {**at, axis: span})

    loops = _sweep_loops(nest, tiling, lanes)
    for item in k.parallel(*(loop.items for loop in loops)):
        emit_loops(loops, item, {})


def sweep_cycles(nest: Nest, tiling: Tiling, workload: Workload) -> float:
    vector = vector_axis(nest, tiling.vector)
    length = 1 if vector is None else extent(vector)
    lanes = min(workload.target.lanes, length)
    overhead = fitted.SWEEP_VECTOR_OVERHEAD * tiling.tile.vectors
    one_line = ceil_div(length, lanes) * store_cycles(nest, vector, lanes) * (1 + overhead) + 1
    compute = nest.work / length * one_line

    moved = nest.work + sum(volume(variables(load.offset) & nest.all_axes) for load in loads(nest.value))
    cycles = cost.overlapped(compute, cost.fetch(workload, moved, moved), fitted.STREAM_HIDDEN)
    items = prod(loop.items for loop in _sweep_loops(nest, tiling, workload.target.lanes))
    cycles = cost.on_threads(workload, cycles, items)
    if tiling.block != ITEM_ELEMENTS:
        cycles *= 1 + fitted.SWEEP_UNUSUAL_ITEM_OVERHEAD
    return cycles
