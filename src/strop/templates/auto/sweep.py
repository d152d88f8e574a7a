"""A nest with no reduction: one pass over its output, a vector at a time."""

from collections.abc import Mapping, Sequence
from itertools import chain
from math import prod
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, minimum
from strop.ir.loops import ceil_div
from strop.ir.sizes import Dim, greatest, is_open, least
from strop.templates import cost, fitted
from strop.templates.auto.lanes import last_vectors, store, store_cycles, tiled_length
from strop.templates.auto.nest import Nest, extent, loads, variables, volume
from strop.templates.auto.tiling import Tiling, vector_axis
from strop.templates.template import Workload

ITEM_ELEMENTS = 4096  # work in one item: enough to be worth sending to another core


class _SweepLoop(NamedTuple):
    """How one axis is cut."""

    axis: Var
    step: int  # elements in one turn
    turns: Dim  # in one work item

    @property
    def items(self) -> Dim:
        return ceil_div(extent(self.axis), self.step * self.turns)


def _sweep_loops(nest: Nest, tiling: Tiling, lanes: int) -> list[_SweepLoop]:
    """Return the loops from the outermost to the vectors'. A work item takes whole inner axes while they fit."""
    vector = vector_axis(nest, tiling.vector)
    vector_last = sorted(nest.axes, key=lambda axis: axis is vector)
    inner_elements: Dim = 1
    loops = []
    for axis in reversed(vector_last):
        step = lanes * tiling.tile.vectors if axis is vector else 1
        turns = ceil_div(greatest(tiling.block // inner_elements, 1), step)
        all_turns = ceil_div(extent(axis), step)
        loops.append(_SweepLoop(axis, step, turns if is_open(all_turns) else least(turns, all_turns)))
        inner_elements *= all_turns * step
    return loops[::-1]


def emit_sweep(k: KernelBuilder, nest: Nest, tiling: Tiling, lanes: int) -> None:
    def emit_loops(loops: Sequence[_SweepLoop], item: Sequence[Expr], at: Mapping[Var, Span]) -> None:
        if not loops:
            store(k, nest, at, vector_axis(nest, tiling.vector))
            return
        axis, step, turns = loops[0]
        length = tiled_length(extent(axis), step)
        end = (item[0] + 1) * turns
        tiles = k.tiles(length, step, item[0] * turns, minimum(end, ceil_div(length, step)))
        for span in chain(tiles, last_vectors(k, extent(axis), step, lanes, end)):
            emit_loops(loops[1:], item[1:], {**at, axis: span})

    loops = _sweep_loops(nest, tiling, lanes)
    for _, *item in k.parallel(nest.exists, *(loop.items for loop in loops)):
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
