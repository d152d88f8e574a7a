"""Flatten a variant's tensor expression into loop nests over named memory.

Producers without a reduction are inlined, unless they are worth storing. A reduction is computed where it is
used if that costs nothing more, and otherwise goes to scratch, in a nest of its own. So a softmax becomes three
nests: each row's maximum, each row's sum of powers, and the output.

Where sizes are open, a choice that depends on them goes by their `nominal` values.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

from strop.graph.task import Variant
from strop.ir.dtypes import POINTER
from strop.ir.expr import Expr, Index, Var, cast, constant, limits, ravel, split, variable
from strop.ir.loops import Load, Pointer, View, axis_order, dense_strides
from strop.ir.rewrite import rewrite, substitute, walk
from strop.ir.sizes import Dim, exact_quotient, is_open, maybe, nominal, surely
from strop.ir.substitution import has_open_sizes
from strop.ir.tensor import Read, Scan, Tensor, TensorType
from strop.templates.auto.axes import in_memory_order, joined, linearised, most_pieces, partitioned, split_reduction
from strop.templates.auto.nest import Nest, Recurrence, extent, loads, volume
from strop.templates.auto.packing import ConstantInput, StridedView
from strop.templates.auto.pieces import in_pieces
from strop.templates.auto.producers import hoisted, stored_producers
from strop.templates.operands import has_plain_dot

Views: TypeAlias = dict[Tensor, View]  # the tensors that are in memory: inputs, and what has gone to scratch

_LARGEST_PRODUCER = 4  # times the kernel's own tensors
_LEAST_PARTITIONED = 1 << 14  # points; less is not worth more stages


@dataclass(frozen=True, eq=False)
class FlatKernel:
    """A kernel as nests. Memory is known by name, until `placing` gives it addresses."""

    variant: Variant
    body: tuple[Nest | Recurrence, ...]
    operands: tuple[Expr, ...]  # the names of the inputs' memory, and then the output's
    scratch: dict[Var, TensorType]
    constants: dict[Expr, ConstantInput]  # inputs that are rearranged at compile time
    maybe_empty: dict[
        Var, View
    ]  # other names for tensors that are read, in vain, even in a run in which they are empty
    runs: dict[Nest, Dim]  # how often each nest runs
    main: Nest | None  # the one with the most work

    def is_in_recurrence(self, nest: Nest) -> bool:
        """Whether it runs inside one work item, and not as a stage of its own."""
        return nest not in self.body


@lru_cache(maxsize=512)
def flatten(
    variant: Variant, stores: bool, parts: int, partitions: bool = True, splits_all: bool = False
) -> FlatKernel:
    """With `stores`, values that have several uses are computed once. The main reduction is split into `parts`.

    With `splits_all`, so are the others of its shape.
    With `partitions`, a large nest gets separate nests for its borders.
    """
    inputs, _, output = variant.define()
    operands = (*variant.inputs, variant.output)
    names = tuple(Var(POINTER, 1, "operand") for _ in operands)
    views = [View(Pointer(name, x.dtype), x.shape, x.strides, x.block) for name, x in zip(names, operands)]
    largest_producer = _LARGEST_PRODUCER * sum(nominal(x.type.size) for x in operands)
    flattener = _Flattener(stores, partitions, largest_producer, output.type.size)
    body = list(flattener.definition(output, dict(zip(inputs, views)), destination=views[-1]))

    main = _heaviest(_runs(body))
    if parts > 1 and main and main.reduced and main in body:
        for nest in reductions_like(main, body) if splits_all else [main]:
            shape = (most_pieces(nest, parts), volume(nest.axes) * nest.exists)
            partials = flattener.allocate("partials", TensorType(shape, nest.element.dtype))
            at = body.index(nest)
            body[at : at + 1] = split_reduction(nest, parts, partials)

    constants: dict[Expr, ConstantInput] = {}
    finished = _with_constants_in_order(body, _movable_constants(variant, names, body), constants)
    runs = _runs(finished)
    return FlatKernel(
        variant, finished, names, flattener.scratch, constants, flattener.maybe_empty, runs, _heaviest(runs)
    )


def reductions_like(main: Nest, body: Sequence[Nest | Recurrence]) -> list[Nest]:
    """Return the reductions that have the extents of `main`, as a normalisation's mean and variance do."""

    def extents(nest: Nest) -> tuple[list[Dim], list[Dim]]:
        return list(map(extent, nest.axes)), list(map(extent, nest.reduced))

    return [nest for nest in body if isinstance(nest, Nest) and nest.reduced and extents(nest) == extents(main)]


def store_choices(inlined: FlatKernel, stored: FlatKernel) -> list[bool]:
    """Return the values of the knob `store`, given the kernel without and with it."""
    return [False, True] if len(stored.scratch) > len(inlined.scratch) else [False]


