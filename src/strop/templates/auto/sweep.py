"""A nest with no reduction: one pass over its output, a vector at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from math import prod
from typing import NamedTuple

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Call, Expr, Var, minimum
from strop.ir.loops import Load, Pointer, ceil_div
from strop.ir.rewrite import ParameterTracker, rewrite_from_root
from strop.ir.sizes import Dim, greatest, is_open, least
from strop.templates import cost, fitted
from strop.templates.auto.lanes import LastVectors, store, store_cycles, suits_masks, tiled_length, vectorised
from strop.templates.auto.nest import Nest, extent, loads, stride_along, variables, volume
from strop.templates.auto.strands import store_strands, strands_of
from strop.templates.auto.tiling import Tiling, vector_axis
from strop.templates.quantized_epilogue import TOGETHER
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


def _sweep_loops(nest: Nest, vector: Var | None, tiling: Tiling, lanes: int) -> list[_SweepLoop]:
    """Return the loops from the outermost to the vectors'. A work item takes whole inner axes while they fit."""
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


def emit_sweep(k: KernelBuilder, nest: Nest, tiling: Tiling, lanes: int, runs: Dim = 1) -> None:
    """`runs` is 1, or else 0 at the sizes for which other code computes the nest."""
    axis = vector_axis(nest, tiling.vector)
    strands = strands_of(nest, axis) if lanes > 1 else [nest]
    loops = _sweep_loops(strands[0], axis, tiling, lanes)
    for _, *item in k.parallel(runs * nest.exists, *(loop.items for loop in loops)):
        if not loops:
            store(k, nest, {}, None)
            continue
        turns = [_turns(k, nest, loop, number) for loop, number in zip(loops, item)]
        vector, step, _ = loops[-1]
        last_vectors = LastVectors(k, extent(vector), step, lanes, (item[-1] + 1) * loops[-1].turns)
        masks = suits_masks([nest.destination.offset, *(load.offset for load in loads(nest.value))], vector)
        for line in _lines(k, loops[:-1], turns[:-1]):
            on_line = (
                [_with_invariants_computed(k, x, line, vector) for x in strands] if is_open(nest.work) else strands
            )
            tiles = k.tiles(tiled_length(extent(vector), step), step, *turns[-1])
            for span in chain(tiles, last_vectors.spans(masks)):
                store_strands(k, on_line, {**line, vector: span}, vector)


def _turns(k: KernelBuilder, nest: Nest, loop: _SweepLoop, item: Expr) -> tuple[Expr, Expr]:
    """Return a work item's first turn of a loop, and the one after its last."""
    first = item * loop.turns
    end = minimum((item + 1) * loop.turns, ceil_div(tiled_length(extent(loop.axis), loop.step), loop.step))
    return (k.let(first, "first"), k.let(end, "end")) if is_open(nest.work) else (first, end)


def _lines(
    k: KernelBuilder, loops: Sequence[_SweepLoop], turns: Sequence[tuple[Expr, Expr]]
) -> Iterator[dict[Var, Span]]:
    """Nest the loops around the vectors'."""
    if not loops:
        yield {}
        return
    for span in k.tiles(extent(loops[0].axis), 1, *turns[0]):
        for inner in _lines(k, loops[1:], turns[1:]):
            yield {loops[0].axis: span, **inner}


def _with_invariants_computed(k: KernelBuilder, nest: Nest, line: Mapping[Var, Span], vector: Var) -> Nest:
    """Compute here what is the same along the whole line, such as the row of a table, and where each operand starts.

    With open sizes that is more work, and an open line has several loops.
    """
    has_several_loops = is_open(extent(vector))

    def pinned(pointer: Pointer) -> Pointer:
        along = vector * (stride_along(pointer.offset, vector) or 0)
        return k.pin(Pointer(pointer.base, pointer.dtype, vectorised(pointer.offset - along, line))) + along

    def computed(part: Expr) -> Expr | None:
        if ParameterTracker().is_fixed(part):
            return part
        if isinstance(part, Call | Load) and vector not in variables(part):
            return k.let(vectorised(part, line))
        if not isinstance(part, Load) or stride_along(part.offset, vector) is None:
            return None
        is_chosen_at_run_time = isinstance(part.base, Call)
        return (
            pinned(Pointer(part.base, part.dtype, part.offset)).load()
            if has_several_loops or is_chosen_at_run_time
            else None
        )

    destination = pinned(nest.destination) if has_several_loops else nest.destination
    return replace(nest, destination=destination, value=rewrite_from_root(nest.value, computed))


def fills_byte_registers(nest: Nest, vector: Var) -> bool:
    """Whether it writes bytes, and loads and stores whole vectors. It then gains from several vectors in a turn."""
    stores_vectors = suits_masks([nest.destination.offset], vector) or len(strands_of(nest, vector)) > 1
    return nest.writes_bytes and stores_vectors and suits_masks((load.offset for load in loads(nest.value)), vector)


def sweep_cycles(nest: Nest, tiling: Tiling, workload: Workload) -> float:
    vector = vector_axis(nest, tiling.vector)
    length = 1 if vector is None else extent(vector)
    lanes = min(workload.target.lanes, length)
    overhead = fitted.SWEEP_VECTOR_OVERHEAD * tiling.tile.vectors
    strands = strands_of(nest, vector)
    one_vector = store_cycles(nest, vector, lanes, is_interleaved=len(strands) > 1)
    one_line = ceil_div(length, lanes) * one_vector * (1 + overhead) + 1
    if vector is not None and fills_byte_registers(nest, vector):
        # A turn costs nearly as much for a part of a register of bytes as for all of it.
        one_line *= ceil_div(length, lanes * min(tiling.tile.vectors, TOGETHER)) / ceil_div(length, lanes)
    items = prod(loop.items for loop in _sweep_loops(strands[0], vector, tiling, workload.target.lanes))
    return pass_cycles(nest, tiling, workload, nest.work / length * one_line, items)


def pass_cycles(nest: Nest, tiling: Tiling, workload: Workload, compute: float, items: int) -> float:
    """Return the time of a nest with no reduction, given that of its instructions."""
    moved = nest.work + sum(volume(variables(load.offset) & nest.all_axes) for load in loads(nest.value))
    cycles = cost.overlapped(compute, cost.fetch(workload, moved, moved), fitted.STREAM_HIDDEN)
    cycles = cost.on_threads(workload, cycles, items)
    if tiling.block != ITEM_ELEMENTS:
        cycles *= 1 + fitted.SWEEP_UNUSUAL_ITEM_OVERHEAD
    return cycles
