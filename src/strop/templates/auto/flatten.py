"""Flatten a variant's tensor expression into loop nests over named memory.

Stages without a reduction are inlined, unless they are worth storing. A reduction is computed where it is
used if that costs nothing more, and otherwise goes to scratch, in a nest of its own.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from strop.graph.task import Variant
from strop.ir.expr import FLOAT, POINTER, Expr, Index, Var, cast, constant, ravel, split, variable
from strop.ir.loops import Load, Pointer, View, axis_order, dense_strides
from strop.ir.rewrite import rewrite, substitute, walk
from strop.ir.tensor import Read, Scan, Tensor, TensorType
from strop.templates.auto.axes import in_memory_order, joined, linearised, partitioned, split_reduction
from strop.templates.auto.nest import Nest, Recurrence, extent, loads, volume
from strop.templates.auto.packing import Constant, Window
from strop.templates.auto.producers import hoisted, shared_stages

_LARGEST_STAGE = 4  # times the kernel's own tensors


@dataclass(frozen=True, eq=False)
class Program:
    steps: tuple[Nest | Recurrence, ...]
    operands: tuple[Expr, ...]  # the names of the inputs' memory, and then the output's
    scratch: dict[Var, TensorType]
    constants: dict[Expr, Constant]  # inputs that are rearranged at compile time
    runs: dict[Nest, int]  # how often each nest runs
    main: Nest | None  # the one with the most work


@lru_cache(maxsize=512)
def flatten(variant: Variant, stores: bool, parts: int, partitions: bool = True) -> Program:
    """If it `stores`, values with several uses are computed once. The main reduction is split into `parts`."""
    inputs, _, output = variant.define()
    operands = (*variant.inputs, variant.output)
    names = tuple(Var(POINTER, 1, "operand") for _ in operands)
    *views, destination = (View(Pointer(at, x.dtype), x.shape, x.strides, x.block) for at, x in zip(names, operands))
    flattener = _Flattener(stores, partitions, _LARGEST_STAGE * sum(x.type.size for x in operands))
    steps = list(flattener.definition(output, dict(zip(inputs, views)), destination))

    main = _heaviest(_runs(steps))
    if parts > 1 and main and main.reduced and main in steps:
        partials = flattener.allocate("partials", TensorType((parts, volume(main.axes)), main.element.dtype))
        steps[(at := steps.index(main)) : at + 1] = split_reduction(main, parts, partials)

    every_load = [load for nest in _runs(steps) for expr in nest.expressions for load in loads(expr)]
    # What goes into an address is read in place, so it counts as a second reader.
    readers = Counter(load.base for outer in every_load for load in loads(outer))
    free = {
        name: Constant(number, x)
        for number, (name, x) in enumerate(zip(names, variant.inputs))
        if x.constant and x.dtype == FLOAT and readers[name] == 1
    }
    constants: dict[Expr, Constant] = {}
    finished = _with_constants_in_order(steps, free, constants)
    runs = _runs(finished)
    return Program(finished, names, flattener.scratch, constants, runs, _heaviest(runs))


def _runs(steps: Sequence[Nest | Recurrence], times: int = 1) -> dict[Nest, int]:
    runs: dict[Nest, int] = {}
    for step in steps:
        runs |= {step: times} if isinstance(step, Nest) else _runs(step.steps, times * extent(step.time))
    return runs


def _heaviest(runs: dict[Nest, int]) -> Nest | None:
    return max(runs, key=lambda nest: runs[nest] * nest.work * (2 if nest.reduced else 1), default=None)


def _with_constants_in_order(
    steps: Sequence[Nest | Recurrence], free: dict[Var, Constant], taken: dict[Expr, Constant]
) -> tuple[Nest | Recurrence, ...]:
    """A constant that one reduction reads is stored in that reduction's order, which lets more of its axes join."""

    def in_order(nest: Nest) -> Nest:
        def rule(load: Expr) -> Expr | None:
            if not isinstance(load, Load) or not isinstance(load.base, Var) or load.base not in free:
                return None
            terms, source = split(load.offset)[0], free[load.base]
            axes = [axis for axis in (*nest.axes, *nest.reduced) if axis in dict(terms)]
            if len(axes) < len(terms) or volume(axes) > source.operand.type.size:
                return None
            taken[load.base] = replace(source, window=Window.of(load.offset, axes))
            return Pointer(load.base, FLOAT, ravel(axes, map(extent, axes))).load()

        return joined(replace(nest, element=rewrite(nest.element, rule))) if nest.reduced and free else nest

    return tuple(
        in_order(step)
        if isinstance(step, Nest)
        else replace(step, steps=_with_constants_in_order(step.steps, free, taken))
        for step in steps
    )