def _runs(body: Sequence[Nest | Recurrence], times: Dim = 1) -> dict[Nest, Dim]:
    runs: dict[Nest, Dim] = {}
    for part in body:
        if isinstance(part, Nest):
            runs[part] = times
        else:
            runs |= _runs(part.body, times * extent(part.time))
    return runs


def _heaviest(runs: dict[Nest, Dim]) -> Nest | None:
    def operations(nest: Nest) -> int:
        at_each_point = 2 if nest.reduced else 1
        return nominal(runs[nest]) * nominal(nest.work) * at_each_point

    return max(runs, key=operations, default=None)


def _movable_constants(
    variant: Variant, names: Sequence[Var], body: Sequence[Nest | Recurrence]
) -> dict[Expr, ConstantInput]:
    """Return the constant inputs that have one reader, which may therefore choose their order."""
    every_load = [load for nest in _runs(body) for expr in nest.expressions for load in loads(expr)]
    # What goes into an address is read in place, so it counts as a second reader.
    readers = Counter(load.base for outer in every_load for load in loads(outer))
    return {
        name: ConstantInput(number, x)
        for number, (name, x) in enumerate(zip(names, variant.inputs))
        if x.constant and has_plain_dot(x.dtype) and readers[name] == 1 and not has_open_sizes(x)
    }


def _with_constants_in_order(
    body: Sequence[Nest | Recurrence], movable: dict[Expr, ConstantInput], moved: dict[Expr, ConstantInput]
) -> tuple[Nest | Recurrence, ...]:
    """Store each constant in the order of the reduction that reads it, which lets more axes join. Fills `moved`."""

    def in_order(nest: Nest) -> Nest:
        def reorder(load: Expr) -> Expr | None:
            if not isinstance(load, Load) or not isinstance(load.base, Var) or load.base not in movable:
                return None
            source = movable[load.base]
            strides = dict(split(load.offset)[0])
            axes = [axis for axis in (*nest.axes, *nest.reduced) if axis in strides]
            is_linear = len(axes) == len(strides)
            if not is_linear or has_open_sizes(load.offset) or volume(axes) > source.operand.type.size:
                return None
            moved[load.base] = replace(source, read=StridedView.of(load.offset, axes))
            return Pointer(load.base, load.dtype, ravel(axes, map(extent, axes))).load()

        if not nest.reduced or not movable:
            return nest
        return joined(replace(nest, element=rewrite(nest.element, reorder)))

    result: list[Nest | Recurrence] = []
    for part in body:
        if isinstance(part, Nest):
            result.append(in_order(part))
        else:
            result.append(replace(part, body=_with_constants_in_order(part.body, movable, moved)))
    return tuple(result)


