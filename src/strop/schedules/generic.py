"""A vectorised, threaded kernel for any tensor expression. It serves operators that have no template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from math import isqrt, prod
from typing import ClassVar

from strop.graph.task import Variant
from strop.ir.builder import KernelBuilder, Span
from strop.ir.expr import Call, Expr, Var, iota, lane, linear, minimum, split, with_lanes
from strop.ir.loops import Load, Pointer, ceil_div
from strop.ir.rewrite import rewrite, substitute
from strop.ir.tensor import combine, identity
from strop.ops.procedure import Procedure
from strop.schedules import cost
from strop.schedules.nests import Nest, extent, flatten, offsets, stride_along
from strop.schedules.operands import Operands, epilogue_cycles
from strop.schedules.template import Schedule, Workload
from strop.schedules.vectors import LONGEST_SUM

_ITEM_ELEMENTS = 4096  # work in one item: enough to be worth sending to another core
_ACCUMULATORS = 4  # vectors that a reduction advances together, to hide the latency of each


@dataclass(frozen=True)
class Generic(Schedule):
    """The operator's definition, vectorised along one axis and shared among threads. It has no knobs.

    for each nest of the definition:
        for each piece of the output (parallel):
            for each vector, along the axis that is cheapest to load: reduce, finish and store
    """

    template: ClassVar[str] = "generic"

    @classmethod
    def applies(cls, variant: Variant) -> bool:
        return True

    def emit(self, k: KernelBuilder, io: Operands) -> None:
        if isinstance(op := io.variant.task.op, Procedure):
            op.emit(k, io.inputs, io.output)
            return
        inputs, _, output = io.variant.define()
        for nest in flatten(k, output, dict(zip(inputs, io.inputs)), io.output):
            _emit_nest(k, nest, io.target.lanes)

    def work(self, workload: Workload) -> tuple[int, int]:
        """Of a table, only what is looked up is read."""
        flops, constant_bytes = super().work(workload)
        return flops, min(constant_bytes, 4 * flops)

    def estimate(self, workload: Workload) -> float:
        variant, lanes = workload.variant, workload.target.lanes
        moved = sum(min(x.type.size, variant.task.flops) for x in (*variant.inputs, variant.output))
        compute = (variant.task.flops + variant.output.type.size * epilogue_cycles(variant)) / lanes
        cycles = cost.overlapped(compute, cost.fetch(workload, moved, moved), hidden=0.5)
        return cost.on_threads(workload, cycles, ceil_div(moved + 1, _ITEM_ELEMENTS))


def _vector_axis(nest: Nest, lanes: int) -> Var | None:
    """The axis along which the innermost work takes the fewest memory accesses an element."""
    accesses = offsets(nest.element) if nest.total is not None else [nest.destination.offset, *offsets(nest.value)]

    def price(axis: Var) -> float:
        used = max(min(extent(axis), lanes), 1)
        return (1 + sum(1 if stride_along(offset, axis) in (0, 1) else used for offset in accesses)) / used

    return min((*reversed(nest.axes), *nest.reduced[-1:]), key=price, default=None)


def _emit_nest(k: KernelBuilder, nest: Nest, lanes: int) -> None:
    vector = _vector_axis(nest, lanes)
    across = vector if any(vector is axis for axis in nest.axes) else None  # None: along the reduction
    axes = sorted(nest.axes, key=lambda axis: axis is across)
    width = lanes * _ACCUMULATORS if nest.total is not None and across is not None else lanes
    steps = {axis: width if axis is across else 1 for axis in axes}

    # An item takes whole inner axes while they fit, and then a part of the next one.
    room = max(_ITEM_ELEMENTS // max(prod(map(extent, nest.reduced)), 1), 1)
    shares = {}
    for axis in reversed(axes):
        shares[axis] = min(ceil_div(room, steps[axis]), ceil_div(extent(axis), steps[axis]))
        room = max(room // (shares[axis] * steps[axis]), 1)

    def descend(remaining: Sequence[tuple[Var, Expr]], at: Mapping[Var, Span]) -> None:
        if not remaining:
            return _emit_point(k, nest, at, across, lanes if across is None else 1)
        axis, piece = remaining[0]
        end = minimum((piece + 1) * shares[axis], ceil_div(extent(axis), steps[axis]))
        for span in k.tiles(extent(axis), steps[axis], piece * shares[axis], end):
            descend(remaining[1:], {**at, axis: span})
        return None

    for item in k.parallel(*(ceil_div(extent(axis), shares[axis] * steps[axis]) for axis in axes)):
        descend(list(zip(axes, item)), {})


def _emit_point(k: KernelBuilder, nest: Nest, at: Mapping[Var, Span], across: Var | None, along: int) -> None:
    lanes = 1 if across is None else at[across].size
    value = nest.value
    if nest.total is not None:
        value = substitute(value, {nest.total: _reduction(k, nest, nest.reduced, at, lanes, along)})
    start = substitute(nest.destination.offset, {axis: span.start for axis, span in at.items()})
    stride = 1 if across is None else stride_along(nest.destination.offset, across)
    assert stride is not None
    destination = Pointer(nest.destination.base, nest.destination.dtype, start)
    k.store(destination, with_lanes(_vectorised(value, at), lanes), stride)


def _reduction(
    k: KernelBuilder, nest: Nest, axes: Sequence[Var], at: Mapping[Var, Span], lanes: int, along: int
) -> Expr:
    """Reduce over `axes`: `lanes` results at once, or else one, taking `along` elements at once."""
    if not axes:
        return _vectorised(nest.element, at)
    axis, join, nothing = axes[0], partial(combine, nest.reducer), identity(nest.reducer, nest.element.dtype)
    step = along if len(axes) == 1 else 1
    total = k.register(with_lanes(nothing, lanes))
    steps = max(LONGEST_SUM, isqrt(extent(axis) // step))  # so that the sum of the parts is short too
    for part in k.tiles(extent(axis), steps * step, name="part"):
        partials = {}
        for size in {min(step, part.size), part.size % step or step}:
            partials[size] = k.register(with_lanes(nothing, lanes * size))
        for span in k.tiles(part.size, step, name="step"):
            inner = {**at, axis: Span(part.start + span.start, span.size)}
            element = with_lanes(_reduction(k, nest, axes[1:], inner, lanes, along), lanes * span.size)
            k.assign(partials[span.size], join(partials[span.size], element))
        for size, value in partials.items():
            terms = [lane(value, i) for i in range(size)] if size > 1 else [value]
            k.assign(total, join(total, reduce(join, terms)))
    return k.let(total)


def _vectorised(expr: Expr, at: Mapping[Var, Span]) -> Expr:
    """Put a span in the place of each axis. Loads that then move evenly become vector loads."""

    def strided(node: Expr) -> Expr | None:
        if isinstance(node, Load) and node.offset.lanes > 1:
            terms, offset = split(node.offset)
            (ramp, stride), *more = [term for term in terms if term[0].lanes > 1]
            if not more and isinstance(ramp, Call) and ramp.name == "iota":
                start = linear([term for term in terms if term[0] is not ramp], offset)
                return Pointer(node.base, node.dtype, start).load(ramp.lanes, stride)
        return None

    return rewrite(substitute(expr, {axis: span.start + iota(span.size) for axis, span in at.items()}), strided)