class _Flattener:
    def __init__(self, stores: bool, partitions: bool, largest_stage: int) -> None:
        self.stores, self.partitions, self.largest_stage = stores, partitions, largest_stage
        self.scratch: dict[Var, TensorType] = {}
        self.shared: set[Tensor] = set()

    def allocate(self, name: str, tensor: TensorType) -> Pointer:
        self.scratch[base := Var(POINTER, 1, name)] = tensor
        return Pointer(base, tensor.dtype)

    def definition(self, output: Tensor, views: dict[Tensor, View], destination: View) -> Iterator[Nest | Recurrence]:
        self.shared |= shared_stages(output, self.stores)
        return self._stage(output, views, destination)

    def _stage(self, output: Tensor, views: dict[Tensor, View], destination: View) -> Iterator[Nest | Recurrence]:
        """The nests that compute `output`, in order. `views` holds the inputs, and gains what goes to scratch."""

        def inline(node: Expr) -> Expr | None:
            if not isinstance(node, Read) or (stage := node.tensor) in views or stage.reducer:
                return None
            is_stored = isinstance(stage, Scan) or (stage in self.shared and stage is not output)
            return None if is_stored else rewrite(_body_at(node), inline)

        def load(node: Expr) -> Expr | None:
            return views[node.tensor].at(*node.indices).load() if isinstance(node, Read) else None

        def materialise(expr: Expr, order: Sequence[int], keep: Read | None = None) -> Iterator[Nest | Recurrence]:
            for read in _reads(expr):
                if isinstance(stage := read.tensor, Scan) and stage not in views:
                    yield from self._recurrence(stage, views)
                elif stage not in views and read != keep:
                    strides = dense_strides(stage.shape, order if stage.rank == len(order) else None)
                    view = View(self.allocate(stage.name, stage.type), stage.shape, strides)
                    yield from self._stage(stage, views, view)
                    views[stage] = view

        if not output.type.size:
            return
        index = [variable("i", size) if size > 1 else constant(0) for size in output.shape]
        order = axis_order([_stride_of(destination, axis) for axis in range(output.rank)])
        value = rewrite(output[index], inline)
        reductions = (read for read in _reads(value) if read.tensor.reducer and read.tensor not in views)
        fused = next((read for read in reductions if read.tensor.type.size == output.type.size), None)
        yield from materialise(value, order, keep=fused)
        nest = Nest(tuple(axis for axis in index if isinstance(axis, Var)), destination.at(*index), value)
        if fused is not None and fused.tensor not in views:
            assert fused.tensor.reducer
            total, element = Var(fused.dtype, 1, "total"), rewrite(_body_at(fused), inline)
            value = rewrite(value, lambda node: total if isinstance(node, Read) and node == fused else None)
            nest = Nest(nest.axes, nest.destination, value, total, fused.tensor.reducer, fused.tensor.reduced, element)
            nest = linearised(nest)
            yield from materialise(nest.element if nest.reduced else nest.value, order)
            if self.stores:
                most = min(nest.work // 2, self.largest_stage)
                nest = replace(nest, element=hoisted(nest.element, most, lambda x, axis: _stride_of(views[x], axis)))
                yield from materialise(nest.element, ())
        nest = joined(in_memory_order(linearised(nest.mapped(lambda expr: rewrite(expr, load)))))
        yield from partitioned(nest) if self.partitions else [nest]

    def _recurrence(self, scan: Scan, views: dict[Tensor, View]) -> Iterator[Nest | Recurrence]:
        steps, size, strides = scan.shape[0], scan.initial.type.size, dense_strides(scan.initial.shape)
        states = self.allocate(scan.name, TensorType((steps + 1, size), scan.dtype))
        clock, time = self.allocate("time", scan.time.type), variable("time", steps)

        def state(number: Index) -> View:
            return View(states + number * size, scan.initial.shape, strides)

        yield from self.definition(scan.initial, views, state(0))
        inside = views | {scan.previous: state(time), scan.time: View(clock, (), ())}
        tick = Nest((), clock, cast(time, scan.time.dtype))
        if steps:
            yield Recurrence(time, (tick, *self.definition(scan.step, inside, state(time + 1))))
        views[scan] = View(states + size, scan.shape, dense_strides(scan.shape))


def _stride_of(view: View, axis: int) -> int:
    return 1 if view.block and axis == 1 else view.strides[axis]


def _reads(expr: Expr) -> list[Read]:
    return [node for node in walk(expr) if isinstance(node, Read)]


def _body_at(read: Read) -> Expr:
    assert read.tensor.body is not None
    return substitute(read.tensor.body, dict(zip(read.tensor.axes, read.indices)))
