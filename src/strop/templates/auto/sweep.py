"""A nest with no reduction: one pass over its output, a vector at a time."""

from collections.abc import Mapping, Sequence
from math import prod

from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Expr, Var, minimum
from strop.ir.loops import ceil_div
from strop.templates import cost
from strop.templates.auto.lanes import arithmetic, store, store_cycles
from strop.templates.auto.nest import Nest, extent, loads, variables, volume
from strop.templates.auto.tiling import Tiling, vector_axis
from strop.templates.template import Workload

ITEM_ELEMENTS = 4096  # work in one item: enough to be worth sending to another core

_LONG_CHAIN = 12  # instructions that depend on one another, beyond which one vector leaves the processor waiting


def _pieces(nest: Nest, tiling: Tiling, lanes: int) -> dict[Var, tuple[int, int]]:
    """From the outermost axis in, its step and the steps in one item. An item takes whole inner axes while they fit."""
    vector, room, pieces = vector_axis(nest, tiling.vector), tiling.block, {}
    for axis in reversed(sorted(nest.axes, key=lambda axis: axis is vector)):  # noqa: C413  (ties must be reversed)
        step = lanes * tiling.tile.vectors if axis is vector else 1
        pieces[axis] = step, min(ceil_div(room, step), ceil_div(extent(axis), step))
        room = max(room // prod(pieces[axis]), 1)
    return dict(reversed(pieces.items()))


def emit_sweep(k: KernelBuilder, nest: Nest, tiling: Tiling, lanes: int) -> None:
    pieces = _pieces(nest, tiling, lanes)

    def descend(remaining: Sequence[tuple[Var, Expr]], at: Mapping[Var, Span]) -> None:
        if not remaining:
            store(k, nest, at, vector_axis(nest, tiling.vector))
            return
        axis, piece = remaining[0]
        step, share = pieces[axis]
        for span in k.tiles(
            extent(axis), step, piece * share, minimum((piece + 1) * share, ceil_div(extent(axis), step))
        ):
            descend(remaining[1:], {**at, axis: span})

    for item in k.parallel(*(ceil_div(extent(axis), prod(piece)) for axis, piece in pieces.items())):
        descend(list(zip(pieces, item)), {})


def sweep_cycles(nest: Nest, tiling: Tiling, workload: Workload) -> float:
    vector, together = vector_axis(nest, tiling.vector), tiling.tile.vectors
    length = 1 if vector is None else extent(vector)
    lanes = min(workload.target.lanes, length)
    waiting = 1 + (0.3 / together if arithmetic(nest.value) > _LONG_CHAIN else 0.01 * together)
    compute = nest.work / length * (ceil_div(length, lanes) * store_cycles(nest, vector, lanes) * waiting + 1)
    moved = nest.work + sum(volume(variables(load.offset) & {*nest.axes}) for load in loads(nest.value))
    pieces = _pieces(nest, tiling, workload.target.lanes)
    items = prod(ceil_div(extent(axis), prod(piece)) for axis, piece in pieces.items())
    cycles = cost.overlapped(compute, cost.fetch(workload, moved, moved), hidden=0.5)
    # Items of the usual size serve any number of threads, so another size has to be measured to be chosen.
    return cost.on_threads(workload, cycles + 5, items) * (1 if tiling.block == ITEM_ELEMENTS else 1.03)
