"""Flatten a tensor expression into scalar loop nests over memory, for the generic lowering.

Stages without a reduction are inlined. A reduction is computed where it is used if that costs
nothing more, and otherwise goes to scratch, in a nest of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from strop.ir.builder import KernelBuilder
from strop.ir.expr import Call, Expr, Index, Var, cast, constant, split, variable
from strop.ir.loops import Load, Pointer, View, axis_order, dense_strides
from strop.ir.rewrite import rewrite, substitute, walk
from strop.ir.tensor import Read, Reducer, Scan, Tensor


@dataclass(frozen=True)
class Nest:
    """At each point of `axes`, store `value`, in which `total` is `element` reduced over `reduced`."""

    axes: tuple[Var, ...]  # outermost first
    destination: Pointer
    value: Expr
    total: Var | None = None
    reducer: Reducer = "sum"
    reduced: tuple[Var, ...] = ()
    element: Expr = constant(0)

    def mapped(self, change: Callable[[Expr], Expr]) -> Nest:
        destination = Pointer(self.destination.base, self.destination.dtype, change(self.destination.offset))
        return replace(self, destination=destination, value=change(self.value), element=change(self.element))


def extent(axis: Var) -> int:
    return axis.high + 1


def stride_along(offset: Expr, axis: Var) -> int | None:
    """How far an offset moves with each step of an axis, or None if it is not linear in it."""
    terms = dict(split(offset)[0])
    others = (atom for atom in terms if atom is not axis)
    return None if any(node is axis for atom in others for node in walk(atom)) else terms.get(axis, 0)


def offsets(expr: Expr) -> list[Expr]:
    return [node.offset for node in walk(expr) if isinstance(node, Load)]


def flatten(k: KernelBuilder, output: Tensor, views: dict[Tensor, View], destination: View) -> Iterator[Nest]:
    """The nests that compute `output`, in order. `views` holds the inputs, and gains what goes to scratch."""

    def inline(node: Expr) -> Expr | None:
        if not isinstance(node, Read) or node.tensor in views or node.tensor.reducer or isinstance(node.tensor, Scan):
            return None
        return rewrite(_body_at(node), inline)

    def load(node: Expr) -> Expr | None:
        return views[node.tensor].at(*node.indices).load() if isinstance(node, Read) else None

    def materialise(expr: Expr, keep: Read | None = None) -> Iterator[Nest]:
        for read in _reads(expr):
            if isinstance(read.tensor, Scan) and read.tensor not in views:
                yield from _recurrence(k, read.tensor, views)
            elif read.tensor not in views and read != keep:
                stage = read.tensor
                order = axis_order(destination.strides) if stage.rank == output.rank else None
                start = k.scratch(stage.name, stage.type.size, "shared", stage.dtype)
                view = View(start, stage.shape, dense_strides(stage.shape, order))
                yield from flatten(k, stage, views, view)
                views[stage] = view

    index = [variable("i", size) if size > 1 else constant(0) for size in output.shape]
    axes = tuple(index[axis] for axis in axis_order(destination.strides))
    value = rewrite(output[index], inline)
    reductions = (read for read in _reads(value) if read.tensor.reducer and read.tensor not in views)
    fused = next((read for read in reductions if read.tensor.type.size == output.type.size), None)
    yield from materialise(value, keep=fused)
    nest = Nest(tuple(axis for axis in axes if isinstance(axis, Var)), destination.at(*index), value)
    if fused is not None and fused.tensor not in views:
        assert fused.tensor.reducer
        total, element = Var(fused.dtype, 1, "total"), rewrite(_body_at(fused), inline)
        yield from materialise(element)
        value = rewrite(value, lambda node: total if isinstance(node, Read) and node == fused else None)
        nest = Nest(nest.axes, nest.destination, value, total, fused.tensor.reducer, fused.tensor.reduced, element)
    if output.type.size:
        yield _simplified(nest.mapped(lambda expr: rewrite(expr, load)))


def _recurrence(k: KernelBuilder, scan: Scan, views: dict[Tensor, View]) -> Iterator[Nest]:
    steps, size, strides = scan.shape[0], scan.initial.type.size, dense_strides(scan.initial.shape)
    states = k.scratch(scan.name, (steps + 1) * size, "shared", scan.dtype)
    clock = k.scratch("time", 1, "shared", scan.time.dtype)

    def state(number: Index) -> View:
        return View(states + number * size, scan.initial.shape, strides)

    yield from flatten(k, scan.initial, views, state(0))
    for time in k.sequence(steps):
        k.store(clock, cast(time, scan.time.dtype))
        inside = views | {scan.previous: state(time), scan.time: View(clock, (), ())}
        yield from flatten(k, scan.step, inside, state(time + 1))
    views[scan] = View(states + size, scan.shape, dense_strides(scan.shape))


def _reads(expr: Expr) -> list[Read]:
    return [node for node in walk(expr) if isinstance(node, Read)]


def _body_at(read: Read) -> Expr:
    assert read.tensor.body is not None
    return substitute(read.tensor.body, dict(zip(read.tensor.axes, read.indices)))


def _simplified(nest: Nest) -> Nest:
    """Put the reduction in memory order, and join neighbouring axes that run on unbroken."""
    loads = offsets(nest.element)
    reduced = sorted(nest.reduced, key=lambda axis: -abs(stride_along(loads[0], axis) or 0) if loads else 0)
    nest, axes = _joined(nest, nest.axes)
    nest, joined = _joined(nest, reduced)
    return replace(nest, axes=axes, reduced=joined)


def _joined(nest: Nest, axes: Sequence[Var]) -> tuple[Nest, tuple[Var, ...]]:
    result = list(axes[:1])
    for inner in axes[1:]:
        if min(extent(inner), extent(result[-1])) > 0:
            both = variable(inner.name, extent(result[-1]) * extent(inner))
            values: dict[Expr, Expr] = {result[-1]: both // extent(inner), inner: both % extent(inner)}
            trial = nest.mapped(lambda expr: substitute(expr, values))
            nodes = (node for expr in (trial.destination.offset, trial.value, trial.element) for node in walk(expr))
            if not any(isinstance(n, Call) and n.name in ("floordiv", "mod") and n.args[0] is both for n in nodes):
                nest, result[-1] = trial, both
                continue
        result.append(inner)
    return nest, tuple(result)