class _Flattener:
    """Its methods yield nests in the order in which they must run, and add what those store to `views`."""

    def __init__(self, stores: bool, partitions: bool, largest_producer: int, output_size: Dim) -> None:
        self.stores = stores
        self.partitions = partitions
        self.largest_producer = largest_producer
        self.output_size = output_size  # of the kernel, which runs only if this is not 0
        self.scratch: dict[Var, TensorType] = {}
        self.maybe_empty: dict[Var, View] = {}
        self.stored: set[Tensor] = set()

    def allocate(self, name: str, tensor: TensorType) -> Pointer:
        base = Var(POINTER, 1, name)
        self.scratch[base] = tensor
        return Pointer(base, tensor.dtype)

    def definition(self, output: Tensor, views: Views, destination: View) -> Iterator[Nest | Recurrence]:
        self.stored |= stored_producers(output, self.stores)
        return self._nests(output, views, destination)

    def _nests(self, output: Tensor, views: Views, destination: View) -> Iterator[Nest | Recurrence]:
        """Yield the nests that compute `output` into `destination`, after those of all that it reads."""
        if not output.type.size:
            return
        index = [variable("i", size) if size != 1 else constant(0) for size in output.shape]
        axes = tuple(axis for axis in index if isinstance(axis, Var))
        order = axis_order([destination.stride(axis) for axis in range(output.rank)])
        nest = Nest(axes, destination.at(*index), self._inlined(output[index], output, views))

        fused = self._fusable_reduction(nest.value, output, views)
        yield from self._producers(nest.value, views, order, but=fused)
        if fused is not None and fused.tensor not in views:  # a producer may have needed it too
            nest = _with_reduction(nest, fused, self._inlined(_body_at(fused), output, views))
            yield from self._producers(nest.element if nest.reduced else nest.value, views, order)
            if self.stores:
                most = min(nominal(nest.work) // 2, self.largest_producer)
                element = hoisted(nest.element, most, lambda tensor, axis: views[tensor].stride(axis))
                nest = replace(nest, element=element)
                yield from self._producers(element, views, order=())

        def load(node: Expr) -> Expr | None:
            if not isinstance(node, Read):
                return None
            view = views[node.tensor]
            return (self._renamed(view) if self._may_find_nothing(node) else view).at(*node.indices).load()

        nest = nest.mapped(lambda expr: rewrite(expr, load))
        nest = joined(in_memory_order(linearised(nest)))
        if not self.partitions or nominal(nest.work) < _LEAST_PARTITIONED:
            yield nest
        else:
            yield from partitioned(nest) if nest.reduced else in_pieces(nest)

    def _may_find_nothing(self, read: Read) -> bool:
        """Whether the read may happen although its tensor is empty. `padded` reads, and then throws the value away."""
        for index, size in zip(read.indices, read.tensor.shape):
            if is_open(size) and maybe(size < 1) and exact_quotient(self.output_size, size) is None:
                low, high = limits(index)
                if not (surely(low >= 0) and surely(high < size)):
                    return True
        return False

    def _renamed(self, view: View) -> View:
        """Return the view under a name of its own, which `placing` points at harmless memory if it is empty."""
        name = next((name for name, other in self.maybe_empty.items() if other == view), Var(POINTER, 1, "operand"))
        self.maybe_empty[name] = view
        return View(Pointer(name, view.start.dtype, view.start.offset), view.shape, view.strides, view.block)

    def _inlined(self, expr: Expr, output: Tensor, views: Views) -> Expr:
        """Replace each read of a producer by that producer's formula, unless it is a reduction or goes to scratch."""

        def inline(node: Expr) -> Expr | None:
            if not isinstance(node, Read):
                return None
            producer = node.tensor
            is_stored = (
                producer in views or isinstance(producer, Scan) or (producer in self.stored and producer is not output)
            )
            if is_stored or producer.reducer or self._may_find_nothing(node):
                return None
            return rewrite(_body_at(node), inline)

        return rewrite(expr, inline)

    def _producers(
        self, expr: Expr, views: Views, order: Sequence[int], but: Read | None = None
    ) -> Iterator[Nest | Recurrence]:
        """Compute into scratch all that `expr` reads and is not in memory. Producers of the same rank take `order`."""
        for read in _reads(expr):
            producer = read.tensor
            if producer in views:
                continue
            if isinstance(producer, Scan):
                yield from self._recurrence(producer, views)
            elif read != but:
                strides = dense_strides(producer.shape, order if producer.rank == len(order) else None)
                view = View(self.allocate(producer.name, producer.type), producer.shape, strides)
                yield from self._nests(producer, views, view)
                views[producer] = view

    def _recurrence(self, scan: Scan, views: Views) -> Iterator[Nest | Recurrence]:
        """The states lie one after another, from the initial one. All but that one are the scan's value."""
        steps = scan.shape[0]
        state_size = scan.initial.type.size
        states = self.allocate(scan.name, TensorType((steps + 1, state_size), scan.dtype))
        clock = self.allocate("time", scan.time.type)
        time = variable("time", steps)

        def state(number: Index) -> View:
            return View(states + number * state_size, scan.initial.shape, dense_strides(scan.initial.shape))

        yield from self.definition(scan.initial, views, state(0))
        if steps:
            set_clock = Nest((), clock, cast(time, scan.time.dtype))
            inside = views | {scan.previous: state(time), scan.time: View(clock, (), ())}
            yield Recurrence(time, (set_clock, *self.definition(scan.next_state, inside, state(time + 1))))
        views[scan] = View(states + state_size, scan.shape, dense_strides(scan.shape))

    def _fusable_reduction(self, value: Expr, output: Tensor, views: Views) -> Read | None:
        """Return the first read of a reduction with one result for each of the output's, so that none is repeated."""
        for read in _reads(value):
            is_pending = read.tensor.reducer and read.tensor not in views
            if is_pending and read.tensor.type.size == output.type.size and not self._may_find_nothing(read):
                return read
        return None


def _with_reduction(nest: Nest, read: Read, element: Expr) -> Nest:
    """Make the nest compute the reduction that it reads."""
    assert read.tensor.reducer
    total = Var(read.dtype, 1, "total")
    value = rewrite(nest.value, lambda node: total if isinstance(node, Read) and node == read else None)
    return linearised(
        Nest(nest.axes, nest.destination, value, total, read.tensor.reducer, read.tensor.reduced, element)
    )


def _reads(expr: Expr) -> list[Read]:
    return [node for node in walk(expr) if isinstance(node, Read)]


def _body_at(read: Read) -> Expr:
    assert read.tensor.body is not None
    return substitute(read.tensor.body, dict(zip(read.tensor.axes, read.indices)))
