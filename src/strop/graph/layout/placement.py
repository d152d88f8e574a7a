"""Give every value a place and strides, and turn fused groups into kernels.

Convolutions and pools work in the layout chosen for them, by default channels-last, and other kernels follow their
input. Reshapes, transposes and slices are views, and the parts of a concatenation are computed in their places in it.
A copy is made only where a view or a kernel needs another order, and for parts and outputs that no
kernel can write directly.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from strop.graph.deferred import deferred
from strop.graph.fusion import Group
from strop.graph.graph import Constant, Graph, Node, Value
from strop.graph.kernels import Kernel, KernelGraph, Placement, Storage
from strop.graph.layout import blocks, strides
from strop.graph.layout.sites import Layout, Names, conversion, kernel_name, order_for, reads_blocked, sites
from strop.graph.layout.strides import Order
from strop.graph.steps import as_steps
from strop.graph.task import Operand, Task, Variant
from strop.ir.loops import axis_order
from strop.ir.tensor import TensorType
from strop.ops import Concat, Elementwise, MatMul, Slice, Transpose
from strop.ops.attention import Attention
from strop.ops.movement import Movement
from strop.ops.steps import Step

__all__ = ["Layout", "lay_out", "sites"]


def lay_out(
    graph: Graph, groups: Sequence[Group], is_optimised: bool = True, layouts: Mapping[str, Layout] = {}
) -> KernelGraph:
    """`layouts` goes by the names of `sites`. If not optimised, every kernel writes a row-major tensor of its own."""
    chosen = {group[0]: layouts[name] for name, group in sites(groups).items() if name in layouts}
    layout = _Layout(graph, is_optimised, chosen if is_optimised else {})
    for group in groups:
        layout.add(group)
    layout.copy_outputs()
    inputs = {value.name: value.type for value in graph.inputs}
    outputs = {name: value.type for name, value in graph.outputs.items()}
    return KernelGraph(inputs, outputs, tuple(layout.kernels), tuple(graph.checks))


def _view(source: Placement, op: Movement) -> Placement | None:
    found = strides.viewed(source.operand, op)
    return found and Placement(source.storage, found[0], source.offset + found[1])


def _arranged(value: Value, order: Order | None) -> Operand:
    """A concatenation is blocked only if its parts are whole blocks."""
    if order == "blocked" and isinstance(value, Node) and isinstance(value.op, Concat):
        is_whole = all(part.shape[1] % blocks.BLOCK == 0 for part in value.inputs)
        order = order if is_whole else strides.channels_last(len(value.shape))
    return strides.arranged(value.type, order)


class _Layout:
    def __init__(self, graph: Graph, is_optimised: bool, chosen: Mapping[Node, Layout]) -> None:
        self.graph, self.consumers, self.is_optimised = graph, graph.consumers(), is_optimised
        self.chosen = chosen
        planar = {node for node, layout in chosen.items() if layout == "planar"}
        self.channels_last = strides.bound_for_channels_last(graph, planar) if is_optimised else set()
        self.kernels: list[Kernel] = []
        self.names = Names()
        self.places: dict[Value, Placement] = {
            value: Placement(Storage("input", value.type, number), Operand.dense(value.type))
            for number, value in enumerate(graph.inputs)
        }
        self.outputs = [
            (value, Placement(Storage("output", value.type, number), Operand.dense(value.type)))
            for number, value in enumerate(graph.results)
        ]
        self.output_places = dict(self.outputs)
        self.reordered: dict[tuple[Value, Order], Placement] = {}
        self.starts: dict[Node, list[int]] = {}  # kept, since a concatenation may have thousands of parts
        self.viewed_through: dict[Value, tuple[str, ...]] = {}  # nodes that have no kernel of their own

    def add(self, group: Group) -> None:
        main = group[0]
        if isinstance(main.op, Movement):
            self._add_view(main, main.op)
        elif isinstance(main.op, Concat):
            self._add_concat(main)
        else:
            self._add_kernel(group)

    def copy_outputs(self) -> None:
        for name, (value, place) in zip([*self.graph.outputs, *["check"] * len(self.graph.checks)], self.outputs):
            if self._place(value) is not place:
                self._copy(self._place(value), place, name, self.viewed_through.get(value, ()))

    def _place(self, value: Value) -> Placement:
        if isinstance(value, Constant) and value not in self.places:
            storage = Storage("constant", value.type, constant=value)
            self.places[value] = Placement(storage, Operand.dense(value.type, constant=True))
        return self.places[value]

    def _allocate(self, value: Value, order: Order | None) -> Placement:
        """In the first concatenation that the value is part of, which in turn may be part of another."""
        nested = [value]
        while self.is_optimised and nested[-1] not in self.places and nested[-1] not in self.output_places:
            concats = [node for node in self.consumers[nested[-1]] if isinstance(node.op, Concat)]
            if not concats or not self._suits(concats[0], nested[-1], value, order):
                break
            nested.append(concats[0])
        if (whole := nested.pop()) not in self.places:
            self.places[whole] = self._new_place(whole, order)
        for part in reversed(nested):
            assert isinstance(whole, Node)
            self.places[part], whole = self._window(whole, whole.inputs.index(part)), part
        return self.places[value]

    def _window(self, concat: Node, number: int) -> Placement:
        """Where a part of a concatenation lies."""
        op = concat.op
        assert isinstance(op, Concat)
        if concat not in self.starts:
            self.starts[concat] = op.starts(*(part.shape for part in concat.inputs))
        start, shape = self.starts[concat][number], concat.inputs[number].shape
        corner = tuple(start * (axis == op.axis) for axis in range(len(shape)))
        window = _view(self.places[concat], Slice(corner, (1,) * len(shape), shape))
        assert window is not None
        return window

    def _suits(self, concat: Node, part: Value, written: Value, order: Order | None) -> bool:
        """Whether a kernel that writes a part, or a piece of one, would still write runs of elements in the whole."""
        whole = self.places[concat].operand if concat in self.places else _arranged(concat, order)
        if concat in self.output_places and not self.consumers[concat]:
            whole = Operand.dense(concat.type)
        if whole.block:
            own = _arranged(part, order)
            return bool(own.block) or (own.shape[1], own.strides[1]) == (blocks.BLOCK, 1)
        own = _arranged(written, order)
        return not own.block and strides.innermost(whole) == strides.innermost(own)

    def _new_place(self, value: Value, order: Order | None) -> Placement:
        operand = _arranged(value, order)
        output = self.output_places.get(value)
        if output and (output.operand == operand or not self.consumers[value]):
            return output
        if self.is_optimised and not operand.block:
            operand = strides.suited_to_views(value, operand, self.consumers)
        return Placement(Storage("activation", value.type), operand)

    def _reorder(self, value: Value, order: Order, reader: Node) -> Placement:
        if (value, order) not in self.reordered:
            if isinstance(value, Constant):
                assert not isinstance(order, str)
                operand = Operand.dense(value.type, order, constant=True)
                reordered = TensorType(tuple(value.shape[axis] for axis in order), value.dtype)
                constant = deferred(reordered, partial(np.transpose, axes=order), [value])
                copy = Placement(Storage("constant", value.type, constant=constant), operand)
            else:
                copy = Placement(Storage("activation", value.type), strides.arranged(value.type, order))
                self._copy(self._place(value), copy, reader.origins[0], self.viewed_through.get(value, ()))
            self.reordered[value, order] = copy
        return self.reordered[value, order]

    def _add_view(self, node: Node, op: Movement) -> None:
        (source,) = node.inputs
        view = _view(self._place(source), op)
        if view is None and self._place(source).operand.block:
            unblocked = strides.channels_last(len(source.shape))
            if strides.viewed(Operand.dense(source.type, unblocked), op):
                view = _view(self._reorder(source, unblocked, node), op)
        if view is None:  # a reshape of axes that are not neighbours in memory
            order = strides.channels_last(len(node.shape)) if node in self.channels_last else None
            wanted = strides.before([node], Operand.dense(node.type, order)) or Operand.dense(source.type)
            view = _view(self._reorder(source, axis_order(wanted.strides), node), op)
        assert view is not None
        self.places[node] = view
        self.viewed_through[node] = (*self.viewed_through.get(source, ())[-8:], *node.origins)

    def _add_concat(self, node: Node) -> None:
        if node not in self.places:
            self._allocate(node, self._inherited_order(node, [self._place(part) for part in node.inputs]))
        self.viewed_through[node] = node.origins
        for number, part in enumerate(node.inputs):
            if self._place(part) != (window := self._window(node, number)):
                nodes = (*self.viewed_through.get(part, ()), *node.origins)
                self._copy(self._place(part), window, node.origins[0], nodes)

    def _inherited_order(self, node: Node, inputs: Sequence[Placement]) -> Order | None:
        """The layout of the largest computed input, preferring one that is not row-major."""
        operands = [place.operand for place in inputs]
        alike = [x for x in operands if len(x.shape) == len(node.shape) and not x.constant]
        if not alike or isinstance(node.op, MatMul | Attention) or not self.is_optimised:
            return None
        leader = max(alike, key=lambda x: (x.type.size, x != Operand.dense(x.type)))
        if leader.block:
            return "blocked"
        order = axis_order(leader.strides)
        moving = [axis for axis in order if leader.strides[axis]]
        return None if moving == sorted(moving) else order

    def _add_kernel(self, group: Group) -> None:
        main = group[0]
        values, steps = as_steps(group)
        inputs = [self._place(value) for value in values]
        layout = self.chosen.get(main)
        if main.op.prefers_channels_last and self.is_optimised:
            layout = layout or "channels_last"
            if wanted := conversion(main.op, inputs[0].operand, layout):
                inputs[0] = self._reorder(values[0], wanted, main)
        for number, x in enumerate(place.operand for place in inputs):
            if x.block and not reads_blocked(main, number, x):
                inputs[number] = self._reorder(values[number], strides.channels_last(len(x.shape)), main)
        order = self._inherited_order(main, inputs[: len(main.inputs)])
        order = order_for(main.op, main.type, layout) if layout else order
        if isinstance(main.op, Attention):  # its vectors run along the queries
            for number, mask in list(enumerate(main.inputs))[3:]:
                rank, (down, across) = len(mask.shape), (0, 0, *inputs[number].operand.strides)[-2:]
                if down > 1 and across:
                    inputs[number] = self._reorder(mask, Transpose.of_matrices(rank).order, main)
        output = self._allocate(group[-1], order)
        nodes = [name for node in group for name in node.origins]
        nodes += [name for value in values for name in self.viewed_through.get(value, ())]
        task = Task(main.op, tuple(value.type for value in main.inputs))
        self._emit(kernel_name(main), nodes, task, inputs, output, steps)

    def _copy(self, source: Placement, destination: Placement, name: str, nodes: Sequence[str]) -> None:
        task = Task(Elementwise("identity"), (TensorType(source.operand.shape, source.operand.dtype),))
        self._emit(f"{name}:copy", nodes, task, [source], destination, ())

    def _emit(
        self,
        name: str,
        nodes: Sequence[str],
        task: Task,
        inputs: Sequence[Placement],
        output: Placement,
        steps: tuple[Step, ...],
    ) -> None:
        if output.operand.type.size == 0:
            return
        unique = self.names.unique(name)
        variant = Variant(task, tuple(place.operand for place in inputs), output.operand, steps)
        self.kernels.append(Kernel(unique, tuple(dict.fromkeys(nodes)), variant, tuple(inputs), output))
